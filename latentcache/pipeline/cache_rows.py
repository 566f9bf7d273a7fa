"""Wanted rows that come from caches, for `merge`, `publish` and a repair, and which shards they go into."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import numpy as np

from latentcache.arrays import bit_range, occurrences
from latentcache.cache import Cache, Column, Shard, Snapshot, tables
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import find_damaged, read_rows, salvage_rows
from latentcache.cache.writing import Commit
from latentcache.hashing import ID, IdLookup, digest_rows, first_words
from latentcache.options import Options
from latentcache.pipeline.latents import UNDERSIZED
from latentcache.pipeline.rewrite import NO_ROW, JsonEdit, RowRun
from latentcache.sizes import Bucket
from latentcache.storage import Storage

_READERS = 8
_BYTES_AT_ONCE = 1 << 20  # of a selection


@dataclass(eq=False)
class CacheRows:
    """The samples that are wanted of one cache."""

    cache: Cache
    label: str = ""
    selection: np.ndarray | None = None  # a bit for each sample, in stored order. None selects all
    edit: JsonEdit | None = None
    # The valid rows of its damaged tars. Another row costs its sample if it is a latent, or else only that value.
    valid: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def snapshot(self) -> Snapshot:
        return self.cache.snapshot

    @property
    def root(self) -> str:
        return self.cache.storage.root

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of samples before each shard, and then that of all."""
        return np.cumsum(np.r_[0, self.cache.shards["count"]], dtype=np.int64)

    def selected(self, position: int) -> range | np.ndarray:
        """Return the wanted rows of one shard."""
        start, stop = self.starts[position : position + 2].tolist()
        rows: range | np.ndarray = range(stop - start)
        if self.selection is not None:
            rows = np.flatnonzero(bit_range(self.selection, start, stop)).astype(np.uint32)
        valid = self.valid.get(self.cache.shard(position).tar)
        return rows if valid is None else np.intersect1d(rows, valid)

    def touched(self) -> np.ndarray:
        """Return the positions of the shards that lose a row, or that have damage in any column."""
        found = [np.zeros(0, np.int64)]
        if self.selection is not None:
            unfilled = np.flatnonzero(self.selection != 0xFF)
            for part in np.array_split(unfilled, len(unfilled) // _BYTES_AT_ONCE + 1):
                byte, bit = np.nonzero(np.unpackbits(~self.selection[part, None], axis=1, bitorder="little"))
                rows = part[byte] * 8 + bit
                found.append(np.unique(np.searchsorted(self.starts, rows[rows < self.starts[-1]], "right") - 1))
        damaged = IdLookup(np.array([bytes.fromhex(tar[-36:-4]) for tar in self.valid], ID))
        for table in (self.cache.shards, *self.cache.column_tables.values()) if self.valid else ():
            found.append(np.flatnonzero(damaged.find(table["name"]) >= 0))
        return np.unique(np.concatenate(found))

    def run(self, shard: Shard | None, rows: range | np.ndarray, keys: np.ndarray | None = None) -> RowRun:
        """Return these rows of one of its shards, with the damaged ones marked as lost."""
        if shard and shard.tar in self.valid:
            rows = np.where(np.isin(rows, self.valid[shard.tar]), rows, NO_ROW)
        return RowRun(shard, rows, keys)


def valid_rows(storage: Storage, shard: Shard) -> np.ndarray:
    """Read a damaged shard, and return the positions of the rows that are still valid."""
    rows, valid = salvage_rows(storage, shard)
    return np.delete(np.flatnonzero(valid), find_damaged(storage, shard, rows[valid]))


@dataclass(frozen=True)
class WantedColumn:
    """A column of the next snapshot, and where its values are stored."""

    header: Column  # its `empty` is still that of `first`
    first: CacheRows
    held: dict[CacheRows, Column]  # by the inputs that have it


# Which rows go into each shard


class ShardPart(NamedTuple):
    """Some rows of one of an input's shards."""

    position: int
    rows: range | np.ndarray
    keys: np.ndarray | None = None  # of those rows, if any is new

    def cut(self, start: int, stop: int) -> "ShardPart":
        return ShardPart(self.position, self.rows[start:stop], None if self.keys is None else self.keys[start:stop])


@dataclass(eq=False)
class PlannedShard:
    """A latent shard of the next snapshot. Its parts have one subset and one bucket."""

    input: CacheRows
    parts: list[ShardPart]

    @property
    def count(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def first(self) -> np.void:
        """The row of its first part in the input's shard table."""
        return self.input.cache.shards[self.parts[0].position]

    @property
    def bucket(self) -> Bucket:
        return tables.bucket_of(self.first)

    @property
    def is_whole(self) -> bool:
        """Whether it has just the samples and the keys of one of the input's shards."""
        return len(self.parts) == 1 and self.parts[0].keys is None and self.count == self.first["count"]

    def origins(self) -> np.ndarray:
        """Return each sample's position among the input's."""
        return np.concatenate([self.input.starts[part.position] + np.asarray(part.rows) for part in self.parts])


class RowPlan(NamedTuple):
    inputs: Sequence[CacheRows]
    shards: list[PlannedShard]
    rekeyed: dict[CacheRows, int]  # how many samples get a new key, for the inputs that have any


def plan_rows(commit: Commit, inputs: Sequence[CacheRows], header: Snapshot) -> RowPlan:
    """Share the wanted rows among shards, under distinct keys. It reads only indexes, and none for a lone input."""
    shards, keys = list[PlannedShard](), _KeyRegister()
    for number, each in enumerate(inputs):
        parts = [ShardPart(position, each.selected(position)) for position in range(len(each.cache.shards))]
        parts = [part for part in parts if len(part.rows)]
        if len(inputs) > 1:
            with explaining_removal(each.cache.storage, each.snapshot.number):
                parts = keys.with_distinct_keys(each, parts, number, is_last=each is inputs[-1])
        if each.root == commit.storage.root:  # a shard that loses no row must not be copied
            shards += [PlannedShard(each, [part]) for part in parts]
        else:
            shards += _pack(each, parts, Options.from_stored(header.options.only("shard_megabytes")).fullness)
    return RowPlan(inputs, shards, keys.changed)


def other_keys(each: CacheRows, number: int, keys: np.ndarray) -> np.ndarray:
    """Return the keys that samples of the input with this number get, if an earlier input has theirs."""
    return digest_rows(f"{each.snapshot.lineage}/{number}".encode(), keys)


class _KeyRegister:
    """Hands out keys that no earlier input has. It holds half of each key: a false match only renames a sample."""

    def __init__(self) -> None:
        self._taken = np.zeros(0, "<u8")
        self.changed: dict[CacheRows, int] = {}

    def with_distinct_keys(
        self, each: CacheRows, parts: list[ShardPart], number: int, is_last: bool
    ) -> list[ShardPart]:
        taken = [self._taken]

        def with_keys(part: ShardPart) -> tuple[ShardPart, int]:
            keys = read_rows(each.cache.storage, each.cache.shard(part.position))["key"][np.asarray(part.rows)]
            changed = self._make_distinct(keys, partial(other_keys, each, number))
            if not is_last:
                taken.append(first_words(keys))
            return part._replace(keys=keys) if changed else part, changed

        with ThreadPoolExecutor(_READERS) as pool:
            keyed = list(pool.map(with_keys, parts))
        if changed := sum(count for _, count in keyed):
            self.changed[each] = changed
        self._taken = np.concatenate(taken)
        self._taken.sort()
        return [part for part, _ in keyed]

    def _make_distinct(self, keys: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> int:
        """Change the keys that are taken, and count them."""
        clashing = np.flatnonzero(self._are_taken(keys))
        changed = len(clashing)
        while len(clashing):
            keys[clashing] = change(keys[clashing])
            clashing = clashing[self._are_taken(keys[clashing])]
        return changed

    def _are_taken(self, keys: np.ndarray) -> np.ndarray:
        return occurrences(first_words(keys), self._taken) > 0


def _pack(
    each: CacheRows, parts: Sequence[ShardPart], fullness: Callable[[float, int], float]
) -> Iterator[PlannedShard]:
    """Keep as a shard each part that is at least half full. Pack the rest of each subset and bucket evenly."""
    cache = each.cache
    sizes = cache.shards["size"] + sum(table["size"] for table in cache.column_tables.values())
    sample_bytes = (sizes / cache.shards["count"]).tolist()
    groups = cache.shards[["subset", *tables.BUCKET_FIELDS]].tolist()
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
    """Yield the same rows in `count` runs whose lengths differ by one at most."""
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
