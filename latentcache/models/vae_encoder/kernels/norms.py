"""GroupNorm and RMS norm, each with its SiLU, in one pass over memory.

A GroupNorm takes three steps. The kernel that last touches an activation records the moments of each tile,
`group_affine` merges them, and `affine_silu` applies the result.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentcache.models.vae_encoder.kernels import tiles
from latentcache.models.vae_encoder.kernels.tiles import own_offsets, own_tile
from latentcache.models.vae_encoder.layers import Features, GroupNorm, RmsNorm

_ELEMENTS = 4096  # what one program holds: 32 values in each of 128 threads


def group_norm(x: Features, norm: GroupNorm, out: Tensor) -> None:
    count, height, width, channels = out.shape
    moments, group = x.moments, channels // norm.groups
    assert moments is not None, "the convolution before a GroupNorm records them"
    affine = out.new_empty((count, 2, channels), dtype=torch.float32)
    block = triton.next_power_of_2(group)
    tiles.launch(
        group_affine, (norm.groups, count),
        moments.values, norm.weight, norm.bias, x.bias, affine,
        moments.height, moments.width, moments.rows, moments.columns, norm.eps, channels,
        GROUP=group, BLOCK=block, STEP=max(1, _ELEMENTS // block), num_warps=8,
    )  # fmt: skip
    block = min(128, triton.next_power_of_2(channels))
    tiles.launch_over(
        out, _ELEMENTS // block, block, affine_silu, x.values, affine, out, height * width, SILU=norm.silu
    )


def rms_norm(x: Features, norm: RmsNorm, out: Tensor) -> None:
    _, height, width, channels = out.shape
    block = triton.next_power_of_2(channels)
    tile = max(1, _ELEMENTS // block)
    tiles.launch_over(out, tile, block, rms_silu, x.values, x.bias, norm.weight, out, height * width, SILU=norm.silu)


@triton.jit(do_not_specialize=["height", "width", "rows", "columns"])
def group_affine(
    moments, weight, bias, pending, affine, height, width, rows, columns, eps, channels,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Merge one group's tiles into each channel's scale and shift. `pending` is a bias that the values still lack."""
    image = tl.program_id(1).to(tl.int64)
    member = tl.arange(0, BLOCK) < GROUP
    channel = tl.program_id(0) * GROUP + tl.arange(0, BLOCK)
    across = tl.cdiv(width, columns)
    total = tl.cdiv(height, rows) * across
    count, mean, squares = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, total, STEP):
        tile = start + tl.arange(0, STEP)
        inside = (tile < total)[:, None] & member[None, :]
        slots = moments + (image * total + tile)[:, None] * (2 * channels) + channel[None, :]
        area = tl.minimum(height - tile // across * rows, rows) * tl.minimum(width - tile % across * columns, columns)
        counts = tl.where(inside, area.to(tl.float32)[:, None], 0.0)
        means = tl.load(slots, inside, other=0.0)
        new_count = count + tl.sum(counts)
        new_mean = mean + tl.sum(counts * (means - mean)) / new_count
        spread = tl.load(slots + channels, inside, other=0.0) + counts * (means - new_mean) * (means - new_mean)
        squares += tl.sum(spread) + count * (mean - new_mean) * (mean - new_mean)
        count, mean = new_count, new_mean
    scale = tl.load(weight + channel, member, other=0.0) / tl.sqrt(squares / count + eps)
    shift = tl.load(bias + channel, member, other=0.0) - mean * scale
    if pending is not None:
        shift += tl.load(pending + channel, member, other=0.0) * scale
    tl.store(affine + image * (2 * channels) + channel, scale, member)
    tl.store(affine + image * (2 * channels) + channels + channel, shift, member)


@triton.jit(do_not_specialize=["pixels"])
def affine_silu(x, affine, out, pixels, channels, SILU: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):
    image, _, _, channel = own_tile(channels, TILE, BLOCK)
    offsets, inside = own_offsets(pixels, channels, TILE, BLOCK)
    scale = tl.load(affine + image * (2 * channels) + channel, channel < channels, other=0.0)
    shift = tl.load(affine + image * (2 * channels) + channels + channel, channel < channels, other=0.0)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32) * scale[None, :] + shift[None, :]
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels"])
def rms_silu(x, pending, weight, out, pixels, channels, SILU: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Apply Qwen-Image's and Wan's norm in one pass. BLOCK covers all channels."""
    channel = tl.arange(0, BLOCK)
    offsets, inside = own_offsets(pixels, channels, TILE, BLOCK)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    if pending is not None:
        values += tl.load(pending + channel, channel < channels, other=0.0)[None, :]
    inverse = 1.0 / tl.maximum(tl.sqrt(tl.sum(values * values, 1)), 1e-12)
    values *= inverse[:, None] * tl.load(weight + channel, channel < channels, other=0.0)[None, :]
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)
