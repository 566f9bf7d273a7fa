"""Reads the rows of a metadata file, as people and programs write it: CSV, JSON, JSON Lines or parquet.

DuckDB's CSV reader is not used: it misreads titles above the header, and mixed line ends.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from latentcache import limits
from latentcache.cells import CellTypes, is_placeholder
from latentcache.errors import BadInputError
from latentcache.media.images.headers import not_an_image
from latentcache.sources.captions import find_encoding, tidy
from latentcache.sources.names import is_media, join, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    NotATableError,
    Row,
    Rows,
    check_width,
    repeated_column,
    simplified,
)
from latentcache.sources.tables.parquet import metadata_rows
from latentcache.sources.trees import Tree

_MOST_EQUAL_LINES = 1 << 20  # a spreadsheet may save all its empty rows
_PART_NUMBER = re.compile(r"[-_. ]*\d+(-of-\d+)?$")  # as in `scores-00001-of-00004`

FILE_LISTS = ("videos.txt", "images.txt")  # line by line, with the prompts in a file beside them
_PROMPT_LISTS = ("prompt.txt", "prompts.txt")

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30  # how far down the header is looked for

_JSON = json.JSONDecoder(strict=False)  # people type line breaks and tabs into captions
_NOT_SPACE = re.compile(r"[^\s\x1a\ufeff]")


def prompt_list(names: Collection[str]) -> str | None:
    """Return the list of prompts among a folder's files."""
    return next((name for name in _PROMPT_LISTS if name in names), None)


class RowReader:
    """The rows of one file. A fault of the whole file raises `BadInputError`."""

    def __init__(
        self,
        tree: Tree,
        path: str,
        options: SourceOptions,
        file_columns: tuple[str, ...] = FILE_COLUMNS + VIDEO_COLUMNS,
    ) -> None:
        self._tree, self._path, self._stated_encoding = tree, path, options.text_encoding
        self._file_columns = (simplified(options.image_column),) if options.image_column else file_columns
        self._options, self._encoding = options, "utf-8"
        self.types = CellTypes()  # of a CSV, whose rows hold text
        self.parsers = self.types.parsers()

    def rows(self) -> Rows:
        extension = split_extension(self._path)[1]
        with self._tree.open(self._path) as file:
            if reason := not_an_image(file.read(256)):
                raise BadInputError(reason)
            if extension == ".parquet":
                return enumerate(metadata_rows(self._tree, self._path, self._options), 1)
            file.seek(0)
            self._encoding = find_encoding(file, "it", self._stated_encoding)
        if self._path.rpartition("/")[2] in FILE_LISTS:
            return self._listed_rows()
        if extension in (".csv", ".tsv", ".txt"):
            rows, self.types = _csv_rows(self._lines, self._file_columns, self._options.decimal_mark)
            self.parsers = self.types.parsers()
            return rows
        if extension != ".json" and not self._starts_a_document():
            return _within_limit(_json_line_rows(self._lines()))
        text = self._tree.read(self._path, limits.DOCUMENT_BYTES, "it").decode(self._encoding)
        name = split_extension(self._path.rpartition("/")[2])[0]
        return _within_limit(_json_document_rows(text, self._file_columns, _PART_NUMBER.sub("", name) or "value"))

    def _listed_rows(self) -> Rows:
        """Read the two lists of CogVideoX and finetrainers, in which line n of the prompts is about file n."""
        folder = self._path.rpartition("/")[0]
        if not (name := prompt_list(self._tree.listing(folder).files)):
            raise BadInputError(f"it has no {' or '.join(_PROMPT_LISTS)} beside it; give its folder as the source")
        other = RowReader(self._tree, join(folder, name), self._options)
        with self._tree.open(other._path) as file:
            other._encoding = find_encoding(file, printable(name), self._stated_encoding)
        files, prompts = list(filter(None, map(tidy, self._lines()))), list(map(tidy, other._lines()))
        if sum(map(bool, prompts)) == len(files):
            prompts = list(filter(None, prompts))
        if len(prompts) < len(files) or any(prompts[len(files) :]):
            raise BadInputError(
                f"it lists {len(files):,} files, and {name} has {sum(map(bool, prompts)):,} prompts; "
                "give each file one line in both"
            )
        column = self._options.image_column or "file_name"
        return enumerate(({column: file, "prompt": prompt} for file, prompt in zip(files, prompts, strict=False)), 1)

    def _starts_a_document(self) -> bool:
        """Tell whether a `.jsonl` file holds one document after all."""
        first, *more = list(islice(filter(None, map(str.strip, self._lines())), 2)) or [""]
        return first == "{" or first.startswith("[") or (not more and re.search(r"\}\s*\{", first) is not None)

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self._tree.open(self._path), self._encoding, newline="") as file:
            previous, repeats = "", 0
            while line := file.readline(limits.ROW_BYTES + 1):
                if len(line) > limits.ROW_BYTES:
                    raise BadInputError(limits.too_large("a line", limits.ROW_BYTES))
                previous, repeats = line, repeats + 1 if line == previous else 0
                if repeats > _MOST_EQUAL_LINES:
                    raise BadInputError(f"it repeats one line {repeats:,} times; remove those")
                yield line.lstrip("\ufeff")  # files that were joined keep their marks


