"""A video that is a folder of pictures. They are read as one file, so all else treats it as any other video.

That file is a mark, the rate and the number of frames, each frame's length, and then the pictures' own bytes.
"""

import io
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import IO

import numpy as np

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.media.images import decode, header_of
from latentcache.media.images.colour import Colour
from latentcache.media.images.resizing import Window, scaled, upright_crop
from latentcache.media.video.timing import Ticks, VideoInfo
from latentcache.sizes import Size
from latentcache.storage.inputs import FileView, LazyFile

MARK = b"latentcache frames\0"
_HEADER = struct.Struct(f"<{len(MARK)}sdI")


def joined_frames(read: Callable[[int], bytes], lengths: Sequence[int], fps: float = 0.0) -> LazyFile:
    """Return pictures of these lengths as one video. Without an `fps`, each is one frame at its clips' rate."""
    header = _HEADER.pack(MARK, fps, len(lengths)) + np.array(lengths, "<u8").tobytes()
    starts = [0, *accumulate(lengths, initial=len(header))]

    def opened() -> IO[bytes]:
        part = lru_cache(1)(lambda number: read(number - 1) if number else header)

        def fetch(start: int, stop: int) -> bytes:
            number = bisect_right(starts, start) - 1
            return part(number)[start - starts[number] : stop - starts[number]]

        return io.BufferedReader(FileView(fetch, starts[-1]))

    return LazyFile(starts[-1], opened)


class FramesDecoder:
    """Reads what `joined_frames` gives. Its frames are known by their numbers."""

    orientation = 1  # each picture is turned as it is rendered

    def __init__(self, file: IO[bytes], max_pixels: int | None, fps: float | None) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        _, stated, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        self._file, self._max_pixels, self._is_stated, self._fps = file, max_pixels, stated > 0, stated or fps or 1
        if not (0 < 8 * count <= size - _HEADER.size and 0 < self._fps < np.inf):
            raise BadInputError("the folder has no frames")
        self._starts = list(accumulate(np.frombuffer(file.read(8 * count), "<u8").tolist(), initial=file.tell()))
        self._first = header_of(self._picture(0), max_pixels)

    def info(self) -> VideoInfo:
        duration = (len(self._starts) - 1) / self._fps
        return VideoInfo(self._first.size, duration, self._fps, self._first.revision, not self._is_stated)

    def frames(self, ticks: Ticks) -> Iterator[tuple[float, int | None]]:
        count = len(self._starts) - 1
        yield from ((number / self._fps, number) for number in range(count))
        yield count / self._fps, None

    def render(self, frame: int, size: Size, background: Colour) -> np.ndarray:
        try:
            picture = decode(self._picture(frame), at_least=size, background=background, max_pixels=self._max_pixels)
        except BadInputError as error:
            raise BadInputError(f"its frame {frame + 1:,} cannot be used: {error}") from error
        if picture.size != self._first.size:
            raise BadInputError(f"its frame {frame + 1:,} has another size than the first; resize them alike")
        return upright_crop(scaled(picture, size), picture.orientation, Window())

    def _picture(self, number: int) -> bytes:
        start, stop = self._starts[number : number + 2]
        if stop - start > limits.IMAGE_BYTES:
            raise BadInputError(limits.too_large("the file", limits.IMAGE_BYTES))
        self._file.seek(start)
        return self._file.read(stop - start)
