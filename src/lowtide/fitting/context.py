"""What `ModelState` passes to an executor, and what the executor returns to it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..integrations.common import EngineMemory
from ..memory.model import BytesByDevice, ModelMemory
from ..offload.manager import OffloadManager
from ..profiling.cache import ProfileCache
from ..profiling.profile import Shapes
from ..profiling.timings import Timings
from .budget import Budget
from .memory_check import MemoryCheck
from .result import StepResult


@dataclass
class StepHistory:
    """The order in which a model's recent forwards and backwards ran."""

    #: For each recent step, the number of forwards between its forward and its backward.
    later_forward_counts: deque[int] = field(default_factory=lambda: deque([0], maxlen=64))
    backward_id: int | None = -1  # of the latest backward pass
    gradient_bytes: BytesByDevice = field(default_factory=Counter)  # the parameter gradients that it computes

    @property
    def has_overlapping_steps(self) -> bool:
        return any(self.later_forward_counts)


@dataclass
class StepCompletion:
    """Sent to `ModelState` at the end of a step's first backward pass."""

    result: StepResult | None  # None if the step had neither a profile nor saved tensors
    excess_bytes: dict[torch.device, int]  # over a strict budget
    is_recorded: bool = False
    had_pending_steps: bool = False
    memory_check: MemoryCheck | None = None  # for later steps that can run unrecorded


@dataclass
class StepContext:
    """The inputs of a step whose memory is counted."""

    owner: object  # identifies the fitted model
    budget: Budget
    exact: bool
    offload_manager: OffloadManager
    timings: Timings
    history: StepHistory
    profile_cache: ProfileCache
    model_memory: ModelMemory
    engine: EngineMemory
    workspace_bytes: int  # of one matrix product. Like an engine's gathered weights, it may exist at any time
    shapes: Shapes
    on_complete: Callable[[StepCompletion], None]
    #: Offloads optimizer state until that many bytes of a device are free, if it can. Returns the bytes freed.
    offload_optimizer_state: Callable[[torch.device, int], int]
    #: Added to the plan's margin, which the planner uses only if nothing else fits.
    reserved_bytes: BytesByDevice = field(default_factory=Counter)
