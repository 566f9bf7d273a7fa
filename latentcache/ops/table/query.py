"""A query's answer as plain values, or as a file."""

import csv
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from latentcache.cache.fields.sql import Answer
from latentcache.errors import UsageError, cause_of
from latentcache.limits import MIB
from latentcache.ops.table.user_table import FORMULA
from latentcache.sources.names import split_extension
from latentcache.sources.tables.columns import plain
from latentcache.storage import open_storage, split_location
from latentcache.storage.base import disk_errors

_GROUP_ROWS, _GROUP_BYTES = 1 << 18, 32 * MIB  # of a parquet file's row group


def plain_rows(answer: Answer) -> Iterator[dict[str, object]]:
    """Yield rows that JSON can hold."""
    for batch in answer.batches:
        try:
            rows = batch.to_pylist()
        except (OverflowError, ValueError) as error:
            raise UsageError(f"A value cannot be shown ({cause_of(error)}). Cast it to VARCHAR.") from None
        yield from ({name: _plain(value) for name, value in row.items()} for row in rows)


def as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def saver(location: str) -> Callable[[Answer], int]:
    """Return what writes an answer there, whole or not at all, in the format of its extension, and counts its rows."""
    folder, name = split_location(location)
    write = _WRITERS.get(split_extension(name)[1])
    if write is None:
        raise UsageError(f"--out takes a name that ends in .parquet, .csv, .tsv or .jsonl, not {name!r}.")

    def save(answer: Answer) -> int:
        rows = 0

        def counting() -> Iterator[pa.RecordBatch]:
            nonlocal rows
            for batch in answer.batches:
                rows += len(batch)
                yield batch

        storage = open_storage(folder)
        staged = storage.staging_path(name)
        try:
            with disk_errors("write", location):
                write(Answer(answer.schema, counting()), staged)
            storage.commit(staged, name)
        except pa.ArrowException as error:
            raise UsageError(f"{location} cannot hold the answer ({cause_of(error)}). Cast that column.") from None
        finally:
            staged.unlink(missing_ok=True)
        return rows

    return save


def _plain(value: object) -> object:
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:  # as the sum of whole numbers is
        return int(value)
    return value.hex() if isinstance(value, bytes) else plain(value)


def _write_parquet(answer: Answer, path: Path) -> None:
    with pq.ParquetWriter(path, answer.schema, compression="zstd") as writer:
        group, rows, size = [], 0, 0
        for batch in answer.batches:
            group.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _write_lines(answer: Answer, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(json.dumps(row) + "\n" for row in plain_rows(answer))


def _write_separated(answer: Answer, path: Path, separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(_cell, answer.schema.names))
        writer.writerows(map(_cell, row.values()) for row in plain_rows(answer))


def _cell(value: object) -> str:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else as_text(value)


_WRITERS: dict[str, Callable[[Answer, Path], None]] = {
    ".parquet": _write_parquet,
    ".csv": lambda answer, path: _write_separated(answer, path, ","),
    ".tsv": lambda answer, path: _write_separated(answer, path, "\t"),
    ".jsonl": _write_lines,
}
