"""The fields of a report. Sizes are in bytes, and times in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch


@dataclass
class Saved:
    """Bytes of activations, by placement."""

    kept: int = 0
    recomputed: int = 0
    offloaded: int = 0

    def __add__(self, other: Saved) -> Saved:
        return Saved(self.kept + other.kept, self.recomputed + other.recomputed, self.offloaded + other.offloaded)


@dataclass
class Timeline:
    """`levels` has the predicted bytes in each slot: the forward's operators, the loss at index `turn`, backward."""

    levels: list[int]
    turn: int
    label: str


@dataclass
class DeviceReport:
    """`budget` is None for "min", and `measured` where nothing measured the peak."""

    device: torch.device
    budget: int | None
    plain: int
    predicted: int
    measured: int | None
    moment: str
    at_peak: dict[str, int]
    timeline: Timeline = field(repr=False)
    plain_timeline: Timeline = field(repr=False)
    optimizer_step: int | None = None  # the highest peak observed in one
    offloaded_state: int = 0  # optimizer state in host memory or on disk, at the time of the report
    offloaded_state_seconds: float | None = None  # the latest optimizer step, which copied it through the device
    # At the time of the report. On the CPU, `allocated` is None and `reserved` is the resident set size.
    allocated: int | None = None
    reserved: int | None = None


@dataclass
class Tensors:
    """`count` tensors of `nbytes` each, which the same line created in repeated layers."""

    module: str
    operator: str
    type: str | None  # such as "float32[8, 128]"
    nbytes: int
    fate: str  # "kept", "recomputed" or "offloaded"; or why it could not be freed
    source: str | None  # "file:line"
    code: str | None
    count: int = 1


@dataclass
class Point:
    """A plan that some budget would give."""

    peak: int
    extra_seconds: float
    chosen: bool = False


@dataclass(repr=False)
class Facts:
    budget: str
    devices: list[DeviceReport] = field(default_factory=list)
    modules: dict[str, Saved] = field(default_factory=dict)
    total: Saved = field(default_factory=Saved)
    streamed: int = 0  # bytes of weights that the forward copies from host memory
    replayed_operators: int = 0
    extra_seconds: float = 0.0  # predicted
    module_seconds: dict[str, float] = field(default_factory=dict)  # spent on replay
    folded: dict[str, str] = field(default_factory=dict)  # the name that each module shares with its repeated layers
    plain_seconds: float = 0.0  # estimated from the forward's operators
    largest: list[Tensors] = field(default_factory=list)
    unfreed: list[Tensors] = field(default_factory=list)
    tiled: bool = False  # so results may round differently from plain PyTorch's
    tiling: list[str] = field(default_factory=list)  # what was tiled, and what could not be
    notes: list[str] = field(default_factory=list)
    estimated: bool = False  # no real step has run
