"""Many samples' bytes at once: their index rows, then their spans, in few requests and with every byte checked."""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache import Shard, index
from latentcache.cache.sealed import damage
from latentcache.cache.shard import padded
from latentcache.errors import DamageError, MissingError
from latentcache.storage import Storage
from latentcache.storage.base import disk_errors

_REQUEST_BYTES = 4 << 20  # longer runs are split, so that they download side by side
_DISK_BYTES = 512 << 10  # so that what was just read is still in the processor's cache when it is hashed
_LINE = 64
_DISK_GAP_BYTES = 32 << 10
_GAP_SHARE = 0.04  # of a sample's size may be spent on other ranks' index rows, to spare a request

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
LocatedShard = tuple[Storage, Shard]


@dataclass
class Spans:
    """Samples as they are stored. Those in `problems` must not be read."""

    sources: Sequence[LocatedShard]
    source: np.ndarray  # of each sample
    rows: np.ndarray  # as index.PLACE
    buffer: np.ndarray
    starts: np.ndarray  # in the buffer
    problems: dict[int, DamageError]

    def sound(self) -> np.ndarray:
        return np.delete(np.arange(len(self.rows)), list(self.problems))

    def condemn(self, sample: int, cause: str) -> None:
        storage, shard = self.sources[self.source[sample]]
        key = self.rows["key"][sample].tobytes().hex()
        self.problems.setdefault(sample, damage(storage, shard.tar, f"sample {key} {cause}"))


