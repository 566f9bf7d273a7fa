"""The next snapshot of an `encode`, put together from finished windows and from what stays of the base.

The change is made anew for each base, so an append goes on top of whatever other writers have published meanwhile.
"""

import logging
import os
import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latentcache.cache import Cache, Column, Shard, Skip, Snapshot, Subset, tables
from latentcache.cache.fields.store import Fields
from latentcache.cache.partitions import Partition, write_partitions
from latentcache.cache.writing import Change, Commit, FieldSources, conflict
from latentcache.errors import DamageError
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, IdLookup, digest
from latentcache.phrases import counted
from latentcache.pipeline import windows
from latentcache.pipeline.cache_rows import CacheRows
from latentcache.pipeline.column_writer import field_gaps
from latentcache.pipeline.guards import column_form, options_after_append, require_few_subsets
from latentcache.pipeline.inputs import Inputs, Recorded, Rows, StoredInputs, is_split, source_name
from latentcache.pipeline.row_writer import RowWriter, without_removed
from latentcache.pipeline.samples import ALSO_HELD_OUT
from latentcache.pipeline.source_list import SourceList, StartAgainError
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.windows import Archive
from latentcache.sources.names import join
from latentcache.storage.base import disk_errors

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

log = logging.getLogger(__name__)

_NO_IDS = np.zeros(0, ID)
_NO_POSITIONS = np.zeros(0, np.int64)


