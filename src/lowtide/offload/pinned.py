"""Pinned host memory, for the host backend, the disk backend's staging buffers and weight streaming.

Pinning is slow, and torch rounds each pinned allocation up to a power of two. So a pool pins slabs whose sizes are
powers of two, and allocates exact sizes from them.
"""

from __future__ import annotations

import functools
import mmap
import sys

import torch

from .. import _torch, devices
from ..sizes import KIB, MIB
from .free_list import FreeList, Ranges, round_up

ALIGNMENT = 512
_MIN_SLAB_BYTES, _MAX_SLAB_BYTES = 16 * KIB, 256 * MIB
_SLAB_STRIDE = 2 * _MAX_SLAB_BYTES  # in the free list's addresses, so that ranges of two slabs never merge


@functools.cache
def get_copy_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """The side streams for device-to-host and host-to-device copies."""
    return _torch.create_stream(device), _torch.create_stream(device)


class PinnedBuffer:
    """A list of byte tensors. Deleting it frees them at once, so its owner must order their reuse after its copies."""

    __slots__ = ("_free_list", "_ranges", "segments")

    def __init__(self, segments: list[torch.Tensor], free_list: FreeList, ranges: Ranges) -> None:
        self.segments, self._free_list, self._ranges = segments, free_list, ranges

    def copy(self, device_bytes: torch.Tensor, *, to_host: bool, non_blocking: bool = False) -> None:
        """Copy from or to a byte tensor of the buffer's size, on the current stream."""
        segments = self.segments
        parts = [device_bytes] if len(segments) == 1 else device_bytes.split_with_sizes([s.numel() for s in segments])
        for target, source in zip(segments, parts) if to_host else zip(parts, segments):
            target.copy_(source, non_blocking=non_blocking)

    def __del__(self) -> None:
        self._free_list.free(self._ranges)


class PinnedPool:
    """Grows up to `limit` bytes. With `page_aligned`, every segment starts a page and is padded to whole pages."""

    def __init__(self, limit: int = sys.maxsize, *, pin: bool = True, page_aligned: bool = False) -> None:
        self.limit, self.is_pinned, self.size = limit, pin, 0
        self._page_aligned = page_aligned
        self._free_list = FreeList()
        self._slabs: list[torch.Tensor] = []

    def allocate(self, nbytes: int) -> PinnedBuffer | None:
        """None if the pool would exceed `limit`."""
        padded_bytes = round_up(nbytes, mmap.PAGESIZE if self._page_aligned else ALIGNMENT)
        if (ranges := self._free_list.allocate(padded_bytes, self._add_slab)) is None:
            return None
        segments = []
        for start, stop in ranges:
            slab_index, offset = divmod(start, _SLAB_STRIDE)
            segments.append(self._slabs[slab_index][offset : offset + min(stop - start, nbytes)])
            nbytes -= stop - start
        return PinnedBuffer(segments, self._free_list, ranges)

    def _add_slab(self, missing_bytes: int) -> Ranges:
        """A large slab exceeds `missing_bytes` by at most 1/32 of `size`."""
        if missing_bytes > (available_bytes := self.limit - self.size):
            return []
        max_bytes = min(max(missing_bytes, self.size // 32, _MIN_SLAB_BYTES), _MAX_SLAB_BYTES, available_bytes)
        nbytes = 1 << (max_bytes.bit_length() - 1)
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=devices.CPU, pin_memory=self.is_pinned)
        with torch.inference_mode(False):
            slab = allocate(nbytes)
            if self._page_aligned and slab.data_ptr() % mmap.PAGESIZE:  # padding doubles a pinned slab: only if needed
                slab = allocate(nbytes + mmap.PAGESIZE)
                slab = slab[-slab.data_ptr() % mmap.PAGESIZE :]
        start = len(self._slabs) * _SLAB_STRIDE
        self._slabs.append(slab)
        self.size += nbytes
        return [(start, start + nbytes)]
