"""Reading single tensors of scattered samples into a buffer of checked bytes, and finding them there."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from latentcache.cache.compact import parts_of
from latentcache.cache.index import FIRST_SLOT, TENSORS_HEADER, shared_slots
from latentcache.cache.ranges import Buffers, Map
from latentcache.cache.reader import LocatedShard, ScatteredSamples
from latentcache.cache.shard import BLOCK
from latentcache.cache.tensors import Layout, lies_within, parse_layout, slot_layout

ABSENT = -1  # instead of a slot's or a value's number

_ROW_BITS = 32  # a shard and a row are packed into one number, which sorts in stored order


class TensorBytes(NamedTuple):
    """The byte range of one tensor for each of some samples. A sample without the tensor has the length 0."""

    buffers: list[np.ndarray]
    buffer_of: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def of(self, samples: slice | np.ndarray) -> "TensorBytes":
        return TensorBytes(self.buffers, self.buffer_of[samples], self.starts[samples], self.lengths[samples])


class CompactRows(NamedTuple):
    """A compact tensor of one sample."""

    buffer: np.ndarray
    origin: int  # the offsets of its parts count from here
    parts: Layout


class Slots:
    """One slot of a column for each of some samples. Few of them differ in layout, so each layout is kept once."""

    def __init__(self, count: int) -> None:
        """Begin without any values."""
        self.layouts: list[Layout] = []
        self._buffers: list[np.ndarray | None] = []  # for each layout. None stands for zeros, as a damaged sample has
        self.layout_of = np.full(count, ABSENT)
        self._origins = np.zeros(count, np.int64)  # in the buffer; a layout's offsets count from there

    def add(
        self, samples: np.ndarray, layout: Layout, buffer: np.ndarray | None = None, origins: np.ndarray | int = 0
    ) -> None:
        """Give these samples values of one layout."""
        self.layout_of[samples], self._origins[samples] = len(self.layouts), origins
        self.layouts.append(layout)
        self._buffers.append(buffer)

    def update(self, samples: np.ndarray, other: Self) -> None:
        """Give these samples the values of `other`, which has one for each of them or a single one for all."""
        self.layout_of[samples] = np.where(other.layout_of == ABSENT, ABSENT, other.layout_of + len(self.layouts))
        self._origins[samples] = other._origins
        self.layouts += other.layouts
        self._buffers += other._buffers

    def tensor(self, name: str) -> TensorBytes:
        """Return the byte ranges of a tensor. Where it is compact, they are empty."""
        buffers = {id(buffer): buffer for buffer in self._buffers if buffer is not None}
        numbers = {identity: number for number, identity in enumerate(buffers)}
        by_layout = [
            (numbers[id(buffer)], *layout[name][2:]) if buffer is not None and name in layout else (0, 0, 0)
            for layout, buffer in zip(self.layouts, self._buffers, strict=True)
        ]
        buffer_of, offsets, lengths = np.array(by_layout, np.int64).T[:, self.layout_of]
        return TensorBytes([*buffers.values()], buffer_of, self._origins + offsets, lengths)

    def compact(self, name: str) -> dict[int, CompactRows]:
        """Return the parts of a tensor, for the samples in which it is compact."""
        found, parts = {}, [parts_of(layout, name) for layout in self.layouts]
        for sample, number in enumerate(self.layout_of.tolist() if any(parts) else ()):
            if parts[number] and (buffer := self._buffers[number]) is not None:
                found[sample] = CompactRows(buffer, int(self._origins[sample]), parts[number])
        return found


def locate(
    shard: np.ndarray, row: np.ndarray, shard_of: Callable[[int], LocatedShard], run: Map
) -> tuple[ScatteredSamples, np.ndarray]:
    """Fetch the index rows of these samples, each once. Return them, and every sample's number among them."""
    stored, sample_of = np.unique(shard << _ROW_BITS | row, return_inverse=True)
    shards, numbers = np.unique(stored >> _ROW_BITS, return_inverse=True)
    rows = stored & ((1 << _ROW_BITS) - 1)
    return ScatteredSamples.locate([*map(shard_of, shards.tolist())], numbers, rows, run), sample_of


