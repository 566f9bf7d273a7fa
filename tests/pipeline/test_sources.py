"""Sources that come and go."""

import json
import logging
import random
import shutil

import pytest

import latentcache as lc
from latentcache.cache.layout import seal
from latentcache.export import export_kohya
from tests.awkward import Awkward
from tests.caches import by_path, contents, encode, faults
from tests.support import make_folder, need_links, picture
from tests.tiny import tiny_vae


def streamed(cache, **options):
    return sorted(batch["paths"][0] for batch in lc.LatentStream(cache, batch_size=1, **options))


def as_the_first_release_wrote_it(cache):
    path = max(cache.glob("snapshots/*.json"))
    header = json.loads(path.read_text())
    del header["checksum"], header["options"]["source_names"]
    path.write_bytes(seal(header))


@pytest.fixture
def dogs(tmp_path):
    make_folder(tmp_path / "dogs/3_sks", 2, first=10)
    return make_folder(tmp_path / "dogs", 3)


@pytest.fixture
def cats(tmp_path):
    return make_folder(tmp_path / "cats", 3, first=20)


@pytest.mark.parametrize("old", [False, True], ids=["new cache", "first release"])
def test_an_added_source_leaves_the_first_its_keys_shards_and_names(dogs, cats, tmp_path, old):
    encode(dogs, cache := tmp_path / "cache")
    if old:
        as_the_first_release_wrote_it(cache)
    summary = encode([cats, dogs], cache)
    assert (summary.encoded, summary.bytes_to_rewrite, summary.vanished_sources) == (3, 0, [])
    assert set(lc.open(cache, 1).listed()) < set(lc.open(cache).listed())
    assert [subset.name for subset in lc.open(cache).snapshot.subsets] == ["cats", "dogs", "dogs/3_sks"]
    for names in (("default", "dogs"), ("3_sks", "dogs/3_sks")):
        for name in names:
            assert streamed(cache, subsets=[name]) == streamed(lc.open(cache, 1), subsets=[names[0]])
            assert lc.open(cache).shard_urls(subset=name) == lc.open(cache, 1).shard_urls(subset=names[0])
    assert not encode([dogs, cats], cache).published


@pytest.mark.parametrize("old", [False, True], ids=["new cache", "first release"])
def test_a_vanished_source_is_named_and_the_other_stays_as_it_is(dogs, cats, tmp_path, caplog, monkeypatch, old):
    monkeypatch.setattr(logging.getLogger("latentcache"), "propagate", True)
    encode([dogs, cats], cache := tmp_path / "cache")
    if old:
        as_the_first_release_wrote_it(cache)
    with pytest.raises(lc.LatentCacheError, match=rf"remove 5 of the 8 .* The source {dogs.as_posix()} is not given"):
        encode(cats, cache)
    summary = encode(dogs, cache)
    assert (summary.removed, summary.vanished_sources) == (3, [cats.as_posix()])
    assert f"The source {cats.as_posix()} is not among those given" in caplog.text
    assert set(lc.open(cache).listed()) < set(lc.open(cache, 1).listed())
    assert (
        streamed(cache, subsets=["dogs"]) == streamed(cache, subsets=["default"]) == ["000.png", "001.png", "002.png"]
    )
    assert encode(dogs, cache).vanished_sources == []


def test_a_source_that_moved_is_not_taken_for_its_vanished_namesake(tmp_path):
    gone, stays = make_folder(tmp_path / "old/2023/train", 1), make_folder(tmp_path / "old/2024/train", 3, first=10)
    encode([gone, stays], cache := tmp_path / "cache")
    (tmp_path / "old").rename(tmp_path / "new")
    summary = encode(tmp_path / "new/2024/train", cache)
    assert (summary.vanished_sources, summary.bytes_to_rewrite) == ([gone.as_posix()], 0)
    assert len(streamed(cache, subsets=["2024/train"])) == 3


def test_masks_skips_and_exports_go_by_todays_label(dogs, cats, tmp_path):
    masks, cache, vae = tmp_path / "masks", tmp_path / "cache", tiny_vae("sd15")
    shutil.copytree(dogs, masks)
    encode(dogs, cache, masks=masks, model="sd15", vae=vae)
    shutil.rmtree(masks)
    for source in (dogs, cats):
        shutil.copytree(source, masks / source.name)
    (dogs / "empty.png").touch()
    summary = encode([dogs, cats], cache, model="sd15", vae=vae)
    assert (summary.samples, [skip.path for skip in summary.skipped]) == (8, ["dogs/empty.png"])
    export_kohya(lc.open(cache), tmp_path / "kohya")
    assert sorted(path.name for path in (tmp_path / "kohya").iterdir()) == ["cats", "dogs"]
    assert encode(dogs, cache, model="sd15", vae=vae).samples == 5


