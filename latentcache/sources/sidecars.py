"""The files beside an image, under its name: finds its caption, metadata, mask and pair, and reads them."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial

from latentcache import limits
from latentcache.errors import BadInputError
from latentcache.media import video
from latentcache.media.images.headers import not_an_image
from latentcache.sources.base import Item
from latentcache.sources.captions import decode_text, tidy
from latentcache.sources.entries import (
    CONDITIONING_FILES,
    CONDITIONING_WORDS,
    THUMBNAIL,
    UNNUMBERED,
    Entry,
    add_references,
    blank_item,
    check_numbers,
    class_words,
    joined,
    missing_captions,
    passed_over,
)
from latentcache.sources.frames import frames_video, is_frames_folder
from latentcache.sources.matching import folded
from latentcache.sources.names import MEDIA, is_media, is_table, is_video, join, normal, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.tables.columns import Row, RowContent, caption_hint, describe
from latentcache.sources.tables.rows import parse_json
from latentcache.sources.trees import Tree
from latentcache.storage.inputs import open_content

_OTHER_CAPTIONS = re.compile(
    r"[._-](?!\w*neg)(?:\w*(?:caption|prompt)\w*|tags?|cap|text|desc|wd\d*|booru|blip\d?|llava|florence\d?|joy)(?:\.txt)?"
)
_NO_CAPTIONS = re.compile(
    r".*\.(?:npz|npy|pt|pth|pkl|mat|h5|bin|safetensors|json|xml|ya?ml|csv|cls|pts|xmp|aae|pp3|md5|sha\d+|url|srt|vtt|nfo"
    r"|wav|mp3|m4a|flac|psd|kra|xcf|svg|pdf|bak|dng|cr[23]|nef|arw|raf|orf|rw2|exr|zip|tar|parquet"
    r"|identifier|dop|on1|thm|lrv|ogg|opus|aac|ai|eps|ply|obj|glb|pfm|flo|tfw|jgw|pgw|wld)"
)
_ENDING_START = re.compile(r"[._-]")
_INDENTATION = b" \t\r\n\0"  # with the NULs of UTF-16
_CLASS_NUMBER = re.compile(r"[-+]?[0-9]{1,18}")


class Sidecars:
    """Finds the files beside the images of one folder."""

    def __init__(self, names: Iterable[str], options: SourceOptions) -> None:
        # This runs for every file in every run, so plain names take a short way.
        self._names, self._options = set(names), options
        self._endings = endings = {name[name.rfind(".") :] for name in self._names}
        present = {ending.lower() for ending in endings}
        extensions = (options.caption_ext,) if options.caption_ext else (".txt", ".caption")
        self._extensions = [extension for extension in extensions if extension[extension.rfind(".") :] in present]
        self._has_json, self._has_cls = ".json" in present, ".cls" in present
        self._respelled: dict[str, str] = {}
        if endings != present or not all(map(str.isascii, self._names)):
            for name in sorted(self._names):
                stem, extension = split_extension(name)
                if extension not in MEDIA:
                    spelling = normal(stem) + extension
                    if spelling != name:
                        self._respelled[spelling] = name
        self._conditioning = {role: self._by_suffix(suffix) for role, suffix in options.conditioning_names.items()}
        self.conditioning_files = {name for by_stem in self._conditioning.values() for name in by_stem.values()}
        self._references = {suffix: self._by_numbered_suffix(suffix) for suffix in options.reference_names}
        for by_stem in self._references.values():
            self.conditioning_files.update(name for numbered in by_stem.values() for _, name in numbered)

    def attach(self, entry: Entry) -> Entry:
        """Add to an entry the paths of its image's caption, metadata, class, mask and pair, and return it."""
        folder, slash, name = entry["path"].rpartition("/")
        stem = name.rpartition(".")[0]
        for extension in self._extensions:
            if found := self._caption_file(entry, name, stem, extension):
                if "caption_file" in entry:
                    entry["warning"] = "a .txt caption was used though a .caption is beside it; --caption-ext chooses"
                else:
                    entry["caption_file"] = folder + slash + found
        if "caption_file" not in entry and not entry.get("caption") and self._other_captions:
            self._offer_others(
                entry, self._other_captions.get(normal(name), {}) | self._other_captions.get(normal(stem), {})
            )
        found = self._find(name, stem, ".json") if self._has_json else None
        if found and not is_table(found):
            entry["json_file"] = folder + slash + found
        if self._has_cls and (found := self._find(name, stem, ".cls")):
            entry["cls_file"] = folder + slash + found
        for role, by_stem in self._conditioning.items():
            # WebDataset ends a sample's name at its first dot.
            if found := by_stem.get(normal(stem)) or by_stem.get(normal(name.partition(".")[0])):
                entry.setdefault(CONDITIONING_FILES[role], folder + slash + found)
        if self._references and not entry.get("named_references"):
            add_references(entry, list(self._references), partial(self._references_of, entry["path"]))
        return entry

    @cached_property
    def unused(self) -> str | None:
        """Say why the files that no image takes may be the captions that are missing."""
        read = {extension[extension.rfind(".") :] for extension in self._extensions}
        for stem, extension in map(split_extension, sorted(self._names) if read else ()):
            if extension in read and not self.has_image(stem):
                return f"{printable(stem + extension)} is named like no image; a caption file needs its image's name"
        return None

    @cached_property
    def _other_captions(self) -> dict[str, dict[str, str]]:
        """Find the files that may be captions under another ending, by their image's name and that ending.

        One that is not known for captions counts only if most images have it, and none has a caption file.
        """
        if MEDIA.issuperset(self._endings):
            return {}
        read = (self._options.caption_ext,) if self._options.caption_ext else (".txt", ".caption")
        files = [name for name in sorted(self._names) if not (is_media(name) or _NO_CAPTIONS.fullmatch(name.lower()))]
        split = [(name, *parts) for name in files if (parts := self._after_image(name))]
        counts, images = Counter(ending for _, _, ending in split), sum(map(is_media, self._names))
        wanted = {ending for ending in counts if _OTHER_CAPTIONS.fullmatch(ending) or ending == ".txt"} - set(read)
        if not wanted and counts.keys().isdisjoint(read):
            wanted = {ending for ending, count in counts.items() if 2 * count > images}
        found: dict[str, dict[str, str]] = {}
        for name, start, ending in split:
            if ending in wanted:
                found.setdefault(start, {})[ending] = name
        return found

    def _after_image(self, name: str) -> tuple[str, str] | None:
        """Split a file's name into the longest name of an image that it begins with, and the rest."""
        name = normal(name)
        for cut in reversed([match.start() for match in _ENDING_START.finditer(name)]):
            if name[:cut] in self._image_names:
                return name[:cut], name[cut:].lower()
        return None

    def _offer_others(self, entry: Entry, files: dict[str, str]) -> None:
        if not files:
            return
        endings = sorted(files)
        found = f"{' and '.join(endings)} files are beside the images; --caption-ext {endings[0]} reads those"
        if self._options.caption_ext:
            entry["hint"] = found
        elif len(files) == 1 and _OTHER_CAPTIONS.fullmatch(endings[0]):
            entry["spare_caption"] = [join(entry["path"].rpartition("/")[0], files[endings[0]]), endings[0]]
        else:
            entry["doubt"] = found

    @cached_property
    def _image_names(self) -> set[str]:
        """Return the images' names, with and without their extensions."""
        return _with_stems(filter(is_media, self._names))

    def is_sidecar(self, name: str) -> bool:
        return self.has_image(split_extension(name)[0])

    def has_image(self, stem: str) -> bool:
        return normal(stem) in self._image_names

    def has_video(self, stem: str) -> bool:
        return normal(stem) in self._video_names

    @cached_property
    def _video_names(self) -> set[str]:
        return _with_stems(filter(is_video, self._names))

    def _caption_file(self, entry: Entry, name: str, stem: str, extension: str) -> str | None:
        short, long = self._spelled(stem, extension), self._spelled(name, extension)
        if short and long:
            if self._options.caption_ext:
                return short
            both = f"a{split_extension(name)[1]}{extension} was used though a{extension} is beside it"
            entry["warning"] = (
                f"a caption file such as {both}, which trainers read; --caption-ext {extension} takes that one"
            )
        if long or short:
            return long or short
        return self._in_any_case.get(folded(name + extension)) or self._in_any_case.get(folded(stem + extension))

    @cached_property
    def _in_any_case(self) -> dict[str, str | None]:
        """Index the files that are named exactly like no image, without their case. None stands for several."""
        found: dict[str, str | None] = {}
        for name in self._names:
            if not is_media(name) and not self.is_sidecar(name):
                found[folded(name)] = None if folded(name) in found else name
        return found

    def _find(self, name: str, stem: str, extension: str) -> str | None:
        return self._spelled(name, extension) or self._spelled(stem, extension)

    def _spelled(self, start: str, extension: str) -> str | None:
        if start + extension in self._names:
            return start + extension
        if self._respelled or not start.isascii():
            spelling = normal(start) + extension
            return self._respelled.get(spelling, spelling if spelling in self._names else None)
        return None

    def _by_suffix(self, suffix: str) -> dict[str, str]:
        """Index `a-mask.png`, `a_mask.png` and `a.mask.png` under `a`."""
        pattern = re.compile(rf"(?:.*/)?(.+)[-_.]{re.escape(suffix.lstrip('-_.'))}\.\w+", re.IGNORECASE)
        matches = (pattern.fullmatch(name) for name in sorted(self._names) if is_media(name))
        return {normal(match[1]): match[0] for match in matches if match}

    def _references_of(self, path: str, suffix: str) -> list[str] | None:
        (folder, _, name), by_stem = path.rpartition("/"), self._references[suffix]
        found = by_stem.get(normal(name.rpartition(".")[0])) or by_stem.get(normal(name.partition(".")[0]), [])
        check_numbers([number for number, _ in found])
        return [join(folder, each) for _, each in found] or None

    def _by_numbered_suffix(self, suffix: str) -> dict[str, list[tuple[int, str]]]:
        """Index `a-ref.png`, `a_ref_1.png` and `a.ref2.png` under `a`, in the order of their numbers."""
        number = r"[-_.]" if suffix[-1].isdigit() else r"[-_.]?"
        pattern = re.compile(
            rf"(?:.*/)?(.+)[-_.]{re.escape(suffix.lstrip('-_.'))}(?:{number}(\d{{1,9}}))?\.\w+", re.IGNORECASE
        )
        matches = filter(None, (pattern.fullmatch(name) for name in self._names if is_media(name)))
        found: dict[str, list[tuple[int, str]]] = {}
        for match in matches:
            found.setdefault(normal(match[1]), []).append((int(match[2] or UNNUMBERED), match[0]))
        return {stem: sorted(numbered) for stem, numbered in found.items()}


