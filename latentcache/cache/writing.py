"""Writing to a cache. Every writing command is one `Commit`: it opens the cache, and publishes snapshots."""

import json
import logging
import os
import random
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeVar

import numpy as np
from xxhash import xxh3_128

from latentcache.cache import index, layout, tables
from latentcache.cache.amending import (
    ColumnTables,
    OverlapError,
    rebased_columns,
    require_separate_fields,
    same_columns,
)
from latentcache.cache.cache import Cache
from latentcache.cache.column import Column, default_text
from latentcache.cache.fields.manifest import CheckedFile, FieldsFile
from latentcache.cache.fields.store import Fields, stranded_fields
from latentcache.cache.history import current_generation, read_tag, usable_numbers, write_tag
from latentcache.cache.index import Shard
from latentcache.cache.layout import FORMAT, MAX_BYTES, damage, read_sealed, seal
from latentcache.cache.leases import Lease, running_writers
from latentcache.cache.reader import read_header, read_rows
from latentcache.cache.snapshot import Snapshot, check_columns
from latentcache.cache.stored_options import StoredOptions
from latentcache.cache.tables import Skip, TableFile
from latentcache.checks import Consent
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.phrases import counted
from latentcache.redaction import redacted
from latentcache.storage import Location, Storage, open_storage
from latentcache.storage.base import disk_errors

if TYPE_CHECKING:
    from latentcache.cache.fields.writing import ShardRows

log = logging.getLogger(__name__)

T = TypeVar("T")

_ATTEMPTS = 1000  # each that fails is another writer's success
_MOST_PAUSE_SECONDS = 60


class OvertakenError(LatentCacheError):
    """Another writer has published since a change was made from its base."""


@dataclass(frozen=True, eq=False)
class FieldSources:
    """Where the fields of a change's samples come from."""

    rows: "Callable[[int], ShardRows] | None" = None  # describes the shard at a position, which is read otherwise
    earlier: Sequence[Fields] | None = None  # those whose added values follow their samples; by default, the base's
    damaged: Collection[str] = ()  # files of those to do without
    without: Collection[str] = ()  # added fields to leave behind
    renew: bool = False  # the source has been read again, so its metadata is brought up to date
    keep_absent: bool = True  # False leaves behind the added values of every sample that the change lacks
    new_pictures: bool = False  # none of its new samples is another resolution or clip of a picture that stays


@dataclass(frozen=True, eq=False)
class Change:
    """What a command wants the next snapshot to list. Its shards are written already."""

    header: Snapshot
    shards: np.ndarray
    skips: list[Skip] | TableFile
    column_tables: Mapping[Column, np.ndarray]
    carry: FieldSources | None = None  # None if the header lists its fields already
    record: Literal["merged", "published"] | None = None  # the option that is to hold the snapshot's number
    edits_removed: bool = False  # the header's list of removed samples replaces the base's
    edits_normalisation: bool = False  # likewise, its normalisation replaces one that was set


class Committed(NamedTuple):
    snapshot: int  # the number of the one that holds the change
    published: bool  # False if the base held it already


class CarriedFields(NamedTuple):
    fields: Fields
    dropped: int  # samples that lost their added values, because their pixels changed or their rename was ambiguous


