"""Zip archives. `zipfile` reads the directory, and members are read here.

`ZipFile.open` takes twice as long, makes threads share a file, and refuses a member whose own header spells its name
otherwise than the directory does, as some Windows programs write it.
"""

import errno
import struct
import zipfile
import zlib
from contextlib import suppress

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.sources.archives.members import DAMAGED, TOO_MANY, ArchiveFile, Member, clean_name
from latentcache.sources.files.text import extends_ascii
from latentcache.storage.inputs import failure

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # among a member's flags
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extra field


class Zip(ArchiveFile):
    """Each thread has one, with a file of its own. Any of them can read the members that another has listed."""

    def members(self, text_encoding: str | None) -> list[Member]:
        try:
            infos = zipfile.ZipFile(self._file).infolist()
        except LatentCacheError:
            raise
        except Exception as error:
            cause = error.__context__ or error
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
                raise failure(cause, self._where) from error
            raise BadInputError(DAMAGED) from error
        if len(infos) > limits.ARCHIVE_MEMBERS:
            raise BadInputError(TOO_MANY)
        if not all(0 <= info.header_offset < 1 << 43 for info in infos):
            raise BadInputError(DAMAGED)
        return [
            Member(clean_name(_name(info, text_encoding)), info.header_offset, info.file_size, zip_info=info)
            for info in infos
            if not info.filename.endswith("/")
        ]

    def read(self, member: Member) -> bytes:
        info = member.zip_info
        assert info is not None
        if info.flag_bits & _ENCRYPTED:
            raise BadInputError("the zip is encrypted; unpack it")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without a bound
            raise BadInputError("the zip uses a compression other than Deflate; unpack it")
        if info.compress_size > member.size + member.size // 4 + 1024:
            raise BadInputError(DAMAGED)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(self._read(member.offset, _LOCAL_HEADER.size))
        if signature != b"PK\3\4":
            raise BadInputError(DAMAGED)
        data = self._read(member.offset + _LOCAL_HEADER.size + name_length + extra_length, info.compress_size)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            try:  # without a length, it would inflate whatever is there
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
            except zlib.error as error:
                raise BadInputError(DAMAGED) from error
        if len(data) != member.size or zlib.crc32(data) != info.CRC:
            raise BadInputError(DAMAGED)
        return data


def _name(info: zipfile.ZipInfo, text_encoding: str | None) -> str:
    """Without the flag, `zipfile` takes a name for code page 437. macOS and Linux write UTF-8, and Windows its own."""
    if info.flag_bits & _UTF8_NAME:
        return info.filename
    with suppress(UnicodeError):
        return info.filename.encode("cp437").decode()
    if text_encoding and extends_ascii(text_encoding):
        with suppress(UnicodeError):
            return info.orig_filename.encode("cp437").decode(text_encoding)
    return info.filename
