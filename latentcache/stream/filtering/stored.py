"""A selection in a file: a line that says so, a hash of all that follows, a line of JSON, and each cache's bits."""

import json
from collections.abc import Sequence

import numpy as np

from latentcache.cache import Cache
from latentcache.errors import DamageError, MissingError, UsageError
from latentcache.hashing import ID, digest
from latentcache.storage import Location, Storage, open_storage, split_location
from latentcache.stream.resume import shards_checksum

_MAGIC = b"latentcache selection 1\n"
_MAX_HEADER_BYTES = 1 << 20
_REMEDY = "Make it again with save_selection."


def write_selection(location: Location, caches: Sequence[Cache], bits: Sequence[np.ndarray]) -> None:
    storage, name = _file(location)
    if storage.exists(name) and storage.read(name, 0, len(_MAGIC)) != _MAGIC:
        raise UsageError(f"{location} exists and is not a selection, so it is not replaced. Choose another name.")
    header = [[cache.snapshot.number, shards_checksum(cache)] for cache in caches]
    body = b"".join([json.dumps(header).encode(), b"\n", *(piece.tobytes() for piece in bits)])
    storage.write(name, _MAGIC + digest(body) + body)


def read_selection(location: Location, caches: Sequence[Cache]) -> list[np.ndarray]:
    """A bit for each sample of each cache."""
    storage, name = _file(location)
    sizes = [-(-len(cache) // 8) for cache in caches]
    try:
        data = storage.read(name, 0, _MAX_HEADER_BYTES + sum(sizes))
    except MissingError:
        raise MissingError(f"There is no selection at {location}. Make it with save_selection.") from None
    if not data.startswith(_MAGIC):
        raise UsageError(f"{location} is not a selection. Make one with a stream's save_selection.")
    damaged = DamageError(f"The selection {location} is damaged. {_REMEDY}")
    start = len(_MAGIC) + ID.itemsize
    try:
        end = data.index(b"\n", start, _MAX_HEADER_BYTES)
        made_for = [(int(number), str(checksum)) for number, checksum in json.loads(data[start:end])]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    _require_same_shards(location, made_for, caches)  # first, since a larger cache's file has been read only in part
    bits = np.frombuffer(data, np.uint8)[end + 1 :]
    if len(bits) != sum(sizes) or digest(memoryview(data)[start:]) != data[len(_MAGIC) : start]:
        raise damaged
    return np.split(bits, np.cumsum(sizes)[:-1])


def _require_same_shards(location: Location, made_for: list[tuple[int, str]], caches: Sequence[Cache]) -> None:
    if len(made_for) != len(caches):
        raise UsageError(
            f"The selection {location} is for {len(made_for)} caches, but the stream reads {len(caches)}. {_REMEDY}"
        )
    for (number, checksum), cache in zip(made_for, caches, strict=True):
        if checksum != shards_checksum(cache):
            raise UsageError(
                f"The selection {location} was made for other samples than those of snapshot {cache.snapshot.number} "
                f"of {cache.storage.root}. Open snapshot {number} of its cache, or make it again with save_selection."
            )


def _file(location: Location) -> tuple[Storage, str]:
    folder, name = split_location(location)
    if not name:
        raise UsageError(f"A selection is a file, such as 'good.selection', not '{location}'.")
    return open_storage(folder), name
