"""Where --references finds a target's references."""

import numpy as np
import pytest
from PIL import Image

import latentcache as lc
from latentcache.errors import MissingError, UsageError
from latentcache.export.kohya import export_kohya
from latentcache.report.data.cached import CachedDataset
from latentcache.report.data.planned import PlannedDataset
from latentcache.report.documents import write_preview, write_report
from latentcache.report.words import cost_of_references
from latentcache.storage.inputs import content
from tests.edits import encode, png
from tests.sources.datasets import encoded, lines, parquet, read, table, tar, write, zipped
from tests.support import run

A, B, X, Y, Z = (png(size, seed) for seed, size in enumerate([(64, 64), (64, 64), (48, 24), (16, 40), (32, 32)]))
TARGETS = {"a.png": A, "a.txt": "one", "b.png": B, "b.txt": "two"}
BESIDE = TARGETS | {"a-ref.png": X, "a_ref_2.png": Y, "a.ref3.png": Z, "b_ref.png": X}
FILES = {"a.png": A, "b.png": B, "x.png": X, "in/y.png": Y, "z.png": Z}
LISTS = [("a.png", "one", ["x.png", "in/y.png", "z.png"]), ("b.png", "two", ["x.png"])]
NAMED = [{"image": image, "prompt": text, "edit_image": paths} for image, text, paths in LISTS]
COLUMNS = [["image", "prompt", "first", "second", "third"], ["a.png", "one", *LISTS[0][2]], ["b.png", "two", "x.png"]]
EMBEDDED = [
    {"image": A, "text": "one", "source": {"bytes": X, "path": None}, "more": [Y, Z]},
    {"image": B, "text": "two", "source": {"bytes": X, "path": None}, "more": None},
]


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def found(folder, source, references):
    """Each item's references by its caption, or why it is skipped by its name."""
    places = [folder / place if (folder / place).is_dir() else place for place in references]
    return {
        name if item.problem else item.caption: item.problem or list(map(content, item.references))
        for name, item in read(folder / source, references=places).items()
    }


@pytest.mark.parametrize(
    ("files", "source", "references"),
    [
        (under("t", TARGETS) | under("c", {"a.png": X, "a_2.jpg": Y, "a_03.png": Z, "b_0000.png": X}), "t", ["c"]),
        (under("t", TARGETS) | {"1/a.png": X, "1/b.png": X, "2/a_0.png": Y, "2/a_1.png": Z}, "t", ["1", "2"]),
        (under("images", TARGETS) | under("c", {"a_0.png": X, "a_1.png": Y, "a_2.png": Z, "b.png": X}), "", ["c"]),
        ({"t.tar": tar(TARGETS)} | under("c", {"a_0.png": X, "a_1.png": Y, "a_2.png": Z, "b.png": X}), "t.tar", ["c"]),
        (BESIDE, "", ["ref"]),
        ({"t.tar": tar(BESIDE)}, "t.tar", ["ref"]),
        ({"t.zip": zipped(BESIDE)}, "t.zip", ["ref"]),
        (TARGETS | {"c/a.png": X, "c/b.png": X, "a-style.png": Y, "a-hat.png": Z}, "", ["c", "style", "hat"]),
        (FILES | {"metadata.jsonl": lines(NAMED)}, "", ["edit_image"]),
        (FILES | {"metadata.parquet": parquet(NAMED)}, "", ["edit_image"]),
        (FILES | {"edits.csv": table([NAMED[0], *LISTS])}, "edits.csv", ["Edit Image"]),
        (FILES | {"metadata.csv": table([COLUMNS[0], COLUMNS[1], [*COLUMNS[2], "", " "]])}, "", COLUMNS[0][2:]),
        ({"edits.parquet": parquet(EMBEDDED)}, "edits.parquet", ["source", "more"]),
    ],
)
def test_every_layout_gives_the_same_references(tmp_path, files, source, references):
    assert found(write(tmp_path, files), source, references) == {"one": [X, Y, Z], "two": [X]}


def test_a_numbered_name_belongs_to_the_target_that_has_it(tmp_path):
    targets = {"a.png": A, "a.txt": "one", "a_1.png": B, "a_1.txt": "two"}
    write(tmp_path, under("t", targets) | {"t.tar": tar(targets), "c/a.png": X, "c/a_1.png": Y, "c/a_1_0.png": Z})
    assert found(tmp_path, "t", ["c"]) == {"one": [X], "two": [Y, Z]}
    assert "a_1.png may be its reference or another image's" in found(tmp_path, "t.tar", ["c"])["a.png"]


