"""Donors: every complete shard of the right recipe, listed or not, in this cache or another."""

import logging
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from latentcache.cache import Shard, index, layout
from latentcache.cache.reindex import Recovered, recover
from latentcache.cache.shard import read_spans, split_members
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import ID, NO_ID, IdLookup
from latentcache.phrases import counted
from latentcache.storage import Storage

log = logging.getLogger(__name__)

Members = tuple[bytes, bytes, bytes]  # tensors, JSON, caption


@dataclass
class Donor:
    storage: Storage
    shard: Shard
    rows: np.ndarray  # a damaged row has no ids
    own: bool  # it lies in the cache that is being written
    whole: bool  # as far as is known


@dataclass
class Parts:
    """Where some tensors lie. It is small enough to travel in a task."""

    shards: dict[int, tuple[Storage, Shard]]
    donors: np.ndarray
    rows: np.ndarray  # positions in the donors
    slots: np.ndarray
    places: np.ndarray

    def fetch(self, chosen: np.ndarray) -> Iterator[tuple[int, Members | None]]:
        """For each chosen part, the members of the sample that holds it, or None if that is damaged."""
        for donor in np.unique(self.donors[chosen]).tolist():
            parts = chosen[self.donors[chosen] == donor]
            _, first, inverse = np.unique(self.rows[parts], return_index=True, return_inverse=True)
            places = self.places[parts[first]]
            spans = read_spans(*self.shards[donor], places)
            found = [span and split_members(place, span) for place, span in zip(places.tolist(), spans, strict=True)]
            yield from zip(parts.tolist(), (found[i] or None for i in inverse.tolist()), strict=True)

    def origin(self, part: int) -> tuple[int, int]:
        return int(self.donors[part]), int(self.rows[part])


class Donors:
    """Finds stored tensors by id. Resuming, updating and `--reuse` all come down to this."""

    def __init__(self, storages: Sequence[Storage], folder: str, recipe: bytes, listed: Container[Shard]) -> None:
        """`listed` are the shards of this recipe in the newest snapshot of the first storage."""
        self._storages, self._folder, self._recipe, self._listed = storages, folder, recipe, listed
        self._unindexed: dict[tuple[int, str], tuple[str, str]] = {}  # the folder and name of each such tar
        self._restorable: list[Recovered] = []
        self.all: list[Donor] = []
        self._seen: set[tuple[int, str]] = set()
        self._lookup: IdLookup | None = None
        self._starts = np.zeros(1, np.int64)

    def refresh(self) -> None:
        """Read the indexes that have appeared since the last call."""
        for position, storage in enumerate(self._storages):
            sizes = {entry.name: entry.size for entry in storage.entries(self._folder)}
            asides = layout.asides(storage)
            new = []
            for match in filter(None, map(layout.SHARD.fullmatch, sorted(sizes))):
                tar, place = match.string, (match["folder"], match["unique"])
                usable = match["kind"] == "tar" and not match["staged"] and layout.aside_file(tar) not in asides
                if usable and (position, tar) not in self._seen:
                    self._unindexed[position, tar] = place
                    if f"{tar.removesuffix('.tar')}.idx" in sizes:
                        self._seen.add((position, tar))
                        new.append((position, *place, sizes[tar]))
            with ThreadPoolExecutor(16 if storage.remote else 1) as pool:
                self.all += filter(None, pool.map(lambda arguments: self._read(*arguments), new))
        self._lookup = None

    def recover(self) -> bool:
        """Read in full the tars whose index is lost or damaged, and say whether any of them can donate."""
        unindexed, self._unindexed, before = self._unindexed, {}, len(self.all)
        if unindexed:
            log.info("Reading %s in full, for want of a sound index.", counted(len(unindexed), "shard"))
        self._seen.update(unindexed)
        with ThreadPoolExecutor(4) as pool:
            recovered = pool.map(lambda key: recover(self._storages[key[0]], *unindexed[key]), unindexed)
            for (position, _), found in zip(unindexed, recovered, strict=True):
                if found is None:
                    continue
                whole = position == 0 and found.shard in self._listed
                if whole:
                    self._restorable.append(found)
                else:  # only its tensors could be checked, so no sample is copied as it stands
                    found.rows["id"] = NO_ID
                self.all.append(Donor(self._storages[position], found.shard, found.rows.copy(), position == 0, whole))
        self._lookup = None
        return len(self.all) > before

    def restore_indexes(self) -> None:
        """Write the indexes of the listed shards that `recover` found whole."""
        while self._restorable:
            self._restorable.pop().write_index(self._storages[0], self._recipe)

    def find(self, tensor_ids: np.ndarray) -> np.ndarray:
        """A handle on each tensor for `parts`, or -1."""
        if not tensor_ids.size:
            return np.zeros(tensor_ids.shape, np.int64)
        if self._lookup is None:
            columns = [donor.rows["tensor_ids"].ravel() for donor in self.all]
            self._starts = np.cumsum([0, *map(len, columns)])
            self._lookup = IdLookup(np.concatenate([np.zeros(0, ID), *columns]))
        return self._lookup.find(tensor_ids)

    def parts(self, handles: np.ndarray) -> Parts:
        donors = np.searchsorted(self._starts, handles, side="right") - 1
        parts = Parts({}, donors, np.zeros_like(donors), np.zeros_like(donors), np.zeros(len(donors), index.PLACE))
        for number in np.unique(donors).tolist():
            donor, here = self.all[number], donors == number
            rows, slots = np.divmod(handles[here] - self._starts[number], donor.shard.tensor_count)
            parts.shards[number] = donor.storage, donor.shard
            parts.rows[here], parts.slots[here] = rows, slots
            parts.places[here] = donor.rows[list(index.PLACE.names or ())][rows]
        return parts

    def reject(self, damaged: list[tuple[int, int]]) -> None:
        """Forget rows that turned out to be damaged, so that they are made again."""
        for number, row in damaged:
            donor = self.all[number]
            if donor.whole:
                log.warning("%s is damaged. Its damaged samples are made again.", donor.storage.url(donor.shard.tar))
            donor.rows["tensor_ids"][row], donor.rows["id"][row], donor.whole = NO_ID, NO_ID, False
        if damaged:
            self._lookup = None

    def _read(self, position: int, folder: str, name: str, size: int) -> Donor | None:
        storage = self._storages[position]
        try:
            shard, recipe = index.read_header(storage, folder, name)
        except (MissingError, DamageError):  # left to `recover`
            return None
        if recipe != self._recipe:
            del self._unindexed[position, shard.tar]
            return None
        rows, sound = index.salvage_rows(storage, shard)
        if indexed := len(rows) == shard.count and bool(sound.all()):
            del self._unindexed[position, shard.tar]
        rows = rows.copy()
        rows["tensor_ids"][~sound], rows["id"][~sound] = NO_ID, NO_ID
        return Donor(storage, shard, rows, position == 0, indexed and size == shard.size)
