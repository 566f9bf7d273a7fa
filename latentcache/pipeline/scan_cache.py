"""Earlier scans, kept in the cache so that unchanged files are not read again. Losing them costs only time.

A file in `memo/` is a checksum and then chunks, each a line of JSON, its rows and its records. The checksum covers the
package's code too, so rows are trusted only by the code that wrote them.

Units share files, and finding one means reading them all. So in a large dataset each archive has a file of its own,
named after its id. A unit with a removed sample is not kept, since its text must go.
"""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from latentcache.arrays import run_ends, run_starts
from latentcache.cache.removed import Removed
from latentcache.cache.snapshot import MAX_REPEATS
from latentcache.cache.writing import claim
from latentcache.errors import LatentCacheError, MissingError
from latentcache.hashing import ID, IdLookup, code_id, digest
from latentcache.limits import VIDEO_SECONDS
from latentcache.pipeline.catalogue import ROWS, Catalogue, Chunk, ItemGroup, UnitList, extents
from latentcache.storage import Storage
from latentcache.threads import in_threads

_FILE = re.compile(r"memo/[0-9a-f]{32}\.scan")
_OWN_PREFIX = "memo/ffffffff"
_FILTER_FILE = f"memo/{bytes(16).hex()}.where"
_FILE_ROWS, _FILE_SECONDS = 50_000, 60  # a file is written after either
_MOST_FILE_BYTES = 1 << 30
_SPARE_FILES = 8
_MOST_ROWS_PER_LIVE = 1.9  # a dataset whose every file was touched has two


class ScanCache:
    """Scanned rows, each under the id of its unit. A changed file has a new id, so no row is ever outdated."""

    def __init__(self, storage: Storage, writable: bool, required: bool = False) -> None:
        """List the files. Unless writing is `required`, a failure to write only turns writing off."""
        self._storage, self._writable, self._required = storage, writable, required
        names = [entry.name for entry in storage.entries("memo") if _FILE.fullmatch(entry.name)]
        self._files = [name for name in names if not name.startswith(_OWN_PREFIX)]
        self._own_files = set(names).difference(self._files)
        self._apart = np.zeros(0, ID)
        self._is_apart = IdLookup(self._apart)
        self._stored_rows = 0
        self._has_unusable_file = False
        self._pending: list[bytes] = []
        self._pending_rows = 0
        self._flushed_at = time.monotonic()

    def keep_apart(self, unit_ids: np.ndarray) -> None:
        """Give each of these units a file of its own."""
        self._apart, self._is_apart = unit_ids, IdLookup(unit_ids)

    def chunks(self, unit_ids: np.ndarray) -> Iterator[Chunk]:
        """Yield what is stored of these units, and perhaps of others. A unit may come twice."""
        is_apart = self._is_apart.find(unit_ids) >= 0
        for name in filter(self._own_files.__contains__, map(_own_file, unit_ids[is_apart].tolist())):
            yield from _read(self._storage, name) or ()
        if is_apart.all():
            return
        self._stored_rows = 0
        for name in list(self._files):
            chunks = _read(self._storage, name)
            self._has_unusable_file |= chunks is None
            self._stored_rows += sum(len(chunk.rows) for chunk in chunks or ())
            yield from chunks or ()

    def add(self, chunk: Chunk, units: np.ndarray, unit_list: UnitList) -> None:
        """Keep a chunk that has just been read. `units` has the position of each row's unit in the list."""
        is_kept, is_apart = _worth_keeping(chunk.rows, units, unit_list), self._is_apart.find(chunk.rows["unit"]) >= 0
        self._append(replace(chunk, rows=chunk.rows[is_kept & ~is_apart]))
        rows, units = chunk.rows[is_kept & is_apart], units[is_kept & is_apart]
        for start, stop in zip(run_starts(units), run_ends(units), strict=True):
            own = rows[start:stop].copy()
            records = chunk.records[own["offset"][0] : own["offset"][-1] + extents(own[-1:])[0]]
            own["offset"] -= own["offset"][0]
            name = _own_file(own["unit"][0].tobytes())
            if self._writable and self._write(name, _as_bytes(replace(chunk, rows=own, records=records))):
                self._own_files.add(name)

    def flush(self) -> None:
        name = f"memo/{secrets.token_hex(16)}.scan"
        if self._pending and self._write(name, b"".join(self._pending)):
            self._files.append(name)
            self._stored_rows += self._pending_rows
        self._pending, self._pending_rows, self._flushed_at = [], 0, time.monotonic()

    def tidy(self, catalogue: Catalogue | None, rewrite: bool) -> None:
        """Delete the files of archives that have changed or gone. `catalogue` has all the units that share files.

        Keep only its rows there, once most rows are dead, or the files are many, or one is of no use.
        """
        for name in self._own_files.difference(map(_own_file, self._apart.tolist())) if self._writable else ():
            self._storage.delete(name)
        if catalogue is None:
            for name in self._files if self._writable else ():
                self._storage.delete(name)
            return
        is_shared = self._is_apart.find(catalogue.rows["unit"]) < 0
        live = np.flatnonzero(_worth_keeping(catalogue.rows, catalogue.units, catalogue.unit_list) & is_shared)
        has_many_files = len(self._files) > _SPARE_FILES + 2 * len(live) // _FILE_ROWS
        is_mostly_dead = self._stored_rows > _MOST_ROWS_PER_LIVE * len(live)
        if not self._writable or not (rewrite or has_many_files or is_mostly_dead or self._has_unusable_file):
            return
        old_files, self._files = self._files, []
        units = catalogue.units[live]
        file_starts = np.unique(np.searchsorted(units, units[::_FILE_ROWS]))  # moved back to where their units begin
        for items in np.split(live, file_starts[1:]):
            self._append(catalogue.chunk(items))
        self.flush()
        if self._writable:
            for name in old_files:
                self._storage.delete(name)

    def filter_result(self, key: bytes, count: int) -> np.ndarray | None:
        """Return the `count` bits that `keep_filter_result` was last given, if they had this key."""
        try:
            data = self._storage.read(_FILTER_FILE, 0, ID.itemsize + (count + 7) // 8)
        except MissingError:
            return None
        checksum, bits = data[: ID.itemsize], data[ID.itemsize :]
        if checksum != digest(key + bits):
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).astype(bool)

    def keep_filter_result(self, key: bytes, left_out: np.ndarray) -> None:
        """Store which rows --where left out, instead of any earlier result."""
        bits = np.packbits(left_out).tobytes()
        if self._writable:
            with suppress(LatentCacheError):  # a read-only cache does without
                claim(self._storage)
                self._storage.write(_FILTER_FILE, digest(key + bits) + bits)

    def _append(self, chunk: Chunk) -> None:
        if not self._writable or not len(chunk.rows):
            return
        self._pending.append(_as_bytes(chunk))
        self._pending_rows += len(chunk.rows)
        if self._pending_rows >= _FILE_ROWS or time.monotonic() > self._flushed_at + _FILE_SECONDS:
            self.flush()

    def _write(self, name: str, data: bytes) -> bool:
        """Write a file, and tell whether that worked."""
        try:
            claim(self._storage)
            self._storage.write(name, _checksum(data) + data)
        except LatentCacheError:
            if self._required:
                raise
            self._writable = False
        return self._writable


