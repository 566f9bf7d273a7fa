"""A load: one rank's samples for several steps, fetched together and laid out by column."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from latentcache.cache import tables
from latentcache.cache.column import ALTERNATIVES, CAPTION, source_caption
from latentcache.cache.ranges import Buffers, Map
from latentcache.cache.reader import LocatedShard
from latentcache.errors import DamageError, LatentCacheError
from latentcache.stream.batches.columns import FEATURE_TENSOR, ColumnReader
from latentcache.stream.batches.fields import choose_caption, pick_caption, pick_order, shuffle_tags
from latentcache.stream.batches.latents import LatentReader, hexadecimal, pick
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.batches.slots import CompactRows, Slots, TensorBytes, locate
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.permutations import below, draw
from latentcache.stream.order.schedule import RankSamples

_VARIANT, _DROPOUT, _CAPTION, _NOISE = range(4)  # independent uses of a sample's random bits
_FLOAT_STEPS = 1 << 53


class DamagedSample(NamedTuple):
    shard: int  # in `Mix.shards`
    row: int
    error: DamageError


class LoadedFeature(NamedTuple):
    """A feature of a load's samples. Its shape is known only from what is stored."""

    slots: Slots
    data: TensorBytes


class LoadedText(NamedTuple):
    """One tensor of a load's text embeddings."""

    exact: TensorBytes
    compact: dict[int, CompactRows]  # by position


@dataclass
class Load:
    """The values of a load. Every column has an entry for each sample, in the order of the steps."""

    buffers: list[np.ndarray]  # in the order in which they were taken
    strings: dict[str, list[str]]  # captions, keys, ids, paths, subsets, sources
    numbers: dict[str, np.ndarray]  # as a batch has them: weights, sizes and so on
    noise: np.ndarray  # seeds for the posterior
    tensors: dict[str, TensorBytes]  # latents, masks and so on, by kind
    metadata: dict[str, list[object]]
    columns: set[str]  # of metadata that any of the samples has
    embeddings: dict[str, LoadedText]
    features: dict[str, LoadedFeature]
    # By position in the load:
    damaged: dict[int, DamagedSample]
    missing: dict[int, LatentCacheError]


def _as_typed(value: object, is_list: bool) -> object:
    """Read a bare text among a source's lists as the table does, whose values the embeddings follow."""
    return [value] if is_list and isinstance(value, str) else value


