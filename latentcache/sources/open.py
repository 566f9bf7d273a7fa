"""Turns what the user typed into sources, and gives each the label that a cache knows it by."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from latentcache.errors import BadInputError, LatentCacheError, MissingError, UsageError
from latentcache.redaction import without_secrets
from latentcache.sources.base import Source
from latentcache.sources.complete import CompletedSource
from latentcache.sources.folder import FolderSource, TableSource, TreeSource
from latentcache.sources.masks import ONETRAINER_SUFFIXES, NonSamples, is_named_for_conditioning
from latentcache.sources.names import CACHE_MARKER, container_of, is_media, is_table, printable, split_extension
from latentcache.sources.options import SourceOptions
from latentcache.sources.subsets import held_out_sources
from latentcache.sources.tables.metadata import CAPTIONS_TXT, TABLES
from latentcache.sources.tables.parquet import holds_images
from latentcache.sources.tables.rows import FILE_LISTS
from latentcache.sources.trainers.dataset_file import DATASET_FILES, DatasetFile
from latentcache.sources.trainers.source import DatasetFileSource
from latentcache.sources.trees import Tree, expand_braces, is_pattern, matches, open_tree
from latentcache.storage import Location, is_remote, open_storage


@dataclass(frozen=True)
class Naming:
    """What one source is called in a cache.

    Its label depends on the other sources. The one in its samples' keys must not, so the cache remembers it.
    """

    location: str  # or the class of a `Source`
    name: str  # its label among sources that are nothing like it
    key_label: str  # the label that it had when it joined the cache
    labels: tuple[str, ...]  # today's, then the earlier ones


def open_sources(
    locations: Sequence[Location | Source],
    options: SourceOptions | None = None,
    namings: Sequence[Naming] = (),
    beside: Sequence[str] = (),
) -> list[CompletedSource]:
    """Return one source for each path, URL, pattern or `Source`. Its layout is recognised from its files.

    `beside` has the full locations of other sources, which count in telling the splits.
    """
    options = options or SourceOptions()
    full_locations = [full_location(given) for given in locations if not isinstance(given, Source)]
    _refuse_masks_as_sources(full_locations, options)
    held_out = held_out_sources([*full_locations, *beside])
    sources = []
    for given, naming in zip(locations, namings or name_sources(locations), strict=True):
        if isinstance(given, Source):
            sources.append(CompletedSource(given, naming.key_label, options, naming.labels))
        else:
            location = full_location(given)
            source, is_held_out = _open(location, options), location in held_out
            sources.append(CompletedSource(source, naming.key_label, source.options, naming.labels, is_held_out))
    return sources


def open_dataset_files(locations: Sequence[Location | Source], options: SourceOptions) -> list[DatasetFileSource]:
    """Open those of the sources that are a trainer's dataset file."""
    sources = []
    for location in (full_location(given) for given in locations if not isinstance(given, Source)):
        if location.lower().endswith(DATASET_FILES) and _is_file(location):
            folder, _, name = location.rpartition("/")
            file = DatasetFile(open_tree(folder or "/"), name, options)
            if file.is_one():
                sources.append(DatasetFileSource(file, options))
    return sources


def full_location(location: Location) -> str:
    """Return a URL as it is, and a path as a full one with forward slashes."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in os.fspath(location):
        raise UsageError(f"A source is a path, a URL, a pattern or a latentcache.Source, not {location!r}.")
    if is_remote(location):
        return os.fspath(location).rstrip("/")
    return os.path.abspath(os.path.expanduser(os.fspath(location).removeprefix("file://"))).replace(os.sep, "/")


def split_pattern(location: str) -> tuple[str, str]:
    """Return the folder above the first wildcard, and the rest. A folder really called `[set 2]` is no wildcard."""
    parts = location.split("/")
    for index, part in enumerate(parts):
        if is_pattern(part) and not os.path.isdir("/".join(parts[: index + 1])):
            return "/".join(parts[:index]) or "/", "/".join(parts[index:])
    return "/".join(parts[:-1]), parts[-1]


def root_of(location: str) -> str:
    """Return the folder in which a full location's pattern begins, or else the location."""
    return split_pattern(location)[0] if not os.path.lexists(location) and is_pattern(location) else location


