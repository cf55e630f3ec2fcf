"""Descriptions of a model and of a call signature that are the same in every process, for saved plans."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence

import torch

from .. import _torch


def create_outline(model: torch.nn.Module) -> list[str]:
    """A line for each module: its name, its class and the shapes of its own tensors."""
    lines = []
    for name, module in model.named_modules():
        shapes = "".join(f" {list(tensor.shape)}" for tensor in _torch.get_own_tensors(module))
        lines.append(f"{name or 'the model'} ({type(module).__name__}{shapes})")
    return lines


def find_difference(saved: Sequence[str], actual: Sequence[str]) -> str | None:
    """Describes the first difference between two outlines."""
    for saved_line, actual_line in itertools.zip_longest(saved, actual):
        if saved_line != actual_line:
            return f"it has {saved_line or 'no more modules'}, where this one has {actual_line or 'no more modules'}"
    return None


def create_label(modules: Iterable[torch.nn.Module], call: Iterable[object]) -> str:
    """`call` is the rest of the call signature. Devices are reduced to their type, so that every rank has one label."""
    weights = [(t.dtype, t.requires_grad, t.shape) for module in modules for t in _torch.get_own_tensors(module)]
    items = [item.type if isinstance(item, torch.device) else item for item in call]
    return hashlib.sha256(repr((weights, items)).encode()).hexdigest()[:16]
