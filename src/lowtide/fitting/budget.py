"""Parses a budget, and converts it to bytes for a device."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from .. import devices
from ..errors import LowtideError
from ..offload.ranks import get_local_rank_count
from ..sizes import MIB, format_size, parse_size, split_quantity

_FORMS = '"20GiB", a number of bytes, "80%", "auto" or "min"'
_USABLE_SHARE = 0.9  # of what a device reports: the rest is lost to fragmentation
_PAGE_RESERVE_BYTES = 256 * MIB  # CUDA's allocator maps 20 MiB at a time, so each gap between tensors can waste that


@dataclass(frozen=True)
class Budget:
    form: str  # "auto", "min", "bytes" or "share"
    amount: float = 0

    @classmethod
    def parse(cls, budget: object) -> Budget:
        if isinstance(budget, str):
            if (word := budget.strip().lower()) in ("auto", "min"):
                return cls(word)
            if (quantity := split_quantity(word)) and quantity[1] == "%":
                if not 0 < quantity[0] <= 100:
                    raise LowtideError(f"budget={budget!r} must be more than 0% and at most 100%.")
                return cls("share", quantity[0] / 100)
        return cls("bytes", parse_size(budget, "budget", _FORMS))

    @property
    def is_strict(self) -> bool:
        """Whether exceeding it is an error."""
        return self.form in ("bytes", "share")

    def get_bytes(self, device: torch.device, allocated_bytes: int) -> int:
        """The budget in bytes, when tensors take `allocated_bytes` of `device`. It is 0 for "min"."""
        if self.form in ("bytes", "min"):
            return int(self.amount)
        if self.form == "auto":
            return get_usable_bytes(device, allocated_bytes)
        total = devices.get_free_and_total(device)[1]
        if total >= 1 << 60:
            raise LowtideError(f"{device} does not report its size, so give the budget as a size, not as {self}.")
        return int(total * self.amount) // _count_sharing_ranks(device)

    def __str__(self) -> str:
        if self.form == "share":
            return f"{self.amount * 100:g}%"
        return format_size(self.amount) if self.form == "bytes" else self.form


def get_usable_bytes(device: torch.device, allocated_bytes: int) -> int:
    """The peak that the allocator of `device` can be expected to serve, when tensors take `allocated_bytes`."""
    free, stats = devices.get_free_and_total(device)[0], devices.get_allocator_counters(device)
    usable = int(max(free - (stats.fragmented if stats else 0), 0) * _USABLE_SHARE)
    usable -= min(usable // 8, _PAGE_RESERVE_BYTES) * (device.type == "cuda")
    return min(allocated_bytes + usable // _count_sharing_ranks(device), 1 << 60)


def _count_sharing_ranks(device: torch.device) -> int:
    return 1 if devices.has_dedicated_memory(device) else get_local_rank_count()


def warn_budget_exceeded(device: torch.device, excess: int, cause: str) -> None:
    warnings.warn(f"lowtide: a step went {format_size(excess)} over its budget on {device}. {cause}", stacklevel=1)
