"""What a custom Function sees when replay calls its `forward` again."""

import enum
import random

import numpy as np
import pytest
import torch
from scenario_runner import ROWS, WIDTH, Block, create_block_around, exact, function, launch

import lowtide
from lowtide.trace import functions


def compute_sine(t):
    """With a kernel that the dispatcher cannot see, so that the calling Function is replayed as a whole."""
    out = torch.empty_like(t)
    launch(lambda t, out: torch.sin(t, out=out), t, out)
    return out


@exact
def test_forward_saves_only_if_its_input_requires_grad(runner):
    def forward(ctx, t):
        if t.requires_grad:
            ctx.save_for_backward(t.cos())
        return compute_sine(t)

    runner.train(create_block_around(function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0])))


class Activation(enum.Enum):
    SINE = 1


@exact
def test_forward_reads_the_class_attributes_and_identity_of_its_arguments(runner):
    def forward(ctx, t, others, weight, activation):
        assert t is others[0] and others[0].requires_grad and not others[1].requires_grad
        assert isinstance(weight, torch.nn.Parameter) and activation is Activation.SINE
        return compute_sine(t * weight.scale)

    kernel = function(forward, lambda ctx, grad: (grad, None, None, None))
    block = create_block_around(lambda h: kernel(h, [h, h.detach()], block.a.weight, Activation.SINE))
    block.to(runner.device).a.weight.scale = 3
    runner.train(block)


CONTEXT_CALLS = {
    "set_output_grad_dtype": lambda ctx, out: ctx.set_output_grad_dtype(torch.float32),
    "set_materialize_grads": lambda ctx, out: ctx.set_materialize_grads(False),
    "save_for_forward": lambda ctx, out: ctx.save_for_forward(out),
    "mark_non_differentiable": lambda ctx, out: ctx.mark_non_differentiable(),
    "mark_dirty": lambda ctx, out: ctx.mark_dirty(),
    "node_attributes": lambda ctx, out: ctx.metadata.update(name=ctx.name(), count=len(ctx.next_functions)),
    "register_hook": lambda ctx, out: ctx.register_hook(lambda inputs, outputs: None),
}


@exact(cases={name: name for name in CONTEXT_CALLS}, cpu_only=True, entry_points=["wrapper"])
def test_forward_calls_a_method_of_its_context(runner, name):
    if name == "set_output_grad_dtype" and not hasattr(torch.autograd.function.FunctionCtx, name):
        pytest.skip(f"this version of torch has no {name}")

    def forward(ctx, t):
        CONTEXT_CALLS[name](ctx, out := compute_sine(t))
        return out

    runner.train(create_block_around(function(forward)))


@exact
def test_forward_builds_a_graph_of_its_own(runner):
    def forward(ctx, t):
        with torch.enable_grad():
            leaf = t.detach().requires_grad_()
            (slope,) = torch.autograd.grad((leaf * 2).exp().sin().sum(), leaf)
        ctx.save_for_backward(slope)
        return compute_sine(t)

    runner.train(create_block_around(function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0])))


@exact(cases={"python": random.random, "numpy": np.random.rand}, entry_points=["wrapper"])
def test_forward_starts_drawing_host_seeds_on_a_later_step(runner, draw):
    np.random.seed(0)
    runner.train(create_block_around(function(lambda ctx, t: compute_sine(t * draw() if runner.step else t))))


@exact(cases={"external": True, "saved": False}, may_raise=True, entry_points=["wrapper"])
def test_forward_starts_updating_an_accumulator_on_a_later_step(runner, external):
    """The outputs do not depend on the accumulator, so their checksums cannot reveal a second update."""

    def forward(ctx, t, total):
        if runner.step:
            launch(lambda total: total.add_(1), total)
        return compute_sine(t)

    def body(block, x):
        total = accumulator if external else x.detach().topk(WIDTH).values  # never replayed, so it is kept
        return block.b(kernel(block.a(x) * total if not external else block.a(x), total).sin())

    def step():
        accumulator.zero_()
        runner.backward(model(runner.input()))
        runner.record_values(accumulator)

    kernel, accumulator = (
        function(forward, lambda ctx, grad: (grad, None)),
        torch.zeros(ROWS, WIDTH, device=runner.device),
    )
    model = runner.wrap(Block(body))
    runner.repeat(step)


def test_later_calls_compute_no_checksums_on_an_accelerator(accelerator, monkeypatch):
    model = lowtide.checkpoint_wrapper(create_block_around(function(lambda ctx, t: compute_sine(t))).to(accelerator))
    batch, checksummed = torch.randn(ROWS, WIDTH).to(accelerator), []
    model(batch).sum().backward()
    monkeypatch.setattr(functions, "compute_checksum", checksummed.append)
    model(batch).sum().backward()
    assert not checksummed
