"""What the kernels share: how an activation is cut into tiles, and how a program finds its own."""

# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentcache.models.vae_encoder.layers import Moments


def launch(kernel: Any, grid: tuple[int, int], *arguments: object, **constants: object) -> None:
    """Start a kernel. Every one starts here, where it can also be counted or compiled for another device."""
    kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def launch_over(out: Tensor, tile: int, block: int, kernel: Any, *arguments: object, **constants: object) -> None:
    """Launch a program for each `tile` pixels and `block` channels of `out`. The channel count ends the arguments."""
    count, height, width, channels = out.shape
    grid = triton.cdiv(height * width, tile) * triton.cdiv(channels, block), count
    launch(kernel, grid, *arguments, channels, TILE=tile, BLOCK=block, **constants)


def empty_moments(out: Tensor, rows: int, columns: int) -> Moments:
    """Room for the moments of `out`. Tiles of one row run on from each row of the image to the next."""
    count, height, width, channels = out.shape
    height, width = (1, height * width) if rows == 1 else (height, width)
    tiles = triton.cdiv(height, rows) * triton.cdiv(width, columns)
    return Moments(out.new_empty((count, tiles, 2, channels), dtype=torch.float32), height, width, rows, columns)


def depth_of(channels: int) -> int:
    """Return how many channels a matrix product takes in one step. They must be a multiple of 16."""
    return next(depth for depth in (64, 32, 16) if channels % depth == 0)


@triton.jit
def own_position(channels, BLOCK: tl.constexpr, FRAMES: tl.constexpr):
    """Return this program's image, tile and first channel. Neighbouring programs share pixels, and so the cache.

    Where a kernel reads several FRAMES, that makes neighbours of one tile's programs in every frame.
    """
    blocks = (channels + BLOCK - 1) // BLOCK
    image, tile = tl.program_id(1), tl.program_id(0) // blocks
    if FRAMES > 1:
        turn = image * (tl.num_programs(0) // blocks) + tile
        image, tile = turn % tl.num_programs(1), turn // tl.num_programs(1)
    return image, tile, tl.program_id(0) % blocks * BLOCK


@triton.jit
def own_tile(channels, TILE: tl.constexpr, BLOCK: tl.constexpr, FRAMES: tl.constexpr = 1):
    """Return this program's image, tile, pixels and channels."""
    image, tile, first = own_position(channels, BLOCK, FRAMES)
    return image.to(tl.int64), tile, tile * TILE + tl.arange(0, TILE), first + tl.arange(0, BLOCK)


@triton.jit
def own_offsets(pixels, channels, TILE: tl.constexpr, BLOCK: tl.constexpr, FRAMES: tl.constexpr = 1):
    """Return the offsets of this program's tile in an activation, and a mask of those that exist."""
    image, tile, pixel, channel = own_tile(channels, TILE, BLOCK, FRAMES)
    start = (image * pixels + tile * TILE) * channels  # the only product in 64 bits
    offsets = start + (tl.arange(0, TILE)[:, None] * channels + channel[None, :])
    return offsets, (pixel < pixels)[:, None] & (channel < channels)[None, :]


@triton.jit
def accumulate(total, left, right, FLUSH: tl.constexpr):
    """Return `total + left @ right`. FLUSH sums this one step in float16, which a GeForce card does twice as fast."""
    if FLUSH:
        total += tl.dot(left, right, out_dtype=tl.float16).to(tl.float32)
    else:
        total = tl.dot(left, right, total)
    return total
