"""The reader of one shard's index and samples. With `rows` and `spans`, it is the only judge of what is sound."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from latentcache.cache import index
from latentcache.cache.buffers import Buffers
from latentcache.cache.damage import damage
from latentcache.cache.index import CAPTION, CHECKSUM_BYTES, JSON, Shard
from latentcache.cache.ranges import NO_LIMIT, RangedFile
from latentcache.cache.rows import consecutive_rows, row_damage
from latentcache.cache.sample import Sample
from latentcache.cache.shard import BLOCK, MEMBERS, member_offset, padded
from latentcache.cache.spans import Scattered, Spans
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import digest_blocks
from latentcache.storage import Storage

_PASS_BYTES = 32 << 20  # read and held at once
_PASS_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request
_TAIL_THREADS = 16


class Members(NamedTuple):
    tensors: bytes
    json: bytes
    caption: bytes


def read_samples(storage: Storage, shard: Shard, rows: np.ndarray | None = None) -> Iterator[Sample]:
    """The samples of these sound rows, or of the whole shard. Raises `DamageError` at a damaged one."""
    for found in _samples(storage, shard, read_rows(storage, shard) if rows is None else rows):
        if isinstance(found, DamageError):
            raise found
        yield found


def salvage_samples(storage: Storage, shard: Shard) -> Iterator[Sample]:
    """The samples of a shard that are still sound."""
    rows, sound = salvage_rows(storage, shard)
    return (found for found in _samples(storage, shard, rows[sound]) if isinstance(found, Sample))


def read_members(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Members | None]:
    """The members of each sound row's sample, or None where it is damaged."""
    for spans in _pass_through(storage, shard, rows):
        yield from _members(spans)


def read_tails(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[tuple[bytes, bytes]]:
    """The JSON and the caption of these sound rows, without the tensors where the index allows and that is worth it.

    Raises `DamageError` at a damaged sample.
    """
    if shard.version == 1:
        yield from ((sample.json, sample.caption) for sample in read_samples(storage, shard, rows))
        return
    buffers = Buffers()
    with ThreadPoolExecutor(_TAIL_THREADS) as pool:  # which starts none for a disk
        for part in filter(len, _parts(rows)):
            spans, samples = Scattered([(storage, shard)], np.zeros(len(part), int), part, {}), np.arange(len(part))
            wanted = np.zeros(spans.lengths.shape, bool)
            wanted[:, [JSON, CAPTION]] = True
            spans.read(wanted, buffers, pool.map)
            if spans.problems:
                raise spans.problems[min(spans.problems)]
            yield from zip(spans.copies(JSON, samples), spans.copies(CAPTION, samples), strict=True)
            buffers.give_back(spans.buffer)


def find_damaged(storage: Storage, shard: Shard, rows: np.ndarray) -> list[int]:
    """The positions, among these sound rows, of those whose samples are damaged."""
    damaged, done = list[int](), 0
    for spans in _pass_through(storage, shard, rows):
        damaged += [done + sample for sample in spans.problems]
        done += len(spans.rows)
    return damaged


def read_unchecked_json(storage: Storage, shard: Shard, row: np.ndarray) -> bytes:
    """Whatever lies where a damaged sample's JSON should, to name the sample by."""
    start = int(row["offset"]) + int(member_offset(row, "json"))
    return storage.read(shard.tar, start, start + int(row["json_length"]))


def is_whole(storage: Storage, name: str, expected: bytes) -> bool:
    """Whether every byte of a file is as it was written."""
    try:
        return digest_blocks(storage.blocks(name)) == expected
    except MissingError:
        return False


def has_size(storage: Storage, name: str, size: int) -> bool:
    """Whether a file has a last byte there, and nothing after it."""
    return len(storage.read(name, size - 1, size + 1)) == 1


def read_header(storage: Storage, folder: str, name: str) -> tuple[Shard, bytes]:
    """A shard as its index describes it, and the id of its recipe."""
    file = f"{folder}/{name}.idx"
    data = storage.read(file, 0, index.HEADER_BYTES)
    if len(data) != index.HEADER_BYTES or data != index.with_checksum(data[:-CHECKSUM_BYTES], index.header_seed(name)):
        raise damage(storage, file, "its header's checksum differs")
    magic, version, variants, tensor_count, count, size, tar_hash, recipe = index.HEADER.unpack_from(data)
    known = magic == index.MAGIC and version in index.VERSIONS
    if not (known and 0 < count <= index.MAX_SAMPLES and 0 < tensor_count <= index.MAX_TENSORS):
        raise damage(storage, file, "its header is out of range")
    return Shard(folder, name, count, tensor_count, size, tar_hash, version, variants), recipe


def read_rows(storage: Storage, shard: Shard, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Consecutive rows of an index. Raises `DamageError` if any is not sound."""
    stop = shard.count if stop is None else stop
    data = storage.read(shard.index, *shard.row_range(start, stop))
    rows, sound = consecutive_rows(shard, start, data)
    if sound.sum() < stop - start:
        first_unsound = np.append(sound, False).argmin()
        raise row_damage(storage, shard, start + int(first_unsound))
    return rows


def salvage_rows(storage: Storage, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The rows that an index still has, and which of them are sound."""
    try:
        data = storage.read(shard.index, *shard.row_range(0, shard.count))
    except MissingError:
        data = b""
    return consecutive_rows(shard, 0, data)


def _pass_through(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Spans]:
    """The spans of these sound rows, a bounded number of bytes at a time. Each overwrites the one before."""
    tars, buffers = [RangedFile(storage, shard.tar, _PASS_GAP_BYTES, NO_LIMIT)], Buffers()
    for part in _parts(rows):
        spans = Spans(tars, np.zeros(len(part), int), part, {})
        spans.read_whole(buffers)
        yield spans
        buffers.give_back(spans.buffer)


def _parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of rows whose spans, with the small gaps between them, come to about `_PASS_BYTES`."""
    first = held = end = 0
    for position, (offset, length) in enumerate(zip(rows["offset"].tolist(), rows["length"].tolist(), strict=True)):
        if held >= _PASS_BYTES:
            yield rows[first:position]
            first, held = position, 0
        gap, end = offset - end, offset + length
        held += length + gap if 0 < gap <= _PASS_GAP_BYTES else length
    yield rows[first:]


def _members(spans: Spans) -> Iterator[Members | None]:
    """In plain numbers: for a small shard, numpy would take longer than the reading."""
    view, lengths = spans.buffer.data, [spans.rows[f"{member}_length"].tolist() for member in MEMBERS]
    for sample, (start, tensors, json, caption) in enumerate(zip(spans.starts.tolist(), *lengths, strict=True)):
        if sample in spans.problems:
            yield None
            continue
        tensors_start = start + BLOCK
        json_start = tensors_start + padded(tensors)
        caption_start = json_start + padded(json)
        yield Members(
            view[tensors_start : tensors_start + tensors].tobytes(),
            view[json_start : json_start + json].tobytes(),
            view[caption_start : caption_start + caption].tobytes(),
        )


def _samples(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Sample | DamageError]:
    for spans in _pass_through(storage, shard, rows):
        keys, ids, tensor_ids = spans.rows["key"].tolist(), spans.rows["id"].tolist(), spans.rows["tensor_ids"]
        for sample, members in enumerate(_members(spans)):
            if members is None:
                yield spans.problems[sample]
            else:
                yield Sample(keys[sample], ids[sample], tensor_ids[sample].tobytes(), *members)
