import json
import shutil
import subprocess
import sys

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner
from xxhash import xxh3_128_hexdigest

import latentcache as lc
from latentcache.cli import app
from latentcache.storage import open_storage
from tests.caches import encode, faults, files, gc, two_writers_at_once
from tests.minio import minio  # noqa: F401
from tests.support import KILL, KILLED, make_folder, picture, run

PATHS = ["000.png", "001.png", "002.png", "sub/003.png"]
SCORES = dict(zip(PATHS, [1.5, 2.0, -3.25, 4.0], strict=True))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    make_folder(folder / "photos", 3)
    make_folder(folder / "photos/sub", 1, first=3)
    encode(folder / "photos", folder / "cache")
    return folder


@pytest.fixture
def cache(made, tmp_path):
    return shutil.copytree(made / "cache", tmp_path / "cache")


def values(cache, field="score"):
    table = lc.open(cache).table(["path", field])
    return dict(zip(*table.to_pydict().values(), strict=True))


def scores(names=PATHS, column="path"):
    return {column: list(names), "score": list(SCORES.values())}


@pytest.mark.parametrize("form", ["arrow", "pandas", "pandas index", "parquet", "csv", "tsv", "jsonl", "json"])
def test_every_form_of_table_gives_the_same_fields(cache, tmp_path, form):
    frame = pd.DataFrame(
        scores() | {"label": [3, 1, 4, 1], "safe": [True, False] * 2, "note": ['a, "b"\nc', "猫", "x", "y"]}
    )
    frame, table = frame[::-1], tmp_path / f"table.{form}"
    writers = {
        "parquet": lambda: frame.to_parquet(table),
        "csv": lambda: frame.to_csv(table),
        "tsv": lambda: frame.to_csv(table, sep="\t", index=False),
        "jsonl": lambda: frame.to_json(table, orient="records", lines=True),
        "json": lambda: frame.to_json(table, orient="records"),
    }
    in_memory = {"arrow": pa.table(frame), "pandas": frame, "pandas index": frame.set_index("path")}
    shards = files(cache / "shards")
    summary = lc.add_table(cache, in_memory[form] if form in in_memory else (writers[form](), table)[1])
    assert summary.fields == {"score": "double", "label": "int64", "safe": "bool", "note": "string"}
    assert (summary.published, summary.snapshot, summary.matched_samples, summary.warnings) == (True, 2, 4, [])
    for name in summary.fields:
        assert values(cache, name) == dict(zip(frame["path"], frame[name], strict=True))
    assert files(cache / "shards") == shards and faults(cache) == []


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffpath,score\r\n000.png,1.5\r\n001.png,2\r\n002.png,-3.25\r\nsub/003.png,4\r\n\r\n",
        "Scores of May\n\nFile Name;score\n000.png;1.5\n001.png;2\n;\n002.png;-3.25\nsub\\003.png;4",
        "path,score,note\n000.png,1.5,a\0b\x01\n001.png,2,\n002.png,-3.25,\nsub/003.png,4,\n",
        'path , score\n"000.png" , 1.5\n001.png , 2.0\n002.png , -3.25\nsub/003.png , 4e+0\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_csv_as_people_save_it(cache, tmp_path, text, encoding):
    (tmp_path / "scores.csv").write_bytes(text.encode(encoding))
    lc.add_table(cache, tmp_path / "scores.csv")
    assert values(cache) == SCORES


@pytest.mark.parametrize("odd", ["1,5", "−2", "(3)", "４", "#DIV/0!", "007", "1 234,5"])
def test_numbers_that_are_ambiguous_stay_text_with_a_warning(cache, tmp_path, odd):
    (tmp_path / "scores.csv").write_text(f"path;score\n000.png;{odd}\n001.png;1.200\n", encoding="utf-8")
    summary = lc.add_table(cache, tmp_path / "scores.csv")
    assert values(cache)["001.png"] == "1.200" and f"because of {odd!r}" in summary.warnings[-1]


