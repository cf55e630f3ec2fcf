"""Builds the node of a dropout. Its mask is drawn at the call, in full, so that it is the untiled program's."""

from __future__ import annotations

import dataclasses
import functools

import torch
import torch.nn.functional as F

from .. import _torch, devices
from .leaves import WideRows
from .nodes import Call, Node, bind_arguments
from .probe import NotRowWise

Tensor = torch.Tensor


def is_random_dropout(call: Call) -> bool:
    return call.func is F.dropout and bool((arguments := bind_arguments(call))["training"] and arguments["p"])


def create_dropout_node(call: Call) -> Node:
    """The generator advances now, so the caller must not fall back to the real call."""
    parent, p, _, inplace = bind_arguments(call).values()
    meta, device = parent.meta, call.device
    # An accelerator's mask depends on the layout and the alignment.
    is_dense = meta.is_contiguous() and parent.axis == meta.dim() - 1 and not parent.base
    if inplace or not (isinstance(p, float) and 0 < p < 1 and is_dense and meta.is_floating_point()):
        raise NotRowWise
    if device == devices.CPU:
        mask = torch.empty(meta.shape, dtype=torch.bool, device=device).bernoulli_(1 - p)
        untiled = functools.partial(_apply_mask, p)
    elif devices.has_dedicated_memory(device):
        with _torch.no_dispatch():
            untiled = functools.partial(_repeat_dropout, p, devices.get_rng_state(device))
        mask = torch.native_dropout(torch.ones(meta.shape, dtype=meta.dtype, device=device), p, True)[1]
    else:
        raise NotRowWise
    call = dataclasses.replace(call, func=untiled, args=(parent, WideRows(mask)), kwargs={})
    tile = dataclasses.replace(call, func=functools.partial(_apply_mask, p))
    return Node(call, tile, meta, call.grad and parent.requires_grad, parent.axis)


def _apply_mask(p: float, tensor: Tensor, mask: Tensor) -> Tensor:
    """The CPU rounds the scale to `tensor`'s dtype, and an accelerator's fused kernel does not."""
    return tensor * mask.to(tensor.dtype).div_(1 - p) if tensor.is_cpu else (tensor * mask).mul_(1 / (1 - p))


def _repeat_dropout(p: float, state: Tensor, tensor: Tensor, mask: Tensor) -> Tensor:
    """Only the fused kernel itself gives its bits."""
    with _torch.no_dispatch():
        current_state = devices.get_rng_state(tensor.device)
        devices.set_rng_state(tensor.device, state)
    try:
        return F.dropout(tensor, p)
    finally:
        with _torch.no_dispatch():
            devices.set_rng_state(tensor.device, current_state)
