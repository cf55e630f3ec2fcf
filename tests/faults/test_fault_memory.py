"""Activations are freed by the end of the forward, and everything else with the graph."""

import contextlib

import pytest
import torch
from scenario_runner import (
    ENTRY_POINTS,
    ROWS,
    STEPS,
    WIDTH,
    Block,
    ScenarioRunner,
    create_block_around,
    exact,
    function,
)
from torch import nn


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_activations_are_freed_by_the_end_of_the_forward(entry_point, device):
    runner, layer = (
        ScenarioRunner(ENTRY_POINTS[entry_point], device),
        nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Tanh()),
    )
    model = runner.wrap(
        Block(lambda s, x: s.b(runner.track_storage(s.layer(runner.track_storage(s.a(x)))).sin()), layer=layer)
    )
    for _ in range(STEPS):
        y = model(runner.input())
        assert runner.count_live_storages() == 0
        runner.backward(y)


@exact
def test_abandoned_graph(runner):
    model = runner.wrap(create_block_around(lambda h: runner.track_storage(h.tanh())))
    runner.repeat(lambda: model(runner.track_storage(runner.input() + 1)))
    runner.record_values(runner.count_live_storages())


@exact
def test_branch_that_backward_never_reaches(runner):
    model = runner.wrap(Block(lambda s, x: (s.a(x).tanh(), runner.track_storage(s.b(x).sigmoid()))))
    runner.repeat(lambda: runner.backward(model(runner.track_storage(runner.input() + 1))[0]))
    runner.record_values(runner.count_live_storages())


@exact
def test_last_function_saves_its_outputs(runner):
    def forward(ctx, t):
        outputs = runner.track_storage(t.sin()), runner.track_storage(t.cos())
        ctx.save_for_backward(*outputs)
        return outputs

    sin_cos = function(forward, lambda ctx, g, h: g * ctx.saved_tensors[1] - h * ctx.saved_tensors[0])
    runner.train(Block(lambda s, x: sin_cos(s.a(x))[0]))
    runner.record_values(runner.count_live_storages())


@exact
def test_retry_after_a_failed_forward(runner):
    def layer(h):
        h = runner.track_storage(h.tanh())
        if len(h) > ROWS:
            raise MemoryError
        return h

    def step():
        with contextlib.suppress(MemoryError):
            model(torch.ones(2 * ROWS, WIDTH, device=runner.device))
        runner.backward(model(runner.input()))

    model = runner.wrap(create_block_around(layer))
    runner.repeat(step)
    runner.record_values(runner.count_live_storages())