@pytest.mark.parametrize(
    ("spell", "is_guess"),
    [
        (lambda path: f"./{path}", False),
        (lambda path: f"photos/{path}", False),
        (lambda path: "photos\\" + path.replace("/", "\\"), False),
        (lambda path: path.removesuffix(".png"), True),
        (str.upper, True),
    ],
)
def test_paths_are_found_however_they_are_spelled(cache, spell, is_guess):
    summary = lc.add_table(cache, pa.table(scores(map(spell, PATHS))))
    assert values(cache) == SCORES
    assert any("were compared" in warning for warning in summary.warnings) == is_guess


@pytest.mark.parametrize("table", [{"path": ["003.png"]}, {"path": ["003"]}, {"key": ["003"]}])
def test_a_bare_name_is_looked_for_in_every_folder_with_a_warning(cache, table):
    assert "were compared" in lc.add_table(cache, pa.table(table | {"score": [7]})).warnings[-1]
    assert values(cache) == dict.fromkeys(PATHS) | {"sub/003.png": 7}


def test_joins_by_key_by_id_and_by_a_named_column(made, cache):
    ids = [xxh3_128_hexdigest((made / "photos" / path).read_bytes()) for path in PATHS]
    keys = [values(cache, "key")[path] for path in PATHS]
    for table, on in [(scores(ids, "id"), None), (scores(keys, "key"), "key"), (scores(PATHS, "what"), "path=what")]:
        lc.add_table(cache, pa.table(table), on=on)
        assert values(cache) == SCORES
        lc.drop(cache, "score")


def test_rows_and_samples_that_found_nothing_are_reported(cache, caplog):
    summary = lc.add_table(cache, pa.table({"path": ["000.png", "gone.png", None], "score": [float("nan"), 2, 3]}))
    assert (summary.rows, summary.unmatched_rows, summary.unmatched_row_examples) == (3, 2, ["gone.png", None])
    assert (summary.unmatched_samples, sorted(summary.unmatched_sample_examples)) == (3, PATHS[1:])
    assert "2 rows matched no sample: 'gone.png'" in caplog.text and "3 samples got no value" in caplog.text
    assert values(cache) == dict.fromkeys(PATHS)


def test_replace_erases_a_field_and_leaves_the_others(cache):
    lc.add_table(cache, pa.table(scores() | {"other": list("abcd")}))
    assert not lc.add_table(cache, pa.table(scores())).published
    points = pa.table({"path": ["001.png"], "points": [["a", "b"]]})
    with pytest.raises(lc.LatentCacheError, match=r"list<string> in The table and double in the cache.*--replace"):
        lc.add_table(cache, points, columns="score=points")
    summary = lc.add_table(cache, points, columns="score=points", replace=True)
    assert (summary.replaced, summary.fields) == (["score"], {"score": "list<string>"})
    assert values(cache) == dict.fromkeys(PATHS) | {"001.png": ["a", "b"]}
    assert values(cache, "other") == dict(zip(PATHS, "abcd", strict=True))
    assert lc.open(cache, 2).table(["score"])["score"].null_count == 0


@pytest.mark.parametrize(
    ("first", "text", "expected"),
    [
        ([1, 2, 3, 4], "001.png,2.5\n002.png,\n", [1, 2.5, None, 4]),
        ([1.5, 2, 3, 4], "001.png,n/a\n", [1.5, None, 3, 4]),
        (["a", "b", None, "d"], "001.png,1.50\n", ["a", "1.50", None, "d"]),
        ([["a"], ["b"], [], None], "001.png,\"['c', 'd']\"\n", [["a"], ["c", "d"], [], None]),
        ([None, "6,5", None, None], "001.png,6.5\n", [None, 6.5, None, None]),
    ],
)
def test_samples_without_a_row_keep_their_values(cache, tmp_path, first, text, expected):
    lc.add_table(cache, pa.table({"path": PATHS, "score": first}))
    (tmp_path / "more.csv").write_text(f"path,score\n{text}")
    summary = lc.add_table(cache, tmp_path / "more.csv")
    assert values(cache) == dict(zip(PATHS, expected, strict=True))
    assert summary.kept_samples == sum(
        value is not None for path, value in zip(PATHS, first, strict=True) if path not in text
    )
    assert not lc.add_table(cache, tmp_path / "more.csv").published and faults(cache) == []


