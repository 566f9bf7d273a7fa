"""`merge`: join caches, or filter one, into another. It says which rows are wanted, and the commit loop writes them."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from latentcache.arrays import all_bits, flip_bits
from latentcache.cache import Cache, Column, Shard, Skip, layout
from latentcache.cache.cache import holds_out, leaks
from latentcache.cache.column import CAPTION, FEATURE
from latentcache.cache.removed import ENTRIES, OF_AN_INPUT, Removed
from latentcache.cache.stored_options import MergeRecord
from latentcache.cache.writing import Commit, Committed, claim
from latentcache.checks import Consent, as_builtin, boolean
from latentcache.declarations import REMEMBERED
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.hashing import ID, IdLookup
from latentcache.ops.merge_header import check_fields, joined_columns, merged_names, share_classes, shared_header
from latentcache.options import same_json
from latentcache.phrases import counted
from latentcache.pipeline.cache_rows import CacheRows, RowPlan, other_keys, plan_rows
from latentcache.pipeline.row_writer import RowWriter
from latentcache.sources.open import name_locations
from latentcache.storage import Location, Storage, open_storage

log = logging.getLogger(__name__)

OneCache = Location | Cache
Caches = OneCache | Sequence[OneCache] | Mapping[str, OneCache]

_LOST_BEFORE = "its stored copy was damaged before the merge; encode its own cache again"
# Inputs may differ in these, and one `encode` of all their sources still gives the same samples.
_HARMLESS = ("model", "checkpoint", "vae", "logvar", "text_embeddings", "text_encoder", "max_tokens", "shard_megabytes")


@dataclass
class MergeSummary:
    """The result of `merge`."""

    snapshot: int
    published: bool  # False if the destination held this very merge already
    samples: int
    left_out: int  # by `where`
    rekeyed: int  # samples whose key an earlier input has
    means_only: int  # samples that left their log-variance behind
    subsets: dict[str, int]
    buckets: dict[str, int]
    shards_copied: int  # these three count column shards too
    shards_packed: int
    shards_present: int
    bytes_written: int
    lacking: dict[str, int]  # samples without a value, by column or added field
    held_out: int  # training samples that were left out, since an input holds out the same file
    relabelled: list[str]  # the inputs whose classes got other numbers
    removed: int = 0  # samples that were left out, since `remove` took them out of the destination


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
    **workers: Any,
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
        workers: `executor`, `device`, `devices`, `threads` and `worker_timeout`, as for `encode`.
    """
    if not isinstance(destination, str | os.PathLike):
        raise UsageError(f"The destination is a path or a URL, not {type(destination).__name__}.")
    tag, logvar = as_builtin(tag), None if logvar is None else boolean("logvar", logvar)
    if tag is not None:
        layout.tag_file(tag)  # refuses a bad name before the work
    storage = open_storage(destination)
    without = [without] if isinstance(without, str) else list(without or ())
    consent = Consent(("replace", "changes", "tag"), allow, force)
    return launch(
        ExecutorOptions.for_files(**workers),
        lambda executors: _merge(caches, storage, _Choices(where, without, logvar, tag, consent, progress), executors),
    )


class _Choices(NamedTuple):
    where: str | None
    without: list[str]
    logvar: bool | None
    tag: str | None
    consent: Consent
    progress: bool


def _merge(caches: Caches, storage: Storage, choices: _Choices, executors: Executors) -> MergeSummary:
    where, without, logvar, tag, consent, progress = choices
    inputs = open_inputs(caches, storage)
    commit = Commit.open(storage)
    earlier = None if commit.base is None else commit.base.snapshot
    if commit.base is not None:
        _guard_destination(commit.base, inputs, consent)

    check_fields(inputs, without)
    columns = joined_columns(inputs, without)
    header = shared_header(inputs, columns, logvar)
    if classes := share_classes(inputs, earlier.classes if earlier else [], without):
        header = replace(header, options=header.options.updated(classes=classes))
    if where is not None:
        _select(inputs, where)
    held_out = _leave_out_held_out(inputs)
    listed = np.zeros(0, ENTRIES) if commit.base is None else commit.base.removed.entries
    own = listed[listed["snapshot"] != OF_AN_INPUT]
    removed = _leave_out_removed(inputs, Removed(own))
    kept_out = np.concatenate([own, _removed_from(inputs)])
    skips = _skips(inputs)

    plan = plan_rows(commit, inputs, header)
    names = merged_names(plan, by_label=isinstance(caches, Mapping))
    options = header.options.updated(**names.options, merged=_record(inputs, where, without))
    header = replace(header, subsets=names.subsets, options=options, lineage=(earlier or header).lineage)
    claim(storage)
    with RowWriter(commit, progress, executors) as writer:
        change = writer.write(plan, header, columns, names.numbers, without=without, keep_absent=where is None)
    if not np.array_equal(np.sort(kept_out), np.sort(listed)):
        options = change.header.options.concealed_like(earlier.options) if earlier else change.header.options
        header = replace(change.header, options=options, removed=Removed(kept_out).write(storage, commit.generation))
        change = replace(change, header=header, edits_removed=True)
    committed = commit.publish(replace(change, skips=skips, record="merged"), tag, consent)
    return _summarise(storage, committed, plan, writer.outcomes, held_out, removed)


