"""Remove old snapshots, and the files of ours that no snapshot needs.

While a snapshot that stays is incomplete, old files may hold the only copy of what it lacks. `gc` then refuses.
"""

import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.history import lost_number, read_tags, usable_numbers
from latentcache.cache.leases import running_writers
from latentcache.cache.outline import leave_outlines
from latentcache.cache.reader import has_size, is_whole
from latentcache.cache.removed import Removed
from latentcache.cache.snapshot import read_snapshot
from latentcache.cache.writing import refuse_newer_format
from latentcache.checks import Consent
from latentcache.errors import DamageError, MissingError, UsageError
from latentcache.hashing import digest
from latentcache.ops.losses import Loss, column_losses, field_losses
from latentcache.phrases import counted
from latentcache.progress import progress_bar
from latentcache.storage import Storage, StoredFile

GRACE_DAYS = 14.0
_HISTORY_SECONDS = 180 * 86_400  # for which an outline stays: longer than any epoch
_STAGING_SECONDS = 3600  # a file that nobody has added to for this long is not being written

Listing = dict[str, StoredFile]  # every file of a cache, by name


@dataclass
class Garbage:
    snapshots: list[int] = field(default_factory=list)
    files: list[StoredFile] = field(default_factory=list)  # in an order that is safe to stop at any point
    spared: dict[int, str] = field(default_factory=dict)  # old snapshots that stay, and why
    grace_ends: dict[int, float] = field(default_factory=dict)  # the time, for those that only their age spares
    before_removal: list[int] = field(default_factory=list)  # snapshots that stay, and may hold removed samples
    removed: CheckedFile | None = None  # the list of samples that the scan cache has yet to be rid of
    is_quiet: bool = True  # no writer is running that began before the newest snapshot

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def find_garbage(
    storage: Storage,
    keep: int = 1,
    grace_days: float = GRACE_DAYS,
    force: bool = False,
    allow: str | Sequence[str] = (),
) -> Garbage:
    """Return what `collect` would remove.

    A damaged snapshot raises, since nothing then says which files it needs. So does an incomplete one that stays,
    unless that is allowed.
    """
    if keep < 1 or not grace_days >= 0:
        raise UsageError("--keep must be at least 1, and --grace at least 0.")
    consent = Consent(("samples", "values"), allow, force)
    layout.require_cache(storage)
    refuse_newer_format(storage)
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be written to. Run gc where the cache is stored.")
    now, grace = time.time(), grace_days * 86_400
    listing = {file.name: file for file in storage.entries()}
    # In this order: a writer without a lease has then published already, or builds on the first look's snapshot.
    first_look, writers = max(usable_numbers(storage), default=0), dict(running_writers(storage))
    in_use = min([first_look, *writers.values()])  # the oldest generation that a writer may need
    tags, numbers = read_tags(storage), usable_numbers(storage)
    newest = max(numbers, default=0)

    garbage, faults = Garbage(), list(_missing_snapshots(storage, tags))
    needed, released = set[str](), set[str]()  # the files of the snapshots that stay, and of those that go
    superseded_at, removed = now, read_snapshot(storage, newest).removed if newest else None
    for age, number in enumerate(reversed(numbers)):
        cache = Cache(storage, number)
        if age >= keep and number in tags.values():
            garbage.spared[number] = "tagged"
        elif age >= keep and now - superseded_at < grace:
            garbage.spared[number] = "superseded within the grace period"
            garbage.grace_ends[number] = superseded_at + grace
        elif age >= keep and number >= in_use:
            garbage.spared[number] = "in use by a running writer"
        if age < keep or number in garbage.spared:
            if removed and cache.snapshot.removed != removed:
                garbage.before_removal.insert(0, number)
            faults += _missing_files(cache, listing, checked=needed, is_newest=age == 0)
            needed |= cache.file_names()
        else:
            garbage.snapshots.insert(0, number)
            released |= cache.file_names()
        # A copy of a snapshot supersedes the one before when it arrives, not when it was made.
        header = listing.get(layout.snapshot_file(number))
        superseded_at = min(max(cache.snapshot.created, header.modified), now) if header else now

    unneeded = (released | _abandoned(listing, now, grace, in_use)) - needed - writers.keys()
    files = [file for file in listing.values() if file.name in unneeded]
    if any(_may_restore_samples(file.name, listing) for file in files) and _lacks_samples(Cache(storage, newest)):
        faults.append(f"snapshot {newest} lacks the samples that a repair took out")
    if faults:
        remedy = "Run `latentcache verify --repair` and then `latentcache encode`"
        consent.require("samples", _refusal(storage, faults, remedy), DamageError)
    if files and (losses := _unrestored_values(storage, numbers, listing)):
        faults = [f"snapshot {newest} lacks {loss.what}, which a repair took out" for loss in dict.fromkeys(losses)]
        consent.require("values", _refusal(storage, faults, losses[0].remedy), DamageError)

    quarantine_files = set(map(layout.quarantine_file, unneeded))  # also of files that are gone already
    files += [file for file in listing.values() if file.name in quarantine_files]
    garbage.files, garbage.is_quiet = sorted(files, key=_deletion_order), in_use == newest
    if removed and _purge_note(removed) not in listing:
        garbage.removed = removed
        if not writers:
            garbage.files += [f for f in listing.values() if _is_staged_scan(f.name) and f.name not in unneeded]
    return garbage


