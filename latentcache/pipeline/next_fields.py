"""The next snapshot's fields, from the scan, so that no tar is read back."""

from typing import TYPE_CHECKING

import numpy as np

from latentcache.cache.writing import FieldSources
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.samples import SampleTable

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows


def field_sources(table: SampleTable, shards: list[np.ndarray]) -> FieldSources:
    """Return where the fields of these shards' samples come from."""
    return FieldSources(lambda position: _shard_rows(table, shards[position]), renew=True)


def _shard_rows(table: SampleTable, samples: np.ndarray) -> "ShardRows":
    from latentcache.cache.fields.writing import ShardRows  # it imports pyarrow

    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), list(metadata))
