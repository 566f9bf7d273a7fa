import io
import itertools
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.pipeline import crop_encoder, crops, rewrite
from tests.caches import SMALL, SMALL_FLAGS, contents, encode, faults, files, flip_bit
from tests.models.features.tiny import Reference, save_vision_model
from tests.models.oracle import downloaded
from tests.support import ROOT, make_folder, picture


class Seen:
    """A feature that is the crop's own bytes, and counts the images that it is given."""

    def __init__(self):
        self._count = 0

    def __call__(self, images):
        self._count += len(images)
        return (images * 255).round().byte().permute(0, 2, 3, 1)

    def count(self):
        count, self._count = self._count, 0
        return count

    def named(self, *names, version=1):
        return {name: lc.Feature(self, version) for name in names or ["pixels"]}


@pytest.fixture
def seen():
    return Seen()


@pytest.fixture
def source(tmp_path):
    return make_folder(tmp_path / "photos", 6, sizes=((110, 64), (64, 110), (90, 80)))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def decodes(monkeypatch):
    """Calling it gives the number of files decoded since the last call."""
    calls, decoding = [], crops.Decoding
    monkeypatch.setattr(crops, "Decoding", lambda *a, **k: calls.append(1) or decoding(*a, **k))
    return lambda: (len(calls), calls.clear())[0]


def stored(location, name="pixels"):
    """By key, each variant's value or None, as `tarfile` reads them."""
    cache, rows = lc.open(location), {}
    for position in range(len(cache.shards)):
        if column_shard := cache.column_shard(position, cache.snapshot.column(name)):
            with tarfile.open(fileobj=io.BytesIO(b"".join(cache.storage.blocks(column_shard.tar)))) as tar:
                for member in tar.getmembers()[::3]:
                    rows[member.name.removesuffix(".safetensors")] = load(tar.extractfile(member).read())
    names = ["feature", *(f"feature.{variant}" for variant in range(1, cache.snapshot.variants))]
    return {key: [tensors.get(name) for name in names] for key, tensors in rows.items()}


def pillow_crops(source, sample):
    (height, width), image = sample["target_size"], Image.open(source / sample["path"]).convert("RGB")
    resized = np.array(image.resize(sample["resized_size"][::-1], Image.Resampling.LANCZOS))
    sides = resized, resized[:, ::-1]
    return [sides[flipped][top : top + height, left : left + width].copy() for top, left, flipped in sample["crops"]]


def assert_true_pixels(source, cache, name="pixels"):
    values = stored(cache, name)
    for key, sample in contents(cache).items():
        for ours, crop in zip(values[key], pillow_crops(source, sample), strict=True):
            np.testing.assert_allclose(ours.astype(int), crop, atol=3)
    assert faults(cache) == []


def test_a_feature_holds_each_crop_and_flip_from_one_decode(source, cache, seen, decodes, through_vae):
    summary = encode(source, cache, features=seen.named("a", "b"), flip=True, crops=2, resolution=[48, 64])
    assert (decodes(), seen.count()) == (6, 2 * through_vae())
    assert summary.features_encoded == {"a": 12, "b": 12}
    assert_true_pixels(source, cache, "a")
    assert_true_pixels(source, cache, "b")
    again = encode(source, cache, features=seen.named("a", "b"), resolution=None)
    assert not again.published and (decodes(), seen.count()) == (0, 0)


def test_values_made_beside_their_latents_are_written_once(source, cache, seen, monkeypatch):
    monkeypatch.delattr(rewrite.RewriteTask, "run")
    encode(source, cache, features=seen.named(), shard_megabytes=0.001)
    assert_true_pixels(source, cache)


