"""From an image file's bytes to sRGB pixels, and the memory that this takes."""

import io
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media.images import jpeg
from latentcache.media.images.colour import Colour, laid_over, to_srgb, transform_to_srgb
from latentcache.media.images.headers import Header, damage, find_orientation, opener, read_header, turned
from latentcache.media.images.pixels import as_image, as_pixels, as_storage, blank
from latentcache.sizes import Size
from latentcache.storage.inputs import File, open_content

# A JPEG can be decoded at 1/8, 1/4 or 1/2 of its size for less work. No fixed margin over the needed size makes that
# safe: at 1.5 times, smooth photographs stay within 55 dB of a full decode and busy ones fall to 38. The squared
# error follows the draft's own detail over the cube of the margin, so a draft is judged once it is decoded.
# For each divisor: the margin from which a draft is worth trying, and the most that this quotient may be.
# On test photographs, the first to come near 45 dB had quotients of 137, 138 and 188.
_DRAFTS = {8: (2.5, 120), 4: (2.0, 120), 2: (1.5, 175)}
_MARKS = (0x5B, 0xA4)  # any two values that differ in every mode
_WHITE = (255, 255, 255)
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}

T = TypeVar("T")
Parameters = TypeVarTuple("Parameters")
_Point = tuple[int, int]  # as Pillow takes it

# Bytes for each pixel, until it is resized. Other modes, transparency and profiles go through several copies.
_DIRECT_BYTES, _CONVERTED_BYTES, _MAPPED_BYTES = 6, 20, 36
_NEEDING_CONVERSION = ("icc_profile", "transparency")


class Picture(NamedTuple):
    """A decoded image. Its pixels are as the file stores them: turning them upright is cheaper after resizing."""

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


refusing_truncation = _RefusingTruncation()


def decode(data: bytes, **options: Any) -> Picture:
    """Decode the first frame to sRGB, laid over the background. The options are those of `Decoding`."""
    return Decoding(data, **options).run()


class Decoding:
    """A file whose header has been read, and all else done that needs no pixels. It can be run once."""

    def __init__(
        self,
        data: bytes,
        *,
        at_least: Size | None = None,
        background: Colour = _WHITE,
        max_pixels: int | None = None,
        alpha: bool = False,
        is_mask: bool = False,
    ) -> None:
        """Take the largest upright size that it will be resized to as `at_least`. `alpha` keeps the alpha channel.

        A mask's levels are weights and not light, so they are not tone-mapped.
        """
        header = read_header(io.BytesIO(data), max_pixels)
        self._header = header._replace(tones=None) if is_mask else header
        self._data, self._background, self._alpha = data, background, alpha
        self._drafts: list[tuple[int, float]] = []  # divisors worth trying, and the most detail that each may show
        if isinstance(header.image, jpeg.Jpeg):
            if at_least and header.image.mode != "CMYK" and not header.image.lossless:  # inks average badly
                least_width, least_height = at_least
                margin = min(header.size.width / max(least_width, 1), header.size.height / max(least_height, 1))
                for divisor, (least_margin, most_detail) in _DRAFTS.items():
                    if margin / divisor >= least_margin:
                        self._drafts.append((divisor, most_detail * (margin / divisor) ** 3))
            self._drafts.append((1, math.inf))
            self._first = self._guarded(jpeg.JpegDecoder, header.image, data, self._drafts[0][0])

    def run(self) -> Picture:
        stored = self._header.image
        if isinstance(stored, jpeg.Jpeg):
            return self._guarded(self._run_jpeg, stored)
        return self._guarded(_decode_other, self._header, self._data, self._background, self._alpha)

    def _run_jpeg(self, stored: jpeg.Jpeg) -> Picture:
        mode = "RGBX" if stored.mode == "RGB" else stored.mode  # as `as_image` gives it
        transform = transform_to_srgb(stored.profile, mode) if stored.profile else None
        for attempt, (divisor, most_detail) in enumerate(self._drafts):
            pixels = (jpeg.JpegDecoder(stored, self._data, divisor) if attempt else self._first).run()
            if self._header.tones:
                pixels = as_pixels(to_srgb(as_image(pixels, mode), None, self._header.tones)[0])
            elif transform is not None:
                pixels = as_pixels(transform.apply(as_image(pixels, mode)))
            elif stored.mode == "CMYK":
                pixels = as_pixels(as_image(pixels, mode).convert("RGB"))
            if divisor == 1 or _detail(pixels) <= most_detail:
                break
        extent = (stored.size.width / divisor, stored.size.height / divisor)
        return Picture(pixels, None, extent, self._header.orientation, self._header.size)

    def _guarded(self, step: Callable[[*Parameters], T], *arguments: *Parameters) -> T:
        try:
            return step(*arguments)
        except LatentCacheError:
            raise
        except MemoryError as error:
            width, height = self._header.size
            raise LatentCacheError(
                f"Out of memory decoding a {width}×{height} image. Lower --max-pixels to skip such images."
            ) from error
        except Exception as error:
            raise damage(self._header.kind, error) from error


