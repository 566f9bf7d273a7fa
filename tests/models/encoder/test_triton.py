"""What can be known of the GPU path without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from latentcache.models import get_family
from latentcache.models.encoder.fused import Fused
from tests.support import ROOT

triton = pytest.importorskip("triton")
from latentcache.models.encoder import triton_operators  # noqa: E402
from tools.benchmarks import encoder_bytes  # noqa: E402

NOWHERE = torch.device("meta")
POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}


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
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


def launches(monkeypatch, family, dtype, own_convolutions, shape=(1, 64, 64, 3)):
    """The kernel, argument types and constants of each launch that the full-size encoder makes."""
    found = []

    def record(kernel, grid, *arguments, **constants):
        types = [
            POINTERS[a.dtype] if isinstance(a, torch.Tensor) else {int: "i32", float: "fp32"}.get(type(a), "constexpr")
            for a in arguments
        ]
        found.append((kernel, dict(zip(kernel.arg_names, types, strict=False)), constants))

    monkeypatch.setattr(triton_operators, "launch", record)
    with NOWHERE:
        vae = get_family(family).vae.build()
    operators = triton_operators.TritonOperators(own_convolutions)
    Fused(vae, operators, NOWHERE, dtype, logvar=False)(torch.empty(shape, dtype=torch.uint8, device=NOWHERE))
    return found


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile_ahead_of_time(monkeypatch, tmp_path, architecture):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    runs = [("sdxl", torch.float16, True), ("sdxl", torch.float32, False), ("qwen-image", torch.bfloat16, True)]
    # Of launches that differ only in their channel counts, the last and so the widest.
    kinds = {(k, *types.values()): (k, types, c) for run in runs for k, types, c in launches(monkeypatch, *run)}
    assert {kind[0].__name__ for kind in kinds} == {"convolve", "finish", "group_affine", "affine_silu", "rms_silu"}
    for kernel, types, constants in kinds.values():
        options = {name: constants.pop(name) for name in list(constants) if name.islower()} | {"enable_fp_fusion": True}
        absent = {name: None for name in types if types[name] == "constexpr"}
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types.values()) if kind[0] == "*"}
        source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants | absent, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert compiled.asm["cubin"] and f".target sm_{architecture}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 99 * 1024  # the least that any GPU from sm_80 on has
        if kernel.__name__ == "convolve":  # on tensor cores, with loads that run ahead
            assert "mma" in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"]


@pytest.mark.parametrize("own_convolutions", [False, True])
def test_a_new_bucket_compiles_nothing(monkeypatch, own_convolutions):
    first, second = (
        launches(monkeypatch, "sdxl", torch.float16, own_convolutions, shape)
        for shape in ((1, 64, 96, 3), (5, 1216, 840, 3))
    )
    assert first == second
    for kernel, types, _ in first:
        assert all(parameter.do_not_specialize for parameter in kernel.params if types.get(parameter.name) == "i32")


def test_bytes_moved_outside_convolutions_and_bytes_alive():
    counts = encoder_bytes.count_all()
    stock, own, cudnn = counts.values()
    assert 0.5e9 < own.peak < 1.2e9 and cudnn.peak < 1.2e9
    assert own.visible + own.hidden <= 0.4 * stock.visible
    assert cudnn.visible + cudnn.hidden <= 0.42 * (stock.visible + stock.hidden)
