"""Masks and control images: finds each image's own, and keeps them, like thumbnails, from becoming samples."""

import os
import posixpath
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from xxhash import xxh3_128

from latentcache import limits
from latentcache.errors import BadInputError, MissingError
from latentcache.sources.entries import CONDITIONING_WORDS, THUMBNAIL, Entry
from latentcache.sources.matching import endings, inside_container, normal_stem
from latentcache.sources.names import (
    CACHE_MARKER,
    is_image,
    is_media,
    is_video,
    join,
    normal,
    printable,
    split_extension,
)
from latentcache.sources.options import SourceOptions
from latentcache.sources.sidecars import Sidecars
from latentcache.sources.trees import FolderListing, PackedMap, Tree, open_tree
from latentcache.storage.inputs import File

# What tools put after the image's name. musubi-tuner numbers an image's controls.
_KNOWN_SUFFIXES = {
    "mask": ("-masklabel", "_mask", "-mask", ".mask"),
    "pair": ("-condlabel", "_0", "_00", "_000", "_0000"),
}

CONTROLS_FOLDER = "_controls"  # ai-toolkit's folder, with names such as a.depth.jpg
ONETRAINER_SUFFIXES = {"mask": "masklabel", "pair": "condlabel"}

_SURE_FOLDERS = {
    CONTROLS_FOLDER: "ai-toolkit's _controls are no samples; --pairs with their kind, such as depth, stores them",
    "conditioning_images": "conditioning_images are no samples; --pairs with that folder stores them",
}
_CONDITIONING_FOLDER = re.compile(
    r"(?:(?:images?|data(?:set)?|train)[-_])?(?:masks?|controls?|cond(?:itioning)?|depth|canny|ref(?:erence)?s?)"
    r"(?:[-_]?(?:images?|imgs?|maps?))?(?:[-_]?\d)?",
    re.IGNORECASE,
)
_CONDITIONING_OF = re.compile(rf"(.+?)[-_]{_CONDITIONING_FOLDER.pattern}", re.IGNORECASE)
_SUFFIXED = re.compile(r"(.+)[-_.](mask|depth|canny)", re.IGNORECASE)
_REFERENCE_NUMBER = re.compile(r"[-_]0*\d\d?$")
_THUMBNAIL_SUFFIX = re.compile(r"[-_.](?:thumb(?:nail)?|poster|cover|preview)$", re.IGNORECASE)
_THUMBNAIL_FOLDER = re.compile(r"_?thumb(?:nail)?s", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"images?|imgs?|targets?|dataset", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_]?(?:part[-_]?)?\d+(?:-of-\d+)?$", re.IGNORECASE)
_LEVELS = 2  # of subfolders, in which names are compared
_PREVIEW = re.compile(
    r"""(?:.*/)?samples?/(?:.*/)?(?:
          (?:.*_)?(?:e\d{6}_\d\d | \d{14}_\d{6}_\d\d | \d{6}_\d\d_\d{14})(?:_\d+)*  # kohya and musubi-tuner
        | \d{10,13}_+\d{9}_\d+                                                     # ai-toolkit
        | .*-training-sample-[-\d]+                                                # OneTrainer
    )\.\w+""",
    re.VERBOSE,
)
_LINK = re.compile(r"""(?:\]\(|src=["']?)(?:\S*?/(?:resolve|blob|raw)/[^/]+/|\./)?([^\s"')?>]+)""")