def folder_and_patterns(location: str, options: SourceOptions) -> tuple[str, list[str] | None] | None:
    """Return a full location as a folder and what it takes of that, or None if it is a file that lists others."""
    if root_of(location) != location:
        root, pattern = split_pattern(location)
        return root, expand_braces(pattern)
    if not _is_file(location):
        return location, None
    folder, _, name = location.rpartition("/")
    is_input = isinstance(_open_file(open_tree(folder or "/"), name, options), FolderSource)
    return (folder or "/", [name]) if is_input else None


def _refuse_masks_as_sources(locations: list[str], options: SourceOptions) -> None:
    """Stop if a shell's `data/*` has made a source of what `data` as the source would pass over."""
    by_folder = defaultdict[str, list[str]](list)
    for folder, _, name in (location.rpartition("/") for location in locations):
        by_folder[folder or "/"].append(name)
    for folder, names in by_folder.items():
        suspects = [name for name in names if is_named_for_conditioning(name, names)]
        for name in suspects if len(suspects) < len(names) else ():
            tree = open_tree(folder)
            if container_of(name) in ("tar", "zip") or NonSamples(tree, options).folder("", name, tree.listing("")):
                raise UsageError(
                    f"The source {printable(tree.url(name))} seems to hold the masks or control images of those beside "
                    "it. Leave it out, or give their folder as the one source. To train on it, give it another name."
                )


def _open(location: str, options: SourceOptions) -> TreeSource | DatasetFileSource:
    folders = {role: full_location(folder) for role, folder in options.conditioning_folders.items()}
    references = list(map(full_location, options.reference_folders))
    if location in references:
        raise UsageError(
            f"{printable(location)} is both the source and the folder of references.",
            "Move them to a folder of their own, or name them like a-ref.png and pass --references ref.",
        )
    ignored = [*folders.values(), *references]
    if location in ignored:  # then they are beside the images, as in OneTrainer
        labels: dict[str, Any] = {
            f"{role}s": ONETRAINER_SUFFIXES[role] for role, folder in folders.items() if folder == location
        }
        options = replace(options, **labels)
    folder, _, name = location.rpartition("/")
    if not os.path.lexists(location) and is_pattern(location):
        root, pattern = split_pattern(location)
        source = FolderSource(open_tree(root), options, expand_braces(pattern), ignored)
        matches(source.tree, expand_braces(pattern))
        return source
    if _is_file(location):
        return _open_file(open_tree(folder or "/"), name, options)
    tree = open_tree(location)
    if not (tree.listing("") != ([], []) if is_remote(location) else os.path.isdir(location)):
        raise MissingError(f"The source {printable(location)} does not exist.")
    if tree.is_file(CACHE_MARKER):
        raise UsageError(f"{printable(location)} is a cache, not a dataset. The source comes first, then the cache.")
    return FolderSource(tree, options, ignored=ignored)


def _is_file(location: str) -> bool:
    if not is_remote(location):
        return os.path.isfile(location)
    folder, _, name = location.rpartition("/")
    known = is_media(name) or container_of(name) or name.lower().endswith((*TABLES, *DATASET_FILES, *FILE_LISTS))
    return bool(known) and not folder.endswith(":/") and open_storage(folder).exists(name)


def _open_file(tree: Tree, name: str, options: SourceOptions) -> TreeSource | DatasetFileSource:
    extension = split_extension(name)[1]
    if (file := DatasetFile(tree, name, options)).is_one():
        return DatasetFileSource(file, options)
    is_listing = extension in TABLES or name.lower() == CAPTIONS_TXT or name in FILE_LISTS
    if is_listing and (extension != ".parquet" or _lacks_images(tree, name, options)):
        return TableSource(tree, options, tree, name)
    if not is_media(name) and container_of(name) is None:
        raise LatentCacheError(
            f"{printable(tree.url(name))} is not a kind of file that holds a dataset. Give a folder, a tar, a zip, "
            "a parquet or Arrow file, a metadata file or a trainer's dataset file."
        )
    source = FolderSource(tree, options, [name])
    source.lone_file = name
    return source


