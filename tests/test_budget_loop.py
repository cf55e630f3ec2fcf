"""Budgets in training loops that are more than one forward and one backward of a fixed size."""

import copy
import gc
import itertools
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    interpolate_budget,
    measure_allocator_peak,
    observe,
    tokens,
    train_step,
)
from torch import nn

import lowtide
from lowtide.offload.storage import OffloadedStorage
from lowtide.trace.replay import Replayer

pytestmark = pytest.mark.filterwarnings("error:lowtide")


@pytest.fixture
def accelerator(accelerator):
    measure_allocator_peak(accelerator, lambda: None)  # skips if the device has no statistics
    return accelerator


def build_network(depth, device):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.Tanh()))).to(device)


def measure_peak(device, action):
    gc.collect()
    with lowtide.measure(device) as measured:
        action()
    return measured.peak


@pytest.fixture
def set_capacity(accelerator):
    """Lets the device's tensors grow by the given bytes."""

    def limit(nbytes):
        if accelerator.type == "sim":
            torch.sim.set_capacity(accelerator, nbytes and allocated(accelerator) + nbytes)
        else:
            pytest.skip("CUDA's allocator reserves in units that are too large for these models")

    yield limit
    if accelerator.type == "sim":
        limit(0)


# ---- growth that the arguments' shapes do not show


class Growing(nn.Module):
    """Only torch's own layers are called, so none of them can be a step of its own."""

    def __init__(self, device):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(16)).to(device)
        self.row_count, self.repeat_count = 512, 1

    def forward(self, sizes=()):
        hidden = torch.randn(self.row_count + sum(sizes), 32, device=self.layers[0].weight.device)
        for layer in [*self.layers] * self.repeat_count:
            hidden = nn.functional.dropout(layer(hidden).tanh(), 0.1)
        return hidden.square().mean()


@pytest.mark.parametrize(("cause", "small_step_count"), [("argument", 1), ("attribute", 3), ("loop", 2)])
def test_an_unrecorded_step_that_grows_holds_the_budget(device, cause, small_step_count):
    model = Growing(device)
    budget = 14 * MIB + (0 if device.type == "cpu" else allocated(device))
    fitted, peaks = lowtide.fit(copy.deepcopy(model), budget, exact=True), []

    def create_step():
        indices = iter(range(100))

        def step(model):
            is_large = next(indices) >= small_step_count
            model.row_count = 8192 if is_large and cause == "attribute" else 512
            model.repeat_count = 12 if is_large and cause == "loop" else 1
            model.zero_grad()
            peaks.append(
                measure_peak(device, lambda: model(np.array([7680 * (is_large and cause == "argument")])).backward())
            )

        return step

    assert_identical(*(observe(each, create_step(), small_step_count + 3) for each in (fitted, model)))
    trace_bytes = 5 * MIB * (device.type == "cpu")  # the heap also holds the recorded operators
    assert max(peaks[: small_step_count + 3]) <= budget + trace_bytes < max(peaks) / 1.5


def test_a_step_that_grows_under_auto_does_not_run_out_of_memory(accelerator, set_capacity):
    model = lowtide.fit(Growing(accelerator))
    set_capacity(6 * MIB)
    for row_count in [32] * 8 + [4096, 32, 32, 4096, 4096]:
        model.row_count = row_count
        model().backward()
    assert lowtide.report(model).total.recomputed + lowtide.report(model).total.offloaded > 0


# ---- failed allocations


def test_a_periodic_loss_runs_out_of_memory_only_once(accelerator, set_capacity):
    model, critic = lowtide.fit(build_network(24, accelerator)), build_network(16, accelerator)
    batch, failed_steps = torch.randn(4096, 32).to(accelerator), []
    set_capacity(20 * MIB)
    for index in range(9):
        try:
            (critic(model(batch)) if index % 3 == 2 else model(batch)).square().mean().backward()
        except torch.OutOfMemoryError:
            failed_steps.append(index)
        gc.collect()
    assert failed_steps == [2]


@pytest.mark.parametrize("owner", [Replayer, OffloadedStorage], ids=["replay", "fetch"])
@pytest.mark.parametrize("failing_call", [0, 2, 5])
def test_backward_recovers_from_a_failed_allocation(accelerator, monkeypatch, owner, failing_call):
    model, ids = Transformer(4).to(accelerator), tokens(accelerator, 4, 64)
    name, expected = "run" if owner is Replayer else "prefetch", observe(model, lambda m: train_step(m, ids), 2)
    lowtide.fit(
        model,
        "min" if owner is OffloadedStorage else interpolate_budget(model, lambda: train_step(model, ids), 0.4),
        exact=True,
    )
    method, call_counter = getattr(owner, name), itertools.count()

    def fail_once(*args):
        if next(call_counter) == failing_call:
            raise torch.cuda.OutOfMemoryError("out of memory")
        return method(*args)

    if owner is OffloadedStorage:
        train_step(model, ids)  # the first step offloads nothing
    monkeypatch.setattr(owner, name, fail_once)
    assert_identical(observe(model, lambda m: train_step(m, ids), 2), expected)
    assert next(call_counter) > failing_call + 1


# ---- several forwards and several models


