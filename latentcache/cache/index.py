"""A shard's index: a header, then one fixed-width, self-checking row for each sample."""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache.layout import FORMAT
from latentcache.cache.sealed import damage
from latentcache.errors import MissingError
from latentcache.storage import Storage

MAX_SAMPLES = 1 << 18
MAX_TENSORS = 256
MAX_SAMPLE_BYTES = 1 << 30

_MAGIC = b"LCIX"
_HEADER = struct.Struct("<4sHHIQ16s16s")  # magic, format, tensors, count, tar size, tar hash, recipe
HEADER_BYTES = _HEADER.size + 8

PLACE = np.dtype(
    [
        ("key", "V16"),
        ("id", "V16"),  # of everything in the sample; zero if some tensors are only placeholders
        ("offset", "<u8"),
        ("length", "<u4"),  # of the sample's span: its three members with their tar headers and padding
        ("tensors_length", "<u4"),
        ("json_length", "<u4"),
        ("caption_length", "<u4"),
        ("checksum", "<u8"),  # xxh3-64 of the span
    ]
)
_PLACE = struct.Struct("<16s16sQIIIIQ")


@dataclass(frozen=True)
class Shard:
    """A tar and its index."""

    folder: str
    name: str
    count: int
    tensor_count: int  # ids in each row
    size: int
    hash: bytes

    @property
    def tar(self) -> str:
        return f"{self.folder}/{self.name}.tar"

    @property
    def index(self) -> str:
        return f"{self.folder}/{self.name}.idx"

    def row_range(self, start: int, stop: int) -> tuple[int, int]:
        """Where these rows lie in the index."""
        width = row_dtype(self.tensor_count).itemsize
        return HEADER_BYTES + start * width, HEADER_BYTES + stop * width


@cache
def row_dtype(tensor_count: int) -> np.dtype:
    return np.dtype([*PLACE.descr, ("tensor_ids", "V16", (tensor_count,)), ("row_checksum", "<u8")])


def pack_header(shard: Shard, recipe: bytes) -> bytes:
    header = _HEADER.pack(_MAGIC, FORMAT, shard.tensor_count, shard.count, shard.size, shard.hash, recipe)
    return _with_checksum(header, seed_of(shard.name))


def pack_row(name: str, position: int, place: tuple, tensor_ids: bytes) -> bytes:
    return _with_checksum(_PLACE.pack(*place) + tensor_ids, seed_of(name) + 1 + position)


def read_header(storage: Storage, folder: str, name: str) -> tuple[Shard, bytes]:
    """A shard as its index describes it, and the id of its recipe."""
    file = f"{folder}/{name}.idx"
    data = storage.read(file, 0, HEADER_BYTES)
    if len(data) != HEADER_BYTES or data != _with_checksum(data[:-8], seed_of(name)):
        raise damage(storage, file, "its header's checksum differs")
    magic, _, tensor_count, count, size, tar_hash, recipe = _HEADER.unpack(data[:-8])
    if magic != _MAGIC or not (0 < count <= MAX_SAMPLES and 0 < tensor_count <= MAX_TENSORS):
        raise damage(storage, file, "its header is out of range")
    return Shard(folder, name, count, tensor_count, size, tar_hash), recipe


def read_rows(storage: Storage, shard: Shard, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Checked rows of an index. Raises `DamageError` if any is damaged."""
    stop = shard.count if stop is None else stop
    rows, sound = parse_rows(shard, start, stop, storage.read(shard.index, *shard.row_range(start, stop)))
    if not sound.all():
        raise damage(storage, shard.index, f"row {start + int(sound.argmin())} is wrong or missing")
    return rows


def salvage_rows(storage: Storage, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The rows that an index still has, and which of them are sound."""
    try:
        data = storage.read(shard.index, *shard.row_range(0, shard.count))
    except MissingError:
        data = b""
    return parse_rows(shard, 0, len(data) // row_dtype(shard.tensor_count).itemsize, data)


def parse_rows(shard: Shard, start: int, stop: int, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The rows in `data`, and which of them are sound. Rows that a short read lacks are not."""
    dtype = row_dtype(shard.tensor_count)
    width, seed = dtype.itemsize, seed_of(shard.name) + 1 + start
    data = data.ljust((stop - start) * width, b"\0")
    rows = np.frombuffer(data, dtype, stop - start)
    checksums = [xxh3_64_intdigest(data[i * width : (i + 1) * width - 8], seed + i) for i in range(len(rows))]
    sound = rows["row_checksum"] == np.array(checksums, np.uint64)
    inside = (rows["offset"] < shard.size) & (rows["offset"] + rows["length"] <= shard.size)
    return rows, sound & inside & (rows["length"] <= MAX_SAMPLE_BYTES)


def seed_of(name: str) -> int:
    """Checksums depend on the shard's name and the row's position, so a misplaced row is as wrong as a flipped one."""
    return int(name[-15:], 16)


def _with_checksum(data: bytes, seed: int) -> bytes:
    return data + xxh3_64_intdigest(data, seed).to_bytes(8, "little")
