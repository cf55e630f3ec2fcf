"""The measurements of one recorded step, and the plans that are computed from them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import devices
from ..memory.step import LossMemory
from ..offload.manager import OffloadManager
from ..planner.graph import Bytes, Graph, Placement, TransferCost
from ..planner.solve import Solution, Solver
from ..planner.split import compute_retained_bytes
from ..runtime.step import Step
from ..tiling.tiler import Tiling
from ..trace.checksum import estimate_checksum_bytes
from .function_memory import estimate_function_memory
from .gradients import Gradients
from .origins import Origins
from .schedule import Schedule, matches_graph
from .timings import Signature, Timings, estimate_replay_seconds
from .topology import Topology

Shapes = tuple[tuple[int, ...], ...]
_MAX_PLAN_ENTRIES = 8


@dataclass
class Conditions:
    """What a plan depends on besides the profile. All by device."""

    limit: Bytes | None  # the bytes available to the step; None for the lowest peak
    unallocated_grad_bytes: Bytes  # bytes of parameter gradients that do not exist yet
    margin_bytes: Bytes  # added to the estimates
    tolerance_bytes: Bytes  # the peak, excluding estimates, may exceed `limit` by this much
    later_forward_count: int  # forwards that will run before this one's backward
    gathered: int = 0  # what a distributed engine may allocate at any time
    reducing: int = 0  # and additionally in backward


@dataclass
class PlanEntry:
    solver: Solver
    solution: Solution
    conditions: Conditions
    gradient_bytes: Bytes  # parameter gradients, [device, slot]
    loss_memory: LossMemory
    use_count: int = 0
    excess_bytes: Bytes | None = None  # for one backward: by how much the forward's placements exceeded the limit
    schedule: Schedule | None = None  # once a fully recorded step has followed the plan

    @property
    def plain(self) -> Bytes:
        """The peak with nothing recomputed or offloaded."""
        return self.solver.plain.peak

    def get_forward_limit(self) -> Bytes:
        """What the forward, with its copies in flight, may use without raising the step's peak."""
        curve, graph = self.solution.curve, self.solver.graph
        return np.maximum(curve[:, : graph.timeline.backward_start].max(1), (curve - graph.estimated_bytes).max(1))

    @property
    def is_feasible(self) -> bool:
        limit = self.conditions.limit
        return limit is None or self.solver.is_possible(self.solution, limit)


