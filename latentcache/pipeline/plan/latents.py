"""The column of latents. Its shards may be cut in any way, as long as each holds one subset and one bucket."""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import partial
from math import ceil

import numpy as np

from latentcache.cache.layout import bucket_folder
from latentcache.executors.tasks import Job
from latentcache.grouping import split_by
from latentcache.hashing import digest_json
from latentcache.pipeline.plan.columns import Kept, Packing, Target, TensorColumn
from latentcache.pipeline.plan.donors import Donor, Donors
from latentcache.pipeline.plan.listed import Listed
from latentcache.pipeline.plan.shards import LooseSamples, merge
from latentcache.pipeline.recipe import with_logvar
from latentcache.pipeline.samples import Failure, SampleSpec, SampleTable
from latentcache.storage import Storage

_SIDE_BITS = 17  # a bucket's side has five digits at most


class LatentColumn(TensorColumn):
    def __init__(
        self, job: Job, table: SampleTable, listed: Listed, reuse: Sequence[Storage], accompanied: Container[str] = ()
    ) -> None:
        """`accompanied` names the tars that need leave no room for a column shard, since they have it."""
        kindred = {other: partial(table.own_ids, other) for other in map(digest_json, with_logvar(job.recipe))}
        donors = Donors([job.storage, *reuse], "shards", job.recipe_id, listed.by_recipe[job.recipe_id], kindred)
        super().__init__(job, listed, donors, table.tensor_ids)
        self.table, self._accompanied = table, accompanied

    @property
    def live(self) -> np.ndarray:
        return self.table.live

    def fail(self, failures: dict[int, Failure], makers: np.ndarray) -> None:
        """An image that fails where only a feature was asked of it keeps its latent."""
        asked = np.intersect1d(list(failures), self.table.samples["item"][makers])
        self.table.fail({item: failures[item] for item in asked.tolist()})
        self.table.fail_again(self.table.skips)  # the duplicates of a file that kills workers

    def keep(self, packed: Container[str]) -> tuple[list[Kept], np.ndarray]:
        def preference(donor: Donor) -> tuple[bool, int, bool]:
            return donor.shard.tar not in packed, -donor.shard.count, donor.shard.tar not in self.listed.tars

        kept, is_loose = [], self.table.live.copy()
        for donor in sorted(filter(self._leaves_room_for_embeddings, self.listable()), key=preference):
            samples = self.table.find(donor.rows["id"])
            all_are_needed = samples.min() >= 0 and is_loose[samples].all()
            if all_are_needed and self._in_one_subset(samples):
                is_loose[samples] = False
                kept.append(Kept(donor, samples, donor.shard.tar in self.listed.tars or donor.shard.tar in packed))
        return kept, np.flatnonzero(is_loose)

    def pack(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        kept_by_group: dict[int, list[Kept]] = defaultdict(list)
        for shard in kept:
            kept_by_group[self._groups(shard.samples[:1]).item()].append(shard)
        loose_by_group = dict(split_by(self._groups(loose), loose))
        packing = Packing([], [])
        for group in kept_by_group.keys() | loose_by_group.keys():
            staying, built = self._pack_group(kept_by_group[group], loose_by_group.get(group, loose[:0]))
            packing.kept.extend(staying)
            packing.built.extend(built)
        return packing

    def specs(self, samples: np.ndarray) -> list[SampleSpec]:
        return self.table.specs(samples)

    def target(self, samples: np.ndarray) -> Target:
        bucket = self.table.bucket(samples[0])
        return Target(bucket_folder(*bucket), self.job.recipe_id, self.table.variants.blanks(bucket))

    def size(self, samples: np.ndarray) -> int:
        return self.table.stored_bytes(samples)

    def through_model(self, makers: np.ndarray, made: np.ndarray) -> np.ndarray:
        """A mask needs no VAE."""
        latent_slots = [slot.needs_vae for slot in self.table.variants.slots]
        return makers[made[:, latent_slots].any(axis=1)]

    def merging_allowance(self, new: np.ndarray) -> int:
        """Room to merge the small shards that checkpoints and several workers leave: up to one shard for each group."""
        full = self.job.options.shard_megabytes * 2**20
        return int(sum(min(self.size(samples), full) for _, samples in split_by(self._groups(new), new)))

    def _pack_group(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        fullness = {shard: self._fullness(shard.donor.shard.size, shard.donor.shard.count) for shard in kept}
        to_pack = merge(LooseSamples(len(loose), self._fullness(self.size(loose), len(loose))), fullness)
        if not to_pack.samples:
            return Packing(kept, [])
        samples = np.concatenate([loose, *(shard.samples for shard in to_pack.merged)])
        keys = self.table.samples["key"][samples].view("S16")
        shuffled = samples[np.argsort(keys)]  # keys are hashes
        merged = set(to_pack.merged)
        staying = [shard for shard in kept if shard not in merged]
        return Packing(staying, np.array_split(shuffled, min(ceil(to_pack.fullness), to_pack.samples)))

    def _leaves_room_for_embeddings(self, donor: Donor) -> bool:
        """A shard whose column shard would come out too large is cut up first."""
        return donor.shard.tar in self._accompanied or self._fullness(0, donor.shard.count - 1) <= 1

    def _in_one_subset(self, samples: np.ndarray) -> bool:
        subsets = self.table.samples["subset"][samples]
        return bool((subsets == subsets[0]).all())

    def _fullness(self, size: int, count: int) -> float:
        return self.job.options.fullness(size + count * self.job.embedding_bytes, count)

    def _groups(self, samples: np.ndarray) -> np.ndarray:
        """One number for each sample's subset and bucket."""
        subsets = self.table.samples["subset"][samples].astype(np.int64)
        widths, heights = self.table.samples["bucket"][samples].astype(np.int64).T
        lengths = self.job.options.frames or (1,)
        kinds = subsets * len(lengths) + np.searchsorted(lengths, self.table.samples["frames"][samples])
        return (kinds << 2 * _SIDE_BITS) | (widths << _SIDE_BITS) | heights
