"""A set of rows that can be counted, and read at any position, in two bits for each row."""

from collections.abc import Sequence

import numpy as np

from latentcache.hashing import digest

_WORD_BYTES, _WORD_BITS = 8, 64
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Bitmap:
    """Row `i` is bit `i % 8` of byte `i // 8`, counted from the lowest. The pieces are laid end to end."""

    def __init__(self, pieces: Sequence[np.ndarray]) -> None:
        padding = _WORD_BYTES - sum(map(len, pieces)) % _WORD_BYTES  # never none, so that the end lies in a word
        self.bytes = np.concatenate([*pieces, np.zeros(padding, np.uint8)])
        self._before = np.zeros(len(self._words), np.int64)  # the members in earlier words
        for column in self._words[:-1].T:
            self._before[1:] += _ONES[column]
        np.cumsum(self._before, out=self._before)

    @property
    def _words(self) -> np.ndarray:
        return self.bytes.reshape(-1, _WORD_BYTES)

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many members lie before each of these rows."""
        word, bit = np.divmod(rows, _WORD_BITS)
        earlier = self._words[word].view("<u8")[:, 0] & _lowest_bits(bit)
        return self._before[word] + _ONES[earlier.view(np.uint8)].reshape(-1, _WORD_BYTES).sum(1, dtype=np.int64)

    def member(self, numbers: np.ndarray) -> np.ndarray:
        """The rows that have these numbers of members before them."""
        word = np.searchsorted(self._before, numbers, "right") - 1
        so_far = np.unpackbits(self._words[word], axis=1, bitorder="little").cumsum(1, dtype=np.uint8)
        return word * _WORD_BITS + (so_far > (numbers - self._before[word]).astype(np.uint8)[:, None]).argmax(1)

    def digest_within(self, starts: np.ndarray, stops: np.ndarray) -> bytes:
        """A hash of the members in these ranges of rows, which do not overlap."""
        word, bit = np.divmod(np.concatenate([starts, stops]), _WORD_BITS)
        # Each edge of a range inverts the mask from its own word on, except for the bits before it.
        mask = np.zeros(len(self._words), "<u8")
        np.bitwise_xor.at(mask, word, ~np.uint64(0))
        np.bitwise_xor.accumulate(mask, out=mask)
        np.bitwise_xor.at(mask, word, _lowest_bits(bit))
        mask &= self.bytes.view("<u8")
        return digest(mask.data)


def _lowest_bits(count: np.ndarray) -> np.ndarray:
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)
