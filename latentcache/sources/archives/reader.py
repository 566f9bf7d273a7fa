"""Items from inside tars and zips. An archive is a tree, so it may hold any layout that a folder may."""

import copy
import io
import json
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from typing import IO, cast

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.archives.members import REPEATED, Member
from latentcache.sources.archives.tar_samples import TarScan, by_field
from latentcache.sources.archives.tars import Tar
from latentcache.sources.archives.zips import Zip
from latentcache.sources.base import Item
from latentcache.sources.discovery.entries import Entry, Sidecars, blank_item, read_entry
from latentcache.sources.discovery.walk import Walk
from latentcache.sources.files.names import is_image, is_litter, join, printable
from latentcache.sources.files.trees import FolderListing, Tree
from latentcache.sources.options import SourceOptions
from latentcache.storage.inputs import MISSING

_PLACE = ("subset", "repeats", "validation", "class_words", "warning")
_zip_lock = threading.Lock()


class ArchiveTree(Tree):
    def __init__(self, root: str, members: Iterable[Member], fetch: Callable[[Member], bytes]) -> None:
        self.root, self.fetch = root, fetch
        self._members: dict[str, Member] = {}
        self._replaced: list[Member] = []
        self._listings: dict[str, FolderListing] = {}
        for member in members:
            if member.name in self._members and is_image(member.name):
                self._replaced.append(self._members[member.name])
            self._members[member.name] = member  # the later of two counts, as in unpacking

    def listing(self, folder: str) -> FolderListing:
        self._listings = self._listings or _index_folders(filter(None, self._members))
        return self._listings.get(folder) or FolderListing([], [])

    def is_file(self, path: str) -> bool:
        return path in self._members

    def size(self, path: str) -> int:
        return self._member(path).size

    def open(self, path: str, size: int | None = None) -> IO[bytes]:
        return io.BytesIO(self.read(path, limits.DOCUMENT_BYTES))

    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        member = self._member(path)
        if member.size > limit:
            raise BadInputError(limits.too_large(what, limit))
        return self.fetch(member)

    def entries(self, place: Entry, options: SourceOptions) -> list[Entry]:
        """The inputs, in the order in which their images lie."""
        entries = [*Walk(self, options).entries(place), *(_repeated(member, place) for member in self._replaced)]
        for entry in entries:
            if "container" in entry:
                entry["problem"] = "an archive or table inside an archive is not read; unpack the outer one"
        return sorted(entries, key=self.offset)

    def offset(self, entry: Entry) -> int:
        member = self._members.get(entry["path"])
        return self._members.get(member.link or "", member).offset if member else 0

    def _member(self, path: str) -> Member:
        member = self._members.get(path)
        if member and member.link is not None:
            member = self._members.get(member.link)
        if member is None or member.link is not None:
            raise BadInputError(MISSING)
        return member


def _index_folders(paths: Iterable[str]) -> dict[str, FolderListing]:
    """The listings of the folders that hold these files."""
    listings = {"": FolderListing([], [])}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder not in listings:
            parent = ""
            for part in folder.split("/")[: limits.FOLDER_DEPTH + 1]:
                if (child := join(parent, part)) not in listings:
                    listings[child] = FolderListing([], [])
                    if not is_litter(part):
                        listings[parent].folders.append(part)
                parent = child
        if folder in listings and not is_litter(name):
            listings[folder].files.append(name)
    return listings


def _repeated(member: Member, place: Entry) -> Entry:
    return {**place, "path": f"{member.name}#{member.offset}", "problem": REPEATED}


class ArchiveReader:
    """Reads one unit: a tar, or the inputs whose images begin in one stretch of a zip."""

    def __init__(
        self, tree: Tree, entry: Entry, prefix: str, options: SourceOptions, names: Container[str] | None
    ) -> None:
        self._tree, self._entry, self._prefix, self._options, self._names = tree, entry, prefix, options, names
        self._where = tree.url(entry["path"])
        self._place = cast(Entry, {key: value for key, value in entry.items() if key in _PLACE})

    def read_zip(self, stamp: str | None) -> Iterator[Item]:
        size, part, parts = self._entry["size"], self._entry["part"], self._entry["parts"]
        question = (self._tree, self._entry["path"], size, json.dumps(self._place), self._options, stamp)
        try:
            if parts == 1 or stamp is None:
                archive, entries = _zip_contents.__wrapped__(*question)
            else:
                with _zip_lock:  # or each thread would build a directory of its own
                    archive, entries = _zip_contents(*question)
        except BadInputError:
            if part:
                return  # the first part reports it
            raise
        with self._tree.open(self._entry["path"], size) as file:
            archive = copy.copy(archive)
            archive.fetch = Zip(file, self._where).read
            own = (entry for entry in entries if min(archive.offset(entry) * parts // size, parts - 1) == part)
            yield from self._items(archive, own)

    def read_tar(self) -> Iterator[Item]:
        """One pass finds the members and keeps the captions, and a second takes the images in order.

        img2dataset's samples are known to be whole, so the first pass yields them and the second has nothing to do.
        """
        with self._tree.open(self._entry["path"], self._entry["size"]) as file:
            scan = TarScan(
                Tar(file, self._where), self._options.caption_ext, lambda path: self._wanted(path) is not None
            )
            for members in scan.samples():
                sidecars = Sidecars((member.name for member in members), self._options.caption_ext)
                images = (member.name for member in members if is_image(member.name))
                entries = [sidecars.attach({**self._place, "path": name}) for name in images]
                yield from self._items(ArchiveTree(self._where, members, scan.fetch), entries)
            archive = ArchiveTree(self._where, scan.members, scan.fetch)
            entries = by_field(archive, archive.entries(self._place, self._options), self._options)
            yield from self._items(archive, map(scan.checked, entries))
        if scan.problem:
            yield blank_item({**self._entry, "problem": scan.problem}, self._entry["path"])

    def _items(self, archive: Tree, entries: Iterable[Entry]) -> Iterator[Item]:
        for entry in entries:
            if (name := self._wanted(entry["path"])) is not None:
                yield read_entry(archive, entry, name, self._options)

    def _wanted(self, path: str) -> str | None:
        name = printable(join(self._prefix, path))
        return name if self._names is None or name in self._names else None


@lru_cache(maxsize=2)
def _zip_contents(
    tree: Tree, path: str, size: int, place: str, options: SourceOptions, stamp: str | None
) -> tuple[ArchiveTree, list[Entry]]:
    with tree.open(path, size) as file:
        zip_file = Zip(file, tree.url(path))
        archive = ArchiveTree(tree.url(path), zip_file.members(), zip_file.read)
        return archive, archive.entries(json.loads(place), options)
