"""The Triton kernels against torch: on a GPU, or in the interpreter, where `test_triton.py` runs this file."""

import os
import subprocess
import sysconfig

import pytest
import torch
from torch.nn import functional

from latentcache.models.vae_encoder import Encoder, paths
from latentcache.models.vae_encoder.autotuning import AutotuneCache, Autotuner, KernelChooser, RoundRobin
from latentcache.models.vae_encoder.fused import Fused, FusedClips
from latentcache.models.vae_encoder.layers import Conv, Features, GroupNorm, RmsNorm
from latentcache.models.vae_encoder.stock import exact_float32
from latentcache.sizes import Size
from tests.models.vae_encoder.oracle import attention, clips, error, images, inflated, stock_clip_latents, stock_latents
from tests.tiny import tiny_vae

pytest.importorskip("triton")
from latentcache.models.vae_encoder import autotuning, triton_operators
from latentcache.models.vae_encoder.kernels import attention as attention_kernels
from latentcache.models.vae_encoder.kernels import convolutions, norms, tiles
from latentcache.models.vae_encoder.triton_operators import TritonOperators
from tests.models.vae_encoder import interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3}

if INTERPRETED:
    interpreter.speed_up()


def operators(chooser=None):
    return TritonOperators(chooser or KernelChooser(), paths.architecture(DEVICE))


def candidates(offered):
    """Our kernels for this GPU; in the interpreter, those for every GPU."""
    architectures = (80, 90, 120) if INTERPRETED else [paths.architecture(DEVICE)]
    found = {
        name: kernel for a in architectures for name, kernel in offered(TritonOperators(KernelChooser(), a)).items()
    }
    ours = {name: kernel for name, kernel in found.items() if name not in ("cudnn", "sdpa")}
    return ours or pytest.skip("this GPU has no tensor cores that our kernels use")


@pytest.fixture(autouse=True)
def exact():
    with exact_float32():
        yield


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def group_norm(x, norm):
    y = functional.group_norm(
        x.double().permute(0, 3, 1, 2), norm.groups, norm.weight.double(), norm.bias.double(), norm.eps
    )
    return (functional.silu(y) if norm.silu else y).permute(0, 2, 3, 1)


def passed_through(x, bias, onto=None, inner=False):
    """`x + bias + onto` as a convolution in cuDNN would leave it."""
    identity = torch.eye(x.shape[3], dtype=x.dtype, device=DEVICE)[:, None, None]
    conv = Conv(identity, bias, measured=True, inner=inner)
    return convolutions.in_cudnn(x, conv, onto)


@pytest.mark.parametrize(
    ("channels", "groups", "size", "dtype"),
    [
        (128, 32, (13, 21), torch.float16),
        (256, 32, (9, 15), torch.float32),
        (512, 32, (1, 1), torch.float32),
        (512, 32, (3, 43), torch.float16),
        (24, 4, (16, 16), torch.float32),
    ],
)
@pytest.mark.parametrize("residual", [False, True])
def test_group_norm_with_bias_and_residual(channels, groups, size, dtype, residual):
    x, onto = normal(2, 2, *size, channels, dtype=dtype)
    x[1] = 3 * x[1] + 5
    bias, norm = normal(channels), GroupNorm(normal(channels), normal(channels), groups, 0.1, silu=residual)
    expected = x.double() + bias + onto * residual
    features = passed_through(x, bias, onto if residual else None, inner=not residual)
    assert error(features.values, expected if residual else x) < LIMITS[dtype]
    assert error(operators().normalise(features, norm), group_norm(expected, norm)) < LIMITS[dtype]


