"""What every storage offers."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from latentcache.errors import LatentCacheError, MissingError

_BLOCK = 16 << 20


class StoredFile(NamedTuple):
    name: str  # from the root, with forward slashes
    size: int
    modified: float  # seconds since 1970
    etag: str | None = None


class Storage(ABC):
    """Named files under one root. Safe to share between threads and to send to another process.

    A file appears whole or not at all, and is durable once the call returns.
    A missing file raises `MissingError`, and any other failure `LatentCacheError`; both name the file.
    """

    root: str
    remote: bool
    listable = True  # plain HTTP has no listings

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """The bytes in [start, stop), or fewer if the file ends sooner. `stop` also bounds the memory used."""

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Several reads of one file."""
        return [self.read(name, start, stop) for start, stop in ranges]

    def blocks(self, name: str) -> Iterator[bytes]:
        """A whole file, a block at a time."""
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
        """Every file below a folder, at any depth and in any order; none if the folder is missing."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of any callers that race, exactly one gets True."""

    @abstractmethod
    def staging_path(self, name: str) -> Path:
        """A local path at which to build a large file, in a folder that exists."""

    @abstractmethod
    def commit(self, staged: Path, name: str) -> None:
        """Move a file from its staging path to its name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""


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
