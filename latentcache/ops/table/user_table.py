"""A user's table as Arrow columns, from memory or from one or more files."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from latentcache.arrays import split_by
from latentcache.cache.column import is_field_name
from latentcache.cache.fields.manifest import PLACEHOLDER, TEXTS
from latentcache.cache.fields.metadata import (
    conform,
    join_columns,
    kind_of,
    metadata_table,
    text_array,
    text_warning,
    typed_array,
)
from latentcache.cache.fields.parquet import type_name
from latentcache.cells import CellTypes
from latentcache.errors import BadInputError, LatentCacheError, MissingError, UsageError, cause_of
from latentcache.ops.table import partitioning
from latentcache.ops.table.partitioning import Spill
from latentcache.phrases import counted
from latentcache.redaction import without_secrets
from latentcache.sources.names import CACHE_MARKER, join, split_extension
from latentcache.sources.open import full_location, split_pattern
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import NotATableError, Row, check_width, repeated_column
from latentcache.sources.tables.parquet import check_footer, reading
from latentcache.sources.tables.rows import RowReader
from latentcache.sources.trees import Tree, expand_braces, is_pattern, matches, open_tree
from latentcache.storage import is_remote

FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet would run a cell that begins so; `query` puts a ' before it
_PARQUET, _SEPARATED = (".parquet", ".pq"), (".csv", ".tsv")
TABLE_EXTENSIONS = (*_PARQUET, *_SEPARATED, ".jsonl", ".ndjson", ".json")
_PIECE_ROWS = 32_768
_SEARCHED_COLUMNS = 64  # for one that holds the names of images


class _InputFile(NamedTuple):
    """One file of a table, or a stretch of a long one."""

    label: str
    schema: pa.Schema
    rows: int
    read: Callable[[list[str]], pa.Table]
    is_csv: bool = False  # its columns are text until all files have been seen


class UserTable:
    """The rows of all its files, one below another. `naming_columns` help to find the header of a CSV."""

    def __init__(self, table: Any, naming_columns: tuple[str, ...], options: SourceOptions) -> None:
        self.notes: list[str] = []
        self._naming_columns, self._options = naming_columns, options
        self._cell_types = CellTypes(options.decimal_mark)
        self._text_rows = 0
        self._spill: Spill | None = None
        locations = list(table) if isinstance(table, list | tuple) else [table]
        if locations and all(isinstance(each, str | os.PathLike) for each in locations):
            files = {tree.url(path): (tree, path) for each in locations for tree, path in self._find(each)}
            self.label = os.fspath(locations[0]) if len(locations) == 1 else f"The table in {len(files):,} files"
            parts = [
                part
                for url, file in files.items()
                for part in self._open(*file, self.label if len(files) == 1 else url)
            ]
        else:
            self.label = "The table"
            parts = [_held(self.label, _from_memory(table))]
        self._parts = [part for part in parts if part.rows]
        if not self._parts:
            raise UsageError(f"{self.label} has no rows, so nothing was added.")
        for part in self._parts:
            if (repeated := repeated_column(part.schema.names)) is not None:
                raise UsageError(f"{part.label} has the column {repeated!r:.200} twice. Rename one.")
        self._names_in = [set(part.schema.names) for part in self._parts]
        self._parsers = self._cell_types.parsers()
        self.names = list(dict.fromkeys(name for part in self._parts for name in part.schema.names))

    def __len__(self) -> int:
        return sum(part.rows for part in self._parts)

    @cached_property
    def file_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._parts), dtype=np.int32), [part.rows for part in self._parts])

    @property
    def file_count(self) -> int:
        return len(self._parts)

    def file(self, number: int, names: Sequence[str]) -> pa.Table:
        """Read those of these columns that one file has, as they are stored."""
        return self._parts[number].read([name for name in names if name in self._names_in[number]])

    def of_pieces(self, pieces: Sequence[tuple[int, pa.Table]]) -> "UserTable":
        """Return the table of some rows, as `file` gave them, each piece after the number of its file."""
        table = copy.copy(self)
        vars(table).pop("file_of_row", None)
        table._parts = [_held(self._parts[n].label, piece, self._parts[n].is_csv) for n, piece in pieces]
        table._names_in = [self._names_in[number] for number, _ in pieces]
        return table

    def files_with(self, name: str) -> tuple[int, ...]:
        return tuple(number for number, names in enumerate(self._names_in) if name in names)

    def names_in_every_file(self) -> list[str]:
        """Return the columns that could name the samples. One that embeds images cannot."""
        schema = self._parts[0].schema
        return [
            field.name
            for field in schema
            if len(self.files_with(field.name)) == len(self._parts) and _plain(field.type) != pa.binary()
        ]

    def first_row(self) -> Row:
        """Return the text in the first row."""
        first, row = self._parts[0], dict.fromkeys(self.names_in_every_file())
        texts = [field.name for field in first.schema if field.name in row and _plain(field.type) == pa.string()]
        return row | (first.read(texts[:_SEARCHED_COLUMNS])[:1].to_pylist()[0] if texts else {})

    def read(self, names: Sequence[str]) -> dict[str, dict[int, pa.ChunkedArray]]:
        """Return each column's pieces, by the number of their file. `stack` joins them."""
        pieces: dict[str, dict[int, pa.ChunkedArray]] = {name: {} for name in names}
        for number, (part, own) in enumerate(zip(self._parts, self._names_in, strict=True)):
            table = part.read(wanted := [name for name in pieces if name in own])
            for name in wanted:
                column = table[name]
                pieces[name][number] = pc.struct_field(column, "path") if _is_image_cell(column.type) else column
        return pieces

    def stack(self, name: str, pieces: Mapping[int, pa.ChunkedArray], as_text: bool = False) -> pa.ChunkedArray:
        """Join a column's pieces in one type. With `as_text`, a CSV's cells stay text whatever they look like."""
        columns = {}
        for number, part in enumerate(self._parts):
            column = pieces.get(number, pa.chunked_array([pa.nulls(part.rows)]))
            if part.is_csv and number in pieces:
                column = _unescaped(column) if as_text or name not in self._parsers else self._parsed(name, column)
            columns[f"in {part.label}"] = column
        same = in_one_type(name, columns, "Write it in one type, or leave it out of --columns.")
        return redacted_texts(pa.chunked_array([chunk for column in same for chunk in column.chunks], same[0].type))

    def _parsed(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        parse = self._parsers[name]
        values = ([cell and parse(cell) for cell in chunk.to_pylist()] for chunk in cells.chunks)
        return join_columns([pa.table({name: typed_array(piece)}) for piece in values], [name])[name]

    def _find(self, location: str | os.PathLike[str]) -> Iterator[tuple[Tree, str]]:
        """Yield the files that a file's name, a folder or a pattern stands for."""
        full = full_location(location)
        folder, _, name = full.rpartition("/")
        is_table = split_extension(name)[1] in TABLE_EXTENSIONS
        if is_table and (tree := open_tree(folder or "/")).is_file(name):
            yield tree, name
            return
        if not os.path.lexists(full) and is_pattern(full):
            root, pattern = split_pattern(full)
            try:
                starts = matches(tree := open_tree(root), expand_braces(pattern))
            except MissingError:
                raise MissingError(f"{os.fspath(location)} matches nothing, in whole or in part. Check it.") from None
        elif "." in name and not (is_table or is_remote(full) or os.path.isdir(full)):
            raise UsageError(
                f"{os.fspath(location)} is not a .parquet, .csv, .tsv, .jsonl or .json file. Save it as one."
            )
        else:
            tree, starts = open_tree(full), [""] * (is_remote(full) or os.path.isdir(full))
        named = [path for path in starts if path and tree.is_file(path)]
        found = [path for start in sorted({*starts} - {*named}) for path in _files_below(tree, start, set())]
        # Beside other tables, a folder's JSON files are a downloader's records or a dataset's settings.
        documents = {path for path in found if path.lower().endswith(".json")}
        if documents and len(documents) < len(found):
            found = [path for path in found if path not in documents]
            self.notes.append(
                f"Left out {counted(len(documents), '.json file')}, such as {min(documents)}. Name any to add."
            )
        paths = sorted(path for path in named + found if split_extension(path)[1] in TABLE_EXTENSIONS)
        if not paths:
            raise MissingError(f"{os.fspath(location)} does not exist, or holds no table. Check the path.")
        yield from ((tree, path) for path in paths)

    def _open(self, tree: Tree, path: str, label: str) -> list[_InputFile]:
        extension = split_extension(path)[1]
        if extension not in _PARQUET:
            with _explained(label):
                stretches = enumerate(self._from_text(tree, path, is_csv := extension in _SEPARATED))
                return [self._set_aside(_held(_stretch(label, n), each, is_csv)) for n, each in stretches]

        @contextmanager
        def opened() -> Iterator[pq.ParquetFile]:
            with _explained(label), tree.open(path) as file, reading(file, label):
                check_footer(file)
                yield pq.ParquetFile(file)

        def read(groups: list[int], names: list[str]) -> pa.Table:
            with opened() as parquet:
                paths = [f"{n}.path" if _is_image_cell(schema.field(n).type) else n for n in names]
                return parquet.read_row_groups(groups, paths)

        with opened() as parquet:
            schema, footer = parquet.schema_arrow, parquet.metadata
            rows = np.array([footer.row_group(group).num_rows for group in range(footer.num_row_groups)], np.int64)
        stretches_of_groups = split_by((np.cumsum(rows) - rows) // partitioning.PART_ROWS, np.arange(len(rows)))
        return [
            _InputFile(_stretch(label, n), schema, int(rows[groups].sum()), partial(read, groups.tolist()))
            for n, groups in stretches_of_groups
        ]

    def _set_aside(self, part: _InputFile) -> _InputFile:
        """Move parsed text to a temporary file, once there is much of it."""
        self._text_rows += part.rows
        if self._text_rows <= partitioning.PART_ROWS:
            return part
        spill = self._spill = self._spill or Spill(on_disk=True)
        spill.add(number := self._text_rows, part.read(part.schema.names))
        return part._replace(read=lambda names: spill.get(number)[0].select(names))

    def _from_text(self, tree: Tree, path: str, is_csv: bool) -> Iterator[pa.Table]:
        reader = RowReader(tree, path, self._options, self._naming_columns)
        rows, pieces, names = reader.rows(), [], dict[str, None]()
        while numbered := list(islice(rows, _PIECE_ROWS)):
            piece = []
            for number, row in numbered:
                if isinstance(row, str):
                    raise BadInputError(f"at line {number}, {row}")
                piece.append(row)
            own = dict.fromkeys(chain.from_iterable(piece))
            check_width(len(names := names | own))
            if odd := [name for name in own if name and not is_field_name(name)]:
                raise BadInputError(f"{odd[0]!r:.200} cannot name a field; use 1 to 128 printable characters")
            if is_csv:
                pieces.append(pa.table({name: text_array([str(row[name]) or None for row in piece]) for name in own}))
            else:
                pieces.append(metadata_table(piece, own))
            if len(pieces) * _PIECE_ROWS >= partitioning.PART_ROWS:
                yield pa.table(join_columns(pieces, names))
                pieces = []
        self._cell_types.include(reader.types)
        if pieces:
            yield pa.table(join_columns(pieces, names))


def redacted_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Take passwords and signatures out of the addresses in a column of text, as out of a source's metadata."""
    if _plain(column.type) != pa.string():
        return column
    texts, chunks = column.cast(pa.large_string()), []
    if not pc.any(pc.match_substring_regex(texts, r"://\S*[@=]")).as_py():
        return column
    for start in range(0, len(texts), _PIECE_ROWS):
        piece = texts[start : start + _PIECE_ROWS].to_pylist()
        chunks.append(pa.array([text and without_secrets(text) for text in piece], pa.string()))
    return pa.chunked_array(chunks)


def in_one_type(name: str, columns: Mapping[str, pa.ChunkedArray], remedy: str) -> list[pa.ChunkedArray]:
    """Cast pieces of a column, given by where they are, to a type that holds them all."""
    if len({column.type for column in columns.values()}) == 1:
        return list(columns.values())
    gaps = {where for where, each in columns.items() if each.null_count == len(each) or kind_of(each) == PLACEHOLDER}
    types = {_plain(column.type): where for where, column in columns.items() if where not in gaps}
    try:
        if types.keys() == {pa.string(), pa.list_(pa.string())}:
            return [conform(column.cast(_plain(column.type)), TEXTS, len(column)) for column in columns.values()]
        schemas = [pa.schema([(name, kind)]) for kind in types or [pa.string()]]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        if kind == pa.string():
            return [column.cast(pa.large_string()) for column in columns.values()]
        return [
            pa.chunked_array([pa.nulls(len(column), kind)]) if where in gaps else column.cast(kind)
            for where, column in columns.items()
        ]
    except pa.ArrowException:
        found = " and ".join(f"{type_name(kind)} {where}" for kind, where in types.items())
        cause = next(filter(None, (text_warning(name, column) for column in columns.values())), None)
        raise UsageError(f"{name!r:.200} is {found}. {cause or remedy}") from None


def as_field(column: pa.ChunkedArray, name: str) -> tuple[pa.Array, pa.DataType]:
    """Return a column's values in one array, with NaN as null; and the type in which they are stored."""
    try:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.schema([("value", _plain(column.type))]).empty_table(), sink)
        stored = pq.read_schema(pa.BufferReader(sink.getvalue())).types[0]
        # One array of text may hold more than the 2 GiB that `string` can.
        column = column.cast(pa.large_string() if stored == pa.string() else stored)
        if pa.types.is_floating(stored):  # to SQL, NaN is above every number
            column = pc.if_else(pc.is_nan(column), None, column)
        return column.combine_chunks(), stored
    except pa.ArrowException as error:
        raise UsageError(
            f"The column {name!r:.200} cannot be stored ({cause_of(error)}). Convert it, or leave it out of --columns."
        ) from None


def _files_below(tree: Tree, folder: str, links: set[str]) -> Iterator[str]:
    """Yield the tables in a folder and its subfolders. A cache's own files are none."""
    try:
        listing = tree.listing(folder)
    except BadInputError as error:
        raise MissingError(f"{tree.url(folder)} cannot be listed: {error}. Check the path.") from None
    if CACHE_MARKER not in listing.files:
        yield from (join(folder, name) for name in listing.files if split_extension(name)[1] in TABLE_EXTENSIONS)
        for inner in (join(folder, name) for name in sorted(listing.folders)):
            if tree.enters(inner, links):
                yield from _files_below(tree, inner, links)


def _stretch(label: str, number: int) -> str:
    return f"{label} (part {number + 1})" if number else label


def _held(label: str, table: pa.Table, is_csv: bool = False) -> _InputFile:
    return _InputFile(label, table.schema, len(table), table.select, is_csv)


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except NotATableError:
        raise UsageError(
            f"{label} has no rows under a column that names the samples. Call that column path, key or id, "
            "or name it as in --on path=COLUMN."
        ) from None
    except BadInputError as error:
        raise LatentCacheError(f"{label} cannot be read: {error}. Nothing was added.") from None


def _is_image_cell(kind: pa.DataType) -> bool:
    """Tell whether this is how `datasets` writes an image. Only its path is of use."""
    return pa.types.is_struct(kind) and {field.name for field in kind} in ({"path"}, {"bytes", "path"})


def _unescaped(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if cells.type != pa.string() or not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"^'({FORMULA.pattern})", r"\1")


def _plain(kind: pa.DataType) -> pa.DataType:
    """Return the plain form of a type: libraries spell text and lists in several ways."""
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type))
    same = {"large_string": pa.string(), "string_view": pa.string(), "halffloat": pa.float32()}
    return (same | {"large_binary": pa.binary(), "binary_view": pa.binary()}).get(str(kind), kind)


def _from_memory(table: Any) -> pa.Table:
    try:
        return pa.table(table)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"The table cannot be read ({cause_of(error)}). Give a file, an Arrow table, or a DataFrame with one type "
            "in each column."
        ) from None
