"""Steps in which all ranks share a bucket. Rank r takes slice r of each global batch."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from latentcache.stream.order.permutations import draw
from latentcache.stream.order.schedule import Position, Schedule, Segment, Step, StepSize, divide_up


class SameBucketSchedule(Schedule):
    def length(self, position: Position) -> int:
        return position.step + position.run_left + sum(self._runs_left(position)) * self.options.run_length

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """Each run's bucket is drawn in proportion to the runs that it has left.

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
        """The samples of each bucket that remain once the current run is over."""
        taken = self._cursors(position)
        taken[position.bucket] += position.run_left * self._global_sizes[position.bucket]
        return [max(total - cursor, 0) for total, cursor in zip(self.totals, taken, strict=True)]

    def _runs_left(self, position: Position) -> list[int]:
        pairs = zip(self._left(position), self._global_sizes, strict=True)
        return [self._whole(left, size * self.options.run_length) for left, size in pairs]

    def _choose(self, runs: list[int], step: int, key: int) -> int:
        if step == 0 and self.options.largest_first:
            return self.step_sizes(Position(0))[0].bucket
        edges = list(accumulate(runs))
        return bisect_right(edges, draw(key, step) % edges[-1] if self.options.shuffle else 0)

    def _take(self, bucket: int, left: int, run_left: int) -> int:
        """A bucket's last run shares what is left evenly among its steps."""
        return min(self._global_sizes[bucket], divide_up(left, run_left))

    def _size(self, bucket: int, real: int) -> int:
        return max(divide_up(real, self.world_size), 1) if self.leftovers == "short" else self.batch_sizes[bucket]

    def _run_sizes(self, bucket: int, left: int, length: int) -> Iterator[StepSize]:
        for run_left in range(length, 0, -1):
            real = self._take(bucket, left, run_left)
            left -= real
            yield StepSize(bucket, self._size(bucket, real))
