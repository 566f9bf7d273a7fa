"""A trainer's dataset file as a source: reads each of its subsets as that trainer would."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from typing import NamedTuple

from latentcache import limits
from latentcache.errors import BadInputError, LatentCacheError
from latentcache.hashing import digest
from latentcache.redaction import public_name
from latentcache.sources.base import Item, Source, Unit
from latentcache.sources.captions import alternatives, by_line, edited, has_wildcard, with_wildcards
from latentcache.sources.entries import Entry, blank_item, joined, passed_over
from latentcache.sources.folder import TableSource, TreeSource
from latentcache.sources.masks import ONETRAINER_SUFFIXES, ConditioningFolder
from latentcache.sources.names import is_image, is_media, is_video, join, normal, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.references import ReferenceFolder
from latentcache.sources.trainers.dataset_file import DatasetFile
from latentcache.sources.trainers.description import CaptionRule, DescribedSubset
from latentcache.sources.trees import UNMOUNTED, Tree
from latentcache.sources.walk import Walk

_LEVELS = 3  # of subfolders, in which videos are looked for
_UNCAPTIONED = "it has no caption, and its trainer leaves such images out; --default-caption takes them"
_OTHER_EXTENSION = "without a caption_extension kohya reads .caption files; an image without one took its .txt"
_MORE_LINES = "only a caption's first line was taken, as in kohya; enable_wildcard shows each in turn"
_LITERAL_BRACES = "{a|b} in a caption was left as it is, as in kohya; enable_wildcard shows one choice at a time"


class NamedSubset(NamedTuple):
    name: str
    source: "SubsetSource"
    mentions: list[DescribedSubset]  # one folder may be named again, for another resolution or length
    key: str  # tells it from the subsets of other files


class DatasetFileSource(Source):
    """A trainer's dataset file as a source: its subsets under their names."""

    def __init__(self, file: DatasetFile, options: SourceOptions) -> None:
        self.file, self.options = file, options
        self.subsets: list[NamedSubset] = []
        self.refused: dict[str, str] = {}  # by key: why it cannot be applied, or what to do instead
        try:
            described = file.subsets()
            self._turned_off = [str(each.folder or each.table) for each in described if not each.repeats]
            described = self._with_pairs([each for each in described if each.repeats])
            for each in described:
                self._add(each)
            if self._take_labels():
                self.subsets.clear()
                for each in described:
                    self._add(each)
        except BadInputError as error:
            raise LatentCacheError(f"Cannot read {file.where}: {error}.") from error

    def units(self) -> Iterator[Unit]:
        for index, (name, source, mentions, _) in enumerate(self.subsets):
            each, inputs = source.described, [mention.inputs for mention in mentions]
            rules = digest(repr([each.repeats, each.validation, each.is_reg, each.captions, inputs]).encode()).hex()
            for unit in source.units():
                detail = {**unit.detail, "index": index}
                yield Unit(join(name, unit.name), unit.stamp and f"{unit.stamp}|{rules}", detail)
        for number, path in enumerate(self._turned_off):
            reason = f"the subset {printable(path)} is turned off, or has 0 repeats"
            yield Unit(f"#{number}", "off", passed_over(f"#{number}", reason))

    def subset_of(self, unit: Unit) -> NamedSubset | None:
        return self.subsets[unit.detail["index"]] if "index" in unit.detail else None

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        if "index" not in unit.detail:
            yield blank_item(unit.detail, unit.name)
            return
        name, source, *_ = self.subsets[unit.detail["index"]]
        for item in source.read(
            unit._replace(name=unit.detail["path"]), None if names is None else _Below(name, names)
        ):
            item.name, item.subset = join(name, item.name), name
            yield item

    def unmatched_rows(self, names: Callable[[], Iterable[str]]) -> Iterator[Item]:
        def below(subset: str) -> Iterator[str]:
            return (name.removeprefix(f"{subset}/") for name in names() if name.startswith(f"{subset}/"))

        for name, source, *_ in self.subsets:
            for item in source.unmatched_rows(partial(below, name)):
                yield dataclasses.replace(item, name=join(name, item.name), subset=name)

    def _with_pairs(self, described: list[DescribedSubset]) -> list[DescribedSubset]:
        """Take all controls for pairs if any are videos, as a cache has a pair for each sample or for none."""
        described = [dataclasses.replace(each, control_column=self._control_column(each)) for each in described]
        if "pair" in self.options.conditioning or self.options.references:
            return described
        controlled = (each for each in described if each.controls_videos and (each.controls or each.control_column))
        if any(_has_videos(self.file, each) for each in controlled):
            described = list(map(_with_control_as_pair, described))
        keys = [
            each.conditioning["pair"].key if "pair" in each.conditioning else each.pair_column for each in described
        ]
        if any(keys) and not all(keys):
            self.refused[next(filter(None, keys))] = "some subsets have no pairs; give those a cache of their own"
        return described

    def _control_column(self, described: DescribedSubset) -> str | None:
        """Return the first column of control images that any row of a table has, which may be numbered."""
        if described.table is None or described.control_column is None:
            return None
        tree, name = self.file.file(described.table)
        column = re.compile(rb'"(%b(?:_[0-9]+)?)"\s*:' % described.control_column.encode())
        with tree.open(name) as file:
            lines = iter(partial(file.readline, limits.ROW_BYTES), b"")
            found = next(filter(None, (column.findall(line.replace(b"\0", b"")) for line in lines)), None)
        return min(found).decode() if found else None

    def _take_labels(self) -> bool:
        """Take masks from beside the images, as OneTrainer does, if their folder is a subset's. Tell if it was."""
        roots = {PurePath(subset.source.tree.root) for subset in self.subsets}  # Windows spells a path in two ways
        folders = self.options.conditioning_folders
        labels = {f"{role}s": ONETRAINER_SUFFIXES[role] for role, at in folders.items() if PurePath(at) in roots}
        self.options = dataclasses.replace(self.options, **labels)  # type: ignore[arg-type]
        return bool(labels)

    def _add(self, described: DescribedSubset) -> None:
        source = SubsetSource(self.file, described, self.options)
        self.refused |= described.refused
        for key in described.offered if not (source.conditioning or source.references) else ():
            self.refused[key] = f"give {key} to --masks, --pairs or --references"
        for other in self.subsets:
            if other.source.tree.root == source.tree.root and _same_input(other.source.described, described):
                other.mentions.append(described)
                return
        name = self._name(source.tree.root)
        self.subsets.append(NamedSubset(name, source, [described], f"{self.file.where}/{name}"))

    def _name(self, root: str) -> str:
        home = self.file.home.root
        if root.startswith(f"{home}/"):
            base = root.removeprefix(f"{home}/")
        else:  # named as if nothing were shared, which leaves nothing of a home folder itself
            base = posixpath.basename(posixpath.dirname(public_name(f"{root}/_", ""))) or "home"
        base = printable(base)
        taken, name, number = {subset.name for subset in self.subsets}, base, 1
        while name in taken:
            number += 1
            name = f"{base}-{number}"
        return name