def _within_limit(rows: Rows) -> Rows:
    for number, row in rows:
        if not isinstance(row, str):
            check_width(len(row))
        yield number, row


class _HeaderLine(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]  # empty for a column that has none


def _csv_rows(
    lines: Callable[[], Iterator[str]], file_columns: tuple[str, ...], decimal_mark: str | None
) -> tuple[Rows, CellTypes]:
    """Return the rows, all text, and what their cells stand for. `lines` starts again at each call."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    header = _find_header(list(islice(lines(), _TITLE_LINES)), file_columns)
    if (repeated := repeated_column(filter(None, header.names))) is not None:
        raise BadInputError(f"the header has the column {repeated[:40]!r} twice")
    failures = []
    for quoting in ("strict", "spaced", "none") if header.separator == "\t" else ("strict", "spaced"):
        types = CellTypes(decimal_mark, header.separator)
        try:
            for _, row in _csv_records(lines(), header, quoting):
                if not isinstance(row, str):
                    types.see(row)
            return _csv_records(lines(), header, quoting), types
        except BadInputError as error:
            failures.append(error)
    raise failures[0]


def _find_header(lines: list[str], file_columns: tuple[str, ...]) -> _HeaderLine:
    """Find the header line. One with a known file column is best, then the widest, then the first."""
    candidates, widest = [], 0
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = _split_cells(line, separator)
            widest = max(widest, width := sum(map(bool, names)))
            if width > limits.COLUMNS or any(map(is_media, filter(None, names))):
                continue
            rows_below = (_split_cells(rest, separator) for rest in lines[number:])
            first_row = next((cells for cells in rows_below if any(cells)), [])
            known = any(simplified(name) in file_columns for name in names)
            if known or (len(names) > 1 and all(names[:2]) and any(map(is_media, first_row))):
                merit = (known, width)
                candidates.append((merit, _HeaderLine(number, separator, names)))
    if not candidates:
        check_width(widest)
        raise NotATableError("it has no header with a file_name column")
    _, header = max(candidates, key=lambda candidate: candidate[0])
    last = max(index for index, name in enumerate(header.names) if name)  # spreadsheets pad with empty columns
    check_width(last + 1)
    return header._replace(names=header.names[: last + 1])


def _split_cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _csv_records(lines: Iterator[str], header: _HeaderLine, quoting: str) -> Rows:
    lines = islice(lines, header.line, None)
    if quoting == "spaced":  # columns lined up with spaces after the closing quotes
        quote_and_spaces = re.compile(f'" +(?={re.escape(header.separator)}|\\r?$)')
        lines = map(partial(quote_and_spaces.sub, '"'), lines)
    quote = None if quoting == "none" else '"'
    reader = csv.reader(lines, delimiter=header.separator, quotechar=quote, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for record in reader:
            cells = [cell.strip().rstrip("\0") for cell in record]
            if any(cell.strip("\x1a") for cell in cells) and cells[: len(header.names)] != header.names:
                yield number, _csv_row(header.names, cells)
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        remedy = 'put the whole field in quotes, and write " as ""'
        raise BadInputError(f"line {number} has a stray quote; {remedy}") from error


def _csv_row(header: list[str], cells: list[str]) -> Row | str:
    if any(cells[len(header) :]):
        return "the row has more fields than the header; put quotes around fields that hold the separator"
    cells += [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _json_line_rows(lines: Iterable[str]) -> Rows:
    """Read JSON Lines, where a bad line spoils only its own row."""
    for number, line in enumerate(lines, 1):
        text = line.strip().rstrip(",\x1a")
        if text:
            try:
                row = parse_json(text)
            except (json.JSONDecodeError, BadInputError):
                row = None
            yield number, row if isinstance(row, dict) else "the line is not a JSON object"


def _json_document_rows(text: str, file_columns: tuple[str, ...], value_column: str) -> Rows:
    """Read a list of rows, rows one after another, kohya's object of rows keyed by image, or COCO's two lists.

    In an object keyed by image, bare text is the caption. Bare numbers go under `value_column`.
    """
    try:
        values = _json_values(text, limits.DOCUMENT_VALUES)
    except json.JSONDecodeError as error:
        raise BadInputError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    document = values[0] if len(values) == 1 else values
    if isinstance(document, dict):
        if all(isinstance(document.get(key), list) for key in ("images", "annotations")):
            document = _coco_rows(document["images"], document["annotations"])
        elif any(simplified(key) in file_columns and isinstance(value, str) for key, value in document.items()):
            document = [document]
        elif any(is_media(key) or _is_kohya_row(value) for key, value in document.items()):
            column = value_column if _holds_numbers(document.values()) else "caption"
            rows = ((key, value if isinstance(value, dict) else {column: value}) for key, value in document.items())
            document = [{**row, "image_path": key} for key, row in rows]
        elif _is_one_row(document):
            document = [document]
    if not isinstance(document, list) or not any(isinstance(row, dict) for row in document):
        raise NotATableError("it is neither a list of rows nor an object keyed by image")
    return enumerate((row if isinstance(row, dict) else "the row is not a JSON object" for row in document), 1)


def parse_json(text: str) -> object:
    values = _json_values(text, limits.ROW_VALUES)
    if len(values) != 1:
        raise json.JSONDecodeError("Expecting one value", text, 0)
    return values[0]


def _json_values(text: str, most: int) -> list[object]:
    """Parse one value, or several with only space between them. `most` counts the values inside them too."""
    if len(text) > most and _has_more_values(text, most):
        raise BadInputError(f"its JSON has more than {most:,} values; save it as JSON Lines, with short rows")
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


def _has_more_values(text: str, most: int) -> bool:
    """Count the commas and opening brackets outside strings, a block at a time."""
    count, in_string, escape = 0, 0, ""
    for start in range(0, len(text), limits.MIB):
        block = (escape + text[start : start + limits.MIB]).replace("\\\\", "").replace('\\"', "")
        escape, parts = "\\" * block.endswith("\\"), block.split('"')
        count += sum(map("".join(parts[in_string::2]).count, ",[{"))
        if count > most:
            return True
        in_string = (in_string + len(parts) - 1) % 2
    return False


def _coco_rows(images: list[object], annotations: list[object]) -> list[object]:
    captions: dict[str, list[object]] = {}
    for note in annotations:
        if isinstance(note, dict) and "caption" in note:
            captions.setdefault(str(note.get("image_id")), []).append(_one_line(note["caption"]))
    return [{**row, "caption": captions.get(str(row.get("id")))} if isinstance(row, dict) else row for row in images]


def _one_line(caption: object) -> object:
    return " ".join(caption.split()) if isinstance(caption, str) else caption


def _is_one_row(document: dict[str, object]) -> bool:
    names_a_file = any(isinstance(value, str) and is_media(value) for value in document.values())
    return names_a_file and any(simplified(key) in CAPTION_COLUMNS for key in document)


def _holds_numbers(values: Iterable[object]) -> bool:
    """Tell whether most of these are numbers, true and false, or lists of them. Gaps do not count."""
    firsts = (value[0] if isinstance(value, list) and value else value for value in values)
    numbers = [isinstance(value, int | float) for value in firsts if value is not None and not is_placeholder(value)]
    return 2 * sum(numbers) > len(numbers)


def _is_kohya_row(value: object) -> bool:
    return isinstance(value, dict) and any(simplified(key) in ("caption", "tags") for key in value)
