import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentcache.errors import LatentCacheError, MissingError, UsageError
from latentcache.storage.remote import RemoteStorage
from tests.minio import minio  # noqa: F401


@pytest.fixture
def s3(minio):  # noqa: F811
    return RemoteStorage(f"{minio.bucket()}/some/cache")


def test_files_round_trip(s3):
    name = "a b/ü+%20#?.bin"
    s3.write(name, b"0123456789")
    assert s3.read_ranges(name, [(2, 5), (8, 99), (10, 12), (3, 3)]) == [b"234", b"89", b"", b""]
    staged = s3.staging_path("a/empty")
    staged.write_bytes(b"")
    s3.commit(staged, "a/empty")
    assert not staged.exists()
    assert s3.read("a/empty", 0, 5) == b""
    assert {(entry.name, entry.size) for entry in s3.entries()} == {(name, 10), ("a/empty", 0)}
    assert [entry.name for entry in s3.entries("a")] == ["a/empty"]
    assert s3.exists(name) and not s3.exists("a")
    pickle.loads(pickle.dumps(s3)).delete(name)
    s3.delete(name)
    assert not s3.exists(name) and not list(s3.entries("a b"))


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


def test_an_unknown_scheme_is_refused():
    with pytest.raises(UsageError, match="s3://"):
        RemoteStorage("ftp://127.0.0.1/cache")
