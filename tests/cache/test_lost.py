"""Files that go missing from a cache: each loss is told, and none spreads."""

import logging
import random
import shutil

import pytest

import latentcache as lc
from latentcache.ops.copy import copy
from latentcache.storage import open_storage
from tests.caches import assert_fresh, by_path, copy_cache, encode, faults, files, gc, mend
from tests.support import make_folder, run


@pytest.fixture
def edited(tmp_path, through_vae):
    """A cache of two snapshots, and the one shard that only the second lists."""
    source, cache = make_folder(tmp_path / "photos", 9), tmp_path / "cache"
    encode(source, cache)
    (source / "000.txt").write_text("edited")
    encode(source, cache)
    through_vae()
    [new] = set(lc.open(cache).listed()) - set(lc.open(cache, 1).listed())
    return source, cache, new


@pytest.mark.parametrize("part", ["tar", "index"])
@pytest.mark.parametrize(
    "harm",
    [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[: -600 if p.suffix == ".tar" else -1])],
    ids=["gone", "short"],
)
def test_gc_refuses_while_a_snapshot_that_stays_is_incomplete(edited, through_vae, part, harm):
    source, cache, new = edited
    harm(cache / getattr(new, part))
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=rf"only valid copy: snapshot 2 needs {getattr(new, part)}"):
        gc(cache)
    assert files(cache) == before
    mend(cache)
    encode(source, cache)
    gc(cache)
    assert through_vae() == 0 and len(list(cache.glob("shards/*/*.tar"))) == 3
    assert_fresh(source, cache)


def test_gc_waits_for_the_encode_after_a_repair_unless_it_is_forced(edited):
    _, cache, new = edited
    (cache / new.tar).unlink()
    mend(cache)
    refused = run("gc", cache, "--grace", 0)
    assert refused.returncode == 1 and "a repair took out" in refused.stderr
    assert run("gc", cache, "--grace", 0, "--force").returncode == 0
    assert [path.name for path in cache.glob("snapshots/*")] == ["000003.json"]


def test_gc_checks_the_old_snapshots_that_it_keeps_and_no_others(edited):
    _, cache, _ = edited
    [old] = set(lc.open(cache, 1).listed()) - set(lc.open(cache).listed())
    (cache / old.tar).unlink()
    with pytest.raises(lc.LatentCacheError, match="snapshot 1 needs"):
        gc(cache, keep=2)
    gc(cache)
    assert faults(cache) == []


@pytest.mark.parametrize("repaired", [False, True])
def test_a_deleted_newest_snapshot_is_told_and_its_number_is_not_used_again(
    edited, through_vae, caplog, monkeypatch, repaired
):
    monkeypatch.setattr(logging.getLogger("latentcache"), "propagate", True)
    source, cache, _ = edited
    (cache / "snapshots/000002.json").unlink()
    assert lc.open(cache).snapshot.number == 1 and "000002.json, is missing" in caplog.text
    assert [fault.file for fault in faults(cache)] == ["snapshots/000002.json"]
    with pytest.raises(lc.LatentCacheError, match="the newest snapshot, 2, is missing"):
        gc(cache)
    if repaired:
        assert mend(cache).fell_back and faults(cache) == []
    (source / "000.txt").write_text("picture 0")  # as in the first snapshot, which is no reason to publish nothing
    assert (encode(source, cache).snapshot, through_vae()) == (3, 0)
    caplog.clear()
    assert_fresh(source, cache)
    assert "missing" not in caplog.text


def test_a_tag_never_comes_to_name_other_data(edited):
    source, cache, _ = edited
    encode(source, cache, tag="v2")
    for name in ("snapshots/000002.json", "latentcache.json"):
        (cache / name).unlink()
    assert encode(make_folder(source, 1, first=20), cache).snapshot == 3
    with pytest.raises(lc.LatentCacheError, match="has no snapshot 2"):
        lc.open(cache, "v2")
    assert mend(cache).remaining == ["tags/v2.json"]
    with pytest.raises(lc.LatentCacheError, match="the tag 'v2'"):
        gc(cache)


def test_a_copy_restores_a_deleted_snapshot(edited, tmp_path):
    _, cache, _ = edited
    backup = shutil.copytree(cache, tmp_path / "backup")
    (cache / "snapshots/000002.json").unlink()
    assert copy_cache(backup, cache).shards_sent == 0
    assert faults(cache) == [] and by_path(cache)["000.png"]["caption"] == "edited"


def test_a_copy_says_when_gc_has_removed_its_snapshot(edited, tmp_path):
    _, cache, _ = edited
    old = lc.open(cache, 1)
    gc(cache)
    with pytest.raises(lc.LatentCacheError, match=r"Snapshot 1 of .* was removed"):
        copy(old, open_storage(tmp_path / "copy"))


def lose_indexes(cache):
    for path in cache.glob("shards/*/*.idx"):
        path.unlink()


def test_lost_indexes_are_written_again_and_nothing_else_is(edited, through_vae):
    source, cache, _ = edited
    gc(cache)
    before = files(cache)
    lose_indexes(cache)
    assert encode(source, cache, dry_run=True).encoded == 0 and not list(cache.glob("shards/*/*.idx"))
    assert not encode(source, cache).published
    assert through_vae() == 0 and files(cache).items() >= before.items()


@pytest.mark.parametrize("tars_too", [False, True])
def test_without_indexes_the_guard_holds_and_tars_donate(edited, through_vae, tars_too):
    source, cache, _ = edited
    shutil.rmtree(cache / "shards") if tars_too else lose_indexes(cache)
    for path in source.glob("00[0-5].*"):
        path.unlink()
    with pytest.raises(lc.LatentCacheError, match=r"remove 6 of the 9 samples.*--force"):
        encode(source, cache)
    assert encode(source, cache, force=True).encoded == through_vae() == 3 * tars_too
    gc(cache)
    assert_fresh(source, cache)


def test_a_tar_without_an_index_gives_no_wrong_byte_however_it_is_damaged(edited, tmp_path):
    source, cache, _ = edited
    gc(cache)
    lose_indexes(cache)
    chance, redone = random.Random(0), []
    expected = {
        path: (s["caption"], s["crops"], s["tensors"]["latent"].tobytes()) for path, s in by_path(cache).items()
    }
    for trial in range(25):
        donor = shutil.copytree(cache, tmp_path / f"donor{trial}")
        tar = chance.choice(sorted(donor.glob("shards/*/*.tar")))
        data = bytearray(tar.read_bytes())
        position = chance.choice([data.index(b"picture"), data.index(b'"crops":[[') + 10, chance.randrange(len(data))])
        data[position] ^= 1
        tar.write_bytes(data[:position] if trial % 5 == 0 else data)
        target = donor if trial % 2 else tmp_path / f"new{trial}"
        redone.append(encode(source, target, reuse=() if trial % 2 else donor).encoded)
        found = by_path(target).items()
        assert {path: (s["caption"], s["crops"], s["tensors"]["latent"].tobytes()) for path, s in found} == expected
    assert 0 in redone and 0 < max(redone) <= 3
