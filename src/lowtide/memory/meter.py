"""Measures a device's memory where no trace does: in the caller's loss, and in backward."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from .. import devices
from ..sizes import MIB
from .sampler import Sampler

_HEAP_NOISE_BYTES = 32 * MIB  # what the interpreter itself may allocate during a loss


class MemorySample(NamedTuple):
    """Bytes, relative to the start of the interval."""

    end: int
    observed_peak: int
    max_peak: int  # an upper bound on the true peak


class MemoryMeter(abc.ABC):
    """Measures consecutive intervals, from `start` until `stop`."""

    #: Whether `get_allocated_bytes` includes tensors that lowtide does not know of.
    counts_all_tensors: ClassVar[bool]
    #: The variation between samples of equal steps.
    noise_bytes: ClassVar[int]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.observed_peak = False  # whether the samples include the true peak since `start`

    @abc.abstractmethod
    def get_allocated_bytes(self, estimate: Callable[[torch.device], int]) -> int:
        """The bytes of tensors on the device. `estimate` returns those that lowtide knows of."""

    @abc.abstractmethod
    def get_margin_bytes(self, peak_bytes: int) -> int:
        """What a plan must leave free for allocations that no profile has."""

    @abc.abstractmethod
    def get_tolerance_bytes(self, budget_bytes: int) -> int:
        """The excess over `budget_bytes` that is within the meter's error."""

    @abc.abstractmethod
    def start(self, is_profiling: bool) -> None:
        """`is_profiling` requests peaks at some cost in time or in pessimism."""

    @abc.abstractmethod
    def take_sample(self) -> MemorySample | None:
        """End the current interval and start the next. None if it was not measured."""

    @abc.abstractmethod
    def estimate_peak(self, sample: MemorySample, assumed_bytes: int) -> tuple[int, int]:
        """An interval's peak, and the part of it that is an estimate. `assumed_bytes` is the prior estimate."""

    def stop(self) -> None:  # noqa: B027
        """Release the resources that `start` acquired."""


class AllocatorMeter(MemoryMeter):
    """Reads an allocator's statistics.

    The peak counter belongs to the user and is never reset, so it gives an interval's peak only if that increased it.
    """

    counts_all_tensors, noise_bytes = True, 0

    def __init__(self, device: torch.device, stats: devices.AllocatorStats) -> None:
        super().__init__(device)
        self.stats = stats  # at the start of the current interval
        self._is_profiling = False

    def _read_stats(self) -> devices.AllocatorStats:
        return devices.get_allocator_counters(self.device) or self.stats

    def get_allocated_bytes(self, estimate: Callable[[torch.device], int]) -> int:
        return self._read_stats().current

    def get_margin_bytes(self, peak_bytes: int) -> int:
        return peak_bytes // 100 + peak_bytes // 1000

    def get_tolerance_bytes(self, budget_bytes: int) -> int:
        return 0

    def start(self, is_profiling: bool) -> None:
        self.stats, self._is_profiling = self._read_stats(), is_profiling

    def take_sample(self) -> MemorySample:
        old, new = self.stats, self._read_stats()
        self.stats = new
        self.observed_peak |= new.peak > old.peak
        observed = new.peak if new.peak > old.peak else max(old.current, new.current)
        bound = min(new.peak, old.current + new.cumulative - old.cumulative) if new.cumulative else new.peak
        return MemorySample(new.current - old.current, observed - old.current, max(observed, bound) - old.current)

    def estimate_peak(self, sample: MemorySample, assumed_bytes: int) -> tuple[int, int]:
        if not self._is_profiling:
            return sample.observed_peak, 0
        peak = min(sample.max_peak, max(sample.observed_peak, assumed_bytes))
        return peak, peak - sample.observed_peak


class HeapMeter(MemoryMeter):
    """For the CPU, whose heap a thread samples. Other devices without allocator statistics get no samples."""

    counts_all_tensors, noise_bytes = False, 4 * MIB
    _sampler: Sampler | None = None
    _heap_bytes = 0  # at the start of the current interval

    def get_allocated_bytes(self, estimate: Callable[[torch.device], int]) -> int:
        return estimate(self.device)

    def get_margin_bytes(self, peak_bytes: int) -> int:
        return peak_bytes // 1000

    def get_tolerance_bytes(self, budget_bytes: int) -> int:
        return budget_bytes // 100

    def start(self, is_profiling: bool) -> None:
        if is_profiling and self.device == devices.CPU:
            self._sampler = Sampler(devices.get_heap_bytes)
            self._heap_bytes, self.observed_peak = self._sampler.take_sample()[0], True

    def take_sample(self) -> MemorySample | None:
        if self._sampler is None:
            self.observed_peak = False
            return None
        start, (self._heap_bytes, peak) = self._heap_bytes, self._sampler.take_sample()
        return MemorySample(self._heap_bytes - start, peak - start, peak - start)

    def estimate_peak(self, sample: MemorySample, assumed_bytes: int) -> tuple[int, int]:
        return sample.observed_peak, min(sample.observed_peak, _HEAP_NOISE_BYTES)

    def stop(self) -> None:
        if self._sampler:
            self._sampler.stop()
            self._sampler = None


def create_meter(device: torch.device) -> MemoryMeter:
    stats = devices.get_allocator_counters(device)
    return AllocatorMeter(device, stats) if stats else HeapMeter(device)
