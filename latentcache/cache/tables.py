"""A snapshot's tables: its shards, and the inputs that it left out."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from latentcache.arrays import subdivided
from latentcache.cache import index, layout, legacy
from latentcache.cache.index import Shard
from latentcache.cache.layout import FORMAT, damage
from latentcache.cache.reader import is_whole
from latentcache.cache.sample import MAX_REFERENCES
from latentcache.cache.shard import MIN_SAMPLE_BYTES
from latentcache.errors import LatentCacheError, MissingError
from latentcache.hashing import digest
from latentcache.sizes import Bucket, parse_references, references_name
from latentcache.storage import Storage

MAX_TABLE_BYTES = 4 << 30  # 38 million shards with one column
MAX_SIDE = MAX_FRAMES = 65_536
_MAX_HEADER_BYTES = 64 << 10
_MAX_ROW_BYTES = 100  # of a shard without its columns, in any format
_MAX_LINE_BYTES = 1 << 20
_REFERENCE_SIZES = re.compile(rb"(?:\+[1-9]\d{0,4}x[1-9]\d{0,4}){0,%d}" % MAX_REFERENCES)
_MAX_REFERENCES_BYTES = MAX_REFERENCES * len("+65536x65536")

SHARDS = np.dtype(
    [
        ("name", "V16"),
        ("subset", "<u4"),
        ("width", "<u4"),
        ("height", "<u4"),
        ("frames", "<u4"),
        ("count", "<u4"),
        ("tensor_count", "<u4"),
        ("size", "<u8"),
        ("hash", "V16"),
        ("version", "<u2"),  # of its index
        ("variants", "<u2"),  # in a row of its index
        ("references", "S1"),  # what they add to its bucket's name. `shard_table` makes this as wide as it must be
    ]
)
BUCKET_FIELDS = list(Bucket._fields)
_STORED_OF_SHARDS = [name for name in SHARDS.names or () if name != "references"]
COLUMN_SHARDS = np.dtype(
    [
        ("name", "V16"),
        ("count", "<u4"),  # not stored: it is its shard's
        ("tensor_count", "<u4"),
        ("size", "<u8"),  # 0 where a shard has no column shard
        ("hash", "V16"),
        ("version", "<u2"),
        ("lacking", "<u4"),  # samples that are owed a value. One with nothing to embed is not
    ]
)
_STORED_OF_COLUMNS = [name for name in COLUMN_SHARDS.names or () if name != "count"]


@dataclass(frozen=True)
class Skip:
    """An input that is not a sample, and why."""

    path: str
    reason: str
    content: str | None = None  # the hash of bytes that failed to decode, so that they are not tried again
    lost: bool = False  # a repair took its sample out, so old files may hold the only copy


@dataclass(frozen=True)
class TableFile:
    """A table, as a snapshot's header lists it."""

    name: str
    rows: int
    hash: str


def shard_row(shard: Shard, subset: int, bucket: Sequence[Any]) -> tuple[bytes | int, ...]:
    """Return a row for `shard_table`. `bucket` is a `Bucket`, or its first fields."""
    width, height, frames, references = Bucket(*bucket)
    facts = shard.count, shard.tensor_count, shard.size, shard.hash, shard.version, shard.variants
    return (bytes.fromhex(shard.name), subset, width, height, frames, *facts, references_name(references).encode())


def shard_table(rows: Sequence[tuple[Any, ...]]) -> np.ndarray:
    """Return the table of these rows. Tables of different widths can be concatenated."""
    return np.array(rows, _shards_dtype(max((len(row[-1]) for row in rows), default=0)))


def _shards_dtype(references_bytes: int) -> np.dtype:
    return np.dtype([*SHARDS.descr[:-1], ("references", f"S{max(references_bytes, 1)}")])


def bucket_of(row: np.void) -> Bucket:
    return Bucket(int(row["width"]), int(row["height"]), int(row["frames"]), parse_references(row["references"]))


def shard_of(row: np.void) -> Shard:
    name, _, width, height, frames, *facts, _ = cast(tuple, row.item())
    return Shard(layout.bucket_folder(width, height, frames), name.hex(), *facts)