def _decode_other(header: Header, data: bytes, background: Colour, keep_alpha: bool) -> Picture:
    opened = header.image
    image, orientation = (opened, header.orientation) if isinstance(opened, ImageFile.ImageFile) else _open_jxl(data)
    if header.kind == "TIFF" and _lacks_strips(image):
        raise EOFError("truncated")
    with refusing_truncation:
        low_bytes = _low_bytes(data) if header.tones and header.kind == "PNG" else None
        pixels = _load_png(image, data) if header.kind == "PNG" else None
        image.load()
    if turned(Size(*image.size), orientation) != header.size:
        raise ValueError("the header gives another size")
    colours, opacity = to_srgb(image, image.info.get("icc_profile"), header.tones, low_bytes)
    colours = laid_over(background, colours, opacity)
    if pixels is None or colours is not image:
        pixels = as_pixels(colours)
    alpha = np.asarray(opacity) if keep_alpha and opacity is not None else None
    return Picture(pixels, alpha, image.size, orientation, header.size)


def _low_bytes(data: bytes) -> Image.Image | None:
    """Decode the second bytes of a PNG's 16-bit colours, by stating another layout."""
    image = opener("PNG")(io.BytesIO(data))
    layout = _LOW_BYTES.get(str(image.tile[0].args))
    if layout is None:
        return None
    image.tile = [image.tile[0]._replace(args=layout)]
    image.load()
    return image.getchannel("G") if layout == "RGBA" else image


def _open_jxl(data: bytes) -> tuple[ImageFile.ImageFile, int]:
    """Return a JPEG XL and the orientation still to apply. Its decoder turns all but a repacked JPEG itself."""
    file = io.BytesIO(data)
    image = opener("JPEG XL")(file)
    return image, find_orientation(image, "JPEG", file) if getattr(image, "jpeg", False) else 1


def _detail(pixels: np.ndarray) -> float:
    """Return the mean square of the Laplacian, over a sample of rows that is out of step with JPEG's blocks."""
    if min(pixels.shape[:2]) < 16:
        return math.inf
    odd_step, channels = len(pixels) // 64 | 1, pixels.shape[2]
    rows = pixels.reshape(len(pixels), -1)
    above, middle, below = rows[:-2:odd_step], rows[1:-1:odd_step].astype(np.int16), rows[2::odd_step]
    left, right = middle[:, : -2 * channels], middle[:, 2 * channels :]
    laplacian = (4 * middle - above - below)[:, channels:-channels]
    laplacian -= left + right
    values = laplacian.astype(np.float32).ravel()
    mean_square = float(np.einsum("i,i", values, values)) / len(values)
    return mean_square * channels / min(channels, 3)  # the unused fourth channel added only zeros


def _lacks_strips(image: ImageFile.ImageFile) -> bool:
    """Return whether an uncompressed TIFF lists too few strips or tiles. Pillow would leave the rest black."""
    is_planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    planes = len(image.getbands()) if is_planar else 1
    boxes = [tile.extents for tile in image.tile if tile.codec_name == "raw" and tile.extents]
    area = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
    return bool(boxes) and area < image.width * image.height * planes


def _load_png(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Decode, and give the array that holds the pixels if they needed no conversion.

    Pillow does not complain when the pixel data ends early. Interlaced or not, the last pixel to be written is one of
    the four in the corner, so these are marked first. One that keeps two different marks is never written.
    """
    if data.endswith(bytes(16)) and b"IEND" not in data:  # a stopped download, whose zeros may well inflate
        raise EOFError("truncated")
    pixels = blank(*image.size, image.mode) if image.mode in ("RGB", "L") else None
    image.im = target = Image.new(image.mode, image.size, None).im if pixels is None else as_storage(pixels)
    if image.tile[0].extents != (0, 0, *image.size):  # an animation's first frame has to fill the picture
        raise EOFError("truncated")
    corner = {(max(0, image.width - across), max(0, image.height - down)) for across in (1, 2) for down in (1, 2)}
    unwritten = _keeping_mark(image, corner, _MARKS[0])
    if unwritten:
        again = opener("PNG")(io.BytesIO(data))
        again.im = Image.new(again.mode, again.size, None).im
        if _keeping_mark(again, unwritten, _MARKS[1]):
            raise EOFError("truncated")
    return pixels if image.im is target else None


def _keeping_mark(image: ImageFile.ImageFile, points: set[_Point], mark: int) -> set[_Point]:
    """Load the image, and give those of the points that still have the value which they were given before."""
    for point in points:
        image.im.putpixel(point, mark)  # `image.putpixel` would load it first
    marked = image.im.getpixel(point)
    image.decodermaxblock = 1 << 24  # fewer returns to Python
    image.load()
    return {point for point in points if image.im.getpixel(point) == marked}


class MemoryBudget:
    """Memory that decoding threads share, in the order of their asking. One that needs more gets all of it."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._first_in_line, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._size)
        with self._first_in_line, self._freed:
            self._freed.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._freed:
                self._free += amount
                self._freed.notify()


def footprint(files: Iterable[File], max_pixels: int | None) -> int:
    """Estimate the most memory that it takes to hold these files and to decode them."""
    needed = 0
    for file in files:
        with suppress(BadInputError):  # decoding will say what is wrong
            with open_content(file) as stream:
                kind, (width, height), _, image, tones = read_header(stream, max_pixels)
                needed += stream.seek(0, os.SEEK_END)
            if isinstance(image, jpeg.Jpeg):
                direct = image.mode != "CMYK" and not (image.profile or image.progressive)
            else:
                plain = (
                    image is not None
                    and image.mode in ("RGB", "L")
                    and image.info.keys().isdisjoint(_NEEDING_CONVERSION)
                )
                direct = kind == "PNG" and plain
            usual_bytes = _DIRECT_BYTES if direct else _CONVERTED_BYTES
            needed += width * height * (_MAPPED_BYTES if tones else usual_bytes)
    return needed
