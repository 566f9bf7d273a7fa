"""What a scan found: a fixed-width row in memory for each item, with its text in a temporary file."""

import json
import tempfile
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache import limits
from latentcache.arrays import split_by
from latentcache.cache.snapshot import regrouped
from latentcache.errors import LatentCacheError
from latentcache.hashing import ID, digest, digest_json, digest_rows, first_occurrences
from latentcache.sources import CompletedSource, Item, Unit
from latentcache.sources.names import NO_FRAMES
from latentcache.storage.base import disk_errors

ROWS = np.dtype(
    [
        # Hashes
        ("unit", "V16"),  # of the unit's name and fingerprint
        ("name", "V16"),  # of the source's label and the item's name
        ("caption", "V16"),
        ("record", "V16"),  # of the record, which is the item's ItemText as JSON
        ("content", "V16"),  # of the image or video
        ("mask", "V16"),
        ("pair", "V16"),
        # What the files' headers say
        ("width", "<u4"),
        ("height", "<u4"),
        ("duration", "<f8"),  # of a video, in seconds; 0 for a still
        ("fps", "<f4"),  # a video's own frames a second
        ("rate", "<f4"),  # of the clips that a video's rounded times were corrected for; mostly 0
        ("begins", "<f8"),  # the stretch of a video that its row is about
        ("ends", "<f8"),
        ("cuts", "<i4"),  # how many; a CUT for each follows the references. -1 if none was looked for
        ("searched", "<u8"),  # the `search_id` of the options that said where to look, or EVERYWHERE
        ("content_revision", "u1"),  # the last change to decoding that gave the file other pixels; mostly 0
        ("pair_revision", "u1"),
        ("references", "u1"),  # how many; a REFERENCE for each follows the record
        ("mask_moves", "?"),
        ("ok", "?"),
        ("captioned", "?"),
        ("excess", "<u4"),  # bytes of its record beyond what is usual for such a file; mostly 0
        # Where the rest is, in a chunk or a catalogue
        ("offset", "<u8"),  # of the record
        ("length", "<u4"),
        ("group", "<u4"),
        ("warning", "<u4"),
    ]
)

REFERENCE = np.dtype([("content", "V16"), ("original", "<i4", 2), ("revision", "u1")])
CUT = np.dtype(("<f8", 2))  # the seconds of the frames before and after it
EVERYWHERE = 0

UNREAD = np.void(b"\xff" * 16)  # the content of a row whose text alone has been read
PASSED_OVER = np.void(b"\xfe" * 16)  # that of a file which is no part of the dataset; its warning says why
_HELD_OUT = "validation and test splits are held out of training; --no-splits trains on them"
_BATCH_ROWS, _BATCH_BYTES = 16_384, 128 * limits.MIB
_PENDING_BYTES = limits.MIB
_OPENING, _SEPARATOR, _NO_PROBLEM = "[", ", ", ", null]"  # in a record's JSON

H = TypeVar("H", bound=Hashable)

as_json = json.JSONEncoder(check_circular=False).encode
_value_at = json.JSONDecoder().raw_decode


class ItemText(NamedTuple):
    """An item's text. It is kept as a record, which is this tuple in JSON.

    Metadata may take seconds to parse, so the static methods work on a record without parsing that part.
    """

    name: str
    caption: str
    metadata: dict[str, object]
    problem: str | None = None

    @classmethod
    def parse(cls, record: bytes) -> "ItemText":
        return cls(*json.loads(record))

    def record(self) -> bytes:
        return as_json(self).encode()

    @staticmethod
    def join(name: str, caption: str, metadata_json: str, problem: str | None) -> bytes:
        """Return the record of an item whose metadata is JSON already."""
        problem_json = "null" if problem is None else as_json(problem)  # the encoder is quick only for strings
        return f"[{as_json(name)}, {as_json(caption)}, {metadata_json}, {problem_json}]".encode()

    @staticmethod
    def split(record: bytes) -> tuple[str, str, str]:
        """Return a usable item's name as JSON, its caption, and its metadata as JSON."""
        text = record.decode()
        _, name_end = _value_at(text, len(_OPENING))
        caption, caption_end = _value_at(text, name_end + len(_SEPARATOR))
        return text[len(_OPENING) : name_end], caption, text[caption_end + len(_SEPARATOR) : -len(_NO_PROBLEM)]

    @staticmethod
    def name_in(record: bytes) -> str:
        return _value_at(record.decode(), len(_OPENING))[0]

    @staticmethod
    def without_problem(record: bytes) -> bytes:
        if record.endswith(_NO_PROBLEM.encode()):
            return record
        return ItemText.parse(record)._replace(problem=None).record()


