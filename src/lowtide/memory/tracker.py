"""Counts the live bytes that steps have allocated on each device. All steps share the count."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable

import torch


class DeviceUsage:
    __slots__ = ("_tracker", "alignment", "counted_bytes", "peak_bytes")

    def __init__(self, device: torch.device, tracker: StorageTracker) -> None:
        self._tracker, self.counted_bytes = tracker, 0  # `counted_bytes` includes freed storages that are still queued
        self.peak_bytes = 0  # the peak of `counted_bytes`; readers reset it
        self.alignment = 1 if device.type == "cpu" else 512  # caching allocators round up to this

    @property
    def live(self) -> int:
        if self._tracker.freed:
            self._tracker.drain()
        return self.counted_bytes

    def align_size(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.alignment


class _Entry(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("key", "nbytes", "usage")
    usage: DeviceUsage
    key: int
    nbytes: int


class StorageTracker(dict[torch.device, DeviceUsage]):
    """Counts each storage that a step allocated for as long as the model or lowtide references it."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        #: A weak reference's callback in Python would swallow a Ctrl-C between steps. `deque.append` runs no bytecode.
        self.freed: deque[_Entry] = deque()

    def __missing__(self, device: torch.device) -> DeviceUsage:
        return self.setdefault(device, DeviceUsage(device, self))

    def track(self, storage: torch.UntypedStorage, device: torch.device, nbytes: int) -> None:
        if self.freed:
            self.drain()
        if (key := id(storage)) in self._entries:  # it may have been resized
            self.forget(storage)
        entry = self._entries[key] = _Entry(storage, self.freed.append)
        entry.key, entry.usage = key, (usage := self[device])
        entry.nbytes = nbytes + -nbytes % usage.alignment
        usage.counted_bytes += entry.nbytes
        if usage.counted_bytes > usage.peak_bytes:
            usage.peak_bytes = usage.counted_bytes

    def forget(self, storage: torch.UntypedStorage) -> None:
        if (entry := self._entries.get(id(storage))) is not None:
            self._remove(entry)

    def tracks(self, storage: torch.UntypedStorage) -> bool:
        self.drain()
        return id(storage) in self._entries

    def select_tracked(self, storage_ids: Iterable[int]) -> set[int]:
        self.drain()
        return self._entries.keys() & storage_ids

    def drain(self) -> None:
        while self.freed:
            try:
                self._remove(self.freed.popleft())
            except IndexError:  # another thread took the last one
                return

    def _remove(self, entry: _Entry) -> None:
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]
            entry.usage.counted_bytes -= entry.nbytes


STORAGE_TRACKER = StorageTracker()
