"""Recognises a video's container by its content, and tells from its framing whether the file is whole."""

import re
from collections.abc import Callable
from typing import IO, NamedTuple

from latentcache.errors import BadInputError
from latentcache.limits import IMAGE_BYTES, MIB
from latentcache.media.images.headers import not_an_image
from latentcache.media.video.frames import MARK

START_BYTES = 1024
ZEROS = bytes(64)
TRUNCATED = "the video is truncated; download or copy it again"
DAMAGED = "the video is damaged, or is a variant that cannot be decoded"

_STILL_BRANDS = rb"avif|avis|heic|heix|heim|heis|hevc|hevx|mif1|msf1|crx "
_PADDING = 4096
_TRANSPORT_PACKET = 188
_LARGEST_OGG_PAGE = 65307
_MXF = bytes.fromhex("060e2b34020501010d01020101")
_NOT_VIDEOS = {
    rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|\[playlist\]|(<\?xml.*)?<(MPD|asx|ASX|smil)|v=0\s)": (
        "a playlist that names other files, not a video; join its parts into one file"
    ),
    rb"\0?\0\0\x01[\x06\x09\x27\x40\x46\x47\x67\xb3]": (
        "a bare video stream, which has no timestamps; convert it with `ffmpeg -r RATE -i FILE FILE.mp4`"
    ),
}


class Container(NamedTuple):
    demuxer: str  # as FFmpeg calls it
    signature: bytes  # a pattern
    is_whole: Callable[[IO[bytes], int], bool]
    indexed: bool = False  # its end can be reached without reading the rest
    broadcast: bool = False  # it states no length, may begin anywhere, and its clock may jump
    has_only_decode_times: bool = False  # its times are those of decoding, not of showing


def _at(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(max(position, 0))
    return file.read(count)


def ends_in_zeros(file: IO[bytes], size: int) -> bool:
    """Return whether a file ends as a stopped download does, or as padding and uncompressed silence do."""
    return _at(file, size - len(ZEROS), len(ZEROS)) == ZEROS


def _whole_mp4(file: IO[bytes], size: int) -> bool:
    """Check that the boxes that matter fit. Phones append data that is no box."""
    position, names = 0, set()
    while position < size and len(header := _at(file, position, 16)) >= 8:
        length, name = int.from_bytes(header[:4]), header[4:8]
        length = int.from_bytes(header[8:]) if length == 1 else length or size - position
        if length < 8:
            break
        position += length
        if position > size and name in (b"mdat", b"moov", b"moof"):
            return False
        names.add(name)
    return b"moov" in names and not {b"moof", bytes(4)} <= names


def _whole_matroska(file: IO[bytes], size: int) -> bool:
    """Walk the elements, entering a segment or cluster whose length a live recording has left open."""
    position = 0
    while position < size:
        header = _at(file, position, 12).ljust(12, b"\0")
        name_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[name_bytes].bit_length()
        if name_bytes > 4 or length_bytes > 8:
            return False
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes]) & unknown
        position += name_bytes + length_bytes + (0 if length == unknown else length)
        if header.startswith(b"\x18\x53\x80\x67") and length != unknown:
            break
    return position <= size


