"""Which pages an update keeps, and which shards share the others: few pages, and little written again."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from latentcache.cache.fields.record import Page

PAGE_ROWS = 65_536  # at most, unless one shard has more
PAGE_BYTES = 64 << 20  # a page takes no further shard once it holds this much
_GROWTH = 2  # a page joins only about half its number of rows or more, so it is seldom written again
_THREADS = 4

T = TypeVar("T")
R = TypeVar("R")


def repage(
    intact: list[Page], survivors: list[int], new: list[int], counts: np.ndarray
) -> tuple[list[Page], list[list[int]]]:
    """The pages to keep, and the lists of shards to make pages of. `survivors` are from pages that cannot stay.

    New shards stay apart from the survivors, since the next update is likeliest to replace them.
    """
    kept, pools = sorted(intact, key=lambda page: page.rows, reverse=True), []
    for pool in filter(None, (list(new), list(survivors))):
        rows = int(counts[pool].sum())
        while kept and kept[-1].rows <= _GROWTH * rows and rows + kept[-1].rows <= PAGE_ROWS:
            if kept[-1].base.parquet.file.size > PAGE_BYTES // 16:  # its rows are so wide that it may be full
                break
            rows += kept[-1].rows
            pool += kept.pop().shards
        pools.append(sorted(pool))
    return kept, pools


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int = _THREADS) -> Iterator[R]:
    """Like `map`, but a few items ahead. A pool's own `map` would hold every result at once."""
    with ThreadPoolExecutor(threads) as pool:
        running: list[Future[R]] = []
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) >= threads:
                yield running.pop(0).result()
        while running:
            yield running.pop(0).result()
