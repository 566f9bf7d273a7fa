"""An update follows its dataset file, and the flags that the cache remembers."""

import json
import logging
import random

import pytest

import latentcache as lc
from latentcache.cache.layout import seal
from latentcache.pipeline import resolve_options
from tests.caches import assert_same, contents
from tests.support import make_folder


def subset(folder, keys=""):
    return f"[[datasets.subsets]]\nimage_dir = '{folder}'\n{keys}\n"


@pytest.fixture
def save(tmp_path):
    """Writes kohya's dataset file for a folder of photos."""
    make_folder(tmp_path / "photos", 3)

    def write(dataset="", keys="", more=""):
        (tmp_path / "set.toml").write_text(f"[[datasets]]\n{dataset}\n{subset('photos', keys)}{more}")
        return tmp_path / "set.toml"

    return write


@pytest.fixture
def encode(tmp_path):
    def run(source, cache="cache", **flags):
        return lc.encode(source, tmp_path / cache, "builtin", progress=False, **flags)

    return run


def held(cache):
    """The resolutions of its subsets, and the number of crops and flips of each sample."""
    snapshot = lc.open(cache).snapshot
    return {each.resolution for each in snapshot.subsets}, snapshot.variants


def forget_origins(cache):
    """Make its snapshot one of version 0.1."""
    [file] = (cache / "snapshots").iterdir()
    header = json.loads(file.read_text())
    del header["checksum"], header["options"]["origins"]
    file.write_bytes(seal(header))


def test_an_edit_to_the_file_gives_what_a_new_cache_would_hold(save, encode, tmp_path, caplog):
    caplog.set_level(logging.INFO, "latentcache")
    encode(save("resolution = 64", "flip_aug = true"))
    assert held(tmp_path / "cache") == ({64}, 2)
    assert encode(save("resolution = 64")).encoded == 0 and "back at the default: flip" in caplog.text
    assert held(tmp_path / "cache") == ({64}, 1)
    file = save("resolution = 128")
    assert encode(file).encoded == 3 and not encode(file).published
    encode(file, "new")
    assert held(tmp_path / "cache") == ({128}, 1)
    assert_same(contents(tmp_path / "cache"), contents(tmp_path / "new"))


def test_a_remembered_flag_wins_until_it_is_unset(save, encode, tmp_path, caplog):
    encode(save("resolution = 64"), resolution=64, flip=False)
    assert lc.open(tmp_path / "cache").snapshot.options["origins"] == dict.fromkeys(
        ["model", "resolution", "flip"], "flag"
    )
    file = save("resolution = 128", "flip_aug = true")
    assert not encode(file).published and "an earlier --flip wins until --unset flip" in caplog.text
    encode(file, unset=["flip", "resolution"])
    assert held(tmp_path / "cache") == ({128}, 2)


def test_the_files_settings_stay_when_its_folder_is_given_instead(save, encode, tmp_path):
    encode(save("resolution = 64", "flip_aug = true"))
    assert encode(tmp_path / "photos").encoded == 0 and held(tmp_path / "cache") == ({64}, 2)
    encode(save("resolution = 64"))
    assert held(tmp_path / "cache") == ({64}, 1)


def test_a_cache_that_reuses_a_publication_follows_its_own_file(save, encode, tmp_path):
    encode(save("resolution = 64", "flip_aug = true"), default_caption="private")
    lc.publish(tmp_path / "cache", tmp_path / "public", progress=False)
    assert "default_caption" not in str(lc.open(tmp_path / "public").snapshot.options)
    summary = lc.encode(save("resolution = 64"), tmp_path / "new", reuse=tmp_path / "public", progress=False)
    assert summary.encoded == 0 and held(tmp_path / "new") == ({64}, 1)


def test_a_new_subset_does_not_end_the_validation_split_of_the_others(save, encode, tmp_path):
    encode(save("resolution = 64\nvalidation_split = 0.95"))
    make_folder(tmp_path / "more", 1, first=3)
    file = save("resolution = 64\nvalidation_split = 0.95", more=f"[[datasets]]\nresolution = 64\n{subset('more')}")
    before = {key: sample["subset"] for key, sample in contents(tmp_path / "cache").items()}
    assert encode(file).encoded == 1 and "photos/validation" in before.values()
    after = {key: sample["subset"] for key, sample in contents(tmp_path / "cache").items()}
    assert [after.pop(key) for key in before] == list(before.values()) and list(after.values()) == ["more"]


def test_a_cache_of_0_1_that_agrees_with_its_file_follows_later_edits(save, encode, tmp_path):
    file = save("resolution = 64", "flip_aug = true")
    encode(file, dtype="float32")
    forget_origins(tmp_path / "cache")
    assert encode(file).encoded == 0
    assert encode(save("resolution = 64")).encoded == 0 and held(tmp_path / "cache") == ({64}, 1)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [({"resolution": 64, "flip": True}, ({64}, 2)), ({"unset": ["resolution", "flip"]}, ({128}, 1))],
)
def test_a_cache_of_0_1_that_differs_from_its_file_asks_once(save, encode, tmp_path, answer, expected):
    encode(save("resolution = 64", "flip_aug = true"))
    forget_origins(tmp_path / "cache")
    file = save("resolution = 128")
    says = "has resolution=64, flip=True, but .* resolution=128, flip=False.*--unset resolution --unset flip"
    with pytest.raises(lc.LatentCacheError, match=says):
        encode(file, force=True)
    encode(file, **answer)
    assert not encode(file).published and held(tmp_path / "cache") == expected


def test_the_options_of_a_0_1_cache_without_a_file_were_flags(save, encode, tmp_path):
    encode(tmp_path / "photos", resolution=64)
    forget_origins(tmp_path / "cache")
    encode(save("resolution = 128", "flip_aug = true"))
    assert held(tmp_path / "cache") == ({64}, 2)


def test_after_any_history_the_options_are_those_of_a_new_cache_with_the_standing_flags(save):
    keys = [
        ["resolution = 256", "resolution = [384, 256]"],
        ["enable_bucket = true", "enable_bucket = false"],
        ["bucket_reso_steps = 32"],
        ["min_bucket_reso = 128", "min_bucket_reso = 192"],
        ["bucket_no_upscale = true"],
        ["flip_aug = true"],
        ["alpha_mask = true"],
        ["validation_split = 0.1", "validation_split = 0.2"],
    ]
    values = {"resolution": [256, 512], "step": [16, 64], "flip": [True, False], "max_aspect": [2], "frames": [5]}
    chance, standing, stored = random.Random(0), {"model": "builtin"}, None
    for _ in range(100):
        file = save("\n".join(chance.choice(each) for each in keys if chance.random() < 0.5))
        unset = [name for name in values if chance.random() < 0.3]
        flags = {name: chance.choice(each) for name, each in values.items() if chance.random() < 0.15}
        standing = {name: value for name, value in standing.items() if name not in unset} | flags
        options = resolve_options([file], flags if stored else standing, stored, unset)
        new = resolve_options([file], standing)
        assert (options, options.origins) == (new, new.origins)
        stored = options.to_stored()
