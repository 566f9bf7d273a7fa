"""The column of latents. Its shards may be cut in any way, as long as each holds one subset and one bucket."""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import numpy as np

from latentcache.arrays import split_by
from latentcache.cache.layout import bucket_folder
from latentcache.executors.tasks import Job
from latentcache.hashing import digest_json
from latentcache.pipeline.plan import Kept, Packing, Target, TensorColumn
from latentcache.pipeline.recipe import with_logvar
from latentcache.pipeline.samples import Failure, SampleSpec, SampleTable
from latentcache.pipeline.stored import Listed, StoredShard, StoredTensors
from latentcache.storage import Storage

UNDERSIZED = 0.5  # of a full shard
_TINY = 1 / 16
_GROWTH = 2  # a shard joins only loose samples of about half its number or more, so it is seldom copied
_SIDE_BITS = 17  # a bucket's side has five digits at most


class LatentColumn(TensorColumn):
    def __init__(
        self, job: Job, table: SampleTable, listed: Listed, reuse: Sequence[Storage], with_text: Container[str] = ()
    ) -> None:
        """Find the stored latents. `with_text` names the tars that have their embeddings, and need no room for them."""
        compatible = {other: partial(table.own_ids, other) for other in map(digest_json, with_logvar(job.recipe))}
        stored = StoredTensors(
            [job.storage, *reuse], "shards", job.recipe_id, listed.by_recipe[job.recipe_id], compatible, listed.reusable
        )
        stored.want(table.samples["key"], table.tensor_ids)
        super().__init__(job, listed, stored, table.tensor_ids)
        self.table, self._with_text = table, with_text

    @property
    def live(self) -> np.ndarray:
        return self.table.live

    def fail(self, failures: dict[int, Failure], rows: np.ndarray) -> None:
        """Skip the images that failed. One that was asked only for a feature keeps its latent."""
        asked = np.intersect1d(list(failures), self.table.samples["item"][rows])
        self.table.fail({item: failures[item] for item in asked.tolist()})
        self.table.fail_again(self.table.skips)  # the duplicates of a file that kills workers

    def keep(self, packed: Container[str]) -> tuple[list[Kept], np.ndarray]:
        def preference(each: StoredShard) -> tuple[bool, int, bool]:
            return each.shard.tar not in packed, -each.shard.count, each.shard.tar not in self.listed.tars

        kept, is_loose = [], self.table.live.copy()
        for each in sorted(filter(self._leaves_room_for_embeddings, self.listable()), key=preference):
            samples = self.table.find(each.rows["id"])
            all_are_needed = samples.min() >= 0 and is_loose[samples].all()
            if all_are_needed and self._in_one_subset(samples):
                is_loose[samples] = False
                kept.append(Kept(each, samples, each.shard.tar in self.listed.tars or each.shard.tar in packed))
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

    def stored_ids(self, samples: np.ndarray) -> np.ndarray:
        return self.tensor_ids[samples, : self.table.slot_counts(samples[:1])[0]]

    def target(self, samples: np.ndarray) -> Target:
        bucket = self.table.bucket(samples[0])
        return Target(
            bucket_folder(*bucket.size, bucket.frames), self.job.recipe_id, self.table.variants.blanks(bucket)
        )

    def size(self, samples: np.ndarray) -> int:
        return self.table.stored_bytes(samples)

    def through_model(self, rows: np.ndarray, made: np.ndarray) -> np.ndarray:
        """Leave out the rows that lack only a mask, which needs no VAE."""
        latent_slots = [slot.needs_vae for slot in self.table.variants.slots_with(self.table.references.shape[1])]
        return rows[made[:, latent_slots].any(axis=1)]

    def merging_allowance(self, new: np.ndarray) -> int:
        """Return the room to merge the small shards that checkpoints and workers leave: up to a shard a group."""
        full = self.job.options.shard_megabytes * 2**20
        return int(sum(min(self.size(samples), full) for _, samples in split_by(self._groups(new), new)))

    def _pack_group(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        fullness = {shard: self._fullness(shard.shard.size, shard.shard.count) for shard in kept}
        to_pack = _merge_small(_LooseSamples(len(loose), self._fullness(self.size(loose), len(loose))), fullness)
        if not to_pack.samples:
            return Packing(kept, [])
        samples = np.concatenate([loose, *(shard.samples for shard in to_pack.merged)])
        keys = self.table.samples["key"][samples].view("S16")
        shuffled = samples[np.argsort(keys)]  # keys are hashes
        merged = set(to_pack.merged)
        staying = [shard for shard in kept if shard not in merged]
        return Packing(staying, np.array_split(shuffled, min(ceil(to_pack.fullness), to_pack.samples)))

    def _leaves_room_for_embeddings(self, each: StoredShard) -> bool:
        """Tell whether a shard's embeddings would fit in one shard too. If not, it is cut up first."""
        return each.shard.tar in self._with_text or self._fullness(0, each.shard.count - 1) <= 1

    def _in_one_subset(self, samples: np.ndarray) -> bool:
        subsets = self.table.samples["subset"][samples]
        return bool((subsets == subsets[0]).all())

    def _fullness(self, size: int, count: int) -> float:
        return self.job.fullness(size + count * self.job.embedding_bytes, count)

    def _groups(self, samples: np.ndarray) -> np.ndarray:
        """Return one number for each sample's subset and bucket."""
        return self._group_of_sample[samples]

    @cached_property
    def _group_of_sample(self) -> np.ndarray:
        samples, lengths = self.table.samples, self.job.options.frames or (1,)
        widths, heights = samples["bucket"].astype(np.int64).T
        kinds = samples["subset"].astype(np.int64) * len(lengths) + np.searchsorted(lengths, samples["frames"])
        groups = (kinds << 2 * _SIDE_BITS) | (widths << _SIDE_BITS) | heights
        if self.table.references.size:  # their ranks leave room for more bits
            groups = np.unique(groups, return_inverse=True)[1] << 32 | samples["references"]
        return groups


# Which small shards are merged: enough that a group keeps few, and so few that little is copied.


class _LooseSamples(NamedTuple):
    """Samples of one subset and bucket that are to be packed anew."""

    samples: int
    fullness: float  # in shards
    merged: tuple[Kept, ...] = ()  # the shards that have joined

    def joined_by(self, shard: Kept, fullness: float) -> "_LooseSamples":
        return _LooseSamples(self.samples + len(shard.samples), self.fullness + fullness, (*self.merged, shard))

    def admits(self, shard: Kept, fullness: float) -> bool:
        is_comparable = self.samples > 0 and len(shard.samples) <= _GROWTH * self.samples + 1
        return is_comparable and self.fullness + fullness <= 1


def _merge_small(loose: _LooseSamples, fullness: dict[Kept, float]) -> _LooseSamples:
    """Join a group's loose samples with the undersized among its shards, each given with its fullness.

    This run's tiny pieces always join, as they are deleted afterwards. So do all those of a new group that fits one
    shard, which then does not depend on how the work was shared. Any other shard joins only samples that are not much
    fewer and leave it room: a listed one stays on disk until `gc`, however often it is copied.
    """
    undersized = sorted((shard for shard in fullness if fullness[shard] < UNDERSIZED), key=fullness.__getitem__)
    pieces = [shard for shard in undersized if not shard.settled]
    is_new_and_small = not any(shard.settled for shard in fullness) and loose.fullness + sum(fullness.values()) <= 1
    joining = list(fullness) if is_new_and_small else [piece for piece in pieces if fullness[piece] <= _TINY]
    if not joining and not loose.samples:
        joining = pieces[:1]
    to_pack = _LooseSamples(
        loose.samples + sum(len(piece.samples) for piece in joining),
        loose.fullness + sum(fullness[piece] for piece in joining),
        tuple(joining),
    )
    already_in = set(joining)
    for shard in undersized:
        if shard not in already_in and to_pack.admits(shard, fullness[shard]):
            to_pack = to_pack.joined_by(shard, fullness[shard])
    only_copies_one = len(to_pack.merged) == 1 and not loose.samples
    return loose if only_copies_one else to_pack
