"""Sizes, alone and as (N, 2) arrays, and the checks on them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from latentcache.errors import UsageError
from latentcache.sizes import Bucket, Corner, Size

MAX_SIDE = 65_536  # of a bucket
MAX_RESOLUTION = 16_384
MAX_IMAGE_SIDE = 2**31 - 1
_MAX_RESIZED_PIXELS = 1 << 28

Pair = tuple[int, int]  # a size as users give and get it: plain, so that torch and YAML can save it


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


def can_be_encoded(bucket: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """An image needs a bucket, and must fit in memory once it is scaled to cover that, as a sliver may not."""
    return (bucket[:, 0] > 0) & (area(resized) <= _MAX_RESIZED_PIXELS)


def cropped_share(bucket: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """The share of each image's area that its crop loses: 1 where it has no bucket."""
    whole = area(resized)
    return np.where(whole > 0, (whole - area(bucket)) / np.maximum(whole, 1), 1.0)


def area(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0].astype(np.float64) * sizes[..., 1]


def packed(sizes: np.ndarray) -> np.ndarray:
    """One number for each size. Sorting these is ten times quicker than np.unique(axis=0)."""
    return sizes[:, 0].astype(np.int64) << 32 | sizes[:, 1].astype(np.int64)


def tally(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct sizes, each row's index among them, and how often each occurs."""
    distinct, index, counts = np.unique(packed(sizes), return_inverse=True, return_counts=True)
    return np.column_stack([distinct >> 32, distinct & 0xFFFF_FFFF]), index, counts


def tally_buckets(sizes: np.ndarray, frames: np.ndarray | int) -> tuple[list[Bucket], np.ndarray, np.ndarray]:
    """`tally` for sizes with their frames."""
    distinct, size_of_row, _ = tally(sizes)
    pairs, index, counts = tally(np.column_stack(np.broadcast_arrays(size_of_row, frames)))
    buckets = np.column_stack([distinct[pairs[:, 0]], pairs[:, 1]])
    return list(map(Bucket._make, buckets.tolist())), index, counts


def as_sizes(sizes: np.ndarray) -> tuple[Size, ...]:
    return tuple(Size(int(width), int(height)) for width, height in sizes)


def image_sizes(sizes: Iterable[Pair] | np.ndarray) -> np.ndarray:
    """Any collection of image sizes as an (N, 2) array."""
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
