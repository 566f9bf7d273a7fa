"""Lists of bucket sizes: generated from an area budget, or written by the user."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, isqrt

from latentcache.buckets.geometry import MAX_RESOLUTION, MAX_SIDE, Pair
from latentcache.checks import number, whole_number
from latentcache.errors import UsageError
from latentcache.sizes import Size

LEAST_FILL_PERCENT = 90  # of the area budget, for a size that fitting may choose


@dataclass(frozen=True)
class Limits:
    """What the sizes of a generated list keep to."""

    resolution: int
    step: int
    max_aspect: float
    min_side: int | None = None
    max_side: int | None = None

    def __post_init__(self) -> None:
        whole_number("--resolution", self.resolution, most=MAX_RESOLUTION)
        check_limits(self.step, self.max_aspect, self.min_side, self.max_side)
        if self.step > self.resolution:
            raise UsageError(f"The step, {self.step}, exceeds the resolution, {self.resolution}. Lower --step.")
        if not self.generate():
            raise UsageError(
                f"No bucket at resolution {self.resolution} lies within --min-side and --max-side. Widen them."
            )

    def generate(self, eighths: int = 8) -> tuple[Size, ...]:
        """For each side, the longest other side within the budget, at so many eighths of the resolution."""
        budget = (self.resolution * eighths) ** 2 // 64
        longest = self._round_down(self.max_side or MAX_SIDE)
        square = min(self._round_down(isqrt(budget)), longest)
        sizes = [Size(side, min(self._round_down(budget // side), longest)) for side in self._sides()]
        return self._allowed([Size(square, square), *sizes])

    def ladder(self) -> tuple[tuple[Size, ...], ...]:
        """The lists for images that are too small for the full one, largest first."""
        rungs = (self.generate(eighths) for eighths in range(7, 1, -1))
        return tuple(rung for rung in rungs if rung)

    def candidates(self) -> tuple[Size, ...]:
        """What fitting chooses from: the generated list, and every size that nearly fills the budget."""
        budget = self.resolution**2
        sizes = list(self.generate())
        for width in self._sides():
            height = self._round_down(budget // width)
            while 100 * width * height >= LEAST_FILL_PERCENT * budget:
                sizes.append(Size(width, height))
                height -= self.step
        return self._allowed(sizes)

    def _round_down(self, side: int) -> int:
        return side // self.step * self.step

    def _sides(self) -> range:
        longest = int(min(self.resolution * self.max_aspect**0.5 + 1, MAX_SIDE))
        return range(self.step, longest + 1, self.step)

    def _allowed(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        """The sizes within the limits, each both ways round."""
        shortest, longest = self.min_side or 1, self.max_side or MAX_SIDE
        good = [s for s in sizes if shortest <= min(s) and max(s) <= longest and max(s) / min(s) <= self.max_aspect]
        return largest_first(good + [Size(height, width) for width, height in good])


def check_limits(step: int, max_aspect: float, min_side: int | None, max_side: int | None) -> None:
    whole_number("--step", step, most=MAX_SIDE)
    number("--max-aspect", max_aspect, 1, inf)
    shortest = 1 if min_side is None else whole_number("--min-side", min_side, most=MAX_SIDE)
    longest = MAX_SIDE if max_side is None else whole_number("--max-side", max_side, most=MAX_SIDE)
    if shortest > longest:
        raise UsageError(f"--min-side {min_side} exceeds --max-side {max_side}. Swap them.")


def largest_first(sizes: Iterable[Pair]) -> tuple[Size, ...]:
    """The order that settles ties: the larger bucket, then the squarer, so that rotating an image changes nothing."""
    distinct = {Size(*size) for size in sizes}
    return tuple(sorted(distinct, key=lambda size: (-size.width * size.height, max(size), size.height)))


def parse_sizes(sizes: str | Iterable[Pair]) -> tuple[Size, ...]:
    """Read "512x512,1024x512", or check a sequence of pairs."""
    try:
        entries = [part for part in sizes.split(",") if part.strip()] if isinstance(sizes, str) else list(sizes)
    except TypeError:
        raise UsageError(f"{sizes!r} is not a list of buckets. Write it as 512x512,1024x512.") from None
    if not entries:
        raise UsageError("The list of buckets is empty. Write it as 512x512,1024x512.")
    return tuple(map(_parse_size, entries))


def _parse_size(entry: object) -> Size:
    if isinstance(entry, str):
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", entry)
        sides = list(map(int, match.groups())) if match else []
    else:
        sides = list(entry) if isinstance(entry, Iterable) else []
    if len(sides) != 2:
        raise UsageError(f"{entry!r} is not a bucket. Give its width and height, as in 1024x512.")
    width = whole_number("A bucket's width", sides[0], most=MAX_SIDE)
    height = whole_number("A bucket's height", sides[1], most=MAX_SIDE)
    return Size(width, height)