def collect(storage: Storage, garbage: Garbage, progress: bool = False) -> None:
    with progress_bar("Keeping keys", len(garbage.snapshots), "snapshots", progress) as bar:
        leave_outlines(storage, garbage.snapshots, {file.name for file in garbage.files}, bar.update)
    with progress_bar("Removing", len(garbage.files), "files", progress) as bar:
        for file in garbage.files:
            storage.delete(file.name)
            bar.update()
    if garbage.removed:
        from latentcache.pipeline import scan_cache  # it imports the whole pipeline

        scan_cache.purge(storage, Removed.read(storage, garbage.removed))
        if garbage.is_quiet:  # or a writer that does not know of them may store their text again
            storage.write(_purge_note(garbage.removed), b"")


def _purge_note(removed: CheckedFile) -> str:
    """Name the file which says that the scan cache has none of these samples. Each list has a name of its own."""
    return f"memo/{digest(removed.name.encode()).hex()}.purged"


def _is_staged_scan(name: str) -> bool:
    return name.startswith("memo/") and bool(layout.STAGED_SMALL_FILE.fullmatch(name))


def _abandoned(listing: Listing, now: float, grace: float, in_use: int) -> set[str]:
    """Return the files of ours that nobody can be writing or reading, unless a snapshot or a writer holds them."""
    # Readers may still be on a quarantined snapshot, and nothing says which files it lists.
    quarantined = filter(layout.QUARANTINED_SNAPSHOT.fullmatch, listing)
    last_quarantine = max((listing[name].modified for name in quarantined), default=0)

    def is_abandoned(file: StoredFile) -> bool:
        idle = max(0.0, now - max(file.modified, last_quarantine))
        if layout.STAGED_SMALL_FILE.fullmatch(file.name):
            return idle >= _STAGING_SECONDS
        if layout.HISTORY_FILE.fullmatch(file.name):
            return idle >= _HISTORY_SECONDS
        if layout.LEASE.fullmatch(file.name):
            return True
        match = layout.match_older_file(file.name, in_use)
        return match is not None and idle >= (min(grace, _STAGING_SECONDS) if match["staged"] else grace)

    return {file.name for file in listing.values() if is_abandoned(file)}


def _deletion_order(file: StoredFile) -> int:
    """Put a snapshot before the files that it lists, and an index before its tar."""
    if file.name.startswith("snapshots/"):
        return 0
    return 1 if file.name.endswith(".idx") else 2


# What the snapshots that stay are lacking


