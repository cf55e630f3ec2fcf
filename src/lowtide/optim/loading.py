"""`load_state_dict` without a spike: torch would copy all state to the device, so it is given empty placeholders."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..offload.dedicated import create_host_tensor
from .controller import OptimizerController
from .separable import is_parameter_sized
from .state import is_offloadable, wrap_state


@contextlib.contextmanager
def loading_to_host(controller: OptimizerController) -> Iterator[None]:
    """In this context, `load_state_dict` leaves the state on the host unless all of it fits the budget."""
    withheld: list[tuple[torch.Tensor, str, torch.Tensor, bool]] = []

    def withhold_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved_ids = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state, tensors = dict(state_dict["state"]), collections.defaultdict(list)
        for index, parameter in zip(saved_ids, parameters):
            for key, value in state.get(index, {}).items() if is_offloadable(parameter) else ():
                if is_parameter_sized(value, parameter) and _is_loadable(value, parameter):
                    tensors[parameter.device].append((index, parameter, key, value))
        for device, entries in tensors.items():
            nbytes = sum(_torch.get_local_tensor(parameter).nbytes for _, parameter, _, _ in entries)
            for index, parameter, key, value in entries if controller.get_spare_bytes(device, nbytes) < nbytes else ():
                withheld.append((parameter, key, value, optimizer.state.get(parameter, {}).get(key) is value))
                state[index] = state[index] | {key: torch.empty(0, dtype=value.dtype, device=device)}
        return state_dict | {"state": state}

    def insert_state(optimizer: torch.optim.Optimizer) -> None:
        allocate_storage = next(iter(controller.planners)).offload_manager.allocate_storage
        for parameter, key, value, is_own in withheld:
            local, dtype = _torch.get_local_tensor(value), optimizer.state[parameter][key].dtype  # as torch cast it
            if is_own and local.dtype == dtype:  # as after an in-place load
                optimizer.state[parameter][key] = value
                continue
            like = torch.empty_like(local, dtype=dtype, device="meta")
            storage = allocate_storage(like.nbytes, parameter.device)
            target = (
                torch.empty_like(like, device=parameter.device)
                if storage is None
                else create_host_tensor(storage, like)
            )
            optimizer.state[parameter][key] = wrap_state(target.copy_(local.detach()), parameter)

    optimizer, controller.unchecked_count, controller.has_unpinned_state = controller.optimizer, 0, True
    with (
        optimizer.register_load_state_dict_pre_hook(withhold_state),
        optimizer.register_load_state_dict_post_hook(insert_state, prepend=True),
    ):
        yield


def _is_loadable(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Whether `value` is on the host, and sharded as `parameter` is."""
    local, placements = _torch.get_local_tensor(value), getattr(value, "placements", None)
    return local.is_cpu and _torch.has_plain_storage(local) and placements == getattr(parameter, "placements", None)
