"""128-bit identities, one at a time and in bulk."""

import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from latentcache import __version__

ID = np.dtype("V16")
NO_ID = np.void(bytes(16))
_CHUNK = 65_536  # rows hashed at a time, which bounds the Python objects alive


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return xxh3_128_digest(data)


def digest_blocks(blocks: Iterable[bytes]) -> bytes:
    """Return the digest of the blocks joined."""
    state = xxh3_128()
    for block in blocks:
        state.update(block)
    return state.digest()


@cache
def code_id() -> bytes:
    """Hash this package's code. What was learnt of a file is trusted only by the code that learnt it."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_blocks([__version__.encode(), *map(Path.read_bytes, files)])


def digest_json(value: object) -> bytes:
    """Hash a JSON value, whatever the order of its keys."""
    return digest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_rows(salt: bytes, *columns: np.ndarray) -> np.ndarray:
    """Hash, for each row, the salt followed by that row's bytes in every column."""
    ids = np.empty(len(columns[0]), ID)
    for start in range(0, len(ids), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        rows = _joined_rows(salt, [column[chunk] for column in columns])
        ids[chunk] = np.frombuffer(b"".join(map(xxh3_128_digest, rows)), ID)
    return ids


def first_words(ids: np.ndarray) -> np.ndarray:
    """Return the first half of each id, as a number."""
    return _as_strings(ids).view("<u8")[::2].copy()


def folded(ids: np.ndarray) -> np.ndarray:
    """Return a number that depends on both halves of each id. Files' names share the start of their first half."""
    words = _as_strings(ids).view("<u8")
    return words[::2] ^ words[1::2]


def first_occurrences(ids: np.ndarray) -> np.ndarray:
    """Return the position at which each id first occurs."""
    return IdLookup(ids).find(ids)


class IdLookup:
    """Finds ids in an array without a Python object for each."""

    def __init__(self, ids: np.ndarray) -> None:
        # Numbers sort several times faster than strings, and an id's halves, folded, all but always tell it apart.
        self._sort(ids, folded)
        same_key, other_id = self._keys[1:] == self._keys[:-1], self._sorted[1:] != self._sorted[:-1]
        if (same_key & other_id).any():
            self._sort(ids, _as_strings)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the first position of each id, or -1."""
        found = np.full(ids.size, -1)
        if len(self._sorted):
            order = np.argsort(folded(ids))  # searching in order stays within the processor's caches
            sought = _as_strings(ids)[order]
            nearest = np.minimum(np.searchsorted(self._keys, self._key(sought)), len(self._keys) - 1)
            found[order] = np.where(self._sorted[nearest] == sought, self._order[nearest], -1)
        return found.reshape(ids.shape)

    def _sort(self, ids: np.ndarray, key: Callable[[np.ndarray], np.ndarray]) -> None:
        self._key, self._order = key, np.argsort(key(ids), kind="stable")
        self._sorted = _as_strings(ids)[self._order]
        self._keys = key(self._sorted)


def _as_strings(ids: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(ids).view("S16").ravel()


def _joined_rows(salt: bytes, columns: list[np.ndarray]) -> list[bytes]:
    count = len(columns[0])
    salts = np.broadcast_to(np.frombuffer(salt, np.uint8), (count, len(salt)))
    as_bytes = [np.ascontiguousarray(column).reshape(count, -1).view(np.uint8) for column in columns]
    joined = np.ascontiguousarray(np.hstack([salts, *as_bytes]))
    return joined.view(f"V{joined.shape[1]}").ravel().tolist()
