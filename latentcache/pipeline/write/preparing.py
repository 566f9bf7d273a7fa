"""Step 3 for the columns made from pixels, on a decoding thread: from items to the crops that the device encodes.

A group of small images goes through each stage together. Decoding or resizing an image drives the interpreter out of
the processor's caches, so Python that runs between two such calls holds the GIL several times as long.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

import numpy as np

from latentcache.errors import BadInputError
from latentcache.hashing import NO_ID, digest
from latentcache.media.images import Cutting, Decoding, Picture, Window, resize_mask
from latentcache.media.images.decoding import footprint
from latentcache.options import Options
from latentcache.pipeline.plan.features import FeatureSpec
from latentcache.pipeline.samples import Failure, SampleSpec
from latentcache.pipeline.variants import Slot
from latentcache.pipeline.write.batching import PendingImage, PendingSample
from latentcache.pipeline.write.encoding import PixelMaking
from latentcache.pipeline.write.features import feature_slots
from latentcache.pipeline.write.requests import ROLES, UNCOUNTED_PIXELS, Request
from latentcache.pipeline.write.slots import Cut, Slots
from latentcache.sizes import Size
from latentcache.sources import Item
from latentcache.storage.inputs import File, contents

CHANGED = "it changed or vanished while the run was under way; run again (with --rehash if this repeats)"
GROUP_BYTES = 16 << 20  # a thread holds this many bytes of files without asking the memory budget
BLAME = {"content": "", "mask": "its mask cannot be used: ", "pair": "its paired image cannot be used: "}
FEATURED = "content"  # the file that features are made from
BLACK = (0, 0, 0)
_NO_FILE = NO_ID.tobytes()

ReadItem = tuple[Request, Item, float]  # and the seconds that reading it took


@dataclass(slots=True)
class _ItemFile:
    """One of an item's files. It is decoded once, for every resolution and variant."""

    item: int
    role: str
    data: bytes
    uses: list[tuple[PendingSample, list[Cut]]]


def prepare(making: PixelMaking, slots: Slots, group: Iterable[ReadItem]) -> None:
    """Queue each sample of these items, or report why an item has none."""
    _Preparation(making, slots).prepare(deque(group))


class _Preparation:
    def __init__(self, making: PixelMaking, slots: Slots) -> None:
        self._making, self._slots, self._options = making, slots, making.job.options
        self._samples: list[PendingSample] = []
        self._images: list[PendingImage] = []
        self._failures: dict[int, Failure] = {}  # by item

    def prepare(self, unread: deque[ReadItem]) -> None:
        making = self._making
        large = _files([item for request, item, _ in unread if request.pixels >= UNCOUNTED_PIXELS])
        requests = [request for request, _, _ in unread]
        reading, decoding = sum([seconds for _, _, seconds in unread]), 0.0
        with (
            making.memory.holding(footprint(large, self._options.max_pixels)) if large else nullcontext(),
            closing(contents(_files([item for _, item, _ in unread]))) as data,
        ):
            while unread:
                started = time.perf_counter()
                files = self._read(unread, data)
                read = time.perf_counter()
                self._cut(_decode(files, self._options, self._failures))
                files.clear()
                reading += read - started
                decoding += time.perf_counter() - read
        making.prepared(reading, decoding)
        self._hand_over(requests)

    def _read(self, unread: deque[ReadItem], data: Iterator[bytes | BadInputError]) -> list[_ItemFile]:
        """Take items from the front, and give the files to decode. A small image may be a large file, so not all."""
        files, size = [], 0
        while unread and size < GROUP_BYTES:
            request, item, _ = unread.popleft()
            try:
                given = _checked(request, item, data)
            except BadInputError as error:
                self._failures[request.item] = Failure(str(error), None, lasting=False)
                continue
            for spec in request.specs:
                self._add_sample(request.item, spec, request.features.get(spec.key, ()), given)
            for file in given.values():
                size += len(file.data)
                if file.uses:
                    files.append(file)
        return files

    def _add_sample(
        self, item: int, spec: SampleSpec, features: Sequence[FeatureSpec], files: dict[str, _ItemFile]
    ) -> None:
        sample = PendingSample(item, spec, self._slots.of_bucket(spec), {}, features, {})
        self._samples.append(sample)
        to_make = self._slots.to_make(spec)
        if features:
            to_make = {FEATURED: []} | to_make
        for role, cuts in to_make.items():
            if role in files:
                files[role].uses.append((sample, cuts))
            else:  # an item without a mask, among items that have one, counts in full
                sample.tensors |= {cut.mask.name: sample.bucket.full(cut.mask) for cut in cuts if cut.mask}

    def _cut(self, pictures: list[tuple[_ItemFile, Picture]]) -> None:
        cuttings, owners = [], []
        for file, picture in pictures:
            for sample, cuts in file.uses:
                spec, masks, windows = sample.spec, [], []
                by_crop: dict[tuple[int, ...], list[Slot]] = {}  # crops coincide when an image fits exactly
                for variant, latents, mask in cuts:
                    if latents:
                        crop = tuple(spec.crops[variant])
                        if crop not in by_crop:
                            windows.append(window_of(spec, crop))
                        by_crop[crop] = by_crop.get(crop, []) + latents
                    if mask:
                        masks.append(mask)
                has_features = sample.feature_specs and file.role == FEATURED
                features = feature_slots(sample.feature_specs, spec.crops) if has_features else {}
                for crop in features:
                    if crop not in by_crop:
                        windows.append(window_of(spec, crop))
                        by_crop[crop] = []
                if windows:
                    cuttings.append(Cutting(picture, Size(*spec.resized), windows))
                    owners.append((sample, by_crop, features))
                if masks:
                    fill_masks(sample, masks, picture)
        for (sample, by_crop, features), crops in zip(owners, self._making.cut(cuttings), strict=True):
            for (crop, slots), pixels in zip(by_crop.items(), crops, strict=True):
                self._images.append(PendingImage(sample, slots, pixels, features.get(crop, ())))
            sample.outstanding += len(crops)

    def _hand_over(self, requests: list[Request]) -> None:
        failures, by_bucket = self._failures, defaultdict(list)
        for request in requests:
            if request.item in failures:
                self._making.refuse(request.item, failures[request.item], len(request.specs))
        for image in self._images:
            if image.sample.item not in failures:
                by_bucket[image.sample.bucket.size].append(image)
        without_images = [sample for sample in self._samples if not sample.outstanding and sample.item not in failures]
        self._making.add(by_bucket, without_images)


