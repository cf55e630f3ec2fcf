"""Where a step's values came from, and which of them lowtide could not free. Only the report reads this."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from .. import _torch
from ..runtime.step import Step
from ..trace.builder import TraceBuilder
from ..trace.values import Line, View

_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_LIBRARY_DIRECTORIES = (_TORCH_DIRECTORY, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_TORCH_MODELS_FILE = os.path.join(_TORCH_DIRECTORY, "nn", "modules", "transformer.py")

HELD_BY_CALLER, STORED_ON_CTX, NOT_REPLAYABLE = "held by the caller", "stored on ctx", "not replayable"


@dataclass
class Origins:
    lines: list[Line | None]  # by operator
    types: dict[int, str]  # by value, such as "float32[8, 128]", where an operator read all of it
    unreleasable: dict[int, str]  # why each of these values cannot be dropped

    @classmethod
    def from_step(cls, step: Step, ctx_values: Collection[int]) -> Origins:
        """Call it as backward starts. `ctx_values` are the values that custom Functions hold as attributes."""
        trace, unreleasable = step.trace, {}
        for value in trace.values:
            if value.external or value.overwritten:
                continue
            if (storage := value.storage_ref()) is not None and storage.nbytes() and _torch.is_shared(storage):
                unreleasable[value.index] = STORED_ON_CTX if value.index in ctx_values else HELD_BY_CALLER
            elif trace.is_source(value) and (value.saves or value.is_replay_input):
                unreleasable[value.index] = NOT_REPLAYABLE
        return cls([op.line for op in trace.ops], _get_types(trace, unreleasable), unreleasable)


def _get_types(trace: TraceBuilder, unreleasable: Collection[int]) -> dict[int, str]:
    types: dict[int, str] = {}
    sizes = {value.index: value.nbytes for value in trace.values if value.saves or value.index in unreleasable}
    for view in [arg for op in trace.ops for arg in op.args or () if type(arg) is View and arg.value in sizes]:
        if view.value not in types and math.prod(view.size) * view.dtype.itemsize == sizes[view.value]:
            types[view.value] = _format_type(view.dtype, tuple(view.size))
    return types


@functools.lru_cache(1024)
def _format_type(dtype: torch.dtype, size: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(size)}"


def find_ctx_values(nodes: Iterable[_torch.Node], trace: TraceBuilder) -> set[int]:
    """The values that custom Functions among `nodes` hold as attributes of their ctx."""
    attributes = [list(vars(node).values()) for node in nodes if hasattr(node, "__dict__")]
    tensors = filter(_torch.has_plain_storage, _torch.find_tensors(attributes, objects=False))
    storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
    return {value.index for value in trace.values if id(value.storage_ref()) in storages} if storages else set()


def get_calling_line() -> Line | None:
    """The innermost line of the model's own code that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Step.record.__code__:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_DIRECTORIES) or file == _TORCH_MODELS_FILE:
            return file, frame.f_lineno
        frame = frame.f_back
    return None
