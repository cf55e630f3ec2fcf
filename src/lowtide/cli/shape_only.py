"""Runs a model without computing its tensors or allocating memory for them.

torch's FakeTensor is unsuitable: the trace cannot track its storages, and models that detect it take other
branches. A *shape-only* tensor is an ordinary CPU tensor on zero pages that are never written. Masks,
indices and other small tensors are computed, so Python code that reads their values still works.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch, devices
from ..errors import LowtideError
from ..memory.tracker import STORAGE_TRACKER
from ..sizes import GIB, KIB, MIB, format_size
from ..trace.functions import FUNCTION_TRAITS, FunctionTraits
from ..trace.operator_info import OPERATOR_INFOS, get_operator_info
from ..trace.tensors import flatten

_REAL_FLOATS, _REAL_INDICES = 16 * KIB, 8 * MIB  # the largest tensors of an operator that is computed
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13
_HALF_DTYPES = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_UNDER_AUTOCAST = frozenset(
    "pow __pow__ exp expm1 log log1p rsqrt reciprocal softplus softmax log_softmax logsumexp layer_norm group_norm "
    "norm sum cumsum".split()
)


@dataclass(frozen=True)
class _Shape:
    """Describes a result: a new tensor, or the input at `input_index`."""

    size: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    nbytes: int
    input_index: int | None = None


class ShapeOnlyMode(_torch.DispatchMode):
    """Records every tensor that is created under it in `STORAGE_TRACKER`."""

    def __init__(self) -> None:
        super().__init__()
        self._pages = _map_zero_pages(MIB)  # every shape-only storage starts at the same address
        self._shape_only: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._shapes: dict[str, Any] = {}

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, op_info = kwargs or {}, OPERATOR_INFOS.get(id(func)) or get_operator_info(func)
        inputs = flatten((args, [*kwargs.values()]))
        if op_info.foreign:  # a probe would run its kernel
            FUNCTION_TRAITS.setdefault(func, FunctionTraits()).probed = True
        is_other_device = kwargs.get("device") not in (None, devices.CPU)
        if op_info.view or is_other_device or not all(t.is_cpu and _torch.has_plain_storage(t) for t in inputs):
            return func(*args, **kwargs)
        try:
            shapes = self._infer_shapes(func, args, kwargs, inputs)
        except (RuntimeError, NotImplementedError):  # the result depends on the data, or the call is wrong
            if any(tensor.nbytes > GIB for tensor in inputs):
                raise
            return self._track_storages(func(*args, **kwargs))
        output_shapes: list[_Shape] = []
        _torch.map_instances(_Shape, output_shapes.append, shapes)
        limit = _REAL_FLOATS if all(shape.dtype.is_floating_point for shape in output_shapes) else _REAL_INDICES
        small = all(tensor.nbytes <= limit for tensor in inputs) and all(
            shape.nbytes <= limit for shape in output_shapes
        )
        if small and not any(
            id(t.untyped_storage()) in self._shape_only for t in op_info.get_written_tensors(args, kwargs)
        ):
            return self._track_storages(func(*args, **kwargs))
        results = _torch.map_instances(
            _Shape,
            lambda shape: self._create_tensor(shape) if shape.input_index is None else inputs[shape.input_index],
            shapes,
        )
        return self._track_storages(results)

    def _infer_shapes(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[torch.Tensor]
    ) -> Any:
        """The result with a `_Shape` for each tensor. Meta kernels are slow, and layers repeat."""
        key = f"{func}{_torch.map_instances(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), (args, kwargs))}"
        if key not in self._shapes:
            args, kwargs = _torch.map_instances(torch.Tensor, _to_meta, (args, kwargs))
            indices = {id(tensor): index for index, tensor in enumerate(flatten((args, [*kwargs.values()])))}
            if "device" in kwargs or not inputs:
                kwargs["device"] = "meta"
            self._shapes[key] = _torch.map_instances(
                torch.Tensor, lambda tensor: _get_shape(tensor, indices.get(id(tensor))), func(*args, **kwargs)
            )
        return self._shapes[key]

    def create_outputs(
        self, func: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """Shape-only tensors like the results of `func(inputs)`, which is called on the meta device."""
        with _torch.disable_modes():
            return tuple(self._create_tensor(_get_shape(output)) for output in func([*map(_to_meta, inputs)]))

    def _create_tensor(self, shape: _Shape) -> torch.Tensor:
        if not shape.nbytes:
            return torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device=devices.CPU)
        if shape.nbytes > len(self._pages):
            self._pages = _map_zero_pages(shape.nbytes)
        storage = torch.frombuffer(self._pages, dtype=torch.uint8, count=shape.nbytes).untyped_storage()
        self._shape_only[id(storage)] = storage
        return torch.empty(0, dtype=shape.dtype, device=devices.CPU).set_(storage, 0, shape.size, shape.stride)

    def _track_storages(self, result: Any) -> Any:
        for tensor in filter(_torch.has_plain_storage, flatten(result)):
            STORAGE_TRACKER.track(storage := tensor.untyped_storage(), devices.CPU, storage.nbytes())
        return result


def _get_shape(tensor: torch.Tensor, input_index: int | None = None) -> _Shape:
    return _Shape(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes(), input_index)


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _map_zero_pages(nbytes: int) -> mmap.mmap:
    try:
        if sys.platform == "linux":
            return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return mmap.mmap(-1, nbytes)
    except OSError as error:
        raise LowtideError(
            f"The estimate needs {format_size(nbytes)} of address space, but no memory, for the step's largest tensor, "
            "and this process cannot map that much. Raise ulimit -v and ulimit -d, or lower --batch or --seq."
        ) from error


class AsOnAccelerator(torch.overrides.TorchFunctionMode):
    """Saves for backward what an accelerator's kernels would, where the CPU's save other tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if getattr(func, "__name__", "") in _FLOAT32_UNDER_AUTOCAST and torch.is_autocast_enabled("cpu"):
            args = [arg.float() if getattr(arg, "dtype", None) in _HALF_DTYPES else arg for arg in args]
        return {F.dropout: _dropout, F.scaled_dot_product_attention: _attention}.get(func, func)(*args, **kwargs or {})


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """The fused kernel's mask takes a byte for each element."""
    fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if fused else F.dropout(input, p, training, inplace)


def _attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """With dropout the CPU materializes the score matrix, which fused kernels do not."""
    kwargs.pop("dropout_p", None)
    positional: list[Any] = [0.0 if index == 4 else arg for index, arg in enumerate(args)]
    return F.scaled_dot_product_attention(*positional, **kwargs)
