"""Every command has the same idea of what is valid."""

import pickle
import struct
import tarfile

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import latentcache as lc
from latentcache.cache import ranges, reader
from latentcache.errors import DamageError
from latentcache.ops.copy import copy
from latentcache.storage import open_storage
from tests.caches import faults, flip_bit
from tests.synthetic import Part, write_cache


def forge_row(cache, row, field_offset, value):
    """Change four bytes of a row and give it the right checksum, as docs/format.md describes."""
    shard = cache.shard(0)
    with open(cache.storage.url(shard.index), "r+b") as file:
        file.seek(60 + 240 * row)
        data = bytearray(file.read(232))
        struct.pack_into("<I", data, field_offset, value)
        file.seek(60 + 240 * row)
        file.write(data + struct.pack("<Q", xxh3_64_intdigest(data, int(shard.name[-15:], 16) + 1 + row)))


@pytest.mark.parametrize(
    ("field_offset", "value"),
    [(32, 1 << 30), (36, 1 << 31), (48, 5000), (216, 1 << 20), (220, (1 << 32) - 1), (184, 0)],
    ids=["beyond", "negative", "json length", "slot's offset", "slot's length", "path outside the json"],
)
def test_an_impossible_row_under_a_right_checksum_is_damage_to_every_reader(tmp_path, field_offset, value):
    cache = write_cache(tmp_path / "cache", [Part(3)])
    forge_row(cache, 1, field_offset, value)
    assert [(fault.file, fault.cause) for fault in faults(tmp_path / "cache")] == [
        (cache.shard(0).index, "row 1 is damaged")
    ]
    for read in (
        lambda: list(cache.samples()),
        lambda: list(lc.LatentStream(cache, 1)),
        lambda: copy(cache, open_storage(tmp_path / "copy")),
    ):
        with pytest.raises(DamageError, match="row 1 is wrong"):
            read()


@pytest.mark.parametrize("chosen", [range(40), range(0, 40, 2), [39, 3, 3, 4, 30], []], ids=str)
@pytest.mark.parametrize("pass_bytes", [10_000, 1 << 20])
def test_any_rows_give_what_tarfile_reads_and_only_the_damaged_are_lost(tmp_path, monkeypatch, chosen, pass_bytes):
    monkeypatch.setattr(reader, "_PASS_BYTES", pass_bytes)
    cache = write_cache(tmp_path, [Part(40)], shard_samples=40)
    shard, tar = cache.shard(0), tmp_path / cache.shard(0).tar
    with tarfile.open(tar) as archive:
        members = archive.getmembers()
        data = [archive.extractfile(member).read() for member in members]
    flip_bit(tar, members[3 * 30].offset_data)
    tar.write_bytes(tar.read_bytes()[: members[3 * 38].offset_data])
    expected = [None if row in (30, 38, 39) else tuple(data[3 * row : 3 * row + 3]) for row in chosen]

    rows = reader.read_rows(cache.storage, shard)[list(chosen)]
    assert list(reader.read_members(cache.storage, shard, rows)) == expected
    assert reader.find_damaged(cache.storage, shard, rows) == [i for i, found in enumerate(expected) if not found]


def test_verify_gives_a_finding_without_its_remedy_whatever_the_path(tmp_path):
    root = tmp_path / "a. Run `b"
    table = write_cache(root, [Part(1)]).snapshot.shards.name
    (root / table).unlink()
    assert [fault.cause for fault in faults(root)] == [f"{root}/{table} is damaged: it is missing"]
    with pytest.raises(DamageError, match="verify --repair") as raised:
        lc.open(root)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize("seed", range(4))
def test_copied_ranges_are_slices_whatever_their_lengths_and_zeros(seed):
    rng, buffer = np.random.default_rng(seed), ranges.Buffers().take(2000)
    buffer[:] = rng.integers(0, 3, len(buffer))
    lengths = rng.choice([0, 1, 2, 7, 254, 255, 256, 700], 200)
    starts = rng.integers(0, 2001 - lengths)
    expected = [buffer.tobytes()[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    assert ranges.copies(buffer, np.where(lengths > 0, starts, 1 << 40), lengths) == expected
