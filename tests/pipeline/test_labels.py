"""Class labels, and img2dataset's original size."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import latentcache as lc
from latentcache.export import export_kohya
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.planned import PlannedDataset
from tests.caches import assert_fresh, by_path, encode, faults
from tests.sources.datasets import encoded, parquet, tar, write, zipped
from tests.support import picture
from tests.tiny import tiny_vae


def images(*names, first=0):
    return {name: encoded(picture(64, 64, seed)) for seed, name in enumerate(names, first)}


def labels(cache):
    samples = by_path(cache).items()
    return {path: (sample["metadata"]["label"], sample["metadata"]["class_name"]) for path, sample in samples}


def test_classes_are_the_sorted_top_folders_with_the_empty_ones(tmp_path):
    names = "10/a.png", "9/a.png", "Zebra/a.png", "ant/deep/er/a.png", "ant/b.png", "train/a.png", "émeu/a.png"
    source = tmp_path / "pets"
    write(source, images(*names, "loose.png", ".ipynb_checkpoints/a.png"))
    (source / "bee").mkdir()
    summary = encode(source, source / "cache", labels="folders")
    classes = ["10", "9", "Zebra", "ant", "bee", "train", "émeu"]
    assert labels(source / "cache") == {name: (classes.index(top := name.split("/")[0]), top) for name in names}
    assert [(skip.path, "no class folder" in skip.reason) for skip in summary.skipped] == [("loose.png", True)]
    assert not encode(source, source / "cache").published
    assert PlannedDataset([source], 1, "builtin", labels="folders").classes == classes


def test_labels_reach_batches_and_the_table(tmp_path):
    write(tmp_path / "pets", images("cat/a.png", "dog/a.png", "dog/b.png"))
    encode(tmp_path / "pets", tmp_path / "cache", labels="folders")
    expected = {"cat/a.png": 0, "dog/a.png": 1, "dog/b.png": 1}
    (batch,) = lc.LatentStream(tmp_path / "cache", 3, metadata=["label"])
    assert dict(zip(batch["paths"], map(int, batch["metadata"]["label"]), strict=True)) == expected
    table = lc.open(tmp_path / "cache").table().to_pydict()
    assert dict(zip(table["path"], table["label"], strict=True)) == expected


def test_splits_share_the_numbers_of_the_training_split(tmp_path):
    write(
        tmp_path / "set", images("train/cat/a.png", "train/dog/a.png", "val/dog/a.png", "val/ape/a.png", "test/a.png")
    )
    summary = encode(tmp_path / "set", tmp_path / "cache", labels="folders")
    assert labels(tmp_path / "cache") == {
        "train/cat/a.png": (0, "cat"),
        "train/dog/a.png": (1, "dog"),
        "val/dog/a.png": (1, "dog"),
        "val/ape/a.png": (2, "ape"),
    }
    assert [skip.path for skip in summary.skipped] == ["test/a.png"]


def test_archives_tables_and_several_sources_share_one_numbering(tmp_path):
    rows = [{"image": {"bytes": data, "path": name}, "label": 7} for name, data in images("x.png", first=9).items()]
    files = {
        "a.zip": zipped(images("pets/dog/a.png", "pets/fox/a.png")),
        "b/part.tar": tar(images("cat/b.png", first=3)),
        "b/dog/more.tar": tar(images("c.png", first=4)),
        "b/emu/rows.parquet": parquet(rows),
    }
    write(tmp_path, files)
    encode([tmp_path / "a.zip", tmp_path / "b"], tmp_path / "cache", labels="folders")
    assert labels(tmp_path / "cache") == {
        "part.tar/cat/b.png": (0, "cat"),
        "pets/dog/a.png": (1, "dog"),
        "dog/more.tar/c.png": (1, "dog"),
        "emu/rows.parquet/0/x.png": (2, "emu"),
        "pets/fox/a.png": (3, "fox"),
    }


def test_a_class_keeps_its_label_until_labels_are_unset(tmp_path, through_vae):
    source, cache = tmp_path / "pets", tmp_path / "cache"
    write(source, images("cat/a.png", "dog/a.png"))
    encode(source, cache)
    assert encode(source, cache, labels="folders").changed == through_vae() == 2
    write(source, images("emu/a.png", "cow/a.png", first=2))
    shutil.move(source / "cat", tmp_path / "cat")
    assert encode(source, cache).changed == 0 and through_vae() == 2
    expected = {"dog/a.png": (1, "dog"), "cow/a.png": (2, "cow"), "emu/a.png": (3, "emu")}
    assert labels(cache) == expected and not encode(source, cache).published
    shutil.move(tmp_path / "cat", source / "cat")
    lc.encode(source, tmp_path / "other", reuse=cache)
    assert labels(tmp_path / "other") == expected | {"cat/a.png": (0, "cat")}
    encode(source, cache, labels="folders", unset="labels")
    assert_fresh(source, cache, labels="folders")
    encode(source, cache, unset="labels")
    assert_fresh(source, cache)
    assert lc.open(cache).snapshot.classes == []


@pytest.mark.parametrize(("corrected", "path"), [("pets", "cat/1.png"), ("wild", "dog/2.png")])
def test_a_merge_that_numbers_classes_anew_refuses_added_labels(tmp_path, corrected, path):
    pets, wild, merged = (tmp_path / name for name in ("pets", "wild", "merged"))
    encode(write(tmp_path / "a", images("cat/1.png", "dog/1.png")), pets, labels="folders")
    encode(write(tmp_path / "b", images("dog/2.png", "fox/2.png", first=2)), wild, labels="folders")
    lc.add_table(tmp_path / corrected, pa.table({"path": [path], "label": [1]}))
    with pytest.raises(lc.LatentCacheError, match=f"{corrected} has an added field 'label'.*--without label"):
        lc.merge([pets, wild], merged)
    lc.merge([pets, wild], merged, without="label")
    found = {row["path"]: row["label"] for row in lc.open(merged).table().to_pylist()}
    assert found == {"cat/1.png": 0, "dog/1.png": 1, "dog/2.png": 1, "fox/2.png": 2}


def test_one_label_means_one_class_in_a_mix_and_in_a_merge(tmp_path):
    pets, wild, merged = caches = [tmp_path / name for name in ("pets", "wild", "merged")]
    encode(write(tmp_path / "a", images("cat/1.png", "dog/1.png")), pets, labels="folders")
    encode(write(tmp_path / "b", images("dog/2.png", "fox/2.png", first=2)), wild, labels="folders")
    for use in ({"metadata": "label"}, {"where": "LABEL = 0"}):
        with pytest.raises(lc.LatentCacheError, match=r"label 0 is 'cat' in .*pets and 'dog' in .*latentcache merge"):
            lc.LatentStream(caches[:2], 1, **use)
    assert len(list(lc.LatentStream(caches[:2], 1, metadata="class_name", where="path != 'label'"))) == 4
    with pytest.raises(lc.LatentCacheError, match="Filter by `class_name`"):
        lc.merge([pets, wild], merged, where="label = 0")

    lc.add_table(wild, pa.table({"path": ["fox/2.png"], "score": [7]}))
    assert lc.merge([pets, wild], merged).relabelled == [str(wild)]
    expected = {"cat/1.png": (0, "cat"), "dog/1.png": (1, "dog"), "dog/2.png": (1, "dog"), "fox/2.png": (2, "fox")}
    assert labels(merged) == expected and not lc.merge([pets, wild], merged).published
    (batch,) = lc.LatentStream([pets, merged], 9, metadata=["label", "score"], where="label != 1", shuffle=False)
    assert batch["paths"].count("cat/1.png") == 2 and {*zip(*batch["metadata"].values(), strict=True)} == {
        (0, None),
        (2, 7),
    }

    encode(write(tmp_path / "a", images("emu/1.png", first=4)), pets)
    lc.merge([pets, wild], merged)
    assert labels(merged) == expected | {"emu/1.png": (3, "emu")} and faults(merged) == []


def test_a_source_without_class_folders_is_refused(tmp_path):
    write(tmp_path / "flat", images("a.png"))
    with pytest.raises(lc.LatentCacheError, match="no class folders"):
        encode(tmp_path / "flat", tmp_path / "cache", labels="folders")


CLASSES = {"0.cls": "7", "1.cls": "12\r\n", "2.cls": "-1".encode("utf-16"), "3.cls": "3", "4.cls": "cat"}


@pytest.mark.parametrize("layout", ["tar", "tar.gz", "files"])
def test_cls_members_become_fields(tmp_path, layout):
    files = images("0.png", "1.png", "2.image.png", "3.png", "4.png", "5.png") | CLASSES | {"3.json": '{"label": "x"}'}
    files = dict(sorted(files.items()))
    if layout == "files":
        files["2.png"] = files.pop("2.image.png")
    write(tmp_path / "set", files if layout == "files" else {f"a.{layout}": tar(files, "w:" + layout[4:])})
    summary = encode(tmp_path / "set", tmp_path / "cache", strict=True)
    found = [sample["metadata"] for _, sample in sorted(by_path(tmp_path / "cache").items())]
    assert found == [*({"label": n, "cls": n} for n in (7, 12, -1)), {"label": "x", "cls": 3}, {}, {}]
    assert summary.warnings["a class was left out: its .cls file does not hold one whole number"] == 1


def turned(width, height):
    """Stored as `width` by `height`, and shown the other way round."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    picture(width, height).save(file, "JPEG", exif=exif)
    return file.getvalue()


