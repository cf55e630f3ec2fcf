"""The steps of all fitted models that are between their forward and the end of their backward. They share devices."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from ..errors import BudgetError
from ..memory.step import StepMemoryTracker
from ..memory.tracker import STORAGE_TRACKER
from ..planner.graph import Bytes
from ..weakset import ThreadSafeWeakSet

_ACTIVE_STEPS: ThreadSafeWeakSet[ActiveStep] = ThreadSafeWeakSet()


class StepPhase(enum.IntEnum):
    FORWARD = enum.auto()
    LOSS = enum.auto()  # the forward has returned, and the caller's code runs
    BACKWARD = enum.auto()  # the first backward pass
    DONE = enum.auto()  # later passes over a retained graph do not change the phase


class StepListener(Protocol):
    """The requests that a recorded step accepts from other steps."""

    def on_later_forward(self) -> None:
        """Another forward starts on the same devices."""

    def on_later_backward(self, allocated_bytes: Bytes) -> None:
        """The backward of the model's next forward starts first, and will leave `allocated_bytes` on the devices."""

    def evict_until(self, device: torch.device, target_bytes: int) -> None:
        """Evict values, if possible, until `STORAGE_TRACKER` counts at most `target_bytes` on `device`."""


class ActiveStep:
    """A step's phase and its relation to other steps. Create it as the forward starts.

    `owner` identifies the fitted model. The executor owns this object, so the listener is a weak reference.
    """

    def __init__(self, owner: object, device_list: Sequence[torch.device]) -> None:
        self._owner, self.devices, self.phase = owner, device_list, StepPhase.FORWARD
        self.get_listener: Callable[[], StepListener | None] = lambda: None
        self.memory_tracker: StepMemoryTracker | None = None
        #: By device, what it holds for backward that `STORAGE_TRACKER` does not count; and the same for its loss.
        self.untracked_bytes, self.loss_bytes = [0] * len(device_list), 0
        #: By device, the size of its outputs.
        self.output_bytes: Bytes | int = 0
        self.later_forward_count = 0  # forwards that started between this step's forward and its backward
        self.is_exclusive = True  # no other step has run since this step's forward
        self._overlaps_other_model = False
        #: The step of the same model whose forward directly preceded this one's.
        self._get_previous: Callable[[], ActiveStep | None] = lambda: None
        self.pending_step_count = 0  # earlier steps whose first backward had not ended
        for other in _ACTIVE_STEPS:
            if other.devices == device_list:
                other._on_later_forward(owner)
                self.pending_step_count += other.phase is not StepPhase.DONE
                if other.later_forward_count == 1 and other._owner is owner:
                    self._get_previous = weakref.ref(other)

    def _on_later_forward(self, owner: object) -> None:
        self.later_forward_count += 1
        self.is_exclusive = False
        self._overlaps_other_model |= self._owner is not owner
        if self.memory_tracker:
            self.loss_bytes += self.memory_tracker.interrupt()
        if listener := self.get_listener():
            listener.on_later_forward()

    def end_forward(self) -> None:
        self.phase = StepPhase.LOSS
        self.register()

    def start_backward(self) -> None:
        self.phase = StepPhase.BACKWARD
        for other in _ACTIVE_STEPS:
            other.is_exclusive &= other is self
            other._overlaps_other_model |= other._owner is not self._owner

    def notify_previous_step(self, allocated_bytes: Bytes) -> None:
        """This step's backward will leave `allocated_bytes`. If the previous step cannot fit then, both are aborted."""
        if (previous := self._get_previous()) and (listener := previous.get_listener()):
            try:
                listener.on_later_backward(allocated_bytes)
            except BudgetError:
                self.unregister()
                previous.unregister()
                raise

    def end_backward(self) -> None:
        self.phase = StepPhase.DONE
        self.unregister()

    def register(self) -> None:
        _ACTIVE_STEPS.add(self)

    def unregister(self) -> None:
        _ACTIVE_STEPS.discard(self)

    @property
    def is_last_call(self) -> bool:
        """Whether it is the latest of several calls of one model that wait for their backward."""
        previous = self._get_previous()
        return self.is_exclusive and previous is not None and previous.phase is StepPhase.LOSS

    @property
    def owns_peak(self) -> bool:
        """Whether the measured peak is attributable to it. Of several forwards of one model, the first measures all."""
        return self.is_exclusive or not (self.pending_step_count or self._overlaps_other_model)

    def evict_from_other_steps(self, device: torch.device, target_bytes: int) -> None:
        """Those steps plan again when their backward starts."""
        start_bytes = STORAGE_TRACKER[device].live
        for other in _ACTIVE_STEPS:
            if other is not self and (listener := other.get_listener()):
                listener.evict_until(device, target_bytes)
        if self.memory_tracker and self.phase is StepPhase.FORWARD:
            self.memory_tracker.discount_freed_bytes(device, start_bytes - STORAGE_TRACKER[device].live)

    def get_pending_steps(self) -> list[ActiveStep]:
        """The other steps on the same devices whose backward has not started."""
        steps = (other for other in _ACTIVE_STEPS if other is not self and other.devices == self.devices)
        return [other for other in steps if other.phase is StepPhase.LOSS]


def has_active_steps() -> bool:
    return any(_ACTIVE_STEPS)


def get_untracked_bytes(device: torch.device) -> int:
    steps = (step for step in _ACTIVE_STEPS if device in step.devices)
    return sum(step.untracked_bytes[step.devices.index(device)] + step.loss_bytes for step in steps)
