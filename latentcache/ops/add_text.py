"""`add_text`: embed a field of a cache, with no source and no VAE."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from latentcache.cache import Cache, Column
from latentcache.cache.column import CAPTION, MAX_COLUMNS, TEXT, check_name
from latentcache.cache.publishable import revealed
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.writing import Commit, same_columns
from latentcache.declarations import OPTIONS, RunOptions
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors import ExecutorOptions, Executors, launch
from latentcache.executors.tasks import Job
from latentcache.models.families import FAMILIES, get_family
from latentcache.models.text import ALONE, TextSetup
from latentcache.models.text.loading import is_alone
from latentcache.models.text.setup import TextFamily
from latentcache.options import MODULE, Options, absolute_places, is_object
from latentcache.pipeline.column_writer import ColumnWriter, read_keys, textless_gaps
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.resolve import default_text_encoders
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text import FieldTexts, embedding_pass
from latentcache.pipeline.text_encoders import TextRecipe, held_in, recipe_for
from latentcache.signals import interrupt_on_signals, stop_on_signals
from latentcache.storage import Location


def add_text(
    cache: Location | Cache,
    name: str,
    text_encoder: Location | object | None = None,
    *,
    model: str | None = None,
    of: str | Sequence[str] | None = None,
    max_tokens: int | None = None,
    lines: bool | None = None,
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
    """Embed the captions, or the fields named by `of`, as the column `name`. Only texts that no donor has are embedded.

    `text_encoder` is any of transformers' text encoders on its own, or a pipeline whose encoders are run as those of
    the family `model`: a folder, a repository, single files, a loaded pipeline or `(tokenizer, model)`. With `lines`,
    each line of a text is embedded too, for `pick_line`. A column remembers all of these, so a later call needs only
    its name. The other keywords are those of `encode`.
    """
    check_name(name, "column")
    fields = [] if of is None else list(of) if isinstance(of, list | tuple) else [of]
    for field in fields:
        check_name(field, "field")
    OPTIONS["max_tokens"].checked(max_tokens)
    request = _ColumnRequest(name, fields, text_encoder, model, None if max_tokens is None else int(max_tokens), lines)
    run = RunOptions(
        force=force,
        rehash=rehash,
        threads=threads,
        worker_timeout=worker_timeout,
        checkpoint_seconds=checkpoint_seconds,
        progress=progress,
    )
    where = ExecutorOptions.parse(executor, device, devices, run.threads, run.worker_timeout)
    with interrupt_on_signals():
        return launch(where, lambda executors: _drive(cache, request, run, where, executors))


@dataclass(frozen=True)
class _ColumnRequest:
    name: str
    fields: list[Any]
    text_encoder: Any
    model: str | None
    max_tokens: int | None
    lines: bool | None

    def setup(self, cache: Cache, existing: Sequence[Column], force: bool) -> TextSetup:
        """What is not given comes from the column, or for a new one from the cache."""
        given = self.text_encoder
        location = given if given is None or is_object(given) else absolute_places(given)
        known = TextSetup.from_json(existing[0].options) if existing else None
        own_family = FAMILIES.get(cache.snapshot.model)
        family: TextFamily
        if self.model is not None:
            family = get_family(self.model)
            if not family.has_text:
                raise UsageError(f"The {family.name} model has no text encoder. Give --text-encoder without --model.")
        elif known and (location is None or not force):
            family = known.family
        elif own_family and own_family.has_text and not is_alone(location):
            family = own_family
        elif location is None:
            raise UsageError(
                f"The {cache.snapshot.model} model has no text encoder. "
                "Give --text-encoder, such as google-t5/t5-small, or a family as --model."
            )
        else:
            family = ALONE
        if known is None and own_family and family == own_family:
            options = cache.snapshot.options
            if not location:
                options = options.updated(text_encoder=default_text_encoders(options, own_family))
            known = TextSetup.from_json(options.to_json())
        if known and known.family == family:
            return TextSetup(
                family, known.location if location is None else location, self.max_tokens or known.max_tokens
            )
        return TextSetup(family, location, self.max_tokens)

    def lines_by_field(self, existing: Sequence[Column]) -> dict[str, bool]:
        """Every field that the column will have. A source's lists are stored as lines, which others' lists are not."""
        chosen = {str(column.of): column.lines for column in existing}
        for field in self.fields or list(chosen) or [CAPTION]:
            chosen[field] = chosen.get(field, field == CAPTION) if self.lines is None else bool(self.lines)
        return chosen


def _drive(
    location: Location | Cache, request: _ColumnRequest, run: RunOptions, where: ExecutorOptions, executors: Executors
) -> Summary:
    started, name = time.perf_counter(), request.name
    commit = Commit.open_existing(location)
    stored = commit.cache
    cache = revealed(stored, MODULE)
    existing = [column for column in cache.snapshot.columns if column.name == name]
    lines_by_field = request.lines_by_field(existing)
    with commit:
        _check_request(cache, request, existing, len(lines_by_field))
        identities = Identities(cache.storage, cache.snapshot, run.rehash)
        setup = request.setup(cache, existing, run.force)
        recipe = recipe_for(setup, name, existing, held_in(cache, name), identities, where.driver_device)
    if any(column.recipe != recipe.identity.recipe for column in existing) and not run.force:
        raise LatentCacheError(
            f"The column {name} was made by other encoders or options, so none of its embeddings can stay. "
            "If this is what you want, add --force."
        )

    job = Job((), Options(), cache.storage, commit.generation, run, loaded_encoders=recipe.loaded)
    summary = Summary(samples=len(cache), buckets=cache.buckets, snapshot=cache.snapshot.number)
    with stop_on_signals(executors.stop), commit:
        writer = ColumnWriter(job, executors.serving(job), cache)
        keys, shards = read_keys(cache)
        headers = [recipe.header(name, field, lines) for field, lines in lines_by_field.items()]
        all_texts = [FieldTexts(header, cache.fields, strict=header.of in request.fields) for header in headers]
        for texts in all_texts:
            column = writer.text_column(texts, keys, shards)
            writer.embed(column, embedding_pass(lambda: recipe.embedder), summary)
            summary.gaps += textless_gaps(column, cache.fields)
        if not same_columns(writer.with_columns_of(cache), cache.column_tables):
            executors.check_stop()
            options = _options_after(stored, name, recipe)
            summary.snapshot, summary.published = commit.amend(writer.with_columns_of(stored), options=options)
            with suppress(LatentCacheError):  # gc removes what is left
                writer.retire()
    identities.save()
    return replace(summary, seconds=time.perf_counter() - started)


def _check_request(cache: Cache, request: _ColumnRequest, existing: Sequence[Column], field_count: int) -> None:
    name = request.name
    if any(column.kind != TEXT for column in existing) or name in cache.fields.added:
        raise UsageError(f"{name!r} names a {'feature' if existing else 'field'}. Give the embeddings another name.")
    if len(cache.snapshot.columns) - len(existing) + field_count > MAX_COLUMNS:
        raise UsageError(f"A cache holds at most {MAX_COLUMNS} columns. `latentcache drop` some.")
    for field in request.fields:
        if field != CAPTION:
            cache.fields.require(field)


def _options_after(cache: Cache, name: str, recipe: TextRecipe) -> StoredOptions:
    """The options of `encode` must not go on naming other encoders for the column of --text-embeddings."""
    options, setup = cache.snapshot.options, recipe.embedder.setup.to_json()
    if name != TEXT or not options.text_embeddings:
        return options
    if setup["model"] == options.model:
        return options.updated(**setup)
    return options.without_text_embeddings()
