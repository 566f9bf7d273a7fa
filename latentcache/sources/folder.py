"""The sources that are files in a tree: a folder, the matches of a pattern, or what a metadata file lists."""

import logging
import os
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Final

from latentcache.errors import BadInputError, LatentCacheError
from latentcache.hashing import digest
from latentcache.limits import MIB
from latentcache.redaction import is_outside, public_name, without_secrets
from latentcache.sources.archives.reader import ArchiveReader
from latentcache.sources.base import Item, Source, Unit
from latentcache.sources.entries import Entry, blank_item, by_row
from latentcache.sources.frames import frame_paths, is_frames_folder
from latentcache.sources.names import CACHE_MARKER, container_of, join, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.sidecars import Sidecars, read_entry
from latentcache.sources.subsets import held_out_paths, in_split
from latentcache.sources.tables.metadata import Table
from latentcache.sources.tables.nearby import LoadedTables
from latentcache.sources.tables.parquet import read_arrow, read_parquet
from latentcache.sources.trees import LocalTree, Tree, is_absolute, matches
from latentcache.sources.walk import Walk

logger = logging.getLogger(__name__)

PART_BYTES = 128 * MIB
_FILE_KEYS: Final = ("path", "caption_file", "json_file", "cls_file", "mask_file", "pair_file")
_VIDEO_FOLDERS = ("video", "videos", "clips")
_TABLES_KEPT = 8
_NAMES_TRIED = 8
_MOST_PARTS = 64  # a worker may have to read the file's directory again for each


