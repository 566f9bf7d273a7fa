"""Items from inside tars and zips. An archive is a tree, so it may hold any layout that a folder may."""

import copy
import io
import json
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, lru_cache
from itertools import groupby
from typing import IO, cast

from latentcache.errors import BadInputError
from latentcache.sources import limits
from latentcache.sources.base import Item
from latentcache.sources.entries import Entry, Sidecars, blank_item, read_entry
from latentcache.sources.files import MISSING
from latentcache.sources.layout import Walk
from latentcache.sources.members import Member
from latentcache.sources.names import is_image, is_litter, join, printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.tars import Tar
from latentcache.sources.trees import Listing, Tree, index_folders
from latentcache.sources.zips import Zip

_KEPT_BYTES = 256 * limits.MIB  # of a tar's captions
_PLACE = ("subset", "repeats", "validation", "class_words", "warning")
_REPEATED = "the archive has another file of this name"
_FIELD = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>(?:[a-z_]+\.)?\w+)")
_zip_lock = threading.Lock()


class ArchiveTree(Tree):
    def __init__(self, root: str, members: Iterable[Member], fetch: Callable[[Member], bytes]) -> None:
        self.root, self.fetch = root, fetch
        self._members: dict[str, Member] = {}
        self._replaced: list[Member] = []
        self._listings: dict[str, Listing] = {}
        for member in members:
            if member.name in self._members and is_image(member.name):
                self._replaced.append(self._members[member.name])
            self._members[member.name] = member  # the later of two counts, as in unpacking

    def listing(self, folder: str) -> Listing:
        self._listings = self._listings or index_folders(filter(None, self._members))
        return self._listings.get(folder) or Listing([], [])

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


def _repeated(member: Member, place: Entry) -> Entry:
    return {**place, "path": f"{member.name}#{member.offset}", "problem": _REPEATED}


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
            scan = _TarScan(
                Tar(file, self._where), self._options.caption_ext, lambda path: self._wanted(path) is not None
            )
            for members in scan.samples():
                sidecars = Sidecars((member.name for member in members), self._options.caption_ext)
                images = (member.name for member in members if is_image(member.name))
                entries = [sidecars.attach({**self._place, "path": name}) for name in images]
                yield from self._items(ArchiveTree(self._where, members, scan.fetch), entries)
            archive = ArchiveTree(self._where, scan.members, scan.fetch)
            entries = _by_field(archive, archive.entries(self._place, self._options), self._options)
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


class _TarScan:
    """The first pass over a tar."""

    def __init__(self, tar: Tar, caption_ext: str | None, wanted: Callable[[str], bool]) -> None:
        self._tar, self._wanted = tar, wanted
        self._texts = (".json", caption_ext) if caption_ext else (".json", ".txt", ".caption")
        self._kept: dict[Member, bytes] = {}
        self._room = _KEPT_BYTES
        self._keys: set[str] = set()
        self.members: list[Member] = []  # those that `samples` has not given
        self.problem: str | None = None

    def samples(self) -> Iterator[list[Member]]:
        """Run through the whole tar, giving the img2dataset samples that it starts with."""
        in_samples = True
        try:
            for key, neighbours in groupby(self._tar.members(), _key):
                for member in neighbours:
                    self._take(member, in_samples)
                if in_samples := in_samples and self._is_sample(key):
                    self._keys.add(key)
                    yield self.members
                    self.members, self._kept, self._room = [], {}, _KEPT_BYTES
        except BadInputError as error:
            self.problem = str(error)

    def fetch(self, member: Member) -> bytes:
        return self._kept[member] if member in self._kept else self._tar.read(member)

    def checked(self, entry: Entry) -> Entry:
        """Refuse an image that repeats a sample's name, or whose caption may have been cut off."""
        key = entry["path"].rpartition(".")[0]
        if key in self._keys:
            return {**entry, "path": f"{entry['path']}#2", "problem": _REPEATED}
        if self.problem and key == _key(self.members[-1]) and not ("caption_file" in entry or "caption" in entry):
            return {**entry, "problem": self.problem}
        return entry

    def _take(self, member: Member, images_too: bool) -> None:
        self.members.append(member)
        if is_image(member.name):
            keep = images_too and member.size <= self._room and self._wanted(member.name)
        else:
            keep = member.size <= limits.CAPTION_BYTES and member.name.lower().endswith(self._texts)
            if keep and member.size > self._room and self._tar.compressed:
                raise BadInputError("the archive has too much text to be read while compressed; decompress it")
        if keep and member.size <= self._room:
            self._kept[member] = self._tar.read(member)
            self._room -= member.size

    def _is_sample(self, key: str) -> bool:
        """img2dataset's JSON repeats the key."""
        repeated = key in self._keys or len({member.name for member in self.members}) < len(self.members)
        if "/" in key or is_litter(key) or repeated:
            return False
        mark = f'"key": "{key}"'.encode(errors="replace")
        return any(member.name.endswith(".json") and mark in data for member, data in self._kept.items())


def _by_field(archive: Tree, entries: list[Entry], options: SourceOptions) -> list[Entry]:
    """WebDataset ends a key at its first dot, so `7.image.jpg` and `7.depth.png` are fields that share `7.txt`."""
    sidecars = cache(lambda folder: Sidecars(archive.listing(folder).files, options.caption_ext))
    chosen = []
    for entry in entries:
        if (match := _FIELD.fullmatch(entry["path"])) is None:
            continue
        if options.image_column in (match["field"], match["field"].partition(".")[0]):
            chosen.append(entry)
        if "." in match["field"] and entry.keys().isdisjoint(("caption_file", "json_file", "caption")):
            found = sidecars(entry["path"].rpartition("/")[0]).attach({"path": f"{match['key']}.jpg"})
            if len(found) > 1:
                entry.update({**found, "path": entry["path"]})
                if not options.image_column:
                    entry["warning"] = "each image field of a WebDataset sample was taken; --image-column chooses one"
    return chosen or entries


def _key(member: Member) -> str:
    return member.name.rpartition(".")[0]


@lru_cache(maxsize=2)
def _zip_contents(
    tree: Tree, path: str, size: int, place: str, options: SourceOptions, stamp: str | None
) -> tuple[ArchiveTree, list[Entry]]:
    with tree.open(path, size) as file:
        zip_file = Zip(file, tree.url(path))
        archive = ArchiveTree(tree.url(path), zip_file.members(), zip_file.read)
        return archive, archive.entries(json.loads(place), options)
