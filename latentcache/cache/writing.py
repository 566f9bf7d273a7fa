"""Writing to a cache: opening it, and publishing its next snapshot unless another writer was first."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from latentcache.cache import layout, tables
from latentcache.cache.cache import Cache
from latentcache.cache.column import Column
from latentcache.cache.history import current_generation, usable_numbers
from latentcache.cache.sealed import FORMAT, MAX_BYTES, read_sealed, seal
from latentcache.cache.snapshot import Snapshot, check_columns
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.tables import Skip, TableFile
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.redaction import redacted
from latentcache.storage import Location, Storage, open_storage


def open_for_writing(storage: Storage) -> tuple[int, Cache | None]:
    """Return the generation and the newest snapshot of a cache, or of a folder that may become one."""
    if not storage.listable:
        raise UsageError(f"{storage.root} cannot be written to. Give a folder or an object store as the cache.")
    if not storage.remote and os.path.isfile(storage.root):
        raise LatentCacheError(f"{storage.root} is a file, not a cache. Choose a new or empty folder.")
    layout.require_cache_or_empty(storage)
    refuse_newer_format(storage)
    # The generation comes first: should a snapshot appear in between, this run is the one that loses.
    generation = current_generation(storage)
    with explaining_lost_race(storage, generation):
        return generation, newest(storage)


def open_to_amend(cache: Location | Storage | Cache) -> tuple[int, Cache]:
    """Return the generation and the newest snapshot of a cache that must have one, even given an older open one."""
    if isinstance(cache, Cache):
        storage = cache.storage
    else:
        storage = cache if isinstance(cache, Storage) else open_storage(cache)
    layout.require_cache(storage)
    generation, found = open_for_writing(storage)
    if found is None:
        found = Cache(storage)  # which raises, and says why there is none
    return generation, found


def newest(storage: Storage) -> Cache | None:
    return Cache(storage) if usable_numbers(storage) else None


def refuse_newer_format(storage: Storage) -> None:
    """Raise if a later release wrote the marker: it may have written files whose rules we do not know."""
    with suppress(MissingError, DamageError):
        read_sealed(storage, layout.MARKER)


def claim(storage: Storage, version: int = FORMAT) -> None:
    """Mark a new or empty folder as a cache, for a snapshot of this format."""
    layout.require_cache_or_empty(storage)
    if not storage.exists(layout.MARKER):
        mark_latest(storage, current_generation(storage), version)


def publish(
    storage: Storage,
    generation: int,
    pending: Snapshot,
    shards: np.ndarray,
    skips: list[Skip] | TableFile,
    column_tables: Mapping[Column, np.ndarray],
) -> Snapshot:
    """Commit a snapshot whose files are durable, unless another writer has published since `generation`.

    `skips` may be the previous snapshot's list of them.
    """
    assert pending.kinds, "a writer says which tensors its samples have"
    try:
        check_columns(tuple(column_tables))
    except ValueError as error:
        raise LatentCacheError(f"{storage.root} cannot take these columns: {error}. `latentcache drop` one.") from None
    table = tables.shards_bytes(shards, column_tables.values())
    if len(table) > tables.MAX_TABLE_BYTES:
        raise LatentCacheError(f"{storage.root} would have too many shards to read. Raise --shard-megabytes.")
    if not isinstance(skips, TableFile):
        skips = tables.write_table(storage, generation, "skipped", tables.skipped_bytes(skips), len(skips))
    snapshot = replace(
        pending,
        options=StoredOptions(redacted(pending.options.to_json())),
        columns=tuple(column_tables),
        buckets=tables.count_by_bucket(shards["width"], shards["height"], shards["count"], shards["frames"]),
        number=generation + 1,
        created=round(time.time(), 3),
        shards=tables.write_table(storage, generation, "shards", table, len(shards)),
        skipped=skips,
    )
    commit(storage, generation, snapshot.number, snapshot.to_bytes())
    return snapshot


def amend(
    cache: Cache, generation: int, column_tables: Mapping[Column, np.ndarray] | None = None, **header: Any
) -> Snapshot:
    """Publish the same samples with other columns, or with these changes to the header."""
    if column_tables is None:
        column_tables = cache.column_tables
    pending = replace(cache.snapshot, **header)
    return publish(cache.storage, generation, pending, cache.shards, cache.snapshot.skipped, column_tables)


def commit(storage: Storage, generation: int, number: int, header: bytes) -> None:
    """Create a snapshot's header, which is the one step that makes it visible."""
    if len(header) > MAX_BYTES:
        raise LatentCacheError(f"The snapshot of {storage.root} would be too large to read. Give fewer sources.")
    require_generation(storage, generation)  # this catches a winner whose number gc has freed since
    if not storage.create(layout.snapshot_file(number), header):
        raise _overtaken(storage)
    with suppress(LatentCacheError):  # the snapshot stands without the hint
        mark_latest(storage, number, json.loads(header)["format"])


def mark_latest(storage: Storage, number: int, version: int) -> None:
    """Leave a hint for readers that cannot list. Its format keeps earlier releases from writing, and never falls."""
    with suppress(MissingError, DamageError):
        version = max(version, int(read_sealed(storage, layout.MARKER)["format"]))
    storage.write(layout.MARKER, seal({"latest": number}, version))


def require_generation(storage: Storage, generation: int) -> None:
    """Raise if another writer has published since `generation`."""
    if current_generation(storage) != generation:
        raise _overtaken(storage)


@contextmanager
def explaining_lost_race(storage: Storage, generation: int) -> Iterator[None]:
    """Blame the other writer, if there was one, for a file that is missing: `gc` may have removed the old snapshot."""
    try:
        yield
    except (DamageError, MissingError):
        require_generation(storage, generation)
        raise


def _overtaken(storage: Storage) -> LatentCacheError:
    return LatentCacheError(
        f"Another writer published a snapshot of {storage.root} while this one ran, so this one published nothing. "
        "The cache is whole and the work is kept: run the same command again."
    )
