"""The only reader of indexes and samples, and so the only judge of what is sound.

A row is sound if its checksum is right, its members add up to its span, and that span lies inside the tar.
A sample is sound if its row is, and its whole span arrives with the row's checksum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache import index
from latentcache.cache.buffers import Buffers, gather
from latentcache.cache.damage import damage
from latentcache.cache.index import CHECKSUM_BYTES, Shard
from latentcache.cache.ranges import NO_LIMIT, Map, RangedFile, Requests
from latentcache.cache.sample import Sample
from latentcache.cache.shard import BLOCK, MEMBERS, MemberName, member_offset, padded
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import digest_blocks
from latentcache.storage import Storage

# For scattered samples of many shards:
_REMOTE_REQUEST_BYTES = 4 << 20  # longer runs are split, so that they download side by side
_DISK_REQUEST_BYTES = 512 << 10  # so that what was just read is still in the processor's cache when it is hashed
_DISK_ROW_GAP_BYTES = 32 << 10
_REMOTE_ROW_GAP_SHARE = 0.04  # of a sample's size may be spent on other ranks' rows, to spare a request
# For a pass through one shard:
_PASS_BYTES = 32 << 20  # read and held at once
_PASS_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request

LocatedShard = tuple[Storage, Shard]


class Members(NamedTuple):
    tensors: bytes
    json: bytes
    caption: bytes


@dataclass
class Spans:
    """Samples as they are stored, in one buffer. Those in `problems` must not be read."""

    tars: Sequence[RangedFile]
    tar: np.ndarray  # which of them each sample is from
    rows: np.ndarray  # with the fields of index.PLACE
    buffer: np.ndarray
    starts: np.ndarray  # in the buffer
    problems: dict[int, DamageError] = field(default_factory=dict)

    def sound(self) -> np.ndarray:
        samples = np.arange(len(self.rows))
        return np.delete(samples, list(self.problems)) if self.problems else samples

    def condemn(self, sample: int, cause: str) -> None:
        tar, key = self.tars[self.tar[sample]], self.rows["key"][sample].tobytes().hex()
        self.problems.setdefault(sample, damage(tar.storage, tar.name, f"sample {key} {cause}"))

    def bounds(self, member: MemberName) -> Iterator[tuple[int, int]]:
        """Where each sample's member starts and stops in the buffer. A damaged sample's is empty."""
        starts = self.starts + member_offset(self.rows, member)
        stops = starts + self.rows[f"{member}_length"]
        for sample in self.problems:
            stops[sample] = starts[sample]
        return zip(starts.tolist(), stops.tolist(), strict=True)


def fetch(
    shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, buffers: Buffers, run: Map = map
) -> Spans:
    """Read scattered samples, given each one's position in `shards` and its row, sorted by both.

    `run` maps over the requests to remote stores.
    """
    rows, problems = _fetch_rows(shards, shard, row, run)
    tars = [
        RangedFile(storage, each.tar, 0, _REMOTE_REQUEST_BYTES if storage.remote else _DISK_REQUEST_BYTES)
        for storage, each in shards
    ]
    return _read_spans(tars, shard, rows, problems, buffers, run)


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
    magic, _, tensor_count, count, size, tar_hash, recipe = index.HEADER.unpack_from(data)
    if magic != index.MAGIC or not (0 < count <= index.MAX_SAMPLES and 0 < tensor_count <= index.MAX_TENSORS):
        raise damage(storage, file, "its header is out of range")
    return Shard(folder, name, count, tensor_count, size, tar_hash), recipe


def read_rows(storage: Storage, shard: Shard, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Consecutive rows of an index. Raises `DamageError` if any is not sound."""
    stop = shard.count if stop is None else stop
    data = storage.read(shard.index, *shard.row_range(start, stop))
    rows, sound = _consecutive_rows(shard, start, data)
    if sound.sum() < stop - start:
        first_unsound = np.append(sound, False).argmin()
        raise _row_damage(storage, shard, start + int(first_unsound))
    return rows