# The inputs


def open_inputs(caches: Caches, destination: Storage) -> list[CacheRows]:
    """Open the caches to take rows from. Those of a list are labelled by their folders, and a dict's by its keys."""
    several = caches.values() if isinstance(caches, Mapping) else caches
    opened = [_open(cache) for cache in _as_list(several)]
    if not opened:
        raise UsageError("Give at least one cache to merge, and then the destination.")
    locations = [_real_location(cache.storage) for cache in opened]
    if _real_location(destination) in locations:
        raise UsageError(f"{destination.root} is both an input and the destination. Give a new folder.")
    if twice := next((location for location in locations if locations.count(location) > 1), None):
        raise UsageError(f"{twice} is given twice. To show its samples more often, give the stream `repeats`.")
    if isinstance(caches, Mapping):
        labels = list(caches)
        if not all(isinstance(label, str) and label and label.isprintable() for label in labels):
            raise UsageError(f"A cache's label is printable text, which one of {labels!r:.200} is not.")
    else:
        labels = [naming.key_label for naming in name_locations([cache.storage.root for cache in opened])]
    return list(map(CacheRows, opened, labels))


def _as_list(caches: object) -> list[object]:
    if isinstance(caches, str | os.PathLike | Cache):
        return [caches]
    try:
        return list(caches)  # type: ignore[call-overload]
    except TypeError:
        return [caches]


def _open(cache: object) -> Cache:
    if isinstance(cache, Cache):
        return cache
    if not isinstance(cache, str | os.PathLike):
        raise UsageError(f"A cache is a path, a URL or what lc.open returns, not {type(cache).__name__}.")
    return Cache(cache)


def _real_location(storage: Storage) -> str:
    return storage.root if storage.remote else os.path.realpath(storage.root)


def _select(inputs: Sequence[CacheRows], where: str) -> None:
    """Select the samples that meet a condition. A field that only the other inputs have is NULL."""
    from latentcache.cache.fields import sql

    if any(each.edit for each in inputs) and sql.Condition(where).uses("label"):
        raise UsageError("This merge numbers some classes anew, so `label` is ambiguous. Filter by `class_name`.")
    for each in inputs:
        beside = [other.cache.fields for other in inputs if other is not each]
        each.selection = sql.select(each.cache.fields, where, beside)
    if not any(np.any(each.selection) for each in inputs):
        raise LatentCacheError(f"No sample meets --where {where!r}. `latentcache query` shows what the fields hold.")


def _leave_out_held_out(inputs: Sequence[CacheRows]) -> int:
    """Deselect the training samples whose files any input holds out, and return their number."""
    holders, count = [each.cache for each in inputs if holds_out(each.cache)], 0
    if not holders:
        return 0
    for each in inputs:
        selected = each.selection
        if selected is None:
            selected = all_bits(len(each.cache))
        leaking = leaks(each.cache, holders)
        count += int(np.unpackbits(selected & leaking).sum())
        each.selection = selected & ~leaking
    return count


def _leave_out_removed(inputs: Sequence[CacheRows], removed: Removed) -> int:
    """Deselect the samples that the destination keeps out, and return their number."""
    from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

    count = 0
    for number, each in enumerate(inputs if len(removed) else ()):
        fields = each.cache.fields
        selection = each.selection = all_bits(len(fields)) if each.selection is None else each.selection
        for page, (_, table) in zip(fields.pages, fields.by_page(["key", "id"]), strict=True):
            keys, ids = map(from_hex, table.columns)
            is_out = removed.has(keys, ids)
            if number:  # it may have had another key in the merge
                is_out |= removed.has(other_keys(each, number, keys), ids)
            rows = fields.rows_of(page)[is_out]
            rows = rows[selection[rows >> 3] >> (rows & 7) & 1 > 0]
            flip_bits(selection, rows)
            count += len(rows)
    if count and not any(np.any(each.selection) for each in inputs):
        raise LatentCacheError("Every sample has been removed from the destination. `remove --undo` lets them back.")
    return count


def _removed_from(inputs: Sequence[CacheRows]) -> np.ndarray:
    """Return the inputs' entries of removed samples, except any that one has: those may have gone as duplicates."""
    from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

    removed = Removed(np.concatenate([each.cache.removed.entries for each in inputs]))
    present = [np.zeros(0, ID)]
    for each in inputs if len(removed) and len(inputs) > 1 else ():
        for _, table in each.cache.fields.by_page(["key", "id"]):
            keys, ids = map(from_hex, table.columns)
            present.append(ids[removed.has(keys, ids)])
    entries = removed.entries[IdLookup(np.concatenate(present)).find(removed.entries["id"]) < 0]
    entries["snapshot"] = OF_AN_INPUT
    return entries


