"""Writing a merge's shards. Each is named after all that decides it, so a second run finds the first one's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Sample, Shard, ShardWriter, Snapshot, layout, tables
from latentcache.cache.column import CAPTION
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import is_whole, read_header, read_rows, read_samples
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import NO_ID, digest, digest_blocks
from latentcache.ops.copy import copy_shard, is_there
from latentcache.ops.merging.agreement import JoinedColumn
from latentcache.ops.merging.plan import PlannedShard, ShardPart
from latentcache.ops.merging.samples import as_column_row, as_latent, with_json, without_value
from latentcache.storage import Storage

_GENERATION_DIGITS = 8


class MergedShard(NamedTuple):
    shard: Shard
    column_tables: list[tuple[bytes | int, ...]]  # its row in each column's table


class MergeWriter:
    """Safe to share between threads. `outcomes` has "copied", "packed" or "present" for each tar."""

    def __init__(self, storage: Storage, generation: int, previous: Cache | None, header: Snapshot) -> None:
        self._storage, self._generation = storage, generation
        self._recipe_id, self._means_only = header.recipe_id, not header.recipe.get("logvar")
        self._sizes = {file.name: file.size for file in storage.entries()}
        listed = previous.listed() if previous is not None else []
        self._present = {shard.name[_GENERATION_DIGITS:]: shard for shard in listed if is_there(shard, self._sizes)}
        self.outcomes: dict[Shard, str] = {}

    def write(self, planned: PlannedShard, columns: Sequence[JoinedColumn]) -> MergedShard:
        with explaining_removal(planned.input.cache.storage, planned.input.snapshot.number):
            return MergedShard(self._latents(planned), [self._column_shard(planned, column) for column in columns])

    def empty_caption(self, column: JoinedColumn) -> Shard | None:
        empty, cache = column.header.empty, column.model.cache
        with explaining_removal(cache.storage, cache.snapshot.number):
            return empty and self._copy(cache.storage, empty)

    def _latents(self, planned: PlannedShard) -> Shard:
        cache, old_recipe = planned.input.cache, planned.input.snapshot.recipe_id
        shards = [cache.shard(part.position) for part in planned.parts]
        edit = planned.input.edit
        if planned.is_whole and old_recipe == self._recipe_id and not edit:
            return self._copy(cache.storage, shards[0])
        *_, frames = planned.bucket
        samples = (
            as_latent(sample, key, old_recipe, self._recipe_id, self._means_only, frames)
            for shard, part in zip(shards, planned.parts, strict=True)
            for key, sample in _read(cache.storage, shard, part)
        )
        edited = (with_json(sample, edit) if edit else sample for sample in samples)
        description = _describe(planned, shards) + (edit.id if edit else b"")
        return self._pack(shards[0].folder, self._recipe_id, description, edited)

    def _column_shard(self, planned: PlannedShard, joined: JoinedColumn) -> tuple[bytes | int, ...]:
        cache, column = planned.input.cache, joined.held.get(planned.input)
        if column is None:
            is_owed = joined.header.of in (None, CAPTION) or joined.header.of in cache.fields.names
            return tables.column_shard_row(None, planned.count, planned.count if is_owed else 0)
        shards = [cache.column_shard(part.position, column) for part in planned.parts]
        counts = [len(part.rows) for part in planned.parts]
        lacking = np.minimum(cache.column_tables[column]["lacking"][[part.position for part in planned.parts]], counts)
        if not any(shards):
            return tables.column_shard_row(None, planned.count, int(lacking.sum()))
        recipe, slots = joined.header.recipe_id, max(shard.tensor_count for shard in shards if shard)
        respelled = recipe if column.recipe_id != recipe else None
        if planned.is_whole and shards[0] and not respelled:
            return tables.column_shard_row(self._copy(cache.storage, shards[0]), planned.count, int(lacking[0]))

        def samples() -> Iterator[Sample]:
            for shard, part in zip(shards, planned.parts, strict=True):
                if shard:
                    keyed = _read(cache.storage, shard, part)
                    yield from (as_column_row(sample, key, slots, respelled) for key, sample in keyed)
                else:
                    rows = read_rows(cache.storage, cache.shard(part.position))[np.asarray(part.rows)]
                    yield from (without_value(key, slots) for key in _keys(part, rows))

        latents = b"".join(
            cache.shard(part.position).hash for part in planned.parts
        )  # the keys of absent column shards
        packed = self._pack(column.folder, recipe, latents + _describe(planned, shards), samples())
        if lacking.any():  # those that lacked a value may have been left out
            incomplete = (read_rows(self._storage, packed)["tensor_ids"] == NO_ID).any(axis=1)
            lacking = np.minimum(lacking, np.add.reduceat(incomplete.astype(int), np.cumsum(counts) - counts))
        return tables.column_shard_row(packed, planned.count, int(lacking.sum()))

    def _copy(self, source: Storage, shard: Shard) -> Shard:
        content = digest(shard.hash + bytes([shard.version]))
        return self._once(shard.folder, content, "copied", lambda name: copy_shard(source, self._storage, shard, name))

    def _pack(self, folder: str, recipe: bytes, description: bytes, samples: Iterable[Sample]) -> Shard:
        def pack(name: str) -> Shard:
            with ShardWriter(self._storage, folder, recipe, self._generation, name) as writer:
                for sample in samples:
                    writer.add(sample)
                shard = writer.close()
            self._storage.delete(layout.quarantine_file(shard.tar))
            return shard

        return self._once(folder, digest(recipe + description), "packed", pack)

    def _once(self, folder: str, content: bytes, how: str, write: Callable[[str], Shard]) -> Shard:
        name = f"{self._generation:0{_GENERATION_DIGITS}x}{content.hex()}"[:32]
        found = self._present.get(name[_GENERATION_DIGITS:]) or self._left_behind(folder, name)
        shard = self._present[name[_GENERATION_DIGITS:]] = found or write(name)
        self.outcomes.setdefault(shard, "present" if found else how)
        return shard

    def _left_behind(self, folder: str, name: str) -> Shard | None:
        """What an interrupted run wrote, if it is sound."""
        if f"{folder}/{name}.idx" in self._sizes:
            with suppress(DamageError, MissingError):
                shard, _ = read_header(self._storage, folder, name)
                read_rows(self._storage, shard)
                if is_there(shard, self._sizes) and is_whole(self._storage, shard.tar, shard.hash):
                    return shard
        return None


def _read(storage: Storage, shard: Shard, part: ShardPart) -> Iterator[tuple[bytes, Sample]]:
    """Each sample of a part, checked, with its key in the merge."""
    rows = read_rows(storage, shard)[np.asarray(part.rows)]
    return zip(_keys(part, rows), read_samples(storage, shard, rows), strict=True)


def _keys(part: ShardPart, rows: np.ndarray) -> list[bytes]:
    return (rows["key"] if part.keys is None else part.keys).tolist()


def _describe(planned: PlannedShard, shards: Sequence[Shard | None]) -> bytes:
    def blocks(shard: Shard | None, part: ShardPart) -> list[bytes]:
        keys = b"" if part.keys is None else part.keys.tobytes()
        return [shard.hash if shard else b"", digest(np.asarray(part.rows, "<u4").tobytes()), keys]

    return b"".join(digest_blocks(blocks(*each)) for each in zip(shards, planned.parts, strict=True))
