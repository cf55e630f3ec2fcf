"""Keeps a forward without gradients within the budget. It saves no tensors, so only tiling can lower its peak."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch, devices
from ..switch import is_capturing
from ..tiling.tiler import MIN_DEFERRED_BYTES, Tiler
from .budget import Budget
from .model_memory import inspect_memory
from .result import StepResult
from .tiling import MIN_BUDGET_DIVISOR, log_first_tiling


class _AvailableBytes(Mapping[torch.device, int]):
    """Reads the allocator at each lookup, since a key-value cache or autocast's casts grow during the forward."""

    def __init__(self, budget: Budget, known_bytes: Mapping[torch.device, int], last_result: StepResult | None) -> None:
        """`known_bytes` are the model's tensors, for devices without allocator statistics."""
        self._known_bytes = known_bytes
        allocated = {device: self._get_allocated_bytes(device) for device in known_bytes}
        self._limits = {device: budget.get_bytes(device, nbytes) for device, nbytes in allocated.items()}
        if budget.form == "min":  # evaluation may use as much as training did
            training_peaks = dict(zip(last_result.profile.devices, last_result.predicted)) if last_result else {}
            self._limits = {
                d: max(int(training_peaks.get(d, 0)), n + n // MIN_BUDGET_DIVISOR) for d, n in allocated.items()
            }

    def _get_allocated_bytes(self, device: torch.device) -> int:
        stats = devices.get_allocator_counters(device)
        return stats.current if stats else self._known_bytes[device]

    def __getitem__(self, device: torch.device) -> int:
        return max(self._limits[device] - self._get_allocated_bytes(device), 0)

    def __contains__(self, device: object) -> bool:
        return device in self._limits

    def __iter__(self) -> Iterator[torch.device]:
        return iter(self._limits)

    def __len__(self) -> int:
        return len(self._limits)


class _Observation(NamedTuple):
    """A forward that ran under a tiler."""

    key: object
    input_sizes: list[int]
    chain_bytes: int  # an upper bound on what any of its row-wise chains needs untiled
    known_bytes: dict[torch.device, int]


class Evaluator:
    """A tiler doubles the host time of each call, so a forward like the last observed one runs without if it fits."""

    def __init__(self) -> None:
        self._observation: _Observation | None = None

    def run(
        self,
        module: torch.nn.Module,
        call: Callable[[], Any],
        arguments: Sequence[Any],
        budget: Budget,
        last_result: StepResult | None,
    ) -> Any:
        is_nested = any(isinstance(mode, Tiler) for mode in _torch.get_function_modes())
        if is_nested or is_capturing() or not _torch.can_defer_calls():
            return call()
        inputs = _torch.find_tensors(arguments)
        # An integer such as `logits_to_keep` can change the row count.
        key = len(inputs), tuple([argument if isinstance(argument, int) else type(argument) for argument in arguments])
        input_sizes = [tensor.numel() for tensor in inputs]
        if (observation := self._observation) and observation.key == key:
            growth = max((new / max(old, 1) for new, old in zip(input_sizes, observation.input_sizes)), default=1)
            chain_bytes = observation.chain_bytes * growth if growth <= 2 else math.inf
            if chain_bytes < MIN_DEFERRED_BYTES:
                return call()
            if 2 * chain_bytes <= min(_AvailableBytes(budget, observation.known_bytes, last_result).values()):
                return call()
        modules = _torch.get_all_modules(module)
        model_memory, engine = inspect_memory(modules, inputs)
        if not engine.tiles:
            return call()
        known_bytes = {device: model_memory.estimate_allocated_bytes(device) for device in model_memory.devices}
        available_bytes = _AvailableBytes(budget, known_bytes, last_result)
        tiler = Tiler(
            available_bytes,
            dict.fromkeys(known_bytes, 0),
            model_memory.weight_storage_ids,
            {id(submodule): name for name, submodule in module.named_modules()},
            is_strict=budget.form != "min",
        )
        tiler.on_tiled = functools.partial(log_first_tiling, weakref.ref(module))
        result = tiler.run(call, modules=modules)
        self._observation = _Observation(key, input_sizes, tiler.max_chain_bytes, known_bytes)
        return result
