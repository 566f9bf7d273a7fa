"""A shard's index: a header, then one fixed-width, self-checking row for each sample.

A row of version 1 says where its sample lies. One of version 2 goes on to say what lies where inside the sample.
"""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

VERSION = 2  # of the indexes that are written
VERSIONS = (1, VERSION)
MAX_SAMPLES = 1 << 18
MAX_TENSORS = 256
MAX_VARIANTS = 255
MAX_SAMPLE_BYTES = 1 << 30

CHECKSUM_BYTES = 8
MAGIC = b"LCIX"
HEADER = struct.Struct("<4sBBHIQ16s16s")  # magic, version, variants, tensors, count, tar size, tar hash, recipe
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

# A piece is a range of a span that can be read and checked alone. A row has these four, and then one for each slot.
PIECE = np.dtype([("offset", "<u4"), ("length", "<u4"), ("checksum", "<u8")])
TENSORS_HEADER, JSON, PATH, CAPTION, FIRST_SLOT = range(5)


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
    def row_dtype(self) -> np.dtype:
        return row_dtype(self.version, self.tensor_count, self.variants)

    @property
    def row_bytes(self) -> int:
        return self.row_dtype.itemsize

    @property
    def index_size(self) -> int:
        return HEADER_BYTES + self.count * self.row_bytes

    def row_range(self, start: int, stop: int) -> tuple[int, int]:
        """Where these rows lie in the index."""
        return HEADER_BYTES + start * self.row_bytes, HEADER_BYTES + stop * self.row_bytes


@cache
def contents_dtype(tensor_count: int, variants: int) -> np.dtype:
    """What version 2 adds to a row. It is all zeros for a sample that must be read whole and parsed."""
    return np.dtype(
        [
            ("content", "V16"),
            ("sizes", "<u4", (3, 2)),  # original, resized and target, each with its height first
            ("fps", "<f8"),
            ("frame_start", "<f8"),
            ("crops", "<u4", (variants, 3)),  # top, left, flipped
            ("forms", "<u4", (tensor_count,)),  # of each slot's name, type and shape
            ("pieces", PIECE, (FIRST_SLOT + tensor_count,)),
        ]
    )


@cache
def row_dtype(version: int, tensor_count: int, variants: int) -> np.dtype:
    contents = contents_dtype(tensor_count, variants).descr if version > 1 else []
    return np.dtype([*PLACE.descr, ("tensor_ids", "V16", (tensor_count,)), *contents, ("row_checksum", "<u8")])


def pack_header(shard: Shard, recipe: bytes) -> bytes:
    widths = shard.version, shard.variants, shard.tensor_count
    header = HEADER.pack(MAGIC, *widths, shard.count, shard.size, shard.hash, recipe)
    return with_checksum(header, header_seed(shard.name))


def pack_row(name: str, position: int, place: tuple[bytes | int, ...], rest: bytes) -> bytes:
    """`place` has the fields of `PLACE`, and `rest` those that follow it."""
    return with_checksum(_PLACE.pack(*place) + rest, row_seed(name, position))


def reseal(rows: np.ndarray, shard: Shard) -> bytes:
    """A tar's rows for another index of it: under another name, or of version 1, whose rows begin those of 2."""
    length = shard.row_bytes - CHECKSUM_BYTES
    return b"".join(with_checksum(row.tobytes()[:length], row_seed(shard.name, n)) for n, row in enumerate(rows))


def header_seed(name: str) -> int:
    return int(name[-15:], 16)


def row_seed(name: str, position: int) -> int:
    """Checksums depend on the shard's name and the row's position, so a misplaced row is as wrong as a flipped one."""
    return header_seed(name) + 1 + position


def with_checksum(data: bytes, seed: int) -> bytes:
    return data + xxh3_64_intdigest(data, seed).to_bytes(CHECKSUM_BYTES, "little")
