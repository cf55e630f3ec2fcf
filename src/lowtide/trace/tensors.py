"""Helpers for the tensors and storages that operators take and return."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch

Tensor = torch.Tensor


def flatten(result: Any) -> Sequence[Tensor]:
    """The tensors in nested tuples and lists. It runs per operator, for which `_torch.find_tensors` is too slow."""
    if isinstance(result, Tensor):
        return (result,)
    if isinstance(result, (tuple, list)):
        return [tensor for item in result for tensor in flatten(item)]
    return ()


def copy_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    with _torch.disable_modes():
        return _torch.as_bytes(storage).clone().untyped_storage()


def create_version_alias(tensor: Tensor) -> Tensor:
    """A tensor that shares `tensor`'s version counter but not its memory. Call it with dispatch modes disabled."""
    empty = _get_empty_tensor(tensor.dtype, tensor.device)
    if tensor.is_inference():
        return empty
    alias = _torch.create_alias(tensor)
    _torch.set_data(alias, empty)
    return alias


def get_version_alias(tensor: Tensor) -> tuple[Tensor, int]:
    """`create_version_alias(tensor)`, and the current version."""
    return create_version_alias(tensor), _torch.get_version(tensor)


@functools.cache
def _get_empty_tensor(dtype: torch.dtype, device: torch.device) -> Tensor:
    with _torch.disable_modes(), torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
