"""What a bucket list costs a dataset in crop and padding, and which list to recommend."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import ceil, lcm
from typing import NamedTuple

import numpy as np

from latentcache.buckets import PRESETS, BucketOptions, choose_buckets, cropped_share
from latentcache.buckets.geometry import area, can_be_encoded, tally_buckets
from latentcache.declarations import OPTIONS
from latentcache.errors import UsageError
from latentcache.sizes import Bucket, Size

FITTED_COUNTS = (1, 2, 3, 4, 6, 8, 12, 17, 24, 32)
_AREA_TOLERANCE = 0.1  # a list of larger or smaller buckets is another resolution, and not a better list
_WORTH_A_FLAG = 0.001  # of waste


@dataclass(frozen=True)
class SampleSizes:
    """One row for each image or clip at each resolution."""

    sizes: np.ndarray  # (N, 2), of the source images
    resolutions: np.ndarray
    repeats: np.ndarray  # how often an epoch shows it: 0 for validation
    scale: float = 1.0  # the samples that each row stands for, where only some were read
    fit_to: np.ndarray | None = None  # the sizes that a list is fitted to, if not those of the rows
    frames: np.ndarray | int = 1
    references: np.ndarray | None = None  # their sizes, as a shard table names them

    def by_resolution(self) -> dict[int, np.ndarray]:
        return {side: self.resolutions == side for side in np.unique(self.resolutions).tolist()}


class Headcount(NamedTuple):
    images: int
    shown: int  # in an epoch, with repeats


@dataclass(frozen=True)
class BucketUse:
    """The samples in one bucket, and what it does to them."""

    size: Size
    images: int
    shown: int  # in an epoch, with repeats
    mean_crop: float | None = None  # None if none of its samples was read
    worst_crop: float | None = None
    enlarged: int = 0  # images
    worst_enlargement: float = 1.0  # of a side; 1 if none is enlarged
    frames: int = 1
    references: tuple[Size, ...] = ()

    @property
    def bucket(self) -> Bucket:
        return Bucket(*self.size, self.frames, self.references)

    @property
    def name(self) -> str:
        return self.bucket.name

    def steps(self, batch_size: int) -> int:
        return (self.shown + self.padding(batch_size)) // batch_size

    def padding(self, batch_size: int) -> int:
        """Return the rows that the bucket's last batch has left."""
        return -self.shown % batch_size


@dataclass(frozen=True)
class BucketUsage:
    """Samples in their buckets. `bucket` and `resized` are 0×0 for a sample that has none."""

    samples: SampleSizes
    bucket: np.ndarray
    resized: np.ndarray
    batch_size: int
    headcounts: dict[Bucket, Headcount] | None = None  # exact, where the rows are only some of the samples

    @cached_property
    def placed(self) -> np.ndarray:
        return self.bucket[:, 0] > 0

    @cached_property
    def crops(self) -> np.ndarray:
        return cropped_share(self.bucket, self.resized)

    @cached_property
    def enlargements(self) -> np.ndarray:
        widened, heightened = (self.resized / self.samples.sizes).T
        return np.maximum(widened, heightened).clip(1)

    @cached_property
    def buckets(self) -> list[BucketUse]:
        """The buckets in use, from the tallest to the widest."""
        buckets, index, rows = tally_buckets(self.bucket, self.samples.frames, self.samples.references)
        scale = self.samples.scale

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(index, values, len(buckets))

        def worst(values: np.ndarray) -> np.ndarray:
            result = np.zeros(len(buckets))
            np.maximum.at(result, index, values)
            return result

        shown, share_enlarged = total(self.samples.repeats) * scale, total(self.enlargements > 1) / rows
        mean_crops, worst_crops, enlargements = total(self.crops) / rows, worst(self.crops), worst(self.enlargements)
        exact = self.headcounts or {}
        uses = {
            bucket: BucketUse(bucket.size, *count, frames=bucket.frames, references=bucket.references)
            for bucket, count in exact.items()
        }
        for i, bucket in enumerate(buckets):
            headcount = exact.get(bucket, Headcount(round(rows[i] * scale), round(shown[i])))
            uses[bucket] = BucketUse(
                bucket.size,
                *headcount,
                mean_crop=float(mean_crops[i]),
                worst_crop=float(worst_crops[i]),
                enlarged=round(share_enlarged[i] * headcount.images),
                worst_enlargement=float(enlargements[i]),
                frames=bucket.frames,
                references=bucket.references,
            )
        placed = (use for use in uses.values() if use.size.width)
        return sorted(placed, key=lambda use: (use.size.width / use.size.height, use.bucket))

    @property
    def count(self) -> int:
        return sum(use.images for use in self.buckets)

    @property
    def has_references(self) -> bool:
        return any(use.references for use in self.buckets)

    def by_targets(self) -> "BucketUsage":
        """Return the usage if only the targets' shapes had to agree in a batch."""
        totals: dict[Bucket, Headcount] = {}
        for use in self.buckets:
            images, shown = totals.get(use.bucket.parts[0], (0, 0))
            totals[use.bucket.parts[0]] = Headcount(images + use.images, shown + use.shown)
        return replace(self, samples=replace(self.samples, references=None), headcounts=totals)

    def largest(self, count: int) -> list[BucketUse]:
        """Return the fullest buckets, still from the tallest to the widest."""
        fullest = set(sorted(self.buckets, key=lambda use: -use.images)[:count])
        return [use for use in self.buckets if use in fullest]

    @property
    def enlarged(self) -> int:
        return sum(use.enlarged for use in self.buckets)

    @property
    def refused(self) -> int:
        return round(int((~self.placed).sum()) * self.samples.scale)

    @property
    def mean_crop(self) -> float:
        return float(self.crops[self.placed].mean()) if self.placed.any() else 0.0

    @property
    def steps(self) -> int:
        return sum(use.steps(self.batch_size) for use in self.buckets)

    @property
    def padding(self) -> float:
        """The share of an epoch's batch rows that are padding."""
        return sum(use.padding(self.batch_size) for use in self.buckets) / max(self.steps * self.batch_size, 1)

    def padding_apart(self, ranks: int) -> float:
        """Return the share of padding if each of these ranks takes a bucket of its own."""
        size = self.batch_size // ranks
        steps = ceil(sum(use.steps(size) for use in self.buckets) / ranks)
        return 1 - sum(use.shown for use in self.buckets) / (steps * self.batch_size) if steps else 0.0

    @property
    def waste(self) -> float:
        """Crop, skipped images and padding in one number: the share lost to any of them."""
        offered = max(self.count + self.refused, 1)
        return 1 - (1 - self.mean_crop) * self.count / offered * (1 - self.padding)

    @property
    def fill(self) -> float:
        """The mean bucket area, over the square of the resolution."""
        return float((area(self.bucket) / self.samples.resolutions**2.0).sum() / max(self.placed.sum(), 1))


