"""References, from a source's items to the batch."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import ImageOps

import latentcache as lc
from latentcache.models.vae_encoder import Encoder
from tests.caches import faults, flip_bit, mend
from tests.edits import SQUARE, TALL, WIDE, Edits, encode, png
from tests.support import picture, psnr


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the pictures that go through the VAE."""
    sizes, submit = Counter(), Encoder.submit

    def counting(self, pixels):
        sizes.update((each.shape[-2], each.shape[-3]) for each in pixels)
        return submit(self, pixels)

    monkeypatch.setattr(Encoder, "submit", counting)
    return sizes


@pytest.fixture(scope="module")
def latent_of(tmp_path_factory):
    """What a picture of exactly its bucket's size gives as a target, in a cache of its own."""
    known = {}

    def find(size, seed, flipped=False):
        if (size, seed, flipped) not in known:
            folder, image = tmp_path_factory.mktemp("alone"), picture(*size, seed)
            (ImageOps.mirror(image) if flipped else image).save(folder / "a.png")
            encode(folder, folder / "cache", buckets=[size], step=8, resolution=None)
            known[size, seed, flipped] = next(iter(lc.LatentStream(folder / "cache", 1)))["latents"][0]
        return known[size, seed, flipped]

    return find


def assert_true_references(cache, edits, latent_of, **options):
    """Check an epoch's references, and return how many of its samples were flipped."""
    seen, flips = [], 0
    for batch in lc.LatentStream(cache, 3, **options):
        for row, (path, flipped) in enumerate(zip(batch["paths"], batch["flipped"].tolist(), strict=True)):
            expected = [latent_of(*each, flipped) for each in edits[int(path)]]
            for references, latent in zip(batch["references"], expected, strict=True):
                torch.testing.assert_close(references[row], latent, atol=2e-3, rtol=2e-3)
            seen.append(int(path))
            flips += flipped
    assert sorted(seen) == sorted(edits)
    return flips


EDITS = {
    0: [(WIDE, 100)],
    1: [(WIDE, 100)],
    2: [(WIDE, 100), (TALL, 101)],
    3: [(TALL, 101), (WIDE, 100)],
    4: [],
    5: [(SQUARE, 102)] * 11 + [(WIDE, 100)],
}


def test_each_reference_is_stored_at_its_size_and_flipped_with_its_target(tmp_path, latent_of):
    summary = encode(EDITS, tmp_path, flip=True, crops=2, logvar=True)
    names = ["64x64+48x24", "64x64+48x24+16x40", "64x64+16x40+48x24", "64x64", "64x64" + "+32x32" * 11 + "+48x24"]
    assert summary.buckets == lc.open(tmp_path).buckets == dict(zip(names, [2, 1, 1, 1, 1], strict=True))
    assert 0 < assert_true_references(tmp_path, EDITS, latent_of, posterior="sample") < len(EDITS)
    assert not encode(EDITS, tmp_path).published


def test_a_reference_is_encoded_once_and_a_changed_one_alone(tmp_path, latent_of, encoded):
    edits = {number: EDITS[number] for number in range(5)}
    encode(edits, tmp_path)
    assert encoded == {(64, 64): 5, WIDE: 1, TALL: 1}
    ids = {sample.described().path: sample.id for sample in lc.open(tmp_path).samples()}
    encoded.clear()
    edits |= {1: [(WIDE, 100), (SQUARE, 102), (TALL, 101)], 2: [(TALL, 101)]}
    summary = encode(edits, tmp_path)
    assert encoded == {SQUARE: 1} and (summary.encoded, summary.removed) == (1, 0)
    assert {each.described().path for each in lc.open(tmp_path).samples() if each.id not in ids.values()} == {"1", "2"}
    assert_true_references(tmp_path, edits, latent_of)


def test_a_sample_without_references_keeps_its_id_beside_those_with_them(tmp_path):
    encode({4: []}, tmp_path / "alone")
    encode(EDITS, tmp_path / "among")
    assert next(lc.open(tmp_path / "alone").samples()) in list(lc.open(tmp_path / "among").samples())
    assert "references" not in next(iter(lc.LatentStream(tmp_path / "alone", 1)))


def test_a_large_reference_shrinks_and_an_uneven_one_is_cropped_at_its_centre(tmp_path):
    encode({0: [((256, 64), 1), ((37, 29), 2)]}, tmp_path / "cache", flip=True)
    (sample,) = lc.open(tmp_path / "cache").samples()
    assert [each.size for each in sample.described().references] == [(128, 32), (32, 24)]
    (tmp_path / "cut").mkdir()
    picture(37, 29, 2).crop((2, 2, 34, 26)).save(tmp_path / "cut/a.png")
    encode(tmp_path / "cut", tmp_path / "alone", buckets=[(32, 24)], step=8, resolution=None, flip=True)
    expected, stored = next(lc.open(tmp_path / "alone").samples()).arrays(), sample.arrays()
    for suffix in ("", ".1"):
        assert abs(stored[f"reference01{suffix}"] - expected[f"latent{suffix}"]).max() < 2e-3


