"""Refusals that stand between a slip of the hand and a changed cache."""

import logging

import numpy as np

from latentcache.cache import Cache, Shard, Skip
from latentcache.cache.keys import sample_keys
from latentcache.cache.reader import salvage_rows
from latentcache.cache.tables import shard_of
from latentcache.declarations import RunOptions
from latentcache.errors import LatentCacheError
from latentcache.hashing import ID, NO_ID, IdLookup
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.donors import Donor
from latentcache.pipeline.plan.latents import LatentColumn
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.skips import group_skips

log = logging.getLogger(__name__)

_MOST_SUBSETS = 30_000  # which keeps a snapshot's header within its limit


def need_force(run: RunOptions, message: str) -> None:
    if not (run.force or run.dry_run):
        raise LatentCacheError(f"{message} If this is what you want, add --force.")
    log.warning(message if run.force else f"{message} A real run needs --force.")


def require_images(catalogue: Catalogue, names: list[str]) -> None:
    """An empty source is more often a wrong path or an unmounted disk than a wish."""
    for name, count in zip(names, np.bincount(catalogue.row_sources, minlength=len(names)), strict=True):
        if not count and catalogue.passed_over:
            raise LatentCacheError(f"{name} holds no images to train on: {'; '.join(catalogue.passed_over)}.")
        if not count:
            raise LatentCacheError(f"{name} holds no images. Check the path, and that its disk is mounted.")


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


def count_removed(previous: Cache, plan: Plan[LatentColumn]) -> int:
    """The previous snapshot's samples that have no successor, by name or by content."""
    table = plan.column.table
    kept = {each.donor.shard.tar for each in plan.kept}
    changed = [shard for shard in map(shard_of, previous.shards) if shard.tar not in kept]
    if not changed:
        return 0
    donors = {donor.shard.tar: donor for donor in plan.donors.all if donor.own}
    old = [_known_rows(previous, shard, donors) for shard in changed]
    old_keys = np.concatenate([rows["key"] for rows in old])
    old_latents = np.concatenate([rows["tensor_ids"][:, 0] for rows in old])

    # A name that stays is a successor even at another resolution.
    names = table.catalogue.rows["name"][table.live_items()]
    resolutions = {subset.resolution for subset in previous.snapshot.subsets}
    keys_of_names = np.concatenate([sample_keys(names, resolution) for resolution in resolutions])
    is_nameless = IdLookup(keys_of_names).find(old_keys) < 0
    if previous.snapshot.frame_factor:  # and a video whose name or bytes stay is one for all its clips
        contents, starts = map(np.concatenate, zip(*map(_contents_and_starts, old), strict=True))
        staying = np.concatenate([table.catalogue.rows["content"][table.live_items()], contents[~is_nameless]])
        is_nameless &= (starts == 0) | (IdLookup(staying).find(contents) < 0)
    nameless = old_latents[is_nameless]
    removed = int((IdLookup(table.tensor_ids[table.live, 0]).find(nameless) < 0).sum()) if len(nameless) else 0
    # Samples that are lost with both their files can only be counted against the successors that are left over.
    unknown = sum(shard.count for shard in changed) - len(old_keys)
    left_over = len(table) - (len(previous) - unknown - removed)
    return removed + max(0, unknown - max(0, left_over))


def _contents_and_starts(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if "frame_start" not in (rows.dtype.names or ()):  # an index of version 1
        return np.zeros(len(rows), ID), np.zeros(len(rows))
    return rows["content"], rows["frame_start"]


def _known_rows(previous: Cache, shard: Shard, donors: dict[str, Donor]) -> np.ndarray:
    """The sound rows of a shard's index, or those that were recovered from its tar."""
    rows, sound = salvage_rows(previous.storage, shard)
    if sound.sum() < shard.count and shard.tar in donors:
        recovered = donors[shard.tar].rows
        return recovered[recovered["tensor_ids"][:, 0] != NO_ID][: shard.count]
    return rows[sound]


def _describe(skips: list[Skip]) -> str:
    commonest = group_skips(skips)[0]
    return (
        f"Of {len(skips):,} skipped, {commonest.count:,} such as {commonest.examples[0]!r} "
        f"had this reason: {commonest.reason.rstrip('.')}."
    )
