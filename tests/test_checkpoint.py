"""checkpoint, checkpoint_sequential and checkpoint_wrapper, beside plain PyTorch and torch's checkpoint."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from helpers import (
    MIB,
    Block,
    Transformer,
    allocated,
    assert_identical,
    assert_same_as_plain,
    measure_allocator_peak,
    observe,
    tokens,
)
from torch import nn

import lowtide

torch_checkpoint = functools.partial(stock.checkpoint, use_reentrant=False)
ACTIVATION = MIB // 4  # one block's input
TOLERANCE_BYTES = 1024  # for a few tiny tensors, such as scalars, that replay holds longer
#: One `Block` saves 13 tensors. Each has a checksum from the forward and one from replay, of a 512-byte block each.
BLOCK_CHECKSUM_BYTES = 13 * 2 * 512


def call_directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def create_blocks(device, depth=3):
    return nn.Sequential(*(Block(64, 0.1) for _ in range(depth))).to(device)


def create_batch(device):
    return torch.randn(8, 128, 64, device=device)


def forward(model, run):
    x = create_batch(next(model.parameters()).device)
    for block in model:
        x = run(block, x)
    return x.sum()


def step(model, run=call_directly):
    model.zero_grad()
    loss = forward(model, run)
    loss.backward()
    return loss.detach()


def assert_exact(model, run, step=step):
    assert_identical(observe(model, lambda m: step(m, run), 2), observe(model, lambda m: step(m, call_directly), 2))


def measure_retained_bytes(model, run=call_directly):
    """The bytes that stay on the device between forward and backward."""
    device = next(model.parameters()).device
    model.zero_grad()
    before = allocated(device)
    loss = forward(model, run)
    retained_bytes = allocated(device) - before
    loss.backward()
    return retained_bytes


def measure_peak(model, action):
    action()  # workspaces are allocated once
    model.zero_grad()
    device = next(model.parameters()).device
    return -allocated(device) + measure_allocator_peak(device, action)


# ---- keywords


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_reentrant": True, "early_stop": False},
        {"use_reentrant": False, "determinism_check": "none"},
        {"preserve_rng_state": False},
        {"debug": True},
        {"context_fn": stock.noop_context_fn},
    ],
    ids=lambda options: "-".join(options),
)
def test_torchs_keywords_are_exact_and_free_memory(accelerator, options):
    model, run = create_blocks(accelerator, 2), functools.partial(lowtide.checkpoint, **options)
    assert_exact(model, run)
    assert measure_retained_bytes(model, run) < 2.5 * ACTIVATION


def test_other_keywords_and_structures_reach_the_function(device):
    def function(pair, *, scale, block):
        return {"out": block(pair[0] * pair[1]) * scale, "note": "text"}

    def run_with(run):
        return lambda block, x: run(function, [x, x.cos()], scale=3, block=block)["out"]

    model = create_blocks(device, 2)
    assert_exact(model, lowtide.checkpoint, lambda m, run: step(m, run_with(run)))


def test_unsupported_keywords_raise():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(lowtide.LowtideError, match='"default" or "none"'):
        lowtide.checkpoint(torch.sin, x, determinism_check="strict")
    with pytest.raises(lowtide.LowtideError, match="nullcontext"):
        lowtide.checkpoint(torch.sin, x, context_fn=lambda: (contextlib.nullcontext(), torch.no_grad()))


def test_the_forward_context_is_entered():
    def contexts():
        return torch.autocast("cpu", torch.bfloat16), contextlib.nullcontext()

    assert lowtide.checkpoint(nn.Linear(4, 4), torch.ones(4, 4), context_fn=contexts).dtype == torch.bfloat16


def test_without_gradients_it_only_calls():
    with torch.no_grad():
        assert not lowtide.checkpoint(nn.Linear(4, 4), torch.ones(4)).requires_grad


# ---- selective policies


def create_selective_options(choice, chosen=torch.ops.aten.addmm.default):
    """Applies the policy `choice` to one operator, by default the linear layers', and recomputes the rest."""
    if not hasattr(getattr(stock, "CheckpointPolicy", None), choice):
        pytest.skip(f"this version of torch has no {choice}")

    def policy(context, op, *args, **kwargs):
        return stock.CheckpointPolicy[choice if op is chosen else "PREFER_RECOMPUTE"]

    return {"context_fn": functools.partial(stock.create_selective_checkpoint_contexts, policy)}


