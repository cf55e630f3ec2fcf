"""The budget covers `optimizer.step()`, and offloaded state gives the same bits as resident state."""

import copy
import functools
import io
import random
import signal
import warnings

import pytest
import torch
from helpers import MIB, Transformer, allocated, assert_identical, measure_allocator_peak, tokens
from torch import nn

import lowtide

OPTIMIZERS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "Adamax": {},
    "AdamW": {},
    "ASGD": {"t0": 1},
    "Muon": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
}
needs_pinning = pytest.mark.skipif(
    torch.__version__ < "2.6" and not torch.cuda.is_available(), reason="this version of torch pins for CUDA only"
)
# On CUDA, the weights must be large beside cuBLAS's workspaces.
WIDTH, TRANSFORMER_WIDTH = (2048, 1024) if torch.cuda.is_available() else (96, 128)
FUSED = ("Adam", "AdamW", "SGD")


def create_mlp(device, depth=3, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(device)


def create_adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "foreach": True} | options)


def compute_loss(model, seed=0):
    first = next(model.parameters())
    inputs = torch.randn(4, first.shape[1], generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(first)).square().mean()


def train(model, optimizer, step_count=2):
    for index in range(step_count):
        optimizer.zero_grad()
        compute_loss(model, index).backward()
        optimizer.step()


def copy_training_state(model, optimizer):
    """The weights, and the keys and values of the optimizer's state, on the host."""
    state = optimizer.state_dict()["state"]
    items = [*model.parameters(), *(item for index in state for pair in state[index].items() for item in pair)]
    return [item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item for item in items]


