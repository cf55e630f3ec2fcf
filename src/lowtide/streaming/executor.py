"""Extends a recorded step with weight streaming: the prefetcher gets the memory that the plan leaves available.

Activations have priority. Holding one saves replay, while a resident weight saves transfers, which cost time only
if the batch is so small that its activations take little memory anyway.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from ..fitting.enforcer import BudgetEnforcer
from ..fitting.eviction import EvictionPolicy
from ..fitting.hooks import PlacementPolicy
from ..planner.graph import Placement
from ..profiling.profile import PlanEntry, Profile
from ..runtime.step import Step
from ..runtime.store import ValueStore
from ..trace.values import Op, Value, View
from .aliases import DeviceAliases
from .prefetcher import WeightPrefetcher
from .weights import Weight

_CAST = torch.ops.aten._to_copy.default


@dataclass
class ResidencyPlan:
    """The memory that steps with one profile leave to the prefetcher."""

    reserved_bytes: int  # for copies in progress
    ranked_weights: Sequence[Weight] = ()  # the best candidates for residency first
    max_allocated_bytes: int = 0  # up to which resident weights may fill the device


@dataclass
class StreamingHooks:
    """The `ExecutorHooks` of one step. Its context's `reserved_bytes` are for the prefetcher's copies."""

    device: torch.device
    prefetcher: WeightPrefetcher
    aliases: DeviceAliases
    weights: Iterable[Weight]
    trained_bytes: int
    residency_plans: MutableMapping[Profile, ResidencyPlan]
    allows_resident_weights: bool

    def on_forward_start(self, enforcer: BudgetEnforcer, eviction_policy: EvictionPolicy) -> PlacementPolicy:
        device_index, margin_bytes = enforcer.devices.index(self.device), 0
        if profile := enforcer.matched_profile:
            window_bytes = self._get_window_bytes(enforcer)
            if enforcer.context.budget.form != "min":  # the eviction policy already leaves half of the margin free
                margin_bytes = min(window_bytes, enforcer.context.reserved_bytes[self.device] // 2)
                eviction_policy.reserve_bytes(device_index, window_bytes - margin_bytes)
            with _torch.disable_modes():
                self.prefetcher.start_prefetching(self._find_weights(profile.op_kinds), window_bytes)
        return _StreamingPlacementPolicy(eviction_policy, device_index, margin_bytes)

    def is_transfer(self, op: Op) -> bool:
        return isinstance(op.kind, Weight)

    def on_out_of_memory(self) -> bool:
        held_bytes = self.prefetcher.resident_bytes + self.prefetcher.prefetched_bytes
        with _torch.disable_modes():
            self.prefetcher.set_resident_weights((), 0)
            self.prefetcher.start_prefetching((), 0)
        return held_bytes > 0

    def on_backward_start(self) -> None:
        self.aliases.synchronize()
        _torch.queue_callback(self.aliases.synchronize)

    def on_backward_planned(self, enforcer: BudgetEnforcer, step: Step, is_first_pass: bool) -> None:
        assert enforcer.plan_entry
        window_bytes = self._get_window_bytes(enforcer) if is_first_pass else 0
        order = self._find_weights([step.trace.ops[op].kind for op in enforcer.plan_entry.solution.replayed])
        gradient_bytes = min(window_bytes // 2, self.trained_bytes)
        self.prefetcher.release_after_backward()
        self.prefetcher.start_prefetching(order, window_bytes - gradient_bytes, gradient_bytes)

    def on_step_end(self, enforcer: BudgetEnforcer) -> None:
        context, device_index = enforcer.context, enforcer.devices.index(self.device)
        if (profile := context.profile_cache.find_nearest(context.shapes)) is None:
            return
        previous = self.residency_plans.get(profile)
        reserved_bytes = previous.reserved_bytes if previous else self._compute_reserved_bytes(enforcer)
        context.reserved_bytes[self.device] = reserved_bytes
        self.residency_plans[profile] = ResidencyPlan(reserved_bytes)
        if not self.allows_resident_weights:
            return
        entry = profile.plan(enforcer.get_conditions(profile), context.timings, context.offload_manager)
        counts = Counter(
            self._find_weights([*profile.op_kinds, *(profile.op_kinds[op] for op in entry.solution.replayed)])
        )
        # Ties go to the latest weight: backward needs it first, with no time to prefetch it.
        ranked_weights = sorted(reversed(counts), key=lambda weight: (not weight.frozen, -counts[weight]))
        max_bytes = int(enforcer.external_bytes[device_index]) + self._get_unused_bytes(enforcer, profile, entry)
        if profile.dynamic or context.profile_cache.varies:  # resident weights are not evicted when a step grows
            max_bytes -= int(entry.solution.peak[device_index])
        self.residency_plans[profile] = ResidencyPlan(reserved_bytes, ranked_weights, max_bytes)

    def _get_unused_bytes(self, enforcer: BudgetEnforcer, profile: Profile, entry: PlanEntry) -> int:
        """What `entry` leaves available at its peak, besides the reserved bytes. It may be negative."""
        limit = enforcer.get_conditions(profile).limit
        return 0 if limit is None else int((limit - entry.solution.peak)[enforcer.devices.index(self.device)])

    def _get_window_bytes(self, enforcer: BudgetEnforcer) -> int:
        """The part of the reserved bytes that the plan does not use."""
        assert enforcer.profile and enforcer.plan_entry
        unused_bytes = self._get_unused_bytes(enforcer, enforcer.profile, enforcer.plan_entry)
        return max(0, enforcer.context.reserved_bytes[self.device] + min(0, unused_bytes))

    def _compute_reserved_bytes(self, enforcer: BudgetEnforcer) -> int:
        """A larger prefetch window justifies neither offloading activations nor a second replay of every weight."""
        assert enforcer.profile and enforcer.plan_entry
        requested, index = enforcer.context.reserved_bytes[self.device], enforcer.devices.index(self.device)
        if (limit := enforcer.get_conditions(enforcer.profile).limit) is None:
            return requested
        limit = limit + self.prefetcher.resident_bytes
        for offloaded in (False, True):
            if (min_peak := enforcer.plan_entry.solver.get_single_replay_peak(offloaded)) is not None:
                available = int((limit - min_peak)[index]) + requested - int(enforcer.budgets[index]) // 200
                if available >= requested // 4:
                    return min(available, requested)
        return requested // 4

    def _find_weights(self, kinds: Sequence[Any]) -> list[Weight]:
        """The weights that these operators transfer. Matched by name, which is all that a saved plan has."""
        weights_by_name = {str(weight): weight for weight in self.weights}
        return [weights_by_name[name] for name in map(str, kinds) if name in weights_by_name]


class _StreamingPlacementPolicy:
    """Holds no copy of a streamed weight: replay transfers it again."""

    def __init__(self, eviction_policy: EvictionPolicy, device_index: int, margin_bytes: int) -> None:
        self._eviction_policy, self._device_index, self._margin_bytes = eviction_policy, device_index, margin_bytes
        self._is_weight_cast = False

    def before_operator(self, store: ValueStore, op: Op) -> None:
        if self._margin_bytes and store.trace.probing:  # a step that deviates will evict, and checksums take memory
            self._eviction_policy.reserve_bytes(self._device_index, self._margin_bytes)
            self._margin_bytes = 0
        self._eviction_policy.before_operator(store, op)
        # Under autocast, autograd saves a weight's cast.
        source = op.args[0] if op.kind is _CAST and op.args else None
        self._is_weight_cast = type(source) is View and store.trace.values[source.value].streamed

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        if self._is_weight_cast and not source and not value.saves:
            value.streamed, self._is_weight_cast = True, False
        return None if value.streamed and not source else self._eviction_policy.choose_placement(value, source)