@pytest.mark.parametrize("strength", ["MUST", "PREFER"])
@pytest.mark.parametrize(
    ("choice", "min_count", "max_count"), [("SAVE", 16, 21), ("RECOMPUTE", 0, 2.5), ("CPU_OFFLOAD", 0, 2.5)]
)
def test_selective_policies_decide_what_stays_on_the_device(accelerator, strength, choice, min_count, max_count):
    model, run = (
        create_blocks(accelerator, 2),
        functools.partial(lowtide.checkpoint, **create_selective_options(f"{strength}_{choice}")),
    )
    assert_exact(model, run)
    assert min_count * ACTIVATION <= measure_retained_bytes(model, run) < max_count * ACTIVATION


def count_erfs_in_backward(loss):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    return sum(event.name == "aten::erf" for event in profile.events())


@pytest.mark.parametrize("choice", ["MUST_SAVE", "MUST_CPU_OFFLOAD", "MUST_RECOMPUTE"])
def test_what_a_policy_saves_or_offloads_is_not_recomputed(device, choice):
    x = create_batch(device).requires_grad_()
    loss = lowtide.checkpoint(
        lambda x: x.erf().sin().sin(), x, **create_selective_options(choice, torch.ops.aten.erf.default)
    )
    assert bool(count_erfs_in_backward(loss.sum())) == (choice == "MUST_RECOMPUTE")
    assert_identical([x.grad], torch.autograd.grad(x.erf().sin().sin().sum(), x))


def test_a_list_of_operators_is_a_policy(accelerator):
    create_selective_options("MUST_SAVE")
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model, run = create_blocks(accelerator, 2), functools.partial(lowtide.checkpoint, context_fn=contexts)
    assert_exact(model, run)
    assert measure_retained_bytes(model, run) >= 16 * ACTIVATION


def test_a_selective_inner_region_recomputes_no_more_than_torchs():
    options = create_selective_options("MUST_SAVE", torch.ops.aten.erf.default)

    def count_erfs(run):
        def outer(x):
            return run(lambda y: y.erf().sin(), x.sin(), **options).sin().sin()

        return count_erfs_in_backward(run(outer, create_batch("cpu").requires_grad_()).sum())

    assert count_erfs(lowtide.checkpoint) <= count_erfs(torch_checkpoint)


# ---- memory and nesting


@pytest.mark.usefixtures("torchs_default_device")
def test_peak_is_no_more_than_torchs(accelerator):
    model = create_blocks(accelerator, 4)
    ours, torchs, plain = (
        measure_peak(model, functools.partial(step, model, run))
        for run in (lowtide.checkpoint, torch_checkpoint, call_directly)
    )
    assert ours <= torchs + TOLERANCE_BYTES + 4 * BLOCK_CHECKSUM_BYTES < plain / 2


def nest(outer, inner):
    def run_group(group, x):
        for block in group:
            x = inner(block, x)
        return x

    return lambda group, x: outer(run_group, group, x)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (lowtide.checkpoint, lowtide.checkpoint),
        (lowtide.checkpoint, torch_checkpoint),
        (torch_checkpoint, lowtide.checkpoint),
    ],
    ids=["ours", "torchs-inside", "torchs-outside"],
)
@pytest.mark.usefixtures("torchs_default_device")
def test_regions_nest(accelerator, outer, inner):
    model, run = nn.Sequential(create_blocks(accelerator), create_blocks(accelerator)), nest(outer, inner)
    assert_exact(model, run)
    assert measure_retained_bytes(model, run) < 2.5 * ACTIVATION
    torchs = measure_peak(model, lambda: step(model, nest(torch_checkpoint, torch_checkpoint)))
    assert measure_peak(model, lambda: step(model, run)) <= torchs + TOLERANCE_BYTES + 6 * BLOCK_CHECKSUM_BYTES


