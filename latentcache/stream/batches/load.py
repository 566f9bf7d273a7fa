"""A load: one rank's samples for several steps, fetched together and laid out by column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache.cache import tables
from latentcache.cache.buffers import Buffers
from latentcache.cache.column import CAPTION
from latentcache.cache.entries import text_id
from latentcache.cache.ranges import Map
from latentcache.cache.rows import LocatedShard
from latentcache.cache.spans import Scattered
from latentcache.cache.tensors import Layout
from latentcache.errors import DamageError, LatentCacheError
from latentcache.stream.batches.captions import choose, pick_line, shuffle_tags
from latentcache.stream.batches.columns import ServedColumn
from latentcache.stream.batches.companions import blank_feature, find_slots, is_feature, locate, read_slots
from latentcache.stream.batches.images import ABSENT, Images, hexadecimal
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.batches.stored import SlotValue
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import below, draw
from latentcache.stream.order.schedule import RankSamples

_VARIANT, _DROPOUT, _CAPTION, _NOISE = range(4)  # independent uses of a sample's random bits
_FLOAT_STEPS = 1 << 53

T = TypeVar("T")
FindSlots = Callable[[Scattered, np.ndarray], np.ndarray]  # from companions' rows, and which of them each sample has


class DamagedSample(NamedTuple):
    shard: int  # in `Mix.shards`
    row: int
    error: DamageError


@dataclass
class Load:
    """Every column has an entry for each sample, in the order of the steps."""

    buffer: np.ndarray
    strings: dict[str, list[str]]  # captions, keys, ids, paths, subsets, sources
    geometry: np.ndarray
    weights: np.ndarray
    noise: np.ndarray  # seeds for the posterior
    starts: dict[str, np.ndarray]  # of each kind of tensor in the buffer
    metadata: dict[str, list[object]]
    columns: set[str]  # of metadata that any of the samples has
    embeddings: list[SlotValue] = field(default_factory=list)
    features: dict[str, list[SlotValue]] = field(default_factory=dict)
    companion_buffers: list[np.ndarray] = field(default_factory=list)
    # By position in the load:
    damaged: dict[int, DamagedSample] = field(default_factory=dict)
    lacking: dict[int, LatentCacheError] = field(default_factory=dict)


class _Located(NamedTuple):
    """A load's samples in their latent shards."""

    shard: np.ndarray
    row: np.ndarray
    spans: Scattered
    span: np.ndarray


