"""The samples of an epoch, worked out from shard tables alone: which subsets, how often, and in what order."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Subset
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.permutations import draw, permute, permute_blocks, permute_lanes

# Neighbours are read together in blocks of up to this many samples and bytes, if a bucket has enough such blocks.
BLOCK_SAMPLES = 32
BLOCK_BYTES = 512 << 10
MIN_BLOCKS = 256
SMALL_BUCKET = 2048  # and below this many samples, there are too few requests to be worth sparing
_MAX_EPOCH = 1 << 50  # `permute` takes square roots in floating point


class MixedSubset(NamedTuple):
    """A subset of one of the caches."""

    label: str  # of its cache; empty if there is only one
    subset: Subset

    @property
    def name(self) -> str:
        return f"{self.label}/{self.subset.name}" if self.label else self.subset.name

    def answers_to(self, name: str) -> bool:
        own = self.subset.names
        return name in own or bool(self.label and name in (self.label, *(f"{self.label}/{part}" for part in own)))


class Places(NamedTuple):
    shard: np.ndarray  # in `Mix.shards`
    row: np.ndarray
    repeat: np.ndarray  # how many times the epoch has listed this sample before


class Mix:
    """For each bucket, a list that is never built: its parts one after another, each repeated to fill its quota.

    A part is the samples of one subset in one bucket.
    """

    def __init__(self, caches: Mapping[str, Cache], selection: SelectionOptions) -> None:
        self.caches = list(caches.values())
        self.members = [
            MixedSubset(label, subset) for label, cache in caches.items() for subset in cache.snapshot.subsets
        ]
        table = np.concatenate([cache.shards for cache in self.caches])
        cache = np.repeat(np.arange(len(caches)), [len(cache.shards) for cache in self.caches])
        member = table["subset"] + _starts([len(cache.snapshot.subsets) for cache in self.caches])[cache]
        rates = _rates(self.members, np.bincount(member, table["count"], len(self.members)), selection)
        order = np.lexsort((member, table["height"], table["width"]))
        order = order[rates[member[order]] > 0]
        if not len(order):
            raise LatentCacheError(f"No sample of {self.caches[0].storage.root} is selected. See `latentcache info`.")
        self.shards, self.cache_of, self.member_of = table[order], cache[order], member[order]
        self._first_sample = _starts(self.shards["count"])
        self._lay_out(rates)

    def _lay_out(self, rates: np.ndarray) -> None:
        width, height, count = self.shards["width"], self.shards["height"], self.shards["count"].astype(np.int64)
        buckets, parts = _changes(width, height), _changes(width, height, self.member_of)
        self._part_first, self._part_count = self._first_sample[parts], np.add.reduceat(count, parts)
        quotas = _quotas(self._part_count, self.member_of[parts], rates)
        self._part_quota, self._part_start = quotas, _starts(quotas)
        first_parts = np.searchsorted(parts, buckets)
        self._bucket_start = self._part_start[first_parts]

        self.buckets = list(zip(width[buckets].tolist(), height[buckets].tolist(), strict=True))
        self.totals = np.add.reduceat(quotas, first_parts)
        distinct = np.add.reduceat(count, buckets)
        self.sample_bytes = np.add.reduceat(self.shards["size"].astype(float), buckets) / distinct
        self.text_bytes = np.add.reduceat(self.shards["text_size"].astype(float), buckets) / distinct
        fitting = np.minimum(BLOCK_BYTES // self.sample_bytes, distinct // MIN_BLOCKS) * (distinct >= SMALL_BUCKET)
        self.blocks = fitting.clip(1, BLOCK_SAMPLES).astype(np.int64)
        self.fingerprint = digest(np.stack([self.member_of[parts], quotas]).astype("<i8").tobytes()).hex()[:16]

    def shuffle(self, bucket: np.ndarray, position: np.ndarray, lanes: np.ndarray, key: int) -> np.ndarray:
        """The place in its bucket's list of the sample that comes at each position."""
        total, keys = self.totals[bucket], draw(key, np.arange(len(self.buckets)))[bucket]
        block = np.minimum(self.blocks[bucket], total // lanes)
        result, laned = np.empty_like(position), block > 1
        if laned.any():
            result[laned] = permute_lanes(position[laned], total[laned], block[laned], lanes[laned], keys[laned])
        if (free := ~laned).any():
            result[free] = permute(position[free], total[free], keys[free])
        return result

    def locate(self, bucket: np.ndarray, index: np.ndarray, epoch: int, key: int) -> Places:
        """Where these entries of the buckets' lists are stored."""
        index = index + self._bucket_start[bucket]
        part = np.searchsorted(self._part_start, index, "right") - 1
        count = self._part_count[part]
        repeat, sample = np.divmod(index - self._part_start[part], count)
        laps, extra = np.divmod(self._part_quota[part], count)
        if (partial := repeat == laps).any():
            # A fraction of a repeat takes the next stretch of one fixed order each epoch, so all samples get a turn.
            turn = (sample + epoch % count * extra)[partial] % count[partial]
            sample[partial] = permute_blocks(
                turn, count[partial], self.blocks[bucket[partial]], draw(key, part[partial])
            )
        sample += self._part_first[part]
        shard = self._first_sample.searchsorted(np.asarray(sample), "right") - 1
        return Places(shard, sample - self._first_sample[shard], repeat)


def _rates(members: list[MixedSubset], counts: np.ndarray, selection: SelectionOptions) -> np.ndarray:
    """How many times an epoch holds each sample of each member; 0 leaves it out."""
    eligible = np.array([member.subset.validation == selection.validation for member in members], bool)
    if selection.validation and not counts[eligible].sum():
        raise UsageError("The cache has no validation samples. Make some with `latentcache encode --validation 0.01`.")
    rates = eligible * np.array([1.0 if selection.validation else member.subset.repeats for member in members])
    if selection.subsets is not None:
        rates *= _owners(members, eligible, selection.subsets) >= 0
    if selection.repeats:
        owner = _owners(members, eligible, selection.repeats)
        rates = np.where((owner >= 0) & (rates > 0), np.array([*selection.repeats.values()], float)[owner], rates)
    if selection.weights:
        owner = _owners(members, eligible, selection.weights)
        if len(unnamed := np.flatnonzero((owner < 0) & (rates * counts > 0))):
            raise UsageError(f"weights lacks the subset {members[unnamed[0]].name!r}. Give it one; 0 leaves it out.")
        rates = rates * _stretches(owner, rates * counts, np.array([*selection.weights.values()], float))
    if (rates * counts).sum() > _MAX_EPOCH:
        raise UsageError("An epoch would hold more than 2^50 samples. Lower the repeats, or even out the weights.")
    return rates


def _stretches(owner: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By how much to repeat each member to reach its share, in the shortest epoch that still holds every sample."""
    held = np.bincount(owner[owner >= 0], sizes[owner >= 0], len(weights))
    density = np.divide(weights, held, out=np.zeros(len(weights)), where=held > 0)
    return density[owner] / density[density > 0].min(initial=np.inf)


def _owners(members: list[MixedSubset], eligible: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """For each member, the position of the last name that it answers to, or -1."""
    owner = np.full(len(members), -1)
    for position, name in enumerate(names):
        matches = eligible & np.array([member.answers_to(name) for member in members], bool)
        if not matches.any():
            known = [repr(member.name) for member, usable in zip(members, eligible, strict=True) if usable]
            more = ", ..." if len(known) > 20 else ""
            hint = " For held-out samples, pass validation=True." if not eligible.all() else ""
            raise UsageError(f"There is no subset {name!r}. Choose from {', '.join(known[:20])}{more}.{hint}")
        owner[matches] = position
    return owner


def _quotas(counts: np.ndarray, member: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Samples of each part in an epoch. Rounding is carried from bucket to bucket, and starves none."""
    order = np.argsort(member, kind="stable")
    before = _starts(counts[order])
    before -= before[np.searchsorted(member[order], member[order])]
    rate, quotas = rates[member[order]], np.empty_like(counts)
    quotas[order] = np.rint((before + counts[order]) * rate) - np.rint(before * rate)
    return np.maximum(quotas, 1)


def _starts(counts: np.ndarray | list[int]) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64) - np.asarray(counts, np.int64)


def _changes(*columns: np.ndarray) -> np.ndarray:
    """The rows that differ from the one before, in any column."""
    return np.flatnonzero(np.r_[True, np.any([column[1:] != column[:-1] for column in columns], axis=0)])
