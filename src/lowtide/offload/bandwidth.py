"""Measures a backend's bandwidth with the access pattern of a step."""

from __future__ import annotations

import time
from typing import NamedTuple

import torch

from .. import _torch, devices
from .base import OffloadBackend

_ROUND_COUNT = 3  # the fastest is used, since the first also allocates the backend's space
_COPIES_PER_ROUND = 4  # so that the host starts each copy during the previous one, as in a step
# A step has cold caches, scattered pages and smaller tensors. Its measured CPU time per byte is about this many times
# a probe's.
_STEP_CPU_FACTOR = 3


class Bandwidth(NamedTuple):
    seconds_per_byte: float  # in the slower direction
    overhead_per_byte: float  # seconds by which offloading and fetching one byte delays computation
    probe_bytes: int


def measure_bandwidth(backend: OffloadBackend, device: torch.device, probe_bytes: int) -> Bandwidth | None:
    """Allocates `probe_bytes` on the device and in the backend. None if the backend is full or a write fails."""
    rounds = []
    for _ in range(_ROUND_COUNT):
        if (times := _time_round(backend, device, probe_bytes)) is None:
            return None
        rounds.append(times)
    seconds, cpu_seconds = (min(column) / (probe_bytes * _COPIES_PER_ROUND) for column in zip(*rounds))
    # CPU kernels wait for each thread that a copy preempts. An accelerator's kernels only share memory bandwidth.
    overhead = max(cpu_seconds * _STEP_CPU_FACTOR if device == devices.CPU else 0.0, seconds / 50)
    return Bandwidth(seconds, overhead, probe_bytes)


def _time_round(backend: OffloadBackend, device: torch.device, nbytes: int) -> tuple[float, float] | None:
    """The wall time of the slower direction, and the CPU time of both."""

    def read_clocks() -> tuple[float, float]:
        devices.synchronize(device)
        return time.perf_counter(), time.thread_time() + backend.busy_seconds

    with _torch.disable_modes():
        storage = torch.ones(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    start = read_clocks()
    for _ in range(_COPIES_PER_ROUND):
        handle = None  # frees its space for the next copy
        if (handle := backend.put(storage)) is None:
            return None
        handle.wait()
        if handle.write_failed:
            return None
    del storage
    assert handle
    middle = read_clocks()
    for _ in range(_COPIES_PER_ROUND):
        handle.fetch()
        handle.wait()
    end = read_clocks()
    return max(middle[0] - start[0], end[0] - middle[0]), end[1] - start[1]
