"""The added values that the samples of new pages take from earlier caches."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from latentcache.cache.fields.added import read_added_blocks
from latentcache.cache.fields.origins import IDENTITY_COLUMNS, STATED, UNKNOWN, UNMATCHED, find_origins, identities
from latentcache.cache.fields.parquet import read_parquet
from latentcache.cache.fields.record import Page
from latentcache.cache.fields.store import Fields
from latentcache.errors import UsageError
from latentcache.grouping import split_by
from latentcache.storage import Storage

_HELD_PAGES = 4


def added_schema(earlier: Sequence[Fields], without: Collection[str] = ()) -> pa.Schema:
    """The added fields of all these caches, each in a type that holds all their values."""
    names = list(dict.fromkeys(name for fields in earlier for name in fields.added if name not in without))
    spellings = {name.lower(): name for name in names}
    columns = []
    for name in names:
        if spellings[name.lower()] != name:
            raise UsageError(f"The fields {name!r} and {spellings[name.lower()]!r} differ only in case. Leave one out.")
        types = {fields.storage.root: fields.type_of(name) for fields in earlier if name in fields.names}
        try:
            schemas = [pa.schema([(name, kind)]) for kind in types.values()]
            columns.append(pa.unify_schemas(schemas, promote_options="permissive").field(0))
        except pa.ArrowException:
            found = " and ".join(f"{kind} in {root}" for root, kind in types.items())
            raise UsageError(f"The field {name!r} is {found}. Add it again in one type, or leave it out.") from None
    return pa.schema(columns)


class Inheritance:
    def __init__(self, earlier: Sequence[Fields], schema: pa.Schema, damaged: Collection[str]) -> None:
        self._earlier, self._schema, self._damaged = earlier, schema, damaged
        self._names = [[name for name in schema.names if name in fields.names] for fields in earlier]
        # For each earlier cache, and in it for each sample of the new pages:
        self._rows: list[np.ndarray] = []
        self._signs: list[np.ndarray] = []
        self._page_values = lru_cache(_HELD_PAGES)(self._read_page)

    def trace(self, storage: Storage, pages: list[Page], stated: np.ndarray, staying: np.ndarray | None) -> int:
        """Find the origins of these pages' samples. Gives how many have lost values along with their old bytes.

        `stated` has those that are known already, as rows of the earlier caches laid end to end.
        """
        samples, offset, dropped = None, 0, 0
        for cache, fields in enumerate(self._earlier):
            known = (offset <= stated) & (stated < offset + len(fields))
            rows, signs = np.where(known, stated - offset, UNKNOWN), np.where(known, STATED, UNMATCHED).astype(np.int8)
            offset += len(fields)
            if self._names[cache] and not known.all():
                if samples is None:
                    samples = identities(read_parquet(storage, p.base.parquet, IDENTITY_COLUMNS, p.rows) for p in pages)
                origins = find_origins(samples[~known], fields, staying, self._damaged)
                rows[~known], signs[~known] = origins.rows, origins.signs
                changed = (origins.signs == UNMATCHED) & (origins.replaced >= 0) & (stated[~known] == UNKNOWN)
                dropped += self._count_with_values(cache, origins.replaced[changed])
            self._rows.append(rows)
            self._signs.append(signs)
        return dropped

    def values(self, samples: slice) -> pa.Table:
        """A field comes from the cache that knows a sample most surely, of those that have the field."""
        taken = [self._take(cache, rows[samples]) for cache, rows in enumerate(self._rows)]
        columns = []
        for name in self._schema.names:
            caches = [cache for cache, names in enumerate(self._names) if name in names]
            surest = np.argmin([self._signs[cache][samples] for cache in caches], axis=0)
            offered = pa.chunked_array([chunk for cache in caches for chunk in taken[cache][name].chunks])
            columns.append(offered.take(surest * len(surest) + np.arange(len(surest))))
        return pa.table(columns, schema=self._schema)

    def _count_with_values(self, cache: int, rows: np.ndarray) -> int:
        present = [column.is_valid().to_numpy() for column in self._take(cache, rows).columns]
        return int(np.any(present, axis=0).sum())

    def _take(self, cache: int, rows: np.ndarray) -> pa.Table:
        """An earlier cache's values in these rows, with nulls for UNKNOWN."""
        fields, known = self._earlier[cache], np.flatnonzero(rows >= 0)
        position = np.searchsorted(fields.starts, rows[known], "right") - 1
        pieces = [pa.schema(map(self._schema.field, self._names[cache])).empty_table()]
        order, count = np.zeros(len(rows), np.int64), 0
        if not self._names[cache]:
            return pieces[0]
        page, first_row = fields.places[position].T
        page_row = first_row + rows[known] - fields.starts[position]
        for number, members in split_by(page, np.arange(len(page))):
            pieces.append(self._page_values(cache, number).take(page_row[members]))
            order[known[members]] = count + np.arange(len(members))
            count += len(members)
        return pa.concat_tables(pieces).take(pa.array(order, mask=rows < 0))

    def _read_page(self, cache: int, number: int) -> pa.Table:
        fields, names = self._earlier[cache], self._names[cache]
        page, columns = fields.pages[number], {}
        for part in page.added:
            if part.parquet.file.name in self._damaged:
                spare = None if part.blocks.name in self._damaged else read_added_blocks(fields.storage, page, part)
                columns |= {name: spare[name] if spare else pa.nulls(page.rows) for name in part.fields}
        table = fields.read(page, [name for name in names if name not in columns])
        columns.update(zip(table.column_names, table.columns, strict=True))
        return pa.table({name: columns[name].cast(self._schema.field(name).type, safe=False) for name in names})
