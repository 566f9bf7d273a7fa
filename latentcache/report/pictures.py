"""Small pictures of samples: the source with its lost area shaded, and what its latent decodes to."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log10

import numpy as np
from PIL import Image, ImageDraw

from latentcache.errors import BadInputError
from latentcache.images import decode, resize
from latentcache.report.data.dataset import Dataset, ShownSample
from latentcache.sizes import Size

_ABSENT = (176, 182, 192)
_SHADE = (150, 20, 10, 150)


@dataclass(frozen=True)
class Tile:
    entry: ShownSample
    whole: Image.Image  # the source with its lost area shaded; a grey shape if the source is gone
    found: bool
    seen: Image.Image | None = None  # the crop that was encoded
    decoded: Image.Image | None = None
    psnr: float | None = None


def make_tiles(
    dataset: Dataset, rows: Iterable[int], box: Size, decoded: dict[int, Image.Image] | None = None
) -> dict[int, Tile]:
    """Pictures that fit in `box`, from one pass over the source. Rows in `decoded` are compared with their source."""
    return {
        row: _tile(dataset, entry, data, box, (decoded or {}).get(row))
        for row, entry, data in dataset.load(sorted(set(rows)))
    }


def _tile(dataset: Dataset, entry: ShownSample, data: bytes | None, box: Size, decoded: Image.Image | None) -> Tile:
    small = _within(entry.resized, box)
    pixels = _read(dataset, data, entry.resized if decoded else small) if data else None
    whole = _shade(shrink(pixels, small) if pixels else Image.new("RGB", small, _ABSENT), entry)
    if not decoded:
        return Tile(entry, whole, pixels is not None)
    shown = _within(entry.bucket, small)
    if not pixels:
        return Tile(entry, whole, False, decoded=shrink(decoded, shown))
    (left, top), (width, height) = entry.crop, entry.bucket
    seen = pixels.crop((left, top, left + width, top + height))
    return Tile(entry, whole, True, shrink(seen, shown), shrink(decoded, shown), _psnr(seen, decoded))


def shrink(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _read(dataset: Dataset, data: bytes, size: Size) -> Image.Image | None:
    try:
        picture = decode(
            data, at_least=size, background=dataset.options.background, max_pixels=dataset.options.max_pixels
        )
    except BadInputError:
        return None
    return Image.fromarray(resize(picture, size).contiguous().numpy())


def _within(size: Size, box: Size) -> Size:
    scale = min(box[0] / size[0], box[1] / size[1])
    return Size(max(round(size[0] * scale), 1), max(round(size[1] * scale), 1))


def _shade(image: Image.Image, entry: ShownSample) -> Image.Image:
    scale = np.divide(image.size, entry.resized)
    left, top = np.rint(scale * entry.crop).tolist()
    right, bottom = np.rint(scale * np.add(entry.crop, entry.bucket)).tolist()
    veil = Image.new("RGBA", image.size, _SHADE)
    draw = ImageDraw.Draw(veil)
    # The white edge lies just outside what is kept, and shows the cut on a picture that is red itself.
    draw.rectangle((left - 1, top - 1, right, bottom), fill=(0, 0, 0, 0), outline=(255, 255, 255, 255))
    image.paste(veil, mask=veil)
    return image


def _psnr(a: Image.Image, b: Image.Image) -> float:
    error = np.mean(np.square(np.asarray(a, np.float32) - np.asarray(b, np.float32)))
    return 10 * log10(255**2 / error) if error else inf
