"""A tree on a disk."""

import errno
import logging
import os
from pathlib import Path
from typing import IO

from xxhash import xxh3_128_hexdigest

from latentcache.errors import BadInputError
from latentcache.sources.files.names import TARS, is_litter, is_media
from latentcache.sources.files.trees import FolderListing, Tree
from latentcache.storage.inputs import File, FilePath, failure, open_file, read_file
from latentcache.storage.stamps import file_stamp

logger = logging.getLogger(__name__)

UNMOUNTED = "the link leads {}; check that its disk is mounted, or remove the link"
# A broken link with one of these endings is reported when it is read.
_READ_AS_FILES = (*TARS, ".zip", ".parquet", ".arrow", ".txt", ".caption", ".json", ".jsonl", ".csv", ".tsv")


def is_absolute(path: str) -> bool:
    """On Windows, so is `D:/a.jpg`."""
    return path[:1] == "/" or (path[1:3] == ":/" and os.path.isabs(path))


class LocalTree(Tree):
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root).replace(os.sep, "/")
        self._prefix = self.root.rstrip("/") + "/"

    def url(self, path: str) -> str:
        """A metadata file that the user named may hold absolute paths."""
        return path if is_absolute(path) else self._prefix + path

    def listing(self, folder: str) -> FolderListing:
        """A link that leads nowhere may be a folder on an unmounted disk. It is given as one, whose listing fails."""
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

    def video(self, path: str) -> File:
        return self.image(path)

    def stamp(self, path: str) -> str | None:
        try:
            stamp = file_stamp(self.url(path))
        except OSError:
            return None
        return xxh3_128_hexdigest(b"%d %d %d %d" % stamp) if stamp else None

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


def _may_be_a_lost_folder(link: os.DirEntry[str]) -> bool:
    if is_media(link.name) or link.name.lower().endswith(_READ_AS_FILES) or is_litter(link.name):
        return False
    try:
        link.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False
