"""Lists and reads the members of tars and zips."""

import bz2
import errno
import gzip
import io
import lzma
import os
import posixpath
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, NamedTuple, cast

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.media.images.headers import not_an_image
from latentcache.redaction import home_folder, is_outside
from latentcache.sources.captions import decode_text
from latentcache.storage.inputs import FileView, LazyFile, failure, held_open

_DAMAGED = "the archive is damaged or truncated; download or copy it again"
REPEATED = "the archive has another file of this name"
_TOO_MANY = f"the archive has more than {limits.ARCHIVE_MEMBERS:,} members"

_HOME_WITHOUT_ROOT = re.compile(r"(?:home|Users)/([^/]+)/")

Fetch = Callable[[int, int], bytes]  # from a start to a stop

_TAR_BLOCK = 512
_EMPTY_BLOCK = bytes(_TAR_BLOCK)
# The types of header, each one byte.
_EXTENSIONS, _GLOBAL, _WITHOUT_DATA, _FILES_AND_LINKS = b"xLK", b"g", b"123456", b"\x000127"
_SPOOLED_BYTES = 16 * limits.MIB
_LONGEST_PADDING = 8 * limits.MIB  # between archives that were joined, and at the end
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # among a member's flags
_ZIP_HEADER = struct.Struct("<4s22x2H")  # a member's own: a signature, and the lengths of its name and extra field
_LARGEST_ZIP = 1 << 43
_DEFLATED_BLOCK = limits.MIB // 16


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None = None  # in a tar, the member that holds its bytes
    zip_info: zipfile.ZipInfo | None = None
    problem: str | None = None  # with its name
    end: int = 0  # in a zip, where the next member begins


