"""Where stored tensors lie, in a form that is small enough to travel in a task."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache.cache import Shard
from latentcache.cache.reader import Members, read_members
from latentcache.grouping import split_by
from latentcache.storage import Storage

NO_DONOR = -1  # of a slot without a value


class DonorRow(NamedTuple):
    donor: int
    row: int


@dataclass
class Parts:
    """A part is one slot of one sample that is to be built. The arrays go by sample and slot."""

    shards: dict[int, tuple[Storage, Shard]]  # by donor
    donors: np.ndarray
    rows: np.ndarray  # in the donor
    slots: np.ndarray  # in the donor's row
    places: np.ndarray  # that row of the donor's index

    def fetch(self, start: int, stop: int) -> list[list[Members | None]]:
        """For each part of these samples, the members of the row that holds it, or None if that is damaged or absent.

        A row is read once, so parts that share a row get the same object.
        """
        donors, rows, places = (array[start:stop].ravel() for array in (self.donors, self.rows, self.places))
        found: list[Members | None] = [None] * len(donors)
        wanted = np.flatnonzero(donors != NO_DONOR)
        for donor, parts in split_by(donors[wanted], wanted):
            _, first_parts, row_of_part = np.unique(rows[parts], return_index=True, return_inverse=True)
            members = list(read_members(*self.shards[donor], places[parts[first_parts]]))
            for part, row in zip(parts.tolist(), row_of_part.tolist(), strict=True):
                found[part] = members[row]
        slot_count = self.donors.shape[1]
        return [found[first : first + slot_count] for first in range(0, len(found), slot_count)]

    def origin(self, sample: int, slot: int) -> DonorRow:
        return DonorRow(int(self.donors[sample, slot]), int(self.rows[sample, slot]))
