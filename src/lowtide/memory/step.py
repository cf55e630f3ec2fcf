"""Tracks all memory on a model's devices through one step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from .. import devices
from ..planner.graph import Bytes
from .meter import MemorySample, create_meter
from .model import ModelMemory, count_bytes_by_device
from .tracker import STORAGE_TRACKER

#: The peak of an unmeasured loss, in multiples of its input: enough for float32 copies of bfloat16 logits.
UNMEASURED_LOSS_FACTOR = 8


@dataclass
class LossMemory:
    """The memory of the caller's loss, by device, in addition to what was allocated before the forward."""

    peak: Bytes
    retained_bytes: Bytes  # still allocated as backward starts, including the incoming gradients
    estimated_bytes: Bytes  # the part of `peak` that is an estimate


class StepMemoryTracker:
    """Sizes are arrays by device. `get_untracked_bytes` returns what active steps hold outside `STORAGE_TRACKER`."""

    def __init__(self, model_memory: ModelMemory, get_untracked_bytes: Callable[[torch.device], int]) -> None:
        self.model_memory, self.devices = model_memory, model_memory.devices
        self._get_untracked_bytes = get_untracked_bytes
        self._meters = [create_meter(device) for device in self.devices]
        self._counts_all_tensors = np.array([meter.counts_all_tensors for meter in self._meters])
        self.start_bytes, self.start_tracked_bytes = self.get_allocated_bytes(), self.get_tracked_bytes()
        self.peak_bytes = self.start_bytes.copy()
        self._sampled_bytes = self.start_bytes.copy()  # at the latest sample
        self._forward_end_bytes = self.start_bytes
        self._start_gradient_bytes = self.get_gradient_bytes()
        self._forward_end_heap_bytes: int | None = None

    def discount_freed_bytes(self, device: torch.device, nbytes: int) -> None:
        """Other steps have freed `nbytes` that were allocated as this one started."""
        freed_bytes = self.map_devices(lambda other: nbytes * (other == device))
        self.start_bytes, self.start_tracked_bytes = (
            self.start_bytes - freed_bytes,
            self.start_tracked_bytes - freed_bytes,
        )

    def map_devices(self, get_bytes: Callable[[torch.device], int]) -> Bytes:
        return np.array([get_bytes(device) for device in self.devices], np.int64)

    def count_bytes(self, tensors: Iterable[torch.Tensor]) -> Bytes:
        return count_bytes_by_device(self.devices, tensors)

    def get_allocated_bytes(self) -> Bytes:
        def estimate(device: torch.device) -> int:
            return self.model_memory.estimate_allocated_bytes(device) + self._get_untracked_bytes(device)

        return np.array([meter.get_allocated_bytes(estimate) for meter in self._meters], np.int64)

    def get_tracked_bytes(self) -> Bytes:
        return self.map_devices(lambda device: STORAGE_TRACKER[device].live)

    def get_gradient_bytes(self) -> Bytes:
        return self.map_devices(self.model_memory.gradient_bytes.__getitem__)

    def get_margin_bytes(self, peak_bytes: Bytes) -> Bytes:
        return np.array([meter.get_margin_bytes(n) for meter, n in zip(self._meters, peak_bytes.tolist())], np.int64)

    def get_tolerance_bytes(self, budgets: Bytes) -> Bytes:
        return np.array([meter.get_tolerance_bytes(n) for meter, n in zip(self._meters, budgets.tolist())], np.int64)

    def get_noise_bytes(self) -> Bytes:
        return np.array([meter.noise_bytes for meter in self._meters], np.int64)

    def select_by_meter(self, *, counted: Bytes | int = 0, uncounted: Bytes | int = 0) -> Bytes:
        """`counted` for the devices whose meter counts all tensors, and `uncounted` for the others."""
        return np.where(self._counts_all_tensors, counted, uncounted)

    def start(self, is_profiling: bool) -> None:
        for meter in self._meters:
            meter.start(is_profiling)

    def end_forward(self, is_pipelined: bool) -> None:
        self._take_samples()
        self._forward_end_bytes = self.get_allocated_bytes()
        if is_pipelined and self.devices == [devices.CPU]:
            self._forward_end_heap_bytes = devices.get_heap_bytes()

    def interrupt(self) -> int:
        """Another forward starts. Returns the bytes that a pipeline's loss has saved on the CPU, on the first call."""
        self.stop()
        start, self._forward_end_heap_bytes = self._forward_end_heap_bytes, None
        return 0 if start is None else max(devices.get_heap_bytes() - start, 0)

    def end_loss_phase(
        self,
        held: Bytes,
        untracked: Bytes,
        incoming: Bytes,
        read: Bytes,
        profiled: LossMemory | None,
        is_exclusive: bool,
    ) -> tuple[LossMemory, Bytes]:
        """Backward starts. Returns the loss's memory, and the bytes on the devices that are not this step's.

        Args:
            held: The bytes that the step holds for backward.
            untracked: The part of `held` that `STORAGE_TRACKER` does not count.
            incoming: The bytes of the gradients that the step receives.
            read: The bytes of the outputs that the loss may have read, including those of earlier forwards.
            profiled: The loss's memory in an equal step.
            is_exclusive: Whether no other step has run since the forward.
        """
        samples = self._take_samples()
        self.model_memory.recount_gradients()
        self._forward_end_heap_bytes = None
        external = self.start_bytes + self.get_gradient_bytes() - self._start_gradient_bytes
        allocated = self.get_allocated_bytes() + self.select_by_meter(uncounted=incoming)
        # The step became active after its forward, so only `allocated` already includes `untracked`.
        base = self._forward_end_bytes + self.select_by_meter(uncounted=untracked)
        increase, estimated = UNMEASURED_LOSS_FACTOR * read, UNMEASURED_LOSS_FACTOR * read
        for index, (meter, sample) in enumerate(zip(self._meters, samples) if is_exclusive else ()):
            if sample:
                increase[index], estimated[index] = meter.estimate_peak(sample, increase[index])
                if not meter.counts_all_tensors:
                    allocated[index] = max(allocated[index], base[index] + sample.end)
            elif profiled:
                allocated[index] = max(allocated[index], (external + held + profiled.retained_bytes)[index])
        retained = np.maximum(allocated - held - external, 0)
        if not is_exclusive:  # the memory of other steps is transient, so it must not enter this step's profile
            retained = np.minimum(retained, np.maximum(base - held - self.start_bytes, 0) + incoming)
            external = allocated - held - retained  # below `start_bytes` if earlier steps have ended
        peak = np.maximum(base + increase - held - self.start_bytes, retained)
        return LossMemory(peak, retained, estimated), external

    def end_backward(self) -> Bytes | None:
        """Returns the step's peak, if the meters observed it."""
        self._take_samples()
        self.stop()
        return self.peak_bytes if all(meter.observed_peak for meter in self._meters) else None

    def stop(self) -> None:
        for meter in self._meters:
            meter.stop()

    def _take_samples(self) -> list[MemorySample | None]:
        samples = [meter.take_sample() for meter in self._meters]
        for index, sample in enumerate(samples):
            if sample:
                self.peak_bytes[index] = max(self.peak_bytes[index], self._sampled_bytes[index] + sample.observed_peak)
                self._sampled_bytes[index] += sample.end
        return samples
