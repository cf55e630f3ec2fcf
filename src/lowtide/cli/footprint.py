"""What a job's weights, gradients and optimizer state take on one device, and what sharding or streaming adds."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from .. import _torch, devices
from ..memory.model import count_bytes
from ..planner.graph import Bytes
from ..profiling.profile import Profile
from .job import Job


class _Sizes(NamedTuple):
    weights: int
    gradients: int


@dataclass(frozen=True)
class _Sharding:
    """FSDP2 with a unit for each block, and the root unit for all other weights. Sizes are unsharded."""

    device_count: int
    root: _Sizes
    unit: _Sizes  # the largest block's
    head_gradients: int  # the root's gradients that are complete before any block's
    block_gradients: int

    def compute_backward_bytes(self, completed_bytes: Bytes) -> Bytes:
        """What backward adds at each event, by which `completed_bytes` of unsharded gradients are complete."""
        head_bytes = np.minimum(completed_bytes, self.head_gradients)
        in_blocks = (completed_bytes > head_bytes) & (completed_bytes - head_bytes < self.block_gradients)
        # A block's weights, its gradients, and the previous block's gradients that are being reduced.
        added = head_bytes - head_bytes // self.device_count + in_blocks * (self.unit.weights + 2 * self.unit.gradients)
        added[:, -1] = max(2 * self.root.gradients - self.root.weights, 0)  # its gradients are copied for reduction
        return added


@dataclass(frozen=True)
class Footprint:
    """In bytes, per device."""

    weights: int
    gradients: int
    state: int
    accumulates: bool = False  # the gradients are allocated before the forward
    gathered: int = 0  # weights that are on the device only during a step
    sharding: _Sharding | None = None

    def adjust_profile(self, profile: Profile) -> Profile:
        """A copy of a single device's `profile`, without its plans, for this footprint."""
        gradients = profile.gradients
        if sharding := self.sharding:
            added = sharding.compute_backward_bytes(gradients.parameter_bytes)
            gradients = dataclasses.replace(
                gradients,
                peak_bytes=gradients.peak_bytes + added,
                parameter_bytes=gradients.parameter_bytes // sharding.device_count,
            )
        return dataclasses.replace(profile, gradients=gradients, plan_entries=[])


def compute_footprint(job: Job, model: nn.Module, blocks: list[nn.Module], state_bytes: int) -> Footprint:
    """With all weights on the device, or sharded as `job` specifies."""
    total, accumulates = _count_module_bytes(model), job.accumulate > 1
    if (device_count := job.fsdp) is None:
        return Footprint(total.weights, total.gradients, state_bytes, accumulates)
    in_blocks = _count_module_bytes(nn.ModuleList(blocks))
    root = _Sizes(total.weights - in_blocks.weights, total.gradients - in_blocks.gradients)
    unit = max(map(_count_module_bytes, blocks), default=in_blocks)
    embeddings = _count_module_bytes(nn.ModuleList(m for m in model.modules() if isinstance(m, nn.Embedding)))
    sharding = _Sharding(device_count, root, unit, max(root.gradients - embeddings.gradients, 0), in_blocks.gradients)
    weights, gradients, state = (-(-nbytes // device_count) for nbytes in (*total, state_bytes))
    # The root stays gathered, beside an all-gather buffer.
    return Footprint(weights, gradients, state, accumulates, root.weights + unit.weights, sharding)


def compute_streamed_footprint(model: nn.Module) -> Footprint:
    """The running operator's weight is on the device, and the gradients and optimizer state are on the host."""
    return Footprint(0, 0, 0, gathered=max(parameter.nbytes for parameter in model.parameters()))


def _count_module_bytes(module: nn.Module) -> _Sizes:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return _Sizes(count_tensor_bytes(*module.parameters(), *module.buffers()), count_tensor_bytes(trained))


def count_tensor_bytes(*trees: object) -> int:
    return count_bytes(_torch.find_tensors(trees), {})[devices.CPU]
