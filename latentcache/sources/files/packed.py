"""A mapping for millions of paths, without a Python object for each."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from latentcache.hashing import digest


class PackedMap:
    """From a key to all the values given for it, in their order. Keys are kept only as 128-bit hashes."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        keys, self._values, self._ends = bytearray(), bytearray(), array("Q", [0])
        for key, value in pairs:
            keys += digest(_encode(key))
            self._values += _encode(value)
            self._ends.append(len(self._values))
        hashes = np.frombuffer(keys, "S16")
        self._order = np.argsort(hashes, kind="stable")
        self._keys = hashes[self._order]

    def __len__(self) -> int:
        return len(self._keys)

    def get(self, key: str) -> list[str]:
        hashed = digest(_encode(key))
        start, stop = self._keys.searchsorted(hashed, "left"), self._keys.searchsorted(hashed, "right")
        return [self._value(position) for position in self._order[start:stop].tolist()]

    def values(self) -> Iterator[str]:
        return map(self._value, range(len(self)))

    def _value(self, position: int) -> str:
        return self._values[self._ends[position] : self._ends[position + 1]].decode(errors="surrogatepass")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
