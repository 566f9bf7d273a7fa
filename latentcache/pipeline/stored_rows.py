"""The rows of a snapshot, as companions are planned where there is no source."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.reader import read_rows

_REMOTE_READERS = 16


def stored_rows(cache: Cache) -> tuple[np.ndarray, list[np.ndarray]]:
    """Every sample's key, and each shard's positions among them. It reads only indexes."""

    def read_keys(position: int) -> np.ndarray:
        return read_rows(cache.storage, cache.shard(position))["key"].copy()

    with ThreadPoolExecutor(_REMOTE_READERS if cache.storage.remote else 1) as pool:
        keys = np.concatenate(list(pool.map(read_keys, range(len(cache.shards)))))
    return keys, np.split(np.arange(len(keys)), np.cumsum(cache.shards["count"], dtype=np.int64)[:-1])
