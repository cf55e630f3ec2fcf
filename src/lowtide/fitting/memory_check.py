"""Decides cheaply that a step fits without recording.

`ModelMemory` visits every weight, gradient and optimizer state tensor, which can take 10% of a short step. So an
unrecorded step produces a `MemoryCheck`. Later steps reuse it while the model's signature is unchanged, no other step
is active, and the device has enough memory available. `RevalidationInterval` also skips the signature.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from .. import _torch, devices
from ..integrations.checkpoints import FittedForward, has_checkpoints
from ..memory import heap
from ..memory.model import count_optimizer_entries
from ..memory.tracker import STORAGE_TRACKER
from ..profiling.cache import ProfileCache
from ..profiling.profile import Profile, Shapes
from .budget import Budget
from .entry_points import is_passthrough_entry
from .result import StepResult
from .step_registry import has_active_steps
from .workspaces import get_stream_id

_MAX_REUSE_COUNT = 200  # then `ModelMemory` finds what the signature omits, such as a growing buffer
# A reading of the host's free memory is valid for this long, if it is this many times what a step requires.
_HOST_READING_SECONDS, _HOST_READING_FACTOR = 0.5, 8
_UNCHECKED_FACTOR = 4
_WARMUP_STEP_COUNT, _MAX_INTERVAL = 2, 64


def get_model_signature(modules: Sequence[torch.nn.Module], inputs: Sequence[torch.Tensor]) -> Hashable:
    """The properties of a model that affect a step's memory and are fast to read."""
    weights = _torch.get_all_parameters(modules)
    device_list = [tensor.device for tensor in (*weights[:1], *weights[-1:], *inputs)]
    return (
        tuple(map(id, weights)),
        tuple(map(attrgetter("requires_grad"), weights)),
        tuple(map(attrgetter("dtype"), weights)),
        *device_list,
        *map(devices.get_autocast_dtype, sorted({device.type for device in device_list})),
        *map(get_stream_id, set(device_list)),  # a new stream may need its own workspaces
        count_optimizer_entries(),
    )


@dataclass
class MemoryCheck:
    """The memory of an unrecorded step. Lists are by device."""

    result: StepResult
    failure_count: int  # the allocations that had failed on all devices
    budgets: list[int]
    persistent_bytes: list[int]  # allocated outside `STORAGE_TRACKER`, for devices without allocator statistics
    required_bytes: list[int]  # the most that a step adds, whether or not gradients exist
    held_bytes: list[int]  # between forward and backward
    headroom: float = 1.0  # the multiple of `required_bytes` that was available at the latest use
    remaining_uses: int = _MAX_REUSE_COUNT
    expiry_time: float = 0.0  # of the host's entry in `budgets`

    def fits(self, budget: Budget, required_bytes: Sequence[float]) -> bool:
        failure_count, self.headroom = 0, math.inf
        for index, (device, required) in enumerate(zip(self.result.profile.devices, required_bytes)):
            stats = devices.get_allocator_counters(device)
            failure_count += stats.failure_count if stats else 0
            allocated = stats.current if stats else self.persistent_bytes[index] + STORAGE_TRACKER[device].live
            if budget.form != "bytes" and self._is_stale(device, required, self.budgets[index] - allocated):
                self.budgets[index] = budget.get_bytes(device, allocated)
                self.expiry_time = time.monotonic() + _HOST_READING_SECONDS
            factor = heap.FRAGMENTATION_FACTOR if device == devices.CPU and budget.form == "auto" else 1
            if required * factor > self.budgets[index] - allocated:
                return False
            self.headroom = min(self.headroom, (self.budgets[index] - allocated) / (self.required_bytes[index] or 1))
        return failure_count == self.failure_count

    def _is_stale(self, device: torch.device, required_bytes: float, available_bytes: int) -> bool:
        """An accelerator's free memory is fast to query. The host's takes reading a dozen files."""
        if device != devices.CPU or required_bytes * _HOST_READING_FACTOR > available_bytes:
            return True
        return time.monotonic() > self.expiry_time or heap.has_process_limit()


