"""A tar holds all that its index does, so a lost index can be made again."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from latentcache.cache import index
from latentcache.cache.index import Shard
from latentcache.cache.sample import Sample, parse_ids
from latentcache.cache.shard import BLOCK, MEMBERS, IndexBuilder, member_key, member_length, padded
from latentcache.errors import MissingError
from latentcache.hashing import NO_ID
from latentcache.storage import Storage


class Recovered(NamedTuple):
    """`shard` equals the one that was written only if every byte of the tar is right."""

    shard: Shard
    rows: np.ndarray  # one whose tensors are damaged has no ids

    def as_listed(self, listed: Container[Shard]) -> "Recovered | None":
        """With the version of index that lists it. None if it is not listed, or its tar is not whole."""
        if self.shard in listed:
            return self
        shard = replace(self.shard, version=1, variants=0)
        if shard not in listed:
            return None
        return Recovered(shard, np.frombuffer(bytearray(index.reseal(self.rows, shard)), shard.row_dtype))

    def write_index(self, storage: Storage, recipe: bytes) -> None:
        storage.write(self.shard.index, index.pack_header(self.shard, recipe) + self.rows.tobytes())


def recover(storage: Storage, folder: str, name: str) -> Recovered | None:
    """Read a tar up to its first sample that cannot be parsed. None if that is the very first, or the tar is gone."""
    try:
        return _recover(storage, folder, name)
    except MissingError:
        return None


def _recover(storage: Storage, folder: str, name: str) -> Recovered | None:
    tar = _HashingReader(storage.blocks(f"{folder}/{name}.tar"))
    builder, intact = IndexBuilder(name), list[bool]()
    while len(intact) < index.MAX_SAMPLES:
        offset = tar.position
        found = _read_sample(tar)
        if found is None:
            break
        sample, has_its_tensors = found
        if intact and sample.tensor_count != builder.tensor_count:
            break
        builder.add(sample, offset)
        intact.append(has_its_tensors)
    if not intact:
        return None
    shard = builder.shard(folder, *tar.finish())
    rows = np.frombuffer(builder.rows, shard.row_dtype)
    rows["tensor_ids"][~np.array(intact)] = NO_ID
    return Recovered(shard, rows)


def _read_sample(tar: "_HashingReader") -> tuple[Sample, bool] | None:
    """The next sample, and whether its tensors have the checksum that its JSON states."""
    members = []
    try:
        for _ in MEMBERS:
            header = tar.read(BLOCK)
            length = member_length(header)
            if not 0 <= length <= index.MAX_SAMPLE_BYTES:
                return None
            members.append(tar.read(padded(length) - BLOCK)[:length])
        key = member_key(header)
    except ValueError:
        return None
    tensors, text, caption = members
    stated = parse_ids(text)
    if stated is None:
        return None
    tensor_count, odd_bytes = divmod(len(stated.tensor_ids), 16)
    if odd_bytes or not 0 < tensor_count <= index.MAX_TENSORS:
        return None
    return Sample(key, stated.id, stated.tensor_ids, tensors, text, caption), stated.vouch_for(tensors)


class _HashingReader:
    """A file that is read once from start to end, and hashed on the way."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._buffer, self._hash = blocks, bytearray(), xxh3_128()
        self.position = 0

    def read(self, length: int) -> bytes:
        while len(self._buffer) < length and (block := next(self._blocks, None)):
            self._buffer += block
        data = bytes(self._buffer[:length])
        del self._buffer[:length]
        self._hash.update(data)
        self.position += len(data)
        return data

    def finish(self) -> tuple[int, bytes]:
        """The size and the hash of the whole file."""
        while self.read(1 << 20):
            pass
        return self.position, self._hash.digest()
