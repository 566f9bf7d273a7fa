"""The tasks that give a cache a shard without a model: check one, copy one whole, or write one from stored rows.

Every byte is checked on the way. Stored rows are found by their tensors' ids (`JoinedRows`), or are named by their
positions and edited as they pass (`CopiedRows`, and `CopiedValues` for a column).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from latentcache.cache import Sample, Shard, ShardWriter, layout
from latentcache.cache.column import text_id
from latentcache.cache.compact import compress
from latentcache.cache.reader import Members, find_damaged, is_whole, read_header, read_rows, read_samples, salvage_rows
from latentcache.cache.sample import LOGVAR, PAIR_LOGVAR
from latentcache.cache.tensors import join_slots, take_slot
from latentcache.cache.writing import copy_shard
from latentcache.errors import DamageError, MissingError
from latentcache.executors.tasks import Task, Worker
from latentcache.hashing import ID, NO_ID, digest, digest_json
from latentcache.pipeline.plan import RowSpec, Target
from latentcache.pipeline.stored import NO_SHARD, Parts, StoredRow
from latentcache.pipeline.variants import id_under_recipe
from latentcache.storage import Storage

LOGVAR_KINDS = (LOGVAR, PAIR_LOGVAR)
NO_ROW = -1  # of a sample whose value is lost
_OWN_IDS = ("id", "tensor_ids", "checksum")


class ShardResult(NamedTuple):
    shard: Shard | None  # which may be listed; None if there was damage
    damaged: Sequence[StoredRow] = ()


@dataclass
class CheckTask(Task[ShardResult]):
    """Reads a shard that an earlier run left in the cache, before a snapshot lists it."""

    folder: str
    name: str
    number: int = NO_SHARD  # among the stored shards, if its valid rows can be reused

    def run(self, worker: Worker) -> ShardResult:
        storage = worker.job.storage
        try:
            shard, _ = read_header(storage, self.folder, self.name)
            rows = read_rows(storage, shard)
        except (DamageError, MissingError):
            return ShardResult(None)
        if is_whole(storage, shard.tar, shard.hash):
            return ShardResult(shard)
        return ShardResult(None, [StoredRow(self.number, row) for row in find_damaged(storage, shard, rows)])


@dataclass
class CopyTask(Task[ShardResult]):
    """Copies another cache's shard as it is."""

    target: Target
    source: Storage
    shard: Shard

    def run(self, worker: Worker) -> ShardResult:
        return ShardResult(copy_shard(self.source, worker.job.storage, self.shard, self.target.name))


@dataclass
class RewriteTask(Task[ShardResult]):
    """Writes one shard from stored rows, or none if any turns out to be damaged."""

    target: Target
    rows: Iterable[Sample | list[StoredRow]]  # each sample, or the damaged rows that it needed

    def run(self, worker: Worker) -> ShardResult:
        job, target, damaged = worker.job, self.target, []
        with ShardWriter(
            job.storage, target.folder, target.recipe_id, job.generation, target.name, target.shares
        ) as writer:
            for row in self.rows:
                worker.check_stop()
                if isinstance(row, Sample):
                    writer.add(row)
                else:
                    damaged += row
            if damaged:
                return ShardResult(None, damaged)
            shard = writer.close()
        if target.name:  # it may replace a damaged one
            job.storage.delete(layout.quarantine_file(shard.tar))
        return ShardResult(shard)


# Rows by their tensors' ids


