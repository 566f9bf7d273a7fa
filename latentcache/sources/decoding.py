"""From an image file's bytes to sRGB pixels."""

import io
import math
import threading
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from latentcache.errors import LatentCacheError
from latentcache.sources.colour import to_srgb
from latentcache.sources.headers import Header, Size, damage, find_orientation, opener, read_header, turned
from latentcache.sources.options import Colour

# A JPEG can be decoded at 1/8, 1/4 or 1/2 of its size for less work. No fixed margin over the needed size makes that
# safe: at 1.5 times, smooth photographs stay within 55 dB of a full decode and busy ones fall to 38. The squared
# error follows the draft's own detail over the cube of the margin, so a draft is judged once it is decoded.
# For each divisor: the margin from which a draft is worth trying, and the most that this quotient may be.
# On test photographs, the first to come near 45 dB had quotients of 137, 138 and 188.
_DRAFTS = {8: (2.5, 120), 4: (2.0, 120), 2: (1.5, 175)}


@dataclass(frozen=True, slots=True)
class Picture:
    """A decoded image. Its pixels lie as the file stores them: turning them upright is cheaper after resizing."""

    pixels: np.ndarray  # uint8 (H, W, 4) with an unused fourth channel, or (H, W, 1) for grey
    alpha: np.ndarray | None  # uint8 (H, W)
    extent: tuple[float, float]  # the width and height that the image covers; a draft's last pixels reach past it
    orientation: int  # as in EXIF
    size: Size  # upright, and as large as the file says


class _RefusingTruncation:
    """Training code often tells Pillow to fill a truncated image with grey. Suspend that while any thread decodes."""

    def __init__(self) -> None:
        self._lock, self._threads, self._was_set = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._threads += 1
            self._was_set |= bool(ImageFile.LOAD_TRUNCATED_IMAGES)
            ImageFile.LOAD_TRUNCATED_IMAGES = False

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if self._was_set and not self._threads:
                ImageFile.LOAD_TRUNCATED_IMAGES, self._was_set = True, False


_refusing_truncation = _RefusingTruncation()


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
    header = read_header(file := io.BytesIO(data), max_pixels)
    if header.kind == "JPEG" and data.endswith(bytes(16)) and data.find(b"\xff\xd9", file.tell()) < 0:
        # A download that set its space aside and stopped. The zeros would decode without complaint.
        raise damage("JPEG", EOFError("truncated"))
    try:
        if at_least and header.kind == "JPEG" and header.image and header.image.mode != "CMYK":  # inks average badly
            margin = min(side / max(needed, 1) for side, needed in zip(header.size, at_least, strict=True))
            for divisor, (least_margin, most_detail) in _DRAFTS.items():
                if margin / divisor >= least_margin:
                    picture = _decode(header, data, background, alpha, divisor)
                    if _detail(picture.pixels) <= most_detail * (margin / divisor) ** 3:
                        return picture
                    header = read_header(io.BytesIO(data), max_pixels)
        return _decode(header, data, background, alpha)
    except LatentCacheError:
        raise
    except MemoryError as error:
        raise LatentCacheError(
            f"Out of memory decoding a {header.size[0]}×{header.size[1]} image. Lower --max-pixels to skip such images."
        ) from error
    except Exception as error:
        raise damage(header.kind, error) from error


def _decode(header: Header, data: bytes, background: Colour, keep_alpha: bool, divisor: int = 1) -> Picture:
    image, orientation = (header.image, header.orientation) if header.image else _open_jxl(data)
    draft = image.draft(None, (image.width // divisor, image.height // divisor)) if divisor > 1 else None
    with _refusing_truncation:
        pixels = _load(image, header.kind)
    if not draft and turned(image.size, orientation) != header.size:
        raise ValueError("the header gives another size")
    colours, opacity = to_srgb(image, image.info.get("icc_profile"))
    if opacity is not None and opacity.getextrema() != (255, 255):
        flat = Image.new("RGB", colours.size, tuple(background))
        flat.paste(colours, mask=opacity)
        colours = flat
    if pixels is None or colours is not image:
        pixels = _copy_pixels(colours)
    alpha = np.asarray(opacity) if keep_alpha and opacity is not None else None
    return Picture(pixels, alpha, draft[1][2:] if draft else image.size, orientation, header.size)


def _open_jxl(data: bytes) -> tuple[ImageFile.ImageFile, int]:
    """The decoder turns the pixels upright, unless they are those of a JPEG that was repacked."""
    file = io.BytesIO(data)
    image = opener("JPEG XL")(file)
    return image, find_orientation(image, "JPEG", file) if getattr(image, "jpeg", False) else 1


def _detail(pixels: np.ndarray) -> float:
    """The mean square of the Laplacian, over a sample of rows that is out of step with JPEG's blocks."""
    if min(pixels.shape[:2]) < 16:
        return math.inf
    step, channels = len(pixels) // 64 | 1, pixels.shape[2]
    rows = pixels.reshape(len(pixels), -1)
    middle = rows[1:-1:step].astype(np.int16)
    laplacian = (4 * middle - rows[:-2:step] - rows[2::step])[:, channels:-channels]
    laplacian -= middle[:, 2 * channels :] + middle[:, : -2 * channels]
    values = laplacian.astype(np.float32).ravel()
    return float(np.einsum("i,i", values, values)) / len(values) * channels / min(channels, 3)


def _load(image: ImageFile.ImageFile, kind: str) -> np.ndarray | None:
    """Decode, straight into an array if the format allows: copying out of Pillow is slow and holds the GIL."""
    if image.mode != "RGB" or kind not in ("JPEG", "PNG") or "transparency" in image.info:
        image.load()
        return None
    allocate = np.empty if kind == "JPEG" else np.zeros  # a PNG's stream may end before its last row
    pixels = allocate((image.height, image.width, 4), np.uint8)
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
