"""Columns beside the latents: each latent shard has a column shard with the same keys in the same order.

Such a column needs only its rows' keys and ids, so it is planned alike from a source and from a cache alone.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from latentcache.arrays import split_by
from latentcache.cache import Column, Sample, Shard, tables
from latentcache.executors.tasks import Job
from latentcache.hashing import NO_ID, digest, digest_rows
from latentcache.pipeline.plan import Kept, Packing, Target, TensorColumn
from latentcache.pipeline.stored import Listed, StoredTensors
from latentcache.pipeline.views import ViewFiles

_WINDOW_BYTES = 32 << 20  # a column shard's row is worth a read of its own


class ColumnRow(NamedTuple):
    """All that a worker needs to write one row of such a column, besides its tensors."""

    key: bytes
    id: bytes
    tensor_ids: bytes
    texts: Sequence[str | None] = (None,)  # of a text column: what each slot embeds
    flips: Sequence[bool] = ()  # of one that sees references: whether each slot sees them flipped, and where they are
    files: ViewFiles | None = None

    def sample(self, tensors: bytes) -> Sample:
        description: dict[str, object] = {"texts": self.texts} if len(self.texts) > 1 else {}
        return Sample.build(self.key, self.id, self.tensor_ids, tensors, description, self.texts[0] or "")


class ExtraColumn(TensorColumn):
    """The wanted rows of a text or feature column. A slot without a value has a zero id."""

    def __init__(
        self, job: Job, listed: Listed, stored: StoredTensors, tensor_ids: np.ndarray, keys: np.ndarray, header: Column
    ) -> None:
        super().__init__(job, listed, stored, tensor_ids)
        self.keys, self.header = keys, header
        stored.want(keys, tensor_ids)
        self.lacks = (tensor_ids == NO_ID).any(axis=1)  # whether each row is without a value that it should have
        self.shards: list[np.ndarray] = []
        self._shard_of = np.zeros(len(keys), np.int64)

    def cut(self, shards: list[np.ndarray]) -> None:
        """Take the rows of each latent shard, in its order."""
        self.shards = shards
        for position, samples in enumerate(shards):
            self._shard_of[samples] = position

    def slots_in(self, position: int) -> int:
        """Return how many slots each row has in the column shard at this position."""
        return self.tensor_ids.shape[1]

    def do_without(self, samples: np.ndarray, slots: np.ndarray) -> None:
        self.tensor_ids[samples] = np.where(slots, NO_ID, self.tensor_ids[samples])
        self.lacks[samples] |= slots.any(axis=1)

    def keep(self, packed: Container[str]) -> tuple[list[Kept], np.ndarray]:
        listed_last = sorted(self.listable(), key=lambda each: each.shard.tar in self.listed.tars)
        by_rows = {digest(each.rows["id"].tobytes()): each for each in listed_last}
        kept, unmatched = [], []
        for samples in self.shards:
            ids = digest_rows(b"", self.keys[samples], self.stored_ids(samples))
            if match := by_rows.get(digest(ids.tobytes())):
                kept.append(Kept(match, samples))
            else:
                unmatched.append(samples)
        return kept, np.concatenate(unmatched) if unmatched else np.zeros(0, np.int64)

    def pack(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        return Packing(kept, [loose[chosen] for chosen in self.by_shard(loose)])

    def by_shard(self, samples: np.ndarray) -> list[np.ndarray]:
        """Group these rows by their column shard, and return their positions in `samples`."""
        return [chosen for _, chosen in split_by(self._shard_of[samples], np.arange(len(samples)))]

    def stored_ids(self, samples: np.ndarray) -> np.ndarray:
        return self.tensor_ids[samples, : self.slots_in(self._shard_of[samples[0]])]

    def specs(self, samples: np.ndarray, made: np.ndarray | None = None) -> list[ColumnRow]:
        """Describe rows of one column shard for a worker. Slots that are not `made` lose their ids."""
        keys, tensor_ids = self.keys[samples], self.stored_ids(samples)
        if made is not None:
            tensor_ids[~made[:, : tensor_ids.shape[1]]] = NO_ID
        ids = digest_rows(b"", keys, tensor_ids)
        return list(map(ColumnRow, keys.tolist(), ids.tolist(), map(np.ndarray.tobytes, tensor_ids)))

    def target(self, samples: np.ndarray) -> Target:
        return Target(
            self.header.folder, self.header.recipe_id, window_bytes=_WINDOW_BYTES, compact=self.header.compact
        )

    def size(self, samples: np.ndarray) -> int:
        return len(samples) * max((each.shard.size // each.shard.count for each in self.stored.all[:8]), default=0)

    def through_model(self, rows: np.ndarray, made: np.ndarray) -> np.ndarray:
        return rows

    def listing(self, written: list[Shard]) -> tuple[Column, np.ndarray]:
        """Return this column's header and table for a snapshot, given its shard for each latent shard."""
        rows = [
            tables.column_shard_row(shard, len(samples), int(self.lacks[samples].sum()))
            for samples, shard in zip(self.shards, written, strict=True)
        ]
        return self.header, np.array(rows, tables.COLUMN_SHARDS)
