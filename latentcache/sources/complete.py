"""Completes the items of any source with what options add: default captions, splits, masks, pairs and references."""

import dataclasses
import json
import logging
import math
import os
import posixpath
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from functools import cache, partial
from numbers import Real
from typing import Any, cast

from latentcache.errors import BadInputError, MissingError, UsageError
from latentcache.phrases import counted
from latentcache.redaction import without_secrets
from latentcache.sources.base import Item, Source, Unit
from latentcache.sources.captions import Caption, alternatives, edited, has_wildcard, one_of, with_wildcards
from latentcache.sources.entries import CONDITIONING_FILES, CONDITIONING_WORDS, in_order, joined
from latentcache.sources.folder import FolderSource, TreeSource
from latentcache.sources.masks import ONETRAINER_SUFFIXES, ConditioningFolder
from latentcache.sources.matching import endings, index_endings, normal_stem
from latentcache.sources.names import normal, printable
from latentcache.sources.options import SourceOptions
from latentcache.sources.references import ReferenceFolder
from latentcache.sources.sidecars import json_excess
from latentcache.sources.subsets import held_out_by_column
from latentcache.sources.tables.columns import Row, plain
from latentcache.sources.trainers.source import DatasetFileSource, NamedSubset
from latentcache.sources.trees import PackedMap
from latentcache.storage.inputs import File

logger = logging.getLogger(__name__)

_UNPACK_REMEDY = "a table outside an archive gives only captions and metadata, so unpack the archives"
_WILDCARDS = "captions with {a|b} were read as kohya's wildcards, one choice at a time; {{a|b}} keeps the braces"
_FEWER_REFERENCES = "a sample that the last of --references lack was stored with its other references"
_TEXT_KEYS = frozenset(
    ["caption_file", "spare_caption", "doubt", "json_file", "cls_file", "caption", "metadata", "tables", "listed_only"]
)

_strict_json = json.JSONEncoder(allow_nan=False).encode
_FILE_REMEDY = "Give an image file's bytes or its pathlib.Path; save an array or a PIL image to an io.BytesIO first"


