"""Adds a weight's gradients as autocast's cache would have.

Autocast casts a leaf once in a region, so the gradients of its uses add up in low precision. A streamed copy
is not a leaf, and a cached cast would stay on the device anyway. So that sum is made on the host,
or on the device for uses that share a copy:

    weight --> Merge --> the first use that autocast cast
                 '-----> Merge --> a later one
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from .. import _torch, devices
from .weights import Weight, create_placeholder


class Merge(torch.autograd.Function):
    """Returns placeholders for the weight and for its cached cast."""

    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, cached: torch.Tensor | None, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.dtype, ctx.adds_to_cached_cast = dtype, False
        ctx.set_materialize_grads(False)
        return create_placeholder(weight, weight.dtype), create_placeholder(weight, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, later_gradient: torch.Tensor | None) -> tuple[Any, Any, None]:
        if later_gradient is not None:
            return (later_gradient if gradient is None else later_gradient + gradient.to(ctx.dtype)).float(), None, None
        if ctx.adds_to_cached_cast and gradient is not None:
            return None, gradient.to(ctx.dtype), None
        return gradient, None, None


class CastCandidate(NamedTuple):
    """A use that autocast may be about to cast."""

    weight: Weight
    cast: torch.Tensor
    node: Any  # of the copy that the operator gets


class AutocastCacheMirror:
    """Mirrors the cache for one model. A region may span several of its calls."""

    def __init__(self) -> None:
        self._cached: dict[tuple[Weight, torch.device], torch.Tensor] = {}
        self._region_finalizer: weakref.finalize[Any, Any] | None = None

    def merge(self, weight: Weight, tensor: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        return Merge.apply(tensor, self._cached.get((weight, tensor.device)), dtype)  # type: ignore[no-any-return]

    def get_cached_dtype(self, tensor: torch.Tensor, device: torch.device) -> torch.dtype | None:
        """The dtype to which autocast would cast `tensor`, or None if it would not cache the cast."""
        dtype = devices.get_autocast_dtype(device.type) if tensor.dtype is torch.float32 else None
        if dtype is None or not (tensor.is_leaf and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()):
            return None
        if not (self._region_finalizer and self._region_finalizer.alive):
            self._track_region(device)
        return dtype if self._region_finalizer and self._region_finalizer.alive else None

    def _track_region(self, device: torch.device) -> None:
        """Autocast has no exit hook, but a leaf that only its cache references is freed when the region ends."""
        discard_saved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda packed: packed)
        with _torch.no_dispatch(), _torch.no_torch_function(), discard_saved:
            leaf = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
            torch.mm(leaf, leaf)
            self._region_finalizer = weakref.finalize(leaf.untyped_storage(), self._cached.clear)

    def record_casts(self, candidates: list[CastCandidate], result: Any) -> None:
        """Cache the `candidates` that autocast did cast, as found in the autograd graph of an operator's `result`."""
        result = result[0] if type(result) is tuple and result else result
        if type(result) is not torch.Tensor or result.grad_fn is None:
            return
        first_sequence_number = min(_torch.get_sequence_number(candidate.node) for candidate in candidates)
        readers: dict[Any, list[Any]] = {}
        stack = [result.grad_fn]
        while stack:
            node = stack.pop()
            for next_node, _ in node.next_functions:
                if next_node is not None and _torch.get_sequence_number(next_node) >= first_sequence_number:
                    stack += [] if next_node in readers else [next_node]
                    readers.setdefault(next_node, []).append(node)
        for weight, cast, node in candidates:
            reader, *others = readers.get(node, [result.grad_fn])
            # If the cast is the result, the model cast explicitly, and autocast does not cache that.
            is_autocast = reader is not result.grad_fn and reader.name() == "ToCopyBackward0"
            if is_autocast and not others and result.dtype is cast.dtype:
                merge: Any = cast.grad_fn
                merge.adds_to_cached_cast = merge.needs_input_grad[1]
                self._cached.setdefault((weight, cast.device), cast)
