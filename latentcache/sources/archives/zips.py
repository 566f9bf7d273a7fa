"""Zip archives. `zipfile` reads the directory; members are read here, so that threads need not share a file."""

import errno
import struct
import zipfile
import zlib

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.sources.archives.members import DAMAGED, TOO_MANY, ArchiveFile, Member, clean_name
from latentcache.storage.inputs import failure

_ENCRYPTED = -1  # in place of a method
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Zip(ArchiveFile):
    def members(self) -> list[Member]:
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
        return [_member(info) for info in infos if not info.filename.endswith("/")]

    def read(self, member: Member) -> bytes:
        method, packed_size, checksum = member.packing
        if method == _ENCRYPTED:
            raise BadInputError("the zip is encrypted; unpack it")
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadInputError("the zip uses a compression other than Deflate; unpack it")
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(self._read(member.offset, _LOCAL_HEADER.size))
        if signature != b"PK\3\4" or packed_size > member.size + member.size // 4 + 1024:
            raise BadInputError(DAMAGED)
        data = self._read(member.offset + _LOCAL_HEADER.size + name_length + extra_length, packed_size)
        if method == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
            except zlib.error as error:
                raise BadInputError(DAMAGED) from error
        if len(data) != member.size or zlib.crc32(data) != checksum:
            raise BadInputError(DAMAGED)
        return data


def _member(info: zipfile.ZipInfo) -> Member:
    try:
        # macOS and Linux write UTF-8 names without the flag that says so.
        name = info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        name = info.filename
    method = _ENCRYPTED if info.flag_bits & 1 else info.compress_type
    return Member(clean_name(name), info.header_offset, info.file_size, None, (method, info.compress_size, info.CRC))
