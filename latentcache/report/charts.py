"""Charts in inline SVG. Their x coordinates are percentages, so that they stretch and their text does not."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, floor, log2, log10
from typing import Any

import numpy as np

from latentcache.buckets.advice import Advice
from latentcache.buckets.usage import BucketUsage
from latentcache.report.data.statistics import Channels
from latentcache.report.markup import Html, tag

_TOP, _BOTTOM, _HEIGHT = 12, 192, 220
_MARKS = 100
_BINS = 81  # odd, so that square images have the middle bin
_RATIOS = {"1:4": 1 / 4, "1:2": 1 / 2, "2:3": 2 / 3, "1:1": 1, "3:2": 3 / 2, "2:1": 2, "4:1": 4}
_CROP_BANDS = {"slight": "under 5% cropped", "some": "5–15%", "heavy": "over 15%", "lost": "skipped"}


@dataclass(frozen=True)
class _Axes:
    left: float
    right: float
    low: float
    high: float

    def x(self, value: float) -> str:
        return f"{100 * (value - self.left) / (self.right - self.left):.2f}%"

    def width(self, span: float) -> str:
        return self.x(self.left + span)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - self.low) / (self.high - self.low), 1)

    def line(self, start: tuple[float, float], end: tuple[float, float], class_: str) -> Html:
        return tag(
            "line", x1=self.x(start[0]), y1=self.y(start[1]), x2=self.x(end[0]), y2=self.y(end[1]), class_=class_
        )

    def dot(self, x: float, y: float, class_: str, title: str, radius: float = 3) -> Html:
        return tag("circle", tag("title", title), cx=self.x(x), cy=self.y(y), r=radius, class_=class_)

    def grid(self, style: str, least_step: float = 0) -> Iterator[Html]:
        rough = max((self.high - self.low) / 5, least_step)
        step = next(s for factor in (1, 2, 5, 10) if (s := factor * 10.0 ** floor(log10(rough))) >= rough)
        for index in range(ceil(self.low / step), floor(self.high / step) + 1):
            yield self.line((self.left, index * step), (self.right, index * step), "grid")
            yield tag("text", format(index * step, style), x=-8, y=self.y(index * step) + 4, class_="end")

    def label(self, x: float, text: Any, y: int = _BOTTOM + 20) -> Html:
        return tag("text", text, x=self.x(x), y=y, class_="middle")


def aspect_chart(usage: BucketUsage) -> Html:
    """A histogram of aspect ratios, coloured by crop, over a mark for each bucket."""
    sizes = usage.samples.sizes
    ratios = np.log2(sizes[:, 0] / sizes[:, 1])
    uses = usage.largest(_MARKS)
    marks = [log2(use.size[0] / use.size[1]) for use in uses]
    reach = max(1, min(np.abs(ratios).max(), 2.5), *map(abs, marks)) * 1.08
    bins = ((ratios + reach) / (2 * reach) * _BINS).clip(0, _BINS - 1).astype(int)
    bands = np.where(usage.placed, np.digitize(usage.crops, (0.05, 0.15)), 3)
    counts = np.bincount(bins * 4 + bands, minlength=_BINS * 4).reshape(_BINS, 4) * usage.samples.scale
    axes, span = _Axes(-reach, reach, 0, counts.sum(axis=1).max() * 1.04), 2 * reach / _BINS
    parts = [*axes.grid(",.0f", least_step=1), *(axes.line((x, 0), (x, axes.high), "guide") for x in marks)]
    for index, band in zip(*np.nonzero(counts), strict=True):
        top, bottom = axes.y(counts[index, : band + 1].sum()), axes.y(counts[index, :band].sum())
        height = max(round(bottom - top, 1), 1.5)  # one image among a million still shows
        box = {"x": axes.x((index + 0.08) * span - reach), "width": axes.width(0.84 * span), "height": height}
        title = tag("title", f"{counts[index, band]:,.0f} near {2 ** ((index + 0.5) * span - reach):.2f}:1")
        parts.append(tag("rect", title, y=round(bottom - height, 1), class_=list(_CROP_BANDS)[band], **box))
    for use, x in zip(uses, marks, strict=True):
        title = tag("title", f"{use.size[0]}×{use.size[1]}: {use.images:,}")
        parts.append(tag("circle", title, cx=axes.x(x), cy=_BOTTOM + 10, r=3.5, class_="mark"))
    for name, x in zip(_RATIOS, np.log2(list(_RATIOS.values())), strict=True):
        if abs(x) <= reach:
            parts.append(tag("g", axes.label(x, name, _BOTTOM + 34), class_="minor" if x % 1 else None))
    legend = {name: text for name, text in _CROP_BANDS.items() if name != "lost" or usage.refused}
    return _chart(
        "Images by aspect ratio, with the buckets marked", parts, legend | {"mark round": "bucket"}, _HEIGHT + 14
    )


def tradeoff_chart(advice: Advice, usage: BucketUsage) -> Html:
    """Crop and padding against the number of buckets."""
    fitted = [choice for choice in advice.choices if choice.is_fitted and choice.buckets]
    others = [choice for choice in advice.choices if not choice.is_fitted and choice.buckets]
    most = log2(max(2, len(usage.buckets), *(choice.buckets for choice in advice.choices)))
    highest = max(0.01, usage.mean_crop, *(c.mean_crop for c in advice.choices), *(c.padding for c in fitted))
    axes = _Axes(-0.04 * most, 1.05 * most, 0, highest * 1.05)
    parts = [*axes.grid(".0%", least_step=0.01), *(axes.label(power, 2**power) for power in range(floor(most) + 1))]
    for series, values in {"padding": [c.padding for c in fitted], "crop": [c.mean_crop for c in fitted]}.items():
        points = [(log2(choice.buckets), value) for choice, value in zip(fitted, values, strict=True)]
        parts += [axes.line(start, end, series) for start, end in pairwise(points)]
        parts += [axes.dot(x, y, series, f"{2**x:.0f} fitted buckets: {y:.1%} {series}") for x, y in points]
    parts += [axes.dot(log2(c.buckets), c.mean_crop, "other", f"{c.name}: {c.mean_crop:.1%} crop", 3.5) for c in others]
    if usage.buckets:
        title = f"This list: {usage.mean_crop:.1%} crop"
        parts.append(axes.dot(log2(len(usage.buckets)), usage.mean_crop, "mark", title, 5.5))
    legend = {
        "crop": "crop of the best list",
        "padding": f"its padding in batches of {usage.batch_size}",
        "other round": "other lists",
        "mark round": "this list",
    }
    return _chart("Mean crop and padding against the number of buckets", parts, legend)


def channel_chart(channels: Channels) -> Html:
    """Each channel's mean and standard deviation, inside its whole range."""
    count = len(channels.mean)
    reach = max(1.0, np.abs([channels.least, channels.most, np.abs(channels.mean) + channels.std]).max()) * 1.05
    axes = _Axes(-0.5, count - 0.5, -reach, reach)
    parts = list(axes.grid("g"))
    for index, (mean, std, least, most) in enumerate(channels.rows()):
        title = tag("title", f"Channel {index}: {mean:.2f} ± {std:.2f}, from {least:.2f} to {most:.2f}")
        half, top = min(0.3, count / 80), axes.y(mean + std)
        box = {"x": axes.x(index - half), "width": axes.width(2 * half), "y": top}
        parts += [
            axes.line((index, least), (index, most), "range"),
            tag("rect", title, height=round(axes.y(mean - std) - top, 1), class_="slight", **box),
            axes.line((index - half, mean), (index + half, mean), "mean"),
        ]
    parts += [axes.label(index, index) for index in range(0, count, max(count // 8, 1))]
    legend = {"slight": "one standard deviation about the mean", "range": "least to greatest"}
    return _chart("Latent values by channel", parts, legend)


def _chart(title: str, parts: list[Html], legend: dict[str, str], height: int = _HEIGHT) -> Html:
    keys = (tag("li", tag("i", class_=name), text) for name, text in legend.items())
    drawing = tag("svg", parts, width="100%", height=height, role="img", aria_label=title)
    return tag("div", tag("div", drawing, class_="plot"), tag("ul", keys, class_="legend"), class_="chart")
