"""The tensors that are stored already.

Every complete shard of the right recipe can be reused, listed or not, in this cache or another.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from latentcache.arrays import occurrences, split_by
from latentcache.cache import Cache, Column, Shard, index, layout
from latentcache.cache.reader import Members, read_header, read_members, read_rows, salvage_rows
from latentcache.cache.shard import Recovered, recover
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import ID, NO_ID, IdLookup, first_words, folded
from latentcache.phrases import counted
from latentcache.storage import Storage

log = logging.getLogger(__name__)

NO_SHARD = -1  # of a slot without a value
_HOLDERS = 8  # of one id. A common caption is in every shard
_REMOTE_READERS, _RECOVERING_READERS = 16, 4


@dataclass(eq=False)
class StoredShard:
    storage: Storage
    shard: Shard
    rows: np.ndarray  # a damaged row has no ids
    own: bool  # it is in the cache that is being written
    whole: bool  # as far as is known

    def held_ids(self) -> np.ndarray:
        """Return the rows' tensor ids, with zeros for the slots that only share an earlier row's bytes."""
        ids = self.rows["tensor_ids"]
        return np.where(index.shared_slots(self.rows), NO_ID, ids) if self.shard.folder == layout.TEXT_FOLDER else ids


class _FoundTar(NamedTuple):
    cache: int  # the position of its storage; 0 is the cache that is being written
    folder: str
    name: str


class ReusableShards:
    """Keeps each window of a run to the stored shards that concern it, so that it need not hold all their indexes.

    Those that a run begins with are indexed once, at 12 bytes for each key and tensor.
    """

    def __init__(self, hidden: np.ndarray) -> None:
        """Take the names of the cache's shards that no window is to see."""
        self._hidden = np.sort(folded(hidden))
        self._shown: set[str] = set()
        self._arrived: set[bytes] = set()  # during this window
        self._indexed: set[_FoundTar] = set()
        self._unreadable: set[_FoundTar] = set()
        self._by_folder: dict[str, tuple[list[_FoundTar], np.ndarray, np.ndarray]] = {}

    def hide(self, names: np.ndarray) -> None:
        """Keep more shards out of sight, since a new snapshot lists them."""
        both = np.sort(np.concatenate([self._hidden, folded(names)]))
        self._hidden = np.delete(both, np.flatnonzero(both[1:] == both[:-1]))

    def begin(self, shown: Iterable[Shard]) -> None:
        """Go on to the next window, which sees these shards whatever they hold, and none that the last one wrote."""
        if self._arrived:
            self.hide(np.frombuffer(b"".join(self._arrived), ID))
        self._shown, self._arrived = {shard.name for shard in shown}, set()

    def holding(self, storages: Sequence[Storage], folder: str, ids: np.ndarray) -> set[_FoundTar]:
        """Return a few of the indexed shards for each of these keys and tensor ids."""
        if folder not in self._by_folder:
            self._by_folder[folder] = self._index(storages, folder)
        tars, words, numbers = self._by_folder[folder]
        sought, found = np.unique(first_words(ids[ids != NO_ID])), set[int]()
        starts = np.searchsorted(words, sought)
        for step in range(_HOLDERS if len(words) else 0):
            positions = np.minimum(starts + step, len(words) - 1)
            found.update(np.unique(numbers[positions[words[positions] == sought]]).tolist())
        return {tars[number] for number in found}

    def admits(self, tar: _FoundTar, is_wanted: bool) -> bool:
        """Tell whether this window sees a shard. `is_wanted` says that `holding` has named it."""
        if tar.cache == 0 and tar.name in self._shown:
            return True
        if self._is_hidden(tar):
            return False
        if tar in self._indexed:
            return is_wanted
        if tar.cache == 0 and tar not in self._unreadable:
            self._arrived.add(bytes.fromhex(tar.name))
        return True

    def _is_hidden(self, tar: _FoundTar) -> bool:
        name = folded(np.frombuffer(bytes.fromhex(tar.name), ID))
        return tar.cache == 0 and bool(occurrences(name, self._hidden)[0])

    def _index(self, storages: Sequence[Storage], folder: str) -> tuple[list[_FoundTar], np.ndarray, np.ndarray]:
        """Return a folder's shards, the first halves of all their ids in order, and the shard of each."""

        def read(tar: _FoundTar) -> np.ndarray | None:
            with suppress(MissingError, DamageError):
                shard, _ = read_header(storages[tar.cache], tar.folder, tar.name)
                rows = read_rows(storages[tar.cache], shard)
                return np.unique(np.append(first_words(rows["key"]), first_words(rows["tensor_ids"])))
            return None

        every = (tar for cache, storage in enumerate(storages) for tar, _, _ in _tars_in(storage, cache, folder))
        tars = [tar for tar in every if not self._is_hidden(tar)]
        with ThreadPoolExecutor(_REMOTE_READERS if any(each.remote for each in storages) else 1) as pool:
            found = {tar: words for tar, words in zip(tars, pool.map(read, tars), strict=True) if words is not None}
        self._indexed.update(found)
        self._unreadable.update(tar for tar in tars if tar not in found)
        words = np.concatenate([np.zeros(0, "<u8"), *found.values()])
        numbers = np.repeat(np.arange(len(found), dtype=np.uint32), list(map(len, found.values())))
        order = np.argsort(words, kind="stable")
        return list(found), words[order], numbers[order]


