"""What a scan learns from an item's files: their size, their length in time and their hashes."""

import os
from contextlib import suppress
from math import isclose
from typing import IO, NamedTuple

import numpy as np

from latentcache import limits
from latentcache.cache.snapshot import MAX_REPEATS
from latentcache.errors import BadInputError
from latentcache.executors.tasks import Job
from latentcache.hashing import digest, digest_blocks
from latentcache.media import images, video
from latentcache.media.images.headers import SHEET_COLOUR, Header, read_header
from latentcache.sizes import Size
from latentcache.sources import Item
from latentcache.sources.names import is_video
from latentcache.storage.inputs import File, blocks, content, failure, open_content, read_if_short

_WHOLE_BYTES = 16 << 20  # a larger file is hashed piece by piece, or every thread might hold one
_SAMPLED_BYTES = 16_384
_LEAST_SIDE = 8  # one cell of most latents
_TOLERANCE = 0.02  # of a partner's aspect ratio and length
_SPARE_SECONDS = 0.25  # by which a short paired video may differ too
# Release 0.1 put no mark on its sheets. These were their names, each with the levels that compression may change.
_UNMARKED_SHEETS, _SHEET_MARGIN = {"preview.png": 0, "preview-moving.webp": 8}, 16


class OwnSheetError(BadInputError):
    """A file is one of this package's own pictures, and so no part of the dataset."""

    def __init__(self) -> None:
        super().__init__("latentcache's own contact sheets are no samples")


class Measures(NamedTuple):
    size: Size
    duration: float  # in seconds; 0 for a still
    hashes: list[bytes]  # of the image, the mask and the pair; empty where there is none
    revisions: list[int]  # of the decoding of the image and of the pair
    rate: float  # the one rate of clips for which `duration` holds; mostly 0, for any
    fps: float  # a video's own frames a second


class _FileMeasures(NamedTuple):
    size: Size
    duration: float
    hash: bytes
    revision: int
    rate: float = 0.0
    fps: float = 0.0


def measure(item: Item, job: Job) -> Measures:
    if not 1 <= item.repeats <= MAX_REPEATS:
        raise BadInputError(f"its repeats must be from 1 to {MAX_REPEATS:,}")
    own = _measure_any(item.image, job, is_video(item.name)) if job.options.videos else _measure_still(item.image, job)
    if _is_unmarked_sheet(item, job):
        raise OwnSheetError
    if max(own.size) < _LEAST_SIDE:
        raise BadInputError(f"it is under {_LEAST_SIDE} pixels across, like a spacer or a tracking pixel; remove it")
    duration, hashes, revisions, rate = own.duration, [own.hash], [own.revision, 0], own.rate
    for role, file in (("mask", item.mask), ("paired image", item.pair)):
        if file is None:
            hashes.append(b"")
            continue
        may_move = bool(duration) and role != "mask"
        try:
            partner = _measure_any(file, job) if may_move else _measure_still(file, job)
        except BadInputError as error:
            raise BadInputError(f"its {role} cannot be used: {error}") from error
        if abs(partner.size.width * own.size.height / (partner.size.height * own.size.width) - 1) > _TOLERANCE:
            raise BadInputError(f"its {role} has another aspect ratio, and would be stretched; crop the two alike")
        if may_move:
            duration = _shared_duration(duration, partner.duration)
        if role != "mask":
            revisions[1], rate = partner.revision, rate or partner.rate
        hashes.append(partner.hash)
    return Measures(own.size, duration, hashes, revisions, rate, own.fps)


def excess_text(length: int, item: Item) -> int:
    """Return by how many bytes an item's caption and metadata exceed all that is usual for a file of its size."""
    if length > limits.USUAL_TEXT_BYTES:
        with suppress(BadInputError, OSError), open_content(item.image, None) as stream:
            length -= limits.TEXT_PER_MEDIA_BYTE * stream.seek(0, os.SEEK_END)
    return max(0, length - limits.USUAL_TEXT_BYTES)


def _shared_duration(own: float, paired: float) -> float:
    if not paired:
        raise BadInputError("it is a video, and its pair is a still; pair it with a video")
    if not isclose(own, paired, rel_tol=_TOLERANCE, abs_tol=_SPARE_SECONDS):
        raise BadInputError(f"it lasts {own:.2f} s, and its paired video {paired:.2f} s; cut the two alike")
    return min(own, paired)


def _measure_any(file: File, job: Job, named_as_video: bool = False) -> _FileMeasures:
    """A file is told by its bytes. Its name only decides which reader says what is wrong with it."""
    if not _moves(file, job):
        if not named_as_video:
            return _measure_still(file, job)
        with suppress(BadInputError):
            return _measure_still(file, job)
    with open_content(file, limits.VIDEO_BYTES) as stream:
        info = video.probe(stream, job.options.max_pixels, job.options.rate)
        hashed = _sampled_hash(stream) if job.headers_only else digest_blocks(blocks(file, limits.VIDEO_BYTES))
    only_rate = job.options.rate * info.is_for_one_rate
    return _FileMeasures(info.size, info.duration, hashed, info.revision, only_rate, info.rate)


def _moves(file: File, job: Job) -> bool:
    try:
        with open_content(file, limits.VIDEO_BYTES) as stream:
            if video.is_video(stream.read(video.START_BYTES)):
                return True
            return video.is_animated(stream) and bool(_checked(images.header_of(file, job.options.max_pixels)))
    except OSError as error:
        raise failure(error, file) from error


def _measure_still(file: File, job: Job) -> _FileMeasures:
    most = 2 * _SAMPLED_BYTES if job.headers_only else _WHOLE_BYTES  # a sample would be half of so short a file
    data = file if isinstance(file, bytes) else read_if_short(file, most)
    with open_content(data) as stream:
        header = _checked(read_header(stream, job.options.max_pixels))
        if job.headers_only:
            hashed = _sampled_hash(stream)
        else:
            hashed = digest(data) if isinstance(data, bytes) else digest_blocks(blocks(data))
    return _FileMeasures(header.size, 0.0, hashed, header.revision)


def _checked(header: Header) -> Header:
    if header.is_own_sheet:
        raise OwnSheetError
    return header


def _is_unmarked_sheet(item: Item, job: Job) -> bool:
    """Recognise one by its default name, together with the colour of its top and left margins."""
    if (tolerance := _UNMARKED_SHEETS.get(item.name.rpartition("/")[2])) is None:
        return False
    pixels = images.decode(content(item.image), max_pixels=job.options.max_pixels).pixels[..., :3]
    margins = pixels[:_SHEET_MARGIN], pixels[:, :_SHEET_MARGIN]
    return all(np.abs(margin - np.array(SHEET_COLOUR)).max() <= tolerance for margin in margins)


def _sampled_hash(stream: IO[bytes]) -> bytes:
    """Where only headers are read, a sample of the bytes stands in for them all."""
    try:
        length = stream.seek(0, os.SEEK_END)
        stream.seek(length // 2)  # files from one camera begin alike
        return digest(b"%d" % length + stream.read(_SAMPLED_BYTES))
    except OSError as error:
        raise BadInputError(f"it cannot be read: {error.strerror}") from error
