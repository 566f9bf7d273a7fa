"""Write the shards that hold wanted rows of caches.

A whole shard stays if it is in the cache already, and is copied otherwise. All others are rewritten. The driver holds
no index: a task names its rows by their positions, and its shard is named after all that decides it, so that a later
run finds it again.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from latentcache.arrays import all_bits, flip_bits
from latentcache.cache import Cache, Column, Shard, Snapshot, layout, tables
from latentcache.cache.column import CAPTION
from latentcache.cache.index import shared_slots
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import read_rows, salvage_rows
from latentcache.cache.writing import Change, Commit, FieldSources, is_there
from latentcache.declarations import RunOptions
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, NO_ID, IdLookup, digest, digest_blocks
from latentcache.options import Options
from latentcache.pipeline.cache_rows import CacheRows, PlannedShard, RowPlan, ShardPart, WantedColumn
from latentcache.pipeline.loop import ShardWork, Wanted, complete
from latentcache.pipeline.plan import Target
from latentcache.pipeline.rewrite import (
    CheckTask,
    CopiedRows,
    CopiedValues,
    CopyTask,
    RecipeChange,
    RewriteTask,
    RowRun,
    ShardResult,
)
from latentcache.storage import Storage
from latentcache.threads import in_threads

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

_READERS = 8
_WRITERS = 4  # each holds up to 32 MB of a shard
_GENERATION_DIGITS, _NAME_DIGITS = 8, 32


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
