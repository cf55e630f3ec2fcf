"""OffloadActivations and get_act_offloading_ctx_manager."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
import torch.utils.checkpoint as stock
from helpers import MIB, Block, allocated, assert_identical, measure_allocator_peak, observe
from torch import nn

import lowtide
from lowtide import OffloadActivations, get_act_offloading_ctx_manager

PLAIN = contextlib.nullcontext()
ACTIVATION = MIB // 4  # one block's input


@pytest.fixture
def model(accelerator):
    model = nn.Sequential(*(Block(64, 0.1) for _ in range(3))).to(accelerator)
    step(model, PLAIN)  # workspaces and gradients are allocated before anything is measured
    return model


def forward(model, context, run=lambda block, x: block(x)):
    with context:
        x = torch.randn(8, 128, 64, device=next(model.parameters()).device, requires_grad=True) * 2
        for block in model:
            x = run(block, x)
        return x.sum()


def step(model, context, *run):
    model.zero_grad()
    loss = forward(model, context, *run)
    loss.backward()
    return loss.detach()


def assert_exact(model, action):
    assert_identical(observe(model, action, 2), observe(model, lambda m: step(m, PLAIN), 2))


def measure_retained_bytes(model, context, *run):
    """The bytes that stay on the device between forward and backward, excluding the leaf that `forward` creates."""
    device = next(model.parameters()).device
    before = allocated(device)
    loss = forward(model, context, *run)
    retained = allocated(device) - before
    loss.backward()
    return retained - ACTIVATION


def apply_sines(x, count):
    """Saves `count` tensors of the size of `x`, none of which the caller holds."""
    x = x * 2
    for _ in range(count):
        x = x.sin()
    return x.sum()


def create_leaf(device):
    return torch.linspace(0, 1, MIB // 4).to(device).requires_grad_()


# ---- keywords


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_pin_memory": False},
        {"use_streams": False},
        {"max_fwd_stash_size": 0},
        {"min_offload_size": 0},
        {"offload": "disk", "host_limit": 0},
        {"offload": "disk", "host_limit": "2MiB"},
    ],
    ids=str,
)
def test_it_is_exact_and_frees_the_device(model, options):
    context = OffloadActivations(**options)
    assert_exact(model, lambda m: step(m, context))
    assert measure_retained_bytes(model, context) < ACTIVATION / 4
    assert context.copied > 30 * ACTIVATION and context.not_freed == 0


@pytest.mark.parametrize(
    ("options", "copied"),
    [
        ({"min_offload_size": MIB}, 4),
        ({"min_offload_size": MIB + 1}, 0),
        ({"host_limit": "2MiB"}, 2),
        ({"offload": None}, 0),
    ],
    ids=str,
)
def test_limits_on_what_is_copied(accelerator, options, copied):
    x = create_leaf(accelerator)
    with OffloadActivations(**options) as context:
        loss = apply_sines(x, 4)
    assert context.copied == copied * MIB
    assert_identical(torch.autograd.grad(loss, x), torch.autograd.grad(apply_sines(x, 4), x))


def test_disk_holds_the_bytes(device, tmp_path):
    x = create_leaf(device)
    with OffloadActivations(offload="disk", offload_dir=tmp_path / "spill", host_limit=0) as context:
        loss = apply_sines(x, 4)
    assert context.copied == 4 * MIB
    assert_identical(torch.autograd.grad(loss, x), torch.autograd.grad(apply_sines(x, 4), x))
    del loss, context
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.parametrize(
    "options", [{"min_offload_size": -1}, {"max_fwd_stash_size": "5"}, {"offload": "tape"}], ids=str
)
def test_bad_values_are_named(options):
    with pytest.raises(lowtide.LowtideError, match=next(iter(options))):
        OffloadActivations(**options)


def test_ambiguous_positional_arguments_raise():
    OffloadActivations(True, False)
    for numbers in [(5,), (5, 1024), (1024, 5)]:
        with pytest.raises(lowtide.LowtideError, match="by keyword"):
            OffloadActivations(True, True, *numbers)
    with pytest.raises(lowtide.LowtideError, match="enable_activation_offloading=False or use_pin_memory=False"):
        get_act_offloading_ctx_manager(nn.Identity(), False)
    with pytest.raises(TypeError):
        get_act_offloading_ctx_manager(nn.Identity(), True, use_pin_memory=True)


@pytest.mark.parametrize(
    ("args", "options", "offloads"),
    [
        ((), {}, True),
        ((True,), {}, True),
        ((), {"enable_activation_offloading": True}, True),
        ((), {"enable_activation_offloading": False}, False),
        ((False, False), {}, True),
        ((True, True, 1024, 5, False), {}, True),
        ((True, True, 64 * MIB, 5), {}, False),
        ((), {"use_streams": False, "warn_if_no_head": False}, True),
    ],
    ids=str,
)
def test_ctx_manager_takes_torchtunes_and_trls_arguments(model, args, options, offloads):
    context = get_act_offloading_ctx_manager(model, *args, **options)
    assert (measure_retained_bytes(model, context) < ACTIVATION) == offloads


# ---- which tensors are offloaded, and to which backend


class GroupedScale(torch.autograd.Function):
    """Like grouped GEMM, it needs its sizes on the CPU."""

    @staticmethod
    def forward(ctx, x, sizes):
        ctx.save_for_backward(x, sizes)
        return x * int(sizes.sum())

    @staticmethod
    def backward(ctx, grad):
        x, sizes = ctx.saved_tensors
        assert (x.device, sizes.device.type) == (grad.device, "cpu")
        return grad * int(sizes.sum()), None


@pytest.mark.parametrize("options", [{}, {"offload": "disk", "host_limit": 0}], ids=str)
def test_a_cpu_tensor_saved_by_a_device_operator_stays_on_the_cpu(accelerator, options):
    x = create_leaf(accelerator)
    with OffloadActivations(**options):
        loss = GroupedScale.apply(x * 2, torch.ones(4096, dtype=torch.int64)).sum()
    loss.backward()
    assert_identical([x.grad], [torch.full_like(x, 8192)])


@pytest.mark.parametrize("options", [{}, {"use_pin_memory": False}, {"offload": "disk", "host_limit": 0}], ids=str)
def test_a_tensor_from_device_3_returns_there(accelerator, options):
    backend, third = torch.get_device_module(accelerator), torch.device(accelerator.type, 3)
    if backend.device_count() < 4:
        pytest.skip("needs four devices")
    x = create_leaf(third)
    before = allocated(third), allocated(accelerator)
    with backend.device(1), OffloadActivations(**options):
        y = (x * 2).sin()
    assert allocated(third) - MIB <= before[0] and allocated(accelerator) <= before[1]
    assert y.grad_fn._saved_self.device == third
    with backend.device(2):
        assert_identical(torch.autograd.grad(y.sum(), x), torch.autograd.grad(apply_sines(x, 1), x))


@pytest.mark.parametrize("use_streams", [True, False])
def test_backward_prefetches(accelerator, use_streams):
    x, allocated_bytes = create_leaf(accelerator), []
    with OffloadActivations(use_streams=use_streams):
        middle = (x * 2).sin().sin().sin().sin()
        middle.register_hook(lambda grad: allocated_bytes.append(allocated(accelerator)))
        loss = apply_sines(middle, 1)
        del middle
    before = allocated(accelerator)
    loss.backward()
    prefetched_count = (allocated_bytes[0] - before) // MIB - 1  # one is the gradient
    assert 1 <= prefetched_count <= 2 if use_streams else prefetched_count == 0


def test_parameters_are_never_copied(accelerator):
    layer, x = nn.Linear(512, 512).to(accelerator), torch.ones(1, 512, device=accelerator, requires_grad=True)
    frozen = nn.Linear(512, 512).to(accelerator).requires_grad_(False)
    with OffloadActivations(min_offload_size=4096) as context:
        loss = (frozen(layer(x)) @ layer.weight[:, :256]).sum() + (x * layer.weight).sum()
    assert loss.requires_grad and context.copied == 0


def test_ctx_manager_knows_buffers_and_detached_weights(accelerator):
    layer, x = nn.Linear(512, 512).to(accelerator), torch.ones(1, 512, device=accelerator, requires_grad=True)
    layer.register_buffer("table", torch.ones(512, 512, device=accelerator))
    with get_act_offloading_ctx_manager(layer, min_offload_size=4096) as context:
        loss = (x @ layer.table @ layer.weight.detach()).sum()
    assert loss.requires_grad and context.copied == 0


@pytest.mark.parametrize(
    "run",
    [
        lowtide.checkpoint,
        functools.partial(stock.checkpoint, use_reentrant=False),
        functools.partial(stock.checkpoint, use_reentrant=True),
    ],
    ids=["ours", "torchs", "reentrant"],
)
@pytest.mark.usefixtures("torchs_default_device")
def test_around_a_checkpoint_it_frees_the_block_inputs(model, run):
    context = OffloadActivations()
    assert_exact(model, lambda m: step(m, context, run))
    assert measure_retained_bytes(model, PLAIN, run) >= 3 * ACTIVATION
    assert measure_retained_bytes(model, context, run) < ACTIVATION / 4

    def step_inside_context(model):
        with context:
            return step(model, PLAIN, run)

    assert_exact(model, step_inside_context)


# ---- orders of events


def test_backward_inside_or_after_the_context(model, accelerator):
    context = OffloadActivations()

    def step_inside_context(model):
        with context:
            return step(model, PLAIN)

    assert_exact(model, step_inside_context)
    floor = allocated(accelerator)
    plain = measure_allocator_peak(accelerator, lambda: step(model, PLAIN)) - floor
    assert measure_allocator_peak(accelerator, lambda: step_inside_context(model)) - floor < 0.7 * plain
    assert measure_allocator_peak(accelerator, lambda: step(model, context)) - floor < 0.7 * plain


@pytest.mark.parametrize("options", [{}, {"offload": "disk", "host_limit": 0}], ids=str)
def test_forwards_in_flight_go_backward_in_any_order(accelerator, options):
    x, context = create_leaf(accelerator), OffloadActivations(**options)
    expected = [torch.autograd.grad(apply_sines(x, count), x)[0] for count in (1, 2, 3)]
    for order in itertools.permutations(range(3)):
        before, losses = allocated(accelerator), []
        for count in (1, 2, 3):
            with context:
                losses.append(apply_sines(x, count))
        assert allocated(accelerator) - before < MIB / 4
        assert_identical([torch.autograd.grad(losses[i], x)[0] for i in order], [expected[i] for i in order])


@pytest.mark.parametrize("options", [{}, {"offload": "disk", "host_limit": 0}], ids=str)
def test_repeated_unpacks(accelerator, options):
    x = create_leaf(accelerator)
    expected = torch.autograd.grad(apply_sines(x, 4), x)
    with OffloadActivations(**options):
        loss = apply_sines(x, 4)
    before = allocated(accelerator)
    for _ in range(3):
        loss.backward(retain_graph=True)
        assert_identical([x.grad], expected)
        x.grad = None
        assert allocated(accelerator) <= before


def test_double_backward(accelerator):
    def compute_second_gradient(context):
        with context:
            (grad,) = torch.autograd.grad(apply_sines(x, 3), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    x = create_leaf(accelerator)
    assert_identical(compute_second_gradient(OffloadActivations()), compute_second_gradient(PLAIN))


def test_abandoned_graphs_free_device_and_host_memory(accelerator):
    x, context = create_leaf(accelerator), OffloadActivations(host_limit="4MiB")
    before = allocated(accelerator)
    for fails in [False, True] * 4:
        with contextlib.suppress(ZeroDivisionError), context:
            loss = apply_sines(x, 4)
            loss = loss * (1 / (not fails))
        del loss
        assert context.copied == 4 * MIB  # so the host space was freed
        assert allocated(accelerator) <= before


def test_pending_graphs_are_not_prefetched_by_another_backward(accelerator):
    x, context, retained = create_leaf(accelerator), OffloadActivations(), []
    before = allocated(accelerator)
    for _ in range(8):
        with context:
            retained.append(apply_sines(x, 3))  # as a metric that is logged without detach()
            loss = apply_sines(x, 3)
        loss.backward()
        x.grad = None
    assert allocated(accelerator) - before < 3 * MIB


# ---- diagnostics


def test_repr_lists_tensors_that_the_caller_references(accelerator):
    x, context = create_leaf(accelerator), OffloadActivations()
    with context:
        kept = x.view(512, 512) * 2
        loss = kept.sin().sin().sum()
    assert (context.copied, context.not_freed) == (MIB, MIB)
    assert "caller still holds" in str(context) and "float32[512, 512]" in str(context)
    before = allocated(accelerator)
    del kept
    assert loss.requires_grad and allocated(accelerator) == before - MIB
    assert context.not_freed == 0 and "freed all" in str(context)


@pytest.mark.parametrize("holds", [True, False])
def test_it_warns_once_if_the_caller_holds_saved_tensors(accelerator, holds):
    x, context = create_leaf(accelerator), OffloadActivations()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            with context:
                kept = x * 2
                loss = (kept if holds else kept + 1).sin().sum()
            loss.backward()
    assert [("caller still holds" in str(w.message), w.filename) for w in caught] == [(True, __file__)] * holds


def test_repr_explains_why_nothing_is_offloaded_on_the_cpu():
    with OffloadActivations() as context:
        apply_sines(create_leaf("cpu"), 2).backward()
    assert context.copied == 0 and 'offload="disk"' in str(context)
