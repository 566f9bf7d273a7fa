import json
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from safetensors.numpy import load

import latentcache as lc
from latentcache.models.vae.builtin import BuiltinVae
from tests.caches import assert_fresh, by_path, contents, encode, files
from tests.support import make_folder, picture, psnr, unavailable
from tests.tiny import tiny_vae


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def reference_latent(image, sample, variant=0):
    """Resize, mirror and crop with Pillow, by the numbers that the sample states."""
    (top, left, flipped), (height, width) = sample["crops"][variant], sample["target_size"]
    image = image.resize(sample["resized_size"][::-1], Image.Resampling.LANCZOS)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else image
    pixels = torch.tensor(np.array(image.crop((left, top, left + width, top + height)))).permute(2, 0, 1)
    return BuiltinVae().encode(pixels[None] / 127.5 - 1).latent_dist.mode()[0].numpy()


def assert_close(stored, expected):
    assert np.sqrt(np.mean((stored - expected) ** 2) / np.mean(expected**2)) < 0.02


def test_a_photograph_becomes_the_latent_of_its_bucket(tmp_path):
    (source := tmp_path / "photos").mkdir()
    picture(3000, 2000).save(source / "wide.jpg")
    summary = lc.encode(source, tmp_path / "cache", model="sdxl", vae=tiny_vae("sdxl"), progress=False)
    batch = next(iter(lc.LatentStream(tmp_path / "cache", batch_size=1)))
    assert summary.buckets == {"1216x832": 1}
    assert batch["latents"].shape == (1, 4, 104, 152)
    assert batch["time_ids"].tolist() == [[2000, 3000, 0, 16, 832, 1216]]


def test_stock_webdataset_and_tar_read_every_sample(tmp_path):
    source = make_folder(tmp_path / "photos", 20)
    picture(90, 70).save(source / "v1.2 final.png")
    encode(source, tmp_path / "cache", shard_megabytes=0.02)
    cache = lc.open(tmp_path / "cache")
    urls = cache.shard_urls()
    paths = [url.removeprefix("\\\\.\\").replace("/", os.sep) for url in urls]  # on Windows they are device paths
    assert sorted(paths) == sorted(map(str, (tmp_path / "cache").glob("shards/*/*.tar"))) and len(urls) > 3
    samples = list(webdataset.WebDataset(urls, shardshuffle=False))
    captions = {json.loads(sample["json"])["path"]: sample["txt"].decode() for sample in samples}
    assert captions == {f"{n:03}.png": f"picture {n}" for n in range(20)} | {"v1.2 final.png": ""}
    assert all(load(sample["safetensors"])["latent"].dtype == np.float16 for sample in samples)

    streamed = {batch["keys"][0]: batch["latents"][0] for batch in lc.LatentStream(cache, batch_size=1)}
    decoded = {sample["__key__"]: sample["latents"] for sample in cache.webdataset()}
    assert decoded.keys() == streamed.keys()
    assert all(torch.equal(decoded[key], streamed[key].float()) for key in decoded)

    tar = shutil.which("tar") or unavailable("tar")
    listed = [subprocess.run([tar, "tf", url], capture_output=True, check=True).stdout.split() for url in urls]
    assert sum(map(len, listed)) == 3 * 21


def test_decode_gives_back_the_crop(tmp_path):
    (source := tmp_path / "photos").mkdir()
    picture(384, 256).save(source / "a.png")
    encode(source, tmp_path / "cache", buckets="256x256")
    batch = next(iter(lc.LatentStream(tmp_path / "cache", batch_size=1)))
    [image] = lc.decode(lc.open(tmp_path / "cache"), batch["latents"])
    assert psnr(image, picture(384, 256).crop((64, 0, 320, 256))) > 30


@pytest.mark.parametrize("resize_on", ["cpu", "device"])
def test_each_variant_is_encoded_from_its_own_pixels(tmp_path, through_vae, resize_on):
    (source := tmp_path / "photos").mkdir()
    (image := noise(251, 100)).save(source / "a.png")
    encode(source, tmp_path / "cache", resolution=[64, 96], max_aspect=1.7, flip=True, crops=3, resize_on=resize_on)
    samples = contents(tmp_path / "cache").values()
    assert sorted(sample["subset"] for sample in samples) == ["default@64", "default@96"]
    assert through_vae() == 12
    for sample in samples:
        assert len({tuple(crop) for crop in sample["crops"]}) == 6
        for variant in range(6):
            stored = sample["tensors"][f"latent.{variant}" if variant else "latent"]
            assert_close(stored, reference_latent(image, sample, variant))


