"""A tree in an object store."""

import io
import logging
import threading
from collections.abc import Iterator
from functools import partial
from typing import IO

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, MissingError
from latentcache.sources.files.names import is_litter
from latentcache.sources.files.packed import PackedMap
from latentcache.sources.files.ranges import RangeReader
from latentcache.sources.files.trees import FolderListing, Tree
from latentcache.storage import open_storage
from latentcache.storage.inputs import MISSING

logger = logging.getLogger(__name__)


class RemoteTree(Tree):
    """A prefix in an object store, listed once. Reading a file whole needs no listing."""

    def __init__(self, root: str) -> None:
        self._storage = open_storage(root)
        self.root = self._storage.root
        if not self._storage.listable:
            raise LatentCacheError(f"Cannot read a dataset from {root}: HTTP has no listings. Download it first.")
        self._lock = threading.Lock()
        self.refresh()

    def __reduce__(self) -> tuple[type["RemoteTree"], tuple[str]]:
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
        for stored in self._storage.entries():
            if "//" in f"/{stored.name}":  # no path can name such a key
                logger.warning("Ignoring %s: its key has an empty part.", self.url(stored.name))
                continue
            yield stored.name, f"{stored.size} {stored.etag or ''}"
            folder, _, name = stored.name.rpartition("/")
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