def find_slots(stored: ScatteredSamples, sample_of: np.ndarray, ids: list[bytes]) -> np.ndarray:
    """Return the slot that has each id, or `ABSENT`."""
    held = stored.rows["tensor_ids"][sample_of]
    matches = held == np.array(ids, held.dtype)[:, None]
    return np.where(matches.any(axis=1), matches.argmax(axis=1), ABSENT)


def find_shared(stored: ScatteredSamples, sample_of: np.ndarray, slot: np.ndarray) -> np.ndarray:
    """Return the positions of those slots whose bytes an earlier row of their shard holds."""
    asked = np.flatnonzero((slot != ABSENT) & (slot < stored.rows["tensor_ids"].shape[1]))
    return asked[(shared_slots(stored.rows) & stored.valid()[:, None])[sample_of[asked], slot[asked]]]


def read_slots(
    stored: ScatteredSamples,
    sample_of: np.ndarray,
    slot: np.ndarray,
    fits: Callable[[Layout], bool],
    buffers: Buffers,
    run: Map,
) -> Slots:
    """Read one slot of each sample. A sample that lacks the value, or is damaged, gets none."""
    asked = np.flatnonzero((slot != ABSENT) & (FIRST_SLOT + slot < stored.lengths.shape[1]))
    wanted = np.zeros(stored.lengths.shape, bool)
    wanted[sample_of[asked], TENSORS_HEADER] = True
    wanted[sample_of[asked], FIRST_SLOT + slot[asked]] = True
    stored.read(wanted, buffers, run)
    headers, header_of = parse_headers(stored, np.flatnonzero(wanted[:, TENSORS_HEADER] & stored.valid()))

    asked = asked[stored.valid()[sample_of[asked]]]
    samples, part = sample_of[asked], FIRST_SLOT + slot[asked]
    starts = stored.offsets[samples, part] - BLOCK  # in the safetensors member
    origins, stops = stored.locations[samples, part] - starts, starts + stored.lengths[samples, part]
    slots = Slots(len(sample_of))
    for alike, header, own_slot, start, stop in groups(header_of[samples], slot[asked], starts, stops):
        layout = slot_layout(headers[header], own_slot)
        if not layout:
            continue
        if lies_within(layout, start, stop) and fits(layout):
            slots.add(asked[alike], layout, stored.buffer, origins[alike])
        else:
            stored.mark_corrupt(samples[alike], "has other tensors than its column")
    return slots


def read_first_slots(shard: LocatedShard, count: int, fits: Callable[[Layout], bool]) -> tuple[ScatteredSamples, Slots]:
    """Read the first slots of a column shard's first samples."""
    rows = np.arange(min(count, shard[1].count))
    stored = ScatteredSamples.locate([shard], np.zeros_like(rows), rows)
    return stored, read_slots(stored, rows, np.zeros_like(rows), fits, Buffers(), map)


def parse_headers(stored: ScatteredSamples, samples: np.ndarray) -> tuple[list[Layout], np.ndarray]:
    """Return the different safetensors headers of these samples, and which each sample has. An invalid one is empty."""
    headers: list[Layout] = []
    header_of = np.zeros(len(stored.rows), np.int64)
    for alike, _, length in groups(stored.header_checksums(samples), stored.rows["tensors_length"][samples]):
        layout = parse_layout(stored.header(samples[alike[0]]), length)
        if layout is None:
            stored.mark_corrupt(samples[alike], "has no valid tensors")
        header_of[samples[alike]] = len(headers)
        headers.append(layout or {})
    return headers, header_of


def groups(*columns: np.ndarray) -> Iterator[tuple]:
    """Yield, for each combination of values in the columns, the entries that have it and then the values."""
    order = np.lexsort(columns)
    begins = np.zeros(len(order), bool)
    begins[:1] = True
    for column in columns:
        in_order = column[order]
        begins[1:] |= in_order[1:] != in_order[:-1]
    firsts = np.flatnonzero(begins)
    values = [column[order[firsts]].tolist() for column in columns]
    return zip(np.split(order, firsts[1:]), *values, strict=False)  # an empty array splits into one
