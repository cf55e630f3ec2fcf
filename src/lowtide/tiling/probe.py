"""Verifies that a call is row-wise, from the operators that it dispatches on two sample rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch
from ..trace.tensors import flatten

SAMPLE_ROWS = 2
# Operator names are aten's. These act on each element although torch does not tag them so.
_ELEMENTWISE = frozenset(
    "_to_copy clone alias detach gelu silu relu elu leaky_relu hardswish hardtanh hardsigmoid mish softplus threshold "
    "log_sigmoid_forward masked_fill where rsub".split()
)
# These act along their argument `dim`.
_ALONG_A_DIMENSION = frozenset(
    "_softmax _log_softmax logsumexp sum mean var std amax amin max min argmax argmin topk gather glu "
    "linalg_vector_norm".split()
)
_NORMS = frozenset(("native_layer_norm", "_fused_rms_norm"))


class NotRowWise(Exception):
    """The call has to run on real tensors."""


class RowWiseProbe(_torch.DispatchMode):
    """Raises before any other operator runs, so that a rejected call consumes no RNG state and modifies nothing."""

    def __init__(self, deferred: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.names: list[str] = []
        self.elementwise = True
        self.writes = False  # to the first of the samples
        self._rank = deferred[0].dim()
        self._samples, self._derived = list(deferred), list(deferred)

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with _torch.only_mode(self), torch.no_grad():
                result = func(*args, **kwargs)
        except Exception as error:  # if the arguments are invalid, the real call raises the right error
            raise NotRowWise from error
        if not flatten(result) or not all(_contains_tensor(tensor, self._derived) for tensor in flatten(result)):
            raise NotRowWise
        return result

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, _torch.get_schema(func)
        namespace, _, name = schema.name.removesuffix("_").partition("::") if schema else ("", "", "")
        tensors = flatten([*args, *kwargs.values()])
        derived = any(_contains_tensor(tensor, self._derived) for tensor in tensors)
        if namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise NotRowWise
        arguments = {argument.name: argument.default_value for argument in schema.arguments}
        arguments |= dict(zip(arguments, args)) | kwargs
        if name == "_to_copy" and arguments["device"] not in (None, args[0].device):
            raise NotRowWise
        if name not in _ELEMENTWISE and torch.Tag.pointwise not in func.tags and name != "scalar_tensor":
            if not (derived and self._is_along_columns(name, arguments, args[0])):
                raise NotRowWise
            self.elementwise = False
        if schema.is_mutable:
            if (
                "out" in arguments
                or not _contains_tensor(args[0], self._derived)
                or _contains_tensor(args[0], self._samples[1:])
            ):
                raise NotRowWise
            self.writes |= args[0] is self._samples[0]
        self.names.append(name)
        result = func(*args, **kwargs)
        self._derived += flatten(result) if derived else ()
        return result

    def _is_along_columns(self, name: str, arguments: dict[str, Any], tensor: torch.Tensor) -> bool:
        if tensor.dim() != self._rank or not _contains_tensor(tensor, self._derived):
            return False
        if name in _NORMS:
            return len(arguments["normalized_shape"]) == 1
        last = (-1, self._rank - 1)
        return name in _ALONG_A_DIMENSION and any(arguments.get("dim") in (dim, [dim], (dim,)) for dim in last)


def _contains_tensor(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(tensor is other for other in others)
