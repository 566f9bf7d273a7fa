"""Text columns: the texts that a field offers, and the ids of their embeddings."""

from __future__ import annotations

import json
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

import numpy as np

from latentcache.cache import Column, Shard
from latentcache.cache.column import ALTERNATIVES, CAPTION, source_caption, tag_order, text_id, texts_to_embed
from latentcache.cache.fields.store import Fields
from latentcache.cache.index import MAX_TENSORS
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors.tasks import Job
from latentcache.hashing import ID, NO_ID, IdLookup, digest_rows
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.columns import ColumnRow, ExtraColumn
from latentcache.pipeline.samples import ChosenSamples
from latentcache.pipeline.stored import Listed, StoredTensors
from latentcache.pipeline.views import Views

log = logging.getLogger(__name__)

ROW_BYTES, _SLOT_BYTES = 3072, 512  # of a column shard, besides the tensors
_SAMPLED_ROWS = 5000
_MOST_LINES = 32  # every row has room for the longest
_TOO_MANY_LINES = (
    "Captions of more than %d lines, such as %r, are embedded only whole, so pick_line cannot serve them. "
    "A list field from add-table may be longer."
)


# What is embedded


class TextSlot(NamedTuple):
    text: str
    view: bytes = b""  # the id of the references that it is read with
    flipped: bool = False