@dataclass
class JoinedRows:
    """Rows that are put together from stored tensors, whichever samples hold those."""

    target: Target
    specs: Sequence[RowSpec]
    parts: Parts

    def __iter__(self) -> Iterator[Sample | list[StoredRow]]:
        for position, fetched in enumerate(self._fetch()):
            slots = [slot for slot, number in enumerate(self.parts.numbers[position].tolist()) if number != NO_SHARD]
            unreadable = [slot for slot in slots if not fetched[slot]]
            sample = None if unreadable else self._assemble(position, fetched)
            yield sample or [self.parts.origin(position, slot) for slot in unreadable or slots]

    def _fetch(self) -> Iterator[list[Members | None]]:
        """Yield each sample's parts, which are read a window at a time."""
        lengths = self.parts.locations["length"]
        # A column shard's slots may each come from a row of their own.
        most = lengths.max() if self.target.blanks else lengths.sum(axis=1).max()
        step = max(1, self.target.window_bytes // max(1, int(most)))
        for start in range(0, len(self.specs), step):
            yield from self.parts.fetch(start, start + step)

    def _assemble(self, position: int, fetched: list[Members | None]) -> Sample | None:
        """Return a sample, or None if a stored tensor is not what its id promises."""
        spec = self.specs[position]
        slots, blanks = self.parts.slots[position].tolist(), self.target.blanks
        is_complete = blanks or all(each is fetched[0] for each in filter(None, fetched))  # a text may be shared
        if fetched[0] and is_complete and self.parts.locations["id"][position, 0].tobytes() == spec.id:
            return Sample(spec.key, spec.id, spec.tensor_ids, *fetched[0])  # this very sample is stored
        if blanks:
            tensors = _join_tensors(list(filter(None, fetched)), slots, blanks)
        else:
            is_foreign = self.parts.locations["id"][position] == NO_ID  # as the rows of a compatible recipe are
            tensors = _join_slots(fetched, slots, (is_foreign & self.target.compact).tolist())
        return None if tensors is None else spec.sample(tensors)


def _join_slots(fetched: list[Members | None], slots: list[int], to_compress: list[bool]) -> bytes | None:
    files = [
        take_slot(members.tensors, slot) if members else None for members, slot in zip(fetched, slots, strict=True)
    ]
    if files.count(None) != fetched.count(None):
        return None
    return join_slots(
        [_compressed(file) if file and does else file for file, does in zip(files, to_compress, strict=True)]
    )


def _compressed(file: bytes) -> bytes:
    import safetensors.torch

    return safetensors.torch.save(compress(safetensors.torch.load(file)))


def _join_tensors(fetched: list[Members], slots: list[int], blanks: dict[str, np.ndarray]) -> bytes | None:
    distinct, tensors = {id(members): members for members in fetched}, {}  # parts that share a row load it once
    try:
        loaded = {identity: load(members.tensors) for identity, members in distinct.items()}
        for (name, blank), members, slot in zip(blanks.items(), fetched, slots, strict=True):
            stored = loaded[id(members)]
            tensor = tensors[name] = stored[sorted(stored)[slot]]
            if (tensor.shape, tensor.dtype) != (blank.shape, blank.dtype):
                return None
    except (SafetensorError, LookupError):
        return None
    return save(tensors)


# Rows by their positions


class JsonEdit(NamedTuple):
    """A change to the JSON of every sample of a cache."""

    id: bytes  # differs whenever the change does, since shards are named after it
    apply: Callable[[dict[str, Any]], dict[str, Any]]


class RowRun(NamedTuple):
    """Some rows of one stored shard."""

    shard: Shard | None  # None where a column has no value for any of them
    rows: range | np.ndarray
    keys: np.ndarray | None = None  # that they are to have, if any is new

    def samples(self, storage: Storage) -> Iterator[Sample | None]:
        """Yield each row's sample, or None for one without a value. Raise `DamageError` at a damaged one."""
        positions = np.asarray(self.rows)
        has_value = (positions != NO_ROW) & (self.shard is not None)
        found: Iterator[Sample] = iter(())
        if self.shard and has_value.any():
            found = read_samples(storage, self.shard, _rows_at(storage, self.shard, positions[has_value]))
        return (next(found) if has else None for has in has_value.tolist())


class RecipeChange(NamedTuple):
    """A move to a recipe that gives the same latents: without the log-variance, or in another spelling."""

    old: bytes
    new: bytes
    means_only: bool
    frames: int  # of the samples

    def apply(self, sample: Sample) -> tuple[bytes, bytes]:
        """Return the tensors that the new recipe has too, and the ids by which `encode` would look for them."""
        arrays, described = sample.arrays(), sample.described()
        if len(arrays) != sample.tensor_count:
            raise sample.invalid("tensors")
        old_ids = dict(zip(sorted(arrays), np.frombuffer(sample.tensor_ids, ID).tolist(), strict=True))
        kept = [name for name in old_ids if not (self.means_only and name.partition(".")[0] in LOGVAR_KINDS)]
        ids = [id_under_recipe(self.new, self.old, old_ids[name], name, described, self.frames) for name in kept]
        return save({name: arrays[name] for name in kept}), b"".join(ids)


@dataclass
class CopiedRows:
    """Rows of one cache's shards, with any new keys, recipe or JSON."""

    storage: Storage
    runs: Sequence[RowRun]
    recipe: RecipeChange | None = None
    edit: JsonEdit | None = None

    def __iter__(self) -> Iterator[Sample]:
        for run in self.runs:
            for position, sample in enumerate(run.samples(self.storage)):
                assert sample, "only a column's rows may be without a value"
                key = sample.key if run.keys is None else run.keys[position].tobytes()
                if key != sample.key or self.recipe:
                    sample = self._with_key_and_recipe(sample, key)
                yield _with_json(sample, self.edit) if self.edit else sample

    def _with_key_and_recipe(self, sample: Sample, key: bytes) -> Sample:
        tensors, tensor_ids = self.recipe.apply(sample) if self.recipe else (sample.tensors, sample.tensor_ids)
        sample_id = digest(key + tensor_ids + sample.id)
        return _rebuilt(sample, key, sample_id, tensor_ids, tensors, _without_ids(sample))


@dataclass
class CopiedValues:
    """Rows of one cache's column shards, as they belong beside a latent shard that is written already."""

    storage: Storage
    runs: Sequence[RowRun]
    destination: Storage
    latents: Shard  # which has their keys
    slots: int
    text_recipe: bytes | None  # given if each row's one text is to get the id that it has under that

    def __iter__(self) -> Iterator[Sample]:
        keys = read_rows(self.destination, self.latents)["key"].tolist()
        samples = (sample for run in self.runs for sample in run.samples(self.storage))
        for key, sample in zip(keys, samples, strict=True):
            yield self._with_key_and_slots(sample, key) if sample else self._without_value(key)

    def _with_key_and_slots(self, sample: Sample, key: bytes) -> Sample:
        tensor_ids = sample.tensor_ids
        if self.text_recipe and any(tensor_ids):
            tensor_ids = text_id(self.text_recipe, sample.caption.decode(errors="replace"))
        tensor_ids = tensor_ids.ljust(self.slots * ID.itemsize, b"\0")
        if (key, tensor_ids) == (sample.key, sample.tensor_ids):
            return sample
        sample_id = digest(key + tensor_ids) if any(sample.id) else sample.id
        return _rebuilt(sample, key, sample_id, tensor_ids, sample.tensors, {})

    def _without_value(self, key: bytes) -> Sample:
        no_id = bytes(ID.itemsize)
        return Sample.build(key, no_id, no_id * self.slots, join_slots([None] * self.slots), {}, "")


def _rows_at(storage: Storage, shard: Shard, positions: np.ndarray) -> np.ndarray:
    """Return these rows of an index. Its others may be damaged."""
    rows, valid = salvage_rows(storage, shard)
    if positions.max() >= len(rows) or not valid[positions].all():
        rows = read_rows(storage, shard)  # which raises, and names the row
    return rows[positions]


def _with_json(sample: Sample, edit: JsonEdit) -> Sample:
    """Edit a sample's JSON. Its new id depends on nothing that the edit took out."""
    sample.described()  # refuses JSON of another shape than the edit expects
    description = edit.apply(_without_ids(sample))
    sample_id = digest(sample.key + sample.tensor_ids + digest_json(description) + sample.caption)
    return _rebuilt(sample, sample.key, sample_id, sample.tensor_ids, sample.tensors, description)


def _rebuilt(
    sample: Sample, key: bytes, sample_id: bytes, tensor_ids: bytes, tensors: bytes, description: dict[str, object]
) -> Sample:
    """Return a new sample with the very bytes of this one's caption."""
    return replace(Sample.build(key, sample_id, tensor_ids, tensors, description, ""), caption=sample.caption)


def _without_ids(sample: Sample) -> dict[str, object]:
    return {name: value for name, value in sample.description().items() if name not in _OWN_IDS}
