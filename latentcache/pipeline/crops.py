"""A decoding thread's work: check an item's files, decode them, and cut the crops that the device encodes.

A still is a clip of one frame, so only the decoding differs between the two.

A group of small images goes through each stage together. Decoding or resizing an image drives the interpreter out of
the processor's caches, so Python that runs between two such calls holds the GIL several times as long.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from latentcache import limits
from latentcache.cache.column import LAST_IMAGE_EMBEDS
from latentcache.cache.layout import bucket_folder
from latentcache.cache.sample import CONDITION, REFERENCES
from latentcache.errors import BadInputError
from latentcache.hashing import ID, NO_ID, digest, digest_blocks
from latentcache.media import video
from latentcache.media.images import Cutting, Decoding, Picture, Window, resize_mask
from latentcache.media.images.decoding import footprint
from latentcache.options import Options
from latentcache.pipeline.crop_encoder import CropEncoder, PendingCrop, PendingSample, SampleLayout
from latentcache.pipeline.features import FeatureSpec
from latentcache.pipeline.samples import Failure, SampleSpec
from latentcache.pipeline.variants import Slot, Variants
from latentcache.sizes import Bucket, Size
from latentcache.sources import Item, Unit
from latentcache.storage.inputs import File, blocks, contents, open_content

if TYPE_CHECKING:
    import torch

ROLES = ("content", "mask", "pair")  # an item's files, by their columns in the catalogue
_ALL_ROLES = (*ROLES, *REFERENCES)
CHANGED = "it changed or vanished while the run was under way; run again (with --rehash if this repeats)"
# A thread may hold so many bytes of files, and decode and resize so many pixels, without asking the memory budget.
GROUP_BYTES, UNCOUNTED_PIXELS = 16 << 20, 1 << 22
_REASON_PREFIXES = {"content": "", "mask": "its mask cannot be used: ", "pair": "its paired image cannot be used: "}
_REASON_PREFIXES |= dict.fromkeys(REFERENCES, "one of its references cannot be used: ")
_BLACK = (0, 0, 0)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as for a mask that is a picture
_NO_ID = NO_ID.tobytes()


class Request(NamedTuple):
    """One item, and the samples to make of it."""

    item: int
    name: str
    source: int
    unit: Unit
    hashes: tuple[bytes, ...]  # in the order of ROLES
    pixels: int  # before and after resizing
    specs: list[SampleSpec]
    features: Mapping[bytes, list[FeatureSpec]]  # by the sample's key
    mask_moves: bool = False

    @property
    def is_video(self) -> bool:
        return self.specs[0].fps > 0

    @property
    def video_roles(self) -> tuple[str, ...]:
        """The item's files that are videos. A video's mask may also be one picture, for every frame."""
        return ROLES if self.mask_moves else ("content", "pair") if self.is_video else ()


ReadItem = tuple[Request, Item, float]  # and the seconds that reading it took


@dataclass(slots=True)
class _WantedClip:
    """The first `frames` of a sample in one file, and the crops to cut from them.

    A clip has a geometry of its own, so a sample's files need not agree in size.
    """

    sample: PendingSample
    frames: int
    resized: Size
    size: Size  # of each crop
    positions: Sequence[Sequence[int]]  # each variant's top, left and flip
    crops: dict[tuple[int, ...], PendingCrop]  # by position; variants coincide when a picture fits exactly
    windows: list[Window]  # one for each crop
    only_ends: bool = False  # of its frames, the first and the last are kept

    def crop(self, variant: int) -> PendingCrop:
        """Return a variant's crop, and add it if it is new."""
        position = tuple(self.positions[variant])
        if position not in self.crops:
            self.crops[position] = PendingCrop(self.sample, self.size, [], [])
            self.windows.append(_window(self.resized, self.size, position))
            self.sample.outstanding += 1
        return self.crops[position]


