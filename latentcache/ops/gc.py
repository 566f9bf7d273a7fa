"""Remove old snapshots, and the files of ours that no snapshot needs."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.history import read_tags, usable_numbers
from latentcache.cache.writing import refuse_newer_format
from latentcache.checks import Consent
from latentcache.errors import DamageError, UsageError
from latentcache.ops.gaps import gaps_in, lost_samples, missing_snapshots, refusal
from latentcache.ops.losses import Loss, column_losses, field_losses
from latentcache.storage import Storage, StoredFile

GRACE_DAYS = 14.0
_STAGING_SECONDS = 3600  # a file that nobody has added to for this long is not being written


@dataclass
class Garbage:
    snapshots: list[int] = field(default_factory=list)
    files: list[StoredFile] = field(default_factory=list)  # in an order that is safe to stop at any point
    spared: dict[int, str] = field(default_factory=dict)  # old snapshots that stay, and why

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class _SetAside:
    """The names of the files that repairs have set aside."""

    def __init__(self, stored: Iterable[str]) -> None:
        self._notes = {name for name in stored if name.startswith("damaged/")}

    def __contains__(self, name: object) -> bool:
        return layout.quarantine_file(str(name)) in self._notes


def find_garbage(
    storage: Storage,
    keep: int = 1,
    grace_days: float = GRACE_DAYS,
    force: bool = False,
    allow: str | Sequence[str] = (),
) -> Garbage:
    """What `collect` would remove. A damaged snapshot raises, since nothing then says which files it needs.

    So does an incomplete one that stays, unless allowed: the garbage may hold the only copy of what it lacks.
    """
    if keep < 1 or not grace_days >= 0:
        raise UsageError("--keep must be at least 1, and --grace at least 0.")
    consent = Consent(("samples", "values"), allow, force)
    layout.require_cache(storage)
    refuse_newer_format(storage)
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be written to. Run gc where the cache is stored.")
    now, grace = time.time(), grace_days * 86_400
    stored = list(storage.entries())
    sizes = {file.name: file.size for file in stored}
    modified = {file.name: file.modified for file in stored if file.name.startswith(("snapshots/", "damaged/"))}
    tags, numbers = read_tags(storage), usable_numbers(storage)
    garbage, gaps = Garbage(), list(missing_snapshots(storage, tags))
    needed, released = set[str](), set[str]()  # the files of the snapshots that stay, and of those that go

    set_aside = _SetAside(sizes)
    tagged, superseded = set(tags.values()), now
    for age, number in enumerate(reversed(numbers)):
        cache = Cache(storage, number)
        if age >= keep and number in tagged:
            garbage.spared[number] = "tagged"
        elif age >= keep and now - superseded < grace:
            garbage.spared[number] = "superseded within the grace period"
        if age < keep or number in garbage.spared:
            gaps += gaps_in(cache, sizes, needed, newest=age == 0)
            needed.update(files_of(cache))
        else:
            garbage.snapshots.insert(0, number)
            released.update(files_of(cache))
        # A copy of a snapshot supersedes the one before when it arrives, not when it was made.
        arrived = modified.get(layout.snapshot_file(number), now)
        superseded = min(max(cache.snapshot.created, arrived), now)

    # Readers may still be on a snapshot that was set aside, and nothing says which files it lists.
    last_aside = max(
        (when for name, when in modified.items() if layout.QUARANTINED_SNAPSHOT.fullmatch(name)), default=0
    )
    newest, files = max(numbers, default=0), []
    for file in stored:
        idle = max(0.0, now - max(file.modified, last_aside))
        if file.name not in needed and (file.name in released or _is_abandoned(file.name, idle, grace, newest)):
            files.append(file)
    if any(_may_restore_samples(file.name) and file.name not in set_aside for file in files):
        gaps += lost_samples(Cache(storage, newest))
    if gaps:
        remedy = "Run `latentcache verify --repair` and then `latentcache encode`"
        consent.require("samples", refusal(storage, gaps, remedy), DamageError)
    if files and (losses := _unrestored(storage, numbers, sizes)):
        lacks = [f"snapshot {newest} lacks {loss.what}, which a repair took out" for loss in dict.fromkeys(losses)]
        consent.require("values", refusal(storage, lacks, losses[0].remedy), DamageError)
    asides = set(map(layout.quarantine_file, {file.name for file in files} | (released - needed)))  # some may be gone
    files += [file for file in stored if file.name in asides]
    garbage.files = sorted(files, key=_deletion_order)
    return garbage


def superseded_bytes(storage: Storage) -> int:
    """The bytes that `gc` frees once the grace period is over. This reads only the newest and the tagged snapshots."""
    numbers = usable_numbers(storage)
    if len(numbers) < 2:
        return 0
    staying = {numbers[-1], *read_tags(storage).values()}.intersection(numbers)
    needed = set[str]().union(*(files_of(Cache(storage, number)) for number in staying))
    total = 0
    for file in chain.from_iterable(map(storage.entries, (*layout.SHARD_FOLDERS, layout.FIELDS_FOLDER))):
        match = None if file.name in needed else _named_by_generation(file.name)
        if match and layout.generation_of(match["unique"]) < numbers[-1]:
            total += file.size
    return total


def collect(storage: Storage, garbage: Garbage) -> None:
    for file in garbage.files:
        storage.delete(file.name)


def _unrestored(storage: Storage, numbers: list[int], sizes: dict[str, int]) -> list[Loss]:
    """Find what repairs took out of columns and fields, unless some later snapshot has had all of it again."""

    def lacks(before: Cache, after: Cache, damaged: set[str]) -> list[Loss]:
        return [*column_losses(before, after, damaged), *field_losses(before, after, damaged)]

    notes = {name for name, size in sizes.items() if name.startswith("damaged/") and not size}
    losses: list[Loss] = []
    for position in reversed(range(len(numbers) - 1) if notes else ()):
        before = Cache(storage, numbers[position])
        damaged = {name for name in files_of(before) if layout.quarantine_file(name) in notes}
        notes -= set(
            map(layout.quarantine_file, damaged)
        )  # only the last snapshot that lists a file shows what it held
        later = (Cache(storage, number) for number in numbers[position + 1 :])
        if damaged and all(lacks(before, each, damaged) or any(lost_samples(each)) for each in later):
            losses += lacks(before, Cache(storage, numbers[-1]), damaged)
    return losses


def _is_abandoned(name: str, idle: float, grace: float, newest: int) -> bool:
    """Whether a file that no snapshot lists is one of ours, and one that nobody can still be writing or reading."""
    if layout.STAGED_SMALL_FILE.fullmatch(name):
        return idle >= _STAGING_SECONDS
    match = _named_by_generation(name)
    # A file of the newest generation belongs to an encode that is running or was interrupted.
    if not match or layout.generation_of(match["unique"]) >= newest:
        return False
    return idle >= (min(grace, _STAGING_SECONDS) if match["staged"] else grace)


def _may_restore_samples(name: str) -> bool:
    return name.endswith(".tar") or name.startswith(f"{layout.FIELDS_FOLDER}/added/")


def _named_by_generation(name: str) -> re.Match[str] | None:
    return layout.SHARD.fullmatch(name) or layout.FIELD_FILE.fullmatch(name) or layout.TABLE.fullmatch(name)


def _deletion_order(file: StoredFile) -> int:
    """A snapshot goes before the files that it lists, and an index before its tar."""
    if file.name.startswith("snapshots/"):
        return 0
    return 1 if file.name.endswith(".idx") else 2


def files_of(cache: Cache) -> set[str]:
    snapshot = cache.snapshot
    files = {layout.snapshot_file(snapshot.number), snapshot.shards.name, snapshot.skipped.name}
    files.update(file.name for file in cache.files())
    return files.union(*((shard.tar, shard.index) for shard in cache.listed()))
