"""A seekable file made of range requests."""

from collections.abc import Callable

from latentcache.limits import MIB
from latentcache.storage.lazy import FileView

FIRST_BLOCK = MIB // 4
LARGEST_BLOCK = 16 * MIB
_PLACES = 4  # a zip's images, captions and metadata may each run on in a place of their own


class RangeReader(FileView):
    """Requests grow while the reading moves forward, so a pass takes few of them and a glance takes few bytes."""

    def __init__(self, request: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(_Blocks(request, size).read, size)


class _Blocks:
    def __init__(self, request: Callable[[int, int], bytes], size: int) -> None:
        self._request, self._size = request, size
        self._blocks: list[tuple[int, bytes]] = []  # start and data, the one last used at the end

    def read(self, position: int, stop: int) -> memoryview:
        start, data = self._block(position, stop - position)
        return memoryview(data)[position - start : stop - start]

    def _block(self, position: int, least: int) -> tuple[int, bytes]:
        """The block that holds the position. One that is fetched just after another replaces it, and is longer."""
        length = FIRST_BLOCK
        for index in reversed(range(len(self._blocks))):
            start, data = self._blocks[index]
            if start <= position < start + len(data):
                self._blocks.append(self._blocks.pop(index))
                return start, data
        for index, (start, data) in enumerate(self._blocks):
            if 0 <= position - (start + len(data)) <= len(data):
                length = min(4 * len(data), LARGEST_BLOCK)
                del self._blocks[index]
                break
        block = position, self._request(position, min(position + max(length, least), self._size))
        self._blocks = [*self._blocks[1 - _PLACES :], block]
        return block
