"""Compare a run with the cache that it updates, and refuse what looks like a slip of the hand."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from latentcache.cache import Cache, Column, Shard, Skip, Snapshot, Subset, layout
from latentcache.cache.reader import salvage_rows
from latentcache.cache.sample import sample_keys
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.writing import conflict, is_there
from latentcache.declarations import REMEMBERED, RunOptions
from latentcache.errors import DamageError, LatentCacheError, UsageError
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, NO_ID, IdLookup
from latentcache.options import same_json
from latentcache.phrases import counted, group_skips
from latentcache.pipeline.inputs import Inputs, Recorded, Rows, StoredInputs
from latentcache.pipeline.recipe import differences
from latentcache.pipeline.samples import ALSO_HELD_OUT, SampleTable
from latentcache.pipeline.source_list import SourceList, StartAgainError
from latentcache.pipeline.stored import StoredShard

_MOST_SUBSETS = 30_000  # which keeps a snapshot's header within its limit
_COMPARED = ("key", "id", "content", "frame_start")  # of an index's columns
_NAMED = 3  # how many missing sources a refusal names
# An append may change these, which say how its own files are read or where things are. The rest hold for every sample.
_FREE_IN_AN_APPEND = {
    *("where", "caption_column", "caption_ext", "default_caption", "image_column", "text_encoding", "decimal_mark"),
    *("masks", "pairs", "references", "folder_repeats", "splits", "max_pixels", "shard_megabytes"),
    *("checkpoint", "vae", "text_embeddings", "text_encoder", "max_tokens"),
}
_NEEDS_ALL = "Leave that out, or give all the sources to an `encode` without --append."


# Samples


def no_samples(skips: list[Skip]) -> LatentCacheError:
    return LatentCacheError(f"No images could be used. {_describe(skips)}")


def require_few_subsets(subsets: Sequence[Subset]) -> None:
    if len(subsets) > _MOST_SUBSETS:
        raise LatentCacheError(
            f"These sources make {len(subsets):,} subsets, and a cache holds {_MOST_SUBSETS:,}. "
            "Give many archives as one source: their folder, or a pattern in quotes."
        )


def require_no_skips(skips: list[Skip], strict: bool) -> None:
    if strict and skips:
        raise LatentCacheError(f"--strict allows no skipped input. {_describe(skips)}")


def require_same_tensors(header: Snapshot, kinds: tuple[str, ...], variants: int) -> None:
    """Stop if a window's samples would hold other tensors than the cache's do, once those are known."""
    if header.kinds and (header.kinds, header.variants) != (kinds, variants):
        theirs, own = (
            f"{', '.join(k)} in {counted(n, 'variant')}"
            for k, n in [(header.kinds, header.variants), (kinds, variants)]
        )
        raise LatentCacheError(
            f"The cache's samples hold {theirs}, and these would hold {own}. Give them the same masks, pairs and "
            "flips, or a cache of their own."
        )


def _describe(skips: list[Skip]) -> str:
    commonest = group_skips(skips)[0]
    return (
        f"Of {len(skips):,} skipped, {commonest.count:,} such as {commonest.examples[0]!r} "
        f"had this reason: {commonest.reason.rstrip('.')}."
    )


# What the cache has already


def column_form(column: Column) -> Column:
    """Return all of a column's header that decides its shards."""
    return replace(column, empty=None, encoders=None, options={})


def completeness(previous: Cache | None, wanted: Sequence[Column], run: RunOptions) -> Callable[[Recorded], bool]:
    """Return what tells whether a partition's shards are all there, with a value for each sample in each column."""
    forms = list(map(column_form, wanted))
    if previous is None or run.rehash or not _has_columns(previous, forms):
        return lambda _: False

    @cache
    def sizes() -> dict[str, int]:
        folders = (*layout.SHARD_FOLDERS, "damaged")
        return {entry.name: entry.size for folder in folders for entry in previous.storage.entries(folder)}

    def is_complete(recorded: Recorded) -> bool:
        positions, columns = recorded.positions.tolist(), previous.column_tables
        shards = [*map(previous.shard, positions), *(column.empty for column in columns)]
        shards += (previous.column_shard(position, column) for column in columns for position in positions)
        lacks = any(table["lacking"][positions].any() for table in columns.values())
        lacks |= any(column.of and column.empty is None for column in columns)
        return not lacks and all(is_there(shard, sizes()) for shard in shards if shard)

    return is_complete