def may_be_a_caption(name: str) -> bool:
    """Tell by its name alone, for a reader that cannot go back to the file."""
    return _OTHER_CAPTIONS.fullmatch(split_extension(name)[1]) is not None


def _with_stems(names: Iterable[str]) -> set[str]:
    return {form for name in map(normal, names) for form in (name, split_extension(name)[0])}


def json_excess(tree: Tree, entry: Entry, read: bool) -> int:
    """Return by how many bytes an entry's JSON file exceeds the text that is usual for its picture, without parsing it.

    Indentation is not stored. It is left out of the count only with `read`, which reads a file that is too large.
    """
    if "json_file" not in entry or "problem" in entry:
        return 0
    try:
        usual = limits.USUAL_TEXT_BYTES + limits.TEXT_PER_MEDIA_BYTE * tree.size(entry["path"])
        size = tree.size(entry["json_file"])
        if not usual < size <= limits.ROW_BYTES:
            return 0
        if read:
            size = len(tree.read(entry["json_file"], limits.ROW_BYTES).translate(None, _INDENTATION))
    except BadInputError:  # reading the entry will say what is wrong
        return 0
    return max(0, size - usual)


def read_entry(tree: Tree, entry: Entry, name: str, options: SourceOptions) -> Item:
    """Read an entry's files into an item. A fault of one of them becomes the item's problem."""
    if "only_if_animated" in entry and not _is_animated(tree, entry["path"]):
        entry = passed_over(entry["path"], THUMBNAIL)
    item = blank_item(entry, name)
    if item.problem is None:
        try:
            _add_text(item, tree, entry, options)
            if "cls_file" in entry:
                _add_class(item, tree, entry["cls_file"], options)
            if not entry.get("text_only"):
                _add_files(item, tree, entry)
        except BadInputError as error:
            item.problem = str(error)
    return item


