"""A shard's WebDataset tar: how samples are laid out in it, its writer, and rebuilding a lost index from it."""

from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from latentcache.cache import index, legacy
from latentcache.cache.index import Shard, count_variants, pack_contents
from latentcache.cache.layout import TEXT_FOLDER, unique_name
from latentcache.cache.sample import Sample, parse_ids
from latentcache.cache.tensors import join_slots, take_slot
from latentcache.errors import DamageError, MissingError
from latentcache.hashing import NO_ID
from latentcache.storage import Storage
from latentcache.storage.base import disk_errors

BLOCK = 512
TAR_END = bytes(2 * BLOCK)
MIN_SAMPLE_BYTES = 5 * BLOCK  # three tar headers, the tensors and the JSON
_BUFFER_BYTES = 256 << 10

MemberName = Literal["tensors", "json", "caption"]
MEMBERS: tuple[MemberName, ...] = get_args(MemberName)  # in the order in which a sample has them
Length = TypeVar("Length", int, np.ndarray)

# The parts of a tar header that are the same for every member:
_OWNER = b"0000644\0" + b"0000000\0" * 2  # mode, user, group
_TIME = b"00000000000\0"
_KIND = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")  # a regular file
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _KIND)


class ShardWriter:
    """Builds one shard. It holds no file open, as a worker may have thousands of them.

    If it `shares`, a text embedding is stored only in the first sample that has its id.
    """

    def __init__(
        self,
        storage: Storage,
        folder: str,
        recipe: bytes,
        generation: int,
        name: str | None = None,
        shares: bool = True,
    ) -> None:
        self._storage, self._folder, self._recipe, self._shares = storage, folder, recipe, shares
        self._name = name or unique_name(generation)
        self._staged = storage.staging_path(f"{folder}/{self._name}.tar")
        self._hash = xxh3_128()
        self._buffer = bytearray()
        self._index = _IndexBuilder(folder, self._name)
        self._written = self.count = self.size = 0

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def add(self, sample: Sample) -> None:
        holders = self._index.holders
        if self._shares and holders and any(id in holders for id in sample.slot_ids):
            own = [None if id in holders else take_slot(sample.tensors, n) for n, id in enumerate(sample.slot_ids)]
            sample = sample.with_tensors(join_slots(own))
        self._append(self._index.add(sample, self.size))
        self.count += 1

    def close(self, *, by_key: bool = False) -> Shard:
        """Store the tar and its index, and return the shard.

        Keys are hashes, so `by_key` shuffles the samples, and the same way in whatever order they came.
        """
        with self:
            if by_key:
                self._sort_by_key()
            self._append(TAR_END)
            self._flush()
            shard = self._index.shard(self._folder, self.size, self._hash.digest())
            self._storage.commit(self._staged, shard.tar)
        # The index goes last: it marks the shard as complete.
        self._storage.write(shard.index, index.pack_header(shard, self._recipe) + self._index.rows)
        return shard

    def abandon(self) -> None:
        """Remove the unfinished file, if there is one."""
        with suppress(OSError):
            self._staged.unlink()

    def _sort_by_key(self) -> None:
        """Write the unfinished tar again, with its samples in the order of their keys."""
        draft = self._index.shard(self._folder, self.size, b"")
        arrived = np.frombuffer(self._index.rows, draft.row_dtype)
        if is_by_key(arrived):
            return
        rows = arrived[np.argsort(arrived["key"].view("S16"))]
        self._flush()
        unsorted, self._staged = self._staged, self._storage.staging_path(draft.tar)
        self._hash, self._written, self.size = xxh3_128(), 0, 0
        try:
            with disk_errors("read", unsorted), unsorted.open("rb", buffering=0) as file:
                for offset, length, checksum in rows[["offset", "length", "checksum"]].tolist():
                    file.seek(offset)
                    data = file.read(length)
                    if xxh3_64_intdigest(data) != checksum:
                        raise DamageError(f"{unsorted} changed while it was written. Check the disk, and run again.")
                    self._append(data)
        finally:
            unsorted.unlink(missing_ok=True)
        rows["offset"] = np.cumsum(rows["length"], dtype=np.uint64) - rows["length"]
        self._index.rows = bytearray(index.reseal(rows, draft))

    def _append(self, data: bytes) -> None:
        self._hash.update(data)
        self._buffer += data
        self.size += len(data)
        if len(self._buffer) >= _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        # "r+b" fails if the file was removed meanwhile, where appending would begin a new one.
        with disk_errors("write", self._staged), self._staged.open("r+b" if self._written else "wb") as file:
            file.seek(self._written)
            file.write(self._buffer)
        self._written = self.size
        self._buffer.clear()


