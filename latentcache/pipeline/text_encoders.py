"""Choose each text column's encoders and recipe. A column keeps its recipe while its encoders are the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, starmap
from typing import Any, NamedTuple

from latentcache.cache import Cache, Column, Snapshot
from latentcache.cache.column import CAPTION, TEXT, Likeness, TextIdentity
from latentcache.cache.history import usable_numbers
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.snapshot import read_snapshot
from latentcache.cache.tensors import take_slot
from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.executors import ExecutorOptions
from latentcache.executors.tasks import Job
from latentcache.hashing import digest_json
from latentcache.models.devices import choose_device
from latentcache.models.files import places_of
from latentcache.models.identity import without_dequantised
from latentcache.models.text import TextEncoder, TextSetup, embedding_bytes, identify_loaded, identify_text, text_stamp
from latentcache.models.text.loading import holds_quantised
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.text import Embedder, embedding_pass
from latentcache.pipeline.worker import ModelPass, free_device

_PROBES = 8
_ROWS_SEARCHED = 4  # in each of the first column shards
_OVERHEAD = 4096  # of a column shard's sample, besides its tensors and its caption
_MISREAD = "Version 0.1 read some quantised weights wrongly."


class TextColumns:
    """The text columns of an `encode`: that of `--text-embeddings`, and those that `add-text` made.

    `given` holds the flags of this run, and `reused` the newest snapshots of the caches to reuse.
    """

    def __init__(
        self,
        job: Job,
        given: Mapping[str, Any],
        identities: Identities,
        previous: Cache | None,
        reused: Sequence[Cache],
        where: ExecutorOptions,
    ) -> None:
        self._previous, self._identities, self._device = previous, identities, where.driver_device
        self._given: TextRecipe | None = None
        self._remembered: dict[bytes, _RememberedEncoders] = {}
        self._corrected: dict[bytes, TextRecipe] = {}
        self.own: Column | None = None  # that of --text-embeddings
        stored = previous.snapshot if previous else None
        self.headers = [column for column in stored.columns if column.kind == TEXT] if stored else []
        if job.options.text_embeddings:
            self._choose_own(job, given.get("text_encoder"), [previous, *reused] if previous else reused)
        elif stored and (stored.options.text_embeddings or given.get("text_embeddings") is not None):
            self.headers = [header for header in self.headers if (header.name, header.of) != (TEXT, CAPTION)]
        for name in dict.fromkeys(header.name for header in self.headers):
            if previous and not (self.own and name == TEXT):
                self._correct(job, previous, name)

    def add_to(self, job: Job) -> Job:
        """Return the job with the size of an embedding, and with the encoders that were passed as objects."""
        recipe = self._given
        return replace(job, embedding_bytes=recipe.embedding_bytes, loaded_encoders=recipe.loaded) if recipe else job

    def maker(self, header: Column) -> ModelPass:
        """Return what embeds the texts that a column lacks."""
        if self._given and header.recipe == self._given.identity.recipe:
            embedder = self._given.embedder
            # The option promises embeddings, so for its column a missing encoder is an error.
            if header == self.own or self._given.loaded or embedder.setup.location != MODULE:
                return embedding_pass(lambda: embedder)
        return embedding_pass(lambda: (self._corrected.get(header.recipe_id) or self._encoders(header)).embedder)

    def why_unavailable(self, header: Column) -> str:
        return self._encoders(header).problem

    def _encoders(self, header: Column) -> "_RememberedEncoders":
        assert self._previous is not None
        found = _RememberedEncoders(self._previous, header, self._identities, self._device)
        return self._remembered.setdefault(header.recipe_id, found)

    def _correct(self, job: Job, cache: Cache, name: str) -> None:
        """Give a column of `add-text` a new recipe if its encoders were read without their scales."""
        existing = [header for header in self.headers if header.name == name]
        if not _may_be_misread(cache, existing[0], self._identities):
            return
        setup, held = TextSetup.from_json(existing[0].options), [Held(cache, existing[0])]
        try:
            recipe = recipe_for(setup, name, existing, held, self._identities, self._device)
        except LatentCacheError as error:
            raise LatentCacheError(
                f"The column {name} may be wrong. {_MISREAD} {error} Do that in `add-text --force`, or `drop` {name}."
            ) from error
        if recipe.identity.recipe != existing[0].recipe:
            job.run.consent.require("text", f"None of the embeddings in the column {name} can stay. {_MISREAD}")
            self._corrected[digest_json(recipe.identity.recipe)] = recipe
        # A column that was right gets today's record of its files, and is not suspected again.
        self.headers = [recipe.header(name, str(h.of), h.lines) if h.name == name else h for h in self.headers]

    def _choose_own(self, job: Job, given: object, caches: Sequence[Cache]) -> None:
        options, held = job.options, [each for cache in caches for each in held_in(cache, TEXT)]
        setup = TextSetup(options.family, given if is_object(given) else options.text_encoder, options.max_tokens)
        named = {header.of: header for header in self.headers if header.name == TEXT}
        existing = list(named.values())
        recipe = self._given = recipe_for(setup, TEXT, existing, held, self._identities, self._device)
        if any(header.recipe != recipe.identity.recipe for header in existing):
            stored = caches[0].snapshot.options
            # Another model or checkpoint is one change, whichever of its parts differ.
            is_other_model = (stored.model, stored.checkpoint) != (options.model, options.checkpoint)
            message = f"The text encoders of {job.storage.root} differ, so none of its embeddings can stay."
            before, now = (_places(each) for each in (TextSetup.from_json(existing[0].options), recipe.embedder.setup))
            if before != now and MODULE not in before + now and not is_other_model:
                message += f" They were made by --text-encoder {before}, and would be made again by {now}."
            elif before == now and _may_be_misread(caches[0], existing[0], self._identities):
                message += f" {_MISREAD}"
            job.run.consent.require("recipe" if is_other_model else "text", message)
        # A column remembers whether its lines are embedded.
        earlier = [each.column for each in held if (each.column.name, each.column.of) == (TEXT, CAPTION)]
        self.own = recipe.header(TEXT, CAPTION, lines=earlier[0].lines if earlier else True)
        self.headers = [
            recipe.header(TEXT, str(header.of), header.lines) if header.name == TEXT else header
            for header in self.headers
            if header is not named.get(CAPTION)
        ]
        self.headers.insert(0, self.own)


def _places(setup: TextSetup) -> str:
    return ",".join(places_of(setup.location or setup.family.repo))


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


class Held(NamedTuple):
    """A text column that a cache has, or had."""

    cache: Cache
    column: Column


def held_in(cache: Cache, name: str) -> list[Held]:
    """Return a cache's text columns, with those of this name first.

    Embeddings that a repair or an option has unlisted can still be reused, but only under the recipe that they had.
    """
    holders = [cache]
    for number in [] if _has_column(cache.snapshot, name) else reversed(usable_numbers(cache.storage)):
        with suppress(DamageError, MissingError):
            if _has_column(read_snapshot(cache.storage, number), name):
                holders.append(Cache(cache.storage, number))
                break
    held = [Held(each, column) for each in holders for column in each.snapshot.columns if column.kind == TEXT]
    return sorted(held, key=lambda each: each.column.name != name)


class TextRecipe:
    """Identifies some encoders, under a stored column's recipe if they are the ones that made it.

    `identity` goes into the snapshot, `embedder` to the workers, and `loaded` into their job.
    """

    def __init__(self, setup: TextSetup, name: str, held: list[Held], memo: Identities, device: str | None) -> None:
        """`held` are the columns of the cache that is being written, and of those to reuse."""
        family, location, tokens = self._encoders = setup.family, setup.location, setup.max_tokens
        self._memo, self._device = memo, device
        self._memo_kind = ["text", family.name, tokens]
        self._stamp = self._files = given = None
        if MODULE in places_of(location):  # a copy may know where only some of several files are
            setup = replace(setup, location=MODULE)
            named = next((each for each in held if each.column.name == name), None)
            if named is None or TextSetup.from_json(named.column.options).max_tokens != tokens:
                raise object_needed("text_encoder")
            self.identity, table = named.column.identity, named.cache.column_tables[named.column]
            self.embedding_bytes = int((table["size"] // table["count"]).max(initial=0))
        else:
            if not is_object(location):
                self._stamp, given = _identify_files(setup, memo)
                self._files = digest_json(given).hex()
            self._given = given
            self.identity = next(filter(None, starmap(self._recognise, held)), None) or self._found
            self.embedding_bytes = embedding_bytes(*self._encoders) + _OVERHEAD
        recipe_id = digest_json(self.identity.recipe)
        self.loaded = {recipe_id: location} if is_object(location) else {}
        self.embedder = Embedder(recipe_id, replace(setup, location=MODULE) if self.loaded else setup, given)

    def header(self, name: str, of: str, lines: bool) -> Column:
        encoders, options = self.identity.record(), self.embedder.setup.to_json()
        return Column(name, TEXT, self.identity.recipe, of, encoders=encoders, options=options, lines=lines)

    @cached_property
    def _found(self) -> TextIdentity:
        """The encoders' own identity, for which they must be loaded."""
        loaded = identify_loaded(*self._encoders)
        return TextIdentity(self._given or loaded.recipe, self._files, loaded.transformers, loaded.encoders)

    def _recognise(self, cache: Cache, column: Column) -> TextIdentity | None:
        """Return a column's identity, brought up to date, if these are its encoders."""
        held = column.identity
        if self._files and (self._files == held.files or self._remembered_recipe() == held.recipe):
            return replace(held, files=self._files)
        likeness = held.likeness(self._found)
        if likeness is Likeness.DIFFERENT or (
            likeness is Likeness.SAME_WEIGHTS
            and not reproduces(TextSetup(*self._encoders), Held(cache, column), self._device)
        ):
            return None
        self._memo.remember(self._memo_kind, self._stamp, held.recipe)
        return replace(self._found, recipe=held.recipe, files=self._files or held.files)

    def _remembered_recipe(self) -> dict[str, Any] | None:
        return self._memo.remembered(self._memo_kind, self._stamp)


