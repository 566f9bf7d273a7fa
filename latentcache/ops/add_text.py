"""`add_text`: embed a field of a cache, with no source and no VAE."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.cache.amending import same_columns
from latentcache.cache.column import CAPTION, MAX_COLUMNS, TEXT, check_name
from latentcache.cache.stand_ins import revealed
from latentcache.cache.writing import Commit, OvertakenError
from latentcache.declarations import OPTIONS, RunOptions
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.executors.tasks import Job
from latentcache.models.families import FAMILIES, get_family
from latentcache.models.text import ALONE, TextSetup
from latentcache.models.text.loading import is_alone
from latentcache.models.text.setup import TextFamily, method_of
from latentcache.options import MODULE, Options, absolute_locations, is_object
from latentcache.phrases import counted
from latentcache.pipeline.column_writer import ColumnWriter, keys_in_indexes
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.resolve import default_text_encoders
from latentcache.pipeline.row_writer import RowWriter
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text import FieldTexts
from latentcache.pipeline.text_encoders import TextColumns, text_form
from latentcache.pipeline.views import source_needed
from latentcache.signals import interrupt_on_signals, stop_on_signals
from latentcache.storage import Location

log = logging.getLogger(__name__)


def add_text(
    cache: Location | Cache,
    name: str,
    text_encoder: Location | object | None = None,
    *,
    model: str | None = None,
    of: str | Sequence[str] | None = None,
    max_tokens: int | None = None,
    lines: bool | None = None,
    text_storage: str | None = None,
    shuffles: int | None = None,
    keep_tags: int | None = None,
    force: bool = False,
    rehash: bool = False,
    device: object = None,
    devices: str | Sequence[Any] | None = None,
    executor: str | None = None,
    threads: int | None = None,
    worker_timeout: float = 120,
    checkpoint_seconds: float = 300,
    progress: bool = True,
) -> Summary:
    """Embed the captions, or the fields named by `of`, as the column `name`. Stored embeddings are reused.

    `text_encoder` is any of transformers' text encoders on its own, or a pipeline whose encoders are run as those of
    the family `model`: a folder, a repository, single files, a loaded pipeline or `(tokenizer, model)`. With `lines`,
    each line of a text is embedded too, for `pick_line`. The other keywords are those of `encode`. A column
    remembers what it was made with, so a later call needs only its name. Making one compact needs no encoder.
    """
    check_name(name, "column")
    fields = [] if of is None else list(of) if isinstance(of, list | tuple) else [of]
    for field in fields:
        check_name(field, "field")
    OPTIONS["max_tokens"].checked(max_tokens)
    request = _ColumnRequest(name, fields, text_encoder, model, None if max_tokens is None else int(max_tokens), lines)
    run = RunOptions(
        text_storage=text_storage,
        shuffles=shuffles,
        keep_tags=keep_tags,
        force=force,
        rehash=rehash,
        threads=threads,
        worker_timeout=worker_timeout,
        checkpoint_seconds=checkpoint_seconds,
        progress=progress,
    )
    where = ExecutorOptions.parse(executor, device, devices, run.threads, run.worker_timeout)

    def drive(executors: Executors) -> Summary:
        with Commit.open_existing(cache, leased=True) as commit:
            return commit.retry(lambda: _drive(commit, request, run, where, executors))

    with interrupt_on_signals():
        return launch(where, drive)


@dataclass(frozen=True)
class _ColumnRequest:
    """What a call says of the column. None means that it does not say."""

    name: str
    fields: list[Any]
    text_encoder: Any
    model: str | None
    max_tokens: int | None
    lines: bool | None

    def setup(self, cache: Cache, existing: Sequence[Column], force: bool) -> TextSetup:
        """Return the encoders to run. What is not given comes from the column, or for a new one from the cache."""
        given = self.text_encoder
        location = given if given is None or is_object(given) else absolute_locations(given)
        known = TextSetup.from_json(existing[0].options) if existing else None
        own_family = FAMILIES.get(cache.snapshot.model)
        family = self._family(cache, known, location, force)
        if known is None and own_family and family == own_family:
            options = cache.snapshot.options
            if not location:
                options = options.updated(text_encoder=default_text_encoders(options, own_family))
            known = TextSetup.from_json(options)
        if not known or known.family != family:
            return TextSetup(family, location, self.max_tokens)
        return TextSetup(family, known.location if location is None else location, self.max_tokens or known.max_tokens)

    def _family(self, cache: Cache, known: TextSetup | None, location: object, force: bool) -> TextFamily:
        """Choose whose method runs the encoders: --model's, the column's, the cache's family's, or nobody's."""
        if self.model is not None:
            family = get_family(self.model)
            if not family.has_text:
                raise UsageError(f"The {family.name} model has no text encoder. Give --text-encoder without --model.")
            return family
        if known and (location is None or not force):
            return known.family
        own_family = FAMILIES.get(cache.snapshot.model)
        if own_family and own_family.has_text and not is_alone(location):
            return own_family
        if location is None:
            raise UsageError(
                f"The {cache.snapshot.model} model has no text encoder. "
                "Give --text-encoder, such as google-t5/t5-small, or a family as --model."
            )
        return ALONE

    def changes_only_storage(self, existing: Sequence[Column], form: dict[str, Any]) -> bool:
        """Tell whether a stored column would stay as it is, but for becoming compact."""
        names_encoders = any(each is not None for each in (self.text_encoder, self.model, self.max_tokens))
        if names_encoders or not existing:
            return False
        same_lines = self.lines_by_field(existing) == {column.of: column.lines for column in existing}
        return same_lines and form == text_form(existing[0], RunOptions(text_storage="compact"))

    def lines_by_field(self, existing: Sequence[Column]) -> dict[str, bool]:
        """Return each field that the column will have, and whether its lines are embedded too."""
        chosen = {str(column.of): column.lines for column in existing}
        for field in self.fields or list(chosen) or [CAPTION]:
            chosen[field] = chosen.get(field, False) if self.lines is None else bool(self.lines)
        return chosen


