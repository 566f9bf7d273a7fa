"""The caches that go into a merge."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentcache.cache import Cache, Snapshot
from latentcache.cache.cache import holds_out, leaks
from latentcache.errors import LatentCacheError, UsageError
from latentcache.sources.open import name_locations
from latentcache.storage import Location, Storage

OneCache = Location | Cache
Caches = OneCache | Sequence[OneCache] | Mapping[str, OneCache]


class JsonEdit(NamedTuple):
    """A change to the JSON of every sample of an input."""

    id: bytes  # differs whenever the change does, since shards are named after it
    apply: Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(eq=False)
class Input:
    label: str
    cache: Cache
    selection: np.ndarray | None = None  # a bit for each sample, in stored order. None selects all
    edit: JsonEdit | None = None

    @property
    def snapshot(self) -> Snapshot:
        return self.cache.snapshot

    @property
    def root(self) -> str:
        return self.cache.storage.root

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of samples before each shard, and then that of all."""
        return np.cumsum(np.r_[0, self.cache.shards["count"]], dtype=np.int64)

    def selected(self, position: int) -> range | np.ndarray:
        """The rows of one shard that go into the merge."""
        start, stop = self.starts[position : position + 2].tolist()
        if self.selection is None:
            return range(stop - start)
        bits = np.unpackbits(self.selection[start // 8 : (stop + 7) // 8], bitorder="little")
        return np.flatnonzero(bits[start % 8 :][: stop - start]).astype(np.uint32)


def open_inputs(caches: Caches, destination: Storage) -> list[Input]:
    """Those of a list are labelled by their folders, and those of a dict by its keys."""
    several = caches.values() if isinstance(caches, Mapping) else caches
    opened = list(map(_open, [several] if isinstance(several, str | os.PathLike | Cache) else _listed(several)))
    if not opened:
        raise UsageError("Give at least one cache to merge, and then the destination.")
    places = [_place(cache.storage) for cache in opened]
    if _place(destination) in places:
        raise UsageError(f"{destination.root} is both an input and the destination. Give a new folder.")
    if twice := next((place for place in places if places.count(place) > 1), None):
        raise UsageError(f"{twice} is given twice. To show its samples more often, give the stream `repeats`.")
    if isinstance(caches, Mapping):
        labels = list(caches)
        if not all(isinstance(label, str) and label and label.isprintable() for label in labels):
            raise UsageError(f"A cache's label is printable text, which one of {labels!r:.200} is not.")
    else:
        labels = [naming.key_label for naming in name_locations([cache.storage.root for cache in opened])]
    return list(map(Input, labels, opened))


def select(inputs: Sequence[Input], where: str) -> None:
    """A field that only the other inputs have is NULL."""
    from latentcache.cache.fields import sql

    if any(each.edit for each in inputs) and sql.Condition(where).uses("label"):
        raise UsageError("This merge numbers some classes anew, so `label` is ambiguous. Filter by `class_name`.")
    for each in inputs:
        beside = [other.cache.fields for other in inputs if other is not each]
        each.selection = sql.select(each.cache.fields, where, beside)
    if not any(np.any(each.selection) for each in inputs):
        raise LatentCacheError(f"No sample meets --where {where!r}. `latentcache query` shows what the fields hold.")


def leave_out_held_out(inputs: Sequence[Input]) -> int:
    """Deselect the training samples whose files any input holds out, and return their number."""
    holders, count = [each.cache for each in inputs if holds_out(each.cache)], 0
    for each in inputs if holders else ():
        leaking, everything = leaks(each.cache, holders), np.packbits(np.ones(len(each.cache), bool), bitorder="little")
        selected = everything if each.selection is None else each.selection
        count += int(np.unpackbits(selected & leaking).sum())
        each.selection = selected & ~leaking
    return count


def _listed(caches: object) -> list[object]:
    try:
        return list(caches)  # type: ignore[call-overload]
    except TypeError:
        return [caches]


def _open(cache: object) -> Cache:
    if isinstance(cache, Cache):
        return cache
    if not isinstance(cache, str | os.PathLike):
        raise UsageError(f"A cache is a path, a URL or what lc.open returns, not {type(cache).__name__}.")
    return Cache(cache)


def _place(storage: Storage) -> str:
    return storage.root if storage.remote else os.path.realpath(storage.root)
