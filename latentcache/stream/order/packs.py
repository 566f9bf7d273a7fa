"""Steps in which each rank has a pack: samples of several buckets that fill a budget of tokens.

An epoch is one sequence of packs, whatever the number of ranks, and each step takes the next for each rank.

Any number of samples is cut into packs by a few hundred patterns that are each used many times. Saved states rely on
the patterns, so they must never change. They use integer arithmetic alone.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from latentcache.errors import UsageError
from latentcache.stream.options import ScheduleOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import draw, permute
from latentcache.stream.order.schedule import PackPosition, Position, Schedule, Segment, Step, StepSize, divide_up

_VARIETY = 256  # about the patterns that an epoch has, if it has that many packs
_TRIES = 6
_SHUFFLED_AT_ONCE = 1024  # packs; that takes little longer than one
_FULL_ENOUGH = 100  # a pattern that wastes less than one part in so many is taken at once


class _Patterns(NamedTuple):
    samples: np.ndarray  # for each pattern and bucket
    ends: np.ndarray  # for each pattern, the packs of it and of those before it

    @property
    def packs(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def of(self, packs: np.ndarray) -> np.ndarray:
        """Return, for each of these packs, its samples of each bucket."""
        return self.samples[np.searchsorted(self.ends, packs, "right")]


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
        at, run_length = self._pack_position(position), self.options.run_length
        steps = position.step + self._count_groups(self._patterns(at).packs - at.taken, self.world_size)
        return max(self._count_groups(steps, run_length) * run_length, position.step)

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        epoch, lanes, length = position.epoch, self._lanes(position), self.length(position)
        at, cursors = self._pack_position(position), np.array(self._cursors(position))
        patterns = self._patterns(at)
        upcoming = np.zeros(0, np.int64)  # the next packs, shuffled many at a time
        for step in range(position.step + 1, length + 1):
            # The epoch's last run shares what is left evenly among its steps.
            sharing = min(length - step + 1, self.options.run_length)
            count = min(self.world_size, divide_up(patterns.packs - at.taken, sharing))
            if len(upcoming) < count:
                stop = min(at.taken + max(count, _SHUFFLED_AT_ONCE), patterns.packs)
                upcoming = self._shuffled(np.arange(at.taken, stop), patterns.packs, epoch)
            packs, upcoming = patterns.of(upcoming[:count]), upcoming[count:]
            segments = _segments(packs, cursors, rank) or [Segment(int(np.argmin(self.tokens)), 0, 0, 1)]
            cursors += packs.sum(axis=0)
            at = at._replace(taken=at.taken + count)
            after = Position(epoch, step, tuple(cursors.tolist()), lanes, packs=at)
            yield Step(segments, int(packs.sum()), after, step == length)

    def step_sizes(self, position: Position) -> list[StepSize]:
        raise UsageError("Packs have no fixed shapes: each has up to token_budget tokens. Compile with dynamic=True.")

    def padding(self) -> float:
        """Return the share of an epoch's packs that are padding, each of a single sample."""
        capacity = self.length(Position(0)) * self.world_size
        return max(capacity - self._patterns(self._pack_position(Position(0))).packs, 0) / max(capacity, 1)

    def excluded(self) -> list[int]:
        return [] if self.length(Position(0)) else list(range(len(self.totals)))

    def _pack_position(self, position: Position) -> PackPosition:
        """Return the position among packs. What was left under other limits, or unpacked, is cut afresh."""
        if position.packs and position.packs.limits == self._limits:
            return position.packs
        return PackPosition(self._limits, tuple(self._cursors(position)), 0)

    def _patterns(self, at: PackPosition) -> _Patterns:
        return _cut(tuple((self.mix.totals - at.origin).tolist()), tuple(self.tokens), self.budget, self._most)

    def _shuffled(self, numbers: np.ndarray, packs: int, epoch: int) -> np.ndarray:
        if not (self.options.shuffle and len(numbers)):
            return numbers
        asked = np.append(0, numbers)
        found = permute(asked, np.full(len(asked), packs), np.full(len(asked), self._steps_key(epoch), np.uint64))
        return (found[1:] - found[0]) % packs if self.options.largest_first else found[1:]  # pack 0 has the longest


@lru_cache(maxsize=4)
def _cut(counts: tuple[int, ...], tokens: tuple[int, ...], budget: int, most: int) -> _Patterns:
    return _cut_patterns(np.array(counts), np.array(tokens), budget, most)


def _segments(packs: np.ndarray, cursors: np.ndarray, rank: int) -> list[Segment]:
    if rank >= len(packs):
        return []
    starts, sizes = (cursors + packs[:rank].sum(axis=0)).tolist(), packs[rank].tolist()
    return [Segment(bucket, starts[bucket], size, size) for bucket, size in enumerate(sizes) if size]


def _cut_patterns(counts: np.ndarray, tokens: np.ndarray, budget: int, most: int) -> _Patterns:
    """Cut the buckets' `counts` into patterns of at most `budget` tokens and `most` samples each."""
    left, patterns, uses = counts.copy(), list[np.ndarray](), list[int]()
    most_uses = max(int(left @ tokens) // budget, int(left.sum()) // most) // _VARIETY + 1
    while left.any():
        pattern = _best_pattern(left, tokens, budget, most, len(patterns))
        used = pattern > 0
        uses.append(min(int((left[used] // pattern[used]).min()), most_uses))
        patterns.append(pattern)
        left -= uses[-1] * pattern
    return _Patterns(np.array(patterns, np.int32).reshape(-1, len(counts)), np.cumsum(uses, dtype=np.int64))


def _best_pattern(left: np.ndarray, tokens: np.ndarray, budget: int, most: int, number: int) -> np.ndarray:
    tried = []
    for attempt in range(_TRIES):
        tried.append(_pattern(left, tokens, budget, most, draw(0, number, attempt)))
        if (budget - tried[-1] @ tokens) * _FULL_ENOUGH < budget or tried[-1].sum() == most:
            break
    return max(tried, key=lambda pattern: int(pattern @ tokens))


def _pattern(left: np.ndarray, tokens: np.ndarray, budget: int, most: int, key: int) -> np.ndarray:
    """Fill one pack. The longest sample goes first, while short ones can fill its gap; the rest mirror what is left."""
    pattern = np.zeros_like(left)
    pattern[np.argmax(tokens * (left > 0))] = 1
    gap, room = budget - int(pattern @ tokens), most - 1
    fitting = (left - pattern) * (tokens <= gap)
    if fitting.any():
        shares = np.minimum(fitting * gap // (fitting @ tokens), fitting * room // fitting.sum())
        pattern += np.minimum(shares, fitting)
    gap = budget - int(pattern @ tokens)
    for room in range(most - int(pattern.sum()), 0, -1):
        fitting = (left - pattern) * (tokens <= gap)
        edges = np.cumsum(fitting)
        if not edges[-1]:
            break
        bucket = np.searchsorted(edges, draw(key, room) % int(edges[-1]), "right")
        if gap - tokens[bucket] < tokens[fitting > 0].min():  # nothing would follow it, so take the best fit
            bucket = np.argmax(tokens * (fitting > 0))
        pattern[bucket] += 1
        gap -= int(tokens[bucket])
    return pattern
