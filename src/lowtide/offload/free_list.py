"""An allocator of address ranges, for pinned memory and for the disk backend's file."""

from __future__ import annotations

import bisect
import collections
import threading
from collections.abc import Callable

Ranges = list[tuple[int, int]]  # (start, stop)


def round_up(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment


class FreeList:
    """Allocates the lowest free addresses. An allocation may span several ranges, so fragmentation wastes nothing."""

    def __init__(self) -> None:
        self._ranges: Ranges = []  # sorted
        self._free_bytes = 0
        # `free` runs in destructors, which may interrupt `allocate`, so it only appends here.
        self._unmerged: collections.deque[tuple[int, int]] = collections.deque()
        self._lock = threading.Lock()

    def free(self, ranges: Ranges) -> None:
        self._unmerged.extend(ranges)

    def allocate(self, nbytes: int, grow: Callable[[int], Ranges]) -> Ranges | None:
        """Ranges of `nbytes` in total, or None if `grow(missing_bytes)` returns no new range."""
        with self._lock:
            self._merge_freed_ranges()
            while self._free_bytes < nbytes:
                if not (new_ranges := grow(nbytes - self._free_bytes)):
                    return None
                self.free(new_ranges)
                self._merge_freed_ranges()
            self._free_bytes -= nbytes
            allocated = []
            while nbytes:
                start, end = self._ranges[0]
                stop = min(end, start + nbytes)
                self._ranges[:1] = [(stop, end)] if stop < end else []
                allocated.append((start, stop))
                nbytes -= stop - start
            return allocated

    def _merge_freed_ranges(self) -> None:
        ranges = self._ranges
        while self._unmerged:
            start, stop = self._unmerged.popleft()
            self._free_bytes += stop - start
            low = high = bisect.bisect(ranges, (start, stop))
            if high < len(ranges) and ranges[high][0] == stop:
                stop, high = ranges[high][1], high + 1
            if low and ranges[low - 1][1] == start:
                start, low = ranges[low - 1][0], low - 1
            ranges[low:high] = [(start, stop)]
