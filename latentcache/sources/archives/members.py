"""What tars and zips have in common."""

import lzma
import posixpath
import zlib
from typing import IO, NamedTuple
from zipfile import ZipInfo

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.images.headers import not_an_image
from latentcache.storage.inputs import failure

DAMAGED = "the archive is damaged or truncated; download or copy it again"
REPEATED = "the archive has another file of this name"
TOO_MANY = f"the archive has more than {limits.ARCHIVE_MEMBERS:,} members"


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None = None  # in a tar, the member that holds its bytes
    zip_info: ZipInfo | None = None


class ArchiveFile:
    def __init__(self, file: IO[bytes], where: str) -> None:
        self._file, self._where = file, where
        self._start = self._read(0, 256, whole=False)
        if reason := not_an_image(self._start):
            raise BadInputError(reason)

    def _read(self, offset: int, size: int, whole: bool = True) -> bytes:
        try:
            self._file.seek(offset)
            data = self._file.read(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise failure(error, self._where) from error
            raise BadInputError(DAMAGED) from error
        if whole and len(data) < size:
            raise BadInputError(DAMAGED)
        return data


def clean_name(name: str) -> str:
    """A member's name as a path in the archive's tree. Nothing is unpacked, so it cannot lead anywhere else."""
    if name[:1] != "." and "/" not in name and "\\" not in name:
        return name
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]
