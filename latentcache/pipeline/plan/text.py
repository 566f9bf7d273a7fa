"""Text columns: a slot for each text that a field's value offers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from latentcache.cache import Column, Shard
from latentcache.cache.column import CAPTION
from latentcache.cache.entries import text_id, texts_to_embed
from latentcache.cache.index import MAX_TENSORS
from latentcache.errors import LatentCacheError
from latentcache.executors.job import Job
from latentcache.hashing import ID, NO_ID, digest_rows
from latentcache.pipeline.plan.companions import CompanionColumn, CompanionSpec
from latentcache.pipeline.plan.donors import Donors
from latentcache.pipeline.plan.listed import Listed
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.scan.catalogue import ItemText

MOST_LINES = 32  # every row of a companion has room for the longest, so a caption with more is embedded only whole


class Texts:
    """What a text column embeds. `read` gives the field's values for one latent shard, by its position."""

    def __init__(self, header: Column, read: Callable[[int], Sequence[object]]) -> None:
        self.header, self._read = header, read

    def slots(self, position: int) -> list[list[str]]:
        """Each sample's texts."""
        return list(map(self._slots_of, self._read(position)))

    def ids(self, position: int) -> np.ndarray:
        """By sample and slot."""
        slots, recipe_id = self.slots(position), self.header.recipe_id
        width = max(1, *map(len, slots))
        if width > MAX_TENSORS:
            raise LatentCacheError(
                f"A sample has {width:,} texts in its field {self.header.of}, and at most {MAX_TENSORS} can be "
                "embedded. Shorten the lists, and add the field again."
            )
        rows = [b"".join([text_id(recipe_id, text) for text in texts]).ljust(16 * width, b"\0") for texts in slots]
        return np.frombuffer(b"".join(rows), ID).reshape(-1, width)

    def _slots_of(self, value: object) -> list[str]:
        texts = texts_to_embed(value, False)
        if self.header.lines and len(with_lines := texts_to_embed(value, True)) <= len(texts) + MOST_LINES:
            texts = with_lines
        return texts or ([str(value or "")] if self.header.of == CAPTION else [])


class SourceTexts(Texts):
    """The captions that a scan found. It has hashed them, so most need not be parsed."""

    def __init__(self, header: Column, table: SampleTable, shards: list[np.ndarray]) -> None:
        super().__init__(header, lambda position: [ItemText.split(each)[1] for each in self._records(position)])
        self._catalogue, self._items, self._shards = table.catalogue, table.samples["item"], shards

    def ids(self, position: int) -> np.ndarray:
        if self.header.lines and b"\\n" in b"".join(self._records(position)):
            return super().ids(position)
        captions = self._catalogue.rows["caption"][self._items[self._shards[position]]]
        return digest_rows(self.header.recipe_id, captions)[:, None]

    def _records(self, position: int) -> list[bytes]:
        return self._catalogue.records(self._items[self._shards[position]])


class TextColumn(CompanionColumn):
    """After the samples' rows comes one for the empty caption, alone in the last companion."""

    def __init__(
        self, job: Job, listed: Listed, donors: Donors, texts: Texts, keys: np.ndarray, shards: list[np.ndarray]
    ) -> None:
        self._texts, self._empty_row = texts, len(keys)
        by_shard = [texts.ids(position) for position in range(len(shards))]
        by_shard.append(np.frombuffer(text_id(texts.header.recipe_id, ""), ID)[None])
        shards = [*shards, np.array([self._empty_row])]
        self._widths = [ids.shape[1] for ids in by_shard]
        tensor_ids = np.zeros((len(keys) + 1, max(self._widths)), ID)
        for samples, ids in zip(shards, by_shard, strict=True):
            tensor_ids[samples, : ids.shape[1]] = ids
        super().__init__(job, listed, donors, tensor_ids, np.append(keys, np.zeros(1, ID)), texts.header)
        self.lacks[:] = False  # a sample without a text has nothing to lack
        self.cut(shards)

    def slots_in(self, position: int) -> int:
        return self._widths[position]

    def specs(self, samples: np.ndarray, made: np.ndarray | None = None) -> list[CompanionSpec]:
        position, specs = int(self._shard_of[samples[0]]), super().specs(samples, made)
        slots = [[""]] if samples[0] == self._empty_row else self._texts.slots(position)
        texts_of = dict(zip(self.shards[position].tolist(), slots, strict=True))
        return [
            spec._replace(texts=_where_stored(texts_of[sample], spec.tensor_ids))
            for sample, spec in zip(samples.tolist(), specs, strict=True)
        ]

    def count_made(self, makers: np.ndarray, made: np.ndarray) -> int:
        """How many texts these are, besides the empty caption."""
        return int(made[makers != self._empty_row].sum())

    def listing(self, companions: list[Shard]) -> tuple[Column, np.ndarray]:
        header, table = super().listing(companions)
        return replace(header, empty=None if self.lacks[self._empty_row] else companions[-1]), table[:-1]


def _where_stored(texts: list[str], tensor_ids: bytes) -> list[str | None]:
    is_stored = (np.frombuffer(tensor_ids, ID) != NO_ID).tolist()
    return [texts[slot] if stored else None for slot, stored in enumerate(is_stored)]
