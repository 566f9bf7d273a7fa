import json

import pytest
import torch
from typer.testing import CliRunner

from latentcache.bench import measures, text_models
from latentcache.bench.text import run_text_bench
from latentcache.cli import app
from latentcache.errors import UsageError


def test_the_command_measures_both_ways_of_embedding(monkeypatch):
    monkeypatch.setattr(measures, "matmul_peak", lambda _: 1)
    arguments = ["bench", "--text", "--model", "qwen-image", "--device", "cpu", "--seconds", "0.01", "--json"]
    outcome = CliRunner().invoke(app, arguments, catch_exceptions=False)
    report = json.loads(outcome.stdout)
    ours, theirs = (result["captions_per_second"] for result in report["results"])
    assert report["narrowing"] == 32 and 0 < report["error"] < 2**-8
    assert f"{ours / theirs:.2f}x" in outcome.stderr
    assert "--frames is for measuring a VAE" in str(CliRunner().invoke(app, [*arguments, "--frames", "5"]).exception)
    with pytest.raises(UsageError, match="Use one of flux1"):
        run_text_bench("sdxl")


@pytest.mark.parametrize(("name", "gibibytes"), [("flux1", 8.9), ("hunyuan-video", 14.0), ("qwen-image", 13.2)])
def test_the_seeded_encoders_have_the_published_sizes(name, gibibytes):
    pipeline = text_models.build_pipeline(name, 1, torch.device("meta"), torch.bfloat16)
    model = pipeline.text_encoder_2 if name == "flux1" else pipeline.text_encoder.get_decoder()
    assert sum(each.nbytes for each in model.parameters()) / 2**30 == pytest.approx(gibibytes, abs=0.05)
