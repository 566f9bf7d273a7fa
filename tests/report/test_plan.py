import json
import os
import shutil

import numpy as np
import pytest

import latentcache as lc
from latentcache.errors import LatentCacheError, UsageError
from tests.support import make_folder, picture, run

SMALL = ("--model", "builtin", "--step", 16)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Pictures of many shapes in folders with repeats, and one each of a copy, a strip and a broken file."""
    folder = tmp_path_factory.mktemp("source")
    sizes = np.random.default_rng(0).integers(60, 200, (40, 2)).tolist()
    make_folder(folder / "3_cat", 10, sizes)
    make_folder(folder / "1_dog", 30, sizes, first=10)
    shutil.copy(folder / "1_dog/010.png", folder / "1_dog/copy.png")
    picture(900, 50).save(folder / "1_dog/strip.png")
    (folder / "1_dog/broken.jpg").write_text("<html>")
    return folder


def test_the_documented_example_without_a_model_or_torch(tmp_path):
    make_folder(tmp_path, 2, [(3000, 2000), (1024, 4096)])
    result = run("plan", tmp_path, "--compare", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    rows = {line.split()[0]: line.split() for line in result.stdout.splitlines() if line}
    assert rows["1216x832"] == ["1216x832", "1", "2.6%", "2.6%", "0", "4x104x152", "1", "7"]
    assert "4x256x64" in rows["512x2048"]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "diffusers", "transformers"}


@pytest.mark.parametrize(
    "flags",
    [
        "--resolution 128",
        "--resolution 64,128 --no-upscale",
        "--resolution 128 --max-buckets 3",
        "--resolution 96,128 --min-bucket-size 6 --max-crop 0.3",
        "--resolution 128 --buckets kohya --no-upscale",
        "--buckets 64x64,128x64",
    ],
)
@pytest.mark.filterwarnings("ignore:.*is padding")
def test_a_plan_foretells_the_cache_and_the_stream(cli, source, tmp_path, flags):
    plan = json.loads(cli("plan", source, *SMALL, *flags.split(), "--batch-size", 4, "--json"))
    made = json.loads(cli("encode", source, tmp_path, *SMALL, *flags.split(), "--json"))
    assert [plan[key] for key in ("samples", "buckets", "skipped")] == [
        made[k] for k in ("samples", "buckets", "skipped")
    ]
    assert plan["duplicates"] == 1
    assert plan["bytes"] == pytest.approx(sum(file.stat().st_size for file in tmp_path.glob("shards/*/*")), rel=0.15)
    batches = list(lc.LatentStream(tmp_path, batch_size=4, leftovers="pad"))
    assert plan["steps"] == len(batches)
    assert plan["padding"] == pytest.approx(1 - np.mean([batch["weights"].numpy() for batch in batches]))
    assert plan["ranks"] == 4
    apart = json.loads(cli("plan", source, *SMALL, *flags.split(), "--batch-size", 6, "--ranks", 2, "--json"))
    ranks = [lc.LatentStream(tmp_path, 3, rank=rank, world_size=2, same_bucket=False) for rank in range(2)]
    assert apart["padding_apart"] == pytest.approx(1 - np.mean([b["weights"].numpy() for own in ranks for b in own]))
    shapes = {tuple(details["latent_shape"]) for details in plan["bucket_details"].values()}
    assert shapes == {tuple(batch["latents"].shape[1:]) for batch in batches}


def test_crop_enlargement_and_captions(cli, tmp_path):
    make_folder(tmp_path, 2, [(32, 32), (128, 64)])
    (tmp_path / "000.txt").unlink()
    plan = json.loads(cli("plan", tmp_path, "--buckets", "64x64", "--json"))
    assert (plan["missing_captions"], plan["duplicates"]) == (1, 0)
    expected = {"images": 2, "mean_crop": 0.25, "worst_crop": 0.5, "enlarged": 1, "worst_enlargement": 2}
    assert plan["bucket_details"]["64x64"].items() >= expected.items()


def test_the_flags_of_each_choice_give_its_figures(cli, source):
    given = ("--resolution", 128, "--step", 16, "--max-crop", 0.4, "--buckets", "128x128,160x96")
    choices = json.loads(cli("plan", source, *given, "--compare", "--json"))["comparison"]
    assert {"current", "default", "merged", "fitted 4", "kohya", "kontext"} <= {choice["name"] for choice in choices}
    for choice in choices:
        plan = json.loads(cli("plan", source, *choice["flags"], "--json"))
        assert len(plan["buckets"]) == choice["buckets"]
        assert all(plan[key] == choice[key] for key in ("mean_crop", "padding", "steps"))


def test_larger_batches_are_advised_fewer_buckets_but_never_more_skips(cli, source):
    def advice(batch_size):
        flags = ("--resolution", 256, "--step", 16, "--batch-size", batch_size)
        return json.loads(cli("plan", source, *flags, "--compare", "--json"))

    alone, many = advice(1), advice(32)
    assert many["recommended"]["buckets"] < 5 < 10 < alone["recommended"]["buckets"]
    assert many["recommended"]["waste"] < many["comparison"][0]["waste"] - 0.3
    assert many["recommended"]["skipped"] == many["comparison"][0]["skipped"] == 1
    assert alone["recommended"]["name"] not in ("novelai", "hunyuan")  # they buy their crop with area


def test_a_fitted_list_outlasts_new_images_until_refit(cli, tmp_path):
    source, options = make_folder(tmp_path / "source", 2, [(80, 80)]), (*SMALL, "--resolution", 64, "--max-buckets", 1)
    cli("encode", source, tmp_path / "cache", *options)
    make_folder(source, 5, [(100, 60)], first=2)
    added = json.loads(cli("encode", source, tmp_path / "cache", "--json"))
    assert (added["encoded"], added["buckets"]) == (5, {"64x64": 7})
    refitted = json.loads(cli("encode", source, tmp_path / "cache", "--refit", "--json"))
    assert refitted["buckets"] == json.loads(cli("plan", source, *options, "--json"))["buckets"] == {"80x48": 7}


def test_nothing_to_plan(cli, tmp_path):
    with pytest.raises(LatentCacheError, match="holds no images"):
        cli("plan", tmp_path)
    (tmp_path / "a.jpg").write_bytes(b"")
    for flags in ((), ("--compare",), ("--compare", "--json")):
        with pytest.raises(LatentCacheError, match=r"No image .* can be used"):
            cli("plan", tmp_path, *flags)


@pytest.mark.parametrize("flags", ["--batch-size 0", "--resolution big", "--model sdlx", "--resolution 32"])
def test_wrong_calls(cli, source, flags):
    with pytest.raises(UsageError):
        cli("plan", source, *flags.split())
