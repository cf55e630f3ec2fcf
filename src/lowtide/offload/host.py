"""Offload to pinned host memory, over one side stream in each direction.

Device memory is allocated and freed on the compute stream only, and events order the streams. So no
`record_stream` is needed, and the allocator reuses memory at predictable points.

    compute    write x --+------------------+-- free x  ...  allocate y --+-----------------+-- read y
    to host              +-- copy x to host +                             |                 |
    to device                                                             +-- copy to y ----+
"""

from __future__ import annotations

import torch

from .. import _torch, devices
from ..sizes import MIB
from .base import OffloadBackend, OffloadHandle
from .pinned import PinnedBuffer, PinnedPool, get_copy_streams


class HostBackend(OffloadBackend):
    """Serves one device, whose streams order the reuse of the pool's memory."""

    saturation_bytes = 64 * MIB

    def __init__(self, device: torch.device, limit: int, pin: bool = True) -> None:
        self.device, self.pool = device, PinnedPool(limit, pin=pin and devices.has_streams(device))
        self.last_fetch: torch.Event | None = None  # the end of the latest copy to the device
        self.awaited_fetch: torch.Event | None = None  # `last_fetch` when the offload stream last waited for fetches

    @property
    def size(self) -> int:
        return self.pool.size

    def get_capacity(self) -> int:
        return self.pool.limit

    def put(self, storage: torch.UntypedStorage) -> OffloadHandle | None:
        with _torch.disable_modes():
            try:
                buffer = self.pool.allocate(storage.nbytes())
            except RuntimeError as error:  # when pinning fails, torch raises CUDA's error as a plain RuntimeError
                if not devices.is_out_of_memory(error) and "out of memory" not in str(error):
                    raise
                self.pool.limit, buffer = self.pool.size, None
            handle_type = _AsyncHostHandle if self.pool.is_pinned else _BlockingHostHandle
            return None if buffer is None else handle_type(self, buffer, storage)


class _BlockingHostHandle(OffloadHandle):
    """For unpinned memory, or a device without side streams."""

    def __init__(self, backend: HostBackend, buffer: PinnedBuffer, storage: torch.UntypedStorage) -> None:
        self._backend, self._buffer, self._nbytes = backend, buffer, storage.nbytes()
        self._start_copy(_torch.as_bytes(storage), to_host=True)

    def _start_copy(self, device_bytes: torch.Tensor, to_host: bool) -> None:
        self._buffer.copy(device_bytes, to_host=to_host)

    def fetch(self) -> torch.UntypedStorage:
        self.wait()
        with _torch.disable_modes():
            device_bytes = torch.empty(self._nbytes, dtype=torch.uint8, device=self._backend.device)
            self._start_copy(device_bytes, to_host=False)
            return device_bytes.untyped_storage()


class _AsyncHostHandle(_BlockingHostHandle):
    # The copy in flight: its end event, its device storage, and the stream that owns that storage.
    _pending_copy: tuple[torch.Event, torch.UntypedStorage, torch.Stream] | None = None
    _offload_end: torch.Event

    def _start_copy(self, device_bytes: torch.Tensor, to_host: bool) -> None:
        backend = self._backend
        compute_stream = _torch.get_current_stream(backend.device)
        offload_stream, fetch_stream = get_copy_streams(backend.device)
        stream = offload_stream if to_host else fetch_stream
        stream.wait_stream(compute_stream)
        if not to_host:
            stream.wait_event(self._offload_end)
        elif (last_fetch := backend.last_fetch) is not backend.awaited_fetch:
            stream.wait_stream(fetch_stream)  # a fetch for a deleted handle may still be reading this buffer
            backend.awaited_fetch = last_fetch
        with _torch.on_stream(stream):
            self._buffer.copy(device_bytes, to_host=to_host, non_blocking=True)
        end = stream.record_event()
        self._pending_copy = end, device_bytes.untyped_storage(), compute_stream
        if to_host:
            self._offload_end = end
        else:
            backend.last_fetch = end

    def is_done(self) -> bool:
        return self._pending_copy is None or self._pending_copy[0].query()

    def wait(self) -> None:
        if self._pending_copy:
            end, _, owner_stream = self._pending_copy
            owner_stream.wait_event(end)
            if (current_stream := _torch.get_current_stream(self._backend.device)) != owner_stream:
                current_stream.wait_event(end)
            self._pending_copy = None

    def __del__(self) -> None:
        self.wait()