class Spool:
    """Values that wait in a temporary file, which no other process can open."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)

    def add(self, value: object) -> int:
        """Keep a value, and return its offset."""
        with disk_errors("write", tempfile.gettempdir()):
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        return offset

    def get(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)


class Shards(NamedTuple):
    """Some rows of a shard table, with their subsets and their columns."""

    subsets: Sequence[Subset]
    table: np.ndarray
    columns: Mapping[Column, np.ndarray]

    @classmethod
    def of(cls, cache: Cache, positions: np.ndarray) -> "Shards":
        return cls(cache.snapshot.subsets, cache.shards, cache.column_tables).take(positions)

    def take(self, positions: np.ndarray) -> "Shards":
        if np.array_equal(positions, np.arange(len(self.table))):  # a billion samples' tables take 250 MB
            return self
        columns = {column: table.take(positions) for column, table in self.columns.items()}
        return Shards(self.subsets, self.table.take(positions), columns)

    def as_cache(self, job: Job, header: Snapshot) -> Cache:
        """Return them as a snapshot, whose fields are read from the shards if they are asked for."""
        header = replace(header, subsets=tuple(self.subsets), columns=tuple(self.columns), fields=None)
        return Cache.unpublished(job.storage, header, self.table, self.columns)


@dataclass(eq=False)
class Finished:
    """A window whose shards are written."""

    shards: Shards
    skips: list[Skip]
    inputs: Inputs
    rows: "Callable[[int], ShardRows]"  # describes the shard at a position
    replaced: Rows  # the samples of `base` that these take the place of
    base: Cache | None
    held_out: np.ndarray  # the hashes of its files in the dataset's held-out splits
    kept_from_training: InitVar[np.ndarray]  # all those that it knew of
    partition: Partition | None = None
    is_released: bool = False  # `rows` no longer holds its catalogue
    adopted: np.ndarray = field(init=False)  # the names of its shards that `base` lists too
    kept_fingerprint: bytes = field(init=False)  # of `kept_from_training`

    def __post_init__(self, kept_from_training: np.ndarray) -> None:
        names = self.shards.table["name"]
        self.adopted = names[_among(names, self.base.shards["name"] if self.base else _NO_IDS)]
        self.kept_fingerprint = _fingerprint(kept_from_training)


class Draft:
    """What a run has finished and not yet published.

    A plain `encode` first replaces all of its base but the `unchanged` partitions. From then on it appends.
    """

    def __init__(self, job: Job, commit: Commit, sources: SourceList, summary: Summary) -> None:
        self._job, self._commit, self._sources, self._summary = job, commit, sources, summary
        self._first = commit.base  # what the run's options and columns were resolved against
        self._stored: StoredInputs | None = None
        self.replaces = not job.run.append
        self.unchanged: list[Recorded] = []
        self.passed_skips: list[Skip] = []  # those in archives that are not read
        self.finished: list[Finished] = []
        self.published: Change | None = None
        self._spool = Spool()
        self._carries: dict[bytes, FieldSources] = {}

    @property
    def stored(self) -> StoredInputs | None:
        """The inputs of the commit's base, which moves on with each publication."""
        base = self._commit.base
        if base is not None and (self._stored is None or self._stored.cache is not base):
            self._stored, self._carries = self._sources.stored_in(base), {}
        return self._stored

    def staying(self, replaced: Iterable[Rows] = ()) -> tuple[np.ndarray, Rows]:
        """Return the positions of the base's shards that keep any sample, and the samples that some of them lose."""
        base = self._commit.base
        if base is None or self.replaces:
            return np.concatenate([_NO_POSITIONS, *(each.positions for each in self.unchanged)]), {}
        lost: Rows = {}
        for rows in replaced:
            lost |= {position: chosen | lost.get(position, False) for position, chosen in rows.items()}
        is_kept = np.ones(len(base.shards), bool)
        is_kept[[position for position, chosen in lost.items() if chosen.all()]] = False
        return np.flatnonzero(is_kept), {position: chosen for position, chosen in lost.items() if is_kept[position]}

    def held_out_files(self, replaced: Rows) -> np.ndarray:
        """Return the hashes of the held-out files that the next snapshot has so far, less some of the base's."""
        found = [_NO_IDS, *(each.held_out for each in self.finished)]
        if stored := self.stored:
            found.append(stored.held_out_files(*self.staying([replaced, *(each.replaced for each in self.finished)])))
        return np.concatenate(found)

    def staying_table(self, replaced: Iterable[Rows]) -> np.ndarray:
        """Return the rows of the base's shard table that stay, each with the count of the samples that do."""
        base, (positions, lost) = self._commit.base, self.staying(replaced)
        table = base.shards.copy() if base else tables.shard_table([])
        table["count"][list(lost)] -= np.array([chosen.sum() for chosen in lost.values()], np.uint32)
        return table[positions]

    def names_outside(self, positions: np.ndarray = _NO_POSITIONS) -> np.ndarray:
        """Return the names of the base's other shards, and of their column shards."""
        base = self._commit.base
        every = [base.shards, *base.column_tables.values()] if base else []
        return np.concatenate([_NO_IDS, *(np.delete(table["name"], positions) for table in every)])

    def empty_shards(self) -> list[Shard]:
        """Return the embeddings of the empty caption, which all windows share."""
        return [column.empty for column in self._columns() if column.empty]

    def skips_of(self, archives: Sequence[Archive]) -> list[Skip]:
        """Return the base's skips in some archives."""
        stored, inputs = self.stored, Inputs()
        if stored is None or not archives:
            return []
        for archive in archives:
            inputs.archives[archive.naming].add(archive.name)
        return [skip for skip in stored.skips_of(inputs) if not skip.lost]

    @property
    def has_samples(self) -> bool:
        return any(len(each.shards.table) for each in self.finished)

    def may_lose_values(self, stale: np.ndarray) -> bool:
        """Tell whether samples with added values would go now, though a later window may hold them, renamed."""
        base = self._commit.base
        if base is None or not base.fields.added:
            return False
        adopted = np.concatenate([_NO_IDS, *(each.adopted for each in self.finished)])
        return not _among(base.shards["name"][stale], adopted).all()

    def release_last(self) -> None:
        """Move what the last window's fields need to a temporary file, so that its catalogue can go."""
        if not self.finished or self.finished[-1].is_released:
            return
        last = self.finished[-1]
        last.is_released = True
        is_new = ~_among(last.shards.table["name"], last.adopted)
        offsets = {position: self._spool.add(last.rows(position)) for position in np.flatnonzero(is_new).tolist()}
        read = partial(_read_rows, self._job, last.shards.table)
        last.rows = lambda position: self._spool.get(offsets[position]) if position in offsets else read(position)
        self._carries.clear()

    def fields_with(self, header: Snapshot, window: Finished) -> Fields:
        """Return the fields that a window's samples will have, by the positions of its own shards."""
        base, (positions, _) = self._commit.base, self.staying([window.replaced])
        parts = [*([Shards.of(base, positions)] if base else []), window.shards]
        change = self._change_of(header, _joined(parts, [], base), [], [window])
        fields = self._commit.fields_of(change).fields
        return fields.of_shards(IdLookup(change.shards["name"]).find(window.shards.table["name"]))

    def publish(self, header: Snapshot, tag: str | None) -> None:
        """Publish the finished windows. `header` is that of a cache which has only this run's sources."""
        commit, summary = self._commit, self._summary

        def attempt() -> tuple[Change, int, bool]:
            change, is_needed = self._change(header)
            change = without_removed(commit, change)
            if commit.base is None and self._job.removed_list:  # it is a reused cache's
                removed = self._job.removed.write(commit.storage, commit.generation)
                change = replace(change, header=replace(change.header, removed=removed), edits_removed=True)
            fields, dropped = commit.fields_of(change)
            number, is_new = commit.publish(change, tag, self._job.run.consent, always=is_needed)
            summary.fields_dropped += dropped
            if commit.base and fields is not commit.base.fields:
                summary.add_gaps(field_gaps(commit.storage.root, commit.base.fields, fields, summary.gaps), add=False)
            return change, number, is_new

        self.published, summary.snapshot, is_new = commit.retry(attempt)
        summary.published |= is_new
        for column in self.published.column_tables:
            unaware = (each.shards for each in self.finished if not _has_like(each.shards, column))
            if count := sum(int(shards.table["count"].sum()) for shards in unaware):
                log.warning(
                    "Another writer made the column %s meanwhile, so it lacks this run's %s. Run that command again.",
                    column.label,
                    counted(count, "sample"),
                )

    def go_on(self) -> None:
        """After publishing, begin the next snapshot on top of the newest."""
        self._commit.advance()
        self._first, self.replaces, self.finished = self._commit.base, False, []
        self._spool, self._carries = Spool(), {}

    # The change

    def _change(self, header: Snapshot) -> tuple[Change, bool]:
        """Return the change to today's base, and whether its partitions alone are worth a snapshot."""
        base, stored = self._commit.base, self.stored
        if base and not (self.replaces or self.finished):
            return Change(base.snapshot, base.shards, base.snapshot.skipped, base.column_tables), False
        header = self._header_on_base(header)
        positions, lost = self.staying(self._replaced())
        skips = self._kept_skips() + [skip for each in self.finished for skip in each.skips]
        parts = [each.shards for each in self.finished]
        dropped: dict[bytes, np.ndarray] = {}
        if base:
            parts.insert(0, Shards.of(base, positions))
            dropped = {base.shards["name"][position].tobytes(): chosen for position, chosen in lost.items()}
        for name, chosen, paths in self._copies_of_held_out(positions, lost):
            dropped[name] = chosen | dropped.get(name, False)
            skips += [Skip(path, ALSO_HELD_OUT) for path in paths]
        columns = self._columns()
        shards = _joined(parts, columns, base)
        if dropped:
            shards = _joined(self._without(header, shards, dropped), columns, base)

        partitions, file = self._partitions(), base.snapshot.partitions if base else None
        require_few_subsets(shards.subsets)
        is_same = base is not None and np.array_equal(shards.table["name"], base.shards["name"])
        is_changed = partitions != [each.partition for each in stored.partitions] if stored else True
        is_needed = bool(stored and stored.is_damaged)
        is_needed |= is_changed and int(shards.table["count"].sum()) > windows.SMALL_ROWS
        if is_needed or (is_changed and not is_same):
            file = write_partitions(self._commit.storage, self._commit.generation, partitions)
        return self._change_of(replace(header, partitions=file), shards, in_order(skips), self.finished), is_needed

    def _change_of(self, header: Snapshot, shards: Shards, skips: list[Skip], finished: Sequence[Finished]) -> Change:
        key = digest(shards.table["name"].tobytes())
        if key not in self._carries:  # a commit writes the fields of each only once
            names = (enumerate(each.shards.table["name"].tolist()) for each in finished)
            by_name = {name: (each, n) for each, own in zip(finished, names, strict=True) for n, name in own}

            def rows(position: int) -> "ShardRows":
                if found := by_name.get(shards.table["name"][position].tobytes()):
                    return found[0].rows(found[1])
                return _read_rows(self._job, shards.table, position)

            is_new = self._job.run.append and not any(each.replaced for each in finished)
            self._carries[key] = FieldSources(rows, renew=True, new_pictures=is_new)
        header = replace(header, subsets=tuple(shards.subsets))
        return Change(header, shards.table, skips, shards.columns, self._carries[key])

    def _header_on_base(self, header: Snapshot) -> Snapshot:
        base, first = self._commit.base, self._first
        if base is None:
            named = self._sources.to_json_on(None) if self._job.run.append else {}
            return replace(header, options=header.options.updated(**named))
        if self.replaces:
            if first is None or not np.array_equal(base.shards["name"], first.shards["name"]):
                raise conflict(self._commit.storage, "it changed the samples")
            return header
        options = options_after_append(base, first, header, self._sources)
        return replace(base.snapshot, options=options, encoded_with=header.encoded_with or base.snapshot.encoded_with)

    def _kept_skips(self) -> list[Skip]:
        """Return the base's skips that no finished window has replaced."""
        stored, inputs = self.stored, Inputs()
        if stored is None or self.replaces:
            return list(self.passed_skips)
        for each in self.finished:
            inputs.include(each.inputs)
        return stored.skips_of(inputs, others=True)

    def _replaced(self) -> list[Rows]:
        """Return the samples of today's base that the finished windows take the place of."""
        stored, inputs = self.stored, Inputs()
        if self.replaces or stored is None or all(each.base is stored.cache for each in self.finished):
            return [each.replaced for each in self.finished]
        for each in self.finished:
            inputs.include(each.inputs)
            if not _among(each.adopted, stored.cache.shards["name"]).all():
                raise StartAgainError.because(stored.cache, "it replaced shards that this run keeps")
        return [stored.find(inputs)]

    def _columns(self) -> list[Column]:
        """Return the next snapshot's columns. What another writer has added, changed or dropped stands."""
        base, first = self._commit.base, self._first
        now, before = (_by_name(cache.column_tables if cache else ()) for cache in (base, first))
        written = [each.shards.columns for each in self.finished if len(each.shards.table)]
        own = _by_name(written[-1]) if written else before
        columns = {}
        for name, column in (own | now).items():
            is_untouched = (name in now) == (name in before) and (name not in now or _alike(column, before[name]))
            if name in own and (is_untouched or (name in now and _alike(column, own[name]))):
                columns[name] = own[name]
            elif not is_untouched and name in now:
                columns[name] = column
        return list(columns.values())

    def _partitions(self) -> list[Partition]:
        """Return those of the base, less the archives that have been encoded again, and the new ones."""
        new = [each.partition for each in self.finished if each.partition]
        if self.replaces or self.stored is None:
            return sorted([each.partition for each in self.unchanged] + new, key=lambda each: each.archives)
        again = {
            (n.key_label, name) for each in self.finished for n, own in each.inputs.archives.items() for name in own
        }
        moved = {name.hex() for each in self.finished for name in each.adopted.tolist()}
        for partition in (each.partition for each in self.stored.partitions):
            rest = [(source, name, "") for source, name, _ in partition.archives if (source, name) not in again]
            if len(rest) == len(partition.archives):
                new.append(partition)
            elif rest:  # the others stay together, and the next run that is given them reads them again
                names = (name.hex() for name in partition.shard_names.tolist())
                new.append(replace(partition, archives=rest, shards="".join(n for n in names if n not in moved)))
        return sorted(new, key=lambda each: each.archives)

    def _copies_of_held_out(self, positions: np.ndarray, lost: Rows) -> Iterator[tuple[bytes, np.ndarray, list[str]]]:
        """Find the training samples whose files a later window, or another writer, has turned out to hold out.

        Yield the name of each shard that has any, which samples they are, and their paths.
        """
        stored, new = self.stored, np.concatenate([_NO_IDS, *(each.held_out for each in self.finished)])
        held_out = np.concatenate([new, stored.held_out_files(positions, lost)]) if stored else new
        labels = {source_name(naming): naming.labels[0] for naming in self._sources.on(self._commit.base)}
        lookup, fingerprint = IdLookup(held_out), _fingerprint(held_out)

        def copies(shards: Shards, position: int, chosen: np.ndarray, paths: list[str]) -> Iterator[tuple]:
            row = shards.table[position]
            label = labels.get(shards.subsets[row["subset"]].source, "")
            if chosen.any():
                yield row["name"].tobytes(), chosen, list({join(label, paths[n]) for n in np.flatnonzero(chosen)})

        for each in self.finished if len(held_out) else ():
            for position in _trained(each.shards) if each.kept_fingerprint != fingerprint else ():
                rows = each.rows(position)
                yield from copies(each.shards, position, lookup.find(rows.ids) >= 0, rows.paths)
        if stored and len(new):
            from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

            every = Shards(stored.cache.snapshot.subsets, stored.cache.shards, {})
            for position, table in stored.read(np.intersect1d(positions, _trained(every)), ["id", "path"]):
                chosen = (lookup.find(from_hex(table["id"])) >= 0) & ~lost.get(position, np.False_)
                yield from copies(every, position, chosen, table["path"].to_pylist() if chosen.any() else [])

    def _without(self, header: Snapshot, shards: Shards, dropped: Mapping[bytes, np.ndarray]) -> list[Shards]:
        """Write again the shards that lose some samples. Return them and the others."""
        touched = IdLookup(shards.table["name"]).find(np.frombuffer(b"".join(dropped), ID))
        others = shards.take(np.delete(np.arange(len(shards.table)), touched))
        has_rest = np.array([not chosen.all() for chosen in dropped.values()], bool)
        if not has_rest.any():
            return [others]
        kept = np.concatenate([~chosen for chosen in dropped.values() if not chosen.all()])
        cache = shards.take(touched[has_rest]).as_cache(self._job, header)
        with RowWriter(self._commit) as writer:
            change = writer.keep(CacheRows(cache, selection=np.packbits(kept, bitorder="little")))
        return [others, Shards(shards.subsets, change.shards, change.column_tables)]


