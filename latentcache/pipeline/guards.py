"""Compare a run with the cache that it updates, and refuse what looks like a slip of the hand."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from latentcache.cache import Cache, Shard, Skip, Snapshot, legacy
from latentcache.cache.reader import salvage_rows
from latentcache.cache.sample import sample_keys
from latentcache.cache.stand_ins import is_stand_in
from latentcache.cache.tables import shard_of
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import NO_ID, IdLookup
from latentcache.options import Options, absolute
from latentcache.phrases import group_skips
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import SampleTable
from latentcache.pipeline.stored import StoredShard
from latentcache.sources import Source
from latentcache.sources.open import Naming, carry_over, name_locations, name_sources
from latentcache.storage import Location, is_remote, needs_plug_in

log = logging.getLogger(__name__)

_MOST_SUBSETS = 30_000  # which keeps a snapshot's header within its limit
_COMPARED = ("key", "id", "content", "frame_start")  # of an index's columns


# Sources


class SourceList:
    """A run's sources. Each gets the names that it had in the previous snapshot, so its samples keep their keys."""

    def __init__(self, sources: Sequence[Location | Source], previous: Snapshot | None) -> None:
        fresh = name_sources(sources)
        self.locations = [type(each).__name__ if isinstance(each, Source) else absolute(each) for each in sources]
        earlier = self._earlier_namings(previous, fresh) if previous else []
        self.namings, vanished = carry_over(earlier, fresh)
        self.vanished = [naming.location if "/" in naming.location else naming.name for naming in vanished]

    def to_json(self) -> dict[str, Any]:
        return {"sources": self.locations, "source_names": list(map(asdict, self.namings))}

    def refuse_unnamed_hosts(self, options: Options, given: Collection[str]) -> None:
        """Refuse remembered masks or pairs on a host that this run does not name. `given` are this run's flags.

        An untrusted cache must not choose a host for ssh:// and its like to log in to.
        """
        named_hosts = {urlsplit(location)[:2] for location in self.locations if is_remote(location)}
        for name in ("masks", "pairs"):
            folder = getattr(options, name)
            if is_stand_in(folder):
                raise LatentCacheError(f"This copy does not say where its {name} are. Give them with --{name}.")
            if folder and name not in given and needs_plug_in(folder) and urlsplit(folder)[:2] not in named_hosts:
                raise LatentCacheError(
                    f"The cache's {name} are at {folder}. To read them, give that address as --{name}."
                )

    def check_moved_folders(self, before: Sequence[str], options: Options, given: Collection[str]) -> None:
        """Refuse the remembered folder of masks or pairs if a source has moved and taken a copy of it along."""
        gone = [old for old in before if old not in self.locations]
        added = [new for new in self.locations if new not in before]
        if not (gone and added):
            return
        for role, folder in options.conditioning_folders.items():
            if f"{role}s" in given:
                continue
            for old, new in product(gone, added):
                if moved := _moved_copy(folder, old, new):
                    raise UsageError(
                        f"The source has moved, and its {role}s may be those in {moved} or, as before, in {folder}. "
                        f"Give the right folder as --{role}s."
                    )
            log.warning(f"The source has moved, but its {role}s are still read from {folder}. --{role}s changes that.")

    def _earlier_namings(self, snapshot: Snapshot, fresh: list[Naming]) -> list[Naming]:
        if (names := snapshot.options.source_names) is not None:
            return [Naming(**name) for name in names]
        groups = [subset.group for subset in snapshot.subsets]
        return legacy.source_namings(snapshot.options.sources, groups, self.locations, fresh, name_locations)


def _moved_copy(folder: str, old_source: str, new_source: str) -> str | None:
    """Return the counterpart of a folder that was inside the old source or next to it, if the new source has one."""
    for old, new in ((old_source, new_source), (os.path.dirname(old_source), os.path.dirname(new_source))):
        moved = new + folder.removeprefix(old)
        if old != new and folder.startswith(old + os.sep) and os.path.isdir(moved):
            return moved
    return None


# Samples


def require_samples(table: SampleTable, strict: bool) -> None:
    """Stop if there are no samples or too many subsets, or with `strict` if any input is skipped."""
    if not len(table):
        raise LatentCacheError(f"No images could be used. {_describe(table.skips)}")
    if len(table.subsets) > _MOST_SUBSETS:
        raise LatentCacheError(
            f"These sources make {len(table.subsets):,} subsets, and a cache holds {_MOST_SUBSETS:,}. "
            "Give many archives as one source: their folder, or a pattern in quotes."
        )
    if strict and table.skips:
        raise LatentCacheError(f"--strict allows no skipped input. {_describe(table.skips)}")


