"""Streaming from a real MinIO server, and over HTTP."""

import threading
from pathlib import Path

import pytest

from latentcache import LatentStream
from latentcache.cache import Cache
from latentcache.storage import open_storage
from tests.minio import minio  # noqa: F401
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
