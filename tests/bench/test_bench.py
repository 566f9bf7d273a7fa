import json
import os
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from latentcache.bench import contenders, measures, run, table
from latentcache.bench.workload import ALL, FEW, Workload, write_files
from latentcache.cli import app
from latentcache.errors import UsageError
from latentcache.models import get_family
from latentcache.sizes import Bucket, Size
from tests.tiny import tiny_vae


def test_each_contender_is_measured_from_files(tmp_path, monkeypatch):
    tiny_vae("sdxl").save_pretrained(tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import warnings; warnings.warn('an old driver')")  # in each contender
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    arguments = ["--vae", str(tmp_path), "--device", "cpu", "--resolution", "64", "--seconds", "0.3", "--no-compile"]
    outcome = CliRunner().invoke(app, ["bench", *arguments, "--profile", "--json"], catch_exceptions=False)
    report = json.loads(outcome.stdout)
    assert [result["name"] for result in report["results"]] == ["latentcache", "per-image loop", "batched loop"]
    for result in report["results"]:
        assert result["images"] >= 1 and result["images_per_second"] == result["images"] / result["seconds"]
        assert 0 < result["error"] < (1e-3 if result["precision"] == "float32" else 0.05)
        assert result["peak_memory"] is None if os.name == "nt" else result["peak_memory"] > 1e8
        assert 0 < result["share_of_peak"] < 1
        assert any("an old driver" in warning for warning in result["warnings"])
    ours = report["results"][0]
    assert ours["path"] == "fused" and any("conv" in kernel["name"] for kernel in ours["kernels"])

    assert report["bucket"] == [64, 64]
    lines = outcome.stderr.splitlines()
    assert lines[5].split()[:4] == ["latentcache", "float32", "1", f"{ours['images_per_second']:.2f}"]
    assert f"{ours['images_per_second'] / report['results'][2]['images_per_second']:.2f}x from files" in outcome.stderr
    assert ours["kernels"][0]["name"] in outcome.stderr

    times, errors = {"cudnn": 1.5, "runs": 1.25}, {"patches": "OutOfResources"}
    ours["races"] = {"convolution": {"winner": "runs", "milliseconds": times, "errors": errors, "remembered": False}}
    assert "convolution: runs\n    cudnn 1.5, runs 1.25\n    patches was left out: OutOfResources" in table.details(
        report
    )


def test_clips_are_measured_from_videos(monkeypatch, tmp_path):
    tiny_vae("wan21").save_pretrained(tmp_path)

    def in_this_process(name, work, _):
        """Each clip counts as a second, since so short a job is too quick to time."""
        kind = contenders.Ours if name == "latentcache" else contenders.PlainLoop
        encode_files = kind.encode_files
        monkeypatch.setattr(kind, "encode_files", lambda *arguments: (encode_files(*arguments)[0],) * 2)
        return contenders.measure(name, work) | {"warnings": []}

    monkeypatch.setattr(run, "_run", in_this_process)
    monkeypatch.setattr(run, "CONTENDERS", ["latentcache", "per-image loop"])
    arguments = ["--vae", str(tmp_path), "--device", "cpu", "--resolution", "64", "--seconds", "0.02", "--frames", "5"]
    outcome = CliRunner().invoke(app, ["bench", *arguments, "--json"], catch_exceptions=False)
    report = json.loads(outcome.stdout)
    assert (report["model"], report["bucket"], report["frames"]) == ("wan21", [64, 32], 5)
    assert all(result["images"] >= 1 and 0 < result["error"] < 1e-3 for result in report["results"])
    assert report["results"][0]["path"] == "fused"
    assert "H.264 files to 64x32x5" in outcome.stderr and "clips/s" in outcome.stderr


def test_a_forked_worker_reads_a_video_after_its_parent_has(tmp_path):
    job = Workload(str(tmp_path), "wan21", None, "cpu", "auto", 64, 32, 5, 1, 1, False)
    write_files(job, 3, Size(192, 108))
    first = job.pixels(job.files(FEW)[0])
    (second,) = torch.utils.data.DataLoader(job.files(FEW), None, collate_fn=job.pixels, num_workers=1, timeout=30)
    assert torch.equal(first, second) and not torch.equal(first[0], first[1])


def test_the_default_clip_is_wans_from_full_hd():
    assert run._sizes(640, 81) == (Bucket(832, 480, 81), (1920, 1080))


@pytest.mark.parametrize(
    ("model", "frames", "message"), [("sdxl", 5, "only stills"), ("wan21", 80, "77 or 81"), ("wan21", -3, "--frames")]
)
def test_wrong_lengths(model, frames, message):
    with pytest.raises(UsageError, match=message):
        run.run_bench(model, frames=frames)


def test_each_row_is_said_before_the_next_contender_starts(monkeypatch, tmp_path):
    tiny_vae("sdxl").save_pretrained(tmp_path)
    events = []
    monkeypatch.setattr(run, "_run", lambda name, *_: events.append(name) or {"failure": "no", "warnings": ["odd"]})
    run.run_bench(vae=str(tmp_path), device="cpu", resolution=64, seconds=0.001, say=events.append)
    assert events[1:-1] == [event for name in contenders.CONTENDERS for event in (name, f"{name:16} no\n    odd")]


def test_start_up_is_left_out_of_the_rate(monkeypatch, tmp_path):
    class SlowToStart(contenders.Contender):
        def encode_ready(self, batches):
            time.sleep(0.001)
            return np.ones((2, 1))

        def encode_files(self, folder):
            count = len(self.work.files(folder))
            return count, 30 + count / 8

        def describe(self):
            return {}

    job = Workload(str(tmp_path), "sdxl", None, "cpu", "auto", 64, 64, 1, 2, 1, False)
    write_files(job, 11, Size(96, 64))
    np.save(job.path("expected.npy"), np.ones(1))
    monkeypatch.setattr(contenders, "build_vae", lambda *_: None)
    monkeypatch.setitem(contenders.CONTENDERS, "slow", lambda job, vae, device: SlowToStart(job, device, 2))
    result = contenders.measure("slow", job)
    assert [len(job.files(folder)) for folder in (FEW, ALL)] == [2, 10]
    assert (result["images"], result["seconds"]) == (8, 1)


def test_a_contender_is_stopped_at_its_time_limit(tmp_path):
    job = Workload(str(tmp_path), "sdxl", None, "cpu", "auto", 64, 64, 1, 1, 1, False)
    assert run._run("compiled loop", job, 0.01) == {"failure": "not finished after 0 s", "warnings": []}


def test_the_operations_of_the_sdxl_encoder():
    with torch.device("meta"):
        vae = get_family("sdxl").vae.build()
    assert measures.operations(vae, 1024, 1024) == pytest.approx(4.88e12, rel=0.005)


@pytest.mark.parametrize(
    "wrong", [{"model": "builtin"}, {"model": "sd9"}, {"resolution": 8}, {"seconds": 0}, {"precision": "int8"}]
)
def test_wrong_options(wrong):
    with pytest.raises(UsageError, match=str(*wrong.values())):
        run.run_bench(**wrong)