def _tars_in(storage: Storage, cache: int, folder: str) -> Iterator[tuple[_FoundTar, int, bool]]:
    """Yield the tars that are not quarantined, each with its size and whether it has an index."""
    sizes = {entry.name: entry.size for entry in storage.entries(folder)}
    quarantined = layout.quarantine_files(storage)
    for file in sorted(name for name in sizes if name.endswith(".tar")):
        if (match := layout.SHARD.fullmatch(file)) and layout.quarantine_file(file) not in quarantined:
            tar = _FoundTar(cache, match["folder"], match["unique"])
            yield tar, sizes[file], f"{tar.folder}/{tar.name}.idx" in sizes


class StoredTensors:
    """Finds stored tensors by id. Resuming, updating and `--reuse` all come down to this."""

    def __init__(
        self,
        storages: Sequence[Storage],
        folder: str,
        recipe_id: bytes,
        listed: Container[Shard],
        compatible: Mapping[bytes, Callable[[np.ndarray], np.ndarray]] | None = None,
        reusable: ReusableShards | None = None,
    ) -> None:
        """Find a recipe's shards. `listed` are those in the newest snapshot of the first storage.

        `compatible` recipes give some of the same tensors. Each comes with what turns its ids into this recipe's.
        """
        self._storages, self._folder, self.recipe_id, self._listed = storages, folder, recipe_id, listed
        self._compatible, self._reusable = compatible or {}, reusable
        self._wanted: set[_FoundTar] = set()  # of those that `reusable` has indexed
        self.all: list[StoredShard] = []
        self.trusted: set[str] = set()  # the tars that this run has written, or read and found valid
        self._seen: set[_FoundTar] = set()
        self._unindexed: set[_FoundTar] = set()  # those without a valid index, which `recover` may read
        self._restorable: list[Recovered] = []
        # All shards' tensor ids, one after another, and where each shard's begin. They are made when first needed.
        self._lookup: IdLookup | None = None
        self._starts = np.zeros(1, np.int64)

    def want(self, *ids: np.ndarray) -> None:
        """Say which keys and tensors will be asked for. Only a window of a run has to."""
        for each in ids if self._reusable else ():
            self._wanted |= cast(ReusableShards, self._reusable).holding(self._storages, self._folder, each)

    def refresh(self) -> None:
        """Read the indexes that have appeared since the last call."""
        for cache, storage in enumerate(self._storages):
            sizes = self._new_tars(cache)
            with ThreadPoolExecutor(_REMOTE_READERS if storage.remote else 1) as pool:
                self.all += filter(None, pool.map(self._read_index, sizes, sizes.values()))
        self._lookup = None

    def recover(self) -> bool:
        """Read in full the tars whose index is lost or damaged, and tell whether any of them can be reused."""
        tars, self._unindexed = sorted(self._unindexed), set()
        if not tars:
            return False
        log.info("Reading %s in full, as the index is lost or damaged.", counted(len(tars), "shard"))
        self._seen.update(tars)
        with ThreadPoolExecutor(_RECOVERING_READERS) as pool:
            recovered = list(filter(None, pool.map(self._read_in_full, tars)))
        self.all += recovered
        self._lookup = None
        return bool(recovered)

    def restore_indexes(self) -> None:
        """Write the indexes of the listed shards that `recover` found whole."""
        while self._restorable:
            self._restorable.pop().write_index(self._storages[0], self.recipe_id)

    def find(self, tensor_ids: np.ndarray) -> np.ndarray:
        """Return each tensor's position among all that are stored, or -1."""
        if not tensor_ids.size:
            return np.zeros(tensor_ids.shape, np.int64)
        if self._lookup is None:
            held = [each.held_ids().ravel() for each in self.all]
            self._starts = np.cumsum([0, *map(len, held)])
            self._lookup = IdLookup(np.concatenate([np.zeros(0, ID), *held]))
        return self._lookup.find(tensor_ids)

    def lack(self, tensor_ids: np.ndarray) -> np.ndarray:
        """Tell whether each of these tensors is still to be made. A zero id stands for none."""
        lacking = tensor_ids != NO_ID
        lacking[lacking.copy()] = self.find(tensor_ids[lacking]) < 0
        return lacking

    def parts(self, tensor_ids: np.ndarray) -> "Parts":
        """Locate the tensors of a new shard, given by sample and slot. Each id that is not zero must be stored."""
        positions = self.find(tensor_ids).ravel()
        wanted = np.flatnonzero(tensor_ids.ravel() != NO_ID)
        if self._folder == layout.TEXT_FOLDER:  # the shard will hold each once
            wanted = wanted[np.sort(np.unique(positions[wanted], return_index=True)[1])]
        numbers = np.full(len(positions), NO_SHARD)
        numbers[wanted] = np.searchsorted(self._starts, positions[wanted], side="right") - 1
        shards, rows, slots = {}, np.zeros_like(numbers), np.zeros_like(numbers)
        locations = np.zeros(len(numbers), index.LOCATION)
        for number, here in split_by(numbers[wanted], wanted):
            each = self.all[number]
            shards[number] = each.storage, each.shard
            rows[here], slots[here] = np.divmod(positions[here] - self._starts[number], each.shard.tensor_count)
            locations[here] = each.rows[list(index.LOCATION.names or ())][rows[here]]
        return Parts(shards, *(array.reshape(tensor_ids.shape) for array in (numbers, rows, slots, locations)))

    def reject(self, damaged: list["StoredRow"]) -> None:
        """Forget rows that turned out to be damaged, so that they are made again."""
        for number, row in damaged:
            each = self.all[number]
            if each.whole and each.storage.exists(each.shard.tar):  # or `gc` or another writer has removed it
                log.warning("%s is damaged. Its damaged samples are made again.", each.storage.url(each.shard.tar))
            each.rows["tensor_ids"][row], each.rows["id"][row], each.whole = NO_ID, NO_ID, False
            self._lookup = None

    def _new_tars(self, cache: int) -> dict[_FoundTar, int]:
        """Return the size of each unseen tar that has an index. Each counts as unindexed until its index is read."""
        new = {}
        for tar, size, has_index in _tars_in(self._storages[cache], cache, self._folder):
            if tar not in self._seen and (self._reusable is None or self._reusable.admits(tar, tar in self._wanted)):
                self._unindexed.add(tar)
                if has_index:
                    self._seen.add(tar)
                    new[tar] = size
        return new

    def _read_index(self, tar: _FoundTar, size: int) -> StoredShard | None:
        storage = self._storages[tar.cache]
        try:
            shard, recipe_id = read_header(storage, tar.folder, tar.name)
        except (MissingError, DamageError):  # left to `recover`
            return None
        if recipe_id != self.recipe_id and recipe_id not in self._compatible:
            self._unindexed.remove(tar)
            return None
        rows, valid = salvage_rows(storage, shard)
        is_indexed = len(rows) == shard.count and bool(valid.all())
        if is_indexed:
            self._unindexed.remove(tar)
        rows = rows.copy()
        rows["tensor_ids"][~valid], rows["id"][~valid] = NO_ID, NO_ID
        if recipe_id != self.recipe_id:  # its samples hold more, so it is never listed, copied as it stands or retired
            rows["tensor_ids"], rows["id"] = self._compatible[recipe_id](rows["tensor_ids"]), NO_ID
            return StoredShard(storage, shard, rows, own=False, whole=False)
        return StoredShard(storage, shard, rows, own=tar.cache == 0, whole=is_indexed and size == shard.size)

    def _read_in_full(self, tar: _FoundTar) -> StoredShard | None:
        storage, own = self._storages[tar.cache], tar.cache == 0
        found = recover(storage, tar.folder, tar.name)
        if found is None:
            return None
        listed = found.as_listed(self._listed) if own else None
        if listed:
            self._restorable.append(found := listed)
        else:  # only its tensors could be checked, so no sample is copied as it stands
            found.rows["id"] = NO_ID
        return StoredShard(storage, found.shard, found.rows.copy(), own, whole=listed is not None)