class Loader:
    def __init__(self, mix: Mix, schema: BatchSchema, options: BatchOptions, buffers: Buffers, run: Map) -> None:
        self._mix, self._schema, self._options, self._buffers, self._run = mix, schema, options, buffers, run
        self._subsets = [subset.name for subset in mix.subsets]

    def load(self, samples: RankSamples) -> Load:
        schema, (shard, row, _) = self._schema, samples.places
        spans, span = locate(shard, row, self._latent_shard, self._run)
        keys, cache, span_list = spans.rows["key"][span], self._mix.cache_of[shard], span.tolist()
        bits = draw(samples.salt, *keys.view("<u8").reshape(-1, 2).T)

        with_json = np.zeros(len(spans.rows), bool)
        with_json[span] = schema.fields.needs_json[cache]
        images = Images(spans, span, schema, samples.bucket, schema.has_masks[cache])
        images.read(draw(bits, _VARIANT), with_json, self._buffers, self._run)
        values, columns = schema.fields.read(shard, row, _pick(images.metadata(with_json), span_list), self._run)
        captions, fields = self._captions(values | {CAPTION: _pick(images.captions(), span_list)}, bits)

        subset = self._mix.subset_of[shard].tolist()
        strings = {
            "captions": captions,
            "keys": hexadecimal(keys),
            "ids": _pick(images.ids, span_list),
            "paths": _pick(images.paths, span_list),
            "subsets": _pick(self._subsets, subset),
            "sources": _pick(schema.sources, subset),
        }
        load = Load(
            buffer=spans.buffer,
            strings=strings,
            geometry=images.geometry,
            weights=samples.real.astype(np.float32),
            noise=draw(bits, _NOISE),
            starts=images.starts,
            metadata={name: values[name] for name in self._options.metadata},
            columns=columns,
        )
        located = _Located(shard, row, spans, span)
        if schema.text:
            self._add_embeddings(load, located, fields)
        for name, served in schema.features.items():
            load.features[name] = self._features(load, located, served, images.variant, samples.bucket)
        self._mark_damaged(load, located)  # only now has everything been checked
        return load

    def release(self, load: Load) -> None:
        for buffer in (*reversed(load.companion_buffers), load.buffer):  # so that each is taken for the same use again
            self._buffers.give_back(buffer)

    def _latent_shard(self, shard: int) -> LocatedShard:
        return self._mix.caches[self._mix.cache_of[shard]].storage, tables.shard_of(self._mix.shards[shard])

    def _captions(self, values: dict[str, list], bits: np.ndarray) -> tuple[list[str], list[str | None]]:
        """Each sample's caption, and the field that it is from: None for one that is to count as empty."""
        options, captions = self._options, values[CAPTION]
        fields: list[str | None] = [CAPTION] * len(captions)
        own_bits = draw(bits, _CAPTION).tolist()
        if set(options.captions) != {CAPTION}:
            rows = ({name: values[name][position] for name in options.captions} for position in range(len(captions)))
            chosen = [choose(row, own, options) for row, own in zip(rows, own_bits, strict=True)]
            captions, fields = [choice.text for choice in chosen], [choice.field for choice in chosen]
        elif options.pick_line:
            captions = list(map(pick_line, captions, own_bits))
            fields = [CAPTION if caption else None for caption in captions]
        if options.shuffle_tags:
            captions = list(map(partial(shuffle_tags, keep=options.keep_tags), captions, own_bits))
        dropped = below(draw(bits, _DROPOUT), _FLOAT_STEPS) < options.caption_dropout * _FLOAT_STEPS
        for position in np.flatnonzero(dropped).tolist():
            captions[position], fields[position] = "", None
        return captions, fields

    def _add_embeddings(self, load: Load, located: _Located, fields: list[str | None]) -> None:
        """A slot is found by the id of the very text that is shown. The source's whole caption has the first."""
        load.embeddings = [self._schema.empty_text] * len(fields)
        captions, caches = load.strings["captions"], self._mix.cache_of[located.shard].tolist()
        for name, served in self._schema.text.items():
            positions = self._askable(load, located, served, np.array([own == name for own in fields]))
            ids: list[bytes | None] = [None] * len(positions)
            if name != CAPTION or self._options.pick_line:
                ids = [text_id(served.recipe_ids[caches[at]], captions[at]) for at in positions.tolist()]
            found = self._values(load, located, served, positions, partial(find_slots, ids=ids), self._schema.fits_text)
            for position, value in found.items():
                load.embeddings[position] = value

    def _features(
        self, load: Load, located: _Located, served: ServedColumn, variant: np.ndarray, bucket: np.ndarray
    ) -> list[SlotValue]:
        positions = self._askable(load, located, served, np.ones(len(variant), bool))
        found = self._values(load, located, served, positions, lambda *_: variant[positions], is_feature)
        buckets = bucket.tolist()
        blanks = {buckets[position]: SlotValue(value.layout) for position, value in found.items()}
        for own in set(buckets) - blanks.keys():
            blanks[own] = blank_feature(self._mix, served, self._mix.buckets[own])
        return [found.get(position) or blanks[own] for position, own in enumerate(buckets)]

    def _askable(self, load: Load, located: _Located, served: ServedColumn, wanted: np.ndarray) -> np.ndarray:
        """The positions of the wanted samples that are sound so far, and whose shards have a companion."""
        wanted = wanted & located.spans.sound()[located.span]
        accompanied = served.table["size"][located.shard] > 0
        self._note_lacking(load, located, served, np.flatnonzero(wanted & ~accompanied).tolist())
        return np.flatnonzero(wanted & accompanied)

    def _values(
        self,
        load: Load,
        located: _Located,
        served: ServedColumn,
        positions: np.ndarray,
        find: FindSlots,
        fits: Callable[[Layout], bool],
    ) -> dict[int, SlotValue]:
        """By position, apart from those that turn out to be damaged or lacking."""
        if not len(positions):
            return {}
        spans, span = locate(located.shard[positions], located.row[positions], served.companion, self._run)
        own_span = located.span[positions]
        for stranger in span[spans.rows["key"][span] != located.spans.rows["key"][own_span]].tolist():
            spans.condemn(stranger, f"does not hold its image's {served.what}")
        values = read_slots(spans, span, find(spans, span), fits, self._buffers, self._run)
        load.companion_buffers.append(spans.buffer)
        for at in np.flatnonzero(~spans.sound()[span]).tolist():
            located.spans.problems.setdefault(int(own_span[at]), spans.problems[span[at]])
        found = {position: value for position, value in zip(positions.tolist(), values, strict=True) if value}
        sound = positions[spans.sound()[span]].tolist()
        self._note_lacking(load, located, served, [position for position in sound if position not in found])
        return found

    def _note_lacking(self, load: Load, located: _Located, served: ServedColumn, positions: list[int]) -> None:
        for position in positions:
            load.lacking[position] = served.lack(located.shard[position], load.strings["keys"][position])

    def _mark_damaged(self, load: Load, located: _Located) -> None:
        shard, row, spans, span = located
        damaged = np.flatnonzero(~spans.sound()[span])
        load.weights[damaged] = 0
        for column in load.starts.values():
            column[damaged] = ABSENT
        for at in damaged.tolist():
            load.damaged[at] = DamagedSample(int(shard[at]), int(row[at]), spans.problems[span[at]])


def _pick(values: Sequence[T], positions: list[int]) -> list[T]:
    return [values[position] for position in positions]
