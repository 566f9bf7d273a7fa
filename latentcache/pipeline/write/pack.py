"""Step 4: build shards by copying from donors. Every byte is checked on the way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from latentcache.cache import Sample, Shard, ShardWriter
from latentcache.cache.index import read_rows
from latentcache.cache.layout import bucket_folder
from latentcache.cache.shard import read_spans
from latentcache.executors.job import Job
from latentcache.executors.tasks import Task, Worker
from latentcache.pipeline.plan.donors import Members, Parts
from latentcache.pipeline.plan.samples import SampleSpec
from latentcache.pipeline.plan.variants import Variants
from latentcache.storage import Storage


@dataclass
class Packed:
    written: list[str] = field(default_factory=list)
    damaged: list[tuple[int, int]] = field(default_factory=list)  # donor, row


@dataclass
class CopyTask(Task):
    """Writes one shard, or none if a donor turns out to be damaged."""

    parts: Parts  # for each sample in turn, its tensors
    window_bytes: ClassVar[int] = 256 << 20  # fetched together, so that neighbours in a donor share a read

    def target(self, job: Job) -> tuple[str, bytes, int]:
        """The folder, the recipe, and the number of parts in a sample."""
        raise NotImplementedError

    def assemble(self, job: Job, position: int, members: list[Members]) -> Sample | None:
        raise NotImplementedError

    def run(self, worker: Worker) -> Packed:
        job, packed = worker.job, Packed()
        folder, recipe, width = self.target(job)
        with ShardWriter(job.storage, folder, recipe, job.generation) as writer:
            for position, found in self._fetch(width):
                worker.check_stop()
                sound = [members for members in found if members]
                if sample := self.assemble(job, position, sound) if len(sound) == width else None:
                    writer.add(sample)
                else:
                    blamed = [slot for slot in range(width) if not found[slot]] or range(width)
                    packed.damaged += [self.parts.origin(position * width + slot) for slot in blamed]
            if not packed.damaged:
                packed.written.append(writer.close().tar)
        return packed

    def _fetch(self, width: int) -> Iterator[tuple[int, list[Members | None]]]:
        lengths = self.parts.places["length"].reshape(-1, width).max(axis=1)
        step = max(1, self.window_bytes // int(lengths.max()))
        for start in range(0, len(lengths), step):
            positions = range(start, min(start + step, len(lengths)))
            found = dict(self.parts.fetch(np.arange(positions.start * width, positions.stop * width)))
            yield from ((p, [found.pop(p * width + slot) for slot in range(width)]) for p in positions)


@dataclass
class PackTask(CopyTask):
    orders: list[SampleSpec]
    variants: Variants

    def target(self, job: Job) -> tuple[str, bytes, int]:
        return bucket_folder(*self.orders[0].bucket), job.recipe_id, len(self.variants.slots)

    def assemble(self, job: Job, position: int, members: list[Members]) -> Sample | None:
        order, first = self.orders[position], position * len(members)
        if self.parts.places["id"][first].tobytes() == order.id:
            return Sample(order.key, order.id, order.tensor_ids, *members[0])
        tensors = {}
        try:
            loaded = {id(found): load(found[0]) for found in {id(found): found for found in members}.values()}
            for part, (slot, found) in enumerate(zip(self.variants.slots, members, strict=True), first):
                stored, blank = loaded[id(found)], self.variants.blank(slot, *order.bucket)
                tensor = tensors[slot.name] = stored[sorted(stored)[self.parts.slots[part]]]
                if (tensor.shape, tensor.dtype) != (blank.shape, blank.dtype):
                    return None
        except (SafetensorError, LookupError):
            return None
        return order.sample(save(tensors))


@dataclass
class CheckTask(Task):
    """Reads a shard that an earlier run left, before a snapshot lists it."""

    donor: int
    storage: Storage
    shard: Shard

    def run(self, worker: Worker) -> Packed:
        spans = read_spans(self.storage, self.shard, read_rows(self.storage, self.shard))
        damaged = [(self.donor, row) for row, span in enumerate(spans) if span is None]
        return Packed([] if damaged else [self.shard.tar], damaged)
