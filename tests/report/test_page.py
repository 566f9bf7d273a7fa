import base64
import io
import re
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import latentcache as lc
from latentcache.buckets.stats import SampleSizes, try_options
from latentcache.cache import Skip
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models import get_family
from latentcache.options import Options
from latentcache.phrases import group_skips
from latentcache.report import page
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.dataset import Dataset, ShownSample
from latentcache.report.data.planned import PlannedDataset
from latentcache.report.data.statistics import Channels
from latentcache.report.documents import BOX, CLIPS, CROPS, MOST_DECODED, OUTLIERS
from latentcache.report.pictures import FRAME_BOX, Filmstrip, Reel, Tile
from latentcache.sizes import Corner
from latentcache.storage import open_storage
from tests.support import allowed_name, make_folder, picture, psnr

FOLDER, NAME = allowed_name("<i>set"), allowed_name('"><img src=x onerror=alert(1)>&amp;.png')
CAPTION = "</q><script>alert(2)</script> <b>bold</b>"
BROKEN = allowed_name("<svg onload=alert(3)>.jpg")
SMALL = {"model": "builtin", "resolution": 128, "step": 32}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", value)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = make_folder(tmp_path_factory.mktemp("data") / FOLDER, 24, [(190, 128), (128, 200), (150, 150)])
    picture(780, 130).save(folder / NAME)
    (folder / NAME).with_suffix(".txt").write_text(CAPTION)
    Image.new("RGB", (128, 128), "grey").save(folder / "blank.png")
    (folder / BROKEN).write_text("not a picture")
    return folder


@pytest.fixture(scope="module")
def cache(source):
    lc.encode(source, source.parent / "cache", **SMALL)
    return source.parent / "cache"


def section(html, name):
    return re.search(f'<section id="{name}">.*?</section>', html, re.DOTALL)[0]


def pictures(html):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'jpeg;base64,([^"]*)', html)]


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("kind", ["source", "cache"])
def test_in_a_browser(browser, report, source, cache, tmp_path, kind, width):
    report(cache) if kind == "cache" else report(source, *FLAGS)
    url, events = (tmp_path / "report.html").as_uri(), []
    tab = browser.new_page(viewport={"width": width, "height": 800})
    for event in ("console", "pageerror", "dialog", "requestfailed"):
        tab.on(event, lambda what: events.append(what))
    tab.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    tab.goto(url)
    assert events == [url]
    assert NAME in tab.inner_text("#crops") and CAPTION in tab.inner_text("#crops")
    assert BROKEN in tab.inner_text("#skipped")
    assert tab.inner_text("h1") == ("cache" if kind == "cache" else FOLDER)
    assert tab.locator("script, [onerror], [onload]").count() == 0
    assert tab.evaluate("document.images.length > 2 && [...document.images].every(image => image.naturalWidth > 0)")
    assert tab.evaluate("document.documentElement.scrollWidth") == width
    assert tab.locator("svg").count() == (3 if kind == "cache" else 2)
    for bar in tab.locator("#shapes rect").all():
        assert 0 < bar.bounding_box()["x"] < width and bar.bounding_box()["height"] >= 1
    tab.close()


def test_the_worst_crop_comes_first_with_its_lost_area_shaded(report, tmp_path):
    make_folder(tmp_path / "source", 2, [(70, 64)])
    Image.new("RGB", (128, 64), "white").save(tmp_path / "source/wide.png")
    crops = section(report(tmp_path / "source", "--buckets", "64x64"), "crops")
    assert re.findall(r"([\d.]+)% lost", crops) == ["50.0", "8.6"]
    shaded = np.asarray(pictures(crops)[0].convert("L"))[100] < 180
    assert shaded.tolist() == [True] * 99 + [False] * 202 + [True] * 99  # with a white line at each cut


