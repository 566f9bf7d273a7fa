"""Writers beside each other and beside `gc`."""

import os
import subprocess
import sys
import time

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.cache import leases, writing
from latentcache.cache.writing import Commit
from latentcache.ops.table import add_table
from latentcache.storage import open_storage
from tests.caches import assert_fresh, encode, faults, gc
from tests.support import make_folder

ONE_SIZE = [(64, 64)]


@pytest.fixture
def cache(tmp_path):
    encode(make_folder(tmp_path / "photos", 4, ONE_SIZE), tmp_path / "cache")
    return tmp_path / "cache"


def table(name, numbers):
    return pa.table({"path": [f"{n:03}.png" for n in numbers], name: [10 * n for n in numbers]})


def values(cache, name):
    return dict(zip(*lc.open(cache).table(["path", name]).to_pydict().values(), strict=True))


def overtake(monkeypatch, other_writer):
    """Let another writer run, and then gc, just before the next snapshot's header is created."""
    create = writing.create_header

    def overtaken(storage, *arguments):
        monkeypatch.setattr(writing, "create_header", create)
        other_writer()
        gc(storage.root)
        create(storage, *arguments)

    monkeypatch.setattr(writing, "create_header", overtaken)


def test_a_table_is_applied_on_top_of_an_update_without_joining_again(cache, tmp_path, monkeypatch):
    def update():
        (tmp_path / "photos/000.png").unlink()
        (tmp_path / "photos/001.png").rename(tmp_path / "photos/renamed.png")
        encode(make_folder(tmp_path / "photos", 1, ONE_SIZE, first=7), cache)
        monkeypatch.setattr(add_table, "choose_join", None)

    overtake(monkeypatch, update)
    assert lc.add_table(cache, table("score", range(4))).snapshot == 3
    assert values(cache, "score") == {"renamed.png": 10, "002.png": 20, "003.png": 30, "007.png": None}
    gc(cache)
    assert_fresh(tmp_path / "photos", cache)


def test_two_tables_for_one_field_both_count(cache, monkeypatch):
    overtake(monkeypatch, lambda: lc.add_table(cache, table("score", [2, 3])))
    lc.add_table(cache, table("score", [0, 1]))
    assert values(cache, "score") == {f"{n:03}.png": 10 * n for n in range(4)} and faults(cache) == []


def test_a_field_stays_dropped_when_a_table_is_added_beside(cache, monkeypatch):
    lc.add_table(cache, table("old", range(4)))
    overtake(monkeypatch, lambda: lc.drop(cache, "old"))
    lc.add_table(cache, table("new", range(4)))
    assert list(lc.open(cache).fields.added) == ["new"] and faults(cache) == []


def test_gc_spares_what_a_running_writer_needs_until_it_ends(cache):
    with Commit.open_existing(cache, leased=True) as commit:
        own = cache / f"shards/64x64/{commit.generation:08x}{'a' * 24}.tar"
        own.write_bytes(b"not yet listed")
        lc.add_table(cache, table("score", range(4)))
        gc(cache)
        assert own.exists() and len(list(commit.cache.samples())) == 4
    gc(cache)
    assert not own.exists() and not (cache / "snapshots/000001.json").exists() and faults(cache) == []


@pytest.mark.parametrize("end", ["killed", "silent"])
def test_the_lease_of_a_writer_that_is_gone_holds_nothing(cache, end):
    if end == "killed":
        if sys.platform != "linux":
            pytest.skip("only Linux tells whether a process is of this machine")
        take = "from latentcache.cache.writing import Commit; import os, sys; Commit.open_existing(sys.argv[1], True)"
        subprocess.run([sys.executable, "-c", f"{take}; os._exit(0)", cache], check=True)
    else:
        open_storage(cache).write(name := f"writers/{1:08x}{'0' * 24}.lease", b"elsewhere 1\n")
        assert list(leases.running_writers(open_storage(cache))) == [(name, 1)]
        os.utime(cache / name, (0, time.time() - 3700))
    assert len(list(cache.glob("writers/*"))) == 1
    lc.add_table(cache, table("score", range(4)))
    gc(cache)
    assert not list(cache.glob("writers/*")) and not (cache / "snapshots/000001.json").exists()


def test_a_writer_that_slept_past_its_lease_does_not_publish(cache, monkeypatch):
    def while_asleep():
        later = time.time() + 4000
        monkeypatch.setattr(time, "time", lambda: later)
        lc.add_table(cache, table("other", range(4)))

    overtake(monkeypatch, while_asleep)
    with pytest.raises(lc.LatentCacheError, match=r"suspended too long.*run the same command again"):
        lc.add_table(cache, table("score", range(4)))
    assert list(lc.open(cache).fields.added) == ["other"] and faults(cache) == []
