"""Runs a step that fits its budget in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .. import _torch, devices
from ..memory.meter import AllocatorMeter
from ..offload.manager import OffloadManager
from ..profiling.cache import ProfileCache
from .backward_graph import manage_backward_graph
from .context import StepCompletion, StepHistory
from .growth import GrowthGuard
from .memory_check import MemoryCheck
from .outputs import BackwardStartHook, find_outputs, track_outputs
from .step_registry import ActiveStep, StepPhase


class StepMonitor(Protocol):
    """Observes a step's memory. `BudgetEnforcer` counts all of it, and `PeakMonitor` reads only the peak."""

    active_step: ActiveStep

    def run_forward(self, call: Callable[[], Any]) -> Any: ...
    def start_backward(self, gradients: Sequence[torch.Tensor | None]) -> None: ...
    def end_backward(self) -> None: ...


class UnrecordedExecutor:
    """`monitor` is None within a `RevalidationInterval`. The autograd nodes of the step's outputs own the executor."""

    def __init__(
        self,
        profile_cache: ProfileCache,
        offload_manager: OffloadManager,
        monitor: StepMonitor | None,
        guard: GrowthGuard,
    ) -> None:
        self._profile_cache, self._offload_manager, self._monitor = profile_cache, offload_manager, monitor
        self._guards, self._headroom = [guard], guard.headroom

    def run(self, call: Callable[[], Any]) -> Any:
        call = functools.partial(self._guards.pop().run, call)  # it refers to the inputs, which the graph must not
        try:
            return self._run_monitored(self._monitor, call) if self._monitor else call()
        except RuntimeError as error:
            self._profile_cache.requires_recording |= devices.is_out_of_memory(error)
            raise

    def _run_monitored(self, monitor: StepMonitor, call: Callable[[], Any]) -> Any:
        def run_forward() -> tuple[Any, list[torch.Tensor]]:
            first_node = _torch.get_next_sequence_number()
            result = call()
            track_outputs(outputs := find_outputs(result, (), first_node))
            return result, outputs

        result, outputs = monitor.run_forward(run_forward)
        for output in outputs:
            BackwardStartHook(output, self._on_output_gradient)
        return result

    def _on_output_gradient(self, gradients: Sequence[torch.Tensor | None]) -> None:
        if (monitor := self._monitor) and monitor.active_step.phase < StepPhase.BACKWARD:
            monitor.start_backward(gradients)
            _torch.queue_callback(monitor.end_backward)
        manage_backward_graph(self._profile_cache, self._offload_manager, self._headroom)


class PeakMonitor:
    """For a step that reuses `memory_check`, with inputs that are `growth` times as large."""

    def __init__(
        self,
        owner: object,
        history: StepHistory,
        memory_check: MemoryCheck,
        growth: float,
        is_strict: bool,
        on_complete: Callable[[StepCompletion], None],
    ) -> None:
        self._history, self._memory_check, self._on_complete = history, memory_check, on_complete
        self.active_step = step = ActiveStep(owner, list(memory_check.result.profile.devices))
        step.untracked_bytes = [int(nbytes * max(growth, 1)) for nbytes in memory_check.held_bytes]
        measured = step.devices if is_strict else ()
        self._meters = [AllocatorMeter(d, stats) for d in measured if (stats := devices.get_allocator_counters(d))]
        self._peak_bytes = dict.fromkeys(step.devices, 0)

    def run_forward(self, call: Callable[[], Any]) -> Any:
        result = call()
        self.active_step.end_forward()
        return result

    def start_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        self.active_step.start_backward()
        self._history.later_forward_counts.append(self.active_step.later_forward_count)
        self._update_peaks()

    def end_backward(self) -> None:
        self.active_step.end_backward()
        self._update_peaks()
        peaks = zip(self._peak_bytes.items(), self._memory_check.budgets) if self.active_step.owns_peak else ()
        excess_bytes = {device: peak - budget for (device, peak), budget in peaks if peak > budget}
        self._on_complete(StepCompletion(self._memory_check.result, excess_bytes))

    def _update_peaks(self) -> None:
        for meter in self._meters:
            peak = meter.stats.current + meter.take_sample().observed_peak
            self._peak_bytes[meter.device] = max(self._peak_bytes[meter.device], peak)