def _describe(skips: list[Skip]) -> str:
    commonest = group_skips(skips)[0]
    return (
        f"Of {len(skips):,} skipped, {commonest.count:,} such as {commonest.examples[0]!r} "
        f"had this reason: {commonest.reason.rstrip('.')}."
    )


class Changes(NamedTuple):
    """Counts of the previous snapshot's samples."""

    removed: int = 0  # they have no successor, by name or by content
    passed_over: int = 0  # of those, the ones whose files are there but are no samples, such as masks
    changed: int = 0  # they keep their names and latents, but not their captions or metadata


def count_changes(previous: Cache, plan: Plan[LatentColumn]) -> Changes:
    """Compare the wanted samples with the previous snapshot's. Only the shards that do not stay are looked into."""
    table, catalogue = plan.column.table, plan.column.table.catalogue
    kept = {each.shard.tar for each in plan.kept}
    replaced = [shard for shard in map(shard_of, previous.shards) if shard.tar not in kept]
    if not replaced:
        return Changes()
    stored = {each.shard.tar: each for each in plan.stored.all if each.own}
    indexes = [_known_rows(previous, shard, stored) for shard in replaced]
    old = {name: np.concatenate([rows[name] for rows in indexes]) for name in _COMPARED}
    width = max(table.tensor_ids.shape[1], *(shard.tensor_count for shard in replaced))
    old["tensor_ids"] = np.concatenate([_widened(rows["tensor_ids"], width) for rows in indexes])
    resolutions = {subset.resolution for subset in previous.snapshot.subsets}

    def is_named(names: np.ndarray) -> np.ndarray:
        """Tell which old samples have one of these names, at whatever resolution."""
        return _among(old["key"], np.concatenate([sample_keys(names, resolution) for resolution in resolutions]))

    items = table.live_items()
    keeps_name = is_named(catalogue.key_names[items])
    keeps_file = _among(old["content"], catalogue.rows["content"][items])
    keeps_tensor = _among(old["tensor_ids"][:, 0], table.tensor_ids[table.live, 0])
    # A video's name stands for all its clips.
    is_later_clip = (old["frame_start"] > 0) & _among(old["content"], old["content"][keeps_name])
    is_removed = ~(keeps_name | keeps_file | keeps_tensor | is_later_clip)
    removed = int(is_removed.sum())
    # Samples that are lost with both their files can only be counted against the successors that are left over.
    unknown = sum(shard.count for shard in replaced) - len(is_removed)
    left_over = len(table) - (len(previous) - unknown - removed)
    return Changes(
        removed=removed + max(0, unknown - max(0, left_over)),
        passed_over=int((is_removed & is_named(np.concatenate(catalogue.auxiliary_names))).sum()),
        changed=_count_edited(old, table),
    )


def _count_edited(old: dict[str, np.ndarray], table: SampleTable) -> int:
    """Count the old samples that keep their keys and their tensors, but not their ids."""
    now = IdLookup(table.samples["key"]).find(old["key"])
    has_other_id = (now >= 0) & table.live[now] & (table.samples["id"][now] != old["id"])
    tensor_ids = _widened(table.tensor_ids[now], old["tensor_ids"].shape[1])
    return int((has_other_id & (tensor_ids == old["tensor_ids"]).all(axis=1)).sum())


def _widened(tensor_ids: np.ndarray, width: int) -> np.ndarray:
    """Add zero ids, since samples differ in their number of references."""
    return np.hstack([tensor_ids, np.zeros((len(tensor_ids), width - tensor_ids.shape[1]), tensor_ids.dtype)])


def _among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    return IdLookup(others).find(ids) >= 0


def _known_rows(previous: Cache, shard: Shard, stored: dict[str, StoredShard]) -> np.ndarray:
    """Return the valid rows of a shard's index, or those that were recovered from its tar."""
    rows, is_valid = salvage_rows(previous.storage, shard)
    if is_valid.sum() < shard.count and shard.tar in stored:
        recovered = stored[shard.tar].rows
        return recovered[recovered["tensor_ids"][:, 0] != NO_ID][: shard.count]
    return rows[is_valid]
