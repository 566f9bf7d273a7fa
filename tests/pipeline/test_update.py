import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import latentcache as lc
from latentcache.ops.gc import collect, find_garbage
from latentcache.pipeline import measuring
from latentcache.storage import open_storage
from tests.caches import assert_fresh, assert_same, by_path, contents, encode, files, gc, settle
from tests.support import make_folder, not_on_windows, picture
from tests.tiny import tiny_vae


@pytest.fixture
def encoded(tmp_path, through_vae):
    source, cache = make_folder(tmp_path / "photos", 9), tmp_path / "cache"
    encode(source, cache)
    assert through_vae() == 9
    return source, cache


def touch(source):
    for path in source.iterdir():
        path.touch()


def move(source):
    (source / "moved").mkdir()
    for path in list(source.glob("*.*")):
        path.rename(source / "moved" / f"new {path.name}")


def add_twins(source):
    for name in ("one.png", "two.png"):
        picture(70, 70, 99).save(source / name)


@pytest.mark.parametrize(
    ("change", "images", "published"),
    [
        (lambda source: None, 0, False),
        (touch, 0, False),
        (move, 0, True),
        (lambda source: (source / "003.txt").write_text("edited"), 0, True),
        (lambda source: (source / "003.png").unlink(), 0, True),
        (lambda source: make_folder(source, 2, first=20), 2, True),
        (lambda source: picture(96, 64, 77).save(source / "003.png"), 1, True),
        (lambda source: shutil.copy(source / "003.png", source / "copy.png"), 0, True),
        (add_twins, 1, True),
    ],
    ids=["nothing", "touched", "moved", "caption", "removed", "added", "changed", "copied", "twins"],
)
def test_only_what_changed_is_encoded(encoded, through_vae, change, images, published):
    source, cache = encoded
    change(source)
    summary = lc.encode(source, cache, progress=False)
    assert (through_vae(), summary.encoded, summary.published) == (images, images, published)
    assert summary.reused == summary.samples - images
    assert_fresh(source, cache)
    streamed = {b["paths"][0]: b["captions"][0] for b in lc.LatentStream(cache, batch_size=1)}
    assert streamed == {path: sample["caption"] for path, sample in by_path(cache).items()}


def test_a_copied_dataset_and_cache_are_up_to_date(encoded, tmp_path, through_vae):
    source, cache = (shutil.copytree(folder, tmp_path / "elsewhere" / f"{folder.name}2") for folder in encoded)
    assert not lc.encode(source, cache).published
    assert through_vae() == 0


def test_new_bucket_options_encode_the_images_that_move(encoded, through_vae):
    source, cache = encoded
    encode(source, cache, buckets="64x64,96x64,48x80")
    assert through_vae() == 3
    encode(source, cache, unset="buckets")  # the first snapshot's shards are still donors
    assert through_vae() == 0
    assert_fresh(source, cache)