class ConditioningFolder:
    """A folder of masks or paired images, in which each is found by its image's path.

    `role` is "mask" or "pair". A file may have any image's extension, and a video's mask or pair any video's.
    """

    def __init__(self, location: str, role: str, options: SourceOptions) -> None:
        self.tree, self._role, self._options, self.what = (
            open_tree(location),
            role,
            options,
            CONDITIONING_WORDS.get(role, role),
        )
        self._suffixes = _KNOWN_SUFFIXES.get(role, ())
        self._is_wanted = is_media if options.videos and role != "reference" else is_image
        self._lock = threading.Lock()
        self._paths: PackedMap | None = None

    def __reduce__(self) -> tuple[type["ConditioningFolder"], tuple[object, ...]]:
        return ConditioningFolder, (self.tree.root, self._role, self._options)

    def refresh(self) -> None:
        self.tree.refresh()
        self._paths = None
        if self._index():
            return
        if os.path.isfile(self.tree.root):
            raise MissingError(f"{self.tree.root} is a file, and each {self.what} must be in a folder. Unpack it.")
        raise MissingError(f"{self.tree.root} does not exist or holds no images, so there is no {self.what}.")

    def file(self, labels: Sequence[str], name: str) -> File:
        """Return the one file for an image. `labels` are those that the image's source has had."""
        paths = self.find(labels, name)
        if not paths:
            raise BadInputError(self.missing(name))
        if len(paths) > 1:
            raise BadInputError(f"several files could be its {self.what}; keep one")
        try:
            return self.tree.media(paths[0])
        except BadInputError as error:
            raise BadInputError(f"its {self.what}: {error}") from error

    def missing(self, name: str) -> str:
        """Say that an image has none, in the same words for its whole folder, and without a full path."""
        folder = join(posixpath.basename(self.tree.root), posixpath.dirname(inside_container(name)))
        return f"it has no {self.what}: no file of its name is in {printable(folder)}/"

    def tried(self, name: str) -> str:
        return printable(self.tree.url(split_extension(name)[0].lstrip("/")) + ".*")

    def fingerprint(self, paths: Iterable[str] | None = None) -> str | None:
        """Return one fingerprint of some files, or of them all."""
        hasher = xxh3_128()
        for path in self._index().values() if paths is None else paths:
            fingerprint = self.tree.fingerprint(path)
            if fingerprint is None:
                return None
            hasher.update(f"{path!a} {fingerprint}\n".encode())
        return hasher.hexdigest()

    def find(self, labels: Sequence[str], name: str) -> list[str]:
        """Look in a folder named for the source, then at the top, then without the archive that holds the image."""
        labelled = (join(label, name) for label in labels if label)
        for path in map(normal, (*labelled, name, inside_container(name))):
            stem = split_extension(path)[0] if is_media(path) else path
            for key in (path, stem, *(stem + suffix for suffix in self._suffixes)):  # a.jpg.png, then a.png
                if paths := self._index().get(key):
                    exact = [found for found in paths if normal(found) == path]
                    return exact or [found for found in paths if is_video(found) == is_video(name)] or paths
        return []

    def find_ending(self, name: str, input_endings: Callable[[], PackedMap]) -> str | None:
        """Return `a.jpg` for `images/a.jpg` if there is an `a.png`, unless another image's path ends alike.

        `input_endings` gives the `index_endings` of all images. It is called only if needed, since it lists them again.
        """
        for ending in endings(name)[1:]:
            if self.find((), ending):
                return ending if len(input_endings().get(normal_stem(ending))) == 1 else None
        return None

    def _index(self) -> PackedMap:
        with self._lock:
            if self._paths is None:
                self._paths = PackedMap((normal_stem(path), path) for path in self._files("", set()))
            return self._paths

    def _files(self, folder: str, links: set[str]) -> Iterator[str]:
        try:
            files, folders = self.tree.listing(folder)
        except BadInputError:
            return
        yield from (join(folder, name) for name in sorted(files) if self._is_wanted(name))
        if CACHE_MARKER not in files and folder.count("/") < limits.FOLDER_DEPTH:
            for name in sorted(folders):
                if self.tree.enters(join(folder, name), links):
                    yield from self._files(join(folder, name), links)


