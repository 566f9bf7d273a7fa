"""JPEG files, with little Python between them and libjpeg.

Pillow's plug-in parses every table in Python, and takes the GIL again for each 64 KiB that it decodes.
"""

import math
import re
import struct
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from latentcache.media.images.pixels import as_storage, blank
from latentcache.sizes import Size

_END, _ZEROS = b"\xff\xd9", bytes(16)
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_FRAMES = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_PROGRESSIVE, _LOSSLESS = 2, 3  # the last two bits of a frame's marker
_SCAN, _EXIF_OR_XMP, _PROFILE = 0xFFDA, 0xFFE1, 0xFFE2
_SEGMENTS = frozenset([*range(0xFFC0, 0xFFD0), *range(0xFFDA, 0xFFF0), 0xFFFE]) - {0xFFC8}  # markers with a length
_NEEDED = _FRAMES | {_EXIF_OR_XMP, _PROFILE}
_RESERVED = range(0xFF01, 0xFFC0)
_marker_and_length = struct.Struct(">HH").unpack
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # any that ends a scan's data
# What could be an orientation other than 1: in EXIF of either byte order, and in XMP.
_TURNED = {
    "exif": (
        re.compile(rb"\x01\x12\0(?!\x03\0\0\0\x01\0\x01)"),
        re.compile(rb"\x12\x01(?!\x03\0\x01\0\0\0\x01\0)(?s:.)\0"),
    ),
    "xmp": (re.compile(rb'tiff:Orientation(?!="1|>1)'),),
}
_PADDING = b"\xff\0" * 16  # enough for libjpeg to read ahead, and no marker


class Jpeg(NamedTuple):
    """What a JPEG's header says."""

    size: Size  # as stored
    mode: str
    progressive: bool
    lossless: bool  # libjpeg ignores a divisor for these, and would write past the end of Pillow's row
    profile: bytes | None
    info: dict[str, bytes]  # its EXIF and XMP, under Pillow's names
    data_start: int

    @property
    def is_surely_upright(self) -> bool:
        """Whether no tag could turn it. Parsing a camera's EXIF takes longer than all other Python for an image."""
        return not self.info or not any(sign.search(text) for name, text in self.info.items() for sign in _TURNED[name])


def read_header(file: IO[bytes]) -> Jpeg:
    """Walk the segments before the first scan. Like libjpeg, this passes over stray bytes between them."""
    frame, process, profile, pieces, info = b"", 0, None, list[bytes](), dict[str, bytes]()
    position, marker = 2, 0
    while marker != _SCAN:
        file.seek(position)
        try:
            marker, length = _marker_and_length(file.read(4))
        except struct.error:
            raise EOFError("truncated") from None
        if marker not in _SEGMENTS:
            if marker in _RESERVED:
                raise ValueError("no marker")
            position += 1
            continue
        if length < 2:  # it counts its own two bytes
            length = 2
        position += 2 + length
        if marker not in _NEEDED:
            continue
        segment = file.read(length - 2)
        if marker in _FRAMES:
            frame, process = segment, marker & 3
            profile = _join_profile(pieces) if pieces else profile
        elif marker == _PROFILE:
            if segment.startswith(b"ICC_PROFILE\0"):
                pieces.append(segment)
        elif segment.startswith(b"Exif\0\0"):
            info["exif"] = info.get("exif", segment[:6]) + segment[6:]
        elif segment.startswith(_XMP):
            info["xmp"] = segment[len(_XMP) :]
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8 or not width * height:
        raise ValueError("unsupported")
    return Jpeg(
        Size(width, height), _MODES[components], process == _PROGRESSIVE, process == _LOSSLESS, profile, info, position
    )


class JpegDecoder:
    """Decodes in the JPEG's own mode, at 1, 1/2, 1/4 or 1/8 of its size."""

    def __init__(self, jpeg: Jpeg, data: bytes, divisor: int) -> None:
        self._jpeg, self._data = jpeg, data
        width, height = math.ceil(jpeg.size.width / divisor), math.ceil(jpeg.size.height / divisor)
        self._pixels = blank(width, height, jpeg.mode)
        stored = "CMYK;I" if jpeg.mode == "CMYK" else jpeg.mode  # Adobe's inks are inverted
        # Private. The public `Image.frombytes` needs a copy, which slows a photograph by 5%, or else must write into a
        # read-only image. It also tells short data from damage only in words.
        self._libjpeg = Image._getdecoder(jpeg.mode, "jpeg", (stored, "", divisor, 0))
        self._libjpeg.setimage(as_storage(self._pixels, jpeg.mode), (0, 0, width, height))

    def run(self) -> np.ndarray:
        jpeg, data = self._jpeg, self._data
        # A download that reserved its space and stopped. The zeros would decode without complaint.
        if (data.endswith(_ZEROS) and data.find(_END, jpeg.data_start) < 0) or not self._finishes():
            raise EOFError("truncated")
        # libjpeg fills what a scan lacks with middle grey, or with one level of each ink.
        if (self._pixels.item(-1, -1, 0) == 128 or jpeg.mode == "CMYK") and self._ends_early():
            raise EOFError("truncated")
        return self._pixels

    def _finishes(self) -> bool:
        """Decode, and return False if libjpeg is left waiting for data."""
        consumed, error = self._libjpeg.decode(self._data)
        self._libjpeg.cleanup()
        if error < 0:
            raise ValueError("libjpeg cannot decode it")
        return consumed < 0

    def _ends_early(self) -> bool:
        """Return whether the only scan stops short. Without its end marker, libjpeg waits instead of filling."""
        end = _MARKER.search(self._data, self._jpeg.data_start)
        if end is None or end[0] != _END:
            return False
        if self._jpeg.progressive:  # its first scan holds only the blocks' averages
            return True
        for mark in (0, 255):
            trial = JpegDecoder(self._jpeg, self._data[: end.start()] + _PADDING, 1 if self._jpeg.lossless else 8)
            trial._pixels[-1, -1, 0] = mark
            trial._finishes()
            if trial._pixels[-1, -1, 0] != mark:
                return False
        return True


def _join_profile(pieces: list[bytes]) -> bytes | None:
    """Join an ICC profile's pieces, each of which has its number and their count after the signature."""
    return b"".join(piece[14:] for piece in sorted(pieces)) if min(pieces)[13] == len(pieces) else None