class MemoryCheckCache:
    """The memory checks for one call signature and one model signature."""

    def __init__(self, profile_cache: ProfileCache) -> None:
        self.profile_cache, self.hit_count = profile_cache, 0
        self._checks: dict[Profile, MemoryCheck] = {}

    def update(self, profile: Profile, memory_check: MemoryCheck | None) -> None:
        """Also removes the checks of profiles that are no longer cached."""
        for other in list(self._checks):
            if other is profile or other not in self.profile_cache:
                self._checks.pop(other, None)
        if memory_check:
            self._checks[profile] = memory_check

    def is_usable(self) -> bool:
        """Under other saved-tensor hooks, every step is recorded."""
        return not (has_active_steps() or self.profile_cache.requires_recording or _torch.has_saved_tensor_hooks())

    def acquire_check(self, budget: Budget, shapes: Shapes) -> MemoryCheck | None:
        """A check that shows that a step with `shapes` fits `budget`. Counts one use of it."""
        profile = self.profile_cache.find_nearest(shapes) if self._checks else None
        memory_check = self._checks.get(profile) if profile else None
        if not (profile and memory_check and memory_check.remaining_uses > 0 and self.is_usable()):
            return None
        factor = self.profile_cache.get_safety_factor(profile, shapes)
        if not memory_check.fits(budget, [nbytes * factor for nbytes in memory_check.required_bytes]):
            return None
        memory_check.remaining_uses -= 1
        self.hit_count += 1
        return memory_check


class RevalidationInterval:
    """The steps under "auto" that skip the model's signature, after a step that used `memory_check`.

    Such a step would fit with every weight unfrozen, every tensor saved and every dtype doubled, so changes to the
    model do not matter. The interval grows while the signature is unchanged. Modules own this object, so it refers
    to them weakly.
    """

    def __init__(
        self,
        check_cache: MemoryCheckCache,
        memory_check: MemoryCheck,
        call_key: Hashable,
        shapes: Shapes,
        modules: Sequence[torch.nn.Module],
    ) -> None:
        self.profile_cache, self._check_cache, self.memory_check = check_cache.profile_cache, check_cache, memory_check
        self._call_key, self._shapes, result = call_key, shapes, memory_check.result
        bound = result.profile.max_forward_bytes + result.persistent_bytes["weights"] + memory_check.required_bytes
        required_bytes = _UNCHECKED_FACTOR * bound
        self._required_bytes = required_bytes.tolist()
        step_count = min(check_cache.hit_count - _WARMUP_STEP_COUNT, _MAX_INTERVAL)
        fits = step_count > 0 and (required_bytes + memory_check.persistent_bytes <= memory_check.budgets).all()
        self._step_count = step_count if fits and not has_checkpoints(modules[0]) else 0
        self._submodules = [weakref.ref(m) for m in modules if is_passthrough_entry(m)] if self._step_count else []

    def acquire_step(self, budget: Budget, call_key: Hashable, shapes: Shapes) -> bool:
        """Whether the interval includes this call. Counts one step of it."""
        if not self._step_count or call_key != self._call_key or not self._check_cache.is_usable():
            return False
        if shapes != self._shapes and not self.memory_check.result.profile.dominates(shapes):
            return False
        self._step_count -= 1
        self._check_cache.hit_count += 1
        return self.memory_check.fits(budget, self._required_bytes)

    def call_directly(self, model: torch.nn.Module, call: Callable[[], Any]) -> Any:
        """Run `call` without the submodules' entry points, which would only forward their calls."""
        name, submodules = _torch.COMPILED_CALL, (reference() for reference in self._submodules)
        entries = [(slots, entry) for m in submodules if m is not None and (entry := (slots := vars(m)).get(name))]
        try:
            for slots, _ in entries:
                slots[name] = None
            with FittedForward(model):
                return call()
        finally:
            for slots, entry in entries:
                slots[name] = entry