def test_more_variants_encode_only_the_new_ones(tmp_path, through_vae):
    source, cache = make_folder(tmp_path / "photos", 4, sizes=[(300, 100)]), tmp_path / "cache"
    options = {"buckets": "64x32"}
    for more, expected in [
        ({}, 4),
        ({"flip": True}, 4),
        ({"crops": 2}, 8),
        ({"masks": "alpha"}, 0),
        ({"flip": False}, 0),
    ]:
        options |= more
        encode(source, cache, **options)
        assert through_vae() == expected
        assert_fresh(source, cache, **options)
        through_vae()


def test_crops_of_an_image_that_fits_are_encoded_once(tmp_path, through_vae):
    encode(make_folder(tmp_path / "photos", 1, sizes=[(64, 64)]), tmp_path / "cache", crops=4)
    assert through_vae() == 1


def test_masks_and_pairs_share_their_targets_geometry(tmp_path):
    source = make_folder(tmp_path / "photos", 3, sizes=[(96, 64)])
    for folder in ("masks", "pairs"):
        (tmp_path / folder).mkdir()
    mask = Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 40, 64))
    for name in ("000", "001", "002"):
        mask.save(tmp_path / "masks" / f"{name}.png")
    (control := noise(192, 128)).save(tmp_path / "pairs/000.png")
    noise(64, 64).save(tmp_path / "pairs/001.png")
    partners = {"masks": tmp_path / "masks", "pairs": tmp_path / "pairs"}
    summary = encode(source, tmp_path / "cache", buckets="64x64", flip=True, **partners)
    assert [skip.path for skip in summary.skipped] == ["001.png", "002.png"]
    assert "aspect ratio" in summary.skipped[0].reason
    [sample] = contents(tmp_path / "cache").values()
    assert sample["tensors"]["mask"][0].tolist() == [[255] * 3 + [0] * 5] * 8
    assert sample["tensors"]["mask.1"][0].tolist() == [[0] * 5 + [255] * 3] * 8
    assert_close(sample["tensors"]["pair"], reference_latent(control, sample))
    assert_close(sample["tensors"]["pair.1"], reference_latent(control, sample, 1))


def test_a_bad_pair_that_many_images_share_is_found_once(tmp_path):
    source, pairs = make_folder(tmp_path / "photos", 50, sizes=[(64, 64)]), tmp_path / "pairs"
    pairs.mkdir()
    noise(64, 64).save(pairs / "000.png")
    for number in range(1, 50):
        (pairs / f"{number:03}.png").write_bytes((pairs / "000.png").read_bytes()[:3000])
    summary = encode(source, tmp_path / "cache", pairs=pairs, flip=np.True_, max_crop=np.float32(0.5))
    assert (summary.samples, len(summary.skipped)) == (1, 49)
    assert all("paired image" in skip.reason for skip in summary.skipped)


def test_a_mask_from_alpha(tmp_path):
    (source := tmp_path / "photos").mkdir()
    image = Image.new("RGBA", (64, 64))
    image.paste((9, 9, 9, 255), (0, 0, 64, 20))
    image.save(source / "a.png")
    encode(source, tmp_path / "cache", masks="alpha")
    assert by_path(tmp_path / "cache")["a.png"]["tensors"]["mask"][0, :, 0].tolist() == [255, 255, 128, 0, 0, 0, 0, 0]


def test_the_validation_split_follows_content(tmp_path, through_vae):
    source, cache = make_folder(tmp_path / "photos", 60), tmp_path / "cache"

    def held_out():
        return {s["content"] for s in contents(cache).values() if s["subset"] == "default/validation"}

    encode(source, cache)
    encode(source, cache, validation=0.25)
    before = held_out()
    for path in list(source.iterdir()):
        path.rename(source / f"renamed {path.name}")
    encode(source, cache)
    assert through_vae() == 60
    assert held_out() == before and 5 < len(before) < 25
    assert sum(len(batch["keys"]) for batch in lc.LatentStream(cache, batch_size=4)) == 60 - len(before)


def test_several_sources_are_subsets(tmp_path):
    sources = [make_folder(tmp_path / "dogs", 3), make_folder(tmp_path / "cats", 3)]
    summary = encode(sources, tmp_path / "cache")
    assert (summary.samples, summary.encoded) == (6, 3)
    assert [subset.name for subset in lc.open(tmp_path / "cache").snapshot.subsets] == ["cats", "dogs"]