def mentions_removed(chunk: Chunk, removed: Removed) -> np.ndarray:
    """Tell which rows belong to a unit that has a removed sample. The scan cache keeps only whole units."""
    rows = chunk.rows
    if not (len(removed) and len(rows)):
        return np.zeros(len(rows), bool)
    return IdLookup(rows["unit"][removed.touches(rows["name"], rows["content"])]).find(rows["unit"]) >= 0


def only(chunk: Chunk, chosen: np.ndarray) -> Chunk:
    """Return some rows of a chunk, without the records of the others."""
    if chosen.all():
        return chunk
    rows = chunk.rows[chosen]
    lengths = extents(rows)
    records = b"".join(
        chunk.records[at : at + n] for at, n in zip(rows["offset"].tolist(), lengths.tolist(), strict=True)
    )
    rows["offset"] = np.cumsum(lengths) - lengths
    return replace(chunk, rows=rows, records=records)


def purge(storage: Storage, removed: Removed) -> None:
    """Write the files that mention a removed sample again without its unit. Delete those that other code wrote."""

    def purge_file(name: str) -> None:
        chunks = _read(storage, name) or []
        kept = [only(chunk, ~mentions_removed(chunk, removed)) for chunk in chunks]
        if not any(len(chunk.rows) for chunk in kept):
            storage.delete(name)
        elif any(ours is not stored for ours, stored in zip(kept, chunks, strict=True)):
            data = b"".join(_as_bytes(chunk) for chunk in kept if len(chunk.rows))
            storage.write(name, _checksum(data) + data)

    list(in_threads(purge_file, (entry.name for entry in storage.entries("memo") if _FILE.fullmatch(entry.name))))


def _read(storage: Storage, name: str) -> list[Chunk] | None:
    try:
        return list(_parse(storage.read(name, 0, _MOST_FILE_BYTES)))
    except (MissingError, ValueError, TypeError, RecursionError):
        return None


def _own_file(unit_id: bytes) -> str:
    return f"{_OWN_PREFIX}{unit_id[:12].hex()}.scan"


def _as_bytes(chunk: Chunk) -> bytes:
    head = json.dumps([len(chunk.rows), len(chunk.records), chunk.groups, chunk.warnings])
    return b"".join([head.encode(), b"\n", chunk.rows.tobytes(), chunk.records])


def _worth_keeping(rows: np.ndarray, units: np.ndarray, unit_list: UnitList) -> np.ndarray:
    """Tell which rows to store. A unit with no usable item is read in every run, as its fault may pass."""
    return unit_list.has_fingerprint[units] & np.isin(units, units[rows["ok"]])


def _checksum(data: bytes | memoryview) -> bytes:
    return digest(code_id() + digest(data))


def _parse(data: bytes) -> Iterator[Chunk]:
    """Yield a file's chunks. Anyone may have written it, so every number is checked."""
    start = ID.itemsize
    if _checksum(memoryview(data)[start:]) != data[:start]:
        raise ValueError("checksum")
    while start < len(data):
        head_end = data.index(b"\n", start)
        count, record_bytes, stored_groups, warnings = json.loads(data[start:head_end])
        if min(count, record_bytes) < 1:
            raise ValueError("empty")
        rows = np.frombuffer(data, ROWS, count, head_end + 1).copy()
        records_start = head_end + 1 + rows.nbytes
        start = records_start + record_bytes
        records = data[records_start:start]
        groups = [
            ItemGroup(str(name), min(max(1, int(repeats)), MAX_REPEATS), bool(validation))
            for name, repeats, validation in stored_groups
        ]
        is_valid = (rows["offset"] < record_bytes) & (rows["offset"] + extents(rows) <= len(records))
        is_valid &= (rows["duration"] >= 0) & (rows["duration"] <= VIDEO_SECONDS)
        is_valid &= (rows["group"] < len(groups)) & (rows["warning"] < len(warnings))
        if not is_valid.all():
            raise ValueError("out of range")
        yield Chunk(rows, records, groups, list(map(str, warnings)))
