"""Finds a peak by polling, where no allocator has a peak counter that lowtide may reset."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

# Filling a tensor that matters to a budget takes a CPU longer than this.
_MIN_INTERVAL_SECONDS = 0.001
_MIN_CHANGE_BYTES = 1 << 20


class Sampler:
    """Polls `read()` on a thread until it is stopped or garbage-collected."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read, self._peak, stopped = read, [read()], threading.Event()
        self.stop = weakref.finalize(self, stopped.set)
        threading.Thread(target=_poll, args=(read, self._peak, stopped), name="lowtide-sampler", daemon=True).start()

    def take_sample(self) -> tuple[int, int]:
        """The reading now, and the highest since the previous sample."""
        now = self._read()
        peak, self._peak[0] = max(self._peak[0], now), now
        return now, peak


def _poll(read: Callable[[], int], peak: list[int], stopped: threading.Event) -> None:
    pause, last, change_time = _MIN_INTERVAL_SECONDS, 0, time.monotonic()
    while not stopped.wait(pause):
        start, now = time.monotonic(), read()
        peak[0] = max(peak[0], now)
        if abs(now - last) > _MIN_CHANGE_BYTES:
            last, change_time = now, start
        # Readings hold the GIL, so they get a tenth of the time at most, and less while the value is constant.
        pause = max(_MIN_INTERVAL_SECONDS, 10 * (time.monotonic() - start), min((start - change_time) / 200, 1.0))
