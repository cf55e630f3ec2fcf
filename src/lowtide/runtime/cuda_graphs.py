"""CUDA graphs read and write fixed addresses at every launch, so their results are never replayed or moved."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..patches import Patch, replace_attributes
from ..trace.composites import is_only_recording
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten


@Patch
def patching_graph_launches() -> Iterator[None]:
    graph = torch.cuda.CUDAGraph
    begin, end = _wrap_capture(graph.capture_begin, graph.capture_end)
    with (
        _wrap_method(graph, "replay"),
        replace_attributes([(graph, "capture_begin", begin), (graph, "capture_end", end)]),
    ):
        yield


@Patch
def _patching_graph_trees() -> Iterator[None]:
    with _wrap_method(*_torch.get_graph_tree_launcher()):
        yield


def patch_graph_trees() -> contextlib.AbstractContextManager[None]:
    """For `mode="reduce-overhead"`. Compiling imports its module, possibly in the middle of a forward."""
    return _patching_graph_trees if _torch.are_graph_trees_imported() else contextlib.nullcontext()


def _wrap_method(owner: type, name: str) -> contextlib.AbstractContextManager[None]:
    return replace_attributes([(owner, name, _wrap_launcher(getattr(owner, name)))])


@functools.lru_cache(1)
def _wrap_capture(begin: Callable[..., None], end: Callable[..., None]) -> tuple[Callable[..., None], ...]:
    """For a forward that captures a graph of its own. Captured operators do not run, so they are not recorded."""
    suspended_modes: dict[int, list[Any]] = {}

    @functools.wraps(begin)
    def begin_unrecorded(graph: Any, *args: Any, **kwargs: Any) -> None:
        suspended_modes[id(graph)] = _torch.pop_dispatch_modes() if is_only_recording() else []
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            _torch.push_dispatch_modes(suspended_modes.pop(id(graph)))
            raise

    @functools.wraps(end)
    def end_unrecorded(graph: Any) -> None:
        try:
            end(graph)
        finally:
            _torch.push_dispatch_modes(suspended_modes.pop(id(graph), []))

    return begin_unrecorded, end_unrecorded


@functools.lru_cache(4)
def _wrap_launcher(launch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launch)
    def launch_unrecorded(*args: Any, **kwargs: Any) -> Any:
        if (trace := get_current_trace()) is None:
            return launch(*args, **kwargs)
        if trace.function_call:
            trace.function_call.on_graph_launch()
        # The first launches of a graph tree warm up and capture, where lowtide must neither allocate nor synchronize.
        with _torch.disable_dispatch_modes():
            result = launch(*args, **kwargs)
            for tensor in filter(_torch.has_plain_storage, flatten(result)):
                if not trace.is_tracked(tensor.untyped_storage()) and not _torch.is_parameter(tensor):
                    trace.mark_untracked(trace.get_state(tensor))
        return result

    _torch.hide_from_compiler(launch_unrecorded)
    return launch_unrecorded
