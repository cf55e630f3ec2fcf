"""What autograd stores instead of a saved tensor, under any of lowtide's hooks."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..trace.tensors import create_version_alias
from ..trace.values import View


class _OriginalRef(weakref.ref[torch.Tensor]):
    """Finds the `SavedTensor` objects of a tensor, through `weakref.getweakrefs`."""

    __slots__ = ("node", "replaced")
    node: int  # the sequence number of the autograd node that saved it
    replaced: torch.Tensor | None


class SavedTensor:
    """Checks the version counter and follows `.data` assignments, which autograd omits under hooks."""

    __slots__ = ("__weakref__", "_original", "_version", "_version_alias")
    _version_alias: torch.Tensor  # shares the version counter

    def __init__(self, tensor: torch.Tensor) -> None:
        self._version = _torch.get_version(tensor)
        original = self._original = _OriginalRef(tensor)
        original.node, original.replaced = _torch.get_next_sequence_number() - 1, None

    def unpack(self) -> torch.Tensor:
        if (version := self._get_current_version()) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._version_alias.dtype} tensor is at version {version}; "
                f"expected version {self._version} instead."
            )
        return self._get_tensor() if self._original.replaced is None else self._original.replaced

    def _get_current_version(self) -> int:
        return _torch.get_version(self._version_alias)

    def _get_tensor(self) -> torch.Tensor:
        return self._version_alias


def on_data_assigned(tensor: torch.Tensor) -> None:
    """`tensor.data` was assigned. A node that saved it as an input sees that; its producer does not."""
    producer = None if tensor.grad_fn is None else _torch.get_sequence_number(tensor.grad_fn)
    for original in weakref.getweakrefs(tensor):
        if type(original) is _OriginalRef and original.node != producer:
            original.replaced = tensor


class UnmanagedTensor(SavedTensor):
    """A tensor that lowtide does not manage: a parameter, an input, or one with no plain storage."""

    __slots__ = ()

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._version_alias = tensor
        if tensor.grad_fn is not None:  # holding a node's own output would create a cycle that cannot be collected
            with _torch.no_dispatch() if _torch.has_plain_storage(tensor) else contextlib.nullcontext():
                self._version_alias = _torch.create_alias(tensor)

    def _get_current_version(self) -> int:
        if type(self._version_alias) is torch.Tensor:
            return _torch.get_version(self._version_alias)
        original = self._original()  # a subclass's alias may have a separate version counter
        return self._version if original is None else _torch.get_version(original)


class ManagedTensor(SavedTensor):
    """A view of a storage that may be offloaded or dropped. Create it with dispatch modes disabled."""

    __slots__ = ("_view",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._view, self._version_alias = View.from_tensor(tensor, 0), create_version_alias(tensor)

    def get_storage(self) -> torch.UntypedStorage:
        raise NotImplementedError

    def _get_tensor(self) -> torch.Tensor:
        with _torch.disable_modes():
            tensor = _torch.create_alias(self._version_alias)  # so that a write in backward counts as one
            _torch.set_data(tensor, self._view.create_tensor(self.get_storage()))
        return tensor


def can_offload(tensor: torch.Tensor) -> bool:
    return not _torch.is_parameter(tensor) and _torch.has_plain_storage(tensor)


class _ActiveHooks(threading.local):
    def __init__(self) -> None:
        self.hooks: list[torch.autograd.graph.saved_tensors_hooks] = []


_active = _ActiveHooks()


@contextlib.contextmanager
def use_pack_hook(pack: Any) -> Iterator[None]:
    """Autograd keeps the hooks with every saved tensor, so they hold the bound method `pack` weakly."""
    reference, method = weakref.ref(pack.__self__), pack.__func__  # a WeakMethod is slow to call

    def pack_hook(tensor: torch.Tensor) -> SavedTensor:
        owner = reference()
        return UnmanagedTensor(tensor) if owner is None else method(owner, tensor)

    _torch.hide_from_compiler(pack_hook)
    pair = torch.autograd.graph.saved_tensors_hooks(pack_hook, _unpack)
    with pair:
        _active.hooks.append(pair)
        try:
            yield
        finally:
            _active.hooks.pop()


@contextlib.contextmanager
def suspend_hooks() -> Iterator[None]:
    """Remove lowtide's innermost hooks temporarily, for code that allows none."""
    with contextlib.ExitStack() as stack:
        while _active.hooks and _torch.is_top_hook(_active.hooks[-1].pack_hook):
            pair = _active.hooks.pop()
            pair.__exit__()
            stack.callback(_active.hooks.append, pair)
            stack.callback(pair.__enter__)
        yield


def _unpack(saved: SavedTensor) -> torch.Tensor:
    return saved.unpack()


_torch.hide_from_compiler(_unpack)
