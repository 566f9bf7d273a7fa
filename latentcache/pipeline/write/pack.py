"""Step 4, for any column: build shards by copying from donors. Every byte is checked on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.cache.reader import Members, find_damaged, read_rows
from latentcache.cache.tensors import join_slots, take_slot
from latentcache.executors.tasks import Task, Worker
from latentcache.pipeline.plan.columns import RowSpec, Target
from latentcache.pipeline.plan.parts import NO_DONOR, DonorRow, Parts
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
                slots = [slot for slot, donor in enumerate(self.parts.donors[position].tolist()) if donor != NO_DONOR]
                unreadable = [slot for slot in slots if not fetched[slot]]
                if sample := None if unreadable else self._assemble(position, fetched):
                    writer.add(sample)
                else:
                    damaged += [self.parts.origin(position, slot) for slot in unreadable or slots]
            return Packed([] if damaged else [writer.close().tar], damaged)

    def _fetch(self) -> Iterator[list[Members | None]]:
        """Each sample's parts, a window at a time."""
        lengths = self.parts.places["length"]
        # A column shard's slots may each lie in a row of their own.
        most = lengths.max() if self.target.blanks else lengths.sum(axis=1).max()
        step = max(1, self.target.window_bytes // max(1, int(most)))
        for start in range(0, len(self.specs), step):
            yield from self.parts.fetch(start, start + step)

    def _assemble(self, position: int, fetched: list[Members | None]) -> Sample | None:
        """None if a donor's tensor is not what its id promises."""
        spec = self.specs[position]
        if fetched[0] and self.parts.places["id"][position, 0].tobytes() == spec.id:  # a donor has this very sample
            return Sample(spec.key, spec.id, spec.tensor_ids, *fetched[0])
        slots, blanks = self.parts.slots[position].tolist(), self.target.blanks
        tensors = _join_tensors(list(filter(None, fetched)), slots, blanks) if blanks else _join_slots(fetched, slots)
        return None if tensors is None else spec.sample(tensors)


def _join_slots(fetched: list[Members | None], slots: list[int]) -> bytes | None:
    files = [
        take_slot(members.tensors, slot) if members else None for members, slot in zip(fetched, slots, strict=True)
    ]
    return join_slots(files) if files.count(None) == fetched.count(None) else None


def _join_tensors(fetched: list[Members], slots: list[int], blanks: dict[str, np.ndarray]) -> bytes | None:
    distinct, tensors = {id(members): members for members in fetched}, {}  # parts that share a row load it once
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
