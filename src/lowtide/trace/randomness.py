"""Runs a random operator so that replay draws the same numbers, and leaves the global generators as they were.

Another thread, such as a prefetcher that augments data, may draw from the CPU's generator at any moment. So an
operator that accepts a generator runs on a private one, in the forward and in replay. An accelerator's
fused operators accept none: its generator is rewound for their replay, and a draw by another thread then raises.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch, devices
from ..errors import LowtideError
from .checksum import DISCARD_ADVICE
from .operator_info import OperatorInfo
from .values import Op


def prepare_random(
    op: Op, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device
) -> None:
    """Before the call: record the generator's state in `op`."""
    source = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)), device)
    # A call is repeated if another thread interferes, so it must not read what it writes.
    if (
        source == devices.CPU
        and (op_info.fills or not op_info.writes)
        and (overload := _find_generator_overload(op_info.func))
    ):
        op.func = _PrivateDraw(overload)
    else:
        with _torch.no_dispatch():
            op.rng_states = [(source, devices.get_rng_state(source))]


def record_final_states(op: Op) -> None:
    """After the call."""
    with _torch.no_dispatch():
        op.final_rng_states = [devices.get_rng_state(source) for source, _ in op.rng_states]


def call_with_recorded_state(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with contextlib.ExitStack() as stack:
        for source, state in op.rng_states:
            stack.enter_context(devices.use_rng_state(source, state))
        result = op.func(*args, **kwargs)
        for (source, _), expected in zip(op.rng_states, op.final_rng_states):
            if not torch.equal(devices.get_rng_state(source), expected):
                raise LowtideError(
                    f"Another thread drew from the generator of {source} during {op.func} or its recomputation, and "
                    f"may have got repeated numbers. Give that thread its own torch.Generator. {DISCARD_ADVICE}"
                )
        return result


class _PrivateDraw:
    """The first call advances the CPU's generator as `overload` would. Later calls repeat its numbers."""

    def __init__(self, overload: _torch.Operator) -> None:
        self._overload = overload
        self._state: torch.Tensor | None = None

    def __str__(self) -> str:
        return str(self._overload)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generator = torch.Generator()
        call = functools.partial(self._overload, *args, **kwargs | {"generator": generator})
        if self._state is not None:
            generator.set_state(self._state)
            return call()
        with _torch.no_dispatch():
            generator.set_state(state := torch.get_rng_state())
        result = call()
        with _torch.no_dispatch():
            if torch.equal(state, torch.get_rng_state()):
                torch.set_rng_state(generator.get_state())
                self._state = state
                return result
            # Another thread drew some of these numbers. Plain PyTorch is not repeatable then, so any seed is valid.
            self._state = generator.manual_seed(int(torch.randint(1 << 62, (), device=devices.CPU))).get_state()
        del result
        return call()


@functools.cache
def _find_generator_overload(func: _torch.Operator) -> Callable[..., Any] | None:
    """`func` or the overload that has its arguments and a keyword `generator`."""

    def get_signature(overload: _torch.Operator) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in _torch.get_schema(overload).arguments if arg.name != "generator"]

    packet = func.overloadpacket
    for overload in (func, *(getattr(packet, name) for name in packet.overloads())):
        has_keyword = any(arg.name == "generator" and arg.kwarg_only for arg in _torch.get_schema(overload).arguments)
        if has_keyword and get_signature(overload) == get_signature(func):
            return overload  # type: ignore[no-any-return]
    return None
