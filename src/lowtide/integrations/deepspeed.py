"""DeepSpeed's engines: ZeRO, and pipelines."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import _torch
from .checkpoints import log_checkpointing_disabled
from .common import EngineMemory, find_calling_object, get_imported
from .sharding_units import ShardingUnit

_ENGINE = "deepspeed.runtime.engine"
_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"


def is_engine(module: torch.nn.Module) -> bool:
    return isinstance(module, get_imported(_ENGINE, "DeepSpeedEngine"))


def is_cpu_checkpointing_enabled() -> bool:
    """Whether `deepspeed.checkpointing.configure` was given `cpu_checkpointing`. No engine reads that key itself."""
    return bool(get_imported("deepspeed.runtime.activation_checkpointing.checkpointing", "CPU_CHECKPOINT"))


# ---- pipelines


class CheckpointInterval:
    """Sets a pipeline's `activation_checkpoint_interval` to zero while it is fitted.

    The engine reads it outside the model's call, to decide whether its inputs need gradients.
    """

    def __init__(self) -> None:
        self.interval = 0

    def disable_interval(self, module: torch.nn.Module) -> bool:
        pipeline: Any = module
        if isinstance(module, get_imported("deepspeed.runtime.pipe.module", "PipelineModule")) and (
            pipeline.activation_checkpoint_interval > 0
        ):
            self.interval, pipeline.activation_checkpoint_interval = pipeline.activation_checkpoint_interval, 0
            log_checkpointing_disabled(module)
        return self.interval > 0

    def restore_interval(self, module: Any) -> None:
        if self.interval:
            module.activation_checkpoint_interval, self.interval = self.interval, 0


# ---- ZeRO-3


def _is_partitioned(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_tensor")


def find_sharding_units(modules: Sequence[torch.nn.Module]) -> list[ShardingUnit]:
    if _ENGINE not in sys.modules or not any(map(_is_partitioned, modules[0].parameters())):
        return []
    for block in _find_blocks(modules[0]):
        if "ds_id" in vars(block) and not any(
            isinstance(hook, _BlockGatherHook) for hook in _torch.get_pre_hooks(block)
        ):
            _BlockGatherHook(block)
    return [
        ShardingUnit(module, functools.partial(_get_gathered_weights, module))
        for module in modules
        if "ds_id" in vars(module)
    ]


def _find_blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields the outermost elements of `ModuleList`s and `Sequential`s of layers."""
    listed = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    for child in module.children():
        if listed and not isinstance(child, torch.nn.ModuleList) and _is_block(child, module):
            yield child
        else:
            yield from _find_blocks(child)


def _is_block(child: torch.nn.Module, parent: torch.nn.Module) -> bool:
    """A child with more than half of `parent`'s weights is the model's body, not a layer."""
    return next(child.children(), None) is not None and 2 * _count_full_elements(child) <= _count_full_elements(parent)


def _count_full_elements(module: torch.nn.Module) -> int:
    return sum(getattr(weight, "ds_numel", 0) for weight in module.parameters())


