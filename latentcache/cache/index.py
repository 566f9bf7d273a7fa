"""A shard's index: a header, then one fixed-width, self-checking row for each sample.

A row gives its sample's location in the tar, and then its contents: the sizes and crops, and the byte range of each
part, such as the caption or one tensor. So a stream need parse no sample, and reads only the parts that it wants.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache.sample import Sample, content_bytes, parse_description
from latentcache.cache.tensors import header_size, parse_layout, slot_layout
from latentcache.hashing import NO_ID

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

LOCATION = np.dtype(
    [
        ("key", "V16"),
        ("id", "V16"),  # of everything in the sample; zero if some tensors are only placeholders
        ("offset", "<u8"),
        ("length", "<u4"),  # of the three members with their tar headers and padding
        ("tensors_length", "<u4"),
        ("json_length", "<u4"),
        ("caption_length", "<u4"),
        ("checksum", "<u8"),  # xxh3-64 of those bytes
    ]
)
_LOCATION = struct.Struct("<16s16sQIIIIQ")

# A part is a range of a sample's bytes that can be read and checked alone. A row has these four, and one for each slot.
PART = np.dtype([("offset", "<u4"), ("length", "<u4"), ("checksum", "<u8")])
TENSORS_HEADER, JSON, PATH, CAPTION, FIRST_SLOT = range(5)

_PATH = re.compile(rb'\{\s*"path":\s*("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_NO_IMAGE = (b"", 0, 0, 0, 0, 0, 0, 0.0, 0.0)  # a column shard's content, sizes, fps and frame_start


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
    variants: int = 0  # crops in each row; a column shard's rows and those of version 1 have none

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
        """Return the byte range of these rows in the index."""
        return HEADER_BYTES + start * self.row_bytes, HEADER_BYTES + stop * self.row_bytes


@cache
def row_dtype(version: int, tensor_count: int, variants: int) -> np.dtype:
    """Return the type of an index's rows. One of version 1 ends before the contents."""
    contents = contents_dtype(tensor_count, variants).descr if version > 1 else []
    return np.dtype([*LOCATION.descr, ("tensor_ids", "V16", (tensor_count,)), *contents, ("row_checksum", "<u8")])


@cache
def contents_dtype(tensor_count: int, variants: int) -> np.dtype:
    """Return the type of a row's contents. They are all zeros for a sample that must be read whole and parsed."""
    return np.dtype(
        [
            ("content", "V16"),
            ("sizes", "<u4", (3, 2)),  # original, resized and target, each with its height first
            ("fps", "<f8"),
            ("frame_start", "<f8"),
            ("crops", "<u4", (variants, 3)),  # top, left, flipped
            ("forms", "<u4", (tensor_count,)),  # of each slot's name, type and shape; or see `shared_slots`
            ("parts", PART, (FIRST_SLOT + tensor_count,)),
        ]
    )


def pack_header(shard: Shard, recipe: bytes) -> bytes:
    widths = shard.version, shard.variants, shard.tensor_count
    header = HEADER.pack(MAGIC, *widths, shard.count, shard.size, shard.hash, recipe)
    return with_checksum(header, header_seed(shard.name))


def pack_row(name: str, position: int, location: tuple[bytes | int, ...], rest: bytes) -> bytes:
    """Return a row's bytes. `location` has the fields of `LOCATION`, and `rest` those that follow it."""
    return with_checksum(_LOCATION.pack(*location) + rest, row_seed(name, position))


def reseal(rows: np.ndarray, shard: Shard) -> bytes:
    """Return a tar's rows as `shard` stores them: cut to the width of its version, with checksums for its name."""
    length = shard.row_bytes - CHECKSUM_BYTES
    return b"".join(with_checksum(row.tobytes()[:length], row_seed(shard.name, n)) for n, row in enumerate(rows))


def header_seed(name: str) -> int:
    """Return the seed of a header's checksum. It depends on the shard, so another shard's index fails."""
    return int(name[-15:], 16)


def row_seed(name: str, position: int) -> int:
    """Return the seed of a row's checksum. It depends on the shard and the position, so a misplaced row fails."""
    return header_seed(name) + 1 + position


def with_checksum(data: bytes, seed: int) -> bytes:
    return data + xxh3_64_intdigest(data, seed).to_bytes(CHECKSUM_BYTES, "little")


