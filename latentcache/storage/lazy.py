"""Files that have no path on a disk, and may be too large to hold."""

import io
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@dataclass(frozen=True)
class LazyFile:
    """A video in an archive or an object store. Any thread may open it, also after its unit has been read."""

    size: int
    open: Callable[[], IO[bytes]]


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
    """Takes over an open file, which is closed once nothing refers to it."""
    lock, size = threading.Lock(), file.seek(0, io.SEEK_END)

    def fetch(start: int, stop: int) -> bytes:
        with lock:
            file.seek(start)
            return file.read(stop - start)

    weakref.finalize(fetch, file.close)
    return LazyFile(size, lambda: io.BufferedReader(FileView(fetch, size)))
