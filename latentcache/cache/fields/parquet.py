"""A page's parquet files. Any reader takes them as they are, and ours checks every byte that it uses.

Parquet's own checksums leave out a data page's header, where a wrong count moves all later values to other rows. So a
checksum of each column chunk stands just before the footer, where other readers never look. The manifest's covers both.
"""

import io
import secrets
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from latentcache.cache import legacy
from latentcache.cache.fields.manifest import CheckedFile, FieldFacts, Page, Part
from latentcache.cache.layout import damage
from latentcache.storage import Storage

# A row group is the least that can be read, and each adds to the footer and slows a scan.
BASE_GROUP_ROWS = 8192
_KEY_GROUP_ROWS = 512
_ADDED_GROUP_BYTES, _FEWEST_ADDED_ROWS, _MOST_ADDED_ROWS = 32 << 10, 256, 4096

_LOCAL_REQUEST_BYTES, _REMOTE_REQUEST_BYTES = 32 << 10, 256 << 10  # reading so many takes about as long as a request
_TRAILER_BYTES = 8  # the footer's length, and the magic number
_HELD_FOOTERS = 256
_HELD_RANGES = 1 << 16  # of a kilobyte each. A lookup goes through all pages in turn, so fewer would serve none
_ALL_DIFFERENT = ("key", "id", "path", "prefix", "row")


class AddedValues(NamedTuple):
    """An added field for some rows."""

    values: pa.ChunkedArray
    joins: np.ndarray  # what each was joined on


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    checksums: bytes  # 16 hexadecimal digits for each column chunk


def write_parquet(storage: Storage, generation: int, folder: str, table: pa.Table, group_rows: int) -> Part:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata({"file": secrets.token_hex(8)}),  # so that no other file has its footer
        sink,
        row_group_size=group_rows,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if _repeats(name, table[name], group_rows)],
        write_statistics=["prefix"] if folder == "keys" else False,
        write_page_checksum=True,
    )
    data = sink.getvalue().to_pybytes()
    start = _metadata_start(data)
    footer = "".join(_chunk_checksums(data)).encode() + data[start:]
    file = CheckedFile.write(storage, generation, folder + "/{}.parquet", data[:start] + footer)
    return Part(file, len(footer), xxh3_64_hexdigest(footer), group_rows)


