"""Copy one snapshot to another store: only what is missing, checked on the way, and published last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.history import current_generation, lost_number, read_tag, read_tags, snapshot_numbers, write_tag
from latentcache.cache.index import Shard
from latentcache.cache.layout import explaining_removal
from latentcache.cache.snapshot import Snapshot, read_snapshot
from latentcache.cache.stand_ins import concealed_files
from latentcache.cache.writing import (
    claim,
    copy_file,
    copy_shard,
    create_header,
    has_file,
    is_there,
    refuse_newer_format,
)
from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import BYTES_WORTH_PROCESSES, Job, Task, Worker
from latentcache.ops.card import remove_card
from latentcache.options import Options
from latentcache.storage import Storage

_THREADS = 8


@dataclass
class Copied:
    snapshot: int
    shards_sent: int
    shards_present: int
    bytes_sent: int
    newest: int  # the snapshot that the destination's readers get


def copy(
    cache: Cache,
    destination: Storage,
    on_progress: Callable[[int, int], object] = lambda *_: None,
    keep_paths: bool = False,
    executors: Executors | None = None,
) -> Copied:
    """Copy a snapshot. It keeps its number and checksum, so a training run's saved state fits either location."""
    if executors is None:
        with Executors(ExecutorOptions.for_files()) as own:
            return copy(cache, destination, on_progress, keep_paths, own)
    source, snapshot = cache.storage, cache.snapshot
    generation, has_snapshot = _check_destination(destination, snapshot)
    claim(destination, snapshot.format)
    sizes, listed = {file.name: file.size for file in destination.entries()}, cache.listed()
    missing = [shard for shard in listed if not is_there(shard, sizes)]
    with explaining_removal(source, snapshot.number):
        files = [file for file in _files_of(cache) if not has_file(file.name, file.size, sizes)]
        sent = _send_all(source, [*missing, *files], on_progress, executors.serving(Job((), Options(), destination)))
        if not has_snapshot:
            _publish(cache, destination, generation, keep_paths)
    for tag, number in read_tags(source).items():
        if number == snapshot.number and read_tag(destination, tag) is None:
            write_tag(destination, tag, number)
    if not has_snapshot:
        remove_card(destination)  # an earlier release's, which names the tars of an earlier snapshot
    newest = max(generation, snapshot.number)
    return Copied(snapshot.number, len(missing), len(listed) - len(missing), sent, newest)


def _files_of(cache: Cache) -> list[CheckedFile]:
    cache.fields.files()  # which raises if the manifest is damaged
    return cache.files()


@dataclass
class _SendTask(Task[int]):
    """Copies a shard or a file of fields, and gives its bytes."""

    source: Storage
    part: Shard | CheckedFile

    def run(self, worker: Worker) -> int:
        part, destination = self.part, worker.job.storage
        if isinstance(part, Shard):
            copy_shard(self.source, destination, part)
        else:
            copy_file(self.source, destination, part.name, bytes.fromhex(part.hash))
            destination.delete(layout.quarantine_file(part.name))
        return part.size


def _send_all(
    source: Storage,
    parts: Sequence[Shard | CheckedFile],
    on_progress: Callable[[int, int], object],
    executors: Executors,
) -> int:
    sent, total = 0, sum(part.size for part in parts)
    executor = executors.for_files(total > BYTES_WORTH_PROCESSES and not source.in_memory)
    for size in executor.map((_SendTask(source, part) for part in parts), _THREADS):
        sent += size
        on_progress(sent, total)
    return sent


def _publish(cache: Cache, destination: Storage, generation: int, keep_paths: bool) -> None:
    """Send the snapshot's tables, and then its header."""
    snapshot = cache.snapshot
    header, changed_tables = (snapshot.to_bytes(), {}) if keep_paths else concealed_files(cache)
    for table in (table for table in snapshot.tables if not (changed_tables and table is snapshot.skipped)):
        copy_file(cache.storage, destination, table.name, bytes.fromhex(table.hash))
    for name, data in changed_tables.items():
        destination.write(name, data)
    create_header(destination, generation, snapshot.number, header)


def _check_destination(destination: Storage, snapshot: Snapshot) -> tuple[int, bool]:
    """Refuse a store that cannot take this snapshot. Return its generation, and whether it has the snapshot."""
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
