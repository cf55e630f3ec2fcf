"""Whether lowtide is enabled for the current call. `verify` disables it for a reference run."""

from __future__ import annotations

import contextvars
from dataclasses import dataclass

import torch

from . import _torch


@dataclass
class Switch:
    enabled: bool
    was_queried: bool = False
    rounding: float = 0.0  # the coarsest precision in which anything was tiled


SWITCH: contextvars.ContextVar[Switch | None] = contextvars.ContextVar("lowtide", default=None)


def record_rounding(epsilon: float) -> None:
    if switch := SWITCH.get():
        switch.rounding = max(switch.rounding, epsilon)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which lowtide could not wait for checksums or copies."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_enabled() -> bool:
    if not _torch.can_hook_saved_tensors() or is_capturing():
        return False
    if (switch := SWITCH.get()) is None:
        return True
    switch.was_queried = True
    return switch.enabled
