"""Detects that an unrecorded forward is larger than its profile, although its arguments are not.

A mask, a list or an attribute can decide how much a forward computes. Hooks on every saved tensor would cost too much,
so a few layers count the elements of their inputs instead. The rest of a forward that exceeds a count is recorded.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from ..switch import is_enabled

#: Records the rest of a forward. The forward's result must be appended to the list that the context yields.
StartRecording = Callable[[], contextlib.AbstractContextManager[list[Any]]]
_FIRST_LAYER_COUNT, _SPREAD_LAYER_COUNT = 3, 4


def select_counting_layers(modules: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    """The first layers with weights, which detect growth early, and others from all parts of the model."""
    layers = [m for m in modules[1:] if next(m.children(), None) is None and next(m.parameters(), None) is not None]
    return layers[:_FIRST_LAYER_COUNT] + layers[: _FIRST_LAYER_COUNT - 1 : -(len(layers) // _SPREAD_LAYER_COUNT or 1)]


class _Running(threading.local):
    counter: InputCounter | None = None


_running = _Running()


def count_input(layer: torch.nn.Module, args: Sequence[Any]) -> None:
    if (counter := _running.counter) and args and isinstance(args[0], torch.Tensor):
        counter.add(id(layer), args[0].numel())


class InputCounter:
    """Counts the input elements of the counting layers in one forward, by the id of the layer."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def add(self, key: int, count: int) -> None:
        self.counts[key] = self.counts.get(key, 0) + count

    def run(self, call: Callable[[], Any]) -> Any:
        outer, _running.counter = _running.counter, self
        try:
            return call()
        finally:
            _running.counter = outer


class GrowthGuard(InputCounter):
    """For a forward that may take `headroom` times the memory of one with `expected_counts`."""

    def __init__(self, expected_counts: Mapping[int, float], headroom: float, start_recording: StartRecording) -> None:
        super().__init__()
        self._expected_counts, self.headroom, self._start_recording = expected_counts, headroom, start_recording
        self._factor = 1.01 * math.sqrt(max(headroom, 1))  # attention grows with the square of its input
        self._mode_count, self._stack = len(_torch.get_active_modes()), contextlib.ExitStack()
        self._results: list[Any] | None = None

    def add(self, key: int, count: int) -> None:
        total = self.counts[key] = self.counts.get(key, 0) + count
        if total > self._factor * self._expected_counts.get(key, 0) and self._can_record(total):
            self._results = self._stack.enter_context(self._start_recording())

    def _can_record(self, total: int) -> bool:
        # A layer with a small share of the rows, such as an expert, varies without changing the peak.
        if self._results is not None or total <= self._factor * max(self._expected_counts.values(), default=0) / 4:
            return False
        # The recorder outlives this call, so it cannot start inside a context that the model has entered.
        is_nested = len(_torch.get_active_modes()) != self._mode_count or _torch.has_saved_tensor_hooks()
        return is_enabled() and not is_nested and _torch.get_backward_id() is None

    def run(self, call: Callable[[], Any]) -> Any:
        with self._stack:
            result = super().run(call)
            if self._results is not None:
                self._results.append(result)
        return result
