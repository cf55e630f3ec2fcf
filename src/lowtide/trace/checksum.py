"""Checksums, computed on the device, that detect a replay which differs from the forward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
import xxhash

from .. import _torch, devices
from ..profiler import record_range
from ..sizes import MIB
from .values import Checksum, DeviceChecksum

DISCARD_ADVICE = "Discard this step's gradients."
ErrorFactory = Callable[[], Exception]
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
# An accelerator sums words down rows into lanes. Rows are a prime number of words apart, so that moving a tensor's own
# rows changes their lanes. An odd number of them keeps a flip of every top bit from cancelling.
_LANES = 251
_SMALL_LANE_COUNT = 19  # up to _LARGE_BYTES, so that the checksum takes one 512-byte allocator block
# One core hashes host memory up to this size. More is first summed by all cores, in blocks that stay in the cache.
_LARGE_BYTES, _BLOCK_ROWS, _BLOCK_STEP, _BLOCK_LANES = MIB, 251, 13, 16


def compute_checksum(storage: torch.UntypedStorage) -> Checksum:
    """A checksum of every byte, at memory bandwidth. An accelerator's stays there, so the host does not wait."""
    device = storage.device
    with record_range("lowtide::checksum"):
        if device == devices.CPU and storage.nbytes() <= _LARGE_BYTES:
            return _hash_bytes(storage)
        with _torch.disable_modes():
            if device == devices.CPU:
                return _hash_blocks(storage)
            if not devices.has_streams(device):
                return _hash_bytes(_sum_lanes(storage, device).cpu().untyped_storage())
            return _sum_lanes(storage, device), _torch.get_current_stream(device)


def estimate_checksum_bytes(nbytes: int) -> int:
    """A bound on the accelerator memory that the checksum of a storage of `nbytes` takes."""
    return 3 * 8 * (_LANES + 5) if nbytes > _LARGE_BYTES else 512


def _hash_bytes(storage: torch.UntypedStorage, start: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(
        devices.view_host_memory(_torch.get_address(storage) + start, storage.nbytes() - start)
    )


def _get_word_dtype(nbytes: int) -> torch.dtype:
    return _WORDS[min(nbytes & -nbytes, 8) or 1]


def _hash_blocks(storage: torch.UntypedStorage) -> int:
    words = torch.empty(0, dtype=_get_word_dtype(storage.nbytes()), device=devices.CPU).set_(storage)
    size = _BLOCK_ROWS * _BLOCK_STEP
    count = (words.numel() - _BLOCK_LANES) // size
    sums = words.as_strided((count, _BLOCK_ROWS, _BLOCK_LANES), (size, _BLOCK_STEP, 1)).sum(1, dtype=words.dtype)
    return _hash_bytes(sums.untyped_storage()) + _hash_bytes(storage, count * size * words.itemsize)


def _sum_lanes(storage: torch.UntypedStorage, device: torch.device) -> torch.Tensor:
    """At most a few hundred words, from one operator: a checksum's host time is spent in kernel launches."""
    dtype = _get_word_dtype(nbytes := storage.nbytes())
    words, word_count = torch.empty(0, dtype=dtype, device=device), nbytes // dtype.itemsize
    lane_count = _LANES if nbytes > _LARGE_BYTES else _SMALL_LANE_COUNT
    row_count = max(word_count // lane_count - 1, 0) | 1
    row_length = word_count - (row_count - 1) * lane_count  # rows overlap, rather than leave a tail
    return words.set_(storage, 0, (row_count, row_length), (lane_count, 1)).sum(0, dtype=dtype)


def checksums_differ(a: Checksum, b: Checksum) -> bool:
    """Waits for the device."""
    return a != b if isinstance(a, int) or isinstance(b, int) else _any_differ([a], [b])


def _any_differ(expected: Sequence[DeviceChecksum], actual: Sequence[DeviceChecksum]) -> bool:
    """Compares checksums on their one device, and reads a single flag."""
    current = _torch.get_current_stream(expected[0][0].device)
    for stream in {stream for _, stream in (*expected, *actual)} - {current}:
        current.wait_stream(stream)
    with _torch.disable_modes():
        return not torch.equal(*(torch.cat([lanes for lanes, _ in side]) for side in (expected, actual)))


class ChecksumVerifier:
    """Collects pairs of checksums that must be equal, so that the host synchronizes once per backward pass."""

    def __init__(self) -> None:
        self._pairs: list[tuple[DeviceChecksum, DeviceChecksum, ErrorFactory]] = []

    def expect(self, expected: Checksum, actual: Checksum, create_error: ErrorFactory) -> None:
        if not (isinstance(expected, int) or isinstance(actual, int)):
            self._pairs.append((expected, actual, create_error))
        elif checksums_differ(expected, actual):
            raise create_error()

    def verify_all(self) -> None:
        """Raise for the first pair that differs."""
        pairs, self._pairs = self._pairs, []
        for _, group in itertools.groupby(pairs, lambda pair: pair[0][0].device):
            expected, actual, error_factories = zip(*group)
            if _any_differ(expected, actual):
                raise next(
                    create_error
                    for *pair, create_error in zip(expected, actual, error_factories)
                    if checksums_differ(*pair)
                )()
