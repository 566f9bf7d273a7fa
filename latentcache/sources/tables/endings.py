"""Matches files with rows whose paths lead nowhere, as when the files lie in an archive or one folder down."""

import re

from latentcache.sources.files.names import normal, split_extension

_ARCHIVE = re.compile(r"([^/]*)\.(?:tar|tar\.\w+|tgz|zip)/")
_MOST_NAMESAKES = 64


class PathEndings:
    """One of two paths must be the end of the other."""

    def __init__(self) -> None:
        self._rows: dict[str, str] = {}
        self._by_name: dict[str, list[str]] = {}

    def add(self, path: str, row: str) -> None:
        key = _ARCHIVE.sub(r"\1/", _simple(path))
        if key not in self._rows:
            self._rows[key] = row
            self._by_name.setdefault(key.rpartition("/")[2], []).append(key)

    def find(self, path: str) -> str | None:
        """The row that shares the longest ending. An archive counts as a folder of its name, or as none."""
        path = _simple(path)
        in_folder, in_place = unpacked(path)
        for ending in sorted({*endings(in_folder), *endings(in_place)}, key=lambda each: (-len(each), each)):
            if row := self._rows.get(ending) or self._rows.get(split_extension(ending)[0]):
                return row
        namesakes = self._by_name.get(path.rpartition("/")[2], [])
        for ending in (in_folder, in_place) if len(namesakes) <= _MOST_NAMESAKES else ():
            longer = [key for key in namesakes if key.endswith(f"/{ending}")]
            if len(longer) == 1:
                return self._rows[longer[0]]
        return None


def in_archive(path: str) -> bool:
    return _ARCHIVE.search(path.lower()) is not None


def unpacked(path: str) -> tuple[str, str]:
    """Where a member would lie if its archive were unpacked into a folder of its name, or where it lies."""
    return _ARCHIVE.sub(r"\1/", path), _ARCHIVE.sub("", path)


def endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _simple(path: str) -> str:
    return normal(path).replace("\\", "/").casefold()