def column_shard_row(column_shard: Shard | None, count: int, lacking: int | None = None) -> tuple[bytes | int, ...]:
    """Return a row of a column's table, for a shard of `count` samples.

    Without a column shard they all lack a value, unless `lacking` says otherwise.
    """
    if column_shard is None:
        return (b"", count, 0, 0, b"", 0, count if lacking is None else lacking)
    facts = column_shard.tensor_count, column_shard.size, column_shard.hash, column_shard.version
    return (bytes.fromhex(column_shard.name), count, *facts, lacking or 0)


def column_shard_of(row: np.void, folder: str) -> Shard | None:
    name, count, tensor_count, size, tar_hash, version, _ = cast(tuple, row.item())
    return Shard(folder, name.hex(), count, tensor_count, size, tar_hash, version) if size else None


def samples_by_bucket(shards: np.ndarray) -> dict[str, int]:
    """Return `count_by_bucket` of a shard table."""
    return count_by_bucket(*(shards[name] for name in ("width", "height", "count", "frames", "references")))


def count_by_bucket(
    widths: np.ndarray,
    heights: np.ndarray,
    counts: np.ndarray | None = None,
    frames: np.ndarray | int = 1,
    references: np.ndarray | None = None,
) -> dict[str, int]:
    """Return the totals by bucket name, from the tallest bucket to the widest. `references` is as in a shard table."""
    # One number for each bucket, since numbers are much quicker to sort than rows.
    sides = (MAX_SIDE + 1, MAX_SIDE + 1, MAX_FRAMES + 1)
    codes = (widths.astype(np.int64) * sides[1] + heights) * sides[2] + frames
    codes, numbers = np.unique(codes, return_inverse=True)
    buckets = [Bucket(*bucket) for bucket in np.transpose(np.unravel_index(codes, sides)).tolist()]
    parts, numbers = subdivided(numbers, references)
    buckets = [buckets[number]._replace(references=parse_references(name)) for number, name in parts]
    totals = dict(zip(buckets, np.bincount(numbers, counts), strict=True))
    buckets.sort(key=lambda bucket: bucket.width / bucket.height)
    return {bucket.name: int(totals[bucket]) for bucket in buckets}


def require_room(storage: Storage, shards: int, columns: int) -> None:
    """Raise if the shard table cannot list so many shards."""
    most = (MAX_TABLE_BYTES - _MAX_HEADER_BYTES) // (SHARDS.itemsize + columns * COLUMN_SHARDS.itemsize)
    if shards > most:
        raise LatentCacheError(
            f"{storage.root} would have {shards:,} shards, and with its columns it can list {most:,}. "
            "Raise --shard-megabytes."
        )


def write_table(storage: Storage, generation: int, kind: str, data: bytes, rows: int) -> TableFile:
    file = TableFile(f"tables/{layout.unique_name(generation)}.{kind}", rows, digest(data).hex())
    storage.write(file.name, data)
    return file


def shards_bytes(shards: np.ndarray, column_tables: Iterable[np.ndarray]) -> bytes:
    """Return the shard table and each column's table as one safetensors file."""
    arrays = {name: shards[name] for name in _STORED_OF_SHARDS}
    if (shards["references"] != b"").any():
        assert _references_are_valid(shards), "shard_table leaves room for the references"
        arrays["references"] = shards["references"]
    for position, table in enumerate(column_tables):
        arrays |= {f"columns.{position}.{name}": table[name] for name in _STORED_OF_COLUMNS}
    # By hand, since the library would hold three copies of a table that may take gigabytes.
    header, end = {}, 0
    for name, array in arrays.items():
        is_bytes = array.dtype.kind in "VS"  # safetensors has no such types
        kind, shape = ("U8", [len(array), array.itemsize]) if is_bytes else (f"U{8 * array.itemsize}", [len(array)])
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + array.nbytes]}
    text, data = json.dumps(header).encode(), io.BytesIO()
    data.write(len(text).to_bytes(8, "little") + text)
    data.writelines(array.tobytes() for array in arrays.values())
    return data.getvalue()


