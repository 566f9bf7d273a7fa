import csv

import numpy as np
import pytest

from latentcache.buckets import PRESETS, BucketOptions, Buckets, choose_buckets
from latentcache.errors import UsageError
from tests.support import shared

TABLES = {
    "kohya-1024": ("kohya", 1024, True, 41),
    "kohya-1024-no-upscale": ("kohya", 1024, False, 0),
    "kohya-512": ("kohya", 512, True, 17),
    "onetrainer-1024": ("onetrainer", 1024, True, 17),
    "novelai-512": ("novelai", 512, True, 19),
}


@pytest.mark.parametrize("table", TABLES)
def test_every_golden_row(table):
    name, resolution, upscale, count = TABLES[table]
    buckets = Buckets.preset(name, resolution=resolution, upscale=upscale)
    from_options = choose_buckets(BucketOptions(buckets=name, upscale=upscale, max_crop=1), resolution, 8, np.zeros(0))
    assert from_options == buckets
    assert len(buckets.sizes) == count
    with shared(f"golden/{table}.csv").open() as file:
        rows = [[int(cell) for cell in row if cell] for row in list(csv.reader(file))[1:]]
    assert len(rows) == 400
    for width, height, *expected in rows:
        placement = buckets.place(width, height)
        if expected:
            assert [*placement.bucket, *placement.resized][: len(expected)] == expected, (width, height)
        else:
            assert placement is None, (width, height)
            assert ";" in buckets.refusal(width, height)


def sizes_with_ties():
    small = [(100 * width, 100 * height) for width in range(1, 40) for height in range(1, 40)]
    return small + np.random.default_rng(0).integers(200, 4000, (1000, 2)).tolist()


def chosen(name, resolution=1024):
    return [tuple(row) for row in Buckets.preset(name, resolution).place_all(sizes_with_ties())[0].tolist()]


@pytest.mark.parametrize("resolution", [256, 512, 1024])
def test_pixart_chooses_as_its_pipeline(resolution):
    from diffusers.image_processor import PixArtImageProcessor
    from diffusers.pipelines.pixart_alpha import pipeline_pixart_alpha

    bins = getattr(pipeline_pixart_alpha, f"ASPECT_RATIO_{resolution}_BIN")
    expected = [PixArtImageProcessor.classify_height_width_bin(h, w, bins)[::-1] for w, h in sizes_with_ties()]
    assert chosen("pixart", resolution) == expected


def test_hunyuan_chooses_as_its_pipeline():
    from diffusers.pipelines.hunyuandit.pipeline_hunyuandit import map_to_standard_shapes

    assert chosen("hunyuan") == [map_to_standard_shapes(w, h) for w, h in sizes_with_ties()]


def test_kontext_takes_the_nearest_of_its_pipelines_sizes_and_the_narrower_on_a_tie():
    from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS as sizes

    assert chosen("kontext") == [min(sizes, key=lambda b: (abs(w / h - b[0] / b[1]), b)) for w, h in sizes_with_ties()]


def test_sdxl_has_one_size_without_a_transpose():
    sizes = Buckets.preset("sdxl").sizes
    assert len(sizes) == 40
    assert [size for size in sizes if size[::-1] not in sizes] == [(1344, 704)]


def test_kohyas_side_limits():
    buckets = Buckets.preset("kohya", 1024, max_side=1024)
    assert len(buckets.sizes) == 25
    assert buckets.place(1920, 1080).bucket == (1024, 576)
    assert Buckets.preset("kohya", 1024, min_side=300, max_side=2000) == Buckets.preset("kohya", 1024)
    with pytest.raises(UsageError, match="must be between"):
        Buckets.preset("kohya", 1024, max_side=512)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("resolution", [64, 200, 512, 768])
@pytest.mark.parametrize("upscale", [True, False])
def test_presets_suit_the_denoiser_at_any_resolution(name, resolution, upscale):
    sizes = np.random.default_rng(1).integers(20, 2000, (500, 2))
    buckets = choose_buckets(BucketOptions(step=16, buckets=name, upscale=upscale), resolution, 16, sizes)
    bucket, resized = buckets.place_all(sizes)
    assert bucket.all(axis=1).sum() > 150
    assert not (bucket % 16).any()
    assert (resized >= bucket).all()
    assert upscale or (resized <= sizes).all()
    assert Buckets.from_json(buckets.to_json()) == buckets


def test_a_published_list_is_never_bent_to_suit_a_model():
    with pytest.raises(UsageError, match="divisible by 32"):
        choose_buckets(BucketOptions(buckets="kontext"), 1024, 32, np.zeros(0))
