"""What holds gc back: while a snapshot that stays is incomplete, old files may have the only copy of what it lacks."""

from collections.abc import Container, Iterator
from contextlib import suppress

from latentcache.cache import layout, tables
from latentcache.cache.cache import Cache
from latentcache.cache.history import lost_number
from latentcache.cache.reader import has_size, is_whole
from latentcache.errors import DamageError, MissingError
from latentcache.phrases import counted
from latentcache.storage import Storage


def missing_snapshots(storage: Storage, tags: dict[str, int]) -> Iterator[str]:
    if lost := lost_number(storage):
        yield f"the newest snapshot, {lost}, is missing"
    for tag, number in tags.items():
        if not storage.exists(layout.snapshot_file(number)):
            yield f"snapshot {number}, which the tag {tag!r} names, is missing"


def gaps_in(cache: Cache, sizes: dict[str, int], checked: Container[str], newest: bool) -> Iterator[str]:
    """What a snapshot lacks. What an old one lacks since a repair is known, and the newest has it again."""
    storage, snapshot = cache.storage, cache.snapshot
    # Each file with its size, under the name by which it is set aside.
    parts = {shard.tar: [(shard.tar, shard.size), (shard.index, shard.index_size)] for shard in cache.listed()}
    parts |= {file.name: [(file.name, file.size)] for file in cache.files()}
    for part, files in parts.items():
        if part not in checked and (newest or layout.quarantine_file(part) not in sizes):
            for name, size in files:
                fault = None if sizes.get(name) == size else _size_fault(storage, name, size)
                if fault:
                    yield f"snapshot {snapshot.number} needs {name}, which {fault}"
    unsound = (
        []
        if is_whole(storage, snapshot.skipped.name, bytes.fromhex(snapshot.skipped.hash))
        else [snapshot.skipped.name]
    )
    if snapshot.fields and not cache.has_valid_manifest():
        unsound.append(snapshot.fields.name)
    for name in unsound:
        if layout.quarantine_file(name) not in sizes:
            yield f"snapshot {snapshot.number} needs {name}, which is missing or damaged"


def lost_samples(cache: Cache) -> Iterator[str]:
    with suppress(DamageError):  # a lost skip list is a gap of its own
        if any(skip.reason == tables.LOST for skip in cache.skipped()):
            yield f"snapshot {cache.snapshot.number} lacks the samples that a repair took out"


def _size_fault(storage: Storage, name: str, size: int) -> str | None:
    """Asks the file itself, as the listing may be older than the snapshot, and follows no link."""
    try:
        return None if has_size(storage, name, size) else "has the wrong size"
    except MissingError:
        return "is missing"


def refusal(storage: Storage, faults: list[str], remedy: str) -> str:
    more = f", and {counted(len(faults) - 1, 'other fault')}" if len(faults) > 1 else ""
    found = f"In {storage.root}, old files may hold the only sound copy: {faults[0]}{more}."
    return f"{found} {remedy} first, or gc loses it for good."
