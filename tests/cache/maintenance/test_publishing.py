"""A plain copy can be published: `datasets` counts it rightly, and it names no path of this machine."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
from markdown_it import MarkdownIt
from PIL import Image

import latentcache as lc
from latentcache.cache import Skip
from latentcache.cache.history import publish
from latentcache.cache.maintenance.copy import copy
from latentcache.storage import open_storage
from tests.caches import contents, encode, faults, files
from tests.support import ROOT, make_folder, need, not_on_windows, picture, run

FROZEN = ROOT / "tests/cache/format1-full"
# Any attempt to reach a host fails the program, even one that the library would have swallowed.
LOAD = """
import json, os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import datasets
for folder in sys.argv[1:]:
    loaded = {name: datasets.load_dataset(folder, name) for name in datasets.get_dataset_config_names(folder)}
    loaded[""] = datasets.load_dataset(folder)
    rows = lambda split: {row["__key__"]: [row["txt"], row["json"].get("metadata")] for row in split}
    print(json.dumps({name: {s: [len(each[s]), rows(each[s])] for s in each} for name, each in loaded.items()}))
"""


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


def test_datasets_counts_each_sample_once_in_its_split(tmp_path):
    need("datasets")
    if not hasattr(import_module("datasets"), "Json"):
        pytest.skip("this datasets lacks the Json feature")
    source = make_folder(tmp_path / "photos", 12)
    rows = [{"file_name": f"{n:03}.png", **({"score": n} if n % 2 else {"tags": [{"a": "b"}]})} for n in range(12)]
    (source / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    encode(source, tmp_path / "cache", validation=0.3)
    send(tmp_path / "cache", tmp_path / "copy")
    picture(96, 64, 99).save(source / "000.png")
    encode(source, tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "copy")  # the first snapshot's tars are still there
    send(FROZEN / "cache", tmp_path / "with-text")
    shutil.copytree(tmp_path / "with-text", tmp_path / "edited")
    (tmp_path / "edited/README.md").write_text("---\nlicense: mit\n---\nMine.\n")
    assert send(FROZEN / "cache", tmp_path / "edited").card == ".huggingface.yaml"

    folders = [tmp_path / name for name in ("copy", "with-text", "edited")]
    settings = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, "-c", LOAD, *folders]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for folder, line in zip(folders, done.stdout.splitlines(), strict=True):
        loaded, expected = json.loads(line), {"train": {}, "validation": {}}
        for key, sample in contents(folder).items():
            split = "validation" if sample["subset"].endswith("/validation") else "train"
            expected[split][key] = [sample["caption"], sample["metadata"]]
        assert loaded[""] == loaded["default"] == {split: [len(rows), rows] for split, rows in expected.items()}
        if folder.name != "copy":
            assert {split: rows.keys() for split, (_, rows) in loaded["text"].items()} == {
                split: rows.keys() for split, rows in expected.items()
            }


def test_no_file_of_a_copy_holds_a_path(private, tmp_path):
    folder, *_ = private
    cache = lc.open(tmp_path / "cache")
    skips = [
        Skip(f"{folder}/photos/a.png", f"cannot identify image file {folder}/photos/a.png"),
        Skip("b.png", f"[Errno 13] Permission denied: '{tmp_path}/else where/b.png'"),
        Skip("c.png", f"it links to {tmp_path}/c.png, and 1/2 of it is missing"),
    ]
    publish(cache.storage, 1, cache.snapshot, cache.shards, skips, cache.companions)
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


def test_a_snapshot_without_paths_keeps_its_bytes_and_so_does_any_on_request(tmp_path, caplog):
    send(FROZEN / "cache", tmp_path / "frozen")
    assert files(tmp_path / "frozen/snapshots") == files(FROZEN / "cache/snapshots")
    encode(make_folder(tmp_path / "photos"), tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "backup", keep_paths=True)
    assert files(tmp_path / "backup/snapshots") == files(tmp_path / "cache/snapshots")
    assert "paths" not in caplog.text
    send(tmp_path / "cache", tmp_path / "backup")
    assert "already held paths" in caplog.text


def test_a_copy_warns_of_samples_that_are_named_by_full_paths(tmp_path, caplog):
    source, table = make_folder(tmp_path / "photos"), tmp_path / "lists/all.jsonl"
    table.parent.mkdir()
    table.write_text("".join(json.dumps({"file_name": str(path)}) + "\n" for path in source.glob("*.png")))
    encode(table, tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "copy")
    assert f"named by full paths, such as {source.as_posix()}" in caplog.text


def test_the_card_follows_the_copy_until_somebody_edits_it(tmp_path):
    source, cache, readme = make_folder(tmp_path / "photos"), tmp_path / "cache", tmp_path / "copy/README.md"
    encode(source, cache)
    assert send(cache, readme.parent).card == "README.md"
    encode(make_folder(source, 1, first=6), cache)
    send(cache, readme.parent)
    assert "7 samples" in readme.read_text()
    readme.write_text(mine := readme.read_text().replace("7 samples", "Seven samples"))
    configs = readme.with_name(send(cache, readme.parent).card)
    assert readme.read_text() == mine != configs.read_text()
    configs.write_text("configs: []\n")
    assert send(cache, readme.parent).card is None
    assert (readme.read_text(), configs.read_text()) == (mine, "configs: []\n")


@not_on_windows("forbids <, >, | and * in names")
def test_users_text_stays_text_in_the_card(tmp_path):
    name = "<img src=x onerror=a()> | [b](c) `d` *e* &amp; $f$"
    sources = [make_folder(tmp_path / name, 1), make_folder(tmp_path / "---", 1)]
    encode(sources, tmp_path / "cache")
    send(tmp_path / "cache", tmp_path / "copy")
    _, _, page = (tmp_path / "copy/README.md").read_text().split("---\n", 2)
    inlines = [token.children for token in MarkdownIt().enable("table").parse(page) if token.type == "inline"]
    texts = [children[0].content for children in inlines if [child.type for child in children] == ["text"]]
    assert {name, "---"} <= set(texts)
