"""The plans that hold little. The lowest peak is among them, and the search for faster plans starts from them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property

from .cuts import Cuts
from .graph import Graph, Placement, Placements, Plan, TransferCost
from .simulate import Simulation, simulate


class MinMemoryPlans:
    """Each is simulated when it is first requested, and `link` is measured no sooner than it is needed."""

    def __init__(self, graph: Graph, link: Callable[[], TransferCost | None]) -> None:
        self._graph, self._link = graph, link
        self.sources = dict.fromkeys(graph.find_sources(), Placement.KEEP)
        saved = (v for backward_node in graph.backward_nodes for v in backward_node if v not in graph.streamed)
        self.keep_all = self.sources | dict.fromkeys(saved, Placement.KEEP)

    @cached_property
    def plain(self) -> Simulation:
        return simulate(self._graph, Plan(self.keep_all))

    def get_single_replay(self, offloaded: bool) -> list[Simulation]:
        """Plans that replay no operator twice. Without a link, there are none that offload."""
        return self._offloaded if offloaded else self._kept

    @cached_property
    def double_replay(self) -> list[Simulation]:
        """Plans that hold only some of their cuts."""
        graph, options = self._graph, []
        for cuts in self._cuts.find_short_segment_cuts():
            # A segment's values become resident when they would with every cut held. A cut stays once it is rebuilt.
            resident_from = simulate(graph, Plan(self._keep_cuts(cuts))).load_node
            options += [
                simulate(graph, Plan(self._keep_cuts(subset), resident_from))
                for subset in self._cuts.generate_subsets(cuts)
            ]
        return options

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._graph)

    @cached_property
    def _kept(self) -> list[Simulation]:
        options = map(self._keep_cuts, self._cuts.generate_candidates(False))
        return [*(simulate(self._graph, Plan(placements)) for placements in options), self.plain]

    @cached_property
    def _offloaded(self) -> list[Simulation]:
        if (link := self._link()) is None:
            return []
        options = [*map(self._keep_cuts, self._cuts.generate_candidates(True)), self.keep_all]
        if self._graph.count_bytes(options[0], Placement.KEEP) > link.capacity:  # fewer cuts can all be offloaded
            capacity = link.capacity - self._graph.count_bytes(self.sources, Placement.KEEP)
            options += map(self._keep_cuts, self._cuts.generate_candidates(True, capacity))
        return [
            simulate(self._graph, Plan(self._offload_earliest(placements, link.capacity))) for placements in options
        ]

    def _keep_cuts(self, cuts: list[int]) -> Placements:
        return self.sources | dict.fromkeys(self._cuts.get_crossing_values(cuts), Placement.KEEP)

    def _offload_earliest(self, values: Collection[int], capacity: int) -> Placements:
        """Offload `values`, the earliest first, until `capacity` is exhausted."""
        graph, placements = self._graph, {}
        for value in sorted(values):
            is_offloaded = graph.can_offload(value) and graph.size[value] <= capacity
            capacity -= graph.size[value] * is_offloaded
            placements[value] = Placement.OFFLOAD if is_offloaded else Placement.KEEP
        return placements
