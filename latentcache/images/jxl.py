"""The size in a JPEG XL header. The Pillow plug-in decodes the whole image as it opens it, however large."""

import io
from typing import IO

from latentcache.sizes import Size

_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def read_header(file: IO[bytes]) -> tuple[Size, int]:
    """The stored size and the orientation, numbered as in EXIF."""
    bits = int.from_bytes(_codestream(file)[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        value, bits = bits & ((1 << count) - 1), bits >> count
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if small else take((9, 13, 18, 30)[take(2)]) + 1

    small = take(1)
    height = side()
    ratio = _RATIOS[take(3)]
    width = side() if ratio is None else height * ratio[0] // ratio[1]
    all_default, has_orientation = take(1), take(1)
    return Size(width, height), take(3) + 1 if has_orientation and not all_default else 1


def _codestream(file: IO[bytes]) -> bytes:
    """Its first bytes, whether it is bare or lies in the boxes of a container."""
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
