"""Which column of a table names the samples, and which become fields."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from latentcache.cache.column import ALTERNATIVES, CAPTION, check_name
from latentcache.cache.fields.manifest import BASE_COLUMNS
from latentcache.cache.fields.store import Fields, suggest_fields
from latentcache.cache.fields.writing import require_room
from latentcache.errors import UsageError
from latentcache.ops.table.reading import UserTable
from latentcache.phrases import shell_words
from latentcache.sources.names import is_media
from latentcache.sources.tables.columns import (
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    find_column,
    likely_file_columns,
    list_columns,
    simplified,
)

# Columns that mean the same image in anybody's download, unlike its number there.
IDENTIFIERS = ("url", "imageurl", "imgurl", "videourl", "uid", "uuid", "sha256", "sha1", "md5")
_OWN_NAMES = ("path", "key", "id")
_PANDAS_INDEX = ("__index_level_0__", "Unnamed: 0")
_NAME_IT = "Name the column that holds the paths, as in --on path=COLUMN."

Columns = str | Sequence[str] | Mapping[str, str] | None


class Join(NamedTuple):
    on: str  # "path", "key", "id" or another field of the cache
    column: str  # of the table
    stills: str | None = None  # where `column` names videos, the one for the other rows

    @property
    def namesakes(self) -> bool:
        return simplified(self.on) == simplified(self.column)

    @property
    def option(self) -> str:
        return shell_words("--on", self.on if self.namesakes else f"{self.on}={self.column}")


def naming_columns(on: str | None) -> tuple[str, ...]:
    """Return what the column that names the samples may be called, simplified."""
    stated = [simplified(str(on).rpartition("=")[2])] if on else []
    return (*stated, *_OWN_NAMES, *FILE_COLUMNS, *VIDEO_COLUMNS, *IDENTIFIERS)


def choose_join(fields: Fields, table: UserTable, on: str | None) -> Join:
    """Take the column that `on` names, or else that of the paths, the keys or the ids."""
    names = table.names_in_every_file()
    asked, _, stated = (on, "", "") if on in fields.names else str(on or "").partition("=")
    if (field := find_column(fields.names, asked) if on else None) is None and on:
        if simplified(asked) not in FILE_COLUMNS + VIDEO_COLUMNS:
            remedy = f"{suggest_fields(asked, fields.names)} {_NAME_IT}"
            raise UsageError(f"--on takes a field, and the cache has no field {asked!r:.200}.", remedy)
        field, stated = "path", stated or asked
    for kind in [field] if field else _OWN_NAMES:
        if (column := find_column(names, stated or kind)) is not None:
            return Join(kind, column)
        if kind == "path" and not stated and (join := _usual_paths(fields, names)):
            return join
    if field in (None, "path") and not stated and len(likely := likely_file_columns(table.first_row(), is_media)) == 1:
        return Join("path", likely[0])
    wanted = repr(stated or field) if on else "path, key or id"
    where = " in every file" if table.file_of_row[-1] else ""
    remedy = f"If it has another name, write --on {shell_words(f'{field}=COLUMN')}." if on else _NAME_IT
    if not on and (pair := next(iter(identifier_pairs(fields, names)), None)):
        remedy = f"Give {pair.option}."
    raise UsageError(f"{table.label} has no column {wanted}{where} to join on. It has {list_columns(names)}. {remedy}")


def identifier_pairs(fields: Fields, names: list[str]) -> list[Join]:
    """Pair the table's identifiers with the cache's fields that may hold the same, namesakes first."""
    ours = [name for name in fields.names if simplified(name) in IDENTIFIERS]
    pairs = [Join(field, column) for column in names if simplified(column) in IDENTIFIERS for field in ours]
    return sorted(pairs, key=lambda pair: not pair.namesakes)


def _usual_paths(fields: Fields, names: list[str]) -> Join | None:
    """Find the column that `encode` would take by its name."""

    def first_of(spellings: Sequence[str]) -> str | None:
        return next(filter(None, (find_column(names, each) for each in spellings)), None)

    remembered = fields.snapshot.options.image_column
    if remembered and (column := find_column(names, remembered)):
        return Join("path", column)
    stills = first_of(FILE_COLUMNS)
    if fields.snapshot.frame_factor and (videos := first_of(VIDEO_COLUMNS)):
        return Join("path", videos, stills)
    return Join("path", stills) if stills else None


def choose_fields(fields: Fields, table: UserTable, join: Join, columns: Columns) -> dict[str, str]:
    """Return the table's column for each new field. Unless they are named, those that the cache has are left out."""
    names = dict.fromkeys(table.names)
    if columns is None:
        left = {*join[1:], *_PANDAS_INDEX, "", *own_columns(fields, table.names)}
        chosen = {name: name for name in names if name not in left}
    else:
        chosen = dict(columns) if isinstance(columns, Mapping) else _parse_columns(columns, names)
    require_room(fields, chosen)
    for name, column in chosen.items():
        if column not in names:
            raise UsageError(f"{table.label} has no column {column!r:.200}. It has {list_columns(names)}.")
        check_name(name, "field")
        if name.lower() in BASE_COLUMNS:
            raise reserved(name, column)
    _require_distinct(list(chosen), list(fields.added))
    return chosen


def own_columns(fields: Fields, names: list[str]) -> list[str]:
    """Return those that would hide what the cache knows its samples by."""
    own = {
        *BASE_COLUMNS,
        ALTERNATIVES,
        *(name.lower() for name in fields.from_source if simplified(name) in IDENTIFIERS),
    }
    return [name for name in names if name.lower() in own]


def reserved(name: str, column: str) -> UsageError:
    if name.lower() == CAPTION:
        return UsageError(
            "`caption` holds the source's captions, which lie in the shards and stay as they are. Add the new ones "
            f"under another name, with --columns recaption={column}, and stream them with captions='recaption'."
        )
    return UsageError(
        f"Every cache has a column {name!r}. Give yours another name, as in --columns my_{name}={column}."
    )


def _require_distinct(names: Sequence[str], existing: Sequence[str]) -> None:
    """SQL ignores case."""
    seen = {name.lower(): name for name in existing}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise UsageError(
                f"The fields {other!r} and {name!r} differ only in case, which SQL ignores. Rename one, as in "
                f"--columns NEW={name}."
            )


def _parse_columns(columns: str | Sequence[str], names: Collection[str]) -> dict[str, str]:
    if isinstance(columns, str):
        columns = [columns] if columns in names else [each.strip() for each in columns.split(",") if each.strip()]
    chosen: dict[str, str] = {}
    for each in map(str, columns):
        name, column = (each, each) if each in names or "=" not in each else each.split("=", 1)
        if chosen.setdefault(name, column) != column:
            raise UsageError(f"--columns gives two columns the name {name!r:.200}. Rename one.")
    return chosen
