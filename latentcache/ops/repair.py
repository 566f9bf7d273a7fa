"""Save what is valid in damaged shards, so that the next `encode` redoes only the rest."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from latentcache.cache import layout, legacy
from latentcache.cache.cache import Cache
from latentcache.cache.fields.store import Fields, stranded_fields
from latentcache.cache.history import current_generation, lost_number, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_header, salvage_rows
from latentcache.cache.shard import recover
from latentcache.cache.tables import Skip
from latentcache.cache.writing import Commit, FieldSources, mark_latest
from latentcache.errors import DamageError, MissingError
from latentcache.ops.losses import Loss, column_losses, field_losses
from latentcache.ops.verify import Verdict
from latentcache.pipeline.cache_rows import CacheRows, valid_rows
from latentcache.pipeline.row_writer import RowWriter
from latentcache.storage import Storage

_LOST = "its stored copy was damaged; encode again to restore it"
_NOTHING_LOST = b"Nothing was lost.\n"  # `gc` goes by whether a note is empty


@dataclass
class Repair:
    snapshot: int | None = None  # the one that readers now get
    lost: int = 0  # samples that it lacks until the next encode
    losses: list[Loss] = field(default_factory=list)  # in all its columns and added fields
    fell_back: bool = False  # the newest snapshot itself was damaged
    remaining: list[str] = field(default_factory=list)  # files that only their owner can put right


def repair(storage: Storage, verdict: Verdict) -> Repair:
    """Publish a snapshot without what is damaged, and quarantine the damaged files. Nothing is deleted."""
    generation, numbers, lost = current_generation(storage), usable_numbers(storage), lost_number(storage)
    valid = [number for number in numbers if number not in verdict.damaged_snapshots]
    result = Repair(max(valid, default=None), fell_back=valid[-1:] != numbers[-1:] or bool(lost))
    mendable = set(map(layout.snapshot_file, verdict.damaged_snapshots + verdict.damaged_skip_lists))
    small = (fault.file for fault in verdict.faults if fault.file.startswith(("tags/", "snapshots/")))
    result.remaining = [name for name in small if name not in mendable]
    shards = {
        tar: shard
        for tar, shard in verdict.damaged_shards.items()
        if not _reindex(storage, shard, verdict.recipes.get(tar))
    }
    damaged = shards.keys() | verdict.damaged_fields | verdict.damaged_partitions
    cache = Cache(storage, valid[-1]) if valid else None
    if cache is not None and (removed := cache.snapshot.removed) and removed.name in damaged:
        damaged.remove(removed.name)  # without it, the next encode would bring them back
        result.remaining.append(removed.name)
    listed = set() if cache is None else cache.file_names()
    commit = Commit(storage, generation, cache)
    _save_unlisted(commit, [shard for tar, shard in shards.items() if shard and tar not in listed])
    # A later snapshot may have lost only its shard table. No source can restore its added values, so they are kept.
    stranded = stranded_fields(storage, [n for n in verdict.damaged_snapshots if valid and n > valid[-1]])
    if cache is not None and (stranded or listed & damaged or cache.snapshot.number in verdict.damaged_skip_lists):
        after = _republish(commit, damaged, verdict, stranded)
        result.snapshot, result.lost = after.snapshot.number, len(cache) - len(after)
        result.losses = [*column_losses(cache, after, damaged), *field_losses(cache, after, damaged)]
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


def _save_unlisted(commit: Commit, shards: list[Shard]) -> None:
    """Write the valid rows of damaged shards that the snapshot does not list, for a later run to reuse."""
    with RowWriter(commit) as writer:
        for shard in shards:
            with suppress(DamageError, MissingError):  # without its header, nothing says what recipe it had
                _, recipe = read_header(commit.storage, shard.folder, shard.name)
                writer.write_valid(shard, recipe, valid_rows(commit.storage, shard))


def _republish(commit: Commit, damaged: set[str], verdict: Verdict, stranded: tuple[Fields, set[str]] | None) -> Cache:
    """Publish the valid rows. A damaged latent takes its sample out; any other damage costs only the value it hit."""
    cache, storage = commit.cache, commit.storage
    valid = {shard.tar: valid_rows(storage, shard) for shard in cache.listed() if shard.tar in damaged}
    with RowWriter(commit) as writer:
        change = writer.keep(CacheRows(cache, valid=valid))

    skips = [] if cache.snapshot.number in verdict.damaged_skip_lists else list(cache.skipped())
    paths = {fault.key: fault.path for fault in verdict.faults if fault.path}
    for shard in cache.shards_of():
        if shard.tar in valid:
            skips += [Skip(name, _LOST, lost=True) for name in _name_lost(storage, shard, valid[shard.tar], paths)]
    if cache.snapshot.partitions and cache.snapshot.partitions.name in damaged:  # they only spare work
        change = replace(change, header=replace(change.header, partitions=None))
    carry = change.carry and replace(change.carry, damaged=damaged)
    if stranded:
        carry = FieldSources(earlier=[stranded[0]], damaged=stranded[1])
    return Cache(storage, commit.publish(replace(change, skips=skips, carry=carry), always=True).snapshot)


def _name_lost(storage: Storage, shard: Shard, saved: np.ndarray, paths: dict[str | None, str]) -> list[str]:
    """Name each sample that was not saved: by its path if that can still be read, else its key, else its shard."""
    rows, is_lost = salvage_rows(storage, shard)
    is_lost[saved] = False
    keys = [key.hex() for key in rows["key"][is_lost].tolist()]
    names = [paths.get(key, f"sample {key}") for key in keys]
    return names + [f"a sample of {shard.tar}"] * (shard.count - len(saved) - len(names))
