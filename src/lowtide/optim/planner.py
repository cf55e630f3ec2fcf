"""Divides a model's budget between activations and optimizer state.

The division depends on sizes only. Timings would make the memory left for tiling, and so the rounding, vary by run.
"""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from .. import _torch, devices
from ..memory.model import count_bytes, get_optimizers
from ..offload.manager import OffloadManager
from ..planner.graph import Bytes
from ..profiling.cache import ProfileCache
from ..profiling.profile import PlanEntry, Profile, Shapes

# Moving a byte of state costs about as much time as recomputing a byte of activations this many times.
_BREAK_EVEN_FORWARD_COUNT = 8
_MIN_ACTIVATION_SHARE = 0.05  # plans become much slower near the lowest peak
_UNPROFILED_DIVISOR = 16  # activations are assumed to need this part of the budget until a step has run
_MAX_DEMAND_AGE = 256  # steps, after which a smaller one replaces the largest


class StateBudget(Protocol):
    @property
    def form(self) -> str: ...
    @property
    def is_strict(self) -> bool: ...
    def get_bytes(self, device: torch.device, allocated_bytes: int) -> int: ...


def get_activation_bytes(entry: PlanEntry, forward_count: int) -> Bytes:
    """The memory beyond the gradients that resident state must leave to steps like `entry`'s.

    State moves once for `forward_count` forwards, so the more there are, the more memory goes to activations.
    """
    plain = _get_plain_bytes(entry)
    if (lowest := entry.solver.get_single_replay_peak(offloaded=False)) is None:
        return plain
    lowest = np.minimum(lowest - entry.conditions.unallocated_grad_bytes, plain)
    share = min(_MIN_ACTIVATION_SHARE + (forward_count - 1) / _BREAK_EVEN_FORWARD_COUNT, 1) if forward_count else 0
    return np.maximum(lowest + ((plain - lowest) * share).astype(np.int64), 0)


def _get_plain_bytes(entry: PlanEntry) -> Bytes:
    return (entry.plain - entry.conditions.unallocated_grad_bytes) * (entry.conditions.later_forward_count + 1)


@dataclass
class _Demand:
    """The recent step that needed the most memory."""

    profile: Profile
    entry: PlanEntry
    gradient_bytes: Bytes  # after its backward
    age: int = 0