class Commit:
    """One command's write to a cache, on top of `base`. Readers see nothing of it before `publish`.

    With a lease it can outlast other writers: it moves on to their snapshots, and makes its change again. Without
    one, `gc` may take its files as soon as another writer publishes, so it then loses.

    As a context manager it gives up its lease, and blames another writer for a missing file if the base has gone.
    """

    def __init__(self, storage: Storage, generation: int, base: Cache | None) -> None:
        self.storage, self.base = storage, base
        self.generation = generation  # begins the name of each file that it writes
        self.progress = False  # whether to show that of writing fields
        self._last = generation  # the highest number that had been used when `base` was opened
        self.removed_at_start: CheckedFile | None = None  # the list that a command has planned by
        self._published = 0  # snapshots
        self._lease: Lease | None = None
        self._carried: dict[FieldSources, CarriedFields] = {}
        self._spare: Fields | None = None  # the last that it wrote, whose pages serve another attempt
        self._reused: list[Fields] = []
        self._unwanted: set[str] = set()  # of their fields

    @classmethod
    def open(cls, storage: Storage, leased: bool = False) -> Self:
        """Begin a commit on the newest snapshot of a cache, or on a folder that may become one."""
        if not storage.listable:
            raise UsageError(f"{storage.root} cannot be written to. Give a folder or an object store as the cache.")
        if not storage.remote and os.path.isfile(storage.root):
            raise LatentCacheError(f"{storage.root} is a file, not a cache. Choose a new or empty folder.")
        layout.require_cache_or_empty(storage)
        refuse_newer_format(storage)
        commit = cls(storage, current_generation(storage), None)
        if leased and layout.is_cache(storage):
            with suppress(LatentCacheError):  # a cache that is up to date may be read-only
                commit._lease = Lease(storage, commit.generation)
        with ExitStack() as on_failure:
            on_failure.enter_context(commit)
            if commit._lease:  # a `gc` that has missed the lease spares only this generation
                commit.generation = commit._last = current_generation(storage)
            # The number comes first: should a snapshot appear in between, this commit is overtaken.
            commit.base = newest(storage)
            commit.removed_at_start = None if commit.base is None else commit.base.snapshot.removed
            on_failure.pop_all()
        return commit

    @classmethod
    def open_existing(cls, cache: Location | Storage | Cache, leased: bool = False) -> Self:
        """Begin a commit on the newest snapshot of a cache that must have one, even given an older open one."""
        if isinstance(cache, Cache):
            storage = cache.storage
        else:
            storage = cache if isinstance(cache, Storage) else open_storage(cache)
        layout.require_cache(storage)
        if not usable_numbers(storage):
            Cache(storage)  # which raises, and says why there is none
        return cls.open(storage, leased)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._lease:
            self._lease.release()
        if isinstance(error, DamageError | MissingError) and not self.storage.exists(layout.snapshot_file(self._last)):
            require_generation(self.storage, self._last)

    @property
    def cache(self) -> Cache:
        """The base of a commit that is known to have one."""
        assert self.base is not None
        return self.base

    def claim(self) -> None:
        """Mark a new folder as a cache, and take a lease on it."""
        claim(self.storage)
        self._lease = self._lease or Lease(self.storage, self.generation)

    def advance(self) -> None:
        """Take the newest snapshot as the base."""
        last = current_generation(self.storage)
        if last != self.generation and not (self._lease and self._lease.is_held):
            raise conflict(self.storage, "this one had no lease to keep its files from gc, or was suspended too long")
        refuse_newer_format(self.storage)
        self._last, self.base, self._carried = last, newest(self.storage), {}

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which makes a change from `base` and publishes it, until no other writer comes first."""
        for losses in range(1, _ATTEMPTS):
            started = time.monotonic()
            with suppress(OvertakenError):
                return attempt()
            # Writers that finish together would otherwise all lose to one, again and again.
            time.sleep(
                random.SystemRandom().uniform(0, min((time.monotonic() - started) * (losses - 1), _MOST_PAUSE_SECONDS))
            )
            self.advance()
        return attempt()

    def is_alone(self) -> bool:
        """Tell, after publishing, whether no other writer can have listed one of this generation's spare shards."""
        own = self._lease and self._lease.name
        has_company = any(name != own for name, _ in running_writers(self.storage))
        return not has_company and current_generation(self.storage) == self.generation + self._published

    def amend(self, column_tables: ColumnTables | None = None, fields: FieldsFile | None = None) -> Committed:
        """Publish the base's samples with other columns or other added fields.

        If another writer has changed something else meanwhile, this is applied again on top. If the two changes
        overlap, it raises `OvertakenError`.
        """
        old = self.cache
        ours = old.column_tables if column_tables is None else column_tables
        edited = Fields(self.storage, replace(old.snapshot, fields=fields), old.shards) if fields else old.fields

        def attempt() -> Committed:
            base, columns, carry = self.cache, ours, None
            header = replace(base.snapshot, fields=edited.snapshot.fields) if base is old else base.snapshot
            if base is not old:
                require_separate_fields(old, base, edited, ours)
                columns = rebased_columns(old, base, ours)
                if edited.snapshot.fields != old.snapshot.fields:
                    carry, self._spare = FieldSources(earlier=[edited]), base.fields
            before, after = default_text(base.column_tables), default_text(columns)
            if (before and before.options) != (after and after.options):
                header = replace(header, options=header.options.following(after))
            committed = self.publish(Change(header, base.shards, header.skipped, columns, carry), always=bool(carry))
            _warn_of_gaps(ours, columns, base)
            return committed

        try:
            return self.retry(attempt)
        except OverlapError as error:
            raise OvertakenError(*conflict(self.storage, f"both changed {error}").args) from None

    def publish(
        self, change: Change, tag: str | None = None, consent: Consent | None = None, always: bool = False
    ) -> Committed:
        """Publish a change with its fields, unless the base holds just that, and tag the snapshot either way.

        Raise `OvertakenError` if the base is no longer the newest snapshot.
        """
        change = self._with_normalisation(self._with_removals(change))
        is_new = always or self._differs(change)
        number = self._last + 1 if is_new else self.cache.snapshot.number
        tagged = read_tag(self.storage, tag) if tag else None
        if tagged not in (None, number):
            consent = consent or Consent((), (), force=False)
            consent.require("tag", f"The tag {tag!r} already names snapshot {tagged}. The work is kept.")
        if is_new:
            require_generation(self.storage, self._last)  # which spares a loser the writing
            header = replace(change.header, options=_options_of(change, number))
            if change.carry:
                header = replace(header, fields=self.carry_fields(change).fields.snapshot.fields)
            if self._last != self.generation and not (self._lease and self._lease.is_held):
                self.advance()  # which raises
            publish(self.storage, self._last, header, change.shards, change.skips, change.column_tables)
            self._published += 1
        if tag and tagged != number:
            write_tag(self.storage, tag, number)
        return Committed(number, is_new)

    def fields_of(self, change: Change) -> CarriedFields:
        """Return the fields that a change's samples will have, for a command that needs them before it publishes.

        They are written only if the change is sure to be published.
        """
        return CarriedFields(self.cache.fields, 0) if self._keeps_fields(change) else self.carry_fields(change)

    def reuse_fields(self, caches: Iterable[Cache]) -> None:
        """Give new samples the added values that these caches have for them.

        A new cache gets all their fields. Any other gets only those that it has, so that a dropped one stays away.
        """
        others = (cache for cache in caches if cache.storage.root != self.storage.root)
        reused = [cache.fields for cache in others if cache.snapshot.fields and cache.snapshot.fields.added]
        if not reused:
            return
        from latentcache.cache.fields.following import added_schema  # it imports pyarrow

        own = [] if self.base is None else [self.base.fields]
        if own:
            self._unwanted = {name for fields in reused for name in fields.added} - own[0].added.keys()
        self._reused = [fields for fields in reused if fields.added.keys() - self._unwanted]
        added_schema(own + self._reused, self._unwanted)  # refuses types that do not fit, before the work

    def carry_fields(self, change: Change) -> CarriedFields:
        """Write the fields of a change's samples, once."""
        from latentcache.cache.fields.writing import carry_fields  # it imports pyarrow

        carry, header = change.carry, self._with_removals(change).header
        assert carry is not None
        if carry not in self._carried:
            earlier, damaged = carry.earlier, carry.damaged
            if earlier is None and self.base is not None:
                earlier = [self.base.fields]
            elif earlier is None:  # a repair may have found no valid snapshot to keep the added values in
                stranded = stranded_fields(self.storage, layout.quarantined_snapshots(self.storage))
                earlier, damaged = ([stranded[0]], stranded[1]) if stranded else ([], ())
            file, dropped, manifest = carry_fields(
                self.storage,
                self.generation,
                header,
                change.shards,
                earlier,
                carry.rows,
                damaged,
                {*carry.without, *self._unwanted},
                carry.renew,
                carry.keep_absent,
                self._spare,
                self._reused,
                self.progress,
                carry.new_pictures,
            )
            fields = self._spare = Fields(self.storage, replace(header, fields=file), change.shards, manifest)
            self._carried[carry] = CarriedFields(fields, dropped)
        return self._carried[carry]

    def _with_removals(self, change: Change) -> Change:
        """Return a change that keeps out what the base does, whichever cache its header came from."""
        if change.edits_removed:
            return change
        if self.base is None:
            return replace(change, header=replace(change.header, removed=None))
        old = self.base.snapshot
        options = change.header.options.concealed_like(old.options)
        return replace(change, header=replace(change.header, removed=old.removed, options=options))

    def _with_normalisation(self, change: Change) -> Change:
        """Return a change that keeps a normalisation that was set in the base, unless it mirrors another cache."""
        if self.base is None or change.edits_normalisation or change.record == "published":
            return change
        return replace(change, header=change.header.normalised_like(self.base.snapshot))

    def _differs(self, change: Change) -> bool:
        base = self.base
        # Readers warn of a lost snapshot until there is a newer one.
        if base is None or not self.storage.exists(layout.snapshot_file(self._last)):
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
        if change.edits_removed and change.header.removed != base.snapshot.removed:
            return False
        if not all(np.array_equal(base.shards[part], change.shards[part]) for part in ("name", "subset", "hash")):
            return False
        if change.carry is None:
            return change.header.fields == base.snapshot.fields
        return not (change.carry.renew and base.fields.are_outdated)


