"""The steps of an epoch: a pure function of the snapshot, the seed, the epoch and the global batch size."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache.hashing import digest_json
from latentcache.sizes import Size
from latentcache.stream.options import ScheduleOptions
from latentcache.stream.order.mix import Mix, Places
from latentcache.stream.order.permutations import draw

MIN_LANES = 64  # blocks being read at a time in each bucket, by all ranks together
_FILLERS = 32  # different samples in one step's padding. Few, so that a rank fetches one and repeats it
_BUCKETS, _ORDER, _FRACTIONS, _SAMPLES = range(4)  # independent uses of the seed

Count = TypeVar("Count", int, np.ndarray)


class Position(NamedTuple):
    """The place before a step. It is the same on all ranks, and holds for any number of them."""

    epoch: int
    step: int = 0
    cursors: tuple[int, ...] = ()  # samples taken from each bucket; empty before the first step
    lanes: tuple[int, ...] = ()  # as the epoch began, since they decide its order
    bucket: int = 0
    run_left: int = 0  # steps still to take in `bucket`


class Step(NamedTuple):
    bucket: int
    start: int  # in the bucket's order
    real: int  # samples in the global batch that are not padding
    size: int  # of each rank's batch
    after: Position
    last: bool  # of its epoch


class StepSize(NamedTuple):
    """What decides the shape of a step's tensors."""

    bucket: int
    size: int  # of each rank's batch


class RankSamples(NamedTuple):
    """One rank's samples for some steps of an epoch, one after another."""

    bucket: np.ndarray
    places: Places
    real: np.ndarray  # False for padding
    salt: np.ndarray  # with a sample's key, decides every random choice for it