def _lacks_images(tree: Tree, name: str, options: SourceOptions) -> bool:
    try:
        return not holds_images(tree, name, options)
    except BadInputError:
        return is_table(name)  # reading it will say what is wrong, but a folder's source would pass a table over


def name_sources(locations: Sequence[Location | Source]) -> list[Naming]:
    """Return what these sources are called in a new cache."""
    if not locations:
        raise UsageError("Give at least one source.")
    return name_locations([given if isinstance(given, Source) else full_location(given) for given in locations])


def name_locations(locations: Sequence[str | Source]) -> list[Naming]:
    """Return what the sources or caches at these full locations are called among each other."""
    shown, paths = [], []
    for given in locations:
        if isinstance(given, Source):
            shown.append(type(given).__name__)
            paths.append([given.label or type(given).__name__])
        else:
            shown.append(without_secrets(given).replace(os.sep, "/"))
            paths.append(_parts(shown[-1]))
    return [
        Naming(location, printable(path[-1]), label, (label,))
        for location, path, label in zip(shown, paths, _labels(paths), strict=True)
    ]


def _parts(location: str) -> list[str]:
    if not os.path.lexists(location) and is_pattern(location):
        root, pattern = split_pattern(location)
        *above, last = root.split("/")
        return [*above, f"{last}/{pattern}"]
    return location.split("/")


def _labels(paths: list[list[str]]) -> list[str]:
    """Return the last part of each location, with as many of the parts before it as it takes to tell them apart."""
    if len(paths) == 1:
        return [""]
    depths = [1] * len(paths)
    while True:
        labels = [printable("/".join(path[-depth:])) for path, depth in zip(paths, depths, strict=True)]
        counts = Counter(labels)
        clashes = [index for index, label in enumerate(labels) if counts[label] > 1]
        if not clashes:
            return labels
        if all(depths[index] >= len(paths[index]) for index in clashes):
            raise UsageError(
                f"The source {labels[clashes[0]]} is given twice. Give it once, or set each Source's label."
            )
        for index in clashes:
            depths[index] += 1


# Signs that a source is one that the cache had, from the surest to the weakest.
_SIGNS: tuple[Callable[[Naming, Naming], bool], ...] = (
    lambda old, new: not new.labels[0] and old.location == new.location,  # it is now given alone
    lambda old, new: old.labels[0] == new.labels[0],
    lambda old, new: (old.location, old.name) == (new.location, new.name),
    lambda old, new: "/" in old.location and root_of(old.location) == root_of(new.location),  # by another pattern
    lambda old, new: new.location.endswith(f"/{old.labels[0]}"),  # it has moved; its label tells it from its namesakes
    lambda old, new: old.name == new.name,
    lambda old, new: old.name == new.location,  # a `Source` whose own label was not recorded
)


def carry_over(earlier: Sequence[Naming], fresh: Sequence[Naming]) -> tuple[list[Naming], list[Naming]]:
    """Return this run's sources with what they were called before, and the earlier ones that are not among them."""
    vanished, matched = list(earlier), dict[int, Naming]()
    for sign in _SIGNS:
        for position, new in enumerate(fresh):
            old = next((old for old in vanished if sign(old, new)), None)
            if old and position not in matched:
                matched[position] = old
                vanished.remove(old)
    in_use, in_keys = {new.labels[0] for new in fresh}, {old.key_label for old in matched.values()}
    namings = []
    for position, new in enumerate(fresh):
        old = matched.get(position)
        if old:
            earlier_labels = (label for label in old.labels if label not in in_use)
            namings.append(replace(new, key_label=old.key_label, labels=(*new.labels, *earlier_labels)))
        else:
            label = new.key_label
            while label in in_keys:
                label += "+"
            in_keys.add(label)
            namings.append(replace(new, key_label=label))
    return namings, vanished