@pytest.mark.parametrize(("dtype", "mean", "spread"), [(torch.float32, 1000, 1), (torch.float16, 15_000, 300)])
def test_large_means_over_more_tiles_than_one_step_merges(monkeypatch, dtype, mean, spread):
    monkeypatch.setattr(convolutions, "_TILE", 8)
    monkeypatch.setattr(norms, "_ELEMENTS", 32)
    drift = torch.linspace(0, 4, 15, device=DEVICE).view(-1, 1, 1)
    x = (mean + spread * (normal(1, 15, 11, 8) + drift)).to(dtype)
    norm = GroupNorm(normal(8), normal(8), 2, 1e-9, silu=True)
    assert error(operators().normalise(passed_through(x, None), norm), group_norm(x, norm)) < 5e-4


@pytest.mark.parametrize("channels", [96, 192, 384, 160, 320, 640])
def test_rms_norm(channels):
    x, bias, weight = 3000 * normal(2, 5, 7, channels, dtype=torch.float16), 3000 * normal(channels), normal(channels)
    expected = functional.silu(functional.normalize(x.double() + bias, dim=3) * weight)
    assert error(operators().normalise(Features(x, bias), RmsNorm(weight, True)), expected) < 1e-3


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "residual", "wide"),
    [
        (16, 128, (19, 17), None, False),
        (32, 256, (1, 37), torch.float16, False),
        (64, 512, (3, 1), torch.float16, True),
        (128, 128, (17, 5), torch.float32, False),
        (96, 160, (7, 5), torch.float16, False),
    ],
)
def test_convolutions_and_their_moments(inputs, outputs, size, residual, wide):
    x, onto = normal(2, *size, inputs, dtype=torch.float16), residual and normal(2, *size, outputs, dtype=residual)
    conv = Conv(normal(outputs, 3, 3, inputs, dtype=torch.float16) / 16, normal(outputs), measured=True, wide=wide)
    planes = functional.conv2d(x.double().permute(0, 3, 1, 2), conv.weight.double().permute(0, 3, 1, 2), padding=1)
    expected = planes.permute(0, 2, 3, 1) + conv.bias + (onto if residual else 0)
    norm = GroupNorm(normal(outputs), normal(outputs), 4, 1e-6, silu=True)
    for name, kernel in candidates(lambda operators: operators._convolutions(conv, bool(residual))).items():
        features = kernel(x, conv, onto)
        assert error(features.values, expected) < (1e-5 if wide and "flushed" not in name else 1e-3), name
        assert error(operators().normalise(features, norm), group_norm(expected, norm)) < 1e-3, name


def test_a_side_of_one_may_have_any_stride():
    """torch calls such a tensor contiguous, and its convolutions return some."""
    x, onto = (normal(16, dtype=torch.float16).as_strided((1, 1, 1, 16), (1, 1, 1, 1)) for _ in range(2))
    conv = Conv(normal(16, 3, 3, 16, dtype=torch.float16), None)
    expected = functional.linear(x.double(), conv.weight[:, 1, 1].double()) + onto
    for name, kernel in candidates(lambda operators: operators._convolutions(conv, residual=True)).items():
        assert error(kernel(x, conv, onto).values, expected) < 1e-3, name


@pytest.mark.parametrize(
    ("inputs", "outputs", "shape", "residual"), [(48, 32, (2, 2, 17), True), (16, 192, (2, 3, 5), False)]
)
def test_convolutions_over_frames(inputs, outputs, shape, residual):
    x = normal(shape[0] + 2, *shape[1:], inputs, dtype=torch.float16)
    onto = normal(*shape, outputs, dtype=torch.float16) if residual else None
    conv = Conv(normal(outputs, 3, 3, 3, inputs, dtype=torch.float16) / 16, normal(outputs))
    planes = functional.conv3d(x.double().movedim(3, 0), conv.weight.double().movedim(4, 1), padding=(0, 1, 1))
    expected = planes.movedim(0, 3) + conv.bias + (onto if residual else 0)
    ours = candidates(lambda operators: operators._convolutions(conv, residual))
    for name, kernel in (ours | {"cudnn": convolutions.in_cudnn}).items():
        assert error(kernel(x, conv, onto).values, expected) < 1e-3, name