def count_offloaded_bytes(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum(value.nbytes for value in values if value.is_cpu and value.dim())


def count_weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def assert_same_training(device, run, create_optimizer=create_adamw, create_model=create_mlp, budget="min"):
    """Returns the fitted model and its optimizer."""
    results = []
    for is_fitted in (False, True):
        model = create_model(device)
        if is_fitted:
            lowtide.fit(model, budget, exact=True)
        run(model, optimizer := create_optimizer(model))
        results.append(copy_training_state(model, optimizer))
    assert_identical(results[1], results[0])
    return model, optimizer


@pytest.fixture(autouse=True)
def allocate_workspaces(accelerator):
    """Budgets are relative to what is allocated, so that must include them."""
    compute_loss(create_mlp(accelerator, 2, 16)).backward()


@pytest.fixture
def offloaded(accelerator):
    """A model and an optimizer whose state is offloaded."""
    model = lowtide.fit(create_mlp(accelerator), "min")
    train(model, optimizer := create_adamw(model), 1)
    assert count_offloaded_bytes(optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    ("name", "implementation"),
    [(name, kind) for name in OPTIMIZERS for kind in ("foreach", "single")] + [(name, "fused") for name in FUSED],
)
def test_every_separable_optimizer_gives_the_same_bits(accelerator, name, implementation):
    if not hasattr(torch.optim, name) or (name, implementation) == ("Muon", "foreach"):
        pytest.skip("torch does not have it")
    options = {"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}

    def create_optimizer(model):
        if name == "Muon":
            return torch.optim.Muon([layer.weight for layer in model], ns_steps=1)
        return getattr(torch.optim, name)(model.parameters(), lr=0.01, **OPTIMIZERS[name], **options)

    model, optimizer = assert_same_training(accelerator, lambda *pair: train(*pair, 3), create_optimizer)
    assert name == "Adafactor" or count_offloaded_bytes(optimizer) >= 3 * model[0].weight.nbytes


def test_training_fits_a_device_of_2_6_times_the_weights(accelerator):
    def run(model, optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            for length in (16, 12):
                model(ids := tokens(accelerator, 2, length), ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    def create_training():
        torch.manual_seed(0)
        model = Transformer(depth=4, width=TRANSFORMER_WIDTH).to(accelerator)
        model.head.weight = model.embed.weight
        groups = [[p for p in model.parameters() if p.dim() == dimension] for dimension in (1, 2)]
        return model, torch.optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], foreach=True)

    run(*(pair := create_training()))
    expected = copy_training_state(*pair)
    del pair
    start_bytes = allocated(accelerator)
    model, optimizer = create_training()
    budget = start_bytes + int(2.6 * count_weight_bytes(model))
    lowtide.fit(model, budget)
    assert measure_allocator_peak(accelerator, lambda: run(model, optimizer)) <= budget
    assert_identical(copy_training_state(model, optimizer), expected)
    report = lowtide.report(model)
    assert report.devices[0].offloaded_state == count_offloaded_bytes(optimizer) > count_weight_bytes(model)
    assert "optimizer state is offloaded" in " ".join(repr(report).split())


@pytest.mark.parametrize("seed", range(8))
def test_random_loops_give_the_same_bits(accelerator, seed):
    """Budgets change, layers freeze, checkpoints load and the program edits the state."""

    def run(model, optimizer):
        rng, is_fitted = random.Random(seed), "_call_impl" in vars(model)
        weight_bytes = count_weight_bytes(model)
        for index in range(8):
            action, layer, factor = rng.randrange(6), rng.choice(model[1:]), rng.choice([2.7, 3.2, 4.5, 20])
            optimizer.zero_grad(set_to_none=True)
            if action <= 1 and is_fitted:
                other_bytes = (
                    allocated(accelerator)
                    - weight_bytes
                    - sum(v.nbytes for state in optimizer.state.values() for v in state.values() if not v.is_cpu)
                )
                lowtide.fit(model, f"{other_bytes + int(factor * weight_bytes)}B", exact=True)
            elif action == 2:
                layer.requires_grad_(not layer.weight.requires_grad)
            elif action == 3:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
            elif action == 4 and layer.weight in optimizer.state:
                optimizer.state[layer.weight]["exp_avg"].mul_(0.5)
            for _ in range(rng.choice([1, 3])):
                compute_loss(model, index).backward()
            optimizer.step()

    assert_same_training(accelerator, run, create_model=lambda device: create_mlp(device, 8))


def test_nothing_moves_when_everything_fits(accelerator, monkeypatch):
    monkeypatch.setattr("lowtide.optim.controller.run_chunked_step", None)
    _, optimizer = assert_same_training(accelerator, lambda *pair: train(*pair, 4), budget="auto")
    optimizer.load_state_dict(optimizer.state_dict())
    assert not count_offloaded_bytes(optimizer)


def test_foreach_temporaries_stay_within_the_budget(accelerator):
    model = create_mlp(accelerator, 16)
    budget = allocated(accelerator) + int(3.4 * count_weight_bytes(model))
    optimizer = create_adamw(lowtide.fit(model, budget))
    assert measure_allocator_peak(accelerator, lambda: train(model, optimizer, 3)) <= budget
    assert not count_offloaded_bytes(optimizer)


def test_foreach_temporaries_stay_within_the_budget_on_the_cpu():
    model = create_mlp("cpu", 16, 512)
    budget = int(4.3 * count_weight_bytes(model))
    with lowtide.measure("cpu") as measured:
        train(lowtide.fit(model, budget), create_adamw(model))
    assert measured.peak <= budget + 4 * MIB


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch does not have it")
@pytest.mark.parametrize("order", [1, -1])
def test_two_optimizers_share_the_budget(accelerator, order):
    model = create_mlp(accelerator, 16)
    budget = allocated(accelerator) + int(1.9 * count_weight_bytes(model))
    lowtide.fit(model, budget)
    optimizers = [torch.optim.Muon([layer.weight for layer in model[:8]], ns_steps=1), create_adamw(model[8:])]

    def run():
        for _ in range(5):
            compute_loss(model).backward()
            for optimizer in optimizers[::order]:
                optimizer.step()
                optimizer.zero_grad()

    assert measure_allocator_peak(accelerator, run) <= budget


def test_accumulation_gives_memory_to_activations(accelerator):
    def count_after_training(forward_count):
        model = Transformer(depth=2, width=TRANSFORMER_WIDTH).to(accelerator)
        lowtide.fit(model, allocated(accelerator) + 4 * count_weight_bytes(model), exact=True)
        optimizer, ids = create_adamw(model), tokens(accelerator, 2, TRANSFORMER_WIDTH // 2)
        for _ in range(forward_count):
            model(ids, ids).backward()
        optimizer.step()
        return count_offloaded_bytes(optimizer)

    assert count_after_training(8) > count_after_training(1)


def test_hooks_and_closures_run_once_and_in_order(accelerator):
    def run(model, optimizer):
        events = []

        def closure():
            optimizer.zero_grad()
            (loss := compute_loss(model)).backward()
            events.append(loss)
            return loss

        for _ in range(2):
            assert optimizer.step(closure) is events[-2 if len(events) > 1 else -1]
            if len(events) == 1:  # after lowtide's own hook exists
                optimizer.register_step_pre_hook(lambda *_: events.append(model[0].weight.detach().clone()))
                optimizer.register_step_post_hook(lambda *_: events.append(model[0].weight.detach().clone()))
        logs.append(events)

    logs = []
    assert_same_training(accelerator, run)
    assert len(logs[0]) == 4
    assert_identical(*logs)


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": None, "fused": True}], ids=["foreach", "fused"])
def test_a_grad_scaler_skips_the_same_steps(accelerator, options):
    def run(model, optimizer):
        scaler = torch.amp.GradScaler(accelerator.type, init_scale=4.0)
        for factor in (float("inf"), 1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(compute_loss(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    _, optimizer = assert_same_training(accelerator, run, lambda model: create_adamw(model, **options))
    assert count_offloaded_bytes(optimizer)
    assert all(state["step"] == 2 for state in optimizer.state.values())


def test_channels_last_and_scalar_parameters(accelerator):
    class Network(nn.Conv2d):
        def forward(self, x):
            return super().forward(x[:, :, None, None].expand(-1, -1, 3, 3)) * self.scale

    def create_model(device):
        torch.manual_seed(0)
        model = Network(32, 32, 3).to(device, memory_format=torch.channels_last)
        model.scale = nn.Parameter(torch.ones((), device=device))
        return model

    model, optimizer = assert_same_training(accelerator, train, create_model=create_model)
    state = optimizer.state[model.weight]["exp_avg"]
    assert state.is_cpu and state.stride() == model.weight.stride()


def test_lazy_parameters(accelerator):
    model = nn.Sequential(nn.LazyLinear(96, device=accelerator), nn.Linear(96, 96, device=accelerator))
    optimizer = create_adamw(lowtide.fit(model, "min"))
    model(torch.ones(4, 96, device=accelerator)).sum().backward()
    optimizer.step()
    assert count_offloaded_bytes(optimizer) == 4 * model[0].weight.nbytes


@needs_pinning
@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"foreach": None, "fused": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_slices_of_large_parameters_give_the_same_bits(accelerator, dtype, options):
    """On CUDA, these sizes have page-locked mappings, and span many thread blocks."""

    def create_model(device):
        torch.manual_seed(0)
        scale = 4 if device.type == "cuda" else 1
        sizes = [scale * 260, scale * 130, scale * 128 + 1, 67]
        return nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).to(device, dtype)

    create_optimizer = functools.partial(create_adamw, **options)
    model, optimizer = assert_same_training(accelerator, lambda *pair: train(*pair, 3), create_optimizer, create_model)
    assert optimizer.state[model[0].weight]["exp_avg"].is_pinned()


def test_a_checkpoint_is_plain_and_resumes_without_a_spike(accelerator, offloaded):
    model, optimizer = offloaded
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    assert b"lowtide" not in file.getvalue() and file.tell() < 3.3 * count_weight_bytes(model)

    def resume(model, optimizer):
        weights, state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
        model.load_state_dict(weights)
        start_bytes = allocated(accelerator)
        growths.append(measure_allocator_peak(accelerator, lambda: optimizer.load_state_dict(state)) - start_bytes)
        train(model, optimizer)

    growths = []
    resumed = assert_same_training(accelerator, resume)
    assert growths[1] < growths[0] / 20
    train(model, optimizer)
    assert_identical(copy_training_state(*resumed), copy_training_state(model, optimizer))


def test_references_stay_live_and_snapshots_do_not(accelerator):
    model = create_mlp(accelerator)
    train(model, optimizer := create_adamw(model), 1)
    reference, view = (optimizer.state[layer.weight]["exp_avg"] for layer in model[:2])
    view = view[0]
    train(lowtide.fit(model, "min"), optimizer, 1)
    snapshots = [reference.cpu(), reference.detach().cpu(), reference.data.to("cpu"), copy.deepcopy(reference)]
    expected = reference.clone().cpu()
    train(model, optimizer, 1)
    assert reference.is_cpu and reference is optimizer.state[model[0].weight]["exp_avg"]
    assert not torch.equal(reference, expected)
    assert all(type(snapshot) is torch.Tensor and torch.equal(snapshot, expected) for snapshot in snapshots)
    assert torch.equal(view, optimizer.state[model[1].weight]["exp_avg"][0])


def accumulate_slow_weights(state, parameter):
    """As Lookahead does, in the state of the optimizer that it wraps."""
    slow = state.setdefault("slow", parameter.detach().clone())
    parameter.data.copy_(slow.add_(parameter.data - slow, alpha=0.5))


def penalize_by_variance(state, parameter):
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad((state["exp_avg_sq"] * parameter.square()).sum(), parameter)
    parameter.sub_(gradient)


STATE_EDITS = {
    "random_pruning": lambda state, _: state["exp_avg"].mul_(torch.rand_like(state["exp_avg"]) > 0.5),
    "update_norm": lambda state, p: p.div_(1 + (state["exp_avg"] / state["exp_avg_sq"].sqrt() * p).norm().item()),
    "masked_reset": lambda state, p: state["exp_avg"].__setitem__(p > 0, 0),
    "masked_assignment": lambda state, p: state["exp_avg"].__setitem__(p > 0, p[p > 0]),
    "concatenation": lambda state, p: state.update(exp_avg=torch.cat([state["exp_avg"][1:], torch.zeros_like(p[:1])])),
    "view_write": lambda state, p: state["exp_avg"].data.view(-1).chunk(2)[0].normal_(),
    "cast_write": lambda state, p: state["exp_avg"].to(torch.float32).lerp_(p, 0.3),
    "cast": lambda state, p: p.add_(state["exp_avg"].to(torch.float16) * 2 + state["exp_avg"].new_ones(1)),
    "inference": torch.inference_mode()(lambda state, p: p.add_(state["exp_avg"].half() * 2)),
    "format": lambda state, p: p.add_(float(f"{state['exp_avg'][0, 0]:.6f}")),
    "out_argument": lambda state, p: torch.add(state["exp_avg"], p, out=state["exp_avg"]),
    "foreach": lambda state, p: torch._foreach_lerp_([state["exp_avg"]], [p], 0.3),
    "data_assignment": lambda state, _: setattr(state["exp_avg"], "data", state["exp_avg"].data * 0.5),
    "weight_swap": lambda state, p: setattr(p, "data", state["exp_avg"].clone()),
    "lookahead": accumulate_slow_weights,
    "backward": penalize_by_variance,
}


@pytest.mark.parametrize("name", STATE_EDITS)
def test_operators_on_offloaded_state_run_on_the_device(accelerator, name):
    def run(model, optimizer):
        for _ in range(2):
            train(model, optimizer, 1)
            with torch.no_grad():
                STATE_EDITS[name](optimizer.state[model[1].weight], model[1].weight)
        train(model, optimizer, 1)

    model, optimizer = assert_same_training(accelerator, run, create_model=lambda device: create_mlp(device, 2))
    assert optimizer.state[model[1].weight]["exp_avg"].is_cpu


def test_remove_returns_the_state(accelerator):
    def run(model, optimizer):
        train(model, optimizer)
        train(lowtide.remove(model), optimizer)

    _, optimizer = assert_same_training(accelerator, run)
    assert not count_offloaded_bytes(optimizer) and not optimizer._optimizer_step_pre_hooks
    assert {type(value) for state in optimizer.state.values() for value in state.values()} == {torch.Tensor}


def test_remove_returns_the_state_while_the_model_is_on_the_cpu(offloaded, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # keeps each parameter's identity
    model, optimizer = offloaded
    lowtide.remove(model.cpu())
    assert not count_offloaded_bytes(optimizer)


def test_state_that_does_not_fit_after_remove_still_works(accelerator, monkeypatch):
    def run(model, optimizer):
        train(model, optimizer)
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as caught:
            patch.setattr("lowtide.devices.get_free_and_total", lambda _: (0, 0))
            lowtide.remove(model)
        messages.extend(str(warning.message) for warning in caught)
        train(model, optimizer)

    messages = []
    assert count_offloaded_bytes(assert_same_training(accelerator, run)[1])
    assert len(messages) == 1 and "stays in host memory" in messages[0]


class NormalizedSGD(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
        super().step()


def create_with_duplicate(model):
    with pytest.warns(UserWarning, match="duplicate"):
        return torch.optim.Adam([*model.parameters(), model[0].weight], foreach=False)


@pytest.mark.parametrize(
    ("create_optimizer", "reason"),
    [
        (lambda model: NormalizedSGD(model.parameters(), 0.1, momentum=0.9), "not known to update"),
        (create_with_duplicate, "a parameter twice"),
    ],
)
def test_other_optimizers_are_left_as_they_are(accelerator, create_optimizer, reason):
    model, optimizer = assert_same_training(accelerator, train, create_optimizer)
    assert not count_offloaded_bytes(optimizer)
    assert any(reason in note for note in lowtide.report(model).notes)


def test_a_compiled_step_gets_its_state_back(accelerator):
    def run(model, optimizer):
        train(model, optimizer, 1)
        step = torch.compile(optimizer.step, backend="eager")
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                compute_loss(model).backward()
                step()
        torch.compiler.reset()

    model, optimizer = assert_same_training(accelerator, run, create_model=lambda device: create_mlp(device, 2))
    assert not count_offloaded_bytes(optimizer)
    assert "its step is compiled" in " ".join(lowtide.report(model).notes)


def test_ctrl_c_waits_for_the_end_of_the_step(accelerator, monkeypatch):
    def run(model, optimizer):
        train(model, optimizer)
        if "_call_impl" not in vars(model):
            return optimizer.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch, "_foreach_sqrt", create_faulty_sqrt(lambda: signal.raise_signal(signal.SIGINT)))
            optimizer.step()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_same_training(accelerator, run)
    finally:
        signal.signal(signal.SIGINT, previous)


def create_faulty_sqrt(fault):
    """Calls `fault` in the third chunk."""
    sqrt, calls = torch._foreach_sqrt, []

    def faulty_sqrt(tensors):
        calls.append(None)
        if len(calls) == 3:
            fault()
        return sqrt(tensors)

    return faulty_sqrt


def test_a_failed_step_keeps_the_state(offloaded, monkeypatch):
    model, optimizer = offloaded
    expected = optimizer.state[model[2].weight]["exp_avg"].clone()
    monkeypatch.setattr(torch, "_foreach_sqrt", create_faulty_sqrt(lambda: 1 / 0))
    with pytest.raises(lowtide.LowtideError, match=r"failed after updating \d of 6 parameters"):
        optimizer.step()
    assert torch.equal(optimizer.state[model[2].weight]["exp_avg"], expected)
    assert all(len(state) == 3 for state in optimizer.state.values())


@pytest.mark.parametrize(
    ("options", "advice"), [({"host_limit": "64KiB"}, "raise host_limit"), ({"offload": None}, 'offload="host"')]
)
def test_state_that_fits_nowhere_is_an_error_before_any_update(accelerator, options, advice):
    model = create_mlp(accelerator, 16)
    lowtide.fit(model, allocated(accelerator) + int(1.6 * count_weight_bytes(model)), **options)
    expected = copy_training_state(model, optimizer := create_adamw(model))
    with pytest.raises(lowtide.BudgetError, match=advice) as caught:
        train(model, optimizer)
    assert_identical(copy_training_state(model, optimizer), expected)
    lowest = caught.value.lowest
    del caught
    lowtide.fit(model, lowest, **options)
    assert measure_allocator_peak(accelerator, lambda: train(model, optimizer)) <= lowest


@needs_pinning
def test_state_beyond_host_limit_goes_to_disk(accelerator, tmp_path):
    def run(model, optimizer):
        if "_call_impl" in vars(model):
            lowtide.fit(model, "min", offload="disk", offload_dir=tmp_path, host_limit=f"{11 * WIDTH**2}B")
        train(model, optimizer, 3)

    model, optimizer = assert_same_training(accelerator, run)
    assert count_offloaded_bytes(optimizer) == 6 * model[0].weight.nbytes
    assert 0 < sum(optimizer.state[layer.weight]["exp_avg"].is_pinned() for layer in model) < 3
    assert not list(tmp_path.iterdir())


# ---- streamed weights


@needs_pinning
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"fused": True}),
        ("ASGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ],
)
def test_streamed_weights_are_updated_as_resident_ones_are(accelerator, name, options):
    """`fit` comes after the first step, as it may for a Trainer, which moves its model to the device."""

    def run(is_streamed):
        model, scaler = create_mlp(accelerator, 8), torch.amp.GradScaler(accelerator.type)
        model[1].weight = model[0].weight
        model[7].requires_grad_(False)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        for index in range(4):
            if index == 1 and is_streamed:
                lowtide.fit(model, "min", stream_to=accelerator, exact=True)
            model[7].requires_grad_(index > 1)
            optimizer.zero_grad()
            for seed in range(2):
                scaler.scale(compute_loss(model, seed)).backward()
            scaler.step(optimizer)
            scaler.update()
        if is_streamed:
            state = [value for state in optimizer.state.values() for value in state.values()]
            assert all(tensor.is_cpu for tensor in (*model.parameters(), *state))
            assert all(tensor.is_pinned() for tensor in (model[2].weight, model[2].weight.grad, *state) if tensor.dim())
        return [*copy_training_state(model, optimizer), *(parameter.grad for parameter in model.parameters())]

    assert_identical(run(is_streamed=True), run(is_streamed=False))


@needs_pinning
def test_pinning_leaves_shared_weights_where_they_are(accelerator):
    model = create_mlp("cpu")
    view, array = model[0].weight.detach(), model[1].weight.detach().numpy().copy()
    model[1].weight.data = torch.from_numpy(array)
    train(lowtide.fit(model, stream_to=accelerator), create_adamw(model))
    assert [layer.weight.is_pinned() for layer in model] == [False, False, True]
    assert torch.equal(view, model[0].weight) and torch.equal(torch.from_numpy(array), model[1].weight)