def test_the_command_takes_several_files_and_says_what_it_kept(cache, tmp_path):
    lc.add_table(cache, pa.table(scores()))
    for name in "01":
        (tmp_path / f"{name}.csv").write_text(f'path,score\n00{name}.png,"9,5"\n')
    words = ["add-table", str(cache), str(tmp_path / "0.csv"), str(tmp_path / "1.csv")]
    with pytest.raises(lc.LatentCacheError, match=r"double in the cache.*'9,5'.*--decimal-mark"):
        CliRunner().invoke(app, words, catch_exceptions=False)
    said = CliRunner().invoke(app, [*words, "--decimal-mark", "comma"]).stdout
    assert "Kept the values of 2 samples" in said and "got no value" not in said
    assert values(cache) == SCORES | {"000.png": 9.5, "001.png": 9.5}
    assert "2 samples got no value" in CliRunner().invoke(app, [*words, "--decimal-mark=comma", "--replace"]).stdout
    assert values(cache) == dict.fromkeys(PATHS) | {"000.png": 9.5, "001.png": 9.5}


@pytest.mark.parametrize("given", [".", "scores", "scores/*", "scores/{a,b}", ["scores/*/part-*", "scores/b"]])
def test_folders_and_patterns_are_one_table(cache, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    for folder in "ab":
        (tmp_path / "scores" / folder).mkdir(parents=True)
    pq.write_table(pa.table({"path": PATHS[1:2], "score": [2]}), "scores/a/part-0.parquet")
    (tmp_path / "scores/a/part-1.csv").write_text("path,score\n000.png,1.5\n002.png,-3.25\n")
    (tmp_path / "scores/a/part-2.csv").write_text("path,score\n")
    (tmp_path / "scores/a/_SUCCESS").write_text("")
    (tmp_path / "scores/b/part-3.jsonl").write_text('{"path": "sub/003.png", "score": 4}\n')
    (tmp_path / "scores/b/notes.tsv").write_text("path\tnote\n000.png\tblurred\n")
    (tmp_path / "scores/b/run.json").write_text('{"seconds": 3}')
    summary = lc.add_table(cache, given)
    assert values(cache) == SCORES and values(cache, "note") == dict.fromkeys(PATHS) | {"000.png": "blurred"}
    assert summary.rows == 5 and ["run.json" in warning for warning in summary.warnings] == [True]


def test_a_folder_in_an_object_store(cache, minio):  # noqa: F811
    storage = open_storage(bucket := minio.bucket())
    for number, (path, score) in enumerate(SCORES.items()):
        storage.write(f"scores/{number}.csv", f"path,score\n{path},{score}\n".encode())
    for place in ("scores", "scores/*.csv"):
        assert lc.add_table(cache, f"{bucket}/{place}").matched_samples == 4 and values(cache) == SCORES


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"path": "000.png", "score": 2}', "two rows for '000.png'"),
        ('{"path": "001.png", "score": "high"}', "int64 in .*a.jsonl and string in .*b.jsonl"),
        ('{"name": "001.png", "score": 2}', "no column path, key or id in every file"),
        ("{", "b.jsonl cannot be read"),
    ],
)
def test_files_that_do_not_make_one_table_are_refused(cache, tmp_path, second, message):
    (tmp_path / "a.jsonl").write_text('{"path": "000.png", "score": 1}')
    (tmp_path / "b.jsonl").write_text(second)
    with pytest.raises(lc.LatentCacheError, match=message):
        lc.add_table(cache, tmp_path / "*.jsonl")


