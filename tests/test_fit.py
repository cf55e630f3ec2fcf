"""`fit` leaves a model unchanged, and raises for invalid arguments."""

import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    assert_same_as_plain,
    observe,
    saved,
    tokens,
    train_step,
)
from torch import nn

import lowtide
from lowtide import devices
from lowtide.fitting.budget import Budget
from lowtide.trace.recorder import get_current_trace


def get_partial_budget(device):
    """A budget that makes the small Transformer drop or move about half of what it saves."""
    others = allocated(device) if devices.get_allocator_counters(device) else 0  # only an allocator's counter sees them
    return 18 * MIB + (0 if device.type == "cpu" else others + 4 * MIB)


@pytest.mark.parametrize("offload", [None, "auto", "disk"])
@pytest.mark.parametrize("budget", ["min", "some"])
@pytest.mark.parametrize("variant", ["train", "eval", "autocast"])
def test_same_bits(device, offload, budget, variant):
    model, ids = Transformer().to(device).train(variant != "eval"), tokens(device, 12 if variant == "autocast" else 8)
    budget = get_partial_budget(device) if budget == "some" else budget

    def step(model):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=variant == "autocast"):
            loss = model(ids, ids)
        loss.backward()
        return loss

    fitted_copy = assert_same_as_plain(
        model, step, lambda m: lowtide.fit(m, budget, offload=offload, exact=budget == "min")
    )
    assert saved(fitted_copy).recomputed + saved(fitted_copy).offloaded > 4 * MIB


