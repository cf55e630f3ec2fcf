"""The elementwise part of cross-entropy on one tile of logits. Gradients overwrite the logits."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import _torch

Tensor = torch.Tensor
#: A tile is upcast in this many chunks, so that its two float32 temporaries are no larger than it is.
CHUNK_COUNT = 4


def compute_row_losses(
    logits: Tensor, targets: Tensor, ignore_index: int, losses: Tensor, logsumexp: Tensor | None, overwrite: bool
) -> None:
    """Fill `losses`, and `logsumexp` if it is given. If `overwrite`, replace `logits` with their softmax."""
    step = -(-len(logits) // CHUNK_COUNT)
    for chunk in (slice(start, start + step) for start in range(0, len(logits), step)):
        log_softmax = logits[chunk].log_softmax(1, dtype=losses.dtype)
        losses[chunk] = F.nll_loss(log_softmax, targets[chunk], reduction="none", ignore_index=ignore_index)
        if logsumexp is not None:  # any column gives it, and the largest gives it most precisely
            maxima, columns = logits[chunk].max(1, keepdim=True)
            torch.sub(maxima, log_softmax.gather(1, columns), out=logsumexp[chunk])
        if overwrite:
            torch.exp(log_softmax, out=logits[chunk])
        del log_softmax


def scale_softmax(logits: Tensor, logsumexp: Tensor, scales: Tensor) -> None:
    """Replace a block of columns with `scales * exp(logits - logsumexp)`. Both have one value per row."""
    torch.mul((logits - logsumexp).exp_(), scales, out=logits)


class Implementation(NamedTuple):
    compute_row_losses: Callable[[Tensor, Tensor, int, Tensor, Tensor | None, bool], None]
    scale_softmax: Callable[[Tensor, Tensor, Tensor], None]


UNFUSED = Implementation(compute_row_losses, scale_softmax)


@functools.cache
def select_implementation(device: torch.device, dtype: torch.dtype) -> Implementation:
    """Triton's kernels move a third of the bytes. They are used where they compile and agree with `UNFUSED`."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return UNFUSED
    try:
        from . import kernels

        fused = Implementation(kernels.compute_row_losses, kernels.scale_softmax)
        check_implementation(fused, device, dtype)
    except Exception:  # Triton may be missing, lack a C compiler, or not support the GPU
        logging.getLogger("lowtide").info("lowtide: the tiled loss runs without Triton's kernels.", exc_info=True)
        return UNFUSED
    return fused


def check_implementation(implementation: Implementation, device: torch.device, dtype: torch.dtype) -> None:
    """Raises RuntimeError unless `implementation` agrees with `UNFUSED` on a sample. Waits for the device."""

    def run_sample(candidate: Implementation) -> list[Tensor]:
        logits = torch.arange(3 * 9008, dtype=torch.float32, device=device).sin_().mul_(3).view(3, -1).to(dtype)
        targets, block = torch.tensor([9007, -100, 1], device=device), logits.clone()
        losses, logsumexp = logits.new_empty(3, dtype=torch.float32), logits.new_empty(3, 1, dtype=torch.float32)
        candidate.compute_row_losses(logits, targets, -100, losses, logsumexp, True)
        candidate.scale_softmax(block, logsumexp, losses[:, None])
        return [losses, logsumexp, logits, block]

    with _torch.disable_modes():
        for actual, expected in zip(run_sample(implementation), run_sample(UNFUSED)):
            tolerance = max(torch.finfo(actual.dtype).eps, 1e-5)
            if not actual.allclose(expected, rtol=tolerance, atol=1e-7):
                raise RuntimeError(f"The fused cross-entropy kernels give wrong {dtype} results on {device}.")
