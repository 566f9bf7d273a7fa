"""The next snapshot's fields, from the scan, so that no tar is read back."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.fields.base import ShardRows
from latentcache.cache.fields.following import next_fields
from latentcache.cache.fields.store import Fields
from latentcache.executors.tasks import Job
from latentcache.ops.losses import before_repair
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.publishing import Publication
from latentcache.pipeline.samples import SampleTable


def write_fields(
    job: Job, previous: Cache | None, publication: Publication, table: SampleTable, shards: list[np.ndarray]
) -> tuple[Fields, int]:
    """They come with the number of samples that lost added values, because their bytes changed."""
    earlier = [previous.fields] if previous else []
    damaged: Collection[str] = ()
    if previous and (found := before_repair(previous)):  # a sample that a repair took out gets its fields back
        unrepaired, damaged = found
        earlier.append(unrepaired.fields)
    pending, rows = publication.snapshot, lambda position: _shard_rows(table, shards[position])
    followed = next_fields(job.storage, job.generation, pending, publication.shards, earlier, rows, damaged, renew=True)
    return Fields(job.storage, replace(pending, fields=followed.file), publication.shards), followed.dropped


def _shard_rows(table: SampleTable, samples: np.ndarray) -> ShardRows:
    items = table.samples["item"][samples]
    paths, captions, metadata, _ = zip(*map(ItemText.parse, table.catalogue.records(items)), strict=True)
    keys, ids = table.samples["key"][samples], table.catalogue.rows["content"][items]
    return ShardRows(keys, ids, list(paths), list(captions), list(metadata))
