"""`lowtide bench`: plain PyTorch, checkpointing and lowtide, measured side by side."""

from __future__ import annotations

import argparse
import json

from .. import devices
from ..errors import LowtideError
from ..fitting.budget import Budget
from ..offload.manager import OffloadSettings
from .job import Job


def run(options: argparse.Namespace) -> str:
    job, backend = Job.from_options(options), OffloadSettings.parse(options.offload, None, None).backend
    requested = None if options.budget is None else Budget.parse(options.budget)
    comparison = job.create_comparison()
    comparison.add("plain", "plain", steps=2)
    checkpoint_peak = comparison.add("checkpoint, every block", "checkpoint")
    comparison.add("selective checkpoint", "selective")
    budget = (
        (int(requested.amount) if requested.form == "bytes" else str(requested))
        if requested
        else checkpoint_peak or "min"
    )
    comparison.add("lowtide", "lowtide", budget, None, options.exact, steps=2)
    if backend == "disk" or (backend and devices.has_dedicated_memory(job.target)):
        backend = "disk" if backend == "disk" else "host"
        comparison.add(f"lowtide, {backend}", "lowtide", budget, backend, options.exact, steps=2)
    if not any("peak" in row.result for row in comparison.rows):
        raise LowtideError(
            f"No contender could run a step ({comparison.rows[0].result['error']}). Try a smaller batch."
        )
    comparison.measure_times(options.rounds)
    return json.dumps({job.model: comparison.get_figures()}, indent=1) if options.json else comparison.format_table()
