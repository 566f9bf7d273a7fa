"""How many reference images an edit model takes, and the size that each is given."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

from latentcache.sizes import Size

MULTIPLE = 16  # of each side, in pixels


class ReferenceSize(NamedTuple):
    scaled: Size  # what the picture is resized to, which may stretch it
    size: Size  # what is then cut from its centre


@dataclass(frozen=True)
class ReferenceRule:
    """`fit` takes a picture's width and height, and a resolution. At 1024 it does what the family's pipeline does."""

    fit: Callable[[int, int, int], ReferenceSize]
    most: int | None = None


def stretched(width: int, height: int) -> ReferenceSize:
    """Return the size of a picture that is resized to these sides, less what is over a multiple, and not cut."""
    size = _floored(width, height)
    return ReferenceSize(size, size)


def _floored(width: int, height: int, multiple: int = MULTIPLE) -> Size:
    return Size(*(max(multiple, side - side % multiple) for side in (width, height)))


def shrunk(width: int, height: int, resolution: int, multiple: int = MULTIPLE) -> ReferenceSize:
    """Shrink a picture to the resolution's area if it is larger, and cut it to a multiple."""
    scale = min(1, sqrt(resolution**2 / (width * height)))
    scaled = Size(*(max(multiple, int(side * scale)) for side in (width, height)))
    return ReferenceSize(scaled, _floored(*scaled, multiple))


SHRINKING = ReferenceRule(shrunk)  # FLUX.2's
