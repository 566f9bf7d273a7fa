"""Walks a tree to find its inputs, and gives each the row or caption that the tables around it hold."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from latentcache import limits
from latentcache.errors import BadInputError, UsageError
from latentcache.phrases import counted
from latentcache.sources.entries import THUMBNAIL, Entry, joined, passed_over
from latentcache.sources.masks import CONTROLS_FOLDER, NonSamples, is_named_for_conditioning
from latentcache.sources.names import (
    ANIMATIONS,
    CACHE_MARKER,
    MEDIA,
    NO_FRAMES,
    VIDEOS,
    container_of,
    is_media,
    is_table,
    join,
    printable,
    split_extension,
)
from latentcache.sources.options import SourceOptions
from latentcache.sources.sidecars import Sidecars
from latentcache.sources.subsets import KohyaFolders, in_split, splits_among
from latentcache.sources.tables.columns import NotATableError, caption_hint, simplified
from latentcache.sources.tables.metadata import Table
from latentcache.sources.tables.nearby import NearbyTables, same_split
from latentcache.sources.tables.rows import FILE_LISTS, prompt_list
from latentcache.sources.trees import FolderListing, Tree

logger = logging.getLogger(__name__)

_UNREAD_ARCHIVES = (".rar", ".7z", ".zst", ".tfrecord")
_UNREAD_IMAGES = (".psd", ".exr", ".jp2", ".tga", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
_MASK_ARCHIVE = (
    "an archive such as masks.zip holds no samples; unpack it and give that folder to --masks or --pairs, "
    "or give it another name to train on it"
)
_MOST_ILLUSTRATIONS = 20  # more loose pictures than this are a dataset of their own
_JSON_DATASET_FILES = ("concepts.json", "multidatabackend.json")
_TRAINERS_WORDS = (
    *(b"datasets.subsets", b"_directory", b"_jsonl_file", b"[[directory]]"),
    *(b'"prompt_source"', b"folder_path:", b'"instance_data_dir"'),
)

_UNLISTED = "not listed in the metadata file"
_BY_ENDING = "the rows' paths lead nowhere, so files whose paths end alike were taken"
_OWN_CAPTIONS = ("json_file", "spare_caption", "class_words")
_FILES_IN_A_HINT = 3  # of the files that may hold captions
_TABLES_OF_AN_ARCHIVE = 8


class Walk:
    """One pass over a tree. `chosen` narrows it to some files and folders, and `ignored` holds full locations.

    `packed` gains the metadata files whose missing files may be in archives. Those rows are then not yielded.
    Given `neighbours`, which are paths that may have gone, splits are told among those and all that a folder holds.
    """

    def __init__(
        self,
        tree: Tree,
        options: SourceOptions,
        chosen: Collection[str] | None = None,
        ignored: Collection[str] = (),
        packed: list[str] | None = None,
        neighbours: Collection[str] | None = None,
    ) -> None:
        self._neighbours = neighbours
        self._tree, self._options, self._ignored, self._packed = tree, options, ignored, packed
        self._chosen = None if chosen is None else set(chosen)
        self._on_the_way = {path[:end] for path in chosen or () for end in range(len(path)) if path[end] == "/"}
        self._links: set[str] = set()
        self._non_samples = NonSamples(tree, options)
        self._describer = _Describer(tree, options, self._non_samples)
        self._archives = self._shards = 0

    def entries(self, inherited: Entry) -> Iterator[Entry]:
        """Yield every input, with the subset, repeats and so on of `inherited` unless its folder says otherwise."""
        yield from self._folder("", inherited, self._chosen is None)
        bare, asked_for = self._describer.bare, self._options.default_caption is not None or self._options.labels
        if self._shards and 0 < bare == self._describer.loose <= _MOST_ILLUSTRATIONS and not asked_for:
            raise UsageError(
                f"Beside the shards, {counted(bare, 'loose picture')} without a caption would be trained on, such as "
                f"{printable(self._tree.url(self._describer.first_bare))}. To take the shards alone, give their folder "
                'or a pattern in quotes. To take all, pass --default-caption "".'
            )

    def as_trainers_do(self, deep: bool, packed: bool, folder: str = "") -> Iterator[Entry]:
        """Yield images and videos with their sidecars, whatever their folders are called.

        With `deep`, subfolders are read too, and with `packed`, tars and tables of captions.
        """
        listing = self._tree.listing(folder)
        names = sorted(name for name in listing.files if is_media(name) or (packed and container_of(name) == "tar"))
        with self._describer.inside(folder, listing, None, reads_tables=packed):
            yield from self._files(folder, names, listing, {}, {}, None)
            for name in sorted(listing.folders) if deep and folder.count("/") < limits.FOLDER_DEPTH else ():
                path = join(folder, name)
                unwanted = name == CONTROLS_FOLDER or self._tree.is_file(join(path, CACHE_MARKER))
                if not unwanted and self._tree.enters(path, self._links):
                    try:
                        yield from self.as_trainers_do(deep, packed, path)
                    except BadInputError as error:
                        yield {"path": path, "problem": str(error)}

    def _folder(self, folder: str, inherited: Entry, whole: bool, exclusion: str | None = None) -> Iterator[Entry]:
        """Yield a folder's inputs: all if `whole`, or else the chosen. `exclusion` says why they are no samples."""
        try:
            if folder.count("/") >= limits.FOLDER_DEPTH:
                raise BadInputError(f"the folder is more than {limits.FOLDER_DEPTH} deep")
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
        archives_before = self._archives
        splits = self._splits(folder, FolderListing(files, folders) if self._neighbours is None else listing)
        with self._describer.inside(folder, listing, table):
            yield from self._files(folder, files, listing, inherited, splits, exclusion)
            yield from self._subfolders(folder, folders, listing, inherited, splits, whole, exclusion)
        if table is not None and whole:
            rest = table.rest()
            if self._packed is not None and table.lost and self._archives > archives_before:
                self._packed.append(table.path)
                rest = (entry for entry in rest if not table.awaits_file(entry))
            yield from (inherited | entry for entry in rest)

    def _subfolders(
        self,
        folder: str,
        names: list[str],
        listing: FolderListing,
        inherited: Entry,
        splits: dict[str, str],
        whole: bool,
        exclusion: str | None,
    ) -> Iterator[Entry]:
        kohya = KohyaFolders(
            self._tree, folder, () if self._describer.metadata_files else listing.folders, self._options
        )
        for name in names:
            path = join(folder, name)
            if self._tree.url(path) in self._ignored or (whole and not self._tree.enters(path, self._links)):
                continue
            if self._options.videos and any(table.has_frames_in(path) for table in self._describer.metadata_files):
                continue
            inner = kohya.subset(name, inherited) or in_split(splits.get(name), inherited)
            reason = exclusion
            if whole and not reason and not self._options.labels:
                reason = self._non_samples.folder(folder, name, listing) or kohya.turned_off(name)
            yield from self._folder(path, inner, whole or path in (self._chosen or ()), reason)

    def _splits(self, folder: str, listing: FolderListing) -> dict[str, str]:
        prefix = f"{folder}/" if folder else ""
        gone = {
            path.removeprefix(prefix).partition("/")[0] for path in self._neighbours or () if path.startswith(prefix)
        }
        archives = (name for name in listing.files if name[-4:] not in MEDIA and container_of(name))
        return splits_among([*listing.folders, *archives, *gone])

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
        """Load the folder's metadata file, if it has one."""
        tables = {}
        names = sorted(name for name in listing.files if name[0] in "Mm" and is_table(name))
        for name in names or self._file_list(listing):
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

    def _file_list(self, listing: FolderListing) -> list[str]:
        """Return the list of files that has a list of prompts beside it. Beside videos, images are first frames."""
        lists = [name for name in FILE_LISTS if name in listing.files][:1] if prompt_list(listing.files) else []
        return lists if self._options.videos or "videos.txt" not in lists else []

    def _files(
        self,
        folder: str,
        names: list[str],
        listing: FolderListing,
        inherited: Entry,
        splits: dict[str, str],
        exclusion: str | None,
    ) -> Iterator[Entry]:
        sidecars = Sidecars(listing.files + self._controls(folder, listing), self._options)
        prefix, containers, describer = f"{folder}/" if folder else "", [], self._describer
        for name in names:
            path, extension = prefix + name, split_extension(name)[1]
            if describer.metadata_files and (row := describer.row(path)):
                yield sidecars.attach(describer.with_split(path, inherited) | row)
            elif extension in VIDEOS and not self._options.videos:
                yield passed_over(path, NO_FRAMES)
            elif extension in MEDIA:
                if name not in sidecars.conditioning_files and (
                    entry := describer.image(path, inherited, sidecars, exclusion)
                ):
                    yield entry
            elif extension in _UNREAD_ARCHIVES or extension in _UNREAD_IMAGES:
                remedy = "unpack it" if extension in _UNREAD_ARCHIVES else "export it as JPEG, PNG or TIFF"
                yield {**inherited, "path": path, "problem": f"{extension} files are not read; {remedy}"}
            elif not folder and (extension in (".toml", ".yaml", ".yml") or name in _JSON_DATASET_FILES):
                self._point_out(name)
            elif container_of(name) and not is_table(name):
                containers.append(name)
        # An archive on its own is what was asked for.
        beside = containers + listing.folders
        of_masks = {name for name in containers if is_named_for_conditioning(name, beside)}
        inputs = (name for name in names if is_media(name) or (name in containers and name not in of_masks))
        has_others = of_masks and ((self._chosen is None and (folder or listing.folders)) or any(inputs))
        for entry in _containers(prefix, containers, inherited, splits, listing.folders):
            is_archive = entry["container"] in ("tar", "zip")
            if is_archive and has_others and entry["path"].removeprefix(prefix) in of_masks:
                yield passed_over(entry["path"], _MASK_ARCHIVE)
                continue
            self._archives, self._shards = self._archives + is_archive, self._shards + (entry["container"] != "zip")
            yield describer.archive(entry) if is_archive else entry

    def _controls(self, folder: str, listing: FolderListing) -> list[str]:
        if not self._options.other_image_names or CONTROLS_FOLDER not in listing.folders:
            return []
        return [f"{CONTROLS_FOLDER}/{name}" for name in self._tree.listing(join(folder, CONTROLS_FOLDER)).files]

    def _point_out(self, name: str) -> None:
        """Mention a trainer's dataset file. It is not used unasked, as it often holds another machine's paths."""
        with suppress(BadInputError):
            data = self._tree.read(name, limits.ROW_BYTES)
            if any(word in data for word in _TRAINERS_WORDS):
                logger.warning("To use its subsets and repeats, give %s as the source.", self._tree.url(name))


