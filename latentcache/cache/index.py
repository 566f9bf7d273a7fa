"""A shard's index: a header, then one fixed-width, self-checking row for each sample."""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

VERSION = 2  # of the indexes that are written
VERSIONS = (1, VERSION)
MAX_SAMPLES = 1 << 18
MAX_TENSORS = 256
MAX_SAMPLE_BYTES = 1 << 30

CHECKSUM_BYTES = 8
MAGIC = b"LCIX"
HEADER = struct.Struct("<4sHHIQ16s16s")  # magic, format, tensors, count, tar size, tar hash, recipe
HEADER_BYTES = HEADER.size + CHECKSUM_BYTES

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
    version: int = 1  # of its index
    variants: int = 0  # crops in each row; a companion's rows and those of version 1 have none

    @property
    def tar(self) -> str:
        return f"{self.folder}/{self.name}.tar"

    @property
    def index(self) -> str:
        return f"{self.folder}/{self.name}.idx"

    @property
    def row_bytes(self) -> int:
        return row_dtype(self.tensor_count).itemsize

    @property
    def index_size(self) -> int:
        return HEADER_BYTES + self.count * self.row_bytes

    def row_range(self, start: int, stop: int) -> tuple[int, int]:
        """Where these rows lie in the index."""
        return HEADER_BYTES + start * self.row_bytes, HEADER_BYTES + stop * self.row_bytes


@cache
def row_dtype(tensor_count: int) -> np.dtype:
    return np.dtype([*PLACE.descr, ("tensor_ids", "V16", (tensor_count,)), ("row_checksum", "<u8")])


def pack_header(shard: Shard, recipe: bytes) -> bytes:
    header = HEADER.pack(MAGIC, shard.version, shard.tensor_count, shard.count, shard.size, shard.hash, recipe)
    return with_checksum(header, header_seed(shard.name))


def pack_row(name: str, position: int, place: tuple[bytes | int, ...], tensor_ids: bytes) -> bytes:
    """`place` has the fields of `PLACE`."""
    return with_checksum(_PLACE.pack(*place) + tensor_ids, row_seed(name, position))


def header_seed(name: str) -> int:
    return int(name[-15:], 16)


def row_seed(name: str, position: int) -> int:
    """Checksums depend on the shard's name and the row's position, so a misplaced row is as wrong as a flipped one."""
    return header_seed(name) + 1 + position


def with_checksum(data: bytes, seed: int) -> bytes:
    return data + xxh3_64_intdigest(data, seed).to_bytes(CHECKSUM_BYTES, "little")
