"""Moves one parameter's optimizer state between its device and the host.

Offloaded state is in `optimizer.state` as host tensors. Outside `optimizer.step()` no copy is in flight, so they can be
read, written and saved like any other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch, devices
from ..offload.dedicated import create_host_tensor
from ..sizes import KIB
from .host_state import HostState, set_compute_device
from .separable import is_parameter_sized

AllocateStorage = Callable[[int, torch.device], torch.UntypedStorage | None]

_MIN_OFFLOADED_BYTES = 4 * KIB


def wrap_state(local: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """The entry of `optimizer.state` whose data on this rank is `local`."""
    if _torch.is_dtensor(parameter):
        return _torch.create_dtensor_like(parameter, local)
    return set_compute_device(local, parameter.device)


def is_offloadable(parameter: torch.Tensor) -> bool:
    local = _torch.get_local_tensor(parameter)
    return devices.has_dedicated_memory(local.device) and local.nbytes >= _MIN_OFFLOADED_BYTES


class ParameterState:
    """The tensors of `optimizer.state[parameter]` that have the parameter's size."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> None:
        self.parameter, self.local = parameter, _torch.get_local_tensor(parameter)
        self.device = self.local.device
        self.entries: dict[str, Any] = optimizer.state.get(parameter, {})
        self.keys = [key for key, value in self.entries.items() if is_parameter_sized(value, parameter)]

    def _get_local(self, key: str) -> torch.Tensor:
        return _torch.get_local_tensor(self.entries[key])

    def count_bytes(self, *, offloaded: bool) -> int:
        return sum(local.nbytes for local in map(self._get_local, self.keys) if self._is_offloaded(local) == offloaded)

    def _is_offloaded(self, local: torch.Tensor) -> bool:
        return local.is_cpu and self.device != devices.CPU

    def offload(self, allocate_storage: AllocateStorage) -> int:
        """Returns the bytes freed on the device. A tensor with views stays, as they would no longer alias it."""
        freed_bytes = 0
        for key in self.keys if is_offloadable(self.parameter) else ():
            local = self._get_local(key)
            is_movable = type(local) is torch.Tensor and _torch.has_plain_storage(local) and not local.is_cpu
            if is_movable and not _torch.has_aliases(local):
                if (storage := allocate_storage(local.nbytes, self.device)) is None:
                    break
                freed_bytes += local.nbytes
                self._replace(key, create_host_tensor(storage, local).copy_(local))
        return freed_bytes

    def release_snapshots(self, allocate_storage: AllocateStorage) -> None:
        """Continue with a copy of each offloaded DTensor that the program holds: `cpu()` returns no copy of one."""
        for key in self.keys if _torch.is_dtensor(self.parameter) else ():
            is_held = _count_references(self.entries, key) > _SOLE_REFERENCE_COUNT
            if self._is_offloaded(local := self._get_local(key)) and (is_held or _torch.has_aliases(local)):
                storage = allocate_storage(local.nbytes, self.device)
                self._replace(
                    key, local.clone() if storage is None else create_host_tensor(storage, local).copy_(local)
                )

    def has_aliases(self) -> bool:
        return any(_torch.has_aliases(self._get_local(key)) for key in self.keys)

    def restore(self) -> None:
        for key in self.keys:
            if self._is_offloaded(local := self._get_local(key)):
                self._replace(key, local.to(self.device))

    def _replace(self, key: str, data: torch.Tensor) -> None:
        """A plain tensor keeps its identity, so that the program's references to it remain valid."""
        if not (_torch.is_dtensor(entry := self.entries[key]) or _torch.has_aliases(entry)):
            _torch.replace_data(entry, data)
            data = entry
        self.entries[key] = wrap_state(data, self.parameter)


def _count_references(entries: dict[str, Any], key: str) -> int:
    return sys.getrefcount(entries[key])


_SOLE_REFERENCE_COUNT = _count_references({"": object()}, "")


def get_parameter_states(optimizer: torch.optim.Optimizer) -> list[ParameterState]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    states = [ParameterState(optimizer, parameter) for parameter in parameters if optimizer.state.get(parameter)]
    for state in states:
        for entry in state.entries.values() if state.local.is_cpu else ():
            if isinstance(entry, HostState):  # `model.cpu()` does not move state, so it still belongs on the device
                state.device = entry.compute_device
    return states
