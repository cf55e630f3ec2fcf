"""Counts a model's persistent memory, including that of the distributed engine around it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import integrations
from ..integrations.common import EngineMemory
from ..memory.model import ModelMemory


def inspect_memory(
    modules: Sequence[torch.nn.Module],
    inputs: Sequence[torch.Tensor],
    root_modules: Sequence[torch.nn.Module] = (),
    other_modules: Sequence[torch.nn.Module] = (),
) -> tuple[ModelMemory, EngineMemory]:
    """`other_modules` belong to the models that share the budget. See `ModelMemory` for the other arguments."""
    engine = integrations.estimate_engine_memory(root_modules or modules)
    return ModelMemory(modules, inputs, [*root_modules, *other_modules], engine.tensors, engine.buffers), engine
