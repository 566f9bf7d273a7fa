"""An upgrade applies today's rules, and encodes only what was wrong. The frozen caches are never written again."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import latentcache as lc
from latentcache.cache.layout import seal
from latentcache.pipeline import recipe, resolve_options
from tests.caches import assert_fresh, assert_same, by_path, contents, encode, faults, files, settle
from tests.sources.datasets import IMAGES, write, zipped
from tests.support import ROOT, make_folder, run

FROZEN = {"format1": ["photos"], "format1-full": ["photos", "drawings"]}
FULL = FROZEN["format1-full"]


@pytest.fixture
def thaw(tmp_path, monkeypatch):
    """Works in a copy of a frozen folder, where the paths that its cache remembers lead somewhere."""
    return lambda name: monkeypatch.chdir(shutil.copytree(ROOT / "tests/cache" / name, tmp_path / name))


@pytest.fixture
def full(thaw):
    """Its text recipe is that of transformers 5.0, which named CLIP's tensors otherwise than later versions do."""
    thaw("format1-full")


def stored():
    return {name: data for name, data in files("cache").items() if not name.startswith("memo")}


def edit_json(path, change):
    value = json.loads(Path(path).read_bytes())
    change(value)
    Path(path).write_text(json.dumps(value))


def edit_snapshot(change):
    header = json.loads(Path("cache/snapshots/000001.json").read_text())
    del header["checksum"]
    change(header)
    Path("cache/snapshots/000001.json").write_bytes(seal(header))


def loaded_pipeline():
    class Pipeline:
        tokenizer = transformers.AutoTokenizer.from_pretrained("model/tokenizer")
        text_encoder = transformers.CLIPTextModel.from_pretrained("model/text_encoder")

    return Pipeline()


def assert_true_embeddings(*caches):
    pipe, seen = loaded_pipeline(), 0
    for batch in lc.LatentStream(list(caches), batch_size=1):
        tokens = pipe.tokenizer(batch["captions"], padding="max_length", truncation=True, return_tensors="pt")
        expected = pipe.text_encoder(tokens.input_ids)[0].detach()
        torch.testing.assert_close(batch["prompt_embeds"].float(), expected, atol=0.01, rtol=0.01)
        seen += 1
    assert seen >= 3 * len(caches)


def test_the_full_cache_is_whole_and_holds_what_this_release_would_write(full):
    assert faults("cache") == []
    samples = by_path("cache", "first")
    assert sorted(samples["0.png"]["tensors"]) == ["latent", "latent.1", "mask", "mask.1", "pair", "pair.1"]
    assert (samples["0.png"]["metadata"], samples["1.png"]["caption"]) == ({"score": 6.5}, "Ein Café, 猫")
    sides = [[b["paths"][0] for b in lc.LatentStream("cache", 1, validation=side)] for side in (False, True)]
    assert all(sides) and sorted(sides[0] + sides[1]) == sorted(samples)
    assert_true_embeddings("cache")
    options = {"masks": "masks", "pairs": "pairs", "flip": True, "validation": 0.3, "max_buckets": 2}
    encode(FULL, "new", model="sd15", vae="model", text_encoder="model", resolution=32, step=8, **options)
    assert_same(contents("new"), contents("cache"))
    assert_true_embeddings("cache", "new")


@pytest.mark.parametrize("name", FROZEN)
def test_an_update_of_a_frozen_cache_encodes_nothing_and_then_has_nothing_to_do(thaw, name):
    thaw(name)
    before = contents("cache")
    summary = lc.encode(FROZEN[name], "cache")
    assert (summary.encoded, summary.captions_encoded, summary.changed, summary.removed) == (0, 0, 0, 0)
    assert_same(contents("cache"), before)
    assert_same(contents("cache", 1), before)
    written = stored()
    assert not lc.encode(FROZEN[name], "cache").published and stored() == written


