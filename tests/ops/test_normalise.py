"""`normalise`, against numpy and the VAE's own `encode`."""

import json
import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from latentcache.errors import UsageError
from latentcache.ops import normalise
from latentcache.pipeline.draft import Draft
from tests.caches import contents, copy_cache, encode, faults, files, gc
from tests.clips import write_video
from tests.pipeline.test_custom_model import Own, custom
from tests.pipeline.test_custom_video import Causal
from tests.support import make_folder
from tests.tiny import tiny_vae

MEAN, STD = [1, -2, 3, 0, 0.5], [2, 4, 0.5, 1, 8]


@pytest.fixture
def source(tmp_path):
    return make_folder(tmp_path / "photos", 4)


@pytest.fixture
def cache(tmp_path, source):
    custom(source, tmp_path / "cache", Own())
    return tmp_path / "cache"


def streamed(cache, **options):
    return [batch["latents"] for batch in lc.LatentStream(cache, 1, dtype=torch.float32, **options)]


def numbers(cache):
    found = lc.open(cache).snapshot.normalisation
    return list(found.shift), [1 / scale for scale in found.scale]


def assert_standard(cache):
    values = torch.cat([latents[0].flatten(1) for latents in streamed(cache)], 1).double().numpy()
    np.testing.assert_allclose(values.mean(1), 0, atol=1e-3)
    np.testing.assert_allclose(values.std(1), 1, atol=1e-4)


def test_given_numbers_need_only_the_cache_and_change_only_the_header(source, cache):
    raw, before = streamed(cache), files(cache / "shards")
    picture = lc.decode(cache, raw[0], vae=Own())[0]
    shutil.rmtree(source)
    assert lc.normalise(cache, torch.tensor(MEAN).view(1, 5, 1, 1), np.array(STD)) == lc.Normalised(
        2, True, MEAN, STD, 0
    )
    mean, std = (torch.tensor(each).view(5, 1, 1) for each in (MEAN, STD))
    torch.testing.assert_close(streamed(cache), [(each - mean) / std for each in raw])
    np.testing.assert_allclose(lc.decode(cache, streamed(cache)[0], vae=Own())[0], picture, atol=1)
    assert files(cache / "shards") == before and faults(cache) == []
    assert not lc.normalise(cache, MEAN, STD).published
    assert lc.normalise(cache, reset=True).snapshot == 3
    torch.testing.assert_close(streamed(cache), raw)


def test_measuring_standardises_the_training_clips_and_stills(tmp_path, cache):
    for split, first in (("train", 0), ("val", 20)):
        write_video(make_folder(tmp_path / split, 5, first=first) / "a.mkv", 9, first=first)
    custom([tmp_path / "train", tmp_path / "val"], cache := tmp_path / "clips", Causal(), frames=(1, 9))
    assert lc.normalise(cache, progress=False).measured == 6 == len(lc.open(cache)) - 6
    assert_standard(cache)
    one = lc.normalise(cache, samples=1, progress=False)
    means = [sample["tensors"]["latent"].reshape(5, -1).mean(1) for sample in contents(cache).values()]
    assert one.measured == 1 and any(np.allclose(one.mean, each, atol=1e-5) for each in means)


def test_folded_channels_are_measured_apart(tmp_path, source):
    custom(source, tmp_path / "cache", tiny_vae("flux2"))
    assert len(lc.normalise(tmp_path / "cache", progress=False).std) == 128
    assert_standard(tmp_path / "cache")


def test_the_numbers_stay_until_the_vae_changes(tmp_path, source, cache, caplog):
    lc.normalise(cache, MEAN, STD)
    assert not custom(source, cache, Own()).published and not encode(source, cache, model=None).published
    assert custom(make_folder(source, 1, first=4), cache, Own()).encoded == 1 and numbers(cache) == (MEAN, STD)
    encode(source, tmp_path / "reusing", model=None, vae=Own(), reuse=cache)
    assert custom(make_folder(tmp_path / "more", 1, first=5), cache, Own(), append=True).encoded == 1
    lc.remove(cache, "path LIKE '%001.png'", progress=False)
    copy_cache(cache, tmp_path / "copy")
    lc.publish(cache, tmp_path / "public", progress=False)
    for each in ("cache", "reusing", "copy", "public"):
        assert numbers(tmp_path / each) == (MEAN, STD)
    custom(source, tmp_path / "reusing", Own(seed=1), force=True)
    assert numbers(tmp_path / "reusing") == ([0], [1]) and "latentcache normalise" in caplog.text


