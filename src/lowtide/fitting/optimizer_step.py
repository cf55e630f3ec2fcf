"""Measures the peak of `optimizer.step()` for the report."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..memory.meter import MemoryMeter, create_meter
from ..patches import Patch
from ..weakset import ThreadSafeWeakSet
from .model_memory import inspect_memory

_MEASURED_STEP_COUNT = 2  # the first allocates the optimizer's state, and the second is like all later ones
_MAX_STEP_COUNT = 100  # of any optimizer: none updates a frozen model
_MONITORS: ThreadSafeWeakSet[OptimizerStepMonitor] = ThreadSafeWeakSet()


class OptimizerStepMonitor:
    def __init__(self, model: torch.nn.Module) -> None:
        self.peaks: dict[torch.device, int] = {}  # for the devices on which one was measured
        self._model, self._measured_count, self._step_count = weakref.ref(model), 0, 0
        self._start_bytes: dict[MemoryMeter, int] = {}
        _MONITORS.add(self)

    def start_step(self, optimizer: torch.optim.Optimizer) -> None:
        updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if (model := self._model()) is not None and any(id(parameter) in updated for parameter in model.parameters()):
            model_memory, _ = inspect_memory(list(model.modules()), [])
            meters = map(create_meter, model_memory.devices)
            self._start_bytes = {m: m.get_allocated_bytes(model_memory.estimate_allocated_bytes) for m in meters}
            for meter in self._start_bytes:
                meter.start(is_profiling=True)

    def end_step(self) -> None:
        start_bytes, self._start_bytes = self._start_bytes, {}
        for meter, start in start_bytes.items():
            if sample := meter.take_sample():
                self.peaks[meter.device] = max(self.peaks.get(meter.device, 0), start + sample.observed_peak)
            meter.stop()
        self._measured_count += bool(start_bytes)
        self._step_count += 1
        if self._measured_count >= _MEASURED_STEP_COUNT or self._step_count >= _MAX_STEP_COUNT:
            _MONITORS.discard(self)


@Patch
def measuring_optimizer_steps() -> Iterator[None]:
    def start_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for monitor in () if torch.compiler.is_compiling() else _MONITORS:
            monitor.start_step(optimizer)

    def end_step(*_: Any) -> None:
        for monitor in () if torch.compiler.is_compiling() else _MONITORS:
            monitor.end_step()

    with _torch.on_optimizer_step(start_step, before=True), _torch.on_optimizer_step(end_step):
        yield
