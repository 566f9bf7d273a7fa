"""Text for a terminal."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice

from latentcache.phrases import SkipGroup, counted, plain, table

_BAR = 30  # characters for the fullest bucket
_EXAMPLES = 3
_REASONS = 12
_NOTES = 10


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
        say(f"  {group.count:,}: {group.reason}")
        say(f"     {first_few(group.examples, _EXAMPLES, group.count)}")
    say_rest(len(groups), _REASONS, "reason")


def say_notes(counts: Mapping[str, int]) -> None:
    """Print the first warnings about inputs, each with the number that it concerns."""
    for warning, count in islice(counts.items(), _NOTES):
        say(f"Note on {counted(count, 'input')}: {warning}")


def say_rest(count: int, shown: int, noun: str) -> None:
    """End a list of which only the first `shown` lines were printed."""
    if count > shown:
        say(f"  and {counted(count - shown, f'more {noun}')}")


def first_few(names: Sequence[str], shown: int, count: int | None = None) -> str:
    """Return the first names, and how many more there are. Give `count` if `names` are only some of them."""
    rest = (len(names) if count is None else count) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")
