"""The steps of an epoch: a pure function of the snapshot, the seed, the epoch and the global batch size."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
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


class RankSamples(NamedTuple):
    """One rank's samples for some steps of an epoch, one after another."""

    bucket: np.ndarray
    places: Places
    real: np.ndarray
    salt: np.ndarray  # with a sample's key, decides every random choice for it


class Schedule:
    def __init__(self, mix: Mix, pacing: ScheduleOptions, world_size: int, factor: int) -> None:
        self.mix, self.pacing, self.world_size = mix, pacing, world_size
        self.leftovers = pacing.leftovers or ("short" if world_size == 1 else "pad")
        self.batch_sizes = [_batch_size(bucket, factor, pacing) for bucket in mix.buckets]
        self.totals: list[int] = mix.totals.tolist()
        self._global = [size * world_size for size in self.batch_sizes]
        self._key = int.from_bytes(digest_json(pacing.seed)[:8], "little")

    def length(self, position: Position) -> int:
        """The steps in this position's epoch, taken and to come."""
        return position.step + position.run_left + sum(self._runs_left(position)) * self.pacing.run_length

    def steps(self, position: Position) -> Iterator[Step]:
        """The rest of an epoch.

        Each run's bucket is drawn in proportion to the runs that it has left. That interleaves the buckets uniformly,
        and needs nothing but the position.
        """
        epoch, step, _, _, bucket, run_left = position
        cursors = list(position.cursors or [0] * len(self.totals))
        lanes = position.lanes or tuple(_round_up(MIN_LANES, size) for size in self._global)
        runs, length, key = self._runs_left(position), self.length(position), draw(self._key, _BUCKETS, epoch)
        while step < length:
            if not run_left:
                bucket, run_left = self._choose(runs, step, key), self.pacing.run_length
                runs[bucket] -= 1
            start = cursors[bucket]
            real = self._take(bucket, self.totals[bucket] - start, run_left)
            cursors[bucket] += real
            step, run_left = step + 1, run_left - 1
            after = Position(epoch, step, tuple(cursors), lanes, bucket, run_left)
            yield Step(bucket, start, real, self._size(bucket, real), after, step == length)

    def slots(self, steps: Sequence[Step], rank: int) -> RankSamples:
        """Rank r takes slice r of each global batch."""
        epoch, lanes = steps[0].after.epoch, np.array(steps[0].after.lanes)
        columns = np.array([step[:4] for step in steps], np.int64)
        sizes = columns[:, 3]
        bucket, start, real, size = np.repeat(columns, sizes, axis=0).T
        slot = rank * size + np.arange(len(size)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        filler = (slot - real) // _divide_up(np.array(self._global)[bucket], _FILLERS) % self.mix.totals[bucket]
        index = np.where(slot < real, start + slot, filler)
        if self.pacing.shuffle:
            index = self.mix.shuffle(bucket, index, lanes[bucket], draw(self._key, _ORDER, epoch))
        places = self.mix.locate(bucket, index, epoch, draw(self._key, _FRACTIONS))
        return RankSamples(bucket, places, slot < real, draw(draw(self._key, _SAMPLES, epoch), places.repeat))

    def sizes(self, position: Position) -> list[tuple[int, int]]:
        """Every (bucket, batch size) from this position to the end of its epoch, the largest first."""
        found = set()
        for bucket, (left, runs) in enumerate(zip(self._left(position), self._runs_left(position), strict=True)):
            run_length = self.pacing.run_length
            if runs > 1:
                found.add((bucket, self.batch_sizes[bucket]))
            if runs:
                found.update(self._run_sizes(bucket, left - (runs - 1) * run_length * self._global[bucket], run_length))
        if position.run_left:
            left = self.totals[position.bucket] - position.cursors[position.bucket]
            found.update(self._run_sizes(position.bucket, left, position.run_left))
        return sorted(found, key=lambda pair: self._load(*pair), reverse=True)

    def padding(self) -> float:
        """The share of an epoch's samples that have weight 0."""
        if self.leftovers == "drop":
            return 0.0
        spare = 0
        for bucket, total in enumerate(self.totals):
            tail = total % (self._global[bucket] * self.pacing.run_length)
            sizes = self._run_sizes(bucket, tail, self.pacing.run_length) if tail else ()
            spare += sum(size for _, size in sizes) * self.world_size - tail
        return spare / (spare + sum(self.totals))

    def excluded(self) -> list[int]:
        """The buckets that are too small for a single run."""
        return [bucket for bucket, runs in enumerate(self._runs_left(Position(0))) if not runs]

    def _left(self, position: Position) -> list[int]:
        """The samples of each bucket that remain once the current run is over."""
        taken = list(position.cursors or [0] * len(self.totals))
        taken[position.bucket] += position.run_left * self._global[position.bucket]
        return [max(total - cursor, 0) for total, cursor in zip(self.totals, taken, strict=True)]

    def _runs_left(self, position: Position) -> list[int]:
        pairs = zip(self._left(position), (size * self.pacing.run_length for size in self._global), strict=True)
        return [left // run if self.leftovers == "drop" else _divide_up(left, run) for left, run in pairs]

    def _choose(self, runs: list[int], step: int, key: int) -> int:
        if step == 0 and self.pacing.largest_first:
            return self.sizes(Position(0))[0][0]
        edges = list(accumulate(runs))
        return bisect_right(edges, draw(key, step) % edges[-1] if self.pacing.shuffle else 0)

    def _take(self, bucket: int, left: int, run_left: int) -> int:
        """A bucket's last run shares what is left evenly among its steps."""
        return min(self._global[bucket], _divide_up(left, run_left))

    def _size(self, bucket: int, real: int) -> int:
        return max(_divide_up(real, self.world_size), 1) if self.leftovers == "short" else self.batch_sizes[bucket]

    def _run_sizes(self, bucket: int, left: int, length: int) -> Iterator[tuple[int, int]]:
        for run_left in range(length, 0, -1):
            real = self._take(bucket, left, run_left)
            left -= real
            yield bucket, self._size(bucket, real)

    def _load(self, bucket: int, size: int) -> tuple[int, int, int]:
        width, height = self.mix.buckets[bucket]
        return size * width * height, width * height, bucket


def _batch_size(bucket: tuple[int, int], factor: int, pacing: ScheduleOptions) -> int:
    if pacing.token_budget is None:
        return pacing.batch_size or 1
    width, height = (_divide_up(side, factor * pacing.patch_size) for side in bucket)
    fitting = max(pacing.token_budget // (width * height), 1)
    return min(fitting, pacing.batch_size or fitting)


def _divide_up(value: Count, divisor: int) -> Count:
    return -(-value // divisor)


def _round_up(value: int, multiple: int) -> int:
    return _divide_up(value, multiple) * multiple
