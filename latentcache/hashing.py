"""128-bit identities, one at a time and in bulk."""

import json
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

ID = np.dtype("V16")
NO_ID = np.void(bytes(16))
_CHUNK = 65_536  # rows hashed at a time, which bounds the Python objects alive


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return xxh3_128_digest(data)


def digest_json(value: Any) -> bytes:
    """Hash a JSON value, whatever the order of its keys."""
    return digest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_rows(salt: bytes, *columns: np.ndarray) -> np.ndarray:
    """For each row, hash the salt followed by that row's bytes in every column."""
    ids = np.empty(len(columns[0]), ID)
    prefix = np.frombuffer(salt, np.uint8)
    for start in range(0, len(ids), _CHUNK):
        count = min(_CHUNK, len(ids) - start)
        parts = [np.ascontiguousarray(c[start : start + count]).reshape(count, -1).view(np.uint8) for c in columns]
        joined = np.ascontiguousarray(np.hstack([np.broadcast_to(prefix, (count, len(prefix))), *parts]))
        rows = joined.view(f"V{joined.shape[1]}").ravel().tolist()
        ids[start : start + count] = np.frombuffer(b"".join(map(xxh3_128_digest, rows)), ID)
    return ids


def first_occurrences(ids: np.ndarray) -> np.ndarray:
    """For each id, the position at which it first occurs."""
    return IdLookup(ids).find(ids)


class IdLookup:
    """Finds ids in an array without a Python object for each."""

    def __init__(self, ids: np.ndarray) -> None:
        strings = _sortable(ids)
        self._order = np.argsort(strings, kind="stable")
        self._sorted = strings[self._order]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The first position of each id, or -1."""
        if not len(self._sorted):
            return np.full(ids.shape, -1)
        strings = _sortable(ids)
        nearest = np.minimum(np.searchsorted(self._sorted, strings), len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == strings, self._order[nearest], -1)


def _sortable(ids: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(ids).view("S16")
