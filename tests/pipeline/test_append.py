"""`encode --append`, against one plain encode of everything."""

import shutil

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.pipeline.draft import Draft
from tests.caches import assert_fresh, assert_same, by_path, contents, copy_cache, encode, faults, fresh, gc
from tests.support import ROOT, make_folder, picture
from tests.tars import image, use_small_windows, write_tar, write_tars


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def append(source, cache, **options):
    return encode(source, cache, append=True, **options)


def test_new_tars_join_a_cache_whose_source_and_scans_are_gone(tmp_path, cache, through_vae):
    encode(write_tars(tmp_path / "week1", [0, 1]) / "*.tar", cache)
    first = contents(cache)
    (tmp_path / "week1").rename(tmp_path / "cold")
    shutil.rmtree(cache / "memo", ignore_errors=True)
    write_tar(tmp_path / "week2/00.tar", range(20, 24))  # with the names of week1's
    through_vae()

    planned = append(tmp_path / "week2/*.tar", cache, dry_run=True)
    done = append(tmp_path / "week2/*.tar", cache)
    assert (done.samples, done.encoded, done.removed, through_vae()) == (12, 4, 0, 4)
    assert (planned.samples, planned.encoded, planned.buckets) == (12, 4, done.buckets)
    both = contents(cache)
    assert_same({key: both[key] for key in first}, first)
    assert not append(tmp_path / "week2/*.tar", cache).published

    (tmp_path / "cold").rename(tmp_path / "week1")
    weeks = [tmp_path / "week1/*.tar", tmp_path / "week2/*.tar"]
    assert both.keys() - first.keys() < fresh(weeks).keys()
    assert encode(weeks, cache).encoded == 0
    assert contents(cache).keys() == both.keys() and faults(cache) == []


def test_parts_of_a_folder_are_one_source_however_they_are_spelled(tmp_path, cache):
    data = write_tars(tmp_path / "data", range(6))
    write_tar(data / "more/a.tar", [40, 41])
    make_folder(data / "loose", 2, first=50)
    parts = [data / "{00..01}.tar", data / "02.tar", [data / "03.tar", data / "04.tar"], data / "0[5].tar"]
    for part in [*parts, data / "more", data / "loose/050.png", data / "loose/*.png"]:
        assert append(part, cache).published
    assert_fresh(data, cache)
    assert not append(data, cache).published and not encode(data, cache).encoded


def test_tars_that_a_shell_gave_one_by_one_stay_so(tmp_path, cache):
    tars = sorted(write_tars(tmp_path / "data", range(3)).iterdir())
    encode(tars[:2], cache)
    assert append(tars, cache).encoded == 4
    assert_fresh(tars, cache)


@pytest.mark.parametrize("in_windows", [False, True])
def test_one_tar_is_updated_while_its_neighbours_are_away(tmp_path, cache, monkeypatch, through_vae, in_windows):
    if in_windows:
        use_small_windows(monkeypatch)
    data = write_tars(tmp_path / "data", range(3))
    encode(data, cache)
    lc.add_table(cache, pa.table({"path": ["01.tar/0.png", "02.tar/1.png"], "score": [1, 2]}), on="path")
    assert not append(data / "01.tar", cache).published

    write_tar(data / "01.tar", [4, 5, 30], caption="better {}", more={"9.png": b"no picture"})
    away = [(data / name).rename(tmp_path / name) for name in ("00.tar", "02.tar")]
    through_vae()
    summary = append(data / "01.tar", cache)
    assert (summary.samples, summary.changed, summary.removed, through_vae()) == (11, 2, 1, 1)
    assert [skip.path for skip in lc.open(cache).skipped()] == ["01.tar/9.png"]
    scores = {row["path"]: row["score"] for row in lc.open(cache).table().to_pylist() if row["score"]}
    assert scores == {"01.tar/0.png": 1, "02.tar/1.png": 2}
    assert not append(data / "01.tar", cache).published

    write_tar(data / "01.tar", [4, 5, 30], caption="better {}")
    append(data / "01.tar", cache)
    assert not list(lc.open(cache).skipped())
    for tar in away:
        tar.rename(data / tar.name)
    gc(cache)
    assert_fresh(data, cache)
    assert encode(data, cache).encoded == 0
    assert_fresh(data, cache)


@pytest.mark.parametrize("in_windows", [False, True])
def test_no_run_drops_a_whole_archive_unasked(tmp_path, cache, monkeypatch, through_vae, in_windows):
    if in_windows:
        use_small_windows(monkeypatch)
    data = write_tars(tmp_path / "data", range(4))
    encode(data, cache)
    (data / "00.tar").unlink()
    write_tars(data, [4])
    through_vae()
    with pytest.raises(lc.LatentCacheError, match=r"Without --append, .* all images of data/00\.tar"):
        encode(data, cache, strict=True)
    write_tar(data / "01.tar", range(30, 34))  # as when each week's tars are numbered from 0
    with pytest.raises(lc.LatentCacheError, match=r"all images of data/01\.tar .* needs another name"):
        append(data, cache)
    assert through_vae() == 0 and lc.open(cache).snapshot.number == 1
    assert encode(data, cache, allow="removal").removed == 4
    assert_fresh(data, cache)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"flip": True}, "cannot change --flip"),
        ({"resolution": 32}, "cannot change --resolution"),
        ({"features": {"mean": lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)}}, "change or drop a column"),
        ({"masks": "alpha"}, "these would hold latent, mask"),
    ],
)
def test_what_would_change_the_other_samples_is_refused(tmp_path, cache, options, refusal):
    data = write_tars(tmp_path / "data", range(2))
    append(data / "00.tar", cache)
    with pytest.raises(lc.LatentCacheError, match=refusal):
        append(data / "01.tar", cache, force=True, **options)


