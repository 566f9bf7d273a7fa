"""Samples as they are stored, read whole or piece by piece. Every byte that is handed on has had its checksum."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache.buffers import Buffers, joined
from latentcache.cache.damage import damage
from latentcache.cache.index import CAPTION, JSON, PATH, TENSORS_HEADER
from latentcache.cache.ranges import Map, RangedFile, Requests
from latentcache.cache.rows import LocatedShard, fetch_rows
from latentcache.cache.shard import BLOCK, LEAST_SPAN_BYTES, member_offset
from latentcache.errors import DamageError

_REMOTE_REQUEST_BYTES = 4 << 20  # longer runs are split, so that they download side by side
_DISK_REQUEST_BYTES = 512 << 10  # so that what was just read is still in the processor's cache when it is hashed
_REMOTE_GAP_BYTES = LEAST_SPAN_BYTES - 1  # joins a path to its caption, and never crosses a sample that is not wanted
# A sample is read in pieces, which takes more requests, if that leaves out this much:
_REMOTE_SAVING_BYTES = 64 << 10
_DISK_SAVING_BYTES = 16 << 10


class Spans:
    """The samples of some rows, in one buffer. Those in `problems` must not be used."""

    def __init__(
        self, tars: Sequence[RangedFile], tar: np.ndarray, rows: np.ndarray, problems: dict[int, DamageError]
    ) -> None:
        """`tar` says which of `tars` each sample is from."""
        self._tars, self._tar, self.rows, self.problems = tars, tar, rows, problems
        self.buffer = np.empty(0, np.uint8)
        self.starts = np.zeros(len(rows), np.int64)  # in the buffer, of the spans that were read whole

    def sound(self) -> np.ndarray:
        """Whether each sample is, as far as is known."""
        sound = np.ones(len(self.rows), bool)
        sound[list(self.problems)] = False
        return sound

    def condemn(self, sample: int, cause: str) -> None:
        tar, key = self._tars[self._tar[sample]], self.rows["key"][sample].tobytes().hex()
        self.problems.setdefault(sample, damage(tar.storage, tar.name, f"sample {key} {cause}"))

    def read_whole(self, buffers: Buffers, run: Map = map) -> None:
        samples = np.flatnonzero(self.sound())
        lengths, checksums = self.rows["length"][samples], self.rows["checksum"][samples]
        self.starts[samples] = self._read(samples, 0, lengths, checksums, buffers, run)

    def _read(
        self,
        samples: np.ndarray,
        offsets: np.ndarray | int,
        lengths: np.ndarray,
        checksums: np.ndarray,
        buffers: Buffers,
        run: Map,
    ) -> np.ndarray:
        """Read and check ranges of these samples' spans, given in stored order. Says where each is in the buffer."""
        if not len(samples):
            self.buffer = buffers.take(0)
            return samples
        offsets = self.rows["offset"][samples].astype(np.int64) + offsets
        requests = Requests(self._tars, self._tar[samples], offsets, lengths.astype(np.int64))
        try:
            self.buffer = buffers.take(requests.size)
        except MemoryError:
            largest = self._tars[self._tar[samples[lengths.argmax()]]]
            raise damage(largest.storage, largest.name, "its index lists more bytes than memory holds") from None

        view, starts, ends = self.buffer.data, requests.starts.tolist(), requests.ends.tolist()
        found: list[int | None] = [None] * len(samples)

        def hash_ranges(first: int, stop: int) -> None:
            ranges = zip(starts[first:stop], ends[first:stop], strict=True)
            found[first:stop] = [xxh3_64_intdigest(view[start:end]) for start, end in ranges]

        requests.read(view, run, hash_ranges)
        if found != (stated := checksums.tolist()):
            for sample, checksum, expected in zip(samples.tolist(), found, stated, strict=True):
                if checksum != expected:
                    self.condemn(sample, "is missing" if checksum is None else "has the wrong checksum")
        return requests.starts


