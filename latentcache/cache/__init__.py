"""The format on disk: shards, indexes and snapshots. It knows nothing of images or models."""

from latentcache.cache.cache import Cache
from latentcache.cache.column import Column
from latentcache.cache.index import Shard
from latentcache.cache.sample import Sample
from latentcache.cache.shard import ShardWriter
from latentcache.cache.snapshot import Snapshot, Subset
from latentcache.cache.tables import Skip

__all__ = ["Cache", "Column", "Sample", "Shard", "ShardWriter", "Skip", "Snapshot", "Subset"]