def test_psnr_and_statistics_equal_those_of_the_stream(report, cache, source):
    html, expected, latents = report(cache, "--decode", 3), {}, []
    for batch in lc.LatentStream(cache, batch_size=1):
        (height, width), (top, left) = batch["target_size"][0].tolist(), batch["crop_top_left"][0].tolist()
        image = Image.open(source / batch["paths"][0])
        scale = max(width / image.width, height / image.height)
        resized = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
        crop = resized.crop((left, top, left + width, top + height))
        expected[batch["paths"][0]] = psnr(crop, lc.decode(cache, batch["latents"])[0])
        latents.append(batch["latents"][0].flatten(1).double().numpy())
    shown = re.findall(r"PSNR ([\d.]+) dB.*?<bdi>(.*?)</bdi>", html, re.DOTALL)
    assert len(shown) == 3
    assert [float(value) for value, _ in shown] == pytest.approx([expected[name] for _, name in shown], abs=0.3)
    table = np.array(re.findall(r"<td>([-\d.]+)</td>", section(html, "latents")), float).reshape(16, 5)
    mean, square = (np.mean([(latent**power).mean(axis=1) for latent in latents], axis=0) for power in (1, 2))
    extremes = np.hstack(latents).min(axis=1), np.hstack(latents).max(axis=1)
    assert pytest.approx(np.array([mean, np.sqrt(square - mean**2), *extremes]), abs=1e-3) == table[:, 1:].T


def test_a_blank_picture_is_the_first_outlier(report, cache):
    names = re.findall("<bdi>(.*?)</bdi>", section(report(cache, "--decode", 0), "latents"))
    assert names[0] == "blank.png" and len(names) <= 2


def test_counts_stay_exact_when_few_samples_are_read(report, cache):
    html = report(cache, "--samples", 2)
    assert "estimates from 2 random samples" in html
    some, every = (CachedDataset(lc.open(cache), 4, most).usage for most in (2, 1000))
    assert {use.name: use.images for use in some.buckets} == lc.open(cache).buckets
    assert some.steps == every.steps == len(lc.LatentStream(cache, batch_size=4))


def test_sources_that_moved_changed_or_are_gone(report, tmp_path):
    source = make_folder(tmp_path / "source", 3, [(200, 128), (128, 210), (150, 140)])
    lc.encode(source, tmp_path / "cache", **SMALL)
    picture(200, 128, seed=9).save(source / "000.png")
    changed = report(tmp_path / "cache")
    assert changed.count("PSNR") == 2 and "1 cannot be read or changed" in changed
    source.rename(tmp_path / "moved")
    gone = report(tmp_path / "cache")
    assert "PSNR" not in gone and len(pictures(section(gone, "decoded"))) == 3
    assert report(tmp_path / "cache", "--source", tmp_path / "moved").count("PSNR") == 2


def test_a_cache_does_not_choose_which_plug_in_is_opened(report, tmp_path, caplog):
    url = f"memory://{tmp_path.name}"
    open_storage(url).write("a.png", (make_folder(tmp_path / "source", 1) / "000.png").read_bytes())
    lc.encode(url, tmp_path / "cache", executor="inline", **SMALL)
    assert "PSNR" not in report(tmp_path / "cache") and url in caplog.text
    assert "PSNR" in report(tmp_path / "cache", "--source", url)


def test_markup_and_stray_bytes_in_a_reason_or_a_title_stay_text():
    class Hostile(lc.Source):
        def units(self):
            return [lc.Unit("all")]

        def read(self, unit, names=None):
            return [lc.Item("a\udcff\x1b{{ 7 * 7 }}.png", problem="<script>why</script>")]

        def __str__(self):
            return "<script>title"

    dataset = PlannedDataset([Hostile()], 1)
    html = page.render(page.PageContents(dataset, dataset.advise(), [], notices=["<script>notice"])).encode().decode()
    assert "<script" not in html and html.count("&lt;script&gt;") == 4
    assert "a\ufffd\ufffd{{ 7 * 7 }}.png" in html


def test_several_sources_with_equal_names_and_an_archive(report, tmp_path):
    make_folder(tmp_path / "a", 2, [(200, 128)])
    make_folder(tmp_path / "b", 2, [(128, 210)])
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        archive.add(tmp_path / "b", "")
    sources = [tmp_path / "a", tmp_path / "b.tar"]
    lc.encode(sources, tmp_path / "cache", **SMALL | {"resolution": [64, 128]}, flip=True)
    values = re.findall(r"PSNR ([\d.]+)", report(tmp_path / "cache", "--decode", 8))
    assert len(values) == 8 and min(map(float, values)) > 20  # another picture would give about 10
    planned = report(*sources, *FLAGS)
    assert len(pictures(planned)) == 2 and "cannot be read" not in planned


