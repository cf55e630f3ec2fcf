"""A report as HTML without scripts or external resources."""

from __future__ import annotations

from collections.abc import Sequence

import jinja2
import numpy as np

from ..sizes import format_size
from . import layout
from .chart import BLUE, GREY, ORANGE, XY, Axis, Chart, select_unit
from .facts import DeviceReport, Facts, Point

_LOSS_BEGINS, _LOSS_ENDS = 0.4, 0.44  # on the timeline's axis, which counts operators and not seconds
_POINTS_DRAWN = 400  # in each half of a step


def render(facts: Facts, points: Sequence[Point], preamble: Sequence[str | layout.Table], is_document: bool) -> str:
    """`preamble` precedes the report. Unless `is_document`, the result is a fragment for a notebook."""
    loader = jinja2.PackageLoader("lowtide", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(
        facts=facts,
        preamble=preamble,
        is_document=is_document,
        layout=layout,
        size=format_size,
        timeline=_draw_timeline,
        tradeoff=_draw_tradeoff(facts, points) if points else None,
    )


def _draw_timeline(part: DeviceReport) -> Chart:
    highest = max(*part.plain_timeline.levels, part.predicted)
    budget = part.budget if part.budget and part.budget <= highest * 1.5 else None  # "auto" can be far above
    name, unit = select_unit(highest)
    phases = [
        (_LOSS_BEGINS / 2, "forward"),
        ((_LOSS_BEGINS + _LOSS_ENDS) / 2, "loss"),
        ((1 + _LOSS_ENDS) / 2, "backward"),
    ]
    y = Axis(name, 0, max(highest, budget or 0) * 1.05 / unit)
    chart = Chart("Memory over the step", Axis("", 0, 1, ticks=phases), y)
    for timeline, colour in ((part.plain_timeline, GREY), (part.timeline, BLUE)):
        curve, loss_index = np.array(timeline.levels) / unit, timeline.turn
        points = [
            *_downsample(curve[:loss_index], 0, _LOSS_BEGINS),
            (_LOSS_BEGINS, curve[loss_index]),
            (_LOSS_ENDS, curve[loss_index]),
        ]
        chart.add_line(
            [*points, *_downsample(curve[loss_index + 1 :], _LOSS_ENDS, 1)], colour, timeline.label, fill=True
        )
    if budget:
        chart.add_line([(0, budget / unit), (1, budget / unit)], ORANGE, "budget", dashed=True)
    return chart


def _downsample(curve: np.ndarray, start: float, end: float) -> list[XY]:
    """Downsamples by maxima, so that no peak is lost."""
    if not len(curve):
        return []
    maxima = [chunk.max() for chunk in np.array_split(curve, min(len(curve), _POINTS_DRAWN))]
    return list(zip(np.linspace(start, end, len(maxima)).tolist(), maxima))


def _draw_tradeoff(facts: Facts, points: Sequence[Point]) -> Chart:
    name, unit = select_unit(points[-1].peak)
    coordinates = [(p.peak / unit, 100 * p.extra_seconds / (facts.plain_seconds or 1)) for p in points]
    margin = (coordinates[-1][0] - coordinates[0][0] or coordinates[0][0]) * 0.06
    x = Axis(f"budget, {name}", coordinates[0][0] - margin, coordinates[-1][0] + margin)
    y = Axis("extra step time", 0, max(5, *(extra for _, extra in coordinates)) * 1.15, "%")
    chart = Chart("Step time against budget", x, y, width=470, height=280)
    chart.add_line(coordinates, BLUE, "other budgets")
    chart.add_legend_entry("chosen", ORANGE)
    for point, position in sorted(zip(points, coordinates), key=lambda pair: pair[0].chosen):
        tooltip = f"{format_size(point.peak)}, {layout.format_slowdown(facts, point.extra_seconds)}"
        chart.add_dot(position, ORANGE if point.chosen else BLUE, tooltip, 6 if point.chosen else 3.5)
        if point.chosen:
            chart.add_label(position, tooltip)
    return chart