def in_order(skips: Iterable[Skip]) -> list[Skip]:
    return sorted(skips, key=lambda skip: (skip.path, skip.reason))


def earlier_failures(cache: Cache | None) -> list[Skip]:
    """Return the skips that say which bytes failed to decode."""
    with suppress(DamageError):
        return [skip for skip in cache.skipped() if skip.content] if cache else []
    return []


def _joined(parts: Sequence[Shards], columns: Sequence[Column], base: Cache | None) -> Shards:
    """Return shards as one table, in the order of their tars or, if they are the base's, in its order."""
    used = [
        [part.subsets[number] for number in np.bincount(part.table["subset"]).nonzero()[0].tolist()] for part in parts
    ]
    named = _with_distinct_names([subset for own in reversed(used) for subset in own])
    subsets = sorted(dict.fromkeys(named.values()), key=lambda subset: subset.name)
    numbers, renumbered = {subset: number for number, subset in enumerate(subsets)}, []
    for part in parts:
        new = [numbers.get(named.get(subset, subset), 0) for subset in part.subsets]
        renumbered.append(np.array(new, np.uint32)[part.table["subset"]])
    table = np.concatenate([part.table for part in parts])
    table["subset"] = np.concatenate(renumbered)
    joined = Shards(
        subsets, table, {each: np.concatenate([_rows_of(each, part) for part in parts]) for each in columns}
    )
    if base and len(table) == len(base.shards):
        order = IdLookup(table["name"]).find(base.shards["name"])
        if (order >= 0).all():
            return joined.take(order)
    sides = (table["width"].astype(np.int64) << 40) | (table["height"].astype(np.int64) << 20) | table["frames"]
    _, firsts, bucket_of = np.unique(sides, return_index=True, return_inverse=True)
    folder_ranks = np.argsort(np.argsort([f"{tables.shard_of(row).folder}/" for row in table[firsts]]))
    return joined.take(np.lexsort((np.ascontiguousarray(table["name"]).view("S16"), folder_ranks[bucket_of])))