def test_the_memo_spares_reading_but_misses_no_change(tmp_path, through_vae, monkeypatch):

    source, cache = make_folder(tmp_path / "photos", 4), tmp_path / "cache"
    picture(64, 64, 50).save(source / "a.bmp")
    settle()
    encode(source, cache)
    read, content = [], measuring.read_if_short
    monkeypatch.setattr(measuring, "read_if_short", lambda file, limit: read.append(file) or content(file, limit))
    through_vae()

    before = files(cache)
    encode(source, cache)
    assert (read, files(cache)) == ([], before)
    encode(source, cache, rehash=True)
    assert len(read) == 5

    old = (source / "a.bmp").stat()
    picture(64, 64, 51).save(source / "a.bmp")
    os.utime(source / "a.bmp", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (source / "a.bmp").stat().st_size == old.st_size
    (source / "001.txt").write_text("picture X")
    settle()
    encode(source, cache)
    assert (len(read), through_vae()) == (7, 1)
    for part in cache.glob("memo/*"):
        part.write_bytes(part.read_bytes()[:-3])
    assert not encode(source, cache).published
    assert_fresh(source, cache)


def test_other_weights_under_the_same_name_need_force(tmp_path, through_vae):
    source, cache, vae = make_folder(tmp_path / "photos", 3), tmp_path / "cache", tmp_path / "vae"
    tiny_vae("sd15", seed=0).save_pretrained(vae)
    settle()
    encode(source, cache, model="sd15", vae=vae)
    program = f"""
import sys, latentcache as lc
assert not lc.encode({str(source)!r}, {str(cache)!r}).published
assert not {{"torch", "diffusers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    tiny_vae("sd15", seed=1).save_pretrained(vae)
    with pytest.raises(lc.LatentCacheError, match=r"differs in the VAE's weights.*--force"):
        lc.encode(source, cache)
    through_vae()
    assert lc.encode(source, cache, force=True).encoded == through_vae() == 3
    assert_fresh(source, cache, model="sd15", vae=vae)


def test_other_preprocessing_needs_force(encoded, through_vae):
    with pytest.raises(lc.LatentCacheError, match="background colour"):
        encode(*encoded, background="black")
    encode(*encoded, background="black", force=True)
    assert through_vae() == 9


def test_a_cache_made_from_a_module_asks_for_it_only_to_encode(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 3), tmp_path / "cache"
    encode(source, cache, model="sd15", vae=tiny_vae("sd15"))
    (source / "000.txt").write_text("edited")
    assert lc.encode(source, cache).published
    with pytest.raises(lc.LatentCacheError, match="Pass vae="):
        lc.encode(make_folder(source, 1, first=5), cache)


def test_open_checks_the_vae(tmp_path):
    encode(make_folder(tmp_path / "photos", 1), tmp_path / "cache", model="sdxl", vae=tiny_vae("sdxl"))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert len(lc.open(tmp_path / "cache", vae=tiny_vae("sdxl").to(dtype))) == 1
    with pytest.raises(lc.LatentCacheError, match="other VAE weights"):
        lc.open(tmp_path / "cache", vae=tiny_vae("sdxl", seed=1))


def test_a_wrong_path_needs_force(encoded, tmp_path):
    other, cache = make_folder(tmp_path / "other", 9, first=100), encoded[1]
    with pytest.raises(lc.LatentCacheError, match=r"remove 9 of the 9 samples.*--force"):
        encode(other, cache)
    assert lc.open(cache).snapshot.number == 1
    assert encode(other, cache, force=True).removed == 9


def test_each_guard_needs_its_own_consent(encoded, tmp_path, through_vae, caplog):
    other, cache = make_folder(tmp_path / "other", 2, first=100), encoded[1]
    encode(*encoded, tag="v1")
    encode(other, cache, background="black", force=True, dry_run=True)
    assert "A real run needs --allow recipe,removal" in caplog.text
    for consent in ({"force": True}, {"allow": "recipe"}, {"allow": ["recipe", "tag"]}):
        with pytest.raises(lc.LatentCacheError, match=r"remove 9 of the 9 samples.*--allow (recipe,)?removal"):
            encode(other, cache, background="black", **consent)
    with pytest.raises(lc.LatentCacheError, match="--allow must be 'recipe' or"):
        encode(other, cache, allow="everything")
    assert not through_vae()
    with pytest.raises(lc.LatentCacheError, match=r"tag 'v1'.*--allow removal,tag"):
        encode(other, cache, tag="v1", force=True)
    assert lc.open(cache).snapshot.number == 1
    assert encode(other, cache, background="black", tag="v1", allow="recipe,removal", force=True).removed == 9


def test_a_command_that_forced_a_recipe_removes_nothing_when_it_is_repeated(encoded):
    source, cache = encoded
    assert encode(source, cache, background="black", force=True).encoded == 9
    assert not encode(source, cache, background="black", force=True).published
    assert encode(make_folder(source, 1, first=50), cache).encoded == 1
    for path in sorted(source.glob("*.png"))[2:]:
        path.unlink()
    with pytest.raises(lc.LatentCacheError, match=r"remove 8 of the 10 samples.*add --allow removal\.$"):
        encode(source, cache, background="black", force=True)
    assert encode(source, cache, allow="removal").removed == 8


def test_renamed_files_are_not_removed_under_a_new_recipe(encoded):
    for path in list(encoded[0].iterdir()):
        path.rename(path.with_name(f"new {path.name}"))
    assert encode(*encoded, background="black", force=True).removed == 0


def test_a_merge_costs_no_vae_time_and_stands_alone(encoded, tmp_path, through_vae):
    source, cache = encoded
    encode(more := make_folder(tmp_path / "more", 4, first=30), tmp_path / "second")
    merged = shutil.copytree(more, tmp_path / "merged")
    for path in source.glob("00[0-4].*"):
        shutil.copy(path, merged / f"old {path.name}")
    through_vae()
    summary = lc.encode(merged, tmp_path / "third", reuse=[cache, tmp_path / "second"])
    assert (through_vae(), summary.reused) == (0, 9)
    shutil.rmtree(cache), shutil.rmtree(tmp_path / "second")
    assert_fresh(merged, tmp_path / "third")


def test_a_donor_of_another_recipe_gives_nothing_and_says_so(encoded, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("latentcache"), "propagate", True)
    assert encode(encoded[0], tmp_path / "other", reuse=encoded[1], dtype="float32").encoded == 9
    assert "stored dtype" in caplog.text


def test_a_dry_run_predicts_and_writes_nothing(encoded, through_vae):
    source, cache = encoded
    make_folder(source, 2, first=20)
    (source / "001.txt").write_text("edited")
    before = files(cache)
    planned = encode(source, cache, dry_run=True)
    assert (files(cache), through_vae()) == (before, 0)
    done = encode(source, cache)
    assert (planned.samples, planned.encoded, planned.buckets) == (done.samples, done.encoded, done.buckets)
    written = sum(len(data) for name, data in files(cache).items() if name.endswith(".tar") and name not in before)
    assert planned.bytes_to_rewrite == pytest.approx(written, rel=0.2)
    assert planned.bytes_needed > planned.bytes_to_rewrite


def test_many_small_updates_leave_few_shards_and_full_ones_alone(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 70, sizes=[(64, 64)]), tmp_path / "cache"
    encode(source, cache, shard_megabytes=0.3)
    full = max(lc.open(cache).listed(), key=lambda shard: shard.size)
    for seed in range(100, 125):
        encode(make_folder(source, 1, sizes=[(64, 64)], first=seed), cache)
        assert len(lc.open(cache).shards) <= 4
    assert full in lc.open(cache).listed()


def test_many_small_updates_take_a_few_times_the_live_data(tmp_path):
    source, cache = tmp_path / "photos", tmp_path / "cache"
    for update in range(40):
        encode(make_folder(source, 2, sizes=[(64, 64)], first=2 * update), cache)
    live = sum(shard.size for shard in lc.open(cache).listed())
    assert sum(map(len, files(cache).values())) < 7 * live and len(lc.open(cache).shards) <= 4
    assert [len(contents(cache, number)) for number in (1, 20, 40)] == [2, 40, 80]


@contextmanager
def read_only(folder):
    """Root may write anywhere, so it becomes another user for the while."""
    subprocess.run(["chmod", "-R", "a=rX", folder], check=True)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


@not_on_windows("has no chmod that closes a folder")
def test_a_run_with_nothing_to_do_needs_no_right_to_write():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        source, cache = make_folder(Path(folder, "photos"), 3), Path(folder, "cache")
        encode(source, cache, tag="v1")
        shutil.rmtree(cache / "memo")
        (cache / "latentcache.json").unlink()
        with read_only(folder):
            settle()  # so that there are hashes to remember
            for options in ({}, {"tag": "v1"}, {"rehash": True}):
                assert not encode(source, cache, **options).published
            for options in ({"tag": "v2"}, {"scan_only": True}, {"validation": 0.5}):
                with pytest.raises(lc.LatentCacheError, match=r"Cannot write.*permissions"):
                    encode(source, cache, **options)


def test_the_checkpoints_of_a_long_run_are_mostly_not_copied(tmp_path, monkeypatch):
    from latentcache.pipeline.rewrite import RewriteTask
    from latentcache.pipeline.worker import OpenShards

    added, add, copied, pack = [], OpenShards.add, [], RewriteTask.run

    def add_with_checkpoints(shards, *arguments):
        added.append(add(shards, *arguments))
        if len(added) % 10 == 0:
            shards._checkpoint_due = 0
            shards.tick()

    monkeypatch.setattr(OpenShards, "add", add_with_checkpoints)
    monkeypatch.setattr(
        RewriteTask, "run", lambda task, worker: copied.append(len(task.rows.specs)) or pack(task, worker)
    )
    encode(make_folder(tmp_path / "photos", 200, sizes=[(64, 64)]), tmp_path / "cache", shard_megabytes=0.2)
    assert 0 < sum(copied) <= 50


def test_tags_and_numbers_pin_snapshots(encoded):
    source, cache = encoded
    assert not encode(source, cache, tag="v1").published
    first = contents(cache)
    stream = iter(lc.LatentStream(cache, batch_size=1))
    seen = next(stream)["keys"]
    make_folder(source, 3, first=20)
    with pytest.raises(lc.LatentCacheError, match="already names snapshot 1"):
        encode(source, cache, tag="v1")
    assert encode(source, cache, tag="v2").encoded == 0
    collect(storage := open_storage(cache), find_garbage(storage))
    assert sorted(seen + [batch["keys"][0] for batch in stream]) == sorted(first)
    assert_same(contents(cache, "v1"), first)
    assert [len(lc.open(cache, snapshot)) for snapshot in (1, "2", "v2", None)] == [9, 12, 12, 12]
    with pytest.raises(lc.LatentCacheError, match="no tag"):
        lc.open(cache, "v3")


def test_a_fitted_list_stays_until_it_is_refitted(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 4, sizes=[(90, 70)]), tmp_path / "cache"
    first = encode(source, cache, max_buckets=1, step=8)
    make_folder(source, 12, sizes=[(64, 64)], first=10)
    second = lc.encode(source, cache)
    assert (second.encoded, second.buckets.keys()) == (12, first.buckets.keys())
    for path in source.glob("00[0-2].*"):
        path.unlink()
    assert lc.encode(source, tmp_path / "subset", reuse=cache).encoded == 0
    assert lc.encode(source, cache, refit=True).buckets == {"64x64": 13}


def test_a_scan_alone_serves_the_later_run(tmp_path, monkeypatch):

    source = make_folder(tmp_path / "photos", 5)
    settle()
    assert lc.encode(source, tmp_path / "cache", scan_only=True).scanned == 5
    monkeypatch.delattr(measuring, "read_if_short")
    assert encode(source, tmp_path / "cache").encoded == 5


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_the_cache_equals_a_fresh_encode(tmp_path, through_vae, seed):
    chance = random.Random(seed)
    source, cache = make_folder(tmp_path / "photos", 12), tmp_path / "cache"
    options = {"shard_megabytes": chance.choice([0.015, 0.05, 256]), "allow": "recipe,removal"}
    choices = {"flip": [False, True], "validation": [0, 0.4], "resolution": [64, [64, 96]], "max_aspect": [1.2, 4]}
    for step in range(12):
        for edit in range(chance.randrange(4)):
            images, new = sorted(source.glob("*.png")), source / f"new {step} {edit}.png"
            old, drawn = chance.choice(images), picture(chance.randrange(60, 99), 80, chance.randrange(30))
            match chance.randrange(7):
                case 0:
                    drawn.save(new)
                case 1:
                    drawn.save(old)
                case 2 if len(images) > 1:
                    old.unlink()
                case 3:
                    old.rename(new)
                case 4:
                    shutil.copy(old, new)
                case 5:
                    old.with_suffix(".txt").write_text(f"edit {step}")
                case 6:
                    name = chance.choice(sorted(choices))
                    options[name] = chance.choice(choices[name])
        stored = {i for n in range(1, 99) if (cache / f"snapshots/{n:06}.json").exists() for i in latent_ids(cache, n)}
        through_vae()
        encode(source, cache, **options)
        assert through_vae() == len(latent_ids(cache) - stored)
        if chance.random() < 0.4:
            gc(cache, keep=chance.randint(1, 2))
        assert_fresh(source, cache, **options)


def latent_ids(cache, snapshot=None):
    texts = [sample["tensor_ids"] for sample in contents(cache, snapshot).values()]
    return {text[start : start + 32] for text in texts for start in range(0, len(text), 32)}
