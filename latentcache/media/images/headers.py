"""Recognising an image by its content, and reading its size and orientation without decoding it."""

import errno
import io
import struct
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, install_hint
from latentcache.media.images import jpeg
from latentcache.media.images.tones import Tones, find_tones
from latentcache.sizes import Size
from latentcache.storage.inputs import File, failure, open_content

# Pillow's plug-ins are called by name: several others run programs or parse formats that no dataset holds.
_OPENERS = {
    "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "TIFF": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "PNM": ("PIL.PpmImagePlugin", "PpmImageFile"),
    "HEIC": ("pillow_heif", "HeifImageFile"),
    "JPEG XL": ("pillow_jxl.JpegXLImagePlugin", "JXLImageFile"),
}
_SIGNATURES = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG\r\n\x1a\n",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "BMP": (b"BM",),
    "GIF": (b"GIF87a", b"GIF89a"),
    "PNM": (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"),
    "JPEG XL": (b"\xff\x0a", b"\0\0\0\x0cJXL "),
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

OWN_MARK = "Drawn by latentcache"  # in each page and contact sheet that this package writes
SHEET_COLOUR = (246, 245, 241)  # of a contact sheet's margins

# Valid pictures carry editing histories and workflows that pass Pillow's 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 * limits.MIB)

_JXL_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


class Header(NamedTuple):
    kind: str
    size: Size  # upright
    orientation: int  # as in EXIF, and still to be applied
    image: ImageFile.ImageFile | jpeg.Jpeg | None  # with no pixels read yet; None if it cannot be opened without them
    tones: Tones | None  # if the pixels are to be mapped

    @property
    def revision(self) -> int:
        """Number the last change to decoding that gave this file other pixels. It is a part of its tensors' ids."""
        return 1 if self.tones else 0

    @property
    def is_own_sheet(self) -> bool:
        """Tell whether `preview` or the demo wrote this picture."""
        info: dict[Any, Any] = self.image.info if self.image else {}
        return info.get("Software") == OWN_MARK or info.get("xmp") == OWN_MARK.encode()


def probe(data: File, max_pixels: int | None = None) -> Size:
    """Return an image's upright size, from its header alone."""
    return header_of(data, max_pixels).size


def header_of(data: File, max_pixels: int | None) -> Header:
    with open_content(data) as file:
        return read_header(file, max_pixels)


def read_header(file: IO[bytes], max_pixels: int | None) -> Header:
    kind = "image"
    try:
        kind = _identify(file.read(256))
        file.seek(0)
        image: ImageFile.ImageFile | jpeg.Jpeg | None
        if kind == "JPEG":
            image = jpeg.read_header(file)
            size, orientation = image.size, 1 if image.is_surely_upright else _stated_orientation(image.info)
            tones = find_tones(kind, file, image.mode, image.profile, {}) if image.profile else None
        elif kind == "JPEG XL":
            opener(kind)  # a missing plug-in is reported by the scan
            image, (size, orientation) = None, _read_jxl_header(file)
            tones = None  # its decoder makes a profile that maps them
        else:
            image = opener(kind)(file)
            size, orientation = Size(*image.size), find_orientation(image, kind, file)
            tones = find_tones(kind, file, image.mode, image.info.get("icc_profile"), image.info)
        check_size(size, limits.PIXELS if max_pixels is None else max_pixels)
        return Header(kind, turned(size, orientation), orientation, image, tones)
    except LatentCacheError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
            raise failure(error, "an image") from error
        raise damage(kind, error) from error


def _identify(start: bytes) -> str:
    for kind, signatures in _SIGNATURES.items():
        if start.startswith(signatures):
            return kind
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return "WebP"
    if start[4:8] == b"ftyp":
        brands = start[8 : int.from_bytes(start[:4])]
        if b"avif" in brands or b"avis" in brands:
            return "AVIF"
        if brands.startswith(_HEIC_BRANDS):
            return "HEIC"
    raise BadInputError(not_an_image(start) or "not an image in a supported format")


def not_an_image(start: bytes) -> str | None:
    """Say what a failed download left instead of a file, if that can be told from its first bytes."""
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "an HTML page, not the file itself; download it again"
    return None


@cache
def opener(kind: str) -> Callable[[IO[bytes]], ImageFile.ImageFile]:
    module, name = _OPENERS[kind]
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        raise BadInputError(f"{kind} needs the formats extra. {install_hint('formats')}") from error


def check_size(size: Size, max_pixels: int) -> None:
    pixels = size.width * size.height
    if pixels > max_pixels:
        raise BadInputError(f"more than {max_pixels:,} pixels; --max-pixels raises the limit")
    if Image.MAX_IMAGE_PIXELS is not None and pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = pixels  # some plug-ins check again while they decode


def damage(kind: str, error: Exception) -> BadInputError:
    """Turn any exception of a decoder into a skip, without the details that would keep equal faults apart."""
    if isinstance(error, Image.DecompressionBombError):
        return BadInputError(f"the {kind} has more pixels than Pillow will open")
    if "MAX_TEXT_" in str(error):
        return BadInputError(f"{limits.too_large('the text in the PNG', PngImagePlugin.MAX_TEXT_CHUNK)}; strip it")
    if "truncated" in str(error).lower():
        return BadInputError(f"the {kind} file is truncated; download or copy it again")
    return BadInputError(f"the {kind} file is damaged or truncated, or is a variant that cannot be decoded")


def turned(size: Size, orientation: int) -> Size:
    """Return a size as it is after turning: orientations from 5 on swap the sides."""
    return Size(size[1], size[0]) if orientation >= 5 else size


def find_orientation(image: Image.Image, kind: str, file: IO[bytes]) -> int:
    if kind in ("TIFF", "HEIC"):  # their decoders turn the pixels themselves
        return 1
    if kind == "PNG" and "exif" not in image.info:
        late_exif = _late_png_exif(file)
        if late_exif:
            image.info["exif"] = late_exif
    if image.info.keys().isdisjoint(("exif", "xmp", "Raw profile type exif")):
        return 1
    return _stated_orientation(image.info)


def _stated_orientation(info: dict[Any, Any]) -> int:
    holder = Image.Image()  # the PNG plug-in's own getexif would decode the pixels
    holder.info = info
    try:
        orientation = holder.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF does not spoil the picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]


