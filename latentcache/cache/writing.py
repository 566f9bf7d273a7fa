"""Writing to a cache. Every writing command is one `Commit`: it opens the cache, and ends in one snapshot or none."""

import json
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from xxhash import xxh3_128

from latentcache.cache import index, layout, tables
from latentcache.cache.cache import Cache
from latentcache.cache.column import Column, default_text
from latentcache.cache.fields.store import Fields, stranded_fields
from latentcache.cache.history import current_generation, read_tag, usable_numbers, write_tag
from latentcache.cache.index import Shard
from latentcache.cache.layout import FORMAT, MAX_BYTES, damage, read_sealed, seal
from latentcache.cache.reader import read_header, read_rows
from latentcache.cache.snapshot import Snapshot, check_columns
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.tables import Skip, TableFile
from latentcache.checks import Consent
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.redaction import redacted
from latentcache.storage import Location, Storage, open_storage
from latentcache.storage.base import disk_errors

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows


@dataclass(frozen=True, eq=False)
class FieldSources:
    """Where the fields of a change's samples come from."""

    rows: "Callable[[int], ShardRows] | None" = None  # describes the shard at a position, which is read otherwise
    earlier: Sequence[Fields] | None = None  # those whose added values follow their samples; by default, the base's
    damaged: Collection[str] = ()  # files of those to do without
    without: Collection[str] = ()  # added fields to leave behind
    renew: bool = False  # the source has been read again, so its metadata is brought up to date
    keep_absent: bool = True  # False leaves behind the added values of every sample that the change lacks


@dataclass(frozen=True, eq=False)
class Change:
    """What a command wants the next snapshot to list. Its shards are written already.

    It is all data, and the commit has the base that it was made from. So the commit alone can tell what it alters.
    """

    header: Snapshot
    shards: np.ndarray
    skips: list[Skip] | TableFile
    column_tables: Mapping[Column, np.ndarray]
    carry: FieldSources | None = None  # None if the header lists its fields already
    record: Literal["merged", "published"] | None = None  # the option that is to hold the snapshot's number


class Committed(NamedTuple):
    snapshot: int  # the number of the one that holds the change
    published: bool  # False if the base held it already


class CarriedFields(NamedTuple):
    fields: Fields
    dropped: int  # samples that lost their added values, because their pixels changed or their rename was ambiguous


class Commit:
    """One command's write to a cache, on top of `base`. Readers see nothing of it before `publish`.

    As a context manager it blames another writer, if there was one, for a file that is missing: `gc` may have
    removed the base since.
    """

    def __init__(self, storage: Storage, generation: int, base: Cache | None) -> None:
        self.storage, self.generation, self.base = storage, generation, base
        self._carried: dict[FieldSources, CarriedFields] = {}

    @classmethod
    def open(cls, storage: Storage) -> Self:
        """Begin a commit on the newest snapshot of a cache, or on a folder that may become one."""
        if not storage.listable:
            raise UsageError(f"{storage.root} cannot be written to. Give a folder or an object store as the cache.")
        if not storage.remote and os.path.isfile(storage.root):
            raise LatentCacheError(f"{storage.root} is a file, not a cache. Choose a new or empty folder.")
        layout.require_cache_or_empty(storage)
        refuse_newer_format(storage)
        # The generation comes first: should a snapshot appear in between, this run is the one that loses.
        with cls(storage, current_generation(storage), None) as commit:
            commit.base = newest(storage)
        return commit

    @classmethod
    def open_existing(cls, cache: Location | Storage | Cache) -> Self:
        """Begin a commit on the newest snapshot of a cache that must have one, even given an older open one."""
        if isinstance(cache, Cache):
            storage = cache.storage
        else:
            storage = cache if isinstance(cache, Storage) else open_storage(cache)
        layout.require_cache(storage)
        commit = cls.open(storage)
        if commit.base is None:
            commit.base = Cache(storage)  # which raises, and says why there is none
        return commit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, DamageError | MissingError):
            require_generation(self.storage, self.generation)

    @property
    def cache(self) -> Cache:
        """The base of a commit that is known to have one."""
        assert self.base is not None
        return self.base

    def amend(self, column_tables: Mapping[Column, np.ndarray] | None = None, **header: Any) -> Committed:
        """Publish the base's samples with other columns, or with these changes to the header."""
        base = self.cache
        if column_tables is None:
            column_tables = base.column_tables
        snapshot = replace(base.snapshot, **header)
        before, after = default_text(base.column_tables), default_text(column_tables)
        if (before and before.options) != (after and after.options):
            snapshot = replace(snapshot, options=snapshot.options.following(after))
        return self.publish(Change(snapshot, base.shards, base.snapshot.skipped, column_tables))

    def publish(
        self, change: Change, tag: str | None = None, consent: Consent | None = None, always: bool = False
    ) -> Committed:
        """Publish a change with its fields, unless the base holds just that, and tag the snapshot either way."""
        is_new = always or self._differs(change)
        number = self.generation + 1 if is_new else self.cache.snapshot.number
        tagged = read_tag(self.storage, tag) if tag else None
        if tagged not in (None, number):
            consent = consent or Consent((), (), force=False)
            consent.require("tag", f"The tag {tag!r} already names snapshot {tagged}. The work is kept.")
        if is_new:
            header = replace(change.header, options=_options_of(change, number))
            if change.carry:
                header = replace(header, fields=self.carry_fields(change).fields.snapshot.fields)
            publish(self.storage, self.generation, header, change.shards, change.skips, change.column_tables)
        if tag and tagged != number:
            write_tag(self.storage, tag, number)
        return Committed(number, is_new)

    def fields_of(self, change: Change) -> CarriedFields:
        """Return the fields that a change's samples will have, for a command that needs them before it publishes.

        They are written only if the change is sure to be published.
        """
        return CarriedFields(self.cache.fields, 0) if self._keeps_fields(change) else self.carry_fields(change)

    def carry_fields(self, change: Change) -> CarriedFields:
        """Write the fields of a change's samples, once."""
        from latentcache.cache.fields.writing import carry_fields  # it imports pyarrow

        carry, header = change.carry, change.header
        assert carry is not None
        if carry not in self._carried:
            earlier, damaged = carry.earlier, carry.damaged
            if earlier is None and self.base is not None:
                earlier = [self.base.fields]
            elif earlier is None:  # a repair may have found no valid snapshot to keep the added values in
                stranded = stranded_fields(self.storage, layout.quarantined_snapshots(self.storage))
                earlier, damaged = ([stranded[0]], stranded[1]) if stranded else ([], ())
            file, dropped = carry_fields(
                self.storage,
                self.generation,
                header,
                change.shards,
                earlier,
                carry.rows,
                damaged,
                carry.without,
                carry.renew,
                carry.keep_absent,
            )
            fields = Fields(self.storage, replace(header, fields=file), change.shards)
            self._carried[carry] = CarriedFields(fields, dropped)
        return self._carried[carry]

    def _differs(self, change: Change) -> bool:
        base = self.base
        # Readers warn of a lost snapshot until there is a newer one.
        if base is None or not self.storage.exists(layout.snapshot_file(self.generation)):
            return True
        old, new = base.snapshot, change.header
        stored = old.options.to_json()
        return not (
            _settings(old.vae, old.options) == _settings(new.vae, _options_of(change, old.number))
            and redacted(stored) == stored  # an earlier release may have stored a password
            and self._keeps_fields(change)
            and same_columns(change.column_tables, base.column_tables)
            and _has_skips(base, change.skips)
        )

    def _keeps_fields(self, change: Change) -> bool:
        """Tell whether a change has the base's samples, and their fields need not be written again."""
        base = self.base
        if base is None or base.snapshot.subsets != change.header.subsets:
            return False
        if not all(np.array_equal(base.shards[part], change.shards[part]) for part in ("name", "subset", "hash")):
            return False
        if change.carry is None:
            return change.header.fields == base.snapshot.fields
        return not (change.carry.renew and base.fields.are_outdated)


