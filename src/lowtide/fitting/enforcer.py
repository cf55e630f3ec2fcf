"""Enforces one step's budget: selects its plan, measures its memory, and raises if it cannot fit."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import _torch, devices
from ..errors import BudgetError
from ..memory import allocator, heap
from ..memory.step import LossMemory, StepMemoryTracker
from ..planner.graph import Bytes
from ..profiler import record_range
from ..profiling.cache import FailureWatch
from ..profiling.compiled import COMPILED_GRAPH_ADVICE, is_one_graph
from ..profiling.gradients import Gradients
from ..profiling.profile import Conditions, PlanEntry, Profile
from ..runtime.collector import collector_paused
from .budget import get_usable_bytes
from .context import StepCompletion, StepContext
from .memory_check import MemoryCheck
from .result import StepResult
from .step_registry import ActiveStep, get_untracked_bytes
from .tiling import StepTiling

_FAILED_LOSS_COUNT = 30  # a loss that ran out of memory gets what so many later forwards would: nearly all


class BudgetEnforcer:
    """Sizes are arrays by device. A recording executor replaces `profile` and `plan_entry` if it plans again."""

    def __init__(self, context: StepContext, requires_recording: bool) -> None:
        self.context, self.devices = context, context.model_memory.devices
        self._requires_recording = requires_recording
        self.active_step = ActiveStep(context.owner, self.devices)
        self.memory = self.active_step.memory_tracker = StepMemoryTracker(context.model_memory, get_untracked_bytes)
        self.external_bytes = self.memory.start_bytes  # allocated by anything but this step
        self.budgets = np.array(
            list(map(context.budget.get_bytes, self.devices, self.external_bytes.tolist())), np.int64
        )
        #: The part of `budgets` that the allocator may fail to serve. Plans use it only if nothing else fits.
        self.unusable_bytes = self.memory.map_devices(self._get_unusable_bytes)

        profile_cache, shapes = context.profile_cache, context.shapes
        profile_cache.detect_failure(self._count_failed_allocations(), self.available_bytes, self.devices)
        self.profile = profile = profile_cache.find_nearest(shapes)
        self.plan_entry: PlanEntry | None = None
        self.scale, self.growth, self.matches_profile, self.is_recorded = 1.0, 1.0, False, True
        if profile is None:
            return
        self.scale, self.growth = profile.get_scale(shapes), profile.get_growth(shapes)
        conditions = self.get_conditions(profile)
        # Steps that vary hold slightly less than they could, so that their backward rarely needs a new plan.
        conditions.margin_bytes += self.memory.map_devices(profile_cache.variation_bytes.__getitem__)
        with collector_paused, record_range("lowtide::plan"):
            self.plan_entry = entry = profile.plan(conditions, context.timings, context.offload_manager)
        entry.use_count += 1
        # A larger shape that might run unrecorded gets its own profile.
        can_share = profile.dominates(shapes) or entry.solution is not entry.solver.plain
        fits_unrecorded = self.fits_unrecorded()
        is_near = fits_unrecorded or (can_share and profile_cache.is_close(profile, shapes))
        self.matches_profile = is_near and entry.is_feasible
        # A checkpoint around the model counts the saves that reach its hooks, so they must not vary between calls.
        self.is_recorded = not (self.matches_profile and fits_unrecorded) or _torch.has_saved_tensor_hooks()
        if not self.is_recorded:
            self.active_step.untracked_bytes = [int(n * max(self.growth, 1)) for n in _get_plain_held_bytes(entry)]

    def _get_unusable_bytes(self, device: torch.device) -> int:
        if not (self.context.budget.is_strict and devices.has_dedicated_memory(device)):
            return 0
        index = self.devices.index(device)
        return max(int(self.budgets[index]) - get_usable_bytes(device, int(self.external_bytes[index])), 0)

    def _count_failed_allocations(self) -> int:
        return sum(stats.failure_count for stats in map(devices.get_allocator_counters, self.devices) if stats)

    def _watch_failures(self, in_backward: bool) -> None:
        """An allocation that fails outside lowtide's calls ends the step, so only the next one can react."""
        watch = FailureWatch(self._count_failed_allocations(), self.context.shapes, in_backward)
        self.context.profile_cache.failure_watch = watch

    def prevent_fragmentation(self, required_bytes: Iterable[float]) -> bool:
        """`required_bytes` is by device. Returns whether that changed an allocator."""
        return any(
            map(functools.partial(allocator.prevent_fragmentation, self.context.owner), self.devices, required_bytes)
        )

    @property
    def available_bytes(self) -> Bytes:
        """As the forward starts."""
        return self.budgets - self.memory.start_bytes

    @property
    def matched_profile(self) -> Profile | None:
        return self.profile if self.matches_profile else None

    def get_conditions(self, profile: Profile) -> Conditions:
        context, memory, budgets = self.context, self.memory, self.budgets
        margin_bytes = memory.get_margin_bytes(np.minimum(budgets, self.external_bytes + profile.max_forward_bytes))
        margin_bytes += self.unusable_bytes
        gradient_bytes = profile.gradients.parameter_bytes[:, -1]
        unallocated_grad_bytes = self.get_unallocated_grad_bytes(gradient_bytes)
        if (
            self.active_step.is_last_call
            and context.engine.gradients is None
            and context.engine.max_pending_forwards == 1
        ):
            # If one backward runs all calls, autograd buffers these gradients rather than add them to `.grad`.
            margin_bytes += gradient_bytes - unallocated_grad_bytes
        later_forward_count = max(max(context.history.later_forward_counts) - self.active_step.pending_step_count, 0)
        overrun_bytes = np.minimum(memory.map_devices(context.profile_cache.overrun_bytes.__getitem__), budgets // 4)
        return Conditions(
            None if context.budget.form == "min" else budgets - self.external_bytes,
            unallocated_grad_bytes,
            margin_bytes + 2 * overrun_bytes + memory.map_devices(context.reserved_bytes.__getitem__),
            memory.get_tolerance_bytes(budgets),
            _FAILED_LOSS_COUNT if context.profile_cache.may_fail_in_loss(profile) else later_forward_count,
            context.engine.gathered + context.workspace_bytes,
            context.engine.reducing,
        )

    def get_unallocated_grad_bytes(self, gradient_bytes: Bytes) -> Bytes:
        """The part of a backward's `gradient_bytes` that will be newly allocated and remain."""
        if (limit := self.context.engine.gradients) is not None:
            return np.minimum(gradient_bytes, limit)
        return np.maximum(gradient_bytes - self.memory.get_gradient_bytes(), 0)

    def _get_plain_peak(self) -> Bytes:
        """Weights that the profiled step did not use may belong to layers that it skipped."""
        assert self.profile and self.plan_entry
        has_unused_weights = len(self.profile.parameter_positions) < len(self.context.model_memory.trained_weights)
        return self.plan_entry.plain * 3 // 2 if has_unused_weights else self.plan_entry.plain

    def get_headroom(self) -> float:
        """The multiple of the plain step's peak that would fit."""
        if self.plan_entry is None:
            return math.inf
        return float(((self.budgets - self.external_bytes) / np.maximum(self.plan_entry.plain, 1)).min())

    def fits_unrecorded(self) -> bool:
        """An unrecorded step cannot evict, so one that may vary needs a safety factor."""
        assert self.profile
        context = self.context
        factor = context.profile_cache.get_safety_factor(self.profile, context.shapes)
        if self._requires_recording or context.budget.form == "min" or factor == math.inf:
            return False
        conditions = self.get_conditions(self.profile)
        is_shared = conditions.later_forward_count or context.history.has_overlapping_steps
        step_count = conditions.later_forward_count + 2 if is_shared else 1
        required_bytes = self._get_plain_peak() * float(factor) * max(step_count, context.engine.max_pending_forwards)
        return bool((required_bytes <= self.budgets - self.external_bytes).all())

    # ---- phases

    def run_forward(self, call: Callable[[], Any]) -> Any:
        with self.forward_phase():
            return call()

    @contextlib.contextmanager
    def forward_phase(self) -> Iterator[None]:
        entry = self.plan_entry
        if devices.CPU in self.devices:
            self._configure_heap(self.devices.index(devices.CPU))
        if entry:
            self.prevent_fragmentation(entry.solution.peak * max(self.growth, 1))
        self.memory.start(is_profiling=not (entry and self.matches_profile and entry.use_count > 1))
        try:
            yield
        except BaseException:
            self.memory.stop()
            raise
        self.memory.end_forward(is_pipelined=self.context.engine.max_pending_forwards > 1)
        self.active_step.end_forward()
        self._watch_failures(in_backward=False)

    def _configure_heap(self, device_index: int) -> None:
        entry = None if self.profile and not self.profile.tiling.is_plain else self.plan_entry
        plain_bytes = entry.plain[device_index] * max(self.growth, 1) if entry else math.inf
        available_bytes = math.inf if self.context.budget.form == "min" else self.available_bytes[device_index]
        heap.configure_threshold(self.context.profile_cache, plain_bytes, available_bytes)

    def start_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """For an unrecorded step."""
        held_bytes = np.array(self.active_step.untracked_bytes, np.int64)
        self.end_loss_phase(held_bytes, self.memory.count_bytes(g for g in gradients if g is not None))

    def end_loss_phase(
        self,
        held_bytes: Bytes,
        incoming_bytes: Bytes,
        tiling: StepTiling | None = None,
        gradients: Gradients | None = None,
    ) -> LossMemory:
        """Measure the loss. `gradients` overrides the matched profile's."""
        memory, step, history, profile = self.memory, self.active_step, self.context.history, self.matched_profile
        step.start_backward()
        self._watch_failures(in_backward=True)
        history.later_forward_counts.append(step.later_forward_count)
        previous_bytes, untracked_bytes = memory.get_gradient_bytes(), np.array(step.untracked_bytes, np.int64)
        read_bytes = incoming_bytes + sum(other.output_bytes for other in step.get_pending_steps() if step.is_exclusive)
        loss_memory, external_bytes = memory.end_loss_phase(
            held_bytes,
            untracked_bytes,
            incoming_bytes,
            read_bytes,
            profile.loss_memory if profile else None,
            step.is_exclusive,
        )
        step.loss_bytes = 0
        if tiling:
            loss_memory = tiling.adjust_loss_memory(loss_memory, step.is_exclusive)
        # Plans attribute the gradients that a deferred head computes during the loss to backward.
        early_bytes = np.clip(memory.get_gradient_bytes() - previous_bytes, 0, tiling.early_grad_bytes if tiling else 0)
        self.external_bytes = external_bytes - early_bytes
        memory.model_memory.gradient_bytes.subtract(self._to_counter(early_bytes))
        if history.backward_id == _torch.get_backward_id():
            # Autograd buffers another call's parameter gradients until this call's are added to them.
            buffered = self.get_unallocated_grad_bytes(memory.map_devices(history.gradient_bytes.__getitem__))
            self.external_bytes += memory.select_by_meter(counted=np.minimum(early_bytes, buffered), uncounted=buffered)
            memory.model_memory.gradient_bytes.update(self._to_counter(buffered))
        if gradients := gradients or (profile.gradients if profile else None):
            history.backward_id = _torch.get_backward_id()
            history.gradient_bytes = self._to_counter(gradients.parameter_bytes[:, -1])
        # An unrecorded step defers nothing, so its loss is not comparable with one that included a deferred head.
        if profile and self.scale <= 1 and (self.is_recorded or not profile.tiling.deferred):
            profile.update_loss_memory(loss_memory, self.budgets // 200 + memory.get_noise_bytes())
        return loss_memory

    def _to_counter(self, nbytes: Bytes) -> Counter[torch.device]:
        return Counter(dict(zip(self.devices, nbytes.tolist())))

    def end_backward(self) -> None:
        step, profile, entry = self.active_step, self.profile, self.plan_entry
        step.end_backward()
        if self.is_recorded:
            self.context.profile_cache.failure_watch = None
        else:  # later steps may reuse this one's memory check
            self._watch_failures(in_backward=False)
        measured = self.memory.end_backward()
        completion = StepCompletion(None, {}, self.is_recorded, step.pending_step_count > 0)
        if self.context.budget.is_strict and step.owns_peak:
            excess_bytes = self.memory.select_by_meter(counted=self.memory.peak_bytes - self.budgets)
            completion.excess_bytes = +self._to_counter(excess_bytes)
        if profile and entry:
            completion.result = self._create_result(profile, entry, measured)
            completion.memory_check = self._create_memory_check(completion.result)
        self.context.on_complete(completion)
        if torch.is_grad_enabled() and profile and self.context.budget.is_strict:  # with `create_graph=True`
            self.context.model_memory.recount_gradients()
            if ((allocated := self.memory.get_allocated_bytes()) > self.budgets).any():
                raise self.abort_step(profile, 2 * allocated - self.memory.start_bytes)  # the next pass needs as much

    def _create_result(self, profile: Profile, entry: PlanEntry, measured: Bytes | None = None) -> StepResult:
        context = self.context
        settings = context.budget, context.offload_manager.settings, self.budgets
        persistent_bytes = context.model_memory.get_bytes_by_category()
        result = StepResult(*settings, persistent_bytes, self.external_bytes, profile, entry, measured, context.exact)
        result.later_external_bytes = np.maximum(self.external_bytes - self.memory.start_bytes, 0)
        return result

    def _create_memory_check(self, result: StepResult) -> MemoryCheck | None:
        memory, engine, profile, entry = self.memory, self.context.engine, result.profile, result.plan_entry
        if self.is_recorded or self.active_step.pending_step_count or not self.active_step.is_exclusive:
            return None
        # Sharding and pipelining have transient memory.
        if engine.gradients is not None or engine.max_pending_forwards > 1:
            return None
        if entry.loss_memory is not profile.loss_memory:  # the loss exceeded the plan's
            return None
        # Allocator statistics include the gradients if they exist. Without them, `persistent_bytes` may not.
        unallocated = entry.conditions.unallocated_grad_bytes
        allocated = profile.gradients.parameter_bytes[:, -1] - unallocated
        required_bytes = self._get_plain_peak() + memory.select_by_meter(counted=allocated, uncounted=unallocated)
        sizes = self.budgets, memory.start_bytes - memory.start_tracked_bytes, required_bytes
        failure_count = self._count_failed_allocations()
        return MemoryCheck(result, failure_count, *(size.tolist() for size in (*sizes, _get_plain_held_bytes(entry))))

    # ---- budget errors

    def enforce_budget(self, profile: Profile, entry: PlanEntry) -> PlanEntry:
        """Evict from other steps until the backward of `entry` fits, or raise `BudgetError`."""
        conditions, memory, loss_memory = entry.conditions, self.memory, profile.loss_memory
        if conditions.limit is None:
            return entry
        tracked_bytes = memory.get_tracked_bytes()
        for device, target in zip(self.devices, (tracked_bytes + conditions.limit - entry.solution.peak).tolist()):
            self.active_step.evict_from_other_steps(device, target)
        freed_bytes = tracked_bytes - memory.get_tracked_bytes()
        freed_bytes += self.offload_optimizer_state(entry.solution.peak - conditions.limit - freed_bytes)
        self.external_bytes, conditions.limit = self.external_bytes - freed_bytes, conditions.limit + freed_bytes
        loss_peak = loss_memory.peak - loss_memory.estimated_bytes - conditions.tolerance_bytes
        if self.context.budget.is_strict and (not entry.is_feasible or (loss_peak > self.available_bytes).any()):
            raise self.abort_step(profile, self.budgets - conditions.limit + entry.solution.peak)
        return entry

    def offload_optimizer_state(self, nbytes: Bytes) -> Bytes:
        """Returns the bytes freed."""
        return np.array(list(map(self.context.offload_optimizer_state, self.devices, nbytes.tolist())), np.int64)

    def abort_step(self, profile: Profile, min_peak: Bytes) -> BudgetError:
        """Stop tracking a step that requires at least `min_peak`. Returns the error to raise."""
        self.active_step.unregister()
        self.memory.stop()
        freed_bytes = self.offload_optimizer_state(self.external_bytes)  # it needs no part of a sufficient budget
        self.external_bytes, min_peak = self.external_bytes - freed_bytes, min_peak - freed_bytes
        context, conditions = self.context, self.get_conditions(profile)
        lowest = profile.plan_lowest(conditions, context.timings, context.offload_manager)
        first_step_peak = self.external_bytes + lowest.solver.solve_lowest_peak(present=()).peak
        context.profile_cache.needs_smaller_tiles |= any(choice <= 0 for choice in profile.tiling.choices.values())
        context.on_complete(StepCompletion(result := self._create_result(profile, lowest), {}))  # for the report
        advice = [COMPILED_GRAPH_ADVICE] * is_one_graph(profile.op_kinds, profile.graph)
        if context.profile_cache.has_backward_graph and not all(
            map(context.offload_manager.supports_device, self.devices)
        ):
            advice.append(
                "What a backward with create_graph=True saves can only be offloaded. To have it recomputed, call "
                "torch.autograd.grad inside the fitted model's forward."
            )
        return result.create_budget_error(np.maximum(min_peak, first_step_peak), advice)


def _get_plain_held_bytes(entry: PlanEntry) -> Bytes:
    """What plain PyTorch holds between the forward and the backward."""
    solver, loss_index = entry.solver, entry.solver.graph.loss_index
    return np.asarray(solver.plain.curve[:, loss_index] - solver.graph.load[:, loss_index])
