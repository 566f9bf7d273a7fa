"""Empties buckets that hold too few images into their neighbours."""

import numpy as np

from latentcache.buckets.geometry import area, as_sizes, cropped_share, tally
from latentcache.buckets.lists import largest_first
from latentcache.buckets.rules import cover, enlarges, mismatch
from latentcache.grouping import split_by
from latentcache.sizes import Size

_SIMILAR_AREA = 1.2


def next_best(images: np.ndarray, first: np.ndarray, others: np.ndarray, max_crop: float, upscale: bool) -> np.ndarray:
    """For images that must leave their `first` bucket, the index of the best of the `others`, or -1."""
    factor = mismatch(images[:, None], others)
    # The least crop wins among buckets of about the same area. Beyond that, a change of area counts like a crop.
    growth = area(others) / area(first)[:, None]
    cost = factor * np.maximum(np.maximum(growth, 1 / growth), _SIMILAR_AREA)
    cost[factor * (1 - max_crop) > 1] = np.inf
    if not upscale:
        cost[enlarges(images[:, None], others)] = np.inf
    best = cost.argmin(axis=1)
    # Rounding to whole pixels may still take the best one past the limit.
    fits = np.isfinite(cost.min(axis=1)) & (cropped_share(others[best], cover(images, others[best])) <= max_crop)
    return np.where(fits, best, -1)


def surviving_buckets(
    images: np.ndarray, copies: np.ndarray, first: np.ndarray, min_size: int, max_crop: float, upscale: bool
) -> tuple[Size, ...]:
    """Close thin buckets one at a time, thinnest first, so that two thin ones can add up to a full one."""
    distinct, index, _ = tally(first)
    used = largest_first(as_sizes(distinct))
    numbers = {size: number for number, size in enumerate(used)}
    home = np.array([numbers[size] for size in as_sizes(distinct)], np.intp)[index]  # each image's bucket, in `used`
    sizes, counts = np.array(used, np.float64), np.bincount(home, copies, len(used))
    members = dict(split_by(home, np.arange(len(home))))
    is_open, waiting = np.ones(len(used), bool), counts < min_size
    while waiting.any() and is_open.sum() > 1:
        thinnest = int(np.flatnonzero(waiting & (counts == counts[waiting].min()))[-1])  # the smallest, on a tie
        is_open[thinnest] = waiting[thinnest] = False
        rows, others = members[thinnest], np.flatnonzero(is_open)
        moves = next_best(images[rows], first[rows], sizes[others], max_crop, upscale)
        if (moves < 0).any():
            is_open[thinnest] = True
            continue
        for target, arrivals in split_by(others[moves], rows):
            members[target] = np.concatenate([members[target], arrivals])
            counts[target] += copies[arrivals].sum()
            waiting[target] &= counts[target] < min_size
    return as_sizes(sizes[is_open])
