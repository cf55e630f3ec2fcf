"""Random programs under random plans give plain PyTorch's bits, or raise where it does.

Set LOWTIDE_SEEDS to a range such as 1000:50000 for a longer search.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical
from torch import nn

import lowtide
from lowtide.offload.manager import OffloadManager, OffloadSettings
from lowtide.planner.graph import Placement, Plan
from lowtide.runtime.policy import Policy
from lowtide.runtime.step import Step
from lowtide.trace.builder import TraceBuilder

SEEDS = range(*map(int, os.environ.get("LOWTIDE_SEEDS", "0:60").split(":")))
N = 72  # large enough that inputs are not simply copied


class Triple(torch.autograd.Function):
    """A fused kernel: it works through the address, in place or into a new tensor."""

    @staticmethod
    def forward(ctx, x, in_place):
        out = x if in_place else torch.empty_like(x)
        out.detach().numpy()[...] = x.detach().numpy() * 3
        if not in_place:
            ctx.save_for_backward(out)
        return out.view_as(out)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 + sum(ctx.saved_tensors), None


def write_through_numpy(x):
    if x.is_cpu and x.dtype != torch.bfloat16:
        x.detach().numpy()[1] += 1
    return x


def apply_fused_kernel(x, in_place):
    return Triple.apply(x * 1, in_place) if x.is_cpu and x.dtype != torch.bfloat16 else x


def overwrite_rows(x, y):
    out = x * 1
    out[3:9] = y[10:16]
    return out


def write_through_data(x):
    out = x.sin()
    out.data.clamp_(-0.5, 0.5)
    return out


# Each takes the program and two N x N tensors of one dtype and device.
OPERATIONS = [
    lambda p, x, y: x + y,
    lambda p, x, y: x * y.tanh(),
    lambda p, x, y: (x @ y / N).sin(),
    lambda p, x, y: F.linear(x, p.weight.to(x), p.bias.to(x)),
    lambda p, x, y: x.softmax(-1),
    lambda p, x, y: F.layer_norm(x, (N,)),
    lambda p, x, y: p.norm(x.to(p.weight)),
    lambda p, x, y: x.T,
    lambda p, x, y: x[:1].expand(N, N),
    lambda p, x, y: torch.cat([x[::2], y[1::2]]),
    lambda p, x, y: torch.stack(x.unbind(1)[::-1]),
    lambda p, x, y: x.sort(dim=-1, stable=True).values,
    lambda p, x, y: torch.where(x > y, x, y * 0.5),
    lambda p, x, y: (x * 1).relu_(),
    lambda p, x, y: (x + 1).T.mul_(y),
    lambda p, x, y: overwrite_rows(x, y),
    lambda p, x, y: x.add_(1) if x.grad_fn and not x._is_view() else x,  # may be an error in backward
    lambda p, x, y: write_through_data(x),
    lambda p, x, y: x * p.running.mul_(0.9).add_(y.detach().to(p.running)).to(x).sin(),
    lambda p, x, y: (x + p.running.to(x)).cos(),
    lambda p, x, y: F.dropout(x, 0.3),
    lambda p, x, y: x * torch.rand_like(y),
    lambda p, x, y: x * torch.randn(N, generator=p.generator).to(x),
    lambda p, x, y: x.bfloat16(),
    lambda p, x, y: x.double(),
    lambda p, x, y: x.float(),
    lambda p, x, y: x.to(p.devices[0]),
    lambda p, x, y: x.to(p.devices[-1]),
    lambda p, x, y: x.detach() * y,
    lambda p, x, y: write_through_numpy(x * 1).cos(),
    lambda p, x, y: apply_fused_kernel(x, False),
    lambda p, x, y: apply_fused_kernel(x, True).sin(),
    lambda p, x, y: (
        lowtide.checkpoint(lambda a: (a.sin() * y).tanh(), x) if p.uses_checkpoint else (x.sin() * y).tanh()
    ),
]


class Program(nn.Module):
    uses_checkpoint = False

    def __init__(self, seed, devices):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.devices, self.generator = seed, devices, torch.Generator().manual_seed(seed)
        self.weight, self.bias = nn.Parameter(torch.randn(N, N) / N), nn.Parameter(torch.randn(N))
        self.norm = nn.BatchNorm1d(N)
        self.register_buffer("running", torch.randn(N, N))

    def forward(self, a, b):
        choice, pool = random.Random(self.seed), [a * self.bias, b]
        for _ in range(choice.randrange(3, 30)):
            x, y = choice.choice(pool[-2:]), choice.choice(pool)
            pool.append(choice.choice(OPERATIONS)(self, x, y.to(x)))
            if choice.random() < 0.7:
                pool.pop(choice.randrange(len(pool) - 1))
        # One chain: two device threads adding into one gradient would not be repeatable.
        return (pool[-1].to(a) * self.bias).square().mean()


class RandomPolicy(Policy):
    """Chooses random placements, load nodes and prefetches."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def choose_placement(self, value, source):
        return self.random.choice([None, None, Placement.KEEP, Placement.OFFLOAD]) if not value.external else None

    def plan(self, step):
        values, backward_nodes, rng = range(len(step.trace.values)), len(step.node_op_index) + 1, self.random
        holds = {
            v: rng.choice(list(Placement)) for v in values if rng.random() < 0.4 and not step.trace.values[v].external
        }
        resident_from = {v: rng.randrange(backward_nodes) for v in values if rng.random() < 0.3}
        return Plan(holds, resident_from, sorted(((rng.randrange(backward_nodes), v) for v in holds), reverse=True))


