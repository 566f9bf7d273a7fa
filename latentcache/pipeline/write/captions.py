"""Step 3 for a text column: captions through the text encoders."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentcache.cache.layout import TEXT_FOLDER
from latentcache.cache.tensors import join_slots
from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Task, Worker
from latentcache.models.text import TextSetup
from latentcache.options import MODULE, object_needed
from latentcache.pipeline.plan.columns import Plan
from latentcache.pipeline.plan.companions import ColumnRow
from latentcache.pipeline.plan.text import TextColumn
from latentcache.pipeline.write.making import Maker, Making, Outcome
from latentcache.pipeline.write.open_shards import ShardRow

if TYPE_CHECKING:
    from latentcache.models.text import TextEncoder

_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Embedder:
    """What a worker must know of a column's encoders. Loaded ones travel only once, with the job."""

    recipe_id: bytes
    setup: TextSetup
    files: dict[str, Any] | None = None  # the recipe that their files give; a cache may know them by an older one


class CaptionMaking(Making["TextEncoder"]):
    def __init__(self, worker: Worker, embedder: Embedder) -> None:
        self._embedder = embedder
        super().__init__(worker, close_when_full=False)

    def write_shard(self, specs: list[ColumnRow]) -> None:
        for start in range(0, len(specs), _ROWS_AT_ONCE):
            self._worker.check_stop()
            self._shards.tick()
            self._write_batch(specs[start : start + _ROWS_AT_ONCE])
        self._shards.checkpoint()

    def _write_batch(self, specs: list[ColumnRow]) -> None:
        from safetensors.torch import save

        texts = [text for spec in specs for text in spec.texts if text is not None]
        files: dict[str | None, bytes] = {}
        for text, embedding in zip(texts, self._encoder.encode(texts), strict=True):
            files[text] = save({name: tensor.contiguous().clone() for name, tensor in embedding.tensors.items()})
            self._outcome.truncated += embedding.truncated
        for spec in specs:
            sample = spec.sample(join_slots([files.get(text) for text in spec.texts]))
            self._shards.add(ShardRow(TEXT_FOLDER, self._embedder.recipe_id, sample))
        self._count(len(specs))

    def _load(self) -> TextEncoder:
        from latentcache.models.text import TextEncoder, identify_text

        embedder, setup = self._embedder, self._embedder.setup
        location = self.job.loaded_encoders.get(embedder.recipe_id, setup.location)
        if location == MODULE:
            raise object_needed("text_encoder")
        expected = embedder.files if self._worker.is_apart else None
        if expected and identify_text(setup.family, location, setup.max_tokens) != expected:
            raise LatentCacheError("A worker's text encoders are not the driver's. Give every machine the same files.")
        return TextEncoder(setup.family, location, device=self._device, max_tokens=setup.max_tokens)


@dataclass
class EmbedTask(Task[Outcome]):
    embedder: Embedder
    specs: list[ColumnRow]

    def run(self, worker: Worker) -> Outcome:
        making = worker.model(CaptionMaking, self.embedder)
        making.write_shard(self.specs)
        return making.outcome()


def caption_maker(find: Callable[[], Embedder | None]) -> Maker:
    """`find` is called only once there is something to embed."""

    def tasks(plans: Sequence[Plan[TextColumn]], workers: int) -> Iterator[EmbedTask]:
        """Yield one for each column shard. Where no caption repeats, what it writes needs no packing."""
        [plan], embedder = plans, find()
        assert embedder is not None
        for chosen in plan.column.by_shard(plan.makers):
            yield EmbedTask(embedder, plan.column.specs(plan.makers[chosen], plan.made[chosen]))

    return Maker("Embedding", "captions", tasks, is_at_hand=lambda: find() is not None)