def read_parquet(storage: Storage, part: Part, names: Sequence[str], rows: int, group: int | None = None) -> pa.Table:
    """Read these columns of a file of so many rows, or of one of its row groups."""
    with parsing(storage, part.file):
        requests = 1 + len(names) * -(-rows // part.group_rows)
        request_bytes = _REMOTE_REQUEST_BYTES if storage.remote else _LOCAL_REQUEST_BYTES
        if group is None and part.file.size <= requests * request_bytes:
            parquet = pq.ParquetFile(pa.BufferReader(part.file.read(storage)), pre_buffer=False)
        else:
            footer = _read_footer(storage, part.file, part.footer_size, part.footer_checksum)
            file = _RangeReader(storage, part.file, footer.checksums or part.old_checksums.encode())
            parquet = pq.ParquetFile(file, metadata=footer.metadata, pre_buffer=False)
        # By number, since a name with a dot in it also stands for a member of a struct.
        wanted = set(names)
        columns = [number for number, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
        if group is None:
            table = parquet.reader.read_all(columns, use_threads=False)
        else:
            table = parquet.reader.read_row_group(group, columns, use_threads=False)
            rows = min(part.group_rows, rows - group * part.group_rows)
        if len(table) != rows:
            raise ValueError
        return table.select(names)


@contextmanager
def parsing(storage: Storage, file: CheckedFile) -> Iterator[None]:
    """Report as damage whatever pyarrow refuses: a wrong checksum, or nonsense under a right one."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError, StopIteration):
        raise damage(storage, file.name, "it does not hold what its manifest says") from None


def write_added(storage: Storage, generation: int, keys: pa.ChunkedArray, fields: Mapping[str, AddedValues]) -> Part:
    """Write a group of added fields. One whose values have several joins gets a column of those."""
    values = pa.table({name: each.values for name, each in fields.items()})
    table, joins = values.add_column(0, "key", keys), {}
    for name, each in fields.items():
        joins[name] = np.flatnonzero(np.bincount(each.joins)).tolist()
        if len(joins[name]) > 1:
            table = table.append_column(join_column(name), pa.array(each.joins, pa.int8()))
    widest = max(1, *(column.nbytes for column in values.columns))
    group_rows = min(max(_ADDED_GROUP_BYTES * len(values) // widest, _FEWEST_ADDED_ROWS), _MOST_ADDED_ROWS)
    return replace(
        write_parquet(storage, generation, "added", table, group_rows),
        fields={name: FieldFacts(type_name(each.values.type), each.values.null_count) for name, each in fields.items()},
        schema=b64encode(values.schema.serialize()).decode(),
        joins=joins,
    )


def join_column(name: str) -> str:
    """Name the column that says what a field's values were joined on. No field's name has a tab."""
    return f"{name}\tjoin"


def added_schema_of(storage: Storage, part: Part) -> pa.Schema:
    """Return the types of a group of added fields, from the manifest alone."""
    with parsing(storage, part.file):
        schema = pa.ipc.read_schema(pa.py_buffer(b64decode(part.schema)))
        return pa.schema(map(schema.field, part.fields))


def type_name(kind: pa.DataType) -> str:
    return f"list<{type_name(kind.value_type)}>" if pa.types.is_list(kind) else str(kind)


def read_added_group(storage: Storage, page: Page, part: Part, names: Sequence[str], group: int) -> pa.Table:
    """Read one row group of some added fields."""
    if part.old_blocks is None:
        return read_parquet(storage, part, names, page.rows, group)
    with parsing(storage, part.old_blocks):
        return legacy.read_added_block(storage, page, part, group).select(names)


def write_keys(storage: Storage, generation: int, keys: np.ndarray, timings: np.ndarray | None) -> Part:
    """Write a page's row numbers, with the rates and starts of clips, sorted by the first four bytes of their keys."""
    prefixes = np.ascontiguousarray(keys).view("<i4")[::4]
    rows = np.argsort(prefixes, kind="stable").astype(np.int32)
    columns = {"prefix": prefixes[rows], "row": rows}
    if timings is not None:
        columns |= {"fps": timings[0, rows], "frame_start": timings[1, rows]}
    return write_parquet(storage, generation, "keys", pa.table(columns), _KEY_GROUP_ROWS)


def rows_with_prefix(storage: Storage, page: Page, key: bytes) -> list[int]:
    """List the rows of a page that may have this key. A shard's index has the last word."""
    if (keys := page.keys) is None:
        return legacy.rows_with_prefix(storage, page, key)
    prefix, rows = int.from_bytes(key[:4], "little", signed=True), []

    def read(name: str, group: int) -> np.ndarray:
        return np.from_dlpack(read_parquet(storage, keys, [name], page.rows, group)[name].combine_chunks())

    with parsing(storage, keys.file):
        lowest, highest = _prefix_ranges(storage, keys.file, keys.footer_size, keys.footer_checksum)
        for group in np.flatnonzero((lowest <= prefix) & (prefix <= highest)).tolist():
            if (matches := read("prefix", group) == prefix).any():
                rows += read("row", group)[matches].tolist()
    return [row for row in rows if 0 <= row < page.rows]


def key_prefixes(storage: Storage, page: Page) -> tuple[np.ndarray, np.ndarray]:
    """Return the first four bytes of a page's keys, and the row of each."""
    assert page.keys
    with parsing(storage, page.keys.file):
        prefixes, rows = (each.to_numpy() for each in read_parquet(storage, page.keys, ["prefix", "row"], page.rows))
        if not ((rows >= 0) & (rows < page.rows)).all():
            raise ValueError
    return prefixes, rows


@lru_cache(_HELD_RANGES)
def _prefix_ranges(storage: Storage, file: CheckedFile, footer_size: int, checksum: str) -> np.ndarray:
    """Return the lowest and the highest prefix in each row group of a file of keys."""
    footer = _read_footer(storage, file, footer_size, checksum).metadata
    chunks = [footer.row_group(group).column(0) for group in range(footer.num_row_groups)]
    if not all(chunk.is_stats_set and chunk.physical_type == "INT32" for chunk in chunks):
        raise ValueError
    return np.array([(chunk.statistics.min_raw, chunk.statistics.max_raw) for chunk in chunks]).T


class _RangeReader(io.RawIOBase):
    """A stored file that fetches just the column chunks that pyarrow asks for, and checks each."""

    def __init__(self, storage: Storage, file: CheckedFile, checksums: bytes) -> None:
        self._storage, self._file, self._checksums, self._position = storage, file, checksums, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        file, start = self._file, self._position
        self._position = file.size if size < 0 else start + size
        data = file.read_unchecked(self._storage, start, self._position)
        if xxh3_64_hexdigest(data).encode() not in self._checksums:
            raise damage(self._storage, file.name, "its checksum differs")
        return data


@lru_cache(_HELD_FOOTERS)
def _read_footer(storage: Storage, file: CheckedFile, size: int, checksum: str) -> _Footer:
    footer = file.read_unchecked(storage, file.size - size, file.size)
    if xxh3_64_hexdigest(footer) != checksum:
        raise damage(storage, file.name, "its checksum differs")
    return _Footer(pq.read_metadata(pa.BufferReader(footer)), footer[: _metadata_start(footer)])


def _metadata_start(data: bytes) -> int:
    """Return where parquet's own footer begins, in a file or in the end of one."""
    return len(data) - _TRAILER_BYTES - int.from_bytes(data[-_TRAILER_BYTES:-4], "little")


def _chunk_checksums(data: bytes) -> Iterator[str]:
    footer = pq.read_metadata(pa.BufferReader(data))
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
            yield xxh3_64_hexdigest(memoryview(data)[start : start + chunk.total_compressed_size])


def _repeats(name: str, column: pa.ChunkedArray, group_rows: int) -> bool:
    """Tell whether a dictionary is worth writing, going by the first rows."""
    if name in _ALL_DIFFERENT or pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        return False
    first = column[: min(group_rows, 1024)]
    return len(first.unique()) <= 0.75 * len(first)