def test_a_merge_needs_equal_numbers_and_keeps_its_own(tmp_path, cache):
    other, merged = tmp_path / "other", tmp_path / "merged"
    custom(make_folder(tmp_path / "more", 1, first=5), other, Own())
    lc.merge([cache, other], merged, progress=False)
    lc.normalise(merged, MEAN, STD)
    custom(make_folder(tmp_path / "more", 1, first=6), other, Own())
    lc.merge([cache, other], merged, progress=False, force=True)
    assert numbers(merged) == (MEAN, STD) and len(lc.open(merged)) == 6
    measured = lc.normalise(cache, progress=False)
    with pytest.raises(lc.LatentCacheError, match="same --mean and --std"):
        lc.merge([cache, other], merged, progress=False)
    lc.normalise(other, measured.mean, measured.std)
    lc.merge([cache, other], merged, progress=False)
    assert numbers(merged) == numbers(cache)


def before_first(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def once(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, once)


@pytest.mark.parametrize("append", [False, True])
def test_an_encode_that_ran_meanwhile_keeps_them(source, cache, monkeypatch, append):
    before_first(monkeypatch, Draft, "publish", lambda: lc.normalise(cache, MEAN, STD))
    assert custom(make_folder(source, 1, first=4), cache, Own(), append=append).snapshot == 3
    assert numbers(cache) == (MEAN, STD)


def test_measuring_goes_on_top_of_new_samples_but_not_of_another_vae(source, cache, monkeypatch):
    before_first(monkeypatch, normalise, "_measure", lambda: custom(make_folder(source, 1, first=4), cache, Own()))
    assert lc.normalise(cache, progress=False).snapshot == 3 and len(lc.open(cache)) == 5
    before_first(monkeypatch, normalise, "_measure", lambda: custom(source, cache, Own(seed=1), force=True))
    with pytest.raises(lc.LatentCacheError, match="another VAE"):
        lc.normalise(cache, progress=False)


@pytest.mark.parametrize("new_snapshot", ["error", "now", "next_epoch"])
@pytest.mark.parametrize("steps", [1, 4])
def test_a_stream_never_changes_its_normalisation(cache, new_snapshot, steps):
    lc.normalise(cache, 1, 2)
    stream = lc.LatentStream(cache, 1)
    for _ in range(steps):
        next(iter(stream))
    state = json.loads(json.dumps(stream.state_dict()))
    for change in ({"reset": True}, {"mean": MEAN, "std": STD}):
        lc.normalise(cache, **change)
        with pytest.raises(UsageError, match="normalisation"):
            stream.refresh()
        with pytest.raises(UsageError, match=r"another normalisation.*snapshot=2"):
            lc.LatentStream(cache, 1, new_snapshot=new_snapshot).load_state_dict(state)
    lc.LatentStream(cache, 1, snapshot=2).load_state_dict(state)
    expected = [batch["latents"] for batch in stream]
    lc.normalise(cache, 1, 2)
    gc(cache)
    resumed = lc.LatentStream(cache, 1, new_snapshot=new_snapshot)
    resumed.load_state_dict(state)
    torch.testing.assert_close([batch["latents"] for batch in resumed], expected)


def test_a_state_from_before_any_were_set_is_refused(cache):
    state = lc.LatentStream(cache, 1).state_dict()
    lc.normalise(cache, MEAN, STD)
    with pytest.raises(UsageError, match="another normalisation"):
        lc.LatentStream(cache, 1).load_state_dict(state)


def test_bad_numbers_and_known_families_are_refused(tmp_path, source, cache):
    for given, says in [
        ({"mean": 0}, "together"),
        ({"mean": [0, 0], "std": 1}, "each of the 5 channels"),
        ({"mean": "a", "std": 1}, "must be numbers"),
        ({"mean": float("nan"), "std": 1}, "finite"),
        ({"mean": 0, "std": [1, 1, 0, 1, 1]}, "channel 2 is 0"),
        ({"mean": 0, "std": -1}, "above 0"),
        ({"mean": 0, "std": 1, "reset": True}, "only one of"),
        ({"samples": 0}, "whole number"),
    ]:
        with pytest.raises(UsageError, match=says):
            lc.normalise(cache, **given)
    assert lc.open(cache).snapshot.number == 1
    encode(source, tmp_path / "builtin")
    with pytest.raises(UsageError, match="--model custom"):
        lc.normalise(tmp_path / "builtin")
    custom(source, tmp_path / "flat", Own(lambda mean, _: mean * 0 + 0.1))
    with pytest.raises(lc.LatentCacheError, match=r"Channel 0 .* no deviation"):
        lc.normalise(tmp_path / "flat", progress=False)


def test_the_command_prints_flags_that_give_the_same_numbers(cache):
    def run(*flags):
        return CliRunner().invoke(app, ["normalise", str(cache), *flags], catch_exceptions=False).stdout

    said, flags = run().splitlines()
    assert "set by `normalise`" in CliRunner().invoke(app, ["info", str(cache)]).stdout
    assert said == "Snapshot 2 has this normalisation, measured on 4 samples:"
    assert json.loads(run(*flags.split(), "--json"))["published"] is False
    assert json.loads(run("--mean", "-1", "--std", "[2, 4, 0.5, 1, 8]", "--json"))["std"] == STD
