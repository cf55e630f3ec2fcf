"""Shape-only stand-ins for quantized linear layers, so that an estimate needs no quantization library."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import LowtideError
from ..trace.functions import FUNCTION_TRAITS, FunctionTraits


@dataclass(frozen=True)
class Quantization:
    bits: float  # per weight, including the scales that blocks of weights share
    has_outliers: bool = False  # as in LLM.int8(), whose Function stores its input on ctx and cannot be tiled
    skipped_modules: tuple[str, ...] = ()  # besides the head


#: By the value of --quantize. NF4 has a byte per 64 weights, and a float32 per 256 of those.
FORMATS = {"4bit": Quantization(4 + 8 / 64 + 32 / 64 / 256), "8bit": Quantization(8, has_outliers=True)}


def parse_quantization(fields: Any, model_name: str) -> Quantization:
    """From the `quantization_config` of a transformers config."""
    try:
        skipped = fields.get("llm_int8_skip_modules") or fields.get("modules_to_not_convert") or fields.get("ignore")
        bits, has_outliers = _get_bits(fields)
        if 1 <= bits <= 32:
            return Quantization(bits, has_outliers, tuple(map(str, skipped or ())))
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        pass
    raise LowtideError(
        f"{model_name} is quantized, and its weights cannot be sized from its quantization_config. Plan the "
        "unquantized model with --quantize 4bit or --quantize 8bit."
    )


def _get_bits(fields: Mapping[str, Any]) -> tuple[float, bool]:
    method = fields.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and (fields.get("load_in_4bit") or fields.get("_load_in_4bit")):
        return FORMATS["4bit"].bits if fields.get("bnb_4bit_use_double_quant") else 4 + 32 / 64, False
    if method == "bitsandbytes" and (fields.get("load_in_8bit") or fields.get("_load_in_8bit")):
        return 8, True
    if method == "fp8":
        return 8, False
    if method == "compressed-tensors":
        (group,) = fields["config_groups"].values()
        bits, group_size = group["weights"]["num_bits"], group["weights"].get("group_size")
        return bits + (16 / group_size if group_size else 0), False
    if method in ("gptq", "awq"):  # a float16 scale and a zero point for each group
        bits, group_size = fields["bits"], fields.get("group_size", 128)
        return bits + ((16 + bits) / group_size if group_size > 0 else 0), False
    raise LookupError(method)


def quantize_layers(model: nn.Module, quantization: Quantization) -> None:
    """Freeze `model`, and replace the weight of each linear layer other than its head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    skipped = [f".{name}." for name in quantization.skipped_modules]
    for name, layer in model.requires_grad_(False).named_modules():
        if type(layer) is nn.Linear and layer is not head and not any(part in f".{name}." for part in skipped):
            nbytes = math.ceil(layer.weight.numel() * quantization.bits / 8)
            layer.weight = nn.Parameter(torch.empty(nbytes, 1, dtype=torch.uint8), requires_grad=False)
            layer.__class__ = _OutlierLinear if quantization.has_outliers else _QuantizedLinear


def count_parameters(model: nn.Module) -> int:
    """As if no weight were quantized."""
    layers = [layer for layer in model.modules() if isinstance(layer, _QuantizedLinear)]
    packed_count = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in layers)
    return sum(parameter.numel() for parameter in model.parameters()) + packed_count


class _QuantizedLinear(nn.Linear):
    has_outliers = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        row_count = input.numel() // self.in_features
        if self.has_outliers:  # the int32 product, and the input in float16 and int8
            workspace = row_count * (4 * self.out_features + 3 * self.in_features)
        else:  # the dequantized weight
            workspace = self.in_features * self.out_features * input.element_size()
        traits = FUNCTION_TRAITS.setdefault(torch.ops.lowtide.quantized_linear.default, FunctionTraits())
        traits.workspaces[input.shape, self.weight.shape] = workspace
        result: torch.Tensor = _multiply(input, self.weight, self.out_features, self.has_outliers)
        return result if self.bias is None else result + self.bias


class _OutlierLinear(_QuantizedLinear):
    has_outliers = True


# torch 2.4 cannot infer it from string annotations.
_SCHEMA = "(Tensor rows, Tensor weight, int width, bool has_outliers) -> Tensor"


@torch.library.custom_op("lowtide::quantized_linear", mutates_args=(), schema=_SCHEMA)
def _multiply(rows: torch.Tensor, weight: torch.Tensor, width: int, has_outliers: bool) -> torch.Tensor:
    """Only tiling's probe reads the values, to find whether one row affects another's result."""
    return rows.new_zeros(*rows.shape[:-1], width) + rows.abs().max() * has_outliers


@_multiply.register_fake
def _create_result(rows: torch.Tensor, weight: torch.Tensor, width: int, has_outliers: bool) -> torch.Tensor:
    return rows.new_empty(*rows.shape[:-1], width)


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    rows, _, width, has_outliers = inputs
    ctx.shape, ctx.rows = rows.shape, rows if has_outliers else None
    ctx.lowtide_workspace = rows.shape[-1] * width * rows.element_size()


_multiply.register_autograd(
    lambda ctx, gradient: (gradient.new_zeros(ctx.shape), None, None, None), setup_context=_set_up_context
)
