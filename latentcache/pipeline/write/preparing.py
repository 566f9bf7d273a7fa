"""Step 3, on a decoding thread: from items to the crops that the device encodes.

A group of small images goes through each stage together. Decoding or resizing an image drives the interpreter out of
the processor's caches, so Python that runs between two such calls holds the GIL several times as long.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from latentcache.errors import BadInputError
from latentcache.hashing import digest
from latentcache.images import Cutting, Decoding, Picture, Window, resize_mask
from latentcache.images.memory import footprint
from latentcache.options import Options
from latentcache.pipeline.plan.samples import Failure, SampleSpec
from latentcache.pipeline.plan.variants import Slot
from latentcache.pipeline.write.encoding import Encoding, PendingSample
from latentcache.pipeline.write.slots import Cut, Slots
from latentcache.sizes import Size
from latentcache.sources import Item, Unit
from latentcache.storage.inputs import File, contents

CHANGED = "it changed or vanished while the run was under way; run again (with --rehash if this repeats)"
ROLES = {"content": "", "mask": "its mask cannot be used: ", "pair": "its paired image cannot be used: "}
UNCOUNTED_PIXELS = 1 << 22  # a thread decodes and resizes this many without asking the memory budget
GROUP_BYTES = 16 << 20  # and holds this many bytes of their files
_NO_FILE = bytes(16)


class Request(NamedTuple):
    """One item, and the samples to make of it."""

    item: int
    name: str
    source: int
    unit: Unit
    hashes: tuple[bytes, ...]  # in the order of ROLES
    orders: list[SampleSpec]

    @property
    def pixels(self) -> int:
        """Before and after resizing. The size of a partner is not in the catalogue, so it counts as large."""
        if self.hashes[1:] != (_NO_FILE, _NO_FILE):
            return UNCOUNTED_PIXELS
        order = self.orders[-1]
        return order.original[0] * order.original[1] + order.resized[0] * order.resized[1]


Found = tuple[Request, Item, float]  # and the seconds that reading it took


@dataclass(slots=True)
class _File:
    """One of an item's files. It is decoded once, for every resolution and variant."""

    item: int
    role: str
    data: bytes
    uses: list[tuple[PendingSample, list[Cut]]] = field(default_factory=list)


def prepare(encoding: Encoding, slots: Slots, group: Iterable[Found]) -> None:
    """Queue a draft for each sample of these items, or report why an item has none."""
    found, options = deque(group), encoding.job.options
    large = [file for request, item, _ in found if request.pixels >= UNCOUNTED_PIXELS for file in _files(item)]
    samples = {request.item: len(request.orders) for request, _, _ in found}
    drafts, failures = list[PendingSample](), dict[int, Failure]()
    with (
        encoding.memory.holding(footprint(large, options.max_pixels)) if large else nullcontext(),
        closing(contents([file for _, item, _ in found for file in _files(item)])) as data,
    ):
        reading, decoding = sum(seconds for _, _, seconds in found), 0.0
        while found:
            started = time.perf_counter()
            files = _read(found, data, slots, drafts, failures)
            read = time.perf_counter()
            _cut(encoding, _decode(files, options, failures))
            files.clear()
            reading, decoding = reading + read - started, decoding + time.perf_counter() - read
    encoding.prepared(reading, decoding)
    for item, failure in failures.items():
        encoding.refuse(item, failure, samples[item])
    encoding.add([draft for draft in drafts if draft.item not in failures])


def _files(item: Item) -> list[File]:
    return [] if item.problem else [file for file in (item.image, item.mask, item.pair) if file is not None]


