"""Text embeddings: one companion for each shard, made and reused the way latents are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from latentcache.cache import Sample
from latentcache.cache.layout import TEXT_FOLDER
from latentcache.errors import LatentCacheError
from latentcache.executors.job import Job
from latentcache.executors.tasks import Task, Worker
from latentcache.hashing import ID, digest, digest_rows, first_occurrences
from latentcache.models.devices import choose_device
from latentcache.options import MODULE, object_needed
from latentcache.pipeline.plan.donors import Donor, Donors, Members
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.plan.shards import may_list
from latentcache.pipeline.scan.catalogue import Record
from latentcache.pipeline.write.encoding import free_device
from latentcache.pipeline.write.open_shards import OpenShards
from latentcache.pipeline.write.pack import CopyTask

_CAPTIONS_AT_ONCE = 32
EMPTY_CAPTION = np.array([-1])  # stands for the companion that holds the empty caption alone


class Caption(NamedTuple):
    key: bytes
    id: bytes
    text_id: bytes
    text: str


@dataclass
class Embedded:
    done: int = 0
    truncated: int = 0
    written: list[str] = field(default_factory=list)


class TextPlan:
    """The companion of each list of samples where one exists, and the tasks that make the others."""

    def __init__(
        self, job: Job, wanted: SampleTable, shards: list[np.ndarray], donors: Donors, listed: set[str]
    ) -> None:
        self._wanted, self._donors, self._shards = wanted, donors, shards
        # A last row serves position -1, the empty caption.
        captions = np.append(wanted.catalogue.rows["caption"][wanted.samples["item"]], np.frombuffer(digest(b""), ID))
        self._keys = np.append(wanted.samples["key"], np.zeros(1, ID))
        self.text_ids = digest_rows(job.text_recipe_id, captions)
        self._ids = digest_rows(b"", self._keys, self.text_ids)
        candidates = sorted(donors.all, key=lambda donor: donor.shard.tar in listed)
        existing = {digest(d.rows["id"].tobytes()): d for d in candidates if may_list(d, listed, job.generation)}
        self.companions: list[Donor | None] = [existing.get(digest(self._ids[s].tobytes())) for s in shards]
        self._lacking = [samples for samples, found in zip(shards, self.companions, strict=True) if found is None]
        loose = np.concatenate([np.zeros(0, np.int64), *self._lacking])
        missing = loose[donors.find(self.text_ids[loose]) < 0]
        self.makers = missing[first_occurrences(self.text_ids[missing]) == np.arange(len(missing))]

    def embed_tasks(self) -> Iterator[EmbedTask]:
        """One for each shard, in its order: where no caption repeats, what it writes is already the companion."""
        makes = np.zeros(len(self._keys), bool)
        makes[self.makers] = True
        return (EmbedTask(self._captions(s[makes[s]])) for s in self._lacking if makes[s].any())

    def pack_tasks(self) -> Iterator[PackTextTask]:
        for samples in self._lacking:
            yield PackTextTask(self._donors.parts(self._donors.find(self.text_ids[samples])), self._captions(samples))

    def _captions(self, samples: np.ndarray) -> list[Caption]:
        records = self._wanted.catalogue.records(self._wanted.samples["item"][samples])
        texts = ["" if sample < 0 else Record.parse(r).caption for sample, r in zip(samples, records, strict=True)]
        return list(map(Caption, *(ids[samples].tolist() for ids in (self._keys, self._ids, self.text_ids)), texts))


class TextEncoding:
    """The loaded text encoders. A worker holds either these or the VAE."""

    def __init__(self, worker: Worker) -> None:
        from latentcache.models.text import TextEncoder, identify_text

        job, options = worker.job, worker.job.options
        if job.text_encoder == MODULE:
            raise object_needed("text_encoder")
        expected = job.text_identity if worker.is_apart else None
        if expected and identify_text(options.family, job.text_encoder, options.max_tokens) != expected:
            raise LatentCacheError("A worker's text encoders are not the driver's. Give every machine the same files.")
        self._device = choose_device(worker.device)
        self.encoder = TextEncoder(options.family, job.text_encoder, device=self._device, max_tokens=options.max_tokens)

    def close(self) -> None:
        del self.encoder
        free_device(self._device)


@dataclass
class EmbedTask(Task):
    captions: list[Caption]

    def run(self, worker: Worker) -> Embedded:
        from safetensors.torch import save

        encoder = worker.model(TextEncoding).encoder
        shelf, result = OpenShards(worker.job, worker.job.text_recipe_id), Embedded(len(self.captions))
        try:
            for start in range(0, len(self.captions), _CAPTIONS_AT_ONCE):
                worker.check_stop()
                shelf.tick()
                captions = self.captions[start : start + _CAPTIONS_AT_ONCE]
                for caption, embedding in zip(captions, encoder.encode([c.text for c in captions]), strict=True):
                    tensors = save({name: t.contiguous().clone() for name, t in embedding.tensors.items()})
                    shelf.add(None, TEXT_FOLDER, _sample(caption, tensors))
                    result.truncated += embedding.truncated
        finally:
            result.written = shelf.close()
        return result


@dataclass
class PackTextTask(CopyTask):
    captions: list[Caption]
    window_bytes: ClassVar[int] = 32 << 20  # an embedding is worth a read of its own

    def target(self, job: Job) -> tuple[str, bytes, int]:
        return TEXT_FOLDER, job.text_recipe_id, 1

    def assemble(self, job: Job, position: int, members: list[Members]) -> Sample:
        return _sample(self.captions[position], members[0][0])


def _sample(caption: Caption, tensors: bytes) -> Sample:
    return Sample.build(caption.key, caption.id, caption.text_id, tensors, {}, caption.text)
