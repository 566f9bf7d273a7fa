"""Wanted rows that come from caches, for `merge`, `publish` and a repair: which shards they go into, and their tasks.

A whole shard stays if it is in the cache already, and is copied otherwise. All others are rewritten. The driver holds
no index: a task names its rows by their positions, and its shard is named after all that decides it, so that a later
run finds it again.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from latentcache.arrays import all_bits, bit_range, flip_bits, occurrences
from latentcache.cache import Cache, Column, Shard, Snapshot, layout, tables
from latentcache.cache.column import CAPTION
from latentcache.cache.index import shared_slots
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import find_damaged, read_rows, salvage_rows
from latentcache.cache.writing import Change, Commit, FieldSources, is_there
from latentcache.declarations import RunOptions
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, NO_ID, IdLookup, digest, digest_blocks, digest_rows, first_words
from latentcache.options import Options
from latentcache.pipeline.latents import UNDERSIZED
from latentcache.pipeline.loop import ShardWork, Wanted, complete
from latentcache.pipeline.plan import Target
from latentcache.pipeline.rewrite import (
    NO_ROW,
    CheckTask,
    CopiedRows,
    CopiedValues,
    CopyTask,
    JsonEdit,
    RecipeChange,
    RewriteTask,
    RowRun,
    ShardResult,
)
from latentcache.sizes import Bucket
from latentcache.storage import Storage
from latentcache.threads import in_threads

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

_READERS = 8
_BYTES_AT_ONCE = 1 << 20  # of a selection
_WRITERS = 4  # each holds up to 32 MB of a shard
_GENERATION_DIGITS, _NAME_DIGITS = 8, 32


@dataclass(eq=False)
class CacheRows:
    """The samples that are wanted of one cache."""

    cache: Cache
    label: str = ""
    selection: np.ndarray | None = None  # a bit for each sample, in stored order. None selects all
    edit: JsonEdit | None = None
    # The valid rows of its damaged tars. Another row costs its sample if it is a latent, or else only that value.
    valid: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def snapshot(self) -> Snapshot:
        return self.cache.snapshot

    @property
    def root(self) -> str:
        return self.cache.storage.root

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of samples before each shard, and then that of all."""
        return np.cumsum(np.r_[0, self.cache.shards["count"]], dtype=np.int64)

    def selected(self, position: int) -> range | np.ndarray:
        """Return the wanted rows of one shard."""
        start, stop = self.starts[position : position + 2].tolist()
        rows: range | np.ndarray = range(stop - start)
        if self.selection is not None:
            rows = np.flatnonzero(bit_range(self.selection, start, stop)).astype(np.uint32)
        valid = self.valid.get(self.cache.shard(position).tar)
        return rows if valid is None else np.intersect1d(rows, valid)

    def touched(self) -> np.ndarray:
        """Return the positions of the shards that lose a row, or that have damage in any column."""
        found = [np.zeros(0, np.int64)]
        if self.selection is not None:
            unfilled = np.flatnonzero(self.selection != 0xFF)
            for part in np.array_split(unfilled, len(unfilled) // _BYTES_AT_ONCE + 1):
                byte, bit = np.nonzero(np.unpackbits(~self.selection[part, None], axis=1, bitorder="little"))
                rows = part[byte] * 8 + bit
                found.append(np.unique(np.searchsorted(self.starts, rows[rows < self.starts[-1]], "right") - 1))
        damaged = IdLookup(np.array([bytes.fromhex(tar[-36:-4]) for tar in self.valid], ID))
        for table in (self.cache.shards, *self.cache.column_tables.values()) if self.valid else ():
            found.append(np.flatnonzero(damaged.find(table["name"]) >= 0))
        return np.unique(np.concatenate(found))

    def run(self, shard: Shard | None, rows: range | np.ndarray, keys: np.ndarray | None = None) -> RowRun:
        """Return these rows of one of its shards, with the damaged ones marked as lost."""
        if shard and shard.tar in self.valid:
            rows = np.where(np.isin(rows, self.valid[shard.tar]), rows, NO_ROW)
        return RowRun(shard, rows, keys)


def valid_rows(storage: Storage, shard: Shard) -> np.ndarray:
    """Read a damaged shard, and return the positions of the rows that are still valid."""
    rows, valid = salvage_rows(storage, shard)
    return np.delete(np.flatnonzero(valid), find_damaged(storage, shard, rows[valid]))


@dataclass(frozen=True)
class WantedColumn:
    """A column of the next snapshot, and where its values are stored."""

    header: Column  # its `empty` is still that of `first`
    first: CacheRows
    held: dict[CacheRows, Column]  # by the inputs that have it


# Which rows go into each shard


class ShardPart(NamedTuple):
    """Some rows of one of an input's shards."""

    position: int
    rows: range | np.ndarray
    keys: np.ndarray | None = None  # of those rows, if any is new

    def cut(self, start: int, stop: int) -> "ShardPart":
        return ShardPart(self.position, self.rows[start:stop], None if self.keys is None else self.keys[start:stop])


@dataclass(eq=False)
class PlannedShard:
    """A latent shard of the next snapshot. Its parts have one subset and one bucket."""

    input: CacheRows
    parts: list[ShardPart]

    @property
    def count(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def first(self) -> np.void:
        """The row of its first part in the input's shard table."""
        return self.input.cache.shards[self.parts[0].position]

    @property
    def bucket(self) -> Bucket:
        return tables.bucket_of(self.first)

    @property
    def is_whole(self) -> bool:
        """Whether it has just the samples and the keys of one of the input's shards."""
        return len(self.parts) == 1 and self.parts[0].keys is None and self.count == self.first["count"]

    def origins(self) -> np.ndarray:
        """Return each sample's position among the input's."""
        return np.concatenate([self.input.starts[part.position] + np.asarray(part.rows) for part in self.parts])


class RowPlan(NamedTuple):
    inputs: Sequence[CacheRows]
    shards: list[PlannedShard]
    rekeyed: dict[CacheRows, int]  # how many samples get a new key, for the inputs that have any


def plan_rows(commit: Commit, inputs: Sequence[CacheRows], header: Snapshot) -> RowPlan:
    """Share the wanted rows among shards, under distinct keys. It reads only indexes, and none for a lone input."""
    shards, keys = list[PlannedShard](), _KeyRegister()
    for number, each in enumerate(inputs):
        parts = [ShardPart(position, each.selected(position)) for position in range(len(each.cache.shards))]
        parts = [part for part in parts if len(part.rows)]
        if len(inputs) > 1:
            with explaining_removal(each.cache.storage, each.snapshot.number):
                parts = keys.with_distinct_keys(each, parts, number, is_last=each is inputs[-1])
        if each.root == commit.storage.root:  # a shard that loses no row must not be copied
            shards += [PlannedShard(each, [part]) for part in parts]
        else:
            shards += _pack(each, parts, Options.from_stored(header.options.only("shard_megabytes")).fullness)
    return RowPlan(inputs, shards, keys.changed)


def other_keys(each: CacheRows, number: int, keys: np.ndarray) -> np.ndarray:
    """Return the keys that samples of the input with this number get, if an earlier input has theirs."""
    return digest_rows(f"{each.snapshot.lineage}/{number}".encode(), keys)


class _KeyRegister:
    """Hands out keys that no earlier input has. It holds half of each key: a false match only renames a sample."""

    def __init__(self) -> None:
        self._taken = np.zeros(0, "<u8")
        self.changed: dict[CacheRows, int] = {}

    def with_distinct_keys(
        self, each: CacheRows, parts: list[ShardPart], number: int, is_last: bool
    ) -> list[ShardPart]:
        taken = [self._taken]

        def with_keys(part: ShardPart) -> tuple[ShardPart, int]:
            keys = read_rows(each.cache.storage, each.cache.shard(part.position))["key"][np.asarray(part.rows)]
            changed = self._make_distinct(keys, partial(other_keys, each, number))
            if not is_last:
                taken.append(first_words(keys))
            return part._replace(keys=keys) if changed else part, changed

        with ThreadPoolExecutor(_READERS) as pool:
            keyed = list(pool.map(with_keys, parts))
        if changed := sum(count for _, count in keyed):
            self.changed[each] = changed
        self._taken = np.concatenate(taken)
        self._taken.sort()
        return [part for part, _ in keyed]

    def _make_distinct(self, keys: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> int:
        """Change the keys that are taken, and count them."""
        clashing = np.flatnonzero(self._are_taken(keys))
        changed = len(clashing)
        while len(clashing):
            keys[clashing] = change(keys[clashing])
            clashing = clashing[self._are_taken(keys[clashing])]
        return changed

    def _are_taken(self, keys: np.ndarray) -> np.ndarray:
        return occurrences(first_words(keys), self._taken) > 0


def _pack(
    each: CacheRows, parts: Sequence[ShardPart], fullness: Callable[[float, int], float]
) -> Iterator[PlannedShard]:
    """Keep as a shard each part that is at least half full. Pack the rest of each subset and bucket evenly."""
    cache = each.cache
    sizes = cache.shards["size"] + sum(table["size"] for table in cache.column_tables.values())
    sample_bytes = (sizes / cache.shards["count"]).tolist()
    groups = cache.shards[["subset", *tables.BUCKET_FIELDS]].tolist()
    remainders: dict[object, list[ShardPart]] = defaultdict(list)

    def fill(part: ShardPart) -> float:
        return fullness(sample_bytes[part.position] * len(part.rows), len(part.rows))

    for part in parts:
        if fill(part) >= UNDERSIZED:
            yield PlannedShard(each, [part])
        else:
            remainders[groups[part.position]].append(part)
    for small in remainders.values():
        yield from (PlannedShard(each, run) for run in _even_runs(small, ceil(sum(map(fill, small)))))


def _even_runs(parts: list[ShardPart], count: int) -> Iterator[list[ShardPart]]:
    """Yield the same rows in `count` runs whose lengths differ by one at most."""
    total = sum(len(part.rows) for part in parts)
    lengths = iter(np.diff(np.arange(count + 1) * total // count).tolist())
    run, room = list[ShardPart](), next(lengths)
    for part in parts:
        while len(part.rows):
            taken = min(room, len(part.rows))
            run.append(part.cut(0, taken))
            part, room = part.cut(taken, len(part.rows)), room - taken
            if not room:
                yield run
                run, room = [], next(lengths, 0)


# Writing them


class RowWriter:
    """Takes a commit's rows from caches through the loop, one column after another."""

    def __init__(
        self, commit: Commit, progress: bool = False, executors: Executors | None = None, shares: bool = True
    ) -> None:
        """Write with a command's own executors, or else on this machine's cores.

        Unless it `shares`, every sample of a text column holds its own tensors, for readers that see one at a time.
        """
        self._shares = shares
        self._commit, self._storage, self._own = commit, commit.storage, ExitStack()
        commit.progress |= progress
        job = Job((), Options(), commit.storage, commit.generation, RunOptions(progress=progress))
        executors = executors or self._own.enter_context(Executors(ExecutorOptions.for_files()))
        self._named = _NamedShards(job, executors.serving(job), commit.base)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._own.__exit__(*error)

    @property
    def outcomes(self) -> dict[Shard, str]:
        """For each shard that was not the cache's own: "copied", "packed" or "present"."""
        return self._named.outcomes

    def keep(self, rows: CacheRows) -> Change:
        """Return the change that leaves the cache with only these of its own rows."""
        header = rows.snapshot
        change, planned = self.cut_shards(rows)

        def described(position: int) -> "ShardRows":
            from latentcache.cache.fields.writing import rows_in_shard  # it imports pyarrow

            found = rows_in_shard(self._storage, tables.shard_of(change.shards[position]))
            return found._replace(origins=planned[position].origins()) if position in planned else found

        return replace(change, carry=FieldSources(described, [rows.cache.fields]) if header.fields else None)

    def split(self, cache: Cache, lengths: Mapping[int, Sequence[int]]) -> Change:
        """Return the change that cuts the shards at some positions into runs of these lengths, in the same order."""
        rows, header, planned = CacheRows(cache), cache.snapshot, []
        for position, count in enumerate(cache.shards["count"].tolist()):
            ends = pairwise(accumulate(lengths.get(position, [count]), initial=0))
            planned += [PlannedShard(rows, [ShardPart(position, range(*each))]) for each in ends]
        columns = [WantedColumn(column, rows, {rows: column}) for column in header.columns]
        change = self.write(RowPlan([rows], planned, {}), header, columns)
        return replace(change, skips=header.skipped, carry=change.carry if header.fields else None)

    def cut_shards(self, rows: CacheRows) -> tuple[Change, dict[int, PlannedShard]]:
        """Rewrite the shards that lose a row or have damage. Return the change, and those shards by their positions."""
        cache, header, touched = rows.cache, rows.snapshot, rows.touched()
        parts = [ShardPart(position, rows.selected(position)) for position in touched.tolist()]
        plan = RowPlan([rows], [PlannedShard(rows, [part]) for part in parts if len(part.rows)], {})
        cut = self.write(plan, header, [WantedColumn(column, rows, {rows: column}) for column in header.columns])
        rewritten = np.array([part.position for part in parts if len(part.rows)], np.int64)
        emptied = np.setdiff1d(touched, rewritten)

        def spliced(table: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
            table = table.copy()
            table[rewritten] = new_rows
            return np.delete(table, emptied)

        pairs = zip(cache.column_tables.values(), cut.column_tables.items(), strict=True)
        column_tables = {column: spliced(table, new_rows) for table, (column, new_rows) in pairs}
        positions = (rewritten - np.searchsorted(emptied, rewritten)).tolist()
        change = Change(header, spliced(cache.shards, cut.shards), header.skipped, column_tables)
        return change, dict(zip(positions, plan.shards, strict=True))

    def write(
        self,
        plan: RowPlan,
        header: Snapshot,
        columns: Sequence[WantedColumn],
        subsets: Sequence[int] | None = None,
        without: Collection[str] = (),
        keep_absent: bool = True,
    ) -> Change:
        """Write the planned shards and their columns, and return the change that lists them and skips nothing.

        `subsets` has the number of each shard's subset, if that is not the one that it had. `without` names the added
        fields to leave behind, and `keep_absent` is as in `FieldSources`.
        """
        with ExitStack() as explanations:
            for each in plan.inputs:
                explanations.enter_context(explaining_removal(each.cache.storage, each.snapshot.number))
            latents = self._named.complete([self._latents(planned, header) for planned in plan.shards])
            column_tables = dict(self._write_column(column, plan, latents) for column in columns)
        subsets = subsets or [int(planned.first["subset"]) for planned in plan.shards]
        buckets = [planned.bucket for planned in plan.shards]
        shards = tables.shard_table(list(map(tables.shard_row, latents, subsets, buckets)))
        carry = replace(self._field_sources(plan, latents), without=without, keep_absent=keep_absent)
        return Change(header, shards, [], column_tables, carry)

    def write_valid(self, shard: Shard, recipe: bytes, rows: np.ndarray) -> Shard | None:
        """Write these rows of one of the cache's damaged shards, and return the new shard, if there are any."""
        if not len(rows):
            return None
        runs = [RowRun(shard, rows)]
        wanted = self._rewritten(shard.folder, recipe, CopiedRows(self._storage, runs), _describe(runs))
        return self._named.complete([wanted])[0]

    def _latents(self, planned: PlannedShard, header: Snapshot) -> "Shard | _NamedShard":
        each, cache, recipe = planned.input, planned.input.cache, header.recipe_id
        first, change = cache.shard(planned.parts[0].position), None
        if each.snapshot.recipe_id != recipe:
            frames = planned.bucket.frames
            change = RecipeChange(each.snapshot.recipe_id, recipe, not header.recipe.get("logvar"), frames)
        if planned.is_whole and first.tar not in each.valid and not (change or each.edit):
            return self._whole(cache.storage, first, recipe)
        runs = [RowRun(cache.shard(part.position), part.rows, part.keys) for part in planned.parts]
        description = _describe(runs) + (each.edit.id if each.edit else b"")
        return self._rewritten(first.folder, recipe, CopiedRows(cache.storage, runs, change, each.edit), description)

    def _write_column(self, column: WantedColumn, plan: RowPlan, latents: list[Shard]) -> tuple[Column, np.ndarray]:
        """Write a column's shards, and return its header and its table."""
        wanted = [self._values(column, *pair) for pair in zip(plan.shards, latents, strict=True)]
        written = iter(self._named.complete(list(filter(None, wanted))))
        rows = []
        for planned, has_values in zip(plan.shards, wanted, strict=True):
            shard = next(written) if has_values else None
            rows.append(tables.column_shard_row(shard, planned.count, self._lacking(column, planned, shard)))
        return replace(column.header, empty=self._write_empty(column)), np.array(rows, tables.COLUMN_SHARDS)

    def _values(self, wanted: WantedColumn, planned: PlannedShard, latents: Shard) -> "Shard | _NamedShard | None":
        each, cache, column = planned.input, planned.input.cache, wanted.held.get(planned.input)
        if column is None:
            return None
        runs = [each.run(cache.column_shard(part.position, column), part.rows, part.keys) for part in planned.parts]
        shards = [run.shard for run in runs if run.shard]
        if not shards:
            return None
        recipe = wanted.header.recipe_id
        is_copy = planned.is_whole and shards[0].tar not in each.valid and column.recipe_id == recipe
        if is_copy and (self._shares or not column.of or not shared_slots(read_rows(cache.storage, shards[0])).any()):
            return self._whole(cache.storage, shards[0], recipe)
        slots, text_recipe = max(shard.tensor_count for shard in shards), None if column.recipe_id == recipe else recipe
        rows = CopiedValues(cache.storage, runs, self._storage, latents, slots, text_recipe)
        keys = b"".join(cache.shard(part.position).hash for part in planned.parts)  # of the rows without a shard
        return self._rewritten(column.folder, recipe, rows, keys + _describe(runs) + b"apart" * (not self._shares))

    def _write_empty(self, column: WantedColumn) -> Shard | None:
        """Write a text column's embedding of the empty caption."""
        empty, recipe, storage = column.header.empty, column.header.recipe_id, column.first.cache.storage
        if empty is None:
            return None
        if empty.tar in column.first.valid:
            return self.write_valid(empty, recipe, column.first.valid[empty.tar])
        return self._named.complete([self._whole(storage, empty, recipe)])[0]

    def _lacking(self, wanted: WantedColumn, planned: PlannedShard, written: Shard | None) -> int:
        """Count the samples of a shard that are owed a value. One with nothing to embed is not."""
        each, column = planned.input, wanted.held.get(planned.input)
        if column is None:
            is_owed = wanted.header.of in (None, CAPTION) or wanted.header.of in each.cache.fields.names
            return planned.count if is_owed else 0
        counts = [len(part.rows) for part in planned.parts]
        lacked = each.cache.column_tables[column]["lacking"][[part.position for part in planned.parts]]
        lost = [_lost_values(each, each.cache.column_shard(part.position, column), part) for part in planned.parts]
        lacking = np.minimum(lacked.astype(int) + lost, counts)
        if written and lacking.any() and (any(lost) or not planned.is_whole):  # those that lacked one may have gone
            incomplete = (read_rows(self._storage, written)["tensor_ids"] == NO_ID).any(axis=1)
            lacking = np.minimum(lacking, np.add.reduceat(incomplete.astype(int), np.cumsum(counts) - counts))
        return int(lacking.sum())

    def _field_sources(self, plan: RowPlan, latents: list[Shard]) -> FieldSources:
        counts = [len(each.cache) for each in plan.inputs]
        first_rows = dict(zip(plan.inputs, np.cumsum([0, *counts[:-1]]).tolist(), strict=True))

        def rows(position: int) -> "ShardRows":
            from latentcache.cache.fields.writing import rows_in_shard  # it imports pyarrow

            planned = plan.shards[position]
            origins = first_rows[planned.input] + planned.origins()
            return rows_in_shard(self._storage, latents[position])._replace(origins=origins)

        return FieldSources(rows, [each.cache.fields for each in plan.inputs])

    def _whole(self, source: Storage, shard: Shard, recipe: bytes) -> "Shard | _NamedShard":
        if source.root == self._storage.root:
            return shard
        target = Target(shard.folder, recipe, name=self._name(shard.hash + bytes([shard.version])))
        return _NamedShard(CopyTask(target, source, shard), source, shard.size)

    def _rewritten(
        self, folder: str, recipe: bytes, rows: CopiedRows | CopiedValues, description: bytes
    ) -> "_NamedShard":
        """Return the shard of these rows. `description` stands for all that decides it, besides its recipe."""
        sources = [(run.shard, len(run.rows)) for run in rows.runs if run.shard]
        if rows.storage.root == self._storage.root:  # or it could be named like the damaged shard that it replaces
            description += "".join(shard.name for shard, _ in sources).encode()
        target = Target(folder, recipe, name=self._name(recipe + description), shares=self._shares)
        size = sum(shard.size * count // shard.count for shard, count in sources)
        return _NamedShard(RewriteTask(target, rows), rows.storage, size)

    def _name(self, description: bytes) -> str:
        return f"{self._commit.generation:0{_GENERATION_DIGITS}x}{digest(description).hex()}"[:_NAME_DIGITS]


def _describe(runs: Sequence[RowRun]) -> bytes:
    """Hash each run's shard, rows and new keys."""
    hashes = []
    for shard, rows, keys in runs:
        positions = digest(np.asarray(rows).astype("<u4").tobytes())
        hashes.append(digest_blocks([shard.hash if shard else b"", positions, b"" if keys is None else keys.tobytes()]))
    return b"".join(hashes)


def _lost_values(each: CacheRows, shard: Shard | None, part: ShardPart) -> int:
    """Count the damaged rows of a column shard, but for those that are known to have had no value."""
    if shard is None or shard.tar not in each.valid:
        return 0
    rows, valid = salvage_rows(each.cache.storage, shard)
    had_none = np.flatnonzero(valid & (rows["tensor_ids"] == NO_ID).all(axis=1))
    return len(np.setdiff1d(part.rows, np.union1d(each.valid[shard.tar], had_none)))


def without_removed(commit: Commit, change: Change) -> Change:
    """Take out of a change's new shards the samples that its base keeps out, as it may have begun to meanwhile."""
    base = commit.base
    if base is None or base.snapshot.removed == commit.removed_at_start:
        return change
    pending = copy.copy(base)
    vars(pending).pop("fields", None)
    pending.snapshot = replace(change.header, columns=tuple(change.column_tables))
    pending.shards, pending.column_tables = change.shards, dict(change.column_tables)
    rows = CacheRows(pending)
    rows.selection = selection = all_bits(len(pending))
    new = np.flatnonzero(IdLookup(base.shards["name"]).find(change.shards["name"]) < 0).tolist()
    indexes = in_threads(lambda position: read_rows(commit.storage, pending.shard(position)), new, _READERS)
    for position, index in zip(new, indexes, strict=True):
        flip_bits(selection, rows.starts[position] + np.flatnonzero(base.removed.has(index["key"], index["content"])))
    if not len(rows.touched()):
        return change
    with RowWriter(commit) as writer:
        cut, _ = writer.cut_shards(rows)
    carry = change.carry and replace(change.carry, rows=None)
    return replace(change, shards=cut.shards, column_tables=cut.column_tables, carry=carry)


# The loop's steps


class _NamedShard(NamedTuple):
    """A shard that a task would write, unless the cache has it."""

    task: CopyTask | RewriteTask
    source: Storage
    size: int  # about

    @property
    def content(self) -> str:
        return _content(str(self.task.target.name))


class _NamedShards(Wanted):
    """Plans shards by their names. Each is listed already, or was left by an interrupted run, or is to be written."""

    def __init__(self, job: Job, executors: Executors, base: Cache | None) -> None:
        self._job, self._executors, self._storage = job, executors, job.storage
        self._base = base
        self._sizes: dict[str, int] = {}  # of the cache's files
        # These go by content:
        self._valid: dict[str, Shard] = {}  # those that are listed, and those that this run writes or checks
        self._unfinished: dict[str, _NamedShard] = {}
        self._checked: set[str] = set()
        self._written: dict[str, str] = {}  # how
        self.outcomes: dict[Shard, str] = {}

    def complete(self, wanted: Sequence[Shard | _NamedShard]) -> list[Shard]:
        """Return these shards as they are stored, once they all are."""
        self._unfinished = {each.content: each for each in wanted if isinstance(each, _NamedShard)}
        if contents := list(self._unfinished):
            self._valid = dict(self._listed(contents)) | self._valid
            self.replan()
            complete(self, self._job, self._executors)
        self.outcomes |= {self._valid[content]: self._written.get(content, "present") for content in contents}
        return [self._valid[each.content] if isinstance(each, _NamedShard) else each for each in wanted]

    def _listed(self, contents: list[str]) -> Iterator[tuple[str, Shard]]:
        """Yield the base's shards and column shards that have these contents."""
        if (base := self._base) is None:
            return
        sought = IdLookup(np.array([bytes.fromhex(content.rjust(_NAME_DIGITS, "0")) for content in contents], ID))
        for column, table in [(None, base.shards), *base.column_tables.items()]:
            names = table["name"].copy()
            names.view("<u4")[::4] = 0  # the generation
            found = np.flatnonzero(sought.find(names) >= 0).tolist()
            shards = (
                [*(base.column_shard(at, column) for at in found), column.empty] if column else map(base.shard, found)
            )
            yield from ((_content(shard.name), shard) for shard in shards if shard)

    def replan(self) -> object:
        folders = {each.task.target.folder.partition("/")[0] for each in self._unfinished.values()}
        self._sizes = {file.name: file.size for folder in folders for file in self._storage.entries(folder)}
        self._sizes |= dict.fromkeys(layout.quarantine_files(self._storage), 0)
        for content in self._unfinished.keys() & self._valid.keys():
            if is_there(self._valid[content], self._sizes):
                del self._unfinished[content]
        return len(self._unfinished), len(self._checked)

    def shard_work(self) -> ShardWork:
        tasks, rewritten = list[CheckTask | CopyTask | RewriteTask](), []
        for content, (task, _, size) in self._unfinished.items():
            folder, name = task.target.folder, str(task.target.name)
            if f"{folder}/{name}.idx" in self._sizes and content not in self._checked:  # an interrupted run's
                self._checked.add(content)
                tasks.append(CheckTask(folder, name))
                continue
            tasks.append(task)
            self._written[content] = "copied" if isinstance(task, CopyTask) else "packed"
            if isinstance(task, RewriteTask):
                rewritten.append(size)
        if any(each.source.in_memory for each in self._unfinished.values()):
            rewritten = []  # no other process could read them
        return ShardWork(tasks, len(tasks), len(rewritten), sum(rewritten), _WRITERS)

    def record(self, results: list[ShardResult]) -> None:
        self._valid |= {_content(result.shard.name): result.shard for result in results if result.shard}


def _content(name: str) -> str:
    """Return the part of a shard's name that is the same in every generation."""
    return name[_GENERATION_DIGITS:]
