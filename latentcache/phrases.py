"""Counts, sizes, tables, skipped inputs and users' text, as people should read them."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from latentcache.redaction import without_secrets

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\ud800-\udfff]")
_BARE_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_EXAMPLES = 20  # of each reason for a skip


def plain(text: object) -> str:
    """Make one line that shows no password and cannot steer the terminal, whatever a name or a cache holds."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], without_secrets(str(text)))


def shell_words(*words: str) -> str:
    """Return a command or a part of one, to paste into this system's shell. cmd.exe knows only double quotes."""
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(
        word if _BARE_ON_WINDOWS.fullmatch(word) else '"{}"'.format(word.replace('"', '""')) for word in words
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"


def table(rows: Sequence[Sequence[str]], align: str, widths: Sequence[int] | None = None) -> list[str]:
    """Lay rows out in columns. `align` has a `<` or a `>` for each. Give `widths` for rows that come one by one."""
    if widths is None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        return "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))

    return [line(row).rstrip() for row in rows]


class _HasReason(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def reason(self) -> str: ...


@dataclass(frozen=True)
class SkipGroup:
    reason: str
    count: int
    examples: list[str]  # the first few paths


def group_skips(skips: Iterable[_HasReason]) -> list[SkipGroup]:
    """Group skipped inputs by reason, with the commonest first."""
    counts: Counter[str] = Counter()
    examples = defaultdict(list)
    for skip in skips:
        counts[skip.reason] += 1
        if counts[skip.reason] <= _EXAMPLES:
            examples[skip.reason].append(skip.path)
    return [SkipGroup(reason, count, examples[reason]) for reason, count in counts.most_common()]
