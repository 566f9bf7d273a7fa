"""Parquet and Arrow files: with embedded images, as Hugging Face and img2dataset write them, or with rows alone."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, UsageError, require
from latentcache.media.images.headers import not_an_image
from latentcache.sources.base import Item
from latentcache.sources.entries import Entry, blank_item, class_words, in_order, passed_over
from latentcache.sources.names import IMAGES, NO_FRAMES, VIDEOS, is_video
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import (
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    Row,
    caption_hint,
    check_width,
    describe,
    find_column,
    list_columns,
    simplified,
)
from latentcache.sources.trees import Tree
from latentcache.storage.inputs import failure

if TYPE_CHECKING:
    from pyarrow import DataType, Field, RecordBatchReader, Schema
    from pyarrow.parquet import ParquetFile

_ONLY_NAMES = (
    "rows that only name a file are no samples themselves, and caption the files in the source; "
    "for files elsewhere, give their table as the source"
)

_BATCH_ROWS, _BATCH_BYTES = 32, 64 * limits.MIB


def holds_images(tree: Tree, path: str, options: SourceOptions) -> bool:
    """Tell whether a parquet file embeds its images, going by its first row. Others only name their files."""
    with tree.open(path) as file, reading(file, tree.url(path)):
        parquet = _open_parquet(file)
        column = _image_column(parquet.schema_arrow, options, tree.url(path), videos=True)
        if column is None:
            return bool(_image_lists(parquet.schema_arrow))
        rows = (row for group in range(parquet.num_row_groups) for row in _group_rows(parquet, group))
        return not _named_file(next(rows, {}).get(column))


def read_parquet(tree: Tree, entry: Entry, options: SourceOptions) -> Iterator[Item]:
    """Yield the items in this part's share of the row groups."""
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file:
        try:
            with reading(file, where):
                parquet = _open_parquet(file)
                items = _RowItems(parquet.schema_arrow, entry, options, where)
                counts = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        except BadInputError as error:
            if entry["part"]:
                return  # the first part reports it
            if not isinstance(error, _OnlyNamesError):
                raise
            yield blank_item(passed_over(entry["path"], str(error)), entry["path"])
            return
        for group, (first, end) in enumerate(pairwise(accumulate(counts, initial=0))):
            if group * entry["parts"] // len(counts) != entry["part"]:
                continue
            try:
                with reading(file, where):
                    for number, row in enumerate(_group_rows(parquet, group), first):
                        yield from items.of(number, row)
            except BadInputError as error:
                yield blank_item({**entry, "problem": str(error)}, f"{entry['path']}/{first}-{end - 1}")


def read_arrow(tree: Tree, entry: Entry, options: SourceOptions) -> Iterator[Item]:
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file, reading(file, where):
        stream = _open_stream(file, entry["size"])
        items = _RowItems(stream.schema, entry, options, where)
        for number, row in enumerate(_stream_rows(stream)):
            yield from items.of(number, row)


def metadata_rows(tree: Tree, path: str, options: SourceOptions) -> Iterator[Row]:
    """Yield the rows of a metadata file. A cell that only names an image's file becomes that name."""
    with tree.open(path) as file, reading(file, tree.url(path)):
        parquet = _open_parquet(file)
        classes = _class_names(parquet.schema_arrow)
        for group in range(parquet.num_row_groups):
            for row in _group_rows(parquet, group):
                _name_class(row, classes, options)
                yield {column: _with_names(cell) for column, cell in row.items()}