def _files(items: list[Item]) -> list[File]:
    usable = [item for item in items if not item.problem]
    return [file for item in usable for file in (item.image, item.mask, item.pair) if file is not None]


def _checked(request: Request, item: Item, data: Iterator[bytes | BadInputError]) -> dict[str, _ItemFile]:
    """An item's files by role, taken from `data`. They must be the very bytes that the scan hashed."""
    if item.problem:
        raise BadInputError(item.problem)
    # All are taken before any is judged, since the next item's follow.
    read = [None if file is None else next(data) for file in (item.image, item.mask, item.pair)]
    files = {}
    for role, content, expected in zip(ROLES, read, request.hashes, strict=True):
        if isinstance(content, BadInputError):
            raise content
        if expected != (_NO_FILE if content is None else digest(content)):
            raise BadInputError(CHANGED)
        if content is not None:
            files[role] = _ItemFile(request.item, role, content, uses=[])
    return files


def _decode(files: list[_ItemFile], options: Options, failures: dict[int, Failure]) -> list[tuple[_ItemFile, Picture]]:
    def fail(file: _ItemFile, error: BadInputError) -> None:
        failures.setdefault(file.item, Failure(f"{BLAME[file.role]}{error}", file.role))

    begun, pictures = deque[tuple[_ItemFile, Decoding]](), []
    for file in files:
        try:
            begun.append((file, _begin_decoding(file, options)))
        except BadInputError as error:
            fail(file, error)
    while begun:  # each is dropped as it is done, since it may hold Pillow's own copy of the pixels
        file, decoding = begun.popleft()
        try:
            pictures.append((file, decoding.run()))
        except BadInputError as error:
            fail(file, error)
    return pictures


def _begin_decoding(file: _ItemFile, options: Options) -> Decoding:
    return Decoding(
        file.data,
        at_least=Size(*max([sample.spec.resized for sample, _ in file.uses], key=sum)),
        background=BLACK if file.role == "mask" else options.background,  # transparent is masked out
        max_pixels=options.max_pixels,
        alpha=file.role == "content" and options.masks == "alpha",
        is_mask=file.role == "mask",
    )


def fill_masks(sample: PendingSample, masks: list[Slot], picture: Picture) -> None:
    """Each of a mask's cells is the mean of the pixels under one cell of the latent."""
    spec, factor = sample.spec, sample.bucket.factor
    levels = resize_mask(picture, Size(*spec.resized), from_alpha=masks[0].kind == "alpha")
    for slot in masks:
        window = window_of(spec, spec.crops[slot.variant])
        area = levels[window.rows, window.columns]
        if window.flipped:
            area = area[:, ::-1]
        cells = area.reshape(len(area) // factor, factor, -1, factor).mean(axis=(1, 3))
        sample.tensors[slot.name] = cells.round().astype(np.uint8)[None]


def window_of(spec: SampleSpec, crop: Sequence[int]) -> Window:
    """A crop's rows and columns in the image before it is flipped."""
    (top, left, flipped), (width, height), (resized_width, _) = crop, spec.bucket, spec.resized
    if flipped:
        left = resized_width - width - left
    return Window(slice(top, top + height), slice(left, left + width), bool(flipped))
