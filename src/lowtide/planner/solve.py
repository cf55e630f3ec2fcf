"""Chooses the fastest plan whose simulated peak is within a limit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from .graph import Bytes, Graph, Placement, Placements, Plan, TransferCost
from .greedy import improve
from .min_memory import MinMemoryPlans
from .prefetch import schedule_fetches
from .simulate import Simulation, simulate

_MAX_POSTPONEMENTS = 6  # each simulates the step twice, and lowers one peak


@dataclass(frozen=True)
class Solution:
    plan: Plan
    curve: Bytes  # [device, slot], with prefetched values
    replayed: list[int]
    seconds: float  # the time that the plan adds to a step

    @cached_property
    def peak(self) -> Bytes:
        return np.asarray(self.curve.max(1))

    def fits(self, limit: Bytes) -> bool:
        return bool((self.peak <= limit).all())


class Solver:
    """Plans for one graph. Where no plan fits, the result is the one with the lowest peak."""

    def __init__(self, graph: Graph, measure_link: Callable[[], TransferCost | None]) -> None:
        self.graph, self._link = graph, cache(measure_link)
        self._min_memory = MinMemoryPlans(graph, self._link)

    @property
    def link(self) -> TransferCost | None:
        return self._link()

    @cached_property
    def plain(self) -> Solution:
        return self._complete_plan(self._min_memory.plain, None)

    def solve_fastest(self, limit: Bytes) -> Solution:
        """`limit` is by device. Estimated temporaries may exceed it if no plan fits otherwise."""
        if self.plain.fits(limit):
            return self.plain
        ceiling = np.broadcast_to(limit[:, None], self.graph.load.shape)
        if not (starts := self._find_starts(ceiling)):
            if double_replay := [start for start in self._min_memory.double_replay if (start.curve <= ceiling).all()]:
                return self._complete_plan(
                    improve(self.graph, ceiling, None, min(double_replay, key=lambda s: s.seconds)), limit
                )
            lowest = self.solve_lowest_peak(None, limit)
            if not self.is_possible(lowest, limit) or len(set(lowest.replayed)) < len(lowest.replayed):
                return lowest
            ceiling = np.maximum(ceiling, simulate(self.graph, Plan(lowest.plan.placements)).curve)
            if not (starts := self._find_starts(ceiling)):
                return lowest

        def get_sort_key(start: Simulation) -> tuple[int, int, int]:
            """Cuts are chosen with no regard to time, so fewer are better. The link may be busy with weights."""
            offloaded_bytes = (
                self.graph.count_bytes(start.plan.placements, Placement.OFFLOAD) if self.graph.streamed else 0
            )
            return offloaded_bytes, self._count_kept_bytes(start.plan.placements), int(start.curve.max(1).sum())

        return self._complete_plan(improve(self.graph, ceiling, self.link, min(starts, key=get_sort_key)), limit)

    def is_possible(self, solution: Solution, limit: Bytes) -> bool:
        """False if `solution` is sure to exceed `limit`."""
        return bool(((solution.curve - self.graph.estimated_bytes).max(1) <= limit).all())

    def get_single_replay_peak(self, offloaded: bool) -> Bytes | None:
        """The lowest peak with no operator replayed twice. None if that would offload and there is no link."""
        return min(
            (simulation.curve.max(1) for simulation in self._min_memory.get_single_replay(offloaded)),
            key=sum,
            default=None,
        )

    def _find_starts(self, ceiling: Bytes) -> list[Simulation]:
        """The low-memory plans under `ceiling`. They offload only if none is under it otherwise."""
        found = (
            [start for start in self._min_memory.get_single_replay(offloaded) if (start.curve <= ceiling).all()]
            for offloaded in (False, True)
        )
        return next(filter(None, found), [])

    def solve_lowest_peak(
        self, present: Collection[int] | None = None, sufficient_peak: Bytes | None = None
    ) -> Solution:
        """The plan with the lowest peak; of those within half a percent of it, the one that keeps least.

        A second level of replay is used only if it gains more than a percent, and one level is not `sufficient_peak`.
        If no plan has `sufficient_peak`, the result is the one that exceeds it least.
        """
        options = [
            self._complete_plan(start, sufficient_peak, present, is_lowest=True)
            for offloaded in (False, True)
            for start in self._min_memory.get_single_replay(offloaded)
        ]
        floor = min(option.peak.sum() for option in options)
        if sufficient_peak is None or not any(option.fits(sufficient_peak) for option in options):
            starts = sorted(self._min_memory.double_replay, key=lambda s: (s.curve.max(1).sum(), s.curve.sum()))
            best = starts if present is None else starts[:3]
            double_replay = [self._complete_plan(start, sufficient_peak, present, is_lowest=True) for start in best]
            if sufficient_peak is not None and not any(option.fits(sufficient_peak) for option in double_replay):
                return self._minimize_excess([*options, *double_replay], sufficient_peak, present)
            options = [option for option in double_replay if option.peak.sum() < floor * 0.99] or options
            floor = min(option.peak.sum() for option in options)
        return min(
            (option for option in options if option.peak.sum() <= floor * 1.005),
            key=lambda option: (self._count_kept_bytes(option.plan.placements), option.seconds),
        )

    def _minimize_excess(self, options: list[Solution], limit: Bytes, present: Collection[int] | None) -> Solution:
        get_excess = partial(self._measure_excess, limit)
        solution = min(options, key=get_excess)
        for _ in range(_MAX_POSTPONEMENTS):
            if solution.fits(limit):
                break
            curve = solution.curve if self.is_possible(solution, limit) else solution.curve - self.graph.estimated_bytes
            slot = int((curve - limit[:, None]).max(0).argmax())
            other = min(self._postpone_replays(solution, slot, limit, present), key=get_excess, default=solution)
            if get_excess(other) >= get_excess(solution):
                break
            solution = other
        return solution

    def _measure_excess(self, limit: Bytes, solution: Solution) -> tuple[int, int, int, float]:
        """One large estimate may set the peak of several plans. The sum over all slots then decides."""
        excess = np.maximum(solution.curve - limit[:, None], 0)
        certain_excess = (excess - self.graph.estimated_bytes).max(initial=0)
        return int(certain_excess), int(excess.max()), int(excess.sum()), solution.seconds

    def _postpone_replays(
        self, solution: Solution, slot: int, limit: Bytes, present: Collection[int] | None
    ) -> Iterator[Solution]:
        """Plans that rebuild, after `slot`, the values that `solution` holds during it for later nodes."""
        graph, plan = self.graph, solution.plan
        if slot < graph.timeline.backward_start or (peak_node := graph.timeline.get_node(slot)) < 0:
            return
        first_uses = {value: node for node, values in enumerate(graph.backward_nodes) for value in values}
        sources = self._min_memory.sources
        kept = {value for value, placement in plan.placements.items() if placement is Placement.KEEP} - sources.keys()
        rebuilt = {
            value for value, node in plan.resident_from.items() if node >= peak_node and value not in plan.placements
        }
        for values in (rebuilt, rebuilt | kept):
            postponed = {value: node for value in values if (node := first_uses.get(value, peak_node)) < peak_node}
            placements = {value: placement for value, placement in plan.placements.items() if value not in postponed}
            yield self.evaluate(placements, limit, present, {**plan.resident_from, **postponed})

    def solve_min_memory(self) -> Solution:
        """The lowest-peak plan, but if its kept cuts exceed 1/16 of the saved bytes, they too are rebuilt."""
        lowest = self.solve_lowest_peak()
        cut_bytes = self._count_kept_bytes(lowest.plan.placements) - self._count_kept_bytes(self._min_memory.sources)
        if cut_bytes * 16 <= self._count_kept_bytes(self._min_memory.keep_all):
            return lowest
        placements = lowest.plan.placements
        early = {
            v: placement
            for v, placement in placements.items()
            if placement is Placement.OFFLOAD or v in self._min_memory.sources
        }
        plan = Plan(
            early,
            {
                v: resident_from
                for v, resident_from in lowest.plan.resident_from.items()
                if v not in placements or v in early
            },
        )
        simulation = simulate(self.graph, plan)
        return Solution(plan, simulation.curve, simulation.replayed, simulation.seconds)

    def evaluate(
        self,
        placements: Placements,
        limit: Bytes | None,
        present: Collection[int] | None = None,
        resident_from: Mapping[int, int] | None = None,
    ) -> Solution:
        """Complete `placements` and a partial `Plan.resident_from` into a plan. See `simulate` for `present`."""
        return self._complete_plan(
            simulate(self.graph, Plan(self._min_memory.sources | placements, resident_from or {})), limit, present
        )

    def _count_kept_bytes(self, placements: Mapping[int, Placement]) -> int:
        return self.graph.count_bytes(placements, Placement.KEEP)

    def _complete_plan(
        self,
        simulation: Simulation,
        limit: Bytes | None,
        present: Collection[int] | None = None,
        is_lowest: bool = False,
    ) -> Solution:
        """Add when each value becomes resident and is prefetched. With `is_lowest`, no prefetch raises the peak."""
        graph, placements = self.graph, simulation.plan.placements
        load_nodes = {**simulation.load_node, **simulation.plan.resident_from}
        resident_from = {
            value: backward_node
            for value, backward_node in load_nodes.items()
            if placements.get(value) is not Placement.KEEP
        }
        if present is not None and any(
            value not in present for value in placements.keys() - self._min_memory.sources.keys()
        ):
            simulation = simulate(graph, Plan(placements, resident_from), present)
        elif present is not None:  # a new simulation would give the same backward
            simulation = replace(
                simulation,
                curve=simulation.curve * (np.arange(simulation.curve.shape[1]) >= graph.timeline.backward_start),
            )
        curve, fetches, seconds = simulation.curve.copy(), [], simulation.seconds
        if (offloaded := [v for v, placement in placements.items() if placement is Placement.OFFLOAD]) and self.link:
            ceiling = curve.max(1) if limit is None else np.minimum(curve.max(1), limit) if is_lowest else limit
            fetches = schedule_fetches(graph, self.link, offloaded, resident_from, curve, ceiling)
            offloaded_bytes = sum(graph.size[v] for v in offloaded)
            seconds += offloaded_bytes * self.link.cost + max(
                0.0, offloaded_bytes / self.link.rate - sum(graph.forward_seconds)
            )
        return Solution(Plan(placements, resident_from, fetches), curve, simulation.replayed, seconds)
