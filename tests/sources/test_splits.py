"""What a dataset holds out is never trained on."""

import pytest

import latentcache as lc
from tests.caches import encode
from tests.sources.datasets import IMAGES, lines, parquet, tar, write, zipped

A, B, C = IMAGES[:3]


def sides(source, cache, **options):
    """The file names that a stream trains on, and those that it holds out."""
    encode(source, cache, **options)
    kinds = {subset.validation for subset in lc.open(cache).snapshot.subsets}
    streams = (lc.LatentStream(cache, 1, validation=side) if side in kinds else () for side in (False, True))
    return ["".join(sorted(batch["paths"][0].rpartition("/")[2][0] for batch in stream)) for stream in streams]


def shard(name, image):
    return parquet([{"image": {"bytes": image, "path": name}, "text": name}])


def listing(*names):
    return lines([{"file_name": name, "text": "listed"} for name in names])


LOOSE = {"a.png": A, "b.png": B}
TABLES = {"train.jsonl": listing("a.png"), "val.jsonl": listing("b.png")}
LAYOUTS = {
    "longer names": {"seg_train/a.png": A, "seg_test/b.png": B},
    "letters": {"trainA/a.png": A, "testA/b.png": B},
    "a folder and an archive": {"train/a.png": A, "val.zip": zipped({"b.png": B})},
    "tables beside caption files": LOOSE | TABLES | {"b.txt": "own"},
    "in both tables": LOOSE | TABLES | {"train.jsonl": listing("a.png", "b.png")},
    "tables beside an archive": TABLES | {"images.zip": zipped(LOOSE)},
    "a column": LOOSE | {"metadata.csv": "file_name,text,Split\na.png,x,restval\nb.png,y, \uff36al.\n"},
    "a column in parquet": {
        "0.parquet": parquet(
            [
                {"image": {"bytes": LOOSE[name], "path": name}, "split": split}
                for name, split in (("a.png", None), ("b.png", "test"))
            ]
        )
    },
    "a second row": LOOSE | {"metadata.csv": "file_name,split\na.png,train_val\nb.png,train\nb.png,val_seen\n"},
    "a column beside caption files": LOOSE
    | {"b.txt": "own", "folds.csv": "\ufeffsplit;image\ntrain;a.png\ntest;b.png"},
    "a table beside a metadata file": LOOSE | TABLES | {"metadata.jsonl": listing("a.png", "b.png")},
    "a column beside an archive": {"0.zip": zipped(LOOSE | {"b.txt": "own"}), "metadata.csv": "image,set\nb.png,dev"},
    "holdout": {"train/a.png": A, "Holdout/b.png": B},
    "a key in a tar": {"0.tar": tar({"a.png": A, "b.json": '{"split": "validation"}', "b.png": B})},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_is_held_out_unless_told_otherwise(tmp_path, layout):
    source = write(tmp_path / "data", LAYOUTS[layout])
    assert sides(source, tmp_path / "cache") == ["a", "b"]
    assert sides(source, tmp_path / "cache", splits=False) == ["ab", ""]


@pytest.mark.parametrize(
    "files",
    [
        {"x/train/a.png": A, "x/val/b.png": B, "rows.jsonl": listing("x/train/a.png", "x/val/b.png")},
        {"train.zip": zipped({"a.png": A}), "val.zip": zipped({"b.png": B}), "rows.jsonl": listing("a.png", "b.png")},
    ],
)
def test_a_table_that_is_the_source_keeps_the_splits_of_its_files(tmp_path, files):
    assert sides(write(tmp_path / "data", files) / "rows.jsonl", tmp_path / "cache") == ["a", "b"]


@pytest.fixture
def overlapping(tmp_path):
    """Two caches. Each trains on a file that the other holds out."""
    one = {"train/a.png": A, "train/b.png": B, "train/d.png": IMAGES[3], "val/c.png": C}
    two = {"train/c.png": C, "train/e.png": IMAGES[4], "train/f.png": IMAGES[5], "test/b.png": B}
    for name, files in (("one", one), ("two", two)):
        encode(write(tmp_path / "data" / name, files), tmp_path / name)
    return [tmp_path / "one", tmp_path / "two"]


def letters(batches):
    return [batch["paths"][0][-5] for batch in batches]


def test_a_stream_does_not_train_on_what_another_of_its_caches_holds_out(overlapping):
    assert sorted(letters(lc.LatentStream(overlapping, 1))) == list("adef")
    assert sorted(letters(lc.LatentStream(overlapping, 1, where="path < 'train/e'"))) == list("ad")
    assert sorted(letters(lc.LatentStream(overlapping, 1, validation=True))) == list("bc")
    assert sorted(letters(lc.LatentStream(overlapping[0], 1))) == list("abd")
    stream, resumed = (lc.LatentStream(overlapping, 1) for _ in range(2))
    next(iter(stream))
    resumed.load_state_dict(stream.state_dict())
    assert letters(resumed) == letters(stream)


def test_an_epoch_that_began_with_such_files_ends_in_its_order(overlapping):
    with pytest.MonkeyPatch.context() as patch:  # as in version 0.1
        patch.setattr("latentcache.stream.filter._without_held_out", lambda caches, matches, peers: matches)
        earlier = lc.LatentStream(overlapping, 1)
    next(iter(earlier))
    stream = lc.LatentStream(overlapping, 1)
    stream.load_state_dict(earlier.state_dict())
    assert len(rest := letters(stream)) == 5 and rest == letters(earlier)
    assert sorted(letters(stream)) == list("adef")


def test_names_and_columns_that_only_resemble_a_split_are_trained_on(tmp_path):
    files = {"steam_train/a.png": A, "crash_test/b.png": B, "test/c.png": C}
    files["test/c.json"] = '{"set": "val.png", "subset": "test tubes", "word": "test", "split": 3}'
    assert sides(write(tmp_path / "data", files), tmp_path / "cache") == ["abc", ""]


def test_a_file_that_is_also_held_out_is_not_trained_on(tmp_path):
    source, cache = write(tmp_path / "data", {"train/a.png": A, "train/c.png": B}), tmp_path / "cache"
    assert sides(source, cache) == ["ac", ""]
    write(source, {"val/b.png": B})
    assert sides(source, cache) == ["a", "b"]
    assert [(skip.path, "held-out" in skip.reason) for skip in lc.open(cache).skipped()] == [("train/c.png", True)]
    assert sides(source, cache, splits=False) == ["abc", ""]


def test_a_stream_says_when_all_is_held_out(tmp_path):
    assert sides(write(tmp_path / "data", {"a.png": A, "a.json": '{"split": "test"}'}), tmp_path / "cache") == ["", "a"]
    with pytest.raises(lc.LatentCacheError, match=r"are held out.*--no-splits"):
        lc.LatentStream(tmp_path / "cache", 1)


@pytest.mark.parametrize(
    ("files", "sources"),
    [
        ({"train/a.png": A, "val/b.png": B}, None),
        ({"train/x/a.png": A, "test/y/b.png": B}, ["train/x", "test/y"]),
        ({"x/train/a.png": A, "y/valid/b.png": B}, ["x/train", "y/valid"]),
        ({"train-00000.parquet": shard("a.png", A), "test-00000.parquet": shard("b.png", B)}, None),
        ({"train-0.tar": tar({"a.png": A}), "val-0.tar": tar({"b.png": B})}, ["train-*.tar", "val-{0..0}.tar"]),
        (LOOSE | TABLES, list(TABLES)),
    ],
)
def test_splits_that_are_given_as_sources_of_their_own_are_held_out(tmp_path, monkeypatch, files, sources):
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    data, cache = write(tmp_path / "data", files), tmp_path / "cache"
    train, held_out = (data / name for name in sources or [name.partition("/")[0] for name in files])
    assert sides(held_out, cache) == ["b", ""]
    assert sides([held_out, train], cache) == ["a", "b"]


def test_a_folder_far_above_a_source_is_no_split(tmp_path):
    write(tmp_path, {"data/train/a.png": A, "home/dev/photos/b.png": B})
    assert sides([tmp_path / "data/train", tmp_path / "home/dev/photos"], tmp_path / "cache") == ["ab", ""]