class Schedule:
    """Cuts the epochs of a mix into steps. Buckets go by their positions in `Mix.buckets`."""

    def __init__(self, mix: Mix, options: ScheduleOptions, world_size: int, factor: int) -> None:
        self.mix, self.options, self.world_size = mix, options, world_size
        self.leftovers = options.leftovers or ("short" if world_size == 1 else "pad")
        self.batch_sizes = [_batch_size(bucket, factor, options) for bucket in mix.buckets]
        self.totals: list[int] = mix.totals.tolist()
        self._global_sizes = [size * world_size for size in self.batch_sizes]
        self._key = int.from_bytes(digest_json(options.seed)[:8], "little")

    def length(self, position: Position) -> int:
        """The steps in this position's epoch, taken and to come."""
        return position.step + position.run_left + sum(self._runs_left(position)) * self.options.run_length

    def steps(self, position: Position) -> Iterator[Step]:
        """The rest of an epoch.

        Each run's bucket is drawn in proportion to the runs that it has left. That interleaves the buckets uniformly,
        and needs nothing but the position.
        """
        epoch, step, _, _, bucket, run_left = position
        cursors = list(position.cursors or [0] * len(self.totals))
        lanes = position.lanes or tuple(_round_up(MIN_LANES, size) for size in self._global_sizes)
        runs, length = self._runs_left(position), self.length(position)
        key = draw(self._key, _BUCKETS, epoch)
        while step < length:
            if not run_left:
                bucket, run_left = self._choose(runs, step, key), self.options.run_length
                runs[bucket] -= 1
            start = cursors[bucket]
            real = self._take(bucket, self.totals[bucket] - start, run_left)
            cursors[bucket] += real
            step, run_left = step + 1, run_left - 1
            after = Position(epoch, step, tuple(cursors), lanes, bucket, run_left)
            yield Step(bucket, start, real, self._size(bucket, real), after, step == length)

    def samples(self, steps: Sequence[Step], rank: int) -> RankSamples:
        """Rank r takes slice r of each global batch."""
        epoch, lanes = steps[0].after.epoch, np.array(steps[0].after.lanes)
        by_step = np.array([(step.bucket, step.start, step.real, step.size) for step in steps], np.int64)
        sizes = by_step[:, -1]
        bucket, start, real_count, size = np.repeat(by_step, sizes, axis=0).T  # from here on, by sample
        in_rank_batch = np.arange(len(size)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        in_global_batch = rank * size + in_rank_batch
        real = in_global_batch < real_count

        copies_of_filler = _divide_up(np.array(self._global_sizes)[bucket], _FILLERS)
        filler = (in_global_batch - real_count) // copies_of_filler % self.mix.totals[bucket]
        index = np.where(real, start + in_global_batch, filler)
        if self.options.shuffle:
            index = self.mix.shuffle(bucket, index, lanes[bucket], draw(self._key, _ORDER, epoch))
        places = self.mix.locate(bucket, index, epoch, draw(self._key, _FRACTIONS))
        salt = draw(draw(self._key, _SAMPLES, epoch), places.repeat)
        return RankSamples(bucket, places, real, salt)

    def step_sizes(self, position: Position) -> list[StepSize]:
        """Each that occurs from this position to the end of its epoch, the largest first."""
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
        """The share of an epoch's samples that have weight 0."""
        if self.leftovers == "drop":
            return 0.0
        spare = 0
        for bucket, total in enumerate(self.totals):
            tail = total % (self._global_sizes[bucket] * self.options.run_length)
            sizes = self._run_sizes(bucket, tail, self.options.run_length) if tail else ()
            spare += sum(step.size for step in sizes) * self.world_size - tail
        return spare / (spare + sum(self.totals))

    def excluded(self) -> list[int]:
        """The buckets that are too small for a single run."""
        return [bucket for bucket, runs in enumerate(self._runs_left(Position(0))) if not runs]

    def _left(self, position: Position) -> list[int]:
        """The samples of each bucket that remain once the current run is over."""
        taken = list(position.cursors or [0] * len(self.totals))
        taken[position.bucket] += position.run_left * self._global_sizes[position.bucket]
        return [max(total - cursor, 0) for total, cursor in zip(self.totals, taken, strict=True)]

    def _runs_left(self, position: Position) -> list[int]:
        run_samples = [size * self.options.run_length for size in self._global_sizes]
        pairs = zip(self._left(position), run_samples, strict=True)
        return [left // run if self.leftovers == "drop" else _divide_up(left, run) for left, run in pairs]

    def _choose(self, runs: list[int], step: int, key: int) -> int:
        if step == 0 and self.options.largest_first:
            return self.step_sizes(Position(0))[0].bucket
        edges = list(accumulate(runs))
        return bisect_right(edges, draw(key, step) % edges[-1] if self.options.shuffle else 0)

    def _take(self, bucket: int, left: int, run_left: int) -> int:
        """A bucket's last run shares what is left evenly among its steps."""
        return min(self._global_sizes[bucket], _divide_up(left, run_left))

    def _size(self, bucket: int, real: int) -> int:
        return max(_divide_up(real, self.world_size), 1) if self.leftovers == "short" else self.batch_sizes[bucket]

    def _run_sizes(self, bucket: int, left: int, length: int) -> Iterator[StepSize]:
        for run_left in range(length, 0, -1):
            real = self._take(bucket, left, run_left)
            left -= real
            yield StepSize(bucket, self._size(bucket, real))

    def _by_pixels(self, step: StepSize) -> tuple[int, int, int]:
        """A sort key without ties."""
        width, height = self.mix.buckets[step.bucket]
        return step.size * width * height, width * height, step.bucket


def _batch_size(bucket: Size, factor: int, options: ScheduleOptions) -> int:
    if options.token_budget is None:
        return options.batch_size or 1
    token_side = factor * options.patch_size
    tokens = _divide_up(bucket.width, token_side) * _divide_up(bucket.height, token_side)
    fitting = max(options.token_budget // tokens, 1)
    return min(fitting, options.batch_size or fitting)


def _divide_up(value: Count, divisor: int) -> Count:
    return -(-value // divisor)


def _round_up(value: int, multiple: int) -> int:
    return _divide_up(value, multiple) * multiple
