"""Custom Functions with a fused kernel that take Python objects."""

import dataclasses
import types
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, NamedTuple

import pytest
import torch
from scenario_runner import ROWS, WIDTH, compute_loss, create_block_around, exact, function, launch
from torch.testing._internal.two_tensor import TwoTensor

import lowtide


def multiply(t, scale):
    """With a kernel that the dispatcher cannot see, so that the calling Function is replayed as a whole."""
    out = torch.empty_like(t)
    launch(lambda t, out: torch.mul(t, scale, out=out), t, out)
    return out


def create_block(forward, state):
    kernel = function(forward, lambda ctx, grad: (grad, None, None))
    return create_block_around(lambda h: kernel(h, state, None))


class State:
    def __init__(self, scale):
        self.scale = scale


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedState:
    scale: object


class TupleState(NamedTuple):
    scale: object


class Finalized(State):
    def __del__(self):
        assert self.scale is not None


def create_cycle(scale):
    state = State(scale)
    state.owner = state
    return state


def get_scale(state):
    return state["scale"] if isinstance(state, dict) else state.a if isinstance(state, TwoTensor) else state.scale


COPYABLE = {
    "object": State,
    "slots": SlottedState,
    "named_tuple": TupleState,
    "namespace": lambda scale: types.SimpleNamespace(scale=scale, activation=torch.nn.functional.silu),
    "dict": lambda scale: {"scale": scale, "inner": State([scale, {1, 2}])},
    "tensor_subclass": lambda scale: TwoTensor(scale, scale.clone()),
}
UNCOPYABLE = {
    "finalizer": Finalized,
    "cycle": create_cycle,
    "module": lambda scale: types.SimpleNamespace(scale=scale, module=torch.nn.Identity()),
    "iterator": lambda scale: types.SimpleNamespace(scale=scale, seeds=iter([1])),
    "closure": lambda scale: types.SimpleNamespace(scale=scale, get_scale=lambda: scale),
}


@pytest.mark.parametrize("kind", COPYABLE | UNCOPYABLE)
def test_function_is_replayed_only_if_its_object_can_be_copied(kind):
    def forward(ctx, t, state, _):
        seen.append(state)
        return multiply(t, get_scale(state))

    seen, state = [], (COPYABLE | UNCOPYABLE)[kind](torch.randn(WIDTH))
    block, batch = create_block(forward, state), torch.randn(ROWS, WIDTH)
    expected = torch.autograd.grad(compute_loss(block(batch)), block.a.weight)[0]
    compute_loss(lowtide.checkpoint_wrapper(block)(batch)).backward()
    assert torch.equal(block.a.weight.grad, expected)
    assert [each is state for each in seen[2:]] == [False] * (kind in COPYABLE)


class History:
    entries: ClassVar[list]


def increment_attribute(state):
    state.count += 1
    return state.count


def append_to_list(state):
    state.inner.scale.append(0)
    return len(state.inner.scale)


def append_to_class_attribute(state):
    state.history.entries.append(0)
    return len(state.history.entries)


def write_through_alias(state):
    state.alias.scale.append(0)
    return len(state.inner.scale)


def cache_tensor(state):
    if not hasattr(state, "cached"):
        state.cached = state.total + 2
    return state.cached


def replace_tensor(state):
    state.total = state.total + 1
    return state.total


def write_with_kernel(state):
    launch(lambda total: total.add_(1), state.total)
    return state.total


MUTATIONS = {
    "attribute": increment_attribute,
    "list": append_to_list,
    "class_attribute": append_to_class_attribute,
    "alias": write_through_alias,
    "cache": cache_tensor,
    "replaced_tensor": replace_tensor,
    "operator": lambda state: state.total.add_(1),
    "kernel": write_with_kernel,
}


def create_state(device):
    History.entries, inner = [], State([])
    total = torch.ones(ROWS, WIDTH, device=device)
    return types.SimpleNamespace(count=1, inner=inner, alias=inner, history=History(), total=total)


@exact(cases=MUTATIONS, entry_points=["wrapper", "fit"])
def test_forward_modifies_its_object_once(runner, mutate):
    state = create_state(runner.device)
    runner.train(create_block(lambda ctx, t, state, _: multiply(t, mutate(state)), state))
    runner.record_values(state.count, len(state.inner.scale), len(History.entries), state.total)


def scale_by_state(ctx, t, state, _):
    return multiply(multiply(t, state.total), state.count + len(state.inner.scale) + len(state.history.entries))


@exact(cases={name: MUTATIONS[name] for name in ("attribute", "list", "class_attribute", "replaced_tensor")})
def test_object_changes_before_backward(runner, mutate):
    state = create_state(runner.device)
    runner.train(create_block(scale_by_state, state), between=lambda: mutate(state))


@exact(cases={name: MUTATIONS[name] for name in ("operator", "kernel")}, may_raise=True)
def test_tensor_in_an_object_is_overwritten_before_backward(runner, mutate):
    state = create_state(runner.device)
    runner.train(create_block(scale_by_state, state), between=lambda: mutate(state))


@exact(may_raise=True, entry_points=["wrapper"])
def test_forward_depends_on_the_identity_of_its_object(runner):
    state = State(None)
    runner.train(create_block(lambda ctx, t, argument, _: multiply(t, 2 + (argument is state)), state))


@exact(entry_points=["wrapper", "fit"])
def test_another_thread_draws_during_the_call(runner):
    def forward(ctx, t, state, _):
        with ThreadPoolExecutor(1) as pool:
            draws.append(pool.submit(torch.rand, 2).result())
        return multiply(t, 2)

    draws = []
    runner.train(create_block(forward, None))
    runner.record_values(*draws)