def _skips(inputs: Sequence[CacheRows]) -> list[Skip]:
    """List the inputs' skips. A loss in one is none of the destination's, whose `gc` would wait for its repair."""
    skips = (skip for each in inputs for skip in each.cache.skipped())
    reworded = (replace(skip, reason=_LOST_BEFORE, lost=False) if skip.lost else skip for skip in skips)
    return sorted(reworded, key=lambda skip: (skip.path, skip.reason))


# What the destination remembers


def _record(inputs: Sequence[CacheRows], where: str | None, without: Sequence[str]) -> MergeRecord:
    """Return the record of this merge. The commit gives it its snapshot's number."""
    earlier = [record for each in inputs if (record := each.snapshot.options.merged)]
    first, *others = (each.snapshot.options for each in inputs)
    unlike = {
        REMEMBERED[name].flag if name in REMEMBERED else "their fitted buckets"
        for name in (*REMEMBERED, "bucket_lists")
        if name not in _HARMLESS and not all(same_json(first.get(name), other.get(name)) for other in others)
    }
    return {
        "snapshot": 0,
        "caches": [
            {"label": each.label, "lineage": each.snapshot.lineage, "checksum": each.snapshot.checksum}
            for each in inputs
        ],
        "where": where,
        "without": sorted(without),
        "filtered": where is not None or any(record["filtered"] for record in earlier),
        "unlike": sorted(unlike.union(*(record["unlike"] for record in earlier))),
    }


def _guard_destination(previous: Cache, inputs: Sequence[CacheRows], consent: Consent) -> None:
    """Refuse to replace samples unasked: a forgotten argument makes the last input the destination."""
    root, record = previous.storage.root, previous.snapshot.options.merged
    if not record:
        raise LatentCacheError(
            f"{root} holds a cache that no merge made. The destination comes last: give a new folder, "
            "and name this cache before it to include its samples."
        )
    given = [each.snapshot.lineage for each in inputs]
    if any(cache["lineage"] not in given for cache in record["caches"]):
        labels = ", ".join(cache["label"] or "one" for cache in record["caches"])
        consent.require("replace", f"{root} was merged from other caches ({labels}), whose samples would be replaced.")
    if record["snapshot"] != previous.snapshot.number:  # a removal moves it along, since it outlasts a merge
        consent.require(
            "changes",
            f"{root} has been changed or repaired since it was merged, and its fields and columns would be replaced.",
        )


# The summary


def _summarise(
    storage: Storage, committed: Committed, plan: RowPlan, outcomes: Mapping[Shard, str], held_out: int, removed: int
) -> MergeSummary:
    """Count what the merge did, and warn of each column and field that only some inputs have."""
    merged = Cache(storage, committed.snapshot)
    snapshot, tars = merged.snapshot, Counter(outcomes.values())
    subsets = Counter[str]()
    for number, count in merged.shards[["subset", "count"]].tolist():
        subsets[snapshot.subsets[number].name] += count
    had_logvar = sum(planned.count for planned in plan.shards if planned.input.snapshot.recipe.get("logvar"))
    return MergeSummary(
        snapshot=snapshot.number,
        published=committed.published,
        samples=len(merged),
        left_out=sum(len(each.cache) for each in plan.inputs) - len(merged) - held_out - removed,
        rekeyed=sum(plan.rekeyed.values()),
        means_only=0 if snapshot.recipe.get("logvar") else had_logvar,
        subsets=dict(sorted(subsets.items())),
        buckets=merged.buckets,
        shards_copied=tars["copied"],
        shards_packed=tars["packed"],
        shards_present=tars["present"],
        bytes_written=sum(shard.size for shard, outcome in outcomes.items() if outcome != "present"),
        lacking=_lacking_fields(merged, plan.inputs) | _lacking_columns(merged),
        held_out=held_out,
        removed=removed,
        relabelled=[each.root for each in plan.inputs if each.edit],
    )


def _lacking_fields(merged: Cache, inputs: Sequence[CacheRows]) -> dict[str, int]:
    lacking = {name: facts.lacking for name, facts in merged.fields.added.items() if facts.lacking}
    for name in lacking:
        if roots := [each.root for each in inputs if name not in each.cache.fields.names]:
            log.warning("The field %s is null for the samples of %s. `add-table` fills it.", name, ", ".join(roots))
    return lacking


def _lacking_columns(merged: Cache) -> dict[str, int]:
    lacking = {column: count for column in merged.column_tables if (count := merged.lacking(column))}
    for column, count in lacking.items():
        log.warning("The column %s has no value for %s. %s", column.label, counted(count, "sample"), _remedy(column))
    return {column.label: count for column, count in lacking.items()}


def _remedy(column: Column) -> str:
    if column.kind == FEATURE:
        return f"Encode their cache with --features {column.name}=MODEL, and merge again."
    of = "" if column.of == CAPTION else f" --of {column.of}"
    return f"`latentcache add-text DEST {column.name}{of}` fills it."
