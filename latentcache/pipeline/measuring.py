"""Measure and hash one item's files for the scan, and check that they fit together."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from math import isclose
from typing import IO, NamedTuple

import numpy as np

from latentcache import limits
from latentcache.cache.sample import MAX_REFERENCES
from latentcache.cache.snapshot import MAX_REPEATS
from latentcache.errors import BadInputError
from latentcache.executors.tasks import Job
from latentcache.hashing import digest, digest_blocks
from latentcache.media import images, video
from latentcache.media.images.headers import SHEET_COLOUR, Header, read_header
from latentcache.pipeline.catalogue import (
    EVERYWHERE,
)
from latentcache.pipeline.subset_settings import Footage, SubsetSettings, search_id
from latentcache.sizes import Size
from latentcache.sources import Item
from latentcache.sources.names import is_video
from latentcache.sources.tables.stretches import stretch
from latentcache.storage.inputs import File, blocks, content, failure, open_content, read_if_short

_WHOLE_BYTES = 16 * limits.MIB  # a larger file is hashed piece by piece, or every thread might hold one
_SAMPLED_BYTES = 16_384
_LEAST_SIDE = 8  # one cell of most latents
_TOLERANCE = 0.02  # of a mask's or a pair's aspect ratio, and a pair's length
_MOST_REFERENCE_ASPECT = 64
_SPARE_SECONDS = 0.25  # by which a short paired video may differ too
# Release 0.1 put no mark on its sheets. These were their names, each with the levels that compression may change.
_UNMARKED_SHEETS, _SHEET_MARGIN = {"preview.png": 0, "preview-moving.webp": 8}, 16


class Measures(NamedTuple):
    """What a scan learns from one file."""

    size: Size
    hash: bytes
    revision: int  # of its decoding
    duration: float = 0.0  # in seconds; 0 for a still
    fps: float = 0.0  # a video's own frames a second
    rate: float = 0.0  # the one rate of clips for which `duration` holds; mostly 0, for any


NO_FILE = Measures(Size(0, 0), b"", 0)


class OwnSheetError(BadInputError):
    """A file is one of this package's own pictures, and so no part of the dataset."""

    def __init__(self) -> None:
        super().__init__("latentcache's own contact sheets are no samples")


def measure(item: Item, job: Job) -> tuple[Measures, Measures, Measures]:
    """Measure an item's image, mask and pair, and check that they fit. Videos last as long as the shortest."""
    if not 1 <= item.repeats <= MAX_REPEATS:
        raise BadInputError(f"its repeats must be from 1 to {MAX_REPEATS:,}")
    if job.options.videos:
        image = _measure_any(item.image, job, is_video(item.name))
    else:
        image = _measure_still(item.image, job)
    if _is_unmarked_sheet(item, job):
        raise OwnSheetError
    if max(image.size) < _LEAST_SIDE:
        raise BadInputError(f"it is under {_LEAST_SIDE} pixels across, like a spacer or a tracking pixel; remove it")
    mask = pair = NO_FILE
    if item.mask is not None:
        mask = _measure_aligned(item.mask, "mask", image.size, job, may_move=image.duration > 0)
        if mask.duration:
            image = image._replace(duration=_shared_duration(image.duration, mask.duration, "mask"))
    if item.pair is not None:
        pair = _measure_aligned(item.pair, "paired image", image.size, job, may_move=image.duration > 0)
        if image.duration:
            image = image._replace(duration=_shared_duration(image.duration, pair.duration, "paired video"))
    return image, mask, pair


def _measure_aligned(file: File, role: str, image: Size, job: Job, may_move: bool) -> Measures:
    """Measure a mask or a pair, which will be resized and cropped like its image."""
    try:
        measures = _measure_any(file, job) if may_move else _measure_still(file, job)
    except BadInputError as error:
        raise BadInputError(f"its {role} cannot be used: {error}") from error
    stretch = measures.size.width * image.height / (measures.size.height * image.width)
    if abs(stretch - 1) > _TOLERANCE:
        raise BadInputError(f"its {role} has another aspect ratio, and would be stretched; crop the two alike")
    return measures


def find_footage(item: Item, measures: Measures, settings: Sequence[SubsetSettings], job: Job) -> tuple[Footage, int]:
    """Return a video's stretch with the scene cuts that bear on its clips, and the row's `searched`."""
    own_fps, duration, options = float(np.float32(measures.fps)), measures.duration, job.options  # as its row has them
    footage = Footage(own_fps, duration, *stretch(item.metadata or {}, duration, own_fps))
    by_scene = any(each.by_scene for each in settings)
    if not by_scene and (job.headers_only or find_spec("av") is None):  # an animation can do without PyAV
        return footage, search_id(options)
    cuts: list[tuple[float, float]] = []
    if spans := [span for each in settings for span in each.spans(footage)]:
        try:
            with open_content(item.image, limits.VIDEO_BYTES) as stream:
                cuts = video.find_cuts(stream, spans, options.max_pixels, options.rate)
        except BadInputError:
            if by_scene:
                raise
            return footage, search_id(options)  # its clips may end before the damage
    return footage._replace(cuts=cuts), EVERYWHERE if (footage.begins, footage.ends) in spans else search_id(options)


