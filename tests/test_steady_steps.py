"""What a step does not redo: counting memory when it fits unrecorded, and planning when it differs from the last."""

import random
import weakref
from collections import Counter

import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_same_as_plain,
    cross_entropy,
    interpolate_budget,
    measure_allocator_peak,
    saved,
    tokens,
    train_step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.attach import get_attachment
from lowtide.fitting.unrecorded import PeakMonitor
from lowtide.memory.model import ModelMemory
from lowtide.planner.solve import Solver
from lowtide.profiling.timings import Timings
from lowtide.profiling.topology import Topology
from lowtide.runtime.step import Step

pytestmark = pytest.mark.filterwarnings("error:lowtide")
COUNTED_METHODS = {
    "inspection": (ModelMemory, "__init__"),
    "memory check": (PeakMonitor, "run_forward"),
    "recording": (Step, "recording"),
    "topology": (Topology, "__init__"),
    "timing": (Timings, "measure"),
    "search": (Solver, "solve_fastest"),
    "lowest": (Solver, "solve_lowest_peak"),
}


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    def wrap_method(name, method):
        return lambda *args, **kwargs: counts.update([name]) or method(*args, **kwargs)

    for name, (owner, method) in COUNTED_METHODS.items():
        monkeypatch.setattr(owner, method, wrap_method(name, getattr(owner, method)))
    return counts


def run_steps(model, ids, steps=12):
    for _ in range(steps):
        train_step(model, ids)


@pytest.mark.parametrize("budget", ["auto", "1GiB"])
def test_steps_that_fit_soon_skip_memory_inspection(device, call_counts, budget):
    model, ids = Transformer(2).to(device), tokens(device, 2, 16)
    fitted_copy = assert_same_as_plain(model, lambda m: train_step(m, ids), lambda m: lowtide.fit(m, budget), steps=20)
    assert (call_counts["recording"], call_counts["inspection"]) == (1, 2)
    assert call_counts["memory check"] == 18 if budget == "1GiB" else call_counts["memory check"] < 9
    assert saved(fitted_copy).kept > 0
    assert "_compiled_call_impl" not in vars(lowtide.remove(fitted_copy).blocks[0])
    weight = weakref.ref(lowtide.fit(fitted_copy).head.weight)
    run_steps(fitted_copy, ids)
    del fitted_copy
    assert weight() is None


def unfreeze_weights(model, ids):
    model.requires_grad_(True)
    return lambda: train_step(model, ids)


def add_layers(model, ids):
    model.blocks.extend(Transformer(6).blocks.to(ids.device).requires_grad_(False))
    return lambda: train_step(model, ids)


def lengthen_batch(model, ids):
    longer = tokens(ids.device, 8, 128)
    return lambda: train_step(model, longer)


def call_thrice(model, ids):
    return lambda: sum(model(ids, ids) for _ in range(3)).backward()


@pytest.mark.parametrize("change", [unfreeze_weights, add_layers, lengthen_batch, call_thrice])
def test_a_change_after_many_equal_steps_is_detected(accelerator, call_counts, change):
    model, ids = Transformer(4).to(accelerator), tokens(accelerator, 8, 64)
    if change is unfreeze_weights:
        nn.ModuleList([model.embed, *model.blocks[:3]]).requires_grad_(False)
    budget = interpolate_budget(model, lambda: train_step(model, ids), 1.6)
    run_steps(lowtide.fit(model, budget, offload=None), ids, 5)
    assert call_counts["memory check"] == 3
    step = change(model, ids)
    assert max(measure_allocator_peak(accelerator, step) for _ in range(2)) <= budget


def test_auto_detects_less_free_memory_after_many_steps(accelerator):
    if accelerator.type != "sim":
        pytest.skip("needs a device whose size can be set")
    model, ids = Transformer(4).to(accelerator), tokens(accelerator, 4, 64)
    capacity = interpolate_budget(model, lambda: train_step(model, ids), 0.7)
    try:
        torch.sim.set_capacity(0, allocated(accelerator) + 1000 * MIB)
        run_steps(lowtide.fit(model, offload=None), ids, 9)
        torch.sim.set_capacity(0, capacity)
        assert train_step(model, ids).isfinite() and saved(model).recomputed
    finally:
        torch.sim.set_capacity(0, 0)


def test_a_submodule_call_or_a_checkpoint_is_detected_after_many_steps(call_counts):
    model, ids = lowtide.fit(Transformer(2)), tokens("cpu", 2, 16)
    run_steps(model, ids, 9)
    model.blocks(torch.randn(2, 16, 64)).sum().backward()
    assert call_counts["recording"] == 2
    checkpoint(model, ids, ids, use_reentrant=False).backward()
    assert call_counts["recording"] >= 3


