"""The small values that batches show: metadata and captions.

The source's metadata comes from each sample's JSON, and added fields from their tables. A sample's own random bits
decide which caption it shows, and how that is augmented.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, Column, tables
from latentcache.cache.column import (
    ALTERNATIVES,
    CAPTION,
    entries,
    lines,
    source_caption,
    tag_order,
    tags_of,
    texts_to_embed,
)
from latentcache.cache.fields.manifest import CLIP_FIELDS, NUMBER_TYPES
from latentcache.cache.ranges import Map
from latentcache.cache.reader import read_rows, read_tails
from latentcache.cache.sample import parse_description
from latentcache.errors import DamageError, UsageError
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import draw, permute
from latentcache.threads import in_threads

_PROBED_SHARDS, _PROBED_ROWS = 16, 64
_FIRST_PROBES, _ALL_PROBES = 16, 512  # samples whose captions are looked at: always, and if several of those lack one
_LISTED = 20
_SEARCHED_FOR_LINES = 200_000  # samples
_TEXT_TYPE = re.compile(r"(?P<list>\w*list<(\w+: )?)?\w*string\b[^<]*")  # as Arrow spells them

CaptionFields = Sequence[Mapping[str, bool]]  # for each cache, those that it has, and whether they hold lists

_LINE, _TAGS, _FIELD, _ENTRY = range(4)  # independent uses of a caption's random bits
_BITS = 1 << 64


class ChosenCaption(NamedTuple):
    field: str | None  # None if the sample has no caption at all
    text: str


class FieldReader:
    """Reads samples' metadata. An added field hides the source's column of the same name."""

    def __init__(self, mix: Mix, options: BatchOptions) -> None:
        self._mix = mix
        self._names = [*dict.fromkeys([*options.metadata, *(name for name in options.captions if name != CAPTION)])]
        stored = [cache.fields for cache in mix.caches if cache.snapshot.fields]
        self._in_tables = {name for name in self._names for fields in stored if name in fields.from_source}
        self._all_added = [cache.snapshot.fields.added if cache.snapshot.fields else () for cache in mix.caches]
        self._in_source = [{name: _source_name(cache, name) for name in self._names} for cache in mix.caches]
        self._added = [  # with the others that only the table has
            [name for name in self._names if name in added or in_source[name] in CLIP_FIELDS]
            for added, in_source in zip(self._all_added, self._in_source, strict=True)
        ]
        self.caption_fields = _caption_fields(mix.caches, options.captions)
        # For each cache, whether its samples' JSON is read:
        self.needs_json = np.array([len(added) < len(self._names) for added in self._added])
        self._numbers = [[name for name in self._names if _holds_numbers(cache, name)] for cache in mix.caches]
        if CAPTION not in options.captions:
            with suppress(DamageError):  # it is reported with the batch that it spoils
                self._require_captions(list(options.captions))

    def read(
        self, shard: np.ndarray, row: np.ndarray, metadata: list[dict[str, object]], run: Map
    ) -> tuple[dict[str, list[object]], set[str]]:
        """Return the values of these samples, given their source's metadata, and the names that any of them has."""
        cache_of = self._mix.cache_of[shard]
        values = {
            name: [
                own.get(self._in_source[cache][name]) for own, cache in zip(metadata, cache_of.tolist(), strict=True)
            ]
            for name in self._names
        }
        for number, (cache, added) in enumerate(zip(self._mix.caches, self._added, strict=True)):
            here = np.flatnonzero(cache_of == number)
            for name in self._numbers[number]:  # the table has a null for `n/a`
                for position in here.tolist():
                    if isinstance(values[name][position], str):
                        values[name][position] = None
            if added and len(here):
                fetched = cache.fields.fetch(added, self._mix.position_of[shard[here]], row[here], run)
                for name in added:
                    for position, value in zip(here.tolist(), fetched[name], strict=True):
                        values[name][position] = value
        found = [name for name in values if any(value is not None for value in values[name])]
        return values, self._in_tables.union(found, *filter(None, metadata), *self._all_added)

    def _require_captions(self, names: list[str]) -> None:
        """Refuse fields that would leave most of an epoch without captions, going by the same samples on every rank."""
        ends = np.cumsum(self._mix.totals)
        count = min(ends[-1], _ALL_PROBES)
        probes = permute(np.arange(count), np.full(count, ends[-1]), draw(0, np.zeros(count, np.int64)))
        bucket = np.searchsorted(ends, probes, "right")
        shard, row, _ = self._mix.locate(bucket, probes - (ends - self._mix.totals)[bucket], 0, 0)

        def share_lacking(most: int) -> float:
            metadata = list(in_threads(self._metadata_of, zip(shard[:most].tolist(), row[:most].tolist(), strict=True)))
            values, _ = self.read(shard[:most], row[:most], metadata, in_threads)
            has_none = [not any(entries(values[name][n]) for name in names) for n in range(len(metadata))]
            return float(np.mean(has_none))

        if share_lacking(_FIRST_PROBES) > 1 / 8 and (share := share_lacking(_ALL_PROBES)) > 1 / 2:
            raise UsageError(
                f"About {share:.0%} of the samples have no {' or '.join(map(repr, names))}, and would be trained on "
                f"with an empty caption.",
                "Give them one with `latentcache add-table`, leave them out with where=, or "
                f"fall back on the source's with captions={ {names[0]: 0.99, CAPTION: 0.01} }.",
            )

    def _metadata_of(self, sample: tuple[int, int]) -> dict[str, object]:
        (shard, row), mix = sample, self._mix
        if not self.needs_json[mix.cache_of[shard]]:
            return {}
        storage, located = mix.caches[mix.cache_of[shard]].storage, tables.shard_of(mix.shards[shard])
        ((text, _),) = read_tails(storage, located, read_rows(storage, located, row, row + 1))
        description = parse_description(text)
        return description.metadata if description else {}