@pytest.mark.parametrize(
    ("count", "tokens", "channels", "spread", "most"),
    [(3, 1, 512, 1, 2), (2, 300, 48, 0, 2**28), (2, 300, 48, 30, 2**15), (3, 130, 384, 3, 2 * 130**2)],
    ids=["one token", "even weights", "sharp weights, by queries", "by images"],
)
def test_attention(monkeypatch, count, tokens, channels, spread, most):
    monkeypatch.setattr(attention_kernels, "_MOST_SCORES", most)
    projected = normal(count, tokens, 3 * channels, dtype=torch.float16)
    projected[:, :, :channels] *= spread / channels**0.5
    projected[:, :, [0, channels]] = 40  # adds 1,600 to each logit, where float16 has steps of 1
    for name, kernel in candidates(lambda operators: operators._attentions(projected)).items():
        assert error(kernel(projected), attention(projected)) < 2e-3, name


def test_offsets_beyond_two_to_the_31(monkeypatch):
    """Only the first tile of each image is launched, so on a CPU the rest of the memory is never touched."""
    side, channels = 4096, 128
    if not INTERPRETED:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 19e9:
            pytest.skip("needs 19 GB of device memory")
    x, y = torch.empty(2, 2, side, side, channels, dtype=torch.float16, device=DEVICE)
    x[:, :18, :256] = normal(2, 18, 256, channels)
    launch, ones = tiles.launch, torch.ones(2, 2, channels, device=DEVICE)
    monkeypatch.setattr(tiles, "launch", lambda kernel, grid, *given, **named: launch(kernel, (1, 2), *given, **named))
    monkeypatch.setattr(convolutions, "_output", lambda x, conv: y)
    corner = x[:, 0, :16].float()

    def check(expected):
        assert error(y[:, 0, :16], expected) < 1e-3
        y[:, 0, :16] = 0

    tiles.launch_over(y, 32, 128, convolutions.finish, x, None, x, y, None, side * side)
    check(2 * corner)
    tiles.launch_over(y, 32, 128, norms.affine_silu, x, ones, y, side * side, SILU=False)
    check(corner + 1)
    norms.rms_norm(Features(x), RmsNorm(ones, silu=False), y)
    check(functional.normalize(corner, dim=2))
    below = Conv(x.new_zeros(channels, 3, 3, channels), None)
    below.weight[:, 2, 1] = torch.eye(channels)
    for kernel in candidates(lambda operators: operators._convolutions(below, residual=False)).values():
        kernel(x, below, None)
        check(x[:, 1, :16])


@pytest.mark.parametrize("family", ["sdxl", "wan22"])
@pytest.mark.parametrize("dtype", LIMITS)
def test_the_fused_module_agrees_with_diffusers(family, dtype):
    vae, batch = inflated(tiny_vae(family)), images(2, 32, 16)
    latents = Fused(vae, operators(RoundRobin()), DEVICE, dtype, True, 1 / 64)(torch.stack(batch).to(DEVICE))
    assert error(latents, stock_latents(vae, batch, logvar=True)) < 3 * LIMITS[dtype]


def test_the_fused_module_agrees_with_diffusers_on_a_clip():
    vae, batch, chooser = inflated(tiny_vae("wan22")), clips(1, 16, 16, 9), RoundRobin()
    latents = FusedClips(vae, operators(chooser), DEVICE, torch.float16, True, 1 / 64)(torch.stack(batch).to(DEVICE))
    assert error(latents, stock_clip_latents(vae, batch, logvar=True)) < 3 * LIMITS[torch.float16]
    assert not INTERPRETED or any("over 3 frames" in layer for layer in chooser.results)


