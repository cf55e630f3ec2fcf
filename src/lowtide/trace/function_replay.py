"""Calls a custom Function's `forward` again, on arguments and a context that resemble the original ones."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch, devices
from .arguments import ArgumentSnapshot
from .checksum import ChecksumVerifier, ErrorFactory, compute_checksum
from .values import Value

AutocastState = list[tuple[str, torch.dtype]]  # the device types for which it is enabled, and their dtypes


def get_autocast_state(used_devices: Iterable[torch.device]) -> AutocastState:
    device_types = {device.type for device in used_devices}
    return [(device_type, dtype) for device_type in device_types if (dtype := devices.get_autocast_dtype(device_type))]


@contextlib.contextmanager
def use_autocast(state: AutocastState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type, dtype in state:
            stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
        yield


class _ReplayContext(torch.autograd.function.FunctionCtx):
    """Has what the autograd node behind a real context adds to `FunctionCtx`, without any effect."""

    to_save: Any = ()
    output_grad_dtypes = dirty_tensors = non_differentiable = saved_for_forward = None  # type: ignore[assignment]
    next_functions = saved_tensors = ()
    requires_grad = True

    def __init__(self, cls: type, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls, self.needs_input_grad = cls, needs_input_grad
        self.metadata: dict[Any, Any] = {}

    def name(self) -> str:
        return f"{self._forward_cls.__name__}Backward"

    def register_hook(self, hook: Any) -> None:
        pass

    register_prehook = register_hook


class FunctionReplay:
    """Runs a Function's forward again. Returns its outputs, then what it saved."""

    def __init__(
        self,
        cls: Any,
        args: Sequence[Any],
        snapshot: ArgumentSnapshot,
        tensors: Sequence[torch.Tensor],
        autocast: AutocastState,
        verifier: ChecksumVerifier,
    ) -> None:
        """`snapshot` has captured `args`, and returned `tensors`."""
        self.cls, self._snapshot, self._verifier = cls, snapshot, verifier
        # Inputs assumed to be read-only: the index among the tensors, the value, and the error for a write.
        self.unverified: list[tuple[int, Value, ErrorFactory]] = []
        self._needs_grad = tuple([isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])
        self._autocast = autocast
        self._attributes = [(tensor.requires_grad, type(tensor), vars(tensor).copy()) for tensor in tensors]

    def __str__(self) -> str:
        return str(self.cls.__name__)

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        checks = [
            (storage := tensors[index].untyped_storage(), compute_checksum(storage), create_error)
            for index, value, create_error in self.unverified
            if _can_hide_write(value)
        ]
        results = self._run_forward(self._restore_arguments(tensors))
        for storage, before, create_error in checks:
            self._verifier.expect(before, compute_checksum(storage), create_error)
        return results

    def _restore_arguments(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Replay passes new views of the storages, but `forward` may branch on more than their contents."""
        for tensor, (requires_grad, cls, attributes) in zip(tensors, self._attributes):
            tensor.requires_grad = requires_grad
            vars(tensor).update(attributes)
            if issubclass(cls, torch.nn.Parameter):
                tensor.__class__ = cls
        return self._snapshot.restore(tensors)

    def _run_forward(self, args: Sequence[Any]) -> list[Any]:
        context = _ReplayContext(self.cls, self._needs_grad)
        with contextlib.ExitStack() as stack, torch.no_grad(), use_autocast(self._autocast):
            if self._snapshot.has_subclasses:
                stack.enter_context(_torch.enable_modes())
                stack.enter_context(_torch.disable_dispatch_modes())
            if self.cls.setup_context is torch.autograd.Function.setup_context:
                result = self.cls.forward(context, *args)
            else:
                bound = inspect.signature(self.cls.forward).bind(*args)
                bound.apply_defaults()
                result = self.cls.forward(*bound.args)
                self.cls.setup_context(context, bound.args, result)
        return [result, context.to_save]


def _can_hide_write(value: Value) -> bool:
    """Whether a second write to `value` could reach the user or autograd without failing any other checksum."""
    return value.external or (value.saves > 0 and (value.is_replay_input or value.checksum is None))
