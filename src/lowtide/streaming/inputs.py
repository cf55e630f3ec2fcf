"""Gives a call device copies of its host inputs, and applies what it writes to them to the caller's objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..trace.checksum import checksums_differ, compute_checksum
from ..trace.values import Checksum, View
from .placement import get_children, map_tensors, set_child
from .weights import write_to_host

_MISSING = object()


@contextlib.contextmanager
def move_inputs(inputs: Any, device: torch.device) -> Iterator[Any]:
    """Yields `inputs` with its host tensors on `device`. Containers that hold one are shallow copies."""
    visited: dict[int, tuple[Any, Any]] = {}
    moved = map_tensors(inputs, lambda item: item.to(device) if getattr(item, "is_cpu", True) else item, visited)
    pairs = [(original, copy) for original, copy in visited.values() if copy is not original]
    tensors = [_TensorInput(*pair) for pair in pairs if torch.is_tensor(pair[1]) and _torch.has_plain_storage(pair[1])]
    containers = [(*pair, children) for pair in pairs if (children := get_children(pair[1])) is not None]
    try:
        yield moved
    finally:
        for tensor in tensors:
            tensor.write_back()
        originals = {id(copy): original for original, copy in pairs}
        for original, copy, children in containers:
            _apply_changes(original, children, get_children(copy) or {}, originals)


class _TensorInput:
    def __init__(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        self._original, self._copy = original, copy
        self._node, self._view, self._checksum = copy.grad_fn, View.from_tensor(copy, 0), self._compute_checksum()

    def _compute_checksum(self) -> Checksum:
        """Writes through `.data`, and writes in inference mode, increment no version counter."""
        with _torch.disable_modes():
            return compute_checksum(self._copy.untyped_storage())

    def write_back(self) -> None:
        original, copy = self._original, self._copy
        is_reshaped = View.from_tensor(copy, 0) != self._view
        if copy.grad_fn is not self._node and not is_reshaped and not (original.is_leaf and original.requires_grad):
            original.copy_(copy)  # autograd recorded the write, so gradients must flow through the original too
        elif is_reshaped or checksums_differ(self._checksum, self._compute_checksum()):
            write_to_host(original, copy)


def _apply_changes(container: Any, before: dict[Any, Any], after: dict[Any, Any], originals: dict[int, Any]) -> None:
    """`before` and `after` are the children of `container`'s copy. `originals` maps the id of a copy to its source."""
    changed = {key: child for key, child in after.items() if before.get(key, _MISSING) is not child}
    removed = before.keys() - after.keys()
    if isinstance(container, list):
        if changed or removed:
            container[:] = [originals.get(id(child), child) for child in after.values()]
        return
    for key in removed:
        del (container if hasattr(container, "__delitem__") else vars(container))[key]
    for key, child in changed.items():
        set_child(container, key, originals.get(id(child), child))
