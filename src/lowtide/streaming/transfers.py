"""Asynchronous copies between host memory and a device.

Only pinned memory can be copied asynchronously. Weights and gradients are pinned where that is possible, and the others
pass in chunks through two small pinned ring buffers:

    weight --(host)--> ring --(side stream)--> device --(side stream)--> ring --(host)--> gradient

As in the host backend, device memory is allocated and freed on the compute stream only.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator

import torch

from .. import _torch, devices
from ..offload.dedicated import allocate_pinned_storage, create_host_tensor
from ..offload.free_list import round_up
from ..offload.pinned import ALIGNMENT, PinnedPool, get_copy_streams
from ..offload.transfer import Transfer, synchronize_copies
from ..profiler import record_range
from ..sizes import KIB, MIB

_MIN_CHUNKS_PER_RING = 4  # so that the host fills one chunk while others are being copied


def compute_ring_bytes(weight_bytes: int) -> int:
    """The bytes of each ring buffer: a power of two, so that pinning wastes nothing."""
    return 1 << (min(max(weight_bytes // 16, 64 * KIB), 512 * MIB).bit_length() - 1)


class Chunk:
    """A range of a ring buffer that is in use until the event `end`, and until it has been copied to `target`."""

    def __init__(self, start: int, staging: torch.Tensor, end: torch.Event, target: torch.Tensor | None) -> None:
        self.start, self._staging, self._end, self._target = start, staging, end, target
        self._lock = threading.Lock()  # autograd's host thread and its device thread both call `finish`

    def finish(self) -> None:
        with self._lock:
            self._end.synchronize()
            if self._target is not None:
                self._target.copy_(self._staging)
                self._target = None


class GradientTransfer:
    """The copy of one gradient to a host tensor."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self.finished = threading.Event()

    def begin(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        self.finished.clear()

    def finish(self) -> None:
        while self._chunks:
            self._chunks.pop(0).finish()
        self.finished.set()


class _RingBuffer:
    """Reuses its memory in FIFO order. A pool's free list would fragment the chunks, and so add copies."""

    def __init__(self, nbytes: int) -> None:
        buffer = PinnedPool().allocate(nbytes)
        assert buffer
        self._buffer, self._nbytes, self._position = buffer, nbytes, 0
        self.in_use: collections.deque[Chunk] = collections.deque()  # oldest first

    def allocate_chunks(self, nbytes: int) -> Iterator[tuple[slice, int, torch.Tensor]]:
        """Yields (slice of `nbytes`, position in the ring, staging tensor), waiting for each range to be free."""
        segments, allocated_bytes = self._buffer.segments, 0
        segment_bytes = self._nbytes // len(segments)  # a power of two fills slabs of equal size
        while allocated_bytes < nbytes:
            start = self._position
            index, offset = divmod(start, segment_bytes)
            length = min(nbytes - allocated_bytes, self._nbytes // _MIN_CHUNKS_PER_RING, segment_bytes - offset)
            stop = start + round_up(length, ALIGNMENT)
            while self.in_use and start <= self.in_use[0].start < stop:
                self.in_use.popleft().finish()
            self._position = stop % self._nbytes
            yield slice(allocated_bytes, allocated_bytes + length), start, segments[index][offset : offset + length]
            allocated_bytes += length


class StagedCopier:
    """Copies one-dimensional byte tensors. Call it inside `disable_modes`."""

    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self._ring_bytes, self._rings = ring_bytes, dict[str, _RingBuffer]()
        self._streams = get_copy_streams(device) if devices.has_streams(device) else None
        self._is_reading_weights = False
        self._device, self._gradient_storages = device, collections.defaultdict[int, list[torch.UntypedStorage]](list)

    def allocate_gradient(self, like: torch.Tensor) -> torch.Tensor:
        """A host tensor, pinned if possible. Pinning is slow, so storages that no tensor uses any more are reused."""
        storages = self._gradient_storages[like.nbytes]
        storage = next((old for old in storages if not (_torch.is_shared(old) or old.is_shared())), None)
        if storage is None and self._streams and like.nbytes:
            storage = allocate_pinned_storage(like.nbytes, self._device)
            storages += [] if storage is None else [storage]
        return torch.empty_like(like, device=devices.CPU) if storage is None else create_host_tensor(storage, like)

    def release_gradient_storages(self) -> None:
        synchronize_copies(self._device)
        self._gradient_storages.clear()

    def _get_ring(self, direction: str) -> _RingBuffer:
        if direction not in self._rings:
            self._rings[direction] = _RingBuffer(self._ring_bytes)
        return self._rings[direction]

    def upload(self, source: torch.Tensor, target: torch.Tensor) -> Transfer:
        if self._streams is None:
            return Transfer(target.copy_(source))
        side_stream = self._streams[1]
        side_stream.wait_stream(_torch.get_current_stream(target.device))
        with record_range("lowtide::prefetch"), _torch.on_stream(side_stream):
            if source.is_pinned():
                target.copy_(source, non_blocking=True)
                self._is_reading_weights = True
            else:
                ring = self._get_ring("in")
                for span, start, staging in ring.allocate_chunks(len(source)):
                    target[span].copy_(staging.copy_(source[span]), non_blocking=True)
                    ring.in_use.append(Chunk(start, staging, side_stream.record_event(), None))
        return Transfer(target, side_stream)

    def download(self, source: torch.Tensor, target: torch.Tensor) -> tuple[Transfer, list[Chunk]]:
        """`target` is valid once every returned chunk is finished."""
        if self._streams is None:
            target.copy_(source)
            return Transfer(source), []
        side_stream, chunks = self._streams[0], []
        side_stream.wait_stream(_torch.get_current_stream(source.device))
        with record_range("lowtide::offload"), _torch.on_stream(side_stream):
            if target.is_pinned():
                chunks.append(Chunk(0, target.copy_(source, non_blocking=True), side_stream.record_event(), None))
            else:
                ring = self._get_ring("out")
                for span, start, staging in ring.allocate_chunks(len(source)):
                    staging.copy_(source[span], non_blocking=True)
                    chunks.append(Chunk(start, staging, side_stream.record_event(), target[span]))
                    ring.in_use.append(chunks[-1])
        return Transfer(source, side_stream), chunks

    def release_weights(self) -> None:
        """Wait until no copy reads pinned weights, so that the host may write to them."""
        if self._is_reading_weights and self._streams:
            self._streams[1].synchronize()
            self._is_reading_weights = False
