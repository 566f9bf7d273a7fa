"""Progress on standard error: a bar on a terminal, and lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # --help does without it
    from tqdm import tqdm

LINE_SECONDS = 10.0  # before a log's first line. Each later one waits twice as long, up to the longest
_LONGEST_SECONDS = 60.0


def progress_bar(title: str, total: int | None, unit: str, shown: bool, **options: Any) -> "tqdm":
    """Return a bar with the rate and, given a total, the time left."""
    from tqdm import tqdm

    options |= {"desc": title, "total": total, "unit": f" {unit}", "disable": not shown or total == 0}
    if not sys.stderr.isatty():
        # A compiler may take minutes over its first kernel, or crash, so the log says at once what is going on.
        first_line = 0 if unit == "kernels" else LINE_SECONDS
        return _lines()(delay=first_line, mininterval=LINE_SECONDS, miniters=0, smoothing=0.3, **options)
    delay = 0 if unit in ("images", "kernels") else 1
    return tqdm(delay=delay, mininterval=0.2, maxinterval=0.4, smoothing=0.05, **options)


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function that takes the bytes done and their total, and shows them."""
    with progress_bar(title, None, "B", shown=True, unit_scale=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


@cache
def _lines() -> "type[tqdm]":
    from tqdm import tqdm

    class Lines(tqdm):
        """Prints whole lines, since a log shows neither carriage returns nor a line that has not ended."""

        mininterval: float

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if msg is None:
                done = "{n_fmt} of {total_fmt}{unit} ({percentage:.0f}%)" if self.total else "{n_fmt}{unit}"
                left = ", {remaining} left" if self.total else ""
                values = self.format_dict | {"bar_format": f"{{desc}}: {done} in {{elapsed}}, {{rate_fmt}}{left}"}
                print(self.format_meter(**values | {"ncols": None}), file=sys.stderr, flush=True)
                self.mininterval = min(2 * self.mininterval, _LONGEST_SECONDS)
            return False

        def close(self) -> None:
            # Work that was reported says how it ended.
            was_reported = not self.disable and (not self.delay or self.last_print_t > self.start_t)
            if was_reported and self.n != self.last_print_n:
                self.display()
            self.leave = False
            super().close()

    return Lines
