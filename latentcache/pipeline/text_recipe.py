"""Choosing the text recipe: the cache's own, if the encoders given are the ones that made its embeddings."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, starmap
from typing import Any

from latentcache.cache import Cache, Sample
from latentcache.cache.history import usable_numbers
from latentcache.cache.layout import TEXT_FOLDER
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.snapshot import read_snapshot
from latentcache.cache.text_identity import Likeness, TextIdentity
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import digest_json
from latentcache.models.devices import choose_device
from latentcache.models.text import TextEncoder, embedding_bytes, identify_loaded, identify_text, text_stamp
from latentcache.options import MODULE, Options, is_object, object_needed
from latentcache.pipeline.recipe import Identities
from latentcache.pipeline.write.making import free_device

_PROBES = 8
_ROWS_SEARCHED = 4  # in each of the first companions
_OVERHEAD = 4096  # of a companion's sample, besides its tensors and its caption


class TextRecipe:
    """`identity` goes into the snapshot. `given` is the recipe of the encoders' files, for workers to check theirs."""

    def __init__(self, options: Options, location: Any, caches: list[Cache], memo: Identities, device: Any) -> None:
        """`caches` are the one that is being written and those to reuse."""
        self._encoders = options.family, location, options.max_tokens
        self._memo, self._device = memo, device
        self._memo_kind = ["text", options.family.name, options.max_tokens]
        self._stamp = self._files = self.given = None
        held = [(cache, cache.snapshot.text.identity) for cache in map(_last_with_text, caches) if cache.snapshot.text]
        if location == MODULE:
            if not held or held[0][0].snapshot.options.get("max_tokens") != options.max_tokens:
                raise object_needed("text_encoder")
            cache, self.identity = held[0]
            self.embedding_bytes = int((cache.shards["text_size"] // cache.shards["count"]).max(initial=0))
            return
        if not is_object(location):
            self._stamp = text_stamp(options.family, location)
            self.given = memo.recall([*self._memo_kind, "files"], self._stamp, lambda: identify_text(*self._encoders))
            self._files = digest_json(self.given).hex()
        recognised = filter(None, starmap(self._recognise, held))
        self.identity = next(recognised, None) or self._found
        self.embedding_bytes = embedding_bytes(*self._encoders) + _OVERHEAD

    @cached_property
    def _found(self) -> TextIdentity:
        """This loads the encoders."""
        loaded = identify_loaded(*self._encoders)
        return TextIdentity(self.given or loaded.recipe, self._files, loaded.transformers, loaded.encoders)

    def _recognise(self, cache: Cache, held: TextIdentity) -> TextIdentity | None:
        """A cache's identity brought up to date, if these are its encoders."""
        if self._files and (self._files == held.files or self._remembered_recipe() == held.recipe):
            return replace(held, files=self._files)
        likeness = held.likeness(self._found)
        if likeness is Likeness.DIFFERENT or (likeness is Likeness.SAME_WEIGHTS and not self._reproduces(cache)):
            return None
        self._memo.remember(self._memo_kind, self._stamp, held.recipe)
        return replace(self._found, recipe=held.recipe, files=self._files or held.files)

    def _remembered_recipe(self) -> dict[str, Any] | None:
        return self._memo.remembered(self._memo_kind, self._stamp)

    def _reproduces(self, cache: Cache) -> bool:
        """Whether these encoders give the embeddings that the cache holds, on a few of its captions."""
        from safetensors.torch import load

        stored = {sample.caption.decode(): load(sample.tensors) for sample in islice(_probes(cache), _PROBES)}
        (family, location, tokens), device = self._encoders, choose_device(self._device)
        same = bool(stored) and TextEncoder(family, location, device, tokens).reproduces(stored)
        free_device(device)
        return same


def _last_with_text(cache: Cache) -> Cache:
    """Embeddings that a repair or an option has unlisted still donate, but only under the recipe that they had."""
    if cache.snapshot.text:
        return cache
    for number in reversed(usable_numbers(cache.storage)):
        with suppress(DamageError, MissingError):
            if read_snapshot(cache.storage, number).text:
                return Cache(cache.storage, number)
    return cache


def _probes(cache: Cache) -> Iterator[Sample]:
    """Versions of transformers tokenise unusual characters and runs of spaces differently, so these have none."""
    companions = [shard for shard in reversed(cache.listed()) if shard.folder == TEXT_FOLDER]  # the empty one first
    for shard in companions[:_PROBES]:
        with suppress(DamageError, MissingError):
            rows = read_rows(cache.storage, shard, 0, min(shard.count, _ROWS_SEARCHED))
            for sample in read_samples(cache.storage, shard, rows):
                if sample.caption.isascii() and sample.caption == b" ".join(sample.caption.split()):
                    yield sample
