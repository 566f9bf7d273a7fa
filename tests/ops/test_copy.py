"""A copy is the same cache, though it names no path of this machine."""

import json
import shutil

import pytest
from PIL import Image

import latentcache as lc
from latentcache.cache import Skip
from latentcache.cache.writing import publish
from latentcache.ops.card import write_card
from latentcache.ops.copy import copy
from latentcache.storage import open_storage
from tests.caches import contents, encode, faults, files
from tests.support import ROOT, make_folder, picture, run

FROZEN = ROOT / "tests/cache/format1-full"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Calling it moves the test to a machine that has made no copy."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another home"))


def send(cache, destination, **options):
    return copy(lc.open(cache), open_storage(destination), **options)


def holding(text, folder):
    spellings = {str(text).encode(), json.dumps(str(text))[1:-1].encode()}
    return [name for name, data in files(folder).items() if any(each in data for each in spellings)]


@pytest.fixture
def private(tmp_path):
    """A cache whose source, masks, pairs, VAE and text encoder all lie in one private folder."""
    folder = shutil.copytree(FROZEN, tmp_path / "José's files", ignore=shutil.ignore_patterns("cache"))
    places = {"vae": "model", "text_encoder": "model", "masks": "masks", "pairs": "pairs"}
    options = {name: folder / place for name, place in places.items()}
    sources = [folder / "photos", folder / "drawings"]
    encode(sources, tmp_path / "cache", model="sd15", resolution=32, step=8, validation=0.3, **options)
    return folder, sources, options


def test_no_file_of_a_copy_holds_a_path(private, tmp_path):
    folder, *_ = private
    cache = lc.open(tmp_path / "cache")
    skips = [
        Skip(f"{folder}/photos/a.png", f"cannot identify image file {folder}/photos/a.png"),
        Skip("b.png", f"[Errno 13] Permission denied: '{tmp_path}/else where/b.png'"),
        Skip("c.png", f"it links to {tmp_path}/c.png, and 1/2 of it is missing"),
    ]
    publish(cache.storage, 1, cache.snapshot, cache.shards, skips, cache.column_tables)
    assert holding(tmp_path, tmp_path / "cache")
    done = run("copy", tmp_path / "cache", tmp_path / "copy")
    assert (done.returncode, done.stderr) == (0, "")
    assert holding(tmp_path.name, tmp_path / "copy") == holding("José", tmp_path / "copy") == []
    assert [(skip.path, skip.reason) for skip in lc.open(tmp_path / "copy").skipped()] == [
        ("a.png", "cannot identify image file photos/a.png"),
        ("b.png", "[Errno 13] Permission denied: 'b.png'"),
        ("c.png", "it links to c.png, and 1/2 of it is missing"),
    ]
    assert faults(tmp_path / "copy") == []
    send(tmp_path / "copy", tmp_path / "second")
    assert files(tmp_path / "second") == files(tmp_path / "copy")


def test_a_copy_is_still_the_same_cache(private, tmp_path, machine):
    folder, sources, options = private
    send(tmp_path / "cache", tmp_path / "copy")
    original, copied = lc.open(tmp_path / "cache"), lc.open(tmp_path / "copy")
    assert (copied.snapshot.number, copied.snapshot.checksum) == (1, original.snapshot.checksum)
    stream = lc.LatentStream(original, 1, seed=3)
    batches = iter(stream)
    latents = next(batches)["latents"]
    resumed = lc.LatentStream(copied, 1, seed=3)
    resumed.load_state_dict(stream.state_dict())
    assert [batch["keys"] for batch in resumed] == [batch["keys"] for batch in batches]

    # This machine knows what the stand-ins stand for.
    assert lc.decode(copied, latents)[0].tobytes() == lc.decode(original, latents)[0].tobytes()
    assert not lc.encode(sources, tmp_path / "copy", progress=False).published
    here = shutil.copytree(tmp_path / "copy", tmp_path / "here")
    picture(*Image.open(folder / "photos/0.png").size, 99).save(folder / "photos/0.png")
    assert lc.encode(sources, here, progress=False).encoded == 1

    machine()
    with pytest.raises(lc.LatentCacheError, match="--vae"):
        lc.decode(copied, latents)
    with pytest.raises(lc.LatentCacheError, match="--masks"):
        lc.encode(sources, tmp_path / "copy", progress=False)
    assert lc.encode(sources, tmp_path / "copy", progress=False, **options).encoded == 1
    assert contents(tmp_path / "copy").keys() == contents(here).keys()


def test_a_snapshot_without_paths_keeps_its_bytes_and_so_does_any_on_request(tmp_path):
    send(FROZEN / "cache", tmp_path / "frozen")
    assert files(tmp_path / "frozen/snapshots") == files(FROZEN / "cache/snapshots")
    encode(make_folder(tmp_path / "photos"), tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "backup", keep_paths=True)
    assert files(tmp_path / "backup/snapshots") == files(tmp_path / "cache/snapshots")


def test_a_copy_has_no_card_and_drops_an_unedited_one_that_would_go_stale(tmp_path):
    source, cache, copied = make_folder(tmp_path / "photos", 2), tmp_path / "cache", tmp_path / "copy"
    encode(source, cache)
    send(cache, copied)
    assert not (copied / "README.md").exists()
    write_card(lc.open(copied))  # as the first release did
    (copied / ".huggingface.yaml").write_text("configs: []\n")
    encode(make_folder(source, 1, first=2), cache)
    send(cache, copied)
    assert not (copied / "README.md").exists() and (copied / ".huggingface.yaml").read_text() == "configs: []\n"
