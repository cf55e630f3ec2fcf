"""A model with a batch: one training step, ready to run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import LowtideError


def find_loss(output: Any) -> torch.Tensor:
    """The loss that a model computed itself."""
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise LowtideError(
            f"The model returned a {type(output).__name__} with no loss in it. "
            "Have your function return (model, inputs, loss), where loss(output) gives a scalar."
        )
    return loss


@dataclass
class Workload:
    model: nn.Module
    batch: dict[str, Any]  # the model's keyword arguments
    block: tuple[str, ...]  # the class names of the blocks to checkpoint
    loss: Callable[[Any], torch.Tensor] = find_loss
    args: tuple[Any, ...] = ()
    divisible: bool = True  # whether the first row of each input makes a batch too
    autocast: str | None = None  # a dtype's name
    optimizer: torch.optim.Optimizer | None = None  # never stepped, but its state occupies memory

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if type(module).__name__ in self.block]

    def forward(self, model: nn.Module, rows: slice = slice(None)) -> Any:
        def select_rows(item: Any) -> Any:
            return item[rows] if torch.is_tensor(item) and item.dim() and rows != slice(None) else item

        dtype = getattr(torch, self.autocast) if self.autocast else None
        with torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext():
            return model(*map(select_rows, self.args), **{name: select_rows(item) for name, item in self.batch.items()})

    def step(self, model: nn.Module, rows: slice = slice(None)) -> torch.Tensor:
        loss = self.loss(self.forward(model, rows))
        loss.backward()
        return loss.detach()