def _is_animated(tree: Tree, path: str) -> bool:
    with suppress(BadInputError), open_content(tree.image(path)) as file:
        return video.is_animated(file)
    return False


def _add_text(item: Item, tree: Tree, entry: Entry, options: SourceOptions) -> None:
    """Take the caption from a metadata file, else a caption file, else a JSON sidecar. An option moves its own up."""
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
        item.caption = _read_caption(tree, entry["caption_file"], options)
        item.warning = None if "metadata" in entry else item.warning  # the row's caption is not used
    if item.caption is None:
        item.caption = from_json
    if not item.caption and "spare_caption" in entry:
        path, ending = entry["spare_caption"]
        item.caption = _read_caption(tree, path, options)
        item.warning = joined(item.warning, f"captions were taken from {ending} files")
    if item.caption is None and "doubt" in entry and options.default_caption is None and not options.labels:
        raise missing_captions(f"{printable(tree.url(entry['path']))} has no caption", entry["doubt"])
    if item.caption is None:
        item.caption = class_words(entry, options)
    if item.caption is None:
        keys = caption_hint(item.metadata) if "json_file" in entry and "metadata" not in entry else None
        hint = entry.get("doubt") or entry.get("hint")
        item.warning = joined(item.warning, keys, hint and f"no caption, though {hint}") or None