def test_a_cell_that_is_called_in_a_loop_holds_any_budget_above_the_lowest(device):
    cell = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 16)).to(device)

    def step():
        states = [torch.randn(1024 if device.type == "cpu" else 256, 16).to(device)]
        for _ in range(24):
            states.append(states[-1] + 0.1 * cell(states[-1]))
        torch.stack(states).square().mean().backward()

    sampling_error = 6 * MIB * (device.type == "cpu")  # heap samples can miss the peak of a short loss
    plain_peak = measure_peak(device, step)
    lowtide.fit(cell, "min", exact=True)
    lowest_peak = measure_peak(device, step)
    for share in (0.25, 0.8):
        lowtide.fit(cell, budget := int(lowest_peak + (plain_peak - lowest_peak) * share), exact=True)
        assert max(measure_peak(device, step) for _ in range(3)) <= budget + sampling_error
        assert lowtide.report(cell).to_dict()["devices"][0]["predicted"] <= budget


def test_models_that_are_fitted_together_share_one_budget(device):
    encoder, decoder, batch = build_network(12, device), build_network(12, device), torch.randn(4096, 32).to(device)
    encoder.register_buffer("table", torch.zeros(MIB, device=device))
    plain = nn.Sequential(copy.deepcopy(encoder), copy.deepcopy(decoder))
    budget = 9 * MIB + (0 if device.type == "cpu" else allocated(device) - 4 * MIB)
    assert lowtide.fit([encoder, decoder], budget) == [encoder, decoder]

    def step(model):
        model.zero_grad()
        model(batch).square().mean().backward()

    assert_identical(observe(nn.Sequential(encoder, decoder), step), observe(plain, step))
    report = lowtide.report([encoder, decoder])
    assert report.total == lowtide.report(encoder).total + lowtide.report(decoder).total
    assert "Sequential[0]." in str(report) and "Sequential[1]." in report.to_html()
    (part,) = report.to_dict()["devices"]
    assert part["at_peak"]["weights"] > 4 * MIB and part["predicted"] <= budget * 1.03
    if device.type != "cpu":
        assert measure_allocator_peak(device, lambda: step(nn.Sequential(encoder, decoder))) <= budget
    lowtide.remove((encoder, decoder))
    with pytest.raises(lowtide.LowtideError, match="not fitted"):
        lowtide.report(encoder)


@pytest.mark.parametrize("models", [[], [nn.Linear(2, 2), "decoder"]])
def test_a_list_must_have_only_modules(models):
    with pytest.raises(lowtide.LowtideError, match=r"Expected a torch\.nn\.Module"):
        lowtide.fit(models)


# ---- gradients


@pytest.mark.parametrize("penalty_period", [1, 3])
def test_a_gradient_penalty_holds_the_budget(accelerator, penalty_period):
    model, batch = build_network(16, accelerator), torch.randn(2048, 32).to(accelerator).requires_grad_()
    peaks = []

    def step(model):
        def run():
            loss = model(batch).square().mean()
            if len(peaks) % penalty_period == penalty_period - 1:
                loss = loss + torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum()
            loss.backward(inputs=[*model.parameters()])

        model.zero_grad()
        peaks.append(measure_allocator_peak(accelerator, run))

    fitted, floor = copy.deepcopy(model), allocated(accelerator)
    expected = observe(model, step, 6)
    budget = floor + int((max(peaks) - floor) * 0.8)
    peaks.clear()
    assert_identical(observe(lowtide.fit(fitted, budget), step, 6), expected)
    assert max(peaks) <= budget


def test_a_gradient_penalty_that_cannot_be_offloaded_raises_with_a_sufficient_budget():
    model, batch = build_network(16, "cpu"), torch.randn(8192, 32, requires_grad=True)

    def step():
        torch.autograd.grad(model(batch).sum(), batch, create_graph=True)[0].square().sum().backward()

    lowtide.fit(model, "20MiB")
    with pytest.raises(lowtide.BudgetError, match="create_graph=True") as caught:
        step()
    lowtide.fit(model, caught.value.lowest)
    step()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch 2.10 added grad_dtype")
def test_the_lowest_budget_allows_for_float32_gradients_of_bfloat16_weights(accelerator):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(accelerator, torch.bfloat16)
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    batch = torch.randn(8, 256).to(accelerator, torch.bfloat16)
    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.fit(model, allocated(accelerator) + MIB // 2, exact=True)(batch).sum().backward()
    lowtide.fit(model, budget := caught.value.lowest, exact=True).zero_grad()
    del caught
    assert measure_allocator_peak(accelerator, lambda: model(batch).sum().backward()) <= budget


# ---- errors


@pytest.fixture
def refused():
    model = lowtide.fit(build_network(4, "cpu"), "1MiB")
    with pytest.raises(lowtide.BudgetError) as caught:
        model(torch.randn(8192, 32)).sum().backward()
    return model, caught.value


def test_batch_size_finders_recognize_a_budget_error(refused):
    _, error = refused
    assert isinstance(error, torch.cuda.OutOfMemoryError)
    assert (copied := pickle.loads(pickle.dumps(error))).args == error.args and copied.lowest == error.lowest
    assert pytest.importorskip("accelerate.utils.memory").should_reduce_batch_size(error)
    assert pytest.importorskip("lightning.pytorch.utilities.memory").is_oom_error(error)


def test_the_report_describes_a_refused_step(refused):
    model, error = refused
    assert MIB < lowtide.report(model).to_dict()["devices"][0]["predicted"] <= error.lowest
