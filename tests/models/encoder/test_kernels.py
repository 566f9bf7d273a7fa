"""The Triton kernels against torch: on a GPU, or in the interpreter, where `test_triton.py` runs this file."""

import os

import pytest
import torch
from torch.nn import functional

from latentcache.models.encoder import Encoder
from latentcache.models.encoder.fused import Fused
from latentcache.models.encoder.layers import Conv, Features, GroupNorm, RmsNorm
from tests.models.encoder.oracle import error, images, inflated, stock_latents
from tests.tiny import tiny_vae

triton = pytest.importorskip("triton")
from latentcache.models.encoder import kernels, triton_operators  # noqa: E402
from latentcache.models.encoder.check import exact_float32  # noqa: E402
from latentcache.models.encoder.triton_operators import TritonOperators  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3}


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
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
    return TritonOperators(False).convolve(Features(x), conv, onto=onto)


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
    assert error(TritonOperators().normalise(features, norm), group_norm(expected, norm)) < LIMITS[dtype]


@pytest.mark.parametrize(("dtype", "mean", "spread"), [(torch.float32, 1000, 1), (torch.float16, 15_000, 300)])
def test_large_means_over_more_tiles_than_one_step_merges(monkeypatch, dtype, mean, spread):
    monkeypatch.setattr(triton_operators, "TILE", 8)
    monkeypatch.setattr(triton_operators, "_ELEMENTS", 32)
    drift = torch.linspace(0, 4, 15, device=DEVICE).view(-1, 1, 1)
    x = (mean + spread * (normal(1, 15, 11, 8) + drift)).to(dtype)
    norm = GroupNorm(normal(8), normal(8), 2, 1e-9, silu=True)
    assert error(TritonOperators().normalise(passed_through(x, None), norm), group_norm(x, norm)) < 5e-4


@pytest.mark.parametrize("channels", [96, 192, 384, 160, 320, 640])
def test_rms_norm(channels):
    x, bias, weight = 3000 * normal(2, 5, 7, channels, dtype=torch.float16), 3000 * normal(channels), normal(channels)
    expected = functional.silu(functional.normalize(x.double() + bias, dim=3) * weight)
    assert error(TritonOperators().normalise(Features(x, bias), RmsNorm(weight, True)), expected) < 1e-3


@pytest.mark.parametrize(
    ("inputs", "outputs", "size"),
    [
        (16, 128, (9, 15)),
        (128, 256, (1, 131)),
        (256, 512, (3, 1)),
        (512, 512, (3, 5)),
        (96, 192, (7, 5)),
        (160, 320, (2, 3)),
    ],
)
def test_convolution_and_its_moments(inputs, outputs, size):
    x, onto = normal(2, *size, inputs, dtype=torch.float16), normal(2, *size, outputs, dtype=torch.float16)
    conv = Conv(normal(outputs, 3, 3, inputs, dtype=torch.float16) / 16, normal(outputs), measured=True)
    planes = functional.conv2d(x.double().permute(0, 3, 1, 2), conv.weight.double().permute(0, 3, 1, 2), padding=1)
    expected = planes.permute(0, 2, 3, 1) + conv.bias + onto
    norm = GroupNorm(normal(outputs), normal(outputs), 4, 1e-6, silu=True)
    features = TritonOperators(True).convolve(Features(x), conv, onto=onto)
    assert error(features.values, expected) < 1e-3
    assert error(TritonOperators().normalise(features, norm), group_norm(expected, norm)) < 1e-3


def test_offsets_beyond_two_to_the_31():
    """Only the first tile of each image is launched, so on a CPU the rest of the memory is never touched."""
    side, channels = 4096, 128
    x, y = torch.empty(2, 2, side * side, channels, dtype=torch.float16, device=DEVICE)
    x[:, : side + 256] = normal(2, side + 256, channels)
    sizes = {"CHANNELS": channels, "TILE": 128, "BLOCK": 128, "num_warps": 8}
    tile, ones = x[:, :128].float(), torch.ones(2, 2, channels, device=DEVICE)

    def check(kernel, *arguments, expected, **constants):
        y[:, :128] = 0
        triton_operators.launch(kernel, (1, 2), *arguments, **sizes, **constants)
        assert error(y[:, :128], expected) < 1e-3

    check(kernels.finish, x, None, x, y, None, side * side, expected=2 * tile)
    check(kernels.affine_silu, x, ones, y, side * side, SILU=False, expected=tile + 1)
    check(kernels.rms_silu, x, None, ones, y, side * side, SILU=False, expected=functional.normalize(tile, dim=2))
    below = x.new_zeros(channels, 3, 3, channels)
    below[:, 2, 1] = torch.eye(channels)
    arguments = x, below, None, None, y, None, side, side
    check(kernels.convolve, *arguments, INPUTS=channels, DEPTH=64, expected=x[:, side : side + 128])


@pytest.mark.parametrize("family", ["sdxl", "wan22"])
@pytest.mark.parametrize(("dtype", "own"), [(torch.float32, False), (torch.float16, True)])
def test_the_fused_module_agrees_with_diffusers(family, dtype, own):
    vae, batch = inflated(tiny_vae(family)), images(2, 32, 16)
    latents = Fused(vae, TritonOperators(own), DEVICE, dtype, True, 1 / 64)(torch.stack(batch).to(DEVICE))
    assert error(latents, stock_latents(vae, batch, logvar=True)) < 3 * LIMITS[dtype]


@pytest.mark.parametrize(("fault", "times", "wins"), [(0, (1, 2), True), (0, (2, 1), False), (1, (1, 2), False)])
def test_our_convolution_is_used_only_if_right_and_faster(monkeypatch, fault, times, wins):
    in_triton, clock = triton_operators._in_triton, iter(times)
    monkeypatch.setattr(triton_operators, "_RACE_ELEMENTS", 1)
    monkeypatch.setattr(triton_operators, "_milliseconds", lambda run: run() and next(clock))
    monkeypatch.setattr(triton_operators, "_in_triton", lambda x, conv, onto: in_triton(x + fault, conv, onto))
    conv = Conv(normal(16, 3, 3, 16, dtype=torch.float16), normal(16), measured=True)
    assert triton_operators.own_kernel_wins(conv, residual=True) == wins


@pytest.mark.parametrize(
    ("change", "warning"),
    [({}, None), ({"SILU": False}, "disagrees with the stock module"), ({"TILE": 3}, "failed")],
    ids=["sound", "wrong", "cannot launch"],
)
def test_the_self_check_on_a_kernel(monkeypatch, caplog, change, warning):
    launch = triton_operators.launch

    def changed(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants | (change if kernel is kernels.affine_silu else {}))

    monkeypatch.setattr(triton_operators, "launch", changed)
    monkeypatch.setattr("latentcache.models.encoder.check._SMALL", (16, 32))  # the interpreter is slow
    vae, batch = tiny_vae("sdxl"), images(1, 24, 16)
    encoder = Encoder(vae, DEVICE, "float32", dtype="float32")
    assert error(encoder.submit(batch).result(), stock_latents(vae, batch)) < 1e-5
    assert encoder.describe()["path"] == ("stock" if warning else "triton")
    assert warning in caplog.text if warning else not caplog.records
