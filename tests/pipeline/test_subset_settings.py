"""Each subset of a dataset file is sized, cut and flipped by its own settings."""

import json

import numpy as np
import pytest

import latentcache as lc
from latentcache.report.data.planned import PlannedDataset
from tests.caches import contents
from tests.clips import numbers_of, write_video
from tests.support import make_folder


@pytest.fixture
def run(tmp_path):
    """Encodes a dataset file, checks that `plan` counts the same, and returns the samples."""

    def encode(text, name="set.toml", **flags):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        summary = lc.encode(tmp_path / name, tmp_path / "cache", "builtin", progress=False, **flags)
        planned = PlannedDataset([tmp_path / name], 1, "builtin", **flags)
        assert planned.usage.placed.sum() == summary.samples
        assert [skip.path for skip in planned.skipped_inputs] == [skip.path for skip in summary.skipped]
        return contents(tmp_path / "cache")

    return encode


def musubi(*datasets):
    return "".join(f"[[datasets]]\nresolution = [{side}, {side}]\n{keys}\n" for side, keys in datasets)


def kohya(*datasets):
    return "".join(f"[[datasets]]\n{keys}\n[[datasets.subsets]]\nimage_dir = '{name}'\n" for name, keys in datasets)


def clips(samples):
    return sorted((each["target_size"][1], numbers_of(each["tensors"]["latent"])) for each in samples.values())


def test_sizes_flips_and_validation_are_each_subsets_own(tmp_path, run):
    make_folder(tmp_path / "small", 2, sizes=[(96, 64)])
    make_folder(tmp_path / "large", 8, first=2, sizes=[(96, 64)])
    small = "resolution = [48, 32]\nenable_bucket = false\nflip_aug = true"
    samples = run(kohya(("small", small), ("large", "resolution = 64\nvalidation_split = 0.5"))).values()
    found = {(each["subset"], *each["target_size"], *(crop[2] for crop in each["crops"])) for each in samples}
    assert found == {("small@40", 32, 48, 0, 1), ("large@64", 64, 64, 0, 0), ("large@64/validation", 64, 64, 0, 0)}
    for each in samples:
        is_mirrored = not np.array_equal(each["tensors"]["latent"], each["tensors"]["latent.1"])
        assert is_mirrored == each["path"].startswith("small/")


def test_large_and_short_with_small_and_long(tmp_path, run):
    write_video(tmp_path / "clips/a.mkv", 10)
    entry = "video_directory = 'clips'\ntarget_frames = [{}]"
    samples = run(musubi((64, entry.format(5)), (32, entry.format(9))))
    assert clips(samples) == [(32, list(range(9))), (64, list(range(5)))]


def test_musubi_takes_clips_of_each_length_and_the_longest_keeps_its_key(tmp_path, run):
    write_video(tmp_path / "clips/a.mkv", 10)
    entry = "video_directory = 'clips'\nframe_extraction = 'slide'\nframe_stride = 5\ntarget_frames = {}"
    before, samples = run(musubi((32, entry.format([9])))), run(musubi((32, entry.format([1, 6, 9, 13]))))
    assert [numbers for _, numbers in clips(samples)] == [[0], [0, 1, 2, 3, 4], list(range(9)), [5], [5, 6, 7, 8, 9]]
    assert [samples[key]["id"] for key in before] == [each["id"] for each in before.values()]


@pytest.mark.parametrize(
    ("keys", "flags", "numbers", "fps"),
    [
        ("", {}, [0, 1, 2, 3, 4], 48),
        ("source_fps = 48.0", {}, [0, 3, 6, 9, 12], 16),
        ("source_fps = 32.0", {}, [0, 2, 4, 6, 8], 24),
        ("", {"fps": 12}, [0, 4, 8, 12, 16], 12),
    ],
)
def test_musubi_counts_frames_unless_a_flag_gives_the_rate(tmp_path, run, keys, flags, numbers, fps):
    write_video(tmp_path / "clips/a.mkv", 96, fps=48, size=(32, 32))
    (sample,) = run(musubi((32, f"video_directory = 'clips'\ntarget_frames = [5]\n{keys}")), **flags).values()
    assert (numbers_of(sample["tensors"]["latent"]), sample["fps"]) == (numbers, fps)


