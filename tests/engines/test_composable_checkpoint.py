"""`torch.distributed._composable.checkpoint` is disabled inside a fitted model, and only there."""

import functools

import pytest
from helpers import Transformer, assert_identical, observe, tokens, train_step

import lowtide


def test_a_fitted_model_runs_each_checkpointed_block_once():
    composable = pytest.importorskip("torch.distributed._composable")
    model, calls = Transformer(depth=2), []
    for block in model.blocks:
        composable.checkpoint(block)
        block.norm1.register_forward_hook(lambda *_: calls.append(None))
    run_step = functools.partial(train_step, ids=tokens("cpu", 2, 32))

    def count_calls():
        calls.clear()
        return observe(model, run_step, steps=3), len(calls) / 3

    expected, plain_count = count_calls()
    lowtide.fit(model, "min", exact=True)
    actual, fitted_count = count_calls()
    lowtide.remove(model)
    assert_identical(actual, expected)
    assert (plain_count, fitted_count, count_calls()[1]) == (4, 2, 4)
