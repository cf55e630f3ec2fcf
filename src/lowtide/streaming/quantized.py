"""Streams frozen, quantized weights: bitsandbytes' parameters, and tensor subclasses such as torchao's.

A subclass is streamed as its inner tensors. bitsandbytes' scales are small, so they stay on the device.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _torch
from ..errors import LowtideError
from ..integrations.common import get_imported
from ..patches import Patch, replace_attributes
from ..trace.arguments import ArgumentSnapshot

# These keep their weight for backward where saved-tensor hooks cannot release it: on `ctx`, or inside a subclass.
_PRODUCTS = (
    ("bitsandbytes.autograd._functions", "MatMul4Bit"),
    ("bitsandbytes.autograd._functions", "MatMul8bitLt"),
    ("torchao.quantization.quantize_.workflows.nf4.nf4_tensor", "LinearNF4"),
    ("torchao.dtypes.nf4tensor", "LinearNF4"),
)


def is_frozen_subclass(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__") and not (tensor.requires_grad or _torch.is_dtensor(tensor))


def is_packed_4bit(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, get_imported("bitsandbytes.nn", "Params4bit"))


def find_inner_tensors(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that are streamed in place of `tensor`, with their names."""
    if is_frozen_subclass(tensor):
        for attribute in tensor.__tensor_flatten__()[0]:
            yield from find_inner_tensors(f"{name}.{attribute}", getattr(tensor, attribute))
    else:
        yield name, tensor


def map_inner_tensors(tensor: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A subclass like `tensor`, around the results of `function`."""
    if not is_frozen_subclass(tensor):
        return function(tensor)
    attributes, context = tensor.__tensor_flatten__()
    inner = {attribute: map_inner_tensors(getattr(tensor, attribute), function) for attribute in attributes}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def move_scales(modules: Iterable[Any], device: torch.device) -> None:
    """For the bitsandbytes layers among `modules` whose weight is on the host."""
    layer_types = tuple(get_imported("bitsandbytes.nn", name) for name in ("Linear4bit", "Linear8bitLt"))
    for layer in (module for module in modules if isinstance(module, layer_types) and module.weight.is_cpu):
        weight = layer.weight
        if is_packed_4bit(weight) and weight.bnb_quantized:
            if getattr(weight.quant_state, "packing_format_for_cpu", False) and device.type != "cpu":
                raise LowtideError("bitsandbytes has repacked this model's weights for the CPU. Load it again.")
            if weight.quant_state.absmax.device != device:
                weight.quant_state.to(device)
        elif weight.dtype == torch.int8:
            if weight.CB is not None:
                layer.init_8bit_state()
            # `CB` aliases the weight. As the weight itself, it is recognized when it is used.
            layer.state.CB, layer.state.SCB = weight, layer.state.SCB.to(device)
        elif not weight.requires_grad and device.type != "cpu":
            raise LowtideError(f'A {type(layer).__name__} is not quantized yet. Call model.to("cpu") before fit.')


class _Context(types.SimpleNamespace):
    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = tensors


@functools.cache
def _create_saving_function(product: Any) -> Any:
    """A Function like `product` that passes every tensor of its context to `save_for_backward`."""

    def forward(ctx: Any, *args: Any) -> Any:
        result = product.forward(context := _Context(needs_input_grad=ctx.needs_input_grad), *args)
        ctx.snapshot = ArgumentSnapshot()
        ctx.save_for_backward(*ctx.snapshot.capture([context]))
        return result

    def backward(ctx: Any, *gradients: Any) -> Any:
        return product.backward(*ctx.snapshot.restore(ctx.saved_tensors), *gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(product.__name__, (torch.autograd.Function,), methods)


def _apply_product(product: Any, *args: Any) -> Any:
    tensors = (snapshot := ArgumentSnapshot()).capture(args)
    for mode in _torch.get_function_modes():
        if hasattr(mode, "before_function"):  # by itself, it would miss the weights inside objects
            tensors, _ = mode.before_function(tensors, {})
    return _create_saving_function(product).apply(*snapshot.restore(tensors))


@Patch
def saving_quantized_weights() -> Iterator[None]:
    products = filter(None, (get_imported(*path) for path in _PRODUCTS))
    with replace_attributes([(product, "apply", classmethod(_apply_product)) for product in set(products)]):
        yield
