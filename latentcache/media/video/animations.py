"""Animated GIF, WebP and PNG. Their delays are read from the framing, and their pictures by Pillow."""

import io
import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import IO

import numpy as np
from PIL import Image

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media.images.colour import Colour, laid_over, to_srgb
from latentcache.media.images.decoding import Picture, refusing_truncation
from latentcache.media.images.headers import damage, read_header
from latentcache.media.images.pixels import as_pixels
from latentcache.media.images.resizing import scaled
from latentcache.media.video.timing import Ticks, VideoInfo, rounding_correction
from latentcache.sizes import Size

_NO_DELAY, _USUAL_DELAY = 0.0101, 0.1  # browsers show a frame of 10 ms or less for 100


def delays(file: IO[bytes]) -> Iterator[float] | None:
    """Yield each frame's stated seconds, or return None for another format. A truncated file raises EOFError."""
    file.seek(0)
    start = file.read(12)
    if start.startswith((b"GIF87a", b"GIF89a")):
        return _gif_delays(file)
    if start.startswith(b"RIFF") and start.endswith(b"WEBP"):
        return _webp_delays(file, 8 + int.from_bytes(start[4:8], "little"))
    return _png_delays(file) if start.startswith(b"\x89PNG\r\n\x1a\n") else None


def _take(file: IO[bytes], count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise EOFError("truncated")
    return data


def _gif_delays(file: IO[bytes]) -> Iterator[float]:
    def pass_palette(flags: int) -> None:
        _take(file, 6 << (flags & 7) if flags & 0x80 else 0)

    file.seek(0)
    pass_palette(_take(file, 13)[10])
    delay = 0.0
    while (mark := _take(file, 1)) != b";":
        if mark == b",":
            yield delay
            delay = 0.0
            pass_palette(_take(file, 9)[8])
        elif mark != b"!":
            continue
        has_delay = _take(file, 1) == b"\xf9" and mark == b"!"
        while block := _take(file, _take(file, 1)[0]):
            delay = int.from_bytes(block[1:3], "little") / 100 if has_delay else delay


def _webp_delays(file: IO[bytes], end: int) -> Iterator[float]:
    position = 12
    while position < end:
        file.seek(position)
        name, length = struct.unpack("<4sI", _take(file, 8))
        if name in (b"VP8 ", b"VP8L"):  # a still
            return
        if name == b"ANMF":
            yield int.from_bytes(_take(file, 15)[12:], "little") / 1000
        position += 8 + length + length % 2
    file.seek(end - 1)
    _take(file, 1)


def _png_delays(file: IO[bytes]) -> Iterator[float]:
    position, is_animated = 8, False
    while True:
        file.seek(position)
        length, name = struct.unpack(">I4s", _take(file, 8))
        is_animated |= name == b"acTL"
        if name == b"IEND" or (name == b"IDAT" and not is_animated):
            return
        if name == b"fcTL":
            numerator, denominator = struct.unpack(">HH", _take(file, 24)[20:])
            yield numerator / (denominator or 100)
        position += 12 + length


class AnimationDecoder:
    """An animation, played once. Its frames are known by their numbers, and must be rendered in order."""

    def __init__(self, data: bytes, max_pixels: int | None, fps: float | None) -> None:
        header = read_header(io.BytesIO(data), max_pixels)
        self._kind, self.size, self.orientation, image, self._tones = header
        assert isinstance(image, Image.Image)
        try:
            stated = list(delays(io.BytesIO(data)) or ())
        except EOFError as error:
            raise damage(self._kind, error) from error
        if not stated:
            raise BadInputError("a still picture, not a video")
        steps = [_USUAL_DELAY if delay < _NO_DELAY else delay for delay in stated]
        correction = rounding_correction(steps, 0.01 if self._kind == "GIF" else 0.001, fps)
        self._times = [0.0, *accumulate(step * (correction or 1) for step in steps)]
        self._revision = max(header.revision, int(correction not in (None, 1)))
        self._is_for_one_rate = correction is not None
        self._image, self._profile = image, image.info.get("icc_profile")
        self._first = int(image.info.get("default_image", False))  # a PNG's picture for viewers that cannot animate

    def info(self) -> VideoInfo:
        duration = self._times[-1]
        return VideoInfo(self.size, duration, (len(self._times) - 1) / duration, self._revision, self._is_for_one_rate)

    def frames(self, ticks: Ticks) -> Iterator[tuple[float, int | None]]:
        yield from zip(self._times[:-1], range(self._first, len(self._times)), strict=False)
        yield self._times[-1], None

    def render(self, frame: int, size: Size, background: Colour) -> np.ndarray:
        try:
            with refusing_truncation:
                self._image.seek(frame)
                self._image.load()
            colours = laid_over(background, *to_srgb(self._image, self._profile, self._tones))
        except (LatentCacheError, MemoryError):
            raise
        except Exception as error:
            raise damage(self._kind, error) from error
        return scaled(Picture(as_pixels(colours), None, colours.size, self.orientation, self.size), size)