def _has_columns(cache: Cache, forms: Sequence[Column]) -> bool:
    own = list(map(column_form, cache.column_tables))
    return len(own) == len(forms) and all(form in own for form in forms)


def holds_already(stored: StoredInputs | None, rows: Rows, table: SampleTable, inputs: Inputs) -> bool:
    """Tell whether some samples, which share shards with others, are just those of a table. Then none need move."""
    if stored is None or all(chosen.all() for chosen in rows.values()):
        return False
    cache = stored.cache
    if sum(int(chosen.sum()) for chosen in rows.values()) != len(table):
        return False
    for position, chosen in rows.items():
        index, is_valid = salvage_rows(cache.storage, cache.shard(position))
        if is_valid.sum() < len(chosen) or any(each["lacking"][position] for each in cache.column_tables.values()):
            return False
        samples, subset = table.find(index["id"][chosen]), cache.snapshot.subsets[cache.shards["subset"][position]]
        if samples.min() < 0 or any(table.subsets[n] != subset for n in np.unique(table.samples["subset"][samples])):
            return False
    return set(stored.skips_of(inputs)) == set(table.skips)


def shards_within(cache: Cache, positions: np.ndarray, table: SampleTable) -> np.ndarray:
    """Return those of some shards whose samples are all in a table."""

    def is_within(position: int) -> bool:
        rows, is_valid = salvage_rows(cache.storage, shard := cache.shard(position))
        return is_valid.sum() == shard.count and bool((table.find(rows["id"]) >= 0).all())

    return np.array(list(filter(is_within, positions.tolist())), np.int64)


def files_in(cache: Cache | None, positions: np.ndarray) -> np.ndarray:
    """Return the hashes of the files of some shards' samples."""
    if cache is None:
        return np.zeros(0, ID)
    found = (salvage_rows(cache.storage, cache.shard(position))[0]["content"].copy() for position in positions.tolist())
    return np.concatenate([np.zeros(0, ID), *found])


# Appends


def require_appendable(cache: Cache, job: Job, columns: Sequence[Column]) -> None:
    """Refuse options that would have to change the samples which an append leaves alone."""
    root, snapshot = cache.storage.root, cache.snapshot
    flags = _unlike_flags(snapshot.options, job.options.to_stored()) + ["--refit"] * job.run.refit
    if flags:
        raise UsageError(f"--append cannot change {', '.join(flags)} for the samples that {root} has.", _NEEDS_ALL)
    if snapshot.recipe_id != job.recipe_id:
        changed = differences(snapshot.recipe, job.recipe)
        raise UsageError(
            f"--append cannot change the recipe of {root}, and this run's differs in {changed}.", _NEEDS_ALL
        )
    if not _has_columns(cache, list(map(column_form, columns))):
        raise UsageError(
            f"--append cannot add, change or drop a column of {root}.",
            "Use `add-text` or `drop` first, or give all the sources to an `encode` without --append.",
        )


def options_after_append(base: Cache, first: Cache | None, header: Snapshot, sources: SourceList) -> StoredOptions:
    """Return the base's options with what an append changes. The run began on `first`, and has this `header`."""
    stored, own = base.snapshot.options, header.options
    tensors = [(each.recipe_id, each.kinds, each.variants) for each in (base.snapshot, header)]
    if _unlike_flags(stored, own) or tensors[0] != tensors[1]:
        raise conflict(base.storage, "it has other options than this one")
    classes = max(stored.classes, own.classes, key=len)
    has_other_classes = any(each.classes != classes[: len(each.classes)] for each in (stored, own))
    if has_other_classes or (
        base is not first and not same_json(stored.bucket_lists or own.bucket_lists, own.bucket_lists)
    ):
        raise StartAgainError.because(base, "it has other classes or buckets than this one")
    before, now = (first or base).snapshot.options.declared, own.declared
    changed = {name: now[name] for name in _FREE_IN_AN_APPEND & now.keys() if not same_json(now[name], before[name])}
    found = {"bucket_lists": stored.bucket_lists or own.bucket_lists} | ({"classes": classes} if classes else {})
    return stored.updated(**changed, **found, **sources.to_json_on(base))


