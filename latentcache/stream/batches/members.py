"""What is inside checked spans. A checksum proves only who wrote them, so all of it is still a stranger's input."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from latentcache.cache.shard import BLOCK, padded
from latentcache.stream.batches.fetch import Spans, gather

_MAX_HEADER_BYTES = 64 << 10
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
_INVALID = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class TensorSpan(NamedTuple):
    """A tensor in a span."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    length: int


Layout = dict[str, TensorSpan]


class Descriptions(NamedTuple):
    """The JSON members of samples, by column."""

    paths: list[str]
    sizes: np.ndarray  # original and target, each height first
    crops: np.ndarray  # top, left, flipped: every variant of every sample, one after another
    variants: np.ndarray
    metadata: list[dict[str, Any]] | None


def layouts(spans: Spans) -> tuple[list[Layout], np.ndarray]:
    """The different safetensors headers among the samples, and which one each has: -1 if it is damaged."""
    found: list[Layout] = []
    which = np.full(len(spans.rows), -1)
    starts, lengths, left = spans.starts + BLOCK, spans.rows["tensors_length"].astype(np.int64), spans.sound()
    while len(left):
        start, length = int(starts[left[0]]), int(lengths[left[0]])
        size = min(8 + int.from_bytes(spans.buffer[start : start + 8].data, "little"), length, _MAX_HEADER_BYTES)
        header = spans.buffer[start : start + size]
        alike = lengths[left] == length
        alike[alike] = (gather(spans.buffer, starts[left[alike]], size) == header).all(axis=1)
        try:
            found.append(_layout(header.tobytes(), length))
            which[left[alike]] = len(found) - 1
        except _INVALID:
            for sample in left[alike].tolist():
                spans.condemn(sample, "has no valid tensors")
        left = left[~alike]
    return found, which


@lru_cache(maxsize=1024)
def _layout(header: bytes, length: int) -> Layout:
    layout, total = {}, len(header)
    for name, entry in json.loads(header[8:]).items():
        if name == "__metadata__":
            continue
        dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(number) is int and number > 0 for number in (*shape, start + 1, stop)) or len(shape) > 8:
            raise ValueError
        if stop - start != prod(shape) * dtype.itemsize or len(header) + stop > length:
            raise ValueError
        layout[name] = TensorSpan(dtype, shape, BLOCK + len(header) + start, stop - start)
        total += stop - start
    if total != length or len(header) != 8 + int.from_bytes(header[:8], "little"):
        raise ValueError
    return layout


def captions(spans: Spans) -> list[str]:
    rows = spans.rows
    starts = spans.starts + padded(rows["tensors_length"]) + padded(rows["json_length"]) + BLOCK
    texts = _slices(spans, starts, rows["caption_length"])
    together = b"\0".join(texts).decode(errors="replace").split("\0")
    return together if len(together) == len(texts) else [str(text, errors="replace") for text in texts]


def descriptions(spans: Spans, *, metadata: bool) -> Descriptions:
    texts = _slices(spans, spans.starts + padded(spans.rows["tensors_length"]) + BLOCK, spans.rows["json_length"])
    if not metadata and not spans.problems and (scanned := _scan(texts)):
        return scanned
    parsed = [_parse(spans, sample, text) for sample, text in enumerate(texts)]
    paths, sizes, crops, extras = zip(*parsed, strict=True)
    variants = np.array([len(each) for each in crops])
    return Descriptions(
        list(paths), np.array(sizes), np.array([c for each in crops for c in each]), variants, [*extras]
    )


def _slices(spans: Spans, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    lengths = lengths.copy()
    lengths[list(spans.problems)] = 0
    view = spans.buffer.data  # thousands of live views would set off the garbage collector; bytes do not
    return [
        view[start:stop].tobytes() for start, stop in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    ]


def _parse(spans: Spans, sample: int, text: bytes) -> tuple[str, list[int], list[list[int]], dict[str, Any]]:
    try:
        value = json.loads(text)
        (height, width), (target_height, target_width) = value["original_size"], value["target_size"]
        sizes = [int(side) for side in (height, width, target_height, target_width)]
        crops = [[int(top), int(left), int(flipped)] for top, left, flipped in value["crops"]]
        if not crops or not all(0 <= number < 1 << 31 for row in (sizes, *crops) for number in row):
            raise ValueError
        return str(value["path"]), sizes, crops, dict(value.get("metadata") or {})
    except _INVALID:
        spans.condemn(sample, "has no valid JSON")
        return "", [0] * 4, [[0] * 3], {}


_NUMBER = "[0-9]{1,9}+"
_PAIR, _CROP = rf"\[{_NUMBER},{_NUMBER}\]", rf"\[{_NUMBER},{_NUMBER},[01]\]"
_STRING = r'"[^"\\\0]*+(?:\\[^\0][^"\\\0]*+)*+"'
_GEOMETRY = rf'"original_size":{_PAIR},"resized_size":{_PAIR},"target_size":{_PAIR},"crops":\[{_CROP}(?:,{_CROP})*+\]'
_USUAL = re.compile(rf'\0\{{"path":({_STRING}),({_GEOMETRY})[,}}]')
_NOT_NUMBERS = bytes(set(range(128)) - set(b"0123456789,"))


def _scan(texts: Sequence[bytes]) -> Descriptions | None:
    """Read JSON that begins as `encode` writes it, all at once: parsing each would take longer than reading it did."""
    joined = b"\0".join([b"", *texts])
    parts = _USUAL.split(joined.decode(errors="replace"))
    if len(parts) != 3 * len(texts) + 1 or joined.count(0) != len(texts):
        return None
    try:
        paths = json.loads(f"[{','.join(parts[1::3])}]")
    except ValueError:
        return None
    # Each sample has six sizes, then its crops: all of them in threes.
    numbers = np.fromstring(",".join(parts[2::3]).encode().translate(None, _NOT_NUMBERS), np.int64, sep=",")
    one_each = len(numbers) == 9 * len(texts)
    variants = np.ones(len(texts), int) if one_each else np.array([text.count("[") - 4 for text in parts[2::3]])
    firsts = np.cumsum(variants + 2) - variants - 2
    sizes = numbers[3 * firsts[:, None] + [0, 1, 4, 5]]
    return Descriptions(paths, sizes, np.delete(numbers.reshape(-1, 3), [firsts, firsts + 1], axis=0), variants, None)
