"""Apply a change of columns and added fields again, on top of a snapshot that another writer has published."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from latentcache.cache import layout, tables
from latentcache.cache.cache import Cache
from latentcache.cache.column import Column
from latentcache.cache.fields.store import Fields
from latentcache.hashing import IdLookup

ColumnTables = Mapping[Column, np.ndarray]


class OverlapError(Exception):
    """Both writers changed the same thing, which this names."""


def rebased_columns(old: Cache, new: Cache, ours: ColumnTables) -> dict[Column, np.ndarray]:
    """Return the columns of `new`, with all that makes `ours` differ from those of `old`.

    Samples that only `new` has lack a value in a column that only we made.
    """
    origins = IdLookup(old.shards["name"]).find(new.shards["name"])
    is_shared = origins >= 0
    before, mine, result = map(_by_name, (old.column_tables, ours, new.column_tables))
    for name in before | mine:
        was, wanted, theirs = before.get(name), mine.get(name), result.get(name)
        if _described(was) == _described(wanted):
            continue
        is_untouched = _described(was, origins[is_shared]) == _described(theirs, is_shared)
        if not is_untouched or (wanted and is_shared.sum() < len(old.shards)):
            raise OverlapError(f"the column {name[0]}")
        if wanted is None:
            del result[name]
            continue
        column, table = wanted
        if theirs and (theirs[0].recipe, theirs[0].lines) == (column.recipe, column.lines):
            merged = theirs[1].copy()
        else:
            merged = np.zeros(len(new.shards), tables.COLUMN_SHARDS)
            merged["count"] = merged["lacking"] = new.shards["count"]
        merged[is_shared] = table[origins[is_shared]]
        result[name] = column, merged
    return dict(result.values())


def require_separate_fields(old: Cache, new: Cache, fields: Fields, columns: ColumnTables) -> None:
    """Raise `OverlapError` unless our `fields` and `columns`, made from `old`, still hold for the samples of `new`."""
    our_edits, their_edits = _edited(old.fields, fields), _edited(old.fields, new.fields)
    if our_edits and their_edits:
        raise OverlapError("the added fields")
    before = _by_name(old.column_tables)
    for edits, others in ((our_edits, new.column_tables), (their_edits, columns)):
        for name, column in _by_name(others).items():
            if column[0].of in edits and _described(column) != _described(before.get(name)):
                raise OverlapError(f"the embeddings of {column[0].of}")
    quarantined = layout.quarantine_files(new.storage) if our_edits else ()
    if quarantined and any(layout.quarantine_file(file.name) in quarantined for file in fields.files()):
        raise OverlapError("the fields, by a repair")


def same_columns(new: ColumnTables, old: ColumnTables) -> bool:
    """Compare two snapshots' columns. Whether the same models came as files or as objects makes no difference."""
    ones, others = _by_name(new), _by_name(old)
    return all(_described(ones.get(name)) == _described(others.get(name)) for name in ones | others)


def _edited(old: Fields, new: Fields) -> set[str]:
    """Return the added fields that may have been added, replaced or dropped. Such an edit reaches every page."""
    if old.snapshot.fields == new.snapshot.fields or not (old.added or new.added):
        return set()

    def files(fields: Fields) -> dict[object, set[tuple[str, str]]]:
        pages = fields.pages if fields.snapshot.fields else ()
        return {p.base.file: {(name, part.file.name) for part in p.added for name in part.fields} for p in pages}

    ones, others = files(old), files(new)
    shared = ones.keys() & others.keys()
    return {name for page in shared for name, _ in ones[page] ^ others[page]} if shared else {*old.added, *new.added}


def _by_name(columns: ColumnTables) -> dict[tuple[str, str | None], tuple[Column, np.ndarray]]:
    return {(column.name, column.of): (column, table) for column, table in columns.items()}


def _described(column: tuple[Column, np.ndarray] | None, rows: np.ndarray | slice = slice(None)) -> object:
    return column and (replace(column[0], encoders={}), column[1][rows].tobytes())