def _unlike_flags(ones: StoredOptions, others: StoredOptions) -> list[str]:
    one, other = ones.declared, others.declared
    fixed = (name for name in REMEMBERED if name not in _FREE_IN_AN_APPEND)
    return [REMEMBERED[name].flag for name in fixed if not same_json(one[name], other[name])]


# Samples that go


class Successors(NamedTuple):
    """What a window has that may stand for an old sample."""

    names: np.ndarray
    contents: np.ndarray
    keys: np.ndarray
    ids: np.ndarray
    tensor_ids: np.ndarray
    auxiliary_names: np.ndarray
    filtered: np.ndarray  # the files that --where leaves out

    @classmethod
    def of(cls, table: SampleTable) -> Self:
        catalogue, items, samples = table.catalogue, table.live_items(), table.samples[table.live]
        contents, auxiliary = catalogue.rows["content"], np.concatenate(catalogue.auxiliary_names)
        of_samples = samples["key"].copy(), samples["id"].copy(), table.tensor_ids[table.live]
        return cls(catalogue.key_names[items], contents[items], *of_samples, auxiliary, contents[catalogue.left_out])


class ChangeCounts(NamedTuple):
    """Counts of the previous snapshot's samples."""

    removed: int = 0  # they have no successor, by name or by content
    passed_over: int = 0  # of those, the ones whose files are there but are no samples, such as masks
    changed: int = 0  # they keep their names and latents, but not their captions or metadata
    gone: Rows | None = None  # those whose files are nowhere, though another file may have the name


def count_changes(
    previous: Cache,
    going: Rows,
    windows: Iterable[Successors],
    wanted: int,
    stored: Mapping[str, StoredShard] | None = None,
) -> ChangeCounts:
    """Compare the samples whose shards do not stay with their successors. The next snapshot has `wanted` in all."""
    if not going:
        return ChangeCounts()
    indexes = {position: _known_rows(previous, previous.shard(position), stored or {}) for position in going}
    whole = [position for position, rows in indexes.items() if len(rows) == len(going[position])]
    known = [indexes.pop(position)[going[position]] for position in whole] + list(indexes.values())
    old = {name: np.concatenate([rows[name] for rows in known]) for name in _COMPARED}
    width = max(rows["tensor_ids"].shape[1] for rows in known)
    old["tensor_ids"] = np.concatenate([_widened(rows["tensor_ids"], width) for rows in known])
    resolutions = {subset.resolution for subset in previous.snapshot.subsets}

    def is_named(names: np.ndarray) -> np.ndarray:
        """Tell which old samples have one of these names, at whatever resolution."""
        return _among(old["key"], np.concatenate([sample_keys(names, resolution) for resolution in resolutions]))

    keeps_name, keeps_file, is_auxiliary, is_filtered = np.zeros((4, len(old["key"])), bool)
    changed = 0
    for window in windows:
        keeps_name |= is_named(window.names)
        keeps_file |= _among(old["content"], window.contents) | _among(old["tensor_ids"][:, 0], window.tensor_ids[:, 0])
        is_auxiliary |= is_named(window.auxiliary_names)
        is_filtered |= _among(old["content"], window.filtered)
        changed += _count_edited(old, window)
    # A video's name stands for all its clips.
    is_later_clip = (old["frame_start"] > 0) & _among(old["content"], old["content"][keeps_name])
    is_removed = ~(keeps_name | keeps_file | is_later_clip)
    removed = int(is_removed.sum())
    # Samples that are lost with both their files can only be counted against the successors that are left over.
    unknown = max(0, sum(int(chosen.sum()) for chosen in going.values()) - len(is_removed))
    left_over = wanted - (len(previous) - unknown - removed)

    is_gone = ~(keeps_file | is_filtered | is_auxiliary) & (is_removed | (old["content"] != NO_ID))
    gone, start = {}, 0
    for position in whole:
        gone[position], count = going[position].copy(), int(going[position].sum())
        gone[position][going[position]], start = is_gone[start : start + count], start + count
    return ChangeCounts(
        removed=removed + max(0, unknown - max(0, left_over)),
        passed_over=int((is_removed & is_auxiliary).sum()),
        changed=changed,
        gone={position: chosen for position, chosen in gone.items() if chosen.any()},
    )