@dataclass(slots=True)
class _File:
    """One of an item's files, and all that is wanted of it. It is decoded once, for every resolution and variant."""

    request: Request
    role: str
    is_video: bool
    data: File  # a still's bytes; a video stays where it is
    clips: list[_WantedClip]
    masks: list[tuple[PendingSample, Slot]]

    def add_crop(self, sample: PendingSample, variant: int, frames: int, only_ends: bool = False) -> PendingCrop:
        """Return the crop of a sample's variant and first `frames`. A sample's are asked for one after another."""
        only_ends = only_ends and frames > 1
        for clip in reversed(self.clips):
            if clip.sample is not sample:
                break
            if (clip.frames, clip.only_ends) == (frames, only_ends):
                return clip.crop(variant)
        spec = sample.spec
        if self.role in REFERENCES:
            shown = spec.references[REFERENCES.index(self.role)]
            positions = [shown.crop(flipped) for _, _, flipped in spec.crops]
            self.clips.append(_WantedClip(sample, 1, shown.resized, shown.size, positions, {}, []))
        else:
            self.clips.append(_WantedClip(sample, frames, Size(*spec.resized), Size(*spec.bucket), spec.crops, {}, []))
        self.clips[-1].only_ends = only_ends
        return self.clips[-1].crop(variant)

    def largest_size(self) -> Size:
        """Return the largest size that the file is resized to."""
        sizes = [clip.resized for clip in self.clips]
        for sample, _ in self.masks:
            sizes.append(Size(*sample.spec.resized))
        return max(sizes, key=sum)

    def failure(self, error: BadInputError) -> Failure:
        return Failure(f"{_REASON_PREFIXES[self.role]}{error}", self.role)


class _Group(NamedTuple):
    """What has come so far of the items that one thread took together."""

    samples: list[PendingSample]
    crops: list[PendingCrop]  # those of stills, which have their pixels
    videos: defaultdict[int, list[_File]]  # by item
    failures: dict[int, Failure]  # by item


