"""Named ranges in `torch.profiler` traces."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.autograd import profiler

from . import _torch

_NULL_CONTEXT = contextlib.nullcontext()


def record_range(name: str) -> contextlib.AbstractContextManager[None]:
    """A `record_function` range while a profiler runs, and otherwise a null context."""
    return _record_function(name) if profiler._is_profiler_enabled else _NULL_CONTEXT


@contextlib.contextmanager
def _record_function(name: str) -> Iterator[None]:
    # `record_function` dispatches an operator on entry and on exit, which no mode may record.
    function_range = torch.profiler.record_function(name)
    with _torch.disable_modes():
        function_range.__enter__()
    try:
        yield
    finally:
        with _torch.disable_modes():
            function_range.__exit__(None, None, None)
