"""One snapshot of a cache, open for reading."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from latentcache.cache import layout, tables
from latentcache.cache.history import describe_loss, lost_number, read_tag, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_samples
from latentcache.cache.removal import explaining_removal
from latentcache.cache.sample import Sample
from latentcache.cache.snapshot import Subset, read_snapshot
from latentcache.cache.tables import Skip
from latentcache.errors import LatentCacheError, MissingError
from latentcache.sizes import Size
from latentcache.storage import Location, Storage, open_storage

if TYPE_CHECKING:
    from webdataset import WebDataset

log = logging.getLogger(__name__)


class Cache:
    """One snapshot of a cache: the newest, or the one with this number or tag. Later updates do not change it."""

    def __init__(self, location: Location | Storage, snapshot: int | str | None = None) -> None:
        self.storage = location if isinstance(location, Storage) else open_storage(location)
        number = _resolve(self.storage, snapshot)
        try:
            self.snapshot = read_snapshot(self.storage, number)
        except MissingError:
            layout.require_cache(self.storage)
            raise MissingError(
                f"{self.storage.root} has no snapshot {number}; gc may have removed it. "
                "`latentcache info` lists those that it has."
            ) from None
        self.shards = tables.read_shards(self.storage, self.snapshot.shards, len(self.snapshot.subsets))

    def __len__(self) -> int:
        return int(self.shards["count"].sum(dtype=np.int64))

    def __repr__(self) -> str:
        return f"Cache({self.storage.root!r}, snapshot={self.snapshot.number})"

    @property
    def buckets(self) -> dict[str, int]:
        """The number of samples in each bucket, such as {"1216x832": 12}."""
        return count_by_bucket(self.shards["width"], self.shards["height"], self.shards["count"])

    def shard(self, position: int) -> Shard:
        return tables.shard_of(self.shards[position])

    def companion(self, position: int) -> Shard | None:
        """The text embeddings of a shard's samples."""
        return tables.companion_of(self.shards[position])

    def listed(self) -> list[Shard]:
        """Every shard and companion that this snapshot needs."""
        companions = filter(None, map(tables.companion_of, self.shards))
        empty_caption = [self.snapshot.text.empty] if self.snapshot.text else []
        return [*map(tables.shard_of, self.shards), *companions, *empty_caption]

    def samples(self) -> Iterator[Sample]:
        """Every sample, checked, in stored order."""
        with explaining_removal(self.storage, self.snapshot.number):
            for row in self.shards:
                yield from read_samples(self.storage, tables.shard_of(row))

    def skipped(self) -> Iterator[Skip]:
        """The inputs that are not samples, with their reasons."""
        with explaining_removal(self.storage, self.snapshot.number):
            yield from tables.read_skipped(self.storage, self.snapshot.skipped)

    def shard_urls(
        self, bucket: str | None = None, subset: str | None = None, *, validation: bool = False
    ) -> list[str]:
        """The tars of this snapshot, or those of one bucket ("1216x832") or one subset.

        Held-out samples are left out, unless `subset` names them. `validation=True` gives only those.
        """
        chosen = [_is_chosen(each, subset, bool(validation)) for each in self.snapshot.subsets]
        return [
            self.storage.url(tables.shard_of(row).tar)
            for row in self.shards
            if chosen[row["subset"]] and bucket in (None, f"{row['width']}x{row['height']}")
        ]

    def webdataset(
        self, bucket: str | None = None, subset: str | None = None, *, validation: bool = False, **options: object
    ) -> "WebDataset":
        """A stock `webdataset.WebDataset` over these shards, with their members decoded and "latents" normalised."""
        from latentcache.cache.stock import stock_pipeline

        urls = self.shard_urls(bucket, subset, validation=validation)
        if not urls:
            raise LatentCacheError(
                f"No shard has bucket={bucket!r}, subset={subset!r} and validation={validation}. "
                "See `latentcache info`."
            )
        return stock_pipeline(self.storage, self.snapshot, urls, options)


def count_by_bucket(widths: np.ndarray, heights: np.ndarray, counts: np.ndarray | None = None) -> dict[str, int]:
    """Totals by bucket name, from the tallest bucket to the widest."""
    # One number for each bucket, since numbers are much quicker to sort than rows.
    codes, bucket_of = np.unique(widths.astype(np.int64) << 32 | heights.astype(np.int64), return_inverse=True)
    buckets = [Size(*divmod(code, 1 << 32)) for code in codes.tolist()]
    totals = dict(zip(buckets, np.bincount(bucket_of, counts), strict=True))
    buckets.sort(key=lambda bucket: bucket.width / bucket.height)
    return {f"{bucket.width}x{bucket.height}": int(totals[bucket]) for bucket in buckets}


def _is_chosen(subset: Subset, name: str | None, validation: bool) -> bool:
    if name is None:
        return subset.validation == validation
    if validation:
        return subset.validation and not subset.full_names.isdisjoint([name, f"{name}/validation"])
    return name in subset.full_names


def _resolve(storage: Storage, snapshot: int | str | None) -> int:
    if isinstance(snapshot, str) and not snapshot.isdecimal():
        number = read_tag(storage, snapshot)
        if number is None:
            layout.require_cache(storage)
            raise MissingError(f"{storage.root} has no tag {snapshot!r}. `latentcache info` lists its tags.")
        return number
    if snapshot is not None:
        return int(snapshot)
    lost, numbers = lost_number(storage), usable_numbers(storage)
    if lost and not numbers:
        raise MissingError(describe_loss(storage, lost))
    if lost:
        log.warning("%s Until then, the older snapshot %d is read.", describe_loss(storage, lost), numbers[-1])
    if not numbers:
        layout.require_cache(storage)
        raise MissingError(f"{storage.root} has no finished snapshot. Run `latentcache encode` to finish it.")
    return numbers[-1]