def test_a_cache_whose_vae_is_not_at_hand(report, cli, tmp_path):
    from tests.tiny import tiny_vae

    source, vae = make_folder(tmp_path / "source", 2), tiny_vae("flux2")
    lc.encode(source, tmp_path / "cache", model="flux2", vae=vae, resolution=64, step=16)
    html = report(tmp_path / "cache")
    assert "No latent was decoded" in html and "--vae" in html and "Channel 127:" in html
    vae.save_pretrained(tmp_path / "vae")
    assert report(tmp_path / "cache", "--vae", tmp_path / "vae").count("PSNR") == 2
    with pytest.raises(LatentCacheError):
        report(tmp_path / "cache", "--vae", source)


def test_a_source_with_nothing_usable_still_gets_its_reasons(report, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/a.png").write_bytes(b"")
    assert "a.png" in section(report(tmp_path / "source"), "skipped")


def test_wrong_calls(cli, cache, source, tmp_path):
    out = ("--out", tmp_path / "x.html")
    for arguments in (
        ("report", cache, "--max-buckets", 3, *out),
        ("report", source, "--snapshot", 1, *out),
        ("report", cache, "--samples", 0, *out),
        ("report", cache, "--out", tmp_path),
        ("preview", cache, *out),
    ):
        with pytest.raises(UsageError):
            cli(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_contact_sheet_shows_the_source_and_then_the_decoded_latent(cli, tmp_path):
    colours = {"a": (0, 0, 250), "b": (0, 200, 0), allowed_name("ünï\n") + "c" * 200: (250, 250, 0)}
    (tmp_path / "source").mkdir()
    for name, colour in colours.items():
        Image.new("RGB", (128, 128), colour).save(tmp_path / f"source/{name}.png")
    lc.encode(tmp_path / "source", tmp_path / "cache", **SMALL)
    for place, copies in (("source", 1), ("cache", 2)):
        cli("preview", tmp_path / place, "--out", tmp_path / "sheet.png")
        sheet = Image.open(tmp_path / "sheet.png")
        assert sheet.format == "PNG"
        for colour in colours.values():
            assert (np.abs(np.asarray(sheet, int) - colour).max(axis=2) <= 2).sum() == copies * 240 * 240


def test_the_largest_page_for_a_million_images_is_under_10_mb():
    """Thousands of buckets and reasons, text that escaping inflates, and pictures of noise."""

    class Million(Dataset):
        title, family, resolutions, cache_bytes = "million", get_family("flux2"), [1024], 10**12
        options = Options(step=16, buckets="kohya", upscale=False)
        load = None

    random, count, text = np.random.default_rng(0), 1_000_000, '"' * 5000
    sizes = random.integers(64, 1500, (5000, 2)).repeat(count // 5000, axis=0)
    dataset = Million()
    dataset.usage = try_options(SampleSizes(sizes, np.full(count, 1024), np.ones(count, int)), dataset.options, 16, 8)
    dataset.skip_groups = group_skips(Skip(text, f"{index % 100}{text}") for index in range(5000))
    assert len(dataset.usage.buckets) > 1000
    noise = Image.fromarray(random.integers(0, 256, (*BOX, 3), np.uint8))
    tile = Tile(ShownSample(text, text, BOX, BOX, BOX, Corner(0, 0)), noise, True, noise, noise, 1.0)
    latents = page.Latents(Channels.of(np.ones((2, 4, 128))), [(tile, "")] * OUTLIERS, count, [tile] * MOST_DECODED)
    contents = page.PageContents(dataset, dataset.advise(), [tile] * CROPS, latents)
    assert len(page.render(contents).encode()) < 10_000_000
    frames = (Image.fromarray(random.integers(0, 256, (*FRAME_BOX[::-1], 3), np.uint8)) for _ in range(9))
    strip = Filmstrip([Reel.of(noise, frames).frames] * 2, 16, 0, 10)
    contents.clips = [replace(tile, sample=replace(tile.sample, frames=9, fps=16), filmstrip=strip)] * CLIPS
    assert len(page.render(contents).encode()) < 10_000_000
