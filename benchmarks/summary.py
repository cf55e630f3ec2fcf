"""Compares lowtide's rows with the best peer that meets the same peak."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import mean
from typing import Any

from lowtide.bench.worker import BUDGET_TOLERANCE

Figures = list[dict[str, Any]]
_MEASURES = {"extra_time": "extra time", "replayed_flops": "replayed FLOPs"}


def _pair_with_best_peer(rows: Figures, measure: str) -> list[tuple[float, float]]:
    """For each budget in bytes without offload, lowtide's figure and the best peer's."""
    rows = [row for row in rows if row.get(measure) is not None]
    peers, pairs = [row for row in rows if row["contender"][0] in ("plain", "checkpoint", "subset", "selective")], []
    for row in rows:
        if isinstance(row["budget"], int) and not row["contender"][2]:
            allowed = max(row["budget"], row["peak"]) * BUDGET_TOLERANCE
            if candidates := [peer[measure] for peer in peers if peer["peak"] <= allowed]:
                pairs.append((row[measure], min(candidates)))
    return pairs


def format_summary(workloads: Iterable[Figures]) -> str:
    """A line of averages, over the budgets of all `workloads`. The best peer may differ between the measures."""
    workloads, parts = list(workloads), []
    for measure, name in _MEASURES.items():
        if pairs := [pair for rows in workloads for pair in _pair_with_best_peer(rows, measure)]:
            ours, theirs = map(mean, zip(*pairs))
            parts.append(f"{name} {ours:+.1%} against {theirs:+.1%}")
    return f"Recompute only, on average, against the best peer at each peak: {'; '.join(parts)}" if parts else ""
