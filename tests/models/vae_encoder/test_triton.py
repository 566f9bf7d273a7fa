"""What can be known of the GPU path without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import latentcache as lc
from latentcache.models import get_family
from tests.models.vae_encoder.oracle import error, stock_latents
from tests.support import ROOT, shared
from tests.tiny import seeded

pytest.importorskip("triton", "3.7")  # earlier interpreters fail on a loop whose bound is an argument
from tools import compile_kernels
from tools.benchmarks import encoder_bytes

INTERPRETER = os.environ | {"TRITON_INTERPRET": "1"}


def test_the_kernels_in_the_interpreter():
    """Triton decides at import whether to interpret, so this takes a process of its own."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_kernels.py"),
    ]
    result = subprocess.run(command, cwd=ROOT, env=INTERPRETER, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


def test_a_photograph_from_file_to_batch_in_the_interpreter(tmp_path):
    narrow = get_family("sdxl").vae.but(block_out_channels=(16, 32, 32, 32), layers_per_block=1, norm_num_groups=4)
    vae, photo = seeded(narrow.build, 0), sorted(shared("corpus/photos").glob("*.jpg"))[0]
    vae.save_pretrained(tmp_path / "vae")
    (tmp_path / "photos").mkdir()
    shutil.copy(photo, tmp_path / "photos")
    options = ["--vae", tmp_path / "vae", "--buckets", "96x64", "--device", "cpu", "--precision", "float16", "--json"]
    command = [sys.executable, "-m", "tests.models.vae_encoder.interpreter", "encode", "--model", "sdxl", *options]
    command += [tmp_path / "photos", tmp_path / "cache"]
    summary = json.loads(subprocess.check_output(command, cwd=ROOT, env=INTERPRETER))
    assert summary["encoder"] == {"device": "cpu", "precision": "float16", "path": "triton"}
    winners = {race["winner"] for race in summary["races"].values()}
    assert winners == {"runs", "runs capped", "runs flushed", "patches", "patches flushed", "tiles flushed"}

    [batch] = lc.LatentStream(tmp_path / "cache", 1)
    upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    resized = ImageOps.cover(upright, (96, 64), Image.Resampling.LANCZOS)
    top, left = batch["crop_top_left"][0].tolist()
    pixels = torch.from_numpy(np.array(resized.crop((left, top, left + 96, top + 64))))
    assert error(batch["latents"], stock_latents(vae, [pixels]) * vae.config.scaling_factor) < 0.01


@pytest.mark.parametrize("architecture", compile_kernels.SHARED_BYTES)
def test_the_kernels_compile_and_their_main_loops_do_not_spill(monkeypatch, tmp_path, architecture):
    """Of each kernel's variants, the last in the network, which holds the most. `compile_kernels.py` takes all."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = compile_kernels.launches("sdxl", torch.float16, architecture)
    rms = [
        x for x in compile_kernels.launches("qwen-image", torch.bfloat16, architecture) if "rms" in x.kernel.__name__
    ]
    variants = {}
    for launch in launches + rms:
        shape = [launch.constants.get(name) for name in ("FLUSH", "maxnreg", "ROWS", "BLOCK")]
        is_product, name = "DEPTH" in launch.constants, launch.kernel.__name__
        if launch.constants.get("BLOCK") > 4 or name != "finish":  # not the head's four channels
            variants[name, *(shape if is_product else ())] = launch
    expected = {"finish", "group_affine", "affine_silu", "rms_silu", "convolve_runs", "score", "mix"}
    assert {name for name, *_ in variants} == expected | ({"convolve_patches"} if architecture >= 90 else set())
    for launch in variants.values():
        kernel = compile_kernels.examine(compile_kernels.compile_launch(launch, architecture))
        assert not kernel.spills_in_loop and not kernel.waits_for_each_product, launch.constants
        assert kernel.shared <= compile_kernels.SHARED_BYTES[architecture]
        if "DEPTH" in launch.constants:  # on tensor cores, with loads that run ahead
            used = " ".join(kernel.loop)
            assert ("HGMMA" if architecture == 90 else "HMMA") in used
            assert ("UTMALDG" if kernel.name == "convolve_patches" else "LDGSTS") in used
            assert ("HMMA.16816.F16" in used) == bool(launch.constants.get("FLUSH"))


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_convolutions_over_frames_compile_and_do_not_spill(monkeypatch, tmp_path, architecture):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = compile_kernels.launches("wan21", torch.float16, architecture, (1, 5, 32, 32, 3))
    variants = {
        (launch.kernel.__name__, launch.constants["maxnreg"]): launch
        for launch in launches
        if launch.constants.get("FRAMES") == 3
    }
    assert len(variants) >= 2
    for launch in variants.values():
        kernel = compile_kernels.examine(compile_kernels.compile_launch(launch, architecture))
        assert not kernel.spills_in_loop and not kernel.waits_for_each_product, launch.constants
        assert kernel.shared <= compile_kernels.SHARED_BYTES[architecture]


def test_a_spill_in_a_main_loop_is_seen(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launch = next(x for x in compile_kernels.launches("sdxl", torch.float16, 80) if x.constants.get("maxnreg"))
    launch.constants["maxnreg"] = 72
    assert compile_kernels.examine(compile_kernels.compile_launch(launch, 80)).spills_in_loop


@pytest.mark.parametrize("architecture", [89, 90])
def test_a_new_bucket_compiles_nothing(architecture):
    def specialisations(shape):
        """The constants, and the numbers that Triton is allowed to look at."""
        return {
            (
                launch.kernel.__name__,
                *launch.constants.items(),
                *(
                    value
                    for parameter, value in zip(launch.kernel.params, launch.arguments, strict=False)
                    if isinstance(value, int) and not parameter.do_not_specialize
                ),
            )
            for launch in compile_kernels.launches("sdxl", torch.float16, architecture, shape)
        }

    assert specialisations((1, 64, 96, 3)) == specialisations((5, 1216, 1840, 3))


def test_bytes_moved_outside_convolutions_and_bytes_alive():
    counts = encoder_bytes.count_all()
    stock, own, cudnn, _ = counts.values()
    assert 0.5e9 < own.peak < 1.2e9 and cudnn.peak < 1.2e9
    assert own.visible + own.hidden <= 0.4 * stock.visible
    assert cudnn.visible + cudnn.hidden <= 0.43 * (stock.visible + stock.hidden)


def test_a_clips_bytes_moved_and_that_its_memory_does_not_grow_with_length():
    stock, own, cudnn, _ = encoder_bytes.count_all("wan21", (1, 13, 480, 832, 3)).values()
    assert own.visible < cudnn.visible <= 0.3 * stock.visible
    short, long = (
        encoder_bytes.count(encoder_bytes.contenders("wan21", True)["without Triton"], (1, frames, 480, 832, 3))
        for frames in (21, 37)
    )
    assert 1e9 < long.peak < 1.01 * short.peak