@dataclass(eq=False, repr=False)
class Profile:
    """Create one with `create_profile`, or load it from a saved plan."""

    devices: Sequence[torch.device]
    shapes: Shapes
    parameter_positions: dict[int, tuple[int, int]]
    op_kinds: list[Any]  # by operator
    modules: list[str | None]  # by operator
    nbytes: list[int]  # by value
    operator_bytes: list[list[int]]  # what each operator allocates, as [operator][device]
    dynamic: bool
    forward_nodes: list[list[int]]  # the values of each backward node, as the forward returned
    graph: Graph
    topology: Topology
    gradients: Gradients
    loss_memory: LossMemory
    origins: Origins
    tiling: Tiling
    #: By operator. None for a saved profile: it keeps its times and transfer cost, so every run gets the same plans.
    op_signatures: list[Signature] | None
    saved_transfer_cost: TransferCost | None = None
    measured_transfer_cost: TransferCost | None = None  # the latest that a plan needed
    #: False for a saved profile until a step has matched it. Equal modules and shapes may still run other operators.
    is_confirmed: bool = True
    #: What an `InputCounter` counted in a recorded step. Without them, the next step is recorded.
    input_counts: Mapping[int, float] | None = None
    plan_entries: list[PlanEntry] = dataclasses.field(default_factory=list)  # the newest first
    _later_pass: tuple[dict[int, Placement], PlanEntry] | None = None  # the latest second pass's placements and plan

    def matches_step(self, step: Step, profile_value_indices: Mapping[int, int] | None = None) -> bool:
        """Whether `step` has the profiled data flow, and its values are no larger in total, within a tolerance.

        A step that skipped operators has its own value indices, which `profile_value_indices` maps to the profile's.
        """
        tolerance = min((int(entry.solution.peak.min()) for entry in self.plan_entries), default=0) // 400
        trace = step.trace
        if profile_value_indices is None:
            is_same = trace.flow == self.graph.flow and step.get_saved_values() == self.forward_nodes
            growths = [value.nbytes - nbytes for value, nbytes in zip(trace.values, self.nbytes)]
        else:
            is_same = matches_graph(step, self.graph, profile_value_indices)
            growths = [
                trace.values[value].nbytes - self.nbytes[profile_index]
                for value, profile_index in profile_value_indices.items()
                if profile_index >= 0
            ]
        matches = is_same and sum([growth for growth in growths if growth > 0]) <= tolerance
        self.is_confirmed |= matches
        return matches

    @functools.cached_property
    def values_by_creation(self) -> dict[tuple[int, bool], list[int]]:
        """The values that the step created, in order, by operator index and by whether they are copies of sources."""
        graph, values = self.graph, defaultdict(list)
        results = {value for writes in graph.flow.writes for value in writes}
        for value, (creation_index, release_index) in enumerate(zip(graph.creation_index, graph.release_index)):
            if graph.size[value] or value in results or value in self.origins.unreleasable:
                is_copy = creation_index == release_index < graph.loss_index and not graph.overwritten[value]
                values[creation_index, is_copy].append(value)
        return dict(values)

    @property
    def backward_signature(self) -> tuple[tuple[bool, ...], bool, Tiling]:
        """What is known only as backward starts: the outputs that it uses, whether it is split, and the tiling."""
        return self.gradients.live_outputs, bool(self.gradients.repeated_nodes), self.tiling

    def _get_ratios(self, shapes: Shapes) -> list[list[float]]:
        """For each input that has changed, by dimension."""
        changed = (zip(new, old) for new, old in zip(shapes, self.shapes) if new != old)
        return [[(a or 1) / (b or 1) for a, b in sizes] for sizes in changed]

    def get_scale(self, shapes: Shapes) -> float:
        """The ratio of elements in `shapes` to those in the profile's inputs."""
        return round(max(map(math.prod, self._get_ratios(shapes)), default=1.0), 9)

    def get_growth(self, shapes: Shapes) -> float:
        """As `get_scale`, but quadratic in a length, as attention is."""
        return max((math.prod(ratios) * max([1.0, *ratios[1:]]) for ratios in self._get_ratios(shapes)), default=1.0)

    def get_max_growth(self, shapes: Shapes) -> float:
        """A bound for unrecorded steps: nothing shrinks, growth is cubic, and another branch may run."""
        larger = max((math.prod(max(r, 1) for r in ratios) for ratios in self._get_ratios(shapes)), default=1.0)
        return 2 * larger**3 if larger > 1 else 1

    def dominates(self, shapes: Shapes) -> bool:
        return all(a <= b for new, old in zip(shapes, self.shapes) for a, b in zip(new, old))

    @functools.cached_property
    def max_forward_bytes(self) -> Bytes:
        """A bound on the forward's memory, by device."""
        return np.asarray(self.graph.load.max(1, initial=0) + sum(self.graph.size))

    @functools.cached_property
    def checksum_bytes(self) -> Bytes:
        """By device, if every saved value is dropped."""
        graph, totals = self.graph, np.zeros(len(self.devices), np.int64)
        for value in {value for values in graph.backward_nodes for value in values if graph.size[value]}:
            totals[graph.device[value]] += estimate_checksum_bytes(graph.size[value])
        return totals * [device != devices.CPU for device in self.devices]

    @functools.cached_property
    def max_operator_bytes(self) -> list[int]:
        return [max(column) for column in zip(*self.operator_bytes)]

    def apply_timings(self, timings: Timings) -> Graph:
        """The forward's graph, with the time of each operator and of its replay."""
        graph = self.graph
        if self.op_signatures is None:
            return graph
        kernel_seconds = list(map(timings.get_seconds, self.op_signatures, graph.seconds))
        seconds = estimate_replay_seconds(graph, kernel_seconds, is_asynchronous=devices.CPU not in self.devices)
        return dataclasses.replace(graph, seconds=seconds, kernel_seconds=kernel_seconds)

    def _create_solver(
        self, conditions: Conditions, timings: Timings, offload_manager: OffloadManager
    ) -> tuple[Solver, Bytes]:
        """A solver for the whole step, and the parameter gradients in each of its slots."""
        forward, loss = self.apply_timings(timings), self.loss_memory
        backward, estimated, gradient_bytes = self.gradients.compute_curves(conditions.unallocated_grad_bytes)
        extra = conditions.reducing + compute_retained_bytes(forward, self.gradients.repeated_nodes, backward.shape[1])
        if not self.gradients.measured_events:
            extra += estimate_function_memory(self.op_kinds, forward)
        checksums = self.checksum_bytes[:, None]  # from the forward, and as many again from replay
        backward += np.maximum(loss.retained_bytes - self.gradients.incoming_bytes, 0)[:, None] + extra + checksums
        # After the loss, its estimate applies only to what it retains.
        estimated += extra + checksums + np.minimum(loss.estimated_bytes, loss.retained_bytes)[:, None]
        margin = (conditions.margin_bytes + conditions.gathered)[:, None] + checksums
        load = np.hstack([forward.load, loss.peak[:, None], backward]) + margin
        estimated = np.hstack([forward.estimated_bytes, loss.estimated_bytes[:, None], estimated]) + margin
        graph = dataclasses.replace(forward, load=load, estimated_bytes=estimated + conditions.tolerance_bytes[:, None])
        if conditions.later_forward_count and conditions.limit is not None:
            _reserve_for_later_forwards(graph, conditions.limit, conditions.later_forward_count)
        gradient_bytes = np.pad(gradient_bytes, ((0, 0), (graph.timeline.backward_start, 0)))
        get_transfer_cost = functools.partial(self._get_transfer_cost, graph.forward_seconds, offload_manager)
        return Solver(graph, get_transfer_cost), gradient_bytes

    def _get_transfer_cost(self, seconds: Sequence[float], offload_manager: OffloadManager) -> TransferCost | None:
        if self.saved_transfer_cost:
            return self.saved_transfer_cost
        if not all(map(offload_manager.supports_device, self.devices)):
            return None
        graph = self.graph
        saved = sum(graph.size[value] for value in {value for values in graph.backward_nodes for value in values})
        links = [
            offload_manager.get_transfer_cost(device, saved // len(self.devices), max(graph.size))
            for device in self.devices
        ]
        link = min(filter(None, links), key=lambda link: link.rate, default=None)
        if link and graph.streamed:  # streamed weights have priority, and under "auto" activations avoid the link
            utilization = sum(graph.size[value] for value in graph.streamed) / link.rate / max(sum(seconds), 1e-9)
            is_fallback = utilization >= 1 or offload_manager.settings.backend == "auto"
            link = dataclasses.replace(link, rate=link.rate * max(1 - utilization, 0.25), is_fallback=is_fallback)
        self.measured_transfer_cost = link
        return link

    def plan(self, conditions: Conditions, timings: Timings, offload_manager: OffloadManager) -> PlanEntry:
        for entry in self.plan_entries:
            if _is_reusable(entry, conditions):
                return entry
        solver, gradient_bytes = self._create_solver(conditions, timings, offload_manager)
        solution = solver.solve_min_memory() if conditions.limit is None else solver.solve_fastest(conditions.limit)
        return self._add_entry(PlanEntry(solver, solution, conditions, gradient_bytes, self.loss_memory))

    def restore_plan(self, conditions: Conditions, solution: Solution, offload_manager: OffloadManager) -> None:
        """Append a saved plan."""
        solver, gradient_bytes = self._create_solver(conditions, Timings(), offload_manager)
        self.plan_entries.append(PlanEntry(solver, solution, conditions, gradient_bytes, self.loss_memory))

    def _add_entry(self, entry: PlanEntry) -> PlanEntry:
        self.plan_entries = [entry, *self.plan_entries[: _MAX_PLAN_ENTRIES - 1]]
        return entry

    def plan_lowest(self, conditions: Conditions, timings: Timings, offload_manager: OffloadManager) -> PlanEntry:
        solver, gradient_bytes = self._create_solver(conditions, timings, offload_manager)
        return PlanEntry(solver, solver.solve_lowest_peak(), conditions, gradient_bytes, self.loss_memory)

    def plan_backward(
        self,
        conditions: Conditions,
        timings: Timings,
        offload_manager: OffloadManager,
        held: dict[int, Placement],
        minimize_memory: bool,
    ) -> PlanEntry:
        """A plan for a step that has finished its forward and holds `held`, which is kept if it fits."""
        (solver, gradient_bytes), limit = self._create_solver(conditions, timings, offload_manager), conditions.limit
        solution, excess = None, None
        if limit is not None:
            solution = solver.evaluate(held, limit, held)
            if not solution.fits(limit) and not minimize_memory:
                excess, best = solution.peak - limit, solver.solve_fastest(limit)
                # For later steps that use this profile.
                self._add_entry(PlanEntry(solver, best, copy.copy(conditions), gradient_bytes, self.loss_memory))
                solution = solver.evaluate(dict(best.plan.placements), limit, held, best.plan.resident_from)
        if solution is None or limit is None or not solution.fits(limit):
            solution = solver.solve_lowest_peak(held, limit)
        return PlanEntry(solver, solution, conditions, gradient_bytes, self.loss_memory, excess_bytes=excess)

    def plan_repeated_backward(
        self, conditions: Conditions, timings: Timings, offload_manager: OffloadManager, held: dict[int, Placement]
    ) -> PlanEntry:
        """As `plan_backward`, for another pass over a retained graph. Those start equally in every step."""
        if not (self._later_pass and self._later_pass[0] == held and _is_reusable(self._later_pass[1], conditions)):
            entry = self.plan_backward(copy.copy(conditions), timings, offload_manager, held, minimize_memory=True)
            self._later_pass = held, entry
        return dataclasses.replace(self._later_pass[1], conditions=conditions)

    def update_loss_memory(self, loss_memory: LossMemory, noise: Bytes) -> None:
        """A loss that exceeds the profiled one by more than `noise` invalidates the plans."""
        old = self.loss_memory
        if (loss_memory.peak - loss_memory.estimated_bytes > old.peak + noise).any():
            self.loss_memory = LossMemory(
                np.maximum(old.peak, loss_memory.peak),
                np.maximum(old.retained_bytes, loss_memory.retained_bytes),
                loss_memory.estimated_bytes,
            )
            self.plan_entries, self._later_pass = [], None


def _reserve_for_later_forwards(graph: Graph, limit: Bytes, count: int) -> None:
    """Add to the loss phase the working memory of `count` later forwards, and their share of the rest of `limit`."""
    working_bytes = graph.load.max(1)
    share = np.maximum(limit - working_bytes, 0) * count // (count + 1)
    extra = np.maximum(np.minimum(working_bytes + share, limit) - graph.load[:, graph.loss_index], 0)
    if (Solver(graph, lambda: None).plain.peak * (count + 2) > limit).any():
        graph.load[:, graph.loss_index] += extra
        graph.estimated_bytes[:, graph.loss_index] += extra


def _is_reusable(entry: PlanEntry, current: Conditions) -> bool:
    """Whether a plan still fits, and is close to the best that would."""
    planned = entry.conditions
    if (
        (current.unallocated_grad_bytes != planned.unallocated_grad_bytes).any()
        or current.later_forward_count != planned.later_forward_count
        or (current.margin_bytes > planned.margin_bytes * 1.1).any()
    ):
        return False
    if current.limit is None or planned.limit is None:
        return True
    fits = (np.minimum(entry.solution.peak, planned.limit) <= current.limit + planned.margin_bytes // 2).all()
    keeps_all = (entry.plain <= current.limit).all() and (entry.plain <= planned.limit).all()
    is_near_optimal = (current.limit <= planned.limit + abs(planned.limit) // 32).all()
    return bool(keeps_all or (fits and is_near_optimal and entry.is_feasible))
