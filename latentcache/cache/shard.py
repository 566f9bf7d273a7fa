"""Writing and reading the samples of a WebDataset tar."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from latentcache.cache import index
from latentcache.cache.index import Shard
from latentcache.cache.layout import unique_name
from latentcache.cache.sample import Sample
from latentcache.cache.sealed import damage
from latentcache.errors import MissingError
from latentcache.storage import Storage
from latentcache.storage.base import disk_errors

BLOCK = 512
TAR_END = bytes(2 * BLOCK)
_BUFFER_BYTES = 256 << 10
_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request
_READ_BYTES = 32 << 20


class ShardWriter:
    """Builds one shard. It holds no file open, as a worker may have thousands of them."""

    def __init__(self, storage: Storage, folder: str, recipe: bytes, generation: int) -> None:
        self._storage, self._folder, self._recipe = storage, folder, recipe
        self._name = unique_name(generation)
        self._staged = storage.staging_path(f"{folder}/{self._name}.tar")
        self._hash = xxh3_128()
        self._buffer, self._rows = bytearray(), bytearray()
        self._tensor_count = self._written = 0
        self.count = self.size = 0

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def add(self, sample: Sample) -> None:
        span, row = pack_sample(sample, self._name, self.count, self.size)
        self._rows += row
        self._tensor_count = len(sample.tensor_ids) // 16
        self.count += 1
        self._append(span)

    def close(self) -> Shard:
        with self:
            self._append(TAR_END)
            self._spill()
            shard = Shard(self._folder, self._name, self.count, self._tensor_count, self.size, self._hash.digest())
            self._storage.commit(self._staged, shard.tar)
        # The index goes last: it marks the shard as complete.
        self._storage.write(shard.index, index.pack_header(shard, self._recipe) + self._rows)
        return shard

    def abandon(self) -> None:
        """Remove the unfinished file, if there is one."""
        with suppress(OSError):
            self._staged.unlink()

    def _append(self, data: bytes) -> None:
        self._hash.update(data)
        self._buffer += data
        self.size += len(data)
        if len(self._buffer) >= _BUFFER_BYTES:
            self._spill()

    def _spill(self) -> None:
        # "r+b" fails if the file was removed meanwhile, where appending would begin a new one.
        with disk_errors("write", self._staged), self._staged.open("r+b" if self._written else "wb") as file:
            file.seek(self._written)
            file.write(self._buffer)
        self._written = self.size
        self._buffer.clear()


def pack_sample(sample: Sample, name: str, position: int, offset: int) -> tuple[bytes, bytes]:
    """A sample's span in the tar of this name, and its row in the index."""
    key = sample.key.hex()
    members = {f"{key}.safetensors": sample.tensors, f"{key}.json": sample.json, f"{key}.txt": sample.caption}
    span = b"".join(part for member, data in members.items() for part in _member(member, data))
    place = (sample.key, sample.id, offset, len(span), *map(len, members.values()), xxh3_64_intdigest(span))
    return span, index.pack_row(name, position, place, sample.tensor_ids)


def padded(length: Any) -> Any:
    """The bytes that a member of this length takes in a tar, with its header. Takes arrays too."""
    return BLOCK + (length + BLOCK - 1) // BLOCK * BLOCK


def read_spans(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[memoryview | None]:
    """The span of each row, or None where it is damaged. Rows that lie close together share a read."""
    places = list(zip(rows["offset"].tolist(), rows["length"].tolist(), rows["checksum"].tolist(), strict=True))
    for start, stop, run in _runs(places):
        try:
            data = memoryview(storage.read(shard.tar, start, stop))
        except MissingError:
            data = memoryview(b"")
        for offset, length, checksum in run:
            span = data[offset - start : offset - start + length]
            yield span if len(span) == length and xxh3_64_intdigest(span) == checksum else None


def try_samples(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Sample | None]:
    """The sample of each row, or None where it is damaged."""
    for row, span in zip(rows, read_spans(storage, shard, rows), strict=True):
        yield None if span is None else split_span(row, span)


def read_samples(storage: Storage, shard: Shard, rows: np.ndarray | None = None) -> Iterator[Sample]:
    """The samples of these rows, or of the whole shard. Raises `DamageError` at a damaged one."""
    rows = index.read_rows(storage, shard) if rows is None else rows
    for key, sample in zip(rows["key"].tolist(), try_samples(storage, shard, rows), strict=True):
        if sample is None:
            raise damage(storage, shard.tar, f"sample {key.hex()} is wrong or missing")
        yield sample


def split_span(row: np.void, span: memoryview) -> Sample:
    place: Any = row.item()
    return Sample(place[0], place[1], row["tensor_ids"].tobytes(), *split_members(place, span))


def split_members(place: tuple, span: memoryview) -> tuple[bytes, bytes, bytes]:
    """The tensors, the JSON and the caption in a span."""
    tensors_length, json_length, caption_length = place[4:7]
    json_start = BLOCK + padded(tensors_length)
    caption_start = json_start + padded(json_length)
    return (
        bytes(span[BLOCK : BLOCK + tensors_length]),
        bytes(span[json_start : json_start + json_length]),
        bytes(span[caption_start : caption_start + caption_length]),
    )


def is_whole(storage: Storage, name: str, expected: bytes) -> bool:
    """Whether every byte of a file is as it was written."""
    actual = xxh3_128()
    try:
        for block in storage.blocks(name):
            actual.update(block)
    except MissingError:
        return False
    return actual.digest() == expected


def _runs(places: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    run: list[tuple[int, int, int]] = []
    start = stop = 0
    for place in places:
        offset, length, _ = place
        if run and not (stop <= offset <= stop + _GAP_BYTES and stop - start < _READ_BYTES):
            yield start, stop, run
            run = []
        start, stop = start if run else offset, offset + length
        run.append(place)
    if run:
        yield start, stop, run


_OWNER = b"0000644\0" + b"0000000\0" * 2  # mode, user, group
_TIME = b"00000000000\0"
_KIND = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")  # a regular file
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _KIND)


def _member(name: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    """A ustar header, the data and its padding. `tarfile` takes longer over a header than we do over a sample."""
    encoded, size = name.encode(), b"%011o\0" % len(data)
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(size))
    return encoded.ljust(100, b"\0") + _OWNER + size + _TIME + checksum + _KIND, data, bytes(-len(data) % BLOCK)


def member_key(header: bytes) -> bytes:
    return bytes.fromhex(header[:32].decode())


def member_length(header: bytes) -> int:
    return int(header[124:135], 8)
