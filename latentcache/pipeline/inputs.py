"""Which inputs a snapshot's samples and skips came from, told without the source.

A sample's path begins with the name of its archive, so the fields say it of any cache. The partitions only narrow the
search.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentcache.arrays import split_by
from latentcache.cache import Cache, Skip, Subset
from latentcache.cache.partitions import Partition, read_partitions
from latentcache.errors import DamageError, LatentCacheError
from latentcache.hashing import ID, IdLookup
from latentcache.sources.names import container_of, join
from latentcache.sources.open import Naming, root_of

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

Rows = dict[int, np.ndarray]  # by the position of a shard: whether each of its samples is meant

_PART = re.compile(r"#\d+$")  # in the name of a large archive's later units
_NO_KEYS = np.zeros(0, ID)


class Inputs:
    """Names in some sources. An archive's name stands for all that it holds, and "" for a whole source."""

    def __init__(self) -> None:
        self.archives = defaultdict[Naming, set[str]](set)
        self.files = defaultdict[Naming, set[str]](set)
        self.keys = [_NO_KEYS]  # of their samples, where the names do not rule out that others have them

    def include(self, other: "Inputs") -> None:
        for own, others in ((self.archives, other.archives), (self.files, other.files)):
            for naming, names in others.items():
                own[naming] |= names
        self.keys += other.keys

    def by_source(self) -> dict[Naming, set[str]]:
        namings = self.archives.keys() | self.files.keys()
        return {naming: self.archives.get(naming, set()) | self.files.get(naming, set()) for naming in namings}


class Recorded(NamedTuple):
    """A partition, as far as a snapshot still has it."""

    partition: Partition
    positions: np.ndarray  # of its shards
    is_whole: bool  # no removal or repair has replaced one


