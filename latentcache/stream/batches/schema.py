"""The tensors that a stream's batches hold, as the caches' recipes and the options decide."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from latentcache.cache import Cache, index, layout
from latentcache.cache.compact import expanded_layout
from latentcache.cache.layout import damage
from latentcache.cache.sample import (
    CONDITION,
    CONDITIONS,
    ENDS_CONDITION,
    LATENT,
    LOGVAR,
    MASK,
    MASKS,
    MOVING_MASK,
    PAIR,
    PAIR_LOGVAR,
    REFERENCES,
)
from latentcache.cache.tensors import ITEM_BYTES, Layout
from latentcache.checks import check_choice
from latentcache.errors import UsageError
from latentcache.sizes import Bucket
from latentcache.stream.batches.columns import ServedColumn, choose_features, choose_text, missing_value
from latentcache.stream.batches.fields import FieldReader
from latentcache.stream.batches.slots import Slots, read_first_slots
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix

_LATENT_DTYPES = {"float16": "F16", "float32": "F32"}


class StoredTensor(NamedTuple):
    """What a shard must hold for one of a sample's tensors."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


class BatchSchema:
    """The names, shapes and types of what a batch holds. Making one refuses caches that cannot give it."""

    def __init__(self, mix: Mix, options: BatchOptions) -> None:
        cache = mix.caches[0]
        _require_alike(mix.caches)
        self.model, self.normalisation = _choose_model(mix.caches, options.model), cache.snapshot.normalisation
        self.frame_factor = max(each.snapshot.frame_factor for each in mix.caches)  # 0 unless batches are of clips
        self._read_recipe(cache, mix)
        if options.pack_patch and options.pack_patch % self.normalisation.fold:
            raise UsageError(
                f"The latents of {self.model} come folded by {self.normalisation.fold}, so a pack's patch_size must be "
                f"a multiple of that, not {options.pack_patch}."
            )
        sampled = options.posterior == "sample"
        if sampled and not cache.snapshot.recipe.get("logvar"):
            raise UsageError(
                f"{cache.storage.root} holds only the posterior's mean. "
                "Encode it with --logvar, or leave out posterior='sample'."
            )
        self.buckets = mix.buckets
        masks = {kind for each in mix.caches for kind in each.snapshot.kinds if kind in MASKS}
        if len(masks) > 1:
            raise UsageError(
                "Some of these caches have a mask for each frame, and others one for a whole clip.",
                "Encode their sources into one cache.",
            )
        self.mask = masks.pop() if masks else MASK  # the name of the tensor
        self.has_masks = np.array([self.mask in each.snapshot.kinds for each in mix.caches])
        paired, masked = PAIR in cache.snapshot.kinds, self.has_masks.any()
        is_wanted = {LATENT: True, LOGVAR: sampled, PAIR: paired, PAIR_LOGVAR: paired and sampled, self.mask: masked}
        is_wanted |= {kind: kind in cache.snapshot.kinds for kind in CONDITIONS}
        # Batches have the key if any sample of the caches has references, whatever a filter leaves.
        self.has_references = any(each.has_references for each in mix.caches)
        self._reference_counts = np.array([len(bucket.references) for bucket in mix.buckets])
        self.names = [*filter(is_wanted.get, is_wanted), *REFERENCES[: self._reference_counts.max()]]
        self.sources = _name_sources(mix)

        self.fields = FieldReader(mix, options)
        self.text = choose_text(mix, options, self.fields.caption_fields)
        self.features = choose_features(mix, options)
        self.empty_text = _read_empty_text(mix.caches, [*self.text.values()]) if self.text else Slots(0)
        self.text_layout = (expanded_layout(self.empty_text.layouts[0]) if self.text else None) or {}
        served = [*self.text.values(), *self.features.values()]
        self.column_bytes = sum(mix.mean_by_bucket(column.table["size"]) for column in served)  # for each bucket

    def _read_recipe(self, cache: Cache, mix: Mix) -> None:
        recipe = cache.snapshot.recipe
        try:
            self.channels, self.factor = int(recipe["channels"]), int(recipe["factor"])
            self._dtype = _LATENT_DTYPES[recipe["dtype"]]
            is_valid = self.channels > 0 and self.factor > 0
        except (LookupError, TypeError, ValueError, OverflowError):
            is_valid = False
        if not (is_valid and self._fits(mix)):
            header = layout.snapshot_file(cache.snapshot.number)
            raise damage(cache.storage, header, "its recipe does not fit its shards")

    def _fits(self, mix: Mix) -> bool:
        shift, scale, fold = self.normalisation.shift, self.normalisation.scale, self.normalisation.fold
        constants_fit = {len(shift), len(scale)} <= {1, self.channels * fold**2}
        sides = (side for bucket in mix.buckets for part in bucket.parts for side in part.size)
        sides_divide = all(side % (self.factor * fold) == 0 for side in sides)
        has_time = self.frame_factor > 0 or all(bucket.frames == 1 for bucket in mix.buckets)
        samples_have_room = all(
            sum(self.stored(LATENT, part).length for part in bucket.parts) <= min(sample_bytes, index.MAX_SAMPLE_BYTES)
            for bucket, sample_bytes in zip(mix.buckets, mix.sample_bytes.tolist(), strict=True)
        )
        return constants_fit and sides_divide and has_time and samples_have_room

    def holds(self, name: str, buckets: np.ndarray) -> np.ndarray:
        """Tell whether the samples of each of these buckets, given by their numbers, have one of `names`."""
        return self._reference_counts[buckets] > (REFERENCES.index(name) if name in REFERENCES else -1)

    def stored(self, name: str, bucket: Bucket) -> StoredTensor:
        """Return the form in which a shard holds one of a sample's tensors."""
        if name in REFERENCES:
            bucket = Bucket(*bucket.references[REFERENCES.index(name)])
        shape = bucket.latent_shape(self.channels, self.factor, self.frame_factor)
        if name in MASKS:
            return StoredTensor("U8", (1, *shape[1 if name == MOVING_MASK else -2 :]))
        return StoredTensor(self._dtype, shape)

    def stacked(self, name: str, bucket: Bucket) -> StoredTensor:
        """Return the form in which a batch holds it, before any fold. Among clips, a still has one frame."""
        dtype, shape = self.stored(name, bucket)
        return StoredTensor(dtype, (shape[0], 1, *shape[1:]) if self.frame_factor and len(shape) == 3 else shape)

    def shape(self, bucket: Bucket) -> tuple[int, ...]:
        """Return the shape of one normalised latent."""
        fold, (channels, *frames, height, width) = self.normalisation.fold, self.stacked(LATENT, bucket).shape
        return channels * fold**2, *frames, height // fold, width // fold