def test_a_source_of_ones_own_keeps_its_keys(cats, tmp_path):
    own, other = (Awkward(make_folder(tmp_path / name, 3), tmp_path / "notes") for name in "ab")
    own.label, other.label = "own", "other"
    encode(own, cache := tmp_path / "cache")
    for sources in ([other, own], [cats, own], [own]):
        encode(sources, cache)
        assert set(lc.open(cache, 1).listed()) <= set(lc.open(cache).listed())


def test_a_newcomer_may_take_the_label_in_another_sources_keys(dogs, cats, tmp_path):
    encode([dogs, cats], cache := tmp_path / "cache")
    encode(dogs, cache)
    encode(hounds := dogs.rename(tmp_path / "hounds"), cache)
    newcomer = make_folder(tmp_path / "dogs", 3)
    picture(64, 64, 99).save(newcomer / "000.png")
    assert encode([hounds, newcomer], cache).samples == len(contents(cache)) == 8
    assert len(streamed(cache, subsets=["dogs"])) == 3


@pytest.mark.parametrize("seed", range(3))
def test_whatever_comes_and_goes_a_source_that_stays_keeps_its_keys(tmp_path, seed):
    chance, cache, before = random.Random(seed), tmp_path / "cache", {}
    places = [
        make_folder(tmp_path / name, 1, first=n) for n, name in enumerate(["a/train", "b/train", "c", "a/c", "d"])
    ]
    given = [places[0]]
    for step in range(8):
        encode(given, cache, force=True)
        encode(given, new := tmp_path / f"new{step}", reuse=cache)
        assert {p: s["subset"] for p, s in by_path(cache).items()} == {p: s["subset"] for p, s in by_path(new).items()}
        keys = {sample["path"]: key for key, sample in contents(cache).items()}
        assert all(before[path] == keys[path] for path in before.keys() & keys.keys())
        before, toggled = keys, chance.choice([place for place in places if [place] != given])
        given = [place for place in places if (place in given) != (place == toggled)]
        chance.shuffle(given)
    assert faults(cache) == []


@pytest.mark.parametrize("pattern", ["", "*/*.png", "**/*.png", "*"])
@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_a_link_to_an_unmounted_disk_is_listed(tmp_path, pattern, mount_point_stays):
    need_links(tmp_path)
    make_folder(tmp_path / "photos/here", 4)
    (tmp_path / "photos/2024.raw").symlink_to(disk := make_folder(tmp_path / "disk", 2, first=10))
    source, cache = tmp_path / "photos" / pattern, tmp_path / "cache"
    assert encode(source, cache, strict=True).samples == 6
    disk.rename(tmp_path / "away")
    if mount_point_stays:
        disk.mkdir()
    with pytest.raises(lc.LatentCacheError, match=r"--strict.*2024\.raw.*mounted"):
        encode(source, cache, strict=True)
    assert len(lc.open(cache)) == 6
    assert [skip.path for skip in encode(source, cache).skipped] == ["2024.raw"]
    (tmp_path / "away").rename(disk)
    assert encode(source, cache, strict=True).encoded == 0


def test_a_kohya_subset_on_an_unmounted_disk_is_listed(tmp_path):
    need_links(tmp_path)
    make_folder(tmp_path / "here", 4)
    (tmp_path / "linked").symlink_to(disk := make_folder(tmp_path / "disk", 2, first=10))
    source, cache = tmp_path / "dataset.toml", tmp_path / "cache"
    source.write_text('[[datasets]]\nsubsets = [{image_dir = "here"}, {image_dir = "linked"}]')
    assert encode(source, cache, strict=True).samples == 6
    disk.rename(tmp_path / "away")
    disk.mkdir()
    with pytest.raises(lc.LatentCacheError, match=r"--strict.*linked.*mounted"):
        encode(source, cache, strict=True)


def test_a_host_that_only_the_cache_names_is_not_opened(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 2), tmp_path / "cache"
    pairs = f"local://{make_folder(tmp_path / 'pairs', 2)}"
    assert encode(source, cache, pairs=pairs).samples == 2
    with pytest.raises(lc.LatentCacheError, match="give that address as --pairs"):
        encode(source, cache)
    assert not encode(source, cache, pairs=pairs).published


def test_a_copied_dataset_is_not_given_the_masks_of_the_original(tmp_path):
    old, new, cache = tmp_path / "old", tmp_path / "new", tmp_path / "cache"
    encode(make_folder(old / "photos", 2), cache, masks=make_folder(old / "masks", 2))
    shutil.copytree(old / "photos", new / "photos")
    assert not encode(new / "photos", cache).published
    shutil.copytree(old / "masks", new / "masks")
    with pytest.raises(lc.LatentCacheError, match=r"new.masks or, as before, in .*old.masks\. Give .* --masks"):
        encode(new / "photos", cache)
    assert encode(new / "photos", cache, masks=new / "masks").encoded == 0
