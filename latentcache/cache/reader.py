"""Reading shards: the rows of their indexes, and their samples, whole or in parts.

Every byte that is handed on has been checked, and only this module decides what is valid. The functions read one shard.
`ScatteredSamples` reads samples of many shards at once, for a stream.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from latentcache.cache import index, legacy
from latentcache.cache.index import CAPTION, CHECKSUM_BYTES, FIRST_SLOT, JSON, PATH, TENSORS_HEADER, Shard
from latentcache.cache.layout import damage
from latentcache.cache.ranges import NO_LIMIT, Buffers, Map, RangedFile, Requests, copies, gather
from latentcache.cache.sample import Sample
from latentcache.cache.shard import BLOCK, MEMBERS, MIN_SAMPLE_BYTES, member_offset, padded
from latentcache.cache.tensors import (
    MAX_HEADER_BYTES,
    SIZE_BYTES,
    header_size,
    join_slots,
    lies_within,
    parse_layout,
    slot_file,
    slot_layout,
    take_slot,
)
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import digest_blocks
from latentcache.storage import Storage

_PASS_BYTES = 32 << 20  # read and held at once
_PASS_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request
_TAIL_THREADS = 16
_SHARED_VALUES = 64  # kept in memory while a shard is read
_GAP_SHARE = 0.04  # of a slot's size may be spent on rows that are not wanted, to spare a request

_REMOTE_REQUEST_BYTES = 4 << 20  # longer runs are split, so that they download side by side
_DISK_REQUEST_BYTES = 512 << 10  # so that what was just read is still in the processor's cache when it is hashed
_REMOTE_GAP_BYTES = MIN_SAMPLE_BYTES - 1  # joins a path to its caption, and never crosses a sample that is not wanted
# A sample is read in parts, which takes more requests, if that leaves out this much:
_REMOTE_SAVING_BYTES = 64 << 10
_DISK_SAVING_BYTES = 16 << 10

SHARES_DAMAGE = "shares the embedding of a damaged sample"

LocatedShard = tuple[Storage, Shard]


class Members(NamedTuple):
    tensors: bytes
    json: bytes
    caption: bytes


def read_samples(storage: Storage, shard: Shard, rows: np.ndarray | None = None) -> Iterator[Sample]:
    """Yield the samples of these valid rows, or of the whole shard. Raise `DamageError` at a damaged one."""
    for found in _samples(storage, shard, read_rows(storage, shard) if rows is None else rows):
        if isinstance(found, DamageError):
            raise found
        yield found


def read_members(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Members | None]:
    """Yield the members of each valid row's sample as stored, without shared values, or None where it is damaged."""
    for stored in _read_in_passes(storage, shard, rows):
        yield from _members(stored)