@pytest.mark.parametrize("is_valid", [True, False])
def test_a_convolution_over_frames_is_autotuned(monkeypatch, tmp_path, is_valid):
    def ours(x, conv, onto):
        return convolutions.in_runs(x if is_valid else x.flip(0), conv, onto)

    monkeypatch.setattr(triton_operators, "_TRIAL_ELEMENTS", 1)
    monkeypatch.setattr(triton_operators, "_TRIAL_SIZE", (5, 7))
    monkeypatch.setattr(autotuning, "milliseconds", lambda kernel, arguments: 1 if kernel is ours else 2)
    monkeypatch.setattr(
        TritonOperators, "_convolutions", lambda *_, **__: {"cudnn": convolutions.in_cudnn, "ours": ours}
    )
    conv, x = Conv(normal(16, 3, 3, 3, 16, dtype=torch.float16), normal(16)), normal(3, 4, 4, 16, dtype=torch.float16)
    chooser = Autotuner(AutotuneCache(tmp_path))
    operators(chooser).convolve(Features(x), conv, onto=x[:1])
    assert [result.winner for result in chooser.results.values()] == ["ours" if is_valid else "cudnn"]


@pytest.mark.parametrize("fault", ["none", "values", "moments"])
@pytest.mark.parametrize("inner", [False, True])
def test_a_convolution_is_judged_by_its_values_and_its_moments(monkeypatch, tmp_path, fault, inner):
    def ours(x, conv, onto):
        features = convolutions.in_runs(x, conv, onto)
        if fault != "none":
            (features.values if fault == "values" else features.moments.values)[-1] *= 1.02
        return features

    monkeypatch.setattr(triton_operators, "_TRIAL_ELEMENTS", 1)
    monkeypatch.setattr(triton_operators, "_TRIAL_SIZE", (9, 15))
    monkeypatch.setattr(autotuning, "milliseconds", lambda kernel, arguments: 1 if kernel is ours else 2)
    monkeypatch.setattr(
        TritonOperators, "_convolutions", lambda *_, **__: {"cudnn": convolutions.in_cudnn, "ours": ours}
    )
    conv = Conv(normal(16, 3, 3, 16, dtype=torch.float16), normal(16), measured=True, inner=inner)
    x, chooser = normal(1, 4, 4, 16, dtype=torch.float16), Autotuner(AutotuneCache(tmp_path))
    operators(chooser).convolve(Features(x), conv, onto=None if inner else x)
    [result] = chooser.results.values()
    assert (result.winner, list(result.errors)) == (("ours", []) if fault == "none" else ("cudnn", ["ours"]))


@pytest.mark.parametrize(
    ("change", "warning"),
    [({}, None), ({"SILU": False}, "disagrees with the stock module"), ({"TILE": 3}, "failed")],
    ids=["sound", "wrong", "cannot launch"],
)
def test_a_faulty_kernel_gives_way_to_the_fused_path(monkeypatch, caplog, change, warning):
    launch = tiles.launch

    def changed(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants | (change if kernel is norms.affine_silu else {}))

    monkeypatch.setattr(tiles, "launch", changed)
    assert path_taken(monkeypatch) == ("fused" if warning else "triton")
    assert warning in caplog.text if warning else not caplog.records


def test_missing_python_headers_are_named(monkeypatch, caplog, tmp_path):
    def build_launcher(*arguments, **constants):
        raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])

    monkeypatch.setattr(tiles, "launch", build_launcher)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert path_taken(monkeypatch) == "fused"
    assert "CalledProcessError" in caplog.text and "Install Python's headers" in caplog.text


def path_taken(monkeypatch):
    monkeypatch.setattr("latentcache.models.vae_encoder.stock._SMALL", Size(32, 16))  # the interpreter is slow
    vae, batch = tiny_vae("sdxl"), images(1, 24, 16)
    encoder = Encoder(vae, DEVICE, "float32", dtype="float32")
    assert error(encoder.submit(batch).result(), stock_latents(vae, batch)) < 1e-5
    return encoder.describe()["path"]
