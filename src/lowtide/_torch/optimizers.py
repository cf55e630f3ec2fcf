"""The internals of `torch.optim.Optimizer`."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .tensors import _use_count, set_data

no_subclass_functions = torch._C.DisableTorchFunctionSubclass
_HOOK_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def get_unhooked_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any] | None:
    """The function that `step` calls between its hooks. None unless torch defines it and the methods that it calls."""
    wrapper: Any = inspect.unwrap(type(optimizer).step, stop=lambda function: function.__code__ is _HOOK_WRAPPER_CODE)
    step = getattr(wrapper, "__wrapped__", None)
    is_original = step and inspect.unwrap(step).__globals__["__name__"].startswith("torch.optim.")
    return step if is_original and "_init_group" not in vars(optimizer) else None


def create_optimizer_view(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """`optimizer` with other groups and no state. It has all other attributes, such as those that `GradScaler` sets."""
    view = object.__new__(type(optimizer))
    vars(view).update(vars(optimizer), param_groups=groups, state=collections.defaultdict(dict))
    return view


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that did not call `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def move_hook_to_end(handle: RemovableHandle) -> None:
    hooks: Any = handle.hooks_dict_ref()
    hooks.move_to_end(handle.id)


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return _use_count(storage._cdata) > 2


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, also between the devices for which torch rejects that. `data` must not be used again."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        set_data(tensor, data)
    else:
        torch._C._swap_tensor_impl(tensor, data.requires_grad_(tensor.requires_grad))
