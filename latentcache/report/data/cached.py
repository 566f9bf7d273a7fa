"""A cache as a dataset to show: exact counts from its shard table, the rest from some samples, and their sources."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentcache import limits
from latentcache.arrays import random_rows, split_by
from latentcache.buckets.geometry import tally_buckets
from latentcache.buckets.stats import BucketUsage, Headcount, SampleSizes
from latentcache.cache import Cache, Sample, layout, tables
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.sample import LATENT, REFERENCES
from latentcache.cache.stand_ins import is_stand_in, revealed
from latentcache.checks import whole_number
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.hashing import digest_blocks
from latentcache.models import get_family
from latentcache.options import MODULE, Options
from latentcache.phrases import group_skips, plain
from latentcache.progress import progress_bar
from latentcache.report.data.dataset import Dataset, ShownSample, last_part
from latentcache.report.data.statistics import moments
from latentcache.report.pictures import Reel
from latentcache.sizes import Bucket
from latentcache.sources import Item, Source, SourceOptions, open_sources
from latentcache.storage import Location, is_remote, needs_plug_in, open_storage
from latentcache.storage.inputs import File, blocks

if TYPE_CHECKING:  # a source's report does without it
    from torch import Tensor

log = logging.getLogger(__name__)

_RATES = (1e-6, 1e6)  # frames a second that a valid cache stays within


class _Original(NamedTuple):
    """A sample's source file. Only the very bytes that were encoded count as that."""

    name: str
    content: str  # the hash of those bytes


class _Reading(NamedTuple):
    """What is kept of a sample that was read."""

    shown: ShownSample
    original: _Original
    moments: np.ndarray