class NonSamples:
    """Tells the pictures that are not to be trained on: masks, control images, previews and illustrations."""

    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self._tree, self._options = tree, options
        self._illustrated: dict[str, bool] = {}

    def file(self, entry: Entry, sidecars: Sidecars) -> str | None:
        """Return why an image is no sample, or None if it is one."""
        path = entry["path"]
        for role, label in ONETRAINER_SUFFIXES.items() if "label." in path else ():
            if split_extension(path)[0].endswith(f"-{label}"):
                return f"OneTrainer's -{label} files are no samples; --{role}s {label} stores them"
        if self._options.videos and (reason := _thumbnail_reason(entry, sidecars)):
            return reason
        if "caption_file" in entry or "json_file" in entry:
            return None
        suffixed = None if self._options.image_column else _SUFFIXED.fullmatch(_stem(path))
        if suffixed and sidecars.has_image(suffixed[1]):
            kind = suffixed[2].lower()
            flag = "--masks" if kind == "mask" else "--pairs"
            return f"files such as a_{kind}.png beside their images are no samples; {flag} {kind} stores them"
        if "sample" in path and _PREVIEW.fullmatch(path):
            return "a trainer's previews are no samples; to train on them, give their folder as a source"
        if path in self._in_readme and self._only_illustrations(path.rpartition("/")[0]):
            return f"{printable(path)} is a picture of the README; to train on it, give it a caption file"
        return None

    def folder(self, parent: str, name: str, around: FolderListing) -> str | None:
        """Return why a folder's images are no samples, or None.

        One called `masks` may be a class, unless it repeats the names of the images above it or next door.
        """
        if name in _SURE_FOLDERS:
            return _SURE_FOLDERS[name]
        of_thumbnails = self._options.videos and _THUMBNAIL_FOLDER.fullmatch(name)
        if not (of_thumbnails or _CONDITIONING_FOLDER.fullmatch(name)):
            return None
        with suppress(BadInputError):
            own, originals = list(self._names_in(join(parent, name))), _stems(around.files)
            mirrored = self._tree.listing(join(parent, name)).folders
            for neighbour in around.folders:
                if neighbour != name and (of_thumbnails or IMAGE_FOLDER.fullmatch(neighbour) or neighbour in mirrored):
                    originals |= _stems(self._names_in(join(parent, neighbour)))
            stems = {suffixed[1] if (suffixed := _SUFFIXED.fullmatch(stem)) else stem for stem in _stems(own)}
            stems = {stem if stem in originals else _REFERENCE_NUMBER.sub("", stem) for stem in stems}
            captions = (".txt", ".caption", self._options.caption_ext or ".txt")
            # A few may have outlived their images.
            if 2 * len(stems & originals) > len(stems) and not any(file.endswith(captions) for file in own):
                if of_thumbnails:
                    return f"the folder {name} holds thumbnails of the files around it; to train on them, rename it"
                return (
                    f"the folder {name} repeats the images' names, so it is not trained on; "
                    "give it to --masks, --pairs or --references, or rename it to train on it"
                )
        return None

    def _names_in(self, folder: str, levels: int = _LEVELS) -> Iterator[str]:
        files, folders = self._tree.listing(folder)
        yield from files
        for name in folders if levels else ():
            yield from self._names_in(join(folder, name), levels - 1)

    @cached_property
    def _in_readme(self) -> set[str]:
        try:
            card = self._tree.read("README.md", limits.ROW_BYTES) if self._tree.is_file("README.md") else b""
        except BadInputError:
            return set()
        return set(map(unquote, _LINK.findall(card.decode(errors="replace"))))

    def _only_illustrations(self, folder: str) -> bool:
        """Tell whether the README shows all of a folder's uncaptioned images, and not just a few real samples."""
        if folder not in self._illustrated:
            files = self._tree.listing(folder).files
            described = {split_extension(name)[0] for name in files if not is_media(name)}
            bare = (name for name in files if is_image(name) and split_extension(name)[0] not in described)
            self._illustrated[folder] = all(join(folder, name) in self._in_readme for name in bare)
        return self._illustrated[folder]


def is_named_for_conditioning(archive: str, beside: Collection[str] = ()) -> bool:
    """Tell `masks.zip`, and `cats_masks.zip` beside `cats.zip`. Listing opens no archive, so only names can tell."""
    stem = _SHARD_NUMBER.sub("", archive.partition(".")[0])
    if _CONDITIONING_FOLDER.fullmatch(stem):
        return True
    if (match := _CONDITIONING_OF.fullmatch(stem)) is None:
        return False
    images = re.compile(rf"{re.escape(match[1])}(?:[-_](?:{IMAGE_FOLDER.pattern}))?", re.IGNORECASE)
    return any(images.fullmatch(_SHARD_NUMBER.sub("", name.partition(".")[0])) for name in beside)


def _thumbnail_reason(entry: Entry, sidecars: Sidecars) -> str | None:
    """Tell `a.jpg`, `a.mp4.jpg` or `a-thumb.jpg` beside `a.mp4`, unless it has a caption that is not the video's."""
    path, stem = entry["path"], _stem(entry["path"])
    if not is_image(path) or entry.get("caption_file", "").startswith(f"{path}."):
        return None
    if sidecars.has_video(stem):
        return THUMBNAIL
    if "caption_file" not in entry and sidecars.has_video(_THUMBNAIL_SUFFIX.sub("", stem)):
        return "a picture such as a-thumb.jpg beside a.mp4 is its thumbnail; to train on it, give it another name"
    return None


def _stem(path: str) -> str:
    return split_extension(path.rpartition("/")[2])[0]


def _stems(names: Iterable[str]) -> set[str]:
    return {_stem(name) for name in names if is_media(name)}
