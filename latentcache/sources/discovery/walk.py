"""Walks a tree and works out, from names alone, which files are inputs and what belongs to each."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.sources.discovery.entries import Entry, Sidecars, passed_over
from latentcache.sources.files.names import (
    CACHE_MARKER,
    MEDIA,
    NO_FRAMES,
    TARS,
    VIDEOS,
    is_table,
    join,
    kohya_folder,
    printable,
    split_extension,
    split_of,
)
from latentcache.sources.files.trees import FolderListing, Tree
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import NotATableError
from latentcache.sources.tables.metadata import Table

logger = logging.getLogger(__name__)

_CONTAINERS = {".zip": "zip", ".parquet": "parquet", ".arrow": "arrow"}
_UNREAD_ARCHIVES = (".rar", ".7z", ".zst", ".tfrecord")
_UNREAD_IMAGES = (".psd", ".exr", ".jp2", ".tga", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")


def container_of(name: str) -> str | None:
    return "tar" if name.lower().endswith(TARS) else _CONTAINERS.get(split_extension(name)[1])


class Walk:
    """One pass over a tree. `chosen` narrows it to some files and folders, and `ignored` holds full locations."""

    def __init__(
        self, tree: Tree, options: SourceOptions, chosen: Collection[str] | None = None, ignored: Collection[str] = ()
    ) -> None:
        self._tree, self._options, self._ignored = tree, options, ignored
        self._chosen = None if chosen is None else set(chosen)
        self._on_the_way = {path[:end] for path in chosen or () for end in range(len(path)) if path[end] == "/"}
        self._links: set[str] = set()
        self._tables: list[Table] = []  # of the folders that the walk is in

    def entries(self, place: Entry) -> Iterator[Entry]:
        """Every input, each with the subset, repeats and so on of `place` unless its folder says otherwise."""
        return self._folder("", place, self._chosen is None)

    def images(self, place: Entry) -> Iterator[Entry]:
        """Only the images and videos at the top."""
        files = self._tree.listing("").files
        return self._files("", sorted(n for n in files if split_extension(n)[1] in MEDIA), files, place)

    def _folder(self, folder: str, place: Entry, whole: bool) -> Iterator[Entry]:
        try:
            if folder.count("/") >= limits.FOLDER_DEPTH:
                raise BadInputError(f"the folder lies more than {limits.FOLDER_DEPTH} deep")
            listing = self._tree.listing(folder)
        except BadInputError as error:
            if not folder:
                raise
            yield {"path": folder, "problem": str(error)}
            return
        if CACHE_MARKER in listing.files:
            return
        files, folders = self._narrowed(folder, listing, whole)
        table = self._table(folder, listing) if folders or not all(map(container_of, files)) else None
        self._tables += [] if table is None else [table]
        yield from self._files(folder, files, listing.files, place, listing.folders)
        has_train = any(split_of(name) == "train" for name in folders)
        for name in folders:
            path = join(folder, name)
            if self._tree.url(path) not in self._ignored and (not whole or self._tree.enters(path, self._links)):
                inner = self._place_of_folder(path, name, place, has_train)
                yield from self._folder(path, inner, whole or path in (self._chosen or ()))
        if table is not None:
            self._tables.pop()
            if whole:
                yield from (place | entry for entry in table.rest())

    def _narrowed(self, folder: str, listing: FolderListing, whole: bool) -> FolderListing:
        if whole or self._chosen is None:
            return FolderListing(
                sorted([name for name in listing.files if name[-4:] != ".txt"]), sorted(listing.folders)
            )
        chosen, on_the_way = self._chosen, self._on_the_way
        paths = {name: join(folder, name) for name in listing.folders}
        return FolderListing(
            sorted(name for name in listing.files if join(folder, name) in chosen),
            sorted(name for name, path in paths.items() if path in chosen or path in on_the_way),
        )

    def _table(self, folder: str, listing: FolderListing) -> Table | None:
        """The folder's metadata file, if it has one."""
        tables = {}
        for name in sorted(name for name in listing.files if name[0] in "Mm" and is_table(name)):
            path, table = join(folder, name), Table(self._tree, self._options)
            where = printable(self._tree.url(path))
            try:
                table.load(self._tree, path, folder)
                tables[name] = table
            except BadInputError as error:
                # Such names are also given to descriptions of a whole dataset, and to lists of addresses.
                other_use = name.lower().endswith(".json") or any(container_of(n) == "tar" for n in listing.files)
                if not (isinstance(error, NotATableError) and other_use):
                    raise BadInputError(f"Cannot read {where}: {error}.") from error
                logger.warning("Ignoring %s: %s.", where, error)
        if len(tables) > 1:
            raise BadInputError(
                f"{printable(self._tree.url(folder))} has several metadata files: {', '.join(tables)}. "
                "Give the right one as the source."
            )
        return next(iter(tables.values()), None)

    def _files(
        self, folder: str, names: list[str], beside: list[str], place: Entry, folders: Collection[str] = ()
    ) -> Iterator[Entry]:
        sidecars = Sidecars(beside, self._options)
        prefix, containers = f"{folder}/" if folder else "", []
        for name in names:
            path, extension = prefix + name, split_extension(name)[1]
            rows = [table.take(path) for table in self._tables if path in table] if self._tables else None
            if rows:
                yield sidecars.attach(place | rows[-1])
            elif extension in VIDEOS and not self._options.videos:
                yield passed_over(path, NO_FRAMES)
            elif extension in MEDIA and self._tables:
                yield {**place, "path": path, "problem": "not listed in the metadata file"}
            elif extension in MEDIA:
                yield sidecars.attach({**place, "path": path})
            elif extension in _UNREAD_ARCHIVES or extension in _UNREAD_IMAGES:
                remedy = "unpack it" if extension in _UNREAD_ARCHIVES else "export it as JPEG, PNG or TIFF"
                yield {**place, "path": path, "problem": f"{extension} files are not read; {remedy}"}
            elif extension == ".toml" and not folder:
                self._point_out(name)
            elif container_of(name) and not is_table(name):
                containers.append(name)
        yield from _containers(prefix, containers, place, folders)

    def _point_out(self, name: str) -> None:
        """A kohya `.toml` is used only when it is named, since it often holds the paths of another machine."""
        with suppress(BadInputError):
            if b"datasets.subsets" in self._tree.read(name, limits.ROW_BYTES):
                logger.warning("To use its subsets and repeats, give %s as the source.", self._tree.url(name))

    def _place_of_folder(self, path: str, name: str, outer: Entry, has_train: bool) -> Entry:
        kohya = kohya_folder(name)
        if kohya and not self._tables:
            repeats, class_words = kohya
            return {**outer, "subset": path, "repeats": repeats, "class_words": class_words}
        return _place_of_split(name, outer) if has_train else outer


def _containers(prefix: str, names: list[str], place: Entry, folders: Collection[str]) -> Iterator[Entry]:
    # img2dataset writes a parquet file without pixels beside each tar or folder, and `datasets` leaves caches.
    shards = {name.partition(".")[0] for name in names if container_of(name) == "tar"}.union(folders)
    has_train = any(split_of(name) == "train" for name in names)
    for name in names:
        stem, extension = split_extension(name)
        companion = extension == ".parquet" and stem in shards and stem.isdigit()
        if not (companion or (extension == ".arrow" and stem.startswith("cache-"))):
            inner = _place_of_split(name, place) if has_train else place
            yield {**inner, "path": prefix + name, "container": container_of(name) or ""}


def _place_of_split(name: str, outer: Entry) -> Entry:
    split = split_of(name)
    if split is None or split == "train":
        return outer
    warning = f"the {split} split is held out of training; give it as a source of its own to train on it"
    return {**outer, "subset": split, "validation": True, "warning": warning}
