"""Which optimizers give the same bits when they update a few parameters, or a part of one, at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _torch
from ..offload.dedicated import get_dense_strides

Group = Mapping[str, Any]

#: By class name, the number of state tensors that have a parameter's size.
_ELEMENTWISE: dict[str, Callable[[Group], int]] = {
    "Adadelta": lambda group: 2,
    "Adagrad": lambda group: 1,
    "Adam": lambda group: 2 + group["amsgrad"],
    "Adamax": lambda group: 2,
    "AdamW": lambda group: 2 + group["amsgrad"],
    "ASGD": lambda group: 1,
    "NAdam": lambda group: 2,
    "RAdam": lambda group: 2,
    "RMSprop": lambda group: 1 + (group["momentum"] > 0) + group["centered"],
    "Rprop": lambda group: 2,
    "SGD": lambda group: int(group["momentum"] != 0),
}
_SEPARABLE = _ELEMENTWISE | {"Adafactor": lambda group: 0, "Muon": lambda group: 1, "SparseAdam": lambda group: 2}
_FOREACH_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass could compute anything, so only torch's own classes qualify."""
    name = type(optimizer).__name__
    return name in _SEPARABLE and type(optimizer) is getattr(torch.optim, name, None)


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__name__ in _ELEMENTWISE


def count_state_tensors(optimizer: torch.optim.Optimizer, group: Group) -> int:
    """For each parameter in `group`. `optimizer` must be separable."""
    return _SEPARABLE[type(optimizer).__name__](group)


def has_device_counters(optimizer: torch.optim.Optimizer, group: Group) -> bool:
    """Whether the optimizer keeps scalars such as "step" on each parameter's device, rather than on the host."""
    return bool(group.get("fused")) or type(optimizer) is torch.optim.ASGD


def is_parameter_sized(value: object, parameter: torch.Tensor) -> bool:
    """False for counters such as "step", which stay where the optimizer put them."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape


def find_optimizer_restriction(optimizer: torch.optim.Optimizer) -> str | None:
    """Why no step of `optimizer` may be divided."""
    if not (is_separable(optimizer) and _torch.get_unhooked_step(optimizer)):
        return "it is not known to update each parameter independently"
    for option in ("capturable", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            return f"it has {option}=True"
    return None


def find_step_restriction(optimizer: torch.optim.Optimizer) -> str | None:
    """Why the next step may not be divided.

    torch selects one implementation for a whole group, and they round differently. So a parameter that would select
    another than its group's other parameters must stay with them.
    """
    addresses = set()
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if len({parameter.device.type for parameter in parameters}) > 1:
            return "one of its groups has parameters on several types of device"
        if group.get("dampening") and len({bool(optimizer.state.get(parameter)) for parameter in parameters}) > 1:
            return "only some parameters of a group with dampening have a momentum buffer"
        for parameter in parameters:
            if not _has_regular_layout(optimizer, group, parameter):
                return f"a parameter of shape {list(parameter.shape)} has an unusual type, layout, gradient or state"
            local = _torch.get_local_tensor(parameter)
            if (address := (local.device, local.data_ptr())) in addresses and local.numel():
                return "it has a parameter twice"
            addresses.add(address)
    return None


def _has_regular_layout(optimizer: torch.optim.Optimizer, group: Group, parameter: torch.Tensor) -> bool:
    local = _torch.get_local_tensor(parameter)
    if type(local) not in _FOREACH_TYPES or not _torch.has_plain_storage(local):
        return False
    is_sharded = local is not parameter
    if is_sharded and not (is_elementwise(optimizer) and parameter.dim()):  # its update may communicate
        return False
    if not is_elementwise(optimizer) and not group.get("foreach"):
        return True
    operands: list[Any] = [
        value for value in optimizer.state.get(parameter, {}).values() if is_parameter_sized(value, parameter)
    ]
    operands.append(parameter.grad)
    for tensor in operands:
        if getattr(tensor, "placements", None) != getattr(parameter, "placements", None):
            return False
        other = _torch.get_local_tensor(tensor)
        if not _torch.has_plain_storage(other) or (other.dtype, other.shape) != (local.dtype, local.shape):
            return False
        if not (other.is_contiguous() and local.is_contiguous()) and other.stride() != get_dense_strides(local):
            return False
    return local.is_contiguous() or local.stride() == get_dense_strides(local)
