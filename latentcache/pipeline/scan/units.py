"""Every unit of every source, each with an id that changes when its stamp does."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from latentcache.hashing import ID, digest
from latentcache.pipeline.scan.spill import SpillFile
from latentcache.sources import Source, Unit

_PENDING_BYTES = 1 << 20
_as_json = json.JSONEncoder(check_circular=False).encode


class UnitList:
    def __init__(self, sources: Sequence[Source], salt: bytes) -> None:
        self._spill = SpillFile()  # each unit as JSON
        ids, stamped, lengths, pending = bytearray(), bytearray(), array("q"), bytearray()
        self._source_ends = []
        for source in sources:
            prefix = salt + digest(_as_json(source.label).encode())
            for unit in source.units():
                data = _as_json(unit).encode()
                ids += digest(prefix + data)
                stamped.append(unit.stamp is not None)
                lengths.append(len(data))
                pending += data
                if len(pending) > _PENDING_BYTES:
                    self._spill.append(pending)
                    pending.clear()
            self._source_ends.append(len(stamped))
        self._spill.append(pending)
        self._offsets = np.concatenate([[0], np.frombuffer(lengths, np.int64)]).cumsum()
        self.ids = np.frombuffer(ids, ID)
        self.stamped = np.frombuffer(stamped, np.bool_)

    def __len__(self) -> int:
        return len(self.ids)

    def sources(self, positions: np.ndarray) -> np.ndarray:
        """The number of each unit's source."""
        return np.searchsorted(self._source_ends, positions, side="right")

    def units(self, positions: np.ndarray) -> list[Unit]:
        starts, stops = self._offsets[positions], self._offsets[positions + 1]
        as_one_list = b"[%b]" % b",".join(self._spill.read(starts, stops - starts))
        return list(map(Unit._make, json.loads(as_one_list)))

    def source(self, position: int) -> int:
        return bisect_right(self._source_ends, position)

    def last_of(self, source: int) -> int:
        return self._source_ends[source] - 1

    def unit(self, position: int) -> Unit:
        start, stop = self._offsets[position : position + 2].tolist()
        return Unit._make(json.loads(self._spill.read_one(start, stop - start)))