@dataclasses.dataclass
class _Below:
    """Names, as a subset knows them."""

    subset: str
    names: Container[str]

    def __contains__(self, name: object) -> bool:
        return join(self.subset, str(name)) in self.names


def _same_input(first: DescribedSubset, second: DescribedSubset) -> bool:
    def reading(each: DescribedSubset) -> tuple[object, ...]:
        rule = dataclasses.replace(each.captions, lines="all", marks=(), preferred=None)
        controls = each.conditioning, each.controls, each.offered
        return each.table, each.stills, each.videos, each.deep, each.validation, rule, controls

    return reading(first) == reading(second)


def _with_control_as_pair(described: DescribedSubset) -> DescribedSubset:
    described = dataclasses.replace(described, pair_column=described.control_column, control_column=None)
    if not described.controls:
        return described
    conditioning = {**described.conditioning, "pair": described.controls[0]}
    return dataclasses.replace(described, conditioning=conditioning, controls=())


def _control_folders(described: DescribedSubset, options: SourceOptions) -> list[str]:
    """Return the folders of a subset's references. An option chooses among the file's own, or else overrules them."""
    if not options.references:
        return [] if options.pairs else [path for _, path in described.controls]
    own = [*described.controls, *described.offered.items()]
    return [path for name in options.reference_names for key, path in own if key == name]


def _has_videos(file: DatasetFile, described: DescribedSubset) -> bool:
    """Tell whether a subset has videos, going by its folder unless it can have nothing else."""
    if not (described.videos and described.stills):
        return described.videos
    if described.table is not None:
        return False
    tree, folders = file.folder(described.folder or ""), [""]
    for folder in folders:
        with suppress(BadInputError):  # the walk says so
            listing = tree.listing(folder)
            if any(map(is_video, listing.files)):
                return True
            is_entered = described.deep and folder.count("/") < _LEVELS
            folders += (join(folder, name) for name in listing.folders if is_entered)
    return False