SHRUNK = [  # the file, the stated width and height, and the original height and width
    (encoded(picture(96, 64)), (3000, 2000), [2000, 3000]),
    (encoded(picture(64, 64)), (1000, 3000), [3000, 1000]),  # center_crop, border and fixed give squares
    (encoded(picture(96, 64, 1)), (48.0, 32.0), [32, 48]),
    (turned(96, 64), (96, 64), [96, 64]),
    (turned(97, 64), (970, 640), [970, 640]),
    *(
        (encoded(picture(96, 64, 2)), (width, 2000), [64, 96])
        for width in (None, 0, -1, 1.5, 1e12, float("nan"), "3000", True, [3000])
    ),
]


@pytest.fixture
def shrunk(tmp_path):
    files = {}
    for number, (image, (width, height), _) in enumerate(SHRUNK):
        key = f"{number:09}"
        metadata = {"key": key, "original_width": width, "original_height": height}
        files |= {f"{key}.cls": "3", f"{key}.jpg": image, f"{key}.json": json.dumps(metadata)}
    write(tmp_path / "set", {"00000.tar": tar(files)})
    return tmp_path / "set"


def test_the_original_size_is_the_stated_one_and_the_crop_is_the_files(tmp_path, shrunk):
    encode(shrunk, tmp_path / "cache")
    write(tmp_path / "bare", {"00000.tar": tar({f"{n:09}.jpg": image for n, (image, *_) in enumerate(SHRUNK)})})
    encode(tmp_path / "bare", tmp_path / "plain")
    stated, plain = by_path(tmp_path / "cache"), by_path(tmp_path / "plain")
    expected = {path: size for path, (_, _, size) in zip(sorted(stated), SHRUNK, strict=True)}
    assert {path: sample["original_size"] for path, sample in stated.items()} == expected
    for path, sample in stated.items():
        assert all(sample[key] == plain[path][key] for key in ("target_size", "resized_size", "crops", "tensor_ids"))
    for batch in lc.LatentStream(tmp_path / "cache", 1):
        assert batch["time_ids"][0, :2].tolist() == batch["original_size"][0].tolist() == expected[batch["paths"][0]]
    assert CachedDataset(lc.open(tmp_path / "cache"), 1, 100).usage.samples.sizes.max() == 97


def test_kohyas_files_are_named_for_the_size_on_disk(tmp_path):
    stated = '{"original_width": 3000, "original_height": 2000}'
    write(tmp_path / "set", {"a.png": encoded(picture(96, 64)), "a.json": stated})
    encode(tmp_path / "set", tmp_path / "cache", model="sdxl", vae=tiny_vae("sdxl"))
    export_kohya(lc.open(tmp_path / "cache"), tmp_path / "out")
    with np.load(tmp_path / "out/a_0096x0064_sdxl.npz") as arrays:
        assert arrays["original_size"].tolist() == [3000, 2000]
