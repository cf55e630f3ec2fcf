"""Definitions shared by the integrations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class EngineMemory:
    """The memory that a distributed engine adds to a model's own. Sizes are estimates, in bytes."""

    tensors: Callable[[], Iterable[torch.Tensor]] = tuple  # the tensors that it currently holds
    buffers: int = 0  # allocations that are not reachable from Python
    gathered: int = 0  # weights and their all-gather buffers, throughout a step
    reducing: int = 0  # unsharded gradients and their buckets, throughout backward
    gradients: int | None = None  # the maximum after backward, unless every `.grad` is kept in full
    tiles: bool = True
    max_pending_forwards: int = 1  # the maximum number of forwards whose activations a pipeline holds at once


def get_imported(module: str, name: str) -> Any:
    """`module.name` if `module` is imported. Otherwise `()`, which is falsy and matches nothing in `isinstance`."""
    return getattr(sys.modules.get(module), name, ())


def find_calling_object(module: str) -> Any:
    """The `self` of the nearest calling method defined in `module`. A model has no reference to its engine."""
    frame: Any = sys._getframe(1) if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_globals.get("__name__") == module:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