@pytest.mark.parametrize("folder", ["references", "control_2"])
def test_a_folder_of_references_is_not_trained_on_unasked(tmp_path, folder):
    write(tmp_path, under("images", TARGETS) | under(folder, {"a_0.png": X, "a_1.png": Y, "b_0.png": X}))
    assert [name for name, item in read(tmp_path).items() if not item.problem] == ["images/a.png", "images/b.png"]


def test_a_gap_a_twin_or_a_missing_file_skips_its_target(tmp_path):
    files = under("t", TARGETS | {"c.png": A}) | {"1/a.webp": X, "1/a.jpg": X, "2/a.png": Y, "2/b.png": Y}
    problems = found(write(tmp_path, files), "t", ["1", "2"])
    assert "several files" in problems["a.png"] and "no reference in 1," in problems["b.png"]
    assert "no file of its name is in 1/" in problems["c.png"]
    cells = {"a": ["gone.png"], "b": [], "c": None, "d": ["../1/a.png"]}
    rows = [{"image": f"{name}.png", "text": name, "edit_image": cell} for name, cell in cells.items()]
    write(tmp_path / "rows", {f"{name}.png": A for name in cells} | {"metadata.jsonl": lines(rows)})
    problems = found(tmp_path, "rows", ["edit_image"])
    assert problems["b"] == [] and problems["a.png"] == "its reference gone.png is missing"
    assert "no reference under the name edit_image" in problems["c.png"] and "its reference ../1/a" in problems["d.png"]


def numbered(numbers, layout):
    """Return the files of a target whose references have these numbers, and its source and place."""
    shown = {number: png((16, 16), seed) for seed, number in enumerate(numbers)}
    name = {"folder": "c/a{}.png", "suffix": "t/a-c{}.png", "columns": "t/x{}.png"}[layout]
    files = {"t/a.png": A, "t/a.txt": "one"} | {name.format(number): data for number, data in shown.items()}
    if layout == "columns":
        files["t/metadata.jsonl"] = lines([{"image": "a.png"} | {f"c{number}": f"x{number}.png" for number in shown}])
    return files, list(shown.values())


@pytest.mark.parametrize("layout", ["folder", "suffix", "columns"])
def test_numbers_give_the_order_and_may_have_no_gap(tmp_path, layout):
    files, shown = numbered([f"_{number}" for number in range(1, 13)], layout)
    assert found(write(tmp_path / "whole", files), "t", ["c"])["one"] == shown
    for case, numbers in enumerate([["_0", "_2"], ["_2"], ["", "_3"]]):
        assert "have a gap" in found(write(tmp_path / str(case), numbered(numbers, layout)[0]), "t", ["c"])["a.png"]


def test_an_empty_numbered_cell_or_a_twin_beside_its_target_skips_it(tmp_path):
    rows = [["image", "text", "c_0", "c_1"], ["a.png", "one", "", "x.png"], ["b.png", "two", "x.png", ""]]
    problems = found(write(tmp_path / "rows", FILES | {"metadata.csv": table(rows)}), "", ["c"])
    assert "no reference in c_0," in problems["a.png"] and problems["two"] == [X]
    assert "several files" in found(write(tmp_path / "twin", BESIDE | {"b-ref.jpg": Y}), "", ["ref"])["b.png"]


@pytest.mark.parametrize("files", [{"a_2024.png": X, "b_2024.png": Y}, {"a.png": X, "b.png": Y, "a.caption": "a hat"}])
def test_a_folder_that_is_only_named_like_references_is_trained_on(tmp_path, files):
    write(tmp_path, under("images", TARGETS) | under("references", files))
    assert sum(not item.problem for item in read(tmp_path).values()) == 4


def test_a_held_out_target_is_not_shown_in_training(tmp_path):
    targets = under("train", TARGETS) | {"test/v.png": Z, "test/v.txt": "three"}
    shown = {"train/a_0.png": X, "train/a_1.png": Z, "train/b.png": X, "test/v.png": X}
    write(tmp_path, under("t", targets) | under("c", shown))
    encode(tmp_path / "t", tmp_path / "cache", references=tmp_path / "c")
    cache = lc.open(tmp_path / "cache")
    assert sorted(cache.table(["path"])["path"].to_pylist()) == ["test/v.png", "train/b.png"]
    assert [(skip.path, "held-out" in skip.reason) for skip in cache.skipped()] == [("train/a.png", True)]


def test_a_removal_names_the_samples_that_still_show_its_picture(tmp_path):
    write(tmp_path, under("t", TARGETS | {"c.png": Z}) | under("c", {"a.png": A, "b.png": X, "b_1.png": A, "c.png": Y}))
    encode(tmp_path / "t", cache := tmp_path / "cache", references=tmp_path / "c")
    rows = {row["path"]: row for row in lc.open(cache).table(["path", "key", "id"]).to_pylist()}
    assert lc.remove(cache, where="path = 'c.png'", dry_run=True).shown_by == []
    said = run("remove", cache, "--where", "path = 'a.png'").stdout
    assert "as a reference stay: 1." in said and rows["b.png"]["key"] in said
    assert lc.remove(cache, ids=[rows["a.png"]["id"]]).shown_by == [rows["b.png"]["key"]]


