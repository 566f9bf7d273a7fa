"""Step 5: what the next snapshot holds, and whether that is anything new."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.cache import Cache, Column, Skip, Snapshot, tables
from latentcache.cache.snapshot import KINDS
from latentcache.options import same_json
from latentcache.pipeline.plan.columns import Kept
from latentcache.pipeline.samples import SampleTable
from latentcache.redaction import redacted


@dataclass(frozen=True)
class Publication:
    snapshot: Snapshot
    shards: np.ndarray  # its table
    skips: list[Skip]
    column_tables: Mapping[Column, np.ndarray] = field(default_factory=dict)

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

    def has_fields_of(self, previous: Cache) -> bool:
        """Tell whether it has the same samples, whose fields need not be written again."""
        return (
            previous.snapshot.subsets == self.snapshot.subsets
            and all(np.array_equal(previous.shards[part], self.shards[part]) for part in ("name", "subset", "hash"))
            and not previous.fields.are_outdated
        )

    def differs_from(self, previous: Cache) -> bool:
        stored = previous.snapshot.options.to_json()
        return not (
            same_json(_settings(previous.snapshot), _settings(self.snapshot))
            and redacted(stored) == stored
            and self.has_fields_of(previous)
            and same_columns(self.column_tables, previous.column_tables)
            and list(previous.skipped()) == self.skips
        )


def same_columns(new: Mapping[Column, np.ndarray], old: Mapping[Column, np.ndarray]) -> bool:
    """Compare two snapshots' columns. Whether the same models came as files or as objects makes no difference."""

    def by_name(columns: Mapping[Column, np.ndarray]) -> dict[object, object]:
        return {(each.name, each.of): (replace(each, encoders={}), table.tobytes()) for each, table in columns.items()}

    return by_name(new) == by_name(old)


def in_order(skips: list[Skip]) -> list[Skip]:
    return sorted(skips, key=lambda skip: (skip.path, skip.reason))


def _settings(snapshot: Snapshot) -> list[object]:
    """Return its VAE and its options. Where the dataset lies is a record only: moving it changes nothing."""
    return [snapshot.vae, redacted(snapshot.options.without("sources", "source_names").to_json())]