def test_a_full_path_must_lead_through_the_source(made, cache, tmp_path):
    def table(*folders):
        return pa.table({"path": [f"{f}/{path}" for f in folders for path in PATHS], "score": range(4 * len(folders))})

    for root in ("/mnt/photos/2024", "D:/data", "other"):
        with pytest.raises(lc.LatentCacheError, match=f"not where this cache's source.* --root {root}.$"):
            lc.add_table(cache, table(f"{root}/photos"))
    for folder, root in [("D:\\data\\photos", "D:\\data\\"), ("/mnt/renamed", "/mnt/renamed")]:
        assert lc.add_table(cache, table(folder), root=root).matched_samples == 4
    for own in (made / "photos", f"{made.name}/photos", "../photos"):
        assert lc.add_table(cache, table(tmp_path / "photos", own), replace=True).unmatched_rows == 4
        assert values(cache) == dict(zip(PATHS, range(4, 8), strict=True))


@pytest.mark.parametrize(
    "names",
    [
        {"photo": PATHS},
        {"target_file_name": PATHS},
        {"source": [f"edges/{path}" for path in PATHS], "target": PATHS},
        {"file_names": [[path] for path in PATHS]},
        {"image": [{"bytes": b"pixels", "path": path} for path in PATHS]},
        {"image": [b"pixels"] * 4, "file": PATHS},
    ],
)
def test_the_column_of_paths_is_found_as_encode_finds_it(cache, tmp_path, names):
    pq.write_table(pa.table(names | {"score": list(SCORES.values())}), tmp_path / "table.parquet")
    lc.add_table(cache, tmp_path / "table.parquet", columns="score")
    assert values(cache) == SCORES


def test_an_object_of_names_and_numbers_is_a_field_named_by_its_files(cache, tmp_path):
    (tmp_path / "merit-0.json").write_text('{"000.png": 5.5, "001.png": "n/a"}')
    (tmp_path / "merit-1.json").write_text('{"002.png": 3}')
    assert lc.add_table(cache, tmp_path / "merit-*").fields == {"merit": "double"}
    assert values(cache, "merit") == dict.fromkeys(PATHS) | {"000.png": 5.5, "002.png": 3}


def test_an_image_at_two_resolutions_takes_its_row_twice(made, tmp_path):
    encode(made / "photos", tmp_path / "two", resolution=[32, 64])
    assert lc.add_table(tmp_path / "two", pa.table(scores())).matched_samples == 8
    assert all(SCORES[row["path"]] == row["score"] for row in lc.open(tmp_path / "two").table().to_pylist())


def test_a_name_that_two_datasets_share_is_refused_until_the_source_is_given(tmp_path):
    for seed, name in enumerate(["cats", "dogs"]):
        (tmp_path / name).mkdir()
        picture(64, 64, seed).save(tmp_path / name / "000000001.png")
    encode([tmp_path / "cats", tmp_path / "dogs"], cache := tmp_path / "cache")
    with pytest.raises(lc.LatentCacheError, match=r"ambiguous: '000000001.png' names both .* 'cats'.*`source`"):
        lc.add_table(cache, pa.table({"path": ["000000001.png"], "score": [1]}))
    lc.add_table(cache, pa.table({"path": ["000000001.png"] * 2, "source": ["dogs", "cats"], "score": [1, 2]}))
    found = lc.open(cache).table(["source", "score"]).to_pylist()
    assert {row["source"]: row["score"] for row in found} == {"dogs": 1, "cats": 2}


