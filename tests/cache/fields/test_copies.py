"""Copies of one picture never take each other's values. Random lives found these cases."""

import shutil

import pyarrow as pa
import pytest
from PIL.PngImagePlugin import PngInfo

import latentcache as lc
from tests.caches import encode
from tests.support import picture


def scores(cache):
    return {(row["path"], row["width"]): row["score"] for row in lc.open(cache).table().to_pylist()}


def write(path, comment=""):
    path.parent.mkdir(exist_ok=True)
    (text := PngInfo()).add_text("Comment", comment)
    picture(64, 64).save(path, pnginfo=text)


@pytest.mark.parametrize("copy", ["is renamed", "is new"])
def test_a_file_whose_tags_are_edited_keeps_its_value_from_a_copy(tmp_path, copy):
    source, cache = tmp_path / "photos", tmp_path / "cache"
    given = {"a.png": 1, "b.png": 2} if copy == "is renamed" else {"a.png": 1}
    for name in given:
        write(source / name)
    encode(source, cache)
    lc.add_table(cache, pa.table({"path": list(given), "score": list(given.values())}))
    write(source / "a.png", "edited")
    (source / "b.png").unlink(missing_ok=True)
    write(source / "c.png")
    encode(source, cache)
    assert scores(cache) == {("a.png", 64): 1, ("c.png", 64): given.get("b.png")}


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_renamed_copies_take_no_value_from_a_resolution_that_only_one_had(tmp_path, order):
    for name, resolution, score in (("a", 32, 1), ("b", 64, 2)):
        write(tmp_path / name / f"{name}.png")
        encode(tmp_path / name, tmp_path / f"{name}-cache", resolution=resolution)
        lc.add_table(tmp_path / f"{name}-cache", pa.table({"path": [f"{name}.png"], "score": [score]}))
    lc.merge([tmp_path / f"{name}-cache" for name in order], both := tmp_path / "both", progress=False)
    for name in "ab":
        shutil.move(tmp_path / name / f"{name}.png", tmp_path / name / f"new-{name}.png")
    summary = encode([tmp_path / "a", tmp_path / "b"], both, resolution=[32, 64], allow="unmerge,removal")
    assert list(scores(both).values()) == [None] * 4 and summary.fields_dropped == 4