class Scattered(Spans):
    """Samples of many shards. Their rows are read first, so that the caller can say which pieces it wants.

    A row that lists no pieces is given stand-ins: its JSON, its caption, and its whole safetensors member for the
    header and for every slot. Such a sample is read whole.
    """

    def __init__(
        self, shards: Sequence[LocatedShard], shard: np.ndarray, rows: np.ndarray, problems: dict[int, DamageError]
    ) -> None:
        """`shard` has each sample's position in `shards`. The rows are of version 2, in stored order."""
        tars = [
            RangedFile(storage, each.tar, _REMOTE_GAP_BYTES, _REMOTE_REQUEST_BYTES)
            if storage.remote
            else RangedFile(storage, each.tar, 0, _DISK_REQUEST_BYTES)
            for storage, each in shards
        ]
        super().__init__(tars, shard, rows, problems)
        savings = [_REMOTE_SAVING_BYTES if storage.remote else _DISK_SAVING_BYTES for storage, _ in shards]
        self._least_saving = np.array(savings)[shard]
        self.variants = np.array([each.variants for _, each in shards])[shard]
        # By sample and piece:
        self.offsets, self.lengths = (self.rows["pieces"][name].astype(np.int64) for name in ("offset", "length"))
        self.places = np.zeros_like(self.offsets)  # in the buffer, once it has been read
        self._has_pieces = self.lengths[:, TENSORS_HEADER] > 0
        self._stand_in(np.flatnonzero(~self._has_pieces))

    @classmethod
    def locate(cls, shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, run: Map = map) -> Self:
        """Given each sample's position in `shards` and its row, sorted by both. `run` maps over remote requests."""
        return cls(shards, shard, *fetch_rows(shards, shard, row, run))

    def read(self, wanted: np.ndarray, buffers: Buffers, run: Map = map, whole: np.ndarray | bool = False) -> None:
        """Read the pieces that are `wanted`, by sample and piece, and all of the samples that are marked `whole`."""
        wanted_bytes = (self.lengths * wanted).sum(axis=1)
        sound, saving = self.sound(), self.rows["length"] - wanted_bytes
        in_pieces = self._has_pieces & (saving >= self._least_saving) & np.logical_not(whole)
        complete = np.flatnonzero(sound & ~in_pieces & (wanted.any(axis=1) | whole))
        apart = wanted & (sound & in_pieces)[:, None] & (self.lengths > 0)
        path_in_json = np.flatnonzero(apart[:, PATH] & apart[:, JSON])
        apart[path_in_json, PATH] = False
        partial, piece = np.nonzero(apart)

        samples = np.append(complete, partial)
        offsets = np.append(np.zeros_like(complete), self.offsets[partial, piece])
        lengths = np.append(self.rows["length"][complete], self.lengths[partial, piece])
        checksums = np.append(self.rows["checksum"][complete], self.rows["pieces"]["checksum"][partial, piece])
        order = np.lexsort((offsets, samples)) if len(partial) else slice(None)
        starts = np.empty_like(samples)
        starts[order] = self._read(samples[order], offsets[order], lengths[order], checksums[order], buffers, run)

        self.starts[complete] = starts[: len(complete)]
        self.places = self.starts[:, None] + self.offsets
        self.places[partial, piece] = starts[len(complete) :]
        into_json = self.offsets[path_in_json, PATH] - self.offsets[path_in_json, JSON]
        self.places[path_in_json, PATH] = self.places[path_in_json, JSON] + into_json

    def copies(self, piece: int, samples: np.ndarray) -> list[bytes]:
        """One piece of each of these samples. A damaged sample's is empty."""
        starts = self.places[samples, piece]
        stops = starts + self.lengths[samples, piece] * self.sound()[samples]
        view = self.buffer.data  # thousands of live views would set off the garbage collector; bytes do not
        return [view[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def joined(self, piece: int, samples: np.ndarray, separator: bytes) -> bytes:
        """`separator.join` of those copies, but quicker."""
        lengths = self.lengths[samples, piece] * self.sound()[samples]
        starts = self.places[samples, piece] * (lengths > 0)  # an empty piece is not read, so it has no place
        return joined(self.buffer, starts, lengths, separator)

    def member_starts(self, samples: np.ndarray) -> np.ndarray:
        """Where the safetensors members of samples that were read whole begin in the buffer."""
        return self.starts[samples] + BLOCK

    def _stand_in(self, samples: np.ndarray) -> None:
        if not len(samples):
            return
        rows, offsets, lengths = self.rows[samples], self.offsets, self.lengths
        offsets[samples], lengths[samples] = BLOCK, rows["tensors_length"][:, None]
        offsets[samples, JSON], lengths[samples, JSON] = member_offset(rows, "json"), rows["json_length"]
        offsets[samples, CAPTION], lengths[samples, CAPTION] = member_offset(rows, "caption"), rows["caption_length"]
        lengths[samples, PATH] = 0