class StoredInputs:
    """Finds the samples of a snapshot by their inputs."""

    def __init__(self, cache: Cache, namings: Sequence[Naming]) -> None:
        """Open a snapshot's partitions. `namings` are the sources of the next one."""
        self.cache, self.namings = cache, namings
        self.is_damaged = False
        try:
            partitions = read_partitions(cache.storage, cache.snapshot.partitions)
        except DamageError as error:
            log.warning("%s Its archives are read again.", error.cause)
            partitions, self.is_damaged = [], True
        names = [partition.shard_names for partition in partitions]
        found = IdLookup(cache.shards["name"]).find(np.concatenate([_NO_KEYS, *names]))
        by_partition = np.split(found, np.cumsum(list(map(len, names)), dtype=np.int64))
        self.partitions = [
            Recorded(partition, own[own >= 0], bool((own >= 0).all()))
            for partition, own in zip(partitions, by_partition, strict=False)
        ]
        self.unlisted = np.delete(
            np.arange(len(cache.shards)), found[found >= 0]
        )  # the shards that are in no partition
        # By an archive's source and name: the number of its partition, and its id.
        self.archives = {
            (source, name): (number, archive_id)
            for number, partition in enumerate(partitions)
            for source, name, archive_id in partition.archives
        }
        self._held_out: dict[int, np.ndarray] = {}

    def find(self, inputs: Inputs) -> Rows:
        """Return the samples that came from these inputs. Raise if another input's sample has one of their keys."""
        rows: Rows = {}
        keys = IdLookup(np.concatenate(inputs.keys))
        has_keys = any(map(len, inputs.keys))
        for naming, names in inputs.by_source().items():
            namesakes = [each for each in self.namings if each.key_label == naming.key_label]
            same = [each for each in namesakes if root_of(each.location) == root_of(naming.location)]
            archives = [(naming.key_label, name) for name in inputs.archives.get(naming, ())]
            numbers = {self.archives[archive][0] for archive in archives if archive in self.archives}
            positions = np.concatenate([self.unlisted, *(self.partitions[number].positions for number in numbers)])
            if namesakes != same:  # partitions do not tell merged sources with one label apart
                positions = np.arange(len(self.cache.shards))
            is_own = self._are_of(same)
            positions = positions[self._are_of(namesakes)[positions]]
            for position, table in self.read(positions, ["path", "key"] if has_keys else ["path"]):
                found = _are_within(table["path"], names) & is_own[position]
                has_key = keys.find(_ids(table["key"])) >= 0 if has_keys else found
                if has_key.any() and not is_own[position]:
                    raise LatentCacheError(
                        f"{table['path'][int(has_key.argmax())].as_py()} has a namesake in another cache that was "
                        "merged into this one, so both would have one key. Append to its own cache, and merge again."
                    )
                if (found := found | has_key).any():
                    rows[position] = found | rows.get(position, False)
        return rows

    def moved_from(self, naming: Naming, files: np.ndarray) -> Naming | None:
        """Return a source of the same name as a new one, if it has most of these files."""
        folder, lookup = naming.name.partition("/")[0], IdLookup(files)
        for other in self.namings if len(files) and not self._are_of([naming]).any() else ():
            if other != naming and other.name.partition("/")[0] == folder:
                is_there = np.zeros(len(files) + 1, bool)
                for _, table in self.read(np.flatnonzero(self._are_of([other])), ["id"]):
                    is_there[lookup.find(_ids(table["id"]))] = True
                if 2 * is_there[:-1].sum() > len(np.unique(np.ascontiguousarray(files).view("S16"))):
                    return other
        return None

    def skips_of(self, inputs: Inputs, others: bool = False) -> list[Skip]:
        """Return the skips of these inputs, or else all the `others`."""
        names = {join(naming.labels[0], name) for naming, own in inputs.by_source().items() for name in own}
        labels = {naming.labels[0] for naming in self.namings}

        def is_own(path: str) -> bool:
            starts = list(_starts(path))
            return not names.isdisjoint([*starts, _PART.sub("", path)]) or ("" in names and labels.isdisjoint(starts))

        return [skip for skip in self.cache.skipped() if is_own(skip.path) != others]

    def count_by_archive(self, rows: Rows) -> Counter[tuple[str, str | None]]:
        """Count some samples by their subset's source and their archive, which for loose files is None."""
        counts = Counter[tuple[str, str | None]]()
        for position, table in self.read(np.array(list(rows), np.int64), ["path"]):
            source = self._source_of(position)
            is_archive = container_of(source) and "*" not in source and "{" not in source
            folders = Counter(path.rpartition("/")[0] for path in table["path"].filter(rows[position]).to_pylist())
            for folder, count in folders.items():
                counts[source, next(filter(container_of, _starts(folder)), "" if is_archive else None)] += count
        return counts

    def mostly_among(self, rows: Rows, loose: bool) -> list[str]:
        """Name the archives that have most of their samples among these. So may a source's `loose` files, as one."""
        counts = {archive: n for archive, n in self.count_by_archive(rows).items() if loose or archive[1] is not None}
        if not counts:
            return []
        names = {name for _, name in counts}
        numbers = {number for (_, name), (number, _) in self.archives.items() if name in names}
        positions = np.concatenate([self.unlisted, *(self.partitions[number].positions for number in numbers)])
        totals = self.count_by_archive(self.all_of(positions))
        return sorted(join(source, name or "") for (source, name), n in counts.items() if 2 * n > totals[source, name])

    def first_skip_of(self, rows: Rows, skips: Sequence[Skip]) -> Skip | None:
        """Return a skip that names the file of one of these samples, or its archive."""
        by_path = {_PART.sub("", skip.path): skip for skip in skips}
        labels = {source_name(naming): naming.labels[0] for naming in self.namings}
        for position, table in self.read(np.array(list(rows) if skips else [], np.int64), ["path"]):
            label = labels.get(self._source_of(position), "")
            for path in table["path"].filter(rows[position]).to_pylist():
                if start := next(filter(by_path.__contains__, _starts(join(label, path))), None):
                    return by_path[start]
        return None

    def paths(self, naming: Naming) -> set[str]:
        """Return a source's archives and the folders of its loose files."""
        found = {name for source, name in self.archives if source == naming.key_label}
        for _, table in self.read(self.unlisted[self._are_of([naming])[self.unlisted]], ["path"]):
            folders = {path.rpartition("/")[0] for path in table["path"].to_pylist()}
            found.update(next(filter(container_of, _starts(folder)), folder) for folder in folders)
        return found

    def unlisted_archives(self) -> set[str]:
        """Return the names of the archives that have samples in no partition."""
        with suppress(DamageError):
            return {name for _, name in self.count_by_archive(self.all_of(self.unlisted)) if name is not None}
        return set()

    def all_of(self, positions: np.ndarray) -> Rows:
        return {position: np.ones(self.cache.shards["count"][position], bool) for position in positions.tolist()}

    def held_out_files(self, positions: np.ndarray, without: Rows) -> np.ndarray:
        """Return the hashes of the files that the dataset holds out in these shards, less some samples."""
        positions = positions[self.is_split[positions]]
        for position, table in self.read(np.setdiff1d(positions, list(self._held_out)).astype(np.int64), ["id"]):
            self._held_out[position] = _ids(table["id"])
        found = (self._held_out[n][~without[n] if n in without else slice(None)] for n in positions.tolist())
        return np.concatenate([_NO_KEYS, *found])

    @cached_property
    def is_split(self) -> np.ndarray:
        """For each shard, whether it is of a split that the dataset holds out."""
        return np.array(list(map(is_split, self.cache.snapshot.subsets)), bool)[self.cache.shards["subset"]]

    def read(self, positions: np.ndarray, names: Sequence[str]) -> "Iterator[tuple[int, pa.Table]]":
        """Yield some fields of the shards at these positions, reading one page at a time."""
        if not len(positions):
            return
        fields = self.cache.fields
        for number, members in split_by(fields.page_starts[positions, 0], positions):
            table = fields.read(fields.pages[number], names)
            for position in members.tolist():
                yield position, table.slice(fields.page_starts[position, 1], int(fields.shards["count"][position]))

    def _source_of(self, position: int) -> str:
        return self.cache.snapshot.subsets[self.cache.shards["subset"][position]].source

    def _are_of(self, namings: Sequence[Naming]) -> np.ndarray:
        """Tell for each shard whether it is of one of these sources."""
        sources = set(map(source_name, namings))
        is_of = [subset.source in sources for subset in self.cache.snapshot.subsets]
        return np.array(is_of, bool)[self.cache.shards["subset"]]


def source_name(naming: Naming) -> str:
    """Return what subsets and fields call a source."""
    return naming.labels[0] or naming.name


def is_split(subset: Subset) -> bool:
    """Tell a held-out split of the dataset from what --validation draws, which takes all copies of a file anyway."""
    return subset.validation and not subset.name.removeprefix(subset.group).endswith("/validation")


def _starts(path: str) -> Iterator[str]:
    """Yield the folders that lead to a path, and the path itself."""
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]
    yield path


def _are_within(paths: "pa.ChunkedArray", names: set[str]) -> np.ndarray:
    if "" in names:
        return np.ones(len(paths), bool)
    paths = paths.to_pylist()
    folders = [path.rpartition("/")[0] for path in paths]
    is_within = {folder: not names.isdisjoint(_starts(folder)) for folder in set(folders)}
    return np.array([is_within[folder] or path in names for folder, path in zip(folders, paths, strict=True)], bool)


def _ids(column: "pa.ChunkedArray") -> np.ndarray:
    from latentcache.cache.fields.metadata import from_hex  # it imports pyarrow

    return from_hex(column)
