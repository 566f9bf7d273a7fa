"""Arrays that Pillow can read and write in place. Copying out of Pillow is slow, and holds the GIL."""

import numpy as np
from PIL import Image


def blank(width: int, height: int, mode: str) -> np.ndarray:
    """Allocate an image as Pillow lays it out: uint8 (H, W, 1) for grey, and otherwise (H, W, 4)."""
    return np.empty((height, width, 1 if mode == "L" else 4), np.uint8)


def as_image(pixels: np.ndarray, mode: str | None = None) -> Image.Image:
    """Return a read-only image in the array's own memory. RGB comes as RGBX, Pillow's name for four bytes a pixel."""
    height, width, channels = pixels.shape
    layout = "L" if channels == 1 else "CMYK" if mode == "CMYK" else "RGBX"
    return Image.frombuffer(layout, (width, height), pixels)


def as_storage(pixels: np.ndarray, mode: str | None = None) -> "Image.core.ImagingCore":
    """Wrap the array so that Pillow's native code can read and write it.

    This is the private call inside `Image.frombuffer`. That one is read-only, has no RGB, and holds the GIL several
    times as long, and each image comes here up to four times.
    """
    height, width, channels = pixels.shape
    return Image.core.map_buffer(pixels, (width, height), "raw", 0, (mode or ("L" if channels == 1 else "RGB"), 0, 1))


def as_pixels(image: Image.Image) -> np.ndarray:
    """Copy an image in mode RGB or L into an array."""
    pixels = blank(*image.size, image.mode)
    as_storage(pixels).paste(image.im, (0, 0, *image.size))
    return pixels
