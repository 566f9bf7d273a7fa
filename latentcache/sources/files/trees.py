"""Files in folders, wherever they lie: on a disk, in an object store or inside an archive."""

import errno
import io
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, MissingError
from latentcache.sources.files.names import TARS, is_image, is_litter, join
from latentcache.sources.files.packed import PackedMap
from latentcache.sources.files.ranges import RangeReader
from latentcache.storage import is_remote, open_storage
from latentcache.storage.inputs import MISSING, File, FilePath, failure, open_file, read_file

logger = logging.getLogger(__name__)

# File times are coarse, so a file this fresh could change again and keep its times.
SETTLE_NS = 2 * 10**9
UNMOUNTED = "the link leads {}; check that its disk is mounted, or remove the link"
# A broken link with one of these endings is reported when it is read.
_READ_AS_FILES = (*TARS, ".zip", ".parquet", ".arrow", ".txt", ".caption", ".json", ".jsonl", ".csv", ".tsv")


class FolderListing(NamedTuple):
    files: list[str]
    folders: list[str]


class Tree(ABC):
    """Paths are relative, with forward slashes. A fault of one file raises `BadInputError`."""

    root: str

    def url(self, path: str) -> str:
        return join(self.root, path)

    @abstractmethod
    def listing(self, folder: str) -> FolderListing:
        """The names in a folder, in any order and without litter."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        """A seekable file. Its size, if known, spares an object store a listing."""

    @abstractmethod
    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        """A whole file of at most `limit` bytes. `what` names it in the refusal."""

    def image(self, path: str) -> File:
        return self.read(path, limits.IMAGE_BYTES)

    def stamp(self, path: str) -> str | None:
        """Changes whenever the file does. None if there is no telling."""
        return None

    def enters(self, folder: str, seen: set[str]) -> bool:
        """Whether a walk should go into a folder. `seen` is the walk's own, for this method to fill."""
        return True

    def refresh(self) -> None:  # noqa: B027
        """Forget what has been listed."""


class LocalTree(Tree):
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root).replace(os.sep, "/")
        self._prefix = self.root.rstrip("/") + "/"

    def url(self, path: str) -> str:
        """A metadata file that the user named may hold absolute paths."""
        return path if path[:1] == "/" else self._prefix + path

    def listing(self, folder: str) -> FolderListing:
        """A link that leads nowhere may be a folder on an unmounted disk. It is given as one, whose listing fails."""
        listing, linked, entry = FolderListing([], []), bool(folder) and os.path.islink(self.url(folder)), None
        try:
            with os.scandir(self.url(folder)) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False) or not os.path.isdir(entry):
                        if entry.name[0] != ".":
                            listing.files.append(entry.name)
                            if entry.is_symlink() and _may_be_a_lost_folder(entry):
                                listing.folders.append(entry.name)
                    elif not is_litter(entry.name):
                        listing.folders.append(entry.name)
        except OSError as error:
            if linked and isinstance(error, FileNotFoundError):
                raise BadInputError(UNMOUNTED.format("nowhere")) from error
            raise failure(error, self.url(folder)) from error
        if linked and entry is None:
            raise BadInputError(UNMOUNTED.format("to an empty folder"))
        return listing

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.url(path))

    def size(self, path: str) -> int:
        try:
            return os.stat(self.url(path)).st_size
        except OSError as error:
            raise failure(error, self.url(path)) from error

    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        return open(open_file(self.url(path))[0], "rb")

    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        return read_file(self.url(path), limit, what)

    def image(self, path: str) -> File:
        return FilePath(self.url(path))

    def stamp(self, path: str) -> str | None:
        try:
            status = os.stat(path if path[0] == "/" else self._prefix + path)
        except OSError:
            return None
        now, modified, changed = time.time_ns(), status.st_mtime_ns, status.st_ctime_ns
        if abs(now - changed) < SETTLE_NS or abs(now - modified) < SETTLE_NS:
            return None
        return xxh3_128_hexdigest(b"%d %d %d %d" % (status.st_size, modified, changed, status.st_ino))

    def enters(self, folder: str, seen: set[str]) -> bool:
        """Each folder is read once, however many links lead to it."""
        if not seen and not os.path.islink(self.url(folder)):
            return True
        if not os.path.exists(self.url(folder)):  # its listing says so
            return True
        root, target = Path(self.root).resolve(), Path(self.url(folder)).resolve()
        if not os.path.islink(self.url(folder)):
            return str(target) not in seen
        inside = target.is_relative_to(root) and not any(map(is_litter, target.relative_to(root).parts))
        if inside or root.is_relative_to(target) or not seen.isdisjoint(map(str, (target, *target.parents))):
            logger.warning(
                "Not following the link %s: it leads back to folders that are read anyway.", self.url(folder)
            )
            return False
        seen.add(str(target))
        return True


class RemoteTree(Tree):
    """A prefix in an object store, listed once. Reading a file whole needs no listing."""

    def __init__(self, root: str) -> None:
        self._storage = open_storage(root)
        self.root = self._storage.root
        if not self._storage.listable:
            raise LatentCacheError(f"Cannot read a dataset from {root}: HTTP has no listings. Download it first.")
        self._lock = threading.Lock()
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTree, (self.root,)

    def refresh(self) -> None:
        self._listed: PackedMap | None = None

    def _index(self) -> PackedMap:
        with self._lock:
            if self._listed is None:
                self._listed = PackedMap(self._pairs())
            return self._listed

    def _pairs(self) -> Iterator[tuple[str, str]]:
        """A file's path leads to its size and ETag. A folder's, with a slash, leads to the names in it."""
        folders = {""}
        for entry in self._storage.entries():
            if "//" in f"/{entry.name}":  # no path can name such a key
                logger.warning("Ignoring %s: its key has an empty part.", self.url(entry.name))
                continue
            yield entry.name, f"{entry.size} {entry.etag or ''}"
            folder, _, name = entry.name.rpartition("/")
            yield f"{folder}/", name
            while folder not in folders:
                folders.add(folder)
                folder, _, name = folder.rpartition("/")
                yield f"{folder}/", f"{name}/"

    def listing(self, folder: str) -> FolderListing:
        listing = FolderListing([], [])
        for name in self._index().get(f"{folder}/"):
            if not is_litter(name.rstrip("/")):
                (listing.folders if name.endswith("/") else listing.files).append(name.rstrip("/"))
        return listing

    def is_file(self, path: str) -> bool:
        return not path.endswith("/") and bool(self._index().get(path))

    def size(self, path: str) -> int:
        if not self.is_file(path):
            raise BadInputError(MISSING)
        return int(self._index().get(path)[0].partition(" ")[0])

    def stamp(self, path: str) -> str | None:
        return next((found for found in self._index().get(path) if not found.endswith(" ")), None)

    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        return io.BufferedReader(RangeReader(partial(self._range, path), self.size(path) if size is None else size))

    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        first = min(limit, 64 * limits.MIB)  # nearly every file ends within one request
        data = self._range(path, 0, first)
        if len(data) < first:
            return data
        if self._range(path, limit, limit + 1):
            raise BadInputError(limits.too_large(what, limit))
        return data + self._range(path, first, limit)

    def _range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return self._storage.read(path, start, stop)
        except MissingError as error:
            raise BadInputError(MISSING) from error


def _may_be_a_lost_folder(link: os.DirEntry[str]) -> bool:
    if is_image(link.name) or link.name.lower().endswith(_READ_AS_FILES) or is_litter(link.name):
        return False
    try:
        link.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False


def open_tree(root: str) -> Tree:
    return RemoteTree(root) if is_remote(root) else LocalTree(root)
