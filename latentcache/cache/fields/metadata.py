"""What shards say of their samples, as Arrow columns: the base ones, and a source's metadata, which is any JSON."""

import binascii
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentcache.cache.column import is_field_name
from latentcache.cache.fields.manifest import NUMBER_TYPES, PLACEHOLDER, TEXTS, common_type, commonest
from latentcache.cache.fields.parquet import type_name
from latentcache.cells import NUMBER, PLACEHOLDERS, is_placeholder
from latentcache.hashing import ID

BASE_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("key", "id", "source", "path", "subset")]
    + [(name, pa.int64()) for name in ("width", "height", "frames")]
    + [("caption", pa.string())]
)
_HEX_DIGITS = 2 * ID.itemsize
_TYPE_NAMES = {type(None): "null", bool: "bool", int: "int64", float: "double"}
_WRITTEN_NUMBER = (
    r"^[-+−($€£]?\s?(\p{Nd}+([.,'’\s\x{a0}\x{202f}]\p{Nd}{3})*([.．,]\p{Nd}*)?|[.,]\p{Nd}+)([eE][-+]?\d+)?\s?[-)%€]?$"
)
_TEXTS = (pa.string(), pa.large_string())
_PROBED_VALUES = 1024
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def metadata_table(rows: Sequence[Mapping[str, Any]], names: Iterable[str] | None = None) -> pa.Table:
    """Make a column for each of `names`, or for each name in the rows. A row that lacks one has a null."""
    if names is None:
        names = _commonest(Counter(chain.from_iterable(rows)))
    return table_of({name: typed_array([row.get(name) for row in rows]) for name in names}, len(rows))


def join_pieces(pieces: Sequence[pa.Table]) -> pa.Table:
    """Put several of those tables one below another. Each column gets a type that holds all its values."""
    counts: Counter[str] = Counter()
    for piece in pieces:
        counts.update(dict.fromkeys(piece.column_names, len(piece)))
    return table_of(join_columns(pieces, _commonest(counts)), sum(map(len, pieces)))


def join_columns(pieces: Sequence[pa.Table], names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """Do the same for these columns, however many they are."""
    by_name = [dict(zip(piece.column_names, piece.columns, strict=True)) for piece in pieces]
    columns = {}
    for name in names:
        kind = common_type(kind_of(piece[name]) for piece in by_name if name in piece)
        parts = (conform(each.get(name), kind, len(piece)) for each, piece in zip(by_name, pieces, strict=True))
        columns[name] = pa.chunked_array([chunk for part in parts for chunk in part.chunks], arrow_type(kind))
    return columns


def conform(column: pa.ChunkedArray | None, kind: str, rows: int) -> pa.ChunkedArray:
    """Convert a column to a type that is at least as wide. None gives nulls."""
    wanted = arrow_type(kind)
    if column is None or column.null_count == rows:
        return pa.chunked_array([pa.nulls(rows, wanted)])
    if column.type == wanted:
        return column
    if kind == "string":
        return pa.chunked_array([_as_text(column.to_pylist())])
    if kind == TEXTS and column.type == pa.string():
        return pa.chunked_array([pa.array(_as_lists(column.to_pylist()), wanted)])
    if kind_of(column) == PLACEHOLDER:
        return pa.chunked_array([pa.nulls(rows, wanted)])
    return column.cast(wanted, safe=False)


def kind_of(column: pa.ChunkedArray) -> str:
    """Name a column's type for `common_type`."""
    if column.type in _TEXTS and (values := column.drop_null()) and is_placeholder(values[0].as_py()):
        return "string" if len(_without_placeholders(values)) else PLACEHOLDER
    return type_name(column.type)


def text_warning(name: str, column: pa.ChunkedArray, may_be_codes: bool = False) -> str | None:
    """Say why a column of what are mostly numbers is text. With `may_be_codes`, digits alone need no reason."""
    if column.type not in _TEXTS:
        return None
    first = _without_placeholders(column.drop_null()[:_PROBED_VALUES])
    if not len(first) or pc.mean(pc.match_substring_regex(first, _WRITTEN_NUMBER)).as_py() < 0.5:
        return None
    values = _without_placeholders(column.drop_null())
    if may_be_codes and pc.all(pc.ascii_is_decimal(values)).as_py():
        return None
    # From the loosest form to the strictest, since the oddest value is the likeliest cause.
    forms = (_WRITTEN_NUMBER, rf"^({NUMBER.pattern}|-?\d+,\d+)$", f"^({NUMBER.pattern})$", r"^\d+$")
    unlike = (values.filter(pc.invert(pc.match_substring_regex(values, form))) for form in forms)
    odd = next(filter(len, unlike), values)
    return (
        f"The field {name!r} is text, because of {odd[0].as_py()!r:.40}. If it holds numbers, write them in at most "
        "18 digits, without quotes, spaces, units or leading zeros, and for a CSV give --decimal-mark comma or point."
    )


def table_of(columns: Mapping[str, Any], rows: int) -> pa.Table:
    """Make a table that keeps its length even without columns."""
    return pa.table(dict(columns)) if columns else pa.table({"": pa.nulls(rows)}).select([])


def text_array(texts: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON allows
        return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())


def arrow_type(kind: str) -> pa.DataType:
    return pa.list_(arrow_type(kind[len("list<") : -1])) if kind.startswith("list<") else pa.type_for_alias(kind)


def to_hex(ids: np.ndarray) -> pa.Array:
    offsets = np.arange(len(ids) + 1, dtype=np.int32) * _HEX_DIGITS
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets), pa.py_buffer(binascii.hexlify(ids.tobytes())))