# ---- devices, randomness and autocast


@pytest.mark.filterwarnings("error")
def test_randomness_on_several_devices_with_no_tensor_arguments(accelerator):
    last = torch.device(accelerator.type, torch.get_device_module(accelerator).device_count() - 1)
    devices = [torch.device("cpu"), accelerator, last]
    weights = [torch.randn(256, 256).to(device).requires_grad_() for device in devices]

    def function():
        return sum((F.dropout(w.sin()) * torch.rand_like(w)).sin().sum().to(accelerator) for w in weights)

    def collect_results(run):
        torch.manual_seed(1)
        loss = run(function)
        between = [torch.rand(2, device=device) for device in devices]
        grads = torch.autograd.grad(loss, weights)
        return [loss, *between, *grads, *(torch.rand(2, device=device) for device in devices)]

    assert_identical(collect_results(lowtide.checkpoint), collect_results(call_directly))
    before = allocated(last)
    loss = lowtide.checkpoint(function)
    assert loss.requires_grad and allocated(last) - before < weights[0].nbytes


def test_autocast(device):
    def autocast_step(model, run):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = forward(model, run)
        loss.backward()
        return loss.detach()

    assert_exact(create_blocks(device, 2), lowtide.checkpoint, autocast_step)


def test_autocasts_weight_copies_are_not_held_until_backward(accelerator, cached_casts):
    model = create_blocks(accelerator)

    def measure_bytes_before_backward(run):
        with torch.autocast(accelerator.type, torch.bfloat16):
            loss = forward(model, run)
        assert loss.requires_grad  # its graph holds the saved tensors
        return allocated(accelerator)

    expected = measure_bytes_before_backward(torch_checkpoint)
    assert measure_bytes_before_backward(lowtide.checkpoint) <= expected + len(model) * BLOCK_CHECKSUM_BYTES


def test_each_device_has_its_own_autocast(accelerator):
    host_layer, device_layer = nn.Linear(128, 128), nn.Linear(128, 128).to(accelerator)

    def function(x):
        y = host_layer(x).sin()
        z = device_layer(y.float().to(accelerator)).sin()
        assert (y.dtype, z.dtype) == (torch.bfloat16, torch.float16)
        return z.float().sum()

    def collect_results(run):
        with torch.autocast("cpu", torch.bfloat16), torch.autocast(accelerator.type, torch.float16):
            loss = run(function, torch.linspace(0, 1, 128 * 128).view(128, 128))
        return [loss, *torch.autograd.grad(loss, [host_layer.weight, device_layer.weight])]

    assert_identical(collect_results(lowtide.checkpoint), collect_results(call_directly))


# ---- inputs that need no gradient


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_reentrant", [None, True])
def test_integer_ids_and_frozen_layers_train(device, use_reentrant):
    model, ids = Transformer(depth=2).to(device), tokens(device, rows=4)

    def ids_step(model, run):
        model.zero_grad()
        run(model, ids, ids).backward()

    run = functools.partial(lowtide.checkpoint, use_reentrant=use_reentrant)
    assert_exact(model, run, ids_step)
    model.requires_grad_(False).blocks[1].up.requires_grad_()
    assert_exact(model, run, ids_step)
    ids_step(model, run)
    assert [p.grad is not None for p in model.parameters()] == [p.requires_grad for p in model.parameters()]


def test_an_image_gets_no_gradient(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).to(device)
    image = torch.randn(4, 3, 32, 32, device=device)
    lowtide.checkpoint(model, image, use_reentrant=True).sum().backward()
    assert image.grad is None and not image.requires_grad
    assert model[0].weight.grad is not None


# ---- checkpoint_sequential


