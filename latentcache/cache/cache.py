"""One snapshot of a cache, open for reading: its shards and columns, one sample by its key, and what it holds out."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache.cache import layout, tables
from latentcache.cache.column import CAPTION, Column
from latentcache.cache.compact import load_expanded
from latentcache.cache.fields.manifest import CheckedFile
from latentcache.cache.fields.store import Fields
from latentcache.cache.history import describe_loss, lost_number, read_tag, read_tags, usable_numbers
from latentcache.cache.index import Shard
from latentcache.cache.layout import explaining_removal
from latentcache.cache.reader import read_rows, read_samples
from latentcache.cache.removed import Removed
from latentcache.cache.sample import Sample
from latentcache.cache.snapshot import Snapshot, Subset, read_snapshot
from latentcache.cache.tables import Skip
from latentcache.errors import DamageError, LatentCacheError, MissingError, UsageError
from latentcache.hashing import IdLookup
from latentcache.storage import Location, Storage, open_storage

if TYPE_CHECKING:
    from pyarrow import Table
    from torch import Tensor
    from webdataset import WebDataset


log = logging.getLogger(__name__)

_MOST_SHARDS_TO_SIZE = 20_000


class Cache:
    """One snapshot of a cache: the newest, or the one with this number or tag. Later updates do not change it."""

    def __init__(self, location: Location | Storage, snapshot: int | str | None = None) -> None:
        self.storage = location if isinstance(location, Storage) else open_storage(location)
        number = snapshot_number(self.storage, snapshot)
        try:
            self.snapshot = read_snapshot(self.storage, number)
        except MissingError:
            layout.require_cache(self.storage)
            raise MissingError(
                f"{self.storage.root} has no snapshot {number}; gc may have removed it. "
                "`latentcache info` lists those that it has."
            ) from None
        header = self.snapshot
        with explaining_removal(self.storage, number):
            self.shards, column_tables = tables.read_shards(
                self.storage, header.shards, header.format, len(header.subsets), len(header.columns)
            )
        self.column_tables = dict(zip(header.columns, column_tables, strict=True))

    @classmethod
    def unpublished(
        cls, storage: Storage, header: Snapshot, shards: np.ndarray, column_tables: Mapping[Column, np.ndarray]
    ) -> "Cache":
        """Open shards that are written, as if a snapshot listed them."""
        cache = cls.__new__(cls)
        cache.storage, cache.snapshot, cache.shards, cache.column_tables = storage, header, shards, dict(column_tables)
        return cache

    def __len__(self) -> int:
        return int(self.shards["count"].sum(dtype=np.int64))

    def __repr__(self) -> str:
        return f"Cache({self.storage.root!r}, snapshot={self.snapshot.number})"

    def __getitem__(self, key: str | bytes) -> "FoundSample":
        """Return the sample with this key, as a batch or the table gives it."""
        location = self._locate(key)
        if location is None:
            raise UnknownKeyError(
                f"Snapshot {self.snapshot.number} of {self.storage.root} has no sample with the key {key!r:.80}. "
                'A key is 32 hexadecimal digits, from a batch\'s "keys" or the table\'s "key".'
            )
        return FoundSample(self, *location)

    def __contains__(self, key: object) -> bool:
        return self._locate(key) is not None

    __iter__ = __reversed__ = None  # or Python would ask for cache[0], cache[1] and so on

    def _locate(self, key: object) -> tuple[int, int] | None:
        return self.fields.locate(key) if isinstance(key, str | bytes) else None

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.storage, self.snapshot, self.shards)

    @cached_property
    def removed(self) -> Removed:
        with explaining_removal(self.storage, self.snapshot.number):
            return Removed.read(self.storage, self.snapshot.removed)

    def table(self, columns: Sequence[str] | None = None) -> "Table":
        """Return a row per sample, in stored order: its key, id, source, path, subset, size, caption and fields."""
        return self.fields.table(columns)

    def parquet_urls(self, field: str | None = None) -> list[str]:
        """List the parquet files of the table without its added fields, or those of one added field."""
        return self.fields.parquet_urls(field)

    @property
    def buckets(self) -> dict[str, int]:
        """The number of samples in each bucket, such as {"1216x832": 12}."""
        return tables.samples_by_bucket(self.shards)

    @property
    def has_references(self) -> bool:
        return bool((self.shards["references"] != b"").any())

    @property
    def size(self) -> int:
        """The bytes of its shards, column shards and fields."""
        tars = sum(int(table["size"].sum()) for table in (self.shards, *self.column_tables.values()))
        return tars + sum(file.size for file in self.files())

    def shard(self, position: int) -> Shard:
        return tables.shard_of(self.shards[position])

    def column_shard(self, position: int, column: Column) -> Shard | None:
        """Return what a column holds for the samples of the shard at this position, if anything."""
        return tables.column_shard_of(self.column_tables[column][position], column.folder)

    def lacking(self, column: Column) -> int:
        """Count the samples that have no value in a column."""
        return int(self.column_tables[column]["lacking"].sum(dtype=np.int64))

    def shards_of(self, column: Column | None = None) -> list[Shard]:
        """List the latents' shards, or all that a column needs."""
        if column is None:
            return list(map(tables.shard_of, self.shards))
        column_tables = (tables.column_shard_of(row, column.folder) for row in self.column_tables[column])
        return [shard for shard in (*column_tables, column.empty) if shard]

    def listed(self) -> list[Shard]:
        """List every shard and column shard that this snapshot needs, once: columns of one recipe may share them."""
        return list(dict.fromkeys(shard for column in (None, *self.column_tables) for shard in self.shards_of(column)))

    def files(self) -> list[CheckedFile]:
        """List the files of its fields and its removals. A damaged manifest hides those that it lists."""
        removed = [self.snapshot.removed] if self.snapshot.removed else []
        if self.snapshot.fields and not self.has_valid_manifest():
            return [self.snapshot.fields, *removed]
        return self.fields.files() + removed

    def file_names(self) -> set[str]:
        """Return the name of every file that this snapshot needs, from its header to its tars."""
        snapshot = self.snapshot
        names = {layout.snapshot_file(snapshot.number), *(table.name for table in snapshot.tables)}
        names.update(file.name for file in self.files())
        for shard in self.listed():
            names.update((shard.tar, shard.index))
        return names

    def has_valid_manifest(self) -> bool:
        try:
            self.fields.files()
        except DamageError:
            return False
        return True

    def samples(self) -> Iterator[Sample]:
        """Yield every sample, checked, in stored order."""
        with explaining_removal(self.storage, self.snapshot.number):
            for row in self.shards:
                yield from read_samples(self.storage, tables.shard_of(row))

    def skipped(self) -> Iterator[Skip]:
        """Yield the inputs that are not samples, with their reasons."""
        with explaining_removal(self.storage, self.snapshot.number):
            yield from tables.read_skipped(self.storage, self.snapshot.skipped)

    def shard_urls(
        self, bucket: str | None = None, subset: str | None = None, *, validation: bool = False
    ) -> list[str]:
        """List the tars of this snapshot, or those of one bucket ("1216x832") or one subset.

        Held-out samples are left out, unless `subset` names them. `validation=True` gives only those.
        """
        chosen = [_is_chosen(each, subset, bool(validation)) for each in self.snapshot.subsets]
        return [
            _without_scheme(self.storage.url(tables.shard_of(row).tar))
            for row in self.shards
            if chosen[row["subset"]] and bucket in (None, tables.bucket_of(row).name)
        ]

    def webdataset(
        self, bucket: str | None = None, subset: str | None = None, *, validation: bool = False, **options: object
    ) -> "WebDataset":
        """Return a `webdataset.WebDataset` over these shards, with members decoded and "latents" normalised."""
        from latentcache.cache.webdataset import stock_pipeline

        urls = self.shard_urls(bucket, subset, validation=validation)
        if not urls:
            raise LatentCacheError(
                f"No shard has bucket={bucket!r}, subset={subset!r} and validation={validation}. "
                "See `latentcache info`."
            )
        return stock_pipeline(self.storage, self.snapshot, urls, options)


