"""Matrix products that accumulate across tiles without rounding to 16 bits in between."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch

Tensor = torch.Tensor
_CPU_CHUNK_SIZE = 1 << 19  # elements of an accumulator that fit the cache


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype) -> Tensor:
    return F.linear(rows, weight.T if transposed else weight, bias)


class Project(torch.autograd.Function):
    """A product that adds its weight's and bias's gradients to `sums`, with no rounding in between."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, sums: Any, is_result_unused: bool
    ) -> Tensor:
        weight = weight.T if transposed else weight
        ctx.sums = sums[0].T if transposed and sums[0] is not None else sums[0], sums[1]
        ctx.save_for_backward(None if sums[0] is None else rows, weight)
        return rows.new_empty(len(rows), len(weight)) if is_result_unused else F.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (weight_sum, bias_sum) = ctx.saved_tensors, ctx.sums
        if weight_sum is not None:
            add_product(weight_sum, gradient.T, rows)
        if bias_sum is not None:
            bias_sum += gradient.sum(0, dtype=torch.promote_types(gradient.dtype, torch.float32))
        return gradient @ weight if ctx.needs_input_grad[0] else None, None, None, None, None, None


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, as precisely as `total`'s dtype allows."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _torch.has_float32_product(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # A 16-bit product accumulates in float32 and then rounds. A second one recovers the rounding error, and the
        # two take about half as long as one product in float32.
        step = max(1, _CPU_CHUNK_SIZE // total.shape[1]) if total.is_cpu else -(-len(total) // 8)
        for total_chunk, left_chunk in zip(total.split(step), left.split(step)):
            rounded = left_chunk @ right
            total_chunk += rounded
            total_chunk += rounded.addmm_(left_chunk, right, beta=-1)
