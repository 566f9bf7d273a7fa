"""The LoRA scripts, on small pipelines."""

import os
import subprocess
from argparse import Namespace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load, load_file

import latentcache as lc
from tests import warm
from tests.support import ROOT, make_folder, needs_torchrun, run
from tests.tiny_pipelines import tiny_pipeline

SCRIPTS = {"sdxl": "train_sdxl_lora", "flux1": "train_flux_lora"}
LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module", params=SCRIPTS)
def job(request, tmp_path_factory):
    name, root = request.param, tmp_path_factory.mktemp("training")
    tiny_pipeline(name).save_pretrained(root / "base")
    options = {"model": name, "vae": root / "base", "buckets": "64x32,32x64", "step": 32, "device": "cpu"}
    options |= {"text_embeddings": True, "text_encoder": root / "base", "max_tokens": 77}

    def encode(role, count, first=0):
        lc.encode(make_folder(root / f"{role} photos", count, ((64, 32), (32, 64)), first), root / role, **options)

    def arguments(out, *more, cache="instance"):
        return list(map(str, [root / cache, "--base", root / "base", "--out", out, "--learning-rate", 0.01, *more]))

    def train(*given, **named):
        import_module(SCRIPTS[name]).main(arguments(*given, **named))
        return load((given[0] / LORA).read_bytes())  # Windows would not replace a file that is mapped

    encode("instance", 6)
    encode("class", 4, first=10)
    return SimpleNamespace(name=name, root=root, encode=encode, arguments=arguments, train=train)


@torch.no_grad()
def loss_on_fixed_noise(job, denoiser):
    method = import_module(SCRIPTS[job.name]).method(Namespace(base=job.root / "base"))
    generator, batches = torch.Generator().manual_seed(1), list(lc.LatentStream(job.root / "instance", 3))
    return sum(import_module("train_common").batch_loss(denoiser, method, batch, generator) for batch in batches * 4)


def assert_loaded_as_trained(denoiser, out):
    """Every adapter is on the layer that it was trained on, at its full strength."""
    trained = {
        name[:-7]: t for name, t in load_file(out / "checkpoint.safetensors").items() if name.endswith("/weight")
    }
    loaded = {name.replace("default_0", "default"): t for name, t in denoiser.named_parameters() if "lora_" in name}
    torch.testing.assert_close(loaded, trained, rtol=0, atol=0)
    assert {scale for layer in denoiser.modules() if hasattr(layer, "lora_A") for scale in layer.scaling.values()} == {
        1
    }


def launch_two(script, arguments):
    launch = [warm.python(), "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script, *map(str, arguments)]
    done = subprocess.run(
        launch, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_loss_falls_in_a_pipeline_that_loads_the_output(job, tmp_path):
    lora = job.train(tmp_path, "--steps", 50, "--batch-size", 3)
    pipe = tiny_pipeline(job.name)
    denoiser = pipe.components.get("unet") or pipe.transformer
    before = loss_on_fixed_noise(job, denoiser)
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    assert_loaded_as_trained(denoiser, tmp_path)
    assert sum("lora_" in name for name, _ in denoiser.named_parameters()) == sum(".alpha" not in name for name in lora)
    assert loss_on_fixed_noise(job, denoiser) < 0.98 * before  # a frozen random model leaves little to gain


def test_a_resumed_run_ends_on_the_same_weights_though_its_cache_has_grown(job, tmp_path):
    job.encode("growing", 6)
    options = ["--class-cache", job.root / "class", "--accumulate", 2, "--caption-dropout", 0.3]
    whole = job.train(tmp_path / "whole", *options, "--steps", 5, "--checkpoint-every", 2, cache="growing")
    early = job.train(tmp_path / "parts", *options, "--steps", 2, cache="growing")
    torch.testing.assert_close(early, load_file(tmp_path / "whole/step-2" / LORA), rtol=0, atol=0)
    job.encode("growing", 9)
    with pytest.raises(SystemExit, match="Add --resume"):
        job.train(tmp_path / "parts")
    with pytest.raises(SystemExit, match="--rank 16"):
        job.train(tmp_path / "parts", "--resume", "--rank", 4)
    resumed = job.train(tmp_path / "parts", *options, "--steps", 5, "--resume", cache="growing")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("job", ["flux1"], indirect=True)
def test_a_run_resumes_when_gc_has_left_only_a_later_snapshot_with_the_same_shards(job, tmp_path):
    job.encode("tidied", 6)
    whole = job.train(tmp_path / "whole", "--steps", 3, cache="tidied")
    job.train(tmp_path / "parts", "--steps", 1, cache="tidied")
    (job.root / "tidied photos/stray.psd").write_bytes(b"8BPS")
    job.encode("tidied", 6)
    assert "1 snapshot" in run("gc", job.root / "tidied", "--grace", 0).stdout
    resumed = job.train(tmp_path / "parts", "--steps", 3, "--resume", cache="tidied")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_class_images_count_by_their_weight(job, tmp_path):
    alone = job.train(tmp_path / "alone", "--steps", 2)
    prior = ["--steps", 2, "--class-cache", job.root / "class", "--prior-weight"]
    torch.testing.assert_close(job.train(tmp_path / "zero", *prior, 0), alone)
    assert any(
        not torch.allclose(alone[name], weight) for name, weight in job.train(tmp_path / "one", *prior, 1).items()
    )


def test_mixed_precision_with_gradient_checkpointing(job, tmp_path):
    lora = job.train(tmp_path, "--steps", 2, "--mixed-precision", "bf16", "--gradient-checkpointing")
    assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in lora.values())
    assert any(weight.any() for name, weight in lora.items() if "lora_B" in name or "lora_up" in name)


def test_another_familys_cache_is_refused(job, tmp_path):
    (other,) = set(SCRIPTS) - {job.name}
    with pytest.raises(SystemExit, match=f"--model {other}"):
        import_module(SCRIPTS[other]).main(job.arguments(tmp_path))


@needs_torchrun
@pytest.mark.parametrize("job", ["flux1"], indirect=True)
def test_two_processes(job, tmp_path):
    arguments = job.arguments(tmp_path, "--steps", 3, "--class-cache", job.root / "class")
    assert launch_two(ROOT / "tools/train_flux_lora.py", arguments).count("step 3/3") == 1
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / LORA).values())


