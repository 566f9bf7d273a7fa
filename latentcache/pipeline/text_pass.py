"""The pass that fills a text column: its tasks, and the worker that embeds on one thread and writes on another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from latentcache.cache import Column
from latentcache.cache.compact import compress
from latentcache.cache.layout import TEXT_FOLDER
from latentcache.cache.tensors import join_slots
from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Task, Worker
from latentcache.models.families.text_method import Prompt
from latentcache.models.text import Embedding, TextEncoder, TextSetup, identify_text
from latentcache.options import MODULE, object_needed
from latentcache.pipeline.columns import ColumnRow
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.text import TextColumn
from latentcache.pipeline.views import read_views
from latentcache.pipeline.worker import ModelPass, ModelRunner, Outcome, ShardRow

if TYPE_CHECKING:
    from PIL.Image import Image

_PIECE_ROWS = 64
_TASK_ROWS = 2048  # a column shard may hold only a dozen captions, too few to sort or to share a layer


@dataclass(frozen=True)
class Embedder:
    """What a worker must know of a column's encoders. Loaded ones travel only once, with the job."""

    recipe_id: bytes
    setup: TextSetup
    files: dict[str, Any] | None = None  # the recipe that their files give; a cache may know them by an older one


def embedding_pass(find: Callable[[], Embedder | None]) -> ModelPass:
    """Return the pass for one text column. `find` is called only once there is something to embed."""

    def tasks(plans: Sequence[Plan[TextColumn]], workers: int) -> Iterator[EmbedTask]:
        """Yield tasks of whole column shards. Where no caption repeats, what they write needs no packing."""
        [plan], embedder = plans, find()
        assert embedder is not None
        enough = min(_TASK_ROWS, len(plan.rows_to_make) / workers)
        shards: list[list[ColumnRow]] = []
        by_shard = plan.column.by_shard(plan.rows_to_make)
        specs = (plan.column.specs(plan.rows_to_make[chosen], plan.slots_to_make[chosen]) for chosen in by_shard)
        for shard in _in_source_order(specs) if plan.column.header.sees_references else specs:
            shards.append(shard)
            if sum(map(len, shards)) >= enough:
                yield EmbedTask(embedder, plan.column.header, shards)
                shards = []
        if shards:
            yield EmbedTask(embedder, plan.column.header, shards)

    return ModelPass("Embedding", "captions", tasks, is_available=lambda: find() is not None)


def _in_source_order(shards: Iterable[list[ColumnRow]]) -> Iterator[list[ColumnRow]]:
    """Regroup rows that need their references, or each column shard would take a pass over every archive."""
    rows = sorted(chain.from_iterable(shards), key=lambda row: row.files.item if row.files else -1)
    return (rows[first : first + _PIECE_ROWS] for first in range(0, len(rows), _PIECE_ROWS))


@dataclass
class EmbedTask(Task[Outcome]):
    """Embeds what some column shards lack."""

    embedder: Embedder
    column: Column
    shards: list[list[ColumnRow]]

    def run(self, worker: Worker) -> Outcome:
        runner = worker.model(TextRunner, self.embedder)
        runner.write_shards(self.column, self.shards)
        return runner.outcome()


class _TextRow(NamedTuple):
    spec: ColumnRow
    ends_shard: bool
    references: list[Sequence[Image]]  # for each of its texts

    @classmethod
    def of(cls, spec: ColumnRow, ends_shard: bool, pictures: list[Image]) -> _TextRow:
        from PIL.ImageOps import mirror

        flips = [flip for text, flip in zip_longest(spec.texts, spec.flips) if text is not None]
        mirrored = list(map(mirror, pictures)) if any(flips) else []
        return cls(spec, ends_shard, [mirrored if flip else pictures for flip in flips])

    def prompts(self) -> list[str | Prompt]:
        return [Prompt(text, own) if own else text for text, own in zip(self.texts(), self.references, strict=True)]

    def texts(self) -> list[str]:
        return [text for text in self.spec.texts if text is not None]


class TextRunner(ModelRunner[TextEncoder]):
    """A column's encoders, loaded on a worker."""

    def __init__(self, worker: Worker, embedder: Embedder) -> None:
        self._embedder = embedder
        super().__init__(worker, close_when_full=False)

    def write_shards(self, column: Column, shards: list[list[ColumnRow]]) -> None:
        """Embed a group of rows at a time, whichever shards they are of, while the group before is written."""
        pictures = read_views(self.job, (spec.files for specs in shards for spec in specs))
        rows = (_TextRow.of(spec, spec is specs[-1], next(pictures)) for specs in shards for spec in specs)
        written: Future[None] | None = None
        convert = (lambda batch: list(map(compress, batch))) if column.compact else None
        with ThreadPoolExecutor(1, "latentcache-write") as writer:
            for group in self._encoder.groups(rows, _TextRow.prompts):
                texts = [text for row in group for text in row.texts()]
                embeddings = self._encoder.encode(texts, convert, [own for row in group for own in row.references])
                if written:
                    written.result()
                written = writer.submit(self._write, column.recipe_id, group, embeddings)
            if written:
                written.result()

    def _write(self, recipe_id: bytes, rows: list[_TextRow], embeddings: list[Embedding]) -> None:
        """Write rows, given an embedding for each of their texts in turn."""
        from safetensors.torch import save

        files = (save({name: each.contiguous() for name, each in one.tensors.items()}) for one in embeddings)
        for spec, ends_shard, _ in rows:
            self._shards.tick()
            sample = spec.sample(join_slots([None if text is None else next(files) for text in spec.texts]))
            self._shards.add(ShardRow(TEXT_FOLDER, recipe_id, sample), sample.tensor_count)
            if ends_shard:
                self._shards.checkpoint()
        self._outcome.truncated += sum(one.truncated for one in embeddings)
        self._count_done(len(rows))

    def _load(self) -> TextEncoder:
        embedder, setup = self._embedder, self._embedder.setup
        location = self.job.loaded_encoders.get(embedder.recipe_id, setup.location)
        if location == MODULE:
            raise object_needed("text_encoder")
        expected = embedder.files if self._worker.is_apart else None
        if expected and identify_text(setup.family, location, setup.max_tokens) != expected:
            raise LatentCacheError("A worker's text encoders are not the driver's. Give every machine the same files.")
        return TextEncoder(setup.family, location, self._device, setup.max_tokens, self._worker.check_stop)
