"""Runs contenders in fresh processes, and tabulates their peaks and times."""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.text import Text

from ..errors import LowtideError
from ..sizes import MIB

# glibc retains freed memory, and page faults favour whatever allocates less. So peaks are measured with
# every tensor unmapped when it is freed, and times with none unmapped. Huge pages only speed up the former.
_PEAK_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_TIMING_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


@dataclass
class Row:
    label: str
    contender: list[Any]
    result: dict[str, Any]  # "peak", "hashes" and "flops", or "error"
    seconds: list[float] = field(default_factory=list)


class Comparison:
    """`worker` names a module that calls `serve`, and `source` selects its workload. Add plain PyTorch first."""

    def __init__(self, name: str, worker: str, source: Any) -> None:
        self.name, self._worker, self._source = name, worker, source
        self.rows: list[Row] = []

    def add(self, label: str, *contender: Any, steps: int = 1, accumulate: bool = False) -> int | None:
        """Measure a contender's peak. None if it could not run."""
        result = self._run_worker(f"peak of {label}", "peak", contender, steps, accumulate)
        self.rows.append(Row(label, list(contender), result))
        return self.rows[-1].result.get("peak")

    def add_fewest_blocks(self, budgets: list[int], plain: int, full_peaks: dict[str, int]) -> None:
        """Checkpointing of as few blocks as meet each budget. `full_peaks` has each method's peak on every block."""
        for result in self._run_worker("fewest blocks", "fewest_blocks", budgets, plain, full_peaks):
            method, count = result["contender"]
            label = f"{'selective ' * (method == 'selective')}checkpoint, first {count} blocks"
            self.rows.append(Row(label, [method, count], result))

    def measure_times(self, rounds: int) -> None:
        timed = [row for row in self.rows if "peak" in row.result]
        timings = self._run_worker(f"{rounds} timed rounds", "times", [row.contender for row in timed], rounds)
        if isinstance(timings, dict):
            raise LowtideError(f"The contenders ran separately, but not interleaved: {timings['error']}.")
        for row, seconds in zip(timed, timings):
            row.seconds = seconds

    def _run_worker(self, description: str, task: str, *arguments: Any) -> Any:
        command = [sys.executable, "-m", self._worker, json.dumps([task, self._source, *arguments])]
        environment = os.environ | (_TIMING_ENVIRONMENT if task == "times" else _PEAK_ENVIRONMENT)
        with show_progress(f"{self.name}: {description}"):
            process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode == -getattr(signal, "SIGKILL", 9):  # as sent by the OOM killer
            return {"error": "killed, probably out of memory"}
        if process.returncode:
            errors = re.findall(
                r"^(?:lowtide\.\w+: |(?=[\w.]*(?:Error|Exception)\b))(.*)", process.stderr, re.MULTILINE
            )
            cause = errors[-1] if errors else f"exit status {process.returncode}"
            raise LowtideError(f"Measuring the {description} failed: {cause}") from RuntimeError(process.stderr)
        return json.loads(process.stdout.splitlines()[-1])

    def get_figures(self) -> list[dict[str, Any]]:
        """A record for each row, in bytes and seconds. What was not measured is None."""
        plain, records = self.rows[0], []
        for row in self.rows:
            ratios = [seconds / base - 1 for seconds, base in zip(row.seconds, plain.seconds)]
            pairs = list(zip(row.result.get("hashes", ()), plain.result.get("hashes", ())))
            flops, plain_flops = row.result.get("flops"), plain.result.get("flops")
            records.append(
                {
                    "label": row.label,
                    "contender": row.contender,
                    "budget": row.contender[1] if row.contender[0] == "lowtide" else None,
                    "peak": row.result.get("peak"),
                    "seconds": statistics.median(row.seconds) if row.seconds else None,
                    "extra_time": statistics.median(ratios) if ratios else None,
                    "replayed_flops": flops / plain_flops - 1 if flops and plain_flops else None,
                    "same_bits": all(a == b for a, b in pairs) if pairs else None,
                    "tiled": row.result.get("tiled", False),
                    "own": row.result.get("own"),
                    "error": row.result.get("error"),
                }
            )
        return records

    def format_table(self) -> str:
        """In Markdown, with the columns lined up for a terminal."""
        lines = [_format_cells(figures) for figures in self.get_figures()]
        lines[0] |= dict.fromkeys(("Extra time", "Replayed FLOPs", "Same bits"), "")  # the others are compared with it
        titles = [title for title in lines[0] if any(line[title] for line in lines)]
        cells = [
            [self.name, *titles],
            *([row.label, *(line[title] for title in titles)] for row, line in zip(self.rows, lines)),
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells))
        cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
        return "\n".join(
            f"| {' | '.join([label.ljust(first), *map(str.rjust, rest, widths)])} |" for label, *rest in cells
        )


def _format_cells(row: dict[str, Any]) -> dict[str, str]:
    def format_cell(key: str, format_spec: str, unit: int = 1) -> str:
        return "" if row[key] is None else format(row[key] / unit, format_spec)

    return {
        "Budget, MiB": row["budget"] if isinstance(row["budget"], str) else format_cell("budget", ",.0f", MIB),
        "Peak, MiB": row["error"] or format_cell("peak", ",.0f", MIB),
        "Step's own, MiB": format_cell("own", ",.0f", MIB),
        "Step, s": format_cell("seconds", ".3f"),
        "Extra time": format_cell("extra_time", "+.1%"),
        "Replayed FLOPs": format_cell("replayed_flops", "+.1%"),
        "Same bits": {True: "yes", False: "no, tiled" if row["tiled"] else "no", None: ""}[row["same_bits"]],
    }


def show_progress(description: str) -> Any:
    """A context manager that shows `description` on standard error: as a spinner in a terminal, or as a log line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        print(f"{description}...", file=sys.stderr, flush=True)
    return console.status(Text(description))
