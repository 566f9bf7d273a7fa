"""Added values stay with what they were joined on, whatever happens to the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import latentcache as lc
from latentcache.cache import legacy
from tests.cache.format2.record_merge import write_source
from tests.cache.specification import Reader
from tests.caches import encode, faults, flip_bit, gc, mend
from tests.clips import write_video
from tests.support import picture

FORMAT_2 = Path(__file__).parents[1] / "format2/cache"


def save(file, seed, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    picture(128, 128, seed).save(file, **options)


@pytest.fixture
def source(tmp_path):
    for seed in range(5):
        save(tmp_path / f"photos/{seed}.png", seed)
    return tmp_path / "photos"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def values(cache, name, by="path"):
    rows = lc.open(cache).table().to_pylist()
    return {row[by] if isinstance(by, str) else by(row): row[name] for row in rows}


def sizes(cache, name, path):
    return {row["width"]: row[name] for row in lc.open(cache).table().to_pylist() if row["path"] == path}


def add(cache, name, by_path, **options):
    return lc.add_table(cache, pa.table({"path": list(by_path), name: list(by_path.values())}), **options)


def add_by_key(cache, name, value_of):
    rows = lc.open(cache).table().to_pylist()
    lc.add_table(cache, pa.table({"key": [row["key"] for row in rows], name: list(map(value_of, rows))}))


def stored_text(cache):
    return " ".join(str(pq.read_table(file).to_pylist()) for file in cache.glob("fields/*/*.parquet"))


def test_renamed_copies_take_no_value_that_may_be_the_others(source, cache):
    for name in "ab":
        save(source / f"old/{name}.png", 9)
    encode(source, cache)
    add(cache, "label", {"old/a.png": "A", "old/b.png": "B"})
    add(cache, "score", {"old/a.png": 5, "old/b.png": 5})
    (source / "old").rename(source / "new")
    assert encode(source, cache).fields_dropped == 2
    assert [values(cache, name)[f"new/{each}.png"] for name in ("label", "score") for each in "ab"] == [
        None,
        None,
        5,
        5,
    ]
    (source / "new").rename(source / "old")
    encode(source, cache)
    assert [values(cache, "label")[f"old/{each}.png"] for each in "ab"] == ["A", "B"]


def test_a_new_copy_takes_only_what_was_joined_on_its_bytes(source, cache):
    encode(source, cache)
    add(cache, "label", {"0.png": "cat"})
    lc.add_table(cache, pa.table({"id": [values(cache, "id")["0.png"]], "score": [5]}))
    shutil.copy(source / "0.png", source / "copy.png")
    encode(source, cache)
    assert (values(cache, "label")["copy.png"], values(cache, "score")["copy.png"]) == (None, 5)


def test_each_resolution_keeps_its_own_value_through_a_rename_and_an_absence(source, cache):
    encode(source, cache, resolution=[64, 128])
    add_by_key(cache, "own", lambda row: row["width"])
    add(cache, "score", {"0.png": 5})
    (source / "0.png").rename(source / "first.png")
    assert encode(source, cache, resolution=[64, 128]).fields_dropped == 0
    assert sizes(cache, "own", "first.png") == {64: 64, 128: 128}
    encode(source, cache, resolution=[32, 64], allow="recipe,removal")
    assert sizes(cache, "own", "first.png") == {32: None, 64: 64} and sizes(cache, "score", "first.png") == {
        32: 5,
        64: 5,
    }
    add(cache, "score", {"first.png": 6})
    (source / "first.png").rename(source / "again.png")
    encode(source, cache, resolution=[32, 64])
    encode(source, cache, resolution=[64, 128], allow="recipe,removal")
    assert sizes(cache, "own", "again.png") == {64: 64, 128: 128} and sizes(cache, "score", "again.png") == {
        64: 6,
        128: 6,
    }


def test_a_pictures_value_waits_while_its_only_sample_has_one_of_its_own(source, cache):
    encode(source, cache, resolution=[64, 128])
    add(cache, "score", {"0.png": 5})
    [key] = [row["key"] for row in lc.open(cache).table().to_pylist() if (row["path"], row["width"]) == ("0.png", 64)]
    lc.add_table(cache, pa.table({"key": [key], "score": [7]}))
    encode(source, cache, resolution=[64], allow="recipe,removal")
    encode(source, cache, resolution=[32, 64, 128], allow="recipe")
    assert sizes(cache, "score", "0.png") == {32: 5, 64: 7, 128: 5}


def test_a_clips_caption_does_not_spread_to_the_videos_other_clips(tmp_path, cache):
    write_video(tmp_path / "videos/long.mkv", 27)
    encode(tmp_path / "videos", cache, frames=9, clips="head")
    add_by_key(cache, "recaption", lambda row: "the first seconds")
    add(cache, "score", {"long.mkv": 7})
    encode(tmp_path / "videos", cache, clips="chunk")

    def start(row):
        return lc.open(cache)[row["key"]].description()["frame_start"]

    assert values(cache, "recaption", start) == {0: "the first seconds", 9: None, 18: None}
    assert values(cache, "score", start) == {0: 7, 9: 7, 18: 7}


@pytest.mark.parametrize("leave", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["gone", "skipped"])
def test_values_wait_for_an_absent_picture(source, cache, leave):
    encode(source, cache)
    add(cache, "score", {"0.png": 5, "1.png": 6})
    leave(source / "0.png")
    encode(source, cache)
    add(cache, "score", {"1.png": 6.5})
    gc(cache)
    save(source / "0.png", 0)
    encode(source, cache)
    assert values(cache, "score") == {"0.png": 5, "1.png": 6.5, "2.png": None, "3.png": None, "4.png": None}
    assert faults(cache) == []


def test_values_follow_an_edit_of_the_exif_but_not_of_the_pixels(source, cache):
    encode(source, cache)
    add(cache, "score", {"0.png": 5, "1.png": 6, "2.png": 7})
    for seed, (tag, value) in enumerate([(ExifTags.Base.Artist, "me"), (ExifTags.Base.Orientation, 3)]):
        (exif := Image.Exif())[tag] = value
        save(source / f"{seed}.png", seed, exif=exif)
    retouched = picture(128, 128, 2)
    retouched.paste("white", (8, 8, 24, 24))
    retouched.save(source / "2.png")
    assert encode(source, cache).fields_dropped == 2
    assert [values(cache, "score")[f"{seed}.png"] for seed in range(3)] == [5, None, None]


@pytest.mark.parametrize("has_fallback", [True, False])
def test_values_outlive_a_damaged_shard_table(source, cache, has_fallback):
    encode(source, cache)
    add(cache, "score", scores := {f"{seed}.png": seed for seed in range(5)})
    if not has_fallback:
        gc(cache)
    flip_bit(cache / lc.open(cache).snapshot.shards.name, 0)
    mend(cache)
    encode(source, cache)
    gc(cache)
    assert values(cache, "score") == scores and faults(cache) == []


def test_the_metadata_in_the_gaps_of_an_added_field_outlives_a_damaged_shard_table(source, cache):
    for seed in range(5):
        (source / f"{seed}.json").write_text(json.dumps({"stars": seed}))
    encode(source, cache)
    add(cache, "stars", {"0.png": 9})
    flip_bit(cache / lc.open(cache).snapshot.shards.name, 0)
    mend(cache)
    assert values(cache, "stars") == {"0.png": 9} | {f"{seed}.png": seed for seed in range(1, 5)}


@pytest.mark.parametrize("hidden_by", ["merge", "add-table"])
def test_edits_to_metadata_reach_the_samples_that_have_no_added_value(source, cache, tmp_path, hidden_by):
    save((other := tmp_path / "other") / "rated.png", 9)
    (other / "rated.json").write_text(json.dumps({"stars": 1}))
    if hidden_by == "merge":
        encode(source, tmp_path / "first")
        add(tmp_path / "first", "stars", {"0.png": 5})
        encode(other, tmp_path / "second")
        lc.merge([tmp_path / "first", tmp_path / "second"], cache, progress=False)
    else:
        encode([source, other], cache)
        add(cache, "stars", {"0.png": 5})
    assert values(cache, "stars")["rated.png"] == 1
    save(other / "new.png", 10)
    for name, stars in [("rated", 2.5), ("new", 3)]:
        (other / f"{name}.json").write_text(json.dumps({"stars": stars}))
    encode([source, other], cache)
    expected = {"0.png": 5, "rated.png": 2.5, "new.png": 3} | {f"{seed}.png": None for seed in range(1, 5)}
    assert values(cache, "stars") == expected
    streamed = {
        batch["paths"][0]: batch["metadata"]["stars"][0] for batch in lc.LatentStream(cache, metadata=["stars"])
    }
    assert streamed == expected


@pytest.fixture
def with_absent(source, cache):
    encode(source, cache)
    add(cache, "note", {"0.png": "a secret", "1.png": "plain"})
    (source / "0.png").unlink()
    encode(source, cache)
    gc(cache)
    assert "a secret" in stored_text(cache)
    return cache


def test_absent_values_leave_only_with_the_whole_cache(with_absent, tmp_path):
    lc.merge(with_absent, tmp_path / "whole", progress=False)
    lc.merge(with_absent, tmp_path / "filtered", where="width > 0", progress=False)
    lc.publish(with_absent, tmp_path / "public", fields="note", progress=False)
    assert "a secret" in stored_text(tmp_path / "whole")
    for name in ("filtered", "public"):
        text = stored_text(tmp_path / name)
        assert "plain" in text and "a secret" not in text and "0.png" not in text


@pytest.mark.parametrize("erase", ["drop", "replace"])
def test_absent_values_are_erased_with_their_field(with_absent, erase):
    lc.drop(with_absent, "note") if erase == "drop" else add(with_absent, "note", {"1.png": "plain"}, replace=True)
    gc(with_absent)
    assert "a secret" not in stored_text(with_absent) and "0.png" not in stored_text(with_absent)


def test_the_loss_of_absent_values_is_reported(with_absent):
    [page] = lc.open(with_absent).fields.manifest.absent
    (with_absent / page.added[0].file.name).unlink()
    assert [loss.what for loss in mend(with_absent).losses] == ["1 added value of absent samples"]
    assert faults(with_absent) == [] and values(with_absent, "note")["1.png"] == "plain"


def test_fields_of_format_2_are_written_anew_by_the_next_edit(cache):
    before = lc.open(shutil.copytree(FORMAT_2, cache)).table()
    lc.add_table(cache, pa.table({"key": before["key"], "more": range(len(before))}))
    gc(cache)
    assert not list(cache.rglob("*.blocks")) and faults(cache) == []
    table = lc.open(cache).table()
    assert table.drop_columns("more") == before
    assert [dict.fromkeys(table.column_names) | row for row in Reader(cache).fields()] == table.to_pylist()
    for opened, rows in [(lc.open(cache), table), (lc.open(FORMAT_2), before)]:
        assert [opened[row["key"]].fields for row in rows.to_pylist()] == rows.to_pylist()


def test_edits_to_metadata_reach_a_merge_of_format_2(tmp_path, cache):
    shutil.copytree(FORMAT_2.with_name("merged"), cache)
    assert values(cache, "stars") == {"red.bmp": 9, "blue.bmp": 2, "green.bmp": 3}
    rated = write_source(tmp_path / "rated", {"red": 4, "blue": 5})
    other = write_source(tmp_path / "other", {"green": 6, "white": 7})
    assert lc.encode([rated, other], cache, progress=False).encoded == 1
    assert values(cache, "stars") == {"red.bmp": 9, "blue.bmp": 2, "green.bmp": 6, "white.bmp": 7}


def test_a_repair_restores_added_values_of_format_2_from_their_blocks(cache):
    before = lc.open(shutil.copytree(FORMAT_2, cache)).table()
    for file in cache.glob("fields/added/*.parquet"):
        file.unlink()
    assert mend(cache).losses == [] and lc.open(cache).table() == before


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(["a", "a", "b", "c", "c", "d"], [1, 1, 1, 1, 1, 0]), (["a", None, "b", "c", "c", "d"], [0] * 6)],
)
def test_a_value_of_format_2_is_its_pictures_unless_something_speaks_against_that(stored, expected):
    pictures, are_clips = np.array([0, 0, 1, 2, 2, 3]), np.array([0, 0, 0, 1, 1, 1]) > 0
    assert legacy.belong_to_pictures(pa.chunked_array([stored]), pictures, are_clips).tolist() == expected


def test_a_copy_without_values_returns_without_its_twins(source, cache):
    save(source / "twin.png", 0)
    encode(source, cache)
    add(cache, "label", {"0.png": "cat"})
    for name in ("twin.png", "0.png"):
        (source / name).unlink()
        encode(source, cache)
        add(cache, "score", {"1.png": len(name)})
    save(source / "twin.png", 0)
    encode(source, cache)
    assert values(cache, "label")["twin.png"] is None


@pytest.mark.parametrize(("stars", "expected"), [(3, 3), ("many", None)])
def test_a_new_source_shows_its_metadata_in_an_added_field_that_can_hold_it(source, cache, tmp_path, stars, expected):
    encode(source, cache)
    add(cache, "stars", {"0.png": 5})
    save(tmp_path / "other/rated.png", 9)
    (tmp_path / "other/rated.json").write_text(json.dumps({"stars": stars}))
    encode([source, tmp_path / "other"], cache)
    assert [values(cache, "stars")[path] for path in ("0.png", "rated.png")] == [5, expected]
