"""A source's metadata, which is any JSON, as typed columns."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from latentcache.cache.column import is_field_name
from latentcache.cache.fields.naming import MAX_METADATA, common_type

_TYPE_NAMES = {type(None): "null", bool: "bool", int: "int64", float: "double"}
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def metadata_table(rows: Sequence[Mapping[str, Any]], names: Iterable[str] | None = None) -> pa.Table:
    """A column for each of `names`, or for each name in the rows. A row that lacks one has a null."""
    if names is None:
        names = _commonest(Counter(chain.from_iterable(rows)))
    return table_of({name: _typed([row.get(name) for row in rows]) for name in names}, len(rows))


def join_pieces(pieces: Sequence[pa.Table]) -> pa.Table:
    """Several of those tables, one below another. Each column gets a type that holds all its values."""
    counts: Counter[str] = Counter()
    for piece in pieces:
        counts.update(dict.fromkeys(piece.column_names, len(piece)))
    by_name = [dict(zip(piece.column_names, piece.columns, strict=True)) for piece in pieces]
    columns = {}
    for name in _commonest(counts):
        kind = common_type(type_name(piece[name].type) for piece in by_name if name in piece)
        parts = (conform(each.get(name), kind, len(piece)) for each, piece in zip(by_name, pieces, strict=True))
        columns[name] = pa.chunked_array([chunk for part in parts for chunk in part.chunks], arrow_type(kind))
    return table_of(columns, sum(map(len, pieces)))


def conform(column: pa.ChunkedArray | None, kind: str, rows: int) -> pa.ChunkedArray:
    """A column, if there is one, in a type that is at least as wide."""
    wanted = arrow_type(kind)
    if column is None or column.null_count == rows:
        return pa.chunked_array([pa.nulls(rows, wanted)])
    if column.type == wanted:
        return column
    if kind == "string":
        return pa.chunked_array([_as_text(column.to_pylist())])
    return column.cast(wanted, safe=False)


def table_of(columns: Mapping[str, Any], rows: int) -> pa.Table:
    """`pa.table`, except that a table without columns keeps its length."""
    return pa.table(dict(columns)) if columns else pa.table({"": pa.nulls(rows)}).select([])


def text_array(texts: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON allows
        return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())


def arrow_type(kind: str) -> pa.DataType:
    return pa.list_(arrow_type(kind[len("list<") : -1])) if kind.startswith("list<") else pa.type_for_alias(kind)


def type_name(kind: pa.DataType) -> str:
    return f"list<{type_name(kind.value_type)}>" if pa.types.is_list(kind) else str(kind)


def _commonest(counts: Counter[str]) -> list[str]:
    usable = sorted(filter(is_field_name, counts), key=lambda name: (-counts[name], name))
    return sorted(usable[:MAX_METADATA])


def _typed(values: list[Any]) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    if types == {str}:
        return text_array(values)
    kind = _scalar_type(types)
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


def _as_text(values: list[Any]) -> pa.Array:
    return text_array([value if value is None or isinstance(value, str) else _as_json(value) for value in values])
