"""The samples that a filter keeps, by shard."""

from collections.abc import Sequence

import numpy as np

from latentcache.cache import Cache
from latentcache.stream.order.bitmap import Bitmap


class Matches:
    """Shards are numbered through all the caches. `bits` has an array for each cache, with a bit for each sample."""

    def __init__(self, caches: Sequence[Cache], bits: Sequence[np.ndarray]) -> None:
        self._bitmap = Bitmap(bits)
        stored = [cache.shards["count"].astype(np.int64) for cache in caches]
        self._edges = np.cumsum([0, *map(len, bits)])  # of the caches, in bytes
        self._stops = np.concatenate(
            [8 * edge + np.cumsum(counts) for edge, counts in zip(self._edges[:-1], stored, strict=True)]
        )
        self._starts = self._stops - np.concatenate(stored)
        self._before = self._bitmap.count_before(self._starts)
        self.counts = self._bitmap.count_before(self._stops) - self._before

    def rows(self, shard: np.ndarray, number: np.ndarray) -> np.ndarray:
        """Where in its shard each match is stored, given its number among that shard's matches."""
        return self._bitmap.member(self._before[shard] + number) - self._starts[shard]

    def fingerprint(self, shards: np.ndarray) -> str:
        """Of the matches in these shards; empty if all their samples match.

        Saved states hold it, so what goes into it must never change.
        """
        starts, stops = self._starts[shards], self._stops[shards]
        if np.array_equal(self.counts[shards], stops - starts):
            return ""
        return self._bitmap.digest_within(starts, stops).hex()[:16]

    def bits(self) -> list[np.ndarray]:
        """As they were given."""
        return np.split(self._bitmap.bytes, self._edges[1:])[:-1]