def test_a_step_that_only_just_fits_stays_unrecorded_on_the_cpu(call_counts):
    model, ids = Transformer(), tokens("cpu")
    train_step(lowtide.fit(model, "min", exact=True), ids)
    lowtide.fit(model, int(lowtide.report(model).devices[0].plain * 1.3), exact=True)
    run_steps(model, ids, 5)
    assert call_counts["recording"] == 2


@pytest.mark.parametrize("inside", [True, False], ids=["loss in the forward", "loss in the loop"])
def test_a_deferred_but_untiled_head_does_not_keep_steps_recorded(accelerator, call_counts, inside, monkeypatch):
    monkeypatch.setattr("lowtide.tiling.tiler._MAX_BYTES_PER_ELEMENT", {4: 48})  # defer although the budget is ample

    def step():
        model.zero_grad()
        (model(ids, ids) if inside else cross_entropy(model(ids), ids)).backward()

    model, ids = Transformer(1, vocabulary=4096).to(accelerator), tokens(accelerator, 4, 64)
    budget = interpolate_budget(model, step, 2.5)
    lowtide.fit(model, budget)
    assert max(measure_allocator_peak(accelerator, step) for _ in range(4)) <= budget
    assert get_attachment(model).last_result.profile.tiling.deferred and call_counts["recording"] == 1


def test_batches_with_as_many_tokens_share_a_plan(accelerator, call_counts):
    model = Transformer(3)
    model.blocks = nn.Sequential(*(nn.Sequential(block.up, nn.GELU(), block.down) for block in model.blocks))
    model.to(accelerator)
    budget = interpolate_budget(model, lambda: train_step(model, tokens(accelerator)), 0.7)
    run_steps(lowtide.fit(model, budget, offload=None, exact=True), tokens(accelerator), 2)
    call_counts.clear()
    for rows, length in [(4, 250), (16, 60), (7, 140), (30, 33)]:
        ids = tokens(accelerator, rows, length)
        assert measure_allocator_peak(accelerator, lambda ids=ids: train_step(model, ids)) <= budget
    assert call_counts["topology"] == call_counts["timing"] == 0 and saved(model).recomputed


def test_random_shapes_soon_need_no_planning(accelerator, call_counts):
    model, generator = Transformer(3).to(accelerator), random.Random(0)
    budget = interpolate_budget(model, lambda: train_step(model, tokens(accelerator, 4, 96)), 0.6)
    lowtide.fit(model, budget, offload=None, exact=True)
    for index in range(40):
        ids = tokens(accelerator, generator.randint(3, 4), generator.randint(64, 96))
        assert measure_allocator_peak(accelerator, lambda ids=ids: train_step(model, ids)) <= budget
        if index == 19:
            call_counts.clear()
    assert call_counts["topology"] <= 5 and call_counts["search"] <= 5 and call_counts["timing"] == 0


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        indices = [(chosen == index).nonzero()[:, 0] for index in range(4)]
        outputs = torch.cat([expert(rows[row_indices]) for expert, row_indices in zip(self.experts, indices)])
        return x + (outputs[torch.cat(indices).argsort()] * weights[:, None]).view_as(x)


def test_new_routing_keeps_its_plan(accelerator, call_counts):
    model = Transformer(0)
    model.blocks.extend(Experts() for _ in range(4))
    model.to(accelerator)
    budget = interpolate_budget(model, lambda: train_step(model, tokens(accelerator)), 0.6)
    lowtide.fit(model, budget, offload=None, exact=True)
    for index in range(14):
        ids = torch.randint(256, (8, 128)).to(accelerator)
        assert measure_allocator_peak(accelerator, lambda ids=ids: train_step(model, ids)) <= budget
        if index == 5:
            call_counts.clear()
    assert call_counts["search"] <= 2 and call_counts["timing"] == 0


def test_a_second_pass_is_planned_once(accelerator, call_counts):
    def step():
        model.zero_grad()
        loss = model(ids, ids)
        loss.backward(retain_graph=True)
        loss.backward()

    model, ids = Transformer(3).to(accelerator), tokens(accelerator, 4, 64)
    budget = interpolate_budget(model, step, 0.5)
    lowtide.fit(model, budget, offload=None, exact=True)
    for index in range(5):
        assert measure_allocator_peak(accelerator, step) <= budget
        if index == 2:
            call_counts.clear()
    assert call_counts["search"] == call_counts["lowest"] == call_counts["topology"] == 0


def test_an_output_whose_base_was_modified_keeps_the_same_bits():
    class Splitting(nn.Linear):
        def forward(self, x):
            whole = super().forward(x) * 2
            piece = whole.chunk(2)[0]
            return whole.mul_(3).sin().sum(), piece

    def step(model):
        (loss := model(torch.ones(4, 4))[0]).backward()
        return loss

    assert_same_as_plain(Splitting(4, 4), step, lowtide.fit)
