"""Notifies the trace when a module's sharded weights are gathered and when they are resharded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..trace.recorder import get_current_trace
from ..trace.sharded_parameters import GatheredParameters


class ShardingUnit(NamedTuple):
    """A module whose `weights()` an engine gathers for its forward, and again for its backward."""

    module: torch.nn.Module
    weights: Callable[[], Sequence[torch.Tensor]]


@contextlib.contextmanager
def tracking_gathered_parameters(units: Sequence[ShardingUnit]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for unit in units:
            hooks = _GatherHooks(unit)  # registered last, so they run after the engine's own
            stack.enter_context(unit.module.register_forward_pre_hook(hooks.enter))
            stack.enter_context(unit.module.register_forward_hook(hooks.exit, always_call=True))
        yield


class _GatherHooks:
    def __init__(self, unit: ShardingUnit) -> None:
        self._weights = unit.weights
        self._gathered: list[GatheredParameters] = []

    def enter(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (trace := get_current_trace()):
            self._gathered.append(GatheredParameters(trace, self._weights()))

    def exit(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._gathered:
            self._gathered.pop().end()


_torch.hide_from_compiler(_GatherHooks.enter)
_torch.hide_from_compiler(_GatherHooks.exit)
