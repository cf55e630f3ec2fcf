"""`torch.stack` followed by a reduction over the new dimension, as in the mixture of a Jensen-Shannon divergence.

The pair is row-wise, but the stack alone is not: its node can only be reduced or forced.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .calls import create_wide_operand
from .nodes import Call, Node, create_meta, get_meta
from .probe import NotRowWise

Tensor = torch.Tensor


def stack(*parts: Tensor) -> Tensor:
    return torch.stack(parts)


def unpack_arguments(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Rewrites a `torch.stack` along dimension 0 so that its tensors are arguments. Other calls are unchanged."""
    if func is torch.stack and args and type(args[0]) in (list, tuple) and _get_dim(args, kwargs, 0) == 0:
        return stack, tuple(args[0]), {}
    return func, args, kwargs


def is_stack(node: Node) -> bool:
    return node.tile.func is stack


def create_stack_node(call: Call) -> Node:
    metas = list(map(get_meta, call.args))
    if len({(meta.shape, meta.dtype) for meta in metas}) > 1 or not metas[0].is_floating_point():
        raise NotRowWise
    call.args = tuple(
        [part if isinstance(part, Node) else create_wide_operand(part, call.device) for part in call.args]
    )
    if any(isinstance(part, Node) and part.is_narrow for part in call.args):
        raise NotRowWise
    meta = create_meta((len(metas), *metas[0].shape), metas[0].dtype)
    return Node(call, call, meta, call.grad and any(part.requires_grad for part in call.args), meta.dim() - 1)


def create_reduction_node(call: Call, name: str) -> Node:
    stacked = call.args[0] if call.args else None
    is_reduction = name in ("logsumexp", "sum", "mean") and _get_dim(call.args, call.kwargs, None) == 0
    if not (is_reduction and isinstance(stacked, Node) and call.grad == stacked.call.grad):
        raise NotRowWise
    with _torch.no_dispatch():  # autocast may choose the result's dtype
        dtype = call.func(torch.zeros(1, 1, dtype=stacked.meta.dtype, device=call.device), 0).dtype
    func = functools.partial(_reduce_parts, call.func)
    tile = dataclasses.replace(call, func=func, args=stacked.tile.args, kwargs={})
    meta = create_meta(stacked.meta.shape[1:], dtype)
    return Node(call, tile, meta, stacked.requires_grad, meta.dim() - 1, copies=5)


def _get_dim(args: tuple[Any, ...], kwargs: dict[str, Any], default: int | None) -> int | None:
    """None unless an integer `dim` is the only argument after the first."""
    others = [*args[1:], *kwargs.values()] or [default]
    return others[0] if len(others) == 1 and type(others[0]) is int and kwargs.keys() <= {"dim"} else None


def _reduce_parts(func: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    return func(torch.stack(parts), 0)
