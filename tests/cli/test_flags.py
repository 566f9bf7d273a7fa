import json
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

import latentcache as lc
from latentcache.cli import app
from tests.cli.flags import describe_flags
from tests.support import ROOT, make_folder


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_every_released_flag_keeps_its_spelling_type_and_default():
    released = (ROOT / "tests/cli/released_flags.txt").read_text().splitlines()
    assert len(released) == 154
    # --pairs collects its values, so that a second one is refused rather than dropped.
    released[released.index("encode --pairs: str = None")] = "encode --pairs: list[str] = None"
    assert set(released) - set(describe_flags()) == set()


@pytest.mark.parametrize("command", ["plan", "report", "preview"])
def test_planning_takes_the_source_and_bucket_flags_of_encode(command):
    page = (ROOT / "docs/cli.md").read_text()
    tables = page[page.index("| [Buckets]") : page.index("| [Stored]")]
    flags = [line.removeprefix("encode ") for line in describe_flags() if line.startswith("encode --")]
    shared = {flag for flag in flags if f"`{flag.partition(':')[0].partition('/')[0]}" in tables}
    assert len(shared) >= 19
    assert {f"{command} {flag}" for flag in shared} <= set(describe_flags())


def test_the_help_of_encode_opens_with_examples_and_ten_options():
    opening = cli("encode", "--help").partition("\nModel:\n")[0]
    examples, _, options = opening.partition("\nOptions:\n")
    assert len(set(re.findall(r"^  --([\w-]+)", options, re.MULTILINE)) - {"json", "help"}) == 10
    calls = re.findall(r"^ +latentcache encode (.*)", examples, re.MULTILINE)
    assert len(calls) >= 3
    for call in calls:
        typer.main.get_command(app).commands["encode"].make_context("encode", shlex.split(call))


def test_flags_reach_the_cache_and_stay_until_they_are_changed(tmp_path):
    source, cache = make_folder(tmp_path / "photos", 2), tmp_path / "cache"

    def encode(flags):
        cli("encode", source, cache, *flags.split())
        return lc.open(cache).snapshot.options

    stored = encode(
        "--model builtin --resolution 64,32 --step 16 --max-aspect 3 --max-crop 0.75 --no-upscale --max-side 96 --flip "
        "--crops 2 --dtype float32 --background #010203 --caption-ext TXT --default-caption none --text-encoding GBK"
    )
    given = {
        "model": "builtin",
        "resolution": [32, 64],
        "step": 16,
        "max_aspect": 3,
        "max_crop": 0.75,
        "upscale": False,
        "max_side": 96,
        "flip": True,
        "crops": 2,
        "dtype": "float32",
        "background": [1, 2, 3],
        "caption_ext": ".txt",
        "default_caption": "none",
        "text_encoding": "gbk",
    }
    assert {name: stored[name] for name in given} == given
    assert not json.loads(cli("encode", source, cache, "--json"))["published"]
    stored = encode("--no-flip --crops 1 --unset max-side --unset text-encoding --tag two")
    assert (stored["flip"], stored["crops"], stored["max_side"], stored["step"]) == (False, 1, None, 16)
    assert "text_encoding" not in stored and lc.open(cache, "two").snapshot.number == 2