def test_one_video_at_two_rates(tmp_path, run):
    write_video(tmp_path / "clips/a.mkv", 12, fps=32)
    entry = "video_directory = 'clips'\ntarget_frames = [5]\n"
    assert clips(run(musubi((32, entry), (32, entry + "source_fps = 32.0")))) == [
        (32, [0, 1, 2, 3, 4]),
        (32, [0, 2, 4, 6, 8]),
    ]


def test_a_folder_that_is_named_again_has_each_entrys_repeats(tmp_path, run):
    make_folder(tmp_path / "img", 1, sizes=[(64, 64)])
    entries = [f"resolution = {side}\nnum_repeats = {repeats}" for side, repeats in [(64, 2), (128, 7), (64, 3)]]
    assert len(run(kohya(*(("img", keys) for keys in entries)))) == 2
    assert {each.name: each.repeats for each in lc.open(tmp_path / "cache").snapshot.subsets} == {
        "img@64": 5,
        "img@128": 7,
    }
    assert len(run(kohya(*(("img", keys) for keys in entries)), resolution=64)) == 1
    assert [each.repeats for each in lc.open(tmp_path / "cache").snapshot.subsets] == [2]


def test_diffusion_pipes_size_buckets_keep_each_size_with_its_length(tmp_path, run):
    make_folder(tmp_path / "data", 1, sizes=[(64, 64)])
    for count in (3, 6, 10):
        write_video(tmp_path / f"data/{count}.mkv", count)
    samples = run("size_buckets = [[96, 96, 1], [64, 64, 5], [32, 32, 9]]\n[[directory]]\npath = 'data'").values()
    found = {each["path"]: (each["target_size"][0], len(numbers_of(each["tensors"]["latent"]))) for each in samples}
    assert found == {"data/000.png": (96, 1), "data/6.mkv": (64, 5), "data/10.mkv": (32, 9)}
    assert "too short" in next(lc.open(tmp_path / "cache").skipped()).reason


def test_ai_toolkit_spreads_a_clip_over_its_video(tmp_path, run):
    write_video(tmp_path / "clips/deep/a.mkv", 20)
    job = "config:\n  process:\n    - datasets:\n        - {folder_path: clips, resolution: 64, num_frames: 5%s}\n"
    assert clips(run(job % "", "job.yaml")) == [(64, [0, 4, 8, 12, 16])]
    assert clips(run(job % ", shrink_video_to_frames: false, fps: 8", "job.yaml")) == [(64, [0, 2, 4, 6, 8])]


def test_simpletuner_leaves_out_small_and_wide_images(tmp_path, run):
    make_folder(tmp_path / "img", 3, sizes=[(64, 64), (40, 40), (200, 64)])
    backend = {"id": "a", "type": "local", "instance_data_dir": "img", "caption_strategy": "textfile", "resolution": 64}
    samples = run([backend | {"minimum_image_size": 48, "maximum_aspect_ratio": 2}], "multidatabackend.json")
    assert [each["path"] for each in samples.values()] == ["img/000.png"]


def test_a_source_beside_a_dataset_file_is_not_flipped_for_it(tmp_path):
    sources = [tmp_path / "set.toml", make_folder(tmp_path / "other", 1, first=1)]
    make_folder(tmp_path / "img", 1)
    sources[0].write_text(kohya(("img", "resolution = 64\nflip_aug = true")))
    lc.encode(sources, tmp_path / "cache", "builtin", progress=False)
    flips = {each["path"]: each["crops"][1][2] for each in contents(tmp_path / "cache").values()}
    assert flips == {"img/000.png": 1, "001.png": 0}
