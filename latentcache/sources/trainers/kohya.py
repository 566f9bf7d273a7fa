"""kohya's dataset `.toml`: folders and metadata files as subsets with their repeats."""

import dataclasses
import logging
import os
import posixpath
import tomllib
from collections.abc import Container, Iterator
from typing import NamedTuple, TypedDict

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.sources.base import Item, Source, Unit
from latentcache.sources.discovery.entries import Entry
from latentcache.sources.discovery.folders import TableSource, TreeSource
from latentcache.sources.discovery.walk import Walk
from latentcache.sources.files import open_tree
from latentcache.sources.files.local import UNMOUNTED, LocalTree
from latentcache.sources.files.names import join, printable
from latentcache.sources.files.text import decode_text
from latentcache.sources.files.trees import Tree
from latentcache.sources.options import SourceOptions

logger = logging.getLogger(__name__)

_CAPTION_KEYS = ("class_tokens", "caption_extension", "caption_separator", "caption_prefix", "caption_suffix")
# Settings that would change the training data, and what takes their place.
_NOT_APPLIED = {
    "resolution": "--resolution",
    "bucket_no_upscale": "--no-upscale",
    "flip_aug": "--flip",
    "random_crop": "--crops",
    "color_aug": "nothing",
    "alpha_mask": "--masks alpha",
    "conditioning_data_dir": "--pairs",
    "shuffle_caption": "the stream's options",
    "caption_dropout_rate": "the stream's options",
    "enable_wildcard": "the stream's options",
}


class _Settings(TypedDict, total=False):
    """The keys of a subset that are applied. It may hold any others."""

    image_dir: str
    metadata_file: str
    num_repeats: int
    is_reg: bool
    class_tokens: str
    caption_extension: str
    caption_separator: str
    caption_prefix: str
    caption_suffix: str


class _TomlSubset(NamedTuple):
    name: str
    source: TreeSource
    settings: _Settings


class _TopImages(TreeSource):
    """kohya looks no deeper, and gives a folder's name no meaning here."""

    def entries(self) -> Iterator[Entry]:
        return Walk(self.tree, self.options).images({})


