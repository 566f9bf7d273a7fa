"""Cutting any number of samples into packs, as a few hundred patterns that are each used many times.

Saved states rely on the result, so it must never change. It uses integer arithmetic alone.
"""

from typing import NamedTuple

import numpy as np

from latentcache.stream.order.permutations import draw

_VARIETY = 256  # about the patterns that an epoch has, if it has that many packs
_TRIES = 6
_FULL_ENOUGH = 100  # a pattern that wastes less than one part in so many is taken at once


class Patterns(NamedTuple):
    samples: np.ndarray  # for each pattern and bucket
    ends: np.ndarray  # for each pattern, the packs of it and of those before it

    @property
    def packs(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def of(self, packs: np.ndarray) -> np.ndarray:
        """For each of these packs, its samples of each bucket."""
        return self.samples[np.searchsorted(self.ends, packs, "right")]


def cut(counts: np.ndarray, tokens: np.ndarray, budget: int, most: int) -> Patterns:
    """Patterns that hold exactly the `counts` of the buckets, in at most `budget` tokens and `most` samples each."""
    left, patterns, uses = counts.copy(), list[np.ndarray](), list[int]()
    most_uses = max(int(left @ tokens) // budget, int(left.sum()) // most) // _VARIETY + 1
    while left.any():
        pattern = _best_pattern(left, tokens, budget, most, len(patterns))
        used = pattern > 0
        uses.append(min(int((left[used] // pattern[used]).min()), most_uses))
        patterns.append(pattern)
        left -= uses[-1] * pattern
    return Patterns(np.array(patterns, np.int32).reshape(-1, len(counts)), np.cumsum(uses, dtype=np.int64))


def _best_pattern(left: np.ndarray, tokens: np.ndarray, budget: int, most: int, number: int) -> np.ndarray:
    tried = []
    for attempt in range(_TRIES):
        tried.append(_pattern(left, tokens, budget, most, draw(0, number, attempt)))
        if (budget - tried[-1] @ tokens) * _FULL_ENOUGH < budget or tried[-1].sum() == most:
            break
    return max(tried, key=lambda pattern: int(pattern @ tokens))


def _pattern(left: np.ndarray, tokens: np.ndarray, budget: int, most: int, key: int) -> np.ndarray:
    """The longest sample goes first, while there are short ones to fill its gap. The rest mirror what is left."""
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
