"""Images wait by bucket until they fill a batch, or until too many are waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentcache.pipeline.plan.features import FeatureSpec
from latentcache.pipeline.samples import SampleSpec
from latentcache.pipeline.variants import Slot
from latentcache.pipeline.write.slots import BucketSlots
from latentcache.sizes import Size

if TYPE_CHECKING:
    import torch

BYTES_PER_PIXEL = 4
_FLOAT16_MAGNITUDE, _FLOAT16_INFINITY = 0x7FFF, 0x7C00  # as bits; every NaN lies above infinity


class FeatureSlot(NamedTuple):
    feature: str
    variant: int


@dataclass(slots=True)
class PendingSample:
    """A sample on its way through the device."""

    item: int
    spec: SampleSpec
    bucket: BucketSlots
    tensors: dict[str, np.ndarray]  # those that are ready
    feature_specs: Sequence[FeatureSpec]
    features: dict[FeatureSlot, np.ndarray]  # those that are ready
    outstanding: int = 0  # its images that are still to come back
    not_finite: str | None = None  # the file whose latent is not


@dataclass(slots=True)
class PendingImage:
    """One crop of a still or a clip, and the slots of its sample that its latent and its features fill."""

    sample: PendingSample
    slots: list[Slot]
    pixels: torch.Tensor  # deleted once the device has them
    feature_slots: Sequence[FeatureSlot]


class Batcher:
    """For one thread at a time."""

    def __init__(
        self, batch_size: Callable[[int, int], int], most_bytes: int, send: Callable[[list[PendingImage]], None]
    ) -> None:
        self._batch_size, self._most_bytes, self._send = batch_size, most_bytes, send
        self._waiting: dict[Size, list[PendingImage]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, bucket: Size, images: list[PendingImage]) -> None:
        waiting = self._waiting[bucket]
        waiting += images
        self._waiting_bytes += _bytes(bucket, len(images))
        while len(waiting) >= (size := self._batch_size(*bucket)):  # it shrinks when the device runs out of memory
            self._send_first(bucket, size)
        while self._waiting_bytes > self._most_bytes:
            fullest = max(self._waiting, key=lambda other: _bytes(other, len(self._waiting[other])))
            self._send_first(fullest, len(self._waiting[fullest]))

    def flush(self) -> None:
        for bucket, waiting in self._waiting.items():
            if waiting:
                self._send_first(bucket, len(waiting))

    def _send_first(self, bucket: Size, count: int) -> None:
        batch = self._waiting[bucket][:count]
        del self._waiting[bucket][:count]
        self._waiting_bytes -= _bytes(bucket, count)
        self._send(batch)


def finite_rows(values: np.ndarray) -> list[bool]:
    rows = values.reshape(len(values), -1)
    if rows.dtype == np.float16:  # numpy has no fast isfinite for float16
        magnitudes = rows.view(np.uint16) & _FLOAT16_MAGNITUDE
        return (magnitudes.max(axis=1) < _FLOAT16_INFINITY).tolist()
    return np.isfinite(rows).all(axis=1).tolist()


def _bytes(bucket: Size, images: int) -> int:
    return BYTES_PER_PIXEL * bucket.width * bucket.height * images
