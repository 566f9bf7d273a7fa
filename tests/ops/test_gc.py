import os
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.ops.copy import copy
from latentcache.ops.gc import collect, find_garbage
from latentcache.storage import open_storage
from tests.caches import contents, encode, faults, files, flip_bit, mend
from tests.support import make_folder, picture


@pytest.fixture
def cache(tmp_path):
    source = make_folder(tmp_path / "photos", 3)
    for number in range(1, 5):
        (source / "000.txt").write_text(f"edit {number}")
        encode(source, tmp_path / "cache", tag="kept" if number == 2 else None)
    return tmp_path / "cache"


def gc(cache, **options):
    collect(storage := open_storage(cache), find_garbage(storage, **options))
    return sorted(int(path.stem) for path in cache.glob("snapshots/0*.json"))


def test_what_gc_spares(cache):
    assert gc(cache) == [1, 2, 3, 4]
    assert gc(cache, keep=2, grace_days=0) == [2, 3, 4]
    assert gc(cache, grace_days=0) == [2, 4]
    assert [len(contents(cache, snapshot)) for snapshot in ("kept", 4)] == [3, 3]
    assert len(list(cache.glob("shards/*/*.tar"))) == 4 and len(list(cache.glob("tables/*"))) == 4
    assert faults(cache) == []
    with pytest.raises(lc.LatentCacheError, match="gc may have removed it"):
        lc.open(cache, 1)


def test_it_says_which_snapshots_may_hold_removed_samples_and_until_when(cache):
    def said(*options):
        return " ".join(CliRunner().invoke(app, ["gc", str(cache), *options]).output.split())

    assert "Removed samples" not in said("--grace", "inf")
    lc.remove(cache, "path = '001.png'", progress=False)
    end = datetime.fromtimestamp(lc.open(cache).snapshot.created, UTC) + timedelta(days=14)
    assert f"Snapshot 4 stays: it is superseded within the grace period, until {end:%Y-%m-%d}" in said()
    assert said().endswith("be in snapshot 1, snapshot 2, snapshot 3, snapshot 4. --grace 0 ends the grace period now.")
    assert said("--grace", "0").endswith("Removed samples may still be in snapshot 2.")


def test_grace_counts_from_when_a_snapshot_was_superseded(cache, tmp_path, monkeypatch):
    later = time.time() + 15 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    (tmp_path / "photos/000.txt").write_text("a fortnight later")
    assert encode(tmp_path / "photos", cache).reclaimable_bytes > 0
    assert gc(cache) == [2, 4, 5]


def test_grace_in_a_copy_counts_from_when_the_next_snapshot_arrived(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        long_ago = time.time() - 20 * 86_400
        patch.setattr(time, "time", lambda: long_ago)
        for count in (2, 3):
            encode(make_folder(tmp_path / "photos", count), tmp_path / "cache")
    for number in (1, 2):
        copy(lc.open(tmp_path / "cache", number), open_storage(tmp_path / "copy"))
    assert gc(tmp_path / "copy") == [1, 2]


def test_gc_deletes_only_our_files(cache):
    foreign = ["notes.txt", "shards/64x64/mine.tar", "snapshots/old.json", "tables/results.csv", "text/a.idx"]
    for name in foreign:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("mine")
        os.utime(cache / name, (0, 0))
    gc(cache, grace_days=0)
    assert all((cache / name).exists() for name in foreign)


def test_gc_refuses_a_folder_that_is_not_a_cache(tmp_path):
    folder = make_folder(tmp_path / "photos")
    (folder / "snapshots").mkdir()
    (folder / "snapshots/000001.json").write_text("{}")
    before = files(folder)
    with pytest.raises(lc.LatentCacheError, match="not a cache"):
        gc(folder, grace_days=0)
    assert files(folder) == before


@pytest.mark.parametrize("repaired", ["without loss", "and restored", "in an old snapshot"])
def test_values_that_an_edit_dropped_are_not_blamed_on_a_repair(tmp_path, repaired):
    source, cache = make_folder(tmp_path / "photos", 3, sizes=[(64, 64)]), tmp_path / "cache"
    encode(source, cache)
    lc.add_table(cache, pa.table({"path": ["000.png", "001.png", "002.png"], "score": [1, 2, 3]}))
    [tar] = cache.glob("shards/*/*.tar")

    def edit():
        picture(64, 64, 9).save(source / "000.png")
        assert encode(source, cache).fields_dropped == 1

    if repaired == "in an old snapshot":
        edit()
    flip_bit(tar, 1000 if repaired == "and restored" else -1)
    assert mend(cache).lost == (repaired == "and restored")
    if repaired != "in an old snapshot":
        encode(source, cache)
        edit()
    assert gc(cache, grace_days=0) == [lc.open(cache).snapshot.number]
