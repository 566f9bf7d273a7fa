"""New shards and column shards from what is sound in damaged ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from latentcache.cache import tables
from latentcache.cache.column import Column
from latentcache.cache.index import Shard
from latentcache.cache.reader import salvage_rows, salvage_samples
from latentcache.cache.sample import Sample
from latentcache.cache.shard import ShardWriter
from latentcache.cache.tensors import join_slots
from latentcache.hashing import ID
from latentcache.storage import Storage


@dataclass(frozen=True)
class Salvage:
    storage: Storage
    generation: int

    def shard(self, shard: Shard, recipe: bytes) -> Shard | None:
        """Its sound samples, if it has any."""
        return self._write(shard.folder, recipe, salvage_samples(self.storage, shard))

    def column_shard(self, column: Column, row: np.void, shard: Shard) -> tuple[bytes | int, ...]:
        """The column's row for `shard`, which has some or all of the samples of the one that `row` accompanies."""
        old = tables.column_shard_of(row, column.folder)
        if old is None:
            return tables.column_shard_row(None, shard.count, min(int(row["lacking"]), shard.count))
        keys = salvage_rows(self.storage, shard)[0]["key"].tolist()
        rows, sound = salvage_rows(self.storage, old)
        had_none = {each["key"].tobytes() for each in rows[sound] if not any(each["tensor_ids"].tobytes())}
        incomplete, lost = 0, 0

        def samples() -> Iterator[Sample]:
            nonlocal incomplete, lost
            for key, sample in zip(keys, _in_step(keys, salvage_samples(self.storage, old)), strict=True):
                lost += sample is None and key not in had_none
                sample = sample or _without_value(key, old.tensor_count)
                incomplete += bytes(16) in np.frombuffer(sample.tensor_ids, ID).tolist()
                yield sample

        new = self._write(column.folder, column.recipe_id, samples())
        # A sample that had no value before may have left with its latent.
        return tables.column_shard_row(new, shard.count, min(int(row["lacking"]) + lost, incomplete))

    def _write(self, folder: str, recipe: bytes, samples: Iterable[Sample]) -> Shard | None:
        with ShardWriter(self.storage, folder, recipe, self.generation) as writer:
            for sample in samples:
                writer.add(sample)
            return writer.close() if writer.count else None


def _in_step(keys: list[bytes], samples: Iterator[Sample]) -> Iterator[Sample | None]:
    """The sample of each key, or None. Both come in one order, and either may lack some of the other's."""
    wanted = set(keys)
    samples = (sample for sample in samples if sample.key in wanted)
    ahead = next(samples, None)
    for key in keys:
        if ahead and ahead.key == key:
            yield ahead
            ahead = next(samples, None)
        else:
            yield None


def _without_value(key: bytes, slots: int) -> Sample:
    return Sample.build(key, bytes(16), bytes(16 * slots), join_slots([None] * slots), {}, "")
