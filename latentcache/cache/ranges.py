"""Reading many byte ranges of several files into one buffer, with few requests. `reader` checks what arrives."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from latentcache.arrays import aligned
from latentcache.errors import MissingError
from latentcache.storage import Storage

NO_LIMIT = 1 << 62

_SHORT_BYTES = 255
_LEADING_BYTES = np.tri(_SHORT_BYTES + 1, _SHORT_BYTES, -1, np.uint8) * np.uint8(0xFF)  # row n keeps n bytes

Map = Callable[[Callable[[int], None], Iterable[int]], Iterable[None]]  # `map`, or that of a pool of threads


class RangedFile(NamedTuple):
    """A file, and when neighbouring ranges of it share a request."""

    storage: Storage
    name: str
    gap: int  # the most bytes between two ranges that are worth reading
    request_bytes: int  # about the most to ask for at once


class Requests:
    """The reads that cover some ranges. Their bytes follow one another in a buffer of `size` bytes."""

    def __init__(self, files: Sequence[RangedFile], file: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """Plan the reads. The arrays have an entry for each range, and at least one. Only neighbours are merged."""
        ends = offsets + lengths
        firsts = _first_ranges(files, file, offsets, ends)
        stops = np.append(firsts[1:], len(offsets))
        request_offsets = offsets[firsts]
        request_lengths = ends[stops - 1] - request_offsets
        request_ends = np.cumsum(request_lengths)
        request_starts = request_ends - request_lengths

        self.size = int(request_ends[-1])
        # In the buffer, for each range:
        self.starts = offsets + np.repeat(request_starts - request_offsets, stops - firsts)
        self.ends = self.starts + lengths
        self._files = files
        # For each request:
        self._file = file[firsts].tolist()
        self._offsets = request_offsets.tolist()
        # For each request, and once more for the end of the last:
        self._firsts = [*firsts.tolist(), len(offsets)]
        self._starts = [*request_starts.tolist(), self.size]

    def read(
        self, buffer: memoryview, run: Map = map, on_arrival: Callable[[int, int], None] = lambda first, stop: None
    ) -> None:
        """Fill the buffer. `run` maps over the requests to remote stores.

        `on_arrival` is told of the ranges that a request brought whole, while they are still in the processor's cache.
        Those that a short or missing file lacks never arrive.
        """
        offsets, starts, firsts = self._offsets, self._starts, self._firsts

        def received(request: int, length: int) -> None:
            first, stop, end = firsts[request], firsts[request + 1], starts[request] + length
            if end != starts[request + 1]:  # the file was short
                stop = bisect_right(self.ends, end, first, stop)
            on_arrival(first, stop)

        def download(request: int) -> None:
            file, start = self._files[self._file[request]], starts[request]
            length = starts[request + 1] - start
            with suppress(MissingError):
                data = file.storage.read(file.name, offsets[request], offsets[request] + length)[:length]
                buffer[start : start + len(data)] = data
                received(request, len(data))

        downloads: list[int] = []
        for number, group in groupby(enumerate(self._file), itemgetter(1)):
            file, requests = self._files[number], [request for request, _ in group]
            if file.storage.remote:
                downloads += requests
                continue
            targets = ((offsets[request], buffer[starts[request] : starts[request + 1]]) for request in requests)
            with suppress(MissingError):
                for request, length in zip(requests, file.storage.read_into(file.name, targets), strict=True):
                    received(request, length)
        list(run(download, downloads))


def _first_ranges(files: Sequence[RangedFile], file: np.ndarray, offsets: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the positions of the ranges that begin a request."""
    gap, request_bytes = np.array([(each.gap, each.request_bytes) for each in files], np.int64)[file].T
    distance = offsets[1:] - ends[:-1]
    begins = np.ones(len(offsets), bool)
    begins[1:] = (file[1:] != file[:-1]) | (distance < 0) | (distance > gap[1:])
    if all(each.request_bytes == NO_LIMIT for each in files):
        return np.flatnonzero(begins)
    # A long run of neighbours is cut again at each multiple of the request's size.
    run_offset = offsets[begins][np.cumsum(begins) - 1]
    request = (offsets - run_offset) // request_bytes
    begins[1:] |= request[1:] != request[:-1]
    return np.flatnonzero(begins)


class Buffers:
    """A pool of memory to read into. Touching fresh pages costs more than reading into them."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        # Pages are not committed until they are written, so a size that an index merely claims costs nothing.
        room = size + _SHORT_BYTES  # for `copies`
        return buffer if len(buffer) >= room else aligned(room + size // 8)

    def give_back(self, buffer: np.ndarray) -> None:
        self._free.append(buffer)


def gather(buffer: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Copy `length` bytes from each start, one to a row."""
    window_at_each_byte = np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, strides=(1, 1))
    return window_at_each_byte[starts]


def copies(buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    """Copy ranges of a buffer from `Buffers`. An empty range may start anywhere."""
    # Short ranges become the rows of a table, padded with zeros, which numpy drops again as it makes the list.
    is_short = lengths <= _SHORT_BYTES
    short_lengths = (lengths * is_short).astype(np.uint8)
    width = int(short_lengths.max(initial=1))
    table = gather(buffer, starts * (short_lengths > 0), width)
    table &= _LEADING_BYTES[:, :width][short_lengths]
    found = table.view(f"S{width}")[:, 0].tolist()
    ends_in_zero = (table[np.arange(len(table)), short_lengths.clip(1) - 1] == 0) & (lengths > 0)
    others, view = np.flatnonzero(ends_in_zero), buffer.data  # which includes the long ones
    for number, start, length in zip(others.tolist(), starts[others].tolist(), lengths[others].tolist(), strict=True):
        found[number] = view[start : start + length].tobytes()
    return found