class ArchiveFile:
    """What tars and zips have in common."""

    def __init__(self, file: IO[bytes], where: str) -> None:
        self._file, self._where = file, where
        self._start = self._read(0, 256, whole=False)
        if reason := not_an_image(self._start):
            raise BadInputError(reason)

    def reader(self, member: Member) -> Fetch:
        """Return what reads any stretch of a member."""
        return lambda start, stop: self._read(member.offset + start, stop - start)

    def _read(self, offset: int, size: int, whole: bool = True) -> bytes:
        try:
            self._file.seek(offset)
            data = self._file.read(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise failure(error, self._where) from error
            raise BadInputError(_DAMAGED) from error
        if whole and len(data) < size:
            raise BadInputError(_DAMAGED)
        return data


def lazy_member(kind: type[ArchiveFile], reopen: Callable[[], IO[bytes]], where: str, member: Member) -> LazyFile:
    """Return a file that opens the archive anew each time, and so does not depend on the pass that found it."""

    def open_member() -> IO[bytes]:
        with ExitStack() as opened:
            fetch = kind(opened.enter_context(reopen()), where).reader(member)
            return io.BufferedReader(FileView(fetch, member.size, opened.pop_all().close))

    return LazyFile(member.size, open_member)


def _clean_name(name: str, owner: bytes = b"") -> str:
    """Return a member's name as a path in the archive's tree, without anybody's home folder.

    Nothing is unpacked, so it cannot lead anywhere else. `owner` is the user whom a tar names for the member.
    """
    if name[:1] != "." and "/" not in name and "\\" not in name:
        return name
    name = name.replace("\\", "/")
    path = posixpath.normpath("/" + name.lstrip("/"))[1:]
    if is_outside(name):
        return f"/{path}".removeprefix(home_folder(f"/{path}") or "/")
    # tar and zip drop the first slash of a full path. `home/kitchen/` may be a class, so the user's name must be known.
    home = _HOME_WITHOUT_ROOT.match(path)
    if home and home[1] in (owner.decode(errors="surrogateescape"), os.path.basename(os.path.expanduser("~"))):
        return path[home.end() :]
    return path


class Tar(ArchiveFile):
    """A tar, plain or compressed. `tarfile` is slow over each header, and trusts the sizes in them.

    Reading is cheapest in the order of the members, as a compressed archive can only start again.
    """

    def __init__(self, file: IO[bytes], where: str) -> None:
        super().__init__(file, where)
        file.seek(0)
        for signature, decompressor in _DECOMPRESSORS.items():
            if re.match(signature, self._start):
                self._file = cast(IO[bytes], decompressor(file))
        self.compressed = self._file is not file

    def read(self, member: Member) -> bytes:
        return self._read(member.offset, member.size)

    def spool(self, member: Member) -> LazyFile:
        """Return a copy that can be read from anywhere: in memory if it is small, or else in a temporary file."""
        copy, fetch = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES), self.reader(member)  # noqa: SIM115
        with ExitStack() as unless_whole:
            unless_whole.enter_context(copy)
            try:
                for start in range(0, member.size, limits.MIB):
                    copy.write(fetch(start, min(start + limits.MIB, member.size)))
                copy.flush()
            except OSError as error:
                raise LatentCacheError(
                    f"Cannot copy a video of {self._where} to {tempfile.gettempdir()}: {error.strerror}. "
                    "Decompress the archive, or set TMPDIR to a folder with room."
                ) from error
            unless_whole.pop_all()
        return held_open(copy)

    def members(self) -> Iterator[Member]:
        """Yield the files and links, up to the end or to the first damage, which raises `BadInputError`."""
        offset, padding, count = 0, 0, 0
        extended: dict[bytes, bytes] = {}
        while len(header := self._read(offset, _TAR_BLOCK, whole=False)) == _TAR_BLOCK:
            offset += _TAR_BLOCK
            padding = padding + _TAR_BLOCK if header == _EMPTY_BLOCK else 0
            if padding > _LONGEST_PADDING:  # space that a download never filled
                raise BadInputError(_DAMAGED)
            if padding:
                continue
            count += 1
            if count > limits.ARCHIVE_MEMBERS:
                raise BadInputError(_TOO_MANY)
            kind, size = header[156:157], _checked_size(header)
            if kind in _EXTENSIONS:
                extended |= self._extension(kind, offset, size)
            elif kind != _GLOBAL:
                size = 0 if kind in _WITHOUT_DATA else _tar_number(extended.get(b"size"), 10) or size
                if kind in _FILES_AND_LINKS:
                    yield _tar_member(header, extended, offset, size)
                extended = {}
            offset += -(-size // _TAR_BLOCK) * _TAR_BLOCK
        if not padding:
            raise BadInputError(_DAMAGED)

    def _extension(self, kind: bytes, offset: int, size: int) -> dict[bytes, bytes]:
        """Return what a GNU or pax header says about the next member."""
        if size > limits.MIB:
            raise BadInputError(_DAMAGED)
        data = self._read(offset, size)
        if kind != b"x":
            return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
        fields, start = {}, 0
        while (space := data.find(b" ", start)) > 0:
            stop = start + _tar_number(data[start:space], 10)
            if stop <= space:
                raise BadInputError(_DAMAGED)
            key, _, value = data[space + 1 : stop - 1].partition(b"=")
            if key in (b"path", b"linkpath", b"size"):
                fields[key] = value
            start = stop
        return fields


def _tar_member(header: bytes, extended: dict[bytes, bytes], offset: int, size: int) -> Member:
    raw, owner = header[:100].partition(b"\0")[0], header[265:297].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        raw = header[345:500].partition(b"\0")[0] + b"/" + raw
    name = _clean_name(extended.get(b"path", raw).decode(errors="surrogateescape"), owner)
    if header[156] not in b"12":
        return Member(name, offset, size)
    link = extended.get(b"linkpath", header[157:257].partition(b"\0")[0]).decode(errors="surrogateescape")
    is_hard = header[156] == ord("1")
    return Member(name, offset, 0, _clean_name(link if is_hard else posixpath.dirname(name) + "/" + link, owner))


def _checked_size(header: bytes) -> int:
    # The low half of an Adler checksum is one more than the sum of the bytes, and far quicker than `sum`.
    total = (zlib.adler32(header[156:], zlib.adler32(header[:148])) & 0xFFFF) - 1 + 8 * ord(" ")
    size = int.from_bytes(header[125:136]) if header[124] == 0x80 else _tar_number(header[124:136], 8)
    if (total - _tar_number(header[148:156], 8)) % 65521 or size >= 1 << 40:
        raise BadInputError(_DAMAGED)
    return size


def _tar_number(field: bytes | None, base: int) -> int:
    try:
        number = int((field or b"").strip(b" \0") or b"0", base)
    except ValueError:
        number = -1
    if not 0 <= number < 1 << 40:
        raise BadInputError(_DAMAGED)
    return number


class Zip(ArchiveFile):
    """A zip. Each thread has one, with a file of its own, and can read the members that another has listed.

    `zipfile` only reads the directory. Its `open` would make threads wait for each other, and refuses a member whose
    own header spells its name otherwise, as some Windows programs do.
    """

    def members(self, text_encoding: str | None) -> list[Member]:
        try:
            infos = zipfile.ZipFile(self._file).infolist()
        except LatentCacheError:
            raise
        except Exception as error:
            cause = error.__context__ or error
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
                raise failure(cause, self._where) from error
            raise BadInputError(_DAMAGED) from error
        if len(infos) > limits.ARCHIVE_MEMBERS:
            raise BadInputError(_TOO_MANY)
        if not all(0 <= info.header_offset < _LARGEST_ZIP for info in infos):
            raise BadInputError(_DAMAGED)
        # No two members may share their bytes, or a small zip could be inflated over and over.
        starts = sorted(infos, key=lambda info: info.header_offset)
        ends = {info: following.header_offset for info, following in pairwise(starts)}
        files = (info for info in infos if not info.filename.endswith("/"))
        return [_zip_member(info, ends.get(info, _LARGEST_ZIP), text_encoding) for info in files]

    def read(self, member: Member) -> bytes:
        return self.reader(member)(0, member.size)

    def reader(self, member: Member) -> Fetch:
        """Return what reads any stretch of a member. A pass from start to end checks the CRC."""
        info = member.zip_info
        assert info is not None
        first = self._first_byte(member, info)

        def packed(start: int, stop: int) -> bytes:
            return self._read(first + start, stop - start)

        unpacked = packed if info.compress_type == zipfile.ZIP_STORED else _Inflater(packed, info.compress_size).read
        checked = crc = 0

        def fetch(start: int, stop: int) -> bytes:
            nonlocal checked, crc
            data = unpacked(start, stop)
            if start <= checked < stop:
                checked, crc = stop, zlib.crc32(data[checked - start :], crc)
            if checked == member.size and crc != info.CRC:
                raise BadInputError(_DAMAGED)
            return data

        return fetch

    def _first_byte(self, member: Member, info: zipfile.ZipInfo) -> int:
        """Return where a member's bytes begin, if they can be read."""
        if info.flag_bits & _ENCRYPTED:
            raise BadInputError("the zip is encrypted; unpack it")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without a bound
            raise BadInputError("the zip uses a compression other than Deflate; unpack it")
        signature, name_length, extra_length = _ZIP_HEADER.unpack(self._read(member.offset, _ZIP_HEADER.size))
        first = member.offset + _ZIP_HEADER.size + name_length + extra_length
        is_too_long = info.compress_size > min(member.size + member.size // 4 + 1024, member.end - first)
        is_too_short = info.compress_type == zipfile.ZIP_STORED and info.compress_size < member.size
        if signature != b"PK\3\4" or is_too_long or is_too_short:
            raise BadInputError(_DAMAGED)
        return first


def _zip_member(info: zipfile.ZipInfo, end: int, text_encoding: str | None) -> Member:
    """Decode a member's name. Without the flag, macOS and Linux write UTF-8, and Windows its own code page."""
    name, problem = info.filename, None
    # From Python 3.12, `filename` may come from Info-ZIP's field for Unicode names.
    is_unicode = info.flag_bits & _UTF8_NAME or _clean_name(name) != _clean_name(info.orig_filename)
    if not (name.isascii() or is_unicode):
        raw = info.orig_filename.encode("cp437")
        try:
            name = decode_text(raw, "its name in the zip", text_encoding)
        except BadInputError as error:
            name, problem = raw.decode(errors="surrogateescape"), str(error)
    return Member(_clean_name(name), info.header_offset, info.file_size, None, info, problem, end)


class _Inflater:
    """Reads stretches of a deflated member. Going back means inflating it again from its start."""

    def __init__(self, packed: Fetch, packed_size: int) -> None:
        self._packed, self._packed_size = packed, packed_size
        self._rewind()

    def read(self, start: int, stop: int) -> bytes:
        if start < self._position:
            self._rewind()
        while self._position < start:
            self._inflate(min(start - self._position, limits.MIB))
        pieces = []
        while self._position < stop:
            pieces.append(self._inflate(stop - self._position))
        return b"".join(pieces)

    def _rewind(self) -> None:
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._position = self._packed_position = 0

    def _inflate(self, most: int) -> bytes:
        """Return up to `most` further bytes, which may be none while the input goes on."""
        packed = self._stream.unconsumed_tail
        if not packed:
            stop = min(self._packed_position + max(most, _DEFLATED_BLOCK), self._packed_size)
            packed, self._packed_position = self._packed(self._packed_position, stop), stop
        try:
            data = self._stream.decompress(packed, most)
        except zlib.error as error:
            raise BadInputError(_DAMAGED) from error
        if not data and (self._stream.eof or not packed):
            raise BadInputError(_DAMAGED)
        self._position += len(data)
        return data
