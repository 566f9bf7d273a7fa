"""The format on disk: shards, indexes and snapshots. It knows nothing of images or models."""

from latentcache.store.cache import Cache
from latentcache.store.index import Shard
from latentcache.store.shard import Sample, ShardWriter
from latentcache.store.snapshot import Snapshot, Subset, Text
from latentcache.store.tables import Skip

__all__ = ["Cache", "Sample", "Shard", "ShardWriter", "Skip", "Snapshot", "Subset", "Text"]