@torch.no_grad()
def test_masks_and_weights_scale_the_loss(job):
    method = import_module(SCRIPTS[job.name]).method(Namespace(base=job.root / "base"))
    denoiser, (batch, _) = method.load(torch.float32), lc.LatentStream(job.root / "instance", 3)

    def loss(**changes):
        return import_module("train_common").batch_loss(denoiser, method, batch | changes, torch.Generator())

    assert loss(masks=torch.full_like(batch["latents"][:, :1], 0.25)) == pytest.approx(loss() / 4)
    assert loss(weights=torch.zeros(3)) == 0 < loss()


@pytest.mark.parametrize("job", ["flux1"], indirect=True)
def test_a_control_image_changes_the_lora_or_stops_the_run(job, tmp_path):
    photos, controls = (make_folder(tmp_path / name, 2, ((32, 32),)) for name in ("photos", "controls"))
    options = {"vae": job.root / "base", "buckets": "32x32", "step": 32, "text_embeddings": True, "max_tokens": 8}

    def lora(name, model="flux1-kontext", **control):
        lc.encode(photos, tmp_path / name, model=model, device="cpu", **options, **control)
        weights = job.train(tmp_path / f"{name} lora", "--steps", 1, cache=tmp_path / name)
        return torch.cat([weight.flatten() for weight in weights.values()])

    plain = lora("plain")
    assert not torch.equal(plain, lora("paired", pairs=controls))
    assert not torch.equal(plain, lora("referring", references=[controls], reference_resolution=64))
    with pytest.raises(SystemExit, match="1 control image, and flux1 reads none"):
        lora("base model", "flux1", pairs=controls)


def test_shuffle_tags_trains_on_the_caches_tag_orders(job, tmp_path, monkeypatch):
    source = make_folder(tmp_path / "photos", 1, ((64, 32),))
    (source / "000.txt").write_text("sks, a, b, c, d")
    options = {"reuse": job.root / "instance", "device": "cpu", "text_storage": "compact"}
    lc.encode(source, cache := tmp_path / "cache", **options)
    with pytest.raises(SystemExit, match="--shuffles 8"):
        job.train(tmp_path / "out", "--shuffle-tags", cache=cache)
    lc.encode(source, cache, device="cpu", shuffles=4, keep_tags=1)
    common, shown = import_module("train_common"), []
    loss = common.batch_loss
    monkeypatch.setattr(common, "batch_loss", lambda *given: shown.extend(given[2]["captions"]) or loss(*given))
    job.train(tmp_path / "out", "--shuffle-tags", "--steps", 4, "--class-cache", job.root / "class", cache=cache)
    assert len(set(shown[::2])) > 1 and all(caption.startswith("sks, ") for caption in shown[::2])
