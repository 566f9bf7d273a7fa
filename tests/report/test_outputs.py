"""What the commands write by default replaces no file of the user's, and is never trained on."""

import pytest
from PIL import Image
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.demo import run_demo
from latentcache.report.data.cached import CachedDataset
from latentcache.report.words import recommended_flags
from tests.caches import SMALL_FLAGS, by_path, encode, files
from tests.media.video.test_timing import animation
from tests.support import make_folder, picture


def cli(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.mark.parametrize("frames", [None, "1,9"])
def test_a_dataset_can_be_previewed_from_within(tmp_path, monkeypatch, frames):
    monkeypatch.chdir(source := make_folder(tmp_path / "photos", 2))
    picture(64, 64, 7).save("preview.png")
    (source / "preview-2-moving.webp").write_bytes(animation("WEBP", 9, 125))
    (source / "report.html").write_text("<p>Mine</p>")
    mine, flags = files(source), [*SMALL_FLAGS, *(["--frames", frames] if frames else [])]
    for _ in range(2):
        assert "Wrote preview-2.png" in cli("preview", ".", *flags)
        assert "Wrote report-2.html" in cli("report", ".", *flags)
    cli("preview", ".", "--out", "named.png", *flags)
    moving = {"preview-2-moving-2.webp", "named-moving.webp"} if frames else set()
    assert mine.items() <= files(source).items()
    assert files(source).keys() - mine.keys() == {"preview-2.png", "report-2.html", "named.png", *moving}
    for options in ({}, {"frames": [1, 9]}):
        summary = encode(source, cache := tmp_path / f"cache{len(options)}", strict=True, **options)
        assert sorted(by_path(cache)) == ["000.png", "001.png", "preview-2-moving.webp", "preview.png"]
        assert summary.warnings == {"latentcache's own contact sheets are no samples": 2 + len(moving)}
    cli("report", ".", "--out", "report.html", *flags)
    assert b"Mine" not in files(source)["report.html"]


def test_sheets_without_the_mark_are_no_samples_either(tmp_path, monkeypatch):
    monkeypatch.chdir(source := make_folder(tmp_path / "photos", 2))
    (source / "clip.webp").write_bytes(animation("WEBP", 9, 125))
    with monkeypatch.context() as first_release:
        for module in ("documents", "pictures"):
            first_release.setattr(f"latentcache.report.{module}.OWN_MARK", "")
        cli("preview", ".", *SMALL_FLAGS, "--frames", "1,9")
    assert b"latentcache" not in files(source)["preview.png"] + files(source)["preview-moving.webp"]
    Image.new("RGB", (64, 64), "#f6f5f1").save("paper.png")
    for options in ({}, {"frames": [1, 9]}):
        encode(source, cache := tmp_path / f"cache{len(options)}", strict=True, **options)
        assert sorted(by_path(cache)) == ["000.png", "001.png", "clip.webp", "paper.png"]


def test_the_demo_takes_no_file_or_cache_of_the_users(tmp_path):
    source = make_folder(tmp_path / "photos", 2)
    picture(64, 64, 7).save(source / "comparison.png")
    encode(source, tmp_path / "cache-builtin")
    with pytest.raises(lc.LatentCacheError, match="Give another --out"):
        run_demo(None, tmp_path, model="builtin", steps=1, say=len)
    mine = files(source)
    run_demo(str(source), source, model="builtin", device="cpu", steps=1, say=len)
    assert mine.items() <= files(source).items() and (source / "comparison-2.png").exists()
    encode(source, tmp_path / "later", frames=[1, 9])
    assert sorted(by_path(tmp_path / "later")) == ["000.png", "001.png", "comparison.png"]


def test_the_recommendation_for_a_cache_gives_that_list_when_it_is_followed(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 9, sizes=[(128, 64), (64, 128), (96, 96)]), tmp_path / "cache"
    encode(source, cache, buckets="64x64")
    dataset = CachedDataset(lc.open(cache), 1, 100)
    advice = dataset.advise()
    cli("encode", source, cache, *recommended_flags(dataset, advice).split())
    assert len(lc.open(cache).buckets) == advice.recommended.buckets == 3
