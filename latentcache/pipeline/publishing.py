"""Step 5: what the next snapshot holds, and whether that is anything new."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Cache, Column, Skip, Snapshot, tables
from latentcache.cache.column import TEXT
from latentcache.cache.snapshot import KINDS
from latentcache.errors import LatentCacheError
from latentcache.models.vae.identity import VaeIdentity
from latentcache.options import Options, same_json
from latentcache.pipeline.plan.columns import Kept
from latentcache.pipeline.plan.samples import SampleTable


@dataclass(frozen=True)
class Publication:
    snapshot: Snapshot
    shards: np.ndarray  # its table
    skips: list[Skip]
    companions: Mapping[Column, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, snapshot: Snapshot, table: SampleTable, shards: list[Kept], sources: list[str]) -> "Publication":
        """`snapshot` lacks its tensors and its subsets, which are those that have a shard. `sources` are names."""
        firsts = table.samples[[shard.samples[0] for shard in shards]]
        origins = zip(firsts["subset"].tolist(), table.catalogue.row_sources[firsts["item"]].tolist(), strict=True)
        subsets = [replace(table.subsets[subset], source=sources[source]) for subset, source in origins]
        by_name = sorted(set(subsets), key=lambda subset: subset.name)
        numbers = {subset: number for number, subset in enumerate(by_name)}
        rows = [
            tables.shard_row(shard.donor.shard, numbers[subset], table.bucket(shard.samples[0]))
            for shard, subset in zip(shards, subsets, strict=True)
        ]
        names = {slot.name for slot in table.variants.slots}
        kinds = tuple(kind for kind in KINDS if kind in names)
        snapshot = replace(snapshot, subsets=tuple(by_name), kinds=kinds, variants=table.variants.count)
        return cls(snapshot, np.array(rows, tables.SHARDS), in_order(table.skips))

    def has_samples_of(self, previous: Cache) -> bool:
        return previous.snapshot.subsets == self.snapshot.subsets and all(
            np.array_equal(previous.shards[part], self.shards[part]) for part in ("name", "subset", "hash")
        )

    def differs_from(self, previous: Cache, options: Options) -> bool:
        """Where the dataset lies is a record only: moving it changes nothing."""
        old, new = previous.snapshot, self.snapshot
        return not (
            options.unchanged_since(old.options, Options)
            and self.has_samples_of(previous)
            and same_columns(self.companions, previous.companions)
            and _same_skips(list(previous.skipped()), self.skips)
            and same_json(_respelled(old), _respelled(new))
        )


def same_columns(new: Mapping[Column, np.ndarray], old: Mapping[Column, np.ndarray]) -> bool:
    """Knowing more of the same encoders is no change, nor is spelling out the options of a format 1 column."""
    stored = {(column.name, column.of): column for column in old}

    def stays(column: Column) -> bool:
        was = stored.get((column.name, column.of))
        return (
            was is not None
            and was == replace(column, encoders=was.encoders, options=was.options)
            and (was.options == column.options or (was.kind == TEXT and not was.options))
            and old[was].tobytes() == new[column].tobytes()
        )

    return len(new) == len(old) and all(map(stays, new))


def in_order(skips: list[Skip]) -> list[Skip]:
    return sorted(skips, key=lambda skip: (skip.path, skip.reason))


def _same_skips(stored: list[Skip], fresh: list[Skip]) -> bool:
    """A release may add a remedy to the end of a reason. That alone is no change."""
    return len(stored) == len(fresh) and all(
        (old.path, old.content) == (new.path, new.content) and new.reason.startswith(old.reason.rstrip("."))
        for old, new in zip(stored, fresh, strict=True)
    )


def _respelled(snapshot: Snapshot) -> list[object] | None:
    """Its VAE and its bucket lists as this release writes them, so that an upgrade is no difference."""
    try:
        lists = {side: Buckets.from_json(each).to_json() for side, each in snapshot.options["bucket_lists"].items()}
        vae = VaeIdentity.from_json(snapshot.vae)
    except (LookupError, TypeError, ValueError, AttributeError, LatentCacheError):
        return None
    return [lists, vae.to_json() | {"config": None}]  # the recipe answers for the VAE's configuration
