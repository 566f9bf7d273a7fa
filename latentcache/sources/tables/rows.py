"""Reads the rows of a metadata file: CSV, JSON, JSON Lines or parquet."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.images.headers import not_an_image
from latentcache.sources.files.names import is_image, split_extension
from latentcache.sources.files.text import WINDOWS_1252, declared_encoding, is_western, unknown_encoding
from latentcache.sources.files.trees import Tree
from latentcache.sources.tables.columns import FILE_COLUMNS, Row, simplified
from latentcache.sources.tables.parquet import metadata_rows

# Where in the file, and the row or why it cannot be read.
Rows = Iterator[tuple[int, Row | str]]

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30  # how far down the header is looked for
_JSON = json.JSONDecoder(strict=False)  # people type line breaks and tabs into captions
_NOT_SPACE = re.compile(r"[^\s\x1a\ufeff]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})((\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?")
_NO_NUMBER = ("", "nan", "inf", "-inf", "na", "n/a", "#n/a", "null", "none")


class NotATableError(BadInputError):
    """The file is sound, but is not a list of images."""


class RowReader:
    """The rows of one file. A fault of the whole file raises `BadInputError`."""

    def __init__(self, tree: Tree, path: str, image_column: str | None) -> None:
        self._tree, self._path = tree, path
        self._file_columns = (simplified(image_column),) if image_column else FILE_COLUMNS
        self._encoding = "utf-8"
        self.warning: str | None = None
        self.numeric: set[str] = set()  # the columns of a CSV that hold nothing but numbers, still as text

    def rows(self) -> Rows:
        extension = split_extension(self._path)[1]
        with self._tree.open(self._path) as file:
            if reason := not_an_image(file.read(256)):
                raise BadInputError(reason)
        if extension == ".parquet":
            return enumerate(metadata_rows(self._tree, self._path), 1)
        self._choose_encoding()
        return self._csv() if extension in (".csv", ".tsv") else self._json(extension)

    def _choose_encoding(self) -> None:
        with self._tree.open(self._path) as file:
            declared = declared_encoding(file.read(4096))
            self._encoding = declared or "utf-8"
            for encoding in [declared] if declared else ["utf-8", "cp1252"]:
                file.seek(0)
                decoder = codecs.getincrementaldecoder(encoding)()
                try:
                    while block := file.read(limits.MIB):
                        decoder.decode(block)
                        if encoding == "cp1252" and not is_western(block):
                            raise unknown_encoding("it")
                    decoder.decode(b"", final=True)
                except UnicodeError:
                    continue
                self._encoding, self.warning = encoding, WINDOWS_1252 if encoding == "cp1252" else None
                return
        raise unknown_encoding("it")

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self._tree.open(self._path), self._encoding, newline="") as file:
            while line := file.readline(limits.ROW_BYTES + 1):
                if len(line) > limits.ROW_BYTES:
                    raise BadInputError(limits.too_large("a line", limits.ROW_BYTES))
                yield line.lstrip("\ufeff")  # files that were joined keep their marks

    def _json(self, extension: str) -> Rows:
        """Either extension is found on both one document and one row a line."""
        if extension != ".json":
            first = next((line.strip() for line in self._lines() if line.strip()), "")
            if first != "{" and not first.startswith("["):
                return self._json_lines()
        text = self._tree.read(self._path, limits.DOCUMENT_BYTES, "it").decode(self._encoding)
        try:
            values = _json_values(text)
        except json.JSONDecodeError as error:
            raise BadInputError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
        return _document_rows(values[0] if len(values) == 1 else values, self._file_columns)

    def _json_lines(self) -> Rows:
        for number, line in enumerate(self._lines(), 1):
            if line := line.strip().rstrip(",\x1a"):
                try:
                    row = parse_json(line)
                except (json.JSONDecodeError, BadInputError):
                    row = None
                yield number, row if isinstance(row, dict) else "the line is not a JSON object"

    def _csv(self) -> Rows:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        skipped, separator, header = self._find_header()
        named = [name for name in header if name]
        if repeated := [name for name in set(named) if named.count(name) > 1]:
            raise BadInputError(f"the header has the column {repeated[0][:40]!r} twice")
        failures = []
        for quoting in ("strict", "spaced", "none") if separator == "\t" else ("strict", "spaced"):
            try:
                self.numeric = _numeric_columns(named, self._records(skipped, separator, header, quoting))
                return self._records(skipped, separator, header, quoting)
            except BadInputError as error:
                failures.append(error)
        raise failures[0]

    def _find_header(self) -> tuple[int, str, list[str]]:
        """The number of lines up to and including the header, the separator, and the column names."""
        lines = list(islice(self._lines(), _TITLE_LINES))
        candidates = []
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS:
                header = _split(line, separator)
                if any(map(is_image, header)):
                    continue
                below = next((cells for rest in lines[number:] if any(cells := _split(rest, separator))), [])
                known = any(simplified(name) in self._file_columns for name in header)
                if known or (len(header) > 1 and all(header[:2]) and any(map(is_image, below))):
                    candidates.append((known, sum(map(bool, header)), -number, separator, header))
        if not candidates:
            raise NotATableError("it has no header with a file_name column")
        *_, number, separator, header = max(candidates, key=lambda candidate: candidate[:3])
        return -number, separator, header

    def _records(self, skipped: int, separator: str, header: list[str], quoting: str) -> Rows:
        lines: Iterator[str] = islice(self._lines(), skipped, None)
        if quoting == "spaced":  # columns lined up with spaces after the closing quotes
            lines = map(partial(re.compile(f'" +(?={re.escape(separator)}|\\r?$)').sub, '"'), lines)
        quote = None if quoting == "none" else '"'
        reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
        number = skipped + 1
        try:
            for record in reader:
                cells = [cell.strip().rstrip("\0") for cell in record]
                if any(cell.strip("\x1a") for cell in cells) and cells != header:
                    yield number, _csv_row(header, cells)
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            remedy = 'put the whole field in quotes, and write " as ""'
            raise BadInputError(f"line {number} has a stray quote; {remedy}") from error


def parse_json(text: str) -> Any:
    values = _json_values(text)
    if len(values) != 1:
        raise json.JSONDecodeError("Expecting one value", text, 0)
    return values[0]


def _json_values(text: str) -> list[Any]:
    """One value, or several with only space between them."""
    values, position = [], 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = _JSON.raw_decode(text, start.start())
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError) as error:
            raise BadInputError("the JSON is nested too deeply, or holds an endless number") from error
        values.append(value)
    return values


def _document_rows(document: Any, file_columns: tuple[str, ...]) -> Rows:
    """A list of rows, one row, or kohya's object of rows keyed by image."""
    if isinstance(document, dict):
        if any(simplified(key) in file_columns and isinstance(value, str) for key, value in document.items()):
            document = [document]
        elif any(is_image(key) or _is_kohya_row(value) for key, value in document.items()):
            rows = ((key, value if isinstance(value, dict) else {"caption": value}) for key, value in document.items())
            document = [{**row, "image_path": key} for key, row in rows]
    if not isinstance(document, list) or not any(isinstance(row, dict) for row in document):
        raise NotATableError("it is neither a list of rows nor an object keyed by image")
    return enumerate((row if isinstance(row, dict) else "the row is not a JSON object" for row in document), 1)


def _is_kohya_row(value: Any) -> bool:
    return isinstance(value, dict) and any(simplified(key) in ("caption", "tags") for key in value)


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def as_number(cell: str) -> int | float | None:
    """A cell of a numeric column."""
    return json.loads(cell) if _NUMBER.fullmatch(cell) else None


def _numeric_columns(columns: list[str], rows: Rows) -> set[str]:
    possible, certain = set(columns), set()
    for _, row in rows:
        if isinstance(row, str):
            continue
        for name in list(possible):
            if _NUMBER.fullmatch(row[name]):
                certain.add(name)
            elif row[name].lower() not in _NO_NUMBER:
                possible.remove(name)
    return possible & certain


def _csv_row(header: list[str], cells: list[str]) -> Row | str:
    last = max(index for index, name in enumerate(header) if name)
    if any(cells[last + 1 :]):
        return "the row has more fields than the header; put quotes around fields that hold the separator"
    cells += [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
