"""Step 4, for any column: build shards by copying from donors. Every byte is checked on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.numpy import load, save

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.cache.reader import Members, find_damaged, read_rows
from latentcache.executors.tasks import Task, Worker
from latentcache.pipeline.plan.columns import RowSpec, Target
from latentcache.pipeline.plan.parts import DonorRow, Parts
from latentcache.storage import Storage


class Packed(NamedTuple):
    sound: list[str]  # tars that may be listed
    damaged: list[DonorRow]


@dataclass
class PackTask(Task[Packed]):
    """Writes one shard, or none if a donor turns out to be damaged."""

    target: Target
    specs: Sequence[RowSpec]
    parts: Parts

    def run(self, worker: Worker) -> Packed:
        job, damaged = worker.job, []
        with ShardWriter(job.storage, self.target.folder, self.target.recipe_id, job.generation) as writer:
            for position, fetched in enumerate(self._fetch()):
                worker.check_stop()
                sound = [members for members in fetched if members]
                sample = self._assemble(position, sound) if len(sound) == len(fetched) else None
                if sample:
                    writer.add(sample)
                else:
                    unreadable = [slot for slot, members in enumerate(fetched) if not members]
                    damaged += [self.parts.origin(position, slot) for slot in unreadable or range(len(fetched))]
            return Packed([] if damaged else [writer.close().tar], damaged)

    def _fetch(self) -> Iterator[list[Members | None]]:
        """Each sample's parts, a window at a time."""
        step = max(1, self.target.window_bytes // int(self.parts.places["length"].max()))
        for start in range(0, len(self.specs), step):
            yield from self.parts.fetch(start, start + step)

    def _assemble(self, position: int, fetched: list[Members]) -> Sample | None:
        spec = self.specs[position]
        if self.parts.places["id"][position, 0].tobytes() == spec.id:  # a donor has this very sample
            return Sample(spec.key, spec.id, spec.tensor_ids, *fetched[0])
        tensors = self._join_tensors(position, fetched)
        return None if tensors is None else spec.sample(tensors)

    def _join_tensors(self, position: int, fetched: list[Members]) -> bytes | None:
        """One file with each slot's tensor, or None if a donor's is not what its id promises."""
        if self.target.blanks is None:
            return fetched[0].tensors
        distinct = {id(members): members for members in fetched}  # parts that share a row load it once
        blanks, slots, tensors = self.target.blanks, self.parts.slots[position].tolist(), {}
        try:
            loaded = {identity: load(members.tensors) for identity, members in distinct.items()}
            for (name, blank), members, slot in zip(blanks.items(), fetched, slots, strict=True):
                stored = loaded[id(members)]
                tensor = tensors[name] = stored[sorted(stored)[slot]]
                if (tensor.shape, tensor.dtype) != (blank.shape, blank.dtype):
                    return None
        except (SafetensorError, LookupError):
            return None
        return save(tensors)


@dataclass
class CheckTask(Task[Packed]):
    """Reads a shard that an earlier run left, before a snapshot lists it."""

    donor: int
    storage: Storage
    shard: Shard

    def run(self, worker: Worker) -> Packed:
        rows = read_rows(self.storage, self.shard)
        damaged = [DonorRow(self.donor, row) for row in find_damaged(self.storage, self.shard, rows)]
        return Packed([] if damaged else [self.shard.tar], damaged)
