"""A report for a terminal or a log. It adds only ASCII, which any console can encode."""

from __future__ import annotations

import io
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import rich.table
from rich.box import Box
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement

from . import layout
from .facts import Facts

_RULES = Box("    \n    \n -- \n    \n    \n -- \n    \n    \n", ascii=True)
Block = str | layout.Table


def create_blocks(facts: Facts) -> list[Block]:
    blocks: list[Block] = []
    for part in facts.devices:
        blocks += (
            f"{layout.format_heading(facts, part)}\n{layout.format_peaks(facts, part)}",
            layout.create_peak_table(part),
        )
    return [
        *blocks,
        *map(_move_source_below, layout.create_detail_tables(facts)),
        "\n".join([layout.format_cost(facts), *facts.notes]),
    ]


def render(parts: Iterable[Block]) -> str:
    output, width = io.StringIO(), min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)
    console = Console(
        file=output, width=width, markup=False, emoji=False, highlight=False, force_jupyter=False, color_system=None
    )
    for part in parts:
        if isinstance(part, str):
            console.print(part)
        else:
            console.print(part.title, _create_grid(part), *part.notes, sep="\n")
        console.print()
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines()).strip("\n")


def _create_grid(table: layout.Table) -> rich.table.Table:
    grid = rich.table.Table(box=_RULES, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, (header, side) in enumerate(zip(table.headers, table.align)):
        grid.add_column(
            header,
            justify="right" if side == "r" else "left",
            overflow="fold",
            no_wrap=index > 0 and header != "Decision",
        )
    for name, *cells in table.rows:
        grid.add_row(_DottedName(name), *cells)
    return grid


@dataclass
class _DottedName:
    """Wraps after a dot or a space. rich would fold a module's name at any character."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self.text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[str]:
        for paragraph in self.text.split("\n"):
            line = ""
            for word in re.split(r"(?<=[. ])(?!py:| )", paragraph):
                if line.strip() and len((line + word).rstrip()) > options.max_width:
                    yield line.rstrip()
                    line = "  "
                line += word
            yield line


def _move_source_below(table: layout.Table) -> layout.Table:
    """A terminal is too narrow for a column of code, so the operator and its line go under the name."""
    if table.headers[-1] == "Source":
        table.rows = [
            [f"{name}\n  {operator} at {source.partition('  ')[0]}".removesuffix(" at "), *rest]
            for name, operator, *rest, source in table.rows
        ]
        table.headers, table.align = ("Made by", *table.headers[2:-1]), table.align[1:-1]
    return table
