"""Text for a terminal."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from latentcache.phrases import counted, plain, table
from latentcache.skips import SkipGroup

_BAR = 30  # characters for the fullest bucket
_EXAMPLES = 3
_REASONS = 12


def say(text: str = "") -> None:
    print(plain(text))


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]], align: str, indent: str = "") -> None:
    for line in table(rows, align):
        say(indent + line)


def say_buckets(buckets: dict[str, int]) -> None:
    most = max(buckets.values(), default=1)
    rows = [(name, f"{count:,}", "#" * max(1, round(_BAR * count / most))) for name, count in buckets.items()]
    say_table(rows, ">><", indent="  ")


def say_skips(groups: Sequence[SkipGroup]) -> None:
    for group in groups[:_REASONS]:
        more = f" and {group.count - _EXAMPLES:,} more" if group.count > _EXAMPLES else ""
        say(f"  {group.count:,}: {group.reason}")
        say(f"     {', '.join(group.examples[:_EXAMPLES])}{more}")
    if len(groups) > _REASONS:
        say(f"  and {counted(len(groups) - _REASONS, 'more reason')}")


@contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, delay=1, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
