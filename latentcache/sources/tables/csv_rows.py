"""CSV as spreadsheets save it and people type it."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.files.names import is_media
from latentcache.sources.tables.columns import NotATableError, Row, Rows, simplified

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30  # how far down the header is looked for
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})((\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?")
_THOUSANDS = {
    mark: re.compile(rf"-?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+(\{other}[0-9]+)?") for mark, other in (".,", ",.")
}
_DECIMAL_COMMA = re.compile(r"-?(0|[1-9][0-9.]*),[0-9]+")
_NO_NUMBER = ("", "nan", "inf", "-inf", "na", "n/a", "#n/a", "null", "none")


class _HeaderLine(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]  # empty for a column that has none


def csv_rows(
    lines: Callable[[], Iterator[str]], file_columns: tuple[str, ...], decimal_mark: str | None
) -> tuple[Rows, set[str], list[str]]:
    """The rows, all text; the columns of nothing but numbers; and those of them whose points may mark thousands.

    `lines` starts again at each call.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    header = _find_header(list(islice(lines(), _TITLE_LINES)), file_columns)
    named = [name for name in header.names if name]
    repeated = [name for name in named if named.count(name) > 1]
    if repeated:
        raise BadInputError(f"the header has the column {repeated[0][:40]!r} twice")
    failures = []
    for quoting in ("strict", "spaced", "none") if header.separator == "\t" else ("strict", "spaced"):
        try:
            numeric, doubtful = _numeric_columns(named, _records(lines(), header, quoting), decimal_mark)
            return _records(lines(), header, quoting), numeric, doubtful
        except BadInputError as error:
            failures.append(error)
    raise failures[0]


def as_number(cell: str, decimal_mark: str | None = None) -> int | float | None:
    """A cell of a numeric column."""
    cell = _plainly(cell, decimal_mark)
    return json.loads(cell) if _NUMBER.fullmatch(cell) else None


def _plainly(cell: str, decimal_mark: str | None) -> str:
    """A number with a decimal point, and without marks for thousands."""
    if decimal_mark is None:
        return cell
    thousands = "." if decimal_mark == "comma" else ","
    cell = cell.replace(thousands, "") if _THOUSANDS[thousands].fullmatch(cell) else cell
    return cell.replace(",", ".") if decimal_mark == "comma" else cell


def _find_header(lines: list[str], file_columns: tuple[str, ...]) -> _HeaderLine:
    """One with a known file column is best, then the widest, then the first."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = _split(line, separator)
            if any(map(is_media, names)):
                continue
            rows_below = (_split(rest, separator) for rest in lines[number:])
            first_row = next((cells for cells in rows_below if any(cells)), [])
            known = any(simplified(name) in file_columns for name in names)
            if known or (len(names) > 1 and all(names[:2]) and any(map(is_media, first_row))):
                merit = (known, sum(map(bool, names)))
                candidates.append((merit, _HeaderLine(number, separator, names)))
    if not candidates:
        raise NotATableError("it has no header with a file_name column")
    _, header = max(candidates, key=lambda candidate: candidate[0])
    return header


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _records(lines: Iterator[str], header: _HeaderLine, quoting: str) -> Rows:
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
            if any(cell.strip("\x1a") for cell in cells) and cells != header.names:
                yield number, _csv_row(header.names, cells)
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        remedy = 'put the whole field in quotes, and write " as ""'
        raise BadInputError(f"line {number} has a stray quote; {remedy}") from error


def _numeric_columns(columns: list[str], rows: Rows, decimal_mark: str | None) -> tuple[set[str], list[str]]:
    possible, certain = set(columns), set()
    grouped, fractions = set[str](), set[str]()  # the columns with a cell such as 1.200, and such as 1.25
    has_commas = False
    for _, row in rows:
        if isinstance(row, str):
            continue
        for name in list(possible):
            cell = _plainly(str(row[name]), decimal_mark)
            if _NUMBER.fullmatch(cell):
                certain.add(name)
                if "." in cell and name not in fractions:
                    (grouped if _THOUSANDS["."].fullmatch(cell) else fractions).add(name)
            elif cell.lower() not in _NO_NUMBER:
                possible.remove(name)
                has_commas = has_commas or _DECIMAL_COMMA.fullmatch(cell) is not None
    doubtful = sorted(possible & grouped - fractions) if has_commas and decimal_mark is None else []
    return possible & certain, doubtful


def _csv_row(header: list[str], cells: list[str]) -> Row | str:
    last = max(index for index, name in enumerate(header) if name)
    if any(cells[last + 1 :]):
        return "the row has more fields than the header; put quotes around fields that hold the separator"
    cells += [""] * (len(header) - len(cells))
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
