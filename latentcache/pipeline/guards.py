"""Refusals that stand between a slip of the hand and a changed cache."""

from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Shard, Skip
from latentcache.cache.reader import salvage_rows
from latentcache.cache.sample import sample_keys
from latentcache.cache.tables import shard_of
from latentcache.errors import LatentCacheError
from latentcache.hashing import NO_ID, IdLookup
from latentcache.phrases import group_skips
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import SampleTable
from latentcache.pipeline.stored import StoredShard

_MOST_SUBSETS = 30_000  # which keeps a snapshot's header within its limit


def require_samples(table: SampleTable, strict: bool) -> None:
    if not len(table):
        raise LatentCacheError(f"No images could be used. {_describe(table.skips)}")
    if len(table.subsets) > _MOST_SUBSETS:
        raise LatentCacheError(
            f"These sources make {len(table.subsets):,} subsets, and a cache holds {_MOST_SUBSETS:,}. "
            "Give many archives as one source: their folder, or a pattern in quotes."
        )
    if strict and table.skips:
        raise LatentCacheError(f"--strict allows no skipped input. {_describe(table.skips)}")


class Changes(NamedTuple):
    """Counts of the previous snapshot's samples."""

    removed: int = 0  # they have no successor, by name or by content
    passed_over: int = 0  # of those, the ones whose files are there but are no samples, such as masks
    changed: int = 0  # they keep their names and latents, but not their captions or metadata


def count_changes(previous: Cache, plan: Plan[LatentColumn]) -> Changes:
    table = plan.column.table
    kept = {each.shard.tar for each in plan.kept}
    changed = [shard for shard in map(shard_of, previous.shards) if shard.tar not in kept]
    if not changed:
        return Changes()
    stored = {each.shard.tar: each for each in plan.stored.all if each.own}
    old = [_known_rows(previous, shard, stored) for shard in changed]
    keys, ids, tensor_ids = (np.concatenate([rows[part] for rows in old]) for part in ("key", "id", "tensor_ids"))
    contents, starts = (np.concatenate([rows[part] for rows in old]) for part in ("content", "frame_start"))
    resolutions = {subset.resolution for subset in previous.snapshot.subsets}

    def is_named(names: np.ndarray) -> np.ndarray:
        """A name that stays is a successor even at another resolution."""
        return _among(keys, np.concatenate([sample_keys(names, resolution) for resolution in resolutions]))

    items, rows = table.live_items(), table.catalogue.rows
    has_name = is_named(rows["name"][items])
    stays = has_name | _among(contents, rows["content"][items])
    stays |= _among(tensor_ids[:, 0], table.tensor_ids[table.live, 0])
    stays |= (starts > 0) & _among(contents, contents[has_name])  # a video's name stands for all its clips
    removed = int((~stays).sum())
    # Samples that are lost with both their files can only be counted against the successors that are left over.
    unknown = sum(shard.count for shard in changed) - len(keys)
    left_over = len(table) - (len(previous) - unknown - removed)

    now = IdLookup(table.samples["key"]).find(keys)
    is_edited = (now >= 0) & table.live[now] & (table.samples["id"][now] != ids)
    same_slots = tensor_ids.shape[1] == table.tensor_ids.shape[1]
    return Changes(
        removed + max(0, unknown - max(0, left_over)),
        int((~stays & is_named(np.concatenate(table.catalogue.auxiliary_names))).sum()),
        int((is_edited & (table.tensor_ids[now] == tensor_ids).all(axis=1)).sum()) if same_slots else 0,
    )


def _among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    return IdLookup(others).find(ids) >= 0


def _known_rows(previous: Cache, shard: Shard, stored: dict[str, StoredShard]) -> np.ndarray:
    """The sound rows of a shard's index, or those that were recovered from its tar."""
    rows, sound = salvage_rows(previous.storage, shard)
    if sound.sum() < shard.count and shard.tar in stored:
        recovered = stored[shard.tar].rows
        return recovered[recovered["tensor_ids"][:, 0] != NO_ID][: shard.count]
    return rows[sound]


def _describe(skips: list[Skip]) -> str:
    commonest = group_skips(skips)[0]
    return (
        f"Of {len(skips):,} skipped, {commonest.count:,} such as {commonest.examples[0]!r} "
        f"had this reason: {commonest.reason.rstrip('.')}."
    )
