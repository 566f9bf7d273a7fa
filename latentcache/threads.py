"""Ordered work on a few threads, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int = _THREADS) -> Iterator[R]:
    """Do what `map` does, a few items ahead. A pool's own `map` would hold every result at once."""
    with ThreadPoolExecutor(threads) as pool:
        running: list[Future[R]] = []
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) >= threads:
                yield running.pop(0).result()
        while running:
            yield running.pop(0).result()
