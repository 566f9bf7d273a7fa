"""A snapshot's tables: its shards, and the inputs that it left out."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from latentcache.cache import index, layout
from latentcache.cache.damage import damage
from latentcache.cache.index import Shard
from latentcache.cache.reader import is_whole
from latentcache.cache.shard import BLOCK
from latentcache.errors import MissingError
from latentcache.hashing import ID, digest
from latentcache.storage import Storage

MAX_TABLE_BYTES = 512 << 20  # five million shards
MAX_SIDE = 65_536
LOST = "its stored copy was damaged; encode again to restore it"  # the reason that a repair gives
_MAX_HEADER_BYTES = 64 << 10
_LEAST_SAMPLE_BYTES = 5 * BLOCK  # three tar headers, the tensors and the JSON
_MAX_LINE_BYTES = 1 << 20

SHARDS = np.dtype(
    [
        ("name", "V16"),
        ("subset", "<u4"),
        ("width", "<u4"),
        ("height", "<u4"),
        ("count", "<u4"),
        ("tensor_count", "<u4"),
        ("size", "<u8"),
        ("hash", "V16"),
        ("text_name", "V16"),
        ("text_size", "<u8"),  # 0 without a companion
        ("text_hash", "V16"),
    ]
)


@dataclass(frozen=True)
class Skip:
    """An input that is not a sample, and why."""

    path: str
    reason: str
    content: str | None = None  # the hash of bytes that failed to decode, so that they are not tried again


@dataclass(frozen=True)
class TableFile:
    name: str
    rows: int
    hash: str


def shard_row(shard: Shard, subset: int, companion: Shard | None = None) -> tuple[bytes | int, ...]:
    """A row of the shard table."""
    width, height = map(int, shard.folder.removeprefix("shards/").split("x"))
    text = (bytes.fromhex(companion.name), companion.size, companion.hash) if companion else (b"", 0, b"")
    name = bytes.fromhex(shard.name)
    return (name, subset, width, height, shard.count, shard.tensor_count, shard.size, shard.hash, *text)


def shard_of(row: np.void) -> Shard:
    name, _, width, height, count, tensor_count, size, tar_hash, *_ = cast(tuple, row.item())
    return Shard(layout.bucket_folder(width, height), name.hex(), count, tensor_count, size, tar_hash)


def companion_of(row: np.void) -> Shard | None:
    name, size, tar_hash = row["text_name"].tobytes(), int(row["text_size"]), row["text_hash"].tobytes()
    return Shard(layout.TEXT_FOLDER, name.hex(), int(row["count"]), 1, size, tar_hash) if size else None


def shards_bytes(table: np.ndarray) -> bytes:
    columns = {name: np.ascontiguousarray(table[name]) for name in SHARDS.names or ()}
    for name, column in columns.items():
        if column.dtype == ID:  # safetensors has no such type
            columns[name] = column.view(np.uint8).reshape(-1, ID.itemsize)
    return save(columns)


def skipped_bytes(skips: Iterable[Skip]) -> bytes:
    return "".join(json.dumps([skip.path, skip.reason, skip.content]) + "\n" for skip in skips).encode()


def write_table(storage: Storage, generation: int, kind: str, data: bytes, rows: int) -> TableFile:
    file = TableFile(f"tables/{layout.unique_name(generation)}.{kind}", rows, digest(data).hex())
    storage.write(file.name, data)
    return file


def read_shards(storage: Storage, file: TableFile, subset_count: int) -> np.ndarray:
    try:
        data = storage.read(file.name, 0, min(file.rows * SHARDS.itemsize + _MAX_HEADER_BYTES, MAX_TABLE_BYTES))
    except MissingError:
        raise damage(storage, file.name, "it is missing") from None
    if digest(data).hex() != file.hash:
        raise damage(storage, file.name, "its checksum differs")
    try:
        columns = load(data)
        table = np.zeros(len(columns["count"]), SHARDS)
        for name in SHARDS.names or ():
            table[name] = columns[name].view(SHARDS[name]).reshape(file.rows)
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise damage(storage, file.name, "it is not a shard table") from None
    if not _in_range(table, subset_count):
        raise damage(storage, file.name, "its values are out of range")
    return table


def read_skipped(storage: Storage, file: TableFile) -> Iterator[Skip]:
    if not is_whole(storage, file.name, bytes.fromhex(file.hash)):
        raise damage(storage, file.name, "it is missing, or its checksum differs")
    rest = b""
    for block in storage.blocks(file.name):
        *lines, rest = (rest + block).split(b"\n")
        try:
            if len(rest) > _MAX_LINE_BYTES:
                raise ValueError
            yield from (Skip(str(path), str(reason), content) for path, reason, content in map(json.loads, lines))
        except (ValueError, TypeError, RecursionError):
            raise damage(storage, file.name, "it is not a skip list") from None


def _in_range(table: np.ndarray, subset_count: int) -> bool:
    limits = {"width": MAX_SIDE, "height": MAX_SIDE, "count": index.MAX_SAMPLES, "tensor_count": index.MAX_TENSORS}
    return bool(
        all(((table[name] > 0) & (table[name] <= limit)).all() for name, limit in limits.items())
        and (table["subset"] < subset_count).all()
        and (table["size"] >= table["count"].astype(np.uint64) * _LEAST_SAMPLE_BYTES).all()
    )