def test_a_folder_that_includes_a_source_is_refused(tmp_path, cache):
    encode(write_tars(tmp_path / "data/week1", [0]), cache)
    write_tars(tmp_path / "data/week2", [1])
    with pytest.raises(lc.LatentCacheError, match="week1, which is a source of the cache already"):
        append(tmp_path / "data", cache)
    assert append(tmp_path / "data/week2", cache).samples == 8


def test_a_source_that_has_moved_is_not_stored_twice(tmp_path, cache):
    append(write_tars(tmp_path / "2025/shards", [0]), cache)
    (tmp_path / "2025").rename(tmp_path / "cold")
    with pytest.raises(lc.LatentCacheError, match="2025/shards, which the cache has"):
        append(tmp_path / "cold/shards", cache)
    write_tar(tmp_path / "2026/shards/00.tar", [0, 30, 31, 32])
    assert append(tmp_path / "2026/shards", cache).samples == 8


def test_snapshots_on_the_way_stay_whole_when_later_windows_replace_their_shards(tmp_path, cache, monkeypatch):
    data = write_tars(tmp_path / "data", range(3), each=2)
    encode(data, cache)
    use_small_windows(monkeypatch)
    for number in range(3):
        write_tar(data / f"0{number}.tar", [2 * number, 2 * number + 1, 30 + number, 40 + number])
    assert append(data, cache, publish_every=0).snapshot > 2
    assert_fresh(data, cache)


@pytest.mark.parametrize("order", [("train.tar", "val.tar"), ("val.tar", "train.tar")])
def test_a_held_out_file_is_not_trained_on_whichever_comes_first(tmp_path, cache, order):
    data = write_tar(tmp_path / "data/train.tar", range(4)).parent
    write_tar(data / "val.tar", [2, 9])
    for name in order:
        append(data / name, cache)
    assert_fresh(data, cache)
    assert [skip.path for skip in lc.open(cache).skipped()] == ["train.tar/2.png"]
    assert not any(append(data / name, cache).published for name in order)


def test_new_classes_follow_the_old_and_fitted_buckets_stay(tmp_path, cache):
    write_tar(tmp_path / "data/a.tar", [], more={"dog/0.png": image(0), "eel/0.png": image(2)})
    write_tar(tmp_path / "data/b.tar", [], more={"cat/0.png": image(1), "dog/0.png": image(4)})
    append(tmp_path / "data/a.tar", cache, labels="folders", max_buckets=1, max_crop=0.9)
    (tmp_path / "data/a.tar").unlink()
    assert append(tmp_path / "data/b.tar", cache).buckets == {"64x64": 4}
    assert lc.open(cache).snapshot.classes == ["dog", "eel", "cat"]
    labels = {path: sample["metadata"]["label"] for path, sample in by_path(cache).items()}
    assert labels == {"a.tar/dog/0.png": 0, "a.tar/eel/0.png": 1, "b.tar/cat/0.png": 2, "b.tar/dog/0.png": 0}


@pytest.mark.parametrize("frozen", ["format1/cache", "format2/merged"])
def test_released_caches_take_an_append_without_their_sources(tmp_path, cache, through_vae, frozen):
    shutil.copytree(ROOT / "tests/cache" / frozen, cache)
    before = contents(cache)
    picture(200, 200).save(make_folder(tmp_path / "new", 0) / "a.png")
    summary = lc.encode(tmp_path / "new", cache, append=True, progress=False)
    after = contents(cache)
    assert_same({key: after[key] for key in before}, before)
    assert 0 < summary.encoded == len(after) - len(before) and through_vae() and faults(cache) == []


def test_merges_copies_and_published_caches_take_appends(tmp_path, cache):
    data = write_tars(tmp_path / "data", range(4))
    encode(data / "{00,01}.tar", tmp_path / "a")
    encode(data / "0[2].tar", tmp_path / "b")
    lc.merge([tmp_path / "a", tmp_path / "b"], cache, progress=False)
    assert not append(data / "02.tar", cache).published
    append(data / "03.tar", cache)
    assert contents(cache).keys() == fresh(data).keys()

    copy_cache(cache, tmp_path / "copy")
    assert not append(data, tmp_path / "copy").encoded
    lc.publish(tmp_path / "a", tmp_path / "public", progress=False)
    write_tar(tmp_path / "other/00.tar", range(30, 34))
    assert append(tmp_path / "other", tmp_path / "public").samples == len(contents(tmp_path / "public")) == 12


@pytest.mark.parametrize("rival", ["data/01.tar", "data/00.tar", "other/00.tar"])
@pytest.mark.parametrize("is_new", [False, True])
def test_an_append_goes_on_top_of_one_that_came_first(tmp_path, cache, monkeypatch, rival, is_new):
    data, publish = write_tars(tmp_path / "data", range(3)), Draft.publish
    write_tar(tmp_path / "other/00.tar", range(30, 34))
    if not is_new:
        append(data / "02.tar", cache)

    def after_the_rival(*arguments):
        monkeypatch.setattr(Draft, "publish", publish)
        append(tmp_path / rival, cache)
        publish(*arguments)

    monkeypatch.setattr(Draft, "publish", after_the_rival)
    append(data / "00.tar", cache)
    seeds = {*range(4), *range(8, 8 if is_new else 12)}
    seeds.update({"data/01.tar": range(4, 8), "other/00.tar": range(30, 34)}.get(rival, ()))
    assert sorted(int(each["caption"].split()[1]) for each in contents(cache).values()) == sorted(seeds)
    assert faults(cache) == [] and not append(data / "00.tar", cache).published
