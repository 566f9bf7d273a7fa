import json

import pytest
import torch
from typer.testing import CliRunner

from latentcache.bench import measures, race
from latentcache.bench.job import Job
from latentcache.cli import app
from latentcache.errors import UsageError
from latentcache.models import get_family
from tests.tiny import tiny_vae


def test_each_contender_is_measured_from_files(tmp_path):
    tiny_vae("sdxl").save_pretrained(tmp_path)
    arguments = ["--vae", str(tmp_path), "--device", "cpu", "--resolution", "64", "--seconds", "0.005", "--no-compile"]
    outcome = CliRunner().invoke(app, ["bench", *arguments, "--profile", "--json"], catch_exceptions=False)
    report = json.loads(outcome.stdout)
    assert [result["name"] for result in report["results"]] == ["latentcache", "per-image loop", "batched loop"]
    for result in report["results"]:
        assert result["images"] >= 1 and result["images_per_second"] == result["images"] / result["seconds"]
        assert 0 < result["error"] < (1e-3 if result["precision"] == "float32" else 0.05)
        assert result["peak_memory"] > 1e8 and 0 < result["share_of_peak"] < 1
    ours = report["results"][0]
    assert ours["path"] == "fused" and any("conv" in kernel["name"] for kernel in ours["kernels"])

    report["results"].append({"name": "compiled loop", "failure": "not finished after 9 s"})
    lines = race.table(report).splitlines()
    assert lines[5].split()[:4] == ["latentcache", "float32", "1", f"{ours['images_per_second']:.2f}"]
    assert "not finished after 9 s" in lines[8] and ours["kernels"][0]["name"] in lines[13]


def test_a_contender_is_stopped_at_its_time_limit(tmp_path):
    job = Job(str(tmp_path), "sdxl", None, "cpu", "auto", 64, 64, 1, False)
    assert race._run("compiled loop", job, 0.01) == {"failure": "not finished after 0 s"}


def test_the_operations_of_the_sdxl_encoder():
    with torch.device("meta"):
        vae = get_family("sdxl").vae.build()
    assert measures.operations(vae, 1024, 1024) == pytest.approx(4.88e12, rel=0.005)


@pytest.mark.parametrize(
    "wrong", [{"model": "builtin"}, {"model": "sd9"}, {"resolution": 8}, {"seconds": 0}, {"precision": "int8"}]
)
def test_wrong_options(wrong):
    with pytest.raises(UsageError, match=str(*wrong.values())):
        race.race(**wrong)