class Cropper:
    """Turns the items of one task into crops for the encoder. Several threads call it at once."""

    def __init__(self, encoder: CropEncoder, variants: Variants) -> None:
        self._encoder, self._variants, self._options = encoder, variants, encoder.job.options
        self._layouts: dict[Bucket, SampleLayout] = {}

    def prepare(self, group: Iterable[ReadItem]) -> None:
        """Queue each sample of these items, or report why an item has none."""
        videos = self._prepare_stills(deque(group))
        for files in videos.values():
            self._prepare_videos(files)

    def _prepare_stills(self, unread: deque[ReadItem]) -> dict[int, list[_File]]:
        """Check all the files, and queue the crops of the stills. Return the videos that remain, by item."""
        requests = [request for request, _, _ in unread]
        stills = [_stills_of(request, item) for request, item, _ in unread]
        large = [own for request, own in zip(requests, stills, strict=True) if request.pixels >= UNCOUNTED_PIXELS]
        large_bytes = footprint([file for own in large for file in own], self._options.max_pixels)
        reading, decoding = sum([seconds for _, _, seconds in unread]), 0.0
        group = _Group([], [], defaultdict(list), {})
        with (
            self._encoder.memory.holding(large_bytes) if large_bytes else nullcontext(),
            closing(contents([file for own in stills for file in own])) as data,
        ):
            while unread:
                started = time.perf_counter()
                files = self._read_some(unread, data, group)
                read = time.perf_counter()
                self._cut(_decode_stills(files, self._options, group.failures), group)
                files.clear()
                self._fill_moving_masks(group)
                reading += read - started
                decoding += time.perf_counter() - read
        self._encoder.count_seconds(reading, decoding)
        self._hand_over(requests, group)
        return {item: files for item, files in group.videos.items() if item not in group.failures}

    def _read_some(self, unread: deque[ReadItem], data: Iterator[bytes | BadInputError], group: _Group) -> list[_File]:
        """Take items from the front, and return the stills to decode. A small image may be a large file, so not all."""
        stills, size = [], 0
        while unread and size < GROUP_BYTES:
            request, item, _ = unread.popleft()
            try:
                files = self._checked_files(request, item, data)
            except BadInputError as error:
                group.failures[request.item] = Failure(str(error), None, lasting=False)
                continue
            for spec in request.specs:
                group.samples.append(self._start_sample(request, spec, files))
            for file in files.values():
                if file.is_video:
                    group.videos[request.item].append(file)
                else:
                    size += len(cast(bytes, file.data))
                    if file.clips or file.masks:
                        stills.append(file)
        return stills

    def _checked_files(self, request: Request, item: Item, data: Iterator[bytes | BadInputError]) -> dict[str, _File]:
        """Return an item's files by role, if they are the very bytes that the scan hashed. `data` gives the stills."""
        if item.problem:
            raise BadInputError(item.problem)
        videos = request.video_roles
        # All are taken before any is judged, since the next item's follow.
        given = [file if file is None or role in videos else next(data) for role, file in _files_of(item)]
        files, hashes = {}, [*request.hashes, *[bytes.fromhex(each.content) for each in request.specs[0].references]]
        if len(given) != len(hashes):
            raise BadInputError(CHANGED)
        for role, file, expected in zip(_ALL_ROLES, given, hashes, strict=False):
            if isinstance(file, BadInputError):
                raise file
            if (_NO_ID if file is None else self._hash(file)) != expected:
                raise BadInputError(CHANGED)
            if file is not None:
                files[role] = _File(request, role, role in videos, file, [], [])
        return files

    def _hash(self, file: File) -> bytes:
        return digest(file) if isinstance(file, bytes) else digest_blocks(self._blocks(file))

    def _blocks(self, file: File) -> Iterator[bytes]:
        for block in blocks(file, limits.VIDEO_BYTES):
            self._encoder.check_stop()
            yield block

    def _start_sample(self, request: Request, spec: SampleSpec, files: dict[str, _File]) -> PendingSample:
        """Begin a sample, and note in its files what each of its tensors is computed from."""
        features = request.features.get(spec.key, ())
        sample = PendingSample(request.item, spec, self._layout(spec), features, {}, {})
        for slot in self._slots_to_compute(spec):
            if slot.needs_vae:
                frames = 1 if slot.kind == CONDITION or slot.image not in ROLES else spec.frames
                files[slot.image].add_crop(sample, slot.variant, frames, slot.is_condition).slots.append(slot)
            elif slot.image in files:
                files[slot.image].masks.append((sample, slot))
            else:  # an item without a mask, among items that have one, counts in full
                sample.tensors[slot.name] = np.full_like(sample.layout.blanks[slot.name], 255)
        for feature in features:
            frames = spec.frames if feature.feature == LAST_IMAGE_EMBEDS else 1
            for variant in _with_ids(feature.row.tensor_ids):
                crop = files["content"].add_crop(sample, variant, frames, only_ends=True)
                crop.features.append((feature.feature, variant))
        return sample

    def _layout(self, spec: SampleSpec) -> SampleLayout:
        """Return the layout that all samples with these shapes share."""
        width, height = spec.bucket
        bucket = Bucket(width, height, spec.frames, tuple([each.size for each in spec.references]))
        if bucket not in self._layouts:
            self._layouts[bucket] = SampleLayout(
                bucket_folder(*bucket.size, spec.frames), self._variants.blanks(bucket)
            )
        return self._layouts[bucket]

    def _slots_to_compute(self, spec: SampleSpec) -> Sequence[Slot]:
        """Return the slots that are not stored yet. A sample that needs only some has no id of its own."""
        slots = self._variants.slots_with(len(spec.references))
        return slots if spec.id != _NO_ID else [slots[position] for position in _with_ids(spec.tensor_ids)]

    def _cut(self, pictures: list[tuple[_File, Picture]], group: _Group) -> None:
        """Resize these stills, and give each crop its pixels and each mask its values."""
        clips, cuttings = [], []
        for file, picture in pictures:
            for clip in file.clips:
                clips.append(clip)
                cuttings.append(Cutting(picture, clip.resized, clip.windows))
            if file.masks:
                _fill_masks(file.masks, picture)
        for clip, windows in zip(clips, self._encoder.cut(cuttings), strict=True):
            for crop, pixels in zip(clip.crops.values(), windows, strict=True):
                crop.pixels = pixels
                group.crops.append(crop)

    def _fill_moving_masks(self, group: _Group) -> None:
        """Read the masks that are videos. They come first, so that a sample is whole once it is encoded."""
        for file in (file for files in group.videos.values() for file in files if file.masks):
            try:
                for fps in sorted({sample.spec.fps for sample, _ in file.masks}):
                    self._read_masks(file.data, [mask for mask in file.masks if mask[0].spec.fps == fps], fps)
            except BadInputError as error:
                group.failures.setdefault(file.request.item, file.failure(error))
            file.masks.clear()

    def _read_masks(self, data: File, masks: list[tuple[PendingSample, Slot]], fps: float) -> None:
        wanted = []
        for sample, slot in masks:
            spec, resized = sample.spec, Size(*sample.spec.resized)
            window = _window(resized, Size(*spec.bucket), spec.crops[slot.variant])
            wanted.append(video.Clip(spec.start, spec.frames, resized, [window]))
        with (
            open_content(data, limits.VIDEO_BYTES) as stream,
            closing(video.read_clips(stream, wanted, fps, _BLACK, self._options.max_pixels)) as decoded,
        ):
            for number, (pixels,) in decoded:
                self._encoder.check_stop()
                _set_mask(*masks[number], (frame @ _LUMA for frame in pixels.numpy()))

    def _hand_over(self, requests: list[Request], group: _Group) -> None:
        """Queue the stills' crops, and the samples that need no model. An item that failed anywhere gives none."""
        failures, by_size = group.failures, defaultdict(list)
        for request in requests:
            if request.item in failures:
                self._encoder.refuse(request.item, failures[request.item], len(request.specs))
        for crop in group.crops:
            if crop.sample.item not in failures:
                by_size[crop.size].append(crop)
        finished = [sample for sample in group.samples if not sample.outstanding and sample.item not in failures]
        self._encoder.add_stills(by_size, finished)

    def _prepare_videos(self, files: list[_File]) -> None:
        """Queue the clips of one item's videos. Those that end before any damage are kept."""
        # Each clip is dropped as it is queued, so that memory does not grow with a video's length.
        unread = [(file, _at_rate(file.clips, fps)) for file in files for fps in _rates(file.clips)]
        for file, _ in unread:
            file.clips.clear()
        for file, clips in unread:
            try:
                self._decode_video(file, clips)
            except BadInputError as error:
                unfinished = {clip.sample.spec.key for _, left in unread for clip in left.values()}
                self._encoder.refuse(file.request.item, file.failure(error), len(unfinished))
                return

    def _decode_video(self, file: _File, unread: dict[int, _WantedClip]) -> None:
        """Read a video's clips of one rate in one pass, and move each clip from `unread` to the encoder as it ends."""
        encoder, options, spec = self._encoder, self._options, unread[0].sample.spec
        wanted = [
            video.Clip(clip.sample.spec.start, clip.frames, clip.resized, clip.windows) for clip in unread.values()
        ]
        with (
            encoder.memory.holding(video.footprint(Size(*spec.original), wanted)),
            open_content(file.data, limits.VIDEO_BYTES) as stream,
            closing(video.read_clips(stream, wanted, spec.fps, options.background, options.max_pixels)) as decoded,
        ):
            started = time.perf_counter()
            for number, windows in decoded:
                encoder.count_seconds(0.0, time.perf_counter() - started)
                self._queue_clip(unread.pop(number), windows)
                del windows  # or they would be held while the next clip is decoded
                started = time.perf_counter()

    def _queue_clip(self, clip: _WantedClip, windows: list[torch.Tensor]) -> None:
        for crop, pixels in zip(clip.crops.values(), windows, strict=True):
            crop.pixels = pixels[[0, -1]] if clip.only_ends else pixels if clip.frames > 1 else pixels[0]
            self._encoder.add_clip(crop)


