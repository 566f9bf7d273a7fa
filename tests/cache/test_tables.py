"""The shard table: what it carries, and what it refuses."""

from dataclasses import replace

import pytest

import latentcache as lc
from latentcache.cache import Cache, tables
from latentcache.cache.writing import Change, Commit
from tests.caches import faults
from tests.synthetic import Part, description, publish, write_cache


@pytest.fixture
def cache(tmp_path):
    return write_cache(tmp_path, [Part(3)], features=["dino"])


def test_a_bucket_may_have_frames(tmp_path):
    def describe(number, bucket, variants):
        return description(number, bucket[:2], variants) | {"fps": 16.0, "frame_start": 3}

    cache = write_cache(tmp_path, [Part(2, (32, 16, 81)), Part(1), Part(3, (32, 16, 33))], describe=describe)
    assert cache.buckets == cache.snapshot.buckets == {"32x16": 1, "32x16x33": 3, "32x16x81": 2}
    assert [url.split("/")[-2] for url in cache.shard_urls("32x16x81")] == ["32x16x81"]
    assert cache.table()["frames"].to_pylist() == [81, 81, 1, 33, 33, 33] and faults(tmp_path) == []


def test_a_table_may_be_empty(cache, tmp_path):
    empty = publish(tmp_path, cache.snapshot, [], {column: rows[:0] for column, rows in cache.column_tables.items()})
    assert (len(empty), empty.buckets, empty.size, empty.listed()) == (0, {}, 0, [])


@pytest.mark.parametrize(("name", "value"), [("frames", 0), ("frames", 2**31), ("version", 3), ("variants", 999)])
def test_a_shard_out_of_range_is_refused(cache, tmp_path, name, value):
    cache.shards[name] = value
    with pytest.raises(lc.LatentCacheError, match="out of range"):
        publish(tmp_path, cache.snapshot, cache.shards)


@pytest.mark.parametrize(("name", "value"), [("lacking", 4), ("tensor_count", 2**31), ("version", 0), ("size", 1)])
def test_a_column_shard_out_of_range_is_refused(cache, name, value):
    next(iter(cache.column_tables.values()))[name] = value
    Commit(cache.storage, 1, cache).publish(Change(cache.snapshot, cache.shards, [], cache.column_tables), always=True)
    with pytest.raises(lc.LatentCacheError, match="out of range"):
        Cache(cache.storage)


def test_no_more_columns_are_published_than_can_be_read(cache):
    [(column, rows)] = cache.column_tables.items()
    columns = [replace(column, name=f"dino{number}") for number in range(65)]
    with pytest.raises(lc.LatentCacheError, match="at most 64 columns"):
        Commit.open_existing(cache).amend(dict.fromkeys(columns, rows))
    Commit.open_existing(cache).amend(dict.fromkeys(columns[:64], rows))
    assert len(Cache(cache.storage).column_tables) == 64


def test_a_lost_sample_is_known_by_its_flag_and_in_an_older_list_by_its_reason(cache):
    def read(data):
        file = tables.write_table(cache.storage, 0, "skipped", data, data.count(b"\n"))
        return list(tables.read_skipped(cache.storage, file))

    old = b'["a", "its stored copy was damaged; encode again to restore it", null]\n["b", "empty", "00"]\n'
    lost, empty = read(old)
    assert lost.lost and not empty.lost
    assert tables.skipped_bytes([lost, empty], version=2) == old  # as in a copy, which keeps its format
    changed = [replace(lost, lost=False), replace(empty, lost=True)]
    assert read(tables.skipped_bytes(changed)) == changed
