"""Keep the text of removed samples out of the scan cache."""

from dataclasses import replace

import numpy as np

from latentcache.cache.removed import Removed
from latentcache.hashing import IdLookup
from latentcache.pipeline.catalogue import Chunk, extents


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
