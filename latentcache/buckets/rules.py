"""How a bucket is chosen from a list, and how the image is scaled to cover it.

Arrays hold float64 sizes on their last axis. Other tools' arithmetic is kept in their order, because ties and halves
fall differently otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentcache.buckets.geometry import area
from latentcache.buckets.presets import HUNYUAN_LABELS, PIXART_LABELS

Pairwise = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of images and buckets


def aspect(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0] / sizes[..., 1]


def mismatch(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """The factor between two aspect ratios, at least 1. A crop keeps the inverse of it."""
    wider, taller = images[..., 0] * buckets[..., 1], images[..., 1] * buckets[..., 0]
    return np.maximum(wider, taller) / np.minimum(wider, taller)


def enlarges(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return (buckets[..., 0] > images[..., 0]) | (buckets[..., 1] > images[..., 1])


def cover(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return _half_up(images * _covering_scale(images, buckets))


def _covering_scale(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return (buckets / images).max(axis=-1, keepdims=True)


def _half_up(values: np.ndarray) -> np.ndarray:
    return np.floor(values + 0.5)


def _aspect_difference(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return np.abs(aspect(buckets) - aspect(images))


def _largest_without_enlarging(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return np.where(enlarges(images, buckets), area(buckets), -area(buckets))


@dataclass(frozen=True)
class Rule:
    """The bucket at the least `distance` wins, the earliest on a tie."""

    distance: Pairwise
    among_twins: Pairwise | None = None  # decides between buckets of one aspect ratio
    resize: Pairwise = cover
    labels: tuple[float, ...] | None = None  # aspect ratios that stand for the buckets' own
    limit: float = np.inf  # an image at this distance is dropped

    def choose(self, images: np.ndarray, buckets: np.ndarray, upscale: bool) -> np.ndarray:
        """Each image's bucket, or 0×0."""
        images = images[:, None]
        barred = False if upscale else enlarges(images, buckets)
        distance = self.distance(images, buckets)
        if not upscale:
            distance[barred] = np.inf
        best = distance.argmin(axis=1)
        found = distance[np.arange(len(best)), best] < self.limit
        ratios = np.array(self.labels) if self.labels else aspect(buckets)
        has_twins = len(set(ratios)) < len(ratios)
        if self.among_twins and has_twins:
            ruled_out = (ratios != ratios[best, None]) | barred
            best = np.where(ruled_out, np.inf, self.among_twins(images, buckets)).argmin(axis=1)
        return buckets[best] * found[:, None]


RULES = {
    "least-crop": Rule(mismatch, _largest_without_enlarging),
    "kohya": Rule(_aspect_difference, lambda images, buckets: (images != buckets).any(axis=-1)),
    "onetrainer": Rule(
        lambda images, buckets: _aspect_difference(images[..., ::-1], buckets[..., ::-1]),
        resize=lambda images, buckets: np.rint(images * _covering_scale(images, buckets)),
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
    """Buckets and resized sizes under kohya's `bucket_no_upscale`, which has no list. 0×0 where kohya fails."""

    def snap(side: np.ndarray) -> np.ndarray:
        return _half_up(side) // step * step

    # An image over the budget is shrunk until its width or its height is on the step, whichever bends it less.
    ratio = aspect(images)
    ideal_width = np.sqrt(budget * ratio)
    width, height = snap(ideal_width), snap(budget / ideal_width)
    height_for_width, width_for_height = snap(width / ratio), snap(height * ratio)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_width = np.abs(width / height_for_width - ratio) < np.abs(width_for_height / height - ratio)
    shrunk = np.where(by_width, [width, _half_up(width / ratio)], [_half_up(height * ratio), height]).T
    shrunk[(height_for_width == 0) | (height == 0)] = 0
    resized = np.where((area(images) > budget)[:, None], shrunk, images)
    buckets = resized // step * step
    return buckets * buckets.all(axis=1, keepdims=True), resized