class KohyaSource(Source):
    def __init__(self, home: Tree, name: str, options: SourceOptions) -> None:
        self._home, self._options = home, options
        self._subsets: list[_TomlSubset] = []
        where = printable(home.url(name))
        try:
            subsets = _read_subsets(home.read(name, limits.ROW_BYTES, "it"), options.text_encoding)
            for settings in subsets:
                self._add(settings)
        except BadInputError as error:
            raise LatentCacheError(f"Cannot read {where}: {error}.") from error
        unused = [f"{key} (use {use})" for key, use in _NOT_APPLIED.items() if any(s.get(key) for s in subsets)]
        if unused:
            logger.warning("These settings of %s are not applied: %s.", where, ", ".join(unused))

    def units(self) -> Iterator[Unit]:
        for index, subset in enumerate(self._subsets):
            settings = [subset.settings.get(key) for key in ("num_repeats", "is_reg", *_CAPTION_KEYS)]
            unit = None
            for unit in subset.source.units():
                stamp = unit.stamp and f"{unit.stamp}|{settings!r}"
                yield Unit(join(subset.name, unit.name.lstrip("/")), stamp, {**unit.detail, "index": index})
            if unit is None and os.path.islink(subset.source.tree.root):
                problem = UNMOUNTED.format("to a folder with no images")
                yield Unit(subset.name, None, {"path": subset.name, "problem": problem, "index": index})

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        name, source, settings = self._subsets[unit.detail["index"]]
        for item in source.read(unit):
            item.name, item.subset, item.repeats = unit.name, name, settings.get("num_repeats", 1)
            caption = settings.get("class_tokens") if item.caption is None else item.caption
            prefix, suffix = settings.get("caption_prefix"), settings.get("caption_suffix")
            if prefix or suffix:
                lines = (caption or "").split("\n")
                caption = "\n".join(" ".join(filter(None, (prefix, line, suffix))) for line in lines)
            item.caption = caption
            if settings.get("is_reg"):
                item.metadata = {**item.metadata, "is_reg": True}
            yield item

    def _add(self, settings: _Settings) -> None:
        options = self._options
        if not options.caption_ext and "metadata_file" not in settings and settings.get("caption_extension"):
            try:
                options = dataclasses.replace(options, caption_ext=settings["caption_extension"])
            except LatentCacheError as error:
                raise BadInputError(f"{settings['caption_extension']!r} is not a caption_extension") from error
        source: TreeSource
        if "metadata_file" in settings:
            folder, _, file = self._locate(settings["metadata_file"]).rpartition("/")
            tree = self._folder(settings["image_dir"]) if "image_dir" in settings else open_tree(folder)
            source = TableSource(tree, options, open_tree(folder), file, settings.get("caption_separator", ","))
        else:
            source = _TopImages(self._folder(settings["image_dir"]), options)
        for other in self._subsets:
            if other.source.tree.root == source.tree.root and _same_input(other.settings, settings):
                return  # one folder at several resolutions
        self._subsets.append(_TomlSubset(self._name(source.tree.root), source, settings))

    def _folder(self, path: str) -> Tree:
        tree = open_tree(self._locate(path))
        if not (os.path.isdir(tree.root) if isinstance(tree, LocalTree) else any(tree.listing(""))):
            raise BadInputError(f"{path!r} is not a folder")
        return tree

    def _locate(self, path: str) -> str:
        """kohya starts relative paths at the working folder. The file's own folder is tried first."""
        path = path.replace("\\", "/")
        if not isinstance(self._home, LocalTree):
            if posixpath.isabs(path) or ".." in path.split("/"):
                raise BadInputError(f"{path!r} is not below the file's own folder")
            return self._home.url(posixpath.normpath(path)).removesuffix("/.")
        for candidate in (self._home.url(os.path.expanduser(path)), path) if "\0" not in path else ():
            if os.path.exists(candidate):
                return os.path.abspath(candidate).replace(os.sep, "/")
        raise BadInputError(f"{path!r} does not exist")

    def _name(self, root: str) -> str:
        inside = root.startswith(self._home.root + "/")
        base = printable(root.removeprefix(self._home.root + "/") if inside else posixpath.basename(root))
        taken, name, number = {subset.name for subset in self._subsets}, base, 1
        while name in taken:
            number += 1
            name = f"{base}-{number}"
        return name


def _same_input(first: _Settings, second: _Settings) -> bool:
    return all(first.get(key) == second.get(key) for key in ("metadata_file", *_CAPTION_KEYS))


def _read_subsets(data: bytes, text_encoding: str | None) -> list[_Settings]:
    """Each subset's settings, with those of its dataset and of `[general]` filled in."""
    text, _ = decode_text(data, "it", text_encoding)
    try:
        config = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"it is not valid TOML: {error}") from error
    try:
        general = config.get("general", {})
        subsets = [general | dataset | subset for dataset in config["datasets"] for subset in dataset["subsets"]]
    except (KeyError, TypeError):
        subsets = []
    if not subsets:
        raise BadInputError("it is not a kohya dataset file, which has [[datasets]], each with [[datasets.subsets]]")
    for settings in subsets:
        _check(settings)
    return subsets


def _check(settings: _Settings) -> None:
    if "image_dir" not in settings and "metadata_file" not in settings:
        raise BadInputError("a subset has neither image_dir nor metadata_file")
    for key in ("image_dir", "metadata_file", *_CAPTION_KEYS):
        if not isinstance(settings.get(key, ""), str):
            raise BadInputError(f"{key} must be text in quotes")
    repeats = settings.get("num_repeats", 1)
    if type(repeats) is not int or not 1 <= repeats <= limits.REPEATS:
        raise BadInputError(f"num_repeats must be a whole number from 1 to {limits.REPEATS:,}")