def choose_caption(values: Mapping[str, object], bits: int, options: BatchOptions) -> ChosenCaption:
    """Draw a field that has a value, by the fields' shares; then one of a list's entries, or of a string's lines."""
    offered = {field: texts for field in options.captions if (texts := entries(values.get(field)))}
    if not offered:
        return ChosenCaption(None, "")
    point = draw(bits, _FIELD) / _BITS * sum(options.captions[field] for field in offered)
    for field in offered:
        point -= options.captions[field]
        if point < 0:
            break
    texts, is_list = offered[field], isinstance(values[field], list)
    if is_list and field != CAPTION:
        return ChosenCaption(field, texts[draw(bits, _ENTRY) % len(texts)])
    return ChosenCaption(field, pick_caption(texts if is_list else texts[0], bits, options.pick_line))


def pick_caption(caption: str | list[str], bits: int, by_line: bool) -> str:
    """Draw one of the source's alternatives or, with `by_line`, one of a text's lines."""
    if isinstance(caption, str) and not by_line:
        return caption
    found = caption if isinstance(caption, list) else lines(caption) or [""]
    return found[draw(bits, _LINE) % len(found)]


def pick_order(caption: str, bits: int, column: Column) -> str:
    """Draw one of the orders of a caption's tags that a column has embedded."""
    return tag_order(caption, draw(bits, _TAGS) % column.shuffles, column.keep_tags)


def may_have_lines(cache: Cache, name: str) -> bool:
    """Tell whether `pick_line` may change any text of a field. In a large cache that is not looked into."""
    if not cache.snapshot.fields or len(cache) > _SEARCHED_FOR_LINES:
        return True
    fields = cache.fields
    names = [name, ALTERNATIVES] if name == CAPTION and ALTERNATIVES in fields.from_source else [name]
    for page in fields.pages:
        values, *lists = (column.to_pylist() for column in fields.read(page, names).columns)
        for value in map(source_caption, values, *lists) if lists else values:
            if texts_to_embed(value, True) != texts_to_embed(value, False):
                return True
    return False


def shuffle_tags(caption: str, bits: int, keep: int) -> str:
    """Shuffle the comma-separated tags of each line, after the first `keep`."""
    return "\n".join(_shuffle_line(line, keep, draw(bits, _TAGS, n)) for n, line in enumerate(caption.split("\n")))


def _shuffle_line(line: str, keep: int, bits: int) -> str:
    tags = tags_of(line)
    for last in range(len(tags) - 1, keep, -1):
        other = keep + draw(bits, last) % (last + 1 - keep)
        tags[last], tags[other] = tags[other], tags[last]
    return ", ".join(tags)


def _holds_numbers(cache: Cache, name: str) -> bool:
    field = cache.fields.from_source.get(name) if cache.snapshot.fields else None
    return field is not None and field.type in NUMBER_TYPES


def _source_name(cache: Cache, name: str) -> str:
    """Return a field's name in the source. The table renames one that clashes, as `width` to `source_width`."""
    field = cache.fields.from_source.get(name) if cache.snapshot.fields else None
    return field.name if field else name


def _caption_fields(caches: Sequence[Cache], asked: Collection[str]) -> CaptionFields:
    """Return each cache's caption fields. Every field must be in some cache, and every cache must have some field."""
    if set(asked) == {CAPTION}:
        return [{CAPTION: False}] * len(caches)
    offered = [{CAPTION: False} | _text_fields(cache) for cache in caches]
    for name in asked:
        if not any(name in fields for fields in offered):
            raise _no_such_field(caches[0], [name], offered[0])
    for cache, fields in zip(caches, offered, strict=True):
        if fields.keys().isdisjoint(asked):
            raise _no_such_field(cache, asked, fields)
    return [{name: fields[name] for name in asked if name in fields} for fields in offered]


def _text_fields(cache: Cache) -> dict[str, bool]:
    if not cache.snapshot.fields:
        return _probe(cache)
    types = {field["name"]: _TEXT_TYPE.fullmatch(field["type"]) for field in cache.fields.describe()}
    return {name: bool(match["list"]) for name, match in types.items() if match}


def _probe(cache: Cache) -> dict[str, bool]:
    """Find the text fields of a cache without a table, by looking at some samples from all over it."""
    found = {}
    for position in np.unique(np.linspace(0, len(cache.shards) - 1, _PROBED_SHARDS).astype(int)).tolist():
        shard = cache.shard(position)
        rows = read_rows(cache.storage, shard, 0, min(shard.count, _PROBED_ROWS))
        for text, _ in read_tails(cache.storage, shard, rows):
            description = parse_description(text)
            metadata = description.metadata if description else {}
            for name, value in metadata.items():
                if isinstance(value, str | list):
                    found[name] = isinstance(value, list)
    return found


def _no_such_field(cache: Cache, names: Collection[str], offered: Collection[str]) -> UsageError:
    likely = [match for name in names for match in get_close_matches(name, offered)]
    listed = [*dict.fromkeys([*likely, *offered])]
    return UsageError(
        f"{cache.storage.root} has no field of text named {' or '.join(map(repr, names))}, only "
        f"{', '.join(map(repr, listed[:_LISTED]))}{', ...' * (len(listed) > _LISTED)}.",
        "Give captions= one of those, or add it with `latentcache add-table`.",
    )
