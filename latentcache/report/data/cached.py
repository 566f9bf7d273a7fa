"""A cache as a dataset to show: exact counts from its shard table, and the rest from some of its samples."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from latentcache.api import cache_vae
from latentcache.buckets import tally
from latentcache.buckets.geometry import MAX_IMAGE_SIDE, as_sizes
from latentcache.buckets.usage import BucketUsage, Headcount, SampleSizes
from latentcache.cache import Cache, Sample, layout
from latentcache.cache.reader import read_rows, read_samples
from latentcache.checks import whole_number
from latentcache.errors import BadInputError, DamageError, LatentCacheError
from latentcache.grouping import split_by
from latentcache.hashing import digest
from latentcache.models import decode_latents, get_family
from latentcache.models.devices import choose_device
from latentcache.options import merge_options
from latentcache.progress import progress_bar
from latentcache.report.data.dataset import Dataset, ShownSample, last_part
from latentcache.report.data.statistics import moments
from latentcache.report.markup import shorten
from latentcache.sizes import Corner, Size
from latentcache.skips import group_skips
from latentcache.sources import Item, Source, open_sources
from latentcache.storage import is_remote, open_storage
from latentcache.storage.inputs import content

log = logging.getLogger(__name__)


class CachedDataset(Dataset):
    """Reads up to `most` samples, chosen at random. `sources` replaces the locations that the cache remembers."""

    def __init__(self, cache: Cache, batch_size: int, most: int, sources: Sequence[Any] | None = None) -> None:
        whole_number("--batch-size", batch_size, most=2**24)
        whole_number("--samples", most, most=2**40)
        if not len(cache):
            raise LatentCacheError(f"{cache.storage.root} has no samples to show. Encode some images into it.")
        snapshot, options = cache.snapshot, merge_options(cache.snapshot.options, {}, [])
        self.cache, self.title, self.family = cache, last_part(cache.storage.root), get_family(snapshot.model)
        self.options = options
        self.resolutions = sorted({subset.resolution for subset in snapshot.subsets})
        self.cache_bytes = int(cache.shards["size"].sum() + cache.shards["text_size"].sum())
        self.skip_groups = group_skips(cache.skipped())
        self._source_options = replace(options.source_options, masks=None, pairs=None)
        self._given_sources = open_sources(sources, self._source_options) if sources else None

        chosen = np.sort(np.random.default_rng(0).choice(len(cache), min(most, len(cache)), replace=False))
        ends = np.cumsum(cache.shards["count"], dtype=np.int64)
        self._shards = np.searchsorted(ends, chosen, side="right")
        self._positions = chosen - (ends - cache.shards["count"])[self._shards]
        self._entries: list[ShownSample] = []
        self._files: list[tuple[str, str]] = []  # each row's path, and the hash of its bytes
        self.moments = np.stack(list(self._survey()))
        self.usage = self._usage(batch_size)

    @property
    def about(self) -> str:
        snapshot = self.cache.snapshot
        return (
            f"Snapshot {snapshot.number}, {time.strftime('%d %B %Y', time.gmtime(snapshot.created))} · {super().about}"
        )

    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, bytes | None]]:
        """Only the very bytes that were encoded count as a sample's source."""
        wanted = defaultdict(list)
        for row in rows:
            wanted[self._files[row]].append(row)
        names = {name for name, _ in wanted}
        for item in self._items(names):
            with suppress(BadInputError):
                data = content(item.image)
                for row in wanted.pop((item.name, digest(data).hex()), []):
                    yield row, self._entries[row], data
            if not wanted:
                break
        yield from ((row, self._entries[row], None) for rows in wanted.values() for row in rows)

    def decode(self, rows: list[int], vae: Any = None, device: str | None = None) -> dict[int, Image.Image]:
        module = cache_vae(self.cache, vae, choose_device(device))
        decoded = {}
        with progress_bar("Decoding", len(rows), "latents", shown=True) as bar:
            for row, sample in zip(sorted(rows), self._read(np.sort(rows)), strict=True):
                decoded[row] = decode_latents(module, torch.tensor(sample.arrays()["latent"])[None].float())[0]
                bar.update()
        return decoded

    def _read(self, rows: np.ndarray) -> Iterator[Sample]:
        for number, positions in split_by(self._shards[rows], self._positions[rows]):
            shard, first = self.cache.shard(number), int(positions[0])
            index = read_rows(self.cache.storage, shard, first, int(positions[-1]) + 1)
            yield from read_samples(self.cache.storage, shard, index[positions - first])

    def _survey(self) -> Iterator[np.ndarray]:
        with progress_bar("Reading", len(self._shards), "samples", shown=True) as bar:
            for shard, sample in zip(self._shards, self._read(np.arange(len(self._shards))), strict=True):
                bucket = Size(int(self.cache.shards["width"][shard]), int(self.cache.shards["height"][shard]))
                try:
                    about, raw = sample.description(), sample.arrays()["latent"]
                    if raw.shape != self.latent_shape(bucket) or not np.isfinite(raw).all():
                        raise ValueError("latent")
                    self._entries.append(_entry(about, sample.caption, bucket))
                    self._files.append((str(about["path"]), str(about["content"])))
                except (LookupError, TypeError, ValueError, OverflowError) as error:
                    raise DamageError(f"Sample {sample.key.hex()} is not valid. Encode the cache afresh.") from error
                yield moments(self.cache.snapshot.normalisation.apply(torch.tensor(raw)[None].float())[0].numpy())
                bar.update()

    def _usage(self, batch_size: int) -> BucketUsage:
        table, subsets = self.cache.shards, self.cache.snapshot.subsets
        repeats = np.array([0 if subset.validation else subset.repeats for subset in subsets])[table["subset"]]
        resolutions = np.array([subset.resolution for subset in subsets])[table["subset"]]
        buckets, index, _ = tally(np.column_stack([table["width"], table["height"]]))
        images, shown = (np.bincount(index, table["count"] * times).astype(int).tolist() for times in (1, repeats))
        sizes, bucket, resized = np.array([(e.size, e.bucket, e.resized) for e in self._entries]).transpose(1, 0, 2)
        samples = SampleSizes(sizes, resolutions[self._shards], repeats[self._shards], len(self.cache) / len(sizes))
        counts = dict(zip(as_sizes(buckets), map(Headcount, images, shown), strict=True))
        return BucketUsage(samples, bucket, resized, batch_size, counts)

    def _items(self, names: set[str]) -> Iterator[Item]:
        """The items with these names, from each source that can still be read."""
        remembered = self.cache.snapshot.options.get("sources") or []
        for place in (self._given_sources or remembered) if names else ():
            try:
                source = place if isinstance(place, Source) else open_sources([place], self._source_options)[0]
                yield from _find(source, names)
            except LatentCacheError as error:
                log.warning(f"The source images cannot be shown. {error} If they have moved, pass --source.")


def is_cache(location: str) -> bool:
    return (is_remote(location) or os.path.isdir(location)) and layout.is_cache(open_storage(location))


def _find(source: Source, names: set[str]) -> Iterator[Item]:
    """A file is a unit of its own name, which finds it without reading the others. An archive must be searched."""
    left = set(names)
    for by_name in (True, False):
        for unit in source.units():
            if (unit.name in names) == by_name:
                for item in source.read(unit, left):
                    if item.name in left:
                        left.remove(item.name)
                        yield item
            if not left:
                return


def _entry(about: dict[str, Any], caption: bytes, bucket: Size) -> ShownSample:
    (height, width), (resized_height, resized_width) = about["original_size"], about["resized_size"]
    size, resized = Size(_side(width), _side(height)), Size(_side(resized_width), _side(resized_height))
    top, left = map(int, about["crops"][0][:2])
    if not (0 <= left <= resized[0] - bucket[0] and 0 <= top <= resized[1] - bucket[1]):
        raise ValueError("crop")
    text = shorten(caption.decode(errors="replace"))
    return ShownSample(shorten(str(about["path"])), text, size, bucket, resized, Corner(left, top))


def _side(value: Any) -> int:
    return whole_number("side", value, most=MAX_IMAGE_SIDE)
