"""Items from the rows of parquet and Arrow files that embed their images."""

import posixpath
from collections.abc import Container, Iterator
from typing import Any

from latentcache.errors import BadInputError, UsageError
from latentcache.sources import limits
from latentcache.sources.base import Item
from latentcache.sources.columns import Row, describe, find_column, list_columns
from latentcache.sources.entries import Entry, blank_item
from latentcache.sources.options import SourceOptions
from latentcache.sources.parquet import group_rows, image_column, open_parquet, reading, stream_rows
from latentcache.sources.trees import Tree

NO_IMAGES = "the table has no column of embedded images; --image-column names one"


def count_row_groups(tree: Tree, entry: Entry, options: SourceOptions) -> int:
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file, reading(file, where):
        parquet = open_parquet(file)
        _check_columns(parquet.schema_arrow, options, where)
        return parquet.num_row_groups


def read_rows(tree: Tree, entry: Entry, options: SourceOptions, names: Container[str] | None) -> Iterator[Item]:
    """One row group of a parquet file, or the whole of an Arrow stream."""
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file, reading(file, where):
        if entry["container"] == "parquet":
            parquet = open_parquet(file)
            if entry["part"] >= parquet.num_row_groups:
                raise BadInputError("the file changed while it was being read")
            first = sum(parquet.metadata.row_group(group).num_rows for group in range(entry["part"]))
            schema, rows = parquet.schema_arrow, group_rows(parquet, entry["part"])
        else:
            from pyarrow import ipc

            stream = ipc.open_stream(file)
            first, schema, rows = 0, stream.schema, stream_rows(stream)
        column = _check_columns(schema, options, where)
        for number, row in enumerate(rows, first):
            item = _item(entry, number, row, column, options, where)
            if names is None or item.name in names:
                yield item


def _check_columns(schema: Any, options: SourceOptions, where: str) -> str:
    column = image_column(schema, options.image_column, where)
    if column is None:
        raise BadInputError(NO_IMAGES)
    if options.caption_column and find_column(schema.names, options.caption_column) is None:
        raise UsageError(f"{where} has no column {options.caption_column!r}. It has {list_columns(schema.names)}.")
    return column


def _item(entry: Entry, number: int, row: Row, column: str, options: SourceOptions, where: str) -> Item:
    cell = row.pop(column)
    image, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    # An embedded file name need not be unique, so the row's number comes first.
    name = posixpath.basename(path.replace("\\", "/")) if isinstance(path, str) else ""
    item = blank_item(entry, f"{entry['path']}/{number}/{name}".rstrip("/"))
    try:
        if image is None:
            failed = str(row.get("status")).startswith("failed")
            raise BadInputError("img2dataset failed to fetch it" if failed else "the row has no embedded image")
        if len(image) > limits.IMAGE_BYTES:
            raise BadInputError(limits.too_large("the image", limits.IMAGE_BYTES))
        item.caption, item.metadata, warning = describe(row, options.caption_column, where)
        item.image, item.warning = image, warning or item.warning
        if item.caption is None:
            item.caption = entry.get("class_words")
    except BadInputError as error:
        item.problem = str(error)
    return item