def shared_slots(rows: np.ndarray) -> np.ndarray:
    """Tell which slots have an id but no bytes. Such a slot's form is 1 + the number of the row that holds them."""
    lengths = rows["parts"]["length"]
    return (rows["tensor_ids"] != NO_ID) & (lengths[:, FIRST_SLOT:] == 0) & (lengths[:, [TENSORS_HEADER]] > 0)


def pack_contents(sample: Sample, variants: int, offsets: tuple[int, int, int], holders: Mapping[bytes, int]) -> bytes:
    """Return the bytes of `contents_dtype`, given the members' offsets in the sample. This runs for every sample.

    `holders` has the first of the earlier rows with each id.
    """
    (tensors_offset, json_offset, caption_offset), tensors = offsets, sample.tensors
    text, caption = sample.json, sample.caption
    packer = _contents_struct(sample.tensor_count, variants)
    header = tensors[: header_size(tensors)]
    slots = _describe_slots(header, len(tensors), sample.tensor_count, bool(variants))
    image = _describe_image(text, variants) if variants else (_NO_IMAGE, (0, 0))
    if slots is None or image is None:
        return bytes(packer.size)
    facts, (path_start, path_stop) = image
    parts = [
        *(tensors_offset, len(header), xxh3_64_intdigest(header)),
        *(json_offset, len(text), xxh3_64_intdigest(text)),
        *(json_offset + path_start, path_stop - path_start, xxh3_64_intdigest(text[path_start:path_stop])),
        *(caption_offset, len(caption), xxh3_64_intdigest(caption)),
    ]
    view = memoryview(tensors)
    for start, stop in slots.ranges:
        parts += tensors_offset + start, stop - start, xxh3_64_intdigest(view[start:stop])
    forms = slots.forms
    if holders:
        ranges = zip(sample.slot_ids, slots.ranges, strict=True)
        forms = [holders.get(id, -1) + 1 if start == stop else 0 for id, (start, stop) in ranges]
    return packer.pack(*facts, *forms, *parts)


def count_variants(sample: Sample) -> int:
    """Return the number of crops in each row of a shard that begins with this sample."""
    description = parse_description(sample.json)
    return len(description.crops) if description and len(description.crops) <= MAX_VARIANTS else 0


@lru_cache(maxsize=1 << 16)
def tensor_form(name: str, dtype: str, shape: tuple[int, ...]) -> int:
    """Hash a tensor's name, type and shape to the 32 bits that a row holds instead."""
    text = f"{name} {dtype} {','.join(map(str, shape))}"
    return xxh3_64_intdigest(text.encode(errors="replace")) & 0xFFFFFFFF


def _describe_image(text: bytes, variants: int) -> tuple[list[object], tuple[int, int]] | None:
    """Return a row's values from `content` to `crops`, and the path's range in the JSON. None if it is invalid."""
    path, description = _PATH.match(text), parse_description(text)
    if not (path and description and len(description.crops) == variants):
        return None
    _, original, resized, bucket, crops, _, content, _, fps, frame_start, *_ = description
    # A row, like the JSON, has each height before its width.
    facts = [content_bytes(content), *original[::-1], *resized[::-1], *bucket[::-1], fps, frame_start]
    for crop in crops:
        facts += crop
    return facts, path.span(1)


class _SlotParts(NamedTuple):
    forms: list[int]
    ranges: list[tuple[int, int]]  # in the safetensors member


@lru_cache(maxsize=1024)
def _describe_slots(header: bytes, length: int, count: int, of_image: bool) -> _SlotParts | None:
    """Return each slot's form and byte range, or None if the header is invalid.

    An image's slots are its tensors, by name. A column shard's are the groups of tensors with one suffix.
    """
    layout = parse_layout(header, length)
    if layout is None or (of_image and len(layout) != count):
        return None
    if of_image:
        groups = [[layout[name]] for name in sorted(layout)]
        forms = [tensor_form(name, layout[name].dtype, layout[name].shape) for name in sorted(layout)]
    else:
        groups, forms = [list(slot_layout(layout, slot).values()) for slot in range(count)], [0] * count
    starts = [min((tensor.offset for tensor in group), default=0) for group in groups]
    stops = [max((tensor.offset + tensor.length for tensor in group), default=0) for group in groups]
    return _SlotParts(forms, list(zip(starts, stops, strict=True)))


@cache
def _contents_struct(tensor_count: int, variants: int) -> struct.Struct:
    return struct.Struct(f"<16s6Idd{3 * variants}I{tensor_count}I" + "IIQ" * (FIRST_SLOT + tensor_count))
