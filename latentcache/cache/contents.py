"""What a row of version 2 says of its sample's contents, so that a stream need parse none and read only some."""

import re
import struct
from functools import cache, lru_cache
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from latentcache.cache import index
from latentcache.cache.sample import Sample, parse_description
from latentcache.cache.tensors import header_size, parse_layout, slot_layout

_PATH = re.compile(rb'\{\s*"path":\s*("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_CONTENT = re.compile("[0-9a-f]{32}")
_NO_IMAGE = (b"", 0, 0, 0, 0, 0, 0, 0.0, 0.0)  # a companion's content, sizes, fps and frame_start


class _SlotPieces(NamedTuple):
    forms: list[int]
    ranges: list[tuple[int, int]]  # in the safetensors member


@lru_cache(maxsize=1 << 16)
def tensor_form(name: str, dtype: str, shape: tuple[int, ...]) -> int:
    """What a row says of a slot, in place of the tensor's name, type and shape."""
    text = f"{name} {dtype} {','.join(map(str, shape))}"
    return xxh3_64_intdigest(text.encode(errors="replace")) & 0xFFFFFFFF


def content_bytes(content: str) -> bytes:
    """Zeros where another writer has stated no hash of the image's file."""
    return bytes.fromhex(content) if _CONTENT.fullmatch(content) else bytes(16)


def count_variants(sample: Sample) -> int:
    """The crops that a shard which begins with this sample has in each row."""
    description = parse_description(sample.json)
    return len(description.crops) if description and len(description.crops) <= index.MAX_VARIANTS else 0


def pack_contents(sample: Sample, variants: int, tensors_offset: int, json_offset: int, caption_offset: int) -> bytes:
    """The fields of `index.contents_dtype`, given where the members lie in the span. This runs for every sample."""
    tensors, text, caption, tensor_count = sample.tensors, sample.json, sample.caption, sample.tensor_count
    packer, header = _packer(tensor_count, variants), tensors[: header_size(tensors)]
    slots = _slots(header, len(tensors), tensor_count, bool(variants))
    image = _image(text, variants) if variants else (_NO_IMAGE, (0, 0))
    if slots is None or image is None:
        return bytes(packer.size)
    facts, (path_start, path_stop) = image
    pieces = [
        *(tensors_offset, len(header), xxh3_64_intdigest(header)),
        *(json_offset, len(text), xxh3_64_intdigest(text)),
        *(json_offset + path_start, path_stop - path_start, xxh3_64_intdigest(text[path_start:path_stop])),
        *(caption_offset, len(caption), xxh3_64_intdigest(caption)),
    ]
    view = memoryview(tensors)
    for start, stop in slots.ranges:
        pieces += tensors_offset + start, stop - start, xxh3_64_intdigest(view[start:stop])
    return packer.pack(*facts, *slots.forms, *pieces)


def _image(text: bytes, variants: int) -> tuple[list[object], tuple[int, int]] | None:
    """The values from `content` to `crops`, and where the path lies in the JSON."""
    path, description = _PATH.match(text), parse_description(text)
    if not (path and description and len(description.crops) == variants):
        return None
    _, original, resized, bucket, crops, _, content, _, fps, frame_start = description
    facts = [content_bytes(content), *original[::-1], *resized[::-1], *bucket[::-1], fps, frame_start]
    for crop in crops:
        facts += crop
    return facts, path.span(1)


@lru_cache(maxsize=1024)
def _slots(header: bytes, length: int, count: int, of_image: bool) -> _SlotPieces | None:
    """An image's slots are its tensors, by name. A companion's are the groups of those with one suffix."""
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
    return _SlotPieces(forms, list(zip(starts, stops, strict=True)))


@cache
def _packer(tensor_count: int, variants: int) -> struct.Struct:
    return struct.Struct(f"<16s6Idd{3 * variants}I{tensor_count}I" + "IIQ" * (index.FIRST_SLOT + tensor_count))
