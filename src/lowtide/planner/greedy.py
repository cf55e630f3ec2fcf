"""Allocates the available bytes to the values with the highest *score*: replay seconds saved per byte.

Every held value is held across the loss phase, so their lifetimes nest, and for nested limits taking the best
score first is optimal up to one value's size. When no bytes are available, the values with the longest lifetimes
are offloaded.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from .graph import Bytes, Graph, Placement, Placements, Plan, TransferCost
from .scheduler import ReferenceCounts
from .simulate import Simulation, simulate

_MAX_DEPTH = 48  # operators followed upstream when scoring a move, which keeps planning linear
_MAX_SIMULATIONS = 24
_MAX_EXCHANGES = 3  # rounds that replace held values by ones with higher scores
_MIN_OFFLOAD_BYTES = 64 << 10  # below this, starting a copy costs more than the copy
_COPY_OVERHEAD = 40e-6  # seconds of host time to start a copy. Shorter transfers are not offloaded either
_LINK_UTILIZATION = 0.8  # a link planned to be always busy stalls on every delay


def improve(graph: Graph, limit: Bytes, link: TransferCost | None, start: Simulation) -> Simulation:
    """Add placements to `start`, which is within `limit`. `limit` is by [device, slot]."""
    return _Search(graph, limit, link, start).run()


def _compute_remaining_seconds(graph: Graph, saved: Collection[int], link: TransferCost | None) -> NDArray[np.float64]:
    """For each operator, the seconds until every offload must have ended.

    A copy in flight holds its memory. So the deadline is the end of the forward, unless an earlier operator, such
    as a loss head, already needs most of the memory that the plan leaves at its peak.
    """
    elapsed = np.append(0.0, np.cumsum(graph.forward_seconds))
    if link is None:
        return np.zeros(len(elapsed))
    backward_start = graph.timeline.backward_start
    released = np.zeros(backward_start, np.int64)
    np.add.at(released, [graph.release_index[value] for value in saved], [graph.size[value] for value in saved])
    usage = graph.load[:, :backward_start].sum(0) + released.cumsum()
    peak = max(usage.max(), released.sum() + graph.load[:, graph.loss_index : backward_start + 1].sum(0).max())
    deadline = (elapsed + (peak - usage) / link.rate).min(initial=elapsed[-1])
    return np.asarray(np.maximum(deadline - elapsed, 0.0))


class _Search:
    def __init__(self, graph: Graph, limit: Bytes, link: TransferCost | None, start: Simulation) -> None:
        self.graph, self.limit, self.link = graph, limit, link
        self.sources, self.resident_from = graph.find_sources(), start.plan.resident_from
        self.simulations_left = _MAX_SIMULATIONS
        self.best_rejected_score = 0.0  # the highest score of a move that did not fit
        self.rejected_ops: set[int] = set()  # operators whose results did not fit in the simulation
        saved = {value for backward_node in graph.backward_nodes for value in backward_node}
        self.simulation_interval = sum(graph.size[value] for value in saved) // 10  # bytes added between simulations
        self.bucket_size = graph.loss_index // 2048 + 1  # operators per entry of `remaining_seconds`
        self.remaining_seconds = _compute_remaining_seconds(graph, saved, link)[:: self.bucket_size]
        largest = max((graph.size[value] for value in saved), default=0)
        self.min_offload_bytes = max(_MIN_OFFLOAD_BYTES, min(link.rate * _COPY_OVERHEAD if link else 0, largest // 32))
        self._set_baseline(start)

    def run(self) -> Simulation:
        self._fill_memory()
        for _ in range(_MAX_EXCHANGES):
            before = self.simulation
            if self._drop_low_scores():
                self._fill_memory()
            if self._get_added_seconds(self.simulation) >= self._get_added_seconds(before) * 0.98:
                self._set_baseline(min(before, self.simulation, key=self._get_added_seconds))
                break
        return self._cancel_unneeded_offloads()

    def _fill_memory(self) -> None:
        for _ in range(4):  # each move can raise the scores of others
            self.best_rejected_score = 0.0
            has_moved = self._apply_best_moves()
            self._verify_moves()
            if not has_moved or self.simulations_left <= 0:
                break

    def _get_added_seconds(self, simulation: Simulation) -> float:
        offloaded_bytes = self.graph.count_bytes(simulation.plan.placements, Placement.OFFLOAD)
        return simulation.seconds + (offloaded_bytes * self.link.cost if self.link else 0)

    def _drop_low_scores(self) -> bool:
        """Drop kept values whose score is much lower than that of a move that did not fit."""
        optional = self.verified.keys() - self.sources
        kept, candidates = [v for v in optional if self.verified[v] is Placement.KEEP and self.graph.size[v]], []
        for value in sorted(kept, key=self._compute_drop_cost):
            if self._compute_drop_cost(value) < self.best_rejected_score / 2:  # earlier drops can raise the cost
                self.counts.mark_absent(value)
                candidates.append(value)
        for stride in (1, 2, 4) if candidates else ():  # some may be held to keep a replay's peak low
            dropped = set(sorted(candidates)[::stride])
            remaining = {v: placement for v, placement in self.verified.items() if v not in dropped}
            if simulation := self._simulate_within_limit(remaining):
                self.simulations_left = max(self.simulations_left, 4)
                self._set_baseline(simulation)
                return True
        return False

    def _compute_drop_cost(self, value: int) -> float:
        """The replay seconds per byte that dropping `value` would add."""
        graph, counts, producer = self.graph, self.counts, self.graph.flow.producer
        ops = [] if counts.missing_counts[producer[value]] else [producer[value]]
        for op in ops:
            producers = {producer[v] for v in graph.flow.reads[op] if not counts.present[v]}
            ops += [p for p in producers if not counts.missing_counts[p] and p not in ops and len(ops) < _MAX_DEPTH]
        return sum(graph.seconds[op] for op in ops) / graph.size[value]

    def _set_baseline(self, simulation: Simulation) -> None:
        """Continue from a plan that is known to fit."""
        graph, placements = self.graph, simulation.plan.placements
        self.counts = ReferenceCounts(graph.flow, placements)
        self.counts.acquire(chain.from_iterable(graph.backward_nodes))
        use_counts = self.counts.use_counts
        self.verified = {v: placement for v, placement in placements.items() if use_counts[v] or v in self.sources}
        curve = simulation.curve.copy()
        for value in placements.keys() - self.verified.keys():  # later moves have made them unnecessary
            self.counts.present[value] = False
            if placements[value] is Placement.KEEP:
                curve[graph.device[value], graph.release_index[value] : graph.timeline.backward_start] -= graph.size[
                    value
                ]
        self.placements = dict(self.verified)
        self.moves: list[tuple[int, Placements]] = []  # since the last simulation
        self.added_bytes = 0
        self.available_bytes = self.limit - curve
        self.simulation = replace(simulation, plan=Plan(self.verified, self.resident_from), curve=curve)
        self.offload_queue = sorted((graph.release_index[v], v) for v in self.placements if self._can_offload(v))
        # The link's spare seconds from each operator to the loss phase, and the backends' spare bytes.
        self.idle_link_seconds: NDArray[np.float64] = self.remaining_seconds * _LINK_UTILIZATION
        self.offload_capacity = self.link.capacity if self.link else 0
        for value, placement in self.placements.items():
            if placement is Placement.OFFLOAD:
                self._reserve_link(value)

    def _apply_best_moves(self) -> bool:
        has_moved = False
        queue = [
            (-self._compute_score(op)[0], -op)
            for op, missing_counts in enumerate(self.counts.missing_counts)
            if missing_counts
        ]
        heapq.heapify(queue)
        while queue:
            queued_score, op = heapq.heappop(queue)
            op = -op
            if not self.counts.missing_counts[op] or op in self.rejected_ops:
                continue
            score, values = self._compute_score(op)
            if score < -queued_score * 0.999:
                heapq.heappush(queue, (-score, -op))
            elif not values:
                continue
            elif self._fits(values):
                has_moved = self._apply_move(op, dict.fromkeys(values, Placement.KEEP))
            elif self.added_bytes > self.simulation_interval and self.simulations_left > _MAX_SIMULATIONS // 2:
                self._verify_moves()  # the curve still counts replays that are no longer planned
                heapq.heappush(queue, (-score, -op))
            elif move := self._find_offload_move(values, score):
                has_moved = self._apply_move(op, move)
            else:
                self.best_rejected_score = max(self.best_rejected_score, score)
        return has_moved

    def _compute_score(self, op: int) -> tuple[float, list[int]]:
        """The replay seconds saved per byte by holding `op`'s needed results, and those results."""
        graph, use_counts, present = self.graph, self.counts.use_counts, self.counts.present
        flow, missing_counts = graph.flow, self.counts.missing_counts
        values = [v for v in flow.writes[op] if use_counts[v] and not present[v]]
        if any(graph.overwritten[v] or v in graph.streamed for v in values):
            return 0.0, []
        nbytes, seconds = sum(graph.size[v] for v in values), 0.0
        removed_uses: dict[int, int] = {}
        removed_results: dict[int, int] = {}
        saved_ops = [op]
        for saved_op in saved_ops:
            seconds += graph.seconds[saved_op]
            for value in flow.reads[saved_op]:
                removed_uses[value] = removed_uses.get(value, 0) + 1
                if removed_uses[value] < use_counts[value] or graph.is_replay_input[value]:
                    continue
                if present[value]:
                    nbytes -= graph.size[value]
                    continue
                producer_index = flow.producer[value]
                removed_results[producer_index] = removed_results.get(producer_index, 0) + 1
                if removed_results[producer_index] == missing_counts[producer_index] and len(saved_ops) < _MAX_DEPTH:
                    saved_ops.append(producer_index)
        # Rounded, so that identical layers tie and the last one, which backward frees first, wins.
        return float(f"{(seconds + 1e-9) / max(nbytes, 1):.3e}"), values

    def _get_available_span(self, value: int) -> Bytes:
        """The available bytes in the slots in which keeping `value` takes memory that it otherwise would not."""
        graph, backward_node = self.graph, self.simulation.load_node.get(value)
        stop = None if backward_node is None else graph.timeline.get_supply_index(backward_node)
        return self.available_bytes[graph.device[value], graph.release_index[value] : stop]

    def _fits(self, values: list[int]) -> bool:
        nbytes = sum(self.graph.size[v] for v in values)
        return all(self._get_available_span(v).min(initial=nbytes) >= nbytes for v in values)

    def _apply_move(self, op: int, move: Placements) -> bool:
        graph = self.graph
        for value, placement in move.items():
            if value in self.placements:
                continue
            self.counts.mark_present(value)
            self.added_bytes += graph.size[value]
            self.placements[value] = Placement.KEEP
            self._get_available_span(value)[:] -= graph.size[value]
            if placement is Placement.KEEP and self._can_offload(value):
                heapq.heappush(self.offload_queue, (graph.release_index[value], value))
        self.placements.update(move)
        self.moves.append((op, move))
        return True

    def _can_offload(self, value: int) -> bool:
        graph = self.graph
        kept = self.placements.get(value) is not Placement.OFFLOAD
        return bool(self.link) and kept and graph.can_offload(value) and graph.size[value] >= self.min_offload_bytes

    def _reserve_link(self, value: int, sign: int = 1) -> None:
        assert self.link
        self.offload_capacity -= sign * self.graph.size[value]
        self._get_idle_link_seconds(value)[:] -= sign * self.graph.size[value] / self.link.rate

    def _is_hidden(self, value: int) -> bool:
        """Whether the link can offload `value` before the loss phase, along with all later values."""
        assert self.link
        seconds = self.graph.size[value] / self.link.rate
        return bool(self.idle_link_seconds[0] >= seconds and self._get_idle_link_seconds(value).min() >= seconds)

    def _get_idle_link_seconds(self, value: int) -> NDArray[np.float64]:
        return self.idle_link_seconds[: self.graph.release_index[value] // self.bucket_size + 1]

    def _find_offload_move(self, values: list[int], score: float) -> Placements | None:
        """Hold `values` by offloading them or values with longer lifetimes, if that is faster than replay."""
        graph, link = self.graph, self.link
        if link is None or link.is_fallback or score <= link.cost:
            return None
        may_stall = score > 1 / link.rate + link.cost
        move = dict.fromkeys(values, Placement.KEEP)
        tried: list[tuple[int, int]] = []
        for value in values:
            if self._can_offload(value):
                heapq.heappush(self.offload_queue, (graph.release_index[value], value))
        fits = False
        while not fits and self.offload_queue and len(tried) < 32:
            _, value = entry = heapq.heappop(self.offload_queue)
            if not self._can_offload(value) or not (value in values or self.counts.present[value]):
                continue
            if move.get(value) is Placement.OFFLOAD or not self.counts.use_counts[value]:
                continue
            tried.append(entry)
            size = graph.size[value]
            if size <= self.offload_capacity and (may_stall or self._is_hidden(value)):
                move[value] = Placement.OFFLOAD
                self._reserve_link(value)
                self._get_available_span(value)[:] += size
                fits = self._fits(values)
        if not fits:
            for value, placement in move.items():
                if placement is Placement.OFFLOAD:
                    self._reserve_link(value, -1)
                    self._get_available_span(value)[:] -= graph.size[value]
            move = {}
        for entry in tried:
            if move.get(entry[1]) is not Placement.OFFLOAD:
                heapq.heappush(self.offload_queue, entry)
        return move

    def _verify_moves(self) -> None:
        """Simulate the moves made on estimates, and keep the longest prefix of them that fits."""
        if not self.moves:
            return
        low, high, best = 0, len(self.moves) + 1, self.simulation
        count = len(self.moves)
        while high - low > 1 and (self.simulations_left > 0 or count == len(self.moves)):
            placements = dict(self.verified)
            for _, move in self.moves[:count]:
                placements.update(move)
            if simulation := self._simulate_within_limit(placements):
                low, best = count, simulation
            else:
                high = count
            count = (low + high) // 2
        if low < len(self.moves):
            self.rejected_ops.add(self.moves[low][0])
        self._set_baseline(best)

    def _simulate_within_limit(self, placements: Placements) -> Simulation | None:
        self.simulations_left -= 1
        simulation = simulate(self.graph, Plan(placements, self.resident_from))
        return simulation if (simulation.curve <= self.limit).all() else None

    def _cancel_unneeded_offloads(self) -> Simulation:
        """Keep the latest offloaded values, where bytes have since become available."""
        placements = dict(self.verified)
        for value in sorted(placements, reverse=True):
            if placements[value] is Placement.OFFLOAD and self._fits([value]):
                placements[value] = Placement.KEEP
                self._get_available_span(value)[:] -= self.graph.size[value]
        return (placements != self.verified and self._simulate_within_limit(placements)) or self.simulation