def recipe_for(
    setup: TextSetup, name: str, existing: Sequence[Column], held: list[Held], memo: Identities, device: str | None
) -> TextRecipe:
    """Choose the recipe of a column. While its `existing` embeddings can stay, it keeps their method too."""
    if existing and (former := setup.as_in(existing[0].recipe)) is not setup:
        recipe = TextRecipe(former, name, held, memo, device)
        if recipe.identity.recipe == existing[0].recipe:
            return recipe
    return TextRecipe(setup, name, held, memo, device)


def _may_be_misread(cache: Cache, column: Column, memo: Identities) -> bool:
    """Return whether version 0.1 made a column from quantised files, which are still on this machine."""
    setup = TextSetup.from_json(column.options).as_in(column.recipe)
    if column.recipe != _without_forms(column.recipe) or MODULE in places_of(setup.location):
        return False
    with suppress(LatentCacheError):  # without its files there is no telling
        if holds_quantised(setup.location):
            _, now = _identify_files(setup, memo)
            return now != (then := _without_forms(now)) and digest_json(then).hex() == column.identity.files
    return False


def _without_forms(recipe: dict[str, Any]) -> dict[str, Any]:
    return recipe | {"encoders": list(map(without_dequantised, recipe.get("encoders", ())))}


def _identify_files(setup: TextSetup, memo: Identities) -> tuple[str | None, dict[str, Any]]:
    """Return the stamp of the encoders' files, and the recipe that they give."""
    family, location, tokens = setup.family, setup.location, setup.max_tokens
    stamp = text_stamp(family, location)
    kind = ["text", family.name, tokens, "files"]
    return stamp, memo.recall(kind, stamp, lambda: identify_text(family, location, tokens))