class ItemGroup(NamedTuple):
    """Items that a source puts together. Their samples make a subset at each resolution."""

    name: str
    repeats: int
    validation: bool = False  # the dataset's own validation or test split


@dataclass
class Chunk:
    """The rows of some whole units, as a worker sends them and the scan cache keeps them.

    Their offsets, groups and warnings refer to this chunk's own records and lists.
    """

    rows: np.ndarray
    records: bytes
    groups: list[ItemGroup]
    warnings: list[str]


class UnitList:
    """Units in the order of their sources, without a Python object for each.

    A unit's id changes with its fingerprint, and with `salt`, which stands for all else that decides how it is read.
    """

    def __init__(self, sources: Sequence[CompletedSource], units: Iterable[tuple[int, Unit]], salt: bytes) -> None:
        """Keep some units, each given after the number of its source."""
        self._file = _RecordFile()  # each unit as JSON
        prefixes = [salt + digest(as_json(source.label).encode()) for source in sources]
        ids, has_fingerprint, pending = bytearray(), bytearray(), bytearray()
        source_numbers, lengths = array("i"), array("q", [0])
        for source, unit in units:
            data = as_json(unit).encode()
            ids += digest(prefixes[source] + data)
            has_fingerprint.append(unit.stamp is not None)
            source_numbers.append(source)
            lengths.append(len(data))
            pending += data
            if len(pending) > _PENDING_BYTES:
                self._file.append(pending)
                pending.clear()
        self._file.append(pending)
        self._offsets = np.frombuffer(lengths, np.int64).cumsum()
        self._sources = np.frombuffer(source_numbers, np.int32)
        self.ids = np.frombuffer(ids, ID)
        self.has_fingerprint = np.frombuffer(has_fingerprint, np.bool_)

    def __len__(self) -> int:
        return len(self.ids)

    def sources(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of each unit's source."""
        return self._sources[positions].astype(np.int64)

    def units(self, positions: np.ndarray) -> list[Unit]:
        starts, stops = self._offsets[positions], self._offsets[positions + 1]
        as_one_list = b"[%b]" % b",".join(self._file.read(starts, stops - starts))
        return list(map(Unit._make, json.loads(as_one_list)))

    def last_of(self, source: int) -> int:
        """Return the position of a source's last unit."""
        return int(np.searchsorted(self._sources, source, side="right")) - 1


class Catalogue:
    """One row for each item of some units, in their order. An item is known by the position of its row."""

    def __init__(self, sources: Sequence[CompletedSource], unit_list: UnitList) -> None:
        self.sources, self.unit_list = sources, unit_list
        # Each source's labels, today's first. Rows go by `Source.label`, which is the one in its samples' keys.
        self.labels: list[tuple[str, ...]] = [(source.label,) for source in sources]
        self.rows = np.zeros(0, ROWS)
        self.units = np.zeros(0, np.int64)  # each row's position in the unit list
        self.left_out = np.zeros(0, bool)  # by --where: neither samples nor skips
        self.held_out_elsewhere = np.zeros(0, ID)  # the files of held-out splits in other windows, or in the cache
        self.classes: list[str] = []  # by --labels
        self.row_classes = np.zeros(0, np.int32)  # if there are classes: the number of each row's, or -1
        self.passed_over: Counter[str] = Counter()  # by reason; these files have no rows
        self.auxiliary_names = [np.zeros(0, ID)]  # of those files, but for videos that only lack --frames
        self.room_for_text = limits.EXCESS_TEXT_BYTES  # what is left of the allowance for excess text
        self._records = _RecordFile()
        self._groups: dict[ItemGroup, int] = {}
        self._warnings = {"": 0}
        self._added: list[tuple[np.ndarray, np.ndarray]] = []  # rows and their units, until `finish`

    # Filling it

    def add(self, chunk: Chunk, units: np.ndarray) -> None:
        """Take a chunk's rows. `units` has the position of each one's unit, or -1 to leave the row out."""
        is_passed_over = (units >= 0) & (chunk.rows["content"] == PASSED_OVER)
        reasons = [chunk.warnings[number] for number in chunk.rows["warning"][is_passed_over].tolist()]
        self.passed_over.update(reasons)
        is_auxiliary = np.array([reason != NO_FRAMES for reason in reasons], bool)
        self.auxiliary_names.append(chunk.rows["name"][is_passed_over][is_auxiliary])
        taken = (units >= 0) & ~is_passed_over
        self._added.append((self._own_rows(chunk, taken), units[taken]))

    def finish(self) -> None:
        """Put the added rows in the order of their units."""
        self._added.insert(0, (self.rows, self.units))
        units = np.concatenate([units for _, units in self._added])
        order = np.argsort(units, kind="stable")
        destinations = np.argsort(order)
        self.rows, self.units = np.empty(len(units), ROWS), units[order]
        self.left_out = np.zeros(len(units), bool)
        stop = len(units)
        while self._added:  # chunk by chunk, so that no second copy of all the rows exists
            rows, _ = self._added.pop()
            self.rows[destinations[stop - len(rows) : stop]] = rows
            stop -= len(rows)

    def replace(self, chunk: Chunk, units: np.ndarray) -> None:
        """After `finish`, take the rows of units that have one each and have been read again."""
        self.rows[np.searchsorted(self.units, units)] = self._own_rows(chunk, units >= 0)

    def _own_rows(self, chunk: Chunk, chosen: np.ndarray) -> np.ndarray:
        """Keep a chunk's records, and return the chosen rows with this catalogue's offsets and numbers."""
        rows = chunk.rows[chosen]
        self.room_for_text += limits.room_for_text(len(rows), int(rows["excess"].sum()))
        if self.room_for_text < 0:
            largest = rows[rows["excess"].argmax()]
            name = ItemText.name_in(chunk.records[int(largest["offset"]) :][: largest["length"]])
            raise too_much_text(name)
        rows["offset"] += self._records.append(chunk.records)
        rows["group"] = _renumber(rows["group"], chunk.groups, self._groups)
        rows["warning"] = _renumber(rows["warning"], chunk.warnings, self._warnings)
        return rows

    # A value for each row

    @property
    def row_sources(self) -> np.ndarray:
        """The number of each row's source."""
        return self.unit_list.sources(self.units)

    @property
    def key_names(self) -> np.ndarray:
        """For each row, the hash that its samples' keys are made from. No two sources have one in common.

        Merged caches may share a label in their keys, so a file whose name an earlier source has gets another hash.
        """
        names = self.rows["name"]
        if len({source.label for source in self.sources}) < len(self.sources):
            names, sources = names.copy(), self.row_sources
            later = sources[first_occurrences(names)] != sources
            names[later] = digest_rows(b"namesake", names[later], sources[later])
        return names

    @property
    def usable(self) -> np.ndarray:
        """For each row, whether its image is valid and wanted."""
        return self.rows["ok"] & ~self.left_out

    @property
    def held_out(self) -> np.ndarray:
        """For each row, whether the dataset itself holds it out of training."""
        return np.array([group.validation for group in self._groups], bool)[self.rows["group"]]

    @property
    def unread(self) -> np.ndarray:
        return self.rows["content"] == UNREAD

    def sizes(self, items: np.ndarray) -> np.ndarray:
        """Return the width and height of each of these items."""
        return np.stack([self.rows["width"][items], self.rows["height"][items]], axis=1, dtype=np.int64)

    def references(self, items: np.ndarray) -> np.ndarray:
        """Return a `REFERENCE` for each of these items and each of its references, and zeros where it has fewer."""
        counts = self.rows["references"][items].astype(np.int64)
        found, rows = np.zeros((len(items), counts.max(initial=0)), REFERENCE), self.rows[items[counts > 0]]
        data = self._records.read(rows["offset"] + rows["length"], _reference_bytes(rows))
        found[np.arange(found.shape[1]) < counts[:, None]] = np.frombuffer(b"".join(data), REFERENCE)
        return found

    def cuts(self, items: np.ndarray) -> list[list[list[float]] | None]:
        """Return a `CUT` for each scene cut of these videos, or None for one in which none was looked for."""
        counts = self.rows["cuts"][items]
        rows, found = self.rows[items[counts > 0]], [None if count < 0 else list[list[float]]() for count in counts]
        starts = rows["length"] + _reference_bytes(rows)
        data = self._records.read(rows["offset"] + starts, extents(rows) - starts)
        for position, own in zip(np.flatnonzero(counts > 0).tolist(), data, strict=True):
            found[position] = np.frombuffer(own, CUT).tolist()
        return found

    def labelled_groups(self) -> tuple[list[tuple[ItemGroup, tuple[str, ...]]], np.ndarray]:
        """Return the groups under today's labels, and the number of each row's.

        A group comes with its source's labels, if that has had several.
        """
        groups = list(self._groups)
        used, used_by_row = np.unique(self.row_sources * len(groups) + self.rows["group"], return_inverse=True)
        labelled: dict[tuple[ItemGroup, tuple[str, ...]], int] = {}
        numbers = []
        for source_and_group in used.tolist():
            source, number = divmod(source_and_group, len(groups))
            labels, group = self.labels[source], groups[number]
            group = group._replace(name=regrouped(group.name, self.sources[source].label, labels[0]))
            numbers.append(labelled.setdefault((group, labels if len(labels) > 1 else ()), len(labelled)))
        return list(labelled), np.array(numbers, np.uint32)[used_by_row]

    # Text

    def batches(self) -> Iterator[np.ndarray]:
        """Yield all items, in batches whose records fit in memory."""
        start = 0
        while start < len(self.rows):
            ends = np.cumsum(self.rows["length"][start : start + _BATCH_ROWS])
            stop = start + max(1, int(np.searchsorted(ends, _BATCH_BYTES, "right")))
            yield np.arange(start, stop)
            start = stop

    def records(self, items: np.ndarray) -> list[bytes]:
        """Return these items' records, with their classes in the metadata."""
        records = self._records.read(self.rows["offset"][items], self.rows["length"][items])
        if not self.classes:
            return records
        return list(map(self._with_class, records, self.row_classes[items].tolist()))

    def record_ids(self, items: np.ndarray) -> np.ndarray:
        """Return hashes that change whenever `records` do."""
        ids = self.rows["record"][items]
        if not self.classes:
            return ids
        names = np.frombuffer(b"".join(map(digest_json, self.classes)), ID)
        return digest_rows(b"", ids, self.row_classes[items], names[self.row_classes[items]])

    def text(self, item: int) -> ItemText:
        """Return an item's text as it was read, without its class."""
        return ItemText.parse(self._record(item))

    def name(self, item: int) -> str:
        """Return an item's name, after its source's label where there are several sources."""
        label = self.labels[self.unit_list.sources(self.units[item])][0]
        name = ItemText.name_in(self._record(item))
        return f"{label}/{name}" if label else name

    def names(self, source: int) -> Iterator[str]:
        """Yield the names of one source's items, without its label."""
        is_own = self.row_sources == source
        for items in self.batches():
            yield from map(ItemText.name_in, self.records(items[is_own[items]]))

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each item that cannot be used, and the reason."""
        for item in np.flatnonzero(~self.rows["ok"] & ~self.left_out).tolist():
            yield self.name(item), str(self.text(item).problem)

    def warnings(self) -> dict[str, int]:
        """Return what was passed over or guessed in reading, and for how many items."""
        counts = np.bincount(self.rows["warning"], minlength=len(self._warnings)).tolist()
        guessed = {warning: count for warning, count in zip(self._warnings, counts, strict=True) if warning and count}
        held_out = int((self.held_out & self.usable).sum())
        return {**({_HELD_OUT: held_out} if held_out else {}), **self.passed_over, **guessed}

    def chunk(self, items: np.ndarray) -> Chunk:
        """Return these items as they were read, without their classes."""
        rows = self.rows[items]
        lengths = extents(rows)
        records = b"".join(self._records.read(rows["offset"], lengths))
        rows["offset"] = np.cumsum(lengths) - lengths
        return Chunk(rows, records, list(self._groups), list(self._warnings))

    def _record(self, item: int) -> bytes:
        row = self.rows[item]
        return self._records.read_one(int(row["offset"]), int(row["length"]))

    def _with_class(self, record: bytes, number: int) -> bytes:
        if number < 0:
            return record
        text, label = ItemText.parse(record), {"label": number, "class_name": self.classes[number]}
        return text._replace(metadata=(text.metadata or {}) | label).record()

    # Files

    def unit(self, position: int) -> tuple[CompletedSource, Unit]:
        """Return the unit at a position in the list, after its source."""
        positions = np.array([position])
        return self.sources[self.unit_list.sources(positions)[0]], self.unit_list.units(positions)[0]

    def read_again(self, items: np.ndarray) -> Iterator[tuple[int, Item | None]]:
        """Yield each item once, as it is read. Its files may last only until the next. An archive is read once."""
        items = np.unique(items)
        for position, in_unit in split_by(self.units[items], items):
            source, unit = self.unit(position)
            unread = {ItemText.name_in(self._record(item)): item for item in in_unit.tolist()}
            for read in source.read(unit, set(unread)):
                if read.name in unread and read.problem is None:
                    yield unread.pop(read.name), read
            for item in unread.values():
                yield item, None


def extents(rows: np.ndarray) -> np.ndarray:
    """Return the bytes that each row has among the records: its text, its references and then its cuts."""
    return rows["length"] + _reference_bytes(rows) + rows["cuts"].clip(0).astype(np.uint64) * CUT.itemsize


def _reference_bytes(rows: np.ndarray) -> np.ndarray:
    return rows["references"].astype(np.uint64) * REFERENCE.itemsize


def too_much_text(name: str) -> LatentCacheError:
    return LatentCacheError(f"The scan stopped at {name}: {limits.TOO_MUCH_TEXT}.")


def _renumber(numbers: np.ndarray, values: list[H], known: dict[H, int]) -> np.ndarray:
    """Turn positions in `values` into numbers in `known`, which gains the values that it lacks."""
    used, inverse = np.unique(numbers, return_inverse=True)
    return np.array([known.setdefault(values[number], len(known)) for number in used.tolist()], np.uint32)[inverse]


class _RecordFile:
    """Byte strings in a temporary file rather than in memory. Any thread may use it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0

    def append(self, data: bytes | bytearray) -> int:
        """Write at the end, and return the data's offset."""
        with self._lock, disk_errors("write", tempfile.gettempdir()):
            offset = self._file.seek(self._size)
            self._file.write(data)
            self._file.flush()
            self._size += len(data)
            return offset

    def read_one(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def read(self, offsets: np.ndarray, lengths: np.ndarray) -> list[bytes]:
        """Return many records. They are read in the file's order, so that neighbours share its buffer."""
        order = np.argsort(offsets)
        ranges = zip(order.tolist(), offsets[order].tolist(), lengths[order].tolist(), strict=True)
        found = [b""] * len(order)
        with self._lock:
            for position, offset, length in ranges:
                self._file.seek(offset)
                found[position] = self._file.read(length)
        return found
