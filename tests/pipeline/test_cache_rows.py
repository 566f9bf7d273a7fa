"""Rows that are taken from caches through the commit loop."""

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.cache.fields import sql
from latentcache.cache.writing import Commit
from latentcache.executors import choice, processes
from latentcache.pipeline import loop
from latentcache.pipeline.cache_rows import CacheRows
from latentcache.pipeline.row_writer import RowWriter
from tests.caches import assert_same, contents, encode, faults, files, flip_bit
from tests.support import make_folder


@pytest.fixture
def cache(tmp_path):
    """Several shards, with a feature and an added field."""
    colour = lc.Feature(lambda pixels: pixels.float().mean((2, 3)), 1)
    source = make_folder(tmp_path / "photos", 12, [(64, 64)])
    encode(source, cache := tmp_path / "cache", shard_megabytes=0.01, features={"colour": colour})
    lc.add_table(cache, pa.table({"key": lc.open(cache).table()["key"], "score": range(12)}), on="key")
    return cache


def keep_where(cache, condition):
    with Commit.open_existing(cache) as commit, RowWriter(commit) as writer:
        rows = CacheRows(commit.cache, selection=sql.select(commit.cache.fields, condition))
        return commit.publish(writer.keep(rows))


def values(cache):
    opened = lc.open(cache)
    rows = opened.table(["key", "score"]).to_pylist()
    return {row["key"]: (row["score"], opened[row["key"]].column("colour")["feature"].tolist()) for row in rows}


def test_a_filter_on_a_caches_own_rows_rewrites_only_the_shards_that_lose_one(cache):
    before, samples, expected = lc.open(cache), contents(cache), values(cache)
    gone = before.table()["key"][5].as_py()
    assert keep_where(cache, "score <> 5") == (3, True)
    del samples[gone], expected[gone]
    assert_same(contents(cache), samples)
    assert values(cache) == expected and faults(cache) == []
    assert len(before.shards) > 2
    assert len(set(lc.open(cache).listed()) - set(before.listed())) == 2  # its latents' shard, and its feature's

    state = files(cache)
    assert keep_where(cache, "score <> 5") == (3, False)
    assert files(cache) == state


def test_worker_processes_write_the_same_shards(cache, tmp_path, monkeypatch):
    def tars(name):
        lc.merge(cache, tmp_path / name, where="score % 3 > 0", progress=False)
        return {file: data for file, data in files(tmp_path / name).items() if file.endswith(".tar")}

    expected, calls, call = tars("here"), [], processes.ProcessLink.call
    monkeypatch.setattr(loop, "_SHARDS_WORTH_WORKERS", 0)
    monkeypatch.setattr(choice, "usable_cores", lambda: 2)
    monkeypatch.setattr(processes.ProcessLink, "call", lambda link, task: calls.append(task) or call(link, task))
    assert tars("elsewhere") == expected
    assert len(calls) == len(expected) and faults(tmp_path / "elsewhere") == []


def test_a_large_merge_into_memory_or_out_of_it_stays_in_this_process(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SHARDS_WORTH_WORKERS", 0)
    monkeypatch.setattr(choice, "usable_cores", lambda: 2)
    lc.merge(cache, in_memory := f"memory://{tmp_path.name}/merged", where="score % 3 > 0", progress=False)
    assert lc.merge(in_memory, tmp_path / "back", where="score % 3 > 1", progress=False).shards_packed
    assert values(tmp_path / "back") == {key: value for key, value in values(cache).items() if value[0] % 3 > 1}


def test_a_merge_replaces_its_damaged_skip_list(cache, tmp_path):
    (tmp_path / "photos/broken.png").write_bytes(b"no picture")
    encode(tmp_path / "photos", other := tmp_path / "other")
    lc.merge(other, merged := tmp_path / "merged", progress=False)
    flip_bit(merged / lc.open(merged).snapshot.skipped.name, 3)
    assert lc.merge(other, merged, progress=False).published
    assert [skip.path for skip in lc.open(merged).skipped()] == ["broken.png"]
