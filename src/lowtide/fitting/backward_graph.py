"""Manages the tensors that a backward with `create_graph=True` saves, as for a gradient penalty.

That backward runs outside the trace, so its results cannot be replayed, and they are offloaded. Autograd resets the
saved-tensor hooks for each node, so each node sets them again.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from .. import _torch
from ..memory.tracker import STORAGE_TRACKER
from ..offload.manager import OffloadManager
from ..profiling.cache import BACKWARD_GRAPH_FACTOR, ProfileCache
from ..runtime.saved import SavedTensor, UnmanagedTensor, can_offload
from ..runtime.saved_tensor_offloader import SavedTensorOffloader
from ..sizes import KIB

_MIN_OFFLOADED_BYTES = 4 * KIB
_GRAPHS: weakref.WeakValueDictionary[int | None, _BackwardGraph] = weakref.WeakValueDictionary()  # by backward id


def manage_backward_graph(profile_cache: ProfileCache, offload_manager: OffloadManager, headroom: float) -> None:
    """Call this when a backward reaches a step that could take `headroom` times its plain peak."""
    if not torch.is_grad_enabled() or _torch.has_saved_tensor_hooks():
        return
    profile_cache.has_backward_graph = True
    if headroom < BACKWARD_GRAPH_FACTOR and (backward_id := _torch.get_backward_id()) not in _GRAPHS:
        _GRAPHS[backward_id] = _BackwardGraph(offload_manager)


class _BackwardGraph:
    """Hooks the running node and all below it, until the backward ends."""

    def __init__(self, offload_manager: OffloadManager) -> None:
        self._offloader = SavedTensorOffloader(offload_manager, max_offload_count=0, prefetch_count=1)
        self._cleanup = contextlib.ExitStack()
        for node in _torch.find_nodes([_torch.get_current_node()])[1:]:
            self._cleanup.callback(node.register_prehook(self._set_hooks).remove)
        self._set_hooks()
        _torch.queue_callback(self._end)

    def _set_hooks(self, *_: Any) -> None:
        torch.autograd.graph.saved_tensors_hooks(self._pack, SavedTensor.unpack).__enter__()

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        with _torch.disable_modes():
            if can_offload(tensor) and (storage := tensor.untyped_storage()).nbytes() >= _MIN_OFFLOADED_BYTES:
                if not STORAGE_TRACKER.tracks(storage):
                    STORAGE_TRACKER.track(storage, tensor.device, storage.nbytes())
                if self._offloader.offload_manager.supports_device(tensor.device):
                    return self._offloader.pack(tensor)
        return UnmanagedTensor(tensor)

    def _end(self) -> None:
        self._cleanup.close()
        self._offloader.flush()
