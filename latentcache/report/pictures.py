"""Small pictures of samples: the source with its lost area shaded, what its latent decodes to, and a clip's frames."""

import io
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, log10
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw

from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.media.images import Window, decode
from latentcache.media.images.headers import OWN_MARK
from latentcache.media.images.resizing import scaled, upright_crop
from latentcache.options import Options
from latentcache.report.data.dataset import Dataset, ShownSample
from latentcache.sizes import Size
from latentcache.storage.inputs import File, content

FRAME_BOX = Size(208, 160)
_STRIP_FRAMES = 5
_GAP = 4  # between a frame and what it decodes to
_LONGEST_MILLISECONDS = 60_000  # of one frame

_ABSENT = (176, 182, 192)
_SHADE = (150, 20, 10, 150)


class Reel(NamedTuple):
    """A sample's pictures. A still has only the middle one."""

    middle: Image.Image  # at full size
    frames: Sequence[bytes] = ()  # small JPEGs, since hundreds of clips may be held
    references: Sequence[Image.Image] = ()

    @classmethod
    def of(cls, middle: Image.Image, frames: Iterable[Image.Image]) -> Self:
        return cls(middle, [_small_jpeg(frame) for frame in frames])


@dataclass(frozen=True)
class Filmstrip:
    """A clip's frames as they were taken, and under them as they decode. Either row may be missing."""

    rows: Sequence[Sequence[bytes]]
    fps: float
    start: int
    video_seconds: float | None  # the length of the whole video, if that was found

    def __len__(self) -> int:
        return min(map(len, self.rows))

    def picture(self, number: int) -> Image.Image:
        """Return one frame, with what it decodes to beneath it."""
        frames = [Image.open(io.BytesIO(row[number])) for row in self.rows]
        width, height = frames[0].size
        column = Image.new("RGB", (width, len(frames) * (height + _GAP) - _GAP), "grey")
        for row, frame in enumerate(frames):
            column.paste(frame.resize((width, height)), (0, row * (height + _GAP)))
        return column

    def stills(self) -> list[tuple[float, Image.Image]]:
        """Return a few frames from the first to the last, each with its time in the video."""
        numbers = sorted({round(step * (len(self) - 1) / (_STRIP_FRAMES - 1)) for step in range(_STRIP_FRAMES)})
        return [((self.start + number) / self.fps, self.picture(number)) for number in numbers]

    @property
    def seconds(self) -> float:
        return len(self) / self.fps

    @property
    def shares(self) -> tuple[float, float] | None:
        """The shares of its video that come before the clip, and that the clip takes."""
        if not self.video_seconds:
            return None
        begins = min(self.start / self.fps / self.video_seconds, 1)
        return begins, min(self.seconds / self.video_seconds, 1 - begins)

    def moving(self, most_bytes: int) -> bytes:
        """Return an animated WebP at the true speed. Frames are left out until it fits."""
        step = 1
        while True:
            data = animated([self.picture(number) for number in range(0, len(self), step)], self.fps / step)
            if len(data) <= most_bytes or step >= len(self):
                return data
            step = math.ceil(step * len(data) / most_bytes)


def animated(frames: Sequence[Image.Image], fps: float) -> bytes:
    """Return the frames as an animated WebP, with the mark that keeps it out of any dataset."""
    interval = min(1000 / fps, _LONGEST_MILLISECONDS)
    durations = [round((number + 1) * interval) - round(number * interval) for number in range(len(frames))]
    file = io.BytesIO()
    options = {"quality": 60, "method": 2, "xmp": OWN_MARK.encode()}
    frames[0].save(file, "WEBP", save_all=True, append_images=frames[1:], duration=durations, **options)
    return file.getvalue()


def _small_jpeg(frame: Image.Image) -> bytes:
    file = io.BytesIO()
    frame.resize(_frame_size(Size(*frame.size)), Image.Resampling.LANCZOS, reducing_gap=2).save(
        file, "JPEG", quality=92
    )
    return file.getvalue()


def _frame_size(bucket: Size) -> Size:
    return _fit_within(bucket, FRAME_BOX)


def _fit_within(size: Size, box: Size) -> Size:
    scale = min(box.width / size.width, box.height / size.height)
    return Size(max(round(size.width * scale), 1), max(round(size.height * scale), 1))


@dataclass(frozen=True)
class Tile:
    """All the pictures that a page or a sheet shows of one sample."""

    sample: ShownSample
    whole: Image.Image  # the source with its lost area shaded; a grey shape if the source is gone
    found: bool  # the source
    seen: Image.Image | None = None  # the crop that was encoded
    decoded: Image.Image | None = None
    psnr: float | None = None
    filmstrip: Filmstrip | None = None  # of a clip, whose other pictures are of its middle frame
    references: Sequence[Image.Image] = ()  # as they decode, or else as they would be encoded


