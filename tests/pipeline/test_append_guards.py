"""What an append must not lose or leak while the earlier sources are in cold storage."""

import shutil

import pytest

import latentcache as lc
from tests.caches import encode
from tests.ops.test_writers import overtake
from tests.pipeline.embeddings import Encoder
from tests.tars import image, use_small_windows, write_tar, write_tars


@pytest.fixture(params=["one window", "several"])
def cache(request, tmp_path, monkeypatch):
    if request.param == "several":
        use_small_windows(monkeypatch)
    return tmp_path / "cache"


def append(source, cache, **options):
    return encode(source, cache, append=True, **options)


def as_tar(folder, seeds, name="a"):
    write_tar(folder / f"{name}.tar", seeds)


def as_files(folder, seeds, name="a"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"{name}{number}.png").write_bytes(image(seed))
        (folder / f"{name}{number}.txt").write_text(f"picture {seed}")


def splits(cache):
    """The seeds that are trained on, and those that are held out."""
    opened = lc.open(cache)
    held_out = {subset.name for subset in opened.snapshot.subsets if subset.validation}
    rows = [(int(row["caption"].split()[1]), row["subset"] in held_out) for row in opened.table().to_pylist()]
    return tuple(sorted(seed for seed, is_out in rows if is_out == wanted) for wanted in (False, True))


@pytest.mark.parametrize("write", [as_tar, as_files])
def test_a_split_is_held_out_while_its_training_split_is_away(tmp_path, cache, write):
    write(tmp_path / "data/train", [0, 1, 2])
    write(tmp_path / "data/val", [8])
    encode(tmp_path / "data", cache)
    shutil.rmtree(tmp_path / "data/train")
    write(tmp_path / "data/val", [0, 9], "b")
    append(tmp_path / "data", cache)
    assert splits(cache) == ([1, 2], [0, 8, 9])


@pytest.mark.parametrize("write", [as_tar, as_files])
@pytest.mark.parametrize("first", ["data", "data/val"])
def test_a_split_that_came_before_its_training_split_is_not_trained_on(tmp_path, cache, write, first):
    write(tmp_path / "data/val", [0, 8])
    append(tmp_path / first, cache)
    write(tmp_path / "data/train", [0, 1])
    with pytest.raises(lc.LatentCacheError, match=r"trains on .*data/val.* Append the two together"):
        append(tmp_path / "data/train", cache)
    append([tmp_path / "data/val", tmp_path / "data/train"], cache)
    assert splits(cache) == ([1], [0, 8])
    write(tmp_path / "data/train", [2], "b")
    append(tmp_path / "data/train", cache)
    assert splits(cache) == ([1, 2], [0, 8])


def test_a_tar_that_shares_an_image_with_another_is_not_dropped_unasked(tmp_path, cache):
    data = write_tars(tmp_path / "data", range(3))
    write_tar(data / "cold.tar", [0, 20, 21, 22])  # as many of a crawl's tars have one placeholder
    encode(data, cache)
    (data / "cold.tar").unlink()
    with pytest.raises(lc.LatentCacheError, match=r"images of data/cold\.tar"):
        encode(data, cache)
    assert len(lc.open(cache)) == 16 and encode(data, cache, allow="removal").samples == 12


@pytest.mark.parametrize("write", [as_tar, as_files])
def test_next_weeks_files_under_the_same_names_replace_nothing_unasked(tmp_path, cache, write):
    write(tmp_path / "staging", [0, 1, 2])
    append(tmp_path / "staging", cache)
    write(tmp_path / "staging", [0, 4, 5])
    with pytest.raises(lc.LatentCacheError, match=r"images of staging.* needs another name"):
        append(tmp_path / "staging", cache)
    write(tmp_path / "staging", [0, 1, 6])
    append(tmp_path / "staging", cache)
    assert splits(cache) == ([0, 1, 6], [])


@pytest.mark.parametrize(("write", "name"), [(as_tar, "a.tar"), (as_files, "a7.png")])
def test_a_file_that_came_back_cut_short_costs_no_sample(tmp_path, cache, write, name):
    write(tmp_path / "first", [20])
    write(tmp_path / "data", range(8))
    encode([tmp_path / "first", tmp_path / "data"], cache)
    whole = (file := tmp_path / "data" / name).read_bytes()
    file.write_bytes(whole[: len(whole) * 3 // 4])
    with pytest.raises(lc.LatentCacheError, match=f"has samples of data/{name}.*, and would lose them"):
        append(tmp_path / "data", cache)
    assert len(lc.open(cache)) == 9 > append(tmp_path / "data", cache, allow="removal").samples


def test_an_append_says_that_a_column_which_came_meanwhile_lacks_its_samples(tmp_path, monkeypatch, caplog):
    cache, encoder = tmp_path / "cache", Encoder(tmp_path / "t5")
    encode(write_tars(tmp_path / "data", [0]), cache)
    overtake(monkeypatch, lambda: lc.add_text(cache, "t5", encoder.folder, progress=False))
    append(write_tar(tmp_path / "data/a.tar", [8, 9]), cache)
    assert caplog.text.count("the column t5 meanwhile, so it lacks this run's 2 samples") == 1
    append(write_tar(tmp_path / "data/b.tar", [10]), cache)
    assert caplog.text.count("meanwhile") == 1
