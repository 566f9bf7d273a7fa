"""Which snapshots a saved state's epoch is made of."""

import logging
from collections.abc import Mapping

import numpy as np

from latentcache.cache import Cache
from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.hashing import ID, digest
from latentcache.stream.state import Pin, State

logger = logging.getLogger(__name__)

_SKIPPED = "Snapshot %d of %s is gone, so the rest of its epoch is skipped."


def shards_checksum(cache: Cache, text_hashes: np.ndarray | None = None) -> str:
    """Equal for snapshots that list the same shards with the same repeats, whatever fields and columns they have.

    Saved states hold it, so what goes into it must never change.
    """
    shards = cache.shards
    roles = np.array([(subset.repeats, subset.validation) for subset in cache.snapshot.subsets], "<i8")
    text_hashes = np.zeros(len(shards), ID) if text_hashes is None else text_hashes
    columns = (shards["hash"], text_hashes, shards["subset"].astype("<i8"), roles)
    return digest(b"".join(column.tobytes() for column in columns)).hex()


def pin_of(cache: Cache) -> Pin:
    return Pin(cache.snapshot.number, shards_checksum(cache), cache.snapshot.lineage)


def caches_for(saved: State, caches: Mapping[str, Cache], *, may_move: bool) -> dict[str, Cache] | None:
    """The open caches where they fit, and older snapshots where not. None if those are gone and the stream may move."""
    if len(saved.pins) != len(caches):
        raise UsageError(f"This state is for {len(saved.pins)} caches, but the stream reads {len(caches)}.")
    found = {}
    for (label, cache), pin in zip(caches.items(), saved.pins, strict=True):
        found[label] = _cache_for(cache, pin, may_move=may_move, mid_epoch=bool(saved.position.step))
    present = {label: cache for label, cache in found.items() if cache is not None}
    return present if len(present) == len(caches) else None


def pinned_caches(saved: State, caches: Mapping[str, Cache]) -> dict[str, Cache] | None:
    """The very snapshots that a state names, with the fields that they had. None if one is gone."""
    found = dict(caches)
    for (label, cache), pin in zip(caches.items(), saved.pins, strict=True):
        if pin.lineage == cache.snapshot.lineage and pin.number != cache.snapshot.number:
            try:
                found[label] = Cache(cache.storage, pin.number)
            except MissingError:
                logger.warning(_SKIPPED, pin.number, cache.storage.root)
                return None
            if not _is_named_by(pin.checksum, found[label]):  # a copy that has gone its own way since
                found[label] = cache
    return found


def _cache_for(cache: Cache, pin: Pin, *, may_move: bool, mid_epoch: bool) -> Cache | None:
    number, checksum, lineage = pin
    if _is_named_by(checksum, cache):
        return cache
    root = cache.storage.root
    foreign = LatentCacheError(f"This state is for snapshot {number} of another cache than {root}. Check the path.")
    if lineage != cache.snapshot.lineage or number == cache.snapshot.number:
        raise foreign
    if may_move and not mid_epoch:
        return cache
    moved = f"This state is for snapshot {number}, but the stream reads snapshot {cache.snapshot.number} of {root}."
    try:
        older = Cache(cache.storage, number)
    except MissingError:
        if not may_move:
            remedy = "Pass new_snapshot='next_epoch' to begin the next epoch at once."
            raise LatentCacheError(f"{moved} Snapshot {number} is gone. {remedy}") from None
        logger.warning(_SKIPPED, number, root)
        return None
    if not _is_named_by(checksum, older):
        raise foreign
    if shards_checksum(older) == shards_checksum(cache):
        return cache
    if not may_move:
        raise LatentCacheError(
            f"{moved} Open snapshot {number} to stay on it, "
            "or pass new_snapshot='next_epoch' to move once its epoch ends."
        )
    return older


def _is_named_by(checksum: str, cache: Cache) -> bool:
    """Earlier releases saved the checksum of the snapshot's header, and then one that took in the column `text`."""
    if checksum in (cache.snapshot.checksum, shards_checksum(cache)):
        return True
    text = cache.snapshot.column("text")
    return text is not None and checksum == shards_checksum(cache, cache.companions[text]["hash"])
