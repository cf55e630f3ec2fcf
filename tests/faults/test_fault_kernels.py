"""Kernels that the dispatcher cannot see (Triton, C++ extensions), and kernels that do not repeat."""

import contextlib
import ctypes
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import allocated, measure_allocator_peak
from scenario_runner import ENTRY_POINTS, ROWS, WIDTH, Block, compute_loss, create_block_around, exact, function, launch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack


def view_address(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


POINTERS = {
    "data_ptr": lambda t: view_address(t.data_ptr(), t.numel()),
    "storage": lambda t: view_address(t.untyped_storage().data_ptr(), t.numel()),
    "numpy": lambda t: t.detach().numpy().reshape(-1),
    "asarray": lambda t: np.asarray(t.detach()).reshape(-1),
    "dlpack": lambda t: view_address(np.from_dlpack(t.detach()).ctypes.data, t.numel()),
    "capsule": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t.detach())).numpy().reshape(-1),
    "torch_to_dlpack": lambda t: torch.from_dlpack(torch.to_dlpack(t.detach())).numpy().reshape(-1),
}


@exact(cases=POINTERS, cpu_only=True)
def test_write_outside_a_function_from_a_later_step(runner, pointer):
    def layer(h):
        h = h * 2
        if runner.step:
            pointer(h)[1001] += 1
        return h

    runner.train(create_block_around(layer))


@exact(cpu_only=True, may_raise=True)
def test_write_through_an_address_taken_without_interception(runner):
    def layer(h):
        h = h * 2
        if runner.step:  # this name was bound before lowtide could wrap it
            torch.from_dlpack(to_dlpack(h.detach())).numpy().reshape(-1)[1001] += 1
        return h

    runner.train(create_block_around(layer))


@exact(cases=POINTERS, cpu_only=True)
def test_write_inside_a_function_from_a_later_step(runner, pointer):
    def forward(ctx, t):
        if runner.step:
            pointer(t)[1001] += 1
        return t.view_as(t)

    runner.train(create_block_around(function(forward)))


@exact(cpu_only=True)
def test_buffer_filled_through_an_address_taken_earlier(runner):
    def layer(h):
        counts = torch.zeros(ROWS, WIDTH)
        array = counts.numpy()
        h = h + counts
        array += np.arange(WIDTH)
        return h * counts

    runner.train(create_block_around(layer))


@exact(cpu_only=True, may_raise=True)
def test_persistent_scratch_is_refilled_in_the_forward(runner):
    def layer(h):
        for value in (1, 2):
            array[:] = value + runner.step
            h = (h + scratch).sin()
        return h

    scratch = torch.zeros(ROWS, WIDTH)
    array = scratch.numpy()
    runner.train(create_block_around(layer))


@exact(cpu_only=True)
def test_function_writes_the_input_of_the_block(runner):
    def forward(ctx, t):
        POINTERS["data_ptr"](t)[:] *= 1 + runner.step
        return t.view_as(t)

    kernel = function(forward)
    model = runner.wrap(Block(lambda s, x: s.a((x + 1).sin()) + s.b(kernel(x).sin())))
    runner.repeat(lambda: runner.backward(model(runner.input() * 2)))


def in_place():
    def forward(ctx, t):
        launch(lambda t: t.mul_(2), t)
        return t.view_as(t)

    return function(forward, lambda ctx, grad: 2 * grad)


def out_of_place():
    def forward(ctx, t):
        out = torch.empty_like(t)
        launch(lambda t, out: torch.sin(t, out=out), t, out)
        ctx.save_for_backward(t)
        return out

    return function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0].cos())


def accumulating():
    def forward(ctx, t):
        out = torch.zeros_like(t)
        launch(lambda t, out: out.add_(t), t, out)
        return out

    return function(forward)


FUSED = {"in_place": in_place, "out_of_place": out_of_place, "accumulating": accumulating}


@exact(cases=FUSED)
def test_extension_that_takes_no_address_in_python(runner, kernel):
    runner.train(create_block_around(kernel()))


@exact(cases={"input": 0, "output": 1}, may_raise=True)
def test_extension_starts_writing_on_a_later_step(runner, target):
    def forward(ctx, t):
        out = t + 1
        if runner.step:
            launch(lambda t: t[7, 3].add_(1), (t, out)[target])
        return out

    kernel = function(forward)
    runner.train(create_block_around(lambda h: kernel(h).sin() + h.cos()))


@exact(may_raise=True)
def test_extension_starts_writing_an_intermediate_on_a_later_step(runner):
    def forward(ctx, t):
        hidden = t + 1
        if runner.step:
            launch(lambda t: t[7, 3].add_(1), hidden)
        return hidden + 1

    runner.train(create_block_around(function(forward)))


@exact(may_raise=True)
def test_unrepeatable_kernel_in_a_function(runner):
    def forward(ctx, t):
        out = torch.empty_like(t)
        noise = next(calls) if runner.step else 0
        launch(lambda t, out: out.copy_(t)[7, 3].add_(noise), t, out)
        return out

    def restart():
        nonlocal calls
        calls = itertools.count()
        return torch.enable_grad()

    calls, kernel = None, function(forward)
    runner.train(create_block_around(kernel), during=restart)


