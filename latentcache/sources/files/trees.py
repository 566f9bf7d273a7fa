"""Files in folders, wherever they lie: on a disk, in an object store or inside an archive."""

from abc import ABC, abstractmethod
from functools import partial
from typing import IO, NamedTuple

from latentcache import limits
from latentcache.sources.files.names import is_video, join
from latentcache.storage.inputs import File
from latentcache.storage.lazy import LazyFile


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

    def video(self, path: str) -> File:
        """Nothing is read until it is opened."""
        size = self.size(path)
        return LazyFile(size, partial(self.open, path, size))

    def media(self, path: str) -> File:
        return self.video(path) if is_video(path) else self.image(path)

    def position(self, path: str) -> int:
        """Files are cheapest to read in this order."""
        return 0

    def stamp(self, path: str) -> str | None:
        """Changes whenever the file does. None if there is no telling."""
        return None

    def enters(self, folder: str, seen: set[str]) -> bool:
        """Whether a walk should go into a folder. `seen` is the walk's own, for this method to fill."""
        return True

    def refresh(self) -> None:  # noqa: B027
        """Forget what has been listed."""
