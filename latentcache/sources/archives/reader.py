"""Reads the items in a tar or a zip, which may hold any layout that a folder may, or WebDataset's samples."""

import copy
import io
import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby
from typing import IO, cast

from latentcache import limits
from latentcache.errors import BadInputError, UsageError
from latentcache.sources.archives.formats import REPEATED, ArchiveFile, Member, Tar, Zip, lazy_member
from latentcache.sources.base import Item
from latentcache.sources.entries import Entry, blank_item, passed_over
from latentcache.sources.matching import unpacked
from latentcache.sources.names import NO_FRAMES, is_image, is_junk, is_media, is_video, join, printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.sidecars import Sidecars, json_excess, may_be_a_caption, read_entry
from latentcache.sources.subsets import in_split
from latentcache.sources.tables.columns import list_columns
from latentcache.sources.tables.nearby import LoadedTables, SplitTables, is_likely
from latentcache.sources.trees import FolderListing, Tree
from latentcache.sources.walk import Walk, captioned_from, named_beside_member
from latentcache.storage.inputs import MISSING, File, LazyFile

_INHERITED = ("subset", "repeats", "validation", "is_reg", "class_words", "warning", "hint")
_ROW_KEYS = ("caption", "metadata", "warning", "problem")
_zip_lock = threading.Lock()

_KEPT_BYTES = 256 * limits.MIB  # of a tar's captions
_FIELD = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>(?:[a-z_]+\.)?\w+)")


class _ArchiveTree(Tree):
    """An archive's members as files in folders."""

    def __init__(
        self,
        root: str,
        size: int,
        members: Iterable[Member],
        fetch: Callable[[Member], bytes],
        defer: Callable[[Member], File] | None = None,
    ) -> None:
        """Take the archive's own `size`, what reads a member whole, and what gives one that is read later."""
        self._room_for_text, self._opened = limits.ROW_BYTES + limits.INFLATION * size, set[str]()
        self.root, self.fetch, self.defer = root, fetch, defer or fetch
        self._members: dict[str, Member] = {}
        self._replaced: list[Member] = []
        self._listings: dict[str, FolderListing] = {}
        for member in members:
            if member.name in self._members and is_media(member.name):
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
        """Open a table. Its rows would take far more memory than its text, so all together are bounded."""
        size = 0 if path in self._opened else self.size(path)
        if size > self._room_for_text:
            raise BadInputError(f"it inflates to over {limits.INFLATION} times the archive's size; unpack the archive")
        self._opened.add(path)
        self._room_for_text -= size
        return io.BytesIO(self.read(path, limits.DOCUMENT_BYTES))

    def read(self, path: str, limit: int, what: str = "the file") -> bytes:
        member = self._member(path)
        if member.size > limit:
            raise BadInputError(limits.too_large(what, limit))
        return self.fetch(member)

    def video(self, path: str) -> File:
        return self.defer(self._member(path))

    def entries(self, inherited: Entry, options: SourceOptions) -> list[Entry]:
        """List the inputs, in the order of their images in the archive."""
        replaced = (member for member in self._replaced if options.videos or not is_video(member.name))
        entries = [*Walk(self, options).entries(inherited), *(_repeated(member, inherited) for member in replaced)]
        for entry in entries:
            if "container" in entry:
                entry["problem"] = "an archive or table inside an archive is not read; unpack the outer one"
            elif (member := self._members.get(entry["path"])) and member.problem:
                entry.setdefault("problem", member.problem)
        return sorted(entries, key=lambda entry: self.position(entry["path"]))

    def check_sidecars(self, entries: list[Entry]) -> None:
        """Refuse JSON sidecars that outweigh their pictures before any is parsed, which takes far longer."""
        room = limits.EXCESS_TEXT_BYTES + limits.room_for_text(len(entries), 0)
        large = {entry["json_file"]: entry for entry in entries if json_excess(self, entry, read=False)}
        if sum(json_excess(self, entry, read=False) for entry in large.values()) <= room:
            return
        for path in sorted(large, key=self.position):
            room -= json_excess(self, large[path], read=True)
            if room < 0:
                raise BadInputError(limits.TOO_MUCH_TEXT)

    def position(self, path: str) -> int:
        member = self._members.get(path)
        return self._members.get(member.link or "", member).offset if member else 0

    def _member(self, path: str) -> Member:
        member = self._members.get(path)
        if member and member.link is not None:
            member = self._members.get(member.link)
        if member is None or member.link is not None:
            raise BadInputError(MISSING)
        return member


def _index_folders(paths: Iterable[str]) -> dict[str, FolderListing]:
    """Return the listings of the folders that hold these files."""
    listings = {"": FolderListing([], [])}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder not in listings:
            parent = ""
            for part in folder.split("/")[: limits.FOLDER_DEPTH + 1]:
                child = join(parent, part)
                if child not in listings:
                    listings[child] = FolderListing([], [])
                    if not is_junk(part):
                        listings[parent].folders.append(part)
                parent = child
        if folder in listings and not is_junk(name):
            listings[folder].files.append(name)
    return listings