def test_a_stream_shows_the_feature_of_the_variant_that_it_shows(source, cache, seen):
    brightness = lc.Feature(lambda images: images.mean((1, 2, 3)), "scalar")
    encode(source, cache, features=seen.named() | {"brightness": brightness}, flip=True, crops=2)
    samples, flips = contents(cache), set()
    stream = lc.LatentStream(cache, 2, features=["pixels", "brightness"])
    for batch in itertools.chain(stream, stream, stream):
        for row, key in enumerate(batch["keys"]):
            shown = [*batch["crop_top_left"][row].tolist(), int(batch["flipped"][row])]
            crop = pillow_crops(source, samples[key])[samples[key]["crops"].index(shown)]
            np.testing.assert_allclose(batch["features"]["pixels"][row].int(), crop, atol=3)
            assert batch["features"]["brightness"][row].item() == pytest.approx(crop.mean() / 255, abs=2e-3)
            flips.add(shown[2])
    assert flips == {0, 1}


def test_features_are_of_the_image_and_not_of_its_pair_or_mask(tmp_path, source, cache, seen):
    partners = make_folder(tmp_path / "partners", 6, sizes=((110, 64), (64, 110), (90, 80)))
    for path in partners.glob("*.png"):
        Image.open(path).rotate(180).save(path)
    encode(source, cache, features=seen.named("a"), pairs=partners, masks=partners, flip=True)
    encode(source, cache, features=seen.named("b"))
    assert_true_pixels(source, cache, "a")
    assert_true_pixels(source, cache, "b")


def test_adding_features_loads_no_vae_and_rewrites_no_latent(source, cache, seen, decodes, monkeypatch):
    encode(source, cache, flip=True)
    latents, _ = files(cache / "shards"), decodes()
    monkeypatch.delattr(crop_encoder, "load_vae")
    planned = encode(source, cache, features=seen.named("a", "b"), dry_run=True)
    summary = encode(source, cache, features=seen.named("a", "b"))
    assert planned.features_encoded == summary.features_encoded == {"a": 6, "b": 6}
    assert (summary.encoded, decodes(), files(cache / "shards")) == (0, 6, latents)
    assert_true_pixels(source, cache, "b")
    assert len(list(cache.glob("features/*.tar"))) == 2 * len(lc.open(cache).shards)


def test_a_first_release_cache_takes_a_feature(tmp_path, monkeypatch, seen):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/cache/format1", tmp_path / "frozen"))
    latents = files("cache/shards")
    monkeypatch.delattr(crop_encoder, "load_vae")
    lc.encode("photos", "cache", features=seen.named(), progress=False)
    assert files("cache/shards") == latents
    assert_true_pixels(tmp_path / "frozen/photos", "cache")


def test_an_update_makes_only_what_is_new(source, cache, seen, decodes, through_vae):
    def work(features, **options):
        encode(source, cache, features=features, **options)
        return decodes(), through_vae(), seen.count()

    assert work(seen.named()) == (6, 6, 6)
    (source / "000.png").rename(source / "renamed.png")
    shutil.copy(source / "001.png", source / "twin.png")
    (source / "002.txt").write_text("edited")
    assert work(seen.named()) == (0, 0, 0)
    assert work(seen.named(), flip=True) == (6, 6, 6)
    assert work(seen.named(version=2)) == (6, 0, 12)
    picture(90, 80, 50).save(source / "003.png")
    assert work(seen.named("pixels", "more", version=2)) == (6, 2, 2 + 12)
    assert_true_pixels(source, cache)
    assert_true_pixels(source, cache, "more")


def test_an_update_without_the_function_says_what_lacks_and_keeps_the_rest(source, cache, seen):
    encode(source, cache, features=seen.named(version="v1"))
    make_folder(source, 1, first=30)
    (source / "000.png").rename(source / "renamed.png")
    [gap] = encode(source, cache).gaps
    assert gap.count == 1 and "030.png" in str(gap) and "lc.Feature(function, 'v1')" in str(gap)
    assert sum(values[0] is not None for values in stored(cache).values()) == 6 and faults(cache) == []
    assert not encode(source, cache).published
    seen.count()
    assert not encode(source, cache, features=seen.named(version="v1")).gaps and seen.count() == 1
    assert_true_pixels(source, cache)


