import json
import os
import subprocess
import sys

import pytest

import latentcache as lc
from tests.caches import SMALL_FLAGS, encode, files, flip_bit
from tests.support import ROOT, make_folder, not_on_windows, run


@pytest.fixture
def source(tmp_path):
    return make_folder(tmp_path / "photos")


@not_on_windows("forbids control characters in names")
def test_a_caches_life(source, tmp_path):
    cache = tmp_path / "cache"
    (source / "bad\x1b[2J.png").touch()
    first = run("encode", source, cache, *SMALL_FLAGS, "--json", "--tag", "first")
    result = json.loads(first.stdout)
    assert (result["samples"], result["encoded"], result["reused"]) == (6, 6, 0)
    assert result["buckets"] == {"48x80": 2, "64x64": 2, "80x48": 2}
    assert [skip["path"] for skip in result["skipped"]] == ["bad\x1b[2J.png"]
    assert "6 to encode" in first.stderr and "no pretrained denoiser" in first.stderr
    assert "Nothing to do" in run("encode", source, cache).stdout

    (source / "000.txt").write_text("edited")
    assert "disk space" in run("encode", source, cache, "--dry-run").stdout
    update = run("encode", source, cache).stdout
    assert "0 encoded, 6 reused" in update and "\x1b" not in update
    assert run("info", cache, "--skipped").stdout.startswith("bad\\x1b[2J.png\t")
    assert "6 in 3 shards" in run("info", cache).stdout
    facts = json.loads(run("info", cache, "--json").stdout)
    assert [(entry["number"], entry["tags"]) for entry in facts["snapshots"]] == [(1, ["first"]), (2, [])]

    assert "3 shards sent" in run("copy", cache, tmp_path / "copy").stdout
    assert run("verify", cache).returncode == 0
    flip_bit(tar := cache / lc.open(cache).shard(0).tar, 900)
    failed = run("verify", cache)
    assert failed.returncode == 1 and tar.name in failed.stdout
    assert run("verify", cache, "--repair").returncode == run("verify", cache).returncode == 0
    before = files(cache)
    assert "Would remove 1 snapshot" in run("gc", cache, "--grace", 0, "--dry-run").stdout
    assert files(cache) == before
    assert "Snapshot 1 stays: it is tagged" in run("gc", cache, "--grace", 0).stdout
    assert len(files(cache)) < len(before)


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["encode", "photos", "cache"], 2, "--model"),
        (["encode", "photos", "cache", "--model", "builtin", "--resolution", "big"], 2, "--resolution"),
        (["encode", "absent", "cache", "--model", "builtin"], 1, "absent"),
        (["info", "photos"], 1, "not a cache"),
        (["verify", "absent"], 1, "not a cache"),
        (["gc", "photos"], 1, "not a cache"),
    ],
)
def test_a_failure_is_one_line(source, tmp_path, arguments, status, says):
    result = run(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert says in result.stderr


@pytest.mark.parametrize("arguments", ["--help", "encode --help", "plan photos", "info cache", "encode photos cache"])
def test_light_commands_import_no_torch(source, tmp_path, arguments):
    encode(source, tmp_path / "cache")
    call = [sys.executable, "-X", "importtime", "-m", "latentcache", *arguments.split()]
    result = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "diffusers", "transformers"}


def test_no_command_fails_on_a_name_that_the_terminal_cannot_show(tmp_path):
    source = make_folder(tmp_path / "写真", 3)
    (source / "猫.png").touch()
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    for arguments, status in [
        (["plan", "写真", "--model", "builtin"], 0),
        (["encode", "写真", "倉", *SMALL_FLAGS], 0),
        (["info", "倉", "--skipped"], 0),
        (["copy", "倉", "写し"], 0),
        (["verify", "無"], 1),
        (["gc", "倉", "--残す"], 2),
    ]:
        result = run(*arguments, cwd=tmp_path, env=environment, encoding="cp1252")
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        assert "\\u" in (result.stderr if status else result.stdout), arguments


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_any_command_takes_a_signal_for_ctrl_c(source, tmp_path, heeded_signals, name):
    encode(source, cache := tmp_path / "cache")
    program = f"""
import os, signal, sys
from latentcache.cli import main
def watch(event, arguments):
    if event == "open" and ".tar." in str(arguments[0]):
        os.kill(os.getpid(), signal.{name})
sys.addaudithook(watch)
main()
"""
    call = [sys.executable, "-c", program, "copy", cache, copy := tmp_path / "copy"]
    result = subprocess.run(call, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 130 and "Traceback" not in result.stderr
    assert not list(copy.rglob("*.part"))


@pytest.mark.parametrize(
    ("arguments", "library"), [(["--help"], "numpy"), (["report", "photos"], "torch"), (["preview", "photos"], "torch")]
)
def test_a_command_does_without_a_slow_library(source, arguments, library):
    program = f"import sys; sys.modules[{library!r}] = None; from latentcache.cli import main; main()"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    call = [sys.executable, "-c", program, *arguments]
    result = subprocess.run(call, cwd=source.parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
