"""Which samples of its caches a stream keeps."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from latentcache.cache import Cache
from latentcache.hashing import digest_json
from latentcache.stream.filtering.once import once
from latentcache.stream.filtering.stored import read_selection
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.matches import Matches
from latentcache.stream.ranks import Peers

logger = logging.getLogger(__name__)


def find_matches(caches: Sequence[Cache], options: SelectionOptions, peers: Peers) -> Matches | None:
    """None without a filter."""
    if options.selection is not None:
        return Matches(caches, read_selection(options.selection, caches))
    if options.where is not None:
        return Matches(caches, [_bits(cache, options.where, caches, peers) for cache in caches])
    return None


def _bits(cache: Cache, where: str, mixed: Sequence[Cache], peers: Peers) -> np.ndarray:
    def evaluate() -> bytes:
        from latentcache.cache.fields.sql import select

        return select(cache.fields, where, beside=[other.fields for other in mixed if other is not cache]).tobytes()

    if (store := peers.store()) is not None:
        question = [where, *(each.snapshot.checksum for each in (cache, *mixed))]
        return np.frombuffer(once(store, f"latentcache/where/{digest_json(question).hex()}", evaluate), np.uint8)
    if peers.share.world_size > 1 and cache.storage.remote:
        _warn_of_scans(cache.storage.root)
    return np.frombuffer(evaluate(), np.uint8)


@functools.cache
def _warn_of_scans(root: str) -> None:
    logger.warning(
        "Without a torch.distributed process group, every rank reads the filter's fields from %s. Start the group "
        "before the stream is made, or call save_selection once and give the ranks selection= in place of where=.",
        root,
    )
