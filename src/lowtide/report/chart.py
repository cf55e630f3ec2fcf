"""Line charts as SVG. They need no script, so they display in a notebook, a README and a restricted browser."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from ..sizes import GIB, KIB, MIB

BLUE, GREY, ORANGE, GREEN = "#2b7bd6", "#8b949e", "#e0700b", "#23995b"
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 30, 42
XY = tuple[float, float]


@dataclass
class Axis:
    label: str
    low: float
    high: float
    suffix: str = ""
    ticks: Sequence[tuple[float, str]] | None = None  # by default, round numbers
    count: int = 6  # the maximum number of intervals between those

    def get_ticks(self) -> Sequence[tuple[float, str]]:
        if self.ticks is not None:
            return self.ticks
        min_step = (self.high - self.low or 1) / self.count
        power = 10 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(value, f"{value:,g}{self.suffix}") for value in values]

    def normalize(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low or 1)


def select_unit(nbytes: float) -> tuple[str, int]:
    return ("GiB", GIB) if nbytes >= 10 * GIB else ("MiB", MIB) if nbytes >= MIB else ("KiB", KIB)


class Figure:
    """A drawing with a legend along its top."""

    def __init__(self, title: str, width: int, height: int) -> None:
        self._legend = float(_LEFT)
        self.root = ElementTree.Element(
            "svg", {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}", "role": "img"}
        )
        self.root.attrib |= {"aria-label": title, "font-family": "system-ui, sans-serif", "font-size": "12"}

    def add_legend_entry(self, name: str, colour: str) -> None:
        if name:
            self._add_element("rect", x=self._legend, y=6, width=11, height=11, rx=2, fill=colour)
            self._add_text(name, self._legend + 16, 16, "start")
            self._legend += 36 + 6.6 * len(name)

    def __str__(self) -> str:
        return ElementTree.tostring(self.root, "unicode")

    def _add_element(self, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(self.root, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})

    def _add_text(self, text: str, x: float, y: float, anchor: str = "middle") -> ElementTree.Element:
        element = self._add_element("text", x=x, y=y, text_anchor=anchor, fill="currentColor")
        element.text = text
        return element


class Chart(Figure):
    def __init__(self, title: str, x: Axis, y: Axis, width: int = 960, height: int = 300) -> None:
        super().__init__(title, width, height)
        self._x, self._y, self._width, self._height = x, y, width, height
        for value, text in y.get_ticks():
            left, tick_y = self._to_pixels((x.low, value))
            self._add_element("path", d=f"M{left} {tick_y}H{width - _RIGHT}", stroke=GREY, stroke_opacity=0.3)
            self._add_text(text, left - 8, tick_y + 4, "end")
        for value, text in x.get_ticks():
            self._add_text(text, self._to_pixels((value, y.low))[0], height - _BOTTOM + 18)
        self._add_text(x.label, (_LEFT + width - _RIGHT) / 2, height - 4)
        middle = (_TOP + height - _BOTTOM) / 2
        self._add_text(y.label, 12, middle).set("transform", f"rotate(-90 12 {middle})")

    def add_line(
        self, points: Sequence[XY], colour: str, name: str = "", fill: bool = False, dashed: bool = False
    ) -> None:
        path = "M" + "L".join("{} {}".format(*self._to_pixels(point)) for point in points)
        if fill:
            left, bottom = self._to_pixels((points[0][0], self._y.low))
            self._add_element("path", d=f"{path}V{bottom}H{left}Z", fill=colour, fill_opacity=0.16)
        dashes = "5 4" if dashed else "none"
        self._add_element("path", d=path, fill="none", stroke=colour, stroke_width=1.6, stroke_dasharray=dashes)
        self.add_legend_entry(name, colour)

    def add_dot(self, point: XY, colour: str, tooltip: str, radius: float = 4) -> None:
        x, y = self._to_pixels(point)
        ElementTree.SubElement(self._add_element("circle", cx=x, cy=y, r=radius, fill=colour), "title").text = tooltip

    def add_label(self, point: XY, text: str) -> None:
        x, y = self._to_pixels(point)
        right = x > self._width * 0.8
        self._add_text(text, x + (-8 if right else 8), y - 9, "end" if right else "start")

    def _to_pixels(self, point: XY) -> XY:
        plot_width, plot_height = self._width - _LEFT - _RIGHT, self._height - _TOP - _BOTTOM
        return round(_LEFT + self._x.normalize(point[0]) * plot_width, 1), round(
            _TOP + (1 - self._y.normalize(point[1])) * plot_height, 1
        )