def _read_caption(tree: Tree, path: str, options: SourceOptions) -> str:
    data = _read_sidecar(tree, path, limits.CAPTION_BYTES, "its caption file")
    return tidy(decode_text(data, "its caption file", options.text_encoding))


def _read_json(tree: Tree, entry: Entry, options: SourceOptions) -> RowContent:
    data = _read_sidecar(tree, entry["json_file"], limits.ROW_BYTES, "its JSON file")
    text = decode_text(data, "its JSON file", options.text_encoding)
    try:
        value = parse_json(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise BadInputError("its JSON file is not valid JSON") from error
    row: Row = value if isinstance(value, dict) else {"caption" if isinstance(value, str) else "json": value}
    if "caption_file" in entry and options.caption_column is None and options.caption_ext != ".json":
        return describe(row, "caption", "")  # nothing to choose, so nothing is ambiguous
    return describe(row, options.caption_column, tree.url(entry["json_file"]), guess=False)


def _add_class(item: Item, tree: Tree, path: str, options: SourceOptions) -> None:
    """Read a `.cls` file. Its number is also the `label`, as that of a folder is, unless the metadata has one."""
    try:
        data = _read_sidecar(tree, path, limits.CAPTION_BYTES, "its .cls file")
        text = tidy(decode_text(data, "its .cls file", options.text_encoding))
        if not _CLASS_NUMBER.fullmatch(text):
            raise BadInputError("its .cls file does not hold one whole number")
    except BadInputError as error:
        item.warning = f"a class was left out: {error}"
    else:
        item.metadata = {"label": int(text), "cls": int(text)} | item.metadata


def _read_sidecar(tree: Tree, path: str, limit: int, what: str) -> bytes:
    try:
        data = tree.read(path, limit)
    except BadInputError as error:
        raise BadInputError(f"{what}: {error}") from error
    if data.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{what}: {not_an_image(data)}")
    return data


def _add_files(item: Item, tree: Tree, entry: Entry) -> None:
    if entry.keys().isdisjoint(("mask_file", "pair_file", "reference_files", "fps")):
        item.image = tree.media(entry["path"])
        return
    paths = {"image": entry["path"]} | {role: entry[key] for role, key in CONDITIONING_FILES.items() if key in entry}
    references = entry.get("reference_files", [])
    words = dict.fromkeys(references, "reference") | {
        path: CONDITIONING_WORDS.get(role) for role, path in paths.items()
    }
    files = {}
    for path in sorted(words, key=tree.position):
        if "fps" in entry and is_frames_folder(tree, path):
            files[path] = frames_video(tree, path, entry["fps"])
        elif path == entry["path"] or tree.is_file(path):
            files[path] = tree.media(path)
        else:
            raise BadInputError(f"its {words[path]} {printable(path)} is missing")
    for role, path in paths.items():
        setattr(item, role, files[path])
    if "reference_files" in entry:
        item.references = [files[path] for path in references]
