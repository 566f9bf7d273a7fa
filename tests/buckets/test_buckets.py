import json
import math

import numpy as np
import pytest

from latentcache.buckets import BucketOptions, Buckets, choose_buckets, cropped_share
from latentcache.errors import DamageError, UsageError

NO_IMAGES = np.zeros((0, 2), int)


def random_sizes(count=3000, seed=0):
    return np.exp(np.random.default_rng(seed).uniform(2, 9, (count, 2))).astype(int)


def test_the_documented_examples():
    buckets = Buckets.generate(resolution=1024, step=64, max_aspect=4, upscale=True)
    placement = buckets.place(3000, 2000)
    assert (placement.bucket, placement.resized, placement.crop) == ((1216, 832), (1248, 832), (16, 0))
    assert buckets.place(1024, 4096).bucket == (512, 2048)
    small = Buckets.generate(1024, upscale=False)
    assert small.place(900, 900).bucket == (896, 896)
    assert small.place(768, 1024).bucket == small.place(768, 1024).resized == (768, 1024)


@pytest.mark.parametrize("upscale", [True, False])
@pytest.mark.parametrize(
    ("resolution", "step", "max_aspect"), [(1024, 64, 4), (512, 8, 2), (64, 16, 4), (1000, 64, 3), (64, 64, 4)]
)
def test_properties_over_random_sizes(resolution, step, max_aspect, upscale):
    buckets = Buckets.generate(resolution, step, max_aspect, upscale, max_crop=0.3)
    sizes = random_sizes()
    bucket, resized = buckets.place_all(sizes)
    assert bucket.dtype == resized.dtype == np.int32
    turned = buckets.place_all(sizes[:, ::-1])
    assert (turned[0][:, ::-1] == bucket).all() and (turned[1][:, ::-1] == resized).all()
    placed = bucket.all(axis=1)
    assert placed.sum() > 100 and not resized[~placed].any()
    sizes, bucket, resized = sizes[placed], bucket[placed], resized[placed]
    assert not (bucket % step).any()
    assert (bucket.prod(axis=1) <= resolution**2).all()
    assert (bucket.max(axis=1) <= max_aspect * bucket.min(axis=1)).all()
    assert (resized >= bucket).all() and (resized == bucket).any(axis=1).all()
    assert (np.abs(resized - sizes * (bucket / sizes).max(axis=1, keepdims=True)) <= 0.5 + 1e-9).all()
    assert (cropped_share(bucket, resized) <= 0.3).all()
    assert upscale or (resized <= sizes).all()


