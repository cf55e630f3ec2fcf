"""Composite operators that decompose differently under any dispatch mode, and so round differently.

They test `isTensorSubclassLike`, which a mode makes true. During recording, each function here replaces one,
and makes the calls that it makes without a mode. It returns None where both decompositions agree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..patches import Patch
from .linear import skip_linear
from .recorder import Recorder

Tensor = torch.Tensor
_MEAN, _aten = 1, torch.ops.aten


def is_only_recording() -> bool:
    """Whether lowtide's are the only dispatch modes. Under another, plain PyTorch has the same decompositions."""
    modes = _torch.get_active_modes()
    return bool(modes) and all(isinstance(mode, Recorder) for mode in modes)


def _can_replace(*tensors: Tensor) -> bool:
    return is_only_recording() and not any(map(_torch.is_subclass_like, tensors))


def _needs_gradient(tensor: Tensor) -> bool:
    has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (torch.is_grad_enabled() and tensor.requires_grad)


def _broadcast_matmul(left: Tensor, right: Tensor) -> Tensor | None:
    """Under a mode, a right operand with a batch size of 1 is squeezed, which turns `bmm` into `mm`."""
    if right.dim() == left.dim() == 3 and len(right) == 1 != len(left) and not right.requires_grad:
        return left @ right.expand(len(left), -1, -1) if _can_replace(left, right) else None
    return None


def _compute_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Under a mode, a bias that is not fused is added out of place, which promotes the result to its dtype."""
    if bias is not None and bias.dtype != rows.dtype and rows.dim() != 2 and _can_replace(rows, weight, bias):
        return (rows @ weight.t()).add_(bias)
    return skip_linear(rows, weight, bias)


def _compute_smoothed_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor | None:
    """Under a mode, the sum of the targets' weights includes zeros for the ignored ones."""
    if weight is None or reduction != _MEAN or not 0 < smoothing <= 1 or logits.shape == target.shape:
        return None
    if not _can_replace(logits, target, weight):
        return None
    class_dim = min(logits.dim() - 1, 1)
    log_probabilities = logits.log_softmax(class_dim, dtype=logits.dtype)
    target_loss: Tensor = _aten.nll_loss_nd(log_probabilities, target, weight, reduction, ignore_index)
    class_weights = weight.reshape([-1 if dim == class_dim else 1 for dim in range(logits.dim())])
    ignored = target == ignore_index
    uniform_loss = (-(log_probabilities * class_weights).sum(class_dim)).masked_fill_(ignored, 0).sum()
    uniform_loss = uniform_loss / weight.gather(0, target.masked_select(~ignored)).sum()
    return (1 - smoothing) * target_loss + uniform_loss * (smoothing / logits.size(class_dim))


def _compute_ctc_loss(log_probs: Tensor, targets: Tensor, *args: Any) -> Tensor | None:
    """Under a mode the lengths stay tensors, for which cuDNN's kernel is selected by other conditions."""
    lengths, options = args[:2], args[2:]
    if any(each.is_floating_point() for each in lengths) or not _can_replace(log_probs, targets, *lengths):
        return None
    loss: Tensor = _aten.ctc_loss.IntList(log_probs, targets, *[each.flatten().tolist() for each in lengths], *options)
    return loss


def _skip_vectors(compute_values: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """Under a mode, singular vectors and eigenvectors are computed even if no gradient needs them."""
    return lambda matrix, *args, **kwargs: (
        compute_values(matrix, *args, **kwargs) if _can_replace(matrix) and not _needs_gradient(matrix) else None
    )


@functools.cache
def _get_replacements() -> dict[_torch.Operator, Callable[..., Tensor | None]]:
    return {
        _aten.linear.default: _compute_linear,
        _aten.matmul.default: _broadcast_matmul,
        _aten.cross_entropy_loss.default: _compute_smoothed_loss,
        _aten.ctc_loss.Tensor: _compute_ctc_loss,
        _aten.linalg_svdvals.default: _skip_vectors(_torch.compute_singular_values),
        _aten.linalg_eigvalsh.default: _skip_vectors(_torch.compute_hermitian_eigenvalues),
        _aten.linalg_eigvals.default: _skip_vectors(_torch.compute_eigenvalues),
    }


@Patch
def replacing_composites() -> Iterator[None]:
    with _torch.override_under_modes(_get_replacements()):
        yield
