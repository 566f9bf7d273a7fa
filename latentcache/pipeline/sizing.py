"""Estimates of the bytes that text embeddings and features will take, for `plan` and for a dry run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import cast

import numpy as np

from latentcache.cache import Cache, Column
from latentcache.cache.column import CAPTION, DEFAULT_TEXT, TEXT
from latentcache.declarations import RunOptions
from latentcache.hashing import NO_ID
from latentcache.models.features import feature_bytes
from latentcache.models.text import TextSize
from latentcache.models.text.setup import method_of
from latentcache.pipeline.features import FeatureColumn
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.samples import ChosenSamples
from latentcache.pipeline.summary import Summary
from latentcache.pipeline.text import ROW_BYTES, SourceTexts, TextColumn
from latentcache.pipeline.text_encoders import refuse_form, stored_bytes, text_form


@dataclass(frozen=True)
class PlannedSizes:
    """The bytes of a new cache."""

    latents: int
    text: int
    features: dict[str, int]
    text_by_storage: dict[str, int]  # whether or not text is asked for; empty if the family has no encoders

    @property
    def total(self) -> int:
        return self.latents + self.text + sum(self.features.values())


def planned_sizes(chosen: ChosenSamples, run: RunOptions) -> PlannedSizes:
    """Estimate a new cache's size, with the family's published text encoders."""
    options, everything = chosen.options, np.arange(len(chosen.samples))
    if not options.text_embeddings:
        refuse_form(run)
    text, form = {}, text_form(None, run)
    if options.family.has_text or options.text_embeddings:
        size = TextSize.published(method_of(options.family), options.max_tokens)
        for storage, compact in (("exact", False), ("compact", True)):
            shards = _likely_shards(chosen, size.most(compact) * (1 + form["shuffles"]))
            texts = SourceTexts(Column(DEFAULT_TEXT, TEXT, {}, CAPTION, **form), chosen, shards)
            text[storage] = texts.likely_bytes(dict(enumerate(map(len, shards))), partial(size.likely, compact))
    models = cast(Mapping[str, str], run.features or {})
    features = {name: _feature_bytes(chosen, everything, model) for name, model in models.items()}
    asked = text[run.text_storage or "exact"] if options.text_embeddings else 0
    return PlannedSizes(chosen.stored_bytes(everything), asked, features, text)


def _likely_shards(chosen: ChosenSamples, room: int) -> list[np.ndarray]:
    """Cut the samples about as `encode` would, since equal captions are stored once in each shard."""
    order = np.random.default_rng(0).permutation(len(chosen.samples))
    widths, heights = chosen.samples["bucket"][order].T
    keys = np.stack([widths, heights, *(chosen.samples[name][order] for name in ("frames", "subset"))]).astype(np.int64)
    by_group = np.lexsort(keys)
    starts = 1 + np.flatnonzero(np.diff(keys[:, by_group]).any(axis=0))
    shards = []
    for group in filter(len, np.split(order[by_group], starts)):
        fullness = chosen.options.fullness(chosen.stored_bytes(group) + len(group) * room, len(group))
        shards += np.array_split(group, min(ceil(fullness), len(group)))
    return shards


def _feature_bytes(chosen: ChosenSamples, samples: np.ndarray, model: str) -> int:
    widths, heights = chosen.samples["bucket"][samples].astype(np.int64).T
    return int(feature_bytes(model, widths, heights).sum()) * chosen.variants.count + len(samples) * ROW_BYTES


def count_feature(plan: Plan[FeatureColumn], previous: Cache | None, summary: Summary) -> None:
    """Add a feature's new values to a dry run's bytes. A function's size is known only once some are stored."""
    column, rows = plan.column, plan.rows_to_make
    if isinstance(column.feature.model, str):
        _add(summary, _feature_bytes(column.table, rows, column.feature.model), 0)
    else:
        _add(summary, len(rows) * stored_bytes(previous, column.header), 0)


def count_text(plan: Plan[TextColumn], size: TextSize | None, previous: Cache | None, summary: Summary) -> None:
    """Add a text column's new and rewritten shards to a dry run's bytes."""
    column, header = plan.column, plan.column.header
    each = stored_bytes(previous, header) // (1 + header.shuffles)
    total = column.likely_bytes(plan.loose, partial(size.likely, header.compact) if size else lambda _: each)
    made = np.zeros(len(column.tensor_ids), np.int64)
    made[plan.rows_to_make] = plan.slots_to_make.sum(axis=1)
    held = rewritten = 0
    for samples in plan.pack().built:
        ids = column.tensor_ids[samples]
        ids = ids[ids != NO_ID].view("S16")
        distinct = len(np.unique(ids))
        held += distinct
        rewritten += distinct * (made[samples].sum() < len(ids))  # a shard of new texts alone is written once
    _add(summary, total * int(made.sum()) // max(held, 1), total * int(rewritten) // max(held, 1))


def _add(summary: Summary, new: int, rewritten: int) -> None:
    summary.bytes_to_encode += new
    summary.bytes_to_rewrite += rewritten
    summary.bytes_needed += new + rewritten
