"""Gives the items of any source their default caption, mask and paired image."""

import dataclasses
import re
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_128

from latentcache import limits
from latentcache.errors import BadInputError, MissingError
from latentcache.sources.base import Item, Source, Unit
from latentcache.sources.custom import checked_item, checked_unit
from latentcache.sources.discovery.folders import FolderSource
from latentcache.sources.files import open_tree
from latentcache.sources.files.names import CACHE_MARKER, is_image, is_media, join, normal, split_extension
from latentcache.sources.files.packed import PackedMap
from latentcache.sources.options import SourceOptions
from latentcache.storage.inputs import File

_CONTAINER = re.compile(r".*?\.(?:tar|tar\.\w+|tgz|zip|(?:parquet|arrow)/\d+)/", re.IGNORECASE)
_TEXT_KEYS = frozenset(["caption_file", "json_file", "cls_file", "caption", "metadata"])


class Partners:
    """A folder of masks or paired images, found by relative path with any image extension."""

    def __init__(self, location: str, what: str) -> None:
        self.tree, self._what = open_tree(location), what
        self._lock = threading.Lock()
        self._paths: PackedMap | None = None

    def __reduce__(self) -> tuple[type["Partners"], tuple[str, str]]:
        return Partners, (self.tree.root, self._what)

    def refresh(self) -> None:
        self.tree.refresh()
        self._paths = None
        if not self._index():
            raise MissingError(f"{self.tree.root} does not exist or holds no images, so there is no {self._what}.")

    def image(self, labels: Sequence[str], name: str) -> File:
        paths = self._find(labels, name)
        if not paths:
            raise BadInputError(f"it has no {self._what}")
        if len(paths) > 1:
            raise BadInputError(f"several files could be its {self._what}; keep one")
        try:
            return self.tree.image(paths[0])
        except BadInputError as error:
            raise BadInputError(f"its {self._what}: {error}") from error

    def stamp(self, labels: Sequence[str], name: str) -> str | None:
        return self._stamp(self._find(labels, name))

    def whole_stamp(self) -> str | None:
        return self._stamp(self._index().values())

    def _stamp(self, paths: Iterable[str]) -> str | None:
        hasher = xxh3_128()
        for path in paths:
            stamp = self.tree.stamp(path)
            if stamp is None:
                return None
            hasher.update(f"{path!a} {stamp}\n".encode())
        return hasher.hexdigest()

    def _find(self, labels: Sequence[str], name: str) -> list[str]:
        """Look in a folder named for the source, then at the top, then without the archive that holds the image."""
        labelled = (join(label, name) for label in labels if label)
        for path in map(normal, (*labelled, name, _CONTAINER.sub("", name, count=1))):
            stem = split_extension(path)[0] if is_media(path) else path
            if paths := self._index().get(path) or self._index().get(stem):  # a.jpg.png, then a.png
                return [found for found in paths if normal(found) == path] or paths
        return []

    def _index(self) -> PackedMap:
        with self._lock:
            if self._paths is None:
                self._paths = PackedMap((normal(split_extension(path)[0]), path) for path in self._images("", set()))
            return self._paths

    def _images(self, folder: str, links: set[str]) -> Iterator[str]:
        try:
            files, folders = self.tree.listing(folder)
        except BadInputError:
            return
        yield from (join(folder, name) for name in sorted(files) if is_image(name))
        if CACHE_MARKER not in files and folder.count("/") < limits.FOLDER_DEPTH:
            for name in sorted(folders):
                if self.tree.enters(join(folder, name), links):
                    yield from self._images(join(folder, name), links)


class CompletedSource(Source):
    """A source under its label, with the options applied that mean the same for every layout."""

    def __init__(self, source: Source, label: str, options: SourceOptions, labels: Sequence[str] = ()) -> None:
        """`labels` are all that it has had, today's first. Any of them may name its folder of partners."""
        self.label, self._source, self._default_caption = label, source, options.default_caption
        self._labels = tuple(labels) or (label,)
        self.is_custom = not type(source).__module__.startswith(f"{__package__}.")
        self._partners = {}
        if options.masks not in (None, "alpha"):
            self._partners["mask"] = Partners(options.masks or "", "mask")
        if options.pairs is not None:
            self._partners["pair"] = Partners(options.pairs, "paired image")

    def units(self) -> Iterator[Unit]:
        if not self._partners:
            return self._units()
        return self._units_with_partners()

    def subfolders(self, folder: str) -> list[str]:
        return self._source.subfolders(folder) if isinstance(self._source, FolderSource) else []

    def _units(self) -> Iterator[Unit]:
        units = self._source.units()
        return (checked_unit(unit, self._source) for unit in units) if self.is_custom else iter(units)

    def _units_with_partners(self) -> Iterator[Unit]:
        for partners in self._partners.values():
            partners.refresh()
        whole = None
        for unit in self._units():
            if not self.is_custom and "container" not in unit.detail:
                stamps = [partners.stamp(self._labels, unit.name) for partners in self._partners.values()]
            else:  # there is no telling which partners the unit needs without reading it
                stamps = whole = whole or [partners.whole_stamp() for partners in self._partners.values()]
            yield unit._replace(stamp=None if None in (unit.stamp, *stamps) else f"{unit.stamp}|{stamps}")

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        for item in self._source.read(unit, names):
            if self.is_custom:
                item = checked_item(item, self._source, with_metadata=names is None)
            if item.problem is not None:
                yield item
            elif names is None or item.name in names:
                yield self._complete(item, with_partners=self.is_custom or "text_only" not in unit.detail)

    def _complete(self, item: Item, with_partners: bool) -> Item:
        changes: dict[str, Any] = {}
        if not item.caption and self._default_caption is not None:
            changes = {"caption": self._default_caption, "warning": "no caption, so the default caption was used"}
        try:
            for field, partners in self._partners.items() if with_partners else ():
                if getattr(item, field) is None:
                    changes[field] = partners.image(self._labels, item.name)
        except BadInputError as error:
            changes["problem"] = str(error)
        return dataclasses.replace(item, **changes) if changes else item


def is_custom(source: Source) -> bool:
    """Whether the user's own code reads it."""
    return not isinstance(source, CompletedSource) or source.is_custom


def subfolders(source: Source, folder: str) -> list[str]:
    """The folders in one of a source's own, where it can list them without regard to their images."""
    return source.subfolders(folder) if isinstance(source, CompletedSource) else []


def without_image(source: Source, unit: Unit) -> Unit | None:
    """A unit that gives the same text and leaves the image unread. None unless the image is a file of its own."""
    if is_custom(source) or "container" in unit.detail or "problem" in unit.detail:
        return None
    return unit._replace(detail=unit.detail | {"text_only": True})


def without_text(source: Source, unit: Unit) -> Unit:
    """A unit that gives the same images. Its caption and metadata, which the scan has read, are not read again."""
    if is_custom(source):
        return unit
    return Unit(unit.name, unit.stamp, {key: value for key, value in unit.detail.items() if key not in _TEXT_KEYS})