def from_hex(column: pa.ChunkedArray) -> np.ndarray:
    """Parse ids. Raise `ValueError` unless every value is 32 hexadecimal digits."""
    if not len(column):
        return np.zeros(0, ID)
    digits = column.cast(pa.binary(_HEX_DIGITS)).combine_chunks()
    start = digits.offset * _HEX_DIGITS
    return np.frombuffer(binascii.unhexlify(digits.buffers()[1][start : start + len(digits) * _HEX_DIGITS]), ID)


def _without_placeholders(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return texts.filter(pc.invert(pc.is_in(words, pa.array(PLACEHOLDERS))))


def _commonest(counts: Counter[str]) -> list[str]:
    return commonest({name: count for name, count in counts.items() if is_field_name(name)})


def typed_array(values: list[Any]) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    if types == {str}:
        return text_array(values)
    kind = _scalar_type(types)
    if str in types and (others := _scalar_type(types - {str})) in NUMBER_TYPES:
        numbers = [None if is_placeholder(value) else value for value in values]
        if str not in map(type, numbers):
            values, kind = numbers, others
    if list in types and len(types) > 1 and types <= {list, str, dict}:
        inside = set(map(type, chain.from_iterable(value for value in values if isinstance(value, list))))
        if inside - {type(None)} == {str}:
            values, types = _as_lists(values), {list}
    if types == {list}:
        inner = set(map(type, chain.from_iterable(filter(None, values)))) - {type(None)}
        inner_kind = _scalar_type(inner)
        kind = f"list<{inner_kind}>" if inner_kind != "string" or inner == {str} else "string"
    try:
        return _as_text(values) if kind == "string" else pa.array(values, arrow_type(kind), from_pandas=True)
    except (OverflowError, ValueError):  # a number that the type cannot hold exactly
        return _as_text(values)


def _scalar_type(types: set[type]) -> str:
    return common_type(_TYPE_NAMES.get(each, "string") for each in types)


def _as_lists(values: list[Any]) -> list[Any]:
    """Make a list of one of each text, as it is among lists of captions."""
    texts = (_as_json(value) if isinstance(value, dict) else value for value in values)
    return [[value] if isinstance(value, str) else value for value in texts]


def _as_text(values: list[Any]) -> pa.Array:
    return text_array([value if value is None or isinstance(value, str) else _as_json(value) for value in values])
