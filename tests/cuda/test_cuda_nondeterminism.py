"""Kernels whose results can differ between runs. Those results are kept, and never replayed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from cuda_comparison import SCALE, WIDTH, assert_matches_plain, in_each_mode, make_batch, make_stack, requires_cuda

import lowtide
from lowtide.trace.operator_info import get_operator_info
from lowtide.trace.recorder import get_current_trace

ROW_COUNT = 512 * SCALE
SCANS = {
    "logcumsumexp": lambda flat: flat.logcumsumexp(0) / 16,
    "cumprod": lambda flat: (1 + flat / 4096).cumprod(0),
    "complex_cumsum": lambda flat: torch.view_as_real(torch.complex(flat, flat).cumsum(0))[:, 0] / 4096,
}


@contextlib.contextmanager
def use_deterministic_algorithms(warn_only):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def is_replayable(function, tensor):
    """Whether lowtide would recompute the result of `function(tensor)`."""

    def inspect_result(tensor):
        trace = get_current_trace()
        return not trace.is_source(trace.get_state(function(tensor)).value)

    return lowtide.checkpoint(inspect_result, tensor)


def pool_rows(x):
    index = torch.arange(len(x), device=x.device) % 7
    return x.new_zeros(7, x.size(1)).index_reduce(0, index, x.detach(), "mean")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda x: x.flatten().cumprod(0), False, id="cumprod_1d"),
        pytest.param(lambda x: x.cumprod(1), True, id="cumprod_2d"),
        pytest.param(lambda x: x.view(1, -1).logcumsumexp(-1), False, id="logcumsumexp_one_row"),
        pytest.param(lambda x: torch.complex(x, x).flatten().cumsum(0), False, id="complex_cumsum"),
        pytest.param(lambda x: x.long().flatten().cumsum(0), True, id="integer_cumsum"),
        pytest.param(lambda x: x.topk(2).indices, False, id="topk"),
        pytest.param(lambda x: x.mode().indices, False, id="mode"),
        pytest.param(lambda x: x.argsort(), False, id="unstable_sort"),
        pytest.param(lambda x: x.sort(stable=True).indices, True, id="stable_sort"),
        pytest.param(lambda x: x.to("cpu"), True, id="blocking_to"),
        pytest.param(lambda x: torch.ops.aten.gelu_backward(x, x), True, id="elementwise_backward"),
        pytest.param(lambda x: torch.ops.aten.reflection_pad1d_backward(x, x[:, 2:], [1, 1]), False, id="pad_backward"),
        pytest.param(lambda x: x.to("cpu", non_blocking=True), False, id="non_blocking_to"),
        pytest.param(lambda x: torch.empty(x.shape).copy_(x, non_blocking=True), False, id="non_blocking_copy"),
        pytest.param(lambda x: torch.empty(x.shape).copy_(x), True, id="blocking_copy"),
    ],
)
def test_only_repeatable_calls_are_replayable(accelerator, function, expected):
    assert is_replayable(function, make_batch(accelerator, 8, 8)) is expected


def test_warn_only_does_not_make_atomics_replayable(accelerator):
    with use_deterministic_algorithms(warn_only=True):
        assert not is_replayable(pool_rows, make_batch(accelerator, 16, 8))


@pytest.mark.parametrize(("last_offset", "expected"), [(8, True), (6, False)])
@pytest.mark.parametrize("shapes", [((8, 4), (2, 4, 4)), ((2, 4, 4), (4, 8))], ids=["rows", "columns"])
@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="requires torch 2.8")
def test_grouped_mm_is_repeatable_only_if_it_writes_its_whole_output(shapes, last_offset, expected):
    args = [*map(torch.empty, shapes), torch.tensor([4, last_offset], dtype=torch.int32)]
    assert get_operator_info(torch.ops.aten._grouped_mm.default).is_call_repeatable(args, False, {}) is expected


@in_each_mode
@pytest.mark.parametrize("scan", SCANS)
def test_one_dimensional_scan(accelerator, mode, scan):
    model = make_stack(lambda x: x * SCANS[scan](x.detach().flatten()).view_as(x), accelerator)
    assert_matches_plain(model, make_batch(accelerator, 4 * ROW_COUNT, WIDTH), mode, repeatable=False)


@in_each_mode
def test_index_reduce_under_warn_only(accelerator, mode):
    model = make_stack(lambda x: x * pool_rows(x).sum(0), accelerator)
    with use_deterministic_algorithms(warn_only=True):
        assert_matches_plain(model, make_batch(accelerator, ROW_COUNT, WIDTH), mode, repeatable=False)


@in_each_mode
def test_atomic_backward_kernel_called_in_the_forward(accelerator, mode):
    def compute_force(x):
        image = x.view(-1, 1, 8, 8)
        energy = F.interpolate(image, scale_factor=3.0, mode="bilinear").sin().sum()
        return torch.autograd.grad(energy, image, create_graph=True)[0].view_as(x) / 9

    model = make_stack(compute_force, accelerator, depth=2)
    assert_matches_plain(model, make_batch(accelerator, 128 * SCALE, WIDTH), mode, repeatable=False)


@in_each_mode
def test_tied_values_and_embedding_bag(accelerator, mode):
    table, offsets = make_batch(accelerator, WIDTH, WIDTH), torch.arange(0, 4 * ROW_COUNT, 4).to(accelerator)

    def select_with_ties(x):
        rounded = (x.detach() * 2).round()
        selected = x.gather(1, rounded.sort().indices) + x.gather(1, rounded.median(1, keepdim=True).indices)
        selected = selected + x.gather(1, rounded.mode(1, keepdim=True).indices)
        return selected * F.embedding_bag(rounded.topk(4, sorted=False).indices.flatten(), table, offsets)

    model = make_stack(select_with_ties, accelerator)
    assert_matches_plain(model, make_batch(accelerator, ROW_COUNT, WIDTH), mode, repeatable=False)


@requires_cuda
@in_each_mode
@pytest.mark.parametrize("unused_row_count", [0, 128])
def test_grouped_mm_with_uninitialized_rows(accelerator, mode, unused_row_count):
    if not hasattr(torch, "_grouped_mm") or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("requires torch 2.8 and compute capability 9.0")
    row_count, padding = 1024 - unused_row_count, (0, 0, 0, unused_row_count)
    weight = make_batch(accelerator, 4, 256, 256, dtype=torch.bfloat16).transpose(1, 2) / 16
    offsets = torch.tensor([128, 384, 640, row_count], dtype=torch.int32, device=accelerator)

    def apply_experts(x):
        torch.rand_like(x)  # leaves random bytes in the block that the allocator returns next
        output = F.silu(torch._grouped_mm(x.detach(), weight, offsets) * F.pad(x[:row_count], padding))
        return F.pad(output[:row_count], padding)

    model = make_stack(apply_experts, accelerator, dtype=torch.bfloat16)
    assert_matches_plain(model, make_batch(accelerator, 1024, 256, dtype=torch.bfloat16), mode)