def _whole_avi(file: IO[bytes], size: int) -> bool:
    position = 0
    while position < size and (header := _at(file, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            return True
        position += 8 + length
    return position <= size and (not ends_in_zeros(file, size) or b"JUNK" in _at(file, size - _PADDING, _PADDING))


def _whole_asf(file: IO[bytes], size: int) -> bool:
    data = int.from_bytes(_at(file, 16, 8), "little")
    index = data + int.from_bytes(_at(file, min(data + 16, size), 8), "little")
    return data + 24 <= size and index <= size and _at(file, index, 16) != bytes(16)


def _whole_flv(file: IO[bytes], size: int) -> bool:
    """Check the last tag against the length that follows it."""
    length = int.from_bytes(_at(file, size - 4, 4))
    return 11 <= length < size and int.from_bytes(_at(file, size - 3 - length, 3)) == length - 11


def _whole_ogg(file: IO[bytes], size: int) -> bool:
    """Check that the last page is complete, and says that it is the last."""
    _, found, page = _at(file, size - _LARGEST_OGG_PAGE, _LARGEST_OGG_PAGE).rpartition(b"OggS\0")
    if not found or len(page) < 22 or not page[0] & 4 or ends_in_zeros(file, size):
        return False
    return len(page) >= 22 + page[21] + sum(page[22:][: page[21]])


def _whole_mxf(file: IO[bytes], size: int) -> bool:
    """Look for the closing list of partitions, or for the footer that the header names."""
    header = _at(file, 16, 48).ljust(48, b"\0")
    footer = int.from_bytes(header[25 + (header[0] & 15 if header[0] & 0x80 else 0) :][:8])
    closing = size - int.from_bytes(_at(file, size - 4, 4))
    return any(0 < offset < size and _at(file, offset, len(_MXF)) == _MXF for offset in (closing, footer))


def _whole_y4m(file: IO[bytes], size: int) -> bool:
    """Check that the frames, all of one length, fill the file, and that they do not end in zeros."""
    header = _at(file, 0, START_BYTES).partition(b"FRAME")[0]
    if ends_in_zeros(file, size) and not re.search(b"mono|alpha", header):
        return False
    start = len(header)
    position = start + 1
    while len(block := _at(file, position, MIB)) > 6 and b"FRAME\n" not in block and position < IMAGE_BYTES:
        position += len(block) - 6
    second = block.find(b"FRAME\n")
    return second < 0 or (size - start) % (position + second - start) == 0


def _whole_transport_stream(file: IO[bytes], size: int) -> bool:
    tail = _at(file, size - 400, 400)
    return tail[-_TRANSPORT_PACKET] == 0x47 and 0x47 in (tail[-2 * _TRANSPORT_PACKET], tail[-2 * _TRANSPORT_PACKET - 4])


def _whole_program_stream(file: IO[bytes], size: int) -> bool:
    """Check that the packets of the last pack fit."""
    tail = _at(file, size - (1 << 17), 1 << 17)
    position = tail.rfind(b"\0\0\x01\xba")
    packets = re.compile(rb"\0\0\x01[\xbb-\xff](.?.?)", re.DOTALL)
    while packet := packets.search(tail, position):
        position = packet.start() + 6 + int.from_bytes(packet[1])
    is_closed = tail.rstrip(b"\0").endswith(b"\0\0\x01\xb9")
    return is_closed or (0 <= position <= len(tail) and not ends_in_zeros(file, size))


# No demuxer is here that opens other files. MP4 can refer to some, which FFmpeg follows only when told to.
_CONTAINERS = (
    Container(
        "mov",
        rb"\0...(ftyp(?!%b)|moov|wide|free|skip|pnot)|....mdat" % _STILL_BRANDS,
        _whole_mp4,
        indexed=True,
    ),
    Container("matroska", rb"\x1a\x45\xdf\xa3", _whole_matroska, indexed=True),
    Container("avi", rb"RIFF....AVI ", _whole_avi, has_only_decode_times=True),
    Container("asf", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", _whole_asf, has_only_decode_times=True),
    Container("flv", rb"FLV\x01", _whole_flv),
    Container("ogg", rb"OggS\0", _whole_ogg),
    Container("mxf", re.escape(_MXF), _whole_mxf),
    Container("yuv4mpegpipe", rb"YUV4MPEG2 ", _whole_y4m),
    Container("mpeg", rb"\0\0\x01\xba", _whole_program_stream, broadcast=True),
    Container("mpegts", rb"(?=.*\0)((G.{187}){4}|(....G.{187}){4})", _whole_transport_stream, broadcast=True),
)


def _find(start: bytes) -> Container | None:
    return next((container for container in _CONTAINERS if re.match(container.signature, start, re.DOTALL)), None)


def is_video(start: bytes) -> bool:
    """Return whether a file's first `START_BYTES` bytes are those of a video. An animated picture is not one."""
    return start.startswith(MARK) or _find(start) is not None


def identify(start: bytes) -> Container:
    """Return the container that a file's first bytes show, or say what the file is instead."""
    if container := _find(start):
        return container
    reasons = (reason for pattern, reason in _NOT_VIDEOS.items() if re.match(pattern, start, re.DOTALL))
    raise BadInputError(next(reasons, None) or not_an_image(start) or "not a video in a supported format")
