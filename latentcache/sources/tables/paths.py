"""From the name that a row gives a file to its path in a tree."""

import posixpath
import re
from contextlib import suppress
from functools import lru_cache

from latentcache.errors import BadInputError
from latentcache.sources.files.local import LocalTree, is_absolute
from latentcache.sources.files.names import is_image, is_media, join, normal, split_extension
from latentcache.sources.files.trees import Tree
from latentcache.sources.options import SourceOptions

_PLAIN = re.compile(r"[^./:][^/:]*(/[^./][^/]*)*")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")  # on any system


class RowPaths:
    def __init__(self, tree: Tree, options: SourceOptions, anywhere: bool) -> None:
        """With `anywhere`, rows may lead out of the tree. That is for files that the user named."""
        self._tree, self.is_input = tree, is_media if options.videos else is_image
        self._anywhere = anywhere and isinstance(tree, LocalTree)
        self._folds_case: bool | None = None
        self._names_in = lru_cache(maxsize=None)(self._index)

    def place(self, name: str, folder: str, start: str = "") -> str:
        """The path that a name stands for. A relative one begins at `folder`, or at the full location `start`."""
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
        """The name on disk, which may differ in Unicode form, in letter case or, as kohya allows, by an extension."""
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
            matches = names.get(normal(part)) or names.get(normal(part).casefold(), [])
            if len(matches) > 1:
                raise BadInputError("the metadata file's name for it fits several files; give it exactly")
            if not matches:
                raise BadInputError("listed in the metadata file, but missing")
            found = posixpath.join(found, matches[0])
        return found

    def moved(self, name: str, folder: str) -> str | None:
        """The file below `folder` whose path ends like an absolute one from another machine. A folder must agree."""
        name = name.replace("\\", "/")
        if not _ABSOLUTE.match(name) or "://" in name or ".." in (parts := name.split("/")):
            return None
        own = self._tree.url(folder).rstrip("/").rpartition("/")[2]
        for first in range(1, len(parts) if parts[-2] == own else len(parts) - 1):
            with suppress(BadInputError):
                return self.find(join(folder, "/".join(parts[first:]).lstrip("/")))
        return None

    def _index(self, folder: str) -> dict[str, list[str]]:
        try:
            listing = self._tree.listing(folder)
        except BadInputError:
            return {}
        names = listing.files + listing.folders
        loose: dict[str, list[str]] = {}
        for name in names:
            loose.setdefault(normal(name).casefold(), []).append(name)
            if self.is_input(name):
                loose.setdefault(normal(split_extension(name)[0]), []).append(name)
        return loose | {normal(name): [name] for name in names}
