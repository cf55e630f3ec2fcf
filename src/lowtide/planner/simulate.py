"""Predicts a plan's memory over time, and what it recomputes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .graph import Bytes, Graph, Placement, Plan
from .scheduler import ReplayScheduler


@dataclass
class Simulation:
    plan: Plan
    curve: Bytes  # [device, slot]
    replayed: list[int]  # operators, once for each run
    load_node: dict[int, int]  # by value: the backward node at which it is first loaded or rebuilt
    seconds: float  # spent replaying


def simulate(graph: Graph, plan: Plan, present: Collection[int] | None = None) -> Simulation:
    """Run `plan` on byte counts.

    `present` is what a finished forward actually holds, if that is not `plan.placements`. The curve then
    starts with backward.
    """
    held = graph.find_sources().union(plan.placements if present is None else plan.placements.keys() & present)
    kept = [v for v in held if plan.placements.get(v) is not Placement.OFFLOAD]

    curve, backward_start = graph.load.copy(), graph.timeline.backward_start
    if present is None:
        increments = np.zeros((len(curve), backward_start), np.int64)
        for value in kept:
            increments[graph.device[value], graph.release_index[value]] += graph.size[value]
        curve[:, :backward_start] += increments.cumsum(1)
    else:
        curve[:, :backward_start] = 0

    counter = _CountingBackend(graph, plan, kept)
    scheduler = ReplayScheduler(graph.flow, graph.backward_nodes, plan, held, counter)
    allocated = counter.allocated
    samples = allocated[:]  # flat, since numpy converts nested lists slowly
    for backward_node in reversed(range(len(graph.backward_nodes))):
        counter.backward_node, counter.peak = backward_node, allocated[:]
        scheduler.supply(backward_node)
        samples += counter.peak
        samples += allocated
        scheduler.seek(backward_node - 1)
        samples += allocated
    curve[:, backward_start:] += np.array(samples, np.int64).reshape(-1, len(curve)).T
    seconds = sum(map(graph.seconds.__getitem__, counter.replayed))
    return Simulation(plan, curve, counter.replayed, counter.load_node, seconds)


class _CountingBackend:
    """The `ReplayBackend` that counts bytes. Planning spends most of its time here and in `ReplayScheduler`."""

    def __init__(self, graph: Graph, plan: Plan, resident: Sequence[int]) -> None:
        self._graph, self._placements, self._size, self._device = graph, plan.placements, graph.size, graph.device
        self._resident = set(resident)
        self.allocated = [0] * len(graph.load)
        for value in resident:
            self.allocated[graph.device[value]] += graph.size[value]
        self.peak = self.allocated[:]
        self.backward_node = len(graph.backward_nodes)
        self.replayed: list[int] = []
        self.load_node: dict[int, int] = {}

    def load(self, value: int) -> None:
        if value not in self._resident:
            self._resident.add(value)
            self.load_node.setdefault(value, self.backward_node)
            device = self._device[value]
            self.allocated[device] = allocated = self.allocated[device] + self._size[value]
            if allocated > self.peak[device]:
                self.peak[device] = allocated

    def run(self, op: int, results: Sequence[int], unneeded: Collection[int]) -> None:
        graph, size, device = self._graph, self._size, self._device[results[0]]
        self.replayed.append(op)
        transient_bytes = self.allocated[device] + graph.workspace[op]
        for value in graph.flow.writes[op]:
            transient_bytes += size[value]
        for value in unneeded:
            if graph.overwritten[value] and graph.release_index[value] == op and value in self._resident:
                transient_bytes -= size[value]  # an in-place operator reuses it
                self.offload_value(value)
        if transient_bytes > self.peak[device]:
            self.peak[device] = transient_bytes
        for value in results:
            self.load(value)

    def offload_value(self, value: int) -> None:
        if value in self._resident:
            self._resident.remove(value)
            self.allocated[self._device[value]] -= self._size[value]

    def free(self, value: int) -> None:
        if not self._graph.is_replay_input[value] or self._placements.get(value) is Placement.OFFLOAD:
            self.offload_value(value)
