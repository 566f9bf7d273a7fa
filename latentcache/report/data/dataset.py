"""What a plan and a cache have in common, for those who show them."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from latentcache.buckets import BucketOptions
from latentcache.buckets.usage import BucketUsage
from latentcache.models import Family
from latentcache.sizes import Size

_EXAMPLES = 20  # paths kept for each reason


@dataclass(frozen=True)
class ShownSample:
    """One sample. `crop` is the left and top of its bucket in the resized image."""

    name: str
    caption: str
    size: Size
    bucket: Size
    resized: Size
    crop: tuple[int, int]


@dataclass(frozen=True)
class Skipped:
    """The inputs that were left out for one reason, and the first few of their paths."""

    reason: str
    count: int
    examples: list[str]


class Dataset(ABC):
    """Samples in buckets, and the way to their images. A row is a position in `layout`."""

    title: str
    family: Family
    options: BucketOptions
    layout: BucketUsage
    resolutions: list[int]
    size: int  # of the cache, in bytes
    skipped: list[Skipped]
    background: tuple[int, int, int] = (255, 255, 255)
    max_pixels: int | None = None

    @abstractmethod
    def load(self, rows: list[int]) -> Iterator[tuple[int, ShownSample, bytes | None]]:
        """Each of these rows, in any order, with its image file if that can still be read."""

    @property
    def about(self) -> str:
        """One line to go under the title."""
        return f"{self.family.name} at {', '.join(map(str, self.resolutions))}"

    @property
    def skip_count(self) -> int:
        return sum(group.count for group in self.skipped)

    def latent_shape(self, bucket: Size) -> tuple[int, int, int]:
        return self.family.channels, bucket[1] // self.family.factor, bucket[0] // self.family.factor

    def worst_crops(self, count: int) -> list[int]:
        """The rows that lose most, one for each image size."""
        crops = np.where(self.layout.placed, self.layout.crops, 0)
        rows = np.argsort(-crops, kind="stable")[: np.count_nonzero(crops)]
        firsts = np.unique(self.layout.samples.sizes[rows] @ np.array([1 << 32, 1]), return_index=True)[1]
        return rows[np.sort(firsts)[:count]].tolist()

    def spread(self, count: int) -> list[int]:
        """Rows at even intervals from the tallest image to the widest."""
        rows = np.flatnonzero(self.layout.placed)
        widths, heights = self.layout.samples.sizes[rows].T
        count = min(count, len(rows))
        return rows[np.argsort(widths / heights, kind="stable")][
            ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)
        ].tolist()


def last_part(location: object) -> str:
    """A title that does not tell a page's readers where the data lies."""
    return os.path.basename(os.path.abspath(str(location))) or str(location)


def group_skips(skips: Iterable[tuple[str, str]]) -> list[Skipped]:
    """Paths and reasons, by reason, the commonest first."""
    counts: Counter[str] = Counter()
    examples = defaultdict(list)
    for path, reason in skips:
        counts[reason] += 1
        if counts[reason] <= _EXAMPLES:
            examples[reason].append(path)
    return [Skipped(reason, count, examples[reason]) for reason, count in counts.most_common()]
