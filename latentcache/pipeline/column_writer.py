"""Keep the text and feature columns in step with the latents, for `encode`, `add-text` and `add-table`."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.cache.column import CAPTION, FEATURE, ColumnOptions
from latentcache.cache.fields.store import Fields
from latentcache.cache.reader import read_rows
from latentcache.declarations import RunOptions
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import Job
from latentcache.hashing import NO_ID
from latentcache.options import MODULE, Options
from latentcache.phrases import shell_words
from latentcache.pipeline.columns import ExtraColumn
from latentcache.pipeline.features import FeatureColumn
from latentcache.pipeline.image_pass import IMAGE_PASS
from latentcache.pipeline.latents import LatentColumn
from latentcache.pipeline.loop import Build
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import SampleTable
from latentcache.pipeline.sizing import count_feature, count_text
from latentcache.pipeline.stored import Listed, ReusableShards, StoredTensors
from latentcache.pipeline.summary import Gap, Summary
from latentcache.pipeline.text import FieldTexts, SourceTexts, TextColumn, Texts
from latentcache.pipeline.text_encoders import TextColumns
from latentcache.pipeline.views import SourceViews, StoredViews
from latentcache.pipeline.worker import ModelPass
from latentcache.storage import Storage

C = TypeVar("C", bound=ExtraColumn)

_REMOTE_READERS = 16
_EXAMPLES = 3


class ColumnWriter:
    """Writes the shards of one column after another, and collects their tables for the next snapshot."""

    def __init__(
        self,
        job: Job,
        executors: Executors,
        previous: Cache | None,
        reuse: Sequence[Storage] = (),
        reusable: ReusableShards | None = None,
    ) -> None:
        self._job, self._executors, self._storages = job, executors, [job.storage, *reuse]
        self._previous, self.listed = previous, Listed(previous, reusable)
        self.tables: dict[Column, np.ndarray] = {}  # of the columns that are complete, as `publish` takes them
        self._stored: dict[bytes, StoredTensors] = {}
        self._builds: list[Build] = []

    def stored(self, header: Column) -> StoredTensors:
        """Return the shards that a column can reuse. Columns of one recipe share them."""
        recipe_id = header.recipe_id
        if recipe_id not in self._stored:
            self._stored[recipe_id] = StoredTensors(
                self._storages,
                header.folder,
                recipe_id,
                self.listed.by_recipe[recipe_id],
                reusable=self.listed.reusable,
            )
        return self._stored[recipe_id]

    def text_column(
        self, texts: Texts, keys: np.ndarray, shards: list[np.ndarray], table: SampleTable | None = None
    ) -> TextColumn:
        """Return the column of these texts. Without the `table` of a source, the samples are the cache's own."""
        header = texts.header
        if header.sees_references:
            texts.views = StoredViews(cast(Cache, self._previous)) if table is None else SourceViews(table, shards)
        if header.compact:  # an exact embedding serves too, and is converted as it is copied
            listed, exact = self.listed.by_recipe[header.recipe_id], {header.encoders_id: texts.from_exact(len(shards))}
            stored = StoredTensors(self._storages, header.folder, header.recipe_id, listed, exact, self.listed.reusable)
        else:
            stored = self.stored(header)
        return TextColumn(self._job, self.listed, stored, texts, keys, shards)

    def write(self, column: C, model: ModelPass | None) -> Build[C]:
        """Write all of a column's shards. Without a model, a value that cannot be reused is left out."""
        build = Build(column, model, self._executors)
        header, table = column.listing([kept.shard for kept in build.complete()])
        self.tables[header] = table
        self._builds.append(build)
        return build

    def embed(self, column: TextColumn, encoders: TextColumns, fields: Fields, summary: Summary) -> None:
        """Write a text column. Add to the summary the texts that were embedded, and the samples left without one."""
        header = column.header
        build = self.write(column, encoders.embedding_pass(header))
        summary.captions_encoded += column.count_made(*build.made(column))
        summary.captions_truncated += build.outcome.truncated
        if column.lacks.any():
            summary.gaps += _unembedded_gaps(column, fields, encoders.why_unavailable(header), needs_encoder=True)
        summary.gaps += _textless_gaps(column, fields)

    def with_columns_of(self, cache: Cache) -> dict[Column, np.ndarray]:
        """Return a cache's columns, with those that were written here in place of their namesakes."""
        both = [*cache.column_tables.items(), *self.tables.items()]
        by_name = {(column.name, column.of): (column, table) for column, table in both}
        return dict(by_name.values())

    def retire(self) -> None:
        """Delete the spare shards after publishing. One that a column no longer needs may be listed by another."""
        listed = {kept.shard.tar for build in self._builds for kept in build.plan.kept}
        for build in self._builds:
            build.retire(spare=listed)


