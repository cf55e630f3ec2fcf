"""The executor that each step gets, its phases, and its lifetime."""

import gc
import weakref

import pytest
import torch
from helpers import Transformer, tokens, train_step

import lowtide
from lowtide.fitting.model_state import ModelState
from lowtide.fitting.recording import RecordingExecutor
from lowtide.fitting.step_registry import ActiveStep, StepPhase
from lowtide.fitting.unrecorded import UnrecordedExecutor


@pytest.fixture
def executors(monkeypatch):
    """The class of each selected executor, and a weak reference to it."""
    selected, select_executor = [], ModelState.select_executor

    def select_and_log(*args):
        executor = select_executor(*args)
        selected.append((type(executor), weakref.ref(executor)))
        return executor

    monkeypatch.setattr(ModelState, "select_executor", select_and_log)
    return selected


@pytest.mark.parametrize(("budget", "later_class"), [("min", RecordingExecutor), ("1GiB", UnrecordedExecutor)])
def test_an_abandoned_step_frees_its_executor_without_the_cycle_collector(executors, budget, later_class):
    model, ids = lowtide.fit(Transformer(1), budget, exact=True), tokens("cpu", 2, 16)
    gc.disable()
    try:
        for _ in range(3):
            loss = model(ids, ids)
            assert executors[-1][1]() is not None
            del loss
            assert executors[-1][1]() is None
            train_step(model, ids)
    finally:
        gc.enable()
    assert [executor_class for executor_class, _ in executors] == [RecordingExecutor] * 2 + [later_class] * 4


@pytest.mark.parametrize("budget", ["min", "1GiB"])
def test_every_step_passes_through_all_phases(monkeypatch, budget):
    steps, phases, initialize = [], [], ActiveStep.__init__
    monkeypatch.setattr(ActiveStep, "__init__", lambda step, *args: steps.append(step) or initialize(step, *args))
    model, ids = lowtide.fit(Transformer(1), budget, exact=True), tokens("cpu", 2, 16)
    model.head.register_forward_hook(lambda *_: phases.append(steps[-1].phase))
    model.head.weight.register_hook(lambda _: phases.append(steps[-1].phase))
    for _ in range(3):
        loss = model(ids, ids)
        phases.append(steps[-1].phase)
        loss.backward()
        phases.append(steps[-1].phase)
    assert phases == [StepPhase.FORWARD, StepPhase.LOSS, StepPhase.BACKWARD, StepPhase.DONE] * 3


def test_planning_has_a_profiler_range():
    model, ids = lowtide.fit(Transformer(1), "min", exact=True), tokens("cpu", 2, 16)
    train_step(model, ids)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        train_step(model, ids)
    assert [event.name for event in profiler.events()].count("lowtide::plan") == 2  # the forward and the backward
