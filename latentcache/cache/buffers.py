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
        room = size + _CACHE_LINE  # for `joined`
        return buffer if len(buffer) >= room else aligned(room + size // 8)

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


def joined(buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray, separator: bytes) -> bytes:
    """`separator.join` of ranges of a buffer from `Buffers`, without a Python object for each."""
    lines = lengths // _CACHE_LINE + 1
    first_lines = np.cumsum(lines) - lines
    offsets = (np.arange(lines.sum()) - np.repeat(first_lines, lines)) * _CACHE_LINE
    copied = gather(buffer, np.repeat(starts, lines) + offsets, _CACHE_LINE)
    copied.reshape(-1)[first_lines * _CACHE_LINE + lengths] = ord(separator)
    last_kept = (np.repeat(lengths, lines) - offsets).clip(max=_CACHE_LINE).astype(np.uint8)
    return copied[np.arange(_CACHE_LINE, dtype=np.uint8) <= last_kept[:, None]][:-1].tobytes()