@pytest.fixture
def misread(tmp_path, monkeypatch):
    """A cache, with its memo, from other code that took masks for samples and knew no folder of captions."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    names = "a.png", "a-masklabel.png", "a-condlabel.png"
    write(tmp_path, {"set.zip": zipped({**dict(zip(names, IMAGES, strict=False)), "captions/a.txt": "a dog"})})
    with monkeypatch.context() as patch:
        patch.setattr("latentcache.sources.masks.NonSamples.file", lambda *_: None)
        patch.setattr("latentcache.sources.tables.nearby.NearbyTables.caption_file", lambda *_: None)
        patch.setattr("latentcache.pipeline.scan_cache.code_id", lambda: bytes(16))
        assert encode("set.zip", "cache").missing_captions == 3
    edit_snapshot(lambda header: header["options"].update(conventions=False, cls=False, original_size="file"))


def test_an_update_reads_the_source_by_todays_rules(misread, through_vae):
    old_memo = set(Path("cache/memo").glob("*.scan"))
    assert lc.encode("set.zip", "other", reuse="cache").samples == 1
    summary = lc.encode("set.zip", "cache")
    assert (summary.published, summary.removed, summary.changed, through_vae()) == (True, 2, 1, 0)
    assert "--masks masklabel" in str(summary.warnings)
    assert old_memo and old_memo.isdisjoint(Path("cache/memo").iterdir())
    assert len(lc.open("cache", 1)) == 3
    for cache in ("cache", "other"):
        assert_fresh("set.zip", cache)


def test_other_code_tries_again_what_failed_to_decode(tmp_path, monkeypatch):
    source = make_folder(tmp_path / "photos", 2)
    (source / "cut.png").write_bytes(IMAGES[0][:-200])
    with monkeypatch.context() as patch:
        patch.setattr("latentcache.pipeline.samples.code_id", lambda: bytes(16))
        encode(source, tmp_path / "cache")
        assert encode(source, tmp_path / "cache", dry_run=True).encoded == 0
    assert encode(source, tmp_path / "cache", dry_run=True).encoded == 1


def test_a_cache_that_was_given_loose_switches_keeps_its_latents(tmp_path, monkeypatch, through_vae):
    monkeypatch.chdir(tmp_path)
    source, parts = make_folder(tmp_path / "photos", 2), recipe._parts
    with monkeypatch.context() as first_release:
        first_release.setattr(recipe, "_parts", lambda *arguments: parts(*arguments) | {"logvar": 0})
        encode(source, "cache", flip=True)
    edit_snapshot(lambda header: header["options"].update(flip="false", logvar=0))
    through_vae()
    assert encode(source, "cache", logvar=False).encoded == 0
    encode(make_folder(source, 1, first=2), "cache")
    assert through_vae() == 2


def test_a_cache_that_was_given_true_and_false_for_numbers_keeps_its_latents(thaw):
    thaw("format1")
    edit_snapshot(lambda header: header["options"].update(crops=True, validation=False))
    assert lc.encode("photos", "cache").encoded == 0


def test_old_embeddings_stay_while_new_ones_join_them(full):
    Path("photos/0.txt").write_text("edited")
    summary = lc.encode(FULL, "cache", devices="cpu", executor="processes")
    assert (summary.encoded, summary.captions_encoded) == (0, 1)
    assert lc.open("cache").snapshot.column("text").recipe == lc.open("cache", 1).snapshot.column("text").recipe
    assert lc.encode(FULL, "other", reuse="cache").captions_encoded == 0
    assert_true_embeddings("cache", "other")


def test_embeddings_that_a_repair_took_out_outlast_gc_and_keep_their_recipe(full):
    before = lc.open("cache").snapshot.column("text")
    Path("cache", before.empty.tar).unlink()
    Path("cache/tags/first.json").unlink()
    assert "lacks the empty caption's embedding" in run("verify", "cache", "--repair").stdout
    refused = run("gc", "cache", "--grace", 0)
    assert refused.returncode == 1 and "lacks the empty caption's embedding" in refused.stderr
    assert lc.encode(FULL, "cache").captions_encoded == 0  # a sample without a caption donates the lost one
    assert lc.open("cache").snapshot.column("text").recipe == before.recipe
    assert run("gc", "cache", "--grace", 0).returncode == 0
    assert_true_embeddings("cache")


def described_by_another_version(header):
    """As with T5's tokenizer and UMT5's configuration, which 5.0 and later versions hold differently."""
    header["text"]["recipe"]["encoders"][0].update(config="0" * 32, tokenizer="0" * 32)


CHANGES = {
    "config": lambda: edit_json("model/text_encoder/config.json", lambda c: c.update(layer_norm_eps=0.1)),
    "tokenizer": lambda: edit_json(
        "model/tokenizer/tokenizer.json", lambda t: t["pre_tokenizer"].update(add_prefix_space=True)
    ),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_encoders_that_another_version_described_must_reproduce_the_embeddings(full, change):
    edit_snapshot(described_by_another_version)
    if change:
        CHANGES[change]()
        with pytest.raises(lc.LatentCacheError, match=r"text encoders.*--force"):
            lc.encode(FULL, "cache")
    else:
        old = lc.open("cache").snapshot.column("text").recipe
        lc.encode(FULL, "cache")
        assert lc.open("cache").snapshot.column("text").recipe == old


def test_files_are_recognised_without_transformers_and_any_change_to_them_counts(full):
    encode(FULL, "new", model="sd15", vae="model", text_encoder="model")
    shutil.rmtree("new/memo", ignore_errors=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert not lc.encode(FULL, "new").published
    edit_json("model/text_encoder/config.json", lambda c: c.update(layer_norm_eps=1.1e-5))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(lc.LatentCacheError, match=r"text encoders.*--force"):
        patch.setattr(sys.modules["transformers"], "__version__", "9.0")
        lc.encode(FULL, "new")


def test_files_and_the_pipeline_loaded_from_them_are_the_same_encoders(full):
    options = {"model": "sd15", "vae": "model", "resolution": 32}
    for cache, first, then in (("a", "model", loaded_pipeline()), ("b", loaded_pipeline(), "model")):
        assert encode("photos", cache, text_encoder=first, **options).captions_encoded == 3
        assert encode("photos", cache, text_encoder=then, **options).captions_encoded == 0
    assert lc.encode(FULL, "cache", text_encoder=loaded_pipeline()).captions_encoded == 0
    assert_true_embeddings("a", "b")


def test_an_old_cache_is_checked_against_its_encoders_only_once(full, monkeypatch):
    settle()
    lc.encode(FULL, "cache")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert not lc.encode(FULL, "cache").published


def test_the_default_step_follows_frames_and_a_chosen_one_stays():
    stills, clips = {"model": "builtin"}, {"model": "builtin", "frames": 9}
    default, chosen = (resolve_options([], stills | step).to_stored() for step in ({}, {"step": 64}))
    of_clips = resolve_options([], clips)
    assert (default["step"], of_clips.step) == (64, 32)
    assert resolve_options([], clips, default) == resolve_options([], clips, chosen, ["step"]) == of_clips
    of_stills = resolve_options([], {}, of_clips.to_stored(), ["frames"])
    assert resolve_options([], clips, chosen).step == of_stills.step == 64