def _warn_of_gaps(wanted: ColumnTables, published: ColumnTables, base: Cache) -> None:
    """Warn of the samples that another writer added, and that lack a value in a column which this one made."""
    for column in wanted.keys() & published.keys():
        count = int(published[column]["lacking"].sum(dtype=np.int64) - wanted[column]["lacking"].sum(dtype=np.int64))
        if count > 0 and column not in base.column_tables:
            log.warning(
                "Another writer added %s meanwhile. Run the same command again to fill the column %s for them.",
                counted(count, "sample"),
                column.label,
            )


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
        storage.create(layout.MARKER, seal({"latest": current_generation(storage)}, version))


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
        version = json.loads(header)["format"]
        mark_latest(storage, number, version)
        while storage.exists(layout.snapshot_file(number := number + 1)):  # a quicker writer's hint is overwritten
            mark_latest(storage, number, version)


def mark_latest(storage: Storage, number: int, version: int) -> None:
    """Leave a hint for readers that cannot list. Its format keeps earlier releases from writing, and never falls."""
    with suppress(MissingError, DamageError):
        version = max(version, int(read_sealed(storage, layout.MARKER)["format"]))
    storage.write(layout.MARKER, seal({"latest": number}, version))


def require_generation(storage: Storage, generation: int) -> None:
    """Raise if another writer has published since `generation`."""
    if current_generation(storage) != generation:
        raise _overtaken(storage)


def conflict(storage: Storage, cause: str) -> LatentCacheError:
    """Return the error for a change that cannot be applied on top of another writer's."""
    return LatentCacheError(
        f"Another writer published a snapshot of {storage.root} while this one ran, and {cause}. "
        "The cache is whole and the work is kept: run the same command again."
    )


def _overtaken(storage: Storage) -> OvertakenError:
    return OvertakenError(*conflict(storage, "so this one published nothing").args)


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