def test_rows_that_repeat_must_agree(cache):
    lc.add_table(cache, pa.table({"path": ["000.png", "./000.png", "000.png"], "score": [1, 1, 1]}))
    for twin in ("000.png", "./000.png"):
        with pytest.raises(lc.LatentCacheError, match=r"two rows for '.*000.png'.*with score . and ."):
            lc.add_table(cache, pa.table({"path": ["000.png", twin], "score": [1, 2]}))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"name": list("abcd"), "score": [1] * 4}, {}, "no column path, key or id.*--on path=COLUMN"),
        (scores(), {"on": "key"}, "no column 'key'"),
        (scores(), {"on": "name"}, "--on takes a field.*no field 'name'"),
        (scores(), {"columns": "scor"}, "no column 'scor'"),
        (scores(), {"columns": "width=score"}, "Every cache has a column 'width'"),
        (scores("abcd"), {}, "matches no sample.*'a'.*are like '"),
        ({"path": PATHS}, {}, "no column to add"),
        ({"path": PATHS, "caption": list("abcd")}, {}, "--columns recaption=caption"),
        (scores() | {"Score": [1] * 4}, {}, "differ only in case"),
        ({"path": PATHS, "score": [1, "a", 2, 3]}, {}, "one type in each column"),
        ("missing.csv", {}, "missing.csv does not exist"),
        ("scores.xlsx", {}, "is not a .parquet"),
        (b"path,score\n000.png,1,2\n", {}, "at line 2, the row has more fields"),
        (b"name,score\na,1\n", {}, "--on path=COLUMN"),
        (b"path,score\n", {}, "no rows"),
    ],
)
def test_a_wrong_table_is_one_line_and_changes_nothing(cache, tmp_path, table, options, message):
    if isinstance(table, bytes):
        (tmp_path / "table.csv").write_bytes(table)
        table = tmp_path / "table.csv"
    before = files(cache)
    with pytest.raises(lc.LatentCacheError, match=message) as raised:
        lc.add_table(cache, table, **options)
    assert "\n" not in str(raised.value) and files(cache) == before


def test_other_tools_read_the_parquet_files(cache):
    lc.add_table(cache, pa.table(scores()))
    base, added = lc.open(cache).parquet_urls(), lc.open(cache).parquet_urls("score")
    joined = "SELECT path, score FROM read_parquet(?) JOIN read_parquet(?) USING (key)"
    assert dict(duckdb.execute(joined, [base, added]).fetchall()) == SCORES
    frame = pd.read_parquet(base).merge(pd.read_parquet(added))
    assert dict(zip(frame["path"], frame["score"], strict=True)) == SCORES


def test_a_killed_run_publishes_nothing_and_gc_takes_what_it_left(cache, tmp_path):
    pq.write_table(pa.table(scores()), table := tmp_path / "scores.parquet")
    program = f"""
import os
import latentcache as lc
from latentcache.cache import writing
writing.publish = lambda *_: os.kill(os.getpid(), {KILL})
lc.add_table({str(cache)!r}, {str(table)!r})
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=300).returncode == KILLED
    assert lc.open(cache).snapshot.number == 1 and faults(cache) == []
    assert json.loads(run("add-table", cache, table, "--json").stdout)["published"]
    gc(cache)
    assert values(cache) == SCORES and len(list(cache.glob("fields/added/*.parquet"))) == 1


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_two_writers_add_their_fields_at_once(made, tmp_path, request, store):
    cache = str(tmp_path / "new") if store == "disk" else request.getfixturevalue("minio").bucket()
    encode(made / "photos", cache)
    tables = {name: pa.table(scores()).rename_columns(["path", name]) for name in "ab"}
    with two_writers_at_once() as pool:
        runs = {name: pool.submit(lc.add_table, cache, table) for name, table in tables.items()}
    assert sorted(each.result().snapshot for each in runs.values()) == [2, 3]
    assert values(cache, "a") == values(cache, "b") == SCORES and faults(cache) == []


def test_a_plain_encode_and_stream_never_import_duckdb(made, cache):
    lc.add_table(cache, pa.table(scores()))
    program = f"""
import sys
import latentcache as lc
assert lc.encode({str(made / "photos")!r}, {str(cache)!r}, flip=True).published
assert len(list(lc.LatentStream({str(cache)!r}, metadata=["score"]))) == 4
assert "duckdb" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], timeout=300, check=True)