def guard_removal(
    job: Job, stored: StoredInputs, changes: ChangeCounts, vanished: Sequence[str], skips: Sequence[Skip]
) -> None:
    """Refuse to drop most of a cache or of an archive. An append also keeps the samples whose files it skips."""
    previous, root = stored.cache, job.storage.root
    removed = changes.removed - changes.passed_over  # those files are still there, so the path is right
    archives, unusable = [], None
    with suppress(DamageError):  # then no archive is known
        archives = stored.mostly_among(changes.gone or {}, loose=job.run.append)
        if job.run.append:
            unusable = stored.first_skip_of(changes.gone or {}, [s for s in skips if s.reason != ALSO_HELD_OUT])
    causes, subject = [], "This run" if job.run.append else "Without --append, this run"
    if 2 * removed > len(previous):
        left_out = "".join(f" The source {name} is not given." for name in vanished[:_NAMED])
        suspect = "--where" if job.options.where else "the source's path, and that its disk is mounted"
        count = f"{removed:,} of the {len(previous):,} samples"
        causes.append(f"{subject} would remove {count} in {root}.{left_out} Check {suspect}.")
    if archives:
        which = archives[0] + (f" and {counted(len(archives) - 1, 'other')}" if archives[1:] else "")
        causes.append(f"{'It' if causes else subject} would drop most or all images of {which} from {root}.")
        if job.run.append and not unusable:
            causes.append("What is given under that name lacks them, so it is damaged or needs another name.")
    if unusable:
        causes.append(f"{root} has samples of {unusable.path}, and would lose them: {unusable.reason.rstrip('.')}.")
    if causes:
        job.run.consent.require("removal", " ".join(causes), by_name=previous.snapshot.options.forced)


def _count_edited(old: dict[str, np.ndarray], window: Successors) -> int:
    """Count the old samples that keep their keys and their tensors, but not their ids."""
    now = IdLookup(window.keys).find(old["key"])
    edited = np.flatnonzero(now >= 0)
    edited = edited[window.ids[now[edited]] != old["id"][edited]]
    width = max(old["tensor_ids"].shape[1], window.tensor_ids.shape[1])
    before, after = _widened(old["tensor_ids"][edited], width), _widened(window.tensor_ids[now[edited]], width)
    return int((before == after).all(axis=1).sum())


def _widened(tensor_ids: np.ndarray, width: int) -> np.ndarray:
    """Add zero ids, since samples differ in their number of references."""
    return np.hstack([tensor_ids, np.zeros((len(tensor_ids), width - tensor_ids.shape[1]), tensor_ids.dtype)])


def _among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    return IdLookup(others).find(ids) >= 0


def _known_rows(previous: Cache, shard: Shard, stored: Mapping[str, StoredShard]) -> np.ndarray:
    """Return the valid rows of a shard's index, or those that were recovered from its tar."""
    rows, is_valid = salvage_rows(previous.storage, shard)
    if is_valid.sum() < shard.count and shard.tar in stored:
        recovered = stored[shard.tar].rows
        return recovered[recovered["tensor_ids"][:, 0] != NO_ID][: shard.count]
    return rows[is_valid]
