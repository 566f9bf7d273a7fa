"""`--labels folders`: an image's class is its top folder, and the classes are numbered in the order of their names."""

import logging
import re
from array import array
from collections.abc import Collection

import numpy as np

from latentcache.errors import LatentCacheError
from latentcache.phrases import counted
from latentcache.pipeline.scan.catalogue import Catalogue, ItemText
from latentcache.sources.files.names import container_of, split_of
from latentcache.sources.partners import subfolders

log = logging.getLogger(__name__)

Folders = tuple[str, ...]
_TABLE_ROW = re.compile(r"(?:(?<=\.parquet)|(?<=\.arrow))/\d+$", re.IGNORECASE)  # in an embedded image's path


def classify(catalogue: Catalogue) -> None:
    """Give the catalogue its classes, and each row the number of its own."""
    places, place_of_row = _places(catalogue)
    names: list[str | None] = [None] * len(places)
    trained, held_out = set[str](), set[str]()
    for number, paths in _by_source(places).items():
        source = catalogue.sources[number]
        top = 0 if subfolders(source, "") else _wrapper_depth([path for path in paths.values() if path])
        has_splits = _has_splits([path[top:] for path in paths.values()])
        depth, parents = top + has_splits, set[Folders]()
        for at, path in paths.items():
            if len(path) > depth:
                names[at] = path[depth]
                if has_splits and split_of(path[top]) != "train":
                    held_out.add(path[depth])
                else:
                    trained.add(path[depth])
                    parents.add(path[:depth])
        if not parents:
            raise LatentCacheError(
                f"--labels folders found no class folders in {catalogue.labels[number][0] or 'the source'}. "
                "Give the folder above them as the source, or do without: --unset labels."
            )
        for parent in parents:  # a folder without images is a class too
            trained.update(subfolders(source, "/".join(parent)))
    # A class that only a held-out split has comes last, so that it cannot move those that are trained on.
    catalogue.classes = sorted(trained) + sorted(held_out - trained)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(catalogue.classes)}
    catalogue.row_classes = np.array([numbers.get(name, -1) for name in names], np.int32)[place_of_row]
    if len(numbers) == 1:
        log.warning("--labels folders found one class, %r. If it holds the others, give it as the source.", *numbers)


def warn_of_renumbering(earlier: object, classes: list[str]) -> None:
    """`earlier` is the list that the cache had, if any."""
    numbers = {name: number for number, name in enumerate(classes)}
    before = enumerate(map(str, earlier if isinstance(earlier, list) else []))
    moved = [(name, old) for old, name in before if numbers.get(name, old) != old]
    if moved:
        name, old = moved[0]
        log.warning(
            f"The class folders have changed, which renumbers {counted(len(moved), 'label')}: {name!r} was {old} and "
            f"is now {numbers[name]}. A model that was trained on the old numbers needs the earlier snapshot."
        )


def _places(catalogue: Catalogue) -> tuple[list[tuple[int, Folders]], np.ndarray]:
    """The distinct sources and folders that hold an image, and each row's."""
    places, place_of_row = dict[tuple[int, str], int](), array("q")
    for positions in catalogue.stretches():
        sources = catalogue.unit_list.sources(catalogue.units[positions]).tolist()
        for source, record in zip(sources, catalogue.records(positions), strict=True):
            folder = _TABLE_ROW.sub("", str(ItemText.name_in(record)).rpartition("/")[0])
            place_of_row.append(places.setdefault((source, folder), len(places)))
    return [(source, _unpacked(folder)) for source, folder in places], np.frombuffer(place_of_row, np.int64)


def _unpacked(folder: str) -> Folders:
    """An archive counts as unpacked where it lies."""
    return tuple(part for part in folder.split("/") if part and not container_of(part))


def _by_source(places: list[tuple[int, Folders]]) -> dict[int, dict[int, Folders]]:
    paths: dict[int, dict[int, Folders]] = {}
    for at, (source, path) in enumerate(places):
        paths.setdefault(source, {})[at] = path
    return paths


def _wrapper_depth(paths: Collection[Folders]) -> int:
    """How many folders of an archive only wrap the dataset. Unlike those on a disk, they cannot be the source."""
    depth = 0
    while all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return depth


def _has_splits(paths: Collection[Folders]) -> bool:
    """Whether the top folders are splits such as train and val, with the classes below them."""
    is_deep = any(len(path) > 1 and split_of(path[0]) == "train" for path in paths)
    return is_deep and all(split_of(path[0]) for path in paths if path)
