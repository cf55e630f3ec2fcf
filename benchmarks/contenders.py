"""The peers and drop-ins that are compared, besides the contenders that `lowtide bench` has."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.bench import contenders
from lowtide.bench.contenders import Contender, checkpoint_blocks


def _use_trl_offload(model: nn.Module) -> None:
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    _wrap_forward(model, get_act_offloading_ctx_manager(model, warn_if_no_head=False))


def _wrap_forward(model: nn.Module, context: Any) -> None:
    forward = model.forward

    def offloaded(**batch: Any) -> Any:
        with context:
            return forward(**batch)

    model.forward = offloaded


def _replace_loss(model: Any, compute_loss: Callable[..., torch.Tensor]) -> None:
    """Gives a causal language model `compute_loss(hidden, weight, targets)` in place of its head and loss."""
    language_model = model.get_base_model() if hasattr(model, "peft_config") else model
    if (head := language_model.get_output_embeddings()) is None:
        raise ValueError(f"A fused loss needs a causal language model, but got {type(language_model).__name__}.")

    def forward(labels: torch.Tensor, **batch: Any) -> torch.Tensor:
        hidden = language_model.base_model(**batch).last_hidden_state.flatten(0, 1)
        return compute_loss(hidden, head.weight, F.pad(labels[:, 1:], (0, 1), value=-100).flatten())

    model.forward = forward


def _use_liger_loss(model: nn.Module) -> None:
    """Only the loss is Liger's, so that the blocks run the same kernels in every row."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    fused_loss = LigerFusedLinearCrossEntropyLoss()
    _replace_loss(model, lambda hidden, weight, targets: fused_loss(weight, hidden, targets))


def _compile_model(model: nn.Module, memory_budget: float) -> None:
    """A backend for each value: a graph that is cached for the same backend would keep its first value."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: Any, inputs: Any) -> Any:
        with config.patch(activation_memory_budget=memory_budget):
            return compile_fx(graph, inputs)

    model.compile(backend=backend)


def set_up(model: nn.Module, blocks: Sequence[nn.Module], contender: Contender) -> None:
    match contender:
        case ["stack", *parts]:
            for part in parts:
                set_up(model, blocks, part)
        case ["share", share, part]:
            set_up(model, blocks[: round(share * len(blocks))], part)
        case ["transformers offload"]:
            model.activation_checkpointing_enable(offload=True)
        case ["save_on_cpu"]:
            _wrap_forward(model, torch.autograd.graph.save_on_cpu(pin_memory=True))
        case ["checkpoint + Liger loss"]:
            checkpoint_blocks(blocks)
            _use_liger_loss(model)
        case ["checkpoint + chunked loss", options]:
            checkpoint_blocks(blocks)
            chunking = nn.LinearCrossEntropyOptions(**options)
            _replace_loss(model, functools.partial(F.linear_cross_entropy, options=chunking))
        case ["activation_memory_budget", share]:
            _compile_model(model, share)
        case ["lowtide.checkpoint"]:
            checkpoint_blocks(blocks, lowtide.checkpoint)
        case ["checkpoint_wrapper", library, offload]:
            for block in blocks:
                importlib.import_module(library).checkpoint_wrapper(block, offload_to_cpu=offload)
        case ["OffloadActivations", offload, *host_limit]:
            options = dict(zip(["host_limit"], host_limit), offload=offload)
            _wrap_forward(model, lowtide.get_act_offloading_ctx_manager(model, warn_if_no_head=False, **options))
        case ["TRL offload"]:
            _use_trl_offload(model)
        case _:
            contenders.set_up(model, blocks, contender)
