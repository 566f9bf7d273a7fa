import base64
import io
import re
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image, ImageSequence

import latentcache as lc
from latentcache.report import sheet
from tests.media.video.films import film, numbered, numbers
from tests.support import allowed_name, picture

NAME = allowed_name("<img src=x onerror=alert(1)>.mp4")
FLAGS = ["--model", "builtin", "--buckets", "192x128", "--frames", "1,17", "--fps", "10", "--clips", "chunk"]
TAKEN = [list(range(0, 51, 3)), list(range(51, 102, 3))]  # of a video at 30 frames a second


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """In a tar, so that the video has no path of its own."""
    folder = tmp_path_factory.mktemp("clips")
    (folder / NAME).write_bytes(film([numbered(number, (192, 144)) for number in range(120)]))
    picture(192, 128).save(folder / "still.png")
    with tarfile.open(folder / "data.tar", "w") as tar:
        for name in NAME, "still.png":
            tar.add(folder / name, name)
    return folder / "data.tar"


@pytest.fixture(scope="module")
def cache(source):
    lc.encode(
        source, source.parent / "cache", model="builtin", buckets="192x128", frames=[1, 17], fps=10, clips="chunk"
    )
    return source.parent / "cache"


def figures(html):
    section = re.search('<section id="clips">.*?</section>', html, re.DOTALL)[0]
    return sorted(section.split("<figure")[1:], key=lambda figure: re.search(r"fps, ([\d.]+) to", figure)[1])


def pictures(figure):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)', figure)]


def rows(images, count):
    """The numbers in each row of pictures that stand above each other."""
    return [numbers(row) for row in np.array_split(np.stack([one.convert("RGB") for one in images]), count, axis=1)]


@pytest.mark.parametrize("kind", ["source", "cache"])
def test_the_report_shows_the_frames_that_were_taken(report, source, cache, kind):
    html, count = (report(cache), 2) if kind == "cache" else (report(source, *FLAGS), 1)
    for figure, taken, span in zip(figures(html), TAKEN, ("0.00 to 1.70", "1.70 to 3.40"), strict=True):
        moving, *stills = pictures(figure)
        assert f"17 frames at 10 fps, {span} s of 4.00 s" in figure
        assert rows(stills, count) == [taken[::4]] * count
        assert re.findall(r">([\d.]+) s<", figure) == [f"{number / 30:.2f}" for number in taken[::4]]
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(moving)]
        assert rows(frames, count) == [taken] * count
        assert {frame.info["duration"] for frame in frames} == {100}


def test_without_its_source_a_clip_is_shown_decoded(report, cache, tmp_path):
    picture(64, 64).save(tmp_path / "other.png")
    [first, _] = figures(report(cache, "--source", tmp_path))
    assert "decoded only" in first and rows(pictures(first)[1:], 1) == [TAKEN[0][::4]]


def test_in_a_narrow_browser_the_picture_moves(browser, report, cache, tmp_path):
    report(cache)
    tab = browser.new_page(viewport={"width": 360, "height": 800})
    tab.goto((tmp_path / "report.html").as_uri())
    assert NAME in tab.inner_text("#clips") and not tab.locator("[onerror]").count()
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    moving = tab.locator("#clips img").first
    first = moving.screenshot()
    assert any(moving.screenshot() != first for _ in range(50))
    tab.close()


def test_a_preview_of_clips_also_moves(cli, source, cache, tmp_path):
    assert "sheet-moving.webp" in cli("preview", cache, "--out", tmp_path / "sheet.png")
    moving = Image.open(tmp_path / "sheet-moving.webp")
    first_clip = [np.asarray(frame.convert("RGB"))[24:163, 24:232] for frame in ImageSequence.Iterator(moving)]
    assert numbers(first_clip) in TAKEN
    (tmp_path / "stills").mkdir()
    shutil.copy(source.parent / "still.png", tmp_path / "stills")
    assert "moving" not in cli("preview", tmp_path / "stills", *FLAGS, "--out", tmp_path / "still-sheet.png")


def test_a_narrow_card_shows_all_of_its_note():
    card = sheet._labelled([Image.new("RGB", (50, 50))], "a.mp4", "0.00 to 0.12 s of 0.15 s, " * 3 + "25.0 dB")
    assert card.width > 400 and np.ptp(np.asarray(card)[75:, -20:], axis=(0, 1)).all()
