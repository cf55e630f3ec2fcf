"""Builds the node of a view or an indexing call, which selects rows and columns of its parent."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch

from .. import _torch, devices
from ..trace.tensors import flatten
from .leaves import Leaf, Rows
from .nodes import Call, Node
from .probe import NotRowWise

Tensor = torch.Tensor
_RESHAPES = frozenset(("view", "reshape", "flatten", "unflatten", "contiguous", "detach", "data"))
_SELECTIONS = frozenset(
    "__getitem__ narrow select transpose permute swapaxes movedim t T mT squeeze unsqueeze unbind chunk split".split()
)
NAMES = _RESHAPES | _SELECTIONS


def create_view_nodes(call: Call, name: str) -> Node | tuple[Node, ...]:
    parent = call.args[0] if call.args else None
    if not isinstance(parent, Node) or any(isinstance(arg, Node) for arg in call.get_operands()[1:]):
        raise NotRowWise
    try:
        if flatten(call.get_operands()[1:]):
            return _create_index_node(call, parent, name)
        with _torch.disable_modes():
            return (
                _create_reshape_node(call, parent, name) if name in _RESHAPES else _create_selection_nodes(call, parent)
            )
    except (RuntimeError, IndexError, TypeError, ValueError) as error:  # the real call raises the right error
        raise NotRowWise from error


def _apply_call(call: Call, tensor: Tensor) -> Any:
    return call.func(tensor, *call.args[1:], **call.kwargs)


def _create_reshape_node(call: Call, parent: Node, name: str) -> Node:
    meta = _apply_call(call, parent.meta)
    if meta is parent.meta:
        return parent
    same = meta.shape == parent.meta.shape
    columns_last = parent.axis == parent.meta.dim() - 1 and meta.dim() > 1 and meta.shape[-1] == parent.width
    if meta.dtype != parent.meta.dtype or not (same or columns_last):
        raise NotRowWise
    call.grad &= name not in ("detach", "data")
    return _create_node(call, parent, meta, parent.axis if same else meta.dim() - 1, None, slice(None))


def _create_selection_nodes(call: Call, parent: Node) -> Node | tuple[Node, ...]:
    """Run the call on two expanded index tensors, which hold each element's row index and column index."""
    assert parent.axis is not None
    shape = parent.meta.shape
    rows = _arange(parent.row_count).view(parent.leading_shape).unsqueeze(parent.axis).expand(shape)
    columns = _arange(parent.width).expand(*parent.leading_shape, -1).movedim(-1, parent.axis)
    if call.func.__name__ == "__getitem__" and not all(map(_is_basic, _to_tuple(call.args[1]))):
        raise NotRowWise
    metas, rows, columns = (_apply_call(call, tensor) for tensor in (parent.meta, rows, columns))
    if isinstance(metas, Tensor):
        return _create_node_from_indices(call, parent, metas, rows, columns)
    items = (Call.capture(call.device, operator.getitem, call, index) for index in range(len(metas)))
    return tuple(
        _create_node_from_indices(item, parent, *tensors) for item, *tensors in zip(items, metas, rows, columns)
    )


def _create_node_from_indices(call: Call, parent: Node, meta: Tensor, rows: Tensor, columns: Tensor) -> Node:
    axes = [dim for dim in range(meta.dim()) if columns.stride(dim) and columns.shape[dim] > 1]
    if len(axes) != 1 or meta.dim() < 2 or not meta.numel():
        raise NotRowWise
    axis, start = axes[0], int(columns.storage_offset())
    step = columns.stride(axis)
    column_slice = slice(start, start + step * meta.shape[axis], step)
    return _create_node(call, parent, meta, axis, rows.select(axis, 0).reshape(-1), column_slice)


def _create_index_node(call: Call, parent: Node, name: str) -> Node:
    """Rows selected by a mask or by index tensors."""
    index = list(_to_tuple(call.args[1])) if name == "__getitem__" else [None]
    while index[-1] is Ellipsis or (isinstance(index[-1], slice) and index[-1] == slice(None)):
        index.pop()
    is_supported = all(type(item) in (Tensor, int, slice) for item in index)
    indexed_dim_count = sum(item.dim() if type(item) is Tensor and item.dtype == torch.bool else 1 for item in index)
    if not is_supported or parent.axis != parent.meta.dim() - 1:
        raise NotRowWise
    if indexed_dim_count > len(parent.leading_shape):
        return _create_gather_node(call, parent, index)
    with _torch.disable_modes():
        rows = _arange(parent.row_count).view(parent.leading_shape)[
            tuple(i.cpu() if type(i) is Tensor else i for i in index)
        ]
        meta = parent.meta.new_empty((*rows.shape, parent.width))
        if not rows.dim() or not rows.numel():
            raise NotRowWise
        rows = rows.reshape(-1)
    operands = [Leaf(item) if type(item) is Tensor else item for item in index]
    call = dataclasses.replace(call, func=_index, args=(parent, *operands))
    return _create_node(call, parent, meta, meta.dim() - 1, rows, slice(None))


def _create_gather_node(call: Call, parent: Node, index: list[Any]) -> Node:
    """One element of each of some rows, as in `log_probabilities[torch.arange(n), labels]`."""
    if len(index) != parent.meta.dim() or not all(type(i) is Tensor and i.dtype == torch.int64 for i in index):
        raise NotRowWise
    *row_indices, columns = torch.broadcast_tensors(*(item.to(parent.device) for item in index))
    with _torch.disable_modes():
        rows = _arange(parent.row_count).view(parent.leading_shape)[tuple(row_index.cpu() for row_index in row_indices)]
        if not rows.dim() or not rows.numel():
            raise NotRowWise
        meta, rows = parent.meta.new_empty(rows.shape), rows.reshape(-1)
    tile = dataclasses.replace(call, func=torch.gather, args=(parent, 1, Rows(columns.unsqueeze(-1) % parent.width)))
    if not (-parent.width <= columns.min() and columns.max() < parent.width):
        raise NotRowWise
    call = dataclasses.replace(call, func=_index, args=(parent, *map(Leaf, index)))
    return Node(call, tile, meta, parent.requires_grad and call.grad, None, rows=rows)


def _create_node(call: Call, parent: Node, meta: Tensor, axis: int | None, rows: Tensor | None, columns: slice) -> Node:
    with _torch.disable_modes():
        if rows is not None and torch.equal(rows, _arange(parent.row_count)):
            rows = None
    tile = dataclasses.replace(call, func=_slice_columns, args=(parent, columns), kwargs={})
    scatters = meta.numel() != parent.meta.numel()  # its backward fills a gradient of the parent's size
    needs_grad = parent.requires_grad and call.grad
    node = Node(call, tile, meta, needs_grad, axis, base=parent.base or parent, rows=rows, copies=int(scatters))
    node.preserves_values = node.width == parent.width
    return node


def _slice_columns(tile: Tensor, columns: slice) -> Tensor:
    is_full_width = len(range(tile.shape[1])[columns]) == tile.shape[1]
    return (tile if is_full_width else tile[:, columns]) if torch.is_grad_enabled() else tile[:, columns].detach()


def _index(tensor: Tensor, *index: Any) -> Tensor:
    return tensor[index]


def _to_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_basic(item: object) -> bool:
    """Any other index copies, which would materialize the expanded index tensors."""
    return item is None or item is Ellipsis or type(item) in (int, slice)


def _arange(count: int) -> Tensor:
    return torch.arange(count, device=devices.CPU)
