"""Streaming from a real MinIO server, and over HTTP."""

import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from latentcache import LatentCacheError, LatentStream
from latentcache.cache import Cache
from latentcache.ops.verify import verify
from latentcache.storage import open_storage
from tests.minio import minio  # noqa: F401
from tests.stream.filtering.rated import rated_cache
from tests.support import run
from tests.synthetic import Part, assert_same, assert_true_latents, real, write_cache
from tests.web import serving, serving_as_hub

pytestmark = pytest.mark.filterwarnings("ignore:.*padding")


def test_a_restart_in_mid_epoch_loses_and_repeats_nothing(minio):  # noqa: F811
    cache = write_cache(f"{minio.bucket()}/cache", [Part(50, (1024, 512)), Part(30, (512, 1024))])
    stream, batches = LatentStream(cache.storage.root, 2, read_ahead_mb=1), []
    starter = threading.Timer(0.5, minio.start)
    for batch in stream:
        batches.append(batch)
        if stream.step == 10:
            minio.stop()
            starter.start()
    assert minio.process.poll() is None  # the epoch could not end without the server
    starter.join()
    assert sorted(real(batches)) == list(range(80))
    assert_true_latents(batches)


def test_stats_count_what_the_server_saw_and_a_hung_read_is_made_again(plain, monkeypatch, caplog):
    monkeypatch.setattr("latentcache.storage.retries.HUNG_SECONDS", 0.5)
    with serving(Path(plain.storage.root)) as server:
        stream = LatentStream(server.url, 3, rank=0, world_size=2, snapshot=1)
        assert stream.stats() == {"samples": 0, "bytes": 0, "requests": 0, "retries": 0, "wait_seconds": 0}
        server.requests, server.sent = [], []
        server.faults += [503, "stall"]
        batches = list(stream)
        stats = stream.stats()
    assert_same(batches, LatentStream(plain, 3, rank=0, world_size=2))
    assert stats["samples"] == len(real(batches)) and stats["requests"] == len(server.requests)
    assert stats["retries"] >= 2 and 0.4 < stats["wait_seconds"] < 20  # a stall is given up after 30 s
    assert stats["bytes"] == sum(server.sent) or stats["retries"] > 2  # a busy machine may look like a stall
    assert "HTTP 503. Trying again" in caplog.text and "so it was made a second time" in caplog.text


def test_stats_on_a_disk_leave_out_other_streams_and_the_training_step(plain):
    stream, other = LatentStream(plain, 20), LatentStream(plain, 20)
    started = time.perf_counter()
    for _ in stream:
        time.sleep(0.05)
    stats, seconds = stream.stats(), time.perf_counter() - started
    assert stats["samples"] == 40 and 0 < stats["wait_seconds"] < seconds - 0.05 * len(stream)
    assert 40 * 64 < stats["bytes"] < 1.2 * plain.size and stats["requests"] > 0 == stats["retries"]
    assert not any(other.stats().values())


def test_http_gives_the_batches_of_the_disk(rich):
    with serving(Path(rich.storage.root)) as server:
        assert_same(LatentStream(server.url, 4, posterior="sample"), LatentStream(rich, 4, posterior="sample"))


def test_a_cache_on_the_hub_streams_within_its_quota_and_says_first_to_copy_it(plain, tmp_path, caplog):
    with serving_as_hub(Path(plain.storage.root), tmp_path / "hub") as server:
        stream = LatentStream("hf://datasets/me/set", 40, threads=1)
        assert caplog.messages[0].endswith("latentcache copy hf://datasets/me/set FOLDER")
        server.quota = 5
        assert_same(stream, LatentStream(plain, 40))
        server.quota = None
        assert run("copy", "hf://datasets/me/set", tmp_path / "copy").returncode == 0
    assert_same(LatentStream(tmp_path / "copy", 40), LatentStream(plain, 40))


def test_leaving_a_loop_does_not_wait_for_a_server_that_is_down(plain, monkeypatch):
    monkeypatch.setenv("LATENTCACHE_RETRY_SECONDS", "1e9")
    with serving(Path(plain.storage.root)) as server:
        for _ in LatentStream(server.url, 1):
            server.faults += [503] * 10_000
            while len(server.faults) > 9_990:
                server.closing.wait(0.01)
            break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("latentcache")]


@pytest.mark.parametrize(("world_size", "most_requests"), [(2, 0.3), (256, 2)])
def test_all_ranks_together_download_the_cache_once(tmp_path, monkeypatch, world_size, most_requests):
    """The stream takes this disk for a remote store. tools/benchmarks/stream_remote.py counts at a real server."""
    write_cache(tmp_path, [Part(6200, (256, 256)), Part(2100, (128, 512))], shard_samples=2000)
    storage, sizes = open_storage(tmp_path), []
    cache, read = Cache(storage), storage.read
    monkeypatch.setattr(storage, "remote", True)
    monkeypatch.setattr(storage, "read", lambda *request: (data := read(*request), sizes.append(len(data)))[0])
    seen = [n for rank in range(world_size) for n in real(LatentStream(cache, 4, rank=rank, world_size=world_size))]
    assert sorted(seen) == list(range(8300))
    assert sum(sizes) < 1.1 * sum(entry.size for entry in storage.entries())
    assert len(sizes) < most_requests * 8300


def test_a_filter_and_its_stored_selection_work_on_s3(minio, caplog):  # noqa: F811
    bucket = minio.bucket()
    cache = rated_cache(f"{bucket}/cache", [Part(30)])
    filtered = LatentStream(cache, 3, where="number % 5 = 0", rank=0, world_size=2)
    assert "every rank reads the filter's fields" in caplog.text
    filtered.save_selection(f"{bucket}/fifth.selection")
    stored = LatentStream(cache, 3, selection=f"{bucket}/fifth.selection", rank=1, world_size=2)
    assert sorted(real(filtered) + real(stored)) == list(range(0, 30, 5))


def test_a_remote_filter_downloads_only_the_selected_samples(tmp_path, monkeypatch):
    """Neighbours are near enough to share a request, which must not take in those between them."""
    cache = rated_cache(tmp_path, [Part(2400, (128, 128))], shard_samples=600)
    stream, sizes, read = LatentStream(cache, 16, where="number % 2 = 0"), Counter(), cache.storage.read

    def counting(name, start, stop):
        sizes[name, start] += len(data := read(name, start, stop)) * name.endswith(".tar")
        return data

    monkeypatch.setattr(cache.storage, "remote", True)
    monkeypatch.setattr(cache.storage, "read", counting)
    assert sorted(real(stream)) == list(range(0, 2400, 2))
    assert 0.4 < sizes.total() / cache.shards["size"].sum() < 0.51


def test_a_public_bucket_that_denies_missing_files_streams(rich):
    with serving(Path(rich.storage.root)) as server:
        server.missing = 403
        assert_same(LatentStream(server.url, 4), LatentStream(rich, 4))
        assert verify(open_storage(server.url)).faults == []
        with pytest.raises(LatentCacheError, match=r"access denied.*and that it exists"):
            Cache(f"{server.url}/elsewhere")
        opened = Cache(server.url)
        server.faults += [403, 403]  # it has been made private, which is no damage
        with pytest.raises(LatentCacheError, match="access denied"):
            next(opened.samples())
