"""Adds a recurrent layer's gradients in the order in which the device would.

Without a fused kernel such as cuDNN's, the layer is unrolled: each time step has a gradient for each weight, and the
device adds these one by one to the gradients of later uses. So later uses, in the same call or in a later one, pass
theirs to the layer on the device, through a *tail*:

    weight --> AwaitGradient --> ToCopy --> the recurrent layer
                                   '------> Alias (the tail) --> Alias --> a later use
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import LowtideError
from ..trace.tensors import flatten
from .casts import CastCandidate
from .weights import Weight

_FUNCTIONS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_FUSED_NODES = ("CudnnRnn", "MiopenRnn", "LstmMps")


def is_unrolled(name: str, result: Any) -> bool:
    """Whether the torch function `name` is a recurrent layer that made an autograd node for each time step."""
    if name not in _FUNCTIONS:
        return False
    with _torch.disable_modes():
        nodes = [tensor.grad_fn for tensor in flatten(result) if tensor.grad_fn is not None]
    return bool(nodes) and not any(node.name().startswith(_FUSED_NODES) for node in nodes)


def check_autocast(name: str, candidates: Sequence[CastCandidate]) -> None:
    """With its cache, autocast adds the time steps' gradients in low precision, but only for a leaf tensor."""
    if candidates:
        raise LowtideError(
            f"torch.{name} ran without cuDNN under autocast with cache_enabled=True. Streaming cannot reproduce the "
            f"rounding of the gradient of {candidates[0].weight.name} in that case. Pass cache_enabled=False to "
            "torch.autocast, or enable cuDNN."
        )


class RecurrentUses:
    """The tail of each weight's latest unrolled use, until that use's graph is backpropagated or freed."""

    def __init__(self) -> None:
        self._tails: weakref.WeakValueDictionary[Weight, torch.Tensor] = weakref.WeakValueDictionary()

    def add_tail(self, weight: Weight, tail: torch.Tensor, copy: torch.Tensor, result: Any) -> None:
        """`copy` is the device tensor from which the layer computed `result`."""
        tails, (copy_node, *result_nodes) = self._tails, [tensor.grad_fn for tensor in flatten((copy, result))]
        tails[weight] = tail
        for node in filter(None, result_nodes):
            node.metadata.setdefault("lowtide_tails", []).append(tail)  # type: ignore[attr-defined]

        def remove_tail(_: object) -> None:
            tails.pop(weight, None)

        assert copy_node is not None
        copy_node.register_prehook(remove_tail)

    def get_source(self, weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that receives the gradient of the next use of `weight`: its tail, or else the host's `tensor`."""
        tail = self._tails.get(weight)
        return tail if tail is not None and (tail.shape, tail.dtype) == (tensor.shape, tensor.dtype) else tensor
