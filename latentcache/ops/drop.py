"""Publish a snapshot without some columns or fields. `gc` frees their files later."""

from dataclasses import dataclass

from latentcache.cache.cache import Cache
from latentcache.cache.writing import Commit
from latentcache.errors import UsageError
from latentcache.storage import Location


@dataclass(frozen=True)
class Dropped:
    snapshot: int
    columns: list[str]
    fields: list[str]


def drop(cache: Location | Cache, *names: str | list[str] | tuple[str, ...]) -> Dropped:
    """Remove columns and added fields by name. A field's text embeddings go with it.

    `NAME:FIELD` is a column's embeddings of one field alone. Earlier snapshots keep all that they had.
    """
    wanted = [name for each in names for name in (each if isinstance(each, list | tuple) else [each])]
    with Commit.open_existing(cache, leased=True) as commit:
        return commit.retry(lambda: _drop(commit, wanted))


def _drop(commit: Commit, wanted: list[str]) -> Dropped:
    opened = commit.cache
    _require_droppable(opened, wanted)
    fields = [name for name in _added(opened) if name in wanted]
    going = [
        column
        for column in opened.column_tables
        if column.name in wanted or column.of in fields or (column.of and f"{column.name}:{column.of}" in wanted)
    ]
    record = opened.snapshot.fields
    if fields:
        from latentcache.cache.fields.editing import without_fields

        record = without_fields(opened.fields, commit.generation, fields)
    staying = {column: table for column, table in opened.column_tables.items() if column not in going}
    number = commit.amend(staying, fields=record).snapshot
    return Dropped(number, [column.label for column in going], fields)


def _added(cache: Cache) -> tuple[str, ...]:
    return cache.snapshot.fields.added if cache.snapshot.fields else ()


def _require_droppable(cache: Cache, names: list[str]) -> None:
    columns = list(dict.fromkeys(column.name for column in cache.column_tables))
    parts = [f"{column.name}:{column.of}" for column in cache.column_tables if column.of]
    known = [*columns, *_added(cache)]
    offer = f"It can drop: {', '.join(known)}." if known else "It has none."
    if not names:
        raise UsageError(f"Name the columns or added fields of {cache.storage.root} to drop. {offer}")
    for name in names:
        if name not in known + parts:
            raise UsageError(
                f"{cache.storage.root} has no column or added field {name!r:.200}. {offer} "
                "Latents, and fields that came from the source, stay."
            )
