"""A seekable file made of range requests."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from latentcache.limits import MIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

FIRST_BLOCK = MIB // 4
LARGEST_BLOCK = 16 * MIB
_PLACES = 4  # a zip's images, captions and metadata may each run on in a place of their own


class RangeReader(io.RawIOBase):
    """Requests grow while the reading moves forward, so a pass takes few of them and a glance takes few bytes."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._blocks: list[tuple[int, bytes]] = []  # start and data, the one last used at the end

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
        start, data = self._block(len(room))
        part = memoryview(data)[self._position - start :][: len(room)]
        room[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _block(self, least: int) -> tuple[int, bytes]:
        """The block that holds the position. One that is fetched just after another replaces it, and is longer."""
        length = FIRST_BLOCK
        for index in reversed(range(len(self._blocks))):
            start, data = self._blocks[index]
            if start <= self._position < start + len(data):
                self._blocks.append(self._blocks.pop(index))
                return start, data
        for index, (start, data) in enumerate(self._blocks):
            if 0 <= self._position - (start + len(data)) <= len(data):
                length = min(4 * len(data), LARGEST_BLOCK)
                del self._blocks[index]
                break
        block = self._position, self._fetch(self._position, min(self._position + max(length, least), self._size))
        self._blocks = [*self._blocks[1 - _PLACES :], block]
        return block
