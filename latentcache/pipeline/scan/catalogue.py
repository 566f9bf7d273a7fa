"""What a scan found: fixed-width rows in memory, with their texts in a temporary file."""

import json
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentcache.cache.snapshot import regrouped
from latentcache.errors import LatentCacheError
from latentcache.hashing import ID, digest
from latentcache.sources import Item, Source, Unit
from latentcache.storage.base import disk_errors

ROWS = np.dtype(
    [
        ("unit", "V16"),  # hash of the unit's name and stamp
        ("name", "V16"),  # hash of the source's label and the item's name
        ("content", "V16"),
        ("mask", "V16"),
        ("pair", "V16"),
        ("caption", "V16"),
        ("record", "V16"),  # hash of the Record
        ("offset", "<u8"),  # where the Record lies in the heap
        ("length", "<u4"),
        ("width", "<u4"),
        ("height", "<u4"),
        ("group", "<u4"),
        ("warning", "<u4"),
        ("ok", "?"),
        ("captioned", "?"),
    ]
)

_value_at = json.JSONDecoder().raw_decode


class Record(NamedTuple):
    """An item's text."""

    name: str
    caption: str
    metadata: dict[str, Any]
    problem: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        return cls(*json.loads(data))

    @staticmethod
    def split(data: bytes) -> tuple[str, str, str]:
        """A usable item's name as JSON, its caption, and its metadata as JSON: parsing that may take seconds."""
        text = data.decode()
        name_end = _value_at(text, 1)[1]
        caption, caption_end = _value_at(text, name_end + len(", "))
        return text[1:name_end], caption, text[caption_end + len(", ") : -len(", null]")]


class Group(NamedTuple):
    name: str
    repeats: int
    validation: bool = False  # the dataset's own validation or test split


@dataclass
class Chunk:
    """The rows of some whole units. Their offsets, groups and warnings refer to this chunk's own lists."""

    rows: np.ndarray
    heap: bytes
    groups: list[Group]
    warnings: list[str]


