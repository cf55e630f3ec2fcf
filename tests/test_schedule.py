"""Steps that record only what their plan replays keep plain PyTorch's bits and the budget, however they deviate."""

import copy
import gc

import pytest
import torch
from helpers import (
    Transformer,
    assert_identical,
    cross_entropy,
    interpolate_budget,
    measure_allocator_peak,
    observe,
    tokens,
    train_step,
)
from torch import nn

import lowtide
from lowtide import _torch
from lowtide.trace.builder import TraceBuilder

pytestmark = pytest.mark.skipif(not _torch.KNOWS_GRAPH_RETENTION, reason="this version of torch records every operator")
WARMUP_STEPS = 4


@pytest.fixture
def recorded_ops(monkeypatch):
    names, record = [], TraceBuilder.record

    def record_and_count(trace, op_info, *args):
        names.append(op_info.name)
        return record(trace, op_info, *args)

    monkeypatch.setattr(TraceBuilder, "record", record_and_count)
    return names


def fit_and_warm_up(model, step, share=0.6):
    """Returns the fitted copy and its budget."""
    fitted = copy.deepcopy(model)
    budget = interpolate_budget(fitted, lambda: step(fitted), share)
    lowtide.fit(fitted, budget, exact=True)
    for _ in range(WARMUP_STEPS):
        step(fitted)
    return fitted, budget


def observe_and_free(model, step, step_count):
    """Frees the gradients, which would count against the other model's budget."""
    results = observe(model, step, step_count)
    model.zero_grad()
    gc.collect()
    return results


def test_a_planned_step_records_fewer_operators(accelerator, recorded_ops):
    model, ids = Transformer(depth=4).to(accelerator), tokens(accelerator)
    fitted, budget = fit_and_warm_up(model, lambda m: train_step(m, ids), 0.8)
    full_count = len(recorded_ops) // WARMUP_STEPS
    recorded_ops.clear()
    assert measure_allocator_peak(accelerator, lambda: train_step(fitted, ids)) <= budget
    assert len(recorded_ops) < full_count * 0.8


def test_a_shorter_batch_follows_the_schedule(accelerator):
    model, batches = Transformer(depth=3).to(accelerator), [tokens(accelerator, length=n) for n in (128, 120)]
    expected = observe_and_free(model, lambda m: train_step(m, batches[1]), 1)
    fitted, _ = fit_and_warm_up(model, lambda m: train_step(m, batches[0]))
    assert_identical(observe(fitted, lambda m: train_step(m, batches[1]), 1), expected)


DEVIATIONS = {
    "extra operator": lambda x: x.sin(),
    "in-place write": lambda x: x.mul_(0.5),
    "write through data": lambda x: (x.data.mul_(0.5), x)[1],
    "unused branch": lambda x: (x.exp(), x)[1],
}


@pytest.mark.parametrize("deviation", DEVIATIONS)
@pytest.mark.parametrize("layer", ["blocks.0.qkv", "blocks.1.up", "blocks.1.norm2", "blocks.2.down", "head"])
def test_a_deviation_keeps_bits_and_budget(accelerator, layer, deviation):
    model, ids = Transformer(depth=3).to(accelerator), tokens(accelerator, 4)
    fitted, budget = fit_and_warm_up(model, lambda m: train_step(m, ids), 0.7)
    fitted.zero_grad()
    for each in (model, fitted):
        each.get_submodule(layer).register_forward_hook(lambda _, __, output: DEVIATIONS[deviation](output))
    expected, actual = observe_and_free(model, lambda m: train_step(m, ids), 2), []
    assert (
        measure_allocator_peak(accelerator, lambda: actual.extend(observe(fitted, lambda m: train_step(m, ids), 2)))
        <= budget
    )
    assert_identical(actual, expected)


def run_backward_twice(model, ids):
    loss = model(ids, ids)
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


def differentiate_head_first(model, ids):
    loss = model(ids, ids)
    torch.autograd.grad(loss, model.head.weight, retain_graph=True)
    loss.backward()
    return loss


@pytest.mark.parametrize("run_step", [run_backward_twice, differentiate_head_first])
def test_a_graph_retained_for_the_first_time(accelerator, run_step):
    model, ids = Transformer(depth=3).to(accelerator), tokens(accelerator, 4)

    def step(model):
        model.zero_grad()
        return run_step(model, ids).detach()

    expected = observe_and_free(model, step, 2)
    fitted, _ = fit_and_warm_up(model, lambda m: train_step(m, ids))
    assert_identical(observe(fitted, step, 2), expected)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Transformer(depth=2), Transformer(depth=2)

    def forward(self, ids):
        return cross_entropy(self.first(ids), ids), cross_entropy(self.second(ids), ids)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_separate_backward_passes_over_disjoint_parts(accelerator, order):
    model, ids = TwoTowers().to(accelerator), tokens(accelerator, 4)

    def step_jointly(model):
        model.zero_grad()
        sum(model(ids)).backward()

    def step_separately(model):
        model.zero_grad()
        losses = model(ids)
        for index in order:
            losses[index].backward()

    expected = observe_and_free(model, step_separately, 2)
    fitted, _ = fit_and_warm_up(model, step_jointly)
    assert_identical(observe(fitted, step_separately, 2), expected)
