"""The buckets that crop a dataset least: an exact k-median over aspect ratios."""

from collections.abc import Iterable

import numpy as np

from latentcache.buckets.geometry import Pair, area
from latentcache.buckets.lists import largest_first
from latentcache.buckets.rules import aspect
from latentcache.sizes import Size


class Fitting:
    """The best lists of 1 to `most` buckets, from one pass of dynamic programming.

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
        """The best list of at most `count` buckets, with none that gains nothing."""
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
        """What a run of the sorted images loses in a bucket that is wider than them all."""
        return stop - start - (self._sums[stop] - self._sums[start]) / ratio

    def _wider(self, start: np.ndarray, stop: np.ndarray | int, ratio: np.ndarray) -> np.ndarray:
        """Likewise, in a bucket that is narrower than them all."""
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
