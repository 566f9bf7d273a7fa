"""The samples of an epoch, from shard tables and a filter's bits alone: which, how often, and in what order."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from latentcache.cache import Cache, Subset, tables
from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest
from latentcache.stream.options import SelectionOptions
from latentcache.stream.order.matches import Bitmap, Matches
from latentcache.stream.order.permutations import draw, permute, permute_blocks, permute_lanes

# Neighbours are read together in blocks of up to this many samples and bytes, if a bucket has enough such blocks.
BLOCK_SAMPLES = 32
BLOCK_BYTES = 512 << 10
MIN_BLOCKS = 256
SMALL_BUCKET = 2048  # and below this many samples, there are too few requests to be worth sparing

_MAX_EPOCH = 1 << 50  # `permute` takes square roots in floating point
_LISTED = 20


class Locations(NamedTuple):
    """Where samples are stored."""

    shard: np.ndarray  # in `Mix.shards`
    row: np.ndarray
    repeat: np.ndarray  # how many times the epoch has listed this sample before


class MixedSubset(NamedTuple):
    """A subset of one of the caches."""

    label: str  # of its cache; empty if there is only one
    subset: Subset

    @property
    def name(self) -> str:
        return f"{self.label}/{self.subset.name}" if self.label else self.subset.name

    def has_name(self, name: str) -> bool:
        resolution = f"@{self.subset.resolution}"
        names = [*self.subset.names, resolution]
        if self.label:
            names += [self.label, self.label + resolution, *(f"{self.label}/{own}" for own in self.subset.names)]
        return name in names


class Mix:
    """For each bucket, a list that is never built: its parts one after another, each repeated to fill its quota.

    A part is the samples of one subset in one bucket. With a filter, only its matches count as samples. The
    samples are numbered through the parts, each of which has them in stored order, or in that of their keys.
    """

    def __init__(
        self, caches: Mapping[str, Cache], selection: SelectionOptions, matches: Matches | None = None
    ) -> None:
        self.labels, self.caches = list(caches), list(caches.values())
        self.selection, self.matches = selection, matches
        self.changes = 0  # of data in this epoch. After one, the lists hold only what is left
        self._left: Bitmap | None = None  # of the entries of the whole lists
        self._left_before = np.zeros(0, np.int64)  # those in earlier buckets
        self._by_key: np.ndarray | None = None  # for each sample, its number in stored order
        self.subsets = [
            MixedSubset(label, subset) for label, cache in caches.items() for subset in cache.snapshot.subsets
        ]
        shards = np.concatenate([cache.shards for cache in self.caches])
        shard_counts = [len(cache.shards) for cache in self.caches]
        cache_of = np.repeat(np.arange(len(caches)), shard_counts)
        first_subset = _starts([len(cache.snapshot.subsets) for cache in self.caches])
        subset_of = shards["subset"] + first_subset[cache_of]
        if selection.validation:
            _require_held_out(self.subsets, subset_of)
        counts = matches.counts if matches else shards["count"].astype(np.int64)
        samples_in_subset = np.bincount(subset_of, counts, len(self.subsets))
        rates = rates_of(self.subsets, samples_in_subset, selection)
        self.is_filtered = bool((counts < shards["count"])[rates[subset_of] > 0].any())
        in_read_subset = (rates * samples_in_subset > 0)[subset_of]

        subset_rank = subset_of if selection.order == "stored" else _ranks_by_name(self.caches)[subset_of]
        by_part = np.lexsort((subset_rank, shards["references"], shards["frames"], shards["height"], shards["width"]))
        self._selected = selected = by_part[(in_read_subset & (counts > 0))[by_part]]
        if not len(selected):
            raise _nothing_selected(self.caches, selection, int(counts.sum()))
        self.shards, self.cache_of, self.subset_of = shards[selected], cache_of[selected], subset_of[selected]
        self.position_of = selected - _starts(shard_counts)[self.cache_of]  # in its own cache's table
        self.counts = counts[selected]
        self._first_sample = _starts(self.counts)
        self._first_row = _starts(shards["count"])[selected]  # in stored order, through all the caches
        self.matches_fingerprint = matches.fingerprint(np.flatnonzero(in_read_subset)) if matches else ""

        self._bucket_shards = _changes(
            *(self.shards[side] for side in tables.BUCKET_FIELDS)
        )  # the first of each bucket
        self.bucket_of = np.searchsorted(self._bucket_shards, np.arange(len(selected)), "right") - 1
        self._measure_buckets(self._bucket_shards)
        self._lay_out_parts(self._bucket_shards, rates)

    def mean_by_bucket(self, totals: np.ndarray) -> np.ndarray:
        """Turn a total for each shard, such as its bytes, into the mean for a stored sample of each bucket."""
        samples = np.add.reduceat(self.shards["count"].astype(np.int64), self._bucket_shards)
        return np.add.reduceat(totals.astype(float), self._bucket_shards) / samples

    def _measure_buckets(self, bucket_shards: np.ndarray) -> None:
        self.buckets = list(map(tables.bucket_of, self.shards[bucket_shards]))
        samples = np.add.reduceat(self.counts, bucket_shards)
        self.sample_bytes = self.mean_by_bucket(self.shards["size"])
        longest_block = np.minimum(BLOCK_BYTES // self.sample_bytes, samples // MIN_BLOCKS)
        self.blocks = np.where(samples < SMALL_BUCKET, 1, longest_block).clip(1, BLOCK_SAMPLES).astype(np.int64)
        if self.selection.order == "key":  # such neighbours are not stored together, and their size must not count
            self.blocks[:] = 1

    def _lay_out_parts(self, bucket_shards: np.ndarray, rates: np.ndarray) -> None:
        part_shards = _changes(self.bucket_of, self.subset_of)
        part_subset = self.subset_of[part_shards]
        self._part_first_sample = self._first_sample[part_shards]
        self._part_count = np.add.reduceat(self.counts, part_shards)
        self._part_quota = _quotas(self._part_count, part_subset, rates)
        self._part_start = _starts(self._part_quota)  # in the buckets' lists, laid end to end

        bucket_parts = np.searchsorted(part_shards, bucket_shards)
        self._bucket_start = self._part_start[bucket_parts]
        self._part_block = self.blocks[self.bucket_of[part_shards]]
        self.totals = np.add.reduceat(self._part_quota, bucket_parts)
        # Saved states hold this, so what goes into it must never change.
        parts = np.stack([part_subset, self._part_quota]).astype("<i8").tobytes()
        self.fingerprint = digest(parts + b"key" * (self.selection.order == "key")).hex()[:16]

    @property
    def most_repeats(self) -> int:
        """An upper bound on the times that an epoch lists one sample."""
        return int((self._part_quota // self._part_count).max()) + 1

    def stored_rows(self) -> np.ndarray:
        """Return each sample's position in stored order, through all the caches."""
        stored = self.shards["count"].astype(np.int64)
        rows = np.repeat(self._first_row - _starts(stored), stored)
        rows += np.arange(len(rows))
        if self.matches:
            pairs = zip(self.matches.bits(), self.caches, strict=True)
            is_match = [np.unpackbits(bits, count=len(cache), bitorder="little") for bits, cache in pairs]
            rows = rows[np.concatenate(is_match).view(bool)[rows]]
        return rows if self._by_key is None else rows[self._by_key]

    def key_order(self, keys: np.ndarray) -> np.ndarray:
        """Return the numbers of each part's samples in the order of their keys, given those of all stored rows."""
        parts = np.split(keys[self.stored_rows()], self._part_first_sample[1:])
        return np.concatenate(
            [first + np.argsort(part) for first, part in zip(self._part_first_sample, parts, strict=True)]
        )

    def renumber(self, key_order: np.ndarray) -> None:
        """List the samples as `key_order` gave them."""
        self._by_key = key_order

    def unseen(self, seen: np.ndarray, epoch: int, key: int) -> np.ndarray:
        """Return a bit for each entry of the lists: whether it is still due, given how often each sample has come."""
        due = []
        layout = zip(
            self._part_first_sample.tolist(), self._part_count.tolist(), self._part_quota.tolist(), strict=True
        )
        for part, (first, count, quota) in enumerate(layout):
            times, (whole_repeats, extra) = seen[first : first + count], divmod(quota, count)
            due.append((np.arange(whole_repeats)[:, None] >= times).ravel())
            if extra:  # the samples that have had a further turn count towards the fraction, whichever they were
                may_come = times[self._fraction(np.full(extra, part), np.arange(extra), epoch, key)] <= whole_repeats
                due.append(may_come & (np.cumsum(may_come) <= extra - np.count_nonzero(times > whole_repeats)))
        return np.packbits(np.concatenate(due), bitorder="little")

    def rest(self, unseen: np.ndarray, changes: int) -> Self:
        """Return a mix whose lists have only the entries that `unseen` gave. Its buckets stay, even empty ones."""
        rest = copy(self)
        rest.changes, rest._left = changes, Bitmap([unseen])
        edges = rest._left.count_before(np.append(self._bucket_start, self.totals.sum()))
        rest._left_before, rest.totals = edges[:-1], np.diff(edges)
        return rest

    def shuffle(self, bucket: np.ndarray, position: np.ndarray, lanes: np.ndarray, key: int) -> np.ndarray:
        """Return the index, in its bucket's list, of the sample that comes at each position."""
        total, keys = np.maximum(self.totals, 1)[bucket], draw(key, np.arange(len(self.buckets)))[bucket]
        block = np.minimum(self.blocks[bucket], total // lanes)
        laned, single = block > 1, block <= 1
        index = np.empty_like(position)
        if laned.any():
            index[laned] = permute_lanes(position[laned], total[laned], block[laned], lanes[laned], keys[laned])
        if single.any():
            index[single] = permute(position[single], total[single], keys[single])
        return index

    def locate(self, bucket: np.ndarray, index: np.ndarray, epoch: int, key: int) -> Locations:
        """Return where these entries of the buckets' lists are stored."""
        sample, repeat = self.entries(bucket, index, epoch, key)
        if self._by_key is not None:
            sample = self._by_key[sample].astype(np.int64)
        shard = self._first_sample.searchsorted(np.asarray(sample), "right") - 1
        number = sample - self._first_sample[shard]
        return Locations(shard, self.matches.rows(self._selected[shard], number) if self.matches else number, repeat)

    def entries(self, bucket: np.ndarray, index: np.ndarray, epoch: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sample at each of these entries of the buckets' lists, and how often it is listed before."""
        start = self._bucket_start[bucket]
        if self._left is None:
            index = index + start
        else:  # a bucket that has nothing left may still give padding
            index = np.where(self.totals[bucket] > 0, self._left.member(self._left_before[bucket] + index), start)
        part = np.searchsorted(self._part_start, index, "right") - 1
        count = self._part_count[part]
        repeat, sample = np.divmod(index - self._part_start[part], count)
        in_fraction = repeat == self._part_quota[part] // count
        if in_fraction.any():
            sample[in_fraction] = self._fraction(part[in_fraction], sample[in_fraction], epoch, key)
        return sample + self._part_first_sample[part], repeat

    def _fraction(self, part: np.ndarray, number: np.ndarray, epoch: int, key: int) -> np.ndarray:
        """Return which of its samples a part lists after its whole repeats.

        Each epoch takes the next stretch of one fixed order, so all samples get a turn.
        """
        count = self._part_count[part]
        turn = (number + epoch % count * (self._part_quota[part] % count)) % count
        return permute_blocks(turn, count, self._part_block[part], draw(key, part))


def rates_of(subsets: list[MixedSubset], counts: np.ndarray, selection: SelectionOptions) -> np.ndarray:
    """Return how many times an epoch holds each sample of each subset; 0 leaves it out."""
    eligible = np.array([mixed.subset.validation == selection.validation for mixed in subsets], bool)
    rates = eligible * np.array([1.0 if selection.validation else mixed.subset.repeats for mixed in subsets])
    if selection.subsets is not None:
        rates *= _named_by(subsets, eligible, selection.subsets) >= 0
    if selection.repeats:
        named_by = _named_by(subsets, eligible, selection.repeats)
        repeats = np.array([*selection.repeats.values()], float)
        rates = np.where((named_by >= 0) & (rates > 0), repeats[named_by], rates)
    if selection.weights:
        named_by = _named_by(subsets, eligible, selection.weights)
        unnamed = np.flatnonzero((named_by < 0) & (rates * counts > 0))
        if len(unnamed):
            raise UsageError(f"weights lacks the subset {subsets[unnamed[0]].name!r}.", "Give it one; 0 leaves it out.")
        weights = np.array([*selection.weights.values()], float)
        rates = rates * _weight_factors(named_by, rates * counts, weights)
    if (rates * counts).sum() > _MAX_EPOCH:
        raise UsageError("An epoch would hold more than 2^50 samples.", "Lower the repeats, or even out the weights.")
    return rates


def _weight_factors(named_by: np.ndarray, samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how often to repeat each subset to reach its share, in the shortest epoch that holds every sample."""
    named = named_by >= 0
    samples_of_name = np.bincount(named_by[named], samples[named], len(weights))
    weight_per_sample = np.divide(weights, samples_of_name, out=np.zeros(len(weights)), where=samples_of_name > 0)
    lightest = weight_per_sample[weight_per_sample > 0].min(initial=np.inf)
    return weight_per_sample[named_by] / lightest


def _named_by(subsets: list[MixedSubset], eligible: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Return, for each subset, the position of the last name that matches it, or -1."""
    named_by = np.full(len(subsets), -1)
    for position, name in enumerate(names):
        matches = eligible & np.array([mixed.has_name(name) for mixed in subsets], bool)
        if not matches.any():
            known = [repr(mixed.name) for mixed, usable in zip(subsets, eligible, strict=True) if usable]
            more = ", ..." if len(known) > _LISTED else ""
            hint = " For held-out samples, pass validation=True." if not eligible.all() else ""
            raise UsageError(f"There is no subset {name!r}.", f"Choose from {', '.join(known[:_LISTED])}{more}.{hint}")
        named_by[matches] = position
    return named_by


def _quotas(counts: np.ndarray, subset: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return each part's samples in an epoch. Rounding is carried from bucket to bucket, and starves none."""
    by_subset = np.argsort(subset, kind="stable")
    counts, subset = counts[by_subset], subset[by_subset]
    starts, subsets_first_part = _starts(counts), np.searchsorted(subset, subset)
    before = starts - starts[subsets_first_part]  # the subset's samples in earlier buckets
    quotas = np.empty_like(counts)
    quotas[by_subset] = np.rint((before + counts) * rates[subset]) - np.rint(before * rates[subset])
    return np.maximum(quotas, 1)


def _ranks_by_name(caches: list[Cache]) -> np.ndarray:
    """Return the position of each subset if every cache listed its own by name."""
    names = [(number, subset.name) for number, cache in enumerate(caches) for subset in cache.snapshot.subsets]
    return np.argsort(sorted(range(len(names)), key=names.__getitem__))


def _require_held_out(subsets: list[MixedSubset], subset_of_shard: np.ndarray) -> None:
    if not np.array([mixed.subset.validation for mixed in subsets], bool)[subset_of_shard].any():
        raise UsageError(
            "The cache has no validation samples.", "Make some with `latentcache encode --validation 0.01`."
        )


def _nothing_selected(caches: list[Cache], selection: SelectionOptions, matching: int) -> LatentCacheError:
    if not selection.validation and all(subset.validation for cache in caches for subset in cache.snapshot.subsets):
        remedy = "Pass validation=True, or encode with --no-splits or a lower --validation to train on them."
        return UsageError(f"All samples of {caches[0].storage.root} are held out.", remedy)
    if selection.where is None and selection.selection is None:
        return LatentCacheError(f"No sample of {caches[0].storage.root} is selected. See `latentcache info`.")
    named = f"where={selection.where!r}" if selection.where else f"The selection {selection.selection}"
    roots = " and ".join(cache.storage.root for cache in caches)
    if not matching:
        return UsageError(f"{named} keeps no sample of {roots}.", "`latentcache query` shows the fields' values.")
    among = "held out" if selection.validation else "in the subsets that are read"
    return UsageError(f"{named} keeps {matching:,} of the samples of {roots}, but none that is {among}.", "Loosen it.")


def _starts(counts: np.ndarray | list[int]) -> np.ndarray:
    """Return where each of these runs begins, if they are laid end to end."""
    return np.cumsum(counts, dtype=np.int64) - np.asarray(counts, np.int64)


def _changes(*columns: np.ndarray) -> np.ndarray:
    """Return the first row, and those that differ from the one before in any column."""
    differs = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.r_[True, differs])
