"""Other tools' bucket lists, and the rules by which they and we choose from a list.

Each list is in the order that settles its ties. Arrays hold float64 sizes on their last axis. Other tools' arithmetic
is kept in their order, because ties and halves fall differently otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np

from latentcache.buckets.geometry import (
    area,
    aspect,
    cover,
    covering_scale,
    enlarges,
    largest_first,
    mismatch,
    parse_sizes,
    round_half_up,
)
from latentcache.errors import UsageError
from latentcache.sizes import Size

PUBLISHED_RESOLUTION = 1024
PUBLISHED = {
    "sdxl": largest_first(
        parse_sizes(
            "2048x512,1984x512,1920x512,1856x512,1792x576,1728x576,1664x576,1600x640,1536x640,1472x704,"
            "1408x704,1344x704,1344x768,1280x768,1216x832,1152x832,1152x896,1088x896,1088x960,1024x960,"
            "1024x1024,960x1024,960x1088,896x1088,896x1152,832x1152,832x1216,768x1280,768x1344,704x1408,"
            "704x1472,640x1536,640x1600,576x1664,576x1728,576x1792,512x1856,512x1920,512x1984,512x2048"
        )
    ),
    "pixart": parse_sizes(
        "2048x512,1856x512,1792x576,1728x576,1664x576,1600x640,1536x640,1472x704,1408x704,1344x704,1344x768,"
        "1280x768,1216x832,1152x832,1152x896,1088x896,1088x960,1024x960,1024x1024,960x1024,960x1088,896x1088,"
        "896x1152,832x1152,832x1216,768x1280,768x1344,704x1408,704x1472,640x1536,640x1600,576x1728,512x2048"
    ),
    "hunyuan": parse_sizes(
        "1024x1024,1280x1280,1024x768,1152x864,1280x960,768x1024,864x1152,960x1280,1280x768,768x1280"
    ),
    "kontext": parse_sizes(
        "672x1568,688x1504,720x1456,752x1392,800x1328,832x1248,880x1184,944x1104,1024x1024,"
        "1104x944,1184x880,1248x832,1328x800,1392x752,1456x720,1504x688,1568x672"
    ),
}
PRESETS = ("kohya", "onetrainer", "novelai", *PUBLISHED)
WITH_SIDE_LIMITS = ("kohya", "novelai")

# These pipelines compare an image with a label on each bucket, and not with the bucket's true ratio.
PIXART_LABELS = tuple(round(height / width, 2) for width, height in PUBLISHED["pixart"])  # height over width
HUNYUAN_LABELS = (1.0, 1.0, 4 / 3, 4 / 3, 4 / 3, 3 / 4, 3 / 4, 3 / 4, 16 / 9, 9 / 16)

Pairwise = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of images and buckets


def check_preset(name: str, min_side: int | None, max_side: int | None) -> None:
    if name not in PRESETS:
        raise UsageError(
            f"There is no bucket preset {name!r}. Choose from {', '.join(PRESETS)}, or list sizes: 512x512,1024x512."
        )
    if (min_side or max_side) and name not in WITH_SIDE_LIMITS:
        raise UsageError(f"The {name} preset has no minimum or maximum side.", "Leave out --min-side and --max-side.")


def preset_sizes(name: str, resolution: int, step: int, min_side: int | None, max_side: int | None) -> tuple[Size, ...]:
    """Return a preset's list at this resolution."""
    if name in PUBLISHED:
        scale = resolution / PUBLISHED_RESOLUTION
        return tuple(Size(_nearest(w * scale, step), _nearest(h * scale, step)) for w, h in PUBLISHED[name])
    if name == "onetrainer":
        return _onetrainer(resolution, step)
    # Both tools default to 256, and cannot go below it: smaller resolutions are ours to define.
    min_side = min_side or (256 if resolution >= 256 else resolution // 2)
    max_side = max_side or 2 * resolution
    shortest, longest = max(min_side // step, 1) * step, ceil(max_side / step) * step
    sides = range(shortest, longest + 1, step)
    if not sides or not sides[0] <= resolution <= sides[-1]:
        raise UsageError(f"The resolution, {resolution}, must be between --min-side and --max-side.", "Widen them.")
    square = Size(resolution // step * step, resolution // step * step)
    if name == "kohya":
        return tuple(sorted(_fill(resolution**2, sides) | {square}))
    return tuple(sorted(_fill(resolution**2 * 3 // 2, sides) | {square}, key=lambda size: (size.width, -size.height)))


def _fill(budget: int, sides: range) -> set[Size]:
    """Pair each side with the longest other side within the budget, both ways round."""
    pairs = [(side, min(sides[-1], budget // side // sides.step * sides.step)) for side in sides]
    return {size for x, y in pairs if y >= sides[0] for size in (Size(x, y), Size(y, x))}


def _onetrainer(resolution: int, step: int) -> tuple[Size, ...]:
    wide = [
        (_nearest(1 / sqrt(ratio) * resolution, step), _nearest(ratio / sqrt(ratio) * resolution, step))
        for ratio in (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4)
    ]
    # OneTrainer's ties fall in the order of a set of (height, width) tuples. Integers hash alike in every run.
    return tuple(Size(width, height) for height, width in set(wide + [(long, short) for short, long in wide]))


def _nearest(side: float, step: int) -> int:
    return max(round(side / step), 1) * step


def _aspect_difference(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return np.abs(aspect(buckets) - aspect(images))


def _largest_without_enlarging(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return np.where(enlarges(images, buckets), area(buckets), -area(buckets))


@dataclass(frozen=True)
class Rule:
    """How an image chooses from a list: the bucket at the least `distance` wins, the earliest on a tie."""

    distance: Pairwise
    tie_break: Pairwise | None = None  # decides between buckets of one aspect ratio
    resize: Pairwise = cover
    labels: tuple[float, ...] | None = None  # aspect ratios that stand for the buckets' own
    limit: float = np.inf  # an image at this distance is dropped

    def choose(self, images: np.ndarray, buckets: np.ndarray, upscale: bool) -> np.ndarray:
        """Return each image's bucket, or 0×0."""
        images = images[:, None]
        barred = False if upscale else enlarges(images, buckets)
        distance = self.distance(images, buckets)
        if not upscale:
            distance[barred] = np.inf
        best = distance.argmin(axis=1)
        found = distance[np.arange(len(best)), best] < self.limit
        ratios = np.array(self.labels) if self.labels else aspect(buckets)
        has_equal_ratios = len(set(ratios)) < len(ratios)
        if self.tie_break and has_equal_ratios:
            ruled_out = (ratios != ratios[best, None]) | barred
            best = np.where(ruled_out, np.inf, self.tie_break(images, buckets)).argmin(axis=1)
        return buckets[best] * found[:, None]


RULES = {
    "least-crop": Rule(mismatch, _largest_without_enlarging),
    "kohya": Rule(_aspect_difference, lambda images, buckets: (images != buckets).any(axis=-1)),
    "onetrainer": Rule(
        lambda images, buckets: _aspect_difference(images[..., ::-1], buckets[..., ::-1]),
        resize=lambda images, buckets: np.rint(images * covering_scale(images, buckets)),
    ),
    "novelai": Rule(_aspect_difference, limit=4),
    "pixart": Rule(lambda images, _: np.abs(np.array(PIXART_LABELS) - aspect(images[..., ::-1])), labels=PIXART_LABELS),
    "hunyuan": Rule(
        lambda images, _: np.abs(np.array(HUNYUAN_LABELS) - aspect(images)),
        lambda images, buckets: np.abs(area(buckets) - area(images)),
        labels=HUNYUAN_LABELS,
    ),
    "kontext": Rule(_aspect_difference),
}


def kohya_without_upscaling(images: np.ndarray, budget: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return buckets and resized sizes as kohya's `bucket_no_upscale` does, with 0×0 where it fails."""

    def snap(side: np.ndarray) -> np.ndarray:
        return round_half_up(side) // step * step

    # An image over the budget is shrunk until its width or its height is on the step, whichever bends it less.
    ratio = aspect(images)
    ideal_width = np.sqrt(budget * ratio)
    width, height = snap(ideal_width), snap(budget / ideal_width)
    height_for_width, width_for_height = snap(width / ratio), snap(height * ratio)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_width = np.abs(width / height_for_width - ratio) < np.abs(width_for_height / height - ratio)
    shrunk = np.where(by_width, [width, round_half_up(width / ratio)], [round_half_up(height * ratio), height]).T
    shrunk[(height_for_width == 0) | (height == 0)] = 0
    resized = np.where((area(images) > budget)[:, None], shrunk, images)
    buckets = resized // step * step
    return buckets * buckets.all(axis=1, keepdims=True), resized