def test_the_ladder_equals_a_plain_reading_of_its_rule():
    def plain(width, height):
        for side in range(1024, 255, -128):
            pairs = [(x, side**2 // x // 64 * 64) for x in range(64, 4096, 64)]
            listed = [size for pair in pairs for size in (pair, pair[::-1]) if max(size) <= 4 * min(size)]
            best = min(listed, key=lambda b: (round(abs(math.log(b[0] / b[1] * height / width)), 12), -b[0] * b[1]))
            if best[0] <= width and best[1] <= height:
                return list(best)
        return [0, 0]

    sizes = np.random.default_rng(0).integers(150, 1600, (400, 2))
    buckets = Buckets.generate(1024, upscale=False, max_crop=1)
    assert buckets.place_all(sizes)[0].tolist() == [plain(*size) for size in sizes]


def test_a_resolution_off_the_step_still_has_a_square():
    assert Buckets.generate(1000).place(500, 500).bucket == (960, 960)


def test_side_limits():
    sizes = np.array(Buckets.generate(1024, min_side=640, max_side=1280).sizes)
    assert (sizes.min(), sizes.max()) == (640, 1280)


def test_each_refusal_names_its_remedy():
    buckets = Buckets.generate(1024, upscale=False)
    assert buckets.place(8192, 1024).bucket == (2048, 512)  # exactly half is lost
    assert buckets.place(8200, 1024) is None
    assert "more than 50%" in buckets.refusal(8200, 1024)
    assert buckets.refusal(8200, 1024) == buckets.refusal(1024, 9000)
    assert buckets.place(200, 200) is None
    assert "--no-upscale" in buckets.refusal(200, 200)
    assert buckets.place(0, 10) is None
    assert Buckets.generate(max_crop=1).place(2**31 - 1, 1) is None


@pytest.mark.parametrize("written", ["512x512,1024x512", " 1024×512, 512 X 512,", [[512, 512], (1024, 512)]])
def test_explicit_lists(written):
    buckets = choose_buckets(BucketOptions(buckets=written), 64, 8, NO_IMAGES)
    assert buckets.sizes == ((1024, 512), (512, 512))
    assert [buckets.place(width, 1000).bucket for width in (1410, 1420)] == [(512, 512), (1024, 512)]


def test_of_two_buckets_with_one_shape_an_image_takes_the_larger_that_it_can_fill():
    buckets = Buckets.from_sizes("256x256,512x512,1024x1024")
    assert [buckets.place(side, side).bucket[0] for side in (100, 511, 512, 1000, 5000)] == [256, 256, 512, 512, 1024]


def test_without_upscaling_a_list_gives_the_nearest_bucket_that_the_image_can_fill():
    buckets = Buckets.from_sizes("512x512,1024x512", upscale=False)
    assert buckets.place(1000, 600).bucket == (512, 512)
    assert buckets.place(500, 500) is None


def test_the_step_is_raised_to_what_the_denoiser_needs(caplog):
    buckets = choose_buckets(BucketOptions(step=8), 256, 32, NO_IMAGES)
    assert buckets == Buckets.generate(256, 32)
    assert "the step is 32, not 8" in caplog.text
    with pytest.raises(UsageError, match="520x512"):
        choose_buckets(BucketOptions(buckets="520x512"), 512, 16, NO_IMAGES)


@pytest.mark.parametrize(
    "options",
    [
        {"step": 0},
        {"step": 1.5},
        {"step": 2048},
        {"max_aspect": 0.5},
        {"max_aspect": math.nan},
        {"max_crop": 50},
        {"max_crop": "0.5"},
        {"max_buckets": 0},
        {"min_bucket_size": -1},
        {"min_side": 512, "max_side": 256},
        {"min_side": 2048},
        {"buckets": "kohyaa"},
        {"buckets": ""},
        {"buckets": "512"},
        {"buckets": "512x0"},
        {"buckets": 512},
        {"buckets": (512, 512)},
        {"buckets": "sdxl", "max_side": 1024},
        {"buckets": "512x512", "min_side": 64},
        {"buckets": "kohya", "upscale": False, "max_buckets": 3},
    ],
    ids=str,
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        choose_buckets(BucketOptions(**options), 1024, 8, NO_IMAGES)


@pytest.mark.parametrize(
    "sizes", [[(1, 2, 3)], [(1, 2), (3,)], [(-1, 5)], [(1.5, 2)], [("1", "2")], [(math.nan, 1)], 3]
)
def test_wrong_sizes(sizes):
    with pytest.raises(UsageError):
        Buckets.generate().place_all(sizes)


@pytest.mark.parametrize(
    "options", [{}, {"upscale": False, "min_bucket_size": 20}, {"buckets": "pixart"}, {"max_buckets": 4}], ids=str
)
def test_json_gives_back_the_buckets_or_a_clear_error(options):
    sizes = random_sizes(300)
    buckets = choose_buckets(BucketOptions(**options), 1024, 8, sizes)
    stored = json.loads(json.dumps(buckets.to_json()))
    assert Buckets.from_json(stored) == buckets
    refused = 0
    for key in stored:
        for junk in (None, -1, 10**400, "x", "hunyuan", "kohya-no-upscale", [], [[]], [[0, 0]], [[8, 8]], {"a": 1}):
            try:
                Buckets.from_json({**stored, key: junk}).place_all(sizes)
            except DamageError:
                refused += 1
    assert refused > 35
