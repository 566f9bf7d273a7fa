"""Steps in which each rank has a pack: samples of several buckets that fill a budget of tokens.

An epoch is one sequence of packs, whatever the number of ranks, and each step takes the next for each rank.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from latentcache.errors import UsageError
from latentcache.stream.options import ScheduleOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.patterns import Patterns, cut
from latentcache.stream.order.permutations import permute
from latentcache.stream.order.schedule import PackPosition, Position, Schedule, Segment, Step, StepSize, divide_up


class PackSchedule(Schedule):
    def __init__(self, mix: Mix, options: ScheduleOptions, world_size: int, factor: int, frame_factor: int) -> None:
        super().__init__(mix, options, world_size, factor, frame_factor)
        assert options.token_budget is not None
        self.budget, self._most = options.token_budget, options.batch_size or options.token_budget
        self._limits = (self.budget, self._most, options.patch_size)
        if max(self.tokens) > self.budget:
            raise UsageError(
                f"A sample of {mix.buckets[np.argmax(self.tokens)].name} has {max(self.tokens):,} tokens, so no pack "
                f"of token_budget={self.budget} holds it. Raise the budget, or leave such samples out with where=."
            )

    def length(self, position: Position) -> int:
        place, run_length = self._place(position), self.options.run_length
        steps = position.step + self._whole(self._patterns(place).packs - place.taken, self.world_size)
        return max(self._whole(steps, run_length) * run_length, position.step)

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        epoch, lanes, length = position.epoch, self._lanes(position), self.length(position)
        place, cursors = self._place(position), np.array(self._cursors(position))
        patterns = self._patterns(place)
        for step in range(position.step + 1, length + 1):
            # The epoch's last run shares what is left evenly among its steps.
            sharing = min(length - step + 1, self.options.run_length)
            count = min(self.world_size, divide_up(patterns.packs - place.taken, sharing))
            packs = patterns.of(self._shuffled(place.taken + np.arange(count), patterns.packs, epoch))
            segments = _segments(packs, cursors, rank) or [Segment(int(np.argmin(self.tokens)), 0, 0, 1)]
            cursors += packs.sum(axis=0)
            place = place._replace(taken=place.taken + count)
            after = Position(epoch, step, tuple(cursors.tolist()), lanes, packs=place)
            yield Step(segments, int(packs.sum()), after, step == length)

    def step_sizes(self, position: Position) -> list[StepSize]:
        raise UsageError("Packs have no fixed shapes: each has up to token_budget tokens. Compile with dynamic=True.")

    def padding(self) -> float:
        """Of an epoch's packs, since one that is padding holds a single sample."""
        seats = self.length(Position(0)) * self.world_size
        return max(seats - self._patterns(self._place(Position(0))).packs, 0) / max(seats, 1)

    def excluded(self) -> list[int]:
        return [] if self.length(Position(0)) else list(range(len(self.totals)))

    def _place(self, position: Position) -> PackPosition:
        """What was left under other limits, or without packing, is cut afresh."""
        if position.packs and position.packs.limits == self._limits:
            return position.packs
        return PackPosition(self._limits, tuple(self._cursors(position)), 0)

    def _patterns(self, place: PackPosition) -> Patterns:
        return _cut(tuple((self.mix.totals - place.origin).tolist()), tuple(self.tokens), self.budget, self._most)

    def _shuffled(self, numbers: np.ndarray, packs: int, epoch: int) -> np.ndarray:
        if not (self.options.shuffle and len(numbers)):
            return numbers
        asked = np.append(0, numbers)
        found = permute(asked, np.full(len(asked), packs), np.full(len(asked), self._steps_key(epoch), np.uint64))
        return (found[1:] - found[0]) % packs if self.options.largest_first else found[1:]  # pack 0 has the longest


@lru_cache(maxsize=4)
def _cut(counts: tuple[int, ...], tokens: tuple[int, ...], budget: int, most: int) -> Patterns:
    return cut(np.array(counts), np.array(tokens), budget, most)


def _segments(packs: np.ndarray, cursors: np.ndarray, rank: int) -> list[Segment]:
    if rank >= len(packs):
        return []
    starts, sizes = (cursors + packs[:rank].sum(axis=0)).tolist(), packs[rank].tolist()
    return [Segment(bucket, starts[bucket], size, size) for bucket, size in enumerate(sizes) if size]
