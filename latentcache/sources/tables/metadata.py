"""Metadata files, whose rows say which images make up a dataset: Hugging Face's and kohya's."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from latentcache import limits
from latentcache.cells import as_texts
from latentcache.errors import BadInputError, UsageError
from latentcache.phrases import counted
from latentcache.redaction import is_outside, public_name
from latentcache.sources.captions import alternatives, one_of
from latentcache.sources.entries import (
    CONDITIONING_FILES,
    UNNUMBERED,
    Entry,
    add_references,
    check_numbers,
    in_order,
    joined,
)
from latentcache.sources.frames import is_frames_folder
from latentcache.sources.matching import PathEndings, RowPaths, in_archive
from latentcache.sources.names import NO_FRAMES, is_image, is_media, is_video, join, printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.subsets import held_out_by_column
from latentcache.sources.tables.columns import (
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    NotATableError,
    Row,
    caption_hint,
    describe,
    find_column,
    is_path,
    likely_file_columns,
    list_columns,
    plain,
    simplified,
)
from latentcache.sources.tables.rows import RowReader
from latentcache.sources.tables.stretches import stretch_cells
from latentcache.sources.trees import Tree

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".json")
CAPTIONS_TXT = "captions.txt"  # a CSV, as Flickr's datasets have it
_ENCODE = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_IDLE_ROWS, _ROWS_PER_IMAGE = 50_000, 100  # more rows than these allow would only take time
_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})")
_ESCAPED = 3  # how many times longer a text may become in JSON's ASCII
_MOVED = "the metadata file's absolute paths lead nowhere, so the files below it whose paths end alike were taken"


class Table:
    """The entries that one metadata file lists, by path. Each is kept as JSON text, which takes the least memory.

    Rows about one file are one sample, unless they differ in a mask, a control or the stretch of a video.
    """

    def __init__(
        self,
        tree: Tree,
        options: SourceOptions,
        anywhere: bool = False,
        tag_separator: str = ",",
        allow_gaps: bool = False,
    ) -> None:
        """Let rows lead out of the tree only with `anywhere`, which is for files that the user named.

        With `allow_gaps`, numbered columns of references need not follow each other.
        """
        self._tree, self._options, self._tag_separator, self._allow_gaps = tree, options, tag_separator, allow_gaps
        self.paths = RowPaths(tree, options, anywhere)
        self.path = self._folder = self._start = ""
        self.found = 0  # the rows whose files exist
        self.lost: list[str] = []  # the names in the other rows
        self._entries: dict[str, str] = {}
        self._rows: dict[str, dict[str, str]] = {}  # of the files that are several samples, by what tells them apart
        self._images = self._room_for_text = 0
        self._endings = PathEndings()
        self._matched: dict[str, str] = {}  # by row: the file that it went to, for its ending
        self._lost_paths: set[str] = set()
        self._frames_folders: set[str] = set()
        self._other_columns: dict[str, str] = {}  # by the path that they name

    def load(self, tree: Tree, path: str, folder: str, start: str = "") -> None:
        """Read a file's rows, whose paths begin at `folder`, or at the full location `start`."""
        self.path, self._folder, self._start = path, folder, start
        reader = RowReader(tree, path, self._options)
        self._room_for_text = limits.EXCESS_TEXT_BYTES + _ESCAPED * tree.size(path)
        where, columns, listed = printable(tree.url(path)), dict[str, None](), 0
        for count, (number, row) in enumerate(reader.rows()):
            label = f"{path}:{number}"
            if count > _IDLE_ROWS + _ROWS_PER_IMAGE * self._images:
                kind = BadInputError if listed else NotATableError
                raise kind(
                    f"its first {count:,} rows name only {counted(self._images, 'image')} "
                    f"(columns: {list_columns(columns)}); remove the other rows, or pass --image-column"
                )
            if isinstance(row, str):
                self._add({"path": label, "problem": row})
                continue
            columns.update(dict.fromkeys(row))
            names = self._take_names(row, where)
            listed += len(names)
            for name in names:
                self._images += self._add(self._entry(name, row, where, reader))
            if not names and any(row.values()):
                self._add({"path": label, "problem": "the row names no image"})
        self._check(where, list(columns), listed)

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, path: str) -> Entry:
        """Return a file's entry, and remove it from the table."""
        entry = self._get(path)
        del self._entries[path]
        self._rows.pop(path, None)
        return entry

    def _get(self, path: str) -> Entry:
        if path not in self._rows:
            return json.loads(self._entries[path])
        rows = [json.loads(text) | {"row": mark} for mark, text in self._rows[path].items()]
        return rows[0] | {"rows": rows}

    def row(self, path: str) -> Entry | None:
        """Return a file's own row, or one that resembles it, and leave it in the table."""
        return self._get(path) if path in self else self.resembling(path, take=False)

    def folders(self) -> set[str]:
        """Return the folders of the rows' files."""
        return {path.rpartition("/")[0] for path in self._entries}

    def rest(self) -> Iterator[Entry]:
        """Take every entry that is left."""
        return map(self.take, list(self._entries))

    def resembling(self, path: str, take: bool) -> Entry | None:
        """Return a row whose own file is missing as the entry of this file, if their paths end alike."""
        row = self._endings.find(path.removeprefix(f"{self._folder}/"))
        if row is not None and take and self._matched.setdefault(row, path) != path:
            raise UsageError(
                f"A row of {printable(self.path)} fits several images, such as {printable(self._matched[row])} and "
                f"{printable(path)}. Give the rows their folders."
            )
        if row is None or row not in self._entries:
            return None
        entry: Entry = self.take(row) if take else self._get(row)
        if "metadata" not in entry:  # the row has a fault of its own
            return {**entry, "path": path}
        del entry["problem"]
        return {**entry, "path": path}

    def awaits_file(self, entry: Entry) -> bool:
        """Tell whether a row lacks nothing but its file."""
        return "metadata" in entry and entry["path"] in self._lost_paths

    def unmatched(self, paths: Iterable[str]) -> Iterator[Entry]:
        """Return the rows that lack nothing but their files, and resemble none of these paths."""
        for path in paths:
            if path.startswith(join(self._folder, "")) and (in_archive(path) or not self.found):
                self.resembling(path, take=True)
        return filter(self.awaits_file, self.rest())

    def has_frames_in(self, folder: str) -> bool:
        """Tell whether a row names this folder as a video."""
        return folder in self._frames_folders

    def column_naming(self, path: str) -> str | None:
        """Return the column in which a file is named beside a row's own image."""
        return self._other_columns.get(path)

    def _check(self, where: str, columns: list[str], listed: int) -> None:
        if not columns:
            first = next(self.rest(), None)
            raise NotATableError(f"at {first['path']}, {first['problem']}" if first else "it has no rows")
        if not listed:
            self._entries.clear()
            if not self._options.videos and any(simplified(column) in VIDEO_COLUMNS for column in columns):
                raise NotATableError(NO_FRAMES)
            chosen = self._options.image_column
            remedy = "name another --image-column" if chosen else "pass --image-column"
            raise NotATableError(f"no row has a {chosen or 'file_name'} (columns: {list_columns(columns)}); {remedy}")
        caption_column = self._options.caption_column
        if caption_column and find_column(columns, caption_column) is None:
            raise UsageError(f"{where} has no column {caption_column!r}. It has {list_columns(columns)}.")

    def _take_names(self, row: Row, where: str) -> list[str]:
        """Remove the column that names the row's images, and give their names."""
        column = self._file_column(row, where)
        if column is None:
            return []
        value = row.pop(column)
        if simplified(column) == "imagepath":
            self._append_tags(row)
        names = (str(name).strip() for name in (value if isinstance(value, list) else [value]) if name is not None)
        return [name for name in names if name]

    def _file_column(self, row: Row, where: str) -> str | None:
        if self._options.image_column:
            return find_column(row, self._options.image_column)
        for known in VIDEO_COLUMNS if self._options.videos else ():
            column = find_column(row, known)
            if column is not None and row[column] and isinstance(row[column], str | list):
                return column
        for known in FILE_COLUMNS:
            column = find_column(row, known)
            if column is not None and not isinstance(row[column], dict | bytes):
                return column
        conditioning = set(map(simplified, self._options.other_image_names))
        free = {column: value for column, value in row.items() if simplified(column) not in conditioning}
        likely = likely_file_columns(free, self.paths.is_input)
        if len(likely) > 1:
            raise UsageError(
                f"{where} has several columns that name images: {list_columns(likely)}. Pass --image-column."
            )
        return likely[0] if likely else None

    def _append_tags(self, row: Row) -> None:
        """Put the tags after the caption, as kohya does."""
        column, caption_column = find_column(row, "tags"), find_column(row, "caption") or "caption"
        if column is None or self._options.caption_column:
            return
        tags, caption = row[column], row.get(caption_column)
        if isinstance(tags, list):
            tags = ", ".join(map(str, tags))
        if isinstance(tags, str) and tags.strip() and isinstance(caption, str | None):
            lines = (caption or "").strip().splitlines()
            row[caption_column] = "\n".join(line + self._tag_separator + tags for line in lines if line) or tags

    def _entry(self, name: str, row: Row, where: str, reader: RowReader) -> Entry:
        entry = self._located(name)  # even if it is missing, its metadata is read, for --where
        try:
            caption, entry["metadata"], guessed = describe(row, self._options.caption_column, where)
        except (BadInputError, UsageError) as error:
            if isinstance(error, UsageError) and "problem" not in entry:
                raise
            return {"path": entry["path"], "problem": entry.get("problem", str(error))}
        for column in reader.parsers.keys() & entry["metadata"].keys():
            entry["metadata"][column] = plain(reader.parsers[column](str(row[column])))
        if caption is not None:
            entry["caption"] = caption
        elif self._options.caption_column is None:
            guessed = caption_hint(entry["metadata"])
        warning = joined(entry.get("warning"), guessed)
        if warning and "problem" not in entry:
            entry["warning"] = warning
        self._add_conditioning(entry, row)
        if names := self._options.reference_names:
            add_references(entry, names, partial(self._references_in, row))
        if self._options.videos and "problem" not in entry:
            self._add_frames(entry, row)
        return entry

    def _located(self, name: str) -> Entry:
        entry: Entry = {"path": name}
        try:
            entry["path"] = self.paths.resolve(name, self._folder, self._start)
            entry["path"] = self.paths.find(entry["path"])
        except BadInputError as error:
            moved = self.paths.moved(name, self._folder)
            if moved is None:
                self.lost.append(name)
                self._lost_paths.add(entry["path"])
                self._endings.add(entry["path"].removeprefix(f"{self._folder}/"), entry["path"])
                return {**entry, "problem": str(error)}
            entry = {"path": moved, "warning": _MOVED}
        self.found += 1
        return {**entry, "problem": NO_FRAMES} if is_video(entry["path"]) and not self._options.videos else entry

    def _add_conditioning(self, entry: Entry, row: Row) -> None:
        for column, value in row.items():
            if isinstance(value, str) and "." in value[-8:-2] and is_media(name := value.strip()) and is_path(name):
                with suppress(BadInputError):
                    self._other_columns[self.paths.resolve(name, self._folder, self._start)] = column
        for role, chosen in self._options.conditioning_names.items():
            with suppress(BadInputError):  # it leads outside, so the row has none
                paths = self._paths_in(row, chosen) or []
                if len(paths) > 1:
                    problem = (
                        f"its {chosen} names several files; a sample has one {role}, or any number of --references"
                    )
                    entry.setdefault("problem", problem)
                if paths and (is_media(paths[0]) or (self._options.videos and self._tree_has(paths[0]))):
                    entry[CONDITIONING_FILES[role]] = paths[0]

    def _tree_has(self, path: str) -> bool:
        with suppress(BadInputError):
            return bool(self.paths.find(path))
        return False

    def _add_frames(self, entry: Entry, row: Row) -> None:
        """Note the folders of frames that a row names as its video, its pair or its mask, and their rate."""
        paths = entry["path"], entry.get("mask_file"), entry.get("pair_file")
        if folders := [path for path in paths if path and is_frames_folder(self._tree, path)]:
            self._frames_folders.update(folders)
            rate = entry["metadata"].get(find_column(entry["metadata"], "fps") or "")
            entry["fps"] = rate if isinstance(rate, int | float) and rate > 0 else 0

    def _references_in(self, row: Row, name: str) -> list[str] | None:
        """Return the paths in a column and then in those such as `name_0` and `name_1`, or None if all are empty."""
        matches = (_NUMBERED.fullmatch(column) for column in row if column not in self._options.reference_names)
        numbered = sorted((int(match[2]), match[0]) for match in matches if match and match[1] == name)
        cells = {column: self._paths_in(row, column) for _, column in numbered}
        if (first := self._paths_in(row, name)) is not None:
            numbered, cells = [(UNNUMBERED, name), *numbered], {name: first} | cells
        paths = in_order(list(cells.items()))
        filled = [number for number, column in numbered if cells[column] is not None]
        check_numbers(filled, self._allow_gaps)
        return paths if filled else None

    def _paths_in(self, row: Row, name: str) -> list[str] | None:
        """Return the paths in a cell, which holds one or a list, or None if it is empty."""
        column = find_column(row, name)
        cell = None if column is None else row[column]
        if isinstance(cell, str):
            cell = (cell.strip() or None) if (listed := as_texts(cell.strip())) is None else listed
        if column is None or cell is None:
            return None
        paths = []
        for written in (str(each).strip() for each in (cell if isinstance(cell, list) else [cell])):
            try:
                path = self.paths.resolve(written, self._folder, self._start)
            except BadInputError as error:
                raise BadInputError(f"its reference {printable(written)}: {error}") from error
            paths.append(self._conditioning_file(written, path))
            self._other_columns[paths[-1]] = column
        return paths

    def _conditioning_file(self, name: str, path: str) -> str:
        try:
            return self.paths.find(path)
        except BadInputError:  # reading it will say so
            return self.paths.moved(name, self._folder) or path

    def _add(self, entry: Entry) -> bool:
        """Keep an entry, and tell whether it is a new sample."""
        kept, key = self._entries, entry["path"]
        if key in kept:
            rows = self._rows.get(key) or {self._mark(json.loads(kept[key])): kept[key]}
            if (mark := self._mark(entry)) not in rows or len(rows) > 1:
                self._rows[key] = rows
                kept, key = rows, mark
        earlier = kept.get(key, "")
        if earlier:
            entry = _merge(json.loads(earlier), entry)
        text = _ENCODE(entry)
        if len(text) > _ESCAPED * limits.ROW_BYTES:
            text = _ENCODE({"path": entry["path"], "problem": limits.too_large("its row", limits.ROW_BYTES)})
        excess = max(0, len(text) - max(len(earlier), limits.USUAL_TEXT_BYTES))
        self._room_for_text += limits.room_for_text(not earlier, excess)
        if self._room_for_text < 0:
            raise BadInputError("its rows unpack to too much text; shorten them, and add large values with add-table")
        kept[key] = text
        return not earlier

    def _mark(self, entry: Entry) -> str:
        """Return what tells a row from others about its file. It is in the sample's key, so it has no row number."""
        paths = [entry.get("mask_file", ""), entry.get("pair_file", ""), *entry.get("reference_files", ())]
        moves = not is_image(entry["path"]) or entry["path"].lower().endswith((".gif", ".webp"))
        cells = stretch_cells(entry.get("metadata", {})) if moves and self._options.videos else (None, None)
        times = [cell and str(cell[1]).removesuffix(".0") for cell in cells]  # as another row may make them floats
        return _ENCODE([*times, *(public_name(path, self._tree.root) if is_outside(path) else path for path in paths)])


def _merge(first: Entry, second: Entry) -> Entry:
    """Make one sample of an image on several rows, with their captions as alternatives."""
    if "metadata" not in first or "metadata" not in second:
        return first if "problem" in first else second
    texts = dict.fromkeys([*alternatives(first.get("caption")), *alternatives(second.get("caption"))])
    try:
        if len(texts) > limits.ROWS_OF_AN_IMAGE:
            raise BadInputError(f"it has more than {limits.ROWS_OF_AN_IMAGE:,} captions; check the rows' file names")
        first["caption"] = one_of(texts)
    except BadInputError as error:
        return {"path": first["path"], "problem": str(error)}
    if held_out_by_column(second["metadata"]) and not held_out_by_column(first["metadata"]):
        first["metadata"] = second["metadata"]
    if "problem" not in first:
        first["warning"] = "an image on several rows of a metadata file is one sample, with a caption at a time"
    return first
