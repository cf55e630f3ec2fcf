"""Operators that other libraries register."""

import itertools
import random

import pytest
import torch
from scenario_runner import ROWS, WIDTH, compute_loss, create_block_around, exact, function, one_rank_group

import lowtide

NAMES = (f"lowtide_custom::kernel{index}" for index in itertools.count())


def create_operator(kernel):
    """A new operator, for which lowtide has no recorded traits."""
    operator = torch.library.custom_op(next(NAMES), kernel, mutates_args=(), schema="(Tensor t) -> Tensor")
    operator.register_autograd(lambda ctx, grad: grad)
    return operator


def count_replays(kernel, wrap=lambda operator: operator):
    """How often the backward of a checkpointed block runs `kernel`, in each of two steps."""
    calls, counts = [], []
    operator = create_operator(lambda t: calls.append(None) or kernel(t))
    model = lowtide.checkpoint_wrapper(create_block_around(wrap(operator)))
    for _ in range(2):
        loss = compute_loss(model(torch.randn(ROWS, WIDTH)))
        calls.clear()
        loss.backward()
        counts.append(len(calls))
    return counts


CALLERS = {"bare": lambda operator: operator, "in_a_function": lambda operator: function(lambda ctx, t: operator(t))}


@pytest.mark.parametrize("caller", CALLERS)
def test_pure_operator_is_replayed(caller):
    assert count_replays(lambda t: t.sin().add_(1), CALLERS[caller]) == [1, 1]


@pytest.mark.parametrize("caller", CALLERS)
def test_operator_whose_rounding_varies_is_kept(caller):
    errors = itertools.count()
    assert count_replays(lambda t: t + 1e-6 * next(errors), CALLERS[caller]) == [0, 0]


def test_operator_that_communicates_is_kept():
    def kernel(t):
        torch.distributed.all_reduce(total := t.clone())
        return total

    with one_rank_group():
        assert count_replays(kernel) == [0, 0]


def test_operator_with_state_in_python_raises_once():
    scales = itertools.count(1)
    model = lowtide.checkpoint_wrapper(create_block_around(create_operator(lambda t: t * next(scales))))
    with pytest.raises(lowtide.LowtideError, match="has state"):
        model(torch.randn(ROWS, WIDTH))
    compute_loss(model(torch.randn(ROWS, WIDTH))).backward()


@exact(entry_points=["wrapper", "fit"])
def test_operator_updates_an_undeclared_buffer_once(runner):
    total = torch.zeros(WIDTH, device=runner.device)
    runner.train(create_block_around(create_operator(lambda t: t * total.add_(1))))
    runner.record_values(total)


RANDOM_KERNELS = {
    "default_generator": lambda t, generator: t * torch.rand_like(t),
    "private_generator": lambda t, generator: t * torch.rand(WIDTH, generator=generator).to(t.device),
    "python": lambda t, generator: t * random.random(),
}


@exact(cases=RANDOM_KERNELS, entry_points=["wrapper", "fit"])
def test_operator_draws_random_numbers(runner, kernel):
    generator = torch.Generator().manual_seed(0)
    runner.train(create_block_around(create_operator(lambda t: kernel(t, generator))))


@exact(cases=CALLERS, cpu_only=True, entry_points=["wrapper", "fit"])
def test_autocast_applies_inside_an_operator(runner, caller):
    weight = torch.randn(WIDTH, WIDTH)
    operator = caller(create_operator(lambda t: (t @ weight).float()))
    runner.train(
        create_block_around(lambda h: operator(h.float())), during=lambda: torch.autocast("cpu"), shape=(64, 64)
    )
