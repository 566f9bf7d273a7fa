"""The added values that the samples of new pages take from earlier caches."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from latentcache.cache.fields.added import read_added_blocks
from latentcache.cache.fields.origins import BY_VIDEO, UNKNOWN, UNMATCHED, find_origins
from latentcache.cache.fields.store import Fields
from latentcache.errors import UsageError
from latentcache.grouping import split_by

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
    """An origin is a row of the earlier caches, laid end to end. Then comes one for each video with new clips."""

    def __init__(self, earlier: Sequence[Fields], schema: pa.Schema, damaged: Collection[str]) -> None:
        self._earlier, self._schema, self._damaged = earlier, schema, damaged
        self._starts = np.cumsum([0, *map(len, earlier)])
        self._shared = schema.empty_table()
        self._page_values = lru_cache(_HELD_PAGES)(self._read_page)

    def trace(self, samples: np.ndarray, staying: np.ndarray | None) -> tuple[np.ndarray, int]:
        """The origins of samples with these identities, and how many have lost values along with their old bytes.

        `staying` marks the rows of the first cache whose shards live on.
        """
        origins, replaced = np.full((2, len(samples)), UNKNOWN)
        signs = np.full(len(samples), UNMATCHED)
        videos: dict[int, np.ndarray] = {}
        for cache, fields in enumerate(self._earlier):
            if fields.added:
                found = find_origins(samples, fields, None if cache else staying, self._damaged)
                surer, first = found.signs < signs, (replaced == UNKNOWN) & (found.replaced != UNKNOWN)
                origins[surer], signs[surer] = self._starts[cache] + found.rows[surer], found.signs[surer]
                replaced[first] = self._starts[cache] + found.replaced[first]
                videos |= {self._starts[cache] + row: self._starts[cache] + rows for row, rows in found.videos.items()}
        if (signs == BY_VIDEO).any():
            firsts, numbers = np.unique(origins[signs == BY_VIDEO], return_inverse=True)
            self._shared = self._agreed([videos[first] for first in firsts])
            origins[signs == BY_VIDEO] = self._starts[-1] + numbers
        lost = self.values(replaced[(origins == UNKNOWN) & (replaced != UNKNOWN)])
        return origins, int(np.any([column.is_valid().to_numpy() for column in lost.columns], axis=0).sum())

    def values(self, origins: np.ndarray) -> pa.Table:
        """A row for each origin, of nulls for UNKNOWN."""
        known, pieces = np.flatnonzero((origins != UNKNOWN) & (origins < self._starts[-1])), [self._shared]
        order, count = origins - self._starts[-1], len(self._shared)
        for cache, samples in split_by(np.searchsorted(self._starts, origins[known], "right") - 1, known):
            pages, rows = self._earlier[cache].page_rows(origins[samples] - self._starts[cache])
            for page, members in split_by(pages, np.arange(len(samples))):
                pieces.append(self._page_values(cache, page).take(rows[members]))
                order[samples[members]] = count + np.arange(len(members))
                count += len(members)
        return pa.concat_tables(pieces).take(pa.array(order, mask=origins == UNKNOWN))

    def _agreed(self, videos: list[np.ndarray]) -> pa.Table:
        """A row for each video. A value in which its clips differ is theirs and not the video's, and becomes null."""
        values, counts = self.values(np.concatenate(videos)), list(map(len, videos))
        firsts, columns = np.cumsum(counts) - counts, []
        for column in values.columns:
            held = column.to_pylist()
            differs = [value != held[first] for value, first in zip(held, np.repeat(firsts, counts), strict=True)]
            columns.append(column.take(pa.array(firsts, mask=np.logical_or.reduceat(differs, firsts))))
        return pa.table(columns, schema=self._schema)

    def _read_page(self, cache: int, number: int) -> pa.Table:
        fields = self._earlier[cache]
        page, columns = fields.pages[number], dict[str, pa.ChunkedArray | None]()
        for part in page.added:
            if part.parquet.file.name in self._damaged:
                spare = None if part.blocks.name in self._damaged else read_added_blocks(fields.storage, page, part)
                columns |= {name: spare[name] if spare else None for name in part.fields}
        table = fields.read(page, [name for name in self._schema.names if name in fields.names and name not in columns])
        columns.update(zip(table.column_names, table.columns, strict=True))
        typed = [
            pa.nulls(page.rows, field.type)
            if (column := columns.get(field.name)) is None
            else column.cast(field.type, safe=False)
            for field in self._schema
        ]
        return pa.table(typed, schema=self._schema)
