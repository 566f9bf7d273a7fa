"""The steps of an epoch: a pure function of the snapshot, the seed, the epoch and the sizes of batches.

Each bucket's samples come in one seeded order, and a step takes the next ones of some buckets. The kinds of schedule
differ only in which buckets, and how many.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache.hashing import digest_json
from latentcache.stream.options import ScheduleOptions
from latentcache.stream.order.mix import Mix, Places
from latentcache.stream.order.permutations import draw

MIN_LANES = 64  # blocks being read at a time in each bucket, by all ranks together
_FILLERS = 32  # different samples in one step's padding. Few, so that a rank fetches one and repeats it
_BUCKETS, _ORDER, _FRACTIONS, _SAMPLES = range(4)  # independent uses of the seed

Count = TypeVar("Count", int, np.ndarray)


class PackPosition(NamedTuple):
    """The place in a sequence of packs."""

    limits: tuple[int, ...]  # the options that it was planned for
    origin: tuple[int, ...]  # the cursors that it was planned from
    taken: int


class Position(NamedTuple):
    """The place before a step. It is the same on all ranks, and holds for any number of them."""

    epoch: int
    step: int = 0
    cursors: tuple[int, ...] = ()  # samples taken from each bucket; empty before the first step
    lanes: tuple[int, ...] = ()  # as the epoch began, since they decide its order
    bucket: int = 0  # of the current run; one beyond the last for a run of several buckets' leftovers
    run_left: int = 0  # steps still to take in that run
    packs: PackPosition | None = None


class Segment(NamedTuple):
    """The samples of one bucket in a rank's batch. Only a pack has several."""

    bucket: int
    start: int  # in the bucket's order
    real: int  # samples that are not padding; they come first
    size: int
    padding_before: int = 0  # on the ranks before this one


class Step(NamedTuple):
    """As one rank takes it."""

    segments: Sequence[Segment]
    real: int  # samples of all ranks that are not padding
    after: Position
    last: bool  # of its epoch

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)


class StepSize(NamedTuple):
    """What decides the shape of a batch's tensors."""

    bucket: int
    size: int


class RankSamples(NamedTuple):
    """One rank's samples for some steps of an epoch, one after another."""

    bucket: np.ndarray
    places: Places
    real: np.ndarray  # False for padding
    salt: np.ndarray  # with a sample's key, decides every random choice for it


class Schedule(ABC):
    """Cuts the epochs of a mix into steps. Buckets go by their positions in `Mix.buckets`."""

    def __init__(self, mix: Mix, options: ScheduleOptions, world_size: int, factor: int, frame_factor: int) -> None:
        self.mix, self.options, self.world_size = mix, options, world_size
        self.leftovers = options.leftovers or ("short" if world_size == 1 else "pad")
        side, frames = factor * options.patch_size, [bucket.latent_frames(frame_factor) for bucket in mix.buckets]
        pairs = list(zip(mix.buckets, frames, strict=True))
        self.tokens = [count * divide_up(each.width, side) * divide_up(each.height, side) for each, count in pairs]
        self._pixels = [count * each.width * each.height for each, count in pairs]
        self.batch_sizes = [_batch_size(tokens, options) for tokens in self.tokens]
        self.totals: list[int] = mix.totals.tolist()
        self._global_sizes = [size * world_size for size in self.batch_sizes]
        self._key = int.from_bytes(digest_json(options.seed)[:8], "little")

    @abstractmethod
    def length(self, position: Position) -> int:
        """The steps in this position's epoch, taken and to come."""

    @abstractmethod
    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """The rest of an epoch."""

    @abstractmethod
    def step_sizes(self, position: Position) -> list[StepSize]:
        """Each that occurs on any rank from this position to the end of its epoch, the largest first."""

    @abstractmethod
    def padding(self) -> float:
        """The share of an epoch's samples that have weight 0."""

    @abstractmethod
    def excluded(self) -> list[int]:
        """The buckets that `leftovers="drop"` never shows."""

    def adopt(self, position: Position) -> Position:
        """A position that was saved under other options, as one of this schedule."""
        run_left = min(position.run_left, self.options.run_length - 1)
        is_valid = run_left or position.bucket < len(self.totals)  # only a run can be of several buckets
        return position._replace(bucket=position.bucket if is_valid else 0, run_left=run_left)

    def part_way(self, epoch: int, step: int, samples: int) -> Position:
        """Where an epoch stands once about this many samples have been taken, from all buckets alike."""
        total = sum(self.totals)
        cursors = tuple(count * samples // total for count in self.totals)
        return Position(epoch, step, cursors, self._lanes(Position(epoch))) if samples < total else Position(epoch + 1)

    def samples(self, steps: Sequence[Step]) -> RankSamples:
        epoch, lanes = steps[0].after.epoch, np.array(steps[0].after.lanes)
        segments = np.array([segment for step in steps for segment in step.segments], np.int64)
        sizes = Segment(*segments.T).size
        bucket, start, real_count, _, padding_before = np.repeat(segments, sizes, axis=0).T  # from here on, by sample
        in_segment = np.arange(len(bucket)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        real = in_segment < real_count

        copies_of_filler = divide_up(np.array(self._global_sizes)[bucket], _FILLERS)
        filler = (padding_before + in_segment - real_count) // copies_of_filler % self.mix.totals[bucket]
        index = np.where(real, start + in_segment, filler)
        if self.options.shuffle:
            index = self.mix.shuffle(bucket, index, lanes[bucket], draw(self._key, _ORDER, epoch))
        places = self.mix.locate(bucket, index, epoch, draw(self._key, _FRACTIONS))
        salt = draw(draw(self._key, _SAMPLES, epoch), places.repeat)
        return RankSamples(bucket, places, real, salt)

    def _cursors(self, position: Position) -> list[int]:
        return list(position.cursors or [0] * len(self.totals))

    def _lanes(self, position: Position) -> tuple[int, ...]:
        return position.lanes or tuple(divide_up(MIN_LANES, size) * size for size in self._global_sizes)

    def _steps_key(self, epoch: int) -> int:
        return draw(self._key, _BUCKETS, epoch)

    def _whole(self, count: Count, size: Count | int) -> Count:
        """The groups of this size that a count gives, with or without a last partial one."""
        return count // size if self.leftovers == "drop" else divide_up(count, size)

    def _by_pixels(self, step: StepSize) -> tuple[int, int, int]:
        """A sort key without ties."""
        return step.size * self._pixels[step.bucket], self._pixels[step.bucket], step.bucket


def _batch_size(tokens: int, options: ScheduleOptions) -> int:
    if options.token_budget is None:
        return options.batch_size or 1
    fitting = max(options.token_budget // tokens, 1)
    return min(fitting, options.batch_size or fitting)


def divide_up(value: Count, divisor: Count | int) -> Count:
    return -(-value // divisor)
