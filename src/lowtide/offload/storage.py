"""The state machine of an offloaded storage, shared by `fit` and the drop-ins.

    RESIDENT --offload--> OFFLOADING --wait--> MIRRORED --release--> OFFLOADED
        ^                     |                   ^                     |
        +-- wait, if the -----+                  wait                prefetch
            write failed                          +---- PREFETCHING <---+

The owner decides when to offload and prefetch. It offloads a storage once no tensor uses it, so that no write
can follow the copy.
"""

from __future__ import annotations

import collections
import enum
import weakref

import torch

from .. import devices
from ..profiler import record_range
from .base import OffloadHandle
from .manager import OffloadManager


class OffloadState(enum.Enum):
    RESIDENT = enum.auto()  # on the device only
    OFFLOADING = enum.auto()  # being copied to a backend
    MIRRORED = enum.auto()  # on the device and in a backend
    OFFLOADED = enum.auto()  # in a backend only
    PREFETCHING = enum.auto()  # being copied to the device


class OffloadedStorage:
    """`data` is None only when OFFLOADED, and `handle` only when RESIDENT. `index` is the owner's key for it."""

    def __init__(self, index: int, storage: torch.UntypedStorage) -> None:
        self.index, self.nbytes, self.state = index, storage.nbytes(), OffloadState.RESIDENT
        self.data: torch.UntypedStorage | None = storage
        self.handle: OffloadHandle | None = None

    def offload(self, manager: OffloadManager, stream: torch.Stream | None) -> bool:
        """Start the copy, ordered after `stream`. Returns False, and stays RESIDENT, if every backend is full."""
        assert self.state is OffloadState.RESIDENT and self.data is not None
        with record_range("lowtide::offload"), devices.use_stream(stream):
            self.handle = manager.put(self.data)
        if self.handle:
            self.state = OffloadState.OFFLOADING
        return self.handle is not None

    def adopt_handle(self, handle: OffloadHandle) -> None:
        """Become OFFLOADED without a copy: `handle` already has the bytes."""
        self.state, self.data, self.handle = OffloadState.OFFLOADED, None, handle

    def prefetch(
        self, live_storage: torch.UntypedStorage | None, stream: torch.Stream | None = None
    ) -> torch.UntypedStorage:
        """The device storage, readable after `wait`. A `live_storage` that has the same bytes replaces the copy."""
        if self.data is None:
            assert self.handle
            if live_storage is not None:
                self.data, self.state = live_storage, OffloadState.MIRRORED
            else:
                with record_range("lowtide::prefetch"), devices.use_stream(stream):
                    self.data, self.state = self.handle.fetch(), OffloadState.PREFETCHING
        return self.data

    def wait(self) -> None:
        """Order the device's current stream after the copy in flight, if any."""
        if self.handle is None:
            return
        self.handle.wait()
        if self.handle.write_failed:
            self.data, self.state, self.handle = self.handle.fetch(), OffloadState.RESIDENT, None
        elif self.data is not None:
            self.state = OffloadState.MIRRORED

    def release(self) -> None:
        """`wait`, and release the device storage unless it is the only copy."""
        self.wait()
        if self.state is OffloadState.MIRRORED:
            self.state, self.data = OffloadState.OFFLOADED, None


class TransferQueue[Storage: OffloadedStorage]:
    """Storages to release once their copies end, oldest first. References are weak, since autograd may own them."""

    def __init__(self) -> None:
        self.pending: collections.deque[weakref.ref[Storage]] = collections.deque()

    def push(self, storage: Storage) -> None:
        if (reference := weakref.ref(storage)) not in self.pending:
            self.pending.append(reference)

    def discard(self, storage: Storage) -> None:
        if (reference := weakref.ref(storage)) in self.pending:
            self.pending.remove(reference)

    def is_oldest_done(self) -> bool:
        storage = self.pending[0]()
        return storage is None or storage.handle is None or storage.handle.is_done()

    def exceeds(self, max_count: int, max_bytes: int) -> bool:
        """The newest storage does not count against `max_bytes`, so that a copy of any size can be asynchronous."""
        sizes = [storage.nbytes for reference in self.pending if (storage := reference())]
        return len(sizes) > max_count or sum(sizes[:-1]) > max_bytes

    def release_oldest(self) -> Storage | None:
        """The result is OFFLOADED, or RESIDENT if its write failed. None if it has been deleted."""
        if storage := self.pending.popleft()():
            storage.release()
        return storage