def test_bad_files_are_listed_and_decoded_only_once(tmp_path, monkeypatch):
    from latentcache.pipeline import crops

    source, cache = make_folder(tmp_path / "photos", 3), tmp_path / "cache"
    noise(200, 200).save(source / "cut.jpg")
    whole = (source / "cut.jpg").read_bytes()
    (source / "cut.jpg").write_bytes(whole[:5000])
    (source / "empty.png").touch()
    picture(900, 20).save(source / "strip.png")
    with pytest.raises(lc.LatentCacheError, match="--strict"):
        encode(source, cache, strict=True)
    first = encode(source, cache)
    assert [skip.path for skip in first.skipped] == ["cut.jpg", "empty.png", "strip.png"]
    assert list(lc.open(cache).skipped()) == first.skipped
    assert (first.samples, first.encoded, len({skip.reason for skip in first.skipped})) == (3, 3, 3)
    with monkeypatch.context() as patch:
        patch.delattr(crops, "Decoding")
        again = encode(source, cache)
    assert again.skipped == first.skipped and not again.published
    (source / "cut.jpg").write_bytes(whole)
    assert encode(source, cache).encoded == 1


def test_strict_fails_on_a_file_found_bad_at_decoding(tmp_path):
    source = make_folder(tmp_path / "photos", 2)
    noise(200, 200).save(source / "cut.jpg")
    (source / "cut.jpg").write_bytes((source / "cut.jpg").read_bytes()[:5000])
    with pytest.raises(lc.LatentCacheError, match=r"--strict.*cut\.jpg"):
        encode(source, tmp_path / "cache", strict=True)
    assert encode(source, tmp_path / "cache").encoded == 0


def test_a_source_without_images_leaves_nothing(tmp_path):
    (source := tmp_path / "photos").mkdir()
    with pytest.raises(lc.LatentCacheError, match="images"):
        encode(source, tmp_path / "cache")
    (source / "a.png").write_text("not a picture")
    with pytest.raises(lc.LatentCacheError, match=r"No images could be used.*a\.png"):
        encode(source, tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_a_folder_of_other_files_is_never_written_into(tmp_path):
    source = make_folder(tmp_path / "photos")
    before = files(source)
    with pytest.raises(lc.LatentCacheError, match="not a cache"):
        encode(source, source)
    assert files(source) == before


def test_a_cache_inside_its_source_is_no_input(tmp_path):
    source = make_folder(tmp_path / "photos")
    encode(source, source / "cache")
    assert not encode(source, source / "cache").published


def test_latents_that_are_not_finite_are_never_stored(tmp_path):
    vae = tiny_vae("sd15")
    vae.encoder.conv_out.bias.data[0] = torch.nan
    with pytest.raises(lc.LatentCacheError, match="finite"):
        encode(make_folder(tmp_path / "photos", 3), tmp_path / "cache", model="sd15", vae=vae)
    assert not list(tmp_path.glob("cache/shards/*/*"))


def test_zero_and_one_are_false_and_true(tmp_path):
    source = make_folder(tmp_path / "photos", 1)
    encode(source, tmp_path / "numbers", logvar=0, flip=1)
    encode(source, tmp_path / "switches", logvar=False, flip=True)
    assert by_path(tmp_path / "numbers")["000.png"]["id"] == by_path(tmp_path / "switches")["000.png"]["id"]
    assert not encode(source, tmp_path / "switches", logvar=np.int64(0)).published


def test_a_run_leaves_no_thread_and_no_changed_setting(tmp_path):
    threads = torch.get_num_threads()
    encode(make_folder(tmp_path / "photos"), tmp_path / "cache", threads=3)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("latentcache-read")]
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": None},
        {"model": "sdxxl"},
        {"resolution": 0},
        {"resolution": "big"},
        {"crops": 0},
        {"validation": 2},
        {"dtype": "int8"},
        {"background": "plaid"},
        {"precision": "int4"},
        {"device": "tpu"},
        {"executor": "slurm"},
        {"devices": 2},
        {"tag": "../up"},
        {"text_embeddings": True},
        {"resolutoin": 64},
        *({name: "false"} for name in ("flip", "logvar", "upscale", "text_embeddings", "progress")),
        *({name: "no"} for name in ("force", "rehash", "refit", "strict", "dry_run", "scan_only")),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, wrong):
    with pytest.raises(lc.LatentCacheError) as raised:
        encode(make_folder(tmp_path / "photos", 1), tmp_path / "cache", **wrong)
    assert isinstance(raised.value, ValueError)