def try_options(samples: SampleSizes, options: BucketOptions, multiple: int, batch_size: int) -> BucketUsage:
    """Return where the same samples would fall under other options."""
    bucket, resized = np.zeros((2, len(samples.sizes), 2), np.int32)
    if options.min_bucket_size:  # a row may stand for many samples
        options = replace(options, min_bucket_size=ceil(options.min_bucket_size / samples.scale))
    for resolution, rows in samples.by_resolution().items():
        sizes = samples.sizes[rows]
        buckets = choose_buckets(options, resolution, multiple, sizes if samples.fit_to is None else samples.fit_to)
        bucket[rows], resized[rows] = buckets.place_all(sizes)
    unfit = np.flatnonzero(~can_be_encoded(bucket, resized))
    bucket[unfit] = resized[unfit] = 0
    return BucketUsage(samples, bucket, resized, batch_size)


@dataclass(frozen=True)
class Choice:
    """How one set of options does."""

    name: str
    options: BucketOptions
    buckets: int
    mean_crop: float
    skipped: int
    padding: float
    waste: float
    steps: int
    fill: float

    @classmethod
    def of(cls, name: str, options: BucketOptions, usage: BucketUsage) -> "Choice":
        return cls(
            name,
            options,
            buckets=len(usage.buckets),
            mean_crop=usage.mean_crop,
            skipped=usage.refused,
            padding=usage.padding,
            waste=usage.waste,
            steps=usage.steps,
            fill=usage.fill,
        )

    @property
    def is_fitted(self) -> bool:
        return self.name.startswith("fitted")


@dataclass(frozen=True)
class Advice:
    choices: list[Choice]
    recommended: Choice


def advise(usage: BucketUsage, options: BucketOptions, multiple: int) -> Advice:
    """Compare `usage`, which `options` gave, with the default list, fitted lists and presets of the same limits."""
    options = BucketOptions(**{field.name: getattr(options, field.name) for field in fields(BucketOptions)})
    options = replace(options, step=lcm(options.step, multiple))
    plain = replace(options, buckets=None, max_buckets=None, min_bucket_size=None)
    choices = [Choice.of("default" if options == plain else "current", options, usage)]
    for name, tried in _trials(plain, usage.batch_size):
        if name == choices[0].name:
            continue
        try:
            choice = Choice.of(name, tried, try_options(usage.samples, tried, multiple, usage.batch_size))
        except UsageError:  # a preset that this model or these limits rule out
            continue
        # More buckets than the dataset can use give the same list again.
        if not (choice.is_fitted and choices[-1].is_fitted and choice.waste == choices[-1].waste):
            choices.append(choice)
    return Advice(choices, _recommend(choices))


def _recommend(choices: list[Choice]) -> Choice:
    """Pick the least waste among lists of the current area that skip no more than the current or the default one."""
    current_fill = next((choice.fill for choice in choices if choice.buckets), 0)
    fair = [choice for choice in choices if abs(choice.fill - current_fill) <= _AREA_TOLERANCE * current_fill]
    most_skipped = min(choice.skipped for choice in fair if choice is fair[0] or choice.name == "default")
    fair = [choice for choice in fair if choice.skipped <= most_skipped]
    least = min(choice.waste for choice in fair)
    return next(choice for choice in fair if choice.waste <= least + _WORTH_A_FLAG)


def _trials(plain: BucketOptions, batch_size: int) -> Iterator[tuple[str, BucketOptions]]:
    """Yield the options to compare. The simplest come first, and win a near tie."""
    yield "default", plain
    if batch_size > 1:
        yield "merged", replace(plain, min_bucket_size=batch_size)
    for count in FITTED_COUNTS:
        yield f"fitted {count}", replace(plain, max_buckets=count)
    for name in PRESETS:
        yield name, replace(plain, buckets=name, min_side=None, max_side=None)


def flags(options: BucketOptions) -> list[str]:
    """Return the command-line words for the options that are not at their defaults."""
    words = []
    for field in fields(options):
        value = getattr(options, field.name)
        if value == field.default:
            continue
        if isinstance(value, tuple):
            value = ",".join(f"{width}x{height}" for width, height in value)
        words += ["--no-upscale"] if field.name == "upscale" else [OPTIONS[field.name].flag, str(value)]
    return words