class SubsetSource(Source):
    """One subset of a dataset file. Its items' names begin at its own folder."""

    def __init__(self, file: DatasetFile, described: DescribedSubset, options: SourceOptions) -> None:
        self.described, extension = described, described.captions.extension
        if (table := described.captions.sole_table) and file.folder(described.folder or "").is_file(table):
            extension = f".{table}"  # which no image's file has
        if extension and not options.caption_ext:
            try:
                options = dataclasses.replace(options, caption_ext=extension)
            except LatentCacheError as error:
                raise BadInputError(f"{extension!r} is not a caption_extension") from error
        self.conditioning = {
            role: ConditioningFolder(at, role, options)
            for role, at in self._conditioning_locations(file, options).items()
        }
        self.references = [ReferenceFolder(file.locate(at), options) for at in _control_folders(described, options)]
        if described.control_column and not (options.pairs or options.references):
            options = dataclasses.replace(options, references=(described.control_column.rstrip("_0123456789"),))
        self._file = file
        self._own_roles = described.conditioning.keys() - options.conditioning.keys()
        if described.pair_column and options.pairs is None:
            options = dataclasses.replace(options, pairs=described.pair_column)
        self._source: TreeSource
        if described.table is None:
            self._source = _SubsetFolder(file.folder(described.folder or ""), options, described)
        else:
            home, name = file.file(described.table)
            tree = home if described.folder is None else file.folder(described.folder)
            self._source = TableSource(tree, options, home, name, described.captions.tag_separator, allow_gaps=True)
        self.tree, self._rule = self._source.tree, described.captions
        if self._rule.required:  # so that the default caption gets its prefix too
            self._rule = dataclasses.replace(self._rule, fallback=options.default_caption)

    def _conditioning_locations(self, file: DatasetFile, options: SourceOptions) -> dict[str, str]:
        """Return the folders of masks and pairs. An option chooses among the file's own, or else overrules them."""
        described = self.described
        folders = {role: file.locate(setting.value) for role, setting in described.conditioning.items()}
        if options.masks == "alpha":
            folders.pop("mask", None)
        for role, given in options.conditioning.items():
            folders.pop(role, None)
            for key, path in (*described.offered.items(), *described.conditioning.values(), *described.controls[:1]):
                if given == key:
                    folders[role] = file.locate(path)
                with suppress(BadInputError):
                    if file.locate(path) in (given, os.path.abspath(given).replace(os.sep, "/")):
                        folders[role] = file.locate(path)
        return folders

    def has_videos(self) -> bool:
        return _has_videos(self._file, self.described)

    def units(self) -> Iterator[Unit]:
        for folder in (*self.conditioning.values(), *self.references):
            folder.refresh()
        unit = None
        for unit in self._source.units():
            detail, fingerprints = dict(unit.detail), [unit.stamp]
            for role, folder in self.conditioning.items():
                paths = None if "container" in detail else folder.find((), self._lookup_name(unit.name))
                fingerprints.append(folder.fingerprint(paths))
                detail |= {f"own_{role}": True} if paths else {}
            for references in self.references:
                paths = None
                with suppress(BadInputError):  # reading it will say so
                    paths = None if "container" in detail else self._find(references, unit.name)
                fingerprints.append(references.fingerprint(paths))
                detail["own_references"] = True
            yield Unit(unit.name, None if None in fingerprints else "|".join(map(str, fingerprints)), detail)
        if unit is None:
            yield Unit("", "empty", self._nothing())

    def _nothing(self) -> Entry:
        if os.path.islink(self.tree.root):
            return {"path": "", "problem": UNMOUNTED.format("to a folder with no images")}
        kind = "images" if self.described.stills else "videos"
        reason = f"the subset {posixpath.basename(self.tree.root)} has no {kind}"
        for folder in sorted(self.tree.listing("").folders):
            with suppress(BadInputError):
                inside = self.tree.listing(folder)
                if inside.folders or any(map(is_media, inside.files)):
                    return passed_over("", f"{reason} at its top, and subfolders such as {folder} are not read")
        return passed_over("", reason)

    def read(self, unit: Unit, names: Container[str] | None = None) -> Iterator[Item]:
        described = self.described
        for item in self._source.read(unit, names):
            item.repeats, item.validation = described.repeats, described.validation
            try:
                _caption(item, self._rule)
            except BadInputError as error:
                item.problem = item.problem or str(error)
            if described.is_reg:
                item.metadata = {**item.metadata, "is_reg": True}
            if item.problem is None and "text_only" not in unit.detail:
                self._add_conditioning(item)
            yield item

    def unmatched_rows(self, names: Callable[[], Iterable[str]]) -> Iterator[Item]:
        return self._source.unmatched_rows(names)

    def _add_conditioning(self, item: Item) -> None:
        name = self._lookup_name(item.name)
        for role, folder in self.conditioning.items():
            if role == "mask" and role in self._own_roles and not folder.find((), name):
                item.warning = joined(item.warning, f"{folder.missing(name)}, so it counts in full")
                continue
            try:
                setattr(item, role, folder.file((), name))
            except BadInputError as error:
                item.problem = str(error)
        try:
            for references in self.references:
                if not ((paths := self._find(references, item.name)) or self.described.lacks_controls):
                    raise BadInputError(references.missing(name))
                item.references = [*(item.references or ()), *references.files(paths)]
        except BadInputError as error:
            item.problem = str(error)

    def _find(self, references: ReferenceFolder, name: str) -> list[str]:
        """Return an image's references. `a_1.png` is not one of `a` if `a_1` is an image beside it."""
        siblings = partial(_stems_in, self.tree, posixpath.dirname(name))
        # The trainers take a numbering with gaps.
        return references.find(
            (), self._lookup_name(name), lambda stem: posixpath.basename(stem) in siblings(), allow_gaps=True
        )

    def _lookup_name(self, name: str) -> str:
        """Return the name under which an image's mask or control is found."""
        return name if self.described.mirrored else posixpath.basename(name)


