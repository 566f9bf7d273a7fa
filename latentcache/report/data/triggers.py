"""Captions that lack a frequent trigger word, and have something very like it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from latentcache.report.data.terms import COMMON_WORDS, tags_of, words_of

_MOST_TRIGGERS = 20
_LEAST_CAPTIONS = 3
_SHARE_ANYWHERE, _SHARE_IN_FRONT = 0.3, 0.05
_RARER = 3  # a slip is at most this fraction as frequent as its trigger
_SHORTEST = 3
_JOINTS = re.compile(r"[\s_-]+")


@dataclass(frozen=True)
class NearMiss:
    trigger: str
    trigger_count: int
    spelling: str
    positions: list[int]  # of the captions


def near_misses(captions: Sequence[str]) -> list[NearMiss]:
    """A trigger is a word or a tag that many captions have, or that a fair number begin with."""
    counts, fronts = Counter[str](), Counter[str]()
    for caption in captions:
        words, tags = words_of(caption), tags_of(caption)
        counts.update({*words, *tags})
        fronts.update({*words[:1], *tags[:1]})
    triggers = _triggers(counts, fronts, sum(map(bool, captions)))
    simple = {trigger: _simple(trigger) for trigger in triggers}
    slips = defaultdict(list)
    for term, count in counts.items():
        own = _simple(term)
        for trigger in triggers if term.lower() not in COMMON_WORDS else ():
            if count * _RARER <= counts[trigger] and _within_one_edit(own, simple[trigger]):
                slips[term].append(trigger)
    found = defaultdict(list)
    for position, caption in enumerate(captions if triggers else ()):
        words = words_of(caption)
        terms = dict.fromkeys([*words, *tags_of(caption)])
        pairs = [(a + b, f"{a} {b}") for a, b in pairwise(words) if a + b in simple]
        pairs += [(trigger, term) for term in terms for trigger in slips.get(term, ())]
        # A slip in a word is one in its tag too.
        if pair := next((pair for pair in pairs if not _has(caption, pair[0])), None):
            found[pair].append(position)
    misses = (NearMiss(trigger, counts[trigger], spelling, at) for (trigger, spelling), at in found.items())
    return sorted(misses, key=lambda miss: (-miss.trigger_count, -len(miss.positions), miss.spelling))


def _triggers(counts: Counter[str], fronts: Counter[str], captions: int) -> list[str]:
    frequent: Iterable[str] = (
        term
        for term, count in counts.most_common()
        if count >= _LEAST_CAPTIONS and len(term) >= _SHORTEST and term.lower() not in COMMON_WORDS
        if count >= _SHARE_ANYWHERE * captions or fronts[term] >= max(_LEAST_CAPTIONS, _SHARE_IN_FRONT * captions)
    )
    return sorted(frequent, key=lambda term: (-fronts[term], -counts[term], term))[:_MOST_TRIGGERS]


def _has(caption: str, term: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(term)}(?!\w)", caption) is not None


def _simple(term: str) -> str:
    return _JOINTS.sub("", term).casefold()


def _within_one_edit(a: str, b: str) -> bool:
    """Equal but for one letter that is added, lost, changed, or swapped with its neighbour."""
    if abs(len(a) - len(b)) > 1:
        return False
    same = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
