"""`plan` foretells what `encode` makes, whatever the inputs and the options."""

import io
import json
import random
from dataclasses import dataclass

import pytest
from PIL import Image

import latentcache as lc
from latentcache.report.data.planned import PlannedDataset
from tests.support import make_folder, picture

SLIVER = (1_100_000, 1)  # too thin to be scaled to any bucket
SMALL = ("--model", "builtin", "--resolution", 64, "--step", 16)
CHOICES = {
    "resolution": [64, 96, [48, 96]],
    "max_crop": [0.2, 0.5, 1],
    "upscale": [True, False],
    "buckets": [None, None, "kohya", "onetrainer"],
    "max_buckets": [None, 2],
    "min_bucket_size": [None, 3],
    "validation": [0, 0.3],
    "flip": [False, True],
}


@dataclass
class Listed(lc.Source):
    items: list

    def units(self):
        return [lc.Unit(str(number)) for number in range(len(self.items))]

    def read(self, unit, names=None):
        return [self.items[int(unit.name)]]


def png(size, seed=0):
    file = io.BytesIO()
    (Image.new("1", size) if size == SLIVER else picture(*size, seed)).save(file, "PNG")
    return file.getvalue()


def draw_images(draw):
    """Names, sizes and files: ordinary ones, a duplicate, a tiny one, a strip, a sliver and a broken one."""
    sizes = [(draw.randint(40, 160), draw.randint(40, 160)) for _ in range(6)] + [(5, 7), (30, 400), SLIVER]
    images = [(f"{number}.png", size, png(size, draw.getrandbits(32))) for number, size in enumerate(sizes)]
    return [*images, ("copy.png", *images[0][1:]), ("broken.png", (8, 8), b"no picture")]


def draw_folder(draw, root, name, partners):
    """Of its masks and pairs, some are missing and some have another shape."""
    for file_name, size, data in draw_images(draw):
        path = f"{name}/{draw.choice(['1_dog', '3_cat'])}/{file_name}"
        files = {root / path: data}
        for kind in partners:
            partner_size = draw.choice([size] * 6 + [(200, 10), None])
            if partner_size:
                files[root / kind / path] = png(partner_size)
        for file, contents in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(contents)
    return root / name


def draw_source_with_namesakes(draw):
    """Some of its items may bring pairs, for which no option has asked."""
    paired = draw.choice([0, 0.8])
    return Listed(
        [
            lc.Item(draw.choice([name, name, "same.png"]), data, pair=png(size) if draw.random() < paired else None)
            for name, size, data in draw_images(draw)
        ]
    )


def draw_case(seed, root):
    draw = random.Random(seed)
    options = {name: draw.choice(values) for name, values in CHOICES.items()} | {"model": "builtin", "step": 16}
    if options["buckets"] == "kohya" and not options["upscale"]:
        options["max_buckets"] = None  # it has no list to choose from
    if seed % 3 == 0:
        return [draw_source_with_namesakes(draw)], options
    partners = draw.sample(["masks", "pairs"], draw.randint(0, 2))
    folders = [draw_folder(draw, root, name, partners) for name in "ab"[: seed % 3]]
    return folders, options | {kind: root / kind / "a" if len(folders) == 1 else root / kind for kind in partners}


def test_on_random_datasets_and_options(tmp_path):
    reasons = set()
    for seed in range(18):
        sources, options = draw_case(seed, tmp_path / str(seed))
        plan = PlannedDataset(sources, 1, **options)
        made = lc.encode(sources, tmp_path / f"cache-{seed}", **options, executor="inline", progress=False)
        cache = lc.open(tmp_path / f"cache-{seed}")
        assert {use.name: use.images for use in plan.usage.buckets} == cache.buckets, seed
        assert plan.skipped_inputs == made.skipped, seed
        assert plan.cache_bytes == pytest.approx(int(cache.shards["size"].sum()), rel=0.2), seed
        if not options["validation"]:  # which images are held out depends on their whole files
            assert plan.usage.steps == len(lc.LatentStream(cache, 1)), seed
        reasons |= {skip.reason for skip in made.skipped}
    for cause in (
        "mask",
        "no paired image",
        "aspect ratio",
        "too thin",
        "too small",
        "lose more",
        "same name",
        "at 48",
    ):
        assert any(cause in reason for reason in reasons), f"no case had this cause: {cause}"


def test_images_without_masks_are_not_counted(cli, tmp_path):
    source, masks = make_folder(tmp_path / "source", 8), make_folder(tmp_path / "masks", 4)
    plan = json.loads(cli("plan", source, *SMALL, "--masks", masks, "--json"))
    assert plan["samples"] == 4
    assert [skip["path"] for skip in plan["skipped"]] == ["004.png", "005.png", "006.png", "007.png"]


def test_no_list_in_a_comparison_counts_a_sliver(cli, tmp_path):
    make_folder(tmp_path, 4)
    (tmp_path / "sliver.png").write_bytes(png(SLIVER))
    plan = json.loads(cli("plan", tmp_path, *SMALL, "--max-crop", 1, "--compare", "--json"))
    assert plan["samples"] == 4 and "too thin" in plan["skipped"][0]["reason"]
    assert {choice["skipped"] for choice in plan["comparison"]} == {1}


def test_a_comparison_fits_its_lists_as_encode_does(tmp_path):
    """Namesakes are no samples, yet they pull on a fitted list."""
    source = Listed([lc.Item("a", png((64, 64))), *[lc.Item("a", png((100, 60)))] * 3])
    options = {"model": "builtin", "resolution": 64, "step": 16}
    assert lc.encode(source, tmp_path, max_buckets=1, **options).buckets == {"80x48": 1}
    crops = {choice.name: choice.mean_crop for choice in PlannedDataset([source], 1, **options).advise().choices}
    assert crops["fitted 1"] == pytest.approx(1 - 48 / 80)
