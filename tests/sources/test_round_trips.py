"""Datasets through `encode`, the stream and `decode`, with the built-in model."""

import io
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

import latentcache as lc
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.sources.names import printable
from tests.media.images.references import managed, png_by_hand
from tests.minio import minio  # noqa: F401
from tests.sources.datasets import CAPTIONS, IMAGES, PNG, ROWS, encoded, layouts, lines, upload, write
from tests.support import ROOT, need, picture, psnr, shared

LAYOUTS = layouts()


def encode(source, cache, resolution=64, **options):
    return lc.encode(source, cache, model="builtin", resolution=resolution, step=16, progress=False, **options)


def batches(cache, **options):
    with lc.LatentStream(cache, batch_size=1, **options) as stream:
        return list(stream)


def by_caption(cache):
    """By the stored caption, of which some trainers show one line at a time."""
    rows = lc.open(cache).table(["key", "caption"]).to_pydict()
    captions = dict(zip(rows["key"], rows["caption"], strict=True))
    return {captions[batch["keys"][0]]: batch["latents"] for batch in batches(cache)}


def round_trip(folder, cache, resolution, **options):
    """Each file's picture as the model will see it."""
    assert not encode(folder, cache, resolution, **options).skipped
    opened = lc.open(cache)
    return {folder / batch["paths"][0]: lc.decode(opened, batch["latents"])[0] for batch in batches(opened)}


def covering(reference, size):
    scale = max(size[0] / reference.width, size[1] / reference.height)
    width, height = round(reference.width * scale), round(reference.height * scale)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    return reference.resize((width, height), Image.Resampling.LANCZOS).crop((left, top, left + size[0], top + size[1]))


def through_the_model(image):
    """What the model itself loses is no fault of the reading."""
    vae, pixels = BuiltinVae(), torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    restored = vae.decode(vae.encode(pixels).latent_dist.mean).sample
    return ((restored[0] + 1) * 127.5).clamp(0, 255).permute(1, 2, 0).numpy()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    encode(write(folder / "source", LAYOUTS["sidecars"][0]), folder / "cache")
    latents = by_caption(folder / "cache")
    assert sorted(latents) == sorted(CAPTIONS)
    return latents


