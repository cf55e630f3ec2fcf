"""Runs a step that is recorded, so that its saved tensors can be recomputed or offloaded.

A step that matches a profile follows that profile's plan. Any other step relies on eviction during its forward,
becomes a profile itself, and gets a plan when its backward starts.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import _torch
from ..integrations.distributed import is_split_backward
from ..memory.step import UNMEASURED_LOSS_FACTOR, LossMemory
from ..memory.tracker import STORAGE_TRACKER
from ..planner.graph import Bytes, Placement, Plan
from ..profiler import record_range
from ..profiling.builder import Forward
from ..profiling.function_memory import FunctionMemoryMonitor
from ..profiling.layout import ModelLayout
from ..profiling.origins import get_calling_line
from ..profiling.profile import Profile
from ..profiling.schedule import Schedule, create_schedule
from ..profiling.topology import create_topology
from ..runtime.collector import collect_young_garbage, collector_paused
from ..runtime.policy import Policy
from ..runtime.step import Step
from ..runtime.store import ValueStore
from ..trace.builder import TraceBuilder
from ..trace.values import Op, Value
from .backward_graph import manage_backward_graph
from .backward_planner import BackwardPlanner
from .enforcer import BudgetEnforcer
from .eviction import EvictionPolicy
from .growth import InputCounter
from .hooks import ExecutorHooks, PlacementPolicy
from .outputs import BackwardStartHook, find_outputs
from .result import create_loss_budget_error
from .step_registry import StepPhase
from .tiling import StepTiling, get_tiler_available_bytes, may_need_tiles, select_decisions


class RecordingExecutor(Policy):
    """The `Policy` of one `Step`. The step and its outputs' autograd nodes own it, so it refers to the step weakly."""

    _backward_planner: BackwardPlanner  # from the end of the forward

    def __init__(self, enforcer: BudgetEnforcer, modules: list[torch.nn.Module], hooks: ExecutorHooks | None) -> None:
        """`modules` are all of the model's, starting with the model."""
        self._enforcer, self._context, self._memory = enforcer, enforcer.context, enforcer.memory
        self._active_step, self._modules, self._hooks = enforcer.active_step, modules, hooks
        self._active_step.get_listener = weakref.ref(self)
        self._get_step: Callable[[], Step | None] = lambda: None
        self._tiling = StepTiling(enforcer.memory)
        self._eviction_policy = self._create_eviction_policy()
        self._placement_policy: PlacementPolicy = self._eviction_policy
        self._module_names: Mapping[int, str] = {}  # by id. Empty unless operators are timed and attributed
        self._input_counter = InputCounter()
        self._output_hooks: list[BackwardStartHook] = []
        self._function_monitor: FunctionMemoryMonitor | None = None
        self._incoming_bytes = np.zeros_like(enforcer.budgets)

    # ---- forward

    def run(self, call: Callable[[], Any]) -> Any:
        with self.recording() as results:
            results.append(self._input_counter.run(functools.partial(self._tiling.run, call)))
        return results[0]

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Any]]:
        """Surrounds the forward, whose result must be appended to the list."""
        modules, self._modules = self._modules, []  # the graph must not keep the model alive
        first_node, schedule, results = _torch.get_next_sequence_number(), self._eviction_policy.schedule, list[Any]()
        with self._enforcer.forward_phase():
            step = self._create_step(schedule)
            self._inspect_modules(modules)
            with collector_paused:
                if self._hooks:
                    self._placement_policy = self._hooks.on_forward_start(self._enforcer, self._eviction_policy)
                with step.recording():
                    yield results
                outputs = find_outputs(results, modules, first_node)
                self._end_forward(step, outputs, first_node, has_schedule=schedule is not None)
        # If a deferred head does all the saving, no saved tensor keeps the step alive, so the output hooks must.
        unowned_step = step if not step.node_op_index and self._tiling.awaits_loss else None
        callback = functools.partial(self._on_output_gradient, unowned_step)
        self._output_hooks = [BackwardStartHook(output, callback) for output in outputs]
        if not self._enforcer.matches_profile and step.trace.functions:
            self._function_monitor = FunctionMemoryMonitor(step, outputs, first_node, self._enforcer.devices)

    def _create_eviction_policy(self) -> EvictionPolicy:
        enforcer, profile_cache = self._enforcer, self._context.profile_cache
        entry, available, is_min = enforcer.plan_entry, enforcer.available_bytes, self._context.budget.form == "min"
        checksum_bytes = enforcer.profile.checksum_bytes if enforcer.profile else 0  # they are not tracked
        if entry is None:  # a plan's margin includes them
            available -= enforcer.unusable_bytes
        if is_min:
            available = (
                entry.get_forward_limit() - checksum_bytes if entry and enforcer.matches_profile else available * 0
            )
        elif entry:
            variation = self._memory.map_devices(profile_cache.variation_bytes.__getitem__)
            available -= np.maximum(entry.conditions.margin_bytes - variation, 0) // 2 + entry.conditions.gathered
            available -= checksum_bytes
        elif profile_cache.requires_recording:  # a first step raised `BudgetError`, so this one holds nothing
            available *= 0
        return EvictionPolicy(
            enforcer.devices,
            np.maximum(available, 0).tolist(),
            None if is_min else self._active_step.evict_from_other_steps,
            (enforcer.profile, entry) if enforcer.profile and entry else None,
            enforcer.scale,
            enforcer.growth,
            entry.schedule if entry and enforcer.matches_profile and self._can_skip_operators() else None,
        )

    def _can_skip_operators(self) -> bool:
        """A skipped operator cannot be replayed, so a step that deviates must be able to offload its results."""
        return (
            not self._context.profile_cache.schedule_delay
            and _torch.KNOWS_GRAPH_RETENTION
            and all(map(self._context.offload_manager.supports_device, self._enforcer.devices))
        )

    def _create_step(self, schedule: Schedule | None) -> Step:
        for device in self._enforcer.devices:
            STORAGE_TRACKER[device].peak_bytes = 0
        trace = TraceBuilder(probing=not self._enforcer.matches_profile)
        for device in self._enforcer.devices:  # FSDP2 runs the first operator on a stream of its own
            trace.is_on_other_stream(device)
        trace.mark_volatile(t for reference in self._context.model_memory.input_refs if (t := reference()) is not None)
        if schedule:
            trace.follow_schedule(schedule.entries, self._enforcer.devices)
        step = Step(trace, self._context.offload_manager, self)
        self._get_step = weakref.ref(step)
        return step

    def _inspect_modules(self, modules: list[torch.nn.Module]) -> None:
        """Set up timing and tiling, if the step needs them."""
        enforcer, context, profile_cache = self._enforcer, self._context, self._context.profile_cache
        profile, entry = enforcer.profile, enforcer.plan_entry
        may_tile = not context.exact and context.engine.tiles and may_need_tiles(context.shapes, profile, entry)
        if not may_tile and enforcer.matches_profile:
            return
        if (layout := profile_cache.layout) is None or layout.module_ids != tuple(map(id, modules)):
            layout = profile_cache.layout = ModelLayout.inspect(modules, enforcer.devices)
        self._module_names = {} if enforcer.matches_profile else layout.names
        if may_tile:
            available = get_tiler_available_bytes(context, enforcer.available_bytes, profile, entry)
            repeats_profile = enforcer.matches_profile and enforcer.growth <= 1
            decisions = select_decisions(profile.tiling, entry) if profile and repeats_profile else None
            unallocated_grad_bytes = enforcer.get_unallocated_grad_bytes(layout.trained_bytes)
            self._tiling.start(modules, layout, unallocated_grad_bytes, available, decisions)

    def register_parameter(self, parameter: torch.Tensor, value: Value) -> None:
        self._eviction_policy.register_parameter(parameter, value)

    def before_operator(self, store: ValueStore, op: Op) -> None:
        self._placement_policy.before_operator(store, op)
        if not self._module_names:
            return
        if op.seconds:  # copied from the profile's matching operator
            op.seconds *= self._enforcer.scale
        if op.module is None:
            op.module, op.line = self._module_names.get(id(_torch.get_calling_module())), get_calling_line()

    def execute(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._module_names and op.args:
            return self.replay(op, functools.partial(op.func, *args, **kwargs))
        return op.func(*args, **kwargs)

    def replay(self, op: Op, call: Callable[[], Any]) -> Any:
        # Timing synchronizes the device, so the profile's time is used unless the shapes are far from its own.
        if not self._module_names or (op.seconds and 0.5 <= self._enforcer.scale <= 2):
            return call()
        if self._hooks and self._hooks.is_transfer(op):
            return call()
        return self._context.timings.measure(op, call, self._enforcer.devices)

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        return self._placement_policy.choose_placement(value, source)

    def evict_after_oom(self, store: ValueStore) -> bool:
        has_freed = self._hooks is not None and self._hooks.on_out_of_memory()
        has_freed |= self._enforcer.prevent_fragmentation(itertools.repeat(math.inf))
        tracked_bytes = self._memory.get_tracked_bytes()
        collect_young_garbage()
        for device in self._enforcer.devices:
            self._eviction_policy.evict_until(store, device, 0)
        has_freed = has_freed or bool((self._memory.get_tracked_bytes() < tracked_bytes).any())
        return has_freed or bool(self._enforcer.offload_optimizer_state(self._enforcer.external_bytes).any())

    def on_backward_oom(self) -> None:
        self._enforcer.prevent_fragmentation(itertools.repeat(math.inf))
        self._enforcer.offload_optimizer_state(self._enforcer.available_bytes // 8)
        self._context.profile_cache.reserve_after_failure(self._enforcer.devices, self._enforcer.available_bytes)

    def _end_forward(self, step: Step, outputs: list[torch.Tensor], first_node: int, has_schedule: bool) -> None:
        enforcer, memory, policy = self._enforcer, self._memory, self._eviction_policy
        indices = policy.profile_value_indices if has_schedule else None
        step.store.wait_for_all_offloads()
        if profile := enforcer.matched_profile:
            enforcer.matches_profile = profile.matches_step(step, indices)
        backward_nodes, input_counts = step.get_saved_values(), self._input_counter.counts
        self._active_step.output_bytes = memory.count_bytes(outputs)
        self._tiling.end_forward(policy.parameter_positions)
        if profile := enforcer.matched_profile:
            topology = profile.topology
            self._update_schedule(step, profile)
            if profile.input_counts is None:
                profile.input_counts = {key: count / enforcer.scale for key, count in input_counts.items()}
        else:
            topology = create_topology(outputs, first_node, step.trace)
            self._evict_for_loss(step.store)
        shapes, decisions = self._context.shapes, self._tiling.decisions
        if enforcer.profile and enforcer.profile.tiling.is_plain and not decisions.deferred:
            decisions.notes = enforcer.profile.tiling.notes  # why deferring calls was of no use
        forward = Forward(shapes, policy.parameter_positions, backward_nodes, topology, decisions, input_counts)
        self._backward_planner = BackwardPlanner(enforcer, self._tiling, forward, indices)
        self._check_forward_peak(step, len(outputs))

    def _update_schedule(self, step: Step, profile: Profile) -> None:
        """After a forward that matched `profile`."""
        entry = self._enforcer.plan_entry
        self._context.profile_cache.count_matching_step()
        if entry is None or entry.schedule or profile.gradients.repeated_nodes or not self._can_skip_operators():
            return
        # A write to disk can fail, and the value must then be recomputed.
        uses_disk = self._context.offload_manager.settings.backend == "disk"
        if not (uses_disk and Placement.OFFLOAD in entry.solution.plan.placements.values()):
            entry.schedule = create_schedule(step, profile.graph, entry.solution, profile.operator_bytes)

    def _evict_for_loss(self, store: ValueStore) -> None:
        """Nothing can be evicted while the caller computes a loss."""
        enforcer, profile, available = self._enforcer, self._enforcer.profile, self._enforcer.available_bytes
        held = self._memory.map_devices(store.get_resident_bytes)
        used = (allocated := self._memory.get_allocated_bytes()) - self._memory.start_bytes
        is_ample = available >= 0
        if self._tiling.awaits_loss and not (profile and profile.tiling.is_plain):
            allowed = available * 0  # a deferred head may use all available bytes
        elif profile:
            loss_peak = (profile.loss_memory.peak * max(enforcer.growth, 1)).astype(np.int64)
            allowed = available - np.maximum(loss_peak, used - held)
        else:  # so may an unmeasured loss, which may also read the outputs of earlier forwards
            steps = [self._active_step, *self._active_step.get_pending_steps()]
            base = np.min([step.memory_tracker.start_bytes for step in steps if step.memory_tracker], 0)
            required = allocated - base + UNMEASURED_LOSS_FACTOR * sum(step.output_bytes for step in steps)
            is_ample = required <= (enforcer.budgets - enforcer.unusable_bytes - base) // 2
            allowed = np.where(is_ample, held, 0)
        for device, excess, is_kept in zip(enforcer.devices, (held - np.maximum(allowed, 0)).tolist(), is_ample):
            target = STORAGE_TRACKER[device].live - excess if is_kept else 0
            self._eviction_policy.evict_until(store, device, target, from_others=not is_kept)

    def _check_forward_peak(self, step: Step, output_count: int) -> None:
        enforcer, memory, planner = self._enforcer, self._memory, self._backward_planner
        tracked_peak = memory.map_devices(lambda device: STORAGE_TRACKER[device].peak_bytes)
        peak = memory.start_bytes + tracked_peak - memory.start_tracked_bytes
        memory.peak_bytes = np.maximum(memory.peak_bytes, peak)
        if enforcer.profile is None:  # before the loss allocates
            enforcer.prevent_fragmentation(peak - memory.start_bytes)
        if self._context.budget.is_strict and (peak > enforcer.budgets + enforcer.budgets // 100).any():
            self._context.profile_cache.requires_recording |= enforcer.profile is None
            gradients = planner.trace_gradients(step, [True] * output_count)
            retained = (
                memory.get_allocated_bytes() - memory.start_bytes - memory.map_devices(step.store.get_resident_bytes)
            )
            retained += gradients.incoming_bytes
            profile = planner.create_profile(step, gradients, LossMemory(retained, retained, retained * 0))
            raise enforcer.abort_step(profile, peak)

    # ---- loss phase: `StepListener`

    def on_later_forward(self) -> None:
        self._tiling.on_later_forward()

    def on_later_backward(self, allocated_bytes: Bytes) -> None:
        """A tiled loss that was sized for this step alone now runs after all gradients of that backward exist."""
        budget, budgets, memory = self._context.budget, self._enforcer.budgets, self._memory
        if self._active_step.phase >= StepPhase.BACKWARD or budget.form == "min":
            return
        if not any(hook.is_live() for hook in self._output_hooks):
            return
        loss_bytes, tracked_bytes = self._tiling.shrink_losses(budgets - allocated_bytes), memory.get_tracked_bytes()
        if not loss_bytes.any():
            return
        for device, target in zip(memory.devices, (tracked_bytes + budgets - allocated_bytes - loss_bytes).tolist()):
            self.evict_until(device, target)
        peak = allocated_bytes + loss_bytes - (tracked_bytes - memory.get_tracked_bytes())
        if budget.is_strict and (peak > budgets + memory.get_tolerance_bytes(budgets)).any():
            self._context.history.later_forward_counts.append(self._active_step.later_forward_count)
            self._context.profile_cache.needs_smaller_tiles = True
            raise create_loss_budget_error(budget, memory.devices, budgets, peak)

    def evict_until(self, device: torch.device, target_bytes: int) -> None:
        if (step := self._get_step()) and not step.in_backward and step.lock.acquire(blocking=False):
            try:
                self._eviction_policy.evict_until(step.store, device, target_bytes, from_others=False)
            finally:
                step.lock.release()

    # ---- backward

    def _on_output_gradient(self, unowned_step: Step | None, gradients: Sequence[torch.Tensor | None]) -> None:
        if self._hooks:
            self._hooks.on_backward_start()
        if self._active_step.phase < StepPhase.BACKWARD:
            self._start_first_pass(unowned_step, gradients)
        manage_backward_graph(self._context.profile_cache, self._context.offload_manager, self._enforcer.get_headroom())

    def _start_first_pass(self, unowned_step: Step | None, gradients: Sequence[torch.Tensor | None]) -> None:
        self._incoming_bytes = self._memory.count_bytes(gradient for gradient in gradients if gradient is not None)
        if step := unowned_step or self._get_step():
            step.begin_backward()
        else:  # the forward saved nothing
            self._enforcer.end_loss_phase(self._incoming_bytes * 0, self._incoming_bytes, self._tiling)
            _torch.queue_callback(self._end_first_pass)

    def plan(self, step: Step) -> Plan:
        is_first_pass = self._active_step.phase < StepPhase.BACKWARD
        with collector_paused, record_range("lowtide::plan"):
            plan = self._plan_first_pass(step) if is_first_pass else self._backward_planner.plan_later_pass(step)
        if self._hooks:
            self._hooks.on_backward_planned(self._enforcer, step, is_first_pass)
        return plan

    def _plan_first_pass(self, step: Step) -> Plan:
        return self._backward_planner.plan_first_pass(
            step,
            tuple(hook.is_live() for hook in self._output_hooks),
            is_split_backward(self._context.model_memory.trained_weights),
            self._incoming_bytes,
            has_evicted=self._eviction_policy.has_evicted,
            is_timed=bool(self._module_names),
        )

    def on_backward_end(self) -> None:
        step, active_step = self._get_step(), self._active_step
        if active_step.phase is StepPhase.DONE:
            if not (step and step.repeated_nodes):
                active_step.unregister()
            return
        if step and step.trace.is_partial and not step.store.releases_sources:
            self._context.profile_cache.postpone_schedules()  # the graph was retained
        self._end_first_pass()
        if (
            step and step.repeated_nodes
        ):  # a split backward: until its second pass, other steps may evict the held values
            for index in step.store.held:
                self._eviction_policy.choose_placement(step.trace.values[index], True)
            if gradients := self._backward_planner.gradients:
                active_step.untracked_bytes = gradients.pending_bytes.tolist()
            active_step.register()
        if self._hooks:
            self._hooks.on_step_end(self._enforcer)

    def _end_first_pass(self) -> None:
        if self._active_step.phase is not StepPhase.DONE:
            self._enforcer.end_backward()
            profile = self._enforcer.profile
            if self._function_monitor and profile and self._function_monitor.update_gradients(profile.gradients):
                profile.plan_entries = []
            self._tiling.end_backward(self._enforcer.budgets if self._context.budget.is_strict else None)
