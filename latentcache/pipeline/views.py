"""What a text encoder that sees the references is shown of each sample, and the reading of those pictures.

A view is a sample's references, flipped or not. Each text of the sample is embedded once for each view.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.column import view_id
from latentcache.cache.reader import read_rows, read_tails
from latentcache.cache.sample import Reference, parse_description
from latentcache.errors import BadInputError, DamageError, LatentCacheError, UsageError
from latentcache.executors.tasks import Job
from latentcache.hashing import digest
from latentcache.media.images import Window, decode
from latentcache.media.images.resizing import upright_crop
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.references import described
from latentcache.pipeline.samples import SampleTable
from latentcache.sources import Item, Unit
from latentcache.storage.inputs import File, content

if TYPE_CHECKING:
    from PIL.Image import Image


class ViewFiles(NamedTuple):
    """Where a worker finds a sample's references."""

    item: int
    source: int
    unit: Unit
    name: str
    hashes: tuple[str, ...]


class Views(ABC):
    """The views of a text column's samples, one latent shard at a time."""

    @abstractmethod
    def ids(self, position: int) -> list[list[bytes]]:
        """Return each sample's view ids, with the flipped one last. A sample without references has one, empty."""

    @abstractmethod
    def files(self, samples: np.ndarray) -> list[ViewFiles | None]:
        """Return where the references of these rows are, or None for one that has none."""


class SourceViews(Views):
    def __init__(self, table: SampleTable, shards: list[np.ndarray]) -> None:
        self._table, self._shards = table, shards

    def ids(self, position: int) -> list[list[bytes]]:
        samples = self._shards[position]
        flips = map(any, self._table.flips(samples).tolist())
        return list(map(_view_ids, map(described, self._table.references[samples]), flips))

    def files(self, samples: np.ndarray) -> list[ViewFiles | None]:
        catalogue, items = self._table.catalogue, self._table.samples["item"][samples]
        sources = catalogue.unit_list.sources(catalogue.units[items]).tolist()
        units, names = (
            catalogue.unit_list.units(catalogue.units[items]),
            map(ItemText.name_in, catalogue.records(items)),
        )
        hashes = (tuple(each.content for each in described(own)) for own in self._table.references[samples])
        return [
            ViewFiles(item, source, catalogue.sources[source].without_text(unit), name, own) if own else None
            for item, source, unit, name, own in zip(items.tolist(), sources, units, names, hashes, strict=True)
        ]


class StoredViews(Views):
    """The views that a cache's samples describe. They identify stored embeddings, but cannot give new ones."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def ids(self, position: int) -> list[list[bytes]]:
        storage, shard = self._cache.storage, self._cache.shard(position)
        if not self._cache.shards["references"][position]:
            return [[b""]] * shard.count
        ids = []
        for text, _ in read_tails(storage, shard, read_rows(storage, shard)):
            if (description := parse_description(text)) is None:
                raise DamageError(f"A sample of {storage.url(shard.tar)} has no valid JSON. Encode the cache afresh.")
            ids.append(_view_ids(description.references, any(crop.flipped for crop in description.crops)))
        return ids

    def files(self, samples: np.ndarray) -> list[ViewFiles | None]:
        shards = self._cache.shards
        if shards["references"][np.searchsorted(np.cumsum(shards["count"]), samples[0], side="right")]:
            raise source_needed(self._cache)
        return [None] * len(samples)


def source_needed(cache: Cache) -> UsageError:
    return UsageError(
        f"This text encoder sees each sample's references, and {cache.storage.root} holds only their latents.",
        "Run `latentcache encode` on its source with --text-embeddings, which encodes no latent again.",
    )


def _view_ids(references: Sequence[Reference], is_flipped_too: bool) -> list[bytes]:
    return list(dict.fromkeys(view_id(references, flipped) for flipped in range(1 + is_flipped_too)))


def read_views(job: Job, wanted: Iterable[ViewFiles | None]) -> Iterator[list[Image]]:
    """Yield each sample's references, upright and at their files' own sizes. Neighbours of one unit share a pass."""
    for _, run in groupby(wanted, lambda files: files and (files.source, files.unit)):
        of_unit, items = list(run), iter(list[Item]())
        if first := of_unit[0]:
            items = job.sources[first.source].read(first.unit, {each.name for each in of_unit if each})
        for files, repeats in groupby(of_unit):  # an item has a sample for each resolution
            pictures = []
            if files:
                item = next((item for item in items if item.name == files.name), None)
                pictures = _pictures(files, (item and item.references) or (), job)
            yield from (pictures for _ in repeats)


def _pictures(files: ViewFiles, references: Sequence[File], job: Job) -> list[Image]:
    from PIL.Image import fromarray

    try:
        data = list(map(content, references))
        if tuple(digest(each).hex() for each in data) != files.hashes:
            raise BadInputError("they changed or vanished while the run was under way")
        options = job.options
        decoded = (decode(each, background=options.background, max_pixels=options.max_pixels) for each in data)
        return [fromarray(upright_crop(each.pixels, each.orientation, Window())[..., :3]) for each in decoded]
    except BadInputError as error:
        raise LatentCacheError(
            f"The references of {files.name} cannot be embedded: {error}. Run again, with --rehash if this repeats."
        ) from error
