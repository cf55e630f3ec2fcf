"""DTensor and FSDP2."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .tensors import create_alias


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def get_local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def create_storageless_dtensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor with `tensor`'s layout and version counter, and none of its memory."""
    alias = create_alias(tensor)
    alias._local_tensor = _EMPTY
    return alias


_EMPTY = torch.empty(0, device="cpu")


def create_dtensor_like(other: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    return type(other)(local, other._spec, requires_grad=False)  # type: ignore[call-overload]


def get_fsdp_groups(modules: Iterable[torch.nn.Module]) -> list[tuple[torch.nn.Module, list[Any]]]:
    """The modules that were given to `fully_shard`, each with its groups of weights."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    found = []
    for module in (module for module in modules if isinstance(module, kind)) if kind else ():
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        found += [(module, groups)] if any(groups) else []
    return found


def get_fsdp_gathered_parameters(group: Any) -> list[torch.Tensor]:
    """A group's full weights. They keep their identity, and their storages are emptied and refilled."""
    return [weight._unsharded_param for weight in group.fsdp_params if hasattr(weight, "_unsharded_param")]


def get_fsdp_gradients(group: Any) -> list[torch.Tensor]:
    """A group's full gradients, which accumulate while gradient reduction is disabled."""
    summed = [weight.unsharded_accumulated_grad for weight in group.fsdp_params]
    return [
        gradient
        for gradient in (*summed, *(w.grad for w in get_fsdp_gathered_parameters(group)))
        if gradient is not None
    ]


class Shards(NamedTuple):
    """The sizes in bytes of an FSDP2 parameter group."""

    weights: int  # in full
    gradients: int  # in full
    unallocated_grad_bytes: int  # the gradients that backward will allocate and retain
    reshards: bool  # after its forward


def get_fsdp_sizes(group: Any) -> Shards:
    weights = gradients = unallocated_grad_bytes = 0
    ranks = getattr(group.mesh_info, "shard_mesh_size", 1)
    for weight, policy in ((parameter.sharded_param, parameter.mp_policy) for parameter in group.fsdp_params):
        count, dtype = get_local_tensor(weight).numel(), policy.param_dtype or weight.dtype
        weights += count * ranks * dtype.itemsize
        if weight.requires_grad:
            gradients += count * ranks * (policy.reduce_dtype or dtype).itemsize
            unallocated_grad_bytes += count * weight.dtype.itemsize * (weight.grad is None)
    if not group.reduce_grads:
        unallocated_grad_bytes = 0 if get_fsdp_gradients(group) else gradients
    return Shards(weights, gradients, unallocated_grad_bytes, group.post_forward_mesh_info is not None)
