"""What every storage offers."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from latentcache.errors import LatentCacheError, MissingError

_BLOCK = 16 << 20
# Without O_NONBLOCK, opening a named pipe would wait for ever.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

_thread, _counting = threading.local(), threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child might inherit the lock without its holder
    os.register_at_fork(before=_counting.acquire, after_in_parent=_counting.release, after_in_child=_counting.release)


class StoredFile(NamedTuple):
    name: str  # from the root, with forward slashes
    size: int
    modified: float  # seconds since 1970
    etag: str | None = None


@dataclass
class Traffic:
    """What some threads have read from any storage."""

    bytes: int = 0
    requests: int = 0
    retries: int = 0  # requests that were made again, because they failed or hung

    def watch_thread(self) -> None:
        """Count the calling thread's reads from now on."""
        _thread.traffic = self


def count_traffic(size: int = 0, requests: int = 0, retries: int = 0) -> None:
    """Add to the traffic that watches the calling thread, if any does."""
    if traffic := getattr(_thread, "traffic", None):
        with _counting:
            traffic.bytes += size
            traffic.requests += requests
            traffic.retries += retries


class Storage(ABC):
    """Named files under one root. Safe to share between threads and to send to another process.

    A file appears whole or not at all, and is durable once the call returns. On a protocol that only fsspec knows,
    that and the race in `create` are as good as its plug-in makes them.
    A missing file raises `MissingError`, and any other failure `LatentCacheError`; both name the file.
    """

    root: str
    remote: bool
    listable = True  # plain HTTP has no listings

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    @property
    def in_memory(self) -> bool:
        """Whether its files are in this process, where no other can see them."""
        return self.root.startswith("memory://")

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """Return the bytes in [start, stop), or fewer if the file ends sooner. `stop` also bounds the memory used."""

    def read_into(self, name: str, targets: Iterable[tuple[int, memoryview]]) -> Iterator[int]:
        """Fill each buffer from its offset in a file, and after each give the count of bytes that it received."""
        for offset, target in targets:
            data = self.read(name, offset, offset + len(target))[: len(target)]
            target[: len(data)] = data
            yield len(data)

    def blocks(self, name: str) -> Iterator[bytes]:
        """Yield a whole file, a block at a time."""
        start = 0
        while True:
            block = self.read(name, start, start + _BLOCK)
            yield block
            if len(block) < _BLOCK:
                return
            start += _BLOCK

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def entries(self, folder: str = "") -> Iterator[StoredFile]:
        """Yield every file below a folder, at any depth and in any order; none if the folder is missing."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of any callers that race, exactly one gets True."""

    @abstractmethod
    def staging_path(self, name: str) -> Path:
        """Return a local path at which to build a large file, in a folder that exists."""

    @abstractmethod
    def commit(self, staged: Path, name: str) -> None:
        """Move a file from its staging path to its name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""


def read_up_to(descriptor: int, count: int) -> bytes:
    """Read so many bytes, or fewer only at the end of the file. One call to the system may give fewer anywhere."""
    data = os.read(descriptor, count)
    while len(data) < count and (more := os.read(descriptor, count - len(data))):
        data += more
    return data


@contextmanager
def disk_errors(action: str, path: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action == "read":
            raise MissingError(f"{path} does not exist. Check the path, or restore the file.") from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, then run the same command." if full else "Check the path and its permissions."
        raise LatentCacheError(f"Cannot {action} {path}: {error.strerror or error}. {remedy}") from error