class ColumnUpdate:
    """Brings every feature and text column of an `encode` in step with its latents."""

    def __init__(
        self, job: Job, table: SampleTable, writer: ColumnWriter, texts: TextColumns, summary: Summary
    ) -> None:
        self._table, self.writer, self._texts, self._summary = table, writer, texts, summary
        self._features = []
        for feature, header in zip(job.features, wanted_columns(job, texts), strict=False):
            self._features.append(FeatureColumn(job, table, feature, writer.listed, writer.stored(header), header))
        # These are computed from the same decoded images as the latents.
        self.same_pass = [column for column in self._features if column.feature.model is not None]

    def count(self, latents: Build[LatentColumn]) -> None:
        """Count what a real run would make. Other fields than the caption are known only once the shards are."""
        for feature, plan in zip(self.same_pass, latents.same_pass_plans(), strict=True):
            self._summary.features_encoded[feature.header.name] = len(plan.rows_to_make)
            count_feature(plan, self._texts.previous, self._summary)
        headers = {header.recipe_id: header for header in self._texts.headers if header.of == CAPTION}
        for header in headers.values():
            kept, built = latents.plan.pack()
            shards = [shard.samples for shard in kept] + built
            texts = SourceTexts(header, self._table, shards)
            column = self.writer.text_column(texts, self._table.samples["key"], shards, self._table)
            column.stored.refresh()
            plan = Plan(column, *column.keep(()))
            self._summary.captions_encoded += column.count_made(plan.rows_to_make, plan.slots_to_make)
            count_text(plan, self._texts.size(header), self._texts.previous, self._summary)

    def write(self, latents: Build[LatentColumn], shards: list[np.ndarray], fields: Fields) -> dict[Column, np.ndarray]:
        """Write every column of the next snapshot, given the samples of its shards and its fields; return them."""
        for column in self._features:
            self._write_feature(column, latents, shards, fields)
        for header in self._texts.headers:
            self._write_text(header, shards, fields)
        return self.writer.tables

    def _write_feature(
        self, column: FeatureColumn, latents: Build[LatentColumn], shards: list[np.ndarray], fields: Fields
    ) -> None:
        column.cut(shards)
        build = self.writer.write(column, None if column.feature.model is None else IMAGE_PASS)
        made = np.union1d(latents.made(column)[0], build.made(column)[0])
        self._summary.features_encoded[column.header.name] = len(made)
        self._summary.gaps += _gaps(column, column.lacks, fields, column.feature.reason, column.feature.remedy)

    def _write_text(self, header: Column, shards: list[np.ndarray], fields: Fields) -> None:
        table = self._table
        texts = SourceTexts(header, table, shards) if header.of == CAPTION else FieldTexts(header, fields)
        column = self.writer.text_column(texts, table.samples["key"], shards, table)
        self.writer.embed(column, self._texts, fields, self._summary)


def wanted_columns(job: Job, texts: TextColumns) -> list[Column]:
    """Return the headers of an `encode`'s features, and then those of its text columns."""
    features = (Column(f.name, FEATURE, f.recipe, options=cast(ColumnOptions, f.options)) for f in job.features)
    return [*features, *texts.headers]


