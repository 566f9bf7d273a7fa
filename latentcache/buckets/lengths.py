"""Buckets in time: how long a video's clips are, and where they begin. Both count frames at the clips' rate."""

import re
from typing import NamedTuple, Self

import numpy as np

from latentcache.checks import whole_number
from latentcache.errors import UsageError

_RULE = re.compile(r"(head|chunk)|uniform:([0-9]{1,9})")
_MOST_SPREAD = 100_000


class ChosenClips(NamedTuple):
    """A row for each clip or still, by input and then by start."""

    inputs: np.ndarray  # positions among those that were given
    frames: np.ndarray
    starts: np.ndarray


class Clipping(NamedTuple):
    """The lengths and the number of clips that are taken from a video."""

    lengths: tuple[int, ...]  # that a video may take, shortest first
    most: int | None  # clips of one video; None takes all that fit end to end

    @classmethod
    def parse(cls, frames: tuple[int, ...], rule: object) -> Self:
        """Read --frames and --clips.

        Beside other lengths, 1 is for stills: as a last resort for videos it would hide that they are too short.
        """
        match = _RULE.fullmatch(rule.strip().lower()) if isinstance(rule, str) else None
        if not match:
            raise UsageError(f"--clips must be head, chunk or uniform:N, such as uniform:4, not {rule!r}.")
        most = whole_number("The N of --clips uniform:N", int(match[2] or 1), most=_MOST_SPREAD)
        return cls(tuple(length for length in frames if length > 1) or (1,), None if match[1] == "chunk" else most)

    @property
    def rule(self) -> str:
        """The way to take clips, as --clips spells it."""
        return {None: "chunk", 1: "head"}.get(self.most, f"uniform:{self.most}")

    def choose(self, counts: np.ndarray) -> ChosenClips:
        """Return the clips of videos with so many frames, each long enough for one. A count of 0 stands for a still.

        All of one video's clips have the longest length that fits it.
        """
        lengths = np.array([1, *self.lengths])[np.searchsorted(self.lengths, counts, side="right")]
        last_starts = (counts - lengths).clip(0)
        clips = last_starts // lengths + 1 if self.most is None else np.minimum(self.most, last_starts + 1)
        inputs = np.repeat(np.arange(len(counts)), clips)
        numbers = np.arange(len(inputs)) - (np.cumsum(clips) - clips)[inputs]
        if self.most is None:
            return ChosenClips(inputs, lengths[inputs], numbers * lengths[inputs])
        return ChosenClips(inputs, lengths[inputs], numbers * last_starts[inputs] // (clips[inputs] - 1).clip(1))