class _IndexBuilder:
    """The rows of a tar's index. They follow from its samples' members alone, wherever those came from."""

    def __init__(self, folder: str, name: str) -> None:
        self._name, self.rows, self._is_text = name, bytearray(), folder == TEXT_FOLDER
        self.holders: dict[bytes, int] = {}  # the first row with each text embedding
        self.count = self.tensor_count = self._variants = 0

    def add(self, sample: Sample, offset: int) -> bytes:
        """Add the row of a sample at this offset of the tar, and return the sample's bytes."""
        if not self.count:
            self.tensor_count, self._variants = sample.tensor_count, count_variants(sample)
        if sample.tensor_count != self.tensor_count:
            raise ValueError(f"A sample with {sample.tensor_count} slots cannot join those with {self.tensor_count}.")
        key = sample.key.hex()
        members = (
            *_tar_member(f"{key}.safetensors", sample.tensors),
            *_tar_member(f"{key}.json", sample.json),
            *_tar_member(f"{key}.txt", sample.caption),
        )
        data = b"".join(members)
        lengths = len(sample.tensors), len(sample.json), len(sample.caption)
        location = (sample.key, sample.id, offset, len(data), *lengths, xxh3_64_intdigest(data))
        json_offset = BLOCK + padded(lengths[0])
        offsets = BLOCK, json_offset, json_offset + padded(lengths[1])
        contents = pack_contents(sample, self._variants, offsets, self.holders)
        self.rows += index.pack_row(self._name, self.count, location, sample.tensor_ids + contents)
        for id in filter(any, sample.slot_ids) if self._is_text else ():
            self.holders.setdefault(id, self.count)
        self.count += 1
        return data

    def shard(self, folder: str, size: int, tar_hash: bytes) -> Shard:
        return Shard(folder, self._name, self.count, self.tensor_count, size, tar_hash, index.VERSION, self._variants)


def is_by_key(rows: np.ndarray) -> bool:
    """Tell whether these rows are sorted by key."""
    keys = rows["key"].view("S16")
    return bool((keys[:-1] <= keys[1:]).all())


def padded(length: Length) -> Length:
    """Return the bytes that a member of this length takes in a tar, with its header."""
    return BLOCK + (length + BLOCK - 1) // BLOCK * BLOCK


def member_offset(rows: np.ndarray, member: MemberName) -> np.ndarray | int:
    """Return the offset of a member's data from the start of each row's sample."""
    earlier = MEMBERS[: MEMBERS.index(member)]
    return BLOCK + sum(padded(rows[f"{each}_length"]) for each in earlier)


def _tar_member(name: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    """Return a ustar header, the data and its padding. `tarfile` takes longer over a header than we over a sample."""
    encoded, size = name.encode(), b"%011o\0" % len(data)
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(size))
    return encoded.ljust(100, b"\0") + _OWNER + size + _TIME + checksum + _KIND, data, bytes(-len(data) % BLOCK)


def _member_key(header: bytes) -> bytes:
    return bytes.fromhex(header[:32].decode())


def _member_length(header: bytes) -> int:
    return int(header[124:135], 8)


class Recovered(NamedTuple):
    """An index that was rebuilt from its tar. `shard` equals the one that was written only if the tar is whole."""

    shard: Shard
    rows: np.ndarray  # one whose tensors are damaged has no ids

    def as_listed(self, listed: Container[Shard]) -> "Recovered | None":
        """Return it with the index version that a snapshot lists. None if it is not listed, or its tar is not whole."""
        for shard in (self.shard, legacy.with_old_index(self.shard)):
            if shard in listed:
                return Recovered(shard, self.rows)
        return None

    def write_index(self, storage: Storage, recipe: bytes) -> None:
        storage.write(self.shard.index, index.pack_header(self.shard, recipe) + index.reseal(self.rows, self.shard))


def recover(storage: Storage, folder: str, name: str) -> Recovered | None:
    """Rebuild an index from its tar, up to the first sample that cannot be parsed.

    Return None if that is the very first, or the tar is gone.
    """
    try:
        return _recover(storage, folder, name)
    except MissingError:
        return None


def _recover(storage: Storage, folder: str, name: str) -> Recovered | None:
    tar = _HashingReader(storage.blocks(f"{folder}/{name}.tar"))
    builder, intact = _IndexBuilder(folder, name), list[bool]()
    while len(intact) < index.MAX_SAMPLES:
        offset = tar.position
        found = _read_sample(tar)
        if found is None:
            break
        sample, has_its_tensors = found
        if intact and sample.tensor_count != builder.tensor_count:
            break
        builder.add(sample, offset)
        intact.append(has_its_tensors)
    if not intact:
        return None
    shard = builder.shard(folder, *tar.finish())
    rows = np.frombuffer(builder.rows, shard.row_dtype)
    rows["tensor_ids"][~np.array(intact)] = NO_ID
    return Recovered(shard, rows)


def _read_sample(tar: "_HashingReader") -> tuple[Sample, bool] | None:
    """Return the next sample, and whether its tensors have the checksum that its JSON states."""
    members = []
    try:
        for _ in MEMBERS:
            header = tar.read(BLOCK)
            length = _member_length(header)
            if not 0 <= length <= index.MAX_SAMPLE_BYTES:
                return None
            members.append(tar.read(padded(length) - BLOCK)[:length])
        key = _member_key(header)
    except ValueError:
        return None
    tensors, text, caption = members
    stated = parse_ids(text)
    if stated is None:
        return None
    tensor_count, odd_bytes = divmod(len(stated.tensor_ids), 16)
    if odd_bytes or not 0 < tensor_count <= index.MAX_TENSORS:
        return None
    return Sample(key, stated.id, stated.tensor_ids, tensors, text, caption), stated.match(tensors)


class _HashingReader:
    """A file that is read once from start to end, and hashed on the way."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._buffer, self._hash = blocks, bytearray(), xxh3_128()
        self.position = 0

    def read(self, length: int) -> bytes:
        while len(self._buffer) < length and (block := next(self._blocks, None)):
            self._buffer += block
        data = bytes(self._buffer[:length])
        del self._buffer[:length]
        self._hash.update(data)
        self.position += len(data)
        return data

    def finish(self) -> tuple[int, bytes]:
        """Read to the end, and return the size and the hash of the whole file."""
        while self.read(1 << 20):
            pass
        return self.position, self._hash.digest()
