"""Sizes and lists of them: their arithmetic, their checks, and the list that an area budget gives.

Many sizes are an (N, 2) array of widths and heights.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, isqrt

import numpy as np

from latentcache.arrays import subdivided
from latentcache.checks import number, whole_number
from latentcache.errors import UsageError
from latentcache.sizes import Bucket, Corner, Size, parse_references

MAX_SIDE = 65_536  # of a bucket
MAX_RESOLUTION = 16_384
MAX_IMAGE_SIDE = 2**31 - 1
_MAX_RESIZED_PIXELS = 1 << 28

Pair = tuple[int, int]  # a size as users give and get it: plain, so that torch and YAML can save it

_LEAST_FILL_PERCENT = 90  # of the area budget, for a size that fitting may choose


@dataclass(frozen=True)
class Placement:
    """An image is scaled to `resized`, and `bucket` is cut from the centre of that."""

    bucket: Pair
    resized: Pair

    @property
    def crop(self) -> tuple[int, int]:
        """Left and top of the crop, in the resized image."""
        left, top = centre_crop(Size(*self.bucket), Size(*self.resized))
        return left, top


def centre_crop(bucket: Size, resized: Size) -> Corner:
    return Corner((resized.width - bucket.width) // 2, (resized.height - bucket.height) // 2)


def area(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0].astype(np.float64) * sizes[..., 1]


def aspect(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0] / sizes[..., 1]


def mismatch(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return the factor between two aspect ratios, at least 1. A crop keeps the inverse of it."""
    wider, taller = images[..., 0] * buckets[..., 1], images[..., 1] * buckets[..., 0]
    return np.maximum(wider, taller) / np.minimum(wider, taller)