def wrap_with_random_plan(program):
    offload_manager, forward, policy = (
        OffloadManager(OffloadSettings.parse("disk", None, "50KiB")),
        program.forward,
        RandomPolicy(program.seed),
    )
    return lambda *args: Step(TraceBuilder(probing=program.seed % 2), offload_manager, policy).record(
        lambda: forward(*args)
    )


def wrap_with_offload(program):
    context = lowtide.OffloadActivations(offload="disk", host_limit="50KiB", min_offload_size=0)

    def call(*args):
        with context:
            return program(*args)

    return call


WRAPPERS = {
    "random plan": wrap_with_random_plan,
    "fit": lambda program: lowtide.fit(program, "min", offload="disk" if program.seed % 2 else None, exact=True),
    "checkpoint": lambda program: lowtide.checkpoint_wrapper(program, offload_to_cpu=program.seed % 2),
    "offload": wrap_with_offload,
}


def run_program(seed, devices, wrapper=None):
    program = Program(seed, devices)
    program.uses_checkpoint = wrapper is not None
    call, observed = wrapper(program) if wrapper else program, []
    for index in range(3):
        a = torch.randn(N, N, requires_grad=True)
        loss = call(a, a if seed % 3 == 0 else torch.randn(N, N))
        try:
            # With several devices, only a single thread adds gradients up in a repeatable order.
            with torch.autograd.set_multithreading_enabled(False) if len(devices) > 1 else contextlib.nullcontext():
                if index == 2:
                    loss.backward(retain_graph=True)
                loss.backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error) or "was modified in place" in str(error)
            return [*observed, "error"]
        tensors = [loss, a.grad, *(p.grad for p in program.parameters()), *program.buffers()]
        tensors += [torch.rand(1, device=device) for device in devices]
        observed += [t if t is None else t.detach().cpu().clone() for t in tensors]
    return observed


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_random_programs(wrapper, device):
    devices = list(dict.fromkeys([torch.device("cpu"), device]))
    for seed in SEEDS:
        try:
            assert_identical(run_program(seed, devices, WRAPPERS[wrapper]), run_program(seed, devices))
        except Exception as error:  # name the seed
            raise AssertionError(f"seed {seed}") from error
