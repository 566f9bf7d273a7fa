"""Progress on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # --help does without it
    from tqdm import tqdm


def progress_bar(title: str, total: int | None, unit: str, shown: bool) -> "tqdm":
    """Return a bar with the rate and, given a total, the time left. In a log file it is redrawn twice a minute."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        disable=not shown or total == 0,
        delay=0 if unit in ("images", "kernels") else 1,
        mininterval=interval,
        maxinterval=interval * 2,
        smoothing=0.05,
    )


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function that takes the bytes done and their total, and shows them on a terminal."""
    from tqdm import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, delay=1, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
