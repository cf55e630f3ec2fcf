"""torch's own engines: DDP, FSDP2 and pipelining."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from .common import EngineMemory, find_calling_object
from .sharding_units import ShardingUnit


def find_sharding_units(modules: Sequence[torch.nn.Module]) -> list[ShardingUnit]:
    return [
        ShardingUnit(module, functools.partial(_get_gathered_weights, groups))
        for module, groups in _torch.get_fsdp_groups(modules)
    ]


def _get_gathered_weights(groups: Sequence[Any]) -> list[torch.Tensor]:
    return [weight for group in groups for weight in _torch.get_fsdp_gathered_parameters(group)]


def estimate_engine_memory(modules: Sequence[torch.nn.Module]) -> EngineMemory:
    sharded = _torch.get_fsdp_groups(modules)
    memory = _estimate_fsdp_memory(sharded) if sharded else EngineMemory(buffers=_count_ddp_bucket_bytes())
    if (stage := find_calling_object("torch.distributed.pipelining.stage")) is None:
        return memory
    buffers = [vars(stage).get(name) for name in ("args_recv_info", "grad_recv_info", "bwd_cache")]
    # A micro-batch between the two parts of its backward holds gradients as well as activations.
    max_pending_forwards = 2 * (stage.chunks or 1)
    return dataclasses.replace(
        memory,
        tensors=lambda: [*memory.tensors(), *_torch.find_tensors(buffers)],
        max_pending_forwards=max_pending_forwards,
    )


def _count_ddp_bucket_bytes() -> int:
    if (ddp := find_calling_object("torch.nn.parallel.distributed")) is None:
        return 0
    trained = (weight for weight in ddp.parameters() if weight.requires_grad)
    return sum(weight.nbytes for weight in trained if not ddp.gradient_as_bucket_view or weight.grad is None)


def _estimate_fsdp_memory(sharded: Sequence[tuple[torch.nn.Module, Sequence[Any]]]) -> EngineMemory:
    groups = list({id(group): group for _, groups in sharded for group in groups}.values())
    shards = [_torch.get_fsdp_sizes(group) for group in groups]
    # The outermost unit encloses the others, so its weights and their gradients stay allocated.
    persistent = [shard for index, shard in enumerate(shards) if not index or not shard.reshards]
    transient = max((shard.weights for shard in shards[1:] if shard.reshards), default=0)
    # Unless it reshards, the outermost unit is gathered before there are any activations.
    largest = max(shard.weights for shard in (shards if shards[0].reshards else shards[1:] or shards))
    reduced = max(shard.gradients for shard in shards[1:] or shards)
    return EngineMemory(
        lambda: [gradient for group in groups for gradient in _torch.get_fsdp_gradients(group)],
        # One unit's weights, their all-gather buffer, and the next unit's.
        gathered=sum(shard.weights for shard in persistent) + transient + 2 * largest,
        # One unit's gradients, the copy that is reduced, and the previous unit's.
        reducing=shards[0].gradients + 3 * reduced,
        gradients=sum(shard.unallocated_grad_bytes for shard in shards),
    )


def is_split_backward(weights: Sequence[torch.Tensor]) -> bool:
    """Whether the running backward is a pipeline's pass for the inputs alone, with the weights' to follow."""
    if "torch.distributed.pipelining" not in sys.modules or torch.is_grad_enabled() or not _torch.retains_graph():
        return False
    return bool(weights) and not any(map(_torch.will_reach, weights))