def _late_png_exif(file: IO[bytes]) -> bytes | None:
    """Return the EXIF chunk that some programs write after the pixels."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", header)
        if name == b"eXIf":
            return file.read(min(length, limits.MIB))
        if name == b"IEND" or not name.isalpha():
            break
        file.seek(length + 4, io.SEEK_CUR)
    return None


def _read_jxl_header(file: IO[bytes]) -> tuple[Size, int]:
    """Return a JPEG XL's stored size and EXIF orientation. Its plug-in would decode the whole image to open it."""
    bits = int.from_bytes(_jxl_codestream(file)[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        value, bits = bits & ((1 << count) - 1), bits >> count
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if small else take((9, 13, 18, 30)[take(2)]) + 1

    small = take(1)
    height = side()
    ratio = _JXL_RATIOS[take(3)]
    width = side() if ratio is None else height * ratio[0] // ratio[1]
    all_default, has_orientation = take(1), take(1)
    return Size(width, height), take(3) + 1 if has_orientation and not all_default else 1


def _jxl_codestream(file: IO[bytes]) -> bytes:
    """Return the codestream's first bytes, whether it is bare or in the boxes of a container."""
    file.seek(0)
    start = file.read(16)
    if start.startswith(b"\xff\x0a"):
        return start
    file.seek(0)
    while len(header := file.read(8)) == 8:
        length, name = int.from_bytes(header[:4]), header[4:]
        if length == 1:
            length = int.from_bytes(file.read(8)) - 8
        if name in (b"jxlc", b"jxlp"):
            return file.read(20)[4 if name == b"jxlp" else 0 :]
        if length < 8:
            break
        file.seek(length - 8, io.SEEK_CUR)
    raise ValueError("no codestream")
