"""The next snapshot's fields, from the scan, so that no tar is read back."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.writing import FieldSources
from latentcache.ops.losses import before_repair
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.samples import SampleTable

if TYPE_CHECKING:
    from latentcache.cache.fields.base import ShardRows


def field_sources(previous: Cache | None, table: SampleTable, shards: list[np.ndarray]) -> FieldSources:
    """Return where the fields of these shards' samples come from."""
    earlier = [previous.fields] if previous else []
    damaged: Collection[str] = ()
    if previous and (found := before_repair(previous)):  # a sample that a repair took out gets its fields back
        unrepaired, damaged = found
        earlier.append(unrepaired.fields)
    return FieldSources(lambda position: _shard_rows(table, shards[position]), earlier, damaged, renew=True)


def _shard_rows(table: SampleTable, samples: np.ndarray) -> "ShardRows":
    from latentcache.cache.fields.base import ShardRows  # it imports pyarrow

    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), list(metadata))
