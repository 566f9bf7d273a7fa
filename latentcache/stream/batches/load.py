"""A load: one rank's samples for several steps, fetched together and laid out by column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from latentcache.cache import Shard, tables
from latentcache.cache.buffers import Buffers
from latentcache.cache.ranges import Map
from latentcache.cache.reader import Spans, fetch
from latentcache.cache.sample import Descriptions
from latentcache.errors import DamageError
from latentcache.stream.batches import members
from latentcache.stream.batches.captions import augment
from latentcache.stream.batches.members import Layout
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import below, draw
from latentcache.stream.order.schedule import RankSamples

_VARIANT, _DROPOUT, _CAPTION, _NOISE = range(4)  # independent uses of a sample's random bits
_ROW_BITS = 32  # a shard and a row are packed into one number, which sorts in stored order
_FLOAT_STEPS = 1 << 53
_KEY_BYTES = 16
ABSENT = -1  # in place of a tensor's start, or of a layout's number

# The columns of `Load.geometry`. Each pair has the height first.
ORIGINAL_SIZE, CROP_TOP_LEFT, TARGET_SIZE, FLIPPED = slice(0, 2), slice(2, 4), slice(4, 6), 6
TIME_IDS = slice(0, 6)

T = TypeVar("T")


class DamagedSample(NamedTuple):
    shard: int  # in `Mix.shards`
    row: int
    error: DamageError


@dataclass
class LoadedEmbeddings:
    buffer: np.ndarray
    starts: list[int]
    layouts: list[Layout | None]  # None takes the empty caption's


@dataclass
class Load:
    """Every column has an entry for each sample, in the order of the steps."""

    buffer: np.ndarray
    strings: dict[str, list[str]]  # keys, paths, subsets, captions
    geometry: np.ndarray
    weights: np.ndarray
    noise: np.ndarray  # seeds for the posterior
    starts: dict[str, np.ndarray]  # of each kind of tensor in the buffer
    metadata: dict[str, list[object]]
    columns: set[str]  # of metadata that any of the samples has
    embeddings: LoadedEmbeddings | None
    damaged: dict[int, DamagedSample]  # by position in the load


class Loader:
    """A sample may come several times in a load, but its span is read once. `span` holds each sample's."""

    def __init__(self, mix: Mix, schema: BatchSchema, options: BatchOptions, buffers: Buffers, run: Map) -> None:
        self._mix, self._schema, self._options, self._buffers, self._run = mix, schema, options, buffers, run
        self._subsets = [subset.name for subset in mix.subsets]

    def load(self, samples: RankSamples) -> Load:
        shard, row, _ = samples.places
        stored, span = np.unique(shard << _ROW_BITS | row, return_inverse=True)
        spans = self._fetch(stored, tables.shard_of)
        described = members.descriptions(spans, metadata=bool(self._options.metadata))
        keys = np.ascontiguousarray(spans.rows["key"])[span]

        key_halves = keys.view("<u8").reshape(-1, 2).T
        bits = draw(samples.salt, *key_halves)
        variant = below(draw(bits, _VARIANT), described.variants[span])
        dropped = below(draw(bits, _DROPOUT), _FLOAT_STEPS) < self._options.caption_dropout * _FLOAT_STEPS

        starts = self._find_tensors(spans, span, samples.bucket, variant)
        embeddings = self._embeddings(stored, spans, span, dropped) if self._schema.empty_text else None

        damaged = np.flatnonzero(np.isin(span, list(spans.problems)))  # only now has everything been checked
        weights = samples.real.astype(np.float32)
        weights[damaged] = 0
        for column in starts.values():
            column[damaged] = ABSENT

        span_list = span.tolist()
        strings = {
            "captions": self._captions(_pick(members.captions(spans), span_list), bits, dropped),
            "keys": keys.tobytes().hex(" ", _KEY_BYTES).split(),
            "paths": _pick(described.paths, span_list),
            "subsets": _pick(self._subsets, self._mix.subset_of[shard].tolist()),
        }
        metadata = _pick(described.metadata, span_list) if described.metadata and self._options.metadata else []
        return Load(
            buffer=spans.buffer,
            strings=strings,
            geometry=_geometry(described, span, variant),
            weights=weights,
            noise=draw(bits, _NOISE),
            starts=starts,
            metadata={name: [values.get(name) for values in metadata] for name in self._options.metadata},
            columns=set().union(*metadata),
            embeddings=embeddings,
            damaged={
                position: DamagedSample(int(shard[position]), int(row[position]), spans.problems[span_list[position]])
                for position in damaged.tolist()
            },
        )

    def release(self, load: Load) -> None:
        if load.embeddings:
            self._buffers.give_back(load.embeddings.buffer)
        self._buffers.give_back(load.buffer)

    def _fetch(self, stored: np.ndarray, shard_of: Callable[[np.void], Shard]) -> Spans:
        shards, shard = np.unique(stored >> _ROW_BITS, return_inverse=True)
        rows = stored & ((1 << _ROW_BITS) - 1)
        storages = [self._mix.caches[cache].storage for cache in self._mix.cache_of[shards].tolist()]
        located = list(zip(storages, map(shard_of, self._mix.shards[shards]), strict=True))
        return fetch(located, shard, rows, self._buffers, self._run)

    def _find_tensors(
        self, spans: Spans, span: np.ndarray, bucket: np.ndarray, variant: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Where each sample's tensors begin. Samples of one layout, bucket and variant are one case, looked up once."""
        layouts, layout_of_span = members.layouts(spans)
        layout = layout_of_span[span]
        coordinates = (layout - ABSENT, bucket, variant)  # none is negative
        case_of = np.ravel_multi_index(coordinates, [int(column.max()) + 1 for column in coordinates])
        starts = {name: np.full(len(span), ABSENT) for name in self._schema.names}
        for case in np.unique(case_of):
            alike = np.flatnonzero(case_of == case)
            first, offsets = alike[0], None
            if layout[first] != ABSENT:
                size = self._mix.buckets[bucket[first]]
                offsets = self._schema.offsets(layouts[layout[first]], size, int(variant[first]))
            if offsets is None:
                for misfit in span[alike].tolist():
                    spans.condemn(misfit, "lacks the tensors that its bucket and recipe call for")
                continue
            for name, offset in offsets.items():
                starts[name][alike] = spans.starts[span[alike]] + offset
        return starts

    def _embeddings(self, stored: np.ndarray, images: Spans, span: np.ndarray, dropped: np.ndarray) -> LoadedEmbeddings:
        texts = self._fetch(stored, _companion_of)
        layouts, layout_of_span = members.layouts(texts)
        # ABSENT picks a list's last entry, so that is where its value goes.
        fits = np.array([*map(self._schema.fits_text, layouts), False])[layout_of_span]
        for misfit in np.flatnonzero(~fits | (texts.rows["key"] != images.rows["key"])).tolist():
            texts.condemn(misfit, "does not hold its image's text embedding")
        images.problems = texts.problems | images.problems
        layout_of_span[list(images.problems)] = ABSENT
        chosen = np.where(dropped, ABSENT, layout_of_span[span]).tolist()
        return LoadedEmbeddings(texts.buffer, texts.starts[span].tolist(), _pick([*layouts, None], chosen))

    def _captions(self, captions: list[str], bits: np.ndarray, dropped: np.ndarray) -> list[str]:
        if self._options.pick_line or self._options.shuffle_tags:
            pairs = zip(captions, draw(bits, _CAPTION).tolist(), strict=True)
            captions = [augment(caption, own_bits, self._options) for caption, own_bits in pairs]
        for position in np.flatnonzero(dropped).tolist():
            captions[position] = ""
        return captions


def _companion_of(row: np.void) -> Shard:
    companion = tables.companion_of(row)
    assert companion is not None  # the schema has checked that every shard has one
    return companion


def _geometry(described: Descriptions, span: np.ndarray, variant: np.ndarray) -> np.ndarray:
    first_crop = np.cumsum(described.variants) - described.variants
    sizes, crops = described.sizes[span], described.crops[first_crop[span] + variant]
    original_size, target_size = sizes[:, :2], sizes[:, 2:]
    top_left, flipped = crops[:, :2], crops[:, 2:]
    return np.hstack([original_size, top_left, target_size, flipped])


def _pick(values: Sequence[T], positions: list[int]) -> list[T]:
    return [values[position] for position in positions]