def test_a_faulty_reference_skips_every_sample_that_has_it(tmp_path):
    whole = png(SQUARE, 7)
    truncated = whole[: len(whole) // 2]
    edits = {number: [(WIDE, number)] * (number % 2) + [truncated] for number in range(60)}
    edits |= {60: [b"no picture"], 61: [((4, 4), 1)], 62: [(WIDE, 1)] * 65, 63: [(WIDE, 1)]}
    summary = encode(edits, tmp_path)
    reasons = {int(skip.path): skip.reason for skip in summary.skipped}
    assert summary.samples == 1 and all("one of its references cannot be used" in reasons[n] for n in range(60))
    assert "its reference 1 cannot" in reasons[60] and "too small" in reasons[61] and "more than 64" in reasons[62]
    assert encode(edits | {1: [(WIDE, 1), whole]}, tmp_path).samples == 2


def test_too_many_buckets_are_refused_before_the_work(tmp_path, monkeypatch, encoded):
    monkeypatch.setattr("latentcache.pipeline.samples._MOST_BUCKETS", 4)
    with pytest.raises(lc.LatentCacheError, match="make 5 buckets"):
        encode(EDITS, tmp_path)
    assert not encoded and encode({number: EDITS[number] for number in range(5)}, tmp_path).samples == 5


def test_merging_and_publishing_keep_references_and_their_ids(tmp_path, latent_of, encoded):
    first, second = {n: EDITS[n] for n in (0, 2, 4)}, {n: EDITS[n] for n in (1, 3)}
    encode(first, tmp_path / "first", flip=True, logvar=True)
    encode(second, tmp_path / "second", flip=True)
    lc.merge([tmp_path / "first", tmp_path / "second"], tmp_path / "merged", logvar=False, progress=False)
    lc.publish(tmp_path / "merged", tmp_path / "public", progress=False)
    assert len(lc.open(tmp_path / "merged").shards) == 5
    for name in ("merged", "public"):
        assert_true_references(tmp_path / name, first | second, latent_of)
        assert not faults(tmp_path / name)
    for name in ("first", "merged"):  # under a recipe with the log-variance, and with the ids that a merge worked out
        encoded.clear()
        assert encode(first, tmp_path / f"from {name}", flip=True, reuse=tmp_path / name).encoded == 0 and not encoded
        assert_true_references(tmp_path / f"from {name}", first, latent_of)


def test_a_damaged_reference_is_found_and_comes_back_from_another_sample(tmp_path, latent_of, encoded):
    edits = {number: EDITS[number] for number in range(5)}
    encode(edits, tmp_path)
    cache = lc.open(tmp_path)
    (tar,) = cache.shard_urls("64x64+48x24+16x40")
    (sample,) = (each for each in cache.samples() if each.described().path == "2")
    flip_bit(Path(tar), Path(tar).read_bytes().index(sample.arrays()["reference01"].tobytes()))
    with pytest.raises(lc.LatentCacheError, match="checksum"):
        list(lc.LatentStream(tmp_path, 1))
    assert sum(batch["weights"].sum() for batch in lc.LatentStream(tmp_path, 1, max_damaged=1)) == 4
    assert faults(tmp_path)
    mend(tmp_path)
    assert_true_references(tmp_path, {number: edits[number] for number in (0, 1, 3, 4)}, latent_of)
    encoded.clear()
    encode(edits, tmp_path)
    assert encoded == {(64, 64): 1}
    assert_true_references(tmp_path, edits, latent_of)


def test_a_caches_accessors_give_references(tmp_path):
    encode({2: EDITS[2]}, tmp_path)
    cache, batch = lc.open(tmp_path), next(iter(lc.LatentStream(tmp_path, 1)))
    assert sorted(cache[batch["keys"][0]].arrays()) == ["latent", "reference00", "reference01"]
    (stock,) = cache.webdataset()
    for own, theirs, (size, seed) in zip(batch["references"], stock["references"], EDITS[2], strict=True):
        torch.testing.assert_close(own[0], theirs)
        assert psnr(lc.decode(cache, own)[0], picture(*size, seed)) > psnr(picture(*size, 0), picture(*size, seed)) + 6


def test_a_clip_has_still_references(tmp_path, latent_of):
    class Clips(Edits):
        def read(self, unit, names=None):
            frames, file = [picture(64, 64, seed) for seed in range(5)], io.BytesIO()
            frames[0].save(file, "WEBP", save_all=True, append_images=frames[1:], duration=100)
            return [replace(item, image=file.getvalue()) for item in super().read(unit)]

    encode(Clips({0: EDITS[0]}), tmp_path, frames=5, fps=10, image_condition=True)
    (batch,) = lc.LatentStream(tmp_path, 1)
    assert batch["latents"].shape[2] > 1
    torch.testing.assert_close(batch["references"][0][0], latent_of(WIDE, 100)[:, None], atol=2e-3, rtol=2e-3)