def test_variants_added_without_the_function_are_a_gap_too(source, cache, seen):
    encode(source, cache, features=seen.named())
    [gap] = encode(source, cache, flip=True).gaps
    assert gap.count == 6 and faults(cache) == []
    seen.count()
    encode(source, cache, features=seen.named())
    assert seen.count() == 6
    assert_true_pixels(source, cache)


def test_another_cache_donates_features_though_its_latents_differ(tmp_path, source, cache, seen, through_vae):
    encode(source, tmp_path / "first", features=seen.named(), dtype="float32")
    seen.count(), through_vae()
    encode(source, cache, features=seen.named(), reuse=tmp_path / "first")
    assert (through_vae(), seen.count()) == (6, 0)
    assert_true_pixels(source, cache)


def test_a_damaged_donor_is_made_again(tmp_path, source, cache, seen):
    encode(source, tmp_path / "first", features=seen.named())
    flip_bit(next((tmp_path / "first/features").glob("*.tar")), 2000)
    seen.count()
    encode(source, cache, features=seen.named(), reuse=tmp_path / "first")
    assert seen.count() == 1
    assert_true_pixels(source, cache)


def test_a_file_that_does_not_decode_is_skipped_by_every_column(source, cache, seen):
    picture(200, 200).save(source / "cut.jpg", quality=100)
    os.truncate(source / "cut.jpg", 3000)
    summary = encode(source, cache, features=seen.named())
    assert [skip.path for skip in summary.skipped] == ["cut.jpg"] and not summary.gaps
    assert summary.features_encoded == {"pixels": 6}
    assert_true_pixels(source, cache)


def test_random_updates_keep_every_value_true(source, cache, seen, decodes):
    random, seeds, options = np.random.default_rng(0), itertools.count(100), {"crops": 1, "flip": False}
    for _ in range(12):
        paths = sorted(source.glob("*.png"))
        chosen, new = paths[random.integers(len(paths))], source / f"{next(seeds)}.png"
        [
            lambda path, new: path.rename(new),
            lambda path, new: shutil.copy(path, new),
            lambda path, _: picture(100, 70, next(seeds)).save(path),
            lambda _, new: picture(64, 64, next(seeds)).save(new),
            lambda *_: options.update(crops=int(random.integers(1, 4)), flip=bool(random.integers(2))),
        ][random.integers(5)](chosen, new)
        given = [name for name in "ab" if random.random() < 0.6]
        features = seen.named(*given, version=int(random.integers(2))) if given else None
        summary = encode(source, cache, features=features, shard_megabytes=0.01, **options)
        assert decodes() <= summary.samples and not {gap.column for gap in summary.gaps} & set(given)
        for name in given:
            assert_true_pixels(source, cache, name)


def test_a_model_is_remembered_and_equals_transformers(tmp_path, source, cache, seen):
    model = save_vision_model(tmp_path / "model")
    flags = [*SMALL_FLAGS, "--flip", "--features", f"a={model}", "--features", f"b={model}"]
    assert CliRunner().invoke(app, ["encode", str(source), str(cache), *flags]).exit_code == 0
    make_folder(source, 1, first=30)
    assert not encode(source, cache, features=seen.named()).gaps
    reference, crops = Reference(model), stored(cache)
    for name in "ab":
        values = stored(cache, name)
        assert len(values) == 7
        for key, variants in values.items():
            np.testing.assert_allclose(variants, list(map(reference, crops[key])), atol=2e-2)

    save_vision_model(model, seed=1)
    make_folder(source, 1, first=31)
    gaps = encode(source, cache, features=seen.named()).gaps
    assert [gap.count for gap in gaps] == [1, 1] and "have changed" in str(gaps[0])
    shutil.move(model, tmp_path / "moved")
    summary = encode(source, cache, features={"a": tmp_path / "moved"})
    assert summary.features_encoded["a"] == 8 and [gap.column for gap in summary.gaps] == ["b"]