def _with_distinct_names(subsets: Sequence[Subset]) -> dict[Subset, Subset]:
    """Tell apart, by their repeats, the subsets to which several windows gave one name."""
    by_name = defaultdict[str, dict[Subset, None]](dict)
    for subset in subsets:
        by_name[subset.name].setdefault(subset)
    return {
        each: replace(each, name=f"{each.group}*{each.repeats}{name.removeprefix(each.group)}")
        if len({other.repeats for other in namesakes}) > 1
        else each
        for name, namesakes in by_name.items()
        for each in namesakes
    }


def _rows_of(column: Column, part: Shards) -> np.ndarray:
    """Return some shards' rows in a column's table. If they have no such column, all their samples lack a value."""
    for own, table in part.columns.items():
        if _alike(own, column):
            return table
    table = np.zeros(len(part.table), tables.COLUMN_SHARDS)
    table["count"] = table["lacking"] = part.table["count"]
    return table


def _has_like(shards: Shards, column: Column) -> bool:
    return any(_alike(own, column) for own in shards.columns)


def _by_name(columns: Iterable[Column]) -> dict[tuple[str, str | None], Column]:
    return {(column.name, column.of): column for column in columns}


def _alike(one: Column, other: Column) -> bool:
    return column_form(one) == column_form(other)


def _trained(shards: Shards) -> np.ndarray:
    return np.flatnonzero(~np.array(list(map(is_split, shards.subsets)), bool)[shards.table["subset"]])


def _among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    return IdLookup(others).find(ids) >= 0


def _fingerprint(ids: np.ndarray) -> bytes:
    """Return one hash for a set of them."""
    return digest(np.unique(np.ascontiguousarray(ids).view("S16")).tobytes())


def _read_rows(job: Job, table: np.ndarray, position: int) -> "ShardRows":
    from latentcache.cache.fields.writing import rows_in_shard  # it imports pyarrow

    return rows_in_shard(job.storage, tables.shard_of(table[position]))
