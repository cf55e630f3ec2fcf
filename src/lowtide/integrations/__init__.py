"""Framework-specific behaviour. No framework is imported here: only those that are already imported are used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from . import deepspeed, distributed, huggingface
from .checkpoints import disable_checkpointing
from .common import EngineMemory
from .sharding_units import tracking_gathered_parameters


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside an engine. An engine's own forward only communicates, and a pipeline engine's never runs."""
    while deepspeed.is_engine(model) or isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.get_submodule("module")
    return model


def estimate_engine_memory(modules: Sequence[torch.nn.Module]) -> EngineMemory:
    """Call this from within the engine's call of the model."""
    return deepspeed.estimate_engine_memory(modules) or distributed.estimate_engine_memory(modules)


@contextlib.contextmanager
def adapt_forward(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Surrounds the forward of a fitted model. `modules` is `list(model.modules())`."""
    with (
        disable_checkpointing(modules[0]),
        huggingface.bypass_checkpoint_functions(modules),
        tracking_gathered_parameters(
            [*distributed.find_sharding_units(modules), *deepspeed.find_sharding_units(modules)]
        ),
    ):
        yield
