"""Reading a dataset's files, whether they are bytes, paths or lazily opened, and noticing that one has changed.

A fault of the file is a `BadInputError`, which skips it. A fault of the disk stops the job.
"""

import ctypes
import errno
import io
import os
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.storage.base import READ_FLAGS, read_up_to

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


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

_FIRST_BLOCK, _LARGEST_BLOCK = limits.MIB // 4, 16 * limits.MIB
_BLOCKS_KEPT = 4  # a zip's images, captions and metadata may each be read from a region of their own

# File times are coarse, so a file this fresh could change again and keep its times.
SETTLE_NS = 2 * 10**9


@dataclass(frozen=True)
class LazyFile:
    """A video in an archive or an object store. Any thread may open it, also after its unit has been read."""

    size: int
    open: Callable[[], IO[bytes]]


File = bytes | os.PathLike[str] | LazyFile  # an encoded image or video, or where it is


class FileView(io.RawIOBase):
    """A seekable file whose bytes come from `fetch(start, stop)`. Closing it calls `release`."""

    def __init__(
        self, fetch: Callable[[int, int], bytes | memoryview], size: int, release: Callable[[], object] = lambda: None
    ) -> None:
        self._fetch, self._size, self._release = fetch, size, release
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._size:
            return 0
        room = memoryview(buffer)
        part = self._fetch(self._position, min(self._position + len(room), self._size))
        room[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._release()
        super().close()


def held_open(file: IO[bytes]) -> LazyFile:
    """Take over an open file, which is closed once nothing refers to it."""
    lock, size = threading.Lock(), file.seek(0, io.SEEK_END)

    def fetch(start: int, stop: int) -> bytes:
        with lock:
            file.seek(start)
            return file.read(stop - start)

    weakref.finalize(fetch, file.close)
    return LazyFile(size, lambda: io.BufferedReader(FileView(fetch, size)))


def open_by_ranges(request: Callable[[int, int], bytes], size: int) -> IO[bytes]:
    """Open a seekable file that is made of range requests.

    Requests grow while the reading moves forward, so a pass takes few of them and a glance takes few bytes.
    """
    return io.BufferedReader(FileView(_Blocks(request, size).read, size))


class _Blocks:
    """The last few ranges that were fetched of a file."""

    def __init__(self, request: Callable[[int, int], bytes], size: int) -> None:
        self._request, self._size = request, size
        self._blocks: list[tuple[int, bytes]] = []  # start and data, the one last used at the end

    def read(self, position: int, stop: int) -> memoryview:
        start, data = self._block(position, stop - position)
        return memoryview(data)[position - start : stop - start]

    def _block(self, position: int, least: int) -> tuple[int, bytes]:
        """Return the block that holds a position. One that is fetched just after another replaces it, and is longer."""
        length = _FIRST_BLOCK
        for index in reversed(range(len(self._blocks))):
            start, data = self._blocks[index]
            if start <= position < start + len(data):
                self._blocks.append(self._blocks.pop(index))
                return start, data
        for index, (start, data) in enumerate(self._blocks):
            if 0 <= position - (start + len(data)) <= len(data):
                length = min(4 * len(data), _LARGEST_BLOCK)
                del self._blocks[index]
                break
        block = position, self._request(position, min(position + max(length, least), self._size))
        self._blocks = [*self._blocks[1 - _BLOCKS_KEPT :], block]
        return block


class FilePath(str):
    """A path, for a twentieth of what `pathlib` takes to make and to spell one."""

    def __fspath__(self) -> str:
        return self


def content(data: File) -> bytes:
    """Return the bytes of an item's image, mask or pair."""
    if isinstance(data, LazyFile):
        return b"".join(blocks(data))
    return data if isinstance(data, bytes) else read_file(data, limits.IMAGE_BYTES)


def contents(files: Sequence[File]) -> Generator[bytes | BadInputError, None, None]:
    """Yield each file's bytes, or why it cannot be read. The disk is asked for all before one is awaited."""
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
    """Return an image file's bytes, or the file itself if there are more than `most`."""
    if isinstance(path, LazyFile):
        return content(path) if path.size <= most else path
    descriptor, size = open_file(path, limits.IMAGE_BYTES)
    if size <= most:
        return _read_and_close(descriptor, size, path)
    os.close(descriptor)
    return path


def open_content(data: File, limit: int | None = limits.IMAGE_BYTES) -> IO[bytes]:
    """Open a seekable file. For a video, pass its own limit."""
    if isinstance(data, LazyFile):
        if limit is not None and data.size > limit:
            raise BadInputError(limits.too_large("the file", limit))
        return data.open()
    return io.BytesIO(data) if isinstance(data, bytes) else open(open_file(data, limit)[0], "rb")


def lasting(data: File) -> File:
    """Return a file that can still be read once its path is gone, and is not held in memory."""
    return data if isinstance(data, bytes | LazyFile) else held_open(open_content(data, None))


def blocks(path: File, limit: int | None = limits.IMAGE_BYTES) -> Iterator[bytes]:
    """Yield a file, a mebibyte at a time."""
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
        return read_up_to(descriptor, size)
    except OSError as error:
        raise failure(error, path) from error
    finally:
        os.close(descriptor)


def open_file(path: str | os.PathLike[str], limit: int | None = None, what: str = "the file") -> tuple[int, int]:
    """Return a regular file's descriptor, which the caller closes, and its size."""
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
    """Return a skip if the file is at fault. Anything else stops the job, or an outage would shrink the dataset."""
    if error.errno in _FAULTS_OF_THE_FILE:
        return BadInputError(_FAULTS_OF_THE_FILE[error.errno])
    return LatentCacheError(f"Cannot read {path}: {error.strerror or error}. Check the storage, then run again.")


def file_fingerprint(path: str | os.PathLike[str]) -> tuple[int, int, int, int] | None:
    """Return a file's size, mtime, ctime and inode, or None if it is too fresh for them to be trusted."""
    status = os.stat(path)
    now, modified, changed = time.time_ns(), status.st_mtime_ns, _changed_ns(path, status)
    if abs(now - changed) < SETTLE_NS or abs(now - modified) < SETTLE_NS:
        return None
    return status.st_size, modified, changed, status.st_ino


if sys.platform == "win32":
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO, _FILE_BASIC_INFO = 0x80, 7, 3, 0x2000000, 0
    _TICKS_BEFORE_1970 = 116_444_736 * 10**9  # of 100 ns, from 1601

    def _changed_ns(path: str | os.PathLike[str], status: os.stat_result) -> int:
        """Return when a file last changed. Python's ctime is its creation here, which an edit does not move."""
        opening = os.fspath(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None
        handle, info = wintypes.HANDLE(_kernel.CreateFileW(*opening)), (ctypes.c_int64 * 5)()
        try:
            if not _kernel.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, info, ctypes.sizeof(info)):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _kernel.CloseHandle(handle)
        _created, _read, _written, changed, _attributes = info
        return (changed - _TICKS_BEFORE_1970) * 100

else:

    def _changed_ns(path: str | os.PathLike[str], status: os.stat_result) -> int:
        return status.st_ctime_ns