def _drive(
    commit: Commit, request: _ColumnRequest, run: RunOptions, where: ExecutorOptions, executors: Executors
) -> Summary:
    started, name = time.perf_counter(), request.name
    stored = commit.cache
    cache = revealed(stored, MODULE)
    existing = [column for column in cache.snapshot.columns if column.name == name]
    lines_by_field = request.lines_by_field(existing)
    identities = Identities(cache.storage, cache.snapshot, run.rehash)
    columns = TextColumns(cache, (), identities, where.driver_device)
    _check_request(cache, request, existing, len(lines_by_field))
    form = text_form(next(iter(existing), None), run)
    if run.text_storage == "compact" and request.changes_only_storage(existing, form):
        columns.make_compact(name)
    elif (
        columns.define(name, _usable_setup(request, cache, existing, run.force), lines_by_field, form) and not run.force
    ):
        raise LatentCacheError(
            f"The column {name} was made by other encoders or options, so none of its embeddings can stay. "
            "If this is what you want, add --force."
        )

    job = columns.add_to(Job((), Options(), cache.storage, commit.generation, run))
    summary = Summary(samples=len(cache), buckets=cache.buckets, snapshot=cache.snapshot.number)
    if lengths := _too_long(cache, columns):
        log.info(f"Cutting {counted(len(lengths), 'shard')} first, so that the embeddings fit the shard size.")
        with RowWriter(commit, run.progress) as rows:
            summary.snapshot, summary.published = commit.publish(rows.split(stored, lengths))
        commit.advance()
        stored, cache = commit.cache, revealed(commit.cache, MODULE)
        if cache.snapshot.number != summary.snapshot:
            raise OvertakenError(f"Another writer has changed {cache.storage.root}. Run the command again.")
    with stop_on_signals(executors.stop):
        writer = ColumnWriter(job, executors.serving(job), cache)
        keys, shards = keys_in_indexes(cache)
        for header in columns.requested:
            texts = FieldTexts(header, cache.fields, strict=header.of in request.fields)
            writer.embed(writer.text_column(texts, keys, shards), columns, cache.fields, summary)
        if not same_columns(writer.with_columns_of(cache), cache.column_tables):
            executors.check_stop()
            summary.snapshot, summary.published = commit.amend(writer.with_columns_of(stored))
            with suppress(LatentCacheError):  # gc removes what is left
                if commit.is_alone():
                    writer.retire()
    identities.save()
    return replace(summary, seconds=time.perf_counter() - started)


def _too_long(cache: Cache, columns: TextColumns) -> dict[int, list[int]]:
    """Return the shards whose new embeddings might not fit the shard size, with the lengths to cut each into."""
    limit = Options.from_stored(cache.snapshot.options.only("shard_megabytes")).shard_megabytes * 2**20
    ends: dict[int, set[int]] = defaultdict(set)
    for header in columns.requested:
        size, stored = columns.size(header), cache.snapshot.column(header.name, str(header.of))
        if size is None:
            continue
        is_new = np.ones(len(cache.shards), bool)
        if stored and stored.recipe == header.recipe and not _grows(stored, header):
            is_new = cache.column_tables[stored]["size"] == 0
        texts = FieldTexts(header, cache.fields)
        for position in sorted(np.flatnonzero(is_new).tolist(), key=texts.group):
            runs = texts.runs(position, partial(size.most, header.compact), limit)
            ends[position].update(accumulate(count for count, _ in runs))
    return {position: np.diff([0, *sorted(own)]).tolist() for position, own in ends.items() if len(own) > 1}


def _grows(before: Column, after: Column) -> bool:
    return before.compact > after.compact or before.lines < after.lines or before.shuffles < after.shuffles


def _usable_setup(request: _ColumnRequest, cache: Cache, existing: Sequence[Column], force: bool) -> TextSetup:
    """Return the encoders to run. Refuse new ones that need the source, before their files are fetched."""
    setup = request.setup(cache, existing, force)
    is_new = not any(column.sees_references for column in existing)
    if is_new and cache.has_references and method_of(setup.family).sees_references:
        raise source_needed(cache)
    return setup


def _check_request(cache: Cache, request: _ColumnRequest, existing: Sequence[Column], field_count: int) -> None:
    name = request.name
    if any(column.kind != TEXT for column in existing) or name in cache.fields.added:
        raise UsageError(f"{name!r} names a {'feature' if existing else 'field'}. Give the embeddings another name.")
    if len(cache.snapshot.columns) - len(existing) + field_count > MAX_COLUMNS:
        raise UsageError(f"A cache holds at most {MAX_COLUMNS} columns. `latentcache drop` some.")
    for field in request.fields:
        if field != CAPTION:
            cache.fields.require(field)
