"""Step 3 for the text column: captions through the text encoders."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentcache.cache.layout import TEXT_FOLDER
from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Task, Worker
from latentcache.hashing import digest_json
from latentcache.options import MODULE, object_needed
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.companions import CaptionSpec, TextColumn
from latentcache.pipeline.write.making import Maker, Making, Outcome

if TYPE_CHECKING:
    from latentcache.models.text import TextEncoder

_CAPTIONS_AT_ONCE = 32


class CaptionMaking(Making["TextEncoder"]):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker, digest_json(worker.job.text_recipe), close_when_full=False)

    def write_shard(self, specs: list[CaptionSpec]) -> None:
        for start in range(0, len(specs), _CAPTIONS_AT_ONCE):
            self._worker.check_stop()
            self._shards.tick()
            self._write_batch(specs[start : start + _CAPTIONS_AT_ONCE])
        self._shards.checkpoint()

    def _write_batch(self, specs: list[CaptionSpec]) -> None:
        from safetensors.torch import save

        for spec, embedding in zip(specs, self._encoder.encode([spec.text for spec in specs]), strict=True):
            tensors = save({name: tensor.contiguous().clone() for name, tensor in embedding.tensors.items()})
            self._shards.add(TEXT_FOLDER, spec.sample(tensors))
            self._outcome.truncated += embedding.truncated
        self._count(len(specs))

    def _load(self) -> TextEncoder:
        from latentcache.models.text import TextEncoder, identify_text

        job, options = self.job, self.job.options
        if job.text_encoder == MODULE:
            raise object_needed("text_encoder")
        expected = job.text_identity if self._worker.is_apart else None
        if expected and identify_text(options.family, job.text_encoder, options.max_tokens) != expected:
            raise LatentCacheError("A worker's text encoders are not the driver's. Give every machine the same files.")
        return TextEncoder(options.family, job.text_encoder, device=self._device, max_tokens=options.max_tokens)


@dataclass
class EmbedTask(Task[Outcome]):
    specs: list[CaptionSpec]

    def run(self, worker: Worker) -> Outcome:
        making = worker.model(CaptionMaking)
        making.write_shard(self.specs)
        return making.outcome()


def embed_tasks(plan: Plan[TextColumn], workers: int) -> Iterator[EmbedTask]:
    """One for each companion, in its order: where no caption repeats, what it writes is already that companion."""
    return (EmbedTask(plan.column.specs(samples)) for samples in plan.column.by_shard(plan.makers))


FROM_CAPTIONS = Maker("Embedding", "captions", embed_tasks)