def test_a_run_with_nothing_to_do_imports_no_torch(tmp_path, source, cache):
    model = save_vision_model(tmp_path / "model")
    encode(source, cache, features={"a": model})
    program = (
        f"import sys, latentcache as lc; assert not lc.encode({str(source)!r}, {str(cache)!r}).published; "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_function_travels_to_worker_processes(source, cache):
    offset = 1000
    worker = lc.Feature(lambda images: torch.full((len(images),), os.getpid() + offset), 1)
    encode(source, cache, features={"worker": worker}, executor="processes")
    [process] = {values[0].item() - offset for values in stored(cache, "worker").values()}
    assert 0 < process != os.getpid()


def test_a_function_that_cannot_travel_is_explained(source, cache):
    lock = threading.Lock()
    with pytest.raises(lc.LatentCacheError, match="pickle"):
        encode(source, cache, features={"held": lc.Feature(lambda images: lock and images, 1)}, executor="processes")


@pytest.mark.parametrize("adding", [False, True])
def test_a_killed_run_keeps_its_features(source, cache, seen, adding):
    make_folder(source, 24)
    if adding:
        encode(source, cache)
    program = f"""
import time, latentcache as lc
slow = lc.Feature(lambda images: time.sleep(0.3) or (images * 255).round().byte().permute(0, 2, 3, 1), 1)
lc.encode({str(source)!r}, {str(cache)!r}, features={{"pixels": slow}}, batch_size=1, checkpoint_seconds=0.1, **{SMALL})
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        while len(list(cache.glob("features/*.idx"))) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    encode(source, cache, features=seen.named())
    assert 0 < seen.count() <= 21
    assert_true_pixels(source, cache)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images / 0, r"'bad' of 00\d.png is not finite"),
        (lambda images: (images + 1e6).half(), "not finite"),
        (lambda images: images.missing, "'bad' failed.*AttributeError"),
        (lambda images: images.sum(), "a row of values for each image"),
    ],
)
def test_a_faulty_function_publishes_nothing(source, cache, function, message):
    encode(source, cache)
    with pytest.raises(lc.LatentCacheError, match=message):
        encode(source, cache, features={"bad": lc.Feature(function, 1)})
    assert lc.open(cache).snapshot.number == 1 and not encode(source, cache).published


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("facebook/dinov2-small", "maps names to models"),
        ({"a": abs}, "lc.Feature"),
        ({"../a": lc.Feature(abs, 1)}, "cannot name a column"),
        ({"text": lc.Feature(abs, 1)}, "another name"),
        ({"a": "./no/such/model"}, "does not exist"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(source, cache, features, message):
    with pytest.raises(lc.LatentCacheError, match=message):
        encode(source, cache, features=features)
    assert not cache.exists()


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    downloaded("facebook/dinov2-small")
    make_folder(tmp_path / "photos", 2, sizes=((400, 280), (256, 256)))
    monkeypatch.chdir(tmp_path)
    names = {}
    section = (ROOT / "docs/table.md").read_text().split("\n## Features\n")[1]
    for example in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(example, names)
    assert names["project"].weight.grad.abs().sum() > 0
    assert names["batch"]["features"]["dino"].shape[1] == 1 + names["hidden"].shape[1]
    assert [column.name for column in lc.open("cache").snapshot.columns] == ["dino", "thumbnail"]


def test_a_file_that_changes_while_a_feature_is_added_keeps_its_latent(source, cache, seen, monkeypatch):
    encode(source, cache)
    latents, original, start = (
        files(cache / "shards"),
        (source / "002.png").read_bytes(),
        crop_encoder._Encoders.__init__,
    )
    with monkeypatch.context() as patch:
        patch.setattr(crop_encoder._Encoders, "__init__", lambda *a: (source / "002.png").write_text("") or start(*a))
        [gap] = encode(source, cache, features=seen.named()).gaps
    assert gap.count == 1 and "002.png" in str(gap) and "changed or vanished" in str(gap)
    assert files(cache / "shards") == latents and len(lc.open(cache)) == 6
    (source / "002.png").write_bytes(original)
    assert not encode(source, cache, features=seen.named()).gaps
