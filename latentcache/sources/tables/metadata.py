"""Metadata files, whose rows say which images make up a dataset: Hugging Face's and kohya's."""

import json
import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache

from latentcache.errors import BadInputError, UsageError
from latentcache.sources.discovery.entries import Entry
from latentcache.sources.files.local import LocalTree
from latentcache.sources.files.names import (
    NO_FRAMES,
    is_image,
    is_media,
    is_video,
    join,
    normal,
    printable,
    split_extension,
)
from latentcache.sources.files.trees import Tree
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import (
    FILE_COLUMNS,
    VIDEO_COLUMNS,
    NotATableError,
    Row,
    as_caption,
    describe,
    find_column,
    list_columns,
    simplified,
)
from latentcache.sources.tables.csv_rows import as_number
from latentcache.sources.tables.rows import RowReader

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".json")
_PLAIN = re.compile(r"[^./:][^/:]*(/[^./][^/]*)*")
_ENCODE = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")


class Table:
    """The entries that one metadata file lists, by path. Each is kept as JSON text, which takes the least memory."""

    def __init__(self, tree: Tree, options: SourceOptions, anywhere: bool = False, tag_separator: str = ",") -> None:
        """With `anywhere`, rows may lead out of the tree. That is for files that the user named."""
        self._tree, self._options = tree, options
        self._anywhere = anywhere and isinstance(tree, LocalTree)
        self._tag_separator = tag_separator
        self._entries: dict[str, str] = {}
        self._names_in = lru_cache(maxsize=None)(self._index)

    def load(self, tree: Tree, path: str, folder: str) -> None:
        """Add a file's rows, whose paths start from `folder`."""
        reader = RowReader(tree, path, self._options)
        where, columns, listed = printable(tree.url(path)), dict[str, None](), 0
        for number, row in reader.rows():
            label = f"{path}:{number}"
            if isinstance(row, str):
                self._add({"path": label, "problem": row})
                continue
            columns.update(dict.fromkeys(row))
            names = self._take_names(row, where)
            listed += len(names)
            for name in names:
                self._add(self._entry(name, row, folder, where, reader))
            if not names and any(row.values()):
                self._add({"path": label, "problem": "the row names no image"})
        self._check(where, list(columns), listed)

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, path: str) -> Entry:
        return json.loads(self._entries.pop(path))

    def rest(self) -> Iterator[Entry]:
        return map(self.take, list(self._entries))

    def _check(self, where: str, columns: list[str], listed: int) -> None:
        if not columns and not self._entries:
            raise NotATableError("it has no rows")
        if not listed:
            self._entries.clear()
            if not self._options.videos and any(simplified(column) in VIDEO_COLUMNS for column in columns):
                raise NotATableError(NO_FRAMES)
            expected = self._options.image_column or "file_name"
            raise NotATableError(f"no row has a {expected} (columns: {list_columns(columns)}); pass --image-column")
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
        likely = [c for c in row if simplified(c).endswith(("filename", "filenames"))]
        likely = likely or [c for c, v in row.items() if isinstance(v, str) and self._is_input(v) and "://" not in v]
        if len(likely) > 1:
            raise UsageError(
                f"{where} has several columns that name images: {list_columns(likely)}. Pass --image-column."
            )
        return likely[0] if likely else None

    def _is_input(self, name: str) -> bool:
        return is_media(name) if self._options.videos else is_image(name)

    def _append_tags(self, row: Row) -> None:
        """kohya trains on the caption followed by the tags."""
        column, caption_column = find_column(row, "tags"), find_column(row, "caption") or "caption"
        if column is None or self._options.caption_column:
            return
        tags, caption = row[column], row.get(caption_column)
        if isinstance(tags, list):
            tags = ", ".join(map(str, tags))
        if isinstance(tags, str) and tags.strip() and isinstance(caption, str | None):
            lines = (caption or "").strip().splitlines()
            row[caption_column] = "\n".join(line + self._tag_separator + tags for line in lines if line) or tags

    def _entry(self, name: str, row: Row, folder: str, where: str, reader: RowReader) -> Entry:
        entry: Entry = {"path": name}
        try:
            entry["path"] = self._place(name, folder)
            entry["path"] = self._find(entry["path"])
            if is_video(entry["path"]) and not self._options.videos:
                raise BadInputError(NO_FRAMES)
        except BadInputError as error:
            entry["problem"] = str(error)  # its metadata is still read, for --where
        try:
            caption, entry["metadata"], guessed = describe(row, self._options.caption_column, where)
        except (BadInputError, UsageError) as error:
            if isinstance(error, UsageError) and "problem" not in entry:
                raise
            return {"path": entry["path"], "problem": entry.get("problem", str(error))}
        for column in reader.numeric.intersection(entry["metadata"]):
            entry["metadata"][column] = as_number(str(row[column]))
        if caption is not None:
            entry["caption"] = caption
        elif self._options.caption_column is None and any(isinstance(v, str) for v in entry["metadata"].values()):
            guessed = f"no caption among the columns {list_columns(row)}; --caption-column names one"
        warning = guessed or reader.encoding.warning
        if warning and "problem" not in entry:
            entry["warning"] = warning
        return entry

    def _place(self, name: str, folder: str) -> str:
        """The path in the tree that a row's file name stands for."""
        name = name.replace("\\", "/")
        if _PLAIN.fullmatch(name):
            return join(folder, name)
        base = self._tree.url(folder).rstrip("/") + "/"
        relative = posixpath.normpath(name.removeprefix(base))
        if not _ABSOLUTE.match(name.removeprefix(base)) and relative.split("/")[0] != "..":
            return join(folder, relative)
        if self._anywhere and "://" not in name:
            return posixpath.normpath(name if _ABSOLUTE.match(name) else base + name).removeprefix(base)
        raise BadInputError("the metadata file names a URL, or a path outside its own folder")

    def _find(self, path: str) -> str:
        """The name on disk, which may differ in Unicode form, in letter case or, as kohya allows, by an extension."""
        if self._tree.is_file(path):
            return path
        found = "/" if path.startswith("/") else ""
        for part in path.lstrip("/").split("/"):
            names = self._names_in(found)
            matches = names.get(normal(part)) or names.get(normal(part).casefold(), [])
            if len(matches) > 1:
                raise BadInputError("the metadata file's name for it fits several files; give it exactly")
            if not matches:
                raise BadInputError("listed in the metadata file, but missing")
            found = posixpath.join(found, matches[0])
        return found

    def _index(self, folder: str) -> dict[str, list[str]]:
        try:
            listing = self._tree.listing(folder)
        except BadInputError:
            return {}
        names = listing.files + listing.folders
        loose: dict[str, list[str]] = {}
        for name in names:
            loose.setdefault(normal(name).casefold(), []).append(name)
            if self._is_input(name):
                loose.setdefault(normal(split_extension(name)[0]), []).append(name)
        return loose | {normal(name): [name] for name in names}

    def _add(self, entry: Entry) -> None:
        earlier = self._entries.get(entry["path"])
        if earlier is not None:
            entry = _merge(json.loads(earlier), entry)
        self._entries[entry["path"]] = _ENCODE(entry)


def _merge(first: Entry, second: Entry) -> Entry:
    """An image on several rows is one sample, with a line for each caption."""
    lines = dict.fromkeys(f"{first.get('caption', '')}\n{second.get('caption', '')}".split("\n"))
    if "problem" in first or "problem" in second:
        return first if "problem" in first else second
    try:
        first["caption"] = as_caption(list(lines)) or ""
    except BadInputError as error:
        return {"path": first["path"], "problem": str(error)}
    first["warning"] = "an image on several rows of a metadata file became one sample, with a line for each caption"
    return first
