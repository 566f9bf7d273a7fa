"""Opening a video or an animation by its content, and cutting all its clips, at all their sizes, in one pass."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from latentcache import limits
from latentcache.errors import BadInputError, require
from latentcache.media.images.colour import Colour
from latentcache.media.images.resizing import Window, upright_crop
from latentcache.media.video import containers
from latentcache.media.video.animations import AnimationDecoder, delays
from latentcache.media.video.frames import MARK, FramesDecoder
from latentcache.media.video.timing import Ticks, VideoInfo
from latentcache.sizes import Size
from latentcache.storage.inputs import File, LazyFile, failure, open_content

if TYPE_CHECKING:
    import torch


VideoFile = File | IO[bytes]  # an open one must be able to seek, and is left open

_DECODER_BYTES = 48  # for each pixel: up to sixteen reference frames, of 10 bits


class Clip(NamedTuple):
    """Consecutive frames at the chosen rate, and the windows to take from them once they have this upright size."""

    start: int
    frames: int
    size: Size
    windows: Sequence[Window] = (Window(),)


class Decoder(Protocol):
    """An open video, animation or folder of frames. It gives either its `info` or its `frames`, once."""

    orientation: int  # as in EXIF

    def info(self) -> VideoInfo: ...

    def frames(self, ticks: Ticks) -> Iterator[tuple[float, Any]]:
        """Yield frames as `Ticks.assign` takes them. Those that no tick shows may be left out."""

    def render(self, frame: Any, size: Size, background: Colour) -> np.ndarray:
        """Return a frame's sRGB pixels, not yet turned, for this upright size."""


def probe(file: VideoFile, max_pixels: int | None = None, fps: float | None = None) -> VideoInfo:
    """Return what a scan needs to know, for the price of decoding about one frame. `fps` is the clips' rate."""
    with _open_decoder(file, max_pixels, fps) as decoder:
        info = decoder.info()
    if info.duration > limits.VIDEO_SECONDS:
        raise BadInputError(f"the video is longer than the limit of {limits.VIDEO_SECONDS // 3600} hours; split it")
    return info


def is_animated(file: VideoFile) -> bool:
    """Return whether a file is a GIF, WebP or PNG with more than one frame."""
    try:
        with _opened(file) as stream:
            return len(list(islice(delays(stream) or (), 2))) == 2
    except (BadInputError, EOFError):  # reading it as a still will say what is wrong
        return False


def find_cuts(
    file: VideoFile, spans: Sequence[tuple[float, float]], max_pixels: int | None = None, fps: float | None = None
) -> list[tuple[float, float]]:
    """Return the scene cuts in these spans of seconds, each as the times of the frames before and after it."""
    require_av()
    from latentcache.media.video.cuts import cuts_in

    return cuts_in(spans, lambda: _open_decoder(file, max_pixels, fps, rough=True))


def footprint(size: Size, clips: Sequence[Clip]) -> int:
    """Estimate the most memory that `read_clips` takes for a video of this size, with one finished clip."""
    longest: dict[Size, int] = {}
    for clip in clips:
        longest[clip.size] = max(longest.get(clip.size, 0), _clip_bytes(clip))
    finished = max((_clip_bytes(clip) * len(clip.windows) for clip in clips), default=0)
    return size[0] * size[1] * _DECODER_BYTES + sum(longest.values()) + finished


def read_clips(
    file: VideoFile,
    clips: Sequence[Clip],
    fps: float,
    background: Colour = (255, 255, 255),
    max_pixels: int | None = None,
) -> Generator[tuple[int, list[torch.Tensor]], None, None]:
    """Yield each clip's index and windows as soon as it ends. A window is a uint8 (T, H, W, 3) view of wider pixels.

    Clips that overlap share their frames, so no more are held than the longest clip of each size has.
    """
    if any(_clip_bytes(clip) > limits.CLIP_BYTES for clip in clips):
        raise BadInputError(f"{limits.too_large('a clip', limits.CLIP_BYTES)}; lower --frames or --resolution")
    ticks = Ticks([range(clip.start, clip.start + clip.frames) for clip in clips], fps)
    waiting = deque(sorted(range(len(clips)), key=lambda index: clips[index].start))
    begun: dict[int, list[np.ndarray]] = {}
    rendered: dict[Size, np.ndarray] = {}
    latest = None
    with _open_decoder(file, max_pixels, fps) as decoder:
        for tick, frame in ticks.assign(decoder.frames(ticks)):
            if frame is not latest:
                latest, rendered = frame, {}
            while waiting and clips[waiting[0]].start == tick:
                begun[waiting.popleft()] = []
            for index in list(begun):
                _, length, size, windows = clips[index]
                if size not in rendered:
                    rendered[size] = decoder.render(frame, Size(*size), background)
                begun[index].append(rendered[size])
                if len(begun[index]) == length:
                    yield index, _cut(begun.pop(index), decoder.orientation, windows)
    if waiting or begun:
        raise BadInputError("the video ends before the clip does")


def _clip_bytes(clip: Clip) -> int:
    return 4 * clip.frames * clip.size[0] * clip.size[1]


def _cut(frames: list[np.ndarray], orientation: int, windows: Sequence[Window]) -> list[torch.Tensor]:
    import torch

    crops = []
    for window in windows:
        pixels = np.empty((len(frames), *upright_crop(frames[0], orientation, window).shape), np.uint8)
        for index, frame in enumerate(frames):
            pixels[index] = upright_crop(frame, orientation, window)
        crops.append(torch.from_numpy(pixels)[..., :3])
    return crops


def require_av() -> None:
    require("av", "video", "Reading a video")


@contextmanager
def _open_decoder(file: VideoFile, max_pixels: int | None, fps: float | None, rough: bool = False) -> Iterator[Decoder]:
    with _opened(file) as stream:
        size = stream.seek(0, os.SEEK_END)
        is_picture = delays(stream) is not None
        if size > (limit := limits.IMAGE_BYTES if is_picture else limits.VIDEO_BYTES):
            raise BadInputError(limits.too_large("the file", limit))
        stream.seek(0)
        if is_picture:
            yield AnimationDecoder(stream.read(), max_pixels, fps)
            return
        if (start := stream.read(containers.START_BYTES)).startswith(MARK):
            yield FramesDecoder(stream, max_pixels, fps)
            return
        container = containers.identify(start)
        if not container.is_whole(stream, size):
            raise BadInputError(containers.TRUNCATED)
        require_av()
        from latentcache.media.video.decoding import VideoDecoder
        from latentcache.media.video.demuxing import open_track

        with open_track(stream, size, container, max_pixels) as track:
            yield VideoDecoder(track, max_pixels, fps, rough)


@contextmanager
def _opened(file: VideoFile) -> Iterator[IO[bytes]]:
    try:
        if isinstance(file, bytes | os.PathLike | LazyFile):
            with open_content(file, None) as stream:
                yield stream
        else:
            yield file
    except OSError as error:
        raise failure(error, os.fspath(file) if isinstance(file, os.PathLike) else "a video") from error