def test_the_model_is_unchanged():
    model = Transformer()
    before = type(model), inspect.signature(model.forward), repr(model), list(model.state_dict()), set(vars(model))
    assert lowtide.fit(model, "min") is model
    train_step(model, tokens("cpu"))
    assert before[:4] == (type(model), inspect.signature(model.forward), repr(model), list(model.state_dict()))
    assert set(vars(lowtide.remove(model))) == before[4]
    with pytest.raises(lowtide.LowtideError, match="not fitted"):
        lowtide.report(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fitted_and_has_its_own_weights(clone):
    model, ids = lowtide.fit(Transformer(), "min", offload="disk", exact=True), tokens("cpu")
    train_step(model, ids)
    model.zero_grad()
    fitted_copy = clone(model)
    train_step(fitted_copy, ids)
    assert fitted_copy.head.weight.grad is not None and model.head.weight.grad is None
    assert saved(fitted_copy).kept < MIB


def test_a_shallow_copy_runs_as_itself():
    model = lowtide.fit(nn.Dropout(0.5), "min")
    fitted_copy, x = copy.copy(model).eval(), torch.ones(99, requires_grad=True)
    assert torch.equal(fitted_copy(x), x) and not torch.equal(model(x), x)


def test_a_model_pickled_by_the_first_release_loads():
    settings = {"budget": "min", "offload": None, "offload_dir": None, "host_limit": None}
    stored = b"clowtide.attach\nrestore\n."
    model = nn.Linear(2, 2)
    pickle.loads(stored)("Fitted", model, settings).attach()
    assert lowtide.report(model).budget == "min"


def test_a_second_fit_replaces_the_first():
    model = lowtide.fit(lowtide.fit(Transformer(), "min"), "10GiB")
    for _ in range(2):
        train_step(model, tokens("cpu"))
    assert saved(model).recomputed == 0 < saved(model).kept


def test_nothing_is_recorded_without_gradients_or_once_plain_training_fits():
    model, ids, recorded = lowtide.fit(Transformer()), tokens("cpu"), []
    model.head.register_forward_hook(lambda *_: recorded.append(get_current_trace() is not None))
    with torch.no_grad():
        model(ids)
    with torch.inference_mode():
        model(ids)
    for batch in (ids, ids, ids[:2, :30]):
        train_step(model, batch)
    assert recorded == [False, False, True, False, False]


def test_a_fitted_model_is_freed_without_the_collector():
    model = lowtide.fit(Transformer(), "min")
    train_step(model, tokens("cpu"))
    weight = weakref.ref(model.head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_failed_step_leaves_the_model_usable(device, error, phase, offload):
    def fail(*_):
        raise error

    model, ids = Transformer().to(device), tokens(device)
    expected = observe(model, lambda m: train_step(m, ids))
    lowtide.fit(model, "min", offload=offload, exact=True)
    for _ in range(2):
        layer = model.blocks[3].up
        hook = layer.register_forward_hook(fail) if phase == "forward" else layer.weight.register_hook(fail)
        with pytest.raises(error):
            train_step(model, ids)
        hook.remove()
        assert get_current_trace() is None and gc.isenabled() and "data_ptr" not in vars(torch.Tensor)
        assert_identical(observe(model, lambda m: train_step(m, ids)), expected)


@pytest.mark.parametrize("offload", [None, "host"])
def test_an_abandoned_forward_frees_itself(accelerator, offload):
    model, ids = Transformer().to(accelerator), tokens(accelerator)
    lowtide.fit(model, get_partial_budget(accelerator), offload=offload)
    for _ in range(2):
        train_step(model, ids)
    before, count = allocated(accelerator), torch.get_device_module(accelerator).memory_allocated
    gc.disable()
    try:
        loss = model(ids, ids)
        assert count(accelerator) > before + MIB
        del loss
        assert count(accelerator) == before
    finally:
        gc.enable()


def test_two_threads_train_at_once():
    models, ids, actual = [Transformer(dropout=0) for _ in range(2)], tokens("cpu"), {}

    def compute_gradients(model):
        return [[train_step(model, ids), *(p.grad for p in model.parameters())] for _ in range(3)][-1]

    expected = [compute_gradients(model) for model in models]
    threads = [
        threading.Thread(target=lambda m=m: actual.update({m: compute_gradients(lowtide.fit(m, "min", exact=True))}))
        for m in models
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for model, gradients in zip(models, expected):
        assert_identical(actual[model], gradients)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("20GiB", 20 << 30),
        ("20 gb", 20 * 10**9),
        (" 1.5 GiB ", 3 << 29),
        ("512m", 512 << 20),
        ("8Gi", 8 << 30),
        ("2e9", 2 * 10**9),
        ("900 KiB", 900 << 10),
        (2e9, 2 * 10**9),
        (1 << 20, 1 << 20),
    ],
)
def test_sizes(text, nbytes):
    assert Budget.parse(text) == Budget("bytes", nbytes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 20}, '"20GiB"'),
        ({"budget": "20"}, '"20GiB"'),
        ({"budget": 0.5}, '"50%"'),
        ({"budget": True}, "20GiB"),
        ({"budget": None}, '"auto"'),
        ({"budget": "-2GiB"}, "positive"),
        ({"budget": float("nan")}, "positive"),
        ({"budget": "1,5 GB"}, "Write it as"),
        ({"budget": "20 gigs"}, "20 gigs"),
        ({"budget": "120%"}, "at most 100%"),
        ({"offload": "nvme"}, '"host" .* "disk"'),
        ({"offload": True}, '"host" .* "disk"'),
        ({"host_limit": "lots"}, "host_limit='lots'"),
        ({"offload_dir": "scratch"}, 'offload="disk"'),
        ({"offload": "disk", "offload_dir": __file__}, "Cannot offload to"),
    ],
)
def test_invalid_arguments_raise_at_the_call(options, message):
    model = lowtide.fit(nn.Linear(2, 2), "min")
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.fit(model, **options)
    assert lowtide.report(model).budget == "min"


def test_only_a_module_can_be_fitted():
    with pytest.raises(lowtide.LowtideError, match="function"):
        lowtide.fit(lambda x: x)


def test_the_offload_directory_may_start_with_a_tilde_and_stays_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = lowtide.fit(Transformer(), "min", offload="Disk", offload_dir="~/scratch/run")
    for _ in range(2):
        train_step(model, tokens("cpu"))
    assert saved(model).offloaded > 0
    assert list((tmp_path / "scratch/run").iterdir()) == []


def test_a_very_deep_graph_does_not_overflow_the_stack():
    class Deep(nn.Linear):
        def forward(self, x):
            x = super().forward(x).tanh()
            for _ in range(60_000):
                x = x.view(2, 2)
            return x.sum()

    model = lowtide.fit(Deep(4, 4), "min")
    model(torch.ones(4)).backward()
    assert model.weight.grad.isfinite().all()
