"""Lanczos resizing on the CPU, and cutting upright crops from the result."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from latentcache.media.images.decoding import Picture
from latentcache.media.images.headers import turned
from latentcache.media.images.pixels import as_image, as_pixels, as_storage
from latentcache.sizes import Size

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

# For each EXIF orientation, the axes to reverse. From 5 on, rows and columns then change places.
FLIPS = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
_EVERY_CHANNEL = np.uint32(0x01010101)
_Pass = tuple["rust_lib.PilImageWrapper", "rust_lib.PilImageWrapper", "rust_lib.RustResizeOptions"]  # from, to, how

HAS_SIMD = find_spec("cykooz_resizer") is not None  # it has no wheel for Linux or Windows on Arm
if HAS_SIMD:
    import cykooz_resizer as simd
    from cykooz_resizer import rust_lib


class Window(NamedTuple):
    """A part of an upright image, and whether it is then mirrored."""

    rows: slice = slice(None)
    columns: slice = slice(None)
    flipped: bool = False


class Cutting(NamedTuple):
    """Windows to take from the upright picture, once it has this size."""

    picture: Picture
    size: Size
    windows: Sequence[Window]


class _Loaded:
    """As much of a Pillow image as the library asks for."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._storage = as_storage(pixels)
        self.mode, self.size = self._storage.mode, self._storage.size

    def load(self) -> None:
        pass

    def getim(self) -> object:
        return self._storage.ptr


def resize(picture: Picture, size: Size) -> torch.Tensor:
    """Return the upright picture at this size, as uint8 (H, W, 3)."""
    return cut([Cutting(picture, size, [Window()])])[0][0]


def cut(cuttings: Sequence[Cutting]) -> list[list[torch.Tensor]]:
    """Return the windows of each picture, as uint8 (H, W, 3).

    Each is a view of rows with four bytes to a pixel, whatever the file was: only those copy at the speed of memory.
    """
    import torch

    passes: list[_Pass] = []
    resized = [_lanczos(picture, turned(size, picture.orientation), passes) for picture, size, _ in cuttings]
    _run(passes)
    return [
        [torch.from_numpy(upright_crop(pixels, picture.orientation, window))[..., :3] for window in windows]
        for pixels, (picture, _, windows) in zip(resized, cuttings, strict=True)
    ]


def scaled(picture: Picture, size: Size) -> np.ndarray:
    """Return the pixels, not yet turned, of the picture at this upright size."""
    passes: list[_Pass] = []
    pixels = _lanczos(picture, turned(size, picture.orientation), passes)
    _run(passes)
    return pixels


def resize_mask(picture: Picture, size: Size, from_alpha: bool) -> np.ndarray:
    """Return the picture's alpha or its grey level, upright at this size, as uint8 (H, W)."""
    if not from_alpha:
        plane = as_image(picture.pixels).convert("L")
    elif picture.alpha is not None:
        plane = Image.fromarray(picture.alpha)
    else:
        return np.full(size[::-1], 255, np.uint8)
    # Lanczos would ring, and leak weight into what is masked out.
    plane = plane.resize(turned(size, picture.orientation), Image.Resampling.BILINEAR, (0, 0, *picture.extent))
    return _upright(np.asarray(plane), picture.orientation).copy()


def _upright(plane: np.ndarray, orientation: int) -> np.ndarray:
    plane = plane if orientation == 1 else np.flip(plane, FLIPS[orientation])
    return plane.T if orientation >= 5 else plane


def upright_crop(pixels: np.ndarray, orientation: int, window: Window) -> np.ndarray:
    """Return the window as (H, W, 4). Any turning moves whole pixels, as 32-bit numbers."""
    is_grey = pixels.shape[2] == 1
    if orientation == 1 and not (is_grey or window.flipped):
        return pixels[window.rows, window.columns]
    one_number_a_pixel = (pixels if is_grey else pixels.view(np.uint32))[:, :, 0]
    plane = _upright(one_number_a_pixel, orientation)
    plane = plane[window.rows, window.columns][:, :: -1 if window.flipped else 1]
    words = np.multiply(plane, _EVERY_CHANNEL, order="C", dtype=np.uint32) if is_grey else plane.copy()
    return words[:, :, None].view(np.uint8)


def _lanczos(picture: Picture, size: Size, passes: list[_Pass]) -> np.ndarray:
    """Add a picture's passes to `passes`, and return the array that holds it once they have been run.

    They go beneath `Resizer.resize_pil`, whose handling of modes takes longer than a small resize.
    """
    pixels, (across, down) = picture.pixels, picture.extent
    if picture.extent == size:
        return pixels
    if not HAS_SIMD:
        _warn_of_pillow()
        image = as_image(pixels)
        image = image if image.mode == "L" else image.convert("RGB")  # a copy costs less than resizing the unused byte
        return as_pixels(image.resize(size, Image.Resampling.LANCZOS, (0, 0, across, down)))
    source, (rows, _, channels) = rust_lib.PilImageWrapper(_Loaded(pixels)), pixels.shape
    # Rows first, as in Pillow. Left to itself the library begins with the columns, and as each pass clips its
    # overshoot, text and line art would then be only 32 dB from Pillow's.
    width, height = size
    for extent, new_rows in ((across, rows), rows), ((width, down), height):
        if extent != (width, new_rows):
            pixels = np.empty((new_rows, width, channels), np.uint8)
            target = rust_lib.PilImageWrapper(_Loaded(pixels))
            passes.append((source, target, _options().set_crop_box(0, 0, *extent)))
            source = target
    return pixels


def _run(passes: list[_Pass]) -> None:
    if passes:
        run = rust_lib.RustResizer().resize_pil
        for arguments in passes:
            run(*arguments)


@cache
def _options() -> rust_lib.RustResizeOptions:
    """Return the library's settings. Given no thread pool, it works on the calling thread."""
    return simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.lanczos3), use_alpha=False).rust_options


@cache
def _warn_of_pillow() -> None:
    log.warning(
        "Images are resized by Pillow, six times slower than need be. "
        "Run `pip install cykooz-resizer`, which on this kind of machine may need Rust."
    )
