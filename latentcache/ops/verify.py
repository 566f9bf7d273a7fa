"""Check every byte of a cache, and name what is damaged."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.history import lost_number, read_tag, snapshot_numbers, tag_names, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.layout import DamagedFileError, NewerFormatError, read_sealed
from latentcache.cache.partitions import read_partitions
from latentcache.cache.reader import find_damaged, has_size, is_whole, read_header, read_unchecked_json, salvage_rows
from latentcache.cache.sample import parse_description
from latentcache.cache.tables import TableFile
from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.executors import ExecutorOptions, Executors
from latentcache.executors.tasks import BYTES_WORTH_PROCESSES, Job, Task, Worker
from latentcache.options import Options
from latentcache.storage import Storage

_THREADS = 8


@dataclass(frozen=True)
class Fault:
    file: str
    cause: str
    key: str | None = None  # of the damaged sample
    path: str | None = None  # the sample's image, if that much can still be read


@dataclass
class Verdict:
    """What `verify` found. The fields from `recipes` on are for `repair`."""

    snapshots: int = 0
    shards: int = 0
    size: int = 0
    faults: list[Fault] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)  # older snapshots that need a quarantined file
    restored: list[str] = field(default_factory=list)  # quarantined files that are valid again
    recipes: dict[str, bytes] = field(default_factory=dict)  # of the listed shards, by tar
    damaged_shards: dict[str, Shard | None] = field(default_factory=dict)  # by tar; None if nothing describes it
    damaged_fields: set[str] = field(default_factory=set)  # their files
    damaged_snapshots: list[int] = field(default_factory=list)
    damaged_skip_lists: list[int] = field(default_factory=list)
    damaged_partitions: set[str] = field(default_factory=set)


def verify(
    storage: Storage,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
    executors: Executors | None = None,
) -> Verdict:
    """Check all snapshots and tags, the shards and fields that they list, and the shards that none lists."""
    layout.require_cache(storage)
    if executors is None:
        with Executors(ExecutorOptions.for_files()) as own:
            return verify(storage, on_progress, own)
    executors.serving(Job((), Options(), storage))
    while True:  # what `gc` removes meanwhile is no damage, so that calls for another look
        numbers = set(snapshot_numbers(storage))
        try:
            verdict = _Verifier(storage).run(on_progress, executors)
        except MissingError:
            if numbers.issubset(snapshot_numbers(storage)):
                raise
        else:
            if not verdict.faults or numbers.issubset(snapshot_numbers(storage)):
                return verdict


class _Verifier:
    """One pass over a cache: it first finds the files to check, and then has the workers read them."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._verdict = storage, Verdict()
        self._quarantine_files = layout.quarantine_files(storage)
        self._to_check: dict[str, Shard | CheckedFile] = {}  # by the name of the tar or the file
        self._unlisted: dict[str, Shard] = {}
        self._needed_by: dict[str, list[int]] = defaultdict(list)  # for each quarantined file, snapshot numbers
        self._invalid_manifests: set[str] = set()
        self._incomplete: set[int] = set()

    def run(self, on_progress: Callable[[int, int], object], executors: Executors) -> Verdict:
        verdict = self._verdict
        self._check_marker()
        tags = self._check_tags()
        for number in usable_numbers(self._storage):
            verdict.snapshots += 1
            if (cache := self._check_snapshot(number)) is not None:
                self._add_listed_files(cache)
        self._add_unlisted_shards()

        verdict.shards = sum(isinstance(part, Shard) for part in self._to_check.values())
        total = sum(part.size for part in self._to_check.values())
        newest = max(usable_numbers(self._storage), default=0)
        found = {}
        tasks = (_VerifyTask(name, part) for name, part in self._to_check.items())
        for name, faults in executors.for_files(total > BYTES_WORTH_PROCESSES).map(tasks, _THREADS):
            verdict.size += self._to_check[name].size
            on_progress(verdict.size, total)
            if name in self._invalid_manifests and not faults:
                faults = [Fault(name, "it is not a manifest of these shards' fields")]
            if faults or name in self._needed_by:
                found[name] = faults
        for name in filter(found.__contains__, self._to_check):
            self._record(name, found[name], newest)
        for number in sorted(self._incomplete):
            verdict.incomplete.append(str(number) + "".join(f" ({tag})" for tag in tags if tags[tag] == number))
        return verdict

    def _check_marker(self) -> None:
        """Check the marker, and that the snapshot which it names exists."""
        try:
            read_sealed(self._storage, layout.MARKER)
        except MissingError:
            pass
        except DamageError:
            self._fault(layout.MARKER, "its checksum differs")
        if lost := lost_number(self._storage):
            self._fault(layout.snapshot_file(lost), "it is missing, and was the newest snapshot")
            self._verdict.damaged_snapshots.append(lost)

    def _check_tags(self) -> dict[str, int | None]:
        """Check the tags, and that their snapshots exist. Return the number that each valid tag names."""
        tags = {}
        for tag in tag_names(self._storage):
            try:
                number = tags[tag] = read_tag(self._storage, tag)
                if number is not None and not self._storage.exists(layout.snapshot_file(number)):
                    self._fault(layout.tag_file(tag), f"its snapshot, {number}, is missing")
            except (DamageError, NewerFormatError):
                self._fault(layout.tag_file(tag), "its checksum differs")
        return tags

    def _check_snapshot(self, number: int) -> Cache | None:
        """Check a snapshot's header, shard table and skip list. Return it open, if it can be opened."""
        cache = None
        try:
            cache = Cache(self._storage, number)
            self._check_partitions(cache.snapshot.partitions)
            if not self._is_quarantined(cache.snapshot.skipped.name):
                for _ in cache.skipped():  # reading it checks it
                    pass
        except DamagedFileError as error:
            self._fault(layout.snapshot_file(number), error.cause)
            if cache is None:
                self._verdict.damaged_snapshots.append(number)
            else:
                self._verdict.damaged_skip_lists.append(number)
        except NewerFormatError as error:
            # A later release's snapshot looks the same as one with a damaged version, and must not be quarantined.
            self._fault(layout.snapshot_file(number), str(error))
        return cache

    def _check_partitions(self, file: TableFile | None) -> None:
        if file and not self._is_quarantined(file.name) and file.name not in self._verdict.damaged_partitions:
            try:
                read_partitions(self._storage, file)
            except DamagedFileError as error:
                self._fault(file.name, error.cause)
                self._verdict.damaged_partitions.add(file.name)

    def _add_listed_files(self, cache: Cache) -> None:
        if cache.snapshot.fields and not cache.has_valid_manifest():  # even if its checksum is right
            self._invalid_manifests.add(cache.snapshot.fields.name)
        listed: dict[str, Shard | CheckedFile] = {file.name: file for file in cache.files()}
        for column in (None, *cache.column_tables):
            shards = {shard.tar: shard for shard in cache.shards_of(column)}
            listed |= shards
            self._verdict.recipes |= dict.fromkeys(shards, (column or cache.snapshot).recipe_id)
        self._to_check |= listed
        for name in filter(self._is_quarantined, listed):
            self._needed_by[name].append(cache.snapshot.number)

    def _add_unlisted_shards(self) -> None:
        """Add the other shards that have a tar and an index, since the next `encode` may reuse them."""
        for folder in layout.SHARD_FOLDERS if self._storage.listable else ():
            names = {entry.name for entry in self._storage.entries(folder)}
            for match in filter(None, map(layout.SHARD.fullmatch, sorted(names))):
                tar = f"{match['folder']}/{match['unique']}.tar"
                is_complete = match["kind"] == "idx" and not match["staged"] and tar in names
                if not is_complete or tar in self._to_check or self._is_quarantined(tar):
                    continue
                try:
                    self._unlisted[tar], _ = read_header(self._storage, match["folder"], match["unique"])
                except MissingError:  # a running encode has packed it
                    continue
                except DamageError:
                    self._fault(match.string, "its header is damaged")
                    self._verdict.damaged_shards[tar] = None
        self._to_check |= self._unlisted

    def _record(self, name: str, faults: list[Fault], newest: int) -> None:
        """Put the result for one file in the verdict."""
        needed_by = self._needed_by.get(name)
        if not faults:
            if needed_by:
                self._verdict.restored.append(name)
        elif needed_by and newest not in needed_by:  # a repair has dealt with it
            self._incomplete.update(needed_by)
        elif not self._was_removed(name):
            self._verdict.faults += faults
            if isinstance(part := self._to_check[name], Shard):
                self._verdict.damaged_shards[name] = part
            else:
                self._verdict.damaged_fields.add(name)

    def _was_removed(self, name: str) -> bool:
        """Tell whether this is an unlisted shard that another writer, or `gc`, has removed since it was found."""
        shard = self._unlisted.get(name)
        return shard is not None and not (self._storage.exists(shard.tar) and self._storage.exists(shard.index))

    def _is_quarantined(self, name: str) -> bool:
        return layout.quarantine_file(name) in self._quarantine_files

    def _fault(self, file: str, cause: str) -> None:
        self._verdict.faults.append(Fault(file, cause))


