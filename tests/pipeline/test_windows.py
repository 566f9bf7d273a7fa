"""A large run goes a window at a time, and gives the samples of a small one."""

import os
import random
import shutil
from itertools import count, pairwise

import pyarrow as pa
import pytest

import latentcache as lc
from latentcache.cache.partitions import read_partitions
from latentcache.pipeline import crop_encoder, draft, stored
from latentcache.sources.archives.reader import ArchiveReader
from tests.caches import assert_same, contents, copy_cache, encode, faults, flip_bit, fresh, gc, mend
from tests.pipeline.embeddings import Encoder, shown
from tests.support import make_folder
from tests.tars import use_small_windows, write_tar, write_tars

COLOUR = {"colour": lc.Feature(lambda pixels: pixels.mean((2, 3)), 1)}


@pytest.fixture
def data(tmp_path, monkeypatch):
    use_small_windows(monkeypatch)
    return write_tars(tmp_path / "data", range(5), metadata=lambda seed: {"stars": seed})


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def opened(monkeypatch):
    """Calling it gives the tars that have been read, and forgets them."""
    names, read = [], ArchiveReader.read_tar
    monkeypatch.setattr(ArchiveReader, "read_tar", lambda self: names.append(self._entry["path"]) or read(self))
    return lambda: (sorted(names), names.clear())[0]