class CompletedSource(Source):
    """A source as the pipeline sees it: under its label, and with the options that mean the same for every layout."""

    def __init__(
        self, source: Source, label: str, options: SourceOptions, labels: Sequence[str] = (), held_out: bool = False
    ) -> None:
        """Wrap a source. With `held_out`, the whole of it is a validation or test split.

        `labels` are all that it has had, today's first. Any of them may name its folder of masks or pairs.
        """
        self.label, self._source, self._options, self._held_out = label, source, options, held_out
        self._labels = tuple(labels) or (label,)
        # Whether the user's own code reads it.
        self.is_custom = not type(source).__module__.startswith(f"{__package__}.")
        self._names = {} if self.is_custom else options.conditioning_names
        folders = options.conditioning if self.is_custom else options.conditioning_folders
        self._folders = {role: ConditioningFolder(folder, role, options) for role, folder in folders.items()}
        self._reference_names = [] if self.is_custom else options.reference_names
        locations = [location for location in options.references or () if location not in self._reference_names]
        self._reference_folders = {location: ReferenceFolder(location, options) for location in locations}

    def units(self) -> Iterator[Unit]:
        units = self._checking_names(self._units()) if self._names else self._units()
        if self._held_out:  # the same files give other items
            units = (unit._replace(stamp=unit.stamp and f"{unit.stamp}|held out") for unit in units)
        if self._reference_names:
            units = self._checking_reference_names(units)
        if self._reference_folders:
            units = self._with_references(units)
        return self._with_conditioning(units) if self._folders else units

    def _units(self) -> Iterator[Unit]:
        units = self._source.units()
        return (_checked_unit(unit, self._source) for unit in units) if self.is_custom else iter(units)

    def _checking_names(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """Stop after the last unit if a name in --masks or --pairs fitted none: it is likely a mistyped folder."""
        unused = dict(self._names)
        for unit in units:
            if unused:
                unused = {role: name for role, name in unused.items() if not _may_have(unit, role)}
            yield unit
        for role, name in unused.items():
            raise MissingError(
                f"--{role}s {name} is no folder, no column of a metadata file, and no suffix as in a-{name}.png, "
                f"so there is no {CONDITIONING_WORDS[role]}. Check its spelling, or give the folder's full path."
            )

    def _with_conditioning(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """Add the fingerprints of each unit's mask and pair to its own, and warn of images that have none."""
        for folder in self._folders.values():
            folder.refresh()
        of_all_files = cache(lambda: [folder.fingerprint() for folder in self._folders.values()])
        input_endings = cache(lambda: index_endings(self._input_names()))
        lacking: dict[str, list[str]] = {}
        for unit in units:
            if self.is_custom or "container" in unit.detail:  # there is no telling which files it needs
                fingerprints = of_all_files()
            else:
                fingerprints = []
                for role, folder in self._folders.items():
                    paths = folder.find(self._labels, unit.name)
                    if not (paths or "problem" in unit.detail or _may_have(unit, role)):
                        if ending := folder.find_ending(unit.name, input_endings):
                            unit = unit._replace(detail=unit.detail | {f"{role}_as": ending})
                            paths = folder.find((), ending)
                        elif "only_if_animated" not in unit.detail:
                            lacking.setdefault(role, []).append(unit.name)
                    fingerprints.append(folder.fingerprint(paths))
            is_known = unit.stamp is not None and None not in fingerprints
            yield unit._replace(stamp=f"{unit.stamp}|{fingerprints}" if is_known else None)
        for role, names in lacking.items():
            what, tried = self._folders[role].what, self._folders[role].tried(names[0])
            logger.warning("No %s for %s. For %s, it tried %s.", what, counted(len(names), "image"), names[0], tried)

    def _checking_reference_names(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """Stop after the last unit if a name in --references fitted none."""
        names, used = self._reference_names, 0
        for unit in units:
            is_unknown = "container" in unit.detail or "own_references" in unit.detail
            used = max(used, len(names) if is_unknown else unit.detail.get("named_references", 0))
            yield unit
        if used < len(names):
            raise MissingError(
                f"--references {names[used]} is no folder, no column of a metadata file, and no suffix as in "
                f"a-{names[used]}.png. Check its spelling, or give the folder's full path."
            )

    def _with_references(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """Note each loose target's references in its unit, and add their fingerprints to its own."""
        folders = list(self._reference_folders.values())
        for folder in folders:
            folder.refresh()
        of_all_files = cache(lambda: [folder.fingerprint() for folder in folders])
        input_endings = cache(lambda: index_endings(self._input_names()))
        input_stems = cache(lambda: PackedMap((normal_stem(name), "") for name in self._input_names()))

        def is_input(folder: str, stem: str) -> bool:
            return bool(input_stems().get(folder + stem))

        def find(folder: ReferenceFolder, name: str) -> list[str]:
            for ending in endings(name):  # `a.png` serves `images/a.jpg`, unless another image's path ends alike
                above = normal(name.removesuffix(ending))
                labels = () if above else self._labels
                paths = folder.find(labels, ending, partial(is_input, above))
                if paths:
                    return [] if above and len(input_endings().get(normal_stem(ending))) > 1 else paths
            return []

        for unit in units:
            fingerprints: list[str | None] = []
            if self.is_custom or "container" in unit.detail:  # there is no telling which files it needs
                fingerprints = of_all_files()
            elif "problem" not in unit.detail:
                try:
                    found = [find(folder, unit.name) for folder in folders]
                    fingerprints = [folder.fingerprint(paths) for folder, paths in zip(folders, found, strict=True)]
                    unit = unit._replace(detail=unit.detail | {"references_in": found})
                except BadInputError as error:
                    unit = unit._replace(detail=unit.detail | {"problem": str(error)})
            is_known = unit.stamp is not None and None not in fingerprints
            yield unit._replace(stamp=f"{unit.stamp}|{fingerprints}" if is_known else None)

    def _input_names(self) -> Iterator[str]:
        for unit in self._units():
            if "passed_over" not in unit.detail and "only_if_animated" not in unit.detail:
                yield unit.name

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        if self.is_custom and isinstance(names, set):
            names = _PublicNames(names)
        for item in self._source.read(unit, names):
            if self.is_custom:
                item = _checked_item(item, self._source, with_metadata=names is None)
                item.name = _public(item.name)
            if item.problem is not None:
                yield item
            elif names is None or item.name in names:
                yield self._complete(item, {} if self.is_custom else unit.detail)

    def named_subset(self, unit: Unit) -> NamedSubset | None:
        """Return the subset of a dataset file that a unit is in."""
        return self._source.subset_of(unit) if isinstance(self._source, DatasetFileSource) else None

    @property
    def is_files(self) -> bool:
        """Whether it is files in a tree, rather than a trainer's dataset file or the user's own code."""
        return isinstance(self._source, TreeSource)

    def archive_of(self, unit: Unit) -> str | None:
        """Return what the names of a unit's items begin with, if it is an archive or a part of one."""
        if not isinstance(self._source, TreeSource) or "container" not in unit.detail:
            return None
        is_source = unit.detail["path"] == self._source.lone_file and unit.detail["container"] in ("tar", "zip")
        return "" if is_source else printable(unit.detail["path"])

    def narrow(self, patterns: list[str] | None, neighbours: Collection[str]) -> None:
        """Take only a part of a folder, for an append."""
        assert isinstance(self._source, FolderSource)
        self._source.narrow(patterns, neighbours)

    def subfolders(self, folder: str) -> list[str]:
        """List the folders in one of its own, where it can do so without regard to their images."""
        return self._source.subfolders(folder) if isinstance(self._source, FolderSource) else []

    def unmatched_rows(self, names: Callable[[], Iterable[str]]) -> Iterable[Item]:
        """Return the skips that show only once its archives are read. `names` gives those of all its items."""
        return self._source.unmatched_rows(names) if isinstance(self._source, TreeSource | DatasetFileSource) else ()

    def sidecar_excess(self, unit: Unit) -> int | None:
        """Return the excess text in the JSON file beside a loose image, without parsing it. None for any other unit."""
        if not isinstance(self._source, TreeSource) or "container" in unit.detail:
            return None
        return json_excess(self._source.tree, unit.detail, read=True)

    def without_image(self, unit: Unit) -> Unit | None:
        """Return a unit that gives the same text and leaves the image unread, if the image is a file of its own."""
        if self.is_custom or "container" in unit.detail or "problem" in unit.detail:
            return None
        return unit._replace(detail=unit.detail | {"text_only": True})

    def without_text(self, unit: Unit) -> Unit:
        """Return a unit that gives the same images, without reading again the text that the scan has read."""
        if self.is_custom:
            return unit
        return Unit(unit.name, unit.stamp, {key: value for key, value in unit.detail.items() if key not in _TEXT_KEYS})

    def _complete(self, item: Item, detail: dict[str, Any]) -> Item:
        changes = self._split_changes(item)
        if not item.caption and self._options.default_caption is not None:
            warning = joined("no caption, so the default caption was used", item.warning)
            changes |= {"caption": self._options.default_caption, "warning": warning}
        try:
            if item.caption and not _is_plain(item.caption):
                changes |= self._caption_changes(item, item.caption)
            for role in self._options.conditioning if "text_only" not in detail else ():
                if getattr(item, role) is None:
                    changes[role] = self._conditioning_file(item, role, detail)
            has_its_own = self.is_custom and item.references is not None
            if self._options.references and not has_its_own and "text_only" not in detail:
                changes["references"], has_all = self._references(item, detail)
                if not has_all:
                    changes["warning"] = joined(changes.get("warning", item.warning), _FEWER_REFERENCES)
        except BadInputError as error:
            changes["problem"] = str(error)
        return dataclasses.replace(item, **changes) if changes else item

    def _references(self, item: Item, detail: dict[str, Any]) -> tuple[list[File], bool]:
        """Return an item's references in the order of --references, and whether each of those gave any."""
        names, folders = self._reference_names, self._reference_folders
        paths = detail.get("references_in") or [folder.find(self._labels, item.name) for folder in folders.values()]
        paths_in = dict(zip(folders, paths, strict=True))
        joined_names = [] if item.references is None else names[: detail.get("named_references")]
        found: list[tuple[str, Sequence[File] | None]] = []
        for location in self._options.references or ():
            if location in folders:
                found.append((posixpath.basename(location), folders[location].files(paths_in[location]) or None))
            elif location == names[0]:  # the source has joined those of all the names
                found.append((location, item.references))
            else:
                found.append((location, [] if location in joined_names else None))
        if any(own is not None for _, own in found):
            return in_order(found), found[-1][1] is not None
        if folders:
            raise BadInputError(next(iter(folders.values())).missing(item.name))
        is_in_table = "tables" in detail and item.metadata.get(names[0])
        raise BadInputError(
            joined(f"it has no reference under the name {names[0]}", _UNPACK_REMEDY if is_in_table else None)
        )

    def _conditioning_file(self, item: Item, role: str, detail: dict[str, Any]) -> File | None:
        """Find the mask or the pair of an item that did not come with one."""
        if role in self._folders:
            return self._folders[role].file(self._labels, detail.get(f"{role}_as", item.name))
        name = self._names[role]
        if name == ONETRAINER_SUFFIXES["mask"]:  # in OneTrainer, an image without one counts in full
            return None
        is_in_table = "tables" in detail and item.metadata.get(name)
        problem = f"it has no {CONDITIONING_WORDS[role]} under the name {name}"
        raise BadInputError(joined(problem, _UNPACK_REMEDY if is_in_table else None))

    def _split_changes(self, item: Item) -> dict[str, Any]:
        """Return what puts an item on its side: held out, or trained on."""
        if not self._options.splits:
            return {"validation": False} if item.validation else {}
        if self._held_out:
            return {"validation": True}
        split = held_out_by_column(item.metadata) if item.metadata and not item.validation else None
        if split and isinstance(self._source, DatasetFileSource) and len(self._source.subsets) > 1:
            split = f"{split}/{item.subset}"  # each keeps its own settings
        return {"validation": True, "subset": split, "repeats": 1} if split else {}

    def _caption_changes(self, item: Item, caption: Caption) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if any("\ufeff" in text for text in alternatives(caption)):  # text was put before a byte-order mark
            caption = changes["caption"] = edited(caption, lambda text: text.replace("\ufeff", ""))
        if isinstance(self._source, TreeSource) and has_wildcard(caption):  # a dataset file has its own rule
            changes = {"caption": with_wildcards(caption), "warning": joined(item.warning, _WILDCARDS)}
        return changes


def _is_plain(caption: Caption) -> bool:
    """Tell at a glance the usual caption, which has neither a byte-order mark nor a wildcard."""
    return isinstance(caption, str) and "\ufeff" not in caption and "|" not in caption


def _may_have(unit: Unit, role: str) -> bool:
    """Tell whether the source itself may give a unit its mask or pair."""
    return "container" in unit.detail or CONDITIONING_FILES[role] in unit.detail or f"own_{role}" in unit.detail


def _checked_unit(unit: object, source: Source) -> Unit:
    """Check a unit from a user's own `Source`. A wrong type is a fault of the program, and so stops the run."""
    if not isinstance(unit, Unit):
        raise UsageError(f"{type(source).__name__}.units() gave {_shown(unit)}. It must give latentcache.Unit objects.")
    try:
        json.dumps(unit)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The unit {unit.name!r} of {type(source).__name__} is not plain JSON ({error}). "
            "Make its name and stamp strings, and its detail of strings, numbers, lists and dicts."
        ) from error
    return unit


def _checked_item(item: object, source: Source, with_metadata: bool) -> Item:
    """Return such a source's item in plain types. Its metadata is looked at only where it will be stored."""
    if not isinstance(item, Item):
        raise UsageError(f"{type(source).__name__}.read() gave {_shown(item)}. It must give latentcache.Item objects.")
    item = dataclasses.replace(item)

    def wrong(field: str, remedy: str) -> UsageError:
        where = f"the item {item.name!r} of {type(source).__name__}"
        return UsageError(f"The {field} of {where} is {_shown(getattr(item, field))}. {remedy}.")

    if not isinstance(item.name, str | int):
        raise wrong("name", "Give a string")
    if isinstance(item.caption, Real) and math.isnan(item.caption):  # a gap in a data frame
        item.caption = None
    if isinstance(item.caption, list | tuple) and all(isinstance(text, str) for text in item.caption):
        try:
            item.caption = one_of(item.caption)
        except BadInputError as error:
            item.caption, item.problem = None, item.problem or str(error)
    elif not _is_text(item.caption):
        raise wrong("caption", "Give a string, or a list of strings")
    for field in ("subset", "problem", "warning"):
        if not _is_text(getattr(item, field)):
            raise wrong(field, "Give a string")
    if not isinstance(item.repeats, Real) or item.repeats % 1:
        raise wrong("repeats", "Give a whole number")
    if getattr(item.validation, "shape", ()):
        raise wrong("validation", "Give True or False")
    item.repeats, item.validation = math.floor(item.repeats), bool(item.validation)
    item.passed_over = item.problem is not None and bool(item.passed_over)
    for field in ("image", "mask", "pair") if item.problem is None else ():
        value = getattr(item, field)
        if isinstance(value, bytearray | memoryview):
            setattr(item, field, bytes(value))
        elif not (isinstance(value, bytes | os.PathLike) or (value is None and field != "image")):
            raise wrong(field, _FILE_REMEDY)
    if item.references is not None and item.problem is None:
        kinds = bytes | bytearray | memoryview | os.PathLike
        if not (isinstance(item.references, list | tuple) and all(isinstance(each, kinds) for each in item.references)):
            raise wrong("references", f"Give a list. {_FILE_REMEDY}")
        item.references = [each if isinstance(each, os.PathLike) else bytes(each) for each in item.references]
    if with_metadata:
        _make_strict(item)
    return item


def _make_strict(item: Item) -> None:
    """Convert metadata that is not strict JSON, like the values of a table."""
    try:
        _strict_json(item.metadata)
    except (TypeError, ValueError, RecursionError):
        try:
            item.metadata = cast(Row, plain(item.metadata))
        except BadInputError as error:
            item.metadata, item.problem = {}, item.problem or str(error)


def _is_text(value: object) -> bool:
    """Accept a string, and anything that plainly stands for none."""
    return isinstance(value, str | None) or not (hasattr(value, "shape") or value)


def _shown(value: object) -> str:
    return repr(value) if value is None or isinstance(value, Real) else f"an object of type {type(value).__name__}"


class _PublicNames(frozenset[str]):
    """Names, as a custom source knows them: it may call an item by a signed address."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(_public(name))


def _public(name: Any) -> Any:
    return without_secrets(name) if isinstance(name, str) else name