def _rates(clips: list[_WantedClip]) -> list[float]:
    return sorted({clip.sample.spec.fps for clip in clips})


def _at_rate(clips: list[_WantedClip], fps: float) -> dict[int, _WantedClip]:
    return dict(enumerate(clip for clip in clips if clip.sample.spec.fps == fps))


def _files_of(item: Item) -> Iterator[tuple[str, File | None]]:
    return zip(_ALL_ROLES, (item.image, item.mask, item.pair, *(item.references or ())), strict=False)


def _stills_of(request: Request, item: Item) -> list[File]:
    if item.problem:
        return []
    videos = request.video_roles
    return [file for role, file in _files_of(item) if file is not None and role not in videos]


def _with_ids(tensor_ids: bytes) -> list[int]:
    """Return the positions of the slots whose ids are not zero."""
    return np.flatnonzero(np.frombuffer(tensor_ids, ID) != NO_ID).tolist()


def _decode_stills(files: list[_File], options: Options, failures: dict[int, Failure]) -> list[tuple[_File, Picture]]:
    """Return each file with its picture. Those that cannot be decoded go into `failures` instead."""
    begun, pictures = deque[tuple[_File, Decoding]](), []
    for file in files:
        try:
            begun.append((file, _begin_decoding(file, options)))
        except BadInputError as error:
            failures.setdefault(file.request.item, file.failure(error))
    while begun:  # each is dropped as it is done, since it may hold Pillow's own copy of the pixels
        file, decoding = begun.popleft()
        try:
            pictures.append((file, decoding.run()))
        except BadInputError as error:
            failures.setdefault(file.request.item, file.failure(error))
    return pictures


