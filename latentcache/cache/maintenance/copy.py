"""Copy one snapshot to another store: only what is missing, checked on the way, and published last."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xxhash import xxh3_128

from latentcache.cache import index, layout
from latentcache.cache.cache import Cache
from latentcache.cache.damage import damage
from latentcache.cache.history import (
    claim,
    commit,
    current_generation,
    lost_number,
    read_tag,
    read_tags,
    refuse_newer_format,
    snapshot_numbers,
    write_tag,
)
from latentcache.cache.index import Shard
from latentcache.cache.reader import read_header, read_rows
from latentcache.cache.removal import explaining_removal
from latentcache.cache.snapshot import Snapshot, read_snapshot
from latentcache.errors import LatentCacheError, UsageError
from latentcache.storage import Storage
from latentcache.storage.base import disk_errors

_THREADS = 8


@dataclass
class Copied:
    snapshot: int
    shards_sent: int
    shards_present: int
    bytes_sent: int
    newest: int  # the snapshot that the destination's readers get


def copy(cache: Cache, destination: Storage, on_progress: Callable[[int, int], object] = lambda *_: None) -> Copied:
    """The copy has the same number and checksum, so a training run's saved state fits either."""
    source, snapshot = cache.storage, cache.snapshot
    generation, has_snapshot = _check_destination(destination, snapshot)
    claim(destination)
    sizes, listed = {file.name: file.size for file in destination.entries()}, cache.listed()
    missing = [shard for shard in listed if not _is_there(shard, sizes)]
    sent, total = 0, sum(shard.size for shard in missing)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with explaining_removal(source, snapshot.number):
            for size in pool.map(lambda shard: _copy_shard(source, destination, shard), missing):
                sent += size
                on_progress(sent, total)
            if not has_snapshot:
                for table in (snapshot.shards, snapshot.skipped):
                    _copy_file(source, destination, table.name, bytes.fromhex(table.hash))
    finally:
        pool.shutdown(cancel_futures=True)
    if not has_snapshot:
        commit(destination, generation, snapshot.number, snapshot.to_bytes())
    for tag, number in read_tags(source).items():
        if number == snapshot.number and read_tag(destination, tag) is None:
            write_tag(destination, tag, number)
    return Copied(snapshot.number, len(missing), len(listed) - len(missing), sent, max(generation, snapshot.number))


def _check_destination(destination: Storage, snapshot: Snapshot) -> tuple[int, bool]:
    """Refuse one that cannot take this snapshot. Gives its generation, and whether it has the snapshot already."""
    if not destination.listable:
        raise UsageError(f"{destination.root} cannot be written to. Give a folder or an object store.")
    layout.require_cache_or_empty(destination)
    refuse_newer_format(destination)
    numbers, generation = snapshot_numbers(destination), current_generation(destination)
    present = snapshot.number in numbers and read_snapshot(destination, snapshot.number).checksum == snapshot.checksum
    if numbers and Cache(destination).snapshot.lineage != snapshot.lineage:
        raise LatentCacheError(f"{destination.root} holds another cache. Copy to a new folder.")
    if generation >= snapshot.number and not present and lost_number(destination) != snapshot.number:
        raise LatentCacheError(
            f"{destination.root} is already at snapshot {generation}, so it cannot take this snapshot "
            f"{snapshot.number}. Copy to a new folder, or update it with `latentcache encode --reuse`."
        )
    return generation, present


def _is_there(shard: Shard, sizes: dict[str, int]) -> bool:
    complete = sizes.get(shard.tar) == shard.size and sizes.get(shard.index) == shard.index_size
    return complete and layout.aside_file(shard.tar) not in sizes


def _copy_shard(source: Storage, destination: Storage, shard: Shard) -> int:
    _, recipe = read_header(source, shard.folder, shard.name)
    rows = read_rows(source, shard)
    _copy_file(source, destination, shard.tar, shard.hash)
    destination.write(shard.index, index.pack_header(shard, recipe) + rows.tobytes())
    destination.delete(layout.aside_file(shard.tar))
    return shard.size


def _copy_file(source: Storage, destination: Storage, name: str, expected: bytes) -> None:
    staged, actual = destination.staging_path(name), xxh3_128()
    try:
        with disk_errors("write", staged), staged.open("wb") as file:
            for block in source.blocks(name):
                actual.update(block)
                file.write(block)
        if actual.digest() != expected:
            raise damage(source, name, "its checksum differs")
        destination.commit(staged, name)
    finally:
        staged.unlink(missing_ok=True)
