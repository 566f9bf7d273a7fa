"""Which sample of an earlier cache a sample is: by key and id, else by path and id, else by id."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from latentcache.cache.fields.base import from_hex
from latentcache.cache.fields.parquet import parsing
from latentcache.cache.fields.store import Fields
from latentcache.hashing import ID, NO_ID, IdLookup, digest

UNKNOWN = -1
BY_KEY, BY_PATH, BY_ID, UNMATCHED = range(4)  # from the surest sign to none
IDENTITY_COLUMNS = ("key", "id", "path")
_IDENTITY = np.dtype([("key", ID), ("id", ID), ("path", ID)])  # the path as a hash


class Origins(NamedTuple):
    """For each of some samples."""

    rows: np.ndarray  # in the earlier cache's stored order, or UNKNOWN
    signs: np.ndarray
    replaced: np.ndarray  # the row that had its key, or UNKNOWN


def identities(tables: Iterable[pa.Table]) -> np.ndarray:
    parts = [np.zeros(0, _IDENTITY)]
    for table in filter(len, tables):
        part = np.empty(len(table), _IDENTITY)
        part["key"], part["id"] = from_hex(table["key"]), from_hex(table["id"])
        part["path"] = np.frombuffer(b"".join(map(digest, table["path"].cast(pa.binary()).to_pylist())), ID)
        parts.append(part)
    return np.concatenate(parts)


def find_origins(samples: np.ndarray, earlier: Fields, staying: np.ndarray | None, damaged: Collection[str]) -> Origins:
    """`staying` marks the earlier rows whose shards live on."""
    keys, ids = IdLookup(samples["key"]), IdLookup(samples["id"])
    rows, candidates = [np.zeros(0, np.int64)], [np.zeros(0, _IDENTITY)]
    for page in earlier.pages:
        if page.base.parquet.file.name not in damaged:
            table = earlier.read(page, IDENTITY_COLUMNS)
            with parsing(earlier.home, page.base.parquet.file):
                related = (keys.find(from_hex(table["key"])) >= 0) | (ids.find(from_hex(table["id"])) >= 0)
                candidates.append(identities([table.filter(related)]))
            rows.append(earlier.rows_of(page)[related])
    old, old_rows = np.concatenate(candidates), np.concatenate(rows)
    # Of several copies of one image, a renamed one is that whose key has gone.
    lives_on = (keys.find(old["key"]) >= 0) | (staying[old_rows] if staying is not None else False)
    order = np.lexsort((old_rows, lives_on))
    old, old_rows = old[order], np.append(old_rows[order], UNKNOWN)  # which a lookup's -1 then gives

    by_id = np.where(samples["id"] == NO_ID, -1, IdLookup(old["id"]).find(samples["id"]))
    found = [IdLookup(_with_id(old, name)).find(_with_id(samples, name)) for name in ("key", "path")] + [by_id]
    matched = [each >= 0 for each in found]
    signs = np.select(matched, [BY_KEY, BY_PATH, BY_ID], UNMATCHED)
    return Origins(old_rows[np.select(matched, found, -1)], signs, old_rows[IdLookup(old["key"]).find(samples["key"])])


def _with_id(samples: np.ndarray, name: str) -> np.ndarray:
    """Both are hashes, so their exclusive or stands for the pair."""
    first, second = (np.ascontiguousarray(samples[each]).view(np.uint64) for each in (name, "id"))
    return (first ^ second).view(ID)
