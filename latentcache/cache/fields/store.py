"""One snapshot's fields, open for reading. Their names and files are known without pyarrow."""

import difflib
import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from latentcache.arrays import split_by
from latentcache.cache import tables
from latentcache.cache.fields.manifest import (
    BASE_COLUMNS,
    MAX_METADATA,
    CheckedFile,
    FieldFacts,
    Manifest,
    Page,
    Part,
    SourceField,
    column_names,
    is_outdated,
    read_manifest,
    source_fields,
    split_by_width,
)
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import is_whole, read_rows
from latentcache.cache.snapshot import Snapshot, read_snapshot
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.progress import progress_bar
from latentcache.storage import LocalStorage, Storage
from latentcache.threads import in_threads

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)


T = TypeVar("T")

_HELD_GROUPS = 16  # row groups of base columns
_PIECE_ROWS = 1 << 18
_LOOKUPS_BEFORE_INDEX, _MOST_INDEXED = 16, 64_000_000  # the index costs about so many, and 8 bytes a sample
_LISTED = 40  # names in a message
_LOOKUP_THREADS = 16
_SLOW_SCAN_BYTES = 10 << 30


class Fields:
    """A snapshot's fields. Nothing is read until it is needed, and one that stores none gets them from its shards."""

    def __init__(
        self, storage: Storage, snapshot: Snapshot, shards: np.ndarray, manifest: Manifest | None = None
    ) -> None:
        """Open a snapshot's fields. A given `manifest` replaces the snapshot's own, and lists files in `storage`."""
        self.storage, self.snapshot, self.shards, self._given = storage, snapshot, shards, manifest
        self.progress = False  # whether to show that of work on all pages
        self._is_stored, self._lookups = bool(snapshot.fields or manifest), 0

    def __reduce__(self) -> tuple[type, tuple[Storage, Snapshot, np.ndarray, Manifest | None]]:
        return Fields, (self.storage, self.snapshot, self.shards, self._given)

    def __len__(self) -> int:
        return int(self.shards["count"].sum(dtype=np.int64))

    @cached_property
    def manifest(self) -> Manifest:
        if self._given:
            return self._given
        with self.reading():
            if self.snapshot.fields:
                return read_manifest(self.storage, self.snapshot.fields, self.shards)
            from latentcache.cache.fields.writing import scratch_pages

            if self.shards["size"].sum() > _SLOW_SCAN_BYTES:
                log.warning("%s stores no fields, so its shards are read. `add-table` stores them.", self.storage.root)
            return Manifest(scratch_pages(self), [])

    @property
    def pages(self) -> list[Page]:
        return self.manifest.pages

    @property
    def are_outdated(self) -> bool:
        """Tell whether an update must write some pages again, even if no sample has changed."""
        with suppress(DamageError):  # that is for `verify` to name
            return any(is_outdated(page, self.snapshot.frame_factor > 0) for page in self._stored_pages)
        return False

    @cached_property
    def home(self) -> Storage:
        """Where the pages' files are."""
        if self._is_stored:
            return self.storage
        self._scratch = tempfile.TemporaryDirectory()
        return LocalStorage(self._scratch.name)

    @cached_property
    def added(self) -> dict[str, FieldFacts]:
        """The added fields. Where some pages hold one in whole numbers and others in floats, it is of floats."""
        totals: dict[str, FieldFacts] = {}
        for page in self._stored_pages:
            for name, facts in (each for part in page.added for each in part.fields.items()):
                kind, lacking = totals.get(name, FieldFacts(facts.type, 0))
                lacking += facts.lacking if page.shards else 0
                totals[name] = FieldFacts(kind if kind == facts.type else "double", lacking)
        return totals

    @cached_property
    def from_source(self) -> dict[str, SourceField]:
        """The source's metadata, apart from what an added field hides."""
        hidden = {name.lower() for name in self.added}
        return {name: field for name, field in source_fields(self.pages).items() if name.lower() not in hidden}

    @property
    def groups(self) -> list[list[str]]:
        """The added fields that share their files, or that will once an old page is written again."""
        groups = []
        for page in self._stored_pages[:1]:
            for part in page.added:
                types = {name: facts.type for name, facts in part.fields.items()}
                groups += split_by_width(types) if page.is_old else [list(types)]
        return groups

    @property
    def names(self) -> list[str]:
        return [*BASE_COLUMNS, *self.from_source, *self.added]

    def require(self, name: str) -> None:
        if not (name in BASE_COLUMNS or name in self.added or name in self.from_source):
            raise UsageError(f"{self.storage.root} has no field {name!r:.200}.", suggest_fields(name, self.names))

    def describe(self) -> list[dict[str, Any]]:
        if not self.snapshot.fields:
            return []
        fields: dict[str, SourceField | FieldFacts] = {**self.from_source, **self.added}
        return [
            {"name": name, "type": field.type, "added": name in self.added, "lacking": field.lacking}
            for name, field in fields.items()
        ]

    def files(self) -> list[CheckedFile]:
        manifest = [self.snapshot.fields] if self.snapshot.fields else []
        return manifest + [file for page in self._stored_pages for file in page.files]

    def parquet_urls(self, field: str | None = None) -> list[str]:
        """List the files that hold a field, or the base columns. They have one row for each sample, with its `key`."""
        if not self.snapshot.fields:
            raise LatentCacheError(
                f"{self.storage.root} stores no parquet files yet. `latentcache add-table` stores them, and "
                "`latentcache query --out` writes one."
            )
        self.require(field or "key")
        holding = ([part for part in page.added if field in part.fields] or [page.base] for page in self.pages)
        return [self.storage.url(parts[0].file.name) for parts in holding]

    def table(self, columns: Sequence[str] | str | None = None) -> "pa.Table":
        """Return a row for each sample, in stored order."""
        import pyarrow as pa

        from latentcache.cache.fields.metadata import BASE_SCHEMA

        names = self.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
        if not names:
            raise UsageError("Name at least one column, or leave `columns` out.")
        pieces = dict(self.by_shard(names))
        if not pieces:
            return BASE_SCHEMA.empty_table().select(names)
        return pa.concat_tables(pieces[position] for position in range(len(pieces)))

    def pieces(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """Yield the rows of `table` a few pages at a time. They are in stored order within each piece."""
        import pyarrow as pa

        held, rows = {}, 0
        for position, table in self.by_shard(names):
            held[position], rows = table, rows + len(table)
            if rows >= _PIECE_ROWS:
                yield pa.concat_tables(held[position] for position in sorted(held))
                held, rows = {}, 0
        if held:
            yield pa.concat_tables(held[position] for position in sorted(held))

    def by_page(self, names: Sequence[str]) -> Iterator[tuple[list[int], "pa.Table"]]:
        """Yield the positions of each page's shards, and their rows in that order."""
        for name in names:
            self.require(name)
        read = in_threads(lambda page: (page.shards, self.read(page, names)), self.pages)
        return self.showing_progress("Reading fields", read, self.pages)

    def showing_progress(self, title: str, results: Iterable[T], pages: Sequence[Page]) -> Iterator[T]:
        """Yield the results of some work on each of these pages."""
        with progress_bar(title, sum(page.rows for page in pages), "samples", self.progress) as bar:
            for page, result in zip(pages, results, strict=True):
                yield result
                bar.update(page.rows)

    def by_shard(self, names: Sequence[str]) -> Iterator[tuple[int, "pa.Table"]]:
        """Yield each shard's position and rows, in no particular order."""
        for positions, table in self.by_page(names):
            start = 0
            for position, count in zip(positions, self.shards["count"][positions].tolist(), strict=True):
                yield position, table.slice(start, count)
                start += count

    def read(self, page: Page, names: Sequence[str]) -> "pa.Table":
        """Read these fields of one page."""
        from latentcache.cache.fields.metadata import table_of

        found: dict[str, pa.ChunkedArray] = {}
        with self.reading():
            for part, own in self._parts_with(page, names):
                found.update(zip(own, self.read_part(page, part, own).columns, strict=True))
        return table_of({name: found[name] for name in names}, page.rows)

    def fetch(
        self,
        names: Sequence[str],
        position: np.ndarray,
        row: np.ndarray,
        run: Callable[[Callable[[int], None], Iterable[int]], Iterable[None]] = map,
    ) -> dict[str, list[Any]]:
        """Return each field's values for these rows of these shards, reading only the row groups that hold them.

        `run` maps over the requests to a remote store.
        """
        for name in names:
            self.require(name)
        values: dict[str, list[Any]] = {name: [None] * len(row) for name in names}
        page_number, first_row = self.page_starts[position].T
        page_row, reads = first_row + row, []
        for number, samples in split_by(page_number, np.arange(len(row))):
            for part, own in self._parts_with(self.pages[number], list(values)):
                reads += [
                    (number, part, own, *each) for each in split_by(page_row[samples] // part.group_rows, samples)
                ]

        def read(request: int) -> None:
            number, part, own, group, samples = reads[request]
            page = self.pages[number]
            table = (
                _base_group(self, number, tuple(own), group)
                if part is page.base
                else self.read_part(page, part, own, group)
            )
            in_group = (page_row[samples] % part.group_rows).tolist()
            for name, column in zip(own, table.columns, strict=True):
                for sample, at in zip(samples.tolist(), in_group, strict=True):
                    values[name][sample] = column[at].as_py()

        with self.reading():
            list((run if self.storage.remote else map)(read, range(len(reads))))
        return values

    def read_part(self, page: Page, part: Part, names: Sequence[str], group: int | None = None) -> "pa.Table":
        """Read fields that one file holds, or one row group of them, in the types that they have in the whole table."""
        from latentcache.cache.fields.parquet import parsing, read_added_group, read_parquet

        if part is page.base:
            return self._read_base(page, names, group)
        if group is None:
            table = read_parquet(self.home, part, names, page.rows)
        else:
            table = read_added_group(self.home, page, part, names, group)
        with parsing(self.home, part.file):
            for number, name in enumerate(names):
                if name in part.fields and part.fields[name].type != self.added[name].type:
                    table = table.set_column(number, name, table[name].cast(self.type_of(name), safe=False))
        return table

    def type_of(self, name: str) -> "pa.DataType":
        """Return a field's type. It reads none of the pages' files, so it answers when they are damaged."""
        from latentcache.cache.fields.metadata import BASE_SCHEMA, arrow_type
        from latentcache.cache.fields.parquet import added_schema_of

        if name in BASE_COLUMNS:
            return BASE_SCHEMA.field(name).type
        if name in self.from_source:
            return arrow_type(self.from_source[name].type)
        if self.added[name].type == "double":
            return arrow_type("double")
        part = next(part for part in self._stored_pages[0].added if name in part.fields)
        return added_schema_of(self.storage, part).field(name).type

    def of_shards(self, positions: np.ndarray) -> "Fields":
        """Return a view for `fetch` and `page_starts` in which these shards are numbered from 0."""
        view = Fields(self.storage, self.snapshot, self.shards[positions], self.manifest)
        view.page_starts = self.page_starts[positions]
        return view

    def rows_of(self, page: Page) -> np.ndarray:
        """Return the position of each of a page's rows in stored order."""
        counts = self.shards["count"][page.shards].astype(np.int64)
        return np.arange(page.rows) + np.repeat(self.starts[page.shards] - (np.cumsum(counts) - counts), counts)

    def page_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Do the reverse: return each one's page, by number, and its row there."""
        position = np.searchsorted(self.starts, rows, "right") - 1
        page, first_row = self.page_starts[position].T
        return page, first_row + rows - self.starts[position]

    @cached_property
    def starts(self) -> np.ndarray:
        """The position of each shard's first sample in stored order."""
        return np.cumsum(self.shards["count"], dtype=np.int64) - self.shards["count"]

    @cached_property
    def page_starts(self) -> np.ndarray:
        """For each shard: the number of its page, and its first row there."""
        starts = np.zeros((len(self.shards), 2), np.int64)
        for number, page in enumerate(self.pages):
            positions = np.array(page.shards)
            counts = self.shards["count"][positions].astype(np.int64)
            starts[positions, 0], starts[positions, 1] = number, np.cumsum(counts) - counts
        return starts

    def locate(self, key: str | bytes) -> tuple[int, int] | None:
        """Return the position of a sample's shard, and its row."""
        if isinstance(key, str) and re.fullmatch("[0-9a-fA-F]{32}", key):
            key = bytes.fromhex(key)
        if not (isinstance(key, bytes) and len(key) == 16):
            return None
        with self.reading():
            for position, start, stop in self._may_hold(key):
                keys = read_rows(self.storage, tables.shard_of(self.shards[position]), start, stop)["key"]
                for row in np.flatnonzero(keys == np.void(key)).tolist():
                    return position, start + row
        return None

    def reading(self) -> AbstractContextManager[None]:
        """Blame `gc` for missing files, if it has removed the snapshot. One that is yet to be published it cannot."""
        return explaining_removal(self.storage, self.snapshot.number) if self.snapshot.number else nullcontext()

    def shard_row(self, page: Page, row: int) -> tuple[int, int]:
        """Return the position of the shard that holds a row of a page, and its row there."""
        position = page.shards[np.searchsorted(self.page_starts[page.shards, 1], row, "right") - 1]
        return position, int(row - self.page_starts[position, 1])

    def _parts_with(self, page: Page, names: Sequence[str]) -> list[tuple[Part, list[str]]]:
        """List the files of a page that hold some of these fields, each with its own."""
        parts = [(part, [name for name in names if name in part.fields]) for part in page.added]
        parts.append((page.base, [name for name in names if name not in self.added]))
        return [(part, list(dict.fromkeys(own))) for part, own in parts if own]

    def _read_base(self, page: Page, names: Sequence[str], group: int | None) -> "pa.Table":
        from latentcache.cache.fields.metadata import conform, table_of
        from latentcache.cache.fields.parquet import parsing, read_parquet

        metadata = {name: self.from_source[name] for name in names if name not in BASE_COLUMNS}
        in_page = column_names(page.base.fields)
        stored = {name: name for name in names if name in BASE_COLUMNS}
        stored |= {name: in_page[field.name] for name, field in metadata.items() if field.name in in_page}
        found, rows = (
            {},
            page.rows if group is None else min(page.base.group_rows, page.rows - group * page.base.group_rows),
        )
        if stored:
            table = read_parquet(self.home, page.base, list(stored.values()), page.rows, group)
            found = dict(zip(stored, table.columns, strict=True))
        with parsing(self.home, page.base.file):
            found |= {name: conform(found.get(name), field.type, rows) for name, field in metadata.items()}
        return table_of({name: found[name] for name in names}, rows)

    def _may_hold(self, key: bytes) -> Iterator[tuple[int, int, int]]:
        """Yield the positions of the shards that may hold a key, each with a range of its rows."""
        if not self.snapshot.fields:
            yield from ((position, 0, count) for position, count in enumerate(self.shards["count"].tolist()))
            return

        from latentcache.cache.fields.parquet import rows_with_prefix

        self._lookups += 1
        if self._lookups > _LOOKUPS_BEFORE_INDEX and (index := self._key_index) is not None:
            prefix = int.from_bytes(key[:4], "little", signed=True) << 32
            low, high = np.searchsorted(index, [prefix, prefix + (1 << 32) - 1])
            for sample in (index[low:high] - prefix).tolist():
                position = int(np.searchsorted(self.starts, sample, "right")) - 1
                yield position, (start := sample - int(self.starts[position])), start + 1
            return

        def search(page: Page) -> list[int]:
            return rows_with_prefix(self.storage, page, key)

        found = in_threads(search, self.pages, _LOOKUP_THREADS) if self.storage.remote else map(search, self.pages)
        for page, rows in zip(self.pages, found, strict=True):
            for row in rows:
                position, start = self.shard_row(page, row)
                yield position, start, start + 1

    @cached_property
    def _key_index(self) -> np.ndarray | None:
        """The first four bytes of each key above its sample's position, sorted. Without it, each page is searched."""
        from latentcache.cache.fields.parquet import key_prefixes

        if len(self.pages) < 2 or len(self) > _MOST_INDEXED or any(page.is_old for page in self.pages):
            return None
        index, start = np.empty(len(self), np.int64), 0
        found = in_threads(lambda page: key_prefixes(self.storage, page), self.pages)
        for page, (prefixes, rows) in zip(self.pages, found, strict=True):
            index[start : start + page.rows] = (prefixes.astype(np.int64) << 32) + self.rows_of(page)[rows]
            start += page.rows
        index.sort()
        return index

    @property
    def _stored_pages(self) -> list[Page]:
        return self.manifest.all_pages if self._is_stored else []


@lru_cache(_HELD_GROUPS)
def _base_group(fields: Fields, number: int, names: tuple[str, ...], group: int) -> "pa.Table":
    page = fields.pages[number]
    return fields.read_part(page, page.base, names, group)


def stranded_fields(storage: Storage, numbers: Iterable[int]) -> tuple[Fields, set[str]] | None:
    """Return the added fields of the newest of these damaged snapshots whose header and manifest can still be read.

    They have no shards, so all their samples count as absent. The names of their damaged files come with them.
    """
    for number in sorted(numbers, reverse=True):
        with suppress(DamageError, MissingError):
            snapshot = read_snapshot(storage, number)
            if not (snapshot.fields and snapshot.fields.added):
                return None
            fields = Fields(
                storage, snapshot, np.zeros(0, tables.SHARDS), read_manifest(storage, snapshot.fields, None)
            )
            return fields, {
                file.name for file in fields.files() if not is_whole(storage, file.name, bytes.fromhex(file.hash))
            }
    return None


def suggest_fields(name: object, names: Sequence[str]) -> str:
    """Return the remedy for a field that is not among `names`."""
    close = difflib.get_close_matches(str(name), names, 1)
    listed = ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
    guess = f"Did you mean {close[0]!r}? " if close else ""
    if len(names) >= len(BASE_COLUMNS) + MAX_METADATA:
        guess += f"Only the {MAX_METADATA} commonest columns of a source are fields; add-table --columns adds others. "
    return f"{guess}Its fields are: {listed or 'none'}."
