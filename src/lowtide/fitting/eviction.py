"""Chooses placements for a forward's values: by the plan while it matches its profile, and by eviction."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..memory.tracker import STORAGE_TRACKER
from ..planner.graph import Placement
from ..profiling.profile import PlanEntry, Profile
from ..profiling.schedule import Schedule
from ..runtime.collector import collect_young_garbage
from ..runtime.store import MAX_POLLED_VALUES, ValueStore
from ..trace.values import Line, Op, Value


class EvictionPolicy:
    """`available_bytes` is what the step may add to each device. `reference` is the nearest profile and its plan.

    An operator's allocations are unknown until it has run once. Without a profile, 75% of `available_bytes` is
    reserved for the next operator: in any step that can fit, its gradient needs as much again.
    """

    def __init__(
        self,
        device_list: Sequence[torch.device],
        available_bytes: Sequence[int],
        evict_from_others: Callable[[torch.device, int], None] | None,
        reference: tuple[Profile, PlanEntry] | None,
        scale: float,
        growth: float,
        schedule: Schedule | None,
    ) -> None:
        profile, entry = (reference[0], reference[1]) if reference else (None, None)
        self._profile, self._graph = profile, entry.solver.graph if entry else None
        self.parameter_positions = dict(profile.parameter_positions) if profile and schedule else {}
        self.profile_value_indices: dict[int, int] = {}  # the profile's index of each value, or -1
        self.schedule = schedule  # until the forward deviates from it
        self.has_evicted = False
        self._usages = [(index, device, STORAGE_TRACKER[device]) for index, device in enumerate(device_list)]
        self._limits = [usage.live + nbytes for (_, _, usage), nbytes in zip(self._usages, available_bytes)]
        self._evict_from_others, self._scale, self._growth = evict_from_others, scale, max(growth, 1.0)
        self._default_bytes: Sequence[int] = (
            profile.max_operator_bytes if profile else [nbytes * 3 // 4 for nbytes in available_bytes]
        )
        self._keeps_only_sources = not any(available_bytes)
        self._unexpected_bytes = 0  # for the next operator, after a value was larger than `_growth` explains
        self._op_count = 0
        self._op_offset = 0  # from this step's operator indices to the profile's
        self._creation_counts: dict[tuple[int, bool], int] = {}
        self._unranked: list[int] = []  # held values that are in no queue yet; most steps evict none
        self._queues: dict[torch.device, list[tuple[float, int]]] = {device: [] for device in device_list}
        #: Values that the model still referenced at the last attempt to evict them.
        self._shared: dict[torch.device, list[int]] = {device: [] for device in device_list}
        self._last_search_excess = [0] * len(device_list)  # at the latest exhaustive search

        # Lookup tables for each operator and each value.
        self._profiled_ops: Sequence[tuple[Any, str | None, Line | None, float, int]] = ()
        self._operator_bytes: Sequence[Sequence[int]] = ()
        self._placements: Mapping[int, Placement] = entry.solution.plan.placements if entry else {}
        if profile and self._graph:
            seconds = self._graph.forward_seconds
            self._profiled_ops = [
                *zip(profile.op_kinds, profile.modules, profile.origins.lines, seconds, self._graph.workspace)
            ]
            self._operator_bytes = (schedule or profile).operator_bytes

    def reserve_bytes(self, device_index: int, nbytes: int) -> None:
        """For memory that `STORAGE_TRACKER` does not count."""
        self._limits[device_index] -= nbytes

    def register_parameter(self, parameter: torch.Tensor, value: Value) -> None:
        """Realign with the profile after a skipped layer or an extra operator."""
        if self.schedule:
            return
        self.parameter_positions[id(parameter)] = self._op_count, value.index
        position = self._profile.parameter_positions.get(id(parameter)) if self._profile else None
        if position and position[0] - self._op_count != self._op_offset:
            self._op_offset = position[0] - self._op_count
            self._creation_counts.clear()

    def before_operator(self, store: ValueStore, op: Op) -> None:
        index = len(store.trace.ops)
        required, profile_index, self._op_count = self._default_bytes, index + self._op_offset, index + 1
        if 0 <= profile_index < len(self._profiled_ops) and (entry := self._profiled_ops[profile_index])[0] == op.kind:
            required, (_, op.module, op.line, op.seconds, workspace) = self._operator_bytes[profile_index], entry
            if workspace and not op.workspace:
                op.workspace = int(workspace * self._scale)
        elif self._profile:
            store.trace.probing = True
            self._abandon_schedule(store, index)
        for device_index, device, usage in self._usages:
            target = self._limits[device_index] - required[device_index] * self._growth - self._unexpected_bytes
            if usage.live > target:
                self._evict_for_operator(store, device_index, device, int(target))

    def _abandon_schedule(self, store: ValueStore, index: int) -> None:
        """Record every operator from `index` on."""
        if self.schedule and self._profile:
            for device_index, nbytes in enumerate(self.schedule.untracked_bytes[min(index, len(self._profiled_ops))]):
                self.reserve_bytes(device_index, nbytes)
            self.schedule, store.trace.schedule, self._operator_bytes = None, (), self._profile.operator_bytes

    def _evict_for_operator(self, store: ValueStore, device_index: int, device: torch.device, target: int) -> None:
        if store.trace.probing:
            collect_young_garbage(only_if_due=True)
        # A loop may hold thousands of values. Polling each at every operator would take quadratic time.
        live, last_excess = STORAGE_TRACKER[device].live, self._last_search_excess[device_index]
        exhaustive = not store.has_many_shared_values() or live - target > last_excess + live // 256
        self._last_search_excess[device_index] = live - target if exhaustive else min(live - target, last_excess)
        self.evict_until(store, device, target, exhaustive=exhaustive)
        if self.has_evicted and not self._profile:  # backward will replay from the start in any case
            self._keeps_only_sources = True
            self.evict_until(store, device, 0, from_others=False, exhaustive=exhaustive)

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        if value.external:
            return None
        if (profile_index := self.profile_value_indices.get(value.index)) is None:
            profile_index = self.profile_value_indices[value.index] = self._match_value(value)
        placement = self._placements.get(profile_index)
        if profile_index < 0 and (source or (value.saves and not self._keeps_only_sources)):
            placement = Placement.KEEP  # the plan does not have it: keep it until it is evicted
        if placement or source:
            self._unranked.append(value.index)
        return placement

    def _match_value(self, value: Value) -> int:
        """The index of the profile's value that corresponds to a new one, or -1."""
        if (profile := self._profile) is None:
            return -1
        key = value.creation_index + self._op_offset, value.release_index == value.creation_index
        ordinal = self._creation_counts[key] = self._creation_counts.get(key, -1) + 1
        if ordinal >= len(candidates := profile.values_by_creation.get(key, ())):
            return -1
        profile_index = candidates[ordinal]
        value.expected_release = profile.graph.release_index[profile_index] - self._op_offset
        if value.nbytes > (expected_bytes := profile.nbytes[profile_index] * self._growth):
            if expected_bytes > 1 << 16:  # a small value's ratio says little about the others
                self._growth = min(value.nbytes / profile.nbytes[profile_index], self._growth * 4)
            self._unexpected_bytes = max(self._unexpected_bytes, 3 * int(value.nbytes - expected_bytes))
        return profile_index

    def _get_priority(self, index: int) -> float:
        """The seconds per byte that holding a value saves."""
        if (graph := self._graph) is None or (profile_index := self.profile_value_indices[index]) < 0:
            return -1.0
        producer = min(graph.creation_index[profile_index], graph.loss_index - 1)
        return graph.seconds[producer] / (graph.size[profile_index] or 1)

    def evict_until(
        self, store: ValueStore, device: torch.device, target: int, from_others: bool = True, exhaustive: bool = True
    ) -> None:
        """Evict, lowest priority first, until `STORAGE_TRACKER` counts at most `target` bytes on `device`.

        Unless `exhaustive`, only the latest of the values that the model referenced are retried.
        """
        usage, queue, shared = STORAGE_TRACKER[device], self._queues.get(device, []), self._shared.get(device, [])
        retried = slice(0 if exhaustive else -MAX_POLLED_VALUES, None)
        for index in {*self._unranked, *shared[retried]}:
            if (device_queue := self._queues.get(store.trace.values[index].device)) is not None:
                heapq.heappush(device_queue, (self._get_priority(index), index))
        del self._unranked[:], shared[retried]
        if store.offloading or queue:
            store.poll_releases(poll_all=exhaustive)
        while store.offloading and usage.live > target:
            store.wait_for_offload()
        while queue and usage.live > target:
            value = store.trace.values[heapq.heappop(queue)[1]]
            if store.is_exclusively_held(value):
                self.has_evicted = True
                store.evict(value)
            elif value.data is not None:
                bisect.insort(shared, value.index)
        if from_others and self._evict_from_others and usage.live > target:
            self._evict_from_others(device, target)