@pytest.mark.parametrize("segments", [1, 2, 5])
@pytest.mark.usefixtures("torchs_default_device")
def test_sequential_is_exact_and_holds_no_more_than_torchs(accelerator, segments):
    def ours(blocks, x):
        return lowtide.checkpoint_sequential(blocks, segments, x, use_reentrant=False, preserve_rng_state=True)

    def torchs(blocks, x):
        return stock.checkpoint_sequential(blocks, segments, x, use_reentrant=False)

    model = nn.Sequential(create_blocks(accelerator, 5))
    assert_exact(model, ours)
    assert (
        measure_retained_bytes(model, ours)
        <= measure_retained_bytes(model, torchs) + TOLERANCE_BYTES + 4 * BLOCK_CHECKSUM_BYTES // 2
    )


@pytest.mark.parametrize("segments", [0, 3, 1.5])
def test_sequential_raises_for_invalid_segments(segments):
    with pytest.raises(lowtide.LowtideError, match="between 1 and"):
        lowtide.checkpoint_sequential([torch.sin, torch.cos], segments, torch.ones(1))


# ---- checkpoint_wrapper


def wrap(model, offload_to_cpu):
    for block in model:
        assert lowtide.checkpoint_wrapper(block, offload_to_cpu) is block
    return model


@pytest.mark.parametrize("offload_to_cpu", [False, True])
def test_wrapper_is_exact_and_keeps_the_state_dict(device, offload_to_cpu):
    model = create_blocks(device)
    wrapped = assert_same_as_plain(model, step, lambda m: wrap(m, offload_to_cpu))
    assert list(wrapped.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("depth", [1, 4])
def test_offload_to_cpu_frees_the_inputs_on_every_step(accelerator, depth):
    model = create_blocks(accelerator, depth)
    kept, offloaded = wrap(copy.deepcopy(model), False), wrap(model, True)
    step(kept)
    assert depth * ACTIVATION <= measure_retained_bytes(kept) < (depth + 0.5) * ACTIVATION
    assert max(measure_retained_bytes(offloaded) for _ in range(4)) < ACTIVATION / 2


def test_offload_to_cpu_frees_the_inputs_with_several_forwards_in_flight(accelerator):
    model = wrap(create_blocks(accelerator), True)
    for _ in range(2):
        step(model)
        before, losses = allocated(accelerator), []
        for _ in range(3):
            losses.append(forward(model, call_directly))
            assert allocated(accelerator) - before < ACTIVATION / 2
        sum(losses).backward()


def test_offload_to_cpu_lowers_the_peak(accelerator):
    model = create_blocks(accelerator, 8)
    model.requires_grad_(False)[0].norm1.requires_grad_()  # or gradients would use the memory that the inputs free
    kept, offloaded = wrap(copy.deepcopy(model), False), wrap(model, True)
    assert measure_peak(offloaded, lambda: step(offloaded)) <= measure_peak(kept, lambda: step(kept)) - 4 * ACTIVATION


def test_remove_undoes_the_wrapper(accelerator):
    model = create_blocks(accelerator, 2)
    step(model)
    plain = measure_retained_bytes(model)
    assert measure_retained_bytes(lowtide.remove(wrap(model, True))) == plain


def test_without_a_function_it_is_a_decorator(accelerator):
    model = create_blocks(accelerator, 2)

    def decorated(block, x):
        return lowtide.checkpoint(preserve_rng_state=True)(block.forward)(x)

    assert_exact(model, decorated)
    assert measure_retained_bytes(model, decorated) < measure_retained_bytes(model) / 4


@pytest.mark.parametrize("respect", [False, True])
def test_outer_hooks_get_what_a_policy_saves_on_request(respect):
    create_selective_options("MUST_SAVE")
    x, packed = torch.randn(128, 128, requires_grad=True), []
    policy = lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.nbytes) or t.clone(), lambda t: t):
        y = lowtide.checkpoint(lambda x: (x @ x).sin().sum(), x, context_fn=policy, respect_saved_tensors_hooks=respect)
    assert packed == [x.nbytes] * (1 + respect)
    assert_identical(torch.autograd.grad(y, x), torch.autograd.grad((x @ x).sin().sum(), x))
