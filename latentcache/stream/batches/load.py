"""A load: one rank's samples for several steps, fetched together and laid out by column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcache.cache import tables
from latentcache.errors import DamageError
from latentcache.stream.batches import members
from latentcache.stream.batches.captions import augment
from latentcache.stream.batches.fetch import Buffers, Map, Spans, fetch
from latentcache.stream.batches.members import Layout
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import below, draw
from latentcache.stream.order.schedule import RankSamples

_VARIANT, _DROPOUT, _CAPTION, _NOISE = range(4)  # independent uses of a sample's random bits
_ROW_BITS = 32


@dataclass
class LoadedEmbeddings:
    buffer: np.ndarray
    starts: list[int]
    layouts: list[Layout | None]  # None takes the empty caption's


@dataclass
class Load:
    """Every column has an entry for each slot."""

    buffer: np.ndarray
    strings: dict[str, list[str]]  # keys, paths, subsets, captions
    geometry: np.ndarray  # original size, crop, target size, flipped
    weights: np.ndarray
    noise: np.ndarray  # seeds for the posterior
    starts: dict[str, np.ndarray]  # of each kind of tensor in the buffer; -1 where a sample has none
    metadata: dict[str, list[Any]]
    columns: set[str]  # of metadata that any of the samples has
    embeddings: LoadedEmbeddings | None
    problems: dict[int, tuple[tuple[int, int], DamageError]]  # with the sample's shard and row


class Loader:
    def __init__(self, mix: Mix, kinds: BatchSchema, contents: BatchOptions, buffers: Buffers, run: Map) -> None:
        self._mix, self._kinds, self._contents, self._buffers, self._run = mix, kinds, contents, buffers, run
        self._subsets = [member.name for member in mix.members]

    def load(self, slots: RankSamples) -> Load:
        shard, row, _ = slots.places
        # `sample` numbers the different samples in stored order, which is the order to read them in.
        stored, sample = np.unique(shard << _ROW_BITS | row, return_inverse=True)
        spans = self._fetch(stored, tables.shard_of)
        described = members.descriptions(spans, metadata=bool(self._contents.metadata))
        layouts, which = members.layouts(spans)
        keys = np.ascontiguousarray(spans.rows["key"])[sample]
        bits = draw(slots.salt, *keys.view("<u8").reshape(-1, 2).T)
        variant = below(draw(bits, _VARIANT), described.variants[sample])
        starts = self._find_tensors(spans, layouts, sample, which[sample], slots.bucket, variant)
        dropped = below(draw(bits, _DROPOUT), 1 << 53) < self._contents.caption_dropout * (1 << 53)
        embeddings = self._embeddings(stored, spans, sample, dropped) if self._kinds.empty_text else None

        damaged = np.flatnonzero(np.isin(sample, list(spans.problems)))
        weights = slots.real.astype(np.float32)
        weights[damaged] = 0
        for column in starts.values():
            column[damaged] = -1
        crops = described.crops[(np.cumsum(described.variants) - described.variants)[sample] + variant]
        sizes, order = described.sizes[sample], sample.tolist()
        strings = {
            "captions": self._captions(_pick(members.captions(spans), order), bits, dropped),
            "keys": keys.tobytes().hex(" ", 16).split(),
            "paths": _pick(described.paths, order),
            "subsets": _pick(self._subsets, self._mix.member_of[shard].tolist()),
        }
        extras = _pick(described.metadata, order) if described.metadata and self._contents.metadata else []
        return Load(
            buffer=spans.buffer,
            strings=strings,
            geometry=np.hstack([sizes[:, :2], crops[:, :2], sizes[:, 2:], crops[:, 2:]]),
            weights=weights,
            noise=draw(bits, _NOISE),
            starts=starts,
            metadata={name: [extra.get(name) for extra in extras] for name in self._contents.metadata},
            columns=set().union(*extras),
            embeddings=embeddings,
            problems={i: ((int(shard[i]), int(row[i])), spans.problems[order[i]]) for i in damaged.tolist()},
        )

    def release(self, load: Load) -> None:
        if load.embeddings:
            self._buffers.give_back(load.embeddings.buffer)
        self._buffers.give_back(load.buffer)

    def _fetch(self, stored: np.ndarray, shard_of: Callable[[np.void], Any]) -> Spans:
        shards, source = np.unique(stored >> _ROW_BITS, return_inverse=True)
        storages = [self._mix.caches[cache].storage for cache in self._mix.cache_of[shards].tolist()]
        sources = list(zip(storages, map(shard_of, self._mix.shards[shards]), strict=True))
        return fetch(sources, source, stored & (1 << _ROW_BITS) - 1, self._buffers, self._run)

    def _find_tensors(
        self, spans: Spans, layouts: list[Layout], sample: np.ndarray, *columns: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Where each slot's tensors begin, given columns of its layout, its bucket and its variant."""
        starts = {name: np.full(len(sample), -1) for name in self._kinds.names}
        sizes = [int(column.max()) + 2 for column in columns]
        cases = np.ravel_multi_index([column + 1 for column in columns], sizes)
        for case in np.unique(cases):
            slots = np.flatnonzero(cases == case)
            layout, bucket, variant = (int(column[slots[0]]) for column in columns)
            offsets = self._kinds.offsets(layouts[layout], self._mix.buckets[bucket], variant) if layout >= 0 else None
            if offsets is None:
                for misfit in sample[slots].tolist():
                    spans.condemn(misfit, "lacks the tensors that its bucket and recipe call for")
                continue
            for name, offset in offsets.items():
                starts[name][slots] = spans.starts[sample[slots]] + offset
        return starts

    def _embeddings(
        self, stored: np.ndarray, images: Spans, sample: np.ndarray, dropped: np.ndarray
    ) -> LoadedEmbeddings:
        spans = self._fetch(stored, tables.companion_of)
        layouts, which = members.layouts(spans)
        fits = np.array([*map(self._kinds.fits_text, layouts), False])[which]
        for misfit in np.flatnonzero(~fits | (spans.rows["key"] != images.rows["key"])).tolist():
            spans.condemn(misfit, "does not hold its image's text embedding")
        images.problems = spans.problems | images.problems
        which[list(images.problems)] = -1
        chosen = np.where(dropped, -1, which[sample]).tolist()
        return LoadedEmbeddings(spans.buffer, spans.starts[sample].tolist(), _pick([*layouts, None], chosen))

    def _captions(self, captions: list[str], bits: np.ndarray, dropped: np.ndarray) -> list[str]:
        if self._contents.pick_line or self._contents.shuffle_tags:
            pairs = zip(captions, draw(bits, _CAPTION).tolist(), strict=True)
            captions = [augment(caption, own, self._contents) for caption, own in pairs]
        for slot in np.flatnonzero(dropped).tolist():
            captions[slot] = ""
        return captions


def _pick(values: Sequence[Any], positions: list[int]) -> list[Any]:
    return [values[position] for position in positions]