@dataclass
class _VerifyTask(Task[tuple[str, list[Fault]]]):
    name: str
    part: Shard | CheckedFile

    def run(self, worker: Worker) -> tuple[str, list[Fault]]:
        storage, name = worker.job.storage, self.name
        if isinstance(self.part, Shard):
            return name, _shard_faults(storage, self.part)
        if is_whole(storage, name, bytes.fromhex(self.part.hash)):
            return name, []
        return name, [Fault(name, "its checksum differs" if storage.exists(name) else "it is missing")]


def _shard_faults(storage: Storage, shard: Shard) -> list[Fault]:
    rows, valid = salvage_rows(storage, shard)
    faults = [Fault(shard.index, f"row {row} is damaged") for row in np.flatnonzero(~valid).tolist()]
    if cause := _index_fault(storage, shard):
        faults.append(Fault(shard.index, cause))
    if not storage.exists(shard.tar):
        return [*faults, Fault(shard.tar, f"it is missing, with its {shard.count:,} samples")]
    if not is_whole(storage, shard.tar, shard.hash):
        rows = rows[valid]
        found = [_sample_fault(storage, shard, rows[position]) for position in find_damaged(storage, shard, rows)]
        faults += found or [Fault(shard.tar, "bytes outside its samples differ")]
    return faults


def _index_fault(storage: Storage, shard: Shard) -> str | None:
    try:
        described, _ = read_header(storage, shard.folder, shard.name)
    except MissingError:
        return "it is missing"
    except DamageError:
        return "its header is damaged"
    if described != shard:
        return "it describes another tar"
    return None if has_size(storage, shard.index, shard.index_size) else "its length is wrong"


def _sample_fault(storage: Storage, shard: Shard, row: np.ndarray) -> Fault:
    description = None
    with suppress(LatentCacheError):
        description = parse_description(read_unchecked_json(storage, shard, row))
    path = description.path if description else None
    return Fault(shard.tar, "a sample is damaged", row["key"].tobytes().hex(), path)