class _BlockGatherHook:
    """ZeRO-3 gathers one leaf module's weights at a time, so no replay could span two modules.

    Registered as the block's external parameters, they stay gathered for its whole backward. That is
    independent of the plan, so every rank issues the same collectives.
    """

    def __init__(self, block: torch.nn.Module) -> None:
        self._registered: list[torch.Tensor] | None = None
        self._handle = block.register_forward_pre_hook(self, prepend=True, with_kwargs=True)

    def __call__(self, block: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._registered is not None or not torch.is_grad_enabled():
            return
        self._registered = []
        # The engine releases a block's weights when the gradients of its positional inputs are ready.
        if not any(tensor.requires_grad for tensor in _torch.find_tensors(kwargs, objects=False)):
            fetched = set(map(id, _get_gathered_weights(block)))
            self._registered = [w for w in block.parameters() if _is_partitioned(w) and id(w) not in fetched]
        for weight in self._registered:
            sys.modules[_PARTITIONING].register_external_parameter(block, weight)

    def remove(self, block: torch.nn.Module) -> None:
        self._handle.remove()
        for weight in self._registered or ():
            sys.modules[_PARTITIONING].unregister_external_parameter(block, weight)


_torch.hide_from_compiler(_BlockGatherHook.__call__)


def release_blocks(model: torch.nn.Module) -> None:
    for block in model.modules():
        for hook in [hook for hook in _torch.get_pre_hooks(block) if isinstance(hook, _BlockGatherHook)]:
            hook.remove(block)


def _get_gathered_weights(module: Any) -> list[torch.Tensor]:
    """The weights that the engine fetches for `module`'s forward and backward."""
    own = module.parameters(recurse=getattr(module, "_z3_leaf", False))
    return [*filter(_is_partitioned, own), *getattr(module, "_external_params", {}).values()]


# ---- memory


def estimate_engine_memory(modules: Sequence[torch.nn.Module]) -> EngineMemory | None:
    if (engine := find_calling_object(_ENGINE)) is None:
        return None
    weights: list[Any] = list(engine.module.parameters())

    def tensors() -> list[torch.Tensor]:
        held = [vars(engine).get(name) for name in ("pipe_buffers", "pipe_recv_buf", "grad_layer")]
        found = _torch.find_tensors([*held, vars(engine.optimizer) if engine.optimizer else None])
        shards = [weight.ds_tensor for weight in filter(_is_partitioned, weights)]
        return [*shards, *(tensor for tensor in found if not _is_partitioned(tensor))]

    stage = engine.zero_optimization_stage()
    trained = [weight for weight in weights if weight.requires_grad]
    # These fill their buckets in gradient order. Tiling changes that order, possibly on some ranks only.
    tiles = not (stage >= 2 or (stage == 1 and engine.zero_overlap_comm())) or (stage < 3 and engine.dp_world_size == 1)
    memory = EngineMemory(tensors, tiles=tiles)
    if max_pending_forwards := getattr(engine, "num_pipe_buffers", 0):
        # The last pipeline stage retains its outputs, and through their graphs its inputs and their gradients.
        received = sum(tensor.nbytes for tensor in _torch.find_tensors(engine.pipe_recv_buf))
        memory = replace(
            memory,
            max_pending_forwards=max_pending_forwards,
            buffers=2 * max_pending_forwards * received * engine.is_last_stage(),
        )
    if stage < 2 or not trained:
        return memory
    itemsize, total = trained[0].element_size(), sum(_get_full_numel(weight) for weight in trained)
    bucket, largest = int(engine.zero_reduce_bucket_size()), max(map(_get_full_numel, trained))
    if stage == 2:  # buckets are allocated for each backward, and gradients live until their bucket is full
        buckets = bucket * (1 + engine.zero_overlap_comm()) * engine.zero_contiguous_gradients()
        reducing = buckets + min(bucket, total) + largest
        return replace(memory, reducing=reducing * itemsize, gradients=total * itemsize // engine.dp_world_size)
    # One unit's weights, their all-gather buffer, prefetched weights, and weights retained for reuse.
    unit = max(
        max(map(_get_full_numel, weights)), max(map(_count_full_elements, _find_blocks(engine.module)), default=0)
    )
    retained = min(engine.zero_max_live_parameters(), engine.zero_max_reuse_distance())
    gathered = unit + min(unit + engine.zero_prefetch_bucket_size() + retained, sum(map(_get_full_numel, weights)))
    reducing = 2 * min(bucket, total) + 2 * largest
    return replace(memory, gathered=int(gathered) * itemsize, reducing=reducing * itemsize, gradients=0)


def _get_full_numel(weight: torch.Tensor) -> int:
    return int(getattr(weight, "ds_numel", weight.numel()))
