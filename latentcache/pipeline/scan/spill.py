"""Bytes kept on disk rather than in memory."""

import tempfile
import threading
import weakref

import numpy as np

from latentcache.storage.base import disk_errors


class SpillFile:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0

    def append(self, data: bytes | bytearray) -> int:
        """The offset at which the data now lies."""
        with self._lock, disk_errors("write", tempfile.gettempdir()):
            offset = self._file.seek(self._size)
            self._file.write(data)
            self._file.flush()
            self._size += len(data)
            return offset

    def read_one(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def read(self, offsets: np.ndarray, lengths: np.ndarray) -> list[bytes]:
        """They are read in the file's order, so that neighbours share its buffer."""
        order = np.argsort(offsets)
        places = zip(order.tolist(), offsets[order].tolist(), lengths[order].tolist(), strict=True)
        found = [b""] * len(order)
        with self._lock:
            for position, offset, length in places:
                self._file.seek(offset)
                found[position] = self._file.read(length)
        return found
