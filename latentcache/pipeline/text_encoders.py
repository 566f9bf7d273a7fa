"""Which text columns the next snapshot has, and the encoders and recipe of each.

`add-text` defines a column, and `encode --text-embeddings` is a shorthand that defines the one named "text". A column
keeps its recipe for as long as its encoders are the same, in whatever form they are given.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, cast

from latentcache.cache import Cache, Column, Snapshot
from latentcache.cache.column import CAPTION, DEFAULT_TEXT, TEXT, ColumnOptions, Likeness, TextIdentity, default_text
from latentcache.cache.compact import load_expanded
from latentcache.cache.history import usable_numbers
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.snapshot import read_snapshot
from latentcache.cache.tensors import take_slot
from latentcache.declarations import OPTIONS, RunOptions
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.executors.tasks import Job, free_device
from latentcache.hashing import digest_json
from latentcache.models.devices import choose_device
from latentcache.models.files import locations_of
from latentcache.models.identity import without_dequantised
from latentcache.models.text import (
    TextEncoder,
    TextSetup,
    TextSize,
    identify_loaded,
    identify_text,
    text_fingerprint,
)
from latentcache.models.text.loading import holds_quantised
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.text_pass import Embedder, embedding_pass
from latentcache.pipeline.worker import ModelPass

_FORM_OPTIONS = ("text_storage", "shuffles", "keep_tags")
_PROBES = 8
_ROWS_SEARCHED = 4  # in each of the first column shards
_OVERHEAD = 4096  # of a column shard's sample, besides its tensors and its caption
_MISREAD = "Version 0.1 read some quantised weights wrongly."


class Held(NamedTuple):
    """A text column that a cache has, or had."""

    cache: Cache
    column: Column


class TextColumns:
    """The text columns of the next snapshot: those of `previous`, unless a command defines or removes one."""

    def __init__(
        self, previous: Cache | None, reused: Sequence[Cache], identities: Identities, device: str | None
    ) -> None:
        self.previous, self.identities, self._device = previous, identities, device
        self._caches = [previous, *reused] if previous else list(reused)
        self.headers = [column for column in previous.snapshot.columns if column.kind == TEXT] if previous else []
        self.requested: list[Column] = []  # those that the command named, for which a missing encoder is an error
        self._defined: dict[bytes, TextRecipe] = {}  # these two go by the recipe's id
        self._remembered: dict[bytes, _RememberedEncoders] = {}
        self._held: dict[str, list[Held]] = {}

    def named(self, name: str) -> list[Column]:
        """Return a column's header for each field that it embeds."""
        return [header for header in self.headers if header.name == name]

    def held(self, name: str) -> list[Held]:
        """Return the stored columns whose embeddings a column of this name might reuse, the likeliest first."""
        if name not in self._held:
            self._held[name] = [each for cache in self._caches for each in _held_in(cache, name)]
        return self._held[name]

    def define(self, name: str, setup: TextSetup, lines_by_field: Mapping[str, bool], form: Mapping[str, Any]) -> bool:
        """Give a column these encoders, and request its embeddings of these fields, each with or without its lines.

        Its other fields stay. `form` is what `text_form` gives. Return whether it had embeddings that must now be
        replaced, which needs consent.
        """
        existing = self.named(name)
        recipe = self._choose_recipe(name, setup, existing)
        self._defined.setdefault(recipe.id, recipe)
        requested = [recipe.header(name, field, lines, form) for field, lines in lines_by_field.items()]
        others = [
            recipe.header(name, str(header.of), header.lines, form) if header.name == name else header
            for header in self.headers
            if header.name != name or header.of not in lines_by_field
        ]
        self.requested += requested
        self.headers = requested + others
        return any(header.recipe != recipe.identity.recipe for header in existing)

    def make_compact(self, name: str) -> None:
        """Request a stored column in compact storage. Its encoders are not looked for, unless it lacks a value."""
        self.headers = [replace(header, compact=True) if header.name == name else header for header in self.headers]
        self.requested += self.named(name)

    def remove(self, name: str, field: str) -> None:
        self.headers = [header for header in self.headers if (header.name, header.of) != (name, field)]

    def add_to(self, job: Job) -> Job:
        """Return the job with the encoders that were passed as objects, and the room for a sample's embeddings."""
        loaded = {recipe.id: recipe.loaded for recipe in self._defined.values() if recipe.loaded is not None}
        return replace(job, loaded_encoders=loaded, embedding_bytes=sum(map(self._room, self.headers)))

    def size(self, header: Column) -> TextSize | None:
        """Return the size of a column's embeddings, if this command has its encoders."""
        recipe = self._defined.get(header.encoders_id)
        return recipe.size if recipe else None

    def _room(self, header: Column) -> int:
        if size := self.size(header):
            return (size.most(header.compact) + _OVERHEAD) * (1 + header.shuffles)
        return stored_bytes(self.previous, header)

    def embedding_pass(self, header: Column) -> ModelPass:
        """Return the pass that embeds the texts which a column lacks."""
        recipe = self._defined.get(header.encoders_id)
        if recipe and (recipe.is_available or header in self.requested):
            return embedding_pass(lambda: recipe.embedder)
        return embedding_pass(lambda: self._remembered_encoders(header).embedder)

    def why_unavailable(self, header: Column) -> str:
        return self._remembered_encoders(header).problem

    def _choose_recipe(self, name: str, setup: TextSetup, existing: list[Column]) -> "TextRecipe":
        """Identify a column's encoders. While its embeddings can stay, it keeps the method that made them too."""
        held = self.held(name)
        if existing and (former := setup.as_in(existing[0].recipe)) is not setup:
            recipe = TextRecipe(former, name, held, self.identities, self._device)
            if recipe.identity.recipe == existing[0].recipe:
                return recipe
        return TextRecipe(setup, name, held, self.identities, self._device)

    def _remembered_encoders(self, header: Column) -> "_RememberedEncoders":
        assert self.previous is not None
        encoders = _RememberedEncoders(self.previous, header, self.identities, self._device)
        return self._remembered.setdefault(header.encoders_id, encoders)


