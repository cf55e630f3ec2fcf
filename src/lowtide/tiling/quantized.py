"""Frozen `nn.Linear` layers with quantized weights, whose `forward` is deferred as one opaque product.

Their kernels are custom operators or Functions, which `RowWiseProbe` cannot classify, so they are tested on values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..errors import LowtideError
from ..memory.model import get_plain_tensors
from .leaves import Rows, Weight
from .nodes import FLOAT_DTYPES, Call, Node, create_meta, get_meta
from .probe import NotRowWise

Tensor = torch.Tensor


class _Result(NamedTuple):
    dtype: torch.dtype
    requires_grad: bool


#: By layer, and then by the conditions of its call. None if it is not row-wise.
_PROBE_RESULTS: weakref.WeakKeyDictionary[torch.nn.Linear, dict[object, _Result | None]] = weakref.WeakKeyDictionary()


def find_layers(modules: Iterable[torch.nn.Module], storage_ids: Collection[int]) -> list[torch.nn.Linear]:
    """Excludes layers with a replaced `forward`, or with a weight outside `storage_ids`, such as a sharded one."""
    return [
        module
        for module in modules
        if isinstance(module, torch.nn.Linear)
        and any(t.dtype not in FLOAT_DTYPES or not _torch.has_plain_storage(t) for t in _torch.get_own_tensors(module))
        and not ("forward" in vars(module) or any(True for _ in module.children()))
        and not any(tensor.requires_grad or _torch.is_dtensor(tensor) for tensor in module.parameters())
        and all(id(part.untyped_storage()) in storage_ids for part in _get_weights(module))
    ]


def call_layer(rows: Tensor, layer: torch.nn.Linear) -> Tensor:
    return type(layer).forward(layer, rows)


def probe_layer(call: Call) -> _Result:
    """Raises `NotRowWise` if outliers in one row change another's result, as with a scale for the whole input."""
    rows, layer = call.args
    meta, requires_grad = get_meta(rows), call.grad and rows.requires_grad
    weights_are_local = all(weight.device == call.device for weight in _get_weights(layer))
    if meta.shape[-1] != layer.in_features or meta.dtype not in FLOAT_DTYPES or not weights_are_local:
        raise NotRowWise
    results, key = _PROBE_RESULTS.setdefault(layer, {}), (id(layer.weight), meta.dtype, call.autocast, requires_grad)
    if key not in results:
        results[key] = None
        # If the arguments are invalid, the real call raises the right error.
        with contextlib.suppress(Exception), _torch.only_subclasses():
            sample = torch.arange(32 * layer.in_features, device=call.device).sin().view(32, -1).to(meta.dtype)
            with_outliers = torch.cat([sample[:16], sample[16:] * 100])
            first, second = (call_layer(x.requires_grad_(requires_grad), layer) for x in (sample, with_outliers))
            if first.shape == (32, layer.out_features) and torch.equal(first[:16], second[:16]):
                results[key] = _Result(first.dtype, first.requires_grad)
    if (result := results[key]) is None:
        raise NotRowWise
    return result


def create_layer_node(call: Call, create_weight: Callable[[Tensor], Weight]) -> Node:
    (rows, layer), (dtype, requires_grad) = call.args, probe_layer(call)
    leading_shape = get_meta(rows).shape[:-1]
    with _torch.no_torch_function():
        weights = [create_weight(weight) for weight in _get_weights(layer)]
    call.func, call.kernel_flags = functools.partial(_run_untiled, layer), _torch.get_kernel_flags()
    call.args = (rows if isinstance(rows, Node) else Rows(rows), *weights)
    tile = dataclasses.replace(call, func=functools.partial(_run_tile, layer, call.grad and rows.requires_grad))
    meta = create_meta((*leading_shape, layer.out_features), dtype)
    node = Node(call, tile, meta, requires_grad, len(leading_shape), is_product=True)
    node.workspace_bytes = layer.in_features * layer.out_features * dtype.itemsize  # the dequantized weight
    return node


def _get_weights(layer: torch.nn.Linear) -> list[Tensor]:
    return [part for tensor in _torch.get_own_tensors(layer) for part in get_plain_tensors(tensor)]


def _run_untiled(layer: torch.nn.Linear, rows: Tensor, *weights: Tensor) -> Tensor:
    """`layer` reads its own weights, so `weights`, those of the deferred call, can only be compared with them."""
    with _torch.disable_modes():
        for expected, actual in zip(weights, _get_weights(layer), strict=True):
            if expected.untyped_storage() is not actual.untyped_storage() and not torch.equal(expected, actual):
                raise LowtideError(
                    f"The weight of a {type(layer).__name__} changed after lowtide deferred or tiled its call. "
                    "Pass exact=True to lowtide.fit."
                )
    with _torch.without_function_modes():
        return call_layer(rows, layer)


def _run_tile(layer: torch.nn.Linear, requires_grad: bool, rows: Tensor, *weights: Tensor) -> Any:
    """Libraries select their kernels by `requires_grad`, so a tile has the original call's even in the forward."""
    is_differentiated = torch.is_grad_enabled() and rows.requires_grad
    with _torch.only_subclasses(), torch.set_grad_enabled(requires_grad):
        result = _run_untiled(
            layer, rows if is_differentiated else rows.detach().requires_grad_(requires_grad), *weights
        )
    return result if is_differentiated else result.detach()