class StoredRow(NamedTuple):
    number: int  # of its shard, among all that are stored
    row: int


@dataclass
class Parts:
    """The locations of stored tensors, small enough to travel in a task.

    A part is one slot of one sample that is to be built. The arrays go by sample and slot.
    """

    shards: dict[int, tuple[Storage, Shard]]  # by number
    numbers: np.ndarray
    rows: np.ndarray  # in the shard
    slots: np.ndarray  # in that row
    locations: np.ndarray  # that row of the shard's index

    def fetch(self, start: int, stop: int) -> list[list[Members | None]]:
        """Read, for each part of these samples, the members of its row, or None if that is damaged or absent.

        A row is read once, so parts that share a row get the same object.
        """
        numbers, rows, locations = (array[start:stop].ravel() for array in (self.numbers, self.rows, self.locations))
        found: list[Members | None] = [None] * len(numbers)
        wanted = np.flatnonzero(numbers != NO_SHARD)
        for number, parts in split_by(numbers[wanted], wanted):
            _, first_parts, row_of_part = np.unique(rows[parts], return_index=True, return_inverse=True)
            members = list(read_members(*self.shards[number], locations[parts[first_parts]]))
            for part, row in zip(parts.tolist(), row_of_part.tolist(), strict=True):
                found[part] = members[row]
        slot_count = self.numbers.shape[1]
        return [found[first : first + slot_count] for first in range(0, len(found), slot_count)]

    def origin(self, sample: int, slot: int) -> StoredRow:
        return StoredRow(int(self.numbers[sample, slot]), int(self.rows[sample, slot]))


class Listed:
    """The shards that the newest snapshot lists."""

    def __init__(self, previous: Cache | None, reusable: ReusableShards | None = None) -> None:
        self.reusable = reusable
        self.tars: set[str] = set()  # of every shard and column shard
        self.by_recipe = defaultdict[bytes, set[Shard]](set)
        self._with_column = dict[tuple[str, str | None, bytes], set[str]]()
        if previous is None:
            return
        shards = [previous.shard(position) for position in range(len(previous.shards))]
        self.by_recipe[previous.snapshot.recipe_id].update(shards)
        for column in previous.column_tables:
            column_shards = [previous.column_shard(position, column) for position in range(len(shards))]
            self.by_recipe[column.recipe_id].update(filter(None, [*column_shards, column.empty]))
            beside = zip(shards, column_shards, strict=True)
            self._with_column[column.name, column.of, column.recipe_id] = {shard.tar for shard, has in beside if has}
        self.tars = {shard.tar for of_recipe in self.by_recipe.values() for shard in of_recipe}

    def with_column(self, column: Column) -> set[str]:
        """Return the tars of the latent shards that have a column shard in this column, under its recipe."""
        return self._with_column.get((column.name, column.of, column.recipe_id), set())