def salvage_rows(storage: Storage, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The rows that an index still has, and which of them are sound."""
    try:
        data = storage.read(shard.index, *shard.row_range(0, shard.count))
    except MissingError:
        data = b""
    return _consecutive_rows(shard, 0, data)


def _consecutive_rows(shard: Shard, first: int, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    width = shard.row_bytes
    rows = np.frombuffer(data, index.row_dtype(shard.tensor_count), len(data) // width)
    positions = np.arange(len(rows))
    starts, seeds = positions * width, index.row_seed(shard.name, first) + positions
    checksums = _row_checksums(data, starts, starts + (width - CHECKSUM_BYTES), seeds)
    return rows, _are_sound(rows, rows["row_checksum"], checksums, min(shard.size, NO_LIMIT))


def _fetch_rows(
    shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, run: Map
) -> tuple[np.ndarray, dict[int, DamageError]]:
    """Scattered rows, with zeros for those that are not sound, and the errors of those."""
    facts = [(each.row_bytes, index.row_seed(each.name, 0), min(each.size, NO_LIMIT)) for _, each in shards]
    widths, first_seeds, tar_sizes = np.array(facts, np.int64)[shard].T
    indexes = [RangedFile(storage, each.index, _row_gap(storage, each), NO_LIMIT) for storage, each in shards]
    requests = Requests(indexes, shard, index.HEADER_BYTES + row * widths, widths)
    buffer = np.zeros(requests.size, np.uint8)  # a row that never arrives stays zero, which is not sound
    requests.read(buffer.data, run)

    checksum_starts = requests.ends - CHECKSUM_BYTES
    rows = gather(buffer, requests.starts, index.PLACE.itemsize).view(index.PLACE)[:, 0]
    stated = gather(buffer, checksum_starts, CHECKSUM_BYTES).view("<u8")[:, 0]
    checksums = _row_checksums(buffer.tobytes(), requests.starts, checksum_starts, first_seeds + row)
    unsound = np.flatnonzero(~_are_sound(rows, stated, checksums, tar_sizes))
    rows[unsound] = np.zeros((), index.PLACE)
    problems = {}
    for sample in unsound.tolist():
        storage, damaged = shards[shard[sample]]
        problems[sample] = _row_damage(storage, damaged, row[sample])
    return rows, problems


def _row_gap(storage: Storage, shard: Shard) -> int:
    sample_bytes = min(shard.size, NO_LIMIT) / shard.count
    return int(sample_bytes * _REMOTE_ROW_GAP_SHARE) if storage.remote else _DISK_ROW_GAP_BYTES


def _row_checksums(data: bytes, starts: np.ndarray, stops: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    rows = zip(starts.tolist(), stops.tolist(), seeds.tolist(), strict=True)
    return np.array([xxh3_64_intdigest(data[start:stop], seed) for start, stop, seed in rows], np.uint64)


def _are_sound(rows: np.ndarray, stated: np.ndarray, checksums: np.ndarray, tar_size: np.ndarray | int) -> np.ndarray:
    offsets, lengths = rows["offset"].astype(np.int64), rows["length"].astype(np.int64)
    member_lengths = np.array([rows[f"{member}_length"] for member in MEMBERS], np.int64)
    adds_up = (padded(member_lengths).sum(axis=0) == lengths) & (lengths <= index.MAX_SAMPLE_BYTES)
    inside = (offsets >= 0) & (offsets <= tar_size - lengths)
    return (stated == checksums) & adds_up & inside


def _row_damage(storage: Storage, shard: Shard, row: int) -> DamageError:
    cause = f"row {row} is wrong or missing" if storage.exists(shard.index) else "it is missing"
    return damage(storage, shard.index, cause)


def _read_spans(
    tars: Sequence[RangedFile],
    tar: np.ndarray,
    rows: np.ndarray,
    problems: dict[int, DamageError],
    buffers: Buffers,
    run: Map = map,
) -> Spans:
    """Read and check the span of each row, apart from those that have a problem already."""
    spans = Spans(tars, tar, rows, np.empty(0, np.uint8), np.zeros(len(rows), np.int64), problems)
    samples = spans.sound()
    if not len(samples):
        spans.buffer = buffers.take(0)
        return spans
    offsets, lengths = rows["offset"][samples].astype(np.int64), rows["length"][samples].astype(np.int64)
    requests = Requests(tars, tar[samples], offsets, lengths)
    try:
        spans.buffer = buffers.take(requests.size)
    except MemoryError:
        largest = tars[tar[rows["length"].argmax()]]
        raise damage(largest.storage, largest.name, "its index lists more bytes than memory holds") from None
    spans.starts[samples] = requests.starts

    view, starts, ends = spans.buffer.data, requests.starts.tolist(), requests.ends.tolist()
    checksums: list[int | None] = [None] * len(samples)

    def hash_spans(first: int, stop: int) -> None:
        for span in range(first, stop):
            checksums[span] = xxh3_64_intdigest(view[starts[span] : ends[span]])

    requests.read(view, run, hash_spans)
    stated = rows["checksum"][samples].tolist()
    if checksums != stated:
        for sample, found, expected in zip(samples.tolist(), checksums, stated, strict=True):
            if found != expected:
                spans.condemn(sample, "is missing" if found is None else "has the wrong checksum")
    return spans


def _pass_through(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Spans]:
    """The spans of these sound rows, a bounded number of bytes at a time. Each overwrites the one before."""
    tars, buffers = [RangedFile(storage, shard.tar, _PASS_GAP_BYTES, NO_LIMIT)], Buffers()
    for part in _parts(rows):
        spans = _read_spans(tars, np.zeros(len(part), int), part, {}, buffers)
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
    """In plain numbers: for a small shard, `Spans.bounds` would take longer than the reading."""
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
