"""Small pictures of samples: the source with its lost area shaded, and what its latent decodes to."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log10

import numpy as np
from PIL import Image, ImageDraw

from latentcache.errors import BadInputError
from latentcache.images import decode, resize
from latentcache.options import Options
from latentcache.report.data.dataset import Dataset, ShownSample
from latentcache.sizes import Size

_ABSENT = (176, 182, 192)
_SHADE = (150, 20, 10, 150)


@dataclass(frozen=True)
class Tile:
    sample: ShownSample
    whole: Image.Image  # the source with its lost area shaded; a grey shape if the source is gone
    found: bool  # the source
    seen: Image.Image | None = None  # the crop that was encoded
    decoded: Image.Image | None = None
    psnr: float | None = None


def make_tiles(dataset: Dataset, rows: Iterable[int], box: Size, decoded: dict[int, Image.Image]) -> dict[int, Tile]:
    """A tile for each row, from one pass over the source."""
    return {
        row: make_tile(sample, data, dataset.options, box, decoded.get(row))
        for row, sample, data in dataset.load(sorted(set(rows)))
    }


def make_tile(
    sample: ShownSample, data: bytes | None, options: Options, box: Size, decoded: Image.Image | None
) -> Tile:
    """Pictures that fit in `box`. `data` is the source's file, which `decoded` is compared with at full size."""
    whole_size = _within(sample.resized, box)
    source = _read(data, sample.resized if decoded else whole_size, options) if data else None
    whole = _shade(_shrink(source, whole_size) if source else Image.new("RGB", whole_size, _ABSENT), sample)
    if not decoded:
        return Tile(sample, whole, found=source is not None)
    crop_size = _within(sample.bucket, whole_size)
    if not source:
        return Tile(sample, whole, found=False, decoded=_shrink(decoded, crop_size))
    seen = source.crop(sample.box)
    return Tile(sample, whole, True, _shrink(seen, crop_size), _shrink(decoded, crop_size), _psnr(seen, decoded))


def _shrink(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _read(data: bytes, size: Size, options: Options) -> Image.Image | None:
    try:
        picture = decode(data, at_least=size, background=options.background, max_pixels=options.max_pixels)
    except BadInputError:
        return None
    return Image.fromarray(resize(picture, size).contiguous().numpy())


def _within(size: Size, box: Size) -> Size:
    scale = min(box.width / size.width, box.height / size.height)
    return Size(max(round(size.width * scale), 1), max(round(size.height * scale), 1))


def _shade(image: Image.Image, sample: ShownSample) -> Image.Image:
    x_scale, y_scale = image.width / sample.resized.width, image.height / sample.resized.height
    left, top, right, bottom = np.rint(np.multiply(sample.box, [x_scale, y_scale, x_scale, y_scale])).tolist()
    veil = Image.new("RGBA", image.size, _SHADE)
    draw = ImageDraw.Draw(veil)
    # The white edge lies just outside what is kept, and shows the cut on a picture that is red itself.
    draw.rectangle((left - 1, top - 1, right, bottom), fill=(0, 0, 0, 0), outline=(255, 255, 255, 255))
    image.paste(veil, mask=veil)
    return image


def _psnr(a: Image.Image, b: Image.Image) -> float:
    error = np.mean(np.square(np.asarray(a, np.float32) - np.asarray(b, np.float32)))
    return 10 * log10(255**2 / error) if error else inf
