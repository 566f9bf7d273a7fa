"""`encode --where`, and taking the means of a `--logvar` cache."""

import json
import random
import shutil

import pytest

import latentcache as lc
from latentcache.pipeline import scan
from latentcache.report.data.planned import PlannedDataset
from tests.caches import SMALL_FLAGS, assert_fresh, by_path, encode, settle
from tests.sources.datasets import encoded, lines, parquet, table, tar, write
from tests.support import make_folder, picture, run

SCORES = [7, 2.5, 6, None, 5.5, 1]
KEPT = ["0.png", "2.png", "4.png"]


def dataset(layout):
    """The images that score low are not images at all."""
    pictures = {f"{n}.png": encoded(picture(64, 64, n)) if f"{n}.png" in KEPT else b"junk" for n in range(6)}
    rows = [{"score": score, "url": "u"} for score in SCORES]
    listed = [{"file_name": name, **row} for name, row in zip(pictures, rows, strict=True)]
    sidecars = {f"{n}.json": json.dumps(row) for n, row in enumerate(rows)}
    embedded = [
        {"image": {"bytes": pictures[row["file_name"]], "path": row.pop("file_name")}, **row}
        for row in map(dict, listed)
    ]
    return {
        "sidecars": pictures | sidecars,
        "jsonl": {name: pictures[name] for name in KEPT} | {"metadata.jsonl": lines(listed)},
        "csv": pictures | {"metadata.csv": table([list(listed[0]), *(row.values() for row in listed)])},
        "tar": {"a.tar": tar(dict(sorted((pictures | sidecars).items())))},
        "parquet": {"a.parquet": parquet(embedded)},
    }[layout]


def names(cache):
    return sorted(path.rpartition("/")[2] for path in by_path(cache))


@pytest.fixture
def scored(tmp_path):
    source = make_folder(tmp_path / "photos", 6)
    write(source, {f"{n:03}.json": json.dumps({"score": n}) for n in range(6)})
    return source


@pytest.mark.parametrize("layout", ["sidecars", "jsonl", "csv", "tar", "parquet"])
def test_rows_are_left_out_and_are_no_skips(tmp_path, layout, through_vae):
    write(tmp_path / "set", dataset(layout))
    summary = encode(tmp_path / "set", tmp_path / "cache", where="score > 5", strict=True)
    assert (summary.samples, summary.left_out, summary.skipped, through_vae()) == (3, 3, [], 3)
    assert names(tmp_path / "cache") == KEPT and not list(lc.open(tmp_path / "cache").skipped())
    plan = PlannedDataset([tmp_path / "set"], 1, "builtin", where="score > 5")
    assert (plan.usage.count, plan.left_out, plan.skip_count) == (3, 3, 0)


def test_only_the_images_that_pass_are_read_and_only_once(tmp_path, scored, monkeypatch, through_vae):
    read, measure = [], scan.measure
    monkeypatch.setattr(scan, "measure", lambda item, job: read.append(item.name) or measure(item, job))
    settle()
    encode(scored, tmp_path / "cache", where="score >= 4")
    assert sorted(read) == ["004.png", "005.png"]
    encode(scored, tmp_path / "cache", where="score >= 3")
    assert read[2:] == ["003.png"]
    assert encode(scored, tmp_path / "cache", where="score >= 4").removed == 1
    encode(scored, tmp_path / "cache", where="score >= 3")
    assert len(read) == through_vae() == 3
    assert_fresh(scored, tmp_path / "cache", where="score >= 3")


def test_a_remembered_expression_is_never_run(tmp_path, scored, monkeypatch):
    cache = tmp_path / "cache"
    encode(scored, cache, where="score % 2 = 0")
    with monkeypatch.context() as patch:
        patch.delattr("latentcache.cache.fields.sql.Condition")
        assert not encode(scored, cache).published
        assert encode(scored, cache, flip=True).samples == 3
        write(scored, {"001.json": '{"score": 8}'})
        for destination, options in ((cache, {}), (tmp_path / "new", {"reuse": cache, "model": None})):
            with pytest.raises(lc.LatentCacheError, match=r"'score % 2 = 0'.*give --where again.*--unset where"):
                encode(scored, destination, **options)
    assert encode(scored, cache, where="score % 2 = 0").samples == 4
    shutil.rmtree(cache / "memo")
    with pytest.raises(lc.LatentCacheError, match="give --where again"):
        encode(scored, cache)
    assert encode(scored, cache, unset="where").samples == 6