def _containers(
    prefix: str, names: list[str], inherited: Entry, splits: dict[str, str], folders: Collection[str]
) -> Iterator[Entry]:
    # img2dataset writes a parquet file without pixels beside each tar or folder, and `datasets` leaves caches.
    shards = {name.partition(".")[0] for name in names if container_of(name) == "tar"}.union(folders)
    for name in names:
        stem, extension = split_extension(name)
        is_index = extension == ".parquet" and stem in shards and stem.isdigit()
        if not (is_index or (extension == ".arrow" and stem.startswith("cache-"))):
            inner = in_split(splits.get(name), inherited)
            yield {**inner, "path": prefix + name, "container": container_of(name) or ""}


class _Describer:
    """Settles what an image is from the tables of the folders above it: listed, captioned, or no sample.

    It follows a walk into and out of its folders.
    """

    def __init__(self, tree: Tree, options: SourceOptions, non_samples: NonSamples) -> None:
        self._tree, self._options, self._non_samples = tree, options, non_samples
        self._conditioning_columns = set(map(simplified, options.other_image_names))
        self._reads_tables = True
        self._nearby: list[NearbyTables] = []
        self.metadata_files: list[Table] = []  # the metadata files, whose rows are the dataset
        self.loose = 0  # the images that no metadata file lists
        self.bare, self.first_bare = 0, ""  # those of them for which no caption is in sight

    @contextmanager
    def inside(
        self, folder: str, listing: FolderListing, table: Table | None, reads_tables: bool = True
    ) -> Iterator[None]:
        self._reads_tables = reads_tables
        self._nearby.insert(0, NearbyTables(self._tree, self._options, folder, listing))
        self.metadata_files += [] if table is None else [table]
        try:
            yield
        finally:
            del self._nearby[0]
            if table is not None:
                self.metadata_files.pop()

    def row(self, path: str) -> Entry | None:
        """Take a file's row from the metadata files above it. The nearest counts."""
        rows = [table.take(path) for table in self.metadata_files if path in table]
        return rows[-1] if rows else None

    def with_split(self, path: str, inherited: Entry) -> Entry:
        """Move an image to the held-out split that a table around it names."""
        if self._reads_tables and "validation" not in inherited:
            for nearby in self._nearby:
                if split := nearby.splits.holding(path):
                    return in_split(split, inherited)
        return inherited

    def image(self, path: str, inherited: Entry, sidecars: Sidecars, exclusion: str | None) -> Entry | None:
        """Describe an image that no metadata file lists. Return None if it is the mask or the pair of another."""
        if self._conditioning_columns and path.split("/")[-2:-1] == [CONTROLS_FOLDER]:
            return None
        entry = sidecars.attach({**self.with_split(path, inherited), "path": path})
        if not ("caption_file" in entry or self.metadata_files) and self._reads_tables:
            self._from_caption_folder(entry)
        tables = self.metadata_files or (() if "caption_file" in entry else self._caption_tables(path))
        is_listed, column = False, None
        if tables and not (is_listed := any(path in table for table in tables)):
            column = next(filter(None, (table.column_naming(path) for table in tables)), None)
        if column and simplified(column) in self._conditioning_columns:
            return None
        reason = _named_beside(column) if column else exclusion
        if not (reason or is_listed):
            reason = self._non_samples.file(entry, sidecars)
        if reason == THUMBNAIL and path.lower().endswith(ANIMATIONS):  # only reading it can tell
            entry["only_if_animated"] = True
        elif reason:
            return passed_over(path, reason)
        if self.metadata_files:
            return self._unlisted(entry)
        self.loose += "only_if_animated" not in entry
        if "caption_file" in entry:
            return entry
        return self._from_tables(entry, tables, sidecars)

    def _from_tables(self, entry: Entry, tables: Iterable[Table], sidecars: Sidecars) -> Entry:
        """Give an image without a caption file its row, preferring one with a caption."""
        rows = [(table, row) for table in tables if (row := _take_row(table, entry))]
        if not any("caption" in row for _, row in rows) and entry.keys().isdisjoint(_OWN_CAPTIONS):
            rows += self._from_other_tables(entry)
        for table, row in sorted(rows, key=lambda pair: "caption" not in pair[1])[:1]:
            if "caption" in row:
                return captioned_from(table, entry, row)
            if "problem" in row:
                entry["doubt"] = f"{printable(table.path)} lists it: {row['problem']}"
            elif "json_file" not in entry and (columns := caption_hint(row["metadata"])):
                return {**entry, "metadata": row["metadata"], "warning": joined(entry.get("warning"), columns)}
        if self._reads_tables and (fault := next(filter(None, map(NearbyTables.fault, self._nearby)), None)):
            entry.setdefault("doubt", fault)
        return self._without_caption(entry, sidecars)

    def _from_other_tables(self, entry: Entry) -> list[tuple[Table, Entry]]:
        """Return the image's row in a table of any name, if only one gives it a caption."""
        path = entry["path"]
        tables = (table for nearby in self._nearby for table in nearby.other_tables) if self._reads_tables else ()
        rows = ((table, _take_row(table, entry)) for table in tables if same_split(table.path, path))
        captioned = [(table, row) for table, row in rows if row and "caption" in row]
        if len(captioned) > 1:
            names = " and ".join(printable(table.path) for table, _ in captioned)
            entry["doubt"] = f"{names} each hold one; give the right one as the source"
        return captioned if len(captioned) == 1 else []

    def archive(self, entry: Entry) -> Entry:
        """Note in an archive's entry which tables to ask about its members, which are known only when it is read."""
        stem = entry["path"].rpartition(".")[0]
        tables = [[table.path, table.path.rpartition("/")[0]] for table in reversed(self.metadata_files) if table.lost]
        for nearby in self._nearby if self._reads_tables and not self.metadata_files else ():
            # Shards may each have a table of their own name.
            own = [path for path in nearby.likely if path.rpartition(".")[0] == stem]
            paths = own or nearby.likely or (nearby.candidates if len(nearby.candidates) == 1 else [])
            tables += ([path, nearby.folder] for path in paths if same_split(path, f"{stem}/"))
        if tables:
            entry["tables"] = tables[:_TABLES_OF_AN_ARCHIVE]
        if hint := self._hint():
            entry["hint"] = hint
        return entry

    def _from_caption_folder(self, entry: Entry) -> None:
        for nearby in self._nearby:
            if found := nearby.caption_file(entry["path"]):
                entry["caption_file"] = found
                return

    def _caption_tables(self, path: str) -> list[Table]:
        tables = (table for nearby in self._nearby for table in nearby.tables) if self._reads_tables else ()
        return [table for table in tables if path in table or same_split(table.path, path)]

    def _unlisted(self, entry: Entry) -> Entry:
        table = self.metadata_files[-1]
        row = None if table.found else table.resembling(entry["path"], take=True)
        if row is None:
            return {**entry, "problem": _UNLISTED}
        return {**entry, **row, "warning": joined(entry.get("warning"), _BY_ENDING)}

    def _without_caption(self, entry: Entry, sidecars: Sidecars) -> Entry:
        if not entry.keys().isdisjoint(_OWN_CAPTIONS):
            hint = sidecars.unused if "class_words" not in entry else None
        else:
            hint = joined(sidecars.unused, self._hint())
            if "only_if_animated" not in entry:
                self.bare, self.first_bare = self.bare + 1, self.first_bare or entry["path"]
        if hint:
            entry["hint"] = joined(entry.get("hint"), hint)
        return entry

    def _hint(self) -> str | None:
        paths = [path for nearby in self._nearby for path in nearby.candidates[: _FILES_IN_A_HINT + 1]]
        if not paths:
            unread = next((path for nearby in self._nearby for path in nearby.unread), None)
            return unread and f"{printable(unread)} may hold some; put them in a metadata.csv, or beside each image"
        named = ", ".join(map(printable, paths[:_FILES_IN_A_HINT])) + (
            " and others" if len(paths) > _FILES_IN_A_HINT else ""
        )
        return f"{named} may hold some; give the right one as the source"


def _take_row(table: Table, entry: Entry) -> Entry | None:
    path = entry["path"]
    if "only_if_animated" in entry:  # the row may be the video's too
        return table.row(path)
    return table.take(path) if path in table else table.resembling(path, take=True)


def captioned_from(table: Table, entry: Entry, row: Entry) -> Entry:
    """Return an entry with its row from a table that is no metadata file, and a warning that says so."""
    note = f"captions were taken from {printable(table.path)}"
    return {**entry, **row, "warning": joined(entry.get("warning"), note, row.get("warning"))}


def named_beside_member(table: Table, *paths: str) -> str | None:
    """Return why a member of an archive is no sample, given where it would be if it were unpacked."""
    column = next(filter(None, map(table.column_naming, paths)), None)
    return column and f"the files in the column {column} are no samples; once unpacked, --pairs or --masks stores them"


def _named_beside(column: str) -> str:
    return f"the files in the column {column} are no samples; --references, --pairs or --masks {column} stores them"
