"""Check every byte of a cache, and name what is damaged."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.fields.record import CheckedFile
from latentcache.cache.history import lost_number, read_tag, snapshot_numbers, tag_names, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.layout import DamagedFileError
from latentcache.cache.reader import find_damaged, has_size, is_whole, read_header, read_unchecked_json, salvage_rows
from latentcache.cache.sample import parse_description
from latentcache.cache.sealed import NewerFormatError, read_sealed
from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.storage import Storage

_THREADS = 8

ToCheck = dict[str, Shard | CheckedFile]  # by the name of the tar or the file


@dataclass(frozen=True)
class Fault:
    file: str
    cause: str
    key: str | None = None  # of the damaged sample
    path: str | None = None  # the sample's image, if that much can still be read


@dataclass
class Verdict:
    snapshots: int = 0
    shards: int = 0
    size: int = 0
    faults: list[Fault] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)  # older snapshots that need a file which was set aside
    restored: list[str] = field(default_factory=list)  # files that were set aside, and are sound again
    recipes: dict[str, bytes] = field(default_factory=dict)  # of the listed shards, by tar
    damaged_shards: dict[str, Shard | None] = field(default_factory=dict)  # by tar; None if nothing describes it
    damaged_fields: set[str] = field(default_factory=set)  # their files
    damaged_snapshots: list[int] = field(default_factory=list)
    damaged_skip_lists: list[int] = field(default_factory=list)


def verify(storage: Storage, on_progress: Callable[[int, int], object] = lambda done, total: None) -> Verdict:
    """Check all snapshots and tags, the shards and fields that they list, and the donors that they do not."""
    layout.require_cache(storage)
    while True:  # what `gc` removes meanwhile is no damage, so that calls for another look
        numbers = set(snapshot_numbers(storage))
        try:
            verdict = _check(storage, on_progress)
        except MissingError:
            if numbers.issubset(snapshot_numbers(storage)):
                raise
        else:
            if not verdict.faults or numbers.issubset(snapshot_numbers(storage)):
                return verdict


def _check(storage: Storage, on_progress: Callable[[int, int], object]) -> Verdict:
    asides = layout.quarantine_files(storage)
    verdict = Verdict()
    tags = _check_small_files(storage, verdict)
    parts, listers, unreadable = _listed(storage, verdict, asides)
    unlisted = _unlisted(storage, parts, verdict, asides)
    parts |= unlisted
    verdict.shards = sum(isinstance(part, Shard) for part in parts.values())
    total = sum(part.size for part in parts.values())
    newest, incomplete = max(usable_numbers(storage), default=0), set[int]()
    with ThreadPoolExecutor(_THREADS) as pool:
        for (name, part), faults in zip(
            parts.items(), pool.map(partial(_faults, storage, unreadable), parts.values()), strict=True
        ):
            verdict.size += part.size
            on_progress(verdict.size, total)
            set_aside = name in listers
            if faults and name in unlisted and not (storage.exists(name) and storage.exists(unlisted[name].index)):
                continue  # another writer, or `gc`, has removed it since
            if faults and set_aside and newest not in listers[name]:
                incomplete.update(listers[name])
            elif faults:
                verdict.faults += faults
                if isinstance(part, Shard):
                    verdict.damaged_shards[name] = part
                else:
                    verdict.damaged_fields.add(name)
            elif set_aside:
                verdict.restored.append(name)
    for number in sorted(incomplete):
        verdict.incomplete.append(str(number) + "".join(f" ({tag})" for tag in tags if tags[tag] == number))
    return verdict


def _check_small_files(storage: Storage, verdict: Verdict) -> dict[str, int | None]:
    """Check the marker, the tags and that the snapshots which they name exist, and give the sound tags."""
    try:
        read_sealed(storage, layout.MARKER)
    except MissingError:
        pass
    except DamageError:
        verdict.faults.append(Fault(layout.MARKER, "its checksum differs"))
    if lost := lost_number(storage):
        verdict.faults.append(Fault(layout.snapshot_file(lost), "it is missing, and was the newest snapshot"))
        verdict.damaged_snapshots.append(lost)
    tags = {}
    for tag in tag_names(storage):
        try:
            number = tags[tag] = read_tag(storage, tag)
            if number is not None and not storage.exists(layout.snapshot_file(number)):
                verdict.faults.append(Fault(layout.tag_file(tag), f"its snapshot, {number}, is missing"))
        except (DamageError, NewerFormatError):
            verdict.faults.append(Fault(layout.tag_file(tag), "its checksum differs"))
    return tags


def _listed(storage: Storage, verdict: Verdict, asides: set[str]) -> tuple[ToCheck, dict[str, list[int]], set[str]]:
    """What snapshots list; for each file that was set aside, the snapshots that list it; and unreadable manifests."""
    parts: ToCheck = {}
    listers, unreadable = defaultdict(list), set()
    for number in usable_numbers(storage):
        verdict.snapshots += 1
        cache = None
        try:
            cache = Cache(storage, number)
            if layout.quarantine_file(cache.snapshot.skipped.name) not in asides:
                for _ in cache.skipped():  # reading it checks it
                    pass
        except DamagedFileError as error:
            verdict.faults.append(Fault(layout.snapshot_file(number), error.cause))
            (verdict.damaged_snapshots if cache is None else verdict.damaged_skip_lists).append(number)
        except NewerFormatError as error:
            # A later release's snapshot looks the same as one with a damaged version, and must not be set aside.
            verdict.faults.append(Fault(layout.snapshot_file(number), str(error)))
        if cache is None:
            continue
        if cache.snapshot.fields and not cache.has_valid_manifest():  # even if its checksum is right
            unreadable.add(cache.snapshot.fields.name)
        own: ToCheck = {file.name: file for file in cache.files()}
        for column in (None, *cache.column_tables):
            shards = {shard.tar: shard for shard in cache.shards_of(column)}
            own |= shards
            verdict.recipes |= dict.fromkeys(shards, (column or cache.snapshot).recipe_id)
        parts |= own
        for name in own:
            if layout.quarantine_file(name) in asides:
                listers[name].append(number)
    return parts, dict(listers), unreadable


def _unlisted(storage: Storage, listed: ToCheck, verdict: Verdict, asides: set[str]) -> dict[str, Shard]:
    """Find the other shards that have an index. An index alone, as the loser of a race may leave, serves nobody."""
    shards = {}
    for folder in layout.SHARD_FOLDERS if storage.listable else ():
        names = {entry.name for entry in storage.entries(folder)}
        for match in filter(None, map(layout.SHARD.fullmatch, sorted(names))):
            tar = f"{match['folder']}/{match['unique']}.tar"
            is_complete = match["kind"] == "idx" and not match["staged"] and tar in names
            if not is_complete or tar in listed or layout.quarantine_file(tar) in asides:
                continue
            try:
                shards[tar] = read_header(storage, match["folder"], match["unique"])[0]
            except MissingError:  # a running encode has packed it
                continue
            except DamageError:
                verdict.faults.append(Fault(match.string, "its header is damaged"))
                verdict.damaged_shards[tar] = None
    return shards


def _faults(storage: Storage, unreadable: set[str], part: Shard | CheckedFile) -> list[Fault]:
    if isinstance(part, Shard):
        return _shard_faults(storage, part)
    if is_whole(storage, part.name, bytes.fromhex(part.hash)):
        return [Fault(part.name, "it is not a manifest of these shards' fields")] if part.name in unreadable else []
    return [Fault(part.name, "its checksum differs" if storage.exists(part.name) else "it is missing")]


def _shard_faults(storage: Storage, shard: Shard) -> list[Fault]:
    rows, sound = salvage_rows(storage, shard)
    faults = [Fault(shard.index, f"row {row} is damaged") for row in np.flatnonzero(~sound).tolist()]
    if cause := _index_fault(storage, shard):
        faults.append(Fault(shard.index, cause))
    if not storage.exists(shard.tar):
        return [*faults, Fault(shard.tar, f"it is missing, with its {shard.count:,} samples")]
    if not is_whole(storage, shard.tar, shard.hash):
        rows = rows[sound]
        found = [_sample_fault(storage, shard, rows[position]) for position in find_damaged(storage, shard, rows)]
        faults += found or [Fault(shard.tar, "bytes outside its samples differ")]
    return faults


def _index_fault(storage: Storage, shard: Shard) -> str | None:
    try:
        if read_header(storage, shard.folder, shard.name)[0] != shard:
            return "it describes another tar"
    except MissingError:
        return "it is missing"
    except DamageError:
        return "its header is damaged"
    return None if has_size(storage, shard.index, shard.index_size) else "its length is wrong"


def _sample_fault(storage: Storage, shard: Shard, row: np.ndarray) -> Fault:
    description = None
    with suppress(LatentCacheError):
        description = parse_description(read_unchecked_json(storage, shard, row))
    path = description.path if description else None
    return Fault(shard.tar, "a sample is damaged", row["key"].tobytes().hex(), path)
