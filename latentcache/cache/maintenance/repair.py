"""Save what is sound in damaged shards, so that the next `encode` redoes only the rest."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.cache import layout, tables
from latentcache.cache.cache import Cache
from latentcache.cache.history import current_generation, lost_number, mark_latest, publish, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.maintenance.verify import Verdict
from latentcache.cache.reader import read_header, salvage_rows, salvage_samples
from latentcache.cache.reindex import recover
from latentcache.cache.shard import ShardWriter
from latentcache.cache.tables import Skip
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import digest_json
from latentcache.storage import Storage


@dataclass
class Repair:
    snapshot: int | None = None  # the one that readers now get
    lost: int = 0  # samples that it lacks until the next encode
    lost_text: bool = False  # and likewise its text embeddings
    fell_back: bool = False  # the newest snapshot itself was damaged
    remaining: list[str] = field(default_factory=list)  # files that only their owner can put right


def repair(storage: Storage, verdict: Verdict) -> Repair:
    """Publish a snapshot without the damaged samples, and set the damaged files aside. Nothing is deleted."""
    generation, numbers, lost = current_generation(storage), usable_numbers(storage), lost_number(storage)
    sound = [number for number in numbers if number not in verdict.damaged_snapshots]
    result = Repair(max(sound, default=None), fell_back=sound[-1:] != numbers[-1:] or bool(lost))
    mendable = set(map(layout.snapshot_file, verdict.damaged_snapshots + verdict.damaged_skip_lists))
    small = (fault.file for fault in verdict.faults if fault.file.startswith(("tags/", "snapshots/")))
    result.remaining = [name for name in small if name not in mendable]
    damaged = {}
    for tar, shard in verdict.damaged_shards.items():
        if not _reindex(storage, shard, verdict.recipes.get(tar)):
            damaged[tar] = shard
    cache = Cache(storage, sound[-1]) if sound else None
    listed = {shard.tar for shard in cache.listed()} if cache else set()
    for tar, shard in damaged.items():
        if shard and tar not in listed:
            with suppress(DamageError, MissingError):  # without its header, nothing says what recipe it had
                _, recipe = read_header(storage, shard.folder, shard.name)
                _rewrite(storage, shard, recipe, generation)
    if cache and (listed & damaged.keys() or cache.snapshot.number in verdict.damaged_skip_lists):
        _republish(cache, damaged, verdict, generation, result)
    skip_lists = [Cache(storage, number).snapshot.skipped.name for number in verdict.damaged_skip_lists]
    for name in [*damaged, *skip_lists, *map(layout.snapshot_file, verdict.damaged_snapshots)]:
        storage.write(layout.aside_file(name), b"")
    for name in verdict.restored:
        storage.delete(layout.aside_file(name))
    mark_latest(storage, result.snapshot or 0, 1)
    return result


def _reindex(storage: Storage, shard: Shard | None, recipe: bytes | None) -> bool:
    """Write a listed shard's index again, if its tar is whole."""
    if not (shard and recipe):
        return False
    found = recover(storage, shard.folder, shard.name)
    found = found and found.as_listed([shard])
    if not found:
        return False
    found.write_index(storage, recipe)
    return True


def _republish(cache: Cache, damaged: Container[str], verdict: Verdict, generation: int, result: Repair) -> None:
    storage, pending = cache.storage, cache.snapshot
    text_recipe = digest_json(pending.text.recipe) if pending.text else b""
    if pending.text and pending.text.empty.tar in damaged:
        empty = _rewrite(storage, pending.text.empty, text_recipe, generation)
        # Without it the snapshot offers no embeddings, and the next encode finds the others as donors.
        pending = replace(pending, text=replace(pending.text, empty=empty) if empty else None)
    rows = []
    skips = [] if pending.number in verdict.damaged_skip_lists else list(cache.skipped())
    paths = {fault.key: fault.path for fault in verdict.faults if fault.path}
    for position, row in enumerate(cache.shards):
        shard: Shard | None = tables.shard_of(row)
        companion = cache.companion(position) if pending.text else None
        pair = [part for part in (shard, companion) if part]
        if any(part.tar in damaged for part in pair):
            # A sample stays only if it is sound in both.
            keys = set.intersection(*({sample.key for sample in salvage_samples(storage, part)} for part in pair))
            shard = _rewrite(storage, pair[0], pending.recipe_id, generation, keys)
            companion = companion and _rewrite(storage, companion, text_recipe, generation, keys)
            lost = _name_lost(storage, pair[0], keys, paths)
            skips += [Skip(name, tables.LOST) for name in lost]
            result.lost += len(lost)
        if shard:
            rows.append(tables.shard_row(shard, int(row["subset"]), companion))
    result.lost_text = pending.has_lost_text
    result.snapshot = publish(storage, generation, pending, np.array(rows, tables.SHARDS), skips).number


def _name_lost(storage: Storage, shard: Shard, saved: set[bytes], paths: dict[str | None, str]) -> list[str]:
    """A name for each sample that was not saved: its path if that can still be read, else its key, else its shard."""
    rows, sound = salvage_rows(storage, shard)
    keys = [key.hex() for key in rows["key"][sound].tolist() if key not in saved]
    names = [paths.get(key, f"sample {key}") for key in keys]
    return names + [f"a sample of {shard.tar}"] * (shard.count - len(saved) - len(names))


def _rewrite(
    storage: Storage, shard: Shard, recipe: bytes, generation: int, keys: Container[bytes] | None = None
) -> Shard | None:
    with ShardWriter(storage, shard.folder, recipe, generation) as writer:
        for sample in salvage_samples(storage, shard):
            if keys is None or sample.key in keys:
                writer.add(sample)
        return writer.close() if writer.count else None
