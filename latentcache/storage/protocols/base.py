"""What every protocol offers, and what several of them share."""

import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from latentcache.errors import require
from latentcache.storage.base import StoredFile

if TYPE_CHECKING:
    from aiohttp import ClientTimeout

CONNECT_SECONDS = 10
SILENCE_SECONDS = 30  # without a byte from the server; a large transfer may take as long as it needs
WRITER = "latentcache-writer"  # object metadata by which a writer knows its own object

# fsspec fixes only a file's name, size and type. These are the keys that its file systems give to the rest.
_TIME_KEYS = ("mtime", "last_modified", "LastModified", "created")
_ETAG_KEYS = ("etag", "ETag", "blob_id", "xet_hash")

T = TypeVar("T")


class Retry(typing.Protocol):
    def __call__(self, request: Callable[[], T], /) -> T:
        """Make one request until it succeeds."""


class Protocol(ABC):
    """Files under one root. A store that can only be read leaves the other methods as they are."""

    credentials: str  # the remedy for a denied request
    listable = True
    writable = False
    has_conditional_put = False

    @abstractmethod
    def __init__(self, root: str) -> None: ...

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def require_file(self, name: str) -> None:
        """Raise unless the file exists."""
        self.read(name, 0, 1)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        """The files below `folder`, which is empty or ends in a slash."""
        raise NotImplementedError

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        """Upload a file. With `writer`, only if it is absent, and marked as that writer's."""
        raise NotImplementedError

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        """Whether the file is the one that `put` was given with these arguments."""
        raise NotImplementedError

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        """Upload a file of any size, without holding it in memory."""
        raise NotImplementedError

    def delete(self, name: str) -> None:
        raise NotImplementedError


def stored_file(name: str, details: Mapping[str, Any]) -> StoredFile:
    """A row of an fsspec listing. A file of unknown age counts as new, so that `gc` errs towards keeping it."""
    modified = next(filter(None, map(details.get, _TIME_KEYS)), None)
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    elif not isinstance(modified, int | float):
        modified = time.time()
    etag = next(filter(None, map(details.get, _ETAG_KEYS)), None)
    return StoredFile(name, details["size"], modified, etag)


def files_below(root: str, folder: str, found: Mapping[str, Mapping[str, Any]]) -> Iterator[StoredFile]:
    """What fsspec's `find` gave for a folder, less the file that has the folder's own name. `root` ends in a slash."""
    for path, details in found.items():
        if path.startswith(root + folder):
            yield stored_file(path.removeprefix(root), details)


def bucket_and_prefix(root: str) -> tuple[str, str]:
    """The prefix is empty, or ends in a slash."""
    _, _, path = root.partition("://")
    bucket, _, prefix = f"{path}/".partition("/")
    return bucket, prefix


def http_timeout() -> "ClientTimeout":
    aiohttp = require("aiohttp", "http", "Reading over HTTP")
    return aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