def read_shards(
    storage: Storage, file: TableFile, version: int, subset_count: int, column_count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Read and check the shard table of a snapshot of this format. Return its shards, and each column's table."""
    row_bytes = _MAX_ROW_BYTES + _MAX_REFERENCES_BYTES + column_count * COLUMN_SHARDS.itemsize
    longest = file.rows * row_bytes + _MAX_HEADER_BYTES
    try:
        data = storage.read(file.name, 0, min(longest, MAX_TABLE_BYTES))
    except MissingError:
        raise damage(storage, file.name, "it is missing") from None
    if digest(data).hex() != file.hash:
        raise damage(storage, file.name, "its checksum differs")
    try:
        arrays = legacy.upgraded_table(load(data), version)
        if len(arrays["count"]) != file.rows:
            raise ValueError
        references = arrays.setdefault("references", np.zeros((file.rows, 1), np.uint8))
        _, references_bytes = references.shape
        shards = _as_records(arrays, "", _shards_dtype(references_bytes), SHARDS.names or ())
        column_tables = [
            _as_records(arrays, f"columns.{n}.", COLUMN_SHARDS, _STORED_OF_COLUMNS) for n in range(column_count)
        ]
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise damage(storage, file.name, "it is not a shard table") from None
    for table in column_tables:
        table["count"] = shards["count"]
    if not (_shards_in_range(shards, subset_count) and all(map(_column_in_range, column_tables))):
        raise damage(storage, file.name, "its values are out of range")
    return shards, column_tables


def skipped_bytes(skips: Iterable[Skip], version: int = FORMAT) -> bytes:
    """Return the skip list of a snapshot of this format."""
    rows = ([skip.path, skip.reason, skip.content, skip.lost][: legacy.skip_row_length(version)] for skip in skips)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def read_skipped(storage: Storage, file: TableFile) -> Iterator[Skip]:
    if not is_whole(storage, file.name, bytes.fromhex(file.hash)):
        raise damage(storage, file.name, "it is missing, or its checksum differs")
    rest = b""
    for block in storage.blocks(file.name):
        *lines, rest = (rest + block).split(b"\n")
        try:
            if len(rest) > _MAX_LINE_BYTES:
                raise ValueError
            for line in lines:
                path, reason, content, lost = legacy.upgraded_skip_row(json.loads(line))
                yield Skip(str(path), str(reason), content, bool(lost))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise damage(storage, file.name, "it is not a skip list") from None


def _as_records(arrays: dict[str, np.ndarray], prefix: str, dtype: np.dtype, names: Iterable[str]) -> np.ndarray:
    table = np.zeros(len(arrays["count"]), dtype)
    for name in names:
        table[name] = arrays[prefix + name].view(dtype[name]).reshape(len(table))
    return table


def _shards_in_range(table: np.ndarray, subset_count: int) -> bool:
    return bool(
        _within(table, width=MAX_SIDE, height=MAX_SIDE, frames=MAX_FRAMES)
        and _describes_tars(table)
        and (table["subset"] < subset_count).all()
        and (table["variants"] <= index.MAX_TENSORS).all()
        and _references_are_valid(table)
    )


def _references_are_valid(table: np.ndarray) -> bool:
    names = set(table["references"][table["references"] != b""].tolist())
    sizes = (size for name in names for size in parse_references(name))
    return all(map(_REFERENCE_SIZES.fullmatch, names)) and all(max(size) <= MAX_SIDE for size in sizes)


def _column_in_range(table: np.ndarray) -> bool:
    present = table if table["size"].all() else table[table["size"] > 0]
    return bool((table["lacking"] <= table["count"]).all()) and _describes_tars(present)


def _describes_tars(table: np.ndarray) -> bool:
    within_limits = _within(table, count=index.MAX_SAMPLES, tensor_count=index.MAX_TENSORS, version=index.VERSION)
    least_size = table["count"].astype(np.uint64) * MIN_SAMPLE_BYTES
    return within_limits and bool((table["size"] >= least_size).all())


def _within(table: np.ndarray, **limits: int) -> bool:
    return all(((table[name] > 0) & (table[name] <= limit)).all() for name, limit in limits.items())