class CachedDataset(Dataset):
    """Reads up to `most` samples, chosen at random. `sources` replaces the locations that the cache remembers."""

    def __init__(self, cache: Cache, batch_size: int, most: int, sources: Sequence[Location] | None = None) -> None:
        whole_number("--batch-size", batch_size, most=2**24)
        whole_number("--samples", most, most=2**40)
        if not len(cache):
            raise LatentCacheError(f"{cache.storage.root} has no samples to show. Encode some images into it.")
        snapshot = revealed(cache, MODULE).snapshot
        self.cache, self.title = cache, last_part(cache.storage.root)
        self.options = Options.from_stored(snapshot.options)
        self.family = self.options.family if snapshot.model == self.options.model else get_family(snapshot.model)
        self.resolutions = sorted({subset.resolution for subset in snapshot.subsets})
        self.cache_bytes = cache.size
        self.skip_groups = group_skips(cache.skipped())
        self._originals = _Originals(snapshot.options.sources, sources, self.options.source_options)
        self._shards, self._positions = random_rows(cache.shards["count"], most)
        self._readings = self._read_all()
        self.moments = np.stack([reading.moments for reading in self._readings])
        self.usage = self._usage(batch_size)

    @property
    def about(self) -> str:
        snapshot = self.cache.snapshot
        day = time.strftime("%d %B %Y", time.gmtime(snapshot.created))
        return f"Snapshot {snapshot.number}, {day} · {super().about}"

    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, File | None]]:
        rows_made_from = defaultdict(list)
        for row in rows:
            rows_made_from[self._readings[row].original].append(row)
        for original, data in self._originals.read(rows_made_from):
            yield from ((row, self._readings[row].shown, data) for row in rows_made_from[original])

    def decode(self, rows: list[int], vae: Location | None, device: str | None) -> dict[int, Reel]:
        """Return the pictures of these rows' latents, in the same order."""
        from latentcache.api import cache_vae
        from latentcache.models.devices import choose_device
        from latentcache.models.vae.decoding import decode_clips

        if not rows:
            return {}
        module = cache_vae(self.cache, vae, choose_device(device))
        decoded = {}
        with progress_bar("Decoding", len(rows), "latents", shown=True) as bar:
            for row, sample in zip(sorted(rows), self._samples(np.sort(rows)), strict=True):
                arrays = sample.arrays()
                names = [LATENT, *REFERENCES[: len(self._readings[row].shown.references)]]
                raws = (_batch_of_one(arrays[name]) for name in names)
                frames, *shown = (decode_clips(module, raw if raw.ndim == 5 else raw.unsqueeze(2))[0] for raw in raws)
                reel = Reel.of(frames[len(frames) // 2], frames if len(frames) > 1 else ())
                decoded[row] = reel._replace(references=[still for [still] in shown])
                bar.update()
        return {row: decoded[row] for row in rows}

    def _samples(self, sorted_rows: np.ndarray) -> Iterator[Sample]:
        for number, positions in split_by(self._shards[sorted_rows], self._positions[sorted_rows]):
            shard, first = self.cache.shard(number), int(positions[0])
            index = read_rows(self.cache.storage, shard, first, int(positions[-1]) + 1)
            yield from read_samples(self.cache.storage, shard, index[positions - first])

    def _read_all(self) -> list[_Reading]:
        shards, readings = self.cache.shards[self._shards], []
        buckets = list(map(tables.bucket_of, shards))
        with progress_bar("Reading", len(buckets), "samples", shown=True) as bar:
            for bucket, sample in zip(buckets, self._samples(np.arange(len(buckets))), strict=True):
                readings.append(self._reading(sample, bucket))
                bar.update()
        return readings

    def _reading(self, sample: Sample, bucket: Bucket) -> _Reading:
        description, latent = sample.described(), sample.arrays().get(LATENT)
        if latent is None or latent.shape != self.latent_shape(bucket) or not np.isfinite(latent).all():
            raise sample.invalid("latent")
        stored = [getattr(sample.arrays().get(name), "shape", None) for name in REFERENCES[: len(bucket.references)]]
        has_sizes = tuple(each.size for each in description.references) == bucket.references
        if not has_sizes or stored != list(map(self.latent_shape, bucket.parts[1:])):
            raise sample.invalid("references")
        is_timed = _RATES[0] < description.fps < _RATES[1] or (description.fps, bucket.frames) == (0, 1)
        if not (is_timed and 0 <= description.frame_start < 2**31):
            raise sample.invalid("timing")
        shown = ShownSample.of(description, sample.caption.decode(errors="replace"), bucket.frames)
        *_, right, bottom = shown.box
        is_inside = right <= shown.resized.width and bottom <= shown.resized.height
        if shown.bucket != bucket.size or 0 in shown.size or not is_inside:
            raise sample.invalid("sizes")
        (normalised,) = self.cache.snapshot.normalisation.apply(_batch_of_one(latent)).numpy()
        return _Reading(shown, _Original(description.path, description.content), moments(normalised))

    def _usage(self, batch_size: int) -> BucketUsage:
        shards, subsets = self.cache.shards, self.cache.snapshot.subsets
        shard_repeats = np.array([0 if subset.validation else subset.repeats for subset in subsets])[shards["subset"]]
        shard_resolutions = np.array([subset.resolution for subset in subsets])[shards["subset"]]

        buckets, shard_buckets, _ = tally_buckets(_bucket_sizes(self.cache), shards["frames"], shards["references"])
        images = np.bincount(shard_buckets, shards["count"]).astype(int).tolist()
        times_shown = np.bincount(shard_buckets, shards["count"] * shard_repeats).astype(int).tolist()
        headcounts = dict(zip(buckets, map(Headcount, images, times_shown), strict=True))

        read = [reading.shown for reading in self._readings]
        samples = SampleSizes(
            sizes=np.array([sample.size for sample in read]),
            resolutions=shard_resolutions[self._shards],
            repeats=shard_repeats[self._shards],
            scale=len(self.cache) / len(read),
            frames=shards["frames"][self._shards],
            references=shards["references"][self._shards],
        )
        bucket, resized = np.array([sample.bucket for sample in read]), np.array([sample.resized for sample in read])
        return BucketUsage(samples, bucket, resized, batch_size, headcounts)


def is_cache(location: str) -> bool:
    return (is_remote(location) or os.path.isdir(location)) and layout.is_cache(open_storage(location))


def _bucket_sizes(cache: Cache) -> np.ndarray:
    return np.column_stack([cache.shards["width"], cache.shards["height"]])


def _batch_of_one(latent: np.ndarray) -> "Tensor":
    import torch

    return torch.tensor(latent)[None].float()


class _Originals:
    """Finds the files that a cache's samples were made from.

    A wrong location is an error if it is `given`, and only a warning if the cache `remembered` it.
    """

    def __init__(self, remembered: Sequence[str], given: Sequence[Location] | None, options: SourceOptions) -> None:
        self._options = replace(options, masks=None, pairs=None, references=tuple(options.reference_names))
        self._sources: Sequence[Source | str] = open_sources(given, self._options) if given else remembered

    def read(self, originals: Collection[_Original]) -> Iterator[tuple[_Original, File | None]]:
        """Yield each original once, with its file if a source still has it."""
        unread = set(originals)
        if not unread:
            return
        for item in self._items({original.name for original in unread}):
            try:
                found = _Original(item.name, digest_blocks(blocks(item.image, limits.VIDEO_BYTES)).hex())
            except BadInputError:
                continue
            if found in unread:
                unread.remove(found)
                yield found, item.image
            if not unread:
                return
        yield from ((original, None) for original in unread)

    def _items(self, names: set[str]) -> Iterator[Item]:
        for location in self._sources:
            if isinstance(location, str) and needs_plug_in(location):
                # An untrusted cache must not choose a host for ssh:// and its like to log in to.
                log.warning(f"The source images are at {plain(location)}. To show them, pass that address as --source.")
                continue
            if isinstance(location, str) and is_stand_in(location):
                log.warning("This copy does not say where its source images are. To show them, pass --source.")
                continue
            try:
                source = location if isinstance(location, Source) else open_sources([location], self._options)[0]
                yield from _find_items(source, names)
            except LatentCacheError as error:
                log.warning(f"The source images cannot be shown. {error} If they have moved, pass --source.")


def _find_items(source: Source, names: set[str]) -> Iterator[Item]:
    """Yield the items of these names. A loose file is a unit of its own name, but an archive must be searched."""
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
