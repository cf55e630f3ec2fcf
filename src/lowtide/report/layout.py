"""A report's sentences and tables, as plain strings for both the terminal and the page."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..profiling.origins import HELD_BY_CALLER, NOT_REPLAYABLE, STORED_ON_CTX
from ..sizes import format_size
from .facts import DeviceReport, Facts, Point, Saved, Tensors

_MODULES_SHOWN = 24
_TENSORS_SHOWN = 8
_MIN_SHARE = 0.005  # of a table's total, below which a row is omitted or merged
_ADVICE_BY_REASON = {
    HELD_BY_CALLER: "the model returned it or something else refers to it; release it before backward",
    STORED_ON_CTX: "a custom Function set it as an attribute; use ctx.save_for_backward",
    NOT_REPLAYABLE: "running its operator again might give other bits; offload can still move it",
}


@dataclass
class Table:
    title: str
    headers: Sequence[str]
    align: str  # "l" or "r" for each column
    rows: list[list[str]]
    notes: Sequence[str] = ()
    total: bool = False  # whether the last row is the sum of the others

    def __post_init__(self) -> None:
        self.rows = [[escape_unprintable(cell) for cell in row] for row in self.rows]


def escape_unprintable(text: str) -> str:
    """Names come from the model, and must not inject terminal escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def get_basis(facts: Facts) -> str:
    return "estimated" if facts.estimated else "predicted"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:,.2f} s" if seconds else "-"


def format_slowdown(facts: Facts, extra_seconds: float) -> str:
    return f"+{extra_seconds / facts.plain_seconds:.0%}" if facts.plain_seconds else "-"


def format_empty(facts: Facts) -> str:
    return (
        f"lowtide: budget {facts.budget}. No step has run yet: report again after a backward. "
        "A step counts if it calls the model or its blocks with gradients on, and saves some activation."
    )


def format_heading(facts: Facts, part: DeviceReport) -> str:
    budget = facts.budget if part.budget is None else format_size(part.budget)
    return f"lowtide{' estimate' * facts.estimated} on {part.device}: budget {budget}"


def format_peaks(facts: Facts, part: DeviceReport) -> str:
    measured = "not measured" if part.measured is None else f"{format_size(part.measured)} measured"
    basis = get_basis(facts)
    return f"Peak: {format_size(part.predicted)} {basis}, {measured}; {format_size(part.plain)} {basis} without lowtide"


def format_cost(facts: Facts) -> str:
    streamed = f"{format_size(facts.streamed)} of weights are streamed in each forward. " if facts.streamed else ""
    if not facts.extra_seconds:
        return f"{streamed}Nothing is recomputed or offloaded."
    operators = f"{facts.replayed_operators:,} operator{'s' * (facts.replayed_operators != 1)}"
    return (
        f"{streamed}{operators} replayed; {format_seconds(facts.extra_seconds)} extra "
        f"{get_basis(facts)}, or about {format_slowdown(facts, facts.extra_seconds)} on a step."
    )


def create_peak_table(part: DeviceReport) -> Table:
    shares = {name: size / max(part.predicted, 1) for name, size in part.at_peak.items()}
    rows = [
        [name, format_size(part.at_peak[name]), f"{share:.0%}"] for name, share in shares.items() if share >= _MIN_SHARE
    ]
    notes = [f"The peak comes {escape_unprintable(part.moment)}."]
    if part.optimizer_step:
        notes.append(f"optimizer.step() reached {format_size(part.optimizer_step)}.")
    if part.offloaded_state:
        seconds = part.offloaded_state_seconds
        cost = f", and the latest optimizer step took {format_seconds(seconds)}" if seconds else ""
        notes.append(f"{format_size(part.offloaded_state)} of optimizer state is offloaded{cost}.")
    if part.reserved is not None and part.allocated is not None:
        notes.append(f"Now {format_size(part.allocated)} is allocated, and {format_size(part.reserved)} reserved.")
    elif part.reserved is not None:
        notes.append(f"The whole process now holds {format_size(part.reserved)} of RAM.")
    return Table("What fills the peak", ("At the peak", "Size", "Share"), "lrr", rows, notes)


def create_detail_tables(facts: Facts) -> list[Table]:
    tables = [_create_module_table(facts), _create_tensor_table("The largest saved tensors", "Plan", facts.largest)]
    # Omit negligible tensors, such as a loss or a seed, which are never freed.
    unfreed = [t for t in facts.unfreed if t.nbytes * t.count * 1000 >= facts.devices[0].predicted]
    tables.append(_create_tensor_table("What could not be freed", "Why", unfreed))
    reasons = dict.fromkeys(tensors.fate for tensors in unfreed[:_TENSORS_SHOWN])
    tables[-1].notes = [f"{reason.capitalize()}: {_ADVICE_BY_REASON[reason]}." for reason in reasons]
    decisions = [list(note.rpartition(": ")[::2]) for note in facts.tiling]
    tables.append(Table("Tiling", ("Starting at", "Decision"), "ll", decisions))
    return [table for table in tables if table.rows]


def create_budget_table(facts: Facts, points: Sequence[Point]) -> Table:
    rows = [
        [
            format_size(p.peak),
            format_seconds(p.extra_seconds),
            format_slowdown(facts, p.extra_seconds),
            "chosen" * p.chosen,
        ]
        for p in points
    ]
    return Table("Other budgets", ("Peak", "Extra time", "On a step", ""), "rrrl", rows)


def _create_module_table(facts: Facts) -> Table:
    """The largest rows, in the model's order, with repeated layers as one."""
    sizes: defaultdict[str, Saved] = defaultdict(Saved)
    seconds: defaultdict[str, float] = defaultdict(float)
    for name in facts.modules | facts.module_seconds:
        sizes[facts.folded[name]] += facts.modules.get(name, Saved())
        seconds[facts.folded[name]] += facts.module_seconds.get(name, 0.0)
    totals = {name: sum(vars(saved).values()) for name, saved in sizes.items()}
    min_bytes, min_seconds = _MIN_SHARE * sum(totals.values()), _MIN_SHARE * sum(seconds.values())
    significant = [name for name in sizes if totals[name] > min_bytes or seconds[name] > min_seconds]
    shown = sorted(significant, key=lambda name: -totals[name])[:_MODULES_SHOWN]
    for name in [name for name in sizes if name not in shown]:
        sizes["(others)"] += sizes.pop(name)
        seconds["(others)"] += seconds.pop(name)
    entries = [(name, saved, seconds[name]) for name, saved in sizes.items()]
    rows = [
        [name, *(format_size(n) if n else "-" for n in vars(saved).values()), format_seconds(time)]
        for name, saved, time in (*entries, ("total", facts.total, sum(seconds.values())))
    ]
    headers = ("Activations of", "Kept", "Recomputed", "Offloaded", "Replay")
    return Table("The plan for each module", headers, "lrrrr", rows, total=True)


def _create_tensor_table(title: str, disposition_header: str, groups: Sequence[Tensors]) -> Table:
    rows = [
        [
            t.module,
            t.operator,
            t.type or "",
            f"{t.count} x " * (t.count > 1) + format_size(t.nbytes),
            t.fate,
            f"{os.path.basename(t.source)}  {t.code or ''}".strip() if t.source else "",
        ]
        for t in groups[:_TENSORS_SHOWN]
        if t.nbytes * t.count >= _MIN_SHARE * sum(other.nbytes * other.count for other in groups)
    ]
    return Table(title, ("Module", "Operator", "Type", "Size", disposition_header, "Source"), "lllrll", rows)