def reproduces(setup: TextSetup, held: Held, device_name: str | None) -> bool:
    """Tell whether these encoders give the embeddings that a cache holds, on a few of its captions."""
    from safetensors.torch import load

    stored = {text: load(tensors) for text, tensors in islice(_probes(*held), _PROBES)}
    device = choose_device(device_name)
    same = bool(stored) and TextEncoder(setup.family, setup.location, device, setup.max_tokens).reproduces(stored)
    free_device(device)
    return same


def _has_column(snapshot: Snapshot, name: str) -> bool:
    return any(column.name == name for column in snapshot.columns)


def _probes(cache: Cache, column: Column) -> Iterator[tuple[str, bytes]]:
    """Yield plain captions with their embeddings. Versions of transformers tokenise unusual characters differently."""
    last = range(len(cache.shards))[::-1][:_PROBES]
    column_tables = list(filter(None, [column.empty, *(cache.column_shard(position, column) for position in last)]))
    for shard in column_tables[:_PROBES]:
        with suppress(DamageError, MissingError):
            rows = read_rows(cache.storage, shard, 0, min(shard.count, _ROWS_SEARCHED))
            for sample in read_samples(cache.storage, shard, rows):
                is_plain = sample.caption.isascii() and sample.caption == b" ".join(sample.caption.split())
                if is_plain and (tensors := take_slot(sample.tensors, 0)):
                    yield sample.caption.decode(), tensors
