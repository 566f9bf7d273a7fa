"""Matches paths loosely, as when a row spells a file's name otherwise, or the file has moved or been packed."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.names import is_image, is_media, join, normal, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.trees import LocalTree, PackedMap, Tree, is_absolute

_PLAIN = re.compile(r"[^./:][^/:]*(/[^./][^/]*)*")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")  # on any system

_ARCHIVE_EXTENSIONS = r"tar|tar\.\w+|tgz|zip"
_ARCHIVE = re.compile(rf"([^/]*)\.(?:{_ARCHIVE_EXTENSIONS})/")
_CONTAINER = re.compile(rf".*?\.(?:{_ARCHIVE_EXTENSIONS}|(?:parquet|arrow)/\d+)/", re.IGNORECASE)
_MOST_NAMESAKES = 64


def folded(path: str) -> str:
    """Return the form in which paths are compared without regard to their case."""
    return normal(path).casefold()


def normal_stem(path: str) -> str:
    """Return the form in which paths are compared without regard to their extensions."""
    return normal(split_extension(path)[0])


def endings(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def in_archive(path: str) -> bool:
    return _ARCHIVE.search(path.lower()) is not None


def unpacked(path: str) -> tuple[str, str]:
    """Return where a member would be if its archive were unpacked: into a folder of its name, and beside itself."""
    return _ARCHIVE.sub(r"\1/", path), _ARCHIVE.sub("", path)


def inside_container(path: str) -> str:
    """Drop the archive, or the row of a table, that holds a file, and the folders above that."""
    return _CONTAINER.sub("", path, count=1)


class RowPaths:
    """Finds the file that a row names."""

    def __init__(self, tree: Tree, options: SourceOptions, anywhere: bool) -> None:
        """Let rows lead out of the tree only with `anywhere`, which is for files that the user named."""
        self._tree, self.is_input = tree, is_media if options.videos else is_image
        self._anywhere = anywhere and isinstance(tree, LocalTree)
        self._folds_case: bool | None = None
        self._names_in = lru_cache(maxsize=None)(self._index)

    def resolve(self, name: str, folder: str, start: str = "") -> str:
        """Return the path that a name stands for. A relative one begins at `folder`, or at the location `start`."""
        name = name.replace("\\", "/")
        if start and not _ABSOLUTE.match(name):
            name = join(start, name)
        if _PLAIN.fullmatch(name):
            return join(folder, name)
        base = self._tree.url(folder).rstrip("/") + "/"
        relative = posixpath.normpath(name.removeprefix(base))
        if not _ABSOLUTE.match(name.removeprefix(base)) and relative.split("/")[0] != "..":
            return join(folder, relative)
        if self._anywhere and "://" not in name:
            return posixpath.normpath(name if _ABSOLUTE.match(name) else base + name).removeprefix(base)
        raise BadInputError("the metadata file names a URL, or a path outside its own folder")

    def find(self, path: str) -> str:
        """Return the name on disk, which may differ in Unicode form, in case or, as kohya allows, by an extension."""
        if not self._tree.is_file(path):
            return self._listed(path)
        if self._folds_case is None and path != path.swapcase():
            self._folds_case = self._tree.is_file(path.swapcase())
        if self._folds_case and not is_absolute(path):  # as on Windows and macOS, where a walk finds another spelling
            with suppress(BadInputError):
                return self._listed(path)
        return path

    def _listed(self, path: str) -> str:
        root = _ABSOLUTE.match(path)
        if root and not is_absolute(path):
            raise BadInputError("the metadata file names a path on a Windows drive; make its paths relative")
        found = root[0] if root else ""
        for part in path[len(found) :].lstrip("/").split("/"):
            names = self._names_in(found)
            matches = names.get(normal(part)) or names.get(folded(part), [])
            if len(matches) > 1:
                raise BadInputError("the metadata file's name for it fits several files; give it exactly")
            if not matches:
                raise BadInputError("listed in the metadata file, but missing")
            found = posixpath.join(found, matches[0])
        return found

    def moved(self, name: str, folder: str) -> str | None:
        """Find the file below `folder` whose path ends like a full one from another machine. A folder must agree."""
        name = name.replace("\\", "/")
        if not _ABSOLUTE.match(name) or "://" in name or ".." in (parts := name.split("/")):
            return None
        own = self._tree.url(folder).rstrip("/").rpartition("/")[2]
        candidates = endings("/".join(parts[1:][-limits.FOLDER_DEPTH - 1 :]))
        if parts[-2] != own:  # the file's name alone says too little
            candidates.pop()
        for ending in candidates:
            with suppress(BadInputError):
                return self.find(join(folder, ending.lstrip("/")))
        return None

    def _index(self, folder: str) -> dict[str, list[str]]:
        try:
            listing = self._tree.listing(folder)
        except BadInputError:
            return {}
        names = listing.files + listing.folders
        loose: dict[str, list[str]] = {}
        for name in names:
            loose.setdefault(folded(name), []).append(name)
            if self.is_input(name):
                loose.setdefault(normal_stem(name), []).append(name)
        return loose | {normal(name): [name] for name in names}


class PathEndings:
    """Finds a file's row among those whose paths lead nowhere. One of the two paths must be the end of the other."""

    def __init__(self) -> None:
        self._rows: dict[str, str] = {}
        self._by_name: dict[str, list[str]] = {}

    def add(self, path: str, row: str) -> None:
        key = _ARCHIVE.sub(r"\1/", folded(path.replace("\\", "/")))
        if key not in self._rows:
            self._rows[key] = row
            self._by_name.setdefault(key.rpartition("/")[2], []).append(key)

    def find(self, path: str) -> str | None:
        """Return the row that shares the longest ending. An archive counts as a folder of its name, or as none."""
        path = folded(path.replace("\\", "/"))
        in_folder, beside = unpacked(path)
        for ending in sorted({*endings(in_folder), *endings(beside)}, key=lambda each: (-len(each), each)):
            if row := self._rows.get(ending) or self._rows.get(split_extension(ending)[0]):
                return row
        namesakes = self._by_name.get(path.rpartition("/")[2], [])
        for ending in (in_folder, beside) if len(namesakes) <= _MOST_NAMESAKES else ():
            longer = [key for key in namesakes if key.endswith(f"/{ending}")]
            if len(longer) == 1:
                return self._rows[longer[0]]
        return None


def index_endings(paths: Iterable[str]) -> PackedMap:
    """Return a map in which each ending of a `normal_stem` has a value for every path that ends so."""
    return PackedMap((ending, "") for path in paths for ending in endings(normal_stem(path)))
