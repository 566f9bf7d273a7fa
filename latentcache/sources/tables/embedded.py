"""Items from the rows of parquet and Arrow files that embed their images."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, cast

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, UsageError
from latentcache.sources.base import Item
from latentcache.sources.discovery.entries import Entry, blank_item
from latentcache.sources.files.names import NO_FRAMES, is_video
from latentcache.sources.files.trees import Tree
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import Row, describe, find_column, list_columns
from latentcache.sources.tables.parquet import (
    group_rows,
    image_column,
    open_parquet,
    open_stream,
    reading,
    stream_rows,
    video_columns,
)

if TYPE_CHECKING:
    from pyarrow import Schema


def holds_images(tree: Tree, path: str, options: SourceOptions) -> bool:
    with tree.open(path) as file, reading(file, tree.url(path)):
        return image_column(open_parquet(file).schema_arrow, options.image_column, tree.url(path), True) is not None


def read_parquet(tree: Tree, entry: Entry, options: SourceOptions) -> Iterator[Item]:
    """This part's share of the row groups."""
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file:
        try:
            with reading(file, where):
                parquet = open_parquet(file)
                column = _check_columns(parquet.schema_arrow, options, where)
                counts = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        except BadInputError:
            if entry["part"]:
                return  # the first part reports it
            raise
        for group, (first, end) in enumerate(pairwise(accumulate(counts, initial=0))):
            if group * entry["parts"] // len(counts) != entry["part"]:
                continue
            try:
                with reading(file, where):
                    for number, row in enumerate(group_rows(parquet, group), first):
                        yield _item(entry, number, row, column, options, where)
            except BadInputError as error:
                yield blank_item({**entry, "problem": str(error)}, f"{entry['path']}/{first}-{end - 1}")


def read_arrow(tree: Tree, entry: Entry, options: SourceOptions) -> Iterator[Item]:
    where = tree.url(entry["path"])
    with tree.open(entry["path"], entry["size"]) as file, reading(file, where):
        stream = open_stream(file, entry["size"])
        column = _check_columns(stream.schema, options, where)
        for number, row in enumerate(stream_rows(stream)):
            yield _item(entry, number, row, column, options, where)


def _check_columns(schema: "Schema", options: SourceOptions, where: str) -> str:
    column = image_column(schema, options.image_column, where, options.videos)
    if column is None and video_columns(schema):
        raise BadInputError(NO_FRAMES)
    if column is None:
        raise BadInputError("the table has no column of embedded images; --image-column names one")
    if options.caption_column and find_column(schema.names, options.caption_column) is None:
        raise UsageError(f"{where} has no column {options.caption_column!r}. It has {list_columns(schema.names)}.")
    return column


def _item(entry: Entry, number: int, row: Row, column: str, options: SourceOptions, where: str) -> Item:
    cell = cast("dict | bytes | None", row.pop(column))  # as `image_column` has checked
    image, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    # An embedded file name need not be unique, so the row's number comes first.
    name = posixpath.basename(path.replace("\\", "/")) if isinstance(path, str) else ""
    item = blank_item(entry, f"{entry['path']}/{number}/{name}".rstrip("/"))
    try:
        if image is None:
            failed = str(row.get("status")).startswith("failed")
            raise BadInputError("img2dataset failed to fetch it" if failed else "the row has no embedded image")
        if is_video(name) and not options.videos:
            raise BadInputError(NO_FRAMES)
        if len(image) > limits.IMAGE_BYTES:
            raise BadInputError(limits.too_large("the image", limits.IMAGE_BYTES))
        item.caption, item.metadata, warning = describe(row, options.caption_column, where)
        item.image, item.warning = image, warning or item.warning
        if item.caption is None:
            item.caption = entry.get("class_words")
    except BadInputError as error:
        item.problem = str(error)
        with suppress(LatentCacheError):  # --where may leave it out all the same
            item.caption, item.metadata, _ = describe(row, options.caption_column, where)
    return item
