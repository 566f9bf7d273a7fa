"""Tar archives, plain or compressed. `tarfile` takes ten times as long over each header, and trusts their sizes."""

import bz2
import gzip
import lzma
import posixpath
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from latentcache.errors import BadInputError
from latentcache.sources import limits
from latentcache.sources.files import failure
from latentcache.sources.headers import not_an_image

DAMAGED = "the archive is damaged or truncated; download or copy it again"
_BLOCK = 512
_EMPTY = bytes(_BLOCK)
_LONGEST_PADDING = 8 * limits.MIB  # between archives that were joined, and at the end
_DECOMPRESSORS = {b"\x1f\x8b\x08": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ\0": lzma.open}


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None = None  # the member that holds its bytes


class Tar:
    """Reading is cheapest in the order of the members, as a compressed archive can only start again."""

    def __init__(self, file: IO[bytes], where: str) -> None:
        self._file, self._where = file, where
        with self._reading():
            start = file.read(256)
            file.seek(0)
        if reason := not_an_image(start):
            raise BadInputError(reason)
        start = b"BZh9" + start[4:] if start.startswith(b"BZh") else start  # the digit is the level
        for signature, decompressor in _DECOMPRESSORS.items():
            if start.startswith(signature):
                self._file = cast(IO[bytes], decompressor(file))  # type: ignore[operator]
        self.compressed = self._file is not file

    def read(self, offset: int, size: int) -> bytes:
        with self._reading():
            self._file.seek(offset)
            data = self._file.read(size)
        if len(data) < size:
            raise BadInputError(DAMAGED)
        return data

    def members(self) -> Iterator[Member]:
        """The files and links, up to the end or to the first damage, which raises `BadInputError`."""
        offset, padding, count = 0, 0, 0
        extended: dict[bytes, bytes] = {}
        while header := self._header(offset):
            offset += _BLOCK
            padding = padding + _BLOCK if header == _EMPTY else 0
            if padding > _LONGEST_PADDING:  # a download that set its space aside and never filled it
                raise BadInputError(DAMAGED)
            if padding:
                continue
            if (count := count + 1) > limits.ARCHIVE_MEMBERS:
                raise BadInputError(f"the archive has more than {limits.ARCHIVE_MEMBERS:,} members")
            kind, size = header[156:157], _checked_size(header)
            if kind in b"xLK":
                extended |= self._extension(kind, offset, size)
            elif kind != b"g":
                size = 0 if kind in b"123456" else _number(extended.get(b"size"), 10) or size
                if kind in b"\x000127":
                    yield _member(header, extended, offset, size)
                extended = {}
            offset += -(-size // _BLOCK) * _BLOCK
        if not padding:
            raise BadInputError(DAMAGED)

    def _header(self, offset: int) -> bytes:
        with self._reading():
            self._file.seek(offset)
            header = self._file.read(_BLOCK)
        return header if len(header) == _BLOCK else b""

    def _extension(self, kind: bytes, offset: int, size: int) -> dict[bytes, bytes]:
        """What a GNU or pax header says about the next member."""
        if size > limits.MIB:
            raise BadInputError(DAMAGED)
        data = self.read(offset, size)
        if kind != b"x":
            return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
        fields, start = {}, 0
        while (space := data.find(b" ", start)) > 0:
            stop = start + _number(data[start:space], 10)
            if stop <= space:
                raise BadInputError(DAMAGED)
            key, _, value = data[space + 1 : stop - 1].partition(b"=")
            if key in (b"path", b"linkpath", b"size"):
                fields[key] = value
            start = stop
        return fields

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise failure(error, self._where) from error
            raise BadInputError(DAMAGED) from error


def clean_name(name: str) -> str:
    """A member's name as a path in the archive's tree. Nothing is unpacked, so it cannot lead anywhere else."""
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]


def _member(header: bytes, extended: dict[bytes, bytes], offset: int, size: int) -> Member:
    raw = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        raw = header[345:500].partition(b"\0")[0] + b"/" + raw
    name = clean_name(extended.get(b"path", raw).decode(errors="surrogateescape"))
    if header[156] not in b"12":
        return Member(name, offset, size)
    link = extended.get(b"linkpath", header[157:257].partition(b"\0")[0]).decode(errors="surrogateescape")
    return Member(
        name, offset, 0, clean_name(link if header[156] == ord("1") else posixpath.dirname(name) + "/" + link)
    )


def _checked_size(header: bytes) -> int:
    # The low half of an Adler checksum is one more than the sum of the bytes, and far quicker than `sum`.
    total = (zlib.adler32(header[156:], zlib.adler32(header[:148])) & 0xFFFF) - 1 + 8 * ord(" ")
    size = int.from_bytes(header[125:136]) if header[124] == 0x80 else _number(header[124:136], 8)
    if (total - _number(header[148:156], 8)) % 65521 or size >= 1 << 40:
        raise BadInputError(DAMAGED)
    return size


def _number(field: bytes | None, base: int) -> int:
    try:
        number = int((field or b"").strip(b" \0") or b"0", base)
    except ValueError:
        number = -1
    if not 0 <= number < 1 << 40:
        raise BadInputError(DAMAGED)
    return number
