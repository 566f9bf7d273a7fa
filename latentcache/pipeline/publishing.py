"""Step 5: what the next snapshot holds, and whether that is anything new."""

from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from latentcache.buckets import Buckets
from latentcache.cache import Cache, Shard, Skip, Snapshot, tables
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

    @classmethod
    def of(cls, snapshot: Snapshot, table: SampleTable, shards: list[Kept], companions: list[Shard]) -> "Publication":
        """`snapshot` lacks its subsets, which are those that have a shard. `companions` is empty without text."""
        subsets = [table.subsets[table.samples["subset"][shard.samples[0]]] for shard in shards]
        by_name = sorted(set(subsets), key=lambda subset: subset.name)
        numbers = {subset: number for number, subset in enumerate(by_name)}
        beside = companions or repeat(None)
        rows = [
            tables.shard_row(shard.donor.shard, numbers[subset], companion)
            for shard, subset, companion in zip(shards, subsets, beside, strict=False)
        ]
        return cls(replace(snapshot, subsets=tuple(by_name)), np.array(rows, tables.SHARDS), in_order(table.skips))

    def differs_from(self, previous: Cache, options: Options) -> bool:
        """Where the dataset lies is a record only: moving it changes nothing."""
        old, new = previous.snapshot, self.snapshot
        return not (
            options.unchanged_since(old.options, Options)
            and old.subsets == new.subsets
            and (old.text and old.text.empty) == (new.text and new.text.empty)
            and previous.shards.tobytes() == self.shards.tobytes()
            and _same_skips(list(previous.skipped()), self.skips)
            and same_json(_respelled(old), _respelled(new))
        )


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