def read_tails(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[tuple[bytes, bytes]]:
    """Yield the JSON and the caption of these valid rows. Raise `DamageError` at a damaged sample.

    The tensors are not read, where the index allows that and it is worth it.
    """
    buffers = Buffers()
    with ThreadPoolExecutor(_TAIL_THREADS) as pool:  # which starts none for a disk
        for part in filter(len, _split_into_passes(rows)):
            stored = ScatteredSamples([(storage, shard)], np.zeros(len(part), int), part, {})
            wanted = np.zeros(stored.lengths.shape, bool)
            wanted[:, [JSON, CAPTION]] = True
            stored.read(wanted, buffers, pool.map)
            if stored.problems:
                raise stored.problems[min(stored.problems)]
            samples = np.arange(len(part))
            yield from zip(stored.copies(JSON, samples), stored.copies(CAPTION, samples), strict=True)
            buffers.give_back(stored.buffer)


def find_damaged(storage: Storage, shard: Shard, rows: np.ndarray) -> list[int]:
    """Return the positions, among these valid rows, of those whose samples are damaged."""
    return [row for row, found in enumerate(_samples(storage, shard, rows)) if not isinstance(found, Sample)]


def read_unchecked_json(storage: Storage, shard: Shard, row: np.ndarray) -> bytes:
    """Return whatever is stored where a damaged sample's JSON should be, to name the sample by."""
    start = int(row["offset"]) + int(member_offset(row, "json"))
    return storage.read(shard.tar, start, start + int(row["json_length"]))


def is_whole(storage: Storage, name: str, expected: bytes) -> bool:
    """Tell whether every byte of a file is as it was written."""
    try:
        return digest_blocks(storage.blocks(name)) == expected
    except MissingError:
        return False


def has_size(storage: Storage, name: str, size: int) -> bool:
    """Tell whether a file has exactly this size, by reading its end."""
    return len(storage.read(name, size - 1, size + 1)) == 1


def read_header(storage: Storage, folder: str, name: str) -> tuple[Shard, bytes]:
    """Return a shard as its index describes it, and the id of its recipe."""
    file = f"{folder}/{name}.idx"
    data = storage.read(file, 0, index.HEADER_BYTES)
    if len(data) != index.HEADER_BYTES or data != index.with_checksum(data[:-CHECKSUM_BYTES], index.header_seed(name)):
        raise damage(storage, file, "its header's checksum differs")
    magic, version, variants, tensor_count, count, size, tar_hash, recipe = index.HEADER.unpack_from(data)
    known = magic == index.MAGIC and version in index.VERSIONS
    if not (known and 0 < count <= index.MAX_SAMPLES and 0 < tensor_count <= index.MAX_TENSORS):
        raise damage(storage, file, "its header is out of range")
    return Shard(folder, name, count, tensor_count, size, tar_hash, version, variants), recipe


def read_rows(storage: Storage, shard: Shard, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Return consecutive rows of an index, in the current version. Raise `DamageError` if any is not valid."""
    stop = shard.count if stop is None else stop
    data = storage.read(shard.index, *shard.row_range(start, stop))
    rows, valid = _parse_rows(shard, start, data)
    if valid.sum() < stop - start:
        first_invalid = np.append(valid, False).argmin()
        raise _row_damage(storage, shard, start + int(first_invalid))
    return rows


def salvage_rows(storage: Storage, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that an index still has, in the current version, and which of them are valid."""
    try:
        data = storage.read(shard.index, *shard.row_range(0, shard.count))
    except MissingError:
        data = b""
    return _parse_rows(shard, 0, data)


class SampleBuffer:
    """The samples of some rows, in one buffer. Those in `problems` must not be used."""

    def __init__(
        self, tars: Sequence[RangedFile], tar: np.ndarray, rows: np.ndarray, problems: dict[int, DamageError]
    ) -> None:
        """Take the rows of some samples. `tar` says which of `tars` each is from."""
        self._tars, self._tar, self.rows, self.problems = tars, tar, rows, problems
        self.buffer = np.empty(0, np.uint8)
        self.starts = np.zeros(len(rows), np.int64)  # in the buffer, of the samples that were read whole

    def valid(self) -> np.ndarray:
        """Tell for each sample whether it has passed every check so far."""
        valid = np.ones(len(self.rows), bool)
        valid[list(self.problems)] = False
        return valid

    def mark_corrupt(self, samples: Iterable[int], cause: str) -> None:
        """Record why these samples must not be used. A sample's first cause stays."""
        for sample in map(int, samples):
            tar, key = self._tars[self._tar[sample]], self.rows["key"][sample].tobytes().hex()
            self.problems.setdefault(sample, damage(tar.storage, tar.name, f"sample {key} {cause}"))

    def read_whole(self, buffers: Buffers, run: Map = map) -> None:
        samples = np.flatnonzero(self.valid())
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
        """Read and check ranges of these samples, given in stored order. Return their starts in the buffer."""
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
        stated = checksums.tolist()
        if found != stated:
            for sample, checksum, expected in zip(samples.tolist(), found, stated, strict=True):
                if checksum != expected:
                    self.mark_corrupt([sample], "is missing" if checksum is None else "has the wrong checksum")
        return requests.starts


class ScatteredSamples(SampleBuffer):
    """Samples of many shards. Their rows are read first, so that the caller can say which parts it wants.

    A sample whose row lists no parts is read whole. Its JSON and its caption then serve as parts, and its whole
    safetensors member as the header and as every slot.
    """

    def __init__(
        self, shards: Sequence[LocatedShard], shard: np.ndarray, rows: np.ndarray, problems: dict[int, DamageError]
    ) -> None:
        """Take the rows of some samples, in stored order. `shard` has each one's position in `shards`."""
        tars = [
            RangedFile(storage, each.tar, _REMOTE_GAP_BYTES, _REMOTE_REQUEST_BYTES)
            if storage.remote
            else RangedFile(storage, each.tar, 0, _DISK_REQUEST_BYTES)
            for storage, each in shards
        ]
        super().__init__(tars, shard, rows, problems)
        savings = [_REMOTE_SAVING_BYTES if storage.remote else _DISK_SAVING_BYTES for storage, _ in shards]
        self.least_saving = np.array(savings)[shard]
        self.variants = np.array([each.variants for _, each in shards])[shard]
        # By sample and part:
        self.offsets, self.lengths = (self.rows["parts"][name].astype(np.int64) for name in ("offset", "length"))
        self.locations = np.zeros_like(self.offsets)  # in the buffer, once it has been read
        self._has_parts = self.lengths[:, TENSORS_HEADER] > 0
        self._assume_parts(np.flatnonzero(~self._has_parts))

    @classmethod
    def locate(cls, shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, run: Map = map) -> Self:
        """Fetch the rows, given each sample's position in `shards` and its row's number, sorted by both.

        `run` maps over the requests to remote stores.
        """
        return cls(shards, shard, *_fetch_rows(shards, shard, row, run))

    def read(self, wanted: np.ndarray, buffers: Buffers, run: Map = map, whole: np.ndarray | bool = False) -> None:
        """Read the parts that are `wanted`, by sample and part, and all of the samples that are marked `whole`."""
        # Choose between one range for a whole sample, and one for each part. A path comes free with its JSON.
        wanted_bytes = (self.lengths * wanted).sum(axis=1)
        saving = self.rows["length"] - wanted_bytes
        valid = self.valid()
        in_parts = self._has_parts & (saving >= self.least_saving) & np.logical_not(whole)
        complete = np.flatnonzero(valid & ~in_parts & (wanted.any(axis=1) | whole))
        separate = wanted & (valid & in_parts)[:, None] & (self.lengths > 0)
        path_in_json = np.flatnonzero(separate[:, PATH] & separate[:, JSON])
        separate[path_in_json, PATH] = False
        partial, part = np.nonzero(separate)

        # Read both kinds of range together, in stored order.
        samples = np.append(complete, partial)
        offsets = np.append(np.zeros_like(complete), self.offsets[partial, part])
        lengths = np.append(self.rows["length"][complete], self.lengths[partial, part])
        checksums = np.append(self.rows["checksum"][complete], self.rows["parts"]["checksum"][partial, part])
        order = np.lexsort((offsets, samples)) if len(partial) else slice(None)
        starts = np.empty_like(samples)
        starts[order] = self._read(samples[order], offsets[order], lengths[order], checksums[order], buffers, run)

        # Note where each part is in the buffer.
        self.starts[complete] = starts[: len(complete)]
        self.locations = self.starts[:, None] + self.offsets
        self.locations[partial, part] = starts[len(complete) :]
        into_json = self.offsets[path_in_json, PATH] - self.offsets[path_in_json, JSON]
        self.locations[path_in_json, PATH] = self.locations[path_in_json, JSON] + into_json

    def copies(self, part: int, samples: np.ndarray) -> list[bytes]:
        """Return one part of each of these samples. A damaged sample's is empty."""
        lengths = self.lengths[samples, part] * self.valid()[samples]
        return copies(self.buffer, self.locations[samples, part], lengths)

    def header(self, sample: int) -> bytes:
        """Return a sample's safetensors header."""
        start = self.locations[sample, TENSORS_HEADER]
        part = self.buffer.data[start : start + self.lengths[sample, TENSORS_HEADER]]
        return part[: header_size(part)].tobytes()

    def header_checksums(self, samples: np.ndarray) -> np.ndarray:
        """Return the checksums of these samples' safetensors headers, which tell equal ones without parsing any."""
        checksums = self.rows["parts"]["checksum"][samples, TENSORS_HEADER]
        unlisted = ~self._has_parts[samples]
        if unlisted.any():
            starts = self.locations[samples[unlisted], TENSORS_HEADER]
            stated = gather(self.buffer, starts, SIZE_BYTES).view("<u8")[:, 0].clip(max=MAX_HEADER_BYTES)
            sizes = np.minimum(SIZE_BYTES + stated.astype(np.int64), self.lengths[samples[unlisted], TENSORS_HEADER])
            checksums[unlisted] = np.fromiter(map(xxh3_64_intdigest, copies(self.buffer, starts, sizes)), np.uint64)
        return checksums

    def member_starts(self, samples: np.ndarray) -> np.ndarray:
        """Return where the safetensors members of samples that were read whole begin in the buffer."""
        return self.starts[samples] + BLOCK

    def _assume_parts(self, samples: np.ndarray) -> None:
        """Fill in parts for the samples whose rows list none."""
        if not len(samples):
            return
        rows, offsets, lengths = self.rows[samples], self.offsets, self.lengths
        offsets[samples], lengths[samples] = BLOCK, rows["tensors_length"][:, None]
        offsets[samples, JSON], lengths[samples, JSON] = member_offset(rows, "json"), rows["json_length"]
        offsets[samples, CAPTION], lengths[samples, CAPTION] = member_offset(rows, "caption"), rows["caption_length"]
        lengths[samples, PATH] = 0


def _samples(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[Sample | DamageError]:
    """Yield each row's sample, with the values that it shares with an earlier row, or else its damage."""

    @lru_cache(_SHARED_VALUES)
    def value(holder: int, id: bytes) -> bytes | None:
        return _read_value(storage, shard, holder, id)

    for stored in _read_in_passes(storage, shard, rows):
        keys, ids, tensor_ids = stored.rows["key"].tolist(), stored.rows["id"].tolist(), stored.rows["tensor_ids"]
        is_shared = index.shared_slots(stored.rows)
        shares = set(np.flatnonzero(is_shared.any(axis=1)).tolist())
        for row, members in enumerate(_members(stored)):
            sample = members and Sample(keys[row], ids[row], tensor_ids[row].tobytes(), *members)
            if sample and row in shares:
                files = [take_slot(sample.tensors, slot) for slot in range(sample.tensor_count)]
                for slot in np.flatnonzero(is_shared[row]).tolist():
                    files[slot] = value(int(stored.rows["forms"][row, slot]) - 1, tensor_ids[row, slot].tobytes())
                    if not files[slot]:
                        stored.mark_corrupt([row], SHARES_DAMAGE)
                sample = sample.with_tensors(join_slots(files))
            yield sample if sample and row not in stored.problems else stored.problems[row]


def _read_value(storage: Storage, shard: Shard, row: int, id: bytes) -> bytes | None:
    """Return the slot of a row that has this id as a safetensors file, or None if it is damaged."""
    if not 0 <= row < shard.count:
        return None
    stored = ScatteredSamples.locate([(storage, shard)], np.zeros(1, int), np.array([row]))
    ids = stored.rows["tensor_ids"][0].tolist()
    if id not in ids:
        return None
    wanted, part = np.zeros(stored.lengths.shape, bool), FIRST_SLOT + ids.index(id)
    wanted[:, [TENSORS_HEADER, part]] = True
    stored.least_saving[:] = 0  # so that damage to the rest of that sample costs no other
    stored.read(wanted, Buffers())
    if stored.problems:
        return None
    layout = slot_layout(parse_layout(stored.header(0), int(stored.rows["tensors_length"][0])) or {}, ids.index(id))
    [data], start = stored.copies(part, np.zeros(1, int)), int(stored.offsets[0, part]) - BLOCK
    return slot_file(layout, data, start) if lies_within(layout, start, start + len(data)) else None


def _members(stored: SampleBuffer) -> Iterator[Members | None]:
    """Yield each sample's members. It uses plain numbers: for a small shard, numpy takes longer than the reading."""
    view = stored.buffer.data
    lengths = [stored.rows[f"{member}_length"].tolist() for member in MEMBERS]
    for sample, (start, tensors, json, caption) in enumerate(zip(stored.starts.tolist(), *lengths, strict=True)):
        if sample in stored.problems:
            yield None
            continue
        tensors_start = start + BLOCK
        json_start = tensors_start + padded(tensors)
        caption_start = json_start + padded(json)
        yield Members(
            view[tensors_start : tensors_start + tensors].tobytes(),
            view[json_start : json_start + json].tobytes(),
            view[caption_start : caption_start + caption].tobytes(),
        )


def _read_in_passes(storage: Storage, shard: Shard, rows: np.ndarray) -> Iterator[SampleBuffer]:
    """Yield the samples of these valid rows, a bounded number of bytes at a time. Each overwrites the last."""
    tars, buffers = [RangedFile(storage, shard.tar, _PASS_GAP_BYTES, NO_LIMIT)], Buffers()
    for part in _split_into_passes(rows):
        stored = SampleBuffer(tars, np.zeros(len(part), int), part, {})
        stored.read_whole(buffers)
        yield stored
        buffers.give_back(stored.buffer)


def _split_into_passes(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield runs of rows whose samples, with the small gaps between them, come to about `_PASS_BYTES`."""
    first = held = end = 0
    for position, (offset, length) in enumerate(zip(rows["offset"].tolist(), rows["length"].tolist(), strict=True)):
        if held >= _PASS_BYTES:
            yield rows[first:position]
            first, held = position, 0
        gap = offset - end
        end = offset + length
        held += length + gap if 0 < gap <= _PASS_GAP_BYTES else length
    yield rows[first:]


def _parse_rows(shard: Shard, first: int, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole rows in these bytes of an index, and which of them are valid."""
    width = shard.row_bytes
    rows = legacy.upgraded_rows(np.frombuffer(data, shard.row_dtype, len(data) // width))
    stored = np.frombuffer(data, np.uint8, len(rows) * width).reshape(-1, width)
    checksums = _row_checksums(stored, index.row_seed(shard.name, first) + np.arange(len(rows)))
    return rows, _are_valid(rows, checksums, min(shard.size, NO_LIMIT))


def _fetch_rows(
    shards: Sequence[LocatedShard], shard: np.ndarray, row: np.ndarray, run: Map
) -> tuple[np.ndarray, dict[int, DamageError]]:
    """Return rows of many indexes, with zeros for those that are not valid, and the errors of those."""
    facts = [(each.row_bytes, index.row_seed(each.name, 0), min(each.size, NO_LIMIT)) for _, each in shards]
    widths, first_seeds, tar_sizes = np.array(facts, np.int64)[shard].T
    indexes = [RangedFile(storage, each.index, _index_gap(each), NO_LIMIT) for storage, each in shards]
    requests = Requests(indexes, shard, index.HEADER_BYTES + row * widths, widths)
    buffer = np.zeros(requests.size, np.uint8)  # a row that never arrives stays zero, which is not valid
    requests.read(buffer.data, run)

    rows, checksums = _as_widest_rows([each for _, each in shards], shard, buffer, requests.starts, first_seeds + row)
    invalid = np.flatnonzero(~_are_valid(rows, checksums, tar_sizes))
    rows[invalid] = np.zeros((), rows.dtype)
    return rows, {sample: _row_damage(*shards[int(shard[sample])], row[sample]) for sample in invalid.tolist()}


def _as_widest_rows(
    shards: Sequence[Shard], shard: np.ndarray, buffer: np.ndarray, starts: np.ndarray, seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Copy rows of several indexes into one array of the widest type, with zeros for what their own lacks.

    Return it with the checksums of the rows as they are stored.
    """
    dtypes = [each.row_dtype for each in shards]
    most_tensors, most_variants = max(each.tensor_count for each in shards), max(each.variants for each in shards)
    widest = index.row_dtype(index.VERSION, most_tensors, most_variants)
    if all(dtype is widest for dtype in dtypes):
        stored = gather(buffer, starts, widest.itemsize)
        return stored.view(widest)[:, 0], _row_checksums(stored, seeds)
    rows, checksums = np.zeros(len(shard), widest), np.zeros(len(shard), np.uint64)
    for dtype in {id(dtype): dtype for dtype in dtypes}.values():
        alike = np.flatnonzero(np.array([each is dtype for each in dtypes])[shard])
        stored = gather(buffer, starts[alike], dtype.itemsize)
        checksums[alike] = _row_checksums(stored, seeds[alike])
        for name in dtype.names or ():
            leading = [slice(length) for length in dtype[name].shape]  # of the slots, crops or parts
            rows[name][:, *leading][alike] = stored.view(dtype)[:, 0][name]
    return rows, checksums


def _index_gap(shard: Shard) -> int:
    """Return the most bytes between two wanted rows that are worth reading to spare a request."""
    return int(min(shard.size, NO_LIMIT) / shard.count / shard.tensor_count * _GAP_SHARE)


def _row_checksums(stored: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Compute the checksums of index rows, given as a table of bytes."""
    covered = stored[:, :-CHECKSUM_BYTES]
    rows = covered.view(f"V{covered.shape[1]}")[:, 0].tolist()
    return np.fromiter(map(xxh3_64_intdigest, rows, seeds.tolist()), np.uint64, len(rows))


def _are_valid(rows: np.ndarray, checksums: np.ndarray, tar_size: np.ndarray | int) -> np.ndarray:
    """Tell for each row whether it has this checksum, and whether all that it locates fits together."""
    offsets, lengths = rows["offset"].astype(np.int64), rows["length"].astype(np.int64)
    member_lengths = np.array([rows[f"{member}_length"] for member in MEMBERS], np.int64)
    members_fill_sample = (padded(member_lengths).sum(axis=0) == lengths) & (lengths <= index.MAX_SAMPLE_BYTES)
    sample_in_tar = (offsets >= 0) & (offsets <= tar_size - lengths)

    starts = rows["parts"]["offset"].astype(np.int64)
    stops = starts + rows["parts"]["length"]
    parts_in_sample = (stops <= lengths[:, None]).all(axis=1)
    path_in_json = (starts[:, JSON] <= starts[:, PATH]) & (stops[:, PATH] <= stops[:, JSON])
    return (rows["row_checksum"] == checksums) & members_fill_sample & sample_in_tar & parts_in_sample & path_in_json


def _row_damage(storage: Storage, shard: Shard, row: int) -> DamageError:
    cause = f"row {row} is wrong or missing" if storage.exists(shard.index) else "it is missing"
    return damage(storage, shard.index, cause)
