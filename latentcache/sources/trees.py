"""Files in folders, on a disk or in an object store, and the patterns that choose among them."""

import errno
import fnmatch
import glob
import logging
import os
import re
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from braceexpand import braceexpand
from xxhash import xxh3_128_hexdigest

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError, MissingError, UsageError
from latentcache.hashing import digest
from latentcache.sources.names import TARS, is_junk, is_media, is_video, join, normal
from latentcache.storage import is_remote, open_storage
from latentcache.storage.inputs import (
    MISSING,
    File,
    FilePath,
    LazyFile,
    failure,
    file_fingerprint,
    open_by_ranges,
    open_file,
    read_file,
)

logger = logging.getLogger(__name__)

UNMOUNTED = "the link leads {}; check that its disk is mounted, or remove the link"
# A broken link with one of these endings is reported when it is read.
_READ_AS_FILES = (*TARS, ".zip", ".parquet", ".arrow", ".txt", ".caption", ".json", ".jsonl", ".csv", ".tsv")

_MOST_EXPANSIONS = 2_000_000
_WILDCARD = re.compile(r"[*?\[{]")


class FolderListing(NamedTuple):
    files: list[str]
    folders: list[str]


class Tree(ABC):
    """Files in folders: on a disk, in an object store or inside an archive.

    Paths are relative, with forward slashes. A fault of one file raises `BadInputError`.
    """

    root: str

    def url(self, path: str) -> str:
        return join(self.root, path)

    @abstractmethod
    def listing(self, folder: str) -> FolderListing:
        """List the names in a folder, in any order and without junk."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        """Open a seekable file. Its size, if known, spares an object store a listing."""

    @abstractmethod
    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        """Read a whole file of at most `limit` bytes. `what` names it in the refusal."""

    def image(self, path: str) -> File:
        return self.read(path, limits.IMAGE_BYTES)

    def video(self, path: str) -> File:
        """Return a file of which nothing is read until it is opened."""
        size = self.size(path)
        return LazyFile(size, partial(self.open, path, size))

    def media(self, path: str) -> File:
        return self.video(path) if is_video(path) else self.image(path)

    def position(self, path: str) -> int:
        """Return a key for the order in which files are cheapest to read."""
        return 0

    def fingerprint(self, path: str) -> str | None:
        """Return a text that changes whenever the file does, or None if there is no telling."""
        return None

    def enters(self, folder: str, seen: set[str]) -> bool:
        """Tell whether a walk should go into a folder. `seen` is the walk's own, for this method to fill."""
        return True

    def refresh(self) -> None:  # noqa: B027
        """Forget what has been listed."""


def open_tree(root: str) -> Tree:
    """Open a folder on a disk, or a prefix in an object store."""
    return RemoteTree(root) if is_remote(root) else LocalTree(root)


class LocalTree(Tree):
    """A folder on a disk."""

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root).replace(os.sep, "/")
        self._prefix = self.root.rstrip("/") + "/"

    def url(self, path: str) -> str:
        """Return a file's full path. A metadata file that the user named may hold full paths already."""
        return path if is_absolute(path) else self._prefix + path

    def listing(self, folder: str) -> FolderListing:
        """List a folder.

        A link that leads nowhere may be a folder on an unmounted disk. It is given as one, whose listing fails.
        """
        listing, linked = FolderListing([], []), bool(folder) and os.path.islink(self.url(folder))
        entry = None  # stays so if the folder is empty
        try:
            with os.scandir(self.url(folder)) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False) or not os.path.isdir(entry):
                        if entry.name[0] != ".":
                            listing.files.append(entry.name)
                            if entry.is_symlink() and _may_be_a_lost_folder(entry):
                                listing.folders.append(entry.name)
                    elif not is_junk(entry.name):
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

    def video(self, path: str) -> File:
        return self.image(path)

    def fingerprint(self, path: str) -> str | None:
        try:
            status = file_fingerprint(self.url(path))
        except OSError:
            return None
        return xxh3_128_hexdigest(b"%d %d %d %d" % status) if status else None

    def enters(self, folder: str, seen: set[str]) -> bool:
        """Enter each folder once, however many links lead to it."""
        if not seen and not os.path.islink(self.url(folder)):
            return True
        if not os.path.exists(self.url(folder)):  # its listing says so
            return True
        root, target = Path(self.root).resolve(), Path(self.url(folder)).resolve()
        if not os.path.islink(self.url(folder)):
            return str(target) not in seen
        inside = target.is_relative_to(root) and not any(map(is_junk, target.relative_to(root).parts))
        if inside or root.is_relative_to(target) or not seen.isdisjoint(map(str, (target, *target.parents))):
            logger.warning(
                "Not following the link %s: it leads back to folders that are read anyway.", self.url(folder)
            )
            return False
        seen.add(str(target))
        return True


