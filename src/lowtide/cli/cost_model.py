"""Nominal timings for an estimate, which cannot measure any. Only the ratios of these rates affect a plan."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch, devices
from ..offload.manager import OffloadManager, OffloadSettings
from ..planner.graph import TransferCost
from ..sizes import format_size
from ..trace.operator_info import OperatorInfo
from ..trace.tensors import flatten

HOST_RATE, _DISK_RATE = 25e9, 2e9  # bytes per second: PCIe 4, and an NVMe drive


@dataclass(frozen=True)
class Rates:
    half: float  # floating-point operations per second, on 16-bit numbers
    single: float
    memory: float  # bytes per second

    @classmethod
    def for_device(cls, device: torch.device) -> Rates:
        return cls(4e11, 2e11, 2e10) if device == devices.CPU else cls(2e14, 2e13, 1.5e12)

    def estimate_seconds(self, op_info: OperatorInfo, args: Sequence[Any], result: Any) -> float:
        """An operator is bound by its arithmetic or by its memory traffic."""
        if not (results := flatten(result)):
            return 0.0
        first, flops = results[0], 0
        if op_info.name.endswith("mm"):
            flops = 2 * first.numel() * args[1 if op_info.name.startswith(("add", "badd")) else 0].shape[-1]
        elif op_info.name == "quantized_linear":
            flops = 2 * first.numel() * args[0].shape[-1]
        elif op_info.convolution:
            flops = 2 * first.numel() * args[1].shape[1:].numel()
        elif "attention" in op_info.name:
            causal = len(args) > 4 and args[4] is True
            flops = (2 if causal else 4) * first.numel() * args[1].shape[-2]
        read = first.nbytes if op_info.name == "embedding" else sum(tensor.nbytes for tensor in flatten(args))
        traffic = read + sum(tensor.nbytes for tensor in results)
        return max(flops / self._get_flop_rate(first), traffic / self.memory)

    def estimate_tiled_seconds(self, rows: int, inputs: Sequence[torch.Tensor]) -> float:
        """Each of a chain's rows is multiplied by each of its weights."""
        weights = filter(_torch.is_parameter, inputs)
        counts = [(weight.numel() * (1 if weight.is_floating_point() else 2), weight) for weight in weights]  # 4 bits
        seconds = sum(2 * rows * count / self._get_flop_rate(weight) for count, weight in counts)
        return max(seconds, 4 * sum(tensor.nbytes for tensor in inputs) / self.memory)

    def _get_flop_rate(self, tensor: torch.Tensor) -> float:
        return self.half if tensor.element_size() < 4 else self.single

    def __str__(self) -> str:
        return f"{self.half / 1e12:g} TFLOP/s in 16 bits, {self.single / 1e12:g} in 32, and {self.memory / 1e9:,g} GB/s"


class NominalOffloadManager(OffloadManager):
    """Gives the planner the cost of the backend that `target` would offload to, and stores nothing."""

    def __init__(self, settings: OffloadSettings, target: torch.device) -> None:
        super().__init__(OffloadSettings())
        self.settings, self._nominal = settings, None
        if settings.backend == "disk":
            self._nominal = TransferCost(_DISK_RATE, 0.1 / _DISK_RATE, sys.maxsize)
        elif settings.backend and devices.has_dedicated_memory(target):
            limit = (
                devices.get_free_and_total(devices.CPU)[0] // 2 if settings.host_limit is None else settings.host_limit
            )
            self._nominal = TransferCost(HOST_RATE, 0.02 / HOST_RATE, limit)

    def supports_device(self, device: torch.device) -> bool:
        return self._nominal is not None

    def get_transfer_cost(self, device: torch.device, saved_bytes: int, max_probe_bytes: int) -> TransferCost | None:
        return self._nominal

    def __str__(self) -> str:
        if self._nominal is None:
            return "no offload"
        destination = (
            "disk" if self.settings.backend == "disk" else f"{format_size(self._nominal.capacity)} of host memory"
        )
        return f"offload to {destination} at {self._nominal.rate / 1e9:g} GB/s"
