"""The memory-saving methods of every comparison. Each is specified by a list such as ["subset", 6]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..api import fit
from .flops import EXPENSIVE

Contender = Sequence[Any]
#: Configures a model and its blocks for a contender.
SetUp = Callable[[nn.Module, Sequence[nn.Module], Contender], None]


def checkpoint_blocks(blocks: Sequence[nn.Module], wrapper: Callable[..., Any] = checkpoint, **options: Any) -> None:
    for block in blocks:
        block.forward = partial(wrapper, block.forward, use_reentrant=False, **options)


def set_up(model: nn.Module, blocks: Sequence[nn.Module], contender: Contender) -> None:
    match contender:
        case ["plain"]:
            pass
        case ["checkpoint"]:
            checkpoint_blocks(blocks)
        case ["subset", count]:  # the first blocks, whose activations live longest
            checkpoint_blocks(blocks[:count])
        case ["selective", *count]:
            from torch.utils.checkpoint import create_selective_checkpoint_contexts  # torch 2.4 lacks it

            aten = torch.ops.aten
            saved = [getattr(aten, name).default for name in (*EXPENSIVE, "_grouped_mm") if hasattr(aten, name)]
            chosen = blocks[: count[0]] if count else blocks
            checkpoint_blocks(chosen, context_fn=partial(create_selective_checkpoint_contexts, saved))
        case ["lowtide", budget, offload, *more]:
            fit(model, budget, offload=offload, **dict(zip(("exact", "host_limit"), more)))
        case _:
            raise ValueError(f"Unknown contender: {contender}")