def assert_same(latents, expected):
    assert latents.keys() == expected.keys()
    assert all(torch.equal(latents[caption], expected[caption]) for caption in expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_latents_and_captions(tmp_path, plain, layout):
    files, path = LAYOUTS[layout]
    source = write(tmp_path / "source", files) / path
    assert not encode(source, tmp_path / "cache").skipped
    assert_same(by_caption(tmp_path / "cache"), plain)
    assert not encode(source, tmp_path / "cache").published


@pytest.mark.parametrize("layout", ["sidecars", "tar braces", "zip", "parquet"])
def test_so_does_object_storage(tmp_path, plain, layout, minio):  # noqa: F811
    files, path = LAYOUTS[layout]
    source = f"{upload(minio.bucket(), files)}/{path}"
    assert not encode(source, tmp_path / "cache").skipped
    assert_same(by_caption(tmp_path / "cache"), plain)
    assert not encode(source, tmp_path / "cache").published


def test_photographs_come_back_at_30_db(tmp_path):
    pictures = round_trip(shared("corpus/photos"), tmp_path / "cache", 1024)
    assert len(pictures) == 61
    assert np.mean([psnr(image, covering(managed(path), image.size)) for path, image in pictures.items()]) >= 30


def test_every_orientation_comes_back_upright(tmp_path):
    pictures = round_trip(shared("corpus/exif-orientation"), tmp_path / "cache", 256)
    assert len(pictures) == 18
    for path, image in pictures.items():
        upright = Image.open(path.with_name(f"{path.name.split('_')[0]}_1.jpg"))
        assert (image.width > image.height) == (upright.width > upright.height)
        # Each file shows its own number, so they differ a little. A wrong turn scores 13 dB at most.
        assert psnr(image, through_the_model(covering(upright, image.size))) > 24, path.name


def test_colour_files_come_back_as_a_colour_managed_viewer_shows_them(tmp_path):
    need("pillow_jxl")
    pictures = round_trip(shared("corpus/colour"), tmp_path / "cache", 256)
    assert len(pictures) == 21
    for path, image in pictures.items():
        assert psnr(image, through_the_model(covering(managed(path), image.size))) > 45, path.name


def test_pngsuite_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr("latentcache.pipeline.measuring._LEAST_SIDE", 1)  # it tests the smallest sizes too
    pictures = round_trip(shared("corpus/pngsuite"), tmp_path / "cache", 64)
    assert len(pictures) == 161
    for path, image in pictures.items():
        reference = Image.fromarray(png_by_hand(path.read_bytes()).round().astype(np.uint8))
        assert psnr(image, through_the_model(covering(reference, image.size))) > 45, path.name


def test_bad_files_are_listed_with_their_reasons(tmp_path):
    whole = encoded(picture(300, 200), "JPEG")
    bad = {
        "empty.jpg": ("", "empty"),
        "pointer.jpg": ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        "page.jpg": ("<!doctype html>", "HTML"),
        "cut.jpg": (whole[: len(whole) // 2], "truncated"),
    }
    rows = [{"file_name": name, "text": "x"} for name in ("webp.JPG", "gone.jpg", *bad)]
    files = {name: data for name, (data, _) in bad.items()} | {"metadata.jsonl": lines(rows)}
    source = write(tmp_path / "source", files | {"webp.JPG": encoded(Image.open(io.BytesIO(PNG)), "WEBP")})
    for _ in range(2):
        reasons = {skip.path: skip.reason for skip in encode(source, tmp_path / "cache").skipped}
        assert "missing" in reasons.pop("gone.jpg")
        assert reasons.keys() == bad.keys() and all(bad[name][1] in reasons[name] for name in bad)
    assert [batch["paths"] for batch in batches(tmp_path / "cache")] == [["webp.JPG"]]


def test_subsets_repeats_and_splits_reach_the_stream(tmp_path):
    kohya = write(tmp_path / "kohya", {"3_sks dog/a.png": IMAGES[0], "1_dog/a.png": IMAGES[1]})
    split = write(tmp_path / "split", {"train/a.png": IMAGES[2], "test/a.png": IMAGES[3]})
    encode([kohya, split], tmp_path / "cache", default_caption="default")
    seen = sorted((batch["subsets"][0], batch["captions"][0]) for batch in batches(tmp_path / "cache"))
    assert seen == [("kohya/1_dog", "dog"), *[("kohya/3_sks dog", "sks dog")] * 3, ("split", "default")]
    assert [batch["paths"] for batch in batches(tmp_path / "cache", validation=True)] == [["test/a.png"]]


def test_awkward_names_and_a_cache_inside_its_source(tmp_path):
    names = ["v1.2 final.png", "猫.png", "x" * 251 + ".png", "twin.png", "twin.jpg", "caf\udce9.png"]
    if sys.platform != "linux":  # other systems refuse bytes that are not UTF-8, and Windows so long a path
        names[2], names[-1] = "long.png", "café.png"
    write(tmp_path, dict(zip(names, IMAGES, strict=True)))
    for _ in range(2):
        summary = encode(tmp_path, tmp_path / "cache")
        assert (summary.samples, summary.skipped) == (6, [])
    assert {batch["paths"][0] for batch in batches(tmp_path / "cache")} == set(map(printable, names))


def test_the_source_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("photos.db")) as database, database:
        database.execute("CREATE TABLE photos (album, name, jpeg, caption, edited)")
        database.executemany("INSERT INTO photos VALUES ('trip', ?, ?, ?, 1)", ROWS[:2])
    exec((ROOT / "docs/sources.md").read_text().split("```python")[1].split("```")[0], {})
    found = sorted((batch["paths"][0], batch["captions"][0]) for batch in batches("cache"))
    assert found == [(f"trip/{name}", caption) for name, _, caption in ROWS[:2]]
