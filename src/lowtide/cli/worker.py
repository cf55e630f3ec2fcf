"""The process in which one of a command's measurements runs."""

from __future__ import annotations

from typing import Any

import torch

from ..bench.contenders import set_up
from ..bench.worker import serve
from ..bench.workload import Workload
from .job import Job
from .sources import open_source


def _load(fields: dict[str, Any]) -> Workload:
    job = Job(**fields)
    torch.manual_seed(0)
    source = open_source(job, job.target)
    workload = source.create_workload(source.batch, source.seq)
    workload.optimizer = job.make_optimizer(workload.model.parameters())
    return workload


if __name__ == "__main__":
    serve(_load, set_up)
