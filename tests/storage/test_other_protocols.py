"""Sources and caches behind protocols that only fsspec knows."""

from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import latentcache as lc
from latentcache.errors import LatentCacheError
from latentcache.ops.gc import collect, find_garbage
from latentcache.storage import open_storage
from tests.caches import assert_same, by_path, contents, copy_cache, encode, faults
from tests.support import make_folder


@pytest.mark.parametrize("scheme", ["memory", "local"])
def test_a_cache_is_encoded_streamed_updated_collected_and_copied(tmp_path, scheme):
    photos = make_folder(tmp_path / "photos", 6)
    source, cache = (open_storage(f"{scheme}://{tmp_path}/remote/{name}") for name in ("photos", "cache"))
    for path in photos.iterdir():
        source.write(path.name, path.read_bytes())
    encode(photos, tmp_path / "expected")

    assert encode(source.root, cache.root).encoded == 6
    assert_same(contents(cache.root), contents(tmp_path / "expected"))
    streamed = [path for batch in lc.LatentStream(cache.root, 2) for path in batch["paths"]]
    assert sorted(streamed) == sorted(by_path(tmp_path / "expected"))

    source.write("001.txt", b"edited")
    assert encode(source.root, cache.root).encoded == 0
    assert not find_garbage(cache).files
    collect(cache, find_garbage(cache, grace_days=0))
    assert [entry.name for entry in cache.entries("snapshots")] == ["snapshots/000002.json"] and not faults(cache.root)
    copy_cache(cache.root, tmp_path / "copy")
    assert "edited" in [sample["caption"] for sample in contents(tmp_path / "copy").values()]


class UnreliableDisk(LocalFileSystem):
    """A user's plug-in, whose faults a test sets."""

    listing_faults: list[Exception]
    rival: bytes | None  # what the next file turns out to hold, after a write whose reply is lost

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("unreliable://"))

    def ls(self, path, **options):
        if path.rstrip("/").endswith("deep") and self.listing_faults:
            raise self.listing_faults.pop()
        return super().ls(path, **options)

    def makedirs(self, path, exist_ok=False):
        """A rival always comes first, at one level each time."""
        missing = [folder for folder in (Path(path), *Path(path).parents) if not folder.exists()]
        if missing:
            missing[-1].mkdir()
            raise OSError("550 File exists")

    def pipe_file(self, path, value, **options):
        if self.rival and not self.exists(path):
            super().pipe_file(path, self.rival)
            raise ConnectionResetError
        super().pipe_file(path, value, **options)


@pytest.fixture
def unreliable(tmp_path):
    fsspec.register_implementation("unreliable", UnreliableDisk, clobber=True)
    UnreliableDisk.listing_faults, UnreliableDisk.rival = [], None
    return open_storage(f"unreliable://{tmp_path}")


def test_writers_may_race_to_make_a_folder(unreliable, tmp_path):
    unreliable.write("a/b/c", b"x")
    assert (tmp_path / "a/b/c").read_bytes() == b"x"


def test_a_folder_whose_listing_fails_is_never_left_out(unreliable):
    unreliable.write("a/deep/b", b"")
    UnreliableDisk.listing_faults += [ConnectionResetError()]
    assert [entry.name for entry in unreliable.entries()] == ["a/deep/b"]
    UnreliableDisk.listing_faults += [PermissionError("not yours")]
    with pytest.raises(LatentCacheError, match=r"access denied \(not yours\)"):
        list(unreliable.entries())


@pytest.mark.parametrize("written", [b"ours", b"ours and more", b"else"])
def test_create_knows_its_own_file_after_a_lost_reply(unreliable, written):
    UnreliableDisk.rival = written
    assert unreliable.create("snapshot", b"ours") == (written == b"ours")
    assert unreliable.read("snapshot", 0, 99) == written
