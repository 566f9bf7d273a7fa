"""Fitting buckets to a dataset: choosing those that crop it least, and merging those that get too few images."""

from collections.abc import Iterable

import numpy as np

from latentcache.arrays import split_by
from latentcache.buckets.geometry import (
    Pair,
    area,
    as_sizes,
    aspect,
    cover,
    cropped_share,
    enlarges,
    largest_first,
    mismatch,
    tally,
)
from latentcache.sizes import Size

_SIMILAR_AREA = 1.2


class Fitting:
    """The best lists of 1 to `most` buckets: an exact k-median over aspect ratios, by dynamic programming.

    An image of ratio r loses 1 - min(r/b, b/r) in a bucket of ratio b, so it takes one of the two chosen buckets
    either side of it. The loss between two neighbours therefore depends on those two alone.
    """

    def __init__(self, images: np.ndarray, candidates: Iterable[Pair], most: int) -> None:
        self._ratios = np.sort(aspect(images))
        # Running sums give the loss of any run of the sorted images in one step.
        self._sums = np.concatenate([[0], np.cumsum(self._ratios)])
        self._inverse_sums = np.concatenate([[0], np.cumsum(1 / self._ratios)])
        # Of candidates with one ratio, the largest comes last, and stays.
        by_ratio = {size.width / size.height: size for size in reversed(largest_first(candidates))}
        self._candidates = [by_ratio[ratio] for ratio in sorted(by_ratio)]
        self._solve(np.array(sorted(by_ratio)), min(most, len(by_ratio)))

    @property
    def crops(self) -> np.ndarray:
        """The least mean cropped share with at most 1, 2, 3, … buckets."""
        return np.minimum.accumulate(self._loss.min(axis=1)).clip(0) / len(self._ratios)

    def best(self, count: int) -> tuple[Size, ...]:
        """Return the best list of at most `count` buckets, with none that gains nothing."""
        crops = self.crops[:count]
        row = int(np.argmax(crops <= crops[-1] + 1e-12))  # the shortest list that is as good as the longest
        chosen = [int(self._loss[row].argmin())]  # its widest bucket, from which the others are traced back
        for earlier in range(row, 0, -1):
            chosen.append(self._previous[earlier, chosen[-1]])
        return largest_first(self._candidates[index] for index in chosen)

    def _solve(self, ratios: np.ndarray, most: int) -> None:
        narrower_images = np.searchsorted(self._ratios, ratios)
        # loss[k, j]: of the images narrower than candidate j, when it is the widest of k + 1 buckets.
        loss = np.full((most, len(ratios)), np.inf)
        loss[0] = self._narrower(0, narrower_images, ratios)
        self._previous = np.zeros(loss.shape, np.intp)
        for j in range(1, len(ratios)):
            # Try each narrower candidate as j's neighbour. Images between the two part at their geometric mean.
            parting = np.searchsorted(self._ratios, np.sqrt(ratios[:j] * ratios[j]))
            in_neighbour = self._wider(narrower_images[:j], parting, ratios[:j])
            in_this = self._narrower(parting, narrower_images[j], ratios[j])
            by_neighbour = loss[:-1, :j] + (in_neighbour + in_this)
            self._previous[1:, j] = best = by_neighbour.argmin(axis=1)
            loss[1:, j] = by_neighbour[np.arange(most - 1), best]
        self._loss = loss + self._wider(narrower_images, len(self._ratios), ratios)

    def _narrower(self, start: np.ndarray | int, stop: np.ndarray, ratio: np.ndarray) -> np.ndarray:
        """Return what a run of the sorted images loses in a bucket that is wider than them all."""
        return stop - start - (self._sums[stop] - self._sums[start]) / ratio

    def _wider(self, start: np.ndarray, stop: np.ndarray | int, ratio: np.ndarray) -> np.ndarray:
        """Return what a run of the sorted images loses in a bucket that is narrower than them all."""
        return stop - start - (self._inverse_sums[stop] - self._inverse_sums[start]) * ratio


def within_reach(images: np.ndarray, candidates: Iterable[Pair], max_crop: float, upscale: bool) -> np.ndarray:
    """Leave out images that are too long or too small for every candidate, so that they cannot pull on the list."""
    sizes = np.array(list(candidates))
    images = images[images.all(axis=1)]
    ratios, kept = aspect(images), 1 - max_crop
    reached = (ratios * kept <= aspect(sizes).max()) & (ratios >= aspect(sizes).min() * kept)
    if not upscale:
        reached &= area(images) >= area(sizes).min()
    return images[reached]


def next_best(images: np.ndarray, first: np.ndarray, others: np.ndarray, max_crop: float, upscale: bool) -> np.ndarray:
    """Return, for each image that must leave its `first` bucket, the index of the best of the `others`, or -1."""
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
