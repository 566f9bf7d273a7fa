"""The steps of an epoch: a pure function of the snapshot, the seed, the epoch and the sizes of batches.

Each bucket's samples come in one seeded order, and a step takes the next ones of some buckets. The kinds of schedule
differ only in which buckets, and how many.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache.hashing import digest_json
from latentcache.stream.options import ScheduleOptions
from latentcache.stream.order.mix import Locations, Mix
from latentcache.stream.order.permutations import draw

MIN_LANES = 64  # blocks being read at a time in each bucket, by all ranks together
_FILLERS = 32  # different samples in one step's padding. Few, so that a rank fetches one and repeats it
_COUNTED_AT_ONCE = 16_384  # samples, whose arrays then stay in the processor's cache
_BUCKETS, _ORDER, _FRACTIONS, _SAMPLES = range(4)  # independent uses of the seed

Count = TypeVar("Count", int, np.ndarray)


class PackPosition(NamedTuple):
    """A position in a sequence of packs."""

    limits: tuple[int, ...]  # the options that it was planned for
    origin: tuple[int, ...]  # the cursors that it was planned from
    taken: int


class Position(NamedTuple):
    """Where an epoch stands before a step. It is the same on all ranks, and holds for any number of them."""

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
    """One step, as one rank takes it."""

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
    locations: Locations
    real: np.ndarray  # False for padding
    salt: np.ndarray  # with a sample's key, decides every random choice for it


class EpochOrder:
    """The order in which an epoch takes each bucket's list, however that is cut into steps."""

    def __init__(self, options: ScheduleOptions, epoch: int) -> None:
        self._shuffle, self._epoch, self._key = options.shuffle, epoch, _seed_key(options.seed)
        self._fractions_key = draw(self._key, _FRACTIONS)

    def locate(self, mix: Mix, bucket: np.ndarray, position: np.ndarray, lanes: np.ndarray) -> Locations:
        """Return where the samples that come at these positions of their buckets are stored."""
        return mix.locate(bucket, self._index(mix, bucket, position, lanes), self._epoch, self._fractions_key)

    def salt(self, mix: Mix, repeat: np.ndarray) -> np.ndarray:
        """Return random bits for each repeat. A change of data numbers the repeats anew, so it gives other bits."""
        return draw(draw(self._key, _SAMPLES, self._epoch, *[mix.changes] * bool(mix.changes)), repeat)

    def taken(self, mix: Mix, cursors: Sequence[int], lanes: Sequence[int]) -> np.ndarray:
        """Count how often each sample comes before these cursors."""
        times = np.zeros(mix.counts.sum(), np.min_scalar_type(mix.most_repeats))
        for number, cursor in enumerate(cursors):
            for start in range(0, cursor, _COUNTED_AT_ONCE):
                position = np.arange(start, min(start + _COUNTED_AT_ONCE, cursor))
                bucket = np.full(len(position), number)
                index = self._index(mix, bucket, position, np.full(len(position), lanes[number]))
                sample, _ = mix.entries(bucket, index, self._epoch, self._fractions_key)
                np.add.at(times, sample, times.dtype.type(1))
        return times

    def unseen(self, mix: Mix, seen: np.ndarray) -> np.ndarray:
        """Return the bits for `Mix.rest`, given how often each sample has come."""
        return mix.unseen(seen, self._epoch, self._fractions_key)

    def _index(self, mix: Mix, bucket: np.ndarray, position: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        return mix.shuffle(bucket, position, lanes, draw(self._key, _ORDER, self._epoch)) if self._shuffle else position


class Schedule(ABC):
    """Cuts the epochs of a mix into steps. Buckets go by their positions in `Mix.buckets`."""

    def __init__(self, mix: Mix, options: ScheduleOptions, world_size: int, factor: int, frame_factor: int) -> None:
        self.mix, self.options, self.world_size = mix, options, world_size
        self.leftovers = options.leftovers or ("short" if world_size == 1 else "pad")
        token_side = factor * options.patch_size  # in pixels
        self.tokens: list[int] = []  # in one sample of each bucket, with its references
        self._pixels: list[int] = []
        for bucket in mix.buckets:
            parts = [(part.latent_frames(frame_factor), *part.size) for part in bucket.parts]
            self.tokens.append(sum(f * divide_up(w, token_side) * divide_up(h, token_side) for f, w, h in parts))
            self._pixels.append(sum(f * w * h for f, w, h in parts))
        self.batch_sizes = [_batch_size(tokens, options) for tokens in self.tokens]
        self.totals: list[int] = mix.totals.tolist()
        self._global_sizes = [size * world_size for size in self.batch_sizes]
        self._key = _seed_key(options.seed)

    @abstractmethod
    def length(self, position: Position) -> int:
        """Return the number of steps in this position's epoch, taken and to come."""

    @abstractmethod
    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """Yield one rank's steps for the rest of an epoch."""

    @abstractmethod
    def step_sizes(self, position: Position) -> list[StepSize]:
        """Return each size that occurs on any rank in the rest of an epoch, the largest first."""

    @abstractmethod
    def padding(self) -> float:
        """Return the share of an epoch's samples that have weight 0."""

    @abstractmethod
    def excluded(self) -> list[int]:
        """Return the buckets that `leftovers="drop"` never shows."""

    def adopt(self, position: Position) -> Position:
        """Turn a position that was saved under other options into one of this schedule."""
        run_left = min(position.run_left, self.options.run_length - 1)
        is_valid = run_left or position.bucket < len(self.totals)  # only a run can be of several buckets
        return position._replace(bucket=position.bucket if is_valid else 0, run_left=run_left)

    def after_change(self, position: Position, numbers: Sequence[int]) -> Position:
        """Return the start of this mix, as the rest of an epoch that had come to `position` in another.

        A run that is under way keeps its steps. `numbers` has the number that each of the other's buckets has here.
        """
        bucket = numbers[position.bucket] if position.bucket < len(numbers) else len(self.totals)
        start = Position(position.epoch)
        cursors, lanes = tuple(self._cursors(start)), self._lanes(start)
        return self.adopt(Position(position.epoch, position.step, cursors, lanes, bucket, position.run_left))

    def samples(self, steps: Sequence[Step]) -> RankSamples:
        """Return the samples that these steps of one rank hold."""
        epoch, lanes = steps[0].after.epoch, np.array(steps[0].after.lanes)
        segments = np.array([segment for step in steps for segment in step.segments], np.int64)
        sizes = Segment(*segments.T).size
        bucket, start, real_count, _, padding_before = np.repeat(segments, sizes, axis=0).T  # from here on, by sample
        in_segment = np.arange(len(bucket)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        real = in_segment < real_count

        copies_of_filler = divide_up(np.array(self._global_sizes)[bucket], _FILLERS)
        filler = (padding_before + in_segment - real_count) // copies_of_filler % np.maximum(self.mix.totals, 1)[bucket]
        order = EpochOrder(self.options, epoch)
        locations = order.locate(self.mix, bucket, np.where(real, start + in_segment, filler), lanes[bucket])
        return RankSamples(bucket, locations, real, order.salt(self.mix, locations.repeat))

    def upcoming_blocks(self, position: Position) -> int:
        """Return one rank's samples in the blocks of neighbours that begin here, or 0 if any block is under way."""
        if len(self.totals) > 1 or not self.options.shuffle:  # the blocks of several buckets hardly ever end together
            return 0
        (cursor,), (lanes,) = position.cursors, position.lanes
        block = min(int(self.mix.blocks[0]), self.totals[0] // lanes)
        return lanes * block // self.world_size if block > 1 and cursor % (lanes * block) == 0 else 0

    def _cursors(self, position: Position) -> list[int]:
        return list(position.cursors or [0] * len(self.totals))

    def _lanes(self, position: Position) -> tuple[int, ...]:
        return position.lanes or tuple(divide_up(MIN_LANES, size) * size for size in self._global_sizes)

    def _steps_key(self, epoch: int) -> int:
        return draw(self._key, _BUCKETS, epoch)

    def _count_groups(self, count: Count, size: Count | int) -> Count:
        """Return the groups of this size that a count gives, with or without a last partial one."""
        return count // size if self.leftovers == "drop" else divide_up(count, size)

    def _by_pixels(self, step: StepSize) -> tuple[int, int, int]:
        """Return a sort key that has no ties."""
        return step.size * self._pixels[step.bucket], self._pixels[step.bucket], step.bucket


class SameBucketSchedule(Schedule):
    """Steps in which all ranks share a bucket. Rank r takes slice r of each global batch."""

    def length(self, position: Position) -> int:
        return position.step + position.run_left + sum(self._runs_left(position)) * self.options.run_length

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """Yield the steps, drawing each run's bucket in proportion to the runs that it has left.

        That interleaves the buckets uniformly, and needs nothing but the position.
        """
        epoch, step, bucket, run_left = position.epoch, position.step, position.bucket, position.run_left
        cursors, lanes = self._cursors(position), self._lanes(position)
        runs, length, key = self._runs_left(position), self.length(position), self._steps_key(epoch)
        while step < length:
            if not run_left:
                bucket, run_left = self._choose(runs, step, key), self.options.run_length
                runs[bucket] -= 1
            real = self._take(bucket, self.totals[bucket] - cursors[bucket], run_left)
            size = self._size(bucket, real)
            real_before = min(rank * size, real)
            own = min(real - real_before, size)
            segment = Segment(bucket, cursors[bucket] + real_before, own, size, rank * size - real_before)
            cursors[bucket] += real
            step, run_left = step + 1, run_left - 1
            yield Step([segment], real, Position(epoch, step, tuple(cursors), lanes, bucket, run_left), step == length)

    def step_sizes(self, position: Position) -> list[StepSize]:
        found, run_length = set(), self.options.run_length
        for bucket, (left, runs) in enumerate(zip(self._left(position), self._runs_left(position), strict=True)):
            if runs > 1:
                found.add(StepSize(bucket, self.batch_sizes[bucket]))
            if runs:
                left_for_last_run = left - (runs - 1) * run_length * self._global_sizes[bucket]
                found.update(self._run_sizes(bucket, left_for_last_run, run_length))
        if position.run_left:
            left = self.totals[position.bucket] - position.cursors[position.bucket]
            found.update(self._run_sizes(position.bucket, left, position.run_left))
        return sorted(found, key=self._by_pixels, reverse=True)

    def padding(self) -> float:
        if self.leftovers == "drop":
            return 0.0
        spare = 0
        for bucket, total in enumerate(self.totals):
            tail = total % (self._global_sizes[bucket] * self.options.run_length)
            sizes = self._run_sizes(bucket, tail, self.options.run_length) if tail else ()
            spare += sum(step.size for step in sizes) * self.world_size - tail
        return spare / (spare + sum(self.totals))

    def excluded(self) -> list[int]:
        return [bucket for bucket, runs in enumerate(self._runs_left(Position(0))) if not runs]

    def adopt(self, position: Position) -> Position:
        has_bucket = position.bucket < len(self.totals)
        return super().adopt(position if has_bucket else position._replace(bucket=0, run_left=0))

    def _left(self, position: Position) -> list[int]:
        """Return the samples of each bucket that remain once the current run is over."""
        taken = self._cursors(position)
        taken[position.bucket] += position.run_left * self._global_sizes[position.bucket]
        return [max(total - cursor, 0) for total, cursor in zip(self.totals, taken, strict=True)]

    def _runs_left(self, position: Position) -> list[int]:
        pairs = zip(self._left(position), self._global_sizes, strict=True)
        return [self._count_groups(left, size * self.options.run_length) for left, size in pairs]

    def _choose(self, runs: list[int], step: int, key: int) -> int:
        if step == 0 and self.options.largest_first:
            return self.step_sizes(Position(0))[0].bucket
        edges = list(accumulate(runs))
        return bisect_right(edges, draw(key, step) % edges[-1] if self.options.shuffle else 0)

    def _take(self, bucket: int, left: int, run_left: int) -> int:
        """Return the samples that a step takes. A bucket's last run shares what is left evenly among its steps."""
        return min(self._global_sizes[bucket], divide_up(left, run_left))

    def _size(self, bucket: int, real: int) -> int:
        return max(divide_up(real, self.world_size), 1) if self.leftovers == "short" else self.batch_sizes[bucket]

    def _run_sizes(self, bucket: int, left: int, length: int) -> Iterator[StepSize]:
        for run_left in range(length, 0, -1):
            real = self._take(bucket, left, run_left)
            left -= real
            yield StepSize(bucket, self._size(bucket, real))


def _seed_key(seed: int) -> int:
    return int.from_bytes(digest_json(seed)[:8], "little")


def _batch_size(tokens: int, options: ScheduleOptions) -> int:
    if options.token_budget is None:
        return options.batch_size or 1
    fitting = max(options.token_budget // tokens, 1)
    return min(fitting, options.batch_size or fitting)


def divide_up(value: Count, divisor: Count | int) -> Count:
    return -(-value // divisor)
