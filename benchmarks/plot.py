"""Draws the README's plot of time against memory from the figures that `python -m benchmarks --json FILE` saved."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from lowtide.report.chart import BLUE, GREEN, GREY, ORANGE, Axis, Chart, Figure, select_unit

_WIDTH, _HEIGHT, _COLUMNS, _LEGEND = 320, 220, 3, 28
_COLOURS = {
    "plain PyTorch": GREY,
    "checkpointing": ORANGE,
    "selective checkpointing": "#9467bd",
    "checkpointing with Liger's loss": "#8c564b",
    "lowtide": BLUE,
    "lowtide with offload": GREEN,
}


def _get_family(contender: list[Any]) -> str | None:
    if contender[0] == "share":
        return _get_family(contender[2])
    if contender[0] == "lowtide":
        return "lowtide with offload" if contender[2] in ("disk", "host") else "lowtide"
    names = {
        "plain": "plain PyTorch",
        "selective": "selective checkpointing",
        "checkpoint + Liger loss": "checkpointing with Liger's loss",
    }
    return "checkpointing" if contender[0] in ("checkpoint", "subset") else names.get(contender[0])


def _draw_panel(name: str, rows: list[dict[str, Any]], top: float) -> Chart:
    highest = max(row["peak"] for row in rows)
    unit, scale = select_unit(highest)
    series = defaultdict(list)
    for row in rows:
        series[_get_family(row["contender"])].append((row["peak"] / scale, 100 * row["extra_time"]))
    name += " (modelled)" * any(row.get("modelled") for row in rows)
    x = Axis(f"{name}: peak, {unit}", 0, highest * 1.08 / scale, count=4)
    bottom = min(0, *(100 * row["extra_time"] for row in rows))
    chart = Chart(name, x, Axis("extra step time", bottom, top, "%"), _WIDTH, _HEIGHT)
    for family, points in series.items():
        if len(points) > 1:
            chart.add_line(sorted(points), _COLOURS[family])
        for point in points:
            chart.add_dot(point, _COLOURS[family], f"{family}: {point[0]:,.0f} {unit}, {point[1]:+.1f}%", 5)
    return chart


def draw(figures: dict[str, list[dict[str, Any]]]) -> str:
    """A panel for each workload, on one scale of time."""
    shown = {
        name: [row for row in rows if row["extra_time"] is not None and _get_family(row["contender"])]
        for name, rows in figures.items()
    }
    shown = {name: rows for name, rows in shown.items() if rows}
    all_rows = [row for rows in shown.values() for row in rows]
    width, height = _COLUMNS * _WIDTH, _LEGEND + -(-len(shown) // _COLUMNS) * _HEIGHT + 8
    figure = Figure("Extra step time against peak memory", width, height)
    figure.root.set("style", "background: white; color: #24292f")  # an image cannot follow the page's theme
    for family, colour in _COLOURS.items():
        if any(_get_family(row["contender"]) == family for row in all_rows):
            figure.add_legend_entry(family, colour)
    top = 110 * max(row["extra_time"] for row in all_rows)
    for index, (name, rows) in enumerate(shown.items()):
        position = {"x": index % _COLUMNS * _WIDTH, "y": _LEGEND + index // _COLUMNS * _HEIGHT}
        panel = _draw_panel(name, rows, top).root
        panel.attrib |= {key: str(value) for key, value in (position | {"width": _WIDTH, "height": _HEIGHT}).items()}
        figure.root.append(panel)
    ElementTree.indent(figure.root)
    return f"{figure}\n"


def load_gpu_figures(path: Path) -> dict[str, list[dict[str, Any]]]:
    """The rows of a JSON-lines file by workload, without those that are no point on a default trade-off curve."""
    figures = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        if "error" in row or row["varying_length"]:
            continue
        match row["contender"]:
            case ["lowtide", "min", *_] | ["lowtide", _, _, True]:  # "min" is off the time scale; True is `exact`
                continue
            case ["lowtide", budget, "auto", _]:
                row["contender"] = ["lowtide", budget, "host"]
        figures[row["workload"]].append(row)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("workloads", nargs="*", help="default: all in the file")
    parser.add_argument("--output", type=Path, default=Path("docs/memory-against-time.svg"))
    options = parser.parse_args()
    is_json_lines = options.figures.read_text().startswith('{"')  # the CPU suites' file is indented
    figures = load_gpu_figures(options.figures) if is_json_lines else json.loads(options.figures.read_text())
    if missing := set(options.workloads) - set(figures):
        parser.error(f"{options.figures} has no {', '.join(missing)}; it has {', '.join(figures)}")
    selected = {name: figures[name] for name in options.workloads or figures}
    if all(row["extra_time"] is None for rows in selected.values() for row in rows):
        parser.error(f"{options.figures} has no extra times to draw; they need a row for plain training")
    options.output.write_text(draw(selected))


if __name__ == "__main__":
    main()
