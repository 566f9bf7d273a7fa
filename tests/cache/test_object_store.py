import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import latentcache as lc
import latentcache.pipeline  # before a test replaces a function that it imports by name
from latentcache.cache import writing
from latentcache.ops.gc import collect, find_garbage
from latentcache.ops.repair import repair
from latentcache.ops.verify import verify
from latentcache.storage import open_storage
from tests.caches import assert_same, by_path, contents, copy_cache, encode, faults, flip_bit
from tests.minio import minio  # noqa: F401
from tests.support import make_folder


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("minio").bucket()


def test_tars_in_one_bucket_encode_into_another_across_a_restart(minio, tmp_path, monkeypatch):  # noqa: F811
    from latentcache.pipeline.worker import OpenShards

    source, cache = open_storage(minio.bucket()), f"{minio.bucket()}/cache"
    (tars := tmp_path / "tars").mkdir()
    for number in range(3):
        with tarfile.open(tars / f"{number}.tar", "w") as tar:
            for path in sorted(make_folder(tmp_path / f"{number}", 10, first=10 * number).iterdir()):
                tar.add(path, path.name)
        source.write(f"{number}.tar", (tars / f"{number}.tar").read_bytes())
    encode(tars, tmp_path / "local")

    revival, add = threading.Timer(1, minio.start), OpenShards.add

    def add_after_killing_the_server(*arguments):
        if revival.ident is None:
            minio.stop()
            revival.start()
        add(*arguments)

    monkeypatch.setattr(OpenShards, "add", add_after_killing_the_server)
    assert encode(source.root, cache, batch_size=1, shard_megabytes=0.02).encoded == 30
    revival.join()
    assert_same(contents(cache), contents(tmp_path / "local"))
    assert sorted(path for b in lc.LatentStream(cache, batch_size=4) for path in b["paths"]) == sorted(by_path(cache))
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # it may hold a connection to another test's server
    assert len(list(lc.open(cache).webdataset())) == 30
    assert not encode(source.root, cache).published
    assert encode(tars, tmp_path / "reused", reuse=cache).encoded == 0


def test_of_two_writers_racing_to_publish_one_wins(place, tmp_path, monkeypatch):
    sources = [make_folder(tmp_path / name, count) for name, count in (("a", 5), ("b", 7))]
    both_ready, check = threading.Barrier(2, timeout=60), writing.require_generation
    monkeypatch.setattr(writing, "require_generation", lambda *arguments: (check(*arguments), both_ready.wait()))
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(encode, source, place) for source in sources]
    [loser], [winner] = [r.exception() for r in runs if r.exception()], [r.result() for r in runs if not r.exception()]
    assert "Another writer" in str(loser)
    assert len(contents(place)) == winner.samples and faults(place) == []


def test_repair_and_gc(place, tmp_path):
    source, storage = make_folder(tmp_path / "photos", 6), open_storage(place)
    encode(source, place)
    tar = lc.open(place).shard(0).tar
    data = bytearray(b"".join(storage.blocks(tar)))
    data[900] ^= 1
    storage.write(tar, bytes(data))
    assert repair(storage, verify(storage)).lost == 1
    assert encode(source, place).encoded == 1
    collect(storage, find_garbage(storage, grace_days=0))
    assert len(list(storage.entries("shards"))) == 6 and len(contents(place)) == 6 and faults(place) == []


def test_copy_sends_only_what_is_missing_and_publishes_last(place, tmp_path):
    source, cache = make_folder(tmp_path / "photos", 6), tmp_path / "cache"
    encode(source, cache, tag="first")
    assert copy_cache(cache, place).shards_sent == 3
    (source / "000.txt").write_text("edited")
    encode(source, cache)
    [new] = set(lc.open(cache).listed()) - set(lc.open(cache, 1).listed())
    flip_bit(cache / new.tar, 900)
    with pytest.raises(lc.LatentCacheError, match="damaged"):
        copy_cache(cache, place)
    assert lc.open(place).snapshot.number == 1
    flip_bit(cache / new.tar, 900)
    assert [copy_cache(cache, place).shards_sent for _ in range(2)] == [1, 0]
    assert lc.open(place).snapshot.checksum == lc.open(cache).snapshot.checksum
    assert_same(contents(place, "first"), contents(cache, 1))
    assert_same(contents(place), contents(cache))
    assert faults(place) == []
    encode(make_folder(tmp_path / "other", 2), tmp_path / "unrelated")
    with pytest.raises(lc.LatentCacheError, match="holds another cache"):
        copy_cache(tmp_path / "unrelated", place)