def _require_alike(caches: Sequence[Cache]) -> None:
    first = caches[0]
    for other in caches[1:]:
        ours, theirs = _what_must_match(first), _what_must_match(other)
        different = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        if different:
            raise UsageError(
                f"{first.storage.root} and {other.storage.root} cannot share a stream: they differ in "
                f"{', '.join(different)}. Encode them with the same model and options."
            )


def _what_must_match(cache: Cache) -> dict[str, object]:
    snapshot = cache.snapshot
    extras = {"pairs": PAIR in snapshot.kinds, "image conditions": CONDITION in snapshot.kinds}
    extras["last frames"] = ENDS_CONDITION in snapshot.kinds
    return {**snapshot.recipe, "normalisation": snapshot.normalisation, **extras}


def _choose_model(caches: Sequence[Cache], asked: str | None) -> str:
    """Return the family being trained. Those that share a VAE share latents, but not their denoisers' arguments."""
    models = tuple(sorted({cache.snapshot.model for cache in caches}))
    if asked is None and len(models) > 1:
        raise UsageError(
            f"These caches were encoded for {' and '.join(models)}. Say which is being trained: "
            f"pass {' or '.join(f'model={model!r}' for model in models)}."
        )
    if asked is not None:
        check_choice("model", asked, models)
    return asked or models[0]


def _name_sources(mix: Mix) -> list[str]:
    """Name each subset's source. In a mix it is the cache's label, followed by the source if the cache has several."""
    sources = defaultdict(set)
    for label, subset in mix.subsets:
        sources[label].add(subset.source)
    return [
        label if label and len(sources[label]) == 1 else "/".join(filter(None, [label, subset.source]))
        for label, subset in mix.subsets
    ]


def _read_empty_text(caches: Sequence[Cache], served: list[ServedColumn]) -> Slots:
    held = [pair for each in served for pair in zip(caches, each.columns, strict=True)]
    columns = [(cache, column) for cache, column in held if column]
    for cache, column in columns:
        if column.empty:
            stored, slots = read_first_slots((cache.storage, column.empty), 1, _has_first_axes)
            if not slots.layouts:
                stored.mark_corrupt([0], "is not a text embedding")
                raise stored.problems[0]
            return slots
    raise missing_value(*columns[0], "the empty caption")


def _has_first_axes(layout: Layout) -> bool:
    expanded = expanded_layout(layout)
    return expanded is not None and all(tensor.shape for tensor in expanded.values())
