"""Which samples go into each shard of a merge, and under which keys."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from latentcache.cache import Snapshot
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import read_rows
from latentcache.errors import LatentCacheError
from latentcache.hashing import digest_rows, first_words
from latentcache.ops.merging.inputs import Input
from latentcache.options import Options
from latentcache.pipeline.plan.shards import UNDERSIZED

_READERS = 8

Fullness = Callable[[float, int], float]  # of a shard with this many bytes and samples


class ShardPart(NamedTuple):
    """Some rows of one of an input's shards."""

    position: int
    rows: range | np.ndarray
    keys: np.ndarray | None = None  # of those rows, if any is new

    def cut(self, start: int, stop: int) -> "ShardPart":
        return ShardPart(self.position, self.rows[start:stop], None if self.keys is None else self.keys[start:stop])


@dataclass(eq=False)
class PlannedShard:
    """Its parts have one subset and one bucket."""

    input: Input
    parts: list[ShardPart]

    @property
    def count(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def first(self) -> np.void:
        """The row of its first part in the input's shard table."""
        return self.input.cache.shards[self.parts[0].position]

    @property
    def bucket(self) -> list[int]:
        return [int(self.first[side]) for side in ("width", "height", "frames")]

    @property
    def is_whole(self) -> bool:
        """Whether it has just the samples and the keys of one of the input's shards."""
        return len(self.parts) == 1 and self.parts[0].keys is None and self.count == self.first["count"]

    def origins(self) -> np.ndarray:
        """Each sample's place among the input's."""
        return np.concatenate([self.input.starts[part.position] + np.asarray(part.rows) for part in self.parts])


class MergePlan(NamedTuple):
    inputs: Sequence[Input]
    shards: list[PlannedShard]
    rekeyed: dict[Input, int]  # how many samples get a new key, for the inputs that have any


def plan_merge(inputs: Sequence[Input], header: Snapshot) -> MergePlan:
    """It reads only indexes, and none for a lone input."""
    options = Options.from_stored(header.options.only("shard_megabytes"))
    shards = list[PlannedShard]()
    with ThreadPoolExecutor(_READERS) as pool:
        keys = _KeyRegister(pool)
        for number, each in enumerate(inputs):
            with explaining_removal(each.cache.storage, each.snapshot.number):
                shards += _pack(each, keys.parts(each, number, each is inputs[-1]), options.fullness)
    if not shards:
        raise LatentCacheError("These caches hold no samples. `latentcache info` shows what they hold.")
    return MergePlan(inputs, shards, keys.changed)


class _KeyRegister:
    """Hands out keys that no earlier input has. It holds half of each key: a false match only renames a sample."""

    def __init__(self, pool: Executor) -> None:
        self._pool, self._taken = pool, np.zeros(0, "<u8")
        self.changed: dict[Input, int] = {}

    def parts(self, each: Input, number: int, is_last: bool) -> list[ShardPart]:
        """An input's selected samples, by shard."""
        parts = [ShardPart(position, each.selected(position)) for position in range(len(each.cache.shards))]
        parts = [part for part in parts if len(part.rows)]
        if is_last and not len(self._taken):
            return parts
        salt, taken = f"{each.snapshot.lineage}/{number}".encode(), [self._taken]

        def with_keys(part: ShardPart) -> tuple[ShardPart, int]:
            keys = read_rows(each.cache.storage, each.cache.shard(part.position))["key"][np.asarray(part.rows)]
            changed = self._make_distinct(keys, salt)
            if not is_last:
                taken.append(first_words(keys))
            return part._replace(keys=keys) if changed else part, changed

        keyed = list(self._pool.map(with_keys, parts))
        if changed := sum(count for _, count in keyed):
            self.changed[each] = changed
        self._taken = np.concatenate(taken)
        self._taken.sort()
        return [part for part, _ in keyed]

    def _make_distinct(self, keys: np.ndarray, salt: bytes) -> int:
        clashing = np.flatnonzero(self._are_taken(keys))
        changed = len(clashing)
        while len(clashing):
            keys[clashing] = digest_rows(salt, keys[clashing])
            clashing = clashing[self._are_taken(keys[clashing])]
        return changed

    def _are_taken(self, keys: np.ndarray) -> np.ndarray:
        words = first_words(keys)
        return self._taken.searchsorted(words, "right") > self._taken.searchsorted(words, "left")


def _pack(each: Input, parts: Sequence[ShardPart], fullness: Fullness) -> Iterator[PlannedShard]:
    """A shard that stays at least half full stays a shard. The rest of each subset and bucket is packed evenly."""
    cache = each.cache
    sizes = cache.shards["size"] + sum(table["size"] for table in cache.column_tables.values())
    sample_bytes = (sizes / cache.shards["count"]).tolist()
    groups = cache.shards[["subset", "width", "height", "frames"]].tolist()
    remainders: dict[object, list[ShardPart]] = defaultdict(list)

    def fill(part: ShardPart) -> float:
        return fullness(sample_bytes[part.position] * len(part.rows), len(part.rows))

    for part in parts:
        if fill(part) >= UNDERSIZED:
            yield PlannedShard(each, [part])
        else:
            remainders[groups[part.position]].append(part)
    for small in remainders.values():
        yield from (PlannedShard(each, run) for run in _even_runs(small, ceil(sum(map(fill, small)))))


def _even_runs(parts: list[ShardPart], count: int) -> Iterator[list[ShardPart]]:
    """The same rows in `count` runs whose lengths differ by one at most."""
    total = sum(len(part.rows) for part in parts)
    lengths = iter(np.diff(np.arange(count + 1) * total // count).tolist())
    run, room = list[ShardPart](), next(lengths)
    for part in parts:
        while len(part.rows):
            taken = min(room, len(part.rows))
            run.append(part.cut(0, taken))
            part, room = part.cut(taken, len(part.rows)), room - taken
            if not room:
                yield run
                run, room = [], next(lengths, 0)
