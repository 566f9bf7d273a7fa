"""Cut a large join into parts that each fit in memory.

Rows and samples go to a part by a hash of what all spellings of their name share. So a part holds every row and every
sample that could match one of its own, and is joined as a small table would be.
"""

import pickle
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from latentcache.arrays import split_by
from latentcache.cache.fields.store import Fields
from latentcache.storage.base import disk_errors
from latentcache.threads import in_threads

PART_ROWS = 2_000_000  # of rows and samples together


class Spill:
    """Lists of values, by number. Those of a large join wait in a temporary folder that only this user can open."""

    def __init__(self, on_disk: bool) -> None:
        self._held: dict[int, list[Any]] = defaultdict(list)
        self._folder = tempfile.TemporaryDirectory() if on_disk else None

    def add(self, number: int, value: object) -> None:
        if self._folder is None:
            self._held[number].append(value)
            return
        with disk_errors("write", self._folder.name), Path(self._folder.name, str(number)).open("ab") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def get(self, number: int) -> list[Any]:
        if self._folder is None or not (path := Path(self._folder.name, str(number))).exists():
            return self._held[number]
        values = []
        with disk_errors("read", path), path.open("rb") as file:
            while file.peek(1):
                values.append(pickle.load(file))
        return values


def part_of(names: pa.ChunkedArray, count: int) -> np.ndarray:
    texts = names.fill_null("").cast(pa.large_binary()).to_pylist()
    return (np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts)) % count).astype(np.int32)


class Windows:
    """Runs of a cache's pages. A sample's number is its row among all pages, laid end to end."""

    def __init__(self, fields: Fields) -> None:
        self.page_starts = np.cumsum([0, *(page.rows for page in fields.pages)])
        self.of_page = self.page_starts[:-1] // PART_ROWS
        self.pages = dict(split_by(self.of_page, np.arange(len(fields.pages))))

    def of_samples(self, numbers: np.ndarray) -> np.ndarray:
        return self.of_page[np.searchsorted(self.page_starts, numbers, "right") - 1]

    def span(self, window: int) -> tuple[int, int]:
        pages = self.pages[window]
        return int(self.page_starts[pages[0]]), int(self.page_starts[pages[-1] + 1])


class SampleParts:
    """A cache's samples, by part. Each field is shared out when a part first asks for it."""

    def __init__(self, fields: Fields, count: int, name: str, common: Callable[[Any], pa.ChunkedArray]) -> None:
        """Share out the samples by what is `common` to the spellings of the field `name`."""
        self.fields, self._windows = fields, Windows(fields)
        self._routes, self.numbers, self._columns = Spill(count > 1), Spill(count > 1), dict[str, Spill]()
        self._count = count
        for window in self._windows.pages:
            start, stop = self._windows.span(window)
            parts = part_of(common(self._read(window, name)), count) if count > 1 else np.zeros(stop - start, np.int32)
            self._routes.add(window, routes := list(split_by(parts, np.arange(stop - start))))
            for part, rows in routes:
                self.numbers.add(part, start + rows)

    def column(self, name: str, part: int) -> pa.ChunkedArray:
        if self._count == 1:
            pieces = [self._read(window, name) for window in self._windows.pages]
        else:
            if name not in self._columns:
                spill = self._columns[name] = Spill(on_disk=True)
                for window in self._windows.pages:
                    values = self._read(window, name)
                    for number, rows in self._routes.get(window)[0]:
                        spill.add(number, values.take(rows))
            pieces = self._columns[name].get(part)
        chunks = [chunk for piece in pieces for chunk in piece.chunks]
        return pa.chunked_array(chunks, None if chunks else self.fields.type_of(name))

    def _read(self, window: int, name: str) -> pa.ChunkedArray:
        fields = self.fields
        fields.require(name)
        tables = in_threads(lambda number: fields.read(fields.pages[number], [name]), self._windows.pages[window])
        return pa.concat_tables(tables)[name]


class SamplePart(Fields):
    """A snapshot's fields, whose `table` has only the samples of one part."""

    def __init__(self, parts: SampleParts, part: int) -> None:
        vars(self).update(vars(parts.fields))
        self._parts, self._part = parts, part
        self.numbers = np.concatenate([np.zeros(0, np.int64), *parts.numbers.get(part)])

    def __len__(self) -> int:
        return len(self.numbers)

    def table(self, columns: Sequence[str] | str | None = None) -> pa.Table:
        names = self.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
        return pa.table([self._parts.column(name, self._part) for name in names], names)


class ValuesByPage:
    """Takes values part by part, and gives them back page by page."""

    def __init__(self, windows: Windows, on_disk: bool) -> None:
        self._windows, self._spill = windows, Spill(on_disk)
        self._lock, self._window = threading.Lock(), lru_cache(2)(self._read_window)

    def add(self, numbers: np.ndarray, values: pa.Array) -> None:
        for window, rows in split_by(self._windows.of_samples(numbers), np.arange(len(numbers))):
            self._spill.add(window, (numbers[rows], values if len(rows) == len(values) else values.take(rows)))

    def on(self, page: int, kind: pa.DataType) -> pa.Array:
        """Return a page's values in this type, with null for the samples that got none."""
        window = int(self._windows.of_page[page])
        with self._lock:
            values, rows = self._window(window, kind)
        start, stop = self._windows.page_starts[page : page + 2] - self._windows.span(window)[0]
        return values.take(pa.array(rows[start:stop], mask=rows[start:stop] < 0)).cast(kind)

    def _read_window(self, window: int, kind: pa.DataType) -> tuple[pa.Array, np.ndarray]:
        (start, stop), pieces = self._windows.span(window), self._spill.get(window)
        rows, wide = np.full(stop - start, -1), pa.large_string() if kind == pa.string() else kind
        numbers = np.concatenate([rows[:0], *(own for own, _ in pieces)])
        rows[numbers - start] = np.arange(len(numbers))
        arrays = [pa.nulls(len(each), wide) if each.null_count == len(each) else each.cast(wide) for _, each in pieces]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays([pa.nulls(0, wide), *arrays]), rows
