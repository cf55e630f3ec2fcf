"""Creates the tiler that a step's budget requires, and accounts for the work that it defers to the caller's loss."""

from __future__ import annotations

import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from .. import _torch
from ..memory.step import LossMemory, StepMemoryTracker
from ..planner.graph import Bytes
from ..profiling.layout import ModelLayout
from ..profiling.profile import PlanEntry, Profile, Shapes
from ..tiling.lazy import back_up_weights, start_weight_backups
from ..tiling.leaves import Weight
from ..tiling.tiler import Loss, Tiler, Tiling
from ..weakset import ThreadSafeWeakSet
from .context import StepContext

#: Divides the bytes that are available to a tiler, after its estimates were too low.
RETRY_DIVISOR = 2
#: Under "min", a chain may use this fraction of the persistent bytes, since tiling it would gain too little.
MIN_BUDGET_DIVISOR = 16
_NOTIFIED_MODELS: ThreadSafeWeakSet[torch.nn.Module] = ThreadSafeWeakSet()


def create_tiler(
    layout: ModelLayout,
    device_list: Sequence[torch.device],
    start_bytes: Bytes,
    unallocated_grad_bytes: Bytes,
    available_bytes: Bytes | None,
    decisions: Tiling | None = None,
    weight_storage_ids: Collection[int] | None = None,
) -> Tiler:
    """`available_bytes` is None for the lowest peak. `decisions` are an earlier step's, for this one to repeat."""
    has_limit, min_tile_bytes = available_bytes is not None, 0
    if available_bytes is None:  # no peak is below the gradients
        persistent_bytes = start_bytes + unallocated_grad_bytes
        available_bytes = unallocated_grad_bytes + persistent_bytes // MIN_BUDGET_DIVISOR
        min_tile_bytes = int(persistent_bytes.min()) // 20  # smaller tiles would make the step several times slower
    available = dict(zip(device_list, np.maximum(available_bytes, 0).tolist()))
    gradients = dict(zip(device_list, np.maximum(unallocated_grad_bytes - layout.late_gradient_bytes, 0).tolist()))
    names, head_width = layout.names, layout.head_width
    return Tiler(available, gradients, weight_storage_ids, names, decisions, has_limit, head_width, min_tile_bytes)


def may_need_tiles(shapes: Shapes, profile: Profile | None, entry: PlanEntry | None) -> bool:
    if profile is None or entry is None:
        return True
    if profile.tiling.saved_per_row and entry.solution is not entry.solver.plain:
        return True  # plain training may have fitted only until the optimizer allocated its state
    return not (entry.is_feasible and profile.dominates(shapes) and profile.tiling.is_plain)


def select_decisions(tiling: Tiling, entry: PlanEntry | None) -> Tiling:
    """The decisions for a step to repeat. Deferring calls that ran untiled only costs host time."""
    if entry is None or not entry.is_feasible:
        return tiling
    if tiling.is_plain:
        return dataclasses.replace(tiling, deferred=set(), choices={})
    return dataclasses.replace(tiling, deferred=tiling.deferred - tiling.forced)


def get_tiler_available_bytes(
    context: StepContext, available_bytes: Bytes, profile: Profile | None, entry: PlanEntry | None
) -> Bytes | None:
    """The part of a step's `available_bytes` that its tiler may use. None for the lowest peak."""
    if context.budget.form == "min":
        return None
    if profile is None or entry is None:
        return available_bytes // RETRY_DIVISOR**2 if context.profile_cache.needs_smaller_tiles else available_bytes
    if context.history.has_overlapping_steps:  # a later forward's gradients are allocated first
        available_bytes = available_bytes - entry.conditions.unallocated_grad_bytes
    is_retry = not entry.is_feasible and profile.get_growth(context.shapes) >= 1
    return available_bytes // RETRY_DIVISOR if is_retry else available_bytes


