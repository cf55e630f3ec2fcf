"""The CPU suites: resident-set peaks and step times, as a Markdown table per workload."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import torch

from lowtide.bench.comparison import Comparison

from .summary import format_summary
from .workloads import CAUSAL

# Options of torch's linear_cross_entropy: the defaults, and tuned for memory.
_CHUNKS = {"default": {}, "small chunks": {"batch_chunk_size": 256, "chunking_method": None, "acc_policy": "balanced"}}


def _add_lowtide(comparison: Comparison, label: str, budget: int | str, offload: str | None, **options: bool) -> int:
    """Returns its peak, or 0 if it could not run."""
    label = f"lowtide{f', {offload}' if offload else ''} ({label})"
    return comparison.add(label, "lowtide", budget, offload, steps=2, **options) or 0


def _add_baselines(comparison: Comparison) -> tuple[int | None, int | None]:
    return comparison.add("plain", "plain", steps=2), comparison.add("checkpoint, every block", "checkpoint")


def run_fit_suite(comparison: Comparison) -> None:
    plain, checkpoint_peak = _add_baselines(comparison)
    if checkpoint_peak is None:
        return
    selective = comparison.add("selective checkpoint", "selective")
    budgets = {"checkpoint's peak": checkpoint_peak}
    if plain:
        budgets |= {
            f"{part}/3 of the way to plain's": checkpoint_peak + (plain - checkpoint_peak) * part // 3
            for part in (1, 2)
        }
    # Where lowtide's own objects make it exceed a budget, its peers get the same peak.
    peaks = [max(budget, _add_lowtide(comparison, label, budget, None)) for label, budget in budgets.items()]
    if plain:
        comparison.add_fewest_blocks(
            peaks, plain, {"subset": checkpoint_peak} | ({"selective": selective} if selective else {})
        )
    _add_lowtide(comparison, "checkpoint's peak", checkpoint_peak, "disk")
    comparison.add("lowtide, defaults", "lowtide", "auto", "auto", steps=2)


def run_quick_suite(comparison: Comparison) -> None:
    if checkpoint_peak := _add_baselines(comparison)[1]:
        _add_lowtide(comparison, "checkpoint's peak", checkpoint_peak, None)
        _add_lowtide(comparison, "checkpoint's peak", checkpoint_peak, "disk")


def run_compile_suite(comparison: Comparison) -> None:
    run_quick_suite(comparison)
    for share in (1.0, 0.5, 0.1):
        comparison.add(f"torch.compile, activation_memory_budget={share}", "activation_memory_budget", share)


def run_dropins_suite(comparison: Comparison) -> None:
    _add_baselines(comparison)
    comparison.add("lowtide.checkpoint", "lowtide.checkpoint")
    for label, library in (("FairScale's", "fairscale.nn"), ("lowtide's", "lowtide")):
        comparison.add(f"{label} checkpoint_wrapper", "checkpoint_wrapper", library, False)
    comparison.add("lowtide's OffloadActivations, disk", "OffloadActivations", "disk")


def run_floor_suite(comparison: Comparison) -> None:
    add, name = functools.partial(comparison.add, accumulate=True), comparison.name
    comparison.add("plain", "plain")
    add("checkpoint, every block", "checkpoint")
    if name.startswith(CAUSAL) and hasattr(torch.nn, "LinearCrossEntropyOptions"):
        peaks = [add(f"checkpoint + chunked loss, {how}", "checkpoint + chunked loss", c) for how, c in _CHUNKS.items()]
        if budget := min(filter(None, peaks), default=None):
            _add_lowtide(comparison, "that stack's peak", budget, "disk")
    for offload in (None, "disk"):
        _add_lowtide(comparison, "min", "min", offload, accumulate=True)


SUITES = {
    "fit": run_fit_suite,
    "quick": run_quick_suite,
    "dropins": run_dropins_suite,
    "compile": run_compile_suite,
    "floor": run_floor_suite,
}


def run_suite(suite: str, workloads: list[str], rounds: int, output_path: Path | None) -> None:
    figures = json.loads(output_path.read_text()) if output_path and output_path.exists() else {}
    for name in workloads:
        comparison = Comparison(name, "benchmarks.worker", name)
        SUITES[suite](comparison)
        comparison.measure_times(rounds)
        figures[name] = comparison.get_figures()
        print(
            comparison.format_table(),
            *filter(None, [format_summary([figures[name]])]),
            sep="\n\n",
            end="\n\n",
            flush=True,
        )
        if output_path:
            output_path.write_text(json.dumps(figures, indent=1) + "\n")
    if len(figures) > 1 and (line := format_summary(figures.values())):
        print(f"All {len(figures)} workloads. {line}")