def snapshot_number(storage: Storage, snapshot: int | str | None) -> int:
    """Return the number that a tag stands for, the number that is given, or else the newest usable one."""
    if isinstance(snapshot, str) and not snapshot.isdecimal():
        number = read_tag(storage, snapshot)
        if number is None:
            layout.require_cache(storage)
            raise MissingError(f"{storage.root} has no tag {snapshot!r}. `latentcache info` lists its tags.")
        return number
    if snapshot is not None:
        return int(snapshot)
    lost, numbers = lost_number(storage), usable_numbers(storage)
    if lost and not numbers:
        raise MissingError(describe_loss(storage, lost))
    if lost:
        log.warning("%s Until then, the older snapshot %d is read.", describe_loss(storage, lost), numbers[-1])
    if not numbers:
        layout.require_cache(storage)
        raise MissingError(f"{storage.root} has no finished snapshot. Run `latentcache encode` to finish it.")
    return numbers[-1]


def _is_chosen(subset: Subset, name: str | None, validation: bool) -> bool:
    if name is None:
        return subset.validation == validation
    if validation:
        return subset.validation and not subset.full_names.isdisjoint([name, f"{name}/validation"])
    return name in subset.full_names


def _without_scheme(url: str) -> str:
    """Respell a Windows path, whose drive letter webdataset would take for a protocol."""
    return "\\\\.\\" + url if url[1:3] == ":\\" else url


