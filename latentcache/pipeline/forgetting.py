"""Keep the text of removed samples out of the scan cache."""

import json
from dataclasses import replace

import numpy as np

from latentcache.cache.removed import Removed
from latentcache.errors import MissingError
from latentcache.hashing import IdLookup
from latentcache.pipeline import scan_cache
from latentcache.pipeline.catalogue import Chunk, extents
from latentcache.storage import Storage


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


def purge_scan_cache(storage: Storage, removed: Removed) -> None:
    """Write the files that mention a removed sample again without its unit. Delete those that other code wrote."""
    for name in [entry.name for entry in storage.entries("memo") if scan_cache._FILE.fullmatch(entry.name)]:
        try:
            chunks = list(scan_cache._parse(storage.read(name, 0, scan_cache._MOST_FILE_BYTES)))
        except (MissingError, ValueError, TypeError, RecursionError):
            chunks = []
        kept = [only(chunk, ~mentions_removed(chunk, removed)) for chunk in chunks]
        if not any(len(chunk.rows) for chunk in kept):
            storage.delete(name)
        elif any(ours is not stored for ours, stored in zip(kept, chunks, strict=True)):
            data = b"".join(_as_bytes(chunk) for chunk in kept if len(chunk.rows))
            storage.write(name, scan_cache._checksum(data) + data)


def _as_bytes(chunk: Chunk) -> bytes:
    head = json.dumps([len(chunk.rows), len(chunk.records), chunk.groups, chunk.warnings])
    return b"".join([head.encode(), b"\n", chunk.rows.tobytes(), chunk.records])
