"""Finds the few values to hold that give the lowest peak, with no notion of a layer or a block.

A *cut* is an operator index at which everything that later operators read is held. Backward
then rebuilds one segment between cuts at a time. This is Chen et al.'s scheme (arXiv:1604.06174),
with the cuts chosen by a shortest path. The memory model here omits replay's own
temporaries, so it offers several candidates and the simulation picks among them.

If even the cuts do not fit, only some are held. The others are rebuilt a group at a time, which
costs one more forward. A cut is much smaller than its segment, so this goes far lower in a deep model.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from .graph import SOURCE, Bytes, Graph
from .scheduler import ReferenceCounts

_MAX_CANDIDATES, _MAX_GROUP_SIZE = 256, 8  # with more candidates, only the smallest cut of each group is tried


class Cuts:
    def __init__(self, graph: Graph) -> None:
        flow, end, timeline = graph.flow, graph.loss_index, graph.timeline
        counts = ReferenceCounts(flow, ())
        counts.acquire(value for backward_node in graph.backward_nodes for value in backward_node)
        last_use = {v: op for op, reads in enumerate(flow.reads) if counts.missing_counts[op] for v in reads}
        saved = set()
        for values, op in zip(graph.backward_nodes, graph.node_op_index):
            saved.update(values)
            last_use.update({v: max(last_use.get(v, 0), op - 1) for v in values})

        values = [v for v in last_use if flow.producer[v] != SOURCE]
        self._values = np.array(values, np.int64)
        self._streamed = graph.streamed
        self._creation_index = np.array([graph.creation_index[v] for v in values], np.int64)
        self._last_use = np.array([last_use[v] for v in values], np.int64)
        size = np.array([graph.size[v] for v in values], np.int64)
        self._saved_size = size * np.array([v in saved for v in values], np.int64)

        # Arrays from here on are by cut: the number of operators that have run.
        self._end = end
        crossing = self._sum_crossing(size)
        blocked = self._sum_crossing(np.array([graph.overwritten[v] for v in values], np.int64)) > 0
        self._crossing = crossing.tolist()
        free = [cut for cut in np.flatnonzero(~blocked).tolist() if 0 < cut < end]
        group_size = min(len(free) // _MAX_CANDIDATES + 1, _MAX_GROUP_SIZE)
        groups = (free[start : start + group_size] for start in range(0, len(free), group_size))
        self._candidates = [0, *(min(reversed(group), key=self._crossing.__getitem__) for group in groups)]
        self._saved = self._sum_created(self._saved_size)

        load, peaks = graph.load.sum(0), np.zeros(end + 1, np.int64)
        for backward_node, op in enumerate(graph.node_op_index):
            node_load = load[timeline.get_supply_index(backward_node) : timeline.get_release_index(backward_node)]
            peaks[op] = max(peaks[op], node_load.max())
        self._peaks = np.maximum.accumulate(peaks + self._saved)
        self._lists = self._saved.tolist(), self._peaks.tolist()  # lists are faster to index
        self._loss_bytes = int(load[max(0, end - 1) : end + 1].max())
        self._unbounded = int(self._peaks[-1]) + self._loss_bytes + sum(self._crossing)

    def generate_candidates(self, offloaded: bool, capacity: float = math.inf) -> Iterator[list[int]]:
        """Lists of cuts, from long segments to short ones. They hold at most `capacity` bytes, if possible."""
        segment_bytes, seen = int(self._saved[-1]), []
        for fraction in (1, 0.7, 0.5, 0.5):
            cuts = self._find_lowest_peak(max(2, int(segment_bytes * fraction)), offloaded, capacity)
            segment_bytes = int(np.diff(self._saved[[0, *cuts, self._end]]).max(initial=0))
            if cuts not in seen:
                seen.append(cuts)
                yield cuts

    def find_short_segment_cuts(self) -> list[list[int]]:
        """The most promising lists of cuts for a second level of replay: short segments, cut where that is cheap."""
        found, segment_bytes = {}, int(self._saved[-1]) // 4
        while segment_bytes > max(1, self._saved_size.max(initial=0)):
            cuts = self._find_path(self._unbounded, self._get_segment_ends(segment_bytes), False) or []
            found[tuple(cuts)] = self._find_min_subset_peak(self._get_cut_sizes(cuts), self._get_working_bytes(cuts))
            segment_bytes = segment_bytes * 2 // 3
        return [list(cuts) for cuts in sorted(found, key=found.__getitem__)[:3]]

    def get_crossing_values(self, cuts: list[int]) -> list[int]:
        indices = np.array(cuts, np.int64)
        crosses = np.searchsorted(indices, self._last_use, "right") > np.searchsorted(
            indices, self._creation_index, "right"
        )
        return [value for value in self._values[crosses].tolist() if value not in self._streamed]

    def generate_subsets(self, cuts: list[int]) -> Iterator[list[int]]:
        """Shrinking subsets of `cuts`, down to the lowest peak that a second level of replay can reach with them."""
        sizes, working = self._get_cut_sizes(cuts), self._get_working_bytes(cuts)
        high = int((working + np.append(0, sizes.cumsum())).max())
        low = self._find_min_subset_peak(sizes, working)
        for peak in np.linspace(high, low, 4, dtype=np.int64)[1:].tolist() if low < high else ():
            yield [
                cuts[index]
                for index in _select_subset(sizes, working, peak) or _select_subset(sizes, working, low) or ()
            ]

    def _get_cut_sizes(self, cuts: list[int]) -> Bytes:
        return np.array([self._crossing[cut] for cut in cuts], np.int64)

    def _get_working_bytes(self, cuts: list[int]) -> Bytes:
        """What each segment's backward needs besides the cuts, including the gradients that exist by then."""
        return np.asarray(self._peaks[[*cuts, self._end]] - self._saved[[0, *cuts]])

    def _find_min_subset_peak(self, sizes: Bytes, working: Bytes) -> int:
        low, high = int(working.max()) - 1, int(working.max() + sizes.sum())
        while high - low > max(1, high >> 9):
            middle = (low + high) // 2
            low, high = (middle, high) if _select_subset(sizes, working, middle) is None else (low, middle)
        return high

    def _sum_crossing(self, weight: Bytes) -> Bytes:
        change = np.zeros(self._end + 2, np.int64)
        np.add.at(change, self._creation_index + 1, weight)
        np.add.at(change, self._last_use + 1, -weight)
        return change.cumsum()[:-1]

    def _sum_created(self, weight: Bytes) -> Bytes:
        change = np.zeros(self._end + 1, np.int64)
        np.add.at(change, self._creation_index + 1, weight)
        return change.cumsum()

    def _get_segment_ends(self, segment_bytes: int) -> list[int]:
        """How far a segment from each candidate may extend, if it saves about `segment_bytes` bytes at most."""
        # One huge value must not force a cut next to it, where a cut is largest.
        capped = self._sum_created(np.minimum(self._saved_size, segment_bytes // 2))
        cuts = np.array(self._candidates)
        following = np.append(cuts[1:], self._end)
        return list(np.maximum(np.searchsorted(capped, capped[cuts] + segment_bytes, "right") - 1, following).tolist())

    def _find_lowest_peak(self, segment_bytes: int, offloaded: bool, capacity: float) -> list[int]:
        """Bisects for the lowest peak with segments of about `segment_bytes` bytes at most."""
        stop = self._get_segment_ends(segment_bytes)
        best = self._find_path(self._unbounded, stop, offloaded) or []
        low, high = 0, int(self._peaks[-1]) + self._loss_bytes + sum(self._crossing[m] for m in best)
        while high - low > max(1, high >> 9):
            middle = (low + high) // 2
            path = self._find_path(middle, stop, offloaded)
            if path is None or sum(self._crossing[cut] for cut in path) > capacity:
                low = middle
            else:
                best, high = path, middle
        return best

    def _find_path(self, peak: int, stop: list[int], offloaded: bool) -> list[int] | None:
        """The cuts that hold the fewest bytes and stay under `peak`."""
        (saved, peaks), crossing = self._lists, self._crossing
        starts: list[tuple[int, int, int]] = []  # bytes held, -cut, the furthest end of its segment
        previous = {}
        for cut, furthest in zip(self._candidates, stop):
            held = 0
            if cut:
                while starts and starts[0][2] < cut:
                    heapq.heappop(starts)
                if not starts:
                    return None
                held, previous[cut] = starts[0][0] + crossing[cut], -starts[0][1]
            resident = crossing[cut] if offloaded else held
            reach = bisect_right(peaks, peak - resident + saved[cut]) - 1
            heapq.heappush(starts, (held, -cut, min(reach, furthest)))
        last = min((start for start in starts if start[2] >= self._end), default=None)
        if last is None or (not offloaded and last[0] + self._loss_bytes > peak):
            return None
        path, cut = [], -last[1]
        while cut:
            path.append(cut)
            cut = previous[cut]
        return path[::-1]


def _select_subset(sizes: Bytes, working: Bytes, peak: int) -> list[int] | None:
    """The indices of cuts to hold, such that those between two of them fit under `peak` when they are rebuilt."""
    totals = np.append(0, sizes.cumsum())
    needs, chosen, first, held = (totals + working).tolist(), list[int](), 0, 0
    while True:
        end, available_bytes = first, peak - held + totals[first]
        while end < len(needs) and needs[end] <= available_bytes:
            end += 1
        if end == len(needs):
            return chosen + list(range(first, len(sizes)))
        if end == first:
            return None
        chosen.append(min(range((first + end) // 2, end), key=lambda index: (sizes[index], -index)))
        held, first = held + sizes[chosen[-1]], chosen[-1] + 1