def assert_as_in_one_window(source, cache, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentcache.pipeline.windows.SMALL_BYTES", 1 << 40)
        assert_same(contents(cache), fresh(source, **options))
    assert faults(cache) == []


def partitions(cache):
    found = lc.open(cache)
    return [
        [name for _, name, _ in each.archives] for each in read_partitions(found.storage, found.snapshot.partitions)
    ]


def test_windows_grow_and_unchanged_tars_are_not_opened(data, cache, opened, monkeypatch):
    write_tar(data / "05.tar", [30], more={"9.png": b"no picture"})
    make_folder(data / "loose", 2, first=40)
    loads, load = [], crop_encoder.CropEncoder._load
    monkeypatch.setattr(crop_encoder.CropEncoder, "_load", lambda self: loads.append(1) or load(self))
    planned, first = encode(data, cache, dry_run=True), encode(data, cache)
    assert (first.snapshot, first.encoded, len(loads)) == (1, 23, 1)
    assert partitions(cache) == [["00.tar"], ["01.tar", "02.tar"], ["03.tar", "04.tar"], ["05.tar"]]
    assert (planned.encoded, planned.buckets, planned.skipped) == (23, first.buckets, first.skipped)
    assert_as_in_one_window(data, cache)

    shutil.rmtree(cache / "memo")
    opened()
    again = encode(data, cache)
    assert opened() == [] and not again.published
    assert (again.scanned, again.buckets, again.skipped) == (first.scanned, first.buckets, first.skipped)
    with pytest.raises(lc.LatentCacheError, match="--strict"):
        encode(data, cache, strict=True)


def test_a_changed_tar_costs_only_its_partition(data, cache, opened, monkeypatch):
    encode(data, cache)
    before = lc.open(cache).shards_of()
    write_tar(data / "01.tar", [4, 5, 6, 31], metadata=lambda seed: {"stars": seed})
    indexes, read = set(), stored.read_header
    monkeypatch.setattr(stored, "read_header", lambda *place: indexes.add(place[2]) or read(*place))
    opened()
    assert encode(data, cache).encoded == 1 and set(opened()) == {"01.tar"}
    assert sum(shard.count for shard in before if shard.name in indexes) == 8
    assert_as_in_one_window(data, cache)


def test_renamed_and_repacked_tars_keep_their_tensors_and_values(data, cache, through_vae):
    encode(data, cache)
    lc.add_table(cache, pa.table({"caption": [f"picture {n}" for n in range(20)], "score": range(20)}), on="caption")
    (data / "00.tar").rename(data / "first.tar")
    (data / "02.tar").unlink()
    write_tar(data / "03.tar", [8, 9, 12, 13, 14, 15], metadata=lambda seed: {"stars": seed})
    write_tar(data / "last.tar", [10, 11], metadata=lambda seed: {"stars": seed})
    through_vae()
    summary = encode(data, cache, publish_every=0)
    assert (summary.removed, summary.fields_dropped, through_vae()) == (0, 0, 0)
    assert all(row["score"] == row["stars"] for row in lc.open(cache).table().to_pylist())
    assert_as_in_one_window(data, cache)


def test_other_options_reach_every_window_and_reuse_what_they_can(data, cache, tmp_path):
    encode(data, cache)
    assert encode(data, cache, resolution=[64, 32], features=COLOUR).encoded == 20
    assert_as_in_one_window(data, cache, resolution=[64, 32])
    assert len([batch["features"]["colour"] for batch in lc.LatentStream(cache, 1, features=["colour"])]) == 40
    assert encode(data, tmp_path / "other", reuse=cache).encoded == 0


def test_a_filter_may_empty_a_window_or_name_a_field_that_it_lacks(data, cache):
    write_tar(data / "05.tar", [30])
    summary = encode(data, cache, where="stars >= 6")
    assert (summary.samples, summary.left_out) == (14, 7)
    assert_as_in_one_window(data, cache, where="stars >= 6")
    assert not encode(data, cache).published
    with pytest.raises(lc.LatentCacheError, match="leaves out all 21"):
        encode(data, cache, where="stars > 99", allow="removal")


def test_a_file_that_a_later_window_holds_out_is_not_trained_on(data, cache):
    write_tar(data / "05.tar", [1, 30], metadata=lambda seed: {"split": "val"})
    encode(data, cache)
    assert_as_in_one_window(data, cache)
    assert [skip.path for skip in lc.open(cache).skipped()] == ["00.tar/1.png"]
    encode(data, cache)
    assert not encode(data, cache).published
    (data / "05.tar").unlink()
    encode(data, cache, allow="removal")
    assert_as_in_one_window(data, cache)


def test_an_interrupted_run_loses_no_window(data, cache, monkeypatch, through_vae):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(draft.Draft, "publish", lambda *_: 1 / 0)
        encode(data, cache)
    (data / "00.tar").rename(data / "99.tar")  # which moves every window
    through_vae()
    assert encode(data, cache).snapshot == 1 and through_vae() == 0
    assert_as_in_one_window(data, cache)


@pytest.mark.parametrize("of_files", [False, True])
def test_each_snapshot_on_the_way_adds_to_the_last(data, cache, tmp_path, of_files):
    source = make_folder(tmp_path / "photos", 40) if of_files else data
    last = encode(source, cache, publish_every=0, tag="all").snapshot
    states = [contents(cache, number).keys() for number in range(1, last + 1)]
    assert last > 2 and all(earlier < later for earlier, later in pairwise(states))
    assert lc.open(cache, "all").snapshot.number == last
    gc(cache)
    assert_as_in_one_window(source, cache)
    assert not encode(source, cache, publish_every=0).published


def test_windows_and_appends_embed_captions_and_added_fields(data, cache, tmp_path, embedded):
    encoder = Encoder(tmp_path / "t5")
    encode(data / "0[01].tar", cache)
    lc.add_table(cache, pa.table({"path": ["00.tar/0.png", "01.tar/0.png"], "long": ["red", "green"]}), on="path")
    lc.add_text(cache, "t5", encoder.folder, of=["caption", "long"], progress=False)
    write_tar(data / "01.tar", [4, 5, 6, 7], caption="a blue one")
    embedded()
    encode(data, cache, append=True)
    assert embedded() == sorted(["a blue one", *(f"picture {n}" for n in range(8, 20))])
    gc(cache)
    assert len(shown(encoder, cache)) == 20 and faults(cache) == []
    assert len(shown(encoder, cache, captions="long", where="long IS NOT NULL")) == 2
    assert not encode(data, cache, append=True).published


def test_lost_shards_and_damaged_partitions_are_mended(data, cache, tmp_path):
    encode(data, cache)
    copy_cache(cache, tmp_path / "copy")
    assert partitions(tmp_path / "copy") == partitions(cache)
    lost = lc.open(cache).shard(0)
    (cache / lost.tar).unlink()
    assert encode(data, cache).encoded == lost.count
    gc(cache)
    flip_bit(cache / lc.open(cache).snapshot.partitions.name, 9)
    assert len(faults(cache)) == 1 and mend(cache).lost == 0 and faults(cache) == []
    assert encode(data, cache).encoded == 0 and partitions(cache)
    assert_as_in_one_window(data, cache)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIVES", 2))))
def test_any_life_of_tars_leaves_what_a_dictionary_says(tmp_path, cache, monkeypatch, seed):
    use_small_windows(monkeypatch)
    chance, numbers, data = random.Random(seed), count(), tmp_path / "data"
    online, stored, removed = {}, {}, set()  # the pictures of each tar

    def write(name, seeds):
        write_tar(data / name, seeds)
        online[name] = seeds

    for step in range(14):
        for _ in range(chance.randrange(3) + (len(online) < 2) * 2):
            write(f"{next(numbers)}.tar", [next(numbers) for _ in range(chance.randint(1, 4))])
        name, edit = chance.choice(sorted(online)), chance.choice(["grow", "rename", "leave", None, None])
        if edit == "grow":
            write(name, [next(numbers), *online[name][:2]])
        elif edit:
            (data / name).unlink()
            seeds = online.pop(name)
            if edit == "rename":
                write(f"{next(numbers)}.tar", seeds)

        options = {"allow": "removal", "publish_every": chance.choice([None, 0])}
        command = chance.choice(["append", "append", "encode", "remove"]) if step else "encode"
        given = chance.sample(sorted(online), chance.randint(1, len(online)))
        print(edit, name, command, given, options)
        left = sorted({each for seeds in stored.values() for each in seeds} - removed)
        if command == "append":
            encode([data / each for each in given], cache, append=True, **options)
            stored |= {each: online[each] for each in given}
            assert not encode([data / each for each in given], cache, append=True).published
        elif command == "encode" and any(set(seeds) - removed for seeds in online.values()):
            encode(data, cache, **options)
            stored = dict(online)
            assert not encode(data, cache).published
        elif len(left) > 3:
            removed.add(gone := chance.choice(left))
            lc.remove(cache, where=f"caption = 'picture {gone}'")
        rows = ((f"{name}/{n}.png", each) for name, seeds in stored.items() for n, each in enumerate(seeds))
        expected = sorted((path, f"picture {each}") for path, each in rows if each not in removed)
        assert sorted((each["path"], each["caption"]) for each in contents(cache).values()) == expected
        assert faults(cache) == []
        if chance.random() < 0.4:
            gc(cache)
