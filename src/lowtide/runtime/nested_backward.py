"""A backward pass inside a recorded forward, as for a gradient penalty or a force field.

Some derivative formulas round differently under any dispatch mode. Their nodes run with the recorder removed, and
what they return or save becomes a source. All other nodes are recorded as usual.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch
from ..trace.builder import TraceBuilder
from ..trace.composites import is_only_recording
from ..trace.functions import FunctionCall
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten

_MODE_DEPENDENT = re.compile(
    "(Prod|Cumprod|MaskedFill|Aminmax|Atan2|LinalgDet|LinalgHouseholderProduct|Ormqr|LinalgMatrixExp"
    r"|BinaryCrossEntropy\w*)Backward\d|(Max|Min)Backward1|(Median|Nanmedian)Backward0"
)


@functools.lru_cache(1)
def wrap_engine(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run_nested_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not is_only_recording() or (trace := get_current_trace()) is None:
            return run_backward(outputs, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            for node in _find_mode_dependent_nodes(outputs):
                _exclude_from_recording(node, trace, stack)
            return run_backward(outputs, *args, **kwargs)

    _torch.hide_from_compiler(run_nested_backward)
    return run_nested_backward


def _find_mode_dependent_nodes(outputs: Sequence[Any]) -> list[_torch.Node]:
    roots = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    return [node for node in _torch.find_nodes(roots) if _MODE_DEPENDENT.fullmatch(node.name())]


def _exclude_from_recording(node: _torch.Node, trace: TraceBuilder, cleanup: contextlib.ExitStack) -> None:
    """The hooks run on autograd's thread, whose stack of modes the engine resets for each node, even after an error."""
    tracking, modes = cleanup.enter_context(contextlib.ExitStack()), list[Any]()

    def suspend_recording(_: Any) -> None:
        if trace.function_call is None:
            tracking.enter_context(FunctionCall.track_unrecorded(trace))
        modes[:] = _torch.pop_dispatch_modes()

    def resume_recording(gradients: Any, _: Any) -> None:
        for gradient in flatten(gradients):
            if trace.function_call:
                trace.function_call.on_output(gradient)
        tracking.close()
        _torch.push_dispatch_modes(modes)

    cleanup.callback(node.register_prehook(suspend_recording).remove)
    cleanup.callback(node.register_hook(resume_recording).remove)
