"""`merge`: from a call's arguments to one snapshot, or none."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Column, Skip, Snapshot, layout, tables
from latentcache.cache.fields.base import ShardRows, rows_in_shard
from latentcache.cache.fields.following import next_fields
from latentcache.cache.history import read_tag, write_tag
from latentcache.cache.writing import claim, open_for_writing, publish, require_generation
from latentcache.checks import Consent
from latentcache.errors import UsageError
from latentcache.ops.merging import record
from latentcache.ops.merging.agreement import (
    JoinedColumn,
    check_fields,
    joined_columns,
    share_classes,
    shared_header,
)
from latentcache.ops.merging.inputs import Caches, Input, leave_out_held_out, open_inputs, select
from latentcache.ops.merging.naming import merged_names
from latentcache.ops.merging.plan import MergePlan, plan_merge
from latentcache.ops.merging.summary import MergeSummary, summarise
from latentcache.ops.merging.writing import MergeWriter
from latentcache.progress import progress_bar
from latentcache.storage import Location, Storage, open_storage

_THREADS = 4  # each holds up to 32 MB of a shard
_LOST_BEFORE = "its stored copy was damaged before the merge; encode its own cache again"


class Tables(NamedTuple):
    shards: np.ndarray
    column_tables: dict[Column, np.ndarray]

    def are_those_of(self, cache: Cache) -> bool:
        ours, theirs = [self.shards, *self.column_tables.values()], [cache.shards, *cache.column_tables.values()]
        return list(self.column_tables) == list(cache.column_tables) and all(map(np.array_equal, ours, theirs))


def merge(
    caches: Caches,
    destination: Location,
    *,
    where: str | None = None,
    without: str | Sequence[str] = (),
    logvar: bool | None = None,
    tag: str | None = None,
    allow: str | Sequence[str] = (),
    force: bool = False,
    progress: bool = True,
) -> MergeSummary:
    """Join caches, or filter one, into another. It needs no source and no model, and the inputs stay as they are.

    Args:
        caches: Paths, addresses or open caches. A dict's keys label their subsets.
        destination: A new folder or address, or an earlier merge of these caches.
        where: Take only the samples for which this SQL expression is true.
        without: Added fields and columns to leave out.
        logvar: False keeps only the means. By default the log-variance stays if every input has it.
        tag: Name the snapshot, and keep it from gc.
        allow: The guards to pass: "replace", to leave out an earlier input; "changes", for edits since; and "tag".
        force: Pass one guard: the first that the run meets.
        progress: Show a progress bar.
    """
    if not isinstance(destination, str | os.PathLike):
        raise UsageError(f"The destination is a path or a URL, not {type(destination).__name__}.")
    if tag is not None:
        layout.tag_file(tag)  # refuses a bad name before the work
    storage, without = open_storage(destination), [without] if isinstance(without, str) else list(without or ())
    consent, inputs = Consent(("replace", "changes", "tag"), allow, force), open_inputs(caches, storage)
    generation, previous = open_for_writing(storage)
    if previous is not None:
        record.guard_destination(previous, inputs, consent)
    check_fields(inputs, without)
    columns = joined_columns(inputs, without)
    header = shared_header(inputs, columns, logvar)
    if classes := share_classes(inputs, previous.snapshot.classes if previous else []):
        header = replace(header, options=header.options.updated(classes=classes))
    if where is not None:
        select(inputs, where)
    held_out = leave_out_held_out(inputs)
    skips = _skips(inputs)

    plan = plan_merge(inputs, header)
    names = merged_names(plan, by_label=isinstance(caches, Mapping))
    described = record.describe_merge(inputs, generation + 1, where, without)
    header = replace(header, subsets=names.subsets, options=header.options.updated(**names.options, merged=described))
    claim(storage)
    writer = MergeWriter(storage, generation, previous, header)
    written = write_shards(writer, plan, names.numbers, columns, progress)

    is_same = previous is not None and record.is_same_merge(previous.snapshot, described)
    unchanged = previous if previous is not None and is_same and written.are_those_of(previous) else None
    number = generation + 1 if unchanged is None else unchanged.snapshot.number
    if tag and (tagged := read_tag(storage, tag)) not in (None, number):
        consent.require("tag", f"The tag {tag!r} already names snapshot {tagged}. The work is kept.")
    if unchanged is None:
        require_generation(storage, generation)
        header = with_fields(storage, generation, header, written.shards, plan, without)
        header = header if previous is None else replace(header, lineage=previous.snapshot.lineage)
        publish(storage, generation, header, written.shards, skips, written.column_tables)
    if tag:
        write_tag(storage, tag, number)
    return summarise(Cache(storage, number), unchanged is None, plan, writer.outcomes, held_out)


def write_shards(
    writer: MergeWriter, plan: MergePlan, subsets: list[int], columns: list[JoinedColumn], progress: bool
) -> Tables:
    """Write the planned shards and their column shards. `subsets` has the number of each shard's subset."""
    written, pool = [], ThreadPoolExecutor(_THREADS)
    try:
        with progress_bar("Writing", len(plan.shards), "shards", progress) as bar:
            for shard in pool.map(lambda planned: writer.write(planned, columns), plan.shards):
                written.append(shard)
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    rows = [
        tables.shard_row(each.shard, subset, planned.bucket)
        for each, subset, planned in zip(written, subsets, plan.shards, strict=True)
    ]
    column_tables = {
        replace(column.header, empty=writer.empty_caption(column)): np.array(
            [each.column_tables[position] for each in written], tables.COLUMN_SHARDS
        )
        for position, column in enumerate(columns)
    }
    return Tables(np.array(rows, tables.SHARDS), column_tables)


def with_fields(
    storage: Storage, generation: int, header: Snapshot, shards: np.ndarray, plan: MergePlan, without: Sequence[str]
) -> Snapshot:
    """Write the fields of these shards, and return the header that lists them."""
    first_rows = dict(zip(plan.inputs, accumulate((len(each.cache) for each in plan.inputs), initial=0), strict=False))

    def rows(position: int) -> ShardRows:
        planned = plan.shards[position]
        origins = first_rows[planned.input] + planned.origins()
        return rows_in_shard(storage, tables.shard_of(shards[position]))._replace(origins=origins)

    earlier = [each.cache.fields for each in plan.inputs]
    return replace(header, fields=next_fields(storage, generation, header, shards, earlier, rows, without=without).file)


def _skips(inputs: Sequence[Input]) -> list[Skip]:
    """A loss in an input is none of the destination's, whose `gc` would wait for it to be made good."""
    skips = (skip for each in inputs for skip in each.cache.skipped())
    reworded = (replace(skip, reason=_LOST_BEFORE) if skip.reason == tables.LOST else skip for skip in skips)
    return sorted(reworded, key=lambda skip: (skip.path, skip.reason))
