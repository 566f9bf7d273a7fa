import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cache.fields import sql
from latentcache.cli import app
from latentcache.signals import handling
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
    columns = "key, caption, note AS again, score * 2 AS twice, [path, note] AS texts, [score / 2] AS halves"
    assert "4 rows" in query(cache, f"SELECT {columns} FROM samples", "--out", out)
    lc.add_table(cache, out)
    for row in lc.open(cache).table().to_pylist():
        assert (row["again"], row["twice"]) == (NOTES[row["path"]], 2 * row["score"])
        assert (row["texts"], row["halves"]) == ([row["path"], row["note"]], [row["score"] / 2])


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


ENDLESS = "FROM samples, range(1000000000000)"


def start_query(cache, *words):
    command = [sys.executable, "-m", "latentcache", "query", cache, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_an_answer_is_printed_as_it_comes(cache, words):
    with start_query(cache, f"SELECT range AS n {ENDLESS}", *words) as process:
        try:
            assert "0" in "".join(process.stdout.readline() for _ in range(3))
        finally:
            process.kill()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_a_stopped_query_leaves_no_file(cache, tmp_path):
    (folder := tmp_path / "out").mkdir()
    with start_query(cache, f"SELECT path {ENDLESS}", "--out", folder / "answer.csv") as process:
        try:
            while not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
                assert process.poll() is None
                time.sleep(0.05)
            process.terminate()
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert not [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_stops_a_query_that_has_no_row_yet(cache):
    fields, timer = lc.open(cache).fields, threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    with handling([signal.SIGINT], signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        timer.start()
        list(sql.query(fields, f"SELECT sum(hash(range, path)) {ENDLESS}").batches)
    spent = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - spent < 0.1


def test_a_query_that_would_fill_the_memory_is_refused(cache):
    with pytest.raises(lc.LatentCacheError, match="needs too much memory"):
        query(cache, f"SELECT list(range) {ENDLESS}")


@pytest.mark.parametrize("count", [0, 1, 300_000])
def test_an_answer_of_any_length_is_whole(cache, tmp_path, count):
    assert f"{count:,} row" in query(cache, f"SELECT range, range FROM range({count})", "--out", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {key: [*range(count)] for key in ["range", "range_"]}
    rows = [{"range": number} for number in range(min(count, 3000))]
    assert query(cache, f"FROM range({len(rows)})", "--json") == json.dumps(rows, indent=2) + "\n"
    assert query(cache, f"FROM range({len(rows)})").split() == ["range", *map(str, range(len(rows)))]