@lru_cache(maxsize=16)
def _stems_in(tree: Tree, folder: str) -> set[str]:
    with suppress(BadInputError):  # it is an archive
        return {normal(split_extension(name)[0]) for name in tree.listing(folder).files if is_media(name)}
    return set()


class _SubsetFolder(TreeSource):
    def __init__(self, tree: Tree, options: SourceOptions, described: DescribedSubset) -> None:
        super().__init__(tree, options)
        self._described = described

    def entries(self) -> Iterator[Entry]:
        described, rule = self._described, self._described.captions
        # In a subset of images, none is a video's thumbnail.
        options = dataclasses.replace(self.options, videos=self.options.videos and described.videos)
        for entry in Walk(self.tree, options).as_trainers_do(described.deep, described.packed):
            path = entry["path"]
            if (is_image(path) and not described.stills) or (is_video(path) and not described.videos):
                continue
            if rule.preferred and "caption_file" in entry and not self.options.caption_ext:
                self._prefer(entry, rule.preferred)
            described_at_all = not entry.keys().isdisjoint(("caption_file", "caption", "container", "problem"))
            if rule.required and not described_at_all and self.options.default_caption is None:
                entry["problem"] = joined(_UNCAPTIONED, entry.get("hint"))
            yield entry

    def _prefer(self, entry: Entry, extension: str) -> None:
        preferred = split_extension(entry["path"])[0] + extension
        if self.tree.is_file(preferred):
            entry["caption_file"] = preferred
            entry.pop("warning", None)
        elif split_extension(entry["caption_file"])[1] != extension:
            entry["warning"] = joined(entry.get("warning"), _OTHER_EXTENSION)


def _caption(item: Item, rule: CaptionRule) -> None:
    """Set an item's caption to what its trainer would show."""
    caption = rule.fallback if item.caption is None or (rule.fills_blanks and not item.caption) else item.caption
    if rule.from_file_name:
        caption, item.warning = split_extension(posixpath.basename(item.name))[0].replace("_", rule.underscores), None
    elif rule.fixed is not None:
        caption, item.warning = rule.fixed, None
    if caption and rule.lines == "first":
        if any("\n" in text for text in alternatives(caption)):
            item.warning = joined(item.warning, _MORE_LINES)
        if has_wildcard(caption := edited(caption, lambda text: text.partition("\n")[0].strip())):
            item.warning = joined(item.warning, _LITERAL_BRACES)
    elif caption and rule.lines != "all":
        caption = by_line(caption)
    if rule.prefix or rule.suffix:
        bare = " ".join(filter(None, (rule.prefix.strip(), rule.suffix.strip())))
        caption = edited(caption, lambda text: rule.prefix + text + rule.suffix if text else bare)
    if caption and rule.lines == "wildcards":
        caption = with_wildcards(caption)
    if caption and rule.marks:
        caption = edited(caption, lambda text: _with_commas(text, rule.marks))
    if rule.trigger is not None and (caption or (rule.trigger and rule.adds_trigger)):
        caption = edited(caption, partial(_with_trigger, trigger=rule.trigger, is_added=rule.adds_trigger))
    item.caption = caption


def _with_trigger(text: str, trigger: str, is_added: bool) -> str:
    text = text.replace("[trigger]", trigger).replace("[name]", trigger)
    return (f"{trigger} {text}" if is_added and trigger not in text else text).strip()


def _with_commas(text: str, marks: tuple[str, ...]) -> str:
    tags = re.split("|".join(map(re.escape, sorted(marks, key=len, reverse=True))), text)
    return text if len(tags) == 1 else ", ".join(filter(None, (tag.strip(" ,") for tag in tags)))
