"""Text for a terminal."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from latentcache.phrases import counted, plain

_EXAMPLES = 3
_REASONS = 12


def say(text: str = "") -> None:
    print(plain(text))


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_buckets(buckets: dict[str, int]) -> None:
    most = max(buckets.values(), default=1)
    for bucket, count in buckets.items():
        say(f"  {bucket:>9}  {count:>{len(f'{most:,}')},}  {'#' * max(1, round(30 * count / most))}")


def say_skips(skips: Iterable[Any]) -> None:
    """Skipped inputs by reason, the commonest first."""
    paths = defaultdict(list)
    for skip in skips:
        paths[skip.reason].append(skip.path)
    for reason in sorted(paths, key=lambda reason: -len(paths[reason]))[:_REASONS]:
        more = len(paths[reason]) - _EXAMPLES
        say(f"  {len(paths[reason]):,}: {reason}")
        say(f"     {', '.join(paths[reason][:_EXAMPLES])}{f' and {more:,} more' if more > 0 else ''}")
    if len(paths) > _REASONS:
        say(f"  and {counted(len(paths) - _REASONS, 'more reason')}")


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, delay=1, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
