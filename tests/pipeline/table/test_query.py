import csv
import json
import shutil

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from tests.caches import encode
from tests.support import make_folder, run

NOTES = {"000.png": "=HYPERLINK(1)", "001.png": "'+2", "002.png": 'a, "b"\nc\x1b[2J', "003.png": None}


@pytest.fixture
def cache(tmp_path):
    encode(make_folder(tmp_path / "photos", 4), cache := tmp_path / "cache")
    lc.add_table(cache, pa.table({"path": list(NOTES), "note": list(NOTES.values()), "score": [-1, 2, 3, 4]}))
    return cache


def query(*words):
    result = CliRunner().invoke(app, ["query", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_a_query_reads_no_latent(cache):
    shutil.rmtree(cache / "shards")
    answer = query(
        cache, "SELECT width > height AS wide, sum(score) AS total FROM samples GROUP BY 1 ORDER BY 1", "--json"
    )
    assert json.loads(answer) == [{"wide": False, "total": 5}, {"wide": True, "total": 3}]
    assert len(lc.open(cache).table()) == 4


def test_an_answer_is_printed_as_text_and_any_snapshot_can_be_asked(cache):
    lines = query(cache, "SELECT path, note FROM samples ORDER BY path").splitlines()
    assert len(lines) == 5 and lines[3].startswith("002.png") and "\x1b" not in lines[3]
    assert "score" not in json.loads(query(cache, "FROM samples", "--snapshot", 1, "--json"))[0]


@pytest.mark.parametrize("extension", ["parquet", "csv", "tsv", "jsonl"])
def test_a_saved_answer_can_be_added_again(cache, tmp_path, extension):
    out = tmp_path / f"answer.{extension}"
    assert "4 rows" in query(cache, "SELECT key, caption, note AS again, score * 2 AS twice FROM samples", "--out", out)
    lc.add_table(cache, out)
    for row in lc.open(cache).table().to_pylist():
        assert (row["again"], row["twice"]) == (NOTES[row["path"]], 2 * row["score"])


def test_text_in_a_csv_is_never_a_formula(cache, tmp_path):
    query(cache, "SELECT note, score FROM samples ORDER BY path LIMIT 1", "--out", tmp_path / "out.csv")
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1] == ["'=HYPERLINK(1)", "-1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["SELECT scor FROM samples"], "Did you mean 'score'?"),
        (["DELETE FROM samples"], "must be one SELECT"),
        (["FROM samples", "--out", "answer.xlsx"], "--out takes a name that ends in"),
    ],
)
def test_a_wrong_query_is_one_line(cache, words, message):
    result = run("query", cache, *words)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1
