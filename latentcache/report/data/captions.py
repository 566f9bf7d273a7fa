"""What a report says of the captions: their commonest tags and words, and those that need a look.

Those are empty, too long for a text encoder, or seem to misspell a trigger word.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np

from latentcache.cache import Cache
from latentcache.cache.column import ALTERNATIVES, CAPTION, TEXT, source_caption
from latentcache.cache.stand_ins import is_stand_in
from latentcache.declarations import parse_files
from latentcache.errors import LatentCacheError
from latentcache.models.files import locations_of
from latentcache.models.text import TextSetup
from latentcache.models.text.lengths import CutCaption, TokenLimit, token_limits
from latentcache.options import MODULE
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.dataset import Dataset
from latentcache.report.data.planned import PlannedDataset

log = logging.getLogger(__name__)

MOST_CAPTIONS = 50_000
_COMMONEST = 20

_MOST_TRIGGERS = 20
_LEAST_CAPTIONS = 3
_SHARE_ANYWHERE, _SHARE_IN_FRONT = 0.3, 0.05
_RARER = 3  # a typo is at most this fraction as frequent as its trigger
_SHORTEST_TRIGGER = 3
_SEPARATORS = re.compile(r"[\s_-]+")

_COMMON_WORDS = frozenset(
    """a an and are as at be by for from has have he her his in into is it its of on or she that the their there they
    this to was which while with""".split()  # noqa: SIM905
)
_WORD = re.compile(r"\w+(?:['-]\w+)*")
_BETWEEN_TAGS = re.compile("[,\n\uff0c\u3001]")
_LONGEST_TAG = 5  # in words; a longer one is a clause


@dataclass(frozen=True)
class NearMiss:
    """A spelling that is very like a trigger word, in captions that lack the word itself."""

    trigger: str
    trigger_count: int
    spelling: str
    positions: list[int]  # of the captions


@dataclass
class CutShort:
    """The captions that one text encoder does not read to their end."""

    limit: TokenLimit
    cuts: list[CutCaption]  # the longest first
    is_exact: bool  # or else counted from their words, which gives too few


@dataclass
class CaptionSurvey:
    """The report's figures. Positions are those in `names`, and a tag or a word counts once in each caption."""

    names: list[str]
    is_partial: bool
    empty: list[int]
    distinct: int
    median_words: float
    tags: list[tuple[str, int]]
    words: list[tuple[str, int]]
    near_misses: list[NearMiss]
    cut_short: list[CutShort]


def survey_captions(dataset: Dataset, text_encoder: str | None = None) -> CaptionSurvey:
    if isinstance(dataset, CachedDataset):
        named, is_partial = _stored_captions(dataset.cache)
    else:
        assert isinstance(dataset, PlannedDataset)
        named, is_partial = dataset.captions(MOST_CAPTIONS)
    named.sort(key=lambda pair: pair[0])
    # The encoder sees one alternative at a time, so the longest stands for them all.
    captions = [caption if isinstance(caption, str) else max(caption, key=len) for _, caption in named]
    written = [caption for caption in captions if caption.strip()]
    tags = _commonest(map(_tags_of, written))
    setup = _text_setup(dataset, text_encoder)
    return CaptionSurvey(
        names=[name for name, _ in named],
        is_partial=is_partial,
        empty=[position for position, caption in enumerate(captions) if not caption.strip()],
        distinct=len(set(written)),
        median_words=median(len(_words_of(caption)) for caption in written) if written else 0,
        tags=[(tag, count) for tag, count in tags if count > 1],
        words=_commonest(set(_words_of(caption.lower())) - _COMMON_WORDS for caption in written),
        near_misses=near_misses(captions),
        cut_short=[_cut_short(limit, setup, captions) for limit in token_limits(setup)] if setup else [],
    )


def _commonest(terms: Iterable[Iterable[str]]) -> list[tuple[str, int]]:
    counts = Counter(term for of_one in terms for term in set(of_one))
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:_COMMONEST]


def _stored_captions(cache: Cache) -> tuple[list[tuple[str, str | list[str]]], bool]:
    """Return each image's name and caption once, from random pages of fields, and whether any are left out."""
    fields, random, captions = cache.fields, np.random.default_rng(0), dict[tuple[str, str], str | list[str]]()
    names = ["source", "path", CAPTION, *fields.from_source.keys() & {ALTERNATIVES}]
    for number in random.permutation(len(fields.pages)).tolist():
        for row in fields.read(fields.pages[number], names).to_pylist():
            captions[row["source"], row["path"]] = source_caption(row[CAPTION] or "", row.get(ALTERNATIVES))
        if len(captions) > MOST_CAPTIONS:
            break
    several, keys = len({source for source, _ in captions}) > 1, list(captions)
    chosen = (keys[number] for number in random.permutation(len(keys))[:MOST_CAPTIONS].tolist())
    return [("/".join(key) if several else key[1], captions[key]) for key in chosen], len(keys) > MOST_CAPTIONS