def test_a_wrong_option_stops_the_run(tmp_path):
    source = write(tmp_path / "t", BESIDE)
    with pytest.raises(MissingError, match="--references reff is no folder"):
        read(source, references=["ref", "reff"])
    for options, message in [
        ({"references": source}, "both the source and the folder"),
        ({"references": ["ref", tmp_path, "more"]}, "a folder between"),
        ({"references": [3]}, "needs some text"),
        ({"pairs": ["ref", "more"]}, "one pair"),
        ({"pairs": "ref", "model": "qwen-image-edit", "text_embeddings": True}, "Give --references, not --pairs"),
    ]:
        with pytest.raises(UsageError, match=message):
            encode(source, tmp_path / "cache", **options)
    assert "--pairs is given twice" in run("plan", source, "--pairs", "ref", "--pairs", "more").stderr


def test_a_cache_remembers_its_folders_and_follows_their_files(tmp_path):
    write(tmp_path, under("t", TARGETS) | {"c/a.png": X, "c/b.png": X})
    source, cache = tmp_path / "t", tmp_path / "cache"
    assert encode(source, cache, references=tmp_path / "c").buckets == {"64x64+48x24": 2}
    assert not encode(source, cache).published
    write(tmp_path, {"c/b_1.png": Y})
    summary = encode(source, cache)
    assert (summary.buckets, summary.encoded) == ({"64x64+48x24": 1, "64x64+48x24+16x40": 1}, 1)
    assert encode(source, cache, reference_resolution=32).buckets == {"64x64+40x16": 1, "64x64+40x16+16x40": 1}
    lc.publish(cache, tmp_path / "public", progress=False)
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in tmp_path.glob("public/snapshots/*"))
    summary = encode(source, cache, unset="references")
    assert (summary.buckets, summary.encoded) == ({"64x64": 2}, 0)


def test_a_moved_source_does_not_keep_its_old_references_unasked(tmp_path):
    files = under("t", TARGETS) | {"c/a.png": X, "c/b.png": X}
    old, new = write(tmp_path / "old", files), write(tmp_path / "new", files)
    encode(old / "t", tmp_path / "cache", references=old / "c")
    with pytest.raises(UsageError, match="Give the right folder as --references"):
        encode(new / "t", tmp_path / "cache")


def test_appended_archives_differ_in_their_references(tmp_path):
    write(tmp_path, {"0.tar": tar({"a.png": A, "a.txt": "one", "a.ref.png": X}), "1.tar": tar(BESIDE)})
    encode(tmp_path / "0.tar", tmp_path / "cache", references="ref")
    encode(tmp_path / "1.tar", tmp_path / "cache", append=True)
    assert lc.open(tmp_path / "cache").buckets == {"64x64+48x24": 2, "64x64+48x24+16x40+32x32": 1}
    lc.remove(tmp_path / "cache", where="caption = 'two'")
    assert sorted(len(batch["references"]) for batch in lc.LatentStream(tmp_path / "cache", 2)) == [1, 3]


def test_plan_and_preview_show_references(tmp_path):
    red = encoded(Image.new("RGB", (16, 40), "red"))
    write(tmp_path, under("t", TARGETS) | {"c/a.png": X, "c/b.png": red})
    dataset = PlannedDataset([tmp_path / "t"], 2, "builtin", resolution=64, references=tmp_path / "c")
    cost = cost_of_references(dataset.usage)
    assert cost == "their sizes take the buckets from 1 to 2, and the padding from 0.00% to 50.00%"
    encode(tmp_path / "t", tmp_path / "cache", references=tmp_path / "c")
    cached = CachedDataset(lc.open(tmp_path / "cache"), 2, 10)
    for each in (dataset, cached):
        assert {use.name for use in each.usage.buckets} == {"64x64+48x24", "64x64+16x40"}
        write_preview(each, tmp_path / "sheet.png")
        distances = abs(np.asarray(Image.open(tmp_path / "sheet.png"), int) - (255, 0, 0)).max(axis=2)
        assert (distances < 30).sum() > 0.8 * 96 * 240
        write_report(each, tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert page.count('alt="Reference 1"') == 2 and "1: 16×40" in page
    with pytest.raises(lc.LatentCacheError, match="holds references"):
        export_kohya(cached.cache, tmp_path / "out")