def enlarges(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return (buckets[..., 0] > images[..., 0]) | (buckets[..., 1] > images[..., 1])


def cover(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return the size to which each image is scaled so that it just covers its bucket."""
    return round_half_up(images * covering_scale(images, buckets))


def covering_scale(images: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return (buckets / images).max(axis=-1, keepdims=True)


def round_half_up(values: np.ndarray) -> np.ndarray:
    return np.floor(values + 0.5)


def cropped_share(bucket: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """Return the share of each image's area that its crop loses: 1 where it has no bucket."""
    whole = area(resized)
    return np.where(whole > 0, (whole - area(bucket)) / np.maximum(whole, 1), 1.0)


def can_be_encoded(bucket: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """Return which images have a bucket, and fit in memory once scaled to cover it, as a sliver may not."""
    return (bucket[:, 0] > 0) & (area(resized) <= _MAX_RESIZED_PIXELS)


def packed(sizes: np.ndarray) -> np.ndarray:
    """Turn each size into one number. Sorting these is ten times quicker than np.unique(axis=0)."""
    return sizes[:, 0].astype(np.int64) << 32 | sizes[:, 1].astype(np.int64)


def tally(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct sizes, each row's index among them, and how often each occurs."""
    distinct, index, counts = np.unique(packed(sizes), return_inverse=True, return_counts=True)
    return np.column_stack([distinct >> 32, distinct & 0xFFFF_FFFF]), index, counts


def tally_buckets(
    sizes: np.ndarray, frames: np.ndarray | int, references: np.ndarray | None = None
) -> tuple[list[Bucket], np.ndarray, np.ndarray]:
    """Do what `tally` does, for sizes with their frames and any references."""
    distinct, size_of_row, _ = tally(sizes)
    pairs, index, _ = tally(np.column_stack(np.broadcast_arrays(size_of_row, frames)))
    targets = np.column_stack([distinct[pairs[:, 0]], pairs[:, 1]])
    parts, index = subdivided(index, references)
    buckets = [Bucket(*targets[number].tolist())._replace(references=parse_references(name)) for number, name in parts]
    return buckets, index, np.bincount(index, minlength=len(buckets))


def as_sizes(sizes: np.ndarray) -> tuple[Size, ...]:
    return tuple(Size(int(width), int(height)) for width, height in sizes)


def image_sizes(sizes: Iterable[Pair] | np.ndarray) -> np.ndarray:
    """Check any collection of image sizes, and return it as an (N, 2) array."""
    problem = UsageError("Image sizes must be (width, height) pairs of whole numbers, none negative.")
    try:
        array = np.asarray(sizes if isinstance(sizes, np.ndarray) else list(sizes))
    except (TypeError, ValueError):
        raise problem from None
    if array.size == 0:
        return np.zeros((0, 2), np.int64)
    if array.ndim != 2 or array.shape[1] != 2 or array.dtype.kind not in "iuf":
        raise problem
    if not 0 <= array.min() <= array.max() <= MAX_IMAGE_SIDE:
        raise problem
    if array.dtype.kind == "f" and (array % 1).any():
        raise problem
    return array.astype(np.int64, copy=False)


@dataclass(frozen=True)
class Limits:
    """What the sizes of a generated list keep to."""

    resolution: int
    step: int
    max_aspect: float
    min_side: int | None = None
    max_side: int | None = None

    def __post_init__(self) -> None:
        whole_number("--resolution", self.resolution, most=MAX_RESOLUTION)
        check_limits(self.step, self.max_aspect, self.min_side, self.max_side)
        if self.step > self.resolution:
            raise UsageError(f"The step, {self.step}, exceeds the resolution, {self.resolution}.", "Lower --step.")
        if not self.generate():
            raise UsageError(
                f"No bucket at resolution {self.resolution} is within --min-side and --max-side.", "Widen them."
            )

    def generate(self, eighths: int = 8) -> tuple[Size, ...]:
        """Pair each side with the longest other side within the budget, at so many eighths of the resolution."""
        budget = (self.resolution * eighths) ** 2 // 64
        longest = self._round_down(self.max_side or MAX_SIDE)
        square = min(self._round_down(isqrt(budget)), longest)
        sizes = [Size(side, min(self._round_down(budget // side), longest)) for side in self._sides()]
        return self._allowed([Size(square, square), *sizes])

    def ladder(self) -> tuple[tuple[Size, ...], ...]:
        """Return the lists for images that are too small for the full one, largest first."""
        lists = (self.generate(eighths) for eighths in range(7, 1, -1))
        return tuple(sizes for sizes in lists if sizes)

    def candidates(self) -> tuple[Size, ...]:
        """Return what fitting chooses from: the generated list, and every size that nearly fills the budget."""
        budget = self.resolution**2
        sizes = list(self.generate())
        for width in self._sides():
            height = self._round_down(budget // width)
            while 100 * width * height >= _LEAST_FILL_PERCENT * budget:
                sizes.append(Size(width, height))
                height -= self.step
        return self._allowed(sizes)

    def _round_down(self, side: int) -> int:
        return side // self.step * self.step

    def _sides(self) -> range:
        longest = int(min(self.resolution * self.max_aspect**0.5 + 1, MAX_SIDE))
        return range(self.step, longest + 1, self.step)

    def _allowed(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        """Return the sizes within the limits, each both ways round."""
        shortest, longest = self.min_side or 1, self.max_side or MAX_SIDE
        good = [s for s in sizes if shortest <= min(s) and max(s) <= longest and max(s) / min(s) <= self.max_aspect]
        return largest_first(good + [Size(height, width) for width, height in good])


def check_limits(step: int, max_aspect: float, min_side: int | None, max_side: int | None) -> None:
    whole_number("--step", step, most=MAX_SIDE)
    number("--max-aspect", max_aspect, 1, inf)
    shortest = 1 if min_side is None else whole_number("--min-side", min_side, most=MAX_SIDE)
    longest = MAX_SIDE if max_side is None else whole_number("--max-side", max_side, most=MAX_SIDE)
    if shortest > longest:
        raise UsageError(f"--min-side {min_side} exceeds --max-side {max_side}.", "Swap them.")


def largest_first(sizes: Iterable[Pair]) -> tuple[Size, ...]:
    """Sort sizes in the order that settles ties: larger, then squarer, so that rotating an image changes nothing."""
    distinct = {Size(*size) for size in sizes}
    return tuple(sorted(distinct, key=lambda size: (-size.width * size.height, max(size), size.height)))


def parse_sizes(sizes: str | Iterable[Pair]) -> tuple[Size, ...]:
    """Read "512x512,1024x512", or check a sequence of pairs."""
    try:
        entries = [part for part in sizes.split(",") if part.strip()] if isinstance(sizes, str) else list(sizes)
    except TypeError:
        raise UsageError(f"{sizes!r} is not a list of buckets. Write it as 512x512,1024x512.") from None
    if not entries:
        raise UsageError("The list of buckets is empty. Write it as 512x512,1024x512.")
    return tuple(map(_parse_size, entries))


def _parse_size(entry: object) -> Size:
    if isinstance(entry, str):
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", entry)
        sides = list(map(int, match.groups())) if match else []
    else:
        sides = list(entry) if isinstance(entry, Iterable) else []
    if len(sides) != 2:
        raise UsageError(f"{entry!r} is not a bucket. Give its width and height, as in 1024x512.")
    width = whole_number("A bucket's width", sides[0], most=MAX_SIDE)
    height = whole_number("A bucket's height", sides[1], most=MAX_SIDE)
    return Size(width, height)