class _RowItems:
    """Makes the items of one file's rows."""

    def __init__(self, schema: Schema, entry: Entry, options: SourceOptions, where: str) -> None:
        self._entry, self._options, self._where = entry, options, where
        column = _image_column(schema, options, where, options.videos)
        if column is None:
            raise _no_images(schema, options)
        self._column, self._classes = column, _class_names(schema)
        for name in filter(None, (options.caption_column, *options.other_image_names)):
            if find_column(schema.names, name) is None:
                raise UsageError(f"{where} has no column {name!r}. It has {list_columns(schema.names)}.")
        self._conditioning = {
            role: find_column(schema.names, name) or "" for role, name in options.conditioning_names.items()
        }
        self._references = [find_column(schema.names, name) or "" for name in options.reference_names]

    def of(self, number: int, row: Row) -> Iterator[Item]:
        cell, row_name = row.pop(self._column), f"{self._entry['path']}/{number}"
        conditioning = {role: _bytes_in(row.pop(column, None)) for role, column in self._conditioning.items()}
        references = [(column, row.pop(column, None)) for column in self._references]
        warning = _name_class(row, self._classes, self._options)
        cells = {f"{row_name}/{n}": each for n, each in enumerate(cell)} if isinstance(cell, list) else None
        for name, each in (cells or {row_name: cell}).items():
            item = self._item(name, each, row, warning)
            item.mask, item.pair = conditioning.get("mask"), conditioning.get("pair")
            try:
                if any(value is not None for _, value in references):
                    item.references = in_order([(column, _images_in(value)) for column, value in references])
            except BadInputError as error:
                item.problem = item.problem or str(error)
            yield item

    def _item(self, row_name: str, cell: object, row: Row, warning: str | None) -> Item:
        image, path, options = _bytes_in(cell), cell.get("path") if isinstance(cell, dict) else None, self._options
        # An embedded file name need not be unique, so the row's number comes first.
        name = posixpath.basename(path.replace("\\", "/")) if isinstance(path, str) else ""
        item = blank_item(self._entry, f"{row_name}/{name}".rstrip("/"))
        try:
            if image is None and _named_file(cell):
                item.passed_over = True
                raise BadInputError(_ONLY_NAMES)
            if image is None:
                failed = str(row.get("status")).startswith("failed")
                raise BadInputError("img2dataset failed to fetch it" if failed else "the row has no embedded image")
            if is_video(name) and not options.videos:
                raise BadInputError(NO_FRAMES)
            if len(image) > limits.IMAGE_BYTES:
                raise BadInputError(limits.too_large("the image", limits.IMAGE_BYTES))
            item.caption, item.metadata, guessed = describe(row, options.caption_column, self._where)
            if item.caption is None:
                item.caption = class_words(self._entry, options)
            if item.caption is None and options.caption_column is None:
                guessed = caption_hint(item.metadata, self._classes)
            item.image, item.warning = image, guessed or warning or item.warning
        except BadInputError as error:
            item.problem = str(error)
            with suppress(LatentCacheError):  # --where may leave it out all the same
                item.caption, item.metadata, _ = describe(row, options.caption_column, self._where)
        return item


class _OnlyNamesError(BadInputError):
    """The table is valid, and its images are files of their own."""


def _no_images(schema: Schema, options: SourceOptions) -> BadInputError:
    if _video_columns(schema) and not options.videos:
        return BadInputError(NO_FRAMES)
    if lists := _image_lists(schema):
        return BadInputError(f"the table holds lists of images; --image-column {lists[0]} makes a sample of each")
    if any(simplified(name) in FILE_COLUMNS + VIDEO_COLUMNS for name in schema.names):
        return _OnlyNamesError(_ONLY_NAMES)
    if options.image_column:
        return BadInputError(f"none of the table's columns embeds images: {list_columns(schema.names)}")
    return BadInputError("the table has no column of embedded images; --image-column names one")


def _bytes_in(cell: object) -> bytes | None:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes) else None


def _images_in(cell: object) -> list[bytes] | None:
    """Return the references in a cell, which holds one or a list."""
    if cell is None:
        return None
    images = list(map(_bytes_in, cell if isinstance(cell, list) else [cell]))
    if None in images:
        raise BadInputError("one of its references is no embedded image")
    return [image for image in images if image is not None]


def _named_file(cell: object) -> str | None:
    """Return the path in an image's cell that has no bytes, as `datasets` writes it unless it embeds the files."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and cell["bytes"] is None:
        return cell["path"] if isinstance(cell["path"], str) else None
    return None


def _with_names(cell: object) -> object:
    return [_named_file(each) or each for each in cell] if isinstance(cell, list) else _named_file(cell) or cell


def _name_class(row: Row, classes: dict[str, list[object]], options: SourceOptions) -> str | None:
    """Replace a class's number by its name, if that is the caption. Return a warning if it stays a number."""
    column = find_column(row, options.caption_column) if options.caption_column else None
    if column is None or type(number := row[column]) is not int:
        return None
    if column not in classes:
        return f"the captions are the numbers in the column {column!r}, and the file gives them no names"
    row[column] = classes[column][number] if 0 <= number < len(classes[column]) else None
    return None


@contextmanager
def reading(file: IO[bytes], where: str) -> Iterator[None]:
    """Tell what pyarrow raises for a bad file from a failure of the storage, which passes through it."""
    pyarrow = require("pyarrow", "parquet", f"Reading {where}")
    try:
        yield
    except LatentCacheError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise failure(error, where) from error
        file.seek(0)
        reason = not_an_image(file.read(256)) or "the table is damaged or truncated; download or copy it again"
        raise BadInputError(reason) from error


def _open_parquet(file: IO[bytes]) -> ParquetFile:
    from pyarrow.parquet import ParquetFile

    check_footer(file)
    # With a buffer, a row group is read a page at a time, not whole.
    parquet = ParquetFile(file, buffer_size=4 * limits.MIB, pre_buffer=False)
    check_width(parquet.metadata.num_columns)
    return parquet


