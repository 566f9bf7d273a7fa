"""`remove`: take samples out of a cache and keep them out, with no source."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.arrays import all_bits, flip_bits
from latentcache.cache import Cache, Skip
from latentcache.cache.fields import sql
from latentcache.cache.fields.manifest import CheckedFile, Page
from latentcache.cache.fields.metadata import from_hex, to_hex
from latentcache.cache.fields.store import Fields
from latentcache.cache.history import read_tags, usable_numbers
from latentcache.cache.reader import read_tails, salvage_rows
from latentcache.cache.removed import ENTRIES, Removed
from latentcache.cache.sample import parse_description
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.writing import Change, Commit, Committed, FieldSources
from latentcache.checks import boolean
from latentcache.errors import BadInputError, DamageError, LatentCacheError, MissingError, UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.hashing import ID, NO_ID, IdLookup, digest, digest_rows
from latentcache.ops.table.user_table import TABLE_EXTENSIONS, UserTable
from latentcache.phrases import counted
from latentcache.pipeline.cache_rows import CacheRows
from latentcache.pipeline.row_writer import RowWriter
from latentcache.progress import progress_bar
from latentcache.sources.captions import decode_text
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import find_column
from latentcache.storage import Location, open_storage, split_location
from latentcache.threads import in_threads

log = logging.getLogger(__name__)

_ID = re.compile("[0-9a-fA-F]{32}")
_EXAMPLES = 3
_SHORTEST_QUOTE = 4  # characters that a filter may share with a removed sample by chance
_NOT_ITS_OWN = ("key", "id", "source", "subset")  # fields whose text gives nothing of a sample away
# A sample that has been found: its entry, with its page's number and its row there.
_FOUND = np.dtype([*((name, ENTRIES[name]) for name in ENTRIES.names or ()), ("page", "<i8"), ("row", "<i8")])


@dataclass
class RemoveSummary:
    """What `remove` did, or in a dry run would do."""

    snapshot: int
    published: bool = False
    samples: int = 0  # that are left
    removed: int = 0
    examples: list[str] = field(default_factory=list)  # the paths of a few
    same_file: int = 0  # samples that stay, though they have the file of a removed one
    shown_by: list[str] = field(default_factory=list)  # the keys of those that stay with such a file as a reference
    unknown: int = 0  # ids that match no sample and were not on the list. They stay out too
    restored: int = 0  # by `undo`: samples that the next encode may bring back
    held_by: dict[int, list[str]] = field(default_factory=dict)  # the snapshots that still have some, with their tags


def remove(
    cache: Location | Cache,
    where: str | None = None,
    *,
    ids: Location | Iterable[str] | None = None,
    undo: bool = False,
    dry_run: bool = False,
    progress: bool = True,
    **workers: Any,
) -> RemoveSummary:
    """Take samples out of a cache, with their columns and added values, and keep them out of later encodes and merges.

    Earlier snapshots keep them until `gc`.

    Args:
        where: An SQL expression that is true of the samples.
        ids: Their `id`s or their `key`s: a list, a file with one on each line, or a table with such a column.
        undo: Let them back in instead, the next time that their source is encoded.
        dry_run: Count, and change nothing.
        workers: `executor`, `device`, `devices`, `threads` and `worker_timeout`, as for `encode`.
    """
    if (where is None) == (ids is None):
        raise UsageError("Say which samples to remove with either --where or --ids.")
    request = _SampleFinder(where, None if ids is None else _read_ids(ids))
    undo, dry_run = boolean("undo", undo), boolean("dry_run", dry_run)

    def drive(executors: Executors) -> RemoveSummary:
        with Commit.open_existing(cache, leased=not dry_run) as commit:
            if undo:
                return commit.retry(lambda: _undo(commit, request, dry_run))
            with RowWriter(commit, progress, executors) as writer:
                summary = commit.retry(lambda: _remove(commit, request, None if dry_run else writer, progress))
        return summary if dry_run else replace(summary, held_by=_holders(Cache(commit.storage, summary.snapshot)))

    return launch(ExecutorOptions.for_files(**workers), drive)


# Which samples


class _SampleFinder:
    """Finds the samples that a call names. It remembers each page's, as another writer may call for a second look."""

    def __init__(self, where: str | None, ids: np.ndarray | None) -> None:
        self.condition = None if where is None else sql.Condition(where, "--where")
        self.id = NO_ID if where is None else np.void(digest(" ".join(where.split()).encode()))
        self.ids = np.zeros(0, ID) if ids is None else ids
        self._lookup = IdLookup(self.ids)
        self._chosen: dict[object, np.ndarray] = {}

    def names(self, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return (self._lookup.find(keys) >= 0) | (self._lookup.find(ids) >= 0)

    def samples(self, cache: Cache, progress: bool = False) -> np.ndarray:
        fields, found = cache.fields, [np.zeros(0, _FOUND)]
        used = self.condition.columns(fields.names) if self.condition else ["key", "id"]
        unseen = [page for page in fields.pages if tuple(page.files) not in self._chosen]
        with progress_bar("Searching", sum(page.rows for page in unseen), "samples", progress) as bar:
            for page, table in zip(unseen, in_threads(lambda page: fields.read(page, used), unseen), strict=True):
                is_chosen = self.condition.mask(table) if self.condition else self.names(*map(from_hex, table.columns))
                self._chosen[tuple(page.files)] = _describe(fields, page, np.flatnonzero(is_chosen))
                bar.update(page.rows)
        for number, page in enumerate(fields.pages):
            found.append(own := self._chosen[tuple(page.files)])
            own["page"], own["snapshot"], own["request"] = number, cache.snapshot.number, self.id
        return np.concatenate(found)


def _describe(fields: Fields, page: Page, rows: np.ndarray) -> np.ndarray:
    found = np.zeros(len(rows), _FOUND)
    if len(rows):
        found["key"], found["id"] = map(from_hex, fields.read(page, ["key", "id"]).take(rows).columns)
        shards = fields.shards[page.shards]
        resolutions = np.array([subset.resolution for subset in fields.snapshot.subsets])[shards["subset"]]
        found["resolution"], found["row"] = np.repeat(resolutions, shards["count"].astype(np.int64))[rows], rows
    return found


def _copies(fields: Fields, found: np.ndarray) -> np.ndarray:
    """Find the other samples that have the file of one of these."""
    files, chosen = IdLookup(found["id"][found["id"] != NO_ID]), dict(_by_page(found))

    def in_page(number: int) -> np.ndarray:
        page = fields.pages[number]
        rows = np.flatnonzero(files.find(from_hex(fields.read(page, ["id"])["id"])) >= 0)
        copies = _describe(fields, page, np.setdiff1d(rows, chosen.get(number, rows[:0])))
        copies["page"] = number
        return copies

    return np.concatenate([np.zeros(0, _FOUND), *in_threads(in_page, range(len(fields.pages) if len(found) else 0))])


def _showing(cache: Cache, files: np.ndarray, gone: np.ndarray) -> list[str]:
    """Return the keys of the samples, besides those that are `gone`, that have one of these files as a reference."""
    wanted, is_gone = {file.hex() for file in files.tolist()}, IdLookup(gone)

    def in_shard(position: int) -> list[str]:
        shard = cache.shard(position)
        try:
            rows, valid = salvage_rows(cache.storage, shard)
            rows = rows[valid & (is_gone.find(rows["key"]) < 0)]
            descriptions = [parse_description(text) for text, _ in read_tails(cache.storage, shard, rows)]
        except DamageError as error:  # which must not hold up a removal from other shards
            log.warning("The references in %s were not searched: %s", shard.tar, error)
            return []
        return [
            key.hex()
            for key, described in zip(rows["key"].tolist(), descriptions, strict=True)
            if described and any(reference.content in wanted for reference in described.references)
        ]

    positions = np.flatnonzero(cache.shards["references"] != b"").tolist() if wanted else []
    return [key for keys in in_threads(in_shard, positions) for key in keys]


def _by_page(found: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    numbers, starts = np.unique(found["page"], return_index=True)
    return zip(numbers.tolist(), np.split(found["row"], starts[1:]), strict=False)


def _read_ids(given: Location | Iterable[str]) -> np.ndarray:
    texts: list[Any]
    if not isinstance(given, str | os.PathLike):
        label, texts = "ids", list(pa.chunked_array(given).to_pylist() if isinstance(given, pa.ChunkedArray) else given)
    elif (label := os.fspath(given)).lower().endswith(TABLE_EXTENSIONS):
        table = UserTable(given, ("key", "id"), SourceOptions())
        # A row with a key means that one sample, and its id would name the file's others too.
        if not (column := find_column(table.names, "key") or find_column(table.names, "id")):
            raise UsageError(f"{label} has no column `id` or `key`. `latentcache query --out` writes one that has.")
        texts = table.stack(column, table.read([column])[column], as_text=True).to_pylist()
    else:
        folder, name = split_location(label)
        try:
            texts = decode_text(b"".join(open_storage(folder).blocks(name)), "it", None).splitlines()
        except BadInputError as error:
            raise UsageError(f"{label} cannot be read: {error}.") from None
    texts = [stripped for text in texts if text is not None and (stripped := str(text).strip())]
    if wrong := next((text for text in texts if not _ID.fullmatch(text)), None):
        raise UsageError(
            f"{label} has {wrong!r:.80}, which is not a sample's id or key: those are 32 hexadecimal digits, and "
            "`latentcache query` lists them. To go by a path or a URL, use --where."
        )
    if not texts:
        raise UsageError(f"{label} has no ids, so nothing was removed.")
    return np.unique(np.frombuffer(bytes.fromhex("".join(texts)), ID))


# Removing them


def _remove(commit: Commit, request: _SampleFinder, writer: RowWriter | None, progress: bool) -> RemoveSummary:
    """Publish the base without the samples. Without a writer, only count."""
    cache, fields, listed = commit.cache, commit.cache.fields, commit.cache.removed.entries
    found = request.samples(cache, progress)
    if len(found) == len(cache):
        raise LatentCacheError(
            f"That would remove all {len(found):,} samples of {cache.storage.root}. To do so, delete the cache."
        )
    copies = _copies(fields, found)
    found["whole"] = IdLookup(copies["id"]).find(found["id"]) < 0
    known = np.concatenate([found["id"], found["key"], listed["id"][listed["whole"] > 0], listed["key"]])
    unknown = np.zeros(len(ids := request.ids[IdLookup(known).find(request.ids) < 0]), ENTRIES)
    unknown["id"], unknown["whole"] = ids, True

    paths = _paths(fields, found)
    examples = [path for _, path in islice(paths, _EXAMPLES)]
    summary = RemoveSummary(
        cache.snapshot.number, False, len(cache) - len(found), len(found), examples, len(copies), unknown=len(unknown)
    )
    summary.shown_by = _showing(cache, np.concatenate([found["id"], request.ids]), found["key"])
    if writer is None or not (len(found) or len(unknown)):
        return summary

    rows = CacheRows(cache, selection=(selection := all_bits(len(cache))))
    for number, in_page in _by_page(found):
        flip_bits(selection, fields.rows_of(fields.pages[number])[in_page])
    change = writer.keep(rows)
    entries = np.concatenate([listed, found[list(ENTRIES.names or ())].astype(ENTRIES), unknown])
    removed = Removed(entries).write(cache.storage, commit.generation)
    header = replace(change.header, removed=removed, options=_concealed(cache, found))
    change = replace(change, header=header, skips=_other_skips(cache, paths.keys() - _paths(fields, copies).keys()))
    summary.snapshot, summary.published = _publish(commit, change)
    return summary


def _publish(commit: Commit, change: Change) -> Committed:
    """Publish a change of the list. Merging again keeps to that, so it counts as no edit of a merge."""
    old = commit.cache.snapshot
    is_merge = old.options.merged is not None and old.options.merged["snapshot"] == old.number
    return commit.publish(replace(change, record="merged" if is_merge else None, edits_removed=True), always=True)


def _values(fields: Fields, found: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
    return in_threads(lambda each: fields.read(fields.pages[each[0]], names).take(each[1]), _by_page(found))


def _paths(fields: Fields, found: np.ndarray) -> dict[tuple[str, str], None]:
    """Return the distinct sources and paths of some samples, in order."""
    tables = _values(fields, found, ["source", "path"])
    return dict.fromkeys(row for table in tables for row in zip(*table.to_pydict().values(), strict=True))


def _other_skips(cache: Cache, paths: Iterable[tuple[str, str]]) -> list[Skip]:
    """Return the skips without those of these files, which may have been too small for another resolution."""
    names = {name for source, path in paths for name in (path, f"{source}/{path}")}
    return [skip for skip in cache.skipped() if skip.path not in names or skip.lost]


def _concealed(cache: Cache, found: np.ndarray) -> StoredOptions:
    """Return the options without the strings in a stored --where that share text with one of these samples."""
    names = [name for name in cache.fields.names if name not in _NOT_ITS_OWN]

    @lru_cache(1)
    def texts() -> list[str]:
        columns = (column for table in _values(cache.fields, found, names) for column in table.columns)
        flat = (pc.list_flatten(column) if pa.types.is_list(column.type) else column for column in columns)
        values = (value for column in flat if column.type == pa.string() for value in column.unique().to_pylist())
        return [value.casefold() for value in values if value and len(value) >= _SHORTEST_QUOTE]

    def is_private(quoted: str) -> bool:
        plain = quoted.replace("''", "'").replace("\\", "").casefold()
        parts = [part for part in plain.strip("'$").split("%") if len(part) >= _SHORTEST_QUOTE]
        return any(text in plain or any(part in text for part in parts) for text in texts())

    return cache.snapshot.options.concealing(is_private)


def _holders(newest: Cache) -> dict[int, list[str]]:
    """Return the earlier snapshots that still have a removed sample, with their tags."""
    storage, removed, tags, holders = newest.storage, newest.removed, read_tags(newest.storage), {}
    # Snapshots share most of their pages, so each is read once.
    has_some: dict[CheckedFile, bool] = {page.base.file: False for page in newest.fields.manifest.all_pages}

    def holds(fields: Fields, page: Page) -> bool:
        if page.base.file not in has_some:
            keys, ids = fields.read(page, ["key", "id"]).columns
            keys = pc.if_else(pc.equal(keys, ""), "0" * 32, keys)  # as an absent sample's may be
            has_some[page.base.file] = bool(removed.has(from_hex(keys), from_hex(ids)).any())
        return has_some[page.base.file]

    for number in usable_numbers(storage) if len(removed) else ():
        if number >= newest.snapshot.number:
            break
        try:
            fields = Cache(storage, number).fields
            is_holder = any(holds(fields, page) for page in fields.manifest.all_pages)
        except MissingError:  # gc has just taken it
            continue
        except DamageError:
            is_holder = True
        if is_holder:
            holders[number] = [tag for tag, its in tags.items() if its == number]
    return holders


# Letting them back


def _undo(commit: Commit, request: _SampleFinder, dry_run: bool) -> RemoveSummary:
    cache = commit.cache
    try:
        entries = cache.removed.entries
    except DamageError:
        if not _is_always_true(request):
            raise
        entries, is_lifted = np.zeros(0, ENTRIES), np.zeros(0, bool)
    else:
        is_lifted = _lifted(cache, request, entries)
        if not is_lifted.any():
            raise LatentCacheError(
                f"That matches none of the {counted(len(entries), 'sample')} removed from {cache.storage.root}. Their "
                "fields go with `gc`, so give the very --where that removed them, their --ids, or --where true for all."
            )
    staying = entries[~is_lifted]
    staying["whole"][IdLookup(entries["id"][is_lifted]).find(staying["id"]) >= 0] = False
    summary = RemoveSummary(cache.snapshot.number, samples=len(cache), restored=int(is_lifted.sum()))
    if not dry_run:
        header = replace(cache.snapshot, removed=Removed(staying).write(cache.storage, commit.generation))
        carry = FieldSources() if header.fields else None
        change = Change(header, cache.shards, header.skipped, cache.column_tables, carry)
        summary.snapshot, summary.published = _publish(commit, change)
    return summary


def _lifted(cache: Cache, request: _SampleFinder, entries: np.ndarray) -> np.ndarray:
    """Tell which entries a request names: by their hashes, by its own text, or by a snapshot that still has them."""
    if request.condition is None:
        return request.names(entries["key"], entries["id"])
    if (is_same := entries["request"] == request.id).any():
        return is_same
    with suppress(UsageError):  # it names other fields
        return request.condition.mask(pa.table({name: to_hex(entries[name]) for name in ("key", "id")}))
    found = [np.zeros(0, _FOUND)]
    for number in np.intersect1d(entries["snapshot"], usable_numbers(cache.storage)).tolist():
        found.append(request.samples(Cache(cache.storage, number)))
    samples = np.concatenate(found)
    return IdLookup(_pairs(samples)).find(_pairs(entries)) >= 0


def _is_always_true(request: _SampleFinder) -> bool:
    return request.id == _SampleFinder("true", None).id


def _pairs(samples: np.ndarray) -> np.ndarray:
    return digest_rows(b"", samples["key"], samples["id"])
