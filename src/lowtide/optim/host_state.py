"""The type of offloaded entries of `optimizer.state`, which programs read and edit as if they were on the device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch, devices
from ..trace.operator_info import OPERATOR_INFOS, get_operator_info

# These run no operator, and are called too often to enter a dispatch mode for.
_METADATA = frozenset(("__get__", "dim", "element_size", "is_contiguous", "numel", "size", "stride", "untyped_storage"))
_TRANSFERS = frozenset(("copy", "_local_scalar_dense", "_pin_memory"))


class HostState(torch.Tensor):
    """A host tensor that would be on `compute_device` without lowtide, or a view of one.

    Operators run on that device: the CPU's kernels round differently, and use another random generator.
    Its pickles and deep copies are plain tensors.
    """

    compute_device: torch.device

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _torch.no_subclass_functions(), contextlib.ExitStack() as stack:
            is_metadata = getattr(func, "__name__", None) in _METADATA
            if is_metadata and not isinstance(result := func(*args, **(kwargs or {})), torch.Tensor):
                return result
            tensors = _torch.find_tensors((args, kwargs), objects=False)
            mode = _DeviceExecution([tensor for tensor in tensors if type(tensor) is HostState])
            if _torch.can_hook_saved_tensors() and any(tensor.requires_grad for tensor in tensors):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(mode.pack_tensor, lambda tensor: tensor))
            with mode:
                result = func(*args, **(kwargs or {}))
            for tensor in result if isinstance(result, tuple) else (result,):
                if type(tensor) is torch.Tensor and (device := mode.get_compute_device(tensor)):
                    set_compute_device(tensor, device)
            return result

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Programs take snapshots with `to("cpu")`, which must not return memory that later steps overwrite."""
        result = super().to(*args, **kwargs)
        has_device = any(isinstance(value, str | torch.device | torch.Tensor) for value in (*args, *kwargs.values()))
        return super().to(devices.CPU, copy=True) if result is self and has_device else result

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.to(devices.CPU, *args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with _torch.no_subclass_functions():
            _torch.replace_data(self, value.detach())
            set_compute_device(self, self.compute_device)

    def __format__(self, format_spec: str) -> str:
        return format(set_compute_device(self.detach(), devices.CPU), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return set_compute_device(self.detach(), devices.CPU).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(set_compute_device(self.detach(), devices.CPU), memo)


def set_compute_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Make `tensor` a `HostState` in place, or a plain tensor if it is on `device`."""
    if tensor.is_cpu and device != devices.CPU:
        tensor.__class__, vars(tensor)["compute_device"] = HostState, device
    else:
        tensor.__class__ = torch.Tensor
        vars(tensor).pop("compute_device", None)
    return tensor


class _DeviceExecution(_torch.DispatchMode):
    """Runs each operator that computes on `states` on temporary device copies, and copies what it writes back."""

    def __init__(self, states: Sequence[HostState]) -> None:
        super().__init__()
        self._devices = {state.untyped_storage().data_ptr(): state.compute_device for state in states if state.numel()}

    def get_compute_device(self, tensor: torch.Tensor) -> torch.device | None:
        """None unless `tensor` aliases one of the states."""
        return self._devices.get(tensor.untyped_storage().data_ptr()) if _is_host_tensor(tensor) else None

    def pack_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Backward calls no `__torch_function__`, so it needs a device copy."""
        return tensor.detach().to(self.get_compute_device(tensor) or tensor.device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OPERATOR_INFOS.get(id(func)) or get_operator_info(func), kwargs or {}
        tensors = _torch.find_tensors((args, kwargs), objects=False)
        device = next(filter(None, map(self.get_compute_device, tensors)), None)
        if device and info.view and torch.is_inference_mode_enabled():  # `to` and `reshape` arrive here, and may copy
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if device is None or info.view or info.foreign or info.name in _TRANSFERS or kwargs.get("device") is not None:
            return func(*args, **kwargs)
        # Other host operands were created with `device=state.device`. Kernels take scalar ones from the host.
        operands = {id(t): t for t in tensors if _is_host_tensor(t) and (t.dim() or self.get_compute_device(t))}
        copies = {key: tensor.to(device) for key, tensor in operands.items()}
        device_args, device_kwargs = _torch.map_instances(torch.Tensor, lambda t: copies.get(id(t), t), (args, kwargs))
        result = func(*device_args, **device_kwargs)
        written = [args[index] if index < len(args) else kwargs.get(name) for index, name in info.writes]
        originals = {id(copies[id(t)]): t.copy_(copies[id(t)]) for t in _torch.find_tensors(written) if id(t) in copies}
        return _torch.map_instances(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _is_host_tensor(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and _torch.has_plain_storage(tensor)
