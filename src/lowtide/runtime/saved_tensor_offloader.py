"""Offloads saved tensors individually, without a trace or a plan.

Backward mostly unpacks in the reverse order of packing, so each unpack prefetches the storages that were packed
just before it. Any other order is slower, but still correct.

A storage is copied only once no tensor uses it, because a write through `.data` or an address cannot be detected.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable

import torch

from .. import _torch, devices
from ..offload.manager import OffloadManager
from ..offload.storage import OffloadedStorage, OffloadState, TransferQueue
from ..sizes import MIB
from .saved import ManagedTensor, SavedTensor, UnmanagedTensor

_MAX_BYTES_IN_FLIGHT = 256 * MIB  # in each direction
_SCAN_COUNT = 64  # storages examined for a prefetch, or polled for their release
# By id(storage), across offloaders: consecutive contexts and regions often save the same storage.
_saves_by_storage: weakref.WeakValueDictionary[int, weakref.WeakSet[_SavedStorage]] = weakref.WeakValueDictionary()


class _SavedStorage(OffloadedStorage):
    """One storage, however many times it was saved. Autograd owns it, through `_OffloadedTensor`."""

    pending_unpack_count = 0
    #: Set if its forward ended before the caller released it: the offloads that may stay in flight after its own.
    max_offload_count: int | None = None

    def __init__(
        self,
        index: int,
        storage: torch.UntypedStorage,
        label: str,
        stream: torch.Stream | None,
        on_tensor_deleted: Callable[[object], None],
    ) -> None:
        super().__init__(index, storage)
        self.label, self.stream, self.on_tensor_deleted = label, stream, on_tensor_deleted
        self.latest = _torch.StorageRef(storage)
        self.tensor_refs: list[weakref.ref[torch.Tensor]] = []
        self._saves = _saves_by_storage.setdefault(id(storage), weakref.WeakSet())
        self._saves.add(self)

    def share_handle(self) -> None:
        """Other saves of the storage would keep it on the device."""
        for other in self._saves:
            if self.handle and other is not self and other.data is self.data and other.nbytes == self.nbytes:
                other.adopt_handle(self.handle)

    def get_live_storage(self) -> torch.UntypedStorage | None:
        """The latest device copy, if it is still allocated and has not been resized."""
        storage = self.latest()
        return storage if storage is not None and storage.nbytes() == self.nbytes else None

    def fetch(self, live_storage: torch.UntypedStorage | None) -> torch.UntypedStorage:
        self.latest = _torch.StorageRef(storage := self.prefetch(live_storage, self.stream))
        return storage

    def is_shared(self) -> bool:
        return self.handle is None and self.data is not None and _torch.is_shared(self.data)


class SavedTensorOffloader:
    """Has at most `max_offload_count` offloads in flight, and prefetches `prefetch_count` storages."""

    def __init__(self, offload_manager: OffloadManager, max_offload_count: int, prefetch_count: int) -> None:
        self.offload_manager = offload_manager
        self.copied_bytes = self.unpack_count = 0
        # (label, bytes) of storages still on the device when unpacked
        self.shared_unpacks: list[tuple[str, int]] = []
        self._max_offload_count, self._prefetch_count, self._last_index = max_offload_count, prefetch_count, 0
        self._lock = threading.RLock()
        self._storages = weakref.WeakValueDictionary[int, _SavedStorage]()  # by index
        self._shared_with_model = weakref.WeakValueDictionary[int, _SavedStorage]()  # by id(storage)
        self._offloads = TransferQueue[_SavedStorage]()
        self._prefetches = TransferQueue[_SavedStorage]()  # not unpacked yet
        self._backward_id: int | None = None
        self._streams: dict[torch.device, torch.Stream | None] = {}  # of this forward's first save on each device

    def pack(self, tensor: torch.Tensor) -> SavedTensor:
        """Copies are ordered with one stream per device, so a tensor that is saved on another is not offloaded."""
        with self._lock:
            stream = devices.get_stream(tensor.device)
            if self._streams.setdefault(tensor.device, stream) != stream:
                return UnmanagedTensor(tensor)
            self._offload_released()
            storage = tensor.untyped_storage()
            if (saved := self._shared_with_model.get(id(storage))) is None or saved.data is not storage:
                self._last_index += 1
                label = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                callback = functools.partial(_on_tensor_deleted, weakref.ref(self), id(storage))
                saved = _SavedStorage(self._last_index, storage, label, stream, callback)
                self._storages[saved.index] = self._shared_with_model[id(storage)] = saved
            saved.pending_unpack_count += 1
            offload_after_deletion(tensor)
            return _OffloadedTensor(tensor, self, saved)

    def _offload_released(self, scan_count: int = _SCAN_COUNT) -> None:
        for key, saved in list(self._shared_with_model.items())[-scan_count:]:
            if not saved.is_shared():
                self._offload(key, saved)
        self._drain_offloads(self._max_offload_count)

    def flush(self, wait: bool = True) -> None:
        """End a forward. Storages that the caller still uses are offloaded when it releases them."""
        with self._lock, _torch.disable_modes():
            max_count = 0 if wait else self._max_offload_count
            self._offload_released(len(self._shared_with_model))
            for saved in self._shared_with_model.values():
                saved.max_offload_count = max_count
            self._drain_offloads(max_count)
            self._streams.clear()

    def offload_last_use(self, key: int) -> None:
        """A tensor that uses the storage with id `key` is being deleted. No later pack may come to notice that."""
        saved = self._shared_with_model.get(key)
        if saved is None or saved.data is None or saved.max_offload_count is None:
            return
        if _torch.count_tensors(saved.data) <= 1 and self._lock.acquire(blocking=False):
            try:
                with _torch.disable_modes():
                    self._offload(key, saved)
                    self._drain_offloads(saved.max_offload_count)
            finally:
                self._lock.release()

    def wait_for_all_offloads(self) -> None:
        with self._lock:
            self._drain_offloads(0)

    def _offload(self, key: int, saved: _SavedStorage) -> None:
        self._shared_with_model.pop(key, None)
        if saved.data is None or saved.handle or saved.data.nbytes() != saved.nbytes:
            return
        if saved.offload(self.offload_manager, saved.stream):
            saved.share_handle()
            self.copied_bytes += saved.nbytes
            self._offloads.push(saved)
            self._drain_offloads(self._max_offload_count)

    def _drain_offloads(self, max_count: int) -> None:
        """Release the storages whose copies have ended, and wait until at most `max_count` remain."""
        queue = self._offloads
        while queue.pending and (queue.exceeds(max_count, _MAX_BYTES_IN_FLIGHT) or queue.is_oldest_done()):
            if (saved := queue.release_oldest()) and saved.state is OffloadState.RESIDENT:
                self.copied_bytes -= saved.nbytes

    def unpack(self, saved: _SavedStorage) -> torch.UntypedStorage:
        with self._lock:
            if saved.pending_unpack_count == 1 and saved.max_offload_count is not None and saved.is_shared():
                self.shared_unpacks = [*self.shared_unpacks[-255:], (saved.label, saved.nbytes)]
            live_storage = saved.get_live_storage()  # first, in case the queue has the last reference to it
            self._drain_offloads(0)
            storage = saved.fetch(live_storage)
            saved.pending_unpack_count -= 1
            self.unpack_count += 1
            if saved.pending_unpack_count > 0:
                saved.wait()
            else:
                saved.release()
            if self._shared_with_model.get(id(storage)) is saved:  # backward began before it could be offloaded
                del self._shared_with_model[id(storage)]
            self._prefetches.discard(saved)
            if (backward_id := _torch.get_backward_id()) is not None:
                self._prefetch_before(saved.index)
                if self._prefetches.pending and self._backward_id != backward_id:
                    self._backward_id = backward_id
                    _torch.queue_callback(self._release_prefetches)
            return storage

    def _prefetch_before(self, unpacked_index: int) -> None:
        count = nbytes = 0
        for index in range(unpacked_index - 1, max(unpacked_index - _SCAN_COUNT, 0), -1):
            if count >= self._prefetch_count or nbytes > _MAX_BYTES_IN_FLIGHT:
                break
            if (saved := self._storages.get(index)) and saved.handle and saved.pending_unpack_count > 0:
                count, nbytes = count + 1, nbytes + saved.nbytes
                if saved.state is OffloadState.OFFLOADED and saved.latest() is None:
                    saved.fetch(None)
                    self._prefetches.push(saved)
        self._release_prefetches(max_count=4 * self._prefetch_count)

    def _release_prefetches(self, max_count: int = 0) -> None:
        """A prefetched storage that is not unpacked belongs to a graph whose backward runs later."""
        with self._lock:
            while len(self._prefetches.pending) > max_count:
                self._prefetches.release_oldest()

    def list_not_freed(self) -> list[tuple[str, int]]:
        """(label, bytes) of the saved storages that the caller still uses, or did when they were unpacked."""
        with self._lock:
            shared = [saved for saved in self._shared_with_model.values() if saved.is_shared()]
            return [*self.shared_unpacks, *((saved.label, saved.nbytes) for saved in shared)]


def offload_after_deletion(tensor: torch.Tensor) -> None:
    """The caller may use a saved storage through `tensor` for longer than the forward lasts."""
    for saved in _saves_by_storage.get(id(tensor.untyped_storage()), ()):
        saved.tensor_refs.append(weakref.ref(_torch.get_base(tensor), saved.on_tensor_deleted))


def _on_tensor_deleted(reference: weakref.ref[SavedTensorOffloader], key: int, _: object) -> None:
    if offloader := reference():
        offloader.offload_last_use(key)


class _OffloadedTensor(ManagedTensor):
    __slots__ = ("_offloader", "_saved_storage")

    def __init__(self, tensor: torch.Tensor, offloader: SavedTensorOffloader, saved_storage: _SavedStorage) -> None:
        super().__init__(tensor)
        self._offloader, self._saved_storage = offloader, saved_storage

    def get_storage(self) -> torch.UntypedStorage:
        return self._offloader.unpack(self._saved_storage)
