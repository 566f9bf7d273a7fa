"""Step 3 for a video, on a decoding thread: one pass over its file, with each clip handed over as it ends."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.hashing import NO_ID, digest_blocks
from latentcache.media import video
from latentcache.media.images import decode
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.variants import Slot
from latentcache.pipeline.write.batching import FeatureSlot, PendingImage, PendingSample
from latentcache.pipeline.write.encoding import PixelMaking
from latentcache.pipeline.write.features import feature_slots
from latentcache.pipeline.write.preparing import BLACK, BLAME, CHANGED, FEATURED, ReadItem, fill_masks, window_of
from latentcache.pipeline.write.requests import ROLES, Request
from latentcache.pipeline.write.slots import Slots
from latentcache.sizes import Size
from latentcache.sources import Item
from latentcache.storage.inputs import File, blocks, content, open_content

if TYPE_CHECKING:
    import torch


@dataclass(slots=True)
class _CropUses:
    """The slots that are made from one crop of a clip. The last two need only its first frame."""

    latents: list[Slot] = field(default_factory=list)
    conditions: list[Slot] = field(default_factory=list)
    features: list[FeatureSlot] = field(default_factory=list)

    @property
    def count(self) -> int:
        return bool(self.latents) + bool(self.conditions) + bool(self.features)


@dataclass(slots=True)
class _ClipUses:
    """What one sample needs of one video."""

    sample: PendingSample
    by_crop: dict[tuple[int, ...], _CropUses]  # crops coincide when a picture fits exactly

    def to_read(self) -> video.Clip:
        spec = self.sample.spec
        frames = spec.frames if any(uses.latents for uses in self.by_crop.values()) else 1
        return video.Clip(spec.start, frames, Size(*spec.resized), [window_of(spec, crop) for crop in self.by_crop])

    def batches(self, crops: Iterable[torch.Tensor]) -> Iterator[list[PendingImage]]:
        """A clip fills a device by itself, so none waits for another."""
        sample = self.sample
        for uses, pixels in zip(self.by_crop.values(), crops, strict=True):
            if uses.latents:
                yield [PendingImage(sample, uses.latents, pixels if sample.spec.frames > 1 else pixels[0], ())]
            if uses.conditions:
                yield [PendingImage(sample, uses.conditions, pixels[0].clone(), ())]
            if uses.features:
                yield [PendingImage(sample, [], pixels[0].clone(), uses.features)]


def prepare_video(making: PixelMaking, slots: Slots, read: Iterable[ReadItem]) -> None:
    """Queue each clip of a video, or report why it has none."""
    for request, item, seconds in read:
        making.prepared(seconds, 0.0)
        _VideoPreparation(making, slots, request).prepare(item)


class _VideoPreparation:
    """It lets go of each sample as it hands it over, so that memory does not grow with a video's length."""

    def __init__(self, making: PixelMaking, slots: Slots, request: Request) -> None:
        self._making, self._slots, self._request, self._options = making, slots, request, making.job.options
        self._uses: dict[str, dict[int, _ClipUses]] = {"content": {}, "pair": {}}  # by role, then by number
        self._unfinished = len(request.specs)

    def prepare(self, item: Item) -> None:
        try:
            files = self._checked(item)
        except BadInputError as error:
            self._refuse(Failure(str(error), None, lasting=False))
            return
        role = "mask"
        try:
            self._add_samples(files.get(role))
            for role, uses in self._uses.items():
                if uses:
                    self._decode(files[role], uses)
        except BadInputError as error:
            self._refuse(Failure(f"{BLAME[role]}{error}", role))

    def _refuse(self, failure: Failure) -> None:
        self._making.refuse(self._request.item, failure, self._unfinished)

    def _checked(self, item: Item) -> dict[str, File]:
        """An item's files by role. They must be the very bytes that the scan hashed."""
        if item.problem:
            raise BadInputError(item.problem)
        started = time.perf_counter()
        files = dict(zip(ROLES, (item.image, item.mask, item.pair), strict=True))
        for file, expected in zip(files.values(), self._request.hashes, strict=True):
            if expected != (NO_ID.tobytes() if file is None else digest_blocks(self._blocks(file))):
                raise BadInputError(CHANGED)
        self._making.prepared(time.perf_counter() - started, 0.0)
        return {role: file for role, file in files.items() if file is not None}

    def _blocks(self, file: File) -> Iterator[bytes]:
        for block in blocks(file, limits.VIDEO_BYTES):
            self._making.check_stop()
            yield block

    def _add_samples(self, mask_file: File | None) -> None:
        """A mask is one picture, for every frame. A video without one counts in full."""
        request, finished = self._request, []
        largest = Size(*max([spec.resized for spec in request.specs], key=sum))
        mask, most = None, self._options.max_pixels
        if mask_file is not None:
            mask = decode(content(mask_file), at_least=largest, background=BLACK, max_pixels=most, is_mask=True)
        for spec in request.specs:
            sample = PendingSample(
                request.item, spec, self._slots.of_bucket(spec), {}, request.features.get(spec.key, ()), {}
            )
            masks = [cut.mask for cut in self._slots.to_make(spec).get("mask", ()) if cut.mask]
            if masks and mask:
                fill_masks(sample, masks, mask)
            else:
                sample.tensors |= {slot.name: sample.bucket.full(slot) for slot in masks}
            self._add_uses(sample)
            if not sample.outstanding:
                finished.append(sample)
        self._unfinished -= len(finished)
        self._making.add({}, finished)

    def _add_uses(self, sample: PendingSample) -> None:
        spec, to_make = sample.spec, self._slots.to_make(sample.spec)
        for role, clips in self._uses.items():
            by_crop: dict[tuple[int, ...], _CropUses] = defaultdict(_CropUses)
            for slot in (slot for cut in to_make.get(role, ()) for slot in cut.latents):
                uses = by_crop[tuple(spec.crops[slot.variant])]
                (uses.conditions if slot.is_condition and spec.frames > 1 else uses.latents).append(slot)
            if role == FEATURED:
                for crop, features in feature_slots(sample.feature_specs, spec.crops).items():
                    by_crop[crop].features = features
            if by_crop:
                clips[len(clips)] = _ClipUses(sample, by_crop)
                sample.outstanding += sum(uses.count for uses in by_crop.values())

    def _decode(self, file: File, unread: dict[int, _ClipUses]) -> None:
        making, options, spec = self._making, self._options, self._request.specs[0]
        clips = [uses.to_read() for uses in unread.values()]
        with (
            making.memory.holding(video.footprint(Size(*spec.original), clips)),
            open_content(file, limits.VIDEO_BYTES) as stream,
            closing(video.read_clips(stream, clips, spec.fps, options.background, options.max_pixels)) as decoded,
        ):
            started = time.perf_counter()
            for number, crops in decoded:
                making.prepared(0.0, time.perf_counter() - started)
                making.add_clip(unread.pop(number).batches(crops))
                del crops  # or they would be held while the next clip is decoded
                self._unfinished = min(self._unfinished, max(map(len, self._uses.values())))
                started = time.perf_counter()