class SpillFile:
    """Bytes kept on disk rather than in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the heap
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.size = 0

    def append(self, data: bytes) -> int:
        with self._lock, disk_errors("write", tempfile.gettempdir()):
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
            self.size += len(data)
            return self.size - len(data)

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


class UnitList:
    """Every unit of every source, each with an id that changes when its stamp does."""

    def __init__(self, sources: Sequence[Source], salt: bytes) -> None:
        self._heap, self._ends = SpillFile(), array("Q", [0])
        ids, stamped, pending = bytearray(), bytearray(), bytearray()
        self._source_ends = []
        dumps = json.JSONEncoder(check_circular=False).encode
        for source in sources:
            prefix = salt + digest(dumps(source.label).encode())
            for unit in source.units():
                data = dumps(unit).encode()
                ids += digest(prefix + data)
                stamped.append(unit.stamp is not None)
                self._ends.append(self._ends[-1] + len(data))
                pending += data
                if len(pending) > 1 << 20:
                    self._heap.append(bytes(pending))
                    pending.clear()
            self._source_ends.append(len(stamped))
        self._heap.append(bytes(pending))
        self.ids = np.frombuffer(ids, ID)
        self.stamped = np.frombuffer(stamped, np.bool_)

    def __len__(self) -> int:
        return len(self.ids)

    def counts(self) -> list[int]:
        """The number of units in each source."""
        return np.diff([0, *self._source_ends]).tolist()

    def source(self, position: int) -> int:
        return bisect_right(self._source_ends, position)

    def unit(self, position: int) -> Unit:
        start, stop = self._ends[position : position + 2]
        return Unit(*_value_at(self._heap.read(start, stop - start).decode())[0])


class Catalogue:
    """One row for each item of the sources, in the order of their listing."""

    def __init__(self, sources: Sequence[Source], listing: UnitList) -> None:
        self.sources, self.listing = sources, listing
        # Each source's labels, today's first. Rows go by `Source.label`, which is the one in its samples' keys.
        self.labels: list[tuple[str, ...]] = [(source.label,) for source in sources]
        self.rows = np.zeros(0, ROWS)
        self.units = np.zeros(0, np.int64)  # each row's position in the listing
        self._heap = SpillFile()
        self._groups: dict[Group, int] = {}
        self._warnings = {"": 0}
        self._added: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def groups(self) -> list[Group]:
        return list(self._groups)

    @property
    def row_sources(self) -> np.ndarray:
        """The number of each row's source."""
        return np.searchsorted(np.cumsum(self.listing.counts()), self.units, side="right")

    def labelled_groups(self) -> tuple[list[tuple[Group, tuple[str, ...]]], np.ndarray]:
        """The groups under today's labels, each with its source's labels if it has had several; and each row's."""
        groups, known, numbers = self.groups, dict[tuple[Group, tuple[str, ...]], int](), []
        codes, inverse = np.unique(self.row_sources * len(groups) + self.rows["group"], return_inverse=True)
        for source, number in (divmod(code, len(groups)) for code in codes.tolist()):
            labels, group = self.labels[source], groups[number]
            group = group._replace(name=regrouped(group.name, self.sources[source].label, labels[0]))
            numbers.append(known.setdefault((group, labels if len(labels) > 1 else ()), len(known)))
        return list(known), np.array(numbers, np.int64)[inverse]

    def add(self, chunk: Chunk, units: np.ndarray) -> None:
        """Take the rows of a chunk whose position in `units` is not -1."""
        rows = chunk.rows[units >= 0]
        rows["offset"] += self._heap.append(chunk.heap)
        rows["group"] = _renumber(rows["group"], chunk.groups, self._groups)
        rows["warning"] = _renumber(rows["warning"], chunk.warnings, self._warnings)
        self._added.append((rows, units[units >= 0]))

    def finish(self) -> None:
        units = np.concatenate([self.units, *(units for _, units in self._added)])
        order = np.argsort(units, kind="stable")
        destinations = np.argsort(order)
        self.rows, self.units = np.empty(len(units), ROWS), units[order]
        stop = len(units)
        while self._added:  # chunk by chunk, so that no second copy of all the rows exists
            rows, _ = self._added.pop()
            self.rows[destinations[stop - len(rows) : stop]] = rows
            stop -= len(rows)

    def chunk(self, positions: np.ndarray) -> Chunk:
        rows = self.rows[positions]
        heap = b"".join(self.records(positions))
        rows["offset"] = np.cumsum(rows["length"]) - rows["length"]
        return Chunk(rows, heap, self.groups, list(self._warnings))

    def records(self, positions: np.ndarray) -> list[bytes]:
        return list(map(self._heap.read, *(self.rows[column][positions].tolist() for column in ("offset", "length"))))

    def record(self, position: int) -> Record:
        return Record.parse(self._heap.read(int(self.rows["offset"][position]), int(self.rows["length"][position])))

    def name(self, position: int) -> str:
        """An item's name, after its source's label where there are several sources."""
        label = self.labels[self.listing.source(self.units[position])][0]
        return f"{label}/{self.record(position).name}" if label else self.record(position).name

    def item(self, position: int) -> Item:
        """Read an item again."""
        unit, name = int(self.units[position]), self.record(position).name
        for item in self.sources[self.listing.source(unit)].read(self.listing.unit(unit), {name}):
            if item.name == name:
                return item
        raise LatentCacheError(f"{self.name(position)} has gone since it was listed. Run the command again.")

    def problems(self) -> Iterator[tuple[str, str]]:
        """The name of each item that cannot be used, and the reason."""
        for position in np.flatnonzero(~self.rows["ok"]).tolist():
            yield self.name(position), str(self.record(position).problem)

    def warnings(self) -> dict[str, int]:
        """What was guessed in reading, and for how many items."""
        counts = np.bincount(self.rows["warning"], minlength=len(self._warnings)).tolist()
        return {warning: count for warning, count in zip(self._warnings, counts, strict=True) if warning and count}


def _renumber(numbers: np.ndarray, values: list[Any], known: dict[Any, int]) -> np.ndarray:
    used, inverse = np.unique(numbers, return_inverse=True)
    return np.array([known.setdefault(values[number], len(known)) for number in used.tolist()], np.uint32)[inverse]
