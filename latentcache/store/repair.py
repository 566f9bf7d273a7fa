"""Save what is sound in damaged shards, so that the next `encode` redoes only the rest."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.hashing import digest_json
from latentcache.storage import Storage
from latentcache.store import index, layout, tables
from latentcache.store.cache import Cache
from latentcache.store.index import Shard
from latentcache.store.shard import BLOCK, Sample, ShardWriter, is_whole, padded, try_samples
from latentcache.store.snapshot import current_generation, mark_latest, publish, usable_numbers
from latentcache.store.tables import Skip
from latentcache.store.verify import Verdict

_LOST = "its stored copy was damaged; encode again to restore it"


@dataclass
class Repair:
    snapshot: int | None = None  # the one that readers now get
    lost: int = 0  # samples that it lacks until the next encode
    fell_back: bool = False  # the newest snapshot itself was damaged
    remaining: list[str] = field(default_factory=list)  # files that only their owner can put right


def repair(storage: Storage, verdict: Verdict) -> Repair:
    """Publish a snapshot without the damaged samples, and set the damaged files aside. Nothing is deleted."""
    generation, numbers = current_generation(storage), usable_numbers(storage)
    sound = [number for number in numbers if number not in verdict.damaged_snapshots]
    result = Repair(max(sound, default=None), fell_back=sound[-1:] != numbers[-1:])
    mendable = set(map(layout.snapshot_file, verdict.damaged_snapshots))
    small = (fault.file for fault in verdict.faults if fault.file.startswith(("tags/", "snapshots/")))
    result.remaining = [name for name in small if name not in mendable]
    cache = Cache(storage, sound[-1]) if sound else None
    listed = {shard.tar for shard in cache.listed()} if cache else set()
    for tar, shard in verdict.damaged_shards.items():
        if shard and tar not in listed:
            with suppress(DamageError, MissingError):  # without its header, nothing says what recipe it had
                _rewrite(storage, shard, index.read_header(storage, shard.folder, shard.name)[1], generation)
    if cache and listed & verdict.damaged_shards.keys():
        _republish(cache, verdict, generation, result)
    for name in [*verdict.damaged_shards, *mendable]:
        storage.write(layout.aside_file(name), b"")
    mark_latest(storage, result.snapshot or 0)
    return result


def _republish(cache: Cache, verdict: Verdict, generation: int, result: Repair) -> None:
    storage, draft, damaged = cache.storage, cache.snapshot, verdict.damaged_shards
    text_recipe = digest_json(draft.text.recipe) if draft.text else b""
    if draft.text and draft.text.empty.tar in damaged:
        empty = _rewrite(storage, draft.text.empty, text_recipe, generation)
        # Without it the snapshot offers no embeddings, and the next encode finds the others as donors.
        draft = replace(draft, text=replace(draft.text, empty=empty) if empty else None)
    rows = []
    for position, row in enumerate(cache.shards):
        shard: Shard | None = tables.shard_of(row)
        companion = cache.companion(position) if draft.text else None
        pair = [part for part in (shard, companion) if part]
        if any(part.tar in damaged for part in pair):
            keys = set.intersection(*({sample.key for sample in _sound_samples(storage, part)} for part in pair))
            shard = _rewrite(storage, pair[0], draft.recipe_id, generation, keys)
            companion = companion and _rewrite(storage, companion, text_recipe, generation, keys)
            result.lost += pair[0].count - len(keys)
        if shard:
            rows.append(tables.shard_row(shard, int(row["subset"]), companion))
    names = {fault.key: fault.path or f"sample {fault.key}" for fault in verdict.faults if fault.key}
    skips = [*cache.skipped(), *(Skip(name, _LOST) for name in names.values())]
    result.snapshot = publish(storage, generation, draft, np.array(rows, tables.SHARDS), skips).number


def _rewrite(
    storage: Storage, shard: Shard, recipe: bytes, generation: int, keys: Container[bytes] | None = None
) -> Shard | None:
    with ShardWriter(storage, shard.folder, recipe, generation) as writer:
        for sample in _sound_samples(storage, shard):
            if keys is None or sample.key in keys:
                writer.add(sample)
        return writer.close() if writer.count else None


def _sound_samples(storage: Storage, shard: Shard) -> Iterator[Sample]:
    rows, sound = index.salvage_rows(storage, shard)
    if sound.sum() < shard.count and is_whole(storage, shard.tar, shard.hash):
        return _walk(storage, shard)
    return filter(None, try_samples(storage, shard, rows[sound]))


def _walk(storage: Storage, shard: Shard) -> Iterator[Sample]:
    """The samples of a whole tar, without its index."""
    offset = 0
    for _ in range(shard.count):
        try:
            members = []
            for _ in range(3):
                header = storage.read(shard.tar, offset, offset + BLOCK)
                length = min(int(header[124:135], 8), index.MAX_SAMPLE_BYTES)
                members.append(storage.read(shard.tar, offset + BLOCK, offset + BLOCK + length))
                offset += padded(length)
            sample = Sample(bytes.fromhex(header[:32].decode()), b"", b"", *members)
            ids = sample.description()
            yield replace(sample, id=bytes.fromhex(ids["id"]), tensor_ids=bytes.fromhex(ids["tensor_ids"]))
        except (ValueError, KeyError, TypeError):
            raise LatentCacheError(f"{storage.url(shard.tar)} is not a latentcache shard. Encode afresh.") from None
