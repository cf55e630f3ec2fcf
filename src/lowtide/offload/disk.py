"""Offload to a temporary file, on a worker thread.

Direct I/O transfers whole pages only. So a host storage's whole pages are written in place while its unaligned head
and tail stay in RAM, and an accelerator's storage passes through a staging buffer on the host.
"""

from __future__ import annotations

import abc
import collections
import copy
import ctypes
import functools
import mmap
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..sizes import MIB
from .base import OffloadBackend, OffloadHandle
from .free_list import FreeList, Ranges, round_up
from .pinned import PinnedBuffer, PinnedPool, get_copy_streams
from .ranks import get_local_rank_count
from .temporary_file import TemporaryFile
from .worker import Job, Worker, is_worker_thread

_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * MIB
_MAX_STAGED_BYTES = 256 * MIB


@functools.cache
def _load_madvise() -> Callable[[int, int, int], int]:
    function = ctypes.PyDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def _advise_huge_pages(address: int, nbytes: int) -> None:
    """Page faults on small pages take many times more CPU time than the read itself."""
    start, stop = round_up(address, _HUGE_PAGE), (address + nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if start < stop and hasattr(mmap, "MADV_HUGEPAGE"):
        _load_madvise()(start, stop - start, mmap.MADV_HUGEPAGE)


class DiskBackend(OffloadBackend):
    saturation_bytes = 8 * MIB

    def __init__(self, directory: Path) -> None:
        self.directory, self.file, self.free_list = directory, TemporaryFile(directory), FreeList()
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        # Separate from the host backend's pool, which is full whenever a storage gets here.
        self._staging_pool = PinnedPool(page_aligned=True)
        self._staged_writes: collections.deque[tuple[Job, int]] = collections.deque()

    def _check_not_forked(self) -> None:
        if self.file.is_closed:
            raise LowtideError("This process was forked after it began to offload to disk. Call fit again in it.")

    @property
    def size(self) -> int:
        return self.file.size

    def get_capacity(self) -> int:
        self._check_not_forked()
        return self.file.size + self.file.get_available_bytes() // get_local_rank_count()

    def put(self, storage: torch.UntypedStorage) -> OffloadHandle | None:
        self._check_not_forked()
        handle_type = _HostFileHandle if storage.device == devices.CPU else _DeviceFileHandle
        with self._lock, _torch.disable_modes():
            self._worker = self._worker or Worker()
            ranges = self.free_list.allocate(handle_type.get_file_bytes(storage), self._grow_file)
            return None if ranges is None else handle_type(self, ranges, storage)

    def _grow_file(self, nbytes: int) -> Ranges:
        start = self.file.size
        return [(start, start + nbytes)] if start + nbytes <= self.get_capacity() and self.file.extend(nbytes) else []

    def submit(self, job: Job) -> Job:
        self._check_not_forked()
        assert self._worker
        self._worker.submit(job)
        return job

    def allocate_staging(self, nbytes: int, device: torch.device) -> tuple[PinnedBuffer, list[memoryview]]:
        """A host buffer, and its whole pages. Unpinned memory is cheap to allocate, so it is not retained."""
        pool = self._staging_pool if devices.has_streams(device) else PinnedPool(pin=False, page_aligned=True)
        buffer = pool.allocate(nbytes)
        assert buffer
        return buffer, [devices.view_host_memory(s.data_ptr(), round_up(s.numel(), _PAGE)) for s in buffer.segments]

    def throttle_writes(self, job: Job, nbytes: int) -> None:
        """Bound the staging memory of writes, since the disk is slower than the copies to the host."""
        writes = self._staged_writes
        writes.append((job, nbytes))
        while len(writes) > 1 and (writes[0][0].is_done or sum(size for _, size in writes) > _MAX_STAGED_BYTES):
            writes.popleft()[0].wait()


class _FileHandle(OffloadHandle):
    _job: Job | None = None

    def __init__(self, backend: DiskBackend, ranges: Ranges, storage: torch.UntypedStorage) -> None:
        self._backend, self._ranges, self._nbytes = backend, ranges, storage.nbytes()
        self._original: torch.UntypedStorage | None = storage  # until the write has succeeded

    def _bind_transfer(self, pages: list[memoryview], write: bool) -> Callable[[], None]:
        return functools.partial(self._backend.file.transfer, pages, self._ranges, write)

    def is_done(self) -> bool:
        return self._job is None or self._job.is_done

    def wait(self) -> None:
        if (job := self._job) is None:
            return
        job.wait()
        if job.error is None:
            self._job = self._original = None
            self._backend.busy_seconds += job.cpu_seconds
            return
        if not isinstance(job.error, OSError):  # `_job` stays set, so that every later use raises too
            raise copy.copy(job.error)
        message = f"Offloading to {self._backend.directory} failed: {job.error}."
        if self._original is None:
            raise LowtideError(message) from job.error
        self._job, self.write_failed = None, True
        self._backend.failure_count += 1
        consequence = "Tensors that cannot be written are kept or recomputed, so steps may take more memory or time."
        warnings.warn(f"lowtide: {message} {consequence}", stacklevel=1)

    def fetch(self) -> torch.UntypedStorage:
        self.wait()
        if self._original is not None:
            return self._original
        with _torch.disable_modes():
            return self._start_read()

    @abc.abstractmethod
    def _start_read(self) -> torch.UntypedStorage: ...

    def __del__(self) -> None:
        if hasattr(self, "_ranges") and not self._backend.file.is_closed:
            self._backend.free_list.free(self._ranges)  # jobs run in order, so a reuse cannot overtake `_job`
            if self._job and not is_worker_thread():
                self._job.wait()


class _HostFileHandle(_FileHandle):
    @staticmethod
    def get_file_bytes(storage: torch.UntypedStorage) -> int:
        head_bytes = -_torch.get_address(storage) % _PAGE
        return max(storage.nbytes() - head_bytes, 0) // _PAGE * _PAGE

    def __init__(self, backend: DiskBackend, ranges: Ranges, storage: torch.UntypedStorage) -> None:
        super().__init__(backend, ranges, storage)
        self._page_offset = _torch.get_address(storage) % _PAGE
        head, pages, tail = self._split_at_pages(storage)
        self._head_and_tail = bytes(head), bytes(tail)
        self._job = backend.submit(Job(self._bind_transfer([pages], write=True), storage))

    def _split_at_pages(self, storage: torch.UntypedStorage) -> tuple[memoryview, memoryview, memoryview]:
        memory, start = devices.view_host_memory(_torch.get_address(storage), self._nbytes), -self._page_offset % _PAGE
        stop = start + self.get_file_bytes(storage)
        return memory[:start], memory[start:stop], memory[stop:]

    def _start_read(self) -> torch.UntypedStorage:
        block = torch.UntypedStorage(self._nbytes + _PAGE, device=devices.CPU)
        offset = (self._page_offset - _torch.get_address(block)) % _PAGE
        storage: torch.UntypedStorage = block[offset : offset + self._nbytes]
        _advise_huge_pages(_torch.get_address(storage), self._nbytes)
        head, pages, tail = self._split_at_pages(storage)
        head[:], tail[:] = self._head_and_tail
        self._job = self._backend.submit(Job(self._bind_transfer([pages], write=False), storage))
        return storage


class _DeviceFileHandle(_FileHandle):
    """The worker's only call into the device runtime is to wait for an event."""

    _pending_upload: tuple[torch.UntypedStorage, PinnedBuffer] | None = None

    @staticmethod
    def get_file_bytes(storage: torch.UntypedStorage) -> int:
        return round_up(storage.nbytes(), _PAGE)

    def __init__(self, backend: DiskBackend, ranges: Ranges, storage: torch.UntypedStorage) -> None:
        super().__init__(backend, ranges, storage)
        self._device = storage.device
        staging, pages = backend.allocate_staging(self._nbytes, self._device)
        write = self._bind_transfer(pages, write=True)
        if devices.has_streams(self._device):
            stream = get_copy_streams(self._device)[0]
            stream.wait_stream(_torch.get_current_stream(self._device))
            try:
                with _torch.on_stream(stream):
                    staging.copy(_torch.as_bytes(storage), to_host=True, non_blocking=True)
                write = functools.partial(_run_after_event, stream, stream.record_event(), write)
                self._job = backend.submit(Job(write, storage, staging))
            except BaseException:  # such as Ctrl-C: no job owns `staging`, so the copy must end before its reuse
                stream.synchronize()
                raise
        else:
            staging.copy(_torch.as_bytes(storage), to_host=True)
            self._job = backend.submit(Job(write, storage, staging))
        backend.throttle_writes(self._job, self._nbytes)

    def _start_read(self) -> torch.UntypedStorage:
        storage = torch.empty(self._nbytes, dtype=torch.uint8, device=self._device).untyped_storage()
        staging, pages = self._backend.allocate_staging(self._nbytes, self._device)
        self._job = self._backend.submit(Job(self._bind_transfer(pages, write=False), staging))
        self._pending_upload = storage, staging
        return storage

    def wait(self) -> None:
        super().wait()
        if self._pending_upload:
            storage, staging = self._pending_upload
            with _torch.disable_modes():
                staging.copy(_torch.as_bytes(storage), to_host=False)
            self._pending_upload = None


def _run_after_event(stream: torch.Stream, event: torch.Event, function: Callable[[], None]) -> None:
    with _torch.on_stream(stream):  # a new thread is on device 0, where CUDA would create a context
        event.synchronize()
    function()
