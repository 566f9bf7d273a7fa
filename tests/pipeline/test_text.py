import gc
import shutil
import weakref

import pytest
import torch

import latentcache as lc
from latentcache.models.text import TextEncoder
from latentcache.models.vae_encoder import Encoder
from tests.caches import encode, faults, flip_bit, mend
from tests.support import make_folder
from tests.tiny_pipelines import tiny_pipeline


@pytest.fixture(scope="module")
def pipe():
    return tiny_pipeline("sd15")


def with_text(pipe, source, cache, **options):
    return encode(source, cache, model="sd15", vae=pipe.vae, text_encoder=pipe, **options)


def assert_embeddings_fit_captions(pipe, cache):
    for batch in lc.LatentStream(cache, batch_size=4):
        with torch.no_grad():
            expected = pipe.encode_prompt(batch["captions"], "cpu", 1, False)[0]
        torch.testing.assert_close(batch["prompt_embeds"].float(), expected, atol=0.02, rtol=0.02)
    assert faults(cache) == []


def test_only_new_captions_are_embedded(pipe, tmp_path, through_vae, embedded):
    source, cache = make_folder(tmp_path / "photos", 6), tmp_path / "cache"
    for name in ("000.txt", "001.txt", "003.txt"):
        (source / name).write_text("a dog")
    encode(source, cache, model="sd15", vae=pipe.vae)
    through_vae()
    assert with_text(pipe, source, cache, dry_run=True).captions_encoded == 4
    assert with_text(pipe, source, cache).captions_encoded == 4
    assert embedded() == ["", "a dog", "picture 2", "picture 4", "picture 5"]
    assert len(list(cache.glob("text/*.tar"))) == 4
    assert not lc.encode(source, cache).published

    (source / "002.txt").write_text(long := "a very long caption " * 40)
    shutil.copy(source / "004.png", source / "copy.png")
    assert with_text(pipe, source, cache).captions_truncated == 1
    assert embedded() == [long.strip()]
    with_text(pipe, source, tmp_path / "other", reuse=cache)
    assert (embedded(), through_vae()) == ([], 0)
    for each in (cache, tmp_path / "other"):
        assert_embeddings_fit_captions(pipe, each)


@pytest.mark.parametrize("text_from_the_start", [True, False])
def test_no_shard_or_column_shard_outgrows_the_limit(pipe, tmp_path, through_vae, text_from_the_start):
    source, cache = make_folder(tmp_path / "photos", 40, sizes=[(64, 64)]), tmp_path / "cache"
    limit, one_sample = 0.1 * 2**20, 12_000
    if not text_from_the_start:
        encode(source, cache, model="sd15", vae=pipe.vae, shard_megabytes=0.1)
    for more in (0, 7):
        with_text(pipe, make_folder(source, more, sizes=[(64, 64)], first=40), cache, shard_megabytes=0.1)
        table, [embeddings] = lc.open(cache).shards, lc.open(cache).column_tables.values()
        assert limit / 2 < (table["size"] + embeddings["size"]).max() < limit + one_sample
    assert through_vae() == 47
    assert not with_text(pipe, source, cache).published
    assert_embeddings_fit_captions(pipe, cache)


def test_a_large_shard_that_has_its_column_shard_stays(pipe, tmp_path):
    source, cache = make_folder(tmp_path / "photos", 12, sizes=[(64, 64)]), tmp_path / "cache"
    with_text(pipe, source, cache)
    with_text(pipe, source, cache, shard_megabytes=0.02)
    assert lc.open(cache).listed() == lc.open(cache, 1).listed()


def test_column_shards_without_indexes_still_donate(pipe, tmp_path, embedded):
    source, cache = make_folder(tmp_path / "photos", 6), tmp_path / "cache"
    with_text(pipe, source, cache)
    embedded()
    for path in cache.rglob("*.idx"):
        path.unlink()
    assert not with_text(pipe, source, cache).published and embedded() == []
    assert_embeddings_fit_captions(pipe, cache)


def test_other_text_encoders_need_force_and_no_vae(pipe, tmp_path, through_vae):
    source, cache, other = make_folder(tmp_path / "photos", 2), tmp_path / "cache", tiny_pipeline("sd15", seed=1)
    with_text(pipe, source, cache)
    through_vae()
    with pytest.raises(lc.LatentCacheError, match=r"text encoders.*--force"):
        encode(source, cache, model="sd15", vae=pipe.vae, text_encoder=other)
    encode(source, cache, model="sd15", vae=pipe.vae, text_encoder=other, force=True)
    assert through_vae() == 0
    assert_embeddings_fit_captions(other, cache)


@pytest.mark.parametrize("part", ["column shard", "empty caption", "shard"])
def test_a_repair_redoes_only_the_damaged_side(pipe, tmp_path, through_vae, embedded, part):
    source, cache = make_folder(tmp_path / "photos", 6), tmp_path / "cache"
    with_text(pipe, source, cache)
    opened = lc.open(cache)
    column = opened.snapshot.column("text")
    shard = {"column shard": opened.column_shard(0, column), "empty caption": column.empty, "shard": opened.shard(0)}
    flip_bit(cache / shard[part].tar, 700)
    mend(cache)
    through_vae(), embedded()
    with_text(pipe, source, cache)
    assert (through_vae(), len(embedded())) == ((1, 0) if part == "shard" else (0, 1))
    assert_embeddings_fit_captions(pipe, cache)


def test_the_vae_is_unloaded_before_the_text_encoders_load(pipe, tmp_path, monkeypatch):
    encoders, alive = weakref.WeakSet(), []
    start_vae, start_text = Encoder.__init__, TextEncoder.__init__

    def watch_vae(self, *arguments, **options):
        encoders.add(self)
        start_vae(self, *arguments, **options)

    def watch_text(self, *arguments, **options):
        gc.collect()
        alive.append(len(encoders))
        start_text(self, *arguments, **options)

    monkeypatch.setattr(Encoder, "__init__", watch_vae)
    monkeypatch.setattr(TextEncoder, "__init__", watch_text)
    with_text(pipe, make_folder(tmp_path / "photos", 2), tmp_path / "cache")
    assert alive == [0]
