"""Tensor columns, and the one way to plan them.

A column is one kind of stored tensors, with a recipe and a folder of its own: latents, embeddings or features.
It says which rows it wants and how they are cut into shards. Finding, making and copying them is common to all.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from latentcache.cache import Sample, Shard, layout
from latentcache.executors.tasks import Job
from latentcache.hashing import first_occurrences
from latentcache.pipeline.samples import Failure
from latentcache.pipeline.stored import Listed, StoredShard, StoredTensors


class RowSpec(Protocol):
    """All that a worker needs to write one row of a column, besides its tensors."""

    @property
    def key(self) -> bytes: ...

    @property
    def id(self) -> bytes: ...

    @property
    def tensor_ids(self) -> bytes: ...

    def sample(self, tensors: bytes) -> Sample: ...


@dataclass(eq=False)
class Kept:
    """A stored shard that holds only wanted rows."""

    stored: StoredShard
    samples: np.ndarray
    settled: bool = True  # it is listed, or this run has packed already; otherwise it is a piece that a worker left

    @property
    def shard(self) -> Shard:
        return self.stored.shard


class Packing(NamedTuple):
    """The shards of a column in the next snapshot."""

    kept: list[Kept]  # those to list as they are
    built: list[np.ndarray]  # the samples of each one to build


@dataclass(frozen=True)
class Target:
    """Where a shard is built, and what its rows look like."""

    folder: str
    recipe_id: bytes
    # Zeros of each slot's shape and type, by name. None for a column shard, whose slots may hold any tensors.
    blanks: dict[str, np.ndarray] | None = None
    window_bytes: int = 256 << 20  # fetched together, so that neighbours in a stored shard share a read
    name: str | None = None  # a random one by default
    compact: bool = False  # exact text embeddings are converted on their way in
    shares: bool = True  # equal text embeddings are stored once


@dataclass(eq=False)
class TensorColumn(ABC):
    job: Job
    listed: Listed
    stored: StoredTensors
    tensor_ids: np.ndarray  # for each row and slot

    @abstractmethod
    def keep(self, packed: Container[str]) -> tuple[list[Kept], np.ndarray]:
        """Return the stored shards that can stay, and the rows that are in none of them.

        `packed` names the shards that this run has settled on. They come before the pieces that went into them.
        """

    @abstractmethod
    def pack(self, kept: list[Kept], loose: np.ndarray) -> Packing:
        """Cut what `keep` gave into shards."""

    @abstractmethod
    def specs(self, samples: np.ndarray) -> Sequence[RowSpec]: ...

    @abstractmethod
    def target(self, samples: np.ndarray) -> Target:
        """Return the target of the shard that holds these rows."""

    @abstractmethod
    def size(self, samples: np.ndarray) -> int:
        """Estimate the bytes that these rows take in shards."""

    @abstractmethod
    def through_model(self, rows: np.ndarray, made: np.ndarray) -> np.ndarray:
        """Return those of a plan's rows to make that count as encoded samples."""

    @property
    def recipe_id(self) -> bytes:
        return self.stored.recipe_id

    @property
    def live(self) -> np.ndarray:
        """Whether each row is still wanted."""
        return np.ones(len(self.tensor_ids), bool)

    def stored_ids(self, samples: np.ndarray) -> np.ndarray:
        """Return the tensor ids of rows in one shard, for as many slots as that has."""
        return self.tensor_ids[samples]

    def fail(self, failures: dict[int, Failure], rows: np.ndarray) -> None:
        """Give up those of these rows whose items failed. Only a column whose model reports failures needs this."""
        raise NotImplementedError

    def do_without(self, samples: np.ndarray, slots: np.ndarray) -> None:
        """Leave these slots of these rows without a value. The latents cannot."""
        raise NotImplementedError

    def is_current(self, stored: StoredShard) -> bool:
        """Tell whether a shard has been written to this cache since its newest snapshot."""
        return stored.own and layout.generation_of(stored.shard.name) == self.job.generation

    def listable(self) -> list[StoredShard]:
        """Return the shards that are safe to list. An unlisted one from before the newest snapshot may go any time."""
        own = [each for each in self.stored.all if each.own and each.whole]
        return [each for each in own if each.shard.tar in self.listed.tars or self.is_current(each)]


C = TypeVar("C", bound=TensorColumn)


class Plan(Generic[C]):
    """What remains to be done for a column, given what is stored now. `loose` rows are in no `kept` shard."""

    def __init__(self, column: C, kept: list[Kept], loose: np.ndarray) -> None:
        self.column, self.stored, self.kept, self.loose = column, column.stored, kept, loose
        to_make = _first_to_lack(column.tensor_ids[self.loose], column.stored)
        has_work = to_make.any(axis=1)
        self.rows_to_make = self.loose[has_work]  # the rows that have a tensor to make
        self.slots_to_make = to_make[has_work]  # for each of those, which slots

    @property
    def encoded(self) -> np.ndarray:
        """The samples that go through the column's model."""
        return self.column.through_model(self.rows_to_make, self.slots_to_make)

    def pack(self) -> Packing:
        return self.column.pack(self.kept, self.loose)


def _first_to_lack(tensor_ids: np.ndarray, stored: StoredTensors) -> np.ndarray:
    """Return which slots of which rows to make. The first row that lacks a tensor makes it, and the others copy it."""
    rows, slots = np.nonzero(stored.lack(tensor_ids))
    first_rows = rows[first_occurrences(tensor_ids[rows, slots])]
    made = np.zeros(tensor_ids.shape, bool)
    made[rows, slots] = first_rows == rows
    return made
