"""The samples that a filter keeps, as a bitmap that can be counted and indexed by shard."""

from collections.abc import Sequence

import numpy as np

from latentcache.cache import Cache
from latentcache.hashing import digest

_WORD_BYTES, _WORD_BITS = 8, 64
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Bitmap:
    """A set of rows that can be counted, and read at any position, in two bits for each row.

    Row `i` is bit `i % 8` of byte `i // 8`, counted from the lowest. The arrays are laid end to end.
    """

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        padding = _WORD_BYTES - sum(map(len, arrays)) % _WORD_BYTES  # never none, so that the end is in a word
        self.bytes = np.concatenate([*arrays, np.zeros(padding, np.uint8)])
        self._before = np.zeros(len(self._words), np.int64)  # the members in earlier words
        for column in self._words[:-1].T:
            self._before[1:] += _ONES[column]
        np.cumsum(self._before, out=self._before)

    @property
    def _words(self) -> np.ndarray:
        return self.bytes.reshape(-1, _WORD_BYTES)

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of members before each of these rows."""
        word, bit = np.divmod(rows, _WORD_BITS)
        earlier = self._words[word].view("<u8")[:, 0] & _lowest_bits(bit)
        return self._before[word] + _ONES[earlier.view(np.uint8)].reshape(-1, _WORD_BYTES).sum(1, dtype=np.int64)

    def member(self, numbers: np.ndarray) -> np.ndarray:
        """Return the rows that have these numbers of members before them."""
        word = np.searchsorted(self._before, numbers, "right") - 1
        so_far = np.unpackbits(self._words[word], axis=1, bitorder="little").cumsum(1, dtype=np.uint8)
        return word * _WORD_BITS + (so_far > (numbers - self._before[word]).astype(np.uint8)[:, None]).argmax(1)

    def digest_within(self, starts: np.ndarray, stops: np.ndarray) -> bytes:
        """Hash the members in these ranges of rows, which do not overlap."""
        word, bit = np.divmod(np.concatenate([starts, stops]), _WORD_BITS)
        # Each edge of a range inverts the mask from its own word on, except for the bits before it.
        mask = np.zeros(len(self._words), "<u8")
        np.bitwise_xor.at(mask, word, ~np.uint64(0))
        np.bitwise_xor.accumulate(mask, out=mask)
        np.bitwise_xor.at(mask, word, _lowest_bits(bit))
        mask &= self.bytes.view("<u8")
        return digest(mask.data)


class Matches:
    """The samples that a filter keeps. Shards are numbered through all the caches."""

    def __init__(self, caches: Sequence[Cache], bits: Sequence[np.ndarray]) -> None:
        """Take an array for each cache, with a bit for each of its samples."""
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
        """Return each match's row in its shard, given its number among that shard's matches."""
        return self._bitmap.member(self._before[shard] + number) - self._starts[shard]

    def fingerprint(self, shards: np.ndarray) -> str:
        """Hash the matches in these shards. Return "" if all their samples match.

        Saved states hold it, so what goes into it must never change.
        """
        starts, stops = self._starts[shards], self._stops[shards]
        if np.array_equal(self.counts[shards], stops - starts):
            return ""
        return self._bitmap.digest_within(starts, stops).hex()[:16]

    def bits(self) -> list[np.ndarray]:
        """Return the bits of each cache, as they were given."""
        return np.split(self._bitmap.bytes, self._edges[1:])[:-1]


def _lowest_bits(count: np.ndarray) -> np.ndarray:
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)
