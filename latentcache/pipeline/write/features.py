"""Step 3 for features, on a worker: which crops they need, and their values on the way from the device to a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from latentcache.cache.layout import FEATURES_FOLDER
from latentcache.cache.tensors import join_slots
from latentcache.errors import LatentCacheError
from latentcache.hashing import ID, NO_ID
from latentcache.pipeline.catalogue import ItemText
from latentcache.pipeline.plan.features import FeatureSpec
from latentcache.pipeline.write.batching import FeatureSlot, PendingImage, PendingSample, finite_rows
from latentcache.pipeline.write.open_shards import ShardRow

if TYPE_CHECKING:
    from latentcache.models.features.encoder import FeatureEncoder

_TENSOR = "feature"
_MOST_ROW_BYTES = 1000 << 20  # with its headers, a row must stay within the format's 1 GiB


def feature_slots(
    specs: Sequence[FeatureSpec], crops: Sequence[Sequence[int]]
) -> dict[tuple[int, ...], list[FeatureSlot]]:
    """The slots to make of each of a sample's crops. Crops coincide when an image fits exactly."""
    slots = defaultdict(list)
    for spec in specs:
        for variant in np.flatnonzero(np.frombuffer(spec.row.tensor_ids, ID) != NO_ID).tolist():
            slots[tuple(crops[variant])].append(FeatureSlot(spec.feature, variant))
    return slots


def feature_rows(sample: PendingSample) -> Iterator[ShardRow]:
    """A finished sample's row in each feature column that lacked it."""
    for spec in sample.feature_specs:
        variants = range(len(sample.spec.crops))
        values = [sample.features.get(FeatureSlot(spec.feature, variant)) for variant in variants]
        size = len(values) * max(value.nbytes for value in values if value is not None)
        if size > _MOST_ROW_BYTES:
            raise LatentCacheError(
                f"The feature {spec.feature!r} takes {size >> 20:,} MiB for one sample, and the most is "
                f"{_MOST_ROW_BYTES >> 20:,}. Store less of it, or fewer --crops."
            )
        tensors = join_slots([None if value is None else save({_TENSOR: value}) for value in values])
        yield ShardRow(FEATURES_FOLDER, spec.recipe_id, spec.row.sample(tensors))


class FeatureBatch:
    """Starts each feature's encoder on those of a batch's images that lack it."""

    def __init__(self, encoders: Mapping[str, FeatureEncoder], batch: Sequence[PendingImage]) -> None:
        self._encoders = encoders
        self._started: list[tuple[str, list[PendingImage], Callable[[], list[np.ndarray]]]] = []
        for feature, encoder in encoders.items():
            if images := [image for image in batch if any(slot.feature == feature for slot in image.feature_slots)]:
                self._started.append((feature, images, encoder.submit([image.pixels for image in images])))

    def deliver(self) -> None:
        """Wait for the values, and hand each to its sample."""
        for feature, images, wait in self._started:
            for image, value in zip(images, wait(), strict=True):
                if not finite_rows(value[None])[0]:
                    raise self._encoders[feature].not_finite(ItemText.name_in(image.sample.spec.record))
                own = value.copy()  # a sample may wait long for its other crops, and must not hold the whole batch
                image.sample.features |= {slot: own for slot in image.feature_slots if slot.feature == feature}