def text_form(stored: Column | None, run: RunOptions) -> dict[str, Any]:
    """Return how a column is stored and which tag orders it has: as this run says, or else as it was."""
    was = stored or Column(DEFAULT_TEXT, TEXT, {})
    shuffles = was.shuffles if run.shuffles is None else run.shuffles
    if run.keep_tags and not shuffles:
        raise UsageError("--keep-tags does nothing alone. Add --shuffles N.")
    return {
        "compact": was.compact if run.text_storage is None else run.text_storage == "compact",
        "shuffles": shuffles,
        "keep_tags": (was.keep_tags if run.keep_tags is None else run.keep_tags) if shuffles else 0,
    }


def refuse_form(run: RunOptions) -> None:
    """Refuse the flags that describe the column `text`, in a run that has none."""
    if asked := [name for name in _FORM_OPTIONS if getattr(run, name) not in (None, 0, "exact")]:
        raise UsageError(
            f"{OPTIONS[asked[0]].flag} is for text embeddings. Add --text-embeddings, or give it to `add-text`."
        )


def stored_bytes(cache: Cache | None, header: Column) -> int:
    """Return the most that a sample takes, on a shard's average, in the stored column of this name. Else return 0."""
    column = cache.snapshot.column(header.name, header.of or CAPTION) if cache else None
    if cache is None or column is None:
        return 0
    table = cache.column_tables[column]
    return int((table["size"] // table["count"].clip(1)).max(initial=0))


# What `encode` asks of them


def apply_text_options(columns: TextColumns, job: Job, given: Mapping[str, Any]) -> None:
    """Define or remove the column of --text-embeddings, and correct the others. `given` holds this run's flags."""
    was_on = columns.previous is not None and columns.previous.snapshot.options.text_embeddings
    if job.options.text_embeddings:
        _define_default(columns, job, given.get("text_encoder"))
    else:
        refuse_form(job.run)
        if was_on or "text_embeddings" in given:
            columns.remove(DEFAULT_TEXT, CAPTION)
    defined = {header.name for header in columns.requested}
    for name in dict.fromkeys(header.name for header in columns.headers if header.name not in defined):
        _correct_if_misread(columns, job, name)


def _define_default(columns: TextColumns, job: Job, given: object) -> None:
    """Do what `add-text CACHE text` does, with the family and the encoders of the run's options."""
    options, existing = job.options, columns.named(DEFAULT_TEXT)
    setup = TextSetup(options.family, given if is_object(given) else options.text_encoder, options.max_tokens)
    # The column remembers its form even while the option is off.
    last = default_text(each.column for each in columns.held(DEFAULT_TEXT))
    if not columns.define(DEFAULT_TEXT, setup, {CAPTION: bool(last and last.lines)}, text_form(last, job.run)):
        return

    assert columns.previous is not None
    stored = columns.previous.snapshot.options
    # Another model or checkpoint is one change, whichever of its parts differ.
    is_other_model = (stored.model, stored.checkpoint) != (options.model, options.checkpoint)
    before, now = _locations(existing[0]), _locations(columns.requested[0])
    message = f"The text encoders of {job.storage.root} differ, so none of its embeddings can stay."
    if before != now and MODULE not in before + now and not is_other_model:
        message += f" They were made by --text-encoder {before}, and would be made again by {now}."
    elif before == now and _may_be_misread(existing[0], columns.identities):
        message += f" {_MISREAD}"
    job.run.consent.require("recipe" if is_other_model else "text", message)


def _locations(column: Column) -> str:
    setup = TextSetup.from_json(column.options)
    return ",".join(locations_of(setup.location or setup.family.repo))


def _correct_if_misread(columns: TextColumns, job: Job, name: str) -> None:
    """Define a column again, from its own files, if its encoders may have been read without their scales.

    One that was right gets today's record of its files, and is not suspected again.
    """
    column = columns.named(name)[0]
    if not _may_be_misread(column, columns.identities):
        return
    try:
        is_replaced = columns.define(name, TextSetup.from_json(column.options), {}, text_form(column, RunOptions()))
    except LatentCacheError as error:
        raise LatentCacheError(
            f"The column {name} may be wrong. {_MISREAD} {error} Do that in `add-text --force`, or `drop` {name}."
        ) from error
    if is_replaced:
        job.run.consent.require("text", f"None of the embeddings in the column {name} can stay. {_MISREAD}")


def _may_be_misread(column: Column, identities: Identities) -> bool:
    """Tell whether version 0.1 made a column from quantised files, which are still on this machine."""
    setup = TextSetup.from_json(column.options).as_in(column.recipe)
    if column.recipe != _as_first_released(column.recipe) or MODULE in locations_of(setup.location):
        return False
    with suppress(LatentCacheError):  # without its files there is no telling
        if holds_quantised(setup.location):
            _, now = _identify_files(setup, identities)
            then = _as_first_released(now)
            return now != then and digest_json(then).hex() == column.identity.files
    return False


def _as_first_released(recipe: dict[str, Any]) -> dict[str, Any]:
    return recipe | {"encoders": list(map(without_dequantised, recipe.get("encoders", ())))}


# Recognising encoders


class TextRecipe:
    """Identifies some encoders, under a stored column's recipe if they are the ones that made it.

    `identity` goes into the snapshot, `embedder` to the workers, and `loaded` into their job.
    """

    def __init__(
        self, setup: TextSetup, name: str, held: list[Held], identities: Identities, device: str | None
    ) -> None:
        self._setup, self._identities, self._device = setup, identities, device
        self._kind = ["text", setup.family.name, setup.max_tokens]  # under which `identities` knows these encoders
        self._fingerprint: str | None = None  # these three are known only of files
        self._files_recipe: dict[str, Any] | None = None
        self._files_id: str | None = None
        self.loaded = setup.location if is_object(setup.location) else None
        self.is_available = MODULE not in locations_of(setup.location)  # a copy may know only some of several files
        if self.is_available:
            self.identity = self._identify(held)
        else:
            self.identity = self._namesake(name, held).column.identity
        self.size = TextSize.of(setup) if self.is_available else None
        self.id = digest_json(self.identity.recipe)
        has_files = self.is_available and self.loaded is None
        self.embedder = Embedder(self.id, setup if has_files else replace(setup, location=MODULE), self._files_recipe)

    def header(self, name: str, of: str, lines: bool, form: Mapping[str, Any]) -> Column:
        encoders, options = self.identity.record(), cast(ColumnOptions, self.embedder.setup.to_json())
        return Column(name, TEXT, self.identity.recipe, of, encoders=encoders, options=options, lines=lines, **form)

    def _namesake(self, name: str, held: list[Held]) -> Held:
        """Return the stored column that stands for encoders which are not here."""
        named = next((each for each in held if each.column.name == name), None)
        if named is None or named.column.options.get("max_tokens") != self._setup.max_tokens:
            raise object_needed("text_encoder")
        return named

    def _identify(self, held: list[Held]) -> TextIdentity:
        if self.loaded is None:
            self._fingerprint, self._files_recipe = _identify_files(self._setup, self._identities)
            self._files_id = digest_json(self._files_recipe).hex()
        for each in held:
            if identity := self._recognise(each):
                return identity
        return self._own_identity

    @cached_property
    def _own_identity(self) -> TextIdentity:
        """The identity that no stored column has a say in. The encoders are loaded to find it."""
        setup = self._setup
        loaded = identify_loaded(setup.family, setup.location, setup.max_tokens)
        return TextIdentity(self._files_recipe or loaded.recipe, self._files_id, loaded.transformers, loaded.encoders)

    def _recognise(self, held: Held) -> TextIdentity | None:
        """Return a column's identity, brought up to date, if these are its encoders."""
        stored, files_id = held.column.identity, self._files_id
        if files_id and (
            files_id == stored.files or self._identities.remembered(self._kind, self._fingerprint) == stored.recipe
        ):
            return replace(stored, files=files_id)
        likeness = stored.likeness(self._own_identity)
        if likeness is Likeness.DIFFERENT:
            return None
        if likeness is Likeness.SAME_WEIGHTS and not reproduces(self._setup, held, self._device):
            return None
        self._identities.remember(self._kind, self._fingerprint, stored.recipe)
        return replace(self._own_identity, recipe=stored.recipe, files=files_id or stored.files)


class _RememberedEncoders:
    """A stored column's encoders. They are looked for only when there is a text to embed, and must be unchanged."""

    def __init__(self, cache: Cache, header: Column, identities: Identities, device: str | None) -> None:
        self._cache, self._header, self._identities, self._device = cache, header, identities, device
        self.problem = "its encoder was passed as an object"

    @cached_property
    def embedder(self) -> Embedder | None:
        for column in self._cache.snapshot.columns:
            if column.recipe == self._header.recipe and (embedder := self._embedder_of(column)):
                return embedder
        return None

    def _embedder_of(self, column: Column) -> Embedder | None:
        try:
            setup = TextSetup.from_json(column.options).as_in(column.recipe)
            if setup.location == MODULE:
                return None
            found = TextRecipe(setup, column.name, [Held(self._cache, column)], self._identities, self._device)
        except LatentCacheError as error:
            self.problem = f"its encoder is unavailable ({str(error).rstrip('.')})"
            return None
        if found.identity.recipe == column.recipe:
            return found.embedder
        self.problem = f"the files of {setup.location or setup.family.repo} have changed"
        return None


def _held_in(cache: Cache, name: str) -> list[Held]:
    """Return a cache's text columns, with those of this name first.

    Embeddings that a repair or an option has unlisted can still be reused, but only under the recipe that they had.
    """
    holders = [cache]
    if not _has_column(cache.snapshot, name):
        for number in reversed(usable_numbers(cache.storage)):
            with suppress(DamageError, MissingError):
                if _has_column(read_snapshot(cache.storage, number), name):
                    holders.append(Cache(cache.storage, number))
                    break
    held = [Held(each, column) for each in holders for column in each.snapshot.columns if column.kind == TEXT]
    return sorted(held, key=lambda each: each.column.name != name)


def _has_column(snapshot: Snapshot, name: str) -> bool:
    return any(column.name == name for column in snapshot.columns)


def _identify_files(setup: TextSetup, identities: Identities) -> tuple[str | None, dict[str, Any]]:
    """Return the fingerprint of the encoders' files, and the recipe that they give."""
    family, location, tokens = setup.family, setup.location, setup.max_tokens
    fingerprint = text_fingerprint(family, location)
    kind = ["text", family.name, tokens, "files"]
    return fingerprint, identities.recall(kind, fingerprint, lambda: identify_text(family, location, tokens))


def reproduces(setup: TextSetup, held: Held, device_name: str | None) -> bool:
    """Tell whether these encoders give the embeddings that a cache holds, on a few of its captions."""
    stored = {text: load_expanded(tensors) for text, tensors in islice(_probes(*held), _PROBES)}
    device = choose_device(device_name)
    same = bool(stored) and TextEncoder(setup.family, setup.location, device, setup.max_tokens).reproduces(stored)
    free_device(device)
    return same


def _probes(cache: Cache, column: Column) -> Iterator[tuple[str, bytes]]:
    """Yield plain captions with their embeddings. Versions of transformers tokenise unusual characters differently."""
    last = range(0 if column.sees_references else len(cache.shards))[::-1][:_PROBES]
    shards = list(filter(None, [column.empty, *(cache.column_shard(position, column) for position in last)]))
    for shard in shards[:_PROBES]:
        with suppress(DamageError, MissingError):
            rows = read_rows(cache.storage, shard, 0, min(shard.count, _ROWS_SEARCHED))
            for sample in read_samples(cache.storage, shard, rows):
                is_plain = sample.caption.isascii() and sample.caption == b" ".join(sample.caption.split())
                if is_plain and (tensors := take_slot(sample.tensors, 0)):
                    yield sample.caption.decode(), tensors
