"""Keeps Python's cycle collector from promoting a recording's objects.

They are many, and reference counting frees them in backward. Automatic collections would promote them to the
oldest generation, and so trigger a full collection of about 0.2 s every few steps.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator

from ..patches import Patch

_OBJECTS_PER_OPERATOR = 32  # more than the recording and autograd allocate


class _State:
    is_paused = False  # by lowtide rather than by the user


@Patch
def collector_paused() -> Iterator[None]:
    _State.is_paused = gc.isenabled()
    gc.disable()
    yield
    if _State.is_paused:
        _State.is_paused = False
        gc.enable()


def collect_young_garbage(only_if_due: bool = False) -> None:
    """Run a collection that the pause has postponed."""
    if _State.is_paused and (not only_if_due or gc.get_count()[0] > gc.get_threshold()[0]):
        gc.collect(1)


class GarbageMonitor:
    """Collects during one forward if the model allocates many objects itself, as its cycles may hold tensors."""

    def __init__(self) -> None:
        self._limit = gc.get_count()[0] + gc.get_threshold()[0]

    def poll(self, operator_count: int) -> None:
        if gc.get_count()[0] > self._limit + _OBJECTS_PER_OPERATOR * operator_count:
            collect_young_garbage()
            self._limit = gc.get_threshold()[0] - _OBJECTS_PER_OPERATOR * operator_count
