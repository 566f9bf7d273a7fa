import json
import os
import pickle
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.storage.backends import S3
from latentcache.storage.remote import RemoteStorage
from tests.minio import minio  # noqa: F401
from tests.support import need
from tests.web import serving, serving_as_hub


@pytest.fixture
def s3(minio):  # noqa: F811
    return RemoteStorage(f"{minio.bucket()}/some/cache")


@pytest.fixture(params=["s3", "memory", "local"])
def store(request, tmp_path):
    """`local://` is fsspec's own file system for a disk, which has real folders as SFTP and HDFS do."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return RemoteStorage(f"{request.param}://{tmp_path}/some/cache")


def read_each(storage, name, ranges):
    return [storage.read(name, start, stop) for start, stop in ranges]


def test_files_round_trip(store):
    name = "a b/ü+%20#.bin" if os.name == "nt" else "a b/ü+%20#?.bin"  # Windows forbids ? in names
    store.write(name, b"0123456789")
    assert read_each(store, name, [(2, 5), (8, 99), (10, 12), (3, 3)]) == [b"234", b"89", b"", b""]
    staged = store.staging_path("a/empty")
    staged.write_bytes(b"")
    store.commit(staged, "a/empty")
    assert not staged.exists()
    assert store.read("a/empty", 0, 5) == b""
    assert {(entry.name, entry.size) for entry in store.entries()} == {(name, 10), ("a/empty", 0)}
    assert [entry.name for entry in store.entries("a")] == ["a/empty"]
    assert store.exists(name) and not store.exists("a")
    pickle.loads(pickle.dumps(store)).delete(name)
    store.delete(name)
    assert not store.exists(name) and not list(store.entries("a b"))


def staged_file(storage, megabytes):
    data = random.Random(megabytes).randbytes(megabytes << 20) + b"end"
    (staged := storage.staging_path("large")).write_bytes(data)
    return staged, data


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("latentcache.storage.backends.LARGEST_PUT", 6 << 20)
    monkeypatch.setattr("latentcache.storage.backends.PART_BYTES", 5 << 20)  # the least that S3 takes


@pytest.mark.parametrize("in_parts", [False, True])
def test_an_upload_is_not_held_in_memory(s3, request, in_parts):
    if in_parts:
        request.getfixturevalue("small_parts")
    s3.write("small", b"to connect")
    staged, data = staged_file(s3, 60)
    tracemalloc.start()
    try:
        s3.commit(staged, "large")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(data) / 2 and b"".join(s3.blocks("large")) == data and not staged.exists()
    assert next(entry for entry in s3.entries() if entry.name == "large").etag.endswith('-13"') == in_parts


@pytest.mark.parametrize(
    ("lost", "megabytes"), [("put_object", 1), ("upload_part", 11), ("complete_multipart_upload", 11)]
)
def test_an_upload_outlasts_a_lost_reply(s3, small_parts, monkeypatch, lost, megabytes):
    call, made = S3._call, []

    def lose_one_reply(self, method, **arguments):
        made.append(method)
        reply = call(self, method, **arguments)
        if method == lost and made.count(lost) == 1:
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(S3, "_call", lose_one_reply)
    staged, data = staged_file(s3, megabytes)
    s3.commit(staged, "large")
    assert made.count(lost) == (4 if lost == "upload_part" else 2) and b"".join(s3.blocks("large")) == data


def test_an_interrupted_upload_leaves_no_object_and_no_parts(s3, small_parts, monkeypatch):
    call, open_uploads = S3._call, []

    def uploads():
        return call(s3._backend(), "list_multipart_uploads", Prefix="some/cache/large").get("Uploads", [])

    def interrupt(self, method, **arguments):
        if arguments.get("PartNumber") == 2:
            open_uploads.extend(uploads())
            raise KeyboardInterrupt
        return call(self, method, **arguments)

    monkeypatch.setattr(S3, "_call", interrupt)
    staged, _ = staged_file(s3, 11)
    with pytest.raises(KeyboardInterrupt):
        s3.commit(staged, "large")
    staged.unlink()
    assert len(open_uploads) == 1 and not uploads() and not s3.exists("large")


def test_one_of_many_racing_creators_wins(s3):
    with ThreadPoolExecutor(8) as pool:
        for round_ in range(5):
            assert sum(pool.map(s3.create, [str(round_)] * 8, [b"the same"] * 8)) == 1


def test_missing_and_denied_fail_by_name(s3, monkeypatch):
    with pytest.raises(MissingError, match="some/cache/nothing"):
        s3.read("nothing", 0, 1)
    with pytest.raises(MissingError, match="bucket does not exist"):
        RemoteStorage("s3://no-such-bucket").write("a", b"")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for call in (lambda s: s.read("a", 0, 1), lambda s: s.exists("a"), lambda s: list(s.entries("a"))):
        with pytest.raises(LatentCacheError, match="some/cache/a: access denied"):
            call(RemoteStorage(s3.root))


def test_a_restart_is_outlasted(s3, minio):  # noqa: F811
    s3.write("a", b"kept")
    minio.stop()
    starter = threading.Timer(0.5, minio.start)
    starter.start()
    assert s3.read("a", 0, 9) == b"kept"
    starter.join()


@pytest.mark.parametrize(
    ("address", "message"),
    [("s4://bucket/cache", "no protocol 's4'"), ("s3://", "whole address"), ("simplecache::memory://cache", "chain")],
)
def test_a_wrong_address_is_refused(address, message):
    with pytest.raises(UsageError, match=message):
        RemoteStorage(address)


@pytest.mark.skipif(bool(find_spec("adlfs")), reason="adlfs is installed")
def test_a_missing_plug_in_is_named():
    with pytest.raises(LatentCacheError, match=r"az:// needs an fsspec plug-in .* Install adlfs"):
        RemoteStorage("az://container/cache")


def test_a_listing_has_ages_and_sees_other_writers(store):
    assert not list(store.entries("a"))
    RemoteStorage(store.root).write("a/b/c", b"x")
    (entry,) = store.entries("a")
    assert entry.name == "a/b/c" and not list(store.entries("a/b/c"))
    assert time.time() - 600 < entry.modified and list(store.entries()) == [entry]


def test_create_never_replaces_a_file(store):
    assert store.create("a/b", b"first")
    assert not store.create("a/b", b"second") and not RemoteStorage(store.root).create("a/b", b"third")
    assert store.read("a/b", 0, 99) == b"first"


def test_listings_are_paged_and_never_cached(s3, monkeypatch):
    call = S3._call
    small_pages = {"list_objects_v2": {"MaxKeys": 3}}
    monkeypatch.setattr(S3, "_call", lambda self, name, **rest: call(self, name, **rest, **small_pages.get(name, {})))
    assert not list(s3.entries("many"))
    for number in range(8):
        RemoteStorage(s3.root).write(f"many/{number}", b"x")
    s3.write("many-more/8", b"x")
    entries = list(s3.entries("many"))
    assert sorted(entry.name for entry in entries) == [f"many/{number}" for number in range(8)]
    assert all(entry.etag and abs(entry.modified - time.time()) < 600 for entry in entries)


@pytest.mark.parametrize("rival", [False, True])
def test_create_knows_its_own_object_after_a_lost_reply(s3, monkeypatch, rival):
    put, lost = S3.put, []

    def lose_the_first_reply(self, name, data, writer=None):
        if not lost:
            lost.append(put(self, name, data, "a rival with the same bytes" if rival else writer))
            raise ConnectionResetError
        put(self, name, data, writer)

    monkeypatch.setattr(S3, "put", lose_the_first_reply)
    assert s3.create("snapshot", b"header") is not rival
    assert s3.read("snapshot", 0, 99) == b"header"


def test_a_store_that_ignores_the_condition_is_refused(s3, monkeypatch):
    put = S3.put
    monkeypatch.setattr(S3, "put", lambda self, name, data, writer=None: put(self, name, data))
    s3.write("old", b"old")
    assert not s3.create("old", b"new") and s3.read("old", 0, 9) == b"old"
    with pytest.raises(LatentCacheError, match="no conditional put"):
        s3.create("new", b"new")
    assert not s3.exists("new")


def test_a_public_bucket_needs_no_credentials(s3, monkeypatch, tmp_path):
    s3.write("a", b"public")
    bucket = s3.root.split("/")[2]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    s3._backend()._call("put_bucket_policy", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    for name in [name for name in os.environ if name.startswith("AWS_") and "ENDPOINT" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert RemoteStorage(s3.root).read("a", 0, 9) == b"public"


@pytest.fixture
def web(tmp_path):
    need("aiohttp")
    (tmp_path / "a b#").write_bytes(b"0123456789")
    (tmp_path / "empty").touch()
    with serving(tmp_path) as server:
        yield server


@pytest.mark.parametrize("ranges", [True, False])
def test_http_reads_ranges_even_from_a_server_that_ignores_them(web, ranges, caplog):
    web.ranges, storage = ranges, RemoteStorage(web.url)
    assert read_each(storage, "a b#", [(0, 2), (2, 5), (8, 99), (10, 12)]) == [b"01", b"234", b"89", b""]
    assert storage.exists("empty") and not storage.exists("nothing")
    assert ("ignores range requests" in caplog.text) != ranges
    with pytest.raises(LatentCacheError, match="can only be read"):
        storage.create("new", b"")
    with pytest.raises(LatentCacheError, match="no listings"):
        list(storage.entries())


def test_what_passes_is_retried_and_what_does_not_is_asked_once(web, monkeypatch):
    monkeypatch.setattr("latentcache.storage.backends.SILENCE_SECONDS", 0.3)
    storage = RemoteStorage(web.url)
    web.faults += [503, 429, "cut", "stall"]
    assert storage.read("a b#", 0, 10) == b"0123456789" and not web.faults
    for status, message in ((403, "a b#: access denied"), (404, "a b# does not exist"), (400, "a b#: HTTP 400")):
        web.faults.append(status)  # a second attempt would succeed
        with pytest.raises(LatentCacheError, match=message):
            RemoteStorage(web.url).read("a b#", 0, 10)


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_read_that_hangs_is_overtaken_by_a_second(web, monkeypatch, caplog, scheme):
    monkeypatch.setattr("latentcache.storage.retries.HUNG_SECONDS", 0.3)
    if scheme == "s3":
        need("s3fs")
        dummies = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        for name, value in {"ENDPOINT_URL": web.url, "ENDPOINT_URL_S3": web.url, **dummies}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
    (web.folder / "bucket").mkdir()
    (web.folder / "bucket/file").write_bytes(b"0123456789")
    storage = RemoteStorage("s3://bucket" if scheme == "s3" else f"{web.url}/bucket")
    web.faults.append("stall")
    started = time.monotonic()
    assert storage.read("file", 2, 5) == b"234" and time.monotonic() - started < 20
    assert web.requests == ["/bucket/file"] * 2 and "bucket/file had no answer after 0.3 s" in caplog.text


def test_every_retry_is_logged_and_few_are_warnings(web, caplog):
    caplog.set_level("DEBUG", "latentcache")
    web.faults += [503, 500]
    RemoteStorage(web.url.replace("//", "//me:secret@")).read("a b#", 0, 2)
    assert [record.levelname for record in caplog.records] == ["WARNING", "DEBUG"]
    assert "HTTP 500" in caplog.messages[1] and "secret" not in caplog.text


def test_retries_end(web, monkeypatch):
    monkeypatch.setenv("LATENTCACHE_RETRY_SECONDS", "0.2")
    web.faults += [500] * 99
    with pytest.raises(LatentCacheError, match=r"a b#: HTTP 500\. Gave up .* LATENTCACHE_RETRY_SECONDS"):
        RemoteStorage(web.url).read("a b#", 0, 10)


def test_a_used_up_quota_is_waited_out_beyond_the_patience_for_failures(web, monkeypatch, caplog):
    monkeypatch.setenv("LATENTCACHE_RETRY_SECONDS", "0.01")
    storage, web.quota = RemoteStorage(web.url), 2
    assert [storage.read("a b#", 0, 2) for _ in range(3)] == [b"01"] * 3
    assert web.refused <= 1  # nothing was asked again before the window had ended
    web.quota = None
    web.faults.append({"Retry-After": 1})
    assert storage.read("a b#", 0, 2) == b"01" and "The server asks to wait" in caplog.text
    web.faults.append({"RateLimit": '"resolvers";r=0;t=86400'})
    with pytest.raises(LatentCacheError, match=r"86400 s of waiting.*latentcache copy"):
        storage.read("a b#", 0, 2)
    web.faults += [{"RateLimit": "r=0;t=soon", "Retry-After": "never"}] * 9
    with pytest.raises(LatentCacheError, match=r"HTTP 429\. Gave up"):
        storage.read("a b#", 0, 2)


def test_a_hub_repository_is_listed_and_read(tmp_path):
    need("aiohttp")
    (tmp_path / "set/cache/snapshots").mkdir(parents=True)
    (tmp_path / "set/cache/snapshots/1.json").write_text('"text"')
    with serving_as_hub(tmp_path / "set", tmp_path / "hub") as server:
        storage = RemoteStorage("hf://datasets/me/set/cache")
        assert [entry[:2] for entry in storage.entries("snapshots")] == [("snapshots/1.json", 6)]
        assert not list(storage.entries("tags"))
        assert storage.read("snapshots/1.json", 1, 5) == b"text"
        assert server.last_headers["authorization"] == "Bearer hf_dummy"