class TreeSource(Source):
    """Makes a unit of each entry that a layout lists, and reads it."""

    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self.tree, self.options = tree, options
        self.lone_file: str | None = None  # an archive that is the whole source, and so no part of its items' names
        self._tables = LoadedTables(tree, options, _TABLES_KEPT)
        self._packed: list[str] = []  # the metadata files whose missing files may be in archives

    @abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    def units(self) -> Iterator[Unit]:
        self._tables, self._packed = LoadedTables(self.tree, self.options, _TABLES_KEPT), []
        renamed: set[str] = set()
        for entry in self.entries():
            if "container" in entry:
                yield from self._parts(entry)
            else:
                for row in by_row(self._without_full_paths(entry, renamed)):
                    yield Unit(printable(row.get("name", row["path"])), self._fingerprint(row), row)
        self.tree.refresh()

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        entry: Entry = unit.detail
        if "container" not in entry or "problem" in entry:
            yield read_entry(self.tree, entry, entry.get("name", entry["path"]), self.options)
            return
        try:
            yield from self._read_container(unit, names)
        except BadInputError as error:
            full = without_secrets(printable(self.tree.url(entry["path"])))  # which a cache must not hold
            reason = str(error).replace(full, printable(entry["path"]))
            yield blank_item({**entry, "problem": reason}, unit.name)

    def _read_container(self, unit: Unit, names: Container[str] | None) -> Iterator[Item]:
        entry: Entry = unit.detail
        if entry["container"] == "parquet":
            return read_parquet(self.tree, entry, self.options)
        if entry["container"] == "arrow":
            return read_arrow(self.tree, entry, self.options)
        prefix = "" if entry["path"] == self.lone_file else entry["path"]
        reader = ArchiveReader(self.tree, entry, prefix, self.options, names, self._tables)
        return reader.read_tar() if entry["container"] == "tar" else reader.read_zip(unit.stamp)

    def unmatched_rows(self, names: Callable[[], Iterable[str]]) -> Iterator[Item]:
        """Yield the rows whose files are in none of the archives either, once all its items' names are known."""
        for path in self._packed:
            table = LoadedTables(self.tree, self.options).get(path, path.rpartition("/")[0])
            for row in () if table is None else table.unmatched(names()):
                yield blank_item(row, self._without_full_paths(row, set()).get("name", row["path"]))

    def _without_full_paths(self, entry: Entry, renamed: set[str]) -> Entry:
        """Name the files that a row finds outside the tree, in its name and its metadata. `renamed` gains the name."""
        for row in entry.get("rows") or (entry,):
            for column, value in row["metadata"].items() if "metadata" in row else ():
                if isinstance(value, str) and is_absolute(path := value.replace("\\", "/")) and os.path.isfile(path):
                    row["metadata"][column] = public_name(path, self.tree.root)
        if is_outside(entry["path"]):
            name = public_name(entry["path"], self.tree.root)
            while name in renamed or self.tree.is_file(name):
                name = f"_/{name}"
            renamed.add(name)
            entry["name"] = name
        return entry

    def _parts(self, entry: Entry) -> Iterator[Unit]:
        """Share out a large zip or parquet file, which can be read from anywhere. Listing opens none."""
        name, fingerprint = printable(entry["path"]), self._fingerprint(entry)
        try:
            size = self.tree.size(entry["path"])
        except BadInputError as error:
            yield Unit(name, None, {**entry, "problem": str(error)})
            return
        parts = min(size // PART_BYTES + 1, _MOST_PARTS) if entry["container"] in ("zip", "parquet") else 1
        for part in range(parts):
            detail = {**entry, "size": size, "part": part, "parts": parts}
            yield Unit(f"{name}#{part}" if part else name, fingerprint and f"{fingerprint} {self.lone_file!r}", detail)

    def _fingerprint(self, entry: Entry) -> str | None:
        """Return one of all the files that reading the entry takes, or None if any has none."""
        if "problem" in entry and "only_if_animated" not in entry:
            return "skipped"
        paths = [entry[key] for key in _FILE_KEYS if key in entry] + entry.get("reference_files", [])
        if "spare_caption" in entry:
            paths.append(entry["spare_caption"][0])
        if "tables" in entry:
            paths += [path for path, _ in entry["tables"]]
        for folder in (path for path in paths[:] if "fps" in entry and is_frames_folder(self.tree, path)):
            with suppress(BadInputError):  # reading it will say what is wrong
                paths += frame_paths(self.tree, folder)
                paths.remove(folder)
        whole = ""
        for path in paths:
            if (fingerprint := self.tree.fingerprint(path)) is None:
                return None
            whole += fingerprint
        return digest(whole.encode()).hex() if "fps" in entry else whole


class FolderSource(TreeSource):
    """Everything below a folder, or below those paths in it that match any of the patterns."""

    def __init__(
        self, tree: Tree, options: SourceOptions, patterns: list[str] | None = None, ignored: Collection[str] = ()
    ) -> None:
        super().__init__(tree, options)
        self._patterns, self._ignored = patterns, ignored
        self._neighbours: Collection[str] | None = None

    def narrow(self, patterns: list[str] | None, neighbours: Collection[str]) -> None:
        """Take only what these patterns match. The rest still counts in telling the splits, as do `neighbours`."""
        matches(self.tree, patterns or [])
        self._patterns, self._neighbours = patterns, neighbours

    def entries(self) -> Iterator[Entry]:
        chosen = None if self._patterns is None else matches(self.tree, self._patterns)
        return Walk(self.tree, self.options, chosen, self._ignored, self._packed, self._neighbours).entries({})

    def subfolders(self, folder: str) -> list[str]:
        """List the dataset's folders directly in a folder, with or without images. A pattern gives none."""
        names: list[str] = []
        with suppress(BadInputError):  # it is in an archive
            names = self.tree.listing(folder).folders if self._patterns is None else []
        paths = {printable(name): join(folder, name) for name in names}
        return [
            name
            for name, path in paths.items()
            if self.tree.url(path) not in self._ignored and not self.tree.is_file(join(path, CACHE_MARKER))
        ]


class TableSource(TreeSource):
    """The images that a metadata file lists. They are looked for in `tree`, and the file itself in `home`."""

    def __init__(
        self,
        tree: Tree,
        options: SourceOptions,
        home: Tree,
        name: str,
        tag_separator: str = ",",
        allow_gaps: bool = False,
    ) -> None:
        super().__init__(tree, options)
        self._home, self._name, self._tag_separator, self._allow_gaps = home, name, tag_separator, allow_gaps

    def entries(self) -> Iterator[Entry]:
        table = self._load("")
        if not table.found and (start := self._start_of(table)):
            table = self._load(start)
        archives = self._archives() if not table.found and table.lost else []
        self._packed += [self._name] if archives else []
        yield from archives
        sidecars = cache(lambda folder: Sidecars(self.tree.listing(folder).files, self.options))
        wants_files = self.options.caption_ext or self.options.other_image_names
        held_out = held_out_paths(table.folders())
        for entry in table.rest():
            if archives and table.awaits_file(entry):
                continue
            entry = in_split(held_out.get(entry["path"].rpartition("/")[0]), entry)
            if "problem" in entry or (entry.get("caption") and not wants_files):
                yield entry
            else:
                yield sidecars(entry["path"].rpartition("/")[0]).attach(entry)

    def _load(self, start: str) -> Table:
        table = Table(
            self.tree, self.options, anywhere=True, tag_separator=self._tag_separator, allow_gaps=self._allow_gaps
        )
        try:
            table.load(self._home, self._name, "", start)
        except BadInputError as error:
            raise LatentCacheError(f"Cannot read {printable(self._home.url(self._name))}: {error}.") from error
        return table

    def _start_of(self, table: Table) -> str | None:
        """Find where the rows' paths begin after all: kohya's at the working folder, and COCO's next door."""
        home, split = self._home.root, split_extension(self._name)[0].rpartition("_")[2]
        above = posixpath.dirname(home)
        media = ["images", *(_VIDEO_FOLDERS if self.options.videos else ())]
        folders = [*media, split, *(f"{folder}/{split}" for folder in media)]
        starts = [home, *(join(top, folder) for top in (home, above) for folder in folders)]
        starts += [above, os.getcwd().replace(os.sep, "/")] if isinstance(self.tree, LocalTree) else []
        for start in starts:
            for name in table.lost[:_NAMES_TRIED]:
                with suppress(BadInputError):
                    table.paths.find(table.paths.resolve(name, "", start))
                    logger.warning("The paths in %s are taken to begin at %s.", printable(self._name), printable(start))
                    return start
        return None

    def _archives(self) -> list[Entry]:
        """List the archives beside the metadata file, in which its files may be."""
        if self._home.root != self.tree.root:
            return []
        kinds = {name: container_of(name) for name in sorted(self.tree.listing("").files)}
        archives = {name: kind for name, kind in kinds.items() if kind in ("tar", "zip")}
        held_out, tables = held_out_paths(archives), [[self._name, ""]]
        return [
            in_split(held_out.get(name), {"path": name, "container": kind, "tables": tables, "listed_only": True})
            for name, kind in archives.items()
        ]
