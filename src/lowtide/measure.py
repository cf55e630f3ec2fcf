"""`measure`: the peak memory and the time of any code."""

from __future__ import annotations

import gc
import time
from typing import Any

import torch

from . import _torch, devices
from .errors import LowtideError
from .memory.model import count_bytes
from .memory.sampler import Sampler
from .sizes import format_size

_ACTIVE: list[measure] = []  # a nested block resets the peak counters of these


class measure:
    """`with measure() as m:` gives `m.peak` in bytes, and `m.seconds`.

    The peak counts all tensors on the device, as a budget does; `m.start` is the bytes allocated
    on entry. The device is the accelerator whose memory rose most, or else the CPU,
    unless `device` names one. An accelerator's peak counter is reset.
    """

    peak: int
    start: int
    seconds: float
    device: torch.device

    def __init__(self, device: str | torch.device | None = None) -> None:
        try:
            self._requested_device = None if device is None else torch.empty(0, device=device).device
        except (
            RuntimeError,
            AssertionError,
            ImportError,
        ) as error:  # the type for an unavailable device varies by backend
            raise LowtideError(f"Cannot measure on {device!r}: {str(error).splitlines()[0]}") from error

    def __enter__(self) -> measure:
        candidates = [self._requested_device] if self._requested_device else _torch.get_initialized_accelerators()
        self._starts = {
            device: counters.current for device in candidates if (counters := devices.get_allocator_counters(device))
        }
        self._peaks = dict(self._starts)
        for outer in _ACTIVE:
            outer._read_counters()
        for device in [device for device in self._starts if _is_in_use(device)]:
            devices.synchronize(device)
            _torch.reset_peak(device)
        self._sampler = None
        if self._requested_device in (None, devices.CPU):
            self._host_start = _count_host_tensor_bytes()
            self._sampler = Sampler(devices.get_heap_bytes)
            self._heap_start = self._sampler.take_sample()[0]
        _ACTIVE.append(self)
        self._start_time = time.perf_counter()
        return self

    def _read_counters(self) -> None:
        for device in [self._requested_device] if self._requested_device else _torch.get_initialized_accelerators():
            if _is_in_use(device) and (counters := devices.get_allocator_counters(device)):
                devices.synchronize(device)
                self._peaks[device] = max(self._peaks.get(device, 0), counters.peak)

    def __exit__(self, *error: Any) -> None:
        _ACTIVE.remove(self)
        self._read_counters()
        self.seconds = time.perf_counter() - self._start_time
        increases = {device: peak - self._starts.get(device, 0) for device, peak in self._peaks.items()}
        peak_device = max(increases, key=increases.__getitem__, default=None)
        if self._sampler:
            self.device, self.start = devices.CPU, self._host_start
            self.peak = self.start + self._sampler.take_sample()[1] - self._heap_start
            self._sampler.stop()
        if peak_device is not None and (increases[peak_device] or self._requested_device):
            self.device, self.start, self.peak = peak_device, self._starts.get(peak_device, 0), self._peaks[peak_device]
        elif not self._sampler:
            raise LowtideError(f"{self._requested_device} keeps no memory statistics, so its peak cannot be measured.")

    def __repr__(self) -> str:
        if not hasattr(self, "peak"):
            return "measure(not finished)"
        return f"peak {format_size(self.peak)} on {self.device} in {self.seconds:.3g} s"


def _is_in_use(device: torch.device) -> bool:
    """Synchronising an unused device would create a context on it."""
    return bool((counters := devices.get_allocator_counters(device)) and (counters.reserved or counters.peak))


def _count_host_tensor_bytes() -> int:
    """The CPU allocator has no counter, so this searches the garbage collector's objects for tensors."""
    with _torch.disable_modes():
        instances = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        tensors = list(filter(_torch.has_plain_storage, instances))  # a wrapper's inner tensors are found too
        tensors += [tensor for tensor in instances if tensor.is_sparse]
        gradients = [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        return count_bytes([*tensors, *gradients], {})[devices.CPU]