class Texts(ABC):
    """What a text column embeds, one latent shard at a time. A shard goes by its position."""

    def __init__(self, header: Column) -> None:
        self.header, self._has_warned = header, False
        self.views: Views | None = None  # if the encoders see references

    @abstractmethod
    def values(self, position: int) -> Sequence[object]:
        """Return the field's value for each sample."""

    def group(self, position: int) -> int:
        """Return a number that is equal for shards which are cheapest to read one after another."""
        return 0

    def slots(self, position: int) -> list[list[TextSlot]]:
        """Return each sample's slots. The empty caption is among its texts if it has references that are seen."""
        texts = list(map(self._slots_of, self.values(position)))
        views = self.views.ids(position) if self.views else [[b""]] * len(texts)
        return [
            [
                TextSlot(text, view, bool(flipped))
                for flipped, view in enumerate(own_views)
                for text in (dict.fromkeys([*own, ""]) if view else own)
            ]
            for own, own_views in zip(texts, views, strict=True)
        ]

    def ids(self, position: int) -> np.ndarray:
        """Return the ids of the embeddings, by sample and slot. Each is a hash of all that the encoders are given."""
        slots, recipe_id = self.slots(position), self.header.recipe_id
        width = max(1, *map(len, slots))
        if width > MAX_TENSORS and self.header.shuffles:
            raise LatentCacheError(
                f"With their tag orders, a sample has {width:,} texts in its field {self.header.of}, and at most "
                f"{MAX_TENSORS} can be embedded. Give a lower --shuffles."
            )
        if width > MAX_TENSORS:
            raise LatentCacheError(
                f"A sample has {width:,} texts in its field {self.header.of}, and at most {MAX_TENSORS} can be "
                "embedded. Shorten the lists in the source, or in the table that the field came from."
            )
        rows = [
            b"".join([text_id(recipe_id, text, view) for text, view, _ in own]).ljust(16 * width, b"\0")
            for own in slots
        ]
        return np.frombuffer(b"".join(rows), ID).reshape(-1, width)

    def runs(self, position: int, size: Callable[[str], int], limit: float = inf) -> list[tuple[int, int]]:
        """Cut a shard into runs whose column shards fit a limit, and return the samples and the bytes of each.

        `size` gives the bytes of a text's embedding.
        """

        def added(slots: set[TextSlot]) -> int:
            return ROW_BYTES + sum(size(slot.text) + _SLOT_BYTES for slot in slots)

        runs, held, count, total = [], set[TextSlot](), 0, 0
        for own in map(set, self.slots(position)):
            if count and total + added(own - held) > limit:
                runs.append((count, total))
                held, count, total = set(), 0, 0
            count, total = count + 1, total + added(own - held)
            held |= own
        return [*runs, (count, total)]

    def likely_bytes(self, counts: Mapping[int, int], size: Callable[[str], int]) -> int:
        """Estimate the bytes of the column shards at some positions, given their numbers of samples, from a few."""
        total = sum(counts.values())
        runs = [self.runs(position, size)[0] for position in list(counts)[:: 1 + total // _SAMPLED_ROWS]]
        return total * sum(size for _, size in runs) // max(1, sum(count for count, _ in runs))

    def from_exact(self, count: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return what turns the ids of exact embeddings into this compact column's, for so many shards' texts."""
        exact, lock = copy(self), threading.Lock()
        exact.header = replace(self.header, compact=False)

        def all_ids(texts: Texts) -> np.ndarray:
            by_shard = [texts.ids(position).ravel() for position in sorted(range(count), key=self.group)]
            return np.concatenate([*by_shard, np.frombuffer(text_id(texts.header.recipe_id, ""), ID), [NO_ID]])

        tables = cache(lambda: (IdLookup(all_ids(exact)), all_ids(self)))

        def convert(ids: np.ndarray) -> np.ndarray:
            with lock:
                lookup, own = tables()
            return own[lookup.find(ids)]  # the last is zero

        return convert

    def _slots_of(self, value: object) -> list[str]:
        texts = texts_to_embed(value, False)
        with_lines = texts_to_embed(value, True) if self.header.lines else texts
        if len(with_lines) <= len(texts) + _MOST_LINES:
            texts = with_lines
        elif not self._has_warned:
            log.warning(_TOO_MANY_LINES, _MOST_LINES, texts[0][:40])
            self._has_warned = True
        if not texts and self.header.of == CAPTION:  # a blank caption is embedded, unlike any other blank field
            texts = [str(value or "")]
        numbers, keep = range(self.header.shuffles), self.header.keep_tags
        return list(dict.fromkeys(texts + [tag_order(text, number, keep) for text in texts for number in numbers]))


class SourceTexts(Texts):
    """The captions that a scan found. It has hashed them, so most need not be parsed."""

    def __init__(self, header: Column, table: ChosenSamples, shards: list[np.ndarray]) -> None:
        super().__init__(header)
        self._catalogue, self._items, self._shards = table.catalogue, table.samples["item"], shards

    def values(self, position: int) -> list[str | list[str]]:
        parts = map(ItemText.split, self._records(position))
        return [
            source_caption(caption, json.loads(metadata).get(ALTERNATIVES)) if ALTERNATIVES in metadata else caption
            for _, caption, metadata in parts
        ]

    def ids(self, position: int) -> np.ndarray:
        mark = b"\\n" if self.header.lines else ALTERNATIVES.encode()
        if self.header.shuffles or self.views or any(mark in record for record in self._records(position)):
            return super().ids(position)
        captions = self._catalogue.rows["caption"][self._items[self._shards[position]]]
        return digest_rows(self.header.recipe_id, captions)[:, None]

    def _records(self, position: int) -> list[bytes]:
        return self._catalogue.records(self._items[self._shards[position]])


class FieldTexts(Texts):
    """The texts of a stored field. Unless `strict`, a field that has gone, or no longer holds text, offers none."""

    def __init__(self, header: Column, fields: Fields, strict: bool = False) -> None:
        super().__init__(header)
        self._fields, self._name, self._strict = fields, str(header.of), strict
        has_lists = self._name == CAPTION and ALTERNATIVES in fields.from_source
        names = [self._name, ALTERNATIVES] if has_lists else [self._name]
        self._page = lru_cache(1)(lambda number: fields.read(fields.pages[number], names))

    def group(self, position: int) -> int:
        return int(self._fields.page_starts[position, 0])

    def values(self, position: int) -> Sequence[object]:
        page, first = self._fields.page_starts[position].tolist()
        count = int(self._fields.shards["count"][position])
        if self._name not in self._fields.names:
            return [None] * count
        values, *lists = (column.to_pylist() for column in self._page(page).slice(first, count).columns)
        if lists:
            values = list(map(source_caption, values, *lists))
        if self._strict and (wrong := [value for value in values if not _is_text(value)]):
            raise UsageError(
                f"The column {self.header.name} cannot embed the field {self._name}, which holds {wrong[0]!r:.40}. "
                "It needs text, or lists of text."
            )
        return values


def _is_text(value: object) -> bool:
    return all(isinstance(each, str | None) for each in (value if isinstance(value, list) else [value]))


# The column


class TextColumn(ExtraColumn):
    """A slot for each text of a sample. One more row holds the empty caption, alone in the last column shard."""

    def __init__(
        self, job: Job, listed: Listed, stored: StoredTensors, texts: Texts, keys: np.ndarray, shards: list[np.ndarray]
    ) -> None:
        self._texts, self._empty_row = texts, len(keys)
        found = {position: texts.ids(position) for position in sorted(range(len(shards)), key=texts.group)}
        by_shard = [found[position] for position in range(len(shards))]
        by_shard.append(np.frombuffer(text_id(texts.header.recipe_id, ""), ID)[None])
        shards = [*shards, np.array([self._empty_row])]
        self._widths = [ids.shape[1] for ids in by_shard]
        tensor_ids = np.zeros((len(keys) + 1, max(self._widths)), ID)
        for samples, ids in zip(shards, by_shard, strict=True):
            tensor_ids[samples, : ids.shape[1]] = ids
        super().__init__(job, listed, stored, tensor_ids, np.append(keys, np.zeros(1, ID)), texts.header)
        self.lacks[:] = False  # a sample without a text has nothing to lack
        self.cut(shards)

    def slots_in(self, position: int) -> int:
        return self._widths[position]

    def by_shard(self, samples: np.ndarray) -> list[np.ndarray]:
        def group(chosen: np.ndarray) -> int:
            first = samples[chosen[0]]
            return -1 if first == self._empty_row else self._texts.group(int(self._shard_of[first]))

        return sorted(super().by_shard(samples), key=group)

    def specs(self, samples: np.ndarray, made: np.ndarray | None = None) -> list[ColumnRow]:
        position, specs = int(self._shard_of[samples[0]]), super().specs(samples, made)
        slots = [[TextSlot("")]] if samples[0] == self._empty_row else self._texts.slots(position)
        slots_of = dict(zip(self.shards[position].tolist(), slots, strict=True))
        own = [slots_of[sample] for sample in samples.tolist()]
        specs = [
            spec._replace(texts=_where_stored(each, spec.tensor_ids)) for each, spec in zip(own, specs, strict=True)
        ]
        if made is None or not self._texts.views or samples[0] == self._empty_row:
            return specs
        return [
            spec._replace(flips=[slot.flipped for slot in each], files=files)
            for spec, each, files in zip(specs, own, self._texts.views.files(samples), strict=True)
        ]

    def count_made(self, rows: np.ndarray, made: np.ndarray) -> int:
        """Count the texts in the `made` slots of these rows, besides the empty caption."""
        return int(made[rows != self._empty_row].sum())

    def likely_bytes(self, rows: np.ndarray, size: Callable[[str], int]) -> int:
        """Estimate the bytes of the column shards that these rows fill."""
        positions, counts = np.unique(self._shard_of[rows[rows != self._empty_row]], return_counts=True)
        return self._texts.likely_bytes(dict(zip(positions.tolist(), counts.tolist(), strict=True)), size)

    def listing(self, written: list[Shard]) -> tuple[Column, np.ndarray]:
        header, table = super().listing(written)
        return replace(header, empty=None if self.lacks[self._empty_row] else written[-1]), table[:-1]


def _where_stored(slots: list[TextSlot], tensor_ids: bytes) -> list[str | None]:
    """Return the text of each slot that has an id, and None for the others."""
    is_stored = (np.frombuffer(tensor_ids, ID) != NO_ID).tolist()
    return [slots[slot].text if stored else None for slot, stored in enumerate(is_stored)]
