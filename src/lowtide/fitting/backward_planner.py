"""Selects the plan for each backward pass of a recorded step."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from ..memory.step import LossMemory
from ..planner.graph import Bytes, Plan
from ..profiling.builder import Forward, create_profile
from ..profiling.compiled import COMPILED_GRAPH_ADVICE, is_one_graph
from ..profiling.function_memory import copy_measurements
from ..profiling.gradients import Gradients, trace_gradients
from ..profiling.profile import PlanEntry, Profile
from ..profiling.schedule import translate_plan
from ..runtime.step import Step
from ..runtime.store import ValueStore
from .enforcer import BudgetEnforcer
from .tiling import StepTiling


class BackwardPlanner:
    """Created as the forward returns.

    `profile_value_indices` maps the value indices of a step that followed a recording schedule to its profile's.
    It is None if they are equal.
    """

    def __init__(
        self,
        enforcer: BudgetEnforcer,
        tiling: StepTiling,
        forward: Forward,
        profile_value_indices: dict[int, int] | None,
    ) -> None:
        self._enforcer, self._tiling, self._forward = enforcer, tiling, forward
        self._profile_value_indices = profile_value_indices
        self.gradients: Gradients | None = None

    def trace_gradients(self, step: Step, live_outputs: Sequence[bool], is_split: bool = False) -> Gradients:
        # A profile's topology has the sequence numbers of the profiled step.
        profile = self._enforcer.matched_profile
        numbers = profile.gradients.node_sequence_numbers if profile else step.node_sequence_numbers
        gradients = trace_gradients(self._forward.topology, live_outputs, numbers, self._enforcer.devices, is_split)
        if nearest := self._enforcer.profile:
            copy_measurements(
                nearest.gradients, nearest.topology, gradients, self._forward.topology, self._enforcer.growth
            )
        gradients.parameter_bytes += self._tiling.early_grad_bytes[:, None]
        return gradients

    def create_profile(self, step: Step, gradients: Gradients, loss_memory: LossMemory) -> Profile:
        return create_profile(step, self._enforcer.devices, self._forward, gradients, loss_memory)

    def plan_first_pass(
        self,
        step: Step,
        live_outputs: tuple[bool, ...],
        is_split: bool,
        incoming_bytes: Bytes,
        *,
        has_evicted: bool,
        is_timed: bool,
    ) -> Plan:
        """`has_evicted` and `is_timed` describe the forward."""
        enforcer, profile, entry = self._enforcer, self._enforcer.matched_profile, self._enforcer.plan_entry
        held_bytes = enforcer.memory.map_devices(step.store.get_resident_bytes)
        if profile and profile.backward_signature != (live_outputs, is_split, self._tiling.decisions):
            profile = None
        self.gradients = profile.gradients if profile else self.trace_gradients(step, live_outputs, is_split)
        loss_memory = enforcer.end_loss_phase(held_bytes, incoming_bytes, self._tiling, self.gradients)
        if not (profile and entry and self._still_fits(entry, profile, loss_memory, step.store)):
            new_profile = self.create_profile(step, self.gradients, loss_memory)
            entry = self._replan(step, new_profile, profile is None, has_evicted, is_timed)
        enforcer.active_step.notify_previous_step(enforcer.external_bytes + entry.conditions.unallocated_grad_bytes)
        if self._profile_value_indices is not None:
            return translate_plan(entry.solution.plan, self._profile_value_indices, step)
        repeated, limit = self.gradients.repeated_nodes, entry.conditions.limit
        retained = repeated if repeated and (limit is None or entry.solution.fits(limit)) else frozenset()
        return dataclasses.replace(entry.solution.plan, repeated_nodes=repeated, retained_nodes=retained)

    def plan_later_pass(self, step: Step) -> Plan:
        """For a retained graph. The previous pass's gradients are allocated."""
        enforcer, context, memory = self._enforcer, self._enforcer.context, self._enforcer.memory
        placements, profile = dict(step.store.held), enforcer.profile
        if self._profile_value_indices is not None or profile is None:  # the first pass offloaded all replay inputs
            return Plan(placements)
        context.model_memory.recount_gradients()
        loss_bytes = memory.select_by_meter(counted=profile.loss_memory.retained_bytes)
        enforcer.external_bytes = (
            memory.get_allocated_bytes() - memory.map_devices(step.store.get_resident_bytes) - loss_bytes
        )
        conditions = enforcer.get_conditions(profile)
        entry = profile.plan_repeated_backward(conditions, context.timings, context.offload_manager, placements)
        return enforcer.enforce_budget(profile, entry).solution.plan

    def _still_fits(self, entry: PlanEntry, profile: Profile, loss_memory: LossMemory, store: ValueStore) -> bool:
        """Whether the forward has followed `entry`, and its backward fits the current conditions."""
        current, planned, indices = (
            self._enforcer.get_conditions(profile),
            entry.conditions,
            self._profile_value_indices,
        )
        if current.limit is None or planned.limit is None:
            return True
        graph, trace = entry.solver.graph, store.trace
        expected = {
            value: placement for value, placement in entry.solution.plan.placements.items() if graph.size[value]
        }
        if indices is not None:  # a source that only skipped operators read is not held
            required = (value for value in indices if value in store.held or not trace.is_source(trace.values[value]))
            expected = {value: placement for value in required if (placement := expected.get(indices[value]))}
        if any(store.held.get(value) is not placement for value, placement in expected.items()):
            return False
        peak = entry.solution.curve[:, graph.loss_index + 1 :].max(1)
        if not self._enforcer.active_step.get_pending_steps():  # which could evict, if no plan fits
            peak = np.minimum(peak, planned.limit)
        peak += np.maximum(loss_memory.retained_bytes - entry.loss_memory.retained_bytes, 0)
        peak += np.maximum(current.unallocated_grad_bytes - planned.unallocated_grad_bytes, 0)
        return bool((peak <= current.limit + planned.margin_bytes // 2 + planned.tolerance_bytes).all())

    def _replan(self, step: Step, profile: Profile, is_new: bool, has_evicted: bool, is_timed: bool) -> PlanEntry:
        """Plan this backward from the values that the forward actually holds. `profile` is the step's own."""
        enforcer, context, profile_cache = self._enforcer, self._enforcer.context, self._enforcer.context.profile_cache
        reference, enforcer.profile, self._profile_value_indices = enforcer.profile, profile, None
        if step.trace.is_partial:
            profile_cache.postpone_schedules()
        elif is_new:
            profile_cache.add(profile, reference, has_evicted, len(context.model_memory.input_refs))
        conditions, placements, is_first_step = enforcer.get_conditions(profile), dict(step.store.held), not reference
        entry = profile.plan_backward(conditions, context.timings, context.offload_manager, placements, is_first_step)
        enforcer.plan_entry = enforcer.enforce_budget(profile, entry)
        # Later steps use all of the limit, and the optimizer's state is allocated before them.
        limit = entry.solution.peak if conditions.limit is None else np.minimum(entry.plain, conditions.limit)
        enforcer.prevent_fragmentation(limit)
        if entry.excess_bytes is not None and profile_cache.varies and not is_timed:
            available_bytes = enforcer.budgets - enforcer.external_bytes
            profile_cache.increase_margin(enforcer.devices, entry.excess_bytes, available_bytes)
        may_exceed_budget = is_first_step and not context.budget.is_strict and not enforcer.fits_unrecorded()
        if may_exceed_budget and is_one_graph(profile.op_kinds, profile.graph):
            warnings.warn(f"lowtide: {COMPILED_GRAPH_ADVICE}", stacklevel=1)
        return entry