class StatePlanner:
    """One fitted model's memory requirements, from which the placement of its optimizers' state follows."""

    def __init__(self, model: torch.nn.Module, budget: StateBudget, offload_manager: OffloadManager) -> None:
        self._model, self.budget, self.offload_manager = weakref.ref(model), budget, offload_manager
        self.stream_device: torch.device | None = None  # which updates the parameters that are on the host
        #: The most that any of the model's optimizers needs for a chunk. The others' state must leave that free.
        self.chunk_bytes: collections.Counter[torch.device] = collections.Counter()
        self._demand: _Demand | None = None
        self._forward_counts = collections.deque([0], maxlen=4)  # by optimizer step; the last is still increasing
        self._budgets: dict[torch.device, int] = {}  # the lowest since the latest optimizer step

    def get_parameters(self) -> list[torch.Tensor]:
        model = self._model()
        return [] if model is None else _torch.get_all_parameters(_torch.get_all_modules(model))

    def has_budget(self, device: torch.device) -> bool:
        """The CPU has none if the model uses an accelerator."""
        return device != devices.CPU or (self._demand is not None and device in self._demand.profile.devices)

    def count_forward(self) -> None:
        self._forward_counts[-1] += 1

    def end_optimizer_step(self) -> None:
        if self._forward_counts[-1]:
            self._forward_counts.append(0)

    def record_step(self, profile: Profile, entry: PlanEntry, budgets: Bytes, gradient_bytes: Bytes) -> None:
        """A backward has ended. `gradient_bytes` are the gradients that existed before it."""
        previous = self._budgets if self._forward_counts[-1] > 1 else {}
        self._budgets = {d: min(n, previous.get(d, n)) for d, n in zip(profile.devices, budgets.tolist())}
        old = self._demand
        if old and old.age < _MAX_DEMAND_AGE and _get_plain_bytes(old.entry).sum() > _get_plain_bytes(entry).sum():
            old.age += 1
        else:
            self._demand = _Demand(profile, entry, gradient_bytes + entry.conditions.unallocated_grad_bytes)

    def get_allocated_bytes(self, device: torch.device) -> int:
        if stats := devices.get_allocator_counters(device):
            return stats.current
        model, parameters = self._model(), self.get_parameters()
        states = (getattr(optimizer, "state", {}) for optimizer in get_optimizers())
        entries = [state[parameter] for state in states for parameter in parameters if parameter in state]
        modules = [] if model is None else _torch.get_all_modules(model)
        weights = [tensor for module in modules for tensor in _torch.get_own_tensors(module)]
        return count_bytes([*weights, *_get_gradients(parameters), *_torch.find_tensors(entries)], {})[device]

    def get_budget_bytes(self, device: torch.device, allocated_bytes: int) -> int:
        """Under "auto" the budget grows with `allocated_bytes`, so it is the lowest that a forward has started with."""
        budget_bytes = self.budget.get_bytes(device, allocated_bytes)
        return min(budget_bytes, self._budgets.get(device, budget_bytes))

    def get_available_bytes(self, device: torch.device) -> int:
        """For the temporaries of an optimizer step. Under "min", those do not increase the peak of the forward."""
        allocated_bytes = self.get_allocated_bytes(device)
        if self.budget.form != "min":
            return self.budget.get_bytes(device, allocated_bytes) - allocated_bytes
        demand = self._demand
        if demand is None or device not in demand.profile.devices:
            return allocated_bytes // 100
        peak = demand.entry.solution.peak - demand.entry.conditions.unallocated_grad_bytes
        return max(int(peak[demand.profile.devices.index(device)]) // 2, allocated_bytes // 100)

    def get_spare_bytes(self, device: torch.device, requested_bytes: int, scale: float | None = None) -> int:
        """The bytes by which resident state may grow, or must shrink if negative.

        Args:
            requested_bytes: A larger result is not needed, which often avoids solving for the lowest peak.
            scale: For a forward that is about to start, its size relative to the largest recent one. Only its
                minimum is reserved then, since moving state outside an optimizer step is not overlapped.
        """
        allocated_bytes, demand = self.get_allocated_bytes(device), self._demand
        if self.budget.form == "min":
            return -allocated_bytes
        budget_bytes, parameters = self.get_budget_bytes(device, allocated_bytes), self.get_parameters()
        spare_bytes = budget_bytes - allocated_bytes
        existing_bytes = count_bytes(_get_gradients(parameters), {})[device]
        if demand is None or device not in demand.profile.devices:
            trained = [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
            gradient_bytes = count_bytes(trained, {})[device]
            return spare_bytes - max(gradient_bytes - existing_bytes, 0) - budget_bytes // _UNPROFILED_DIVISOR
        index = demand.profile.devices.index(device)
        spare_bytes -= max(int(demand.gradient_bytes[index]) - existing_bytes, 0)
        activation_bytes = _get_plain_bytes(demand.entry)[index] * (scale or 1)
        if spare_bytes - activation_bytes < requested_bytes:
            forward_count = max(*self._forward_counts, 1) if scale is None else 0
            activation_bytes = get_activation_bytes(demand.entry, forward_count)[index] * (scale or 1)
        return spare_bytes - max(int(activation_bytes), self.chunk_bytes[device])

    def get_scale(self, profile_cache: ProfileCache, shapes: Shapes) -> float:
        """The size of a forward with `shapes`, relative to the largest recent one."""
        demand = self._demand
        return demand.profile.get_scale(shapes) if demand and demand.profile in profile_cache else 1.0


def _get_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.is_leaf and parameter.grad is not None]