def make_tiles(dataset: Dataset, rows: Iterable[int], box: Size, decoded: dict[int, Reel]) -> dict[int, Tile]:
    """Return a tile for each row, from one pass over the source."""
    return {
        row: make_tile(sample, file, dataset.options, box, decoded.get(row))
        for row, sample, file in dataset.load(sorted(set(rows)))
    }


def make_tile(sample: ShownSample, file: File | None, options: Options, box: Size, decoded: Reel | None) -> Tile:
    """Return a tile that fits in `box`. `file` is the source, which `decoded` is compared with at full size."""
    whole_size = _fit_within(sample.resized, box)
    size, source, video_seconds = sample.resized if decoded else whole_size, None, None
    with suppress(BadInputError):
        if file is not None and sample.fps:
            video_seconds = video.probe(file, options.max_pixels, sample.fps).duration
            source = _read_clip(file, sample, size, options)
        elif file is not None:
            source = _read_still(file, size, options)
    tile = _compared(sample, whole_size, source.middle if source else None, decoded.middle if decoded else None)
    tile = replace(tile, references=_reference_pictures(sample, options, box, decoded))
    rows = [reel.frames for reel in (source, decoded) if reel and reel.frames]
    return replace(tile, filmstrip=Filmstrip(rows, sample.fps, sample.start, video_seconds)) if rows else tile


def _reference_pictures(sample: ShownSample, options: Options, box: Size, decoded: Reel | None) -> list[Image.Image]:
    """Return a sample's references, each in the box. A grey shape stands for one that cannot be shown."""
    pictures = []
    for number, reference in enumerate(sample.references):
        size = _fit_within(reference.size, box)
        picture = decoded.references[number] if decoded else Image.new("RGB", size, _ABSENT)
        if number < len(sample.reference_files):
            with suppress(BadInputError):
                (left, top), (width, height) = reference.crop(0).corner, reference.size
                whole = _read_still(sample.reference_files[number], reference.resized, options).middle
                picture = whole.crop((left, top, left + width, top + height))
        pictures.append(_shrink(picture, size))
    return pictures


def _compared(sample: ShownSample, whole_size: Size, source: Image.Image | None, decoded: Image.Image | None) -> Tile:
    whole = _shade(_shrink(source, whole_size) if source else Image.new("RGB", whole_size, _ABSENT), sample)
    if not decoded:
        return Tile(sample, whole, found=source is not None)
    crop_size = _fit_within(sample.bucket, whole_size)
    if not source:
        return Tile(sample, whole, found=False, decoded=_shrink(decoded, crop_size))
    seen = source.crop(sample.box)
    return Tile(sample, whole, True, _shrink(seen, crop_size), _shrink(decoded, crop_size), _psnr(seen, decoded))


def _shrink(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _read_still(file: File, size: Size, options: Options) -> Reel:
    picture = decode(content(file), at_least=size, background=options.background, max_pixels=options.max_pixels)
    pixels = upright_crop(scaled(picture, size), picture.orientation, Window())  # `resize` would import torch
    return Reel(Image.fromarray(pixels[..., :3]))


def _read_clip(file: File, sample: ShownSample, size: Size, options: Options) -> Reel:
    """Read a clip's middle frame whole, and every frame's crop in small."""
    scale = np.divide(_frame_size(sample.bucket), sample.bucket)
    (left, top), (width, height) = (np.array(sample.crop) * scale).astype(int).tolist(), _frame_size(sample.bucket)
    small = Size(*np.maximum(np.rint(scale * sample.resized), (left + width, top + height)).astype(int).tolist())
    clips = [video.Clip(sample.start + sample.frames // 2, 1, size)]
    if sample.frames > 1:
        crop = Window(slice(top, top + height), slice(left, left + width))
        clips.append(video.Clip(sample.start, sample.frames, small, [crop]))
    read = video.read_clips(file, clips, sample.fps, options.background, options.max_pixels)
    frames = {index: [Image.fromarray(frame.numpy()) for frame in pixels] for index, [pixels] in read}
    return Reel.of(frames[0][0], frames.get(1, ()))


def _shade(image: Image.Image, sample: ShownSample) -> Image.Image:
    x_scale, y_scale = image.width / sample.resized.width, image.height / sample.resized.height
    left, top, right, bottom = np.rint(np.multiply(sample.box, [x_scale, y_scale, x_scale, y_scale])).tolist()
    overlay = Image.new("RGBA", image.size, _SHADE)
    draw = ImageDraw.Draw(overlay)
    # The white edge is just outside what is kept, and shows the cut on a picture that is red itself.
    draw.rectangle((left - 1, top - 1, right, bottom), fill=(0, 0, 0, 0), outline=(255, 255, 255, 255))
    image.paste(overlay, mask=overlay)
    return image


def _psnr(a: Image.Image, b: Image.Image) -> float:
    error = np.mean(np.square(np.asarray(a, np.float32) - np.asarray(b, np.float32)))
    return 10 * log10(255**2 / error) if error else inf