class Buffers:
    """Memory for spans. It is used again, because touching fresh pages costs more than reading into them."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        # Pages are not committed until they are written, so a size that an index merely claims costs nothing.
        return buffer if len(buffer) >= size else aligned(size + size // 8)

    def give_back(self, buffer: np.ndarray) -> None:
        self._free.append(buffer)


def aligned(size: int) -> np.ndarray:
    """Fresh bytes that begin on a cache line. On AMD processors a read into any others takes over twice as long."""
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size]


def fetch(
    sources: Sequence[LocatedShard], source: np.ndarray, row: np.ndarray, buffers: Buffers, run: Map = map
) -> Spans:
    """Read these samples, which come sorted by source and row. `run` maps over the requests to remote stores."""
    rows, problems = _read_rows(sources, source, row, run)
    lengths = rows["length"].astype(np.int64)
    try:
        buffer = buffers.take(int(lengths.sum()))
    except MemoryError:
        storage, shard = sources[source[lengths.argmax()]]
        raise damage(storage, shard.index, "it lists more bytes than memory holds") from None
    spans = Spans(sources, source, rows, buffer, np.cumsum(lengths) - lengths, problems)
    _read_spans(spans, run)
    return spans


def gather(buffer: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """A copy of `length` bytes from each start, one to a row."""
    return np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, strides=(1, 1))[starts]


def _read_rows(
    sources: Sequence[LocatedShard], source: np.ndarray, row: np.ndarray, run: Map
) -> tuple[np.ndarray, dict[int, DamageError]]:
    """Index rows, with zeros for the damaged ones."""
    facts = np.array([_index_facts(*pair) for pair in sources], np.int64)
    width, seed, size, gap = facts[source].T
    offsets = index.HEADER_BYTES + row * width
    firsts = _run_starts(source, offsets, offsets + width, gap)
    counts = np.diff(firsts, append=len(row))
    lengths = (offsets + width)[firsts + counts - 1] - offsets[firsts]
    places = np.cumsum(lengths) - lengths
    starts = offsets + np.repeat(places - offsets[firsts], counts)
    buffer = aligned(int(lengths.sum()))
    view, ends = buffer.data, starts + width - 8
    received = np.zeros(len(firsts), np.int64)
    requests = _requests(source[firsts], offsets[firsts], places, lengths)
    _read(sources, "index", requests, view, received.__setitem__, run)

    triples = zip(starts.tolist(), ends.tolist(), (seed + row).tolist(), strict=True)
    data = buffer.tobytes()  # quicker to slice than a view
    checksums = np.array([xxh3_64_intdigest(data[start:end], seed) for start, end, seed in triples], np.uint64)
    rows = gather(buffer, starts, index.PLACE.itemsize).view(index.PLACE)[:, 0]
    sound = (ends + 8 <= np.repeat(places + received, counts)) & (
        checksums == gather(buffer, ends, 8).view("<u8")[:, 0]
    )
    sound &= _is_plausible(rows, size)
    problems = {}
    for sample in np.flatnonzero(~sound).tolist():
        storage, shard = sources[source[sample]]
        cause = f"row {row[sample]} is wrong or missing" if storage.exists(shard.index) else "it is missing"
        problems[sample] = damage(storage, shard.index, cause)
    rows[~sound] = np.zeros((), index.PLACE)
    return rows, problems


def _index_facts(storage: Storage, shard: Shard) -> tuple[int, int, int, int]:
    """The width of a row, the seed of the first row's checksum, the tar's size, and the gap worth reading across."""
    size = min(shard.size, 1 << 62)
    gap = int(size / shard.count * _GAP_SHARE) if storage.remote else _DISK_GAP_BYTES
    return index.row_dtype(shard.tensor_count).itemsize, index.seed_of(shard.name) + 1, size, gap


def _is_plausible(rows: np.ndarray, size: np.ndarray) -> np.ndarray:
    offset, length = rows["offset"].astype(np.int64), rows["length"].astype(np.int64)
    members = sum(padded(rows[f"{member}_length"].astype(np.int64)) for member in ("tensors", "json", "caption"))
    return (members == length) & (length <= index.MAX_SAMPLE_BYTES) & (offset >= 0) & (offset <= size - length)


def _read_spans(spans: Spans, run: Map) -> None:
    samples = spans.sound()
    if not len(samples):
        return
    rows, source, starts = spans.rows[samples], spans.source[samples], spans.starts[samples]
    offsets, lengths = rows["offset"].astype(np.int64), rows["length"].astype(np.int64)
    limit = np.array([_REQUEST_BYTES if storage.remote else _DISK_BYTES for storage, _ in spans.sources])[source]
    apart = _run_starts(source, offsets, offsets + lengths, 0)
    since = starts - np.repeat(starts[apart], np.diff(apart, append=len(starts)))
    firsts = np.union1d(apart, np.flatnonzero(np.diff(since // limit)) + 1)
    view, bounds = spans.buffer.data, [*firsts.tolist(), len(samples)]
    begins, ends, checksums = starts.tolist(), (starts + lengths).tolist(), rows["checksum"].tolist()

    def check(request: int, received: int) -> None:
        end = begins[bounds[request]] + received
        for i in range(bounds[request], bounds[request + 1]):
            if ends[i] > end or xxh3_64_intdigest(view[begins[i] : ends[i]]) != checksums[i]:
                spans.condemn(int(samples[i]), "is missing" if ends[i] > end else "has the wrong checksum")

    requests = _requests(source[firsts], offsets[firsts], starts[firsts], np.add.reduceat(lengths, firsts))
    _read(spans.sources, "tar", requests, view, check, run)


def _run_starts(source: np.ndarray, starts: np.ndarray, ends: np.ndarray, gap: Any) -> np.ndarray:
    """The ranges that cannot share a request with the one before."""
    distance = starts - np.roll(ends, 1)
    apart = (source != np.roll(source, 1)) | (distance < 0) | (distance > gap)
    apart[0] = True
    return np.flatnonzero(apart)


Request = tuple[int, int, int, int]  # its number, the offset in the file, the place in the buffer, the length


def _requests(source: np.ndarray, *columns: np.ndarray) -> dict[int, list[Request]]:
    by_source: dict[int, list[Request]] = {}
    requests = zip(range(len(source)), *(column.tolist() for column in columns), strict=True)
    for number, request in zip(source.tolist(), requests, strict=True):
        by_source.setdefault(number, []).append(request)
    return by_source


def _read(
    sources: Sequence[LocatedShard],
    kind: str,
    requests: dict[int, list[Request]],
    buffer: memoryview,
    done: Callable[[int, int], None],
    run: Map,
) -> None:
    """Fill the buffer, and tell `done` how many bytes each request received: none if its file is missing."""

    def download(task: tuple[Storage, str, Request]) -> None:
        storage, name, (number, offset, place, length) = task
        try:
            data = storage.read(name, offset, offset + length)[:length]
        except MissingError:
            data = b""
        buffer[place : place + len(data)] = data
        done(number, len(data))

    tasks = []
    for number, wanted in requests.items():
        storage, shard = sources[number]
        name = getattr(shard, kind)
        if storage.remote or not hasattr(os, "preadv") or not _read_in_place(storage.url(name), wanted, buffer, done):
            tasks += [(storage, name, request) for request in wanted]
    list(run(download, tasks))


def _read_in_place(path: str, requests: list[Request], buffer: memoryview, done: Callable[[int, int], None]) -> bool:
    """Read without the copy that `Storage.read` costs. False leaves whatever went wrong for it to explain."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return False
        with disk_errors("read", path):
            for number, offset, place, length in requests:
                received = count = os.preadv(descriptor, [buffer[place : place + length]], offset)
                while count and received < length:
                    count = os.preadv(descriptor, [buffer[place + received : place + length]], offset + received)
                    received += count
                done(number, received)
        return True
    finally:
        os.close(descriptor)
