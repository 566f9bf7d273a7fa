"""The memory that samples are read into."""

import numpy as np

_CACHE_LINE = 64


class Buffers:
    """Memory for spans. It is used again, because touching fresh pages costs more than reading into them."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        # Pages are not committed until they are written, so a size that an index merely claims costs nothing.
        return buffer if len(buffer) >= size else aligned(size + size // 8)

    def give_back(self, buffer: np.ndarray) -> None:
        self._free.append(buffer)


def aligned(size: int) -> np.ndarray:
    """Fresh bytes that begin on a cache line. On AMD processors a read into any others takes over twice as long."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    first_line = -memory.ctypes.data % _CACHE_LINE
    return memory[first_line : first_line + size]


def gather(buffer: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """A copy of `length` bytes from each start, one to a row."""
    window_at_each_byte = np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, strides=(1, 1))
    return window_at_each_byte[starts]