class Loader:
    """Fetches and checks the samples of several steps at once."""

    def __init__(self, mix: Mix, schema: BatchSchema, options: BatchOptions, buffers: Buffers, run: Map) -> None:
        self._mix, self._schema, self._options, self._buffers, self._run = mix, schema, options, buffers, run
        self._subsets = [subset.name for subset in mix.subsets]
        # For each cache, whether any of its own captions is a list of alternatives:
        self._has_lists = np.array(
            [bool(cache.snapshot.fields and ALTERNATIVES in cache.fields.from_source) for cache in mix.caches]
        ) & (CAPTION in options.captions)
        columns = (column for served in schema.text.values() for column in served.columns if column)
        self._sees_references = any(column.sees_references for column in columns)
        self._is_picked = options.pick_line or bool(self._has_lists.any())

    def load(self, samples: RankSamples) -> Load:
        schema, (shard, row, _) = self._schema, samples.locations
        stored, sample_of = locate(shard, row, self._latent_shard, self._run)
        keys, cache = stored.rows["key"][sample_of], self._mix.cache_of[shard]
        bits = draw(samples.salt, *keys.view("<u8").reshape(-1, 2).T)

        with_json = np.zeros(len(stored.rows), bool)
        with_json[sample_of] = (schema.fields.needs_json | self._has_lists)[cache] | self._sees_references
        latents = LatentReader(stored, sample_of, schema, samples.bucket, schema.has_masks[cache])
        latents.read(draw(bits, _VARIANT), with_json, self._buffers, self._run)
        metadata = latents.metadata(with_json)
        values, columns = schema.fields.read(shard, row, metadata, self._run)
        own: list = latents.captions()
        if self._has_lists.any():
            own = [source_caption(text, each.get(ALTERNATIVES)) for text, each in zip(own, metadata, strict=True)]
        captions, fields = self._captions(values | {CAPTION: own}, cache, bits)

        reader = ColumnReader(self._mix, samples.locations, stored, sample_of, self._buffers, self._run)
        embeddings, features = {}, {}
        if schema.text:
            is_picked = self._is_picked or self._options.shuffle_tags
            views = latents.views() if self._sees_references else None
            slots = reader.embeddings(schema.text, schema.empty_text, captions, fields, is_picked, views)
            embeddings = {name: LoadedText(slots.tensor(name), slots.compact(name)) for name in schema.text_layout}
        for name, served in schema.features.items():
            slots = reader.features(served, latents.variant, samples.bucket)
            features[name] = LoadedFeature(slots, slots.tensor(FEATURE_TENSOR))

        is_damaged = ~stored.valid()[sample_of]  # only now has everything been checked
        subset = self._mix.subset_of[shard]
        strings = {
            "captions": captions,
            "keys": hexadecimal(keys),
            "ids": latents.ids,
            "paths": latents.paths,
            "subsets": pick(self._subsets, subset),
            "sources": pick(schema.sources, subset),
        }
        numbers = {"weights": np.where(is_damaged, 0, samples.real).astype(np.float32)} | latents.numbers()
        return Load(
            buffers=[stored.buffer, *reader.buffers],
            strings=strings,
            numbers=numbers,
            noise=draw(bits, _NOISE),
            tensors=latents.tensors(),
            metadata={name: values[name] for name in self._options.metadata},
            columns=columns,
            embeddings=embeddings,
            features=features,
            damaged={
                position: DamagedSample(int(shard[position]), int(row[position]), stored.problems[sample_of[position]])
                for position in np.flatnonzero(is_damaged).tolist()
            },
            missing=reader.missing,
        )

    def release(self, load: Load) -> None:
        """Hand a load's buffers back, once its batches have been made."""
        for buffer in reversed(load.buffers):  # so that each is taken for the same use again
            self._buffers.give_back(buffer)

    def _latent_shard(self, shard: int) -> LocatedShard:
        return self._mix.caches[self._mix.cache_of[shard]].storage, tables.shard_of(self._mix.shards[shard])

    def _captions(
        self, values: dict[str, list], cache: np.ndarray, bits: np.ndarray
    ) -> tuple[list[str], list[str | None]]:
        """Return each sample's caption, and the field that it is from: None for one that is to count as empty."""
        options, captions = self._options, values[CAPTION]
        fields: list[str | None] = [CAPTION] * len(captions)
        is_chosen, is_picked = set(options.captions) != {CAPTION}, self._is_picked
        own_bits = draw(bits, _CAPTION).tolist() if is_chosen or is_picked or options.shuffle_tags else []
        if is_chosen:
            offered = pick(self._schema.fields.caption_fields, cache)
            rows = (
                {name: _as_typed(values[name][position], is_list) for name, is_list in names.items()}
                for position, names in enumerate(offered)
            )
            chosen = [choose_caption(row, own, options) for row, own in zip(rows, own_bits, strict=True)]
            captions, fields = [choice.text for choice in chosen], [choice.field for choice in chosen]
        elif is_picked:
            captions = list(map(partial(pick_caption, by_line=options.pick_line), captions, own_bits))
            fields = [CAPTION if caption else None for caption in captions]
        if options.shuffle_tags and self._schema.text:
            for position, field in enumerate(fields):
                if field and (column := self._schema.text[field].columns[cache[position]]):
                    captions[position] = pick_order(captions[position], own_bits[position], column)
        elif options.shuffle_tags:
            captions = list(map(partial(shuffle_tags, keep=options.keep_tags), captions, own_bits))
        if options.caption_dropout:
            dropped = below(draw(bits, _DROPOUT), _FLOAT_STEPS) < options.caption_dropout * _FLOAT_STEPS
            for position in np.flatnonzero(dropped).tolist():
                captions[position], fields[position] = "", None
        return captions, fields