class StepTiling:
    """One step's tiling. Unless `start` is called, nothing is tiled."""

    def __init__(self, memory: StepMemoryTracker) -> None:
        self._memory = memory
        self._tiler: Tiler | None = None
        self._first_module: torch.nn.Module | None = None
        self._modules: Sequence[torch.nn.Module] = ()
        self._pending_losses: list[Loss] | None = None  # computed before the next forward
        self.decisions = Tiling()
        self.awaits_loss = False  # the forward returned a lazy tensor
        self.early_grad_bytes = memory.start_bytes * 0  # the gradients that the caller's loss will complete

    def start(
        self,
        modules: Sequence[torch.nn.Module],
        layout: ModelLayout,
        unallocated_grad_bytes: Bytes,
        available_bytes: Bytes | None,
        decisions: Tiling | None,
    ) -> None:
        memory, storage_ids = self._memory, self._memory.model_memory.weight_storage_ids
        self._tiler = create_tiler(
            layout, memory.devices, memory.start_bytes, unallocated_grad_bytes, available_bytes, decisions, storage_ids
        )
        self._tiler.on_tiled = functools.partial(log_first_tiling, weakref.ref(modules[0]))
        self.decisions, self._modules = self._tiler.tiling, modules
        if decisions and decisions.head_module:
            self._first_module = next((m for m in modules if layout.names.get(id(m)) == decisions.head_module), None)

    def run(self, call: Callable[[], Any]) -> Any:
        modules, self._modules = self._modules, ()  # the graph must not keep the model alive
        return self._tiler.run(call, self._first_module, modules) if self._tiler else call()

    def end_forward(self, used_weight_ids: Collection[int]) -> None:
        heads = self._tiler.find_unconsumed_nodes() if self._tiler else []
        weights = {
            _torch.get_base(leaf.tensor) for head in heads for leaf in head.get_leaves() if isinstance(leaf, Weight)
        }
        self.awaits_loss = bool(heads)
        self.early_grad_bytes = self._memory.count_bytes(
            weight
            for weight in weights
            if weight.requires_grad and weight.is_leaf and id(weight) not in used_weight_ids
        )

    def on_later_forward(self) -> None:
        if self._tiler and self._pending_losses is None:
            self._pending_losses = self._tiler.losses[:]

    def shrink_losses(self, available_bytes: Bytes) -> Bytes:
        """Fit the pending losses' backward into `available_bytes` if possible. Returns the bytes that they require."""
        required_bytes = available_bytes * 0
        for loss in self._pending_losses or ():
            index = self._memory.devices.index(loss.device)
            required_bytes[index] = max(required_bytes[index], loss.shrink_tiles(int(available_bytes[index])))
        return required_bytes

    def adjust_loss_memory(self, loss_memory: LossMemory, is_exclusive: bool) -> LossMemory:
        """Add a deferred head's memory, which cannot be estimated from the small incoming gradients."""
        if self._tiler is None:
            return loss_memory
        start_weight_backups()
        head_bytes = self._memory.map_devices(self._tiler.loss_bytes.__getitem__)
        extra = np.maximum(loss_memory.retained_bytes + head_bytes - loss_memory.peak, 0)
        if is_exclusive:  # heap samples have measured it
            extra = self._memory.select_by_meter(counted=extra)
        return LossMemory(loss_memory.peak + extra, loss_memory.retained_bytes, loss_memory.estimated_bytes + extra)

    def end_backward(self, budgets: Bytes | None) -> None:
        if self.decisions.deferred:
            self._memory.model_memory.recount_gradients()
            back_up_weights(np.inf if budgets is None else int((budgets - self._memory.get_allocated_bytes()).min()))


def log_first_tiling(model_reference: weakref.ref[torch.nn.Module], origin: str) -> None:
    if (model := model_reference()) is not None and not any(model is other for other in _NOTIFIED_MODELS):
        _NOTIFIED_MODELS.add(model)
        logging.getLogger("lowtide").warning(  # a notice, which `-W error` should not turn into a failure
            "lowtide: computing %s in tiles to save memory, so results differ from plain PyTorch's by rounding. "
            "Pass exact=True to lowtide.fit to keep the same bits.",
            origin,
        )