def _repeated(member: Member, inherited: Entry) -> Entry:
    return {**inherited, "path": f"{member.name}#{member.offset}", "problem": REPEATED}


class ArchiveReader:
    """Reads one unit: a tar, or the inputs whose images begin in one stretch of a zip."""

    def __init__(
        self,
        tree: Tree,
        entry: Entry,
        prefix: str,
        options: SourceOptions,
        names: Container[str] | None,
        loaded: LoadedTables,
    ) -> None:
        self._tree, self._entry, self._prefix, self._options, self._names = tree, entry, prefix, options, names
        self._where, self._tables = tree.url(entry["path"]), loaded
        self._inherited = cast(Entry, {key: value for key, value in entry.items() if key in _INHERITED})

    def read_zip(self, fingerprint: str | None) -> Iterator[Item]:
        size, part, parts = self._entry["size"], self._entry["part"], self._entry["parts"]
        arguments = (self._tree, self._entry["path"], size, json.dumps(self._inherited), self._options, fingerprint)
        try:
            if parts == 1 or fingerprint is None:
                archive, entries = _zip_contents.__wrapped__(*arguments)
            else:
                with _zip_lock:  # or each thread would build a directory of its own
                    archive, entries = _zip_contents(*arguments)
        except BadInputError:
            if part:
                return  # the first part reports it
            raise
        with self._tree.open(self._entry["path"], size) as file:
            archive = copy.copy(archive)
            archive.fetch, archive.defer = Zip(file, self._where).read, partial(self._lazy, Zip)
            own = [
                entry for entry in entries if min(archive.position(entry["path"]) * parts // size, parts - 1) == part
            ]
            yield from self._items(archive, own)

    def read_tar(self) -> Iterator[Item]:
        """Find the members and keep the captions in one pass, and take the images in order in a second.

        img2dataset's samples are known to be whole, so the first pass yields them and the second has nothing to do.
        """
        with self._tree.open(self._entry["path"], self._entry["size"]) as file:
            tar = Tar(file, self._where)
            scan = _TarScan(tar, self._options, self._is_needed)
            for members in scan.samples():
                sidecars = Sidecars((member.name for member in members), self._options)
                images = (member.name for member in members if is_image(member.name))
                entries = [sidecars.attach({**self._inherited, "path": name}) for name in images]
                entries += [passed_over(member.name, NO_FRAMES) for member in members if is_video(member.name)]
                yield from self._items(_ArchiveTree(self._where, self._entry["size"], members, scan.fetch), entries)
            defer = tar.spool if tar.compressed else partial(self._lazy, Tar)
            archive = _ArchiveTree(self._where, self._entry["size"], scan.members, scan.fetch, defer)
            entries = _by_field(archive, archive.entries(self._inherited, self._options), self._options)
            yield from self._items(archive, list(map(scan.checked, entries)))
        if scan.problem:
            yield blank_item({**self._entry, "problem": scan.problem}, self._entry["path"])

    def _lazy(self, kind: type[ArchiveFile], member: Member) -> LazyFile:
        reopen = partial(self._tree.open, self._entry["path"], self._entry["size"])
        return lazy_member(kind, reopen, self._where, member)

    def _items(self, archive: _ArchiveTree, entries: list[Entry]) -> Iterator[Item]:
        if self._names is None and not self._entry.get("listed_only"):  # the scan, which will parse them all
            archive.check_sidecars(entries)
        for entry in entries:
            name = printable(join(self._prefix, entry["path"]))
            if (self._names is None or name in self._names) and (described := self._described(entry)):
                described = in_split(self._splits.holding(join(self._entry["path"], entry["path"])), described)
                yield read_entry(archive, described, name, self._options)

    @cached_property
    def _splits(self) -> SplitTables:
        """Find the tables outside the archive that hold its members out."""
        return SplitTables(self._tables, {table[0]: table[1] for table in self._entry.get("tables", ())})

    def _described(self, entry: Entry) -> Entry | None:
        """Return a member's entry with its row in a table outside the archive, or None if it must have one."""
        only_listed = self._entry.get("listed_only")
        if "problem" in entry or ("caption_file" in entry and not only_listed):
            return None if only_listed else entry
        full = join(self._entry["path"], entry["path"])
        may_have_caption = "json_file" in entry or "spare_caption" in entry
        for path, folder in self._entry.get("tables", ()):
            if may_have_caption and not (only_listed or is_likely(path)):
                continue
            table = self._tables.get(path, folder)
            if path in self._tables.faults:
                entry = {"doubt": self._tables.faults[path], **entry}
            if table is None:
                continue
            row = table.resembling(full, take=False)
            if row and "rows" in row:
                return {**entry, "problem": "several rows make samples of it, which needs the archive unpacked"}
            if row and "caption" not in entry and (only_listed or "caption" in row):
                text = cast(Entry, {key: value for key, value in row.items() if key in _ROW_KEYS})
                return captioned_from(table, entry, text)
            if not (row or only_listed) and (reason := named_beside_member(table, *unpacked(full))):
                return passed_over(entry["path"], reason)
        return None if only_listed else entry

    def _is_needed(self, path: str) -> bool:
        return self._names is None or printable(join(self._prefix, path)) in self._names


@lru_cache(maxsize=2)
def _zip_contents(
    tree: Tree, path: str, size: int, inherited: str, options: SourceOptions, fingerprint: str | None
) -> tuple[_ArchiveTree, list[Entry]]:
    """Return a zip's directory and inputs, for all its parts. `inherited` is JSON, to serve in the cache's key."""
    with tree.open(path, size) as file:
        zip_file = Zip(file, tree.url(path))
        archive = _ArchiveTree(tree.url(path), size, zip_file.members(options.text_encoding), zip_file.read)
        return archive, archive.entries(json.loads(inherited), options)


class _TarScan:
    """The first pass over a tar, which groups its members into samples as WebDataset and img2dataset do."""

    def __init__(self, tar: Tar, options: SourceOptions, is_needed: Callable[[str], bool]) -> None:
        self._tar, self._is_needed, self._options = tar, is_needed, options
        captions = [options.caption_ext] if options.caption_ext else [".txt", ".caption"]
        self._texts = (".json", *captions, ".cls")
        self._kept: dict[Member, bytes] = {}
        self._room = _KEPT_BYTES
        self._keys: set[str] = set()
        self.members: list[Member] = []  # those that `samples` has not given
        self.problem: str | None = None

    def samples(self) -> Iterator[list[Member]]:
        """Run through the whole tar, giving the img2dataset samples that it starts with."""
        in_samples = not self._options.other_image_names  # `7.depth.png` may come after the sample `7`
        try:
            for key, neighbours in groupby(self._tar.members(), _key):
                for member in neighbours:
                    self._take(member, in_samples)
                in_samples = in_samples and self._is_sample(key)
                if in_samples:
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
        if "passed_over" in entry:
            return entry
        if key in self._keys:
            return {**entry, "path": f"{entry['path']}#2", "problem": REPEATED}
        if self.problem and key == _key(self.members[-1]) and not ("caption_file" in entry or "caption" in entry):
            return {**entry, "problem": self.problem}
        return entry

    def _take(self, member: Member, images_too: bool) -> None:
        self.members.append(member)
        if is_image(member.name):
            keep = images_too and member.size <= self._room and self._is_needed(member.name)
        else:
            is_text = member.name.lower().endswith(self._texts) or may_be_a_caption(member.name)
            keep = is_text and member.size <= limits.CAPTION_BYTES
            if keep and member.size > self._room and self._tar.compressed:
                raise BadInputError("the archive has too much text to be read while compressed; decompress it")
        if keep and member.size <= self._room:
            self._kept[member] = self._tar.read(member)
            self._room -= member.size

    def _is_sample(self, key: str) -> bool:
        """Tell whether the members taken so far are a whole sample of img2dataset, whose JSON repeats the key."""
        repeated = key in self._keys or len({member.name for member in self.members}) < len(self.members)
        if self._options.videos and any(is_video(member.name) for member in self.members):
            return False  # it has not been kept, and a compressed tar cannot go back for it
        if "/" in key or is_junk(key) or repeated:
            return False
        mark = f'"key": "{key}"'.encode(errors="replace")
        return any(member.name.endswith(".json") and mark in data for member, data in self._kept.items())


def _by_field(archive: Tree, entries: list[Entry], options: SourceOptions) -> list[Entry]:
    """Apply WebDataset's rule that a key ends at its first dot: `7.image.jpg` and `7.depth.png` share `7.txt`."""
    sidecars = cache(lambda folder: Sidecars(archive.listing(folder).files, options))
    inputs = (entry for entry in entries if "passed_over" not in entry and "only_if_animated" not in entry)
    matches = [(entry, match) for entry in inputs if (match := _FIELD.fullmatch(entry["path"]))]
    chosen, fields = [], defaultdict(list)
    for _, match in matches:
        fields[match["key"]].append(match["field"])
    for entry, match in matches:
        if options.image_column in (match["field"], match["field"].partition(".")[0]):
            chosen.append(entry)
        if "." in match["field"] and entry.keys().isdisjoint(("caption_file", "json_file", "caption")):
            found = sidecars(entry["path"].rpartition("/")[0]).attach({"path": f"{match['key']}.jpg"})
            if len(found) > 1:
                entry.pop("hint", None)
                entry.update({**found, "path": entry["path"]})
                if len(fields[match["key"]]) > 1 and not options.image_column:
                    raise UsageError(
                        f"The samples of {printable(archive.root)} have several images: "
                        f"{list_columns(fields[match['key']])}. Name one with --image-column."
                    )
    return chosen or entries


def _key(member: Member) -> str:
    return member.name.rpartition(".")[0]
