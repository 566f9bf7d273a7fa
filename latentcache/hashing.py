"""128-bit identities, one at a time and in bulk."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

ID = np.dtype("V16")
NO_ID = np.void(bytes(16))
_CHUNK = 65_536  # rows hashed at a time, which bounds the Python objects alive


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return xxh3_128_digest(data)


def digest_blocks(blocks: Iterable[bytes]) -> bytes:
    """The digest of the blocks joined."""
    state = xxh3_128()
    for block in blocks:
        state.update(block)
    return state.digest()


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
        # Numbers sort several times faster than strings, and an id's first half all but always tells it from others.
        for self._key in (_first_half, _whole):
            self._order = np.argsort(self._key(ids), kind="stable")
            self._sorted = _whole(ids)[self._order]
            self._keys = self._key(self._sorted)
            if not ((self._keys[1:] == self._keys[:-1]) & (self._sorted[1:] != self._sorted[:-1])).any():
                break

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The first position of each id, or -1."""
        found = np.full(ids.size, -1)
        if len(self._sorted):
            wanted = _whole(ids)
            order = np.argsort(_first_half(wanted))  # searching in order stays within the processor's caches
            wanted = wanted[order]
            nearest = np.minimum(np.searchsorted(self._keys, self._key(wanted)), len(self._keys) - 1)
            found[order] = np.where(self._sorted[nearest] == wanted, self._order[nearest], -1)
        return found.reshape(ids.shape)


def _whole(ids: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(ids).view("S16").ravel()


def _first_half(ids: np.ndarray) -> np.ndarray:
    return _whole(ids).view("<u8")[::2].copy()
