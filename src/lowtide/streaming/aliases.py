"""Keeps a host tensor equal to a device copy of it that outlives the call.

A model may cache a view of a weight, return a weight, or keep a buffer on a Function's `ctx`. On the device these
would share the tensor's memory. Here a change to either side is copied to the other before each call, and before and
after each backward and optimizer step. Checksums detect changes, because many writes increment no version counter.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch

from .. import _torch
from ..errors import LowtideError
from ..trace.checksum import checksums_differ, compute_checksum
from ..trace.values import Checksum, View
from .weights import compute_bytes_checksum, get_bytes, to_dense_layout, write_to_host


class _Alias:
    """Does not keep the device memory alive."""

    def __init__(self, name: str, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self._host_storage, self._host_view = _torch.StorageRef(tensor.untyped_storage()), View.from_tensor(tensor, 0)
        self._copy, self._view = weakref.ref(copy), View.from_tensor(copy, 0)
        self._storage = _torch.StorageRef(copy.untyped_storage())
        self._checksums: tuple[Checksum, Checksum] | None = None  # host and device, when they were last equal

    def get_copy(self) -> torch.Tensor | None:
        """None if no tensor uses the device memory, or if `tensor.data` was assigned, which ends any aliasing."""
        if self._host_storage() is not self.tensor.untyped_storage() or self._host_view != View.from_tensor(
            self.tensor, 0
        ):
            return None
        if (copy := self._copy()) is not None:
            return copy
        storage = self._storage()
        return self._view.create_tensor(storage) if storage is not None and _torch.is_shared(storage) else None

    def synchronize(self, copy: torch.Tensor) -> None:
        """The first call only records the checksums."""
        previous, self._checksums = self._checksums, self._compute_checksums(copy)
        host_changed, device_changed = map(checksums_differ, previous, self._checksums) if previous else (False, False)
        if host_changed and device_changed:
            raise LowtideError(
                f"{self.name} was modified in place both on the host and through a view on {copy.device} that was "
                "kept from an earlier call, and the order of the writes is unknown. Between calls of a streamed "
                f"model, write only to {self.name} itself."
            )
        if host_changed:
            _torch.get_data(copy).copy_(_torch.get_data(self.tensor))
        elif device_changed:
            write_to_host(self.tensor, copy)
        else:
            return
        self._checksums = self._compute_checksums(copy)

    def _compute_checksums(self, copy: torch.Tensor) -> tuple[Checksum, Checksum]:
        return compute_bytes_checksum(get_bytes(to_dense_layout(self.tensor))), compute_checksum(copy.untyped_storage())


class DeviceAliases:
    """The aliases of one model's weights and buffers, by the id of the host tensor."""

    def __init__(self) -> None:
        self._aliases: dict[int, _Alias] = {}
        self._added: dict[int, _Alias] = {}  # during the current call
        self._remove_hooks: weakref.finalize[Any, Any] | None = None

    def pop_copy(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The device copy that a call must use for `tensor`, if any. The call passes it to `add` when it ends."""
        if (alias := self._aliases.pop(id(tensor), None)) is None:
            return None
        with _torch.disable_modes(), torch.inference_mode(False):
            return alias.get_copy()

    def add(self, name: str, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        """`tensor` and `copy` must have equal values."""
        if _torch.has_plain_storage(tensor) and _torch.has_plain_storage(copy):
            with _torch.disable_modes():
                self._added[id(tensor)] = _Alias(name, tensor, copy)

    def end_call(self) -> None:
        """Call this once the call has released its own references, so that only surviving copies are checksummed."""
        added, self._added = self._added, {}
        self._aliases |= _synchronize_live(added)
        if self._aliases and self._remove_hooks is None:
            hook, handles = functools.partial(_on_optimizer_step, weakref.ref(self)), contextlib.ExitStack()
            for before in (True, False):
                handles.enter_context(_torch.on_optimizer_step(hook, before))
            self._remove_hooks = weakref.finalize(self, handles.close)

    def synchronize(self) -> None:
        self._aliases = _synchronize_live(self._aliases)

    def close(self) -> None:
        self._aliases.clear()
        if self._remove_hooks:
            self._remove_hooks()
        self._remove_hooks = None


def _synchronize_live(aliases: dict[int, _Alias]) -> dict[int, _Alias]:
    """Returns the aliases that are still in use."""
    live = {}
    with _torch.disable_modes(), torch.inference_mode(False), torch.no_grad():
        for key, alias in aliases.items():
            if (copy := alias.get_copy()) is not None:
                alias.synchronize(copy)
                live[key] = alias
    return live


def _on_optimizer_step(reference: weakref.ref[DeviceAliases], *_: Any) -> None:
    if aliases := reference():
        aliases.synchronize()


_torch.hide_from_compiler(_on_optimizer_step)