def without_stale_embeddings(
    cache: Cache, generation: int, fields: Fields, changed: Collection[str]
) -> tuple[dict[Column, np.ndarray], list[Gap]]:
    """Return every column of a snapshot whose `changed` fields are now as in `fields`, and the gaps that this leaves.

    No model runs: a text that was never embedded is left without a value. The other embeddings are copied to new
    shards, so that `gc` cannot take them before `add-text` runs.
    """
    headers = [column for column in cache.snapshot.columns if column.of in changed]
    if not headers:
        return dict(cache.column_tables), []
    job = Job((), Options(), cache.storage, generation, RunOptions(progress=False))
    gaps = []
    with Executors(ExecutorOptions("inline")) as executors:
        writer = ColumnWriter(job, executors.serving(job), cache)
        keys, shards = keys_in_indexes(cache)
        for header in headers:
            column = writer.text_column(FieldTexts(header, fields, strict=True), keys, shards)
            writer.write(column, None)
            was_object = header.options.get("text_encoder") == MODULE
            gaps += _unembedded_gaps(column, fields, "the text is new", needs_encoder=was_object)
    return writer.with_columns_of(cache), gaps


def keys_in_indexes(cache: Cache) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return every sample's key, and each shard's positions among them, from the indexes alone."""

    def keys_of(position: int) -> np.ndarray:
        return read_rows(cache.storage, cache.shard(position))["key"].copy()

    with ThreadPoolExecutor(_REMOTE_READERS if cache.storage.remote else 1) as pool:
        keys = np.concatenate(list(pool.map(keys_of, range(len(cache.shards)))))
    ends = np.cumsum(cache.shards["count"], dtype=np.int64)
    return keys, np.split(np.arange(len(keys)), ends[:-1])


# Samples that are left without a value, and the command that fills it


def field_gaps(root: str, before: Fields, after: Fields, told: Sequence[Gap]) -> list[Gap]:
    """Report the added fields that more samples lack than before, unless a gap has `told` of them already."""
    gaps, known = [], {gap.of for gap in told}
    for name, field in after.added.items():
        if name in before.added and field.lacking > before.added[name].lacking and name not in known:
            quoted = name if name.isidentifier() else '"{}"'.format(name.replace('"', '""'))
            query = _command("query", root, f"SELECT path FROM samples WHERE {quoted} IS NULL")
            remedy = f"{query} lists them; give them rows with {_add_table(root)}."
            gaps.append(Gap(name, None, field.lacking, [], "their image, resolution or clip is new", remedy))
    return gaps


def _unembedded_gaps(column: TextColumn, fields: Fields, reason: str, needs_encoder: bool) -> list[Gap]:
    """Report the samples whose text could not be embedded."""
    if column.header.sees_references:
        return _gaps(column, column.lacks, fields, reason, "Run `latentcache encode` on the source, with its encoder.")
    encoder = ["--text-encoder", "FOLDER"] if needs_encoder else []
    return _gaps(column, column.lacks, fields, reason, f"Run {_add_text(column, *encoder)}.")


def _textless_gaps(column: TextColumn, fields: Fields) -> list[Gap]:
    """Report the samples whose field has no text to embed."""
    has_no_text = (column.tensor_ids == NO_ID).all(axis=1) & ~column.lacks
    remedy = f"Give them one with {_add_table(column.job.storage.root)}, then run {_add_text(column)}."
    return _gaps(column, has_no_text, fields, f"there is no {column.header.of} to embed", remedy)


def _gaps(column: ExtraColumn, chosen: np.ndarray, fields: Fields, reason: str, remedy: str) -> list[Gap]:
    """Return one gap that counts the chosen samples and names the first few, or none if there are none."""
    shards = column.shards[:-1] if isinstance(column, TextColumn) else column.shards  # less the empty caption
    rows = [np.flatnonzero(chosen[samples]) for samples in shards]
    count = sum(map(len, rows))
    if not count:
        return []
    first = [(position, row) for position, found in enumerate(rows) for row in found[:_EXAMPLES]][:_EXAMPLES]
    examples = fields.fetch(["path"], *np.array(first).T)["path"]
    return [Gap(column.header.name, column.header.of, count, examples, reason, remedy)]


def _add_text(column: TextColumn, *more: str) -> str:
    return _command("add-text", column.job.storage.root, column.header.name, *more)


def _add_table(root: str) -> str:
    return _command("add-table", root, "FILE")


def _command(*words: str) -> str:
    return f"`latentcache {shell_words(*words)}`"
