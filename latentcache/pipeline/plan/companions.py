"""Columns that lie beside the latents: each latent shard has a companion with the same keys in the same order."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache.cache import Sample
from latentcache.cache.layout import TEXT_FOLDER
from latentcache.executors.job import Job
from latentcache.hashing import ID, digest, digest_json, digest_rows
from latentcache.pipeline.plan.columns import Kept, Packing, Target, TensorColumn
from latentcache.pipeline.plan.donors import Donors
from latentcache.pipeline.plan.listed import Listed
from latentcache.pipeline.plan.samples import SampleTable
from latentcache.pipeline.scan.catalogue import ItemText
from latentcache.storage import Storage

_TEXT_WINDOW_BYTES = 32 << 20  # an embedding is worth a read of its own


@dataclass
class CompanionColumn(TensorColumn):
    keys: np.ndarray  # of each row
    shards: list[np.ndarray]  # the rows of each companion. Kept ones come in this order

    def __post_init__(self) -> None:
        self.ids = digest_rows(b"", self.keys, self.tensor_ids)

    def keep(self, packed: Container[str]) -> tuple[list[Kept], np.ndarray]:
        listed_last = sorted(self.listable(), key=lambda donor: donor.shard.tar in self.listed.tars)
        by_rows = {digest(donor.rows["id"].tobytes()): donor for donor in listed_last}
        kept, lacking = [], []
        for samples in self.shards:
            if donor := by_rows.get(digest(self.ids[samples].tobytes())):
                kept.append(Kept(donor, samples))
            else:
                lacking.append(samples)
        return kept, np.concatenate(lacking) if lacking else np.zeros(0, np.int64)

    def pack(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        return Packing(kept, self.by_shard(loose))

    def by_shard(self, samples: np.ndarray) -> list[np.ndarray]:
        """These rows, as they lie in their companions."""
        is_chosen = np.zeros(len(self.keys), bool)
        is_chosen[samples] = True
        return [shard[is_chosen[shard]] for shard in self.shards if is_chosen[shard].any()]


class CaptionSpec(NamedTuple):
    key: bytes
    id: bytes
    tensor_ids: bytes
    text: str

    def sample(self, tensors: bytes) -> Sample:
        return Sample.build(self.key, self.id, self.tensor_ids, tensors, {}, self.text)


class TextColumn(CompanionColumn):
    """Text embeddings. After the samples' rows comes one for the empty caption, alone in the last companion."""

    def __init__(
        self, job: Job, table: SampleTable, listed: Listed, reuse: Sequence[Storage], shards: list[np.ndarray]
    ) -> None:
        self._recipe_id, self._empty_row = digest_json(job.text_recipe), len(table.samples)
        donors = Donors([job.storage, *reuse], TEXT_FOLDER, self._recipe_id, listed.companions)
        captions = np.append(table.catalogue.rows["caption"][table.samples["item"]], np.frombuffer(digest(b""), ID))
        tensor_ids = digest_rows(self._recipe_id, captions)[:, None]
        keys = np.append(table.samples["key"], np.zeros(1, ID))
        super().__init__(job, table, listed, donors, tensor_ids, keys, [*shards, np.array([self._empty_row])])

    def specs(self, samples: np.ndarray) -> list[CaptionSpec]:
        """Those of rows in one companion."""
        if samples[0] == self._empty_row:
            texts = [""]
        else:
            records = self.table.catalogue.records(self.table.samples["item"][samples])
            texts = [ItemText.split(record)[1] for record in records]
        ids = self.keys[samples], self.ids[samples], self.tensor_ids[samples, 0]
        return list(map(CaptionSpec, *(column.tolist() for column in ids), texts))

    def target(self, samples: np.ndarray) -> Target:
        return Target(TEXT_FOLDER, self._recipe_id, window_bytes=_TEXT_WINDOW_BYTES)

    def size(self, samples: np.ndarray) -> int:
        return len(samples) * self.job.embedding_bytes

    def through_model(self, makers: np.ndarray, made: np.ndarray) -> np.ndarray:
        return makers[makers != self._empty_row]
