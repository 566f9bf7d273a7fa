"""The values of a few rows from anywhere in a cache, as a stream wants them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from latentcache.cache.fields.added import read_added_block
from latentcache.cache.fields.store import Fields
from latentcache.grouping import split_by

_HELD_COLUMNS = 16


def fetch_values(
    fields: Fields,
    names: Sequence[str],
    position: np.ndarray,
    row: np.ndarray,
    run: Callable[[Callable[[int], None], Iterable[int]], Iterable[None]] = map,
) -> dict[str, list[Any]]:
    """Each field's value for these rows of these shards. `run` maps over the requests to a remote store.

    An added field costs two small requests for each block that is touched. Any other costs a page's whole column.
    """
    for name in names:
        fields.require(name)
    values: dict[str, list[Any]] = {name: [None] * len(row) for name in names}
    page_number, first_row = fields.places[position].T
    page_row = first_row + row

    def fill(name: str, samples: np.ndarray, column: pa.Array, rows: np.ndarray) -> None:
        for sample, at in zip(samples.tolist(), rows.tolist(), strict=True):
            values[name][sample] = column[at].as_py()

    reads = []
    for number, samples in split_by(page_number, np.arange(len(row))):
        page = fields.pages[number]
        for name in values.keys() - fields.added.keys():
            fill(name, samples, _column(fields, number, name), page_row[samples])
        for part in page.added:
            if not values.keys().isdisjoint(part.fields):
                reads += [(page, part, *block) for block in split_by(page_row[samples] // part.block_rows, samples)]

    def read(number: int) -> None:
        page, part, block, samples = reads[number]
        batch = read_added_block(fields.storage, page, part, block)
        for name in values.keys() & part.fields.keys():
            fill(name, samples, batch.column(name), page_row[samples] % part.block_rows)

    with fields.reading():
        list((run if fields.storage.remote else map)(read, range(len(reads))))
    return values


@lru_cache(_HELD_COLUMNS)
def _column(fields: Fields, page: int, name: str) -> pa.ChunkedArray:
    return fields.read(fields.pages[page], [name]).column(0)
