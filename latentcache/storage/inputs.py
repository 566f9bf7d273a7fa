"""Reads local files, telling a bad file from a failing disk."""

import errno
import io
import os
import stat
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import IO

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.storage.base import READ_FLAGS
from latentcache.storage.lazy import LazyFile, held_open

File = bytes | os.PathLike[str] | LazyFile  # an encoded image or video, or where it lies

MISSING = "the file is missing, or is a broken link"
_FAULTS_OF_THE_FILE = {
    errno.ENOENT: MISSING,
    errno.ENOTDIR: MISSING,
    errno.ELOOP: "the link leads back to itself",
    errno.EACCES: "permission to read it is denied",
    errno.EPERM: "permission to read it is denied",
    errno.ENAMETOOLONG: "the path is too long for the file system",
    errno.EISDIR: "not a regular file",
    errno.ENXIO: "not a regular file",
}
_CAN_ADVISE = hasattr(os, "posix_fadvise")


class FilePath(str):
    """A path, for a twentieth of what `pathlib` takes to make and to spell one."""

    def __fspath__(self) -> str:
        return self


def content(data: File) -> bytes:
    """The bytes of an item's image, mask or pair."""
    if isinstance(data, LazyFile):
        return b"".join(blocks(data))
    return data if isinstance(data, bytes) else read_file(data, limits.IMAGE_BYTES)


def contents(files: Sequence[File]) -> Generator[bytes | BadInputError, None, None]:
    """The same for several in turn, or why one cannot be read. The disk is asked for all before one is awaited."""
    opened: dict[int, tuple[int, int]] = {}  # each one's descriptor and size
    try:
        for position, file in enumerate(files):
            with suppress(BadInputError, OSError):  # reading it will say what is wrong
                if not isinstance(file, bytes | LazyFile) and _CAN_ADVISE and len(files) > 1:
                    opened[position] = open_file(file, limits.IMAGE_BYTES)
                    os.posix_fadvise(opened[position][0], 0, 0, os.POSIX_FADV_WILLNEED)
        for position, file in enumerate(files):
            try:
                yield _read_and_close(*opened.pop(position), file) if position in opened else content(file)
            except BadInputError as error:
                yield error
    finally:
        for descriptor, _ in opened.values():
            os.close(descriptor)


def read_if_short(path: os.PathLike[str] | LazyFile, most: int) -> File:
    """An image file's bytes, unless there are more than `most`."""
    if isinstance(path, LazyFile):
        return content(path) if path.size <= most else path
    descriptor, size = open_file(path, limits.IMAGE_BYTES)
    if size <= most:
        return _read_and_close(descriptor, size, path)
    os.close(descriptor)
    return path


def open_content(data: File, limit: int | None = limits.IMAGE_BYTES) -> IO[bytes]:
    """A seekable file. For a video, pass its own limit."""
    if isinstance(data, LazyFile):
        if limit is not None and data.size > limit:
            raise BadInputError(limits.too_large("the file", limit))
        return data.open()
    return io.BytesIO(data) if isinstance(data, bytes) else open(open_file(data, limit)[0], "rb")


def lasting(data: File) -> File:
    """A file that can still be read once its path is gone, and is not held in memory."""
    return data if isinstance(data, bytes | LazyFile) else held_open(open_content(data, None))


def blocks(path: File, limit: int | None = limits.IMAGE_BYTES) -> Iterator[bytes]:
    """A file, a mebibyte at a time."""
    try:
        with open_content(path, limit) as file:
            while block := file.read(limits.MIB):
                yield block
    except OSError as error:
        raise failure(error, path) from error


def read_file(path: str | os.PathLike[str], limit: int, what: str = "the file") -> bytes:
    return _read_and_close(*open_file(path, limit, what), path)


def _read_and_close(descriptor: int, size: int, path: str | File) -> bytes:
    try:
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        raise failure(error, path) from error
    finally:
        os.close(descriptor)


def open_file(path: str | os.PathLike[str], limit: int | None = None, what: str = "the file") -> tuple[int, int]:
    """A regular file's descriptor, which the caller closes, and its size."""
    try:
        descriptor = os.open(path, READ_FLAGS)
        status = os.fstat(descriptor)
    except OSError as error:
        raise failure(error, path) from error
    if not stat.S_ISREG(status.st_mode):
        problem = "not a regular file"
    elif limit is not None and status.st_size > limit:
        problem = limits.too_large(what, limit)
    else:
        return descriptor, status.st_size
    os.close(descriptor)
    raise BadInputError(problem)


def failure(error: OSError, path: object) -> LatentCacheError:
    """A skip if the file is at fault. Anything else stops the job, or an outage would shrink the dataset."""
    if error.errno in _FAULTS_OF_THE_FILE:
        return BadInputError(_FAULTS_OF_THE_FILE[error.errno])
    return LatentCacheError(f"Cannot read {path}: {error.strerror or error}. Check the storage, then run again.")
