"""Reading a sample in parts gives what reading it whole does, from fewer bytes."""

import random

import numpy as np
import pytest
import torch

from latentcache import LatentStream
from latentcache.cache import Cache
from latentcache.cache.index import CAPTION, FIRST_SLOT, JSON, PATH
from latentcache.cache.reader import read_rows
from latentcache.errors import DamageError
from tests.caches import flip_bit
from tests.minio import minio  # noqa: F401
from tests.stream.batches.handmade import CountingStorage, add_feature, add_text, embed, with_old_indexes
from tests.synthetic import Part, assert_same, real, write_cache

KINDS = ("latent", "logvar", "mask", "pair", "pair_logvar")
LARGE = (512, 512)


@pytest.mark.parametrize("seed", range(8))
def test_old_new_and_mixed_indexes_give_the_same_batches(tmp_path, seed):
    rng = random.Random(seed)
    parts = [Part(rng.randint(3, 9), bucket, repeats=rng.randint(1, 3)) for bucket in [(32, 16), (256, 256), LARGE]]
    kinds, variants = KINDS[: rng.choice([2, 3, 5])], rng.choice([1, 2, 12])
    caption = ["caption {}".format, lambda number: "猫\0" * (number % 3)][seed % 2]
    cache = write_cache(tmp_path, parts, kinds=kinds, variants=variants, shard_samples=4, text=True, caption=caption)
    options = {"posterior": rng.choice(["mean", "sample"]), "metadata": rng.choice([(), "score"]), "seed": seed}
    expected, positions = list(LatentStream(cache, 3, **options)), range(len(cache.shards))
    for old in (positions[::2], positions):
        cache = with_old_indexes(cache, old)
        assert_same(LatentStream(cache, 3, **options), expected)


@pytest.mark.parametrize(("posterior", "tensors"), [("mean", 1), ("sample", 2)])
def test_only_the_shown_variants_tensors_are_read(tmp_path, posterior, tensors):
    write_cache(tmp_path, [Part(24, LARGE)], kinds=KINDS[:2], variants=6)
    storage = CountingStorage(str(tmp_path))
    assert sorted(real(LatentStream(Cache(storage), 4, posterior=posterior))) == list(range(24))
    assert 1 < storage.received / (24 * tensors * 4 * 64 * 64 * 2) < 1.06


def test_only_the_shown_variants_feature_and_entrys_embedding_are_read(tmp_path):
    cache = write_cache(tmp_path, [Part(12, LARGE)], variants=4, caption=lambda n: f"a {n}\nb {n}\nc {n}\nd {n}")
    cache = add_feature(cache, "big", lambda number, variant: np.full(20_000, variant, np.float16))
    add_text(cache, "text", "caption", lambda n: f"a {n}\nb {n}\nc {n}\nd {n}", lines=True, width=4096)
    storage, used = CountingStorage(str(tmp_path)), 0
    for batch in LatentStream(Cache(storage), 4, features="big", pick_line=True):
        assert torch.equal(batch["features"]["big"][:, -1], batch["crop_top_left"][:, 0].float())
        used += (
            2 * (batch["latents"].numel() + batch["features"]["big"].numel()) + 4 * 4096 * batch["prompt_mask"].sum()
        )
    assert 1 < storage.received / used < 1.15  # with the empty caption's


@pytest.mark.parametrize("part", [PATH, CAPTION, JSON, "shown", "hidden"])
def test_every_part_that_is_used_is_checked(tmp_path, part):
    cache = write_cache(tmp_path, [Part(1, LARGE)], variants=2)
    options = {"metadata": "score" if part == JSON else ()}
    expected = list(LatentStream(cache, **options))
    shown = int(expected[0]["crop_top_left"][0, 0])
    number = {"shown": FIRST_SLOT + shown, "hidden": FIRST_SLOT + 1 - shown}.get(part, part)
    offset, length, _ = read_rows(cache.storage, cache.shard(0))["parts"][0, number].tolist()
    flip_bit(tmp_path / cache.shard(0).tar, offset + length - 2)
    if part == "hidden":
        assert_same(LatentStream(cache, **options), expected)
    else:
        with pytest.raises(DamageError, match="has the wrong checksum"):
            list(LatentStream(cache, **options))


def test_a_tar_that_is_cut_short_loses_only_the_samples_beyond(tmp_path):
    cache = write_cache(tmp_path, [Part(5, LARGE)], variants=3)
    tar = tmp_path / cache.shard(0).tar
    tar.write_bytes(tar.read_bytes()[: int(read_rows(cache.storage, cache.shard(0))["offset"][3]) + 40_000])
    assert sorted(real(LatentStream(cache, 2, max_damaged=2))) == [0, 1, 2]


def test_caches_with_other_variants_masks_and_indexes_mix(tmp_path):
    parts = [Part(6, LARGE), Part(3)]
    caches = {
        "a": write_cache(tmp_path / "a", parts, variants=4, kinds=("latent", "mask")),
        "b": write_cache(tmp_path / "b", parts, first=9),
        "c": write_cache(tmp_path / "c", parts, first=18, variants=2),
    }
    caches["c"] = with_old_indexes(caches["c"], [0, 1])
    alone = {}
    for label, cache in caches.items():
        for batch in LatentStream({label: cache}, 1):
            alone[label, batch["keys"][0]] = batch
    for batch in LatentStream(caches, 4):
        for position, name in enumerate(zip(batch["sources"], batch["keys"], strict=True)):
            own = alone.pop(name)
            assert batch["ids"][position] == own["ids"][0]
            assert torch.equal(batch["latents"][position], own["latents"][0])
            assert (batch["masks"][position] == own.get("masks", torch.ones(1))[0]).all()
    assert not alone


def test_an_object_store_gives_the_batches_of_the_disk(tmp_path, minio):  # noqa: F811
    options = {"kinds": KINDS[:3], "variants": 4, "text": True}
    caches = [write_cache(root, [Part(7, LARGE), Part(3)], **options) for root in (tmp_path, f"{minio.bucket()}/c")]
    for options in ({}, {"posterior": "sample", "metadata": "score"}):
        assert_same(*(LatentStream(cache, 2, **options) for cache in caches))


@pytest.mark.parametrize("width", [6, 3000, 30_000], ids=["one gather", "several", "a copy for each sample"])
def test_embeddings_of_any_size_are_padded_with_zeros(tmp_path, width):
    cache = add_text(write_cache(tmp_path, [Part(24)]), "text", "caption", "caption {}".format, width=width)
    (batch,) = LatentStream(cache, 24, caption_dropout=0.2, dtype=torch.float64)
    assert "" in batch["captions"]
    for caption, embeds in zip(batch["captions"], batch["prompt_embeds"], strict=True):
        expected = embed(caption, width=width)["prompt_embeds"]
        assert np.array_equal(embeds[: len(expected)], expected) and not embeds[len(expected) :].any()


def test_loads_end_where_blocks_do(tmp_path, monkeypatch):
    write_cache(tmp_path, [Part(2048)], shard_samples=2048)  # 256 blocks of 8, in 64 strips that each wrap around once
    storage, requests = CountingStorage(str(tmp_path)), []
    cache, read = Cache(storage), storage.read
    monkeypatch.setattr(storage, "remote", True)
    monkeypatch.setattr(storage, "read", lambda name, *ends: (requests.append(name), read(name, *ends))[1])
    assert len(real(LatentStream(cache, 64, read_ahead_mb=6))) == 2048
    assert requests.count(cache.shard(0).tar) <= 256 + 64 + 64  # the first load is a single step