def check_footer(file: IO[bytes]) -> None:
    """Refuse a footer that would fill the memory. It has an entry for each column in each row group."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
    trailer = file.read(8)
    if trailer[4:] == b"PAR1" and int.from_bytes(trailer[:4], "little") > limits.FOOTER_BYTES:
        cause = limits.too_large("the table's footer", limits.FOOTER_BYTES)
        raise BadInputError(f"{cause}; write it with fewer columns, or with larger row groups")


def _open_stream(file: IO[bytes], size: int) -> RecordBatchReader:
    from pyarrow import ipc

    def read(length: int) -> bytes:
        """Read within a limit: a damaged stream can ask for any length, which Python allocates before it reads."""
        if length > limits.ROW_GROUP_BYTES:
            raise ValueError("a batch is too long")
        return file.read(min(length, size))

    stream = ipc.open_stream(SimpleNamespace(read=read, closed=False, close=lambda: None, mode="rb"))
    check_width(len(stream.schema))
    return stream


def _group_rows(parquet: ParquetFile, group: int) -> Iterator[Row]:
    stated = parquet.metadata.row_group(group)
    if stated.total_byte_size > limits.IMAGE_BYTES * max(stated.num_rows, 1):
        raise BadInputError(limits.too_large("a row", limits.IMAGE_BYTES))
    if stated.total_byte_size > limits.ROW_GROUP_BYTES:
        raise BadInputError(limits.too_large("a row group", limits.ROW_GROUP_BYTES))
    rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * stated.num_rows // max(stated.total_byte_size, 1))
    packed = sum(stated.column(column).total_compressed_size for column in range(stated.num_columns))
    if (excess := stated.total_byte_size - limits.INFLATION * packed) > limits.EXCESS_TEXT_BYTES:
        raise BadInputError(f"the table inflates to over {limits.INFLATION} times its size; save it uncompressed")
    if excess > 0:  # one large value may be stored once, for every row
        rows = min(rows, 1 + _BATCH_BYTES // stated.total_byte_size)
    for batch in parquet.iter_batches(rows, row_groups=[group], use_threads=False):
        yield from batch.to_pylist()


def _stream_rows(stream: RecordBatchReader) -> Iterator[Row]:
    for batch in stream:
        batch.validate(full=True)  # nothing else checks a stream's offsets before they are followed
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _class_names(schema: Schema) -> dict[str, list[object]]:
    """Return the names that numbers stand for, by column."""
    features = {name: each for name, each in _features(schema).items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in features.items() if isinstance(each.get("names"), list)}


def _image_column(schema: Schema, options: SourceOptions, where: str, videos: bool) -> str | None:
    """Return the column that holds the inputs, if there is one. With `videos`, a column of them comes first."""
    chosen, conditioning = options.image_column, set(map(simplified, options.other_image_names))
    columns = [field.name for field in schema if _may_hold_images(field) and simplified(field.name) not in conditioning]
    if chosen is not None and (columns := columns + _image_lists(schema)):
        column = find_column(columns, chosen)
        if column is None:
            raise UsageError(f"{where} has no image column {chosen!r}. It has {list_columns(columns)}.")
        return column
    declared = _declared_types(schema)
    images = [name for name in columns if declared.get(name) == "Image"] or [
        name for name in columns if declared.get(name, "Value") == "Value" and _looks_like_images(schema.field(name))
    ]
    columns = [name for name in _video_columns(schema) if videos and name in columns] or images
    if len(columns) > 1:
        raise UsageError(
            f"{where} has several image columns: {list_columns(columns)}. "
            "Pass --image-column, and name another with --references, --pairs or --masks to store it too."
        )
    return columns[0] if columns else None


def _image_lists(schema: Schema) -> list[str]:
    lists = (field for field in schema if "list<" in str(field.type).partition(":")[0])
    return [field.name for field in lists if _may_hold_images(field.type.value_field)]


def _video_columns(schema: Schema) -> list[str]:
    declared, names = _declared_types(schema), (field.name for field in schema if _may_hold_images(field))
    return [
        n for n in names if declared.get(n) == "Video" or f".{n.lower()}" in VIDEOS or n.lower().startswith("video")
    ]


def _declared_types(schema: Schema) -> dict[str, object]:
    return {name: feature.get("_type") for name, feature in _features(schema).items() if isinstance(feature, dict)}


def _may_hold_images(field: Field) -> bool:
    data_type = field.type
    is_struct = str(data_type).startswith("struct")
    inner = [data_type.field(index) for index in range(data_type.num_fields)] if is_struct else []
    return _is_binary(data_type) or any(part.name == "bytes" and _is_binary(part.type) for part in inner)


def _looks_like_images(field: Field) -> bool:
    name = field.name.lower()
    return not _is_binary(field.type) or f".{name}" in IMAGES or name.startswith(("image", "img", "bytes", "content"))


def _is_binary(data_type: DataType) -> bool:
    return str(data_type) in ("binary", "large_binary", "binary_view")


def _features(schema: Schema) -> dict[str, object]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}
