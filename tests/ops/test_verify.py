import random
import shutil

import pytest
import torch

import latentcache as lc
from latentcache.cache.reader import read_rows
from latentcache.ops.gc import collect, find_garbage
from latentcache.ops.verify import verify
from latentcache.storage import open_storage
from tests.caches import assert_fresh, by_path, encode, faults, flip_bit, mend
from tests.support import make_folder


@pytest.fixture
def encoded(tmp_path, through_vae):
    source, cache = make_folder(tmp_path / "photos", 9), tmp_path / "cache"
    encode(source, cache)
    through_vae()
    return source, cache


def damage_a_sample(cache, row=1):
    """Flip a bit in one sample's latent, and give its shard and key."""
    opened = lc.open(cache)
    shard = opened.shard(0)
    place = read_rows(opened.storage, shard)[row]
    flip_bit(cache / shard.tar, int(place["offset"]) + 900)
    return shard, place["key"].tobytes().hex()


def streamed(cache):
    for batch in lc.LatentStream(cache, batch_size=1):
        yield batch["keys"][0], (batch["paths"], batch["captions"], batch["time_ids"].tolist()), batch["latents"]


def test_verify_reports_every_flip_and_truncation_and_the_stream_is_never_wrong(encoded):
    _, cache = encoded
    right = {key: rest for key, *rest in streamed(cache)}
    chance = random.Random(0)
    targets = sorted(p for p in cache.rglob("*") if p.is_file() and p.stat().st_size and p.parent.name != "memo")
    assert {path.suffix for path in targets} == {".tar", ".idx", ".json", ".shards", ".parquet"}
    stopped = 0
    for _ in range(300):
        path = chance.choice(targets)
        whole = path.read_bytes()
        broken, position = bytearray(whole), chance.randrange(len(whole))
        broken[position] ^= 1 << chance.randrange(8)
        path.write_bytes(whole[:position] if chance.random() < 0.3 else broken)
        assert any(path.name in fault.file + fault.cause for fault in faults(cache)), (path, position)
        seen = []
        try:
            for key, texts, latents in streamed(cache):
                assert texts == right[key][0] and torch.equal(latents, right[key][1])
                seen.append(key)
        except lc.LatentCacheError:
            stopped += 1
        else:
            assert sorted(seen) == sorted(right)
        path.write_bytes(whole)
    assert stopped > 100 and faults(cache) == []


def test_a_repair_costs_only_the_damaged_sample(encoded, through_vae):
    source, cache = encoded
    paths = {sample["id"]: path for path, sample in by_path(cache).items()}
    shard, key = damage_a_sample(cache)
    [fault] = faults(cache)
    damaged = paths[read_rows(open_storage(cache), shard)[1]["id"].tobytes().hex()]
    assert (fault.file, fault.key, fault.path) == (shard.tar, key, damaged)
    with pytest.raises(lc.LatentCacheError, match=rf"(?=.*{shard.name})(?=.*{key})(?=.*--repair)"):
        list(streamed(cache))
    assert mend(cache).lost == 1
    assert faults(cache) == [] and len(list(streamed(cache))) == 8
    assert [skip.path for skip in lc.open(cache).skipped()] == [damaged]
    encode(source, cache)
    assert through_vae() == 1
    collect(storage := open_storage(cache), find_garbage(storage, grace_days=0))
    assert not (cache / shard.tar).exists() and not list(cache.glob("damaged/*"))
    assert_fresh(source, cache)


@pytest.mark.parametrize(
    ("lost", "images"),
    [("shards/64x64/*.idx", 0), ("shards/64x64/*.tar", 3), ("tables/*.shards", 0), ("tables/*.skipped", 0)],
)
def test_a_repair_after_losing_a_file(encoded, through_vae, lost, images):
    source, cache = encoded
    next(cache.glob(lost)).unlink()
    assert faults(cache)
    mend(cache)
    assert faults(cache) == []
    if lost != "tables/*.shards":
        assert (len(lc.open(cache)), len(list(lc.open(cache).skipped()))) == (9 - images, images)
    assert (encode(source, cache).snapshot == 1) == lost.endswith(".idx")
    assert through_vae() == images
    assert_fresh(source, cache)


def test_a_shard_that_is_put_back_is_taken_back(encoded, through_vae):
    source, cache = encoded
    encode(source, cache, tag="v1")
    tar = next(cache.glob("shards/*/*.tar"))
    away = tar.rename(cache.parent / "away")
    mend(cache)
    assert verify(open_storage(cache)).incomplete == ["1 (v1)"]
    away.rename(tar)
    mend(cache)
    assert verify(open_storage(cache)).incomplete == []
    assert encode(source, cache).encoded == through_vae() == 0


def test_a_damaged_newest_snapshot_is_an_error_until_it_is_repaired(encoded, through_vae):
    source, cache = encoded
    encode(make_folder(source, 2, first=20), cache)
    flip_bit(cache / "snapshots/000002.json", 200)
    for action in (lambda: lc.open(cache), lambda: encode(source, cache), lambda: find_garbage(open_storage(cache))):
        with pytest.raises(lc.LatentCacheError, match=r"000002\.json is damaged"):
            action()
    assert mend(cache).fell_back and len(lc.open(cache)) == 9
    summary = encode(source, cache)
    assert (summary.snapshot, summary.encoded) == (3, 0)
    assert_fresh(source, cache)


@pytest.mark.parametrize("how", ["reuse", "rewrite", "resume"])
def test_a_damaged_donor_is_never_copied(encoded, tmp_path, through_vae, how):
    source, cache = encoded
    damage_a_sample(cache)
    target, options = cache, {}
    if how == "reuse":
        target, options = tmp_path / "other", {"reuse": cache}
    elif how == "rewrite":
        for caption in source.glob("*.txt"):
            caption.write_text("edited")
    else:
        shutil.rmtree(cache / "snapshots")
    assert encode(source, target, **options).encoded == through_vae() == 1
    collect(storage := open_storage(target), find_garbage(storage, grace_days=0))
    assert_fresh(source, target)