def same_columns(new: Mapping[Column, np.ndarray], old: Mapping[Column, np.ndarray]) -> bool:
    """Compare two snapshots' columns. Whether the same models came as files or as objects makes no difference."""

    def by_name(columns: Mapping[Column, np.ndarray]) -> dict[object, object]:
        return {(each.name, each.of): (replace(each, encoders={}), table.tobytes()) for each, table in columns.items()}

    return by_name(new) == by_name(old)


def _has_skips(cache: Cache, skips: list[Skip] | TableFile) -> bool:
    with suppress(DamageError):  # the next snapshot replaces a damaged list
        return skips == cache.snapshot.skipped or skips == list(cache.skipped())
    return False


def _options_of(change: Change, number: int) -> StoredOptions:
    """Return a change's options as the snapshot of this number would store them."""
    options = change.header.options
    if change.record is None:
        return options
    return options.updated(**{change.record: options.to_json()[change.record] | {"snapshot": number}})


def _settings(vae: object, options: StoredOptions) -> object:
    """Return a VAE and options as plain JSON. The dataset's location is a record only: moving it changes nothing."""
    return json.loads(json.dumps([vae, redacted(options.without("sources", "source_names").to_json())]))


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
        buckets=tables.samples_by_bucket(shards),
        number=generation + 1,
        created=round(time.time(), 3),
        shards=tables.write_table(storage, generation, "shards", table, len(shards)),
        skipped=skips,
    )
    create_header(storage, generation, snapshot.number, snapshot.to_bytes())
    return snapshot


def create_header(storage: Storage, generation: int, number: int, header: bytes) -> None:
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


def _overtaken(storage: Storage) -> LatentCacheError:
    return LatentCacheError(
        f"Another writer published a snapshot of {storage.root} while this one ran, so this one published nothing. "
        "The cache is whole and the work is kept: run the same command again."
    )


# Copying whole files from another cache


def copy_shard(source: Storage, destination: Storage, shard: Shard, name: str | None = None) -> Shard:
    """Copy a tar and its index, and return the copy. `name` is the copy's, if that is to differ."""
    _, recipe = read_header(source, shard.folder, shard.name)
    rows, copied = read_rows(source, shard), replace(shard, name=name or shard.name)
    copy_file(source, destination, shard.tar, shard.hash, copied.tar)
    destination.write(copied.index, index.pack_header(copied, recipe) + index.reseal(rows, copied))
    destination.delete(layout.quarantine_file(copied.tar))
    return copied


def copy_file(source: Storage, destination: Storage, name: str, expected: bytes, new_name: str = "") -> None:
    """Copy a file, unless its hash is not the expected one."""
    staged, actual = destination.staging_path(new_name or name), xxh3_128()
    try:
        with disk_errors("write", staged), staged.open("wb") as file:
            for block in source.blocks(name):
                actual.update(block)
                file.write(block)
        if actual.digest() != expected:
            raise damage(source, name, "its checksum differs")
        destination.commit(staged, new_name or name)
    finally:
        staged.unlink(missing_ok=True)


def is_there(shard: Shard, sizes: dict[str, int]) -> bool:
    """Tell from the sizes of a cache's files whether it has a shard."""
    return has_file(shard.tar, shard.size, sizes) and sizes.get(shard.index) == shard.index_size


def has_file(name: str, size: int, sizes: dict[str, int]) -> bool:
    return sizes.get(name) == size and layout.quarantine_file(name) not in sizes
