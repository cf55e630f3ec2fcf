"""The dispatch mode that passes operators to a `TraceBuilder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from .builder import TraceBuilder
from .custom_operators import record_custom_operator
from .operator_info import OPERATOR_INFOS, get_operator_info
from .tensors import flatten


class Recorder(_torch.DispatchMode):
    def __init__(self, trace: TraceBuilder) -> None:
        super().__init__()
        self.trace = trace
        self._sharded: Any = None  # an operator on DTensors, until it is dispatched again on their local tensors

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op_info = OPERATOR_INFOS.get(id(func)) or get_operator_info(func)
        if op_info.view:
            result = func(*args, **kwargs) if kwargs else func(*args)
        elif types and _torch.get_schema(func) and any(kind is not torch.Tensor for kind in types):
            if _torch.is_fake_mode_active():  # DTensor propagates shapes under a fake mode
                return func(*args, **kwargs or {})
            self._sharded = func if _needs_gradient_of_dtensor(args) else self._sharded
            return NotImplemented  # the subclass runs first, and its inner operators are recorded
        elif op_info.foreign:
            result = record_custom_operator(self.trace, op_info, args, kwargs or {})
        elif not self.trace.schedule or (result := self.trace.skip(op_info, func, args, kwargs or {})) is None:
            result = self.trace.record(op_info, args, kwargs or {})
        if not _torch.NODES_KNOW_SHAPES or func is self._sharded or (types and _needs_gradient_of_dtensor(args)):
            self._sharded = None
            self.trace.result_sizes.setdefault(_torch.get_next_sequence_number() - 1, _torch.get_sizes(flatten(result)))
        return result


def _needs_gradient_of_dtensor(args: Sequence[Any]) -> bool:
    """If so, the latest autograd node is this operator's."""
    return torch.is_grad_enabled() and any(_torch.is_dtensor(arg) and arg.requires_grad for arg in args)


_torch.hide_from_compiler(Recorder.__torch_dispatch__)


def get_current_trace() -> TraceBuilder | None:
    return next((mode.trace for mode in reversed(_torch.get_active_modes()) if isinstance(mode, Recorder)), None)
