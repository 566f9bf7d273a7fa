"""The shapes of an SVG chart. An x is a percentage, so that a chart stretches and its text does not.

A shape's `style` is its classes in report.css.
"""

from dataclasses import dataclass, field
from math import ceil, floor, log10
from typing import NamedTuple

_TOP, BOTTOM = 12, 192  # of the plot, in pixels


class Line(NamedTuple):
    style: str
    x1: str
    y1: float
    x2: str
    y2: float


class Bar(NamedTuple):
    style: str
    x: str
    y: float
    width: str
    height: float
    tooltip: str


class Dot(NamedTuple):
    style: str
    x: str
    y: float
    radius: float
    tooltip: str


class Label(NamedTuple):
    style: str
    x: str
    y: float
    text: str


@dataclass
class Drawing:
    """A plot of the values from `left` to `right` and from `low` to `high`. Its shapes are listed as painted."""

    title: str
    left: float
    right: float
    low: float
    high: float
    legend: dict[str, str]  # what each style means
    height: int = 220
    lines: list[Line] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    lines_on_bars: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def x(self, value: float) -> str:
        return f"{100 * (value - self.left) / (self.right - self.left):.2f}%"

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - _TOP) * (value - self.low) / (self.high - self.low), 1)

    def line(self, style: str, start: tuple[float, float], end: tuple[float, float], on_bars: bool = False) -> None:
        (x1, y1), (x2, y2) = start, end
        layer = self.lines_on_bars if on_bars else self.lines
        layer.append(Line(style, self.x(x1), self.y(y1), self.x(x2), self.y(y2)))

    def bar(self, style: str, middle: float, width: float, low: float, high: float, tooltip: str) -> None:
        height = max(round(self.y(low) - self.y(high), 1), 1.5)  # one image among a million still shows
        top = round(self.y(low) - height, 1)
        self.bars.append(Bar(style, self.x(middle - width / 2), top, self.x(self.left + width), height, tooltip))

    def dot(self, style: str, x: float, y: float, tooltip: str, radius: float = 3) -> None:
        self.dots.append(Dot(style, self.x(x), self.y(y), radius, tooltip))

    def label(self, x: float, text: str, below: int = 20, style: str = "middle") -> None:
        self.labels.append(Label(style, self.x(x), BOTTOM + below, text))

    def grid(self, number_format: str, least_step: float = 0) -> None:
        """About five labelled lines, at round values."""
        rough = max((self.high - self.low) / 5, least_step)
        magnitude = 10.0 ** floor(log10(rough))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= rough)
        for multiple in range(ceil(self.low / step), floor(self.high / step) + 1):
            value = multiple * step
            self.line("grid", (self.left, value), (self.right, value))
            self.labels.append(Label("end", "-8", self.y(value) + 4, format(value, number_format)))
