"""From an image file's bytes to sRGB pixels."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from latentcache.errors import LatentCacheError
from latentcache.sources.colour import to_srgb
from latentcache.sources.headers import Size, damage, open_image, turned
from latentcache.sources.options import Colour

# A JPEG is decoded at 1/2, 1/4 or 1/8 of its size only while that leaves this much more than is needed.
DRAFT_MARGIN = 1.5


@dataclass(frozen=True, slots=True)
class Picture:
    """A decoded image. Its pixels lie as the file stores them: turning them upright is cheaper after resizing."""

    pixels: np.ndarray  # uint8 (H, W, 4) with an unused fourth channel, or (H, W, 1) for grey
    alpha: np.ndarray | None  # uint8 (H, W)
    extent: tuple[float, float]  # the width and height that the image covers; a draft's last pixels reach past it
    orientation: int  # as in EXIF
    size: Size  # upright, and as large as the file says


def decode(
    data: bytes,
    *,
    at_least: Size | None = None,
    background: Colour = (255, 255, 255),
    max_pixels: int | None = None,
    alpha: bool = False,
) -> Picture:
    """Decode the first frame to sRGB, laid over the background.

    `at_least` is the largest upright size that it will be resized to, and `alpha` keeps the alpha channel too.
    """
    image, kind, orientation = open_image(io.BytesIO(data), max_pixels)
    size = turned(image.size, orientation)
    try:
        extent = _draft(image, turned(at_least, orientation)) if at_least and kind == "JPEG" else None
        pixels = _load(image, kind)
        colours, opacity = to_srgb(image, image.info.get("icc_profile"))
    except LatentCacheError:
        raise
    except MemoryError as error:
        raise LatentCacheError(
            f"Out of memory decoding a {size[0]}×{size[1]} image. Lower --max-pixels to skip such images."
        ) from error
    except Exception as error:
        raise damage(kind, error) from error
    if opacity is not None and opacity.getextrema() != (255, 255):
        flat = Image.new("RGB", colours.size, tuple(background))
        flat.paste(colours, mask=opacity)
        colours = flat
    if pixels is None or colours is not image:
        pixels = _copy_pixels(colours)
    kept = np.asarray(opacity) if alpha and opacity is not None else None
    return Picture(pixels, kept, extent or colours.size, orientation, size)


def _draft(image: Image.Image, needed: Size) -> tuple[float, float] | None:
    width, height = (max(1, int(np.ceil(side * DRAFT_MARGIN))) for side in needed)
    if 2 * width > image.width or 2 * height > image.height:
        return None
    drafted = image.draft(None, (width, height))
    return drafted[1][2:] if drafted else None


def _load(image: ImageFile.ImageFile, kind: str) -> np.ndarray | None:
    """Decode, straight into an array if the format allows: copying out of Pillow is slow and holds the GIL."""
    if image.mode != "RGB" or kind not in ("JPEG", "PNG") or "transparency" in image.info:
        image.load()
        return None
    pixels = np.zeros((image.height, image.width, 4), np.uint8)
    image.im = target = _view(pixels, "RGB")
    image.load()
    return pixels if image.im is target else None


def _copy_pixels(image: Image.Image) -> np.ndarray:
    pixels = np.empty((image.height, image.width, 4 if image.mode == "RGB" else 1), np.uint8)
    _view(pixels, image.mode).paste(image.im, (0, 0, *image.size))
    return pixels


def _view(pixels: np.ndarray, mode: str) -> "Image.core.ImagingCore":
    """Pillow's storage for an image, in the array's memory. `Image.frombuffer` does this too, but read-only."""
    return Image.core.map_buffer(pixels, pixels.shape[1::-1], "raw", 0, (mode, 0, 1))