def measure_references(files: Sequence[File], job: Job) -> list[tuple[bytes, Size, int]]:
    """Return the values of a `REFERENCE` for each of an item's references."""
    if len(files) > MAX_REFERENCES:
        raise BadInputError(f"it has more than {MAX_REFERENCES} references")
    found = []
    for number, file in enumerate(files, 1):
        try:
            if _moves(file, job):
                raise BadInputError("it moves, and a reference is a still; --pairs takes a video beside a video")
            size, hashed, revision, *_ = _measure_still(file, job)
            if min(size) < max(_LEAST_SIDE, max(size) / _MOST_REFERENCE_ASPECT):
                raise BadInputError("it is too small or too thin to show anything; replace it")
        except BadInputError as error:
            raise BadInputError(f"its reference {number} cannot be used: {error}") from error
        found.append((hashed, size, revision))
    return found


def _shared_duration(own: float, paired: float, role: str) -> float:
    if not paired:
        raise BadInputError("it is a video, and its pair is a still; pair it with a video")
    if not isclose(own, paired, rel_tol=_TOLERANCE, abs_tol=_SPARE_SECONDS):
        raise BadInputError(f"it lasts {own:.2f} s, and its {role} {paired:.2f} s; cut the two alike")
    return min(own, paired)


def _measure_any(file: File, job: Job, named_as_video: bool = False) -> Measures:
    """Measure a still or a video, as its bytes say. Its name only decides which reader says what is wrong with it."""
    if not _moves(file, job):
        if not named_as_video:
            return _measure_still(file, job)
        with suppress(BadInputError):
            return _measure_still(file, job)
    with open_content(file, limits.VIDEO_BYTES) as stream:
        info = video.probe(stream, job.options.max_pixels, job.options.rate)
        hashed = _sampled_hash(stream) if job.headers_only else digest_blocks(blocks(file, limits.VIDEO_BYTES))
    only_rate = job.options.rate if info.is_for_one_rate else 0.0
    return Measures(info.size, hashed, info.revision, info.duration, info.rate, only_rate)


def _moves(file: File, job: Job) -> bool:
    """Tell whether a file is a video or an animation."""
    try:
        with open_content(file, limits.VIDEO_BYTES) as stream:
            if video.is_video(stream.read(video.START_BYTES)):
                return True
            if not video.is_animated(stream):
                return False
            _refuse_own_sheet(images.header_of(file, job.options.max_pixels))
            return True
    except OSError as error:
        raise failure(error, file) from error


def _measure_still(file: File, job: Job) -> Measures:
    most = 2 * _SAMPLED_BYTES if job.headers_only else _WHOLE_BYTES  # a sample would be half of so short a file
    data = file if isinstance(file, bytes) else read_if_short(file, most)
    with open_content(data) as stream:
        header = read_header(stream, job.options.max_pixels)
        _refuse_own_sheet(header)
        if job.headers_only:
            hashed = _sampled_hash(stream)
        else:
            hashed = digest(data) if isinstance(data, bytes) else digest_blocks(blocks(data))
    return Measures(header.size, hashed, header.revision)


def _sampled_hash(stream: IO[bytes]) -> bytes:
    """Hash a file's length and a few of its bytes, which stand in for all where only headers are read."""
    try:
        length = stream.seek(0, os.SEEK_END)
        stream.seek(length // 2)  # files from one camera begin alike
        return digest(b"%d" % length + stream.read(_SAMPLED_BYTES))
    except OSError as error:
        raise BadInputError(f"it cannot be read: {error.strerror}") from error


def _refuse_own_sheet(header: Header) -> None:
    if header.is_own_sheet:
        raise OwnSheetError


def _is_unmarked_sheet(item: Item, job: Job) -> bool:
    """Recognise a contact sheet by its default name, together with the colour of its top and left margins."""
    if (tolerance := _UNMARKED_SHEETS.get(item.name.rpartition("/")[2])) is None:
        return False
    pixels = images.decode(content(item.image), max_pixels=job.options.max_pixels).pixels[..., :3]
    margins = pixels[:_SHEET_MARGIN], pixels[:, :_SHEET_MARGIN]
    return all(np.abs(margin - np.array(SHEET_COLOUR)).max() <= tolerance for margin in margins)