def _text_setup(dataset: Dataset, given: str | None) -> TextSetup | None:
    """Choose the encoders that are given, or those of the cache's own embeddings, or else the family's."""
    columns = dataset.cache.snapshot.columns if isinstance(dataset, CachedDataset) else ()
    own = next(
        (each for each in columns if each.kind == TEXT and each.of == CAPTION and each.options.get("model")), None
    )
    if own is None and not dataset.family.has_text:
        return None
    options = dataset.options
    if own:
        setup = TextSetup.from_json(own.options).as_in(own.recipe)
    else:
        setup = TextSetup(dataset.family, options.text_encoder, options.max_tokens)
    if given is not None:
        return TextSetup(setup.family, tuple(parse_files(given)), setup.max_tokens)
    is_lost = any(each == MODULE or is_stand_in(each) for each in locations_of(setup.location))
    return TextSetup(setup.family, None, setup.max_tokens) if is_lost else setup


def _cut_short(limit: TokenLimit, setup: TextSetup, captions: Sequence[str]) -> CutShort:
    try:
        cuts, is_exact = list(limit.cuts(setup, captions)), True
    except LatentCacheError as error:
        log.warning(
            "Without the tokenizer of %s, only captions that it surely cuts are named. %s", limit.encoder, error
        )
        cuts, is_exact = list(limit.sure_cuts(captions)), False
    return CutShort(limit, sorted(cuts, key=lambda cut: -cut.tokens), is_exact)


def near_misses(captions: Sequence[str]) -> list[NearMiss]:
    """Find likely typos of triggers: words or tags that many captions have, or that a fair number begin with."""
    counts, fronts = Counter[str](), Counter[str]()
    for caption in captions:
        words, tags = _words_of(caption), _tags_of(caption)
        counts.update({*words, *tags})
        fronts.update({*words[:1], *tags[:1]})
    triggers = _triggers(counts, fronts, sum(map(bool, captions)))
    simple = {trigger: _normalised(trigger) for trigger in triggers}
    typos = defaultdict(list)
    for term, count in counts.items():
        own = _normalised(term)
        for trigger in triggers if term.lower() not in _COMMON_WORDS else ():
            if count * _RARER <= counts[trigger] and _within_one_edit(own, simple[trigger]):
                typos[term].append(trigger)
    found = defaultdict(list)
    for position, caption in enumerate(captions if triggers else ()):
        words = _words_of(caption)
        terms = dict.fromkeys([*words, *_tags_of(caption)])
        pairs = [(a + b, f"{a} {b}") for a, b in pairwise(words) if a + b in simple]
        pairs += [(trigger, term) for term in terms for trigger in typos.get(term, ())]
        # A typo in a word is one in its tag too.
        if pair := next((pair for pair in pairs if not _has(caption, pair[0])), None):
            found[pair].append(position)
    misses = (NearMiss(trigger, counts[trigger], spelling, at) for (trigger, spelling), at in found.items())
    return sorted(misses, key=lambda miss: (-miss.trigger_count, -len(miss.positions), miss.spelling))


def _triggers(counts: Counter[str], fronts: Counter[str], captions: int) -> list[str]:
    frequent: Iterable[str] = (
        term
        for term, count in counts.most_common()
        if count >= _LEAST_CAPTIONS and len(term) >= _SHORTEST_TRIGGER and term.lower() not in _COMMON_WORDS
        if count >= _SHARE_ANYWHERE * captions or fronts[term] >= max(_LEAST_CAPTIONS, _SHARE_IN_FRONT * captions)
    )
    return sorted(frequent, key=lambda term: (-fronts[term], -counts[term], term))[:_MOST_TRIGGERS]


def _has(caption: str, term: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(term)}(?!\w)", caption) is not None


def _normalised(term: str) -> str:
    return _SEPARATORS.sub("", term).casefold()


def _within_one_edit(a: str, b: str) -> bool:
    """Return whether two words differ by at most one letter added, lost, changed, or swapped with the next."""
    if abs(len(a) - len(b)) > 1:
        return False
    same = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def _words_of(caption: str) -> list[str]:
    return _WORD.findall(caption)


def _tags_of(caption: str) -> list[str]:
    parts = (part.split() for part in _BETWEEN_TAGS.split(caption))
    return [" ".join(words) for words in parts if 0 < len(words) <= _LONGEST_TAG]
