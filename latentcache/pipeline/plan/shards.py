"""Step 2: decide which shards stay, which tensors must be made, and which shards are built by copying."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from math import ceil

import numpy as np

from latentcache.cache import layout
from latentcache.executors.job import Job
from latentcache.grouping import split_by
from latentcache.hashing import first_occurrences
from latentcache.pipeline.plan.donors import Donor, Donors
from latentcache.pipeline.plan.samples import SampleTable

_SAMPLE_OVERHEAD = 3072  # tar headers, padding and JSON
_UNDERSIZED = 0.5
_TINY = 1 / 16
_GROWTH = 2  # a shard joins a pool of about half its samples or more, so each is copied a few times only


@dataclass
class Kept:
    """A shard that holds only wanted samples."""

    donor: Donor
    samples: np.ndarray
    settled: bool


class Plan:
    """What remains to be done, given the donors that exist now."""

    def __init__(
        self,
        job: Job,
        wanted: SampleTable,
        donors: Donors,
        listed: set[str],
        packed: set[str],
        embedded: Container[str],
    ) -> None:
        """`packed` names the shards that this run has settled on. They come before the pieces that went into them.

        `embedded` names those that have their companion.
        """
        self.wanted, self.donors, self._job = wanted, donors, job
        self.kept: list[Kept] = []
        loose = wanted.live.copy()
        candidates = [
            donor
            for donor in donors.all
            if may_list(donor, listed, job.generation)
            # A shard whose companion would come out too large is cut up first.
            and (donor.shard.tar in embedded or self._fullness(0, donor.shard.count - 1) <= 1)
        ]
        candidates.sort(key=lambda d: (d.shard.tar not in packed, -d.shard.count, d.shard.tar not in listed))
        for donor in candidates:
            samples = wanted.find(donor.rows["id"])
            if samples.min() >= 0 and loose[samples].all() and np.ptp(wanted.samples["subset"][samples]) == 0:
                loose[samples] = False
                self.kept.append(Kept(donor, samples, donor.shard.tar in listed or donor.shard.tar in packed))
        self.loose = np.flatnonzero(loose)

        # Of the loose samples that lack a tensor, the first makes it and the others copy it later.
        tensor_ids = wanted.tensor_ids[self.loose]
        rows, slots = np.nonzero(donors.find(tensor_ids) < 0)
        first = rows[first_occurrences(tensor_ids[rows, slots])] == rows
        made = np.zeros(tensor_ids.shape, bool)
        made[rows[first], slots[first]] = True
        self.makers, self.made = self.loose[made.any(axis=1)], made[made.any(axis=1)]

    @property
    def through_vae(self) -> np.ndarray:
        """The samples that need the VAE; a mask does not."""
        return self.makers[self.made[:, [slot.needs_vae for slot in self.wanted.variants.slots]].any(axis=1)]

    def pack(self) -> tuple[list[Kept], list[np.ndarray]]:
        """The shards to list as they are, and the samples of each shard to build."""
        groups: dict[int, list[Kept]] = defaultdict(list)
        for kept in self.kept:
            groups[int(self._groups(kept.samples[:1])[0])].append(kept)
        loose = dict(split_by(self._groups(self.loose), self.loose))
        staying, built = [], []
        for group in groups.keys() | loose.keys():
            stay, pool, fullness = self._merge(groups[group], loose.get(group, self.loose[:0]))
            staying += stay
            if len(pool):
                shuffled = pool[np.argsort(self.wanted.samples["key"][pool].view("S16"))]
                built += np.array_split(shuffled, min(ceil(fullness), len(pool)))
        return staying, built

    def merging_allowance(self) -> int:
        """Room to merge the small shards that checkpoints and several workers leave: up to one shard for each group."""
        full = self.wanted.variants.options.shard_megabytes * 2**20
        return int(sum(min(self.size(new), full) for _, new in split_by(self._groups(self.makers), self.makers)))

    def size(self, samples: np.ndarray) -> int:
        """About how many bytes these samples take in shards."""
        variants, chosen = self.wanted.variants, self.wanted.samples[samples]
        factor = variants.options.family.factor
        per_cell = sum(variants.blank(slot, factor, factor).nbytes for slot in variants.slots)
        cells = (chosen["bucket"] // factor).prod(axis=1, dtype=np.int64).sum()
        records = self.wanted.catalogue.rows["length"][chosen["item"]].sum(dtype=np.int64)
        return int(cells * per_cell + records + len(samples) * _SAMPLE_OVERHEAD)

    def _merge(self, kept: list[Kept], loose: np.ndarray) -> tuple[list[Kept], np.ndarray, float]:
        """Pool a group's loose samples with its undersized shards.

        This run's tiny pieces always join, as they are deleted afterwards. Any other shard joins only a pool that is
        not much smaller and still has room: a listed one stays on disk until `gc`, however often it is copied.
        So a group keeps few shards, and neither many small updates nor a long run's checkpoints cause much copying.
        """
        fullness = {id(k): self._fullness(k.donor.shard.size, k.donor.shard.count) for k in kept}
        small = sorted((k for k in kept if fullness[id(k)] < _UNDERSIZED), key=lambda k: fullness[id(k)])
        pieces = [k for k in small if not k.settled]
        merged = [k for k in pieces if fullness[id(k)] <= _TINY] or pieces[: 0 if len(loose) else 1]
        total = self._fullness(self.size(loose), len(loose)) + sum(fullness[id(k)] for k in merged)
        pooled, count = set(map(id, merged)), len(loose) + sum(len(k.samples) for k in merged)
        for other in (k for k in small if id(k) not in pooled):
            share = fullness[id(other)]
            if count and len(other.samples) <= _GROWTH * count + 1 and total + share <= 1:
                merged.append(other)
                total, count = total + share, count + len(other.samples)
        if len(merged) == 1 and not len(loose):
            return kept, loose, 0
        gone = set(map(id, merged))
        return [k for k in kept if id(k) not in gone], np.concatenate([loose, *(k.samples for k in merged)]), total

    def _fullness(self, size: int, count: int) -> float:
        return self._job.options.fullness(size + count * self._job.embedding_bytes, count)

    def _groups(self, samples: np.ndarray) -> np.ndarray:
        subset, bucket = self.wanted.samples["subset"][samples], self.wanted.samples["bucket"][samples]
        return subset.astype(np.int64) << 34 | bucket[:, 0].astype(np.int64) << 17 | bucket[:, 1]


def may_list(donor: Donor, listed: set[str], generation: int) -> bool:
    """Whether a shard is safe to list. An unlisted one from before the newest snapshot may be deleted at any time."""
    return donor.own and donor.whole and (donor.shard.tar in listed or is_current(donor, generation))


def is_current(donor: Donor, generation: int) -> bool:
    return layout.generation_of(donor.shard.name) == generation