def _begin_decoding(file: _File, options: Options) -> Decoding:
    return Decoding(
        cast(bytes, file.data),
        at_least=file.largest_size(),
        background=_BLACK if file.role == "mask" else options.background,  # transparent is masked out
        max_pixels=options.max_pixels,
        alpha=file.role == "content" and options.masks == "alpha",
        is_mask=file.role == "mask",
    )


def _fill_masks(masks: list[tuple[PendingSample, Slot]], picture: Picture) -> None:
    """Set each cell of these masks to the mean of the pixels under that cell of the latent."""
    for resized, alike in groupby(masks, key=lambda mask: Size(*mask[0].spec.resized)):
        levels = resize_mask(picture, resized, from_alpha=masks[0][1].kind == "alpha")
        for sample, slot in alike:
            window = _window(resized, Size(*sample.spec.bucket), sample.spec.crops[slot.variant])
            area = levels[window.rows, window.columns]
            _set_mask(sample, slot, [area[:, ::-1] if window.flipped else area])


def _set_mask(sample: PendingSample, slot: Slot, frames: Iterable[np.ndarray]) -> None:
    """Store the means of a mask's levels. The first frame is a latent frame alone, and one picture serves them all."""
    blank = sample.layout.blanks[slot.name]
    rows, columns = blank.shape[-2:]
    cells = np.stack([area.reshape(rows, len(area) // rows, columns, -1).mean(axis=(1, 3)) for area in frames])
    if len(cells) > 1:
        cells = np.concatenate([cells[:1], cells[1:].reshape(blank.shape[1] - 1, -1, rows, columns).mean(axis=1)])
    sample.tensors[slot.name] = np.broadcast_to(cells.round().astype(np.uint8), blank.shape).copy()


def _window(resized: Size, size: Size, position: Sequence[int]) -> Window:
    """Return a crop's rows and columns in the resized image, before it is flipped."""
    top, left, flipped = position
    if flipped:
        left = resized.width - size.width - left
    return Window(slice(top, top + size.height), slice(left, left + size.width), bool(flipped))