def is_absolute(path: str) -> bool:
    """Tell whether a path is a full one on this system. On Windows, so is `D:/a.jpg`."""
    return path[:1] == "/" or (path[1:3] == ":/" and os.path.isabs(path))


def _may_be_a_lost_folder(link: os.DirEntry[str]) -> bool:
    if is_media(link.name) or link.name.lower().endswith(_READ_AS_FILES) or is_junk(link.name):
        return False
    try:
        link.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False


class PackedMap:
    """A mapping for millions of paths, without a Python object for each.

    It leads from a key to all the values given for it, in their order. Keys are kept only as 128-bit hashes.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        keys, self._values, self._ends = bytearray(), bytearray(), array("Q", [0])
        for key, value in pairs:
            keys += digest(_as_bytes(key))
            self._values += _as_bytes(value)
            self._ends.append(len(self._values))
        hashes = np.frombuffer(keys, "S16")
        self._order = np.argsort(hashes, kind="stable")
        self._keys = hashes[self._order]

    def __len__(self) -> int:
        return len(self._keys)

    def get(self, key: str) -> list[str]:
        hashed = digest(_as_bytes(key))
        start, stop = self._keys.searchsorted(hashed, "left"), self._keys.searchsorted(hashed, "right")
        return [self._value(position) for position in self._order[start:stop].tolist()]

    def values(self) -> Iterator[str]:
        return map(self._value, range(len(self)))

    def _value(self, position: int) -> str:
        return self._values[self._ends[position] : self._ends[position + 1]].decode(errors="surrogatepass")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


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
        """Pair each file's path with its size and ETag, and each folder's, with a slash, with the names in it."""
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
            if not is_junk(name.rstrip("/")):
                (listing.folders if name.endswith("/") else listing.files).append(name.rstrip("/"))
        return listing

    def is_file(self, path: str) -> bool:
        return not path.endswith("/") and bool(self._index().get(path))

    def size(self, path: str) -> int:
        if not self.is_file(path):
            raise BadInputError(MISSING)
        return int(self._index().get(path)[0].partition(" ")[0])

    def fingerprint(self, path: str) -> str | None:
        return next((found for found in self._index().get(path) if not found.endswith(" ")), None)

    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        return open_by_ranges(partial(self._range, path), self.size(path) if size is None else size)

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


def is_pattern(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def expand_braces(pattern: str) -> list[str]:
    try:
        patterns = list(islice(braceexpand(pattern, escape=False), _MOST_EXPANSIONS + 1))
    except ValueError:  # unbalanced, so the braces are part of a name
        return [pattern]
    if len(patterns) > _MOST_EXPANSIONS:
        raise UsageError(f"{pattern} stands for more than {_MOST_EXPANSIONS:,} names. Use * instead.")
    return patterns


def matches(tree: Tree, patterns: list[str]) -> list[str]:
    """Return the files and folders that match shell-style patterns, alike on a disk and in an object store.

    Every pattern must match something, or a shard could go missing unseen.
    """
    unlisted: set[str] = set()

    @cache
    def listing(folder: str) -> tuple[FolderListing, dict[str, str]]:
        try:
            found = tree.listing(folder)
        except BadInputError:
            found = FolderListing([], [])
            unlisted.add(folder)
        return found, {normal(name): name for name in found.files + found.folders}

    def match(folder: str, parts: list[str]) -> Iterator[str]:
        if not parts:
            yield folder
        elif parts[0] == "**":
            yield from match(folder, parts[1:] or ["*"])
            for name in sorted(listing(folder)[0].folders):
                if folder.count("/") < limits.FOLDER_DEPTH and tree.enters(join(folder, name), links):
                    yield from match(join(folder, name), parts)
        else:
            names, part = listing(folder)[1], normal(parts[0])
            above, _, last = folder.rpartition("/")
            if folder and folder in unlisted and last in listing(above)[0].folders:
                yield folder  # the walk says why it cannot be read
            found = [part] if part in names else fnmatch.filter(names, part) if glob.has_magic(part) else []
            for name in found:
                yield from match(join(folder, names[name]), parts[1:])

    paths = []
    for pattern in patterns:
        links: set[str] = set()
        found = list(match("", [part for part in pattern.split("/") if part]))
        if not found:
            verb = "matches nothing" if glob.has_magic(pattern) else "does not exist"
            raise MissingError(f"The source {tree.url(pattern)} {verb}.")
        paths += found
    return paths
