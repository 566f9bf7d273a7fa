"""Items from inside tars and zips. An archive is a tree, so it may hold any layout that a folder may."""

import errno
import io
import zipfile
from abc import abstractmethod
from collections.abc import Container, Iterator
from typing import IO

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.sources import limits
from latentcache.sources.base import Item
from latentcache.sources.entries import Entry, blank_item, read_entry
from latentcache.sources.files import MISSING, failure
from latentcache.sources.headers import not_an_image
from latentcache.sources.layout import Walk
from latentcache.sources.names import IMAGES, join, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.tars import DAMAGED, Member, Tar, clean_name
from latentcache.sources.trees import Listing, Tree, index_folders

ZIP_PART_BYTES = 128 * limits.MIB
ZIP_PARTS = 64  # at most, since a worker may have to read the zip's directory again for each
_KEPT_TEXT_BYTES = 256 * limits.MIB
_PLACE = ("subset", "repeats", "validation", "class_words", "warning")


class ArchiveTree(Tree):
    def __init__(self, root: str, members: dict[str, Member]) -> None:
        self.root, self._members = root, members
        self._listings = index_folders(members)

    def listing(self, folder: str) -> Listing:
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
        return self._bytes(member)

    def entries(self, outer: Entry, options: SourceOptions) -> list[Entry]:
        """The inputs, in the order in which their images lie."""
        place: Entry = {key: outer[key] for key in _PLACE if key in outer}  # type: ignore[assignment, literal-required]
        entries = list(Walk(self, options).entries(place))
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

    @abstractmethod
    def _bytes(self, member: Member) -> bytes: ...


class TarTree(ArchiveTree):
    """One pass finds the members and keeps the captions, so that a second can take the images in order."""

    def __init__(self, file: IO[bytes], root: str) -> None:
        self._tar = Tar(file, root)
        self._kept: dict[int, bytes] = {}
        self.problem: str | None = None
        members, room = {}, _KEPT_TEXT_BYTES
        try:
            for member in self._tar.members():
                if member.name:
                    members[member.name] = member  # of two with one name, the later counts, as in unpacking
                if member.size <= limits.CAPTION_BYTES // 16 and split_extension(member.name)[1] not in IMAGES:
                    if (room := room - member.size) > 0:
                        self._kept[member.offset] = self._tar.read(member.offset, member.size)
                    elif self._tar.compressed:
                        raise BadInputError("the archive has too much text to be read compressed; decompress it")
        except BadInputError as error:
            self.problem = str(error)
        super().__init__(root, members)

    def _bytes(self, member: Member) -> bytes:
        kept = self._kept.get(member.offset)
        return self._tar.read(member.offset, member.size) if kept is None else kept


class ZipTree(ArchiveTree):
    def __init__(self, file: IO[bytes], root: str) -> None:
        self.root = root
        if reason := not_an_image(file.read(256)):
            raise BadInputError(reason)
        try:
            self._zip = zipfile.ZipFile(file)
        except Exception as error:
            raise _zip_failure(error, root) from error
        self._infos = {info.header_offset: info for info in self._zip.infolist() if not info.filename.endswith("/")}
        members = (Member(_zip_name(info), offset, info.file_size) for offset, info in self._infos.items())
        super().__init__(root, {member.name: member for member in members if member.name})

    def _bytes(self, member: Member) -> bytes:
        info = self._infos[member.offset]
        if info.flag_bits & 1:
            raise BadInputError("the zip is encrypted; unpack it")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadInputError("the zip uses a compression other than Deflate; unpack it")
        try:
            with self._zip.open(info) as file:
                return file.read(member.size + 1)  # an unbounded read would trust the stream over the stated size
        except Exception as error:
            raise _zip_failure(error, self.root) from error


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    try:
        return clean_name(info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode())
    except UnicodeError:
        return clean_name(info.filename)


def _zip_failure(error: Exception, where: str) -> Exception:
    cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
    if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
        return failure(cause, where)
    return error if isinstance(error, LatentCacheError) else BadInputError(DAMAGED)


def count_zip_parts(size: int) -> int:
    return min(size // ZIP_PART_BYTES + 1, ZIP_PARTS)


def read_tar(
    tree: Tree, entry: Entry, prefix: str, options: SourceOptions, names: Container[str] | None
) -> Iterator[Item]:
    with tree.open(entry["path"], entry["size"]) as file:
        tar = TarTree(file, tree.url(entry["path"]))
        yield from _items(tar, tar.entries(entry, options), prefix, options, names)
    if tar.problem:
        yield blank_item({**entry, "problem": tar.problem}, entry["path"])


def read_zip(
    tree: Tree, entry: Entry, prefix: str, options: SourceOptions, names: Container[str] | None
) -> Iterator[Item]:
    """The inputs whose images begin in one stretch of the zip."""
    size, parts = entry["size"], count_zip_parts(entry["size"])
    with tree.open(entry["path"], size) as file:
        try:
            archive = ZipTree(file, tree.url(entry["path"]))
            entries = archive.entries(entry, options)
        except BadInputError:
            if entry["part"]:
                return  # the first part reports it
            raise
        own = [
            inner for inner in entries if min(max(archive.offset(inner), 0) * parts // size, parts - 1) == entry["part"]
        ]
        yield from _items(archive, own, prefix, options, names)


def _items(
    archive: Tree, entries: list[Entry], prefix: str, options: SourceOptions, names: Container[str] | None
) -> Iterator[Item]:
    for entry in entries:
        name = printable(join(prefix, entry["path"]))
        if names is None or name in names:
            yield read_entry(archive, entry, name, options)
