"""The tensors that a stream's batches hold, as the caches' recipes and the options decide."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from latentcache.cache import Cache, index, layout
from latentcache.cache.buffers import Buffers, gather
from latentcache.cache.damage import damage
from latentcache.cache.reader import fetch
from latentcache.cache.sample import LATENT, LOGVAR, MASK, PAIR, PAIR_LOGVAR, tensor_name
from latentcache.checks import check_choice
from latentcache.errors import LatentCacheError, UsageError
from latentcache.sizes import Size
from latentcache.stream.batches import members
from latentcache.stream.batches.members import Layout
from latentcache.stream.options import BatchOptions
from latentcache.stream.order.mix import Mix

_LATENT_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class Shape(NamedTuple):
    """Of one sample's tensor."""

    channels: int
    height: int
    width: int


class StoredTensor(NamedTuple):
    """What a shard must hold for one of a sample's tensors."""

    dtype: torch.dtype
    shape: Shape

    @property
    def length(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class BatchSchema:
    def __init__(self, mix: Mix, options: BatchOptions) -> None:
        cache = mix.caches[0]
        _require_alike(mix.caches)
        self.model, self.normalisation = _choose_model(mix.caches, options.model), cache.snapshot.normalisation
        self._read_recipe(cache, mix)
        sampled = options.posterior == "sample"
        if sampled and not cache.snapshot.recipe.get("logvar"):
            raise UsageError(
                f"{cache.storage.root} holds only the posterior's mean. "
                "Encode it with --logvar, or leave out posterior='sample'."
            )
        paired = bool(cache.snapshot.options.get("pairs"))
        masked = any(other.snapshot.options.get("masks") for other in mix.caches)
        is_read = {LATENT: True, LOGVAR: sampled, PAIR: paired, PAIR_LOGVAR: paired and sampled, MASK: masked}
        self.names = [name for name in is_read if is_read[name]]
        self.empty_text = _read_empty_text(mix) if _wants_text(mix.caches, options) else {}

    def _read_recipe(self, cache: Cache, mix: Mix) -> None:
        recipe = cache.snapshot.recipe
        try:
            self.channels, self.factor = int(recipe["channels"]), int(recipe["factor"])
            self._dtype = _LATENT_DTYPES[recipe["dtype"]]
            sound = self.channels > 0 and self.factor > 0
        except (LookupError, TypeError, ValueError, OverflowError):
            sound = False
        if not (sound and self._fits(mix)):
            header = layout.snapshot_file(cache.snapshot.number)
            raise damage(cache.storage, header, "its recipe does not fit its shards")

    def _fits(self, mix: Mix) -> bool:
        shift, scale, fold = self.normalisation.shift, self.normalisation.scale, self.normalisation.fold
        constants_fit = {len(shift), len(scale)} <= {1, self.channels * fold**2}
        sides_divide = all(side % (self.factor * fold) == 0 for bucket in mix.buckets for side in bucket)
        samples_have_room = all(
            self.stored(LATENT, bucket).length <= min(sample_bytes, index.MAX_SAMPLE_BYTES)
            for bucket, sample_bytes in zip(mix.buckets, mix.sample_bytes.tolist(), strict=True)
        )
        return constants_fit and sides_divide and samples_have_room

    def stored(self, name: str, bucket: Size) -> StoredTensor:
        height, width = bucket.height // self.factor, bucket.width // self.factor
        if name == MASK:
            return StoredTensor(torch.uint8, Shape(1, height, width))
        return StoredTensor(self._dtype, Shape(self.channels, height, width))

    def shape(self, bucket: Size) -> Shape:
        """The shape of one normalised latent."""
        fold = self.normalisation.fold
        return Shape(self.channels * fold**2, bucket.height // self.factor // fold, bucket.width // self.factor // fold)

    def offsets(self, layout: Layout, bucket: Size, variant: int) -> dict[str, int] | None:
        """Where a variant's tensors lie in a span, or None if they are not what they should be."""
        offsets = {}
        for name in self.names:
            tensor = layout.get(tensor_name(name, variant))
            if tensor is None and name == MASK:  # from a cache without masks, mixed with one that has them
                continue
            if tensor is None or (tensor.dtype, tensor.shape) != self.stored(name, bucket):
                return None
            offsets[name] = tensor.offset
        return offsets

    def fits_text(self, layout: Layout) -> bool:
        """Whether an embedding can share a batch with the empty caption's: only first axes may differ."""
        return layout.keys() == self.empty_text.keys() and all(
            (len(layout[name].shape), layout[name].dtype, layout[name].shape[1:])
            == (empty.ndim, empty.dtype, empty.shape[1:])
            for name, empty in self.empty_text.items()
        )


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
    return {**snapshot.recipe, "normalisation": snapshot.normalisation, "pairs": bool(snapshot.options.get("pairs"))}


def _choose_model(caches: Sequence[Cache], asked: str | None) -> str:
    """Families that share a VAE share latents, but their denoisers take other arguments."""
    models = tuple(sorted({cache.snapshot.model for cache in caches}))
    if asked is None and len(models) > 1:
        raise UsageError(
            f"These caches were encoded for {' and '.join(models)}. Say which is being trained: "
            f"pass {' or '.join(f'model={model!r}' for model in models)}."
        )
    if asked is not None:
        check_choice("model", asked, models)
    return asked or models[0]


def _wants_text(caches: Sequence[Cache], options: BatchOptions) -> bool:
    texts = [cache.snapshot.text for cache in caches]
    asked = any(texts) if options.text_embeddings is None else options.text_embeddings
    if not asked:
        return False
    for cache, text in zip(caches, texts, strict=True):
        if text is None or (texts[0] and not text.identity.mixes_with(texts[0].identity)):
            lack = "no text embeddings" if text is None else f"other text embeddings than {caches[0].storage.root}"
            raise UsageError(
                f"{cache.storage.root} has {lack}. Encode it with --text-embeddings, or pass text_embeddings=False."
            )
    if options.pick_line or options.shuffle_tags:
        raise UsageError(
            f"{'shuffle_tags' if options.shuffle_tags else 'pick_line'} cannot change cached text embeddings. "
            "Leave it out, or pass text_embeddings=False and encode the captions while training."
        )
    return True


def _read_empty_text(mix: Mix) -> dict[str, torch.Tensor]:
    cache = mix.caches[0]
    if not (cache.snapshot.text and mix.shards["text_size"].all()):
        raise LatentCacheError(f"Some shards of {cache.storage.root} lack text embeddings. Encode it again.")
    spans = fetch([(cache.storage, cache.snapshot.text.empty)], np.zeros(1, int), np.zeros(1, int), Buffers())
    layouts, _ = members.layouts(spans)
    if layouts and not (layouts[0] and all(tensor.shape for tensor in layouts[0].values())):
        spans.condemn(0, "is not a text embedding")
    if spans.problems:
        raise spans.problems[0]
    return {
        name: torch.from_numpy(gather(spans.buffer, spans.starts + offset, length)).view(dtype).view(shape)
        for name, (dtype, shape, offset, length) in layouts[0].items()
    }
