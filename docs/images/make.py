"""Makes report.png: the top of a report on drawn landscapes. Needs playwright, and chromium on PATH."""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

RATIOS = {3 / 2: 24, 4 / 3: 16, 2 / 3: 18, 3 / 4: 13, 1: 12, 16 / 9: 11, 9 / 16: 6}
PALETTES = [  # sky, horizon, sun, near hills
    ("#35558f", "#f7c490", "#fff3d1", "#1c2b45"),
    ("#4d9bd6", "#dff1f5", "#ffffff", "#1f5a46"),
    ("#1d2754", "#8f8fd0", "#f3f0ff", "#12162e"),
    ("#2f8f9d", "#f5e6b8", "#fffbe8", "#27473f"),
]


def landscape(width, height, random):
    sky, horizon, sun, ground = (Image.new("RGB", (1, 1), name) for name in PALETTES[random.integers(len(PALETTES))])
    image = Image.new("RGB", (width, height))
    draw = ImageDraw.Draw(image)
    for band in range(6):
        colour = Image.blend(sky, horizon, band / 5).getpixel((0, 0))
        draw.rectangle((0, band * height / 10, width, height), colour)
    draw.circle((random.uniform(0.25, 0.75) * width, 0.35 * height), min(width, height) / 7, sun.getpixel((0, 0)))
    for depth in range(1, 5):
        xs = np.linspace(0, width, 3 + 3 * width // height + depth)
        ys = height * (0.42 + 0.11 * depth + random.uniform(-0.07, 0.07, len(xs)))
        colour = Image.blend(horizon, ground, 0.2 + depth / 5).getpixel((0, 0))
        draw.polygon([(0, height), *zip(xs, ys, strict=True), (width, height)], colour)
    return image


def draw_dataset(folder, count=900):
    random = np.random.default_rng(3)
    weights = np.array(list(RATIOS.values()))
    ratios = random.choice(list(RATIOS), count, p=weights / weights.sum())
    free = random.random(count) < 0.55
    ratios[free] = np.exp(random.normal(0.05, 0.42, free.sum())).clip(0.3, 3.3)
    folder.mkdir()
    for number, ratio in enumerate(ratios):
        side = random.integers(1050, 1400)
        picture = landscape(round(side * ratio**0.5), round(side / ratio**0.5), random)
        picture.save(folder / f"hills-{number:03}.jpg")
        (folder / f"hills-{number:03}.txt").write_text("the sun over four ranges of hills")


def screenshot(page_file):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1160, "height": 900}, device_scale_factor=1.5)
        page.goto(page_file.as_uri())
        first = page.locator("#crops figure").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": 1160, "height": first["y"] + first["height"] + 14}
        return Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        source, page_file = Path(work, "landscapes"), Path(work, "report.html")
        draw_dataset(source)
        options = ["--buckets", "onetrainer", "--out", page_file]
        subprocess.run([sys.executable, "-m", "latentcache", "report", source, *options], check=True)
        small = (
            screenshot(page_file).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, 3, dither=Image.Dither.NONE)
        )
        small.save(Path(__file__).with_name("report.png"), optimize=True)
