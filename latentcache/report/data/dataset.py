"""What sources and a cache have in common, for those who show them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcache.buckets.geometry import aspect, cropped_share, packed
from latentcache.buckets.stats import Advice, BucketUsage, advise
from latentcache.cache.sample import Description, Reference
from latentcache.models import Family
from latentcache.options import Options
from latentcache.phrases import SkipGroup, counted
from latentcache.redaction import without_secrets
from latentcache.sizes import Bucket, Corner, Size
from latentcache.storage.inputs import File


@dataclass(frozen=True)
class ShownSample:
    name: str
    caption: str
    size: Size
    bucket: Size
    resized: Size
    crop: Corner  # of its bucket, in the resized image
    frames: int = 1
    fps: float = 0.0  # 0 for a still
    start: int = 0  # in frames at that rate
    references: tuple[Reference, ...] = ()
    reference_files: Sequence[File] = ()  # where a source is at hand

    @classmethod
    def of(cls, description: Description, caption: str, frames: int = 1) -> Self:
        """Describe a stored sample's first variant."""
        return cls(
            shorten(description.path),
            shorten(caption),
            description.file_size,
            description.bucket,
            description.resized,
            description.crops[0].corner,
            frames,
            description.fps,
            int(description.frame_start),
            description.references,
        )

    @property
    def timing(self) -> str:
        """Which frames of its video a clip has."""
        begins, ends = self.start / self.fps, (self.start + self.frames) / self.fps
        return f"{counted(self.frames, 'frame')} at {self.fps:g} fps, {begins:.2f} to {ends:.2f} s"

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The crop's left, top, right and bottom."""
        left, top = self.crop
        return left, top, left + self.bucket.width, top + self.bucket.height

    @property
    def cropped_share(self) -> float:
        return float(cropped_share(np.array(self.bucket), np.array(self.resized)))


class Dataset(ABC):
    """Samples in buckets, and the way to their images. A row is a position in `usage`."""

    title: str
    family: Family
    options: Options
    resolutions: list[int]
    usage: BucketUsage
    cache_bytes: int
    skip_groups: list[SkipGroup]

    @abstractmethod
    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, File | None]]:
        """Yield each of these rows, in any order, with its file if that can still be found."""

    @property
    def about(self) -> str:
        """One line to go under the title."""
        where = f" · where {shorten(self.options.where)}" if self.options.where else ""
        lengths = ", ".join(map(str, self.options.frames or ()))
        timing = f" · {lengths} frames at {self.options.rate:g} fps" if lengths else ""
        return f"{self.family.name} at {', '.join(map(str, self.resolutions))}{timing}{where}"

    @property
    def skip_count(self) -> int:
        return sum(group.count for group in self.skip_groups)

    def advise(self) -> Advice:
        return advise(self.usage, self.options, self.family.multiple)

    def latent_shape(self, bucket: Bucket) -> tuple[int, ...]:
        """Return the shape in which a bucket's latents are stored."""
        return bucket.latent_shape(self.family.channels, self.family.factor, self.family.frame_factor)

    def worst_crops(self, count: int) -> list[int]:
        """Return the rows that lose most, one for each image size."""
        crops = np.where(self.usage.placed, self.usage.crops, 0)
        worst_first = np.argsort(-crops, kind="stable")[: np.count_nonzero(crops)]
        _, first_of_each_size = np.unique(packed(self.usage.samples.sizes[worst_first]), return_index=True)
        return worst_first[np.sort(first_of_each_size)[:count]].tolist()

    @property
    def is_clip(self) -> np.ndarray:
        return self.usage.placed & (np.asarray(self.usage.samples.frames) > 1)

    @property
    def has_references(self) -> np.ndarray:
        names = self.usage.samples.references
        return self.usage.placed & (False if names is None else names != b"")

    def spread(self, count: int, among: np.ndarray | None = None) -> list[int]:
        """Return rows at even intervals from the tallest image to the widest. `among` has a flag for each row."""
        rows = np.flatnonzero(self.usage.placed if among is None else among)
        tallest_first = rows[np.argsort(aspect(self.usage.samples.sizes[rows]), kind="stable")]
        count = min(count, len(rows))
        middles = (np.arange(count) + 0.5) * len(rows) / max(count, 1)
        return tallest_first[middles.astype(int)].tolist()


def shorten(text: str, length: int = 160) -> str:
    """Cut the middle out of a long text: a path's last part matters as much as its first."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"


def last_part(location: object) -> str:
    """Return a title that does not tell a page's readers where the data is."""
    return os.path.basename(os.path.abspath(without_secrets(str(location)))) or str(location)