class UnknownKeyError(MissingError, KeyError):
    __str__ = Exception.__str__  # KeyError's puts quotes round the message


class FoundSample(Sample):
    """A sample as `Cache.samples` gives it, which also reads its fields and its columns when asked."""

    _cache: Cache
    _position: int
    _row: int

    def __init__(self, cache: Cache, position: int, row: int) -> None:
        vars(self).update(_cache=cache, _position=position, _row=row)  # a Sample is frozen
        super().__init__(*_members(self._read(cache.shard(position))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and _members(self) == _members(other)

    __hash__ = Sample.__hash__

    def __repr__(self) -> str:
        return f"<sample {self.key.hex()}, {self.described().path!r}>"

    def __reduce__(self) -> tuple[type, tuple[Cache, int, int]]:
        return FoundSample, (self._cache, self._position, self._row)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The sample's row of `Cache.table`."""
        fields = self._cache.fields
        with explaining_removal(self._cache.storage, self._cache.snapshot.number):
            values = fields.fetch(fields.names, np.array([self._position]), np.array([self._row]))
        return {name: values[name][0] for name in fields.names}

    def column(self, name: str, of: str = CAPTION) -> dict[str, "Tensor"]:
        """Return its tensors in a column, by name, as exact storage holds them. Empty if it has no value there."""
        from safetensors import SafetensorError

        cache = self._cache
        column = cache.snapshot.column(name, of)
        if column is None:
            labels = ", ".join(each.label for each in cache.column_tables) or "none"
            asked = repr(name) if of == CAPTION else f"{name!r} of {of!r}"
            raise UsageError(f"{cache.storage.root} has no column {asked}. Its columns: {labels}.")
        column_shard = cache.column_shard(self._position, column)
        try:
            return load_expanded(self._read(column_shard).tensors) if column_shard else {}
        except (SafetensorError, LookupError, RuntimeError):  # the last from compact parts that do not fit
            raise self.invalid(f"tensors in the column {column.label}") from None

    def _read(self, shard: Shard) -> Sample:
        storage = self._cache.storage
        with explaining_removal(storage, self._cache.snapshot.number):
            return next(read_samples(storage, shard, read_rows(storage, shard, self._row, self._row + 1)))


def _members(sample: Sample) -> tuple[bytes, ...]:
    return sample.key, sample.id, sample.tensor_ids, sample.tensors, sample.json, sample.caption


def superseded_bytes(storage: Storage) -> int:
    """Return the bytes that `gc` frees after the grace period. This reads only the newest and the tagged snapshots.

    It lists every file, so for a very large cache it returns 0, and `gc --dry-run` tells.
    """
    numbers = usable_numbers(storage)
    if len(numbers) < 2 or read_snapshot(storage, numbers[-1]).shards.rows > _MOST_SHARDS_TO_SIZE:
        return 0
    needed: set[str] = set()
    for number in {numbers[-1], *read_tags(storage).values()}.intersection(numbers):
        needed |= Cache(storage, number).file_names()
    files = (file for folder in (*layout.SHARD_FOLDERS, layout.FIELDS_FOLDER) for file in storage.entries(folder))
    return sum(
        file.size for file in files if file.name not in needed and layout.match_older_file(file.name, numbers[-1])
    )


def holds_out(cache: Cache) -> bool:
    """Tell whether a cache has any validation samples."""
    return bool(held_out_shards(cache).any())


def leaks(cache: Cache, holders: Sequence[Cache]) -> np.ndarray:
    """Return a bit for each sample, in stored order: whether it is trained on, though a holder holds its file out."""
    found = np.zeros(len(cache), bool)
    ids = [ids for holder in holders for _, ids in _file_ids(holder, held_out=True)]
    if ids:
        held_out = IdLookup(np.concatenate(ids))
        for rows, own in _file_ids(cache, held_out=False):
            found[rows] = held_out.find(own) >= 0
    return np.packbits(found, bitorder="little")


def held_out_shards(cache: Cache) -> np.ndarray:
    """Tell for each shard whether it holds validation samples."""
    return np.array([subset.validation for subset in cache.snapshot.subsets], bool)[cache.shards["subset"]]


def _file_ids(cache: Cache, held_out: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows and ids of one side's samples, by page. The fields have them even where an old index does not."""
    from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

    fields, wanted = cache.fields, held_out_shards(cache) == held_out
    for page in fields.pages if wanted.any() else ():
        chosen = np.repeat(wanted[page.shards], cache.shards["count"][page.shards].astype(np.int64))
        if chosen.any():
            yield fields.rows_of(page)[chosen], from_hex(fields.read(page, ["id"])["id"])[chosen]
