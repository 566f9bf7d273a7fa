"""Save what is sound in damaged shards, so that the next `encode` redoes only the rest."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.cache import layout, legacy, tables
from latentcache.cache.cache import Cache
from latentcache.cache.column import Column
from latentcache.cache.history import current_generation, lost_number, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_header, salvage_rows
from latentcache.cache.shard import recover
from latentcache.cache.tables import Skip
from latentcache.cache.writing import mark_latest, publish
from latentcache.errors import DamageError, MissingError
from latentcache.ops.losses import Loss, column_losses, field_losses
from latentcache.ops.salvage import Salvage
from latentcache.ops.verify import Verdict
from latentcache.storage import Storage

_NOTHING_LOST = b"Nothing was lost.\n"  # `gc` goes by whether a note is empty


@dataclass
class Repair:
    snapshot: int | None = None  # the one that readers now get
    lost: int = 0  # samples that it lacks until the next encode
    lost_text: bool = False  # and likewise some of the column `text`
    losses: list[Loss] = field(default_factory=list)  # in all its columns and added fields
    fell_back: bool = False  # the newest snapshot itself was damaged
    remaining: list[str] = field(default_factory=list)  # files that only their owner can put right


def repair(storage: Storage, verdict: Verdict) -> Repair:
    """Publish a snapshot without what is damaged, and set the damaged files aside. Nothing is deleted."""
    generation, numbers, lost = current_generation(storage), usable_numbers(storage), lost_number(storage)
    sound = [number for number in numbers if number not in verdict.damaged_snapshots]
    result = Repair(max(sound, default=None), fell_back=sound[-1:] != numbers[-1:] or bool(lost))
    mendable = set(map(layout.snapshot_file, verdict.damaged_snapshots + verdict.damaged_skip_lists))
    small = (fault.file for fault in verdict.faults if fault.file.startswith(("tags/", "snapshots/")))
    result.remaining = [name for name in small if name not in mendable]
    shards = {
        tar: shard
        for tar, shard in verdict.damaged_shards.items()
        if not _reindex(storage, shard, verdict.recipes.get(tar))
    }
    damaged, salvage = shards.keys() | verdict.damaged_fields, Salvage(storage, generation)
    cache = Cache(storage, sound[-1]) if sound else None
    listed = set() if cache is None else {part.tar for part in cache.listed()} | {file.name for file in cache.files()}
    for tar, shard in shards.items():
        if shard and tar not in listed:
            with suppress(DamageError, MissingError):  # without its header, nothing says what recipe it had
                salvage.shard(shard, read_header(storage, shard.folder, shard.name)[1])
    if cache is not None and (listed & damaged or cache.snapshot.number in verdict.damaged_skip_lists):
        after = _republish(cache, damaged, verdict, salvage)
        result.snapshot, result.lost = after.snapshot.number, len(cache) - len(after)
        result.losses = [*column_losses(cache, after, damaged), *field_losses(cache, after, damaged)]
        result.lost_text = any(loss.what.endswith(" column text") for loss in result.losses)
    skip_lists = [Cache(storage, number).snapshot.skipped.name for number in verdict.damaged_skip_lists]
    note = b"" if result.lost or result.losses or result.fell_back else _NOTHING_LOST
    for name in [*sorted(damaged), *skip_lists, *map(layout.snapshot_file, verdict.damaged_snapshots)]:
        storage.write(layout.quarantine_file(name), note)
    for name in verdict.restored:
        storage.delete(layout.quarantine_file(name))
    version = legacy.OLDEST_FORMAT if cache is None else Cache(storage, result.snapshot).snapshot.format
    mark_latest(storage, result.snapshot or 0, version)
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


def _republish(cache: Cache, damaged: set[str], verdict: Verdict, salvage: Salvage) -> Cache:
    """A damaged latent takes its sample out. Any other damage costs only the value that it hit."""
    storage, pending = cache.storage, cache.snapshot
    skips = [] if pending.number in verdict.damaged_skip_lists else list(cache.skipped())
    paths = {fault.key: fault.path for fault in verdict.faults if fault.path}
    rows, column_rows = [], {column: list[tuple[bytes | int, ...]]() for column in cache.column_tables}
    for position, row in enumerate(cache.shards):
        old = cache.shard(position)
        shard = salvage.shard(old, pending.recipe_id) if old.tar in damaged else old
        if shard != old:
            skips += [Skip(name, tables.LOST) for name in _name_lost(storage, old, shard, paths)]
        if shard is None:
            continue
        rows.append(tables.shard_row(shard, int(row["subset"]), row[["width", "height", "frames"]].item()))
        for column, table in cache.column_tables.items():
            column_shard = cache.column_shard(position, column)
            stays = shard.count == old.count and not (column_shard and column_shard.tar in damaged)
            own = table[position]
            column_rows[column].append(own.item() if stays else salvage.column_shard(column, own, shard))
    shards = np.array(rows, tables.SHARDS)
    column_tables = {
        _with_sound_empty(column, damaged, salvage): np.array(rows, tables.COLUMN_SHARDS)
        for column, rows in column_rows.items()
    }
    if pending.fields:
        from latentcache.cache.fields.following import next_fields

        followed = next_fields(storage, salvage.generation, pending, shards, [cache.fields], damaged=damaged)
        pending = replace(pending, fields=followed.file)
    return Cache(storage, publish(storage, salvage.generation, pending, shards, skips, column_tables).number)


def _with_sound_empty(column: Column, damaged: Container[str], salvage: Salvage) -> Column:
    if column.empty and column.empty.tar in damaged:
        return replace(column, empty=salvage.shard(column.empty, column.recipe_id))
    return column


def _name_lost(storage: Storage, shard: Shard, saved: Shard | None, paths: dict[str | None, str]) -> list[str]:
    """A name for each sample that was not saved: its path if that can still be read, else its key, else its shard."""
    kept = set(salvage_rows(storage, saved)[0]["key"].tolist() if saved else ())
    rows, sound = salvage_rows(storage, shard)
    keys = [key.hex() for key in rows["key"][sound].tolist() if key not in kept]
    names = [paths.get(key, f"sample {key}") for key in keys]
    return names + [f"a sample of {shard.tar}"] * (shard.count - len(kept) - len(names))
