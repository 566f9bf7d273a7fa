"""Which sample is stored where in a snapshot: all that a stream needs to tell the samples that a saved state has seen.

`gc` leaves that much of every snapshot that it removes, as an outline. It has only sizes and hashes.
"""

import io
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
import numpy as np

from latentcache.cache import layout
from latentcache.cache.cache import Cache
from latentcache.cache.reader import read_rows
from latentcache.cache.snapshot import Snapshot, Subset
from latentcache.errors import DamageError, LatentCacheError, MissingError
from latentcache.hashing import ID, digest
from latentcache.normalisation import Normalisation
from latentcache.storage import Storage
from latentcache.threads import in_threads

log = logging.getLogger(__name__)

_THREADS = 16


class _OutlineHeader(msgspec.Struct):
    model: str
    recipe: dict[str, Any]
    normalisation: Normalisation
    subsets: tuple[Subset, ...]
    lineage: str
    checksums: list[str]


class Outline(Cache):
    """A snapshot that `gc` has removed. It has its subsets, its shard table and its keys."""

    def __init__(self, storage: Storage, number: int) -> None:
        name = layout.outline_file(number)
        line, _, table = _read_checked(storage, name).partition(b"\n")
        try:
            header = msgspec.json.decode(line, type=_OutlineHeader)
            self.shards = np.load(io.BytesIO(table), allow_pickle=False)
        except (msgspec.DecodeError, ValueError, EOFError):
            raise DamageError(f"{storage.url(name)} is damaged.") from None
        facts = header.model, header.recipe, header.normalisation, header.subsets
        self.snapshot = Snapshot(*facts, lineage=header.lineage, number=number)
        self.storage, self.column_tables, self.checksums = storage, {}, header.checksums

    @property
    def fields(self) -> NoReturn:
        raise MissingError(f"The fields of snapshot {self.snapshot.number} of {self.storage.root} are gone.")


def leave_outlines(
    storage: Storage, numbers: Sequence[int], going: Container[str], on_done: Callable[[], object]
) -> None:
    """Write the outlines of these snapshots, and the keys of their shards whose indexes are among the files going."""
    written: set[str] = set()
    for number in numbers:
        try:
            cache = Cache(storage, number)
            indexes = [shard.index for shard in cache.shards_of()]
            positions = [at for at, index in enumerate(indexes) if index in going and index not in written]
            written.update(indexes)
            _write_outline(cache, positions)
        except LatentCacheError as error:  # as on a full disk, which is when gc is needed most
            log.warning(
                "A stream's state from snapshot %d cannot finish its epoch after this: %s.", number, error.cause
            )
        on_done()


def _write_outline(cache: Cache, positions: list[int]) -> None:
    def write_keys(found: tuple[int, np.ndarray]) -> None:
        _write_checked(cache.storage, layout.keys_file(cache.shard(found[0]).hash), found[1].tobytes())

    list(in_threads(write_keys, _keys_by_shard(cache, np.array(positions, np.int64)), _THREADS))
    snapshot, table = cache.snapshot, io.BytesIO()
    facts = snapshot.model, snapshot.recipe, snapshot.normalisation, snapshot.subsets, snapshot.lineage
    np.save(table, cache.shards)
    header = msgspec.json.encode(_OutlineHeader(*facts, checksums_of(cache)))
    _write_checked(cache.storage, layout.outline_file(snapshot.number), header + b"\n" + table.getvalue())


def read_keys(cache: Cache, positions: np.ndarray | None = None) -> np.ndarray:
    """Return the keys of the shards at these rising positions, or of all, even if `gc` has removed them."""
    positions = np.arange(len(cache.shards)) if positions is None else positions
    found = dict(_keys_by_shard(cache, positions))
    return np.concatenate([np.zeros(0, ID), *(found[position] for position in positions.tolist())])


def _keys_by_shard(cache: Cache, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield keys from the fields, which are a tenth of the indexes' size, and from the indexes where that fails."""
    wanted = set(positions.tolist())
    if wanted and cache.snapshot.fields:
        from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

        with suppress(DamageError, MissingError):
            pages = [page for page in cache.fields.pages if not wanted.isdisjoint(page.shards)]
            for page, keys in in_threads(lambda page: (page, from_hex(cache.fields.read(page, ["key"])["key"])), pages):
                ends = np.cumsum(cache.shards["count"][page.shards], dtype=np.int64)
                for position, own in zip(page.shards, np.split(keys, ends[:-1]), strict=True):
                    if position in wanted:
                        wanted.remove(position)
                        yield position, own
    yield from in_threads(lambda position: (position, _keys_of_shard(cache, position)), wanted, _THREADS)


def _keys_of_shard(cache: Cache, position: int) -> np.ndarray:
    shard = cache.shard(position)
    try:
        return read_rows(cache.storage, shard)["key"].copy()
    except MissingError:
        return np.frombuffer(_read_checked(cache.storage, layout.keys_file(shard.hash)), ID)


def _write_checked(storage: Storage, name: str, data: bytes) -> None:
    storage.write(name, digest(data) + data)


def _read_checked(storage: Storage, name: str) -> bytes:
    data = b"".join(storage.blocks(name))
    if digest(memoryview(data)[ID.itemsize :]) != data[: ID.itemsize]:
        raise DamageError(f"{storage.url(name)} is damaged.")
    return data[ID.itemsize :]


def shards_checksum(cache: Cache, reserved: np.ndarray | None = None) -> str:
    """Hash a snapshot's shards and their repeats, leaving out its fields and columns.

    Saved states hold it, so what goes into it must never change. That includes an id of zeros for each shard.
    """
    shards = cache.shards
    roles = np.array([(subset.repeats, subset.validation) for subset in cache.snapshot.subsets], "<i8")
    reserved = np.zeros(len(shards), ID) if reserved is None else reserved
    columns = (shards["hash"], reserved, shards["subset"].astype("<i8"), roles)
    return digest(b"".join(column.tobytes() for column in columns)).hex()


def checksums_of(cache: Cache) -> list[str]:
    """List what a saved state may know a snapshot by.

    Earlier releases saved its header's checksum, and then one with the column `text`.
    """
    if isinstance(cache, Outline):
        return cache.checksums
    text = cache.snapshot.column("text")
    with_text = [shards_checksum(cache, cache.column_tables[text]["hash"])] if text else []
    return [shards_checksum(cache), cache.snapshot.checksum, *with_text]