@exact(cases={"second": 1, "fourth": 3}, may_raise=True)
def test_unrepeatable_kernel_flips_one_sign(runner, column):
    """A sign is the top bit of a word, which a checksum loses if it multiplies the word by an even number."""

    def forward(ctx, t):
        out = torch.empty_like(t)
        launch(lambda t, out: out.copy_(t)[0, column].mul_(signs.pop() if signs else 1), t, out)
        return out

    signs = []
    runner.train(create_block_around(function(forward)), during=lambda: contextlib.nullcontext(signs.append(-1)))


@exact(may_raise=True)
def test_kernel_reads_a_python_value_that_changes(runner):
    def forward(ctx, t):
        out, scale = torch.empty_like(t), state["scale"]
        launch(lambda t, out: torch.mul(t, scale, out=out), t, out)
        return out

    state = {"scale": 2.0}
    runner.train(create_block_around(function(forward)), between=lambda: state.update(scale=2.0 + runner.step))


@exact(cases={"everything": ..., "one_row": 7}, may_raise=True)
def test_extension_outside_a_function_starts_writing_on_a_later_step(runner, where):
    def layer(h):
        if runner.step:
            launch(lambda t: t[where].add_(1), h)
        return h

    runner.train(create_block_around(layer))


@exact(cases={"argument": True, "closure": False})
def test_kernel_updates_its_statistics_once(runner, passed):
    def forward(ctx, t, statistics):
        out = torch.empty_like(t)
        statistics = block.statistics if statistics is None else statistics
        statistics.data_ptr()
        launch(lambda t, out, statistics: statistics.add_(out.copy_(t).sum(0)), t, out, statistics)
        return out

    kernel = function(forward, lambda ctx, grad: (grad, None))
    block = create_block_around(
        lambda h: kernel(h, block.statistics if passed else None), statistics=torch.zeros(WIDTH)
    )
    runner.train(block)


@exact
def test_kernel_seeded_from_python_random(runner):
    def forward(ctx, t):
        out, scale = torch.empty_like(t), random.random()
        launch(lambda t, out: torch.mul(t, scale, out=out), t, out)
        return out

    runner.train(create_block_around(function(forward)))


@exact(cases={"operator": lambda kernel, t: kernel(t), "extension": launch}, may_raise=True)
def test_backward_reuses_a_saved_tensor_as_scratch(runner, call):
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.sin()

    def backward(ctx, grad):
        (t,) = ctx.saved_tensors
        call(lambda t: t[:7].cos_(), t)
        return grad * t

    kernel = function(forward, backward)
    runner.train(Block(lambda s, x: ((h := s.a(x)) + 1).sin() + kernel(h) + s.b(x)))


@exact(cpu_only=True, may_raise=True)
def test_weight_changed_by_a_kernel_and_restored_in_the_forward(runner):
    def body(s, x):
        weight = POINTERS["data_ptr"](s.a.weight)
        h, before = s.a(x).sin(), weight[70].copy()
        weight[70] += runner.step
        h = s.a(h).sin()
        weight[70] = before
        return s.b(h)

    runner.train(Block(body))


@exact(cpu_only=True, may_raise=True)
def test_write_from_another_thread_on_a_later_step(runner):
    def layer(h):
        if runner.step:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(h.detach()[7].add_, 1).result()
        return h

    runner.train(create_block_around(layer))


CALLS = itertools.count()


@torch.library.custom_op("lowtide_faults::jitter", mutates_args=())
def add_noise(t: torch.Tensor, since: int) -> torch.Tensor:
    out = t.clone()
    out[7, 3] += next(CALLS) - since
    return out


add_noise.register_autograd(lambda ctx, grad: (grad, None))


@exact(cases={"bare": lambda op: op, "in_a_function": lambda op: function(lambda ctx, t: op(t))}, may_raise=True)
def test_unrepeatable_custom_operator(runner, call):
    runner.train(create_block_around(call(lambda h: add_noise(h, next(CALLS)) if runner.step else h + 1)))


@pytest.mark.parametrize("entry_point", ["wrapper", "fit"])
@pytest.mark.parametrize("kernel", FUSED.values())
def test_fused_blocks_reach_the_memory_of_torch_checkpoint(accelerator, entry_point, kernel):
    def blocks():
        fused = kernel()
        body = lambda s, x: x + s.b(fused(fused(s.a(x)).sin() + 1).sin())  # noqa: E731
        return nn.Sequential(*(Block(body) for _ in range(8))).to(accelerator)

    def peak(model, forward):
        x = torch.randn(4 * ROWS, WIDTH).to(accelerator)
        for _ in range(2):
            compute_loss(forward(x)).backward()
            model.zero_grad()
        base = allocated(accelerator)
        return measure_allocator_peak(accelerator, lambda: compute_loss(forward(x)).backward()) - base

    def checkpointed(x):
        for block in with_torch:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    with_torch, with_lowtide = blocks(), blocks()
    for module in with_lowtide if entry_point == "wrapper" else [with_lowtide]:
        ENTRY_POINTS[entry_point](module)
    assert peak(with_lowtide, with_lowtide) <= 1.02 * peak(with_torch, checkpointed)  # checksums take a few KiB