@pytest.mark.parametrize(
    ("where", "says"),
    [
        ("scor > 1", "scor.*score"),
        ("score >", "--where"),
        ("score > 99", "leaves out all 6"),
        (" ", "needs an"),
        (5, "needs an"),
    ],
)
def test_a_wrong_expression_is_one_line(tmp_path, scored, where, says):
    with pytest.raises(lc.LatentCacheError, match=says) as raised:
        encode(scored, tmp_path / "cache", where=where)
    assert "\n" not in str(raised.value)


def test_its_verdicts_outlast_an_upgrade(tmp_path, scored, monkeypatch):
    samples = encode(scored, tmp_path / "cache", where="path < '3'").samples
    monkeypatch.setattr("latentcache.pipeline.scan_cache.code_id", lambda: b"a later release")
    assert encode(scored, tmp_path / "cache").samples == samples


def test_a_filter_hides_no_fault_of_what_it_keeps_or_cannot_judge(tmp_path, scored):
    write(scored, {"005.png": b"junk", "cut.tar": b"x" * 600})
    summary = encode(scored, tmp_path / "cache", where="score IS NOT NULL AND score > 3")
    assert [skip.path for skip in summary.skipped] == ["005.png", "cut.tar"] and summary.left_out == 4
    assert not encode(scored, tmp_path / "cache").published


def test_it_sees_the_path_the_caption_and_the_label(tmp_path):
    for number, name in enumerate(["ant", "bee", "cat"]):
        make_folder(tmp_path / "set" / name, 3, first=3 * number)
    where = "label > 0 AND path NOT LIKE '%3.png' AND caption <> 'picture 8'"
    encode(tmp_path / "set", tmp_path / "cache", labels="folders", where=where)
    found = {path: sample["metadata"]["label"] for path, sample in by_path(tmp_path / "cache").items()}
    assert found == {"bee/004.png": 1, "bee/005.png": 1, "cat/006.png": 2, "cat/007.png": 2}


@pytest.mark.parametrize("seed", range(3))
def test_a_field_may_be_missing_from_whole_stretches(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("latentcache.pipeline.catalogue._BATCH_ROWS", 2)
    draw, source = random.Random(seed), make_folder(tmp_path / "photos", 12)
    rows = [draw.choice([{}, {}, {"a": None}, {"a": draw.randrange(9)}, {"a": 9 * draw.random()}]) for _ in range(11)]
    rows.append({"a": 8})
    write(source, {f"{n:03}.json": json.dumps(row) for n, row in enumerate(rows)})
    encode(source, tmp_path / "cache", where="A > 3")
    assert names(tmp_path / "cache") == [f"{n:03}.png" for n, row in enumerate(rows) if (row.get("a") or 0) > 3]


def test_the_commands_count_what_is_left_out(tmp_path, scored):
    flags = *SMALL_FLAGS, "--where", "score < 2"
    assert "Left out:    4 by --where" in run("plan", scored, *flags).stdout
    done = run("encode", scored, tmp_path / "cache", *flags, "--executor", "processes")
    assert "Left out by --where: 4 inputs" in done.stdout, done.stderr


def test_a_logvar_cache_gives_its_means_to_a_plain_one(tmp_path, through_vae, caplog):
    source, options = make_folder(tmp_path / "photos"), {"flip": True, "masks": "alpha"}
    options["pairs"] = make_folder(tmp_path / "pairs", first=0)
    encode(source, tmp_path / "wide", logvar=True, crops=2, **options)
    through_vae()
    assert encode(source, tmp_path / "plain", reuse=tmp_path / "wide", **options).encoded == 0
    assert encode(source, tmp_path / "wide", logvar=False).encoded == through_vae() == 0
    assert "cannot be reused" not in caplog.text
    assert_fresh(source, tmp_path / "plain", **options)
    assert_fresh(source, tmp_path / "wide", crops=2, **options)
