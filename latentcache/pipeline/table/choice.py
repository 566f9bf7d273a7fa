"""Which column of a table names the samples, and which become fields."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from latentcache.cache.column import CAPTION, check_name
from latentcache.cache.fields.record import BASE_COLUMNS
from latentcache.errors import UsageError
from latentcache.sources.tables.columns import FILE_COLUMNS, find_column, list_columns, simplified

_NAMES_FOR = {"path": ("path", *FILE_COLUMNS), "key": ("key",), "id": ("id",)}
_PANDAS_INDEX = ("__index_level_0__", "Unnamed: 0")

Columns = str | Sequence[str] | Mapping[str, str] | None


class Join(NamedTuple):
    on: str  # "path", "key" or "id"
    column: str  # of the table


def naming_columns(on: str | None) -> tuple[str, ...]:
    """What the column that names the samples may be called, simplified."""
    stated = [simplified(_parse_on(on).column)] if on else []
    return (*stated, *(name for names in _NAMES_FOR.values() for name in names))


def choose_join(names: list[str], on: str | None, label: str) -> Join:
    if on is None:
        options = [Join(kind, name) for kind, spellings in _NAMES_FOR.items() for name in spellings]
    else:
        join = _parse_on(on)
        options = [join] if "=" in on else [Join(join.on, name) for name in _NAMES_FOR[join.on]]
    for kind, name in options:
        if (column := find_column(names, name)) is not None:
            return Join(kind, column)
    wanted = repr(options[0].column) if on else "path, key or id"
    raise UsageError(
        f"{label} has no column {wanted} to join on. It has {list_columns(names)}. "
        "Name the one that holds the paths, as in --on path=COLUMN."
    )


def choose_fields(names: list[str], join: Join, columns: Columns, label: str) -> dict[str, str]:
    """The table's column for each new field. Unless they are named, those that every cache has are left out."""
    if columns is None:
        chosen = {
            name: name
            for name in names
            if name and name not in (join.column, *_PANDAS_INDEX) and name.lower() not in BASE_COLUMNS
        }
    else:
        chosen = dict(columns) if isinstance(columns, Mapping) else _parse_columns(columns, names)
    for name, column in chosen.items():
        if column not in names:
            raise UsageError(f"{label} has no column {column!r:.200}. It has {list_columns(names)}.")
        check_name(name, "field")
        if name.lower() in BASE_COLUMNS:
            raise reserved(name, column)
    return chosen


def reserved(name: str, column: str) -> UsageError:
    if name.lower() == CAPTION:
        return UsageError(
            "`caption` holds the source's captions, which lie in the shards and stay as they are. Add the new ones "
            f"under another name, with --columns recaption={column}, and stream them with captions='recaption'."
        )
    return UsageError(
        f"Every cache has a column {name!r}. Give yours another name, as in --columns my_{name}={column}."
    )


def require_distinct(names: Sequence[str], existing: Sequence[str]) -> None:
    """SQL ignores case."""
    seen = {name.lower(): name for name in existing}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise UsageError(
                f"The fields {other!r} and {name!r} differ only in case, which SQL ignores. Rename one, as in "
                f"--columns NEW={name}."
            )


def _parse_on(on: str) -> Join:
    kind, _, column = str(on).partition("=")
    if kind not in _NAMES_FOR:
        raise UsageError(f"--on takes path, key or id, not {on!r:.200}. For another column, write --on path=COLUMN.")
    return Join(kind, column or kind)


def _parse_columns(columns: str | Sequence[str], names: list[str]) -> dict[str, str]:
    if isinstance(columns, str):
        columns = [columns] if columns in names else [each.strip() for each in columns.split(",") if each.strip()]
    chosen: dict[str, str] = {}
    for each in map(str, columns):
        name, column = (each, each) if each in names or "=" not in each else each.split("=", 1)
        if chosen.setdefault(name, column) != column:
            raise UsageError(f"--columns gives two columns the name {name!r:.200}. Rename one.")
    return chosen
