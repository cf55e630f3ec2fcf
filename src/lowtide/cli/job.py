"""The training step that a command line describes."""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from .. import _torch, devices
from ..bench.comparison import Comparison
from ..bench.workload import Workload
from ..errors import LowtideError
from .quantization import FORMATS, Quantization, quantize_layers


@dataclass(frozen=True)
class Job:
    """Plain values, so that it can be passed to another process. None means the model's default."""

    model: str
    device: str
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None
    autocast: str | None = None
    lora: int | None = None
    optimizer: str = "none"
    quantize: str | None = None  # a key of `FORMATS`
    accumulate: int = 1  # forwards per optimizer step
    fsdp: int | None = None  # the number of devices
    stream: bool = False

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Job:
        fields = {f.name: getattr(options, f.name) for f in dataclasses.fields(cls) if hasattr(options, f.name)}
        name = (options.device or next(iter(_torch.get_accelerator_modules()), "cpu")).strip().lower()
        try:
            device = torch.device("cuda" if name == "gpu" else name)
        except RuntimeError:
            raise LowtideError(f"--device {options.device} is not a device. Write it as cpu, cuda or cuda:1.") from None
        return dataclasses.replace(cls(**fields), device=str(device))

    @property
    def target(self) -> torch.device:
        return torch.device(self.device)

    @property
    def is_device_available(self) -> bool:
        kind = self.target.type
        return (
            kind == "cpu"
            or kind in _torch.get_accelerator_modules()
            or (kind == "mps" and torch.backends.mps.is_available())
        )

    def create_comparison(self) -> Comparison:
        if not self.is_device_available:
            raise LowtideError(f"Measuring needs the device, and this machine has no {self.device}.")
        if self.quantize or self.accumulate > 1 or self.fsdp or self.stream or self.optimizer == "adamw-8bit":
            raise LowtideError("--measure does not support --quantize, --accumulate, --fsdp, --stream or adamw-8bit.")
        return Comparison(self.model, f"{__package__}.worker", dataclasses.asdict(self))

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer | None:
        """An optimizer that has its state, from one step that changes nothing. None unless it is one of torch's."""
        if self.optimizer in ("none", "adamw-8bit"):
            return None
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        foreach = self.target != devices.CPU  # torch's default, which copies all the state at once
        kinds: dict[str, tuple[str, dict[str, float]]] = {
            "adamw": ("AdamW", {"foreach": foreach}),
            "adamw-fused": ("AdamW", {"fused": True}),
            "adafactor": ("Adafactor", {}),
            "sgd": ("SGD", {"momentum": 0.9, "foreach": foreach}),
        }
        name, options = kinds[self.optimizer]
        if not hasattr(torch.optim, name):
            raise LowtideError(f"torch {torch.__version__} has no {name}. Choose another --optimizer.")
        optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(trained, lr=0.0, **options)
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        return optimizer


class Source(Protocol):
    """Creates a job's workload at any size. `batch` and `seq` are the job's, or None if the model has no such size."""

    batch: int | None
    seq: int | None
    max_length: int | None

    def create_workload(self, batch: int | None, seq: int | None) -> Workload: ...


def prepare_for_training(job: Job, model: nn.Module, quantization: Quantization | None = None) -> nn.Module:
    """`model` in training mode, with the job's adapters. `quantization` is that of its config."""
    if quantization := FORMATS[job.quantize] if job.quantize else quantization:
        if not job.lora:
            raise LowtideError(f"The quantized weights of {job.model} cannot be trained. Add --lora.")
        quantize_layers(model, quantization)
    if job.lora:
        try:
            import peft
        except ImportError:
            raise LowtideError('--lora needs peft: pip install "lowtide[hf]".') from None
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora, target_modules="all-linear"), model)
        for parameter in model.parameters():  # as get_peft_model does
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LowtideError(f"{job.model} has no parameters to train.")
    return model.train()


def find_block_names(model: nn.Module) -> tuple[str, ...]:
    """The block classes to checkpoint: those that transformers marks, or else the largest class that repeats."""
    classes = {type(module).__name__: type(module) for module in model.modules()}
    marked = [
        n for n, cls in classes.items() if any(base.__name__ == "GradientCheckpointingLayer" for base in cls.__mro__)
    ]
    if named := marked or [name for name in getattr(model, "_no_split_modules", None) or () if name in classes]:
        return tuple(named)
    weights, counts = Counter[str](), Counter[str]()
    for parent in model.modules():
        for child in parent.children() if isinstance(parent, (nn.ModuleList, nn.Sequential)) else ():
            counts[type(child).__name__] += 1
            weights[type(child).__name__] += sum(parameter.numel() for parameter in child.parameters())
    return tuple(name for name, _ in weights.most_common() if counts[name] > 1)[:1]