def _read(
    found: deque[Found],
    data: Iterator[bytes | BadInputError],
    slots: Slots,
    drafts: list[PendingSample],
    failures: dict[int, Failure],
) -> list[_File]:
    """Take items from the front and add their drafts. A small image may be a large file, so this stops at a size."""
    files, size = [], 0
    while found and size < GROUP_BYTES:
        request, item, _ = found.popleft()
        own = () if item.problem else (item.image, item.mask, item.pair)
        try:
            given = _checked(request, item, [None if file is None else next(data) for file in own])
        except BadInputError as error:
            failures[request.item] = Failure(str(error), None, lasting=False)
            continue
        for order in request.orders:
            drafts.append(draft := PendingSample(request.item, order, slots))
            for role, cuts in slots.to_make(order).items():
                if role in given:
                    given[role].uses.append((draft, cuts))
                else:  # an item without a mask, among items that have one, counts in full
                    draft.tensors |= {cut.mask.name: slots.full(cut.mask, order) for cut in cuts if cut.mask}
        for file in given.values():
            size += len(file.data)
            files += [file] if file.uses else []
    return files


def _checked(request: Request, item: Item, read: list[bytes | BadInputError | None]) -> dict[str, _File]:
    """The item's files, which must be the very bytes that the scan hashed."""
    if item.problem:
        raise BadInputError(item.problem)
    files = {}
    for role, data, expected in zip(ROLES, read, request.hashes, strict=True):
        if isinstance(data, BadInputError):
            raise data
        if expected != (_NO_FILE if data is None else digest(data)):
            raise BadInputError(CHANGED)
        if data is not None:
            files[role] = _File(request.item, role, data)
    return files


def _decode(files: list[_File], options: Options, failures: dict[int, Failure]) -> list[tuple[_File, Picture]]:
    def fail(file: _File, error: BadInputError) -> None:
        failures.setdefault(file.item, Failure(f"{ROLES[file.role]}{error}", file.role))

    waiting, pictures = deque[tuple[_File, Decoding]](), []
    for file in files:
        try:
            waiting.append((file, _decoding(file, options)))
        except BadInputError as error:
            fail(file, error)
    while waiting:  # each is dropped as it is done, since it may hold Pillow's own copy of the pixels
        file, decoding = waiting.popleft()
        try:
            pictures.append((file, decoding.run()))
        except BadInputError as error:
            fail(file, error)
    return pictures


def _decoding(file: _File, options: Options) -> Decoding:
    return Decoding(
        file.data,
        at_least=Size(*max([draft.order.resized for draft, _ in file.uses], key=sum)),
        background=(0, 0, 0) if file.role == "mask" else options.background,  # transparent is masked out
        max_pixels=options.max_pixels,
        alpha=file.role == "content" and options.masks == "alpha",
    )


def _cut(encoding: Encoding, pictures: list[tuple[_File, Picture]]) -> None:
    cuttings, owners = [], []
    for file, picture in pictures:
        for draft, cuts in file.uses:
            order = draft.order
            by_crop: dict[tuple[int, ...], list[Slot]] = {}  # crops coincide when an image fits exactly
            for variant, latents, _ in cuts:
                if latents:
                    by_crop.setdefault(tuple(order.crops[variant]), []).extend(latents)
            if by_crop:
                size = Size(*order.resized)
                cuttings.append(Cutting(picture, size, [_window(order, crop) for crop in by_crop]))
                owners.append((draft, by_crop.values()))
            if masks := [cut.mask for cut in cuts if cut.mask]:
                _fill_masks(draft, masks, picture)
    for (draft, sharing), crops in zip(owners, encoding.cut(cuttings), strict=True):
        draft.images += zip(crops, sharing, strict=True)


def _fill_masks(draft: PendingSample, masks: list[Slot], picture: Picture) -> None:
    order, factor = draft.order, draft.slots.factor
    levels = resize_mask(picture, Size(*order.resized), from_alpha=masks[0].kind == "alpha")
    for slot in masks:
        rows, columns, flipped = _window(order, order.crops[slot.variant])
        area = levels[rows, columns][:, :: -1 if flipped else 1]
        cells = area.reshape(area.shape[0] // factor, factor, -1, factor).mean(axis=(1, 3))
        draft.tensors[slot.name] = cells.round().astype(np.uint8)[None]


def _window(order: SampleSpec, crop: Sequence[int]) -> Window:
    """A crop's rows and columns in the image before it is flipped."""
    (top, left, flipped), (width, height) = crop, order.bucket
    left = order.resized[0] - width - left if flipped else left
    return Window(slice(top, top + height), slice(left, left + width), bool(flipped))
