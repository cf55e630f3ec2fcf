"""The number of ranks that share this host's memory and disks."""

from __future__ import annotations

import os
import re

import torch

# As set by torchrun and accelerate, DeepSpeed, Open MPI, MPICH and Slurm.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def get_local_rank_count() -> int:
    """Read from the environment, since a collective would hang unless every rank called it."""
    for name in _LOCAL_SIZE_VARIABLES:
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):  # Slurm writes "4(x2)"
            return int(count[0])
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    world_size = torch.distributed.get_world_size()  # without a launcher, assume one host unless it has fewer devices
    return min(world_size, torch.cuda.device_count() or world_size)
