"""Buckets in time: how long a video's clips are, and where they begin. Both count frames at the clips' rate."""

import re
from typing import NamedTuple, Self

import numpy as np

from latentcache.checks import whole_number
from latentcache.errors import UsageError

_RULE = re.compile(r"(head|chunk|scenes)|(uniform|slide):([0-9]{1,9})")
_MOST_SPREAD = 100_000


class ChosenClips(NamedTuple):
    """A row for each clip or still."""

    inputs: np.ndarray  # positions among those that were given
    frames: np.ndarray
    starts: np.ndarray


class Clipping(NamedTuple):
    """The lengths and the number of clips that are taken from a video."""

    lengths: tuple[int, ...]  # that a video may take, shortest first
    way: str  # head, chunk, scenes, uniform or slide
    number: int = 1  # the clips of `uniform`, or the frames between the starts of `slide`

    @classmethod
    def parse(cls, frames: tuple[int, ...], rule: object) -> Self:
        """Read --frames and --clips.

        Beside other lengths, 1 is for stills: as a last resort for videos it would hide that they are too short.
        """
        match = _RULE.fullmatch(rule.strip().lower()) if isinstance(rule, str) else None
        if not match:
            raise UsageError(
                f"--clips must be head, chunk, scenes, uniform:N or slide:N, such as uniform:4, not {rule!r}."
            )
        way = match[1] or match[2]
        number = whole_number(f"The N of --clips {way}:N", int(match[3] or 1), most=_MOST_SPREAD)
        lengths = tuple(length for length in frames if length > 1) or (1,)
        return cls(lengths, "head" if (way, number) == ("uniform", 1) else way, number)

    @property
    def rule(self) -> str:
        """The way to take clips, as --clips spells it."""
        return f"{self.way}:{self.number}" if self.way in ("uniform", "slide") else self.way

    def choose(self, counts: np.ndarray) -> ChosenClips:
        """Return the clips of videos or scenes with so many frames, by input and then by start.

        Each is long enough for one, and all its clips have the longest length that fits. A count of 0 is a still.
        """
        lengths = np.array([1, *self.lengths])[np.searchsorted(self.lengths, counts, side="right")]
        last_starts = (counts - lengths).clip(0)
        is_spread = self.way in ("head", "uniform")
        strides = np.full_like(lengths, self.number) if self.way == "slide" else lengths
        clips = np.minimum(self.number, last_starts + 1) if is_spread else last_starts // strides + 1
        inputs = np.repeat(np.arange(len(counts)), clips)
        numbers = np.arange(len(inputs)) - (np.cumsum(clips) - clips)[inputs]
        if is_spread:
            return ChosenClips(inputs, lengths[inputs], numbers * last_starts[inputs] // (clips[inputs] - 1).clip(1))
        return ChosenClips(inputs, lengths[inputs], numbers * strides[inputs])
