"""References, from a source's items to the batch."""

import io
from collections import Counter

import pytest
import torch
from PIL import ImageOps

import latentcache as lc
from latentcache.models.vae_encoder import Encoder
from tests.support import picture

WIDE, TALL, SQUARE = (48, 24), (16, 40), (32, 32)


def png(size, seed):
    file = io.BytesIO()
    picture(*size, seed).save(file, "PNG")
    return file.getvalue()


class Edits(lc.Source):
    """Each target's references are a size and a seed, or bytes."""

    def __init__(self, edits):
        self.edits = edits

    def units(self):
        return [lc.Unit(str(number)) for number in self.edits]

    def read(self, unit, names=None):
        number = int(unit.name)
        references = [each if isinstance(each, bytes) else png(*each) for each in self.edits[number]]
        yield lc.Item(unit.name, png((64, 64), number), f"edit {number}", {"n": number}, references=references)


def encode(edits, cache, **options):
    options = {"model": "builtin", "resolution": 64, "progress": False, "executor": "inline"} | options
    return lc.encode(Edits(edits) if isinstance(edits, dict) else edits, cache, **options)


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
