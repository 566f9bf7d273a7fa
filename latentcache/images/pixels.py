"""Arrays that Pillow can read and write in place. Copying out of Pillow is slow, and holds the GIL."""

import numpy as np
from PIL import Image

_NO_IMAGE = Image.Image()


def blank(size: tuple[int, int], mode: str) -> np.ndarray:
    """Room for an image as Pillow lays it out: uint8 (H, W, 1) for grey, and otherwise (H, W, 4)."""
    return np.empty((size[1], size[0], 1 if mode == "L" else 4), np.uint8)


def as_image(pixels: np.ndarray, mode: str | None = None) -> Image.Image:
    """An image in the array's own memory. `Image.frombuffer` does this too, but read-only."""
    return _NO_IMAGE._new(as_storage(pixels, mode))


def as_storage(pixels: np.ndarray, mode: str | None = None) -> "Image.core.ImagingCore":
    """The part of such an image that native code works on."""
    height, width, channels = pixels.shape
    return Image.core.map_buffer(pixels, (width, height), "raw", 0, (mode or ("L" if channels == 1 else "RGB"), 0, 1))


def as_pixels(image: Image.Image) -> np.ndarray:
    """A copy of an image in mode RGB or L."""
    pixels = blank(image.size, image.mode)
    as_storage(pixels).paste(image.im, (0, 0, *image.size))
    return pixels
