"""Check every byte of a cache, and name what is damaged."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.storage import Storage
from latentcache.store import index, layout
from latentcache.store.cache import Cache
from latentcache.store.index import Shard
from latentcache.store.sealed import NewerFormatError, read_sealed
from latentcache.store.shard import is_whole, read_spans, split_span
from latentcache.store.snapshot import read_tag, tag_names, usable_numbers

_THREADS = 8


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
    bytes: int = 0
    faults: list[Fault] = field(default_factory=list)
    set_aside: int = 0  # files that an earlier repair has dealt with
    damaged_shards: dict[str, Shard | None] = field(default_factory=dict)  # by tar; None if nothing describes it
    damaged_snapshots: list[int] = field(default_factory=list)


def verify(storage: Storage, on_progress: Callable[[int, int], object] = lambda done, total: None) -> Verdict:
    """Check all snapshots and tags, the shards that they list, and the donors that they do not."""
    layout.require_cache(storage)
    asides = layout.asides(storage)
    verdict = Verdict(set_aside=len(asides))
    _check_small_files(storage, verdict)
    shards = _listed_shards(storage, verdict, asides)
    _add_unlisted(storage, shards, verdict, asides)
    verdict.shards, total = len(shards), sum(shard.size for shard in shards.values())
    with ThreadPoolExecutor(_THREADS) as pool:
        for shard, faults in zip(
            shards.values(), pool.map(lambda s: _faults(storage, s), shards.values()), strict=True
        ):
            verdict.bytes += shard.size
            on_progress(verdict.bytes, total)
            verdict.faults += faults
            if faults:
                verdict.damaged_shards[shard.tar] = shard
    return verdict


def _check_small_files(storage: Storage, verdict: Verdict) -> None:
    try:
        read_sealed(storage, layout.MARKER)
    except MissingError:
        pass
    except DamageError:
        verdict.faults.append(Fault(layout.MARKER, "its checksum differs"))
    for tag in tag_names(storage):
        try:
            read_tag(storage, tag)
        except (DamageError, NewerFormatError):
            verdict.faults.append(Fault(layout.tag_file(tag), "its checksum differs"))


def _listed_shards(storage: Storage, verdict: Verdict, asides: set[str]) -> dict[str, Shard]:
    shards: dict[str, Shard] = {}
    numbers = usable_numbers(storage)
    for number in numbers:
        verdict.snapshots += 1
        try:
            cache = Cache(storage, number)
            sum(1 for _ in cache.skipped())
        except (DamageError, NewerFormatError) as error:
            verdict.faults.append(Fault(layout.snapshot_file(number), str(error).split(". Run `")[0]))
            # A later release's snapshot looks the same as one with a damaged version, and must not be set aside.
            verdict.damaged_snapshots += [number] * isinstance(error, DamageError)
            continue
        # An older snapshot is known to be incomplete once a repair has replaced it.
        shards |= {s.tar: s for s in cache.listed() if number == numbers[-1] or layout.aside_file(s.tar) not in asides}
    return shards


def _add_unlisted(storage: Storage, shards: dict[str, Shard], verdict: Verdict, asides: set[str]) -> None:
    for folder in ("shards", layout.TEXT_FOLDER) if storage.listable else ():
        for match in filter(None, (layout.SHARD.fullmatch(entry.name) for entry in storage.entries(folder))):
            tar = f"{match['folder']}/{match['unique']}.tar"
            if match["kind"] != "idx" or match["staged"] or tar in shards or layout.aside_file(tar) in asides:
                continue
            try:
                shards[tar] = index.read_header(storage, match["folder"], match["unique"])[0]
            except MissingError:  # a running encode has packed it
                continue
            except DamageError:
                verdict.faults.append(Fault(match.string, "its header is damaged"))
                verdict.damaged_shards[tar] = None


def _faults(storage: Storage, shard: Shard) -> list[Fault]:
    rows, sound = index.salvage_rows(storage, shard)
    faults = [Fault(shard.index, f"row {row} is damaged") for row in np.flatnonzero(~sound).tolist()]
    if cause := _index_fault(storage, shard):
        faults.append(Fault(shard.index, cause))
    if not storage.exists(shard.tar):
        return [*faults, Fault(shard.tar, f"it is missing, with its {shard.count:,} samples")]
    if not is_whole(storage, shard.tar, shard.hash):
        spans = zip(rows[sound], read_spans(storage, shard, rows[sound]), strict=True)
        found = [_sample_fault(storage, shard, row) for row, span in spans if span is None]
        faults += found or [Fault(shard.tar, "bytes outside its samples differ")]
    return faults


def _index_fault(storage: Storage, shard: Shard) -> str | None:
    try:
        if index.read_header(storage, shard.folder, shard.name)[0] != shard:
            return "it describes another tar"
    except MissingError:
        return "it is missing"
    except DamageError:
        return "its header is damaged"
    end = shard.row_range(0, shard.count)[1]
    return None if len(storage.read(shard.index, end - 1, end + 1)) == 1 else "its length is wrong"


def _sample_fault(storage: Storage, shard: Shard, row: np.void) -> Fault:
    path = None
    with suppress(LatentCacheError, ValueError, LookupError, TypeError, RecursionError):
        span = storage.read(shard.tar, int(row["offset"]), int(row["offset"] + row["length"]))
        path = str(json.loads(split_span(row, memoryview(span)).json)["path"])
    return Fault(shard.tar, "a sample is damaged", row["key"].tobytes().hex(), path)