def _missing_snapshots(storage: Storage, tags: dict[str, int]) -> Iterator[str]:
    if lost := lost_number(storage):
        yield f"the newest snapshot, {lost}, is missing"
    for tag, number in tags.items():
        if not storage.exists(layout.snapshot_file(number)):
            yield f"snapshot {number}, which the tag {tag!r} names, is missing"


def _missing_files(cache: Cache, listing: Listing, checked: Container[str], is_newest: bool) -> Iterator[str]:
    """Describe each file that a snapshot needs and lacks. An older one may lack what a repair has quarantined."""
    storage, snapshot = cache.storage, cache.snapshot
    # Each file with its size, under the name by which it would be quarantined.
    parts = {shard.tar: [(shard.tar, shard.size), (shard.index, shard.index_size)] for shard in cache.listed()}
    parts |= {file.name: [(file.name, file.size)] for file in cache.files()}
    for part, files in parts.items():
        if part in checked or (not is_newest and layout.quarantine_file(part) in listing):
            continue
        for name, size in files:
            if fault := _size_fault(storage, listing, name, size):
                yield f"snapshot {snapshot.number} needs {name}, which {fault}"

    invalid = []
    if not is_whole(storage, snapshot.skipped.name, bytes.fromhex(snapshot.skipped.hash)):
        invalid.append(snapshot.skipped.name)
    if snapshot.fields and not cache.has_valid_manifest():
        invalid.append(snapshot.fields.name)
    for name in invalid:
        if layout.quarantine_file(name) not in listing:
            yield f"snapshot {snapshot.number} needs {name}, which is missing or damaged"


def _size_fault(storage: Storage, listing: Listing, name: str, size: int) -> str | None:
    if name in listing and listing[name].size == size:
        return None
    try:  # the listing may be older than the snapshot, and follows no link
        return None if has_size(storage, name, size) else "has the wrong size"
    except MissingError:
        return "is missing"


def _may_restore_samples(name: str, listing: Listing) -> bool:
    holds_samples = name.endswith(".tar") or name.startswith(f"{layout.FIELDS_FOLDER}/added/")
    return holds_samples and layout.quarantine_file(name) not in listing


def _lacks_samples(cache: Cache) -> bool:
    """Tell whether a repair took samples out of this snapshot, or one before it, and no `encode` has followed."""
    with suppress(DamageError):  # a damaged skip list is a fault of its own
        return any(skip.lost for skip in cache.skipped())
    return False


def _unrestored_values(storage: Storage, numbers: list[int], listing: Listing) -> list[Loss]:
    """Find what repairs took out of columns and fields, unless some later snapshot has had all of it again."""
    # A repair that lost something leaves its quarantine files empty.
    unexplained = {name for name, file in listing.items() if name.startswith("damaged/") and not file.size}
    losses: list[Loss] = []
    for position in reversed(range(len(numbers) - 1)):
        if not unexplained:
            break
        before = Cache(storage, numbers[position])
        damaged = {name for name in before.file_names() if layout.quarantine_file(name) in unexplained}
        # Only the last snapshot that lists a file shows what it held.
        unexplained -= set(map(layout.quarantine_file, damaged))
        later = (Cache(storage, number) for number in numbers[position + 1 :])
        if damaged and all(_losses(before, after, damaged) or _lacks_samples(after) for after in later):
            losses += _losses(before, Cache(storage, numbers[-1]), damaged)
    return losses


def _losses(before: Cache, after: Cache, damaged: set[str]) -> list[Loss]:
    return [*column_losses(before, after, damaged), *field_losses(before, after, damaged)]


def _refusal(storage: Storage, faults: list[str], remedy: str) -> str:
    more = f", and {counted(len(faults) - 1, 'other fault')}" if len(faults) > 1 else ""
    found = f"In {storage.root}, old files may hold the only valid copy: {faults[0]}{more}."
    return f"{found} {remedy} first, or gc loses it for good."
