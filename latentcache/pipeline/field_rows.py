"""What the fields' store needs of a shard, from the scan, so that no tar is read back."""

import numpy as np

from latentcache.cache.fields.base import ShardRows
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.scan.catalogue import ItemText


def shard_rows(table: SampleTable, samples: np.ndarray) -> ShardRows:
    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), list(metadata))
