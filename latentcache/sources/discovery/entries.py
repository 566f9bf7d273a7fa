"""An entry says where the parts of one input lie. Listing makes entries, and reading turns them into items."""

import json
import re
from collections.abc import Iterable
from typing import TypedDict

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.images.headers import not_an_image
from latentcache.sources.base import Item
from latentcache.sources.files.names import MEDIA, is_table, is_video, normal, printable, split_extension
from latentcache.sources.files.text import decode_text, tidy
from latentcache.sources.files.trees import Tree
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import Row, RowContent, describe
from latentcache.sources.tables.json_rows import parse_json

_CLASS_NUMBER = re.compile(r"[-+]?[0-9]{1,18}")


class Entry(TypedDict, total=False):
    """Plain JSON, so that it serves as a unit's detail. Only `path` is always there."""

    path: str
    problem: str
    passed_over: bool
    warning: str
    # Where in the dataset it lies.
    subset: str
    repeats: int
    validation: bool
    class_words: str  # the caption, if there is no other
    # For an image.
    caption_file: str
    json_file: str
    cls_file: str
    caption: str
    metadata: Row
    text_only: bool  # its image is not wanted yet
    # For a file that holds many.
    container: str  # "tar", "zip", "parquet" or "arrow"
    size: int
    part: int
    parts: int


class Sidecars:
    """Finds the files that lie beside the images of one folder."""

    def __init__(self, names: Iterable[str], options: SourceOptions) -> None:
        # This runs for every file in every run, so plain names take a short way.
        self._names = set(names)
        endings = {name[name.rfind(".") :] for name in self._names}
        present = {ending.lower() for ending in endings}
        extensions = (options.caption_ext,) if options.caption_ext else (".txt", ".caption")
        self._extensions = [extension for extension in extensions if extension[extension.rfind(".") :] in present]
        self._has_json, self._has_cls = ".json" in present, options.cls and ".cls" in present
        self._respelled: dict[str, str] = {}
        if endings != present or not all(map(str.isascii, self._names)):
            for name in sorted(self._names):
                stem, extension = split_extension(name)
                if extension not in MEDIA:
                    spelling = normal(stem) + extension
                    if spelling != name:
                        self._respelled[spelling] = name

    def attach(self, entry: Entry) -> Entry:
        folder, slash, name = entry["path"].rpartition("/")
        stem = name.rpartition(".")[0]
        for extension in self._extensions:
            if found := self._find(name, stem, extension):
                if "caption_file" in entry:
                    entry["warning"] = "a .txt caption was used though a .caption lies beside it; --caption-ext chooses"
                else:
                    entry["caption_file"] = folder + slash + found
        found = self._find(name, stem, ".json") if self._has_json else None
        if found and not is_table(found):
            entry["json_file"] = folder + slash + found
        if self._has_cls and (found := self._find(name, stem, ".cls")):
            entry["cls_file"] = folder + slash + found
        return entry

    def _find(self, name: str, stem: str, extension: str) -> str | None:
        for start in (name, stem):
            if start + extension in self._names:
                return start + extension
            if self._respelled or not start.isascii():
                spelling = normal(start) + extension
                if found := self._respelled.get(spelling, spelling if spelling in self._names else None):
                    return found
        return None


def passed_over(path: str, reason: str) -> Entry:
    return {"path": path, "problem": reason, "passed_over": True}


def blank_item(entry: Entry, name: str) -> Item:
    """An item in the entry's place in the dataset."""
    return Item(
        printable(name),
        caption=entry.get("caption"),
        metadata=entry.get("metadata", {}),
        subset=printable(entry.get("subset", "")),
        repeats=entry.get("repeats", 1),
        validation=entry.get("validation", False),
        problem=entry.get("problem"),
        warning=entry.get("warning"),
        passed_over=entry.get("passed_over", False),
    )


def read_entry(tree: Tree, entry: Entry, name: str, options: SourceOptions) -> Item:
    item = blank_item(entry, name)
    if item.problem is None:
        try:
            _describe(item, tree, entry, options)
            if "cls_file" in entry:
                _add_class(item, tree, entry["cls_file"], options)
            if not entry.get("text_only"):
                item.image = (tree.video if is_video(entry["path"]) else tree.image)(entry["path"])
        except BadInputError as error:
            item.problem = str(error)
    return item


def _describe(item: Item, tree: Tree, entry: Entry, options: SourceOptions) -> None:
    """The caption comes from a metadata file, else a caption file, else a JSON sidecar. An option moves its own up."""
    from_json = None
    if "json_file" in entry:
        try:
            from_json, metadata, _ = _read_json(tree, entry, options)
            item.metadata = metadata | item.metadata
        except BadInputError as error:
            if options.caption_column or not (item.caption or "caption_file" in entry):
                raise
            item.warning = f"metadata was left out: {error}"
    if options.caption_column and not item.caption:
        item.caption = from_json or item.caption
    if "caption_file" in entry and options.caption_ext != ".json" and (options.caption_ext or not item.caption):
        item.caption, warning = _read_caption(tree, entry["caption_file"], options)
        item.warning = warning or (None if "metadata" in entry else item.warning)  # the row's caption is not used
    if item.caption is None:
        item.caption = entry.get("class_words") if from_json is None else from_json


def _add_class(item: Item, tree: Tree, path: str, options: SourceOptions) -> None:
    """It is also the `label`, as that of a folder is, unless the metadata has one."""
    try:
        data = _read_sidecar(tree, path, limits.CAPTION_BYTES, "its .cls file")
        text = tidy(decode_text(data, "its .cls file", options.text_encoding)[0])
        if not _CLASS_NUMBER.fullmatch(text):
            raise BadInputError("its .cls file does not hold one whole number")
    except BadInputError as error:
        item.warning = f"a class was left out: {error}"
    else:
        item.metadata = {"label": int(text), "cls": int(text)} | item.metadata


def _read_caption(tree: Tree, path: str, options: SourceOptions) -> tuple[str, str | None]:
    data = _read_sidecar(tree, path, limits.CAPTION_BYTES, "its caption file")
    text, warning = decode_text(data, "its caption file", options.text_encoding)
    return tidy(text), warning


def _read_json(tree: Tree, entry: Entry, options: SourceOptions) -> RowContent:
    data = _read_sidecar(tree, entry["json_file"], limits.ROW_BYTES, "its JSON file")
    text, _ = decode_text(data, "its JSON file", options.text_encoding)
    try:
        value = parse_json(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise BadInputError("its JSON file is not valid JSON") from error
    row: Row = value if isinstance(value, dict) else {"caption" if isinstance(value, str) else "json": value}
    if "caption_file" in entry and options.caption_column is None and options.caption_ext != ".json":
        return describe(row, "caption", "")  # nothing to choose, so nothing is ambiguous
    return describe(row, options.caption_column, tree.url(entry["json_file"]), guess=False)


def _read_sidecar(tree: Tree, path: str, limit: int, what: str) -> bytes:
    try:
        data = tree.read(path, limit)
    except BadInputError as error:
        raise BadInputError(f"{what}: {error}") from error
    if data.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{what}: {not_an_image(data)}")
    return data
