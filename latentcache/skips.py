"""Skipped inputs by reason, for the terminal, the report and error messages."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

_EXAMPLES = 20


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
    """The commonest reason comes first."""
    counts: Counter[str] = Counter()
    examples = defaultdict(list)
    for skip in skips:
        counts[skip.reason] += 1
        if counts[skip.reason] <= _EXAMPLES:
            examples[skip.reason].append(skip.path)
    return [SkipGroup(reason, count, examples[reason]) for reason, count in counts.most_common()]
