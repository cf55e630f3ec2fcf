"""Prints the GPU suite's rows as a Markdown table, one line at a time."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

_GIB = 2**30
_LABEL_WIDTHS = (12, 15)


class _Column(NamedTuple):
    title: str
    key: str
    format_spec: str
    unit: int = 1

    def format_cell(self, row: dict[str, Any]) -> str:
        value = row.get(self.key)
        return "" if value is None else format(value / self.unit, self.format_spec)


_COMMON_COLUMNS = (
    _Column("Peak GiB", "peak", ".2f", _GIB),
    _Column("Reserved", "reserved", ".2f", _GIB),
    _Column("Step ms", "step_ms", ",.1f"),
    _Column("Extra time", "extra_time", "+.1%"),
    _Column("Host fwd", "forward_host_ms", ",.0f"),
    _Column("Host bwd", "backward_host_ms", ",.0f"),
    _Column("First step", "first_step_ms", ",.0f"),
)
_MEASURED_COLUMNS = (_Column("Grad error", "gradient_error", ".1g"),)
_MODELLED_COLUMNS = (_Column("Launches", "launch_count", ",.0f"), _Column("Host waits", "host_wait_count", ",.0f"))


class Table:
    def __init__(self, modelled: bool) -> None:
        self._modelled = modelled
        self._columns = _COMMON_COLUMNS + (_MODELLED_COLUMNS if modelled else _MEASURED_COLUMNS)
        self._rows: list[dict[str, Any]] = []

    def print_row(self, row: dict[str, Any]) -> None:
        if not self._rows:
            self._print_header(row)
        self._rows.append(row)
        remarks = [_shorten(row["error"], 100)] if "error" in row else []
        if row.get("warnings"):
            remarks.append(f"warnings: {len(row['warnings'])}")
        if row.get("gradient_reference", "plain") != "plain":
            remarks.append(f"gradients against {row['gradient_reference']}")
        cells = (column.format_cell(row) for column in self._columns)
        self._print_line((row["workload"], row["setup"]), cells, "; ".join(remarks))

    def print_notes(self) -> None:
        """Prints what does not fit in a cell: warnings and the top of each kernel profile."""
        for row in self._rows:
            notes = [f"warning: {_shorten(message, 300)}" for message in row.get("warnings", ())]
            profile = list(row.get("profile", {}).items())[:10]
            notes += [f"{total_ms:,.1f} ms in {count:,} calls: {name[:90]}" for name, (count, total_ms) in profile]
            if notes:
                print(f"\n{row['workload']}={row['setup']}", *notes, sep="\n- ", flush=True)

    def _print_header(self, row: dict[str, Any]) -> None:
        source = "Modelled, not measured: an H100 on drycuda" if self._modelled else "Measured on "
        device = "" if self._modelled else row.get("device", "a GPU")
        version = f", with torch {row['torch']}" if "torch" in row else ""
        print(f"{source}{device}{version}. Times are in ms.\n")
        self._print_line(("Workload", "Setup"), (column.title for column in self._columns), "Remarks")
        rules = ("-" * (len(column.title) - 1) + ":" for column in self._columns)
        self._print_line(("-" * width for width in _LABEL_WIDTHS), rules, "-------")

    def _print_line(self, labels: Iterable[str], cells: Iterable[str], remarks: str) -> None:
        aligned = [cell.rjust(len(column.title)) for cell, column in zip(cells, self._columns)]
        print("|", " | ".join([*map(str.ljust, labels, _LABEL_WIDTHS), *aligned, remarks]), "|", flush=True)


def _shorten(text: str, width: int) -> str:
    return textwrap.shorten(text.replace("|", "/"), width, placeholder="...")
