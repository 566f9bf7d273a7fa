"""What is inside checked spans. A checksum proves only who wrote them, so all of it is still a stranger's input."""

import json
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from latentcache.cache.buffers import gather
from latentcache.cache.reader import Spans
from latentcache.cache.sample import JSON_ERRORS, Descriptions, parse_descriptions, scan_descriptions
from latentcache.cache.shard import BLOCK, MemberName

_SIZE_BYTES = 8  # a safetensors file begins with the length of its JSON
_MAX_HEADER_BYTES = 64 << 10
_MAX_AXES = 8
_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


class TensorSpan(NamedTuple):
    """A tensor in a span."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    length: int


Layout = dict[str, TensorSpan]


def layouts(spans: Spans) -> tuple[list[Layout], np.ndarray]:
    """The different safetensors headers among the samples, and which one each has: -1 if it is damaged."""
    found: list[Layout] = []
    which = np.full(len(spans.rows), -1)
    starts, lengths = spans.starts + BLOCK, spans.rows["tensors_length"].astype(np.int64)
    remaining = spans.sound()
    while len(remaining):  # parse the first one's header, for all that have the same bytes
        start, length = int(starts[remaining[0]]), int(lengths[remaining[0]])
        size = min(_header_size(spans.buffer.data[start:]), length, _MAX_HEADER_BYTES)
        header = spans.buffer[start : start + size]
        alike = lengths[remaining] == length
        their_headers = gather(spans.buffer, starts[remaining[alike]], size)
        alike[alike] = (their_headers == header).all(axis=1)
        try:
            found.append(_layout(header.tobytes(), length))
            which[remaining[alike]] = len(found) - 1
        except JSON_ERRORS:
            for sample in remaining[alike].tolist():
                spans.condemn(sample, "has no valid tensors")
        remaining = remaining[~alike]
    return found, which


def _header_size(data: bytes | memoryview) -> int:
    return _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")


@lru_cache(maxsize=1024)
def _layout(header: bytes, length: int) -> Layout:
    """The tensors of a safetensors file of this length. Raises one of `JSON_ERRORS` unless they fill it exactly."""
    layout, total = {}, len(header)
    for name, entry in json.loads(header[_SIZE_BYTES:]).items():
        if name == "__metadata__":
            continue
        dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(number) is int for number in (*shape, start, stop)) or len(shape) > _MAX_AXES:
            raise ValueError
        if start < 0 or min(shape, default=1) < 1:
            raise ValueError
        if stop - start != prod(shape) * dtype.itemsize or len(header) + stop > length:
            raise ValueError
        layout[name] = TensorSpan(dtype, shape, BLOCK + len(header) + start, stop - start)
        total += stop - start
    if total != length or len(header) != _header_size(header):
        raise ValueError
    return layout


def captions(spans: Spans) -> list[str]:
    texts = _copies(spans, "caption")
    # Decoding all at once is quicker, unless a caption holds the separator.
    together = b"\0".join(texts).decode(errors="replace").split("\0")
    return together if len(together) == len(texts) else [text.decode(errors="replace") for text in texts]


def descriptions(spans: Spans, *, metadata: bool) -> Descriptions:
    texts = _copies(spans, "json")
    scanned = None if metadata or spans.problems else scan_descriptions(texts)
    if scanned:
        return scanned
    parsed, invalid = parse_descriptions(texts)
    for sample in invalid:
        spans.condemn(sample, "has no valid JSON")
    return parsed


def _copies(spans: Spans, member: MemberName) -> list[bytes]:
    view = spans.buffer.data  # thousands of live views would set off the garbage collector; bytes do not
    return [view[start:stop].tobytes() for start, stop in spans.bounds(member)]
