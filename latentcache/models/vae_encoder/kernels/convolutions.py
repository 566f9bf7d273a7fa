"""Convolutions that also add the bias and the residual, and record the moments for the next GroupNorm."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentcache.models.vae_encoder.kernels import tiles
from latentcache.models.vae_encoder.kernels.tiles import accumulate, own_offsets, own_position, own_tile
from latentcache.models.vae_encoder.layers import Conv, Features

_TILE = 128  # pixels in a run
_COLUMNS = 16  # of a patch


def in_cudnn(x: Tensor, conv: Conv, onto: Tensor | None) -> Features:
    """torch would add the bias in a pass of its own. Here it joins the residual's pass, or waits for the norm."""
    y = conv(x, with_bias=False)
    moments = tiles.empty_moments(y, 1, _TILE) if conv.measured else None
    out = y if onto is not None or (conv.bias is not None and not conv.inner) else None
    if conv.wide:
        out = torch.empty_like(y, dtype=torch.float32)
    if out is not None or moments is not None:
        block, pixels = min(64, triton.next_power_of_2(y.shape[3])), y.shape[1] * y.shape[2]
        arguments = y, conv.bias, onto, out, moments and moments.values, pixels
        tiles.launch_over(y, _TILE, block, finish, *arguments, num_warps=8)
    return Features(y, conv.bias, moments) if out is None else Features(out, None, moments)


def in_runs(
    x: Tensor, conv: Conv, onto: Tensor | None,
    depth: int = 64, stages: int = 3, flush: bool = False, registers: int | None = None,
) -> Features:  # fmt: skip
    """Convolve 3×3 at stride 1, on runs of pixels that the threads load. `registers` caps each thread's."""
    _, height, width, inputs = x.shape
    y, depth = _output(x, conv), min(depth, tiles.depth_of(inputs))
    moments = tiles.empty_moments(y, 1, _TILE) if conv.measured else None
    tiles.launch_over(
        y, _TILE, min(128, max(16, triton.next_power_of_2(y.shape[3]))), convolve_runs,
        x, conv.weight, conv.bias, onto, y, moments and moments.values, height, width,
        9 * conv.frames * inputs // depth, FRAMES=conv.frames, INPUTS=inputs, DEPTH=depth, FLUSH=flush,
        num_warps=8, num_stages=stages, maxnreg=registers,
    )  # fmt: skip
    return Features(y, None, moments)


def in_patches(
    x: Tensor, conv: Conv, onto: Tensor | None,
    pixels: int, block: int, stages: int, flush: bool = False, registers: int | None = None,
) -> Features:  # fmt: skip
    """Convolve 3×3 at stride 1, on patches of `pixels` pixels and `block` channels, which the GPU's TMA copies."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # from Triton 3.4 on

    _, height, width, inputs = x.shape
    channels, rows, depth = len(conv.weight), pixels // _COLUMNS, tiles.depth_of(inputs)
    y = _output(x, conv)
    moments = tiles.empty_moments(y, rows, _COLUMNS) if conv.measured else None

    def patches(tensor: Tensor | None, channels: int) -> object:
        if tensor is None:
            return None
        # torch gives a side of one any stride, but a descriptor needs them all aligned.
        with_plain_strides = tensor.view(-1).view(tensor.shape)
        return TensorDescriptor.from_tensor(with_plain_strides, [1, rows, _COLUMNS, channels])

    filters = TensorDescriptor.from_tensor(conv.weight.flatten(1), [block, depth])
    programs = triton.cdiv(height, rows) * triton.cdiv(width, _COLUMNS) * triton.cdiv(channels, block)
    tiles.launch(
        convolve_patches, (programs, len(y)),
        patches(x, depth), filters, conv.bias, patches(onto, block), patches(y, block),
        moments and moments.values, height, width, inputs, channels,
        FRAMES=conv.frames, ROWS=rows, COLUMNS=_COLUMNS, DEPTH=depth, BLOCK=block, FLUSH=flush,
        num_warps=8, num_stages=stages, maxnreg=registers,
    )  # fmt: skip
    return Features(y, None, moments)


def _output(x: Tensor, conv: Conv) -> Tensor:
    shape = len(x) - conv.frames + 1, *x.shape[1:3], conv.outputs
    return x.new_empty(shape, dtype=torch.float32 if conv.wide else None)


@triton.jit(do_not_specialize=["pixels"])
def finish(x, bias, residual, out, moments, pixels, channels, TILE: tl.constexpr, BLOCK: tl.constexpr):
    offsets, inside = own_offsets(pixels, channels, TILE, BLOCK)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    _finish_run(values, bias, residual, out, moments, pixels, channels, TILE, BLOCK, 1)


@triton.jit(do_not_specialize=["height", "width"])
def convolve_runs(
    x, weight, bias, residual, out, moments, height, width, steps, channels, FRAMES: tl.constexpr,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, FLUSH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Convolve as an implicit matrix product, DEPTH inputs of one tap a step."""
    image, tile, pixel, channel = own_tile(channels, TILE, BLOCK, FRAMES)
    row, column, depth = pixel // width, pixel % width, tl.arange(0, DEPTH)
    # Few registers for the loop: one pointer to the run, 32-bit offsets, and for each pixel a bit for each tap.
    x += (image * height * width + tile * TILE) * INPUTS
    centres = tl.arange(0, TILE)[:, None] * INPUTS + depth[None, :]
    filters = tl.minimum(channel, channels - 1)[None, :] * (9 * FRAMES * INPUTS) + depth[:, None]
    in_rows = tl.where(row < height, 0o070 + (row > 0) * 0o007 + (row + 1 < height) * 0o700, 0)
    taps_inside = in_rows & (0o222 + (column > 0) * 0o111 + (column + 1 < width) * 0o444)
    total = tl.zeros((TILE, BLOCK), tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):  # were this a constant, short loops would be unrolled, and spill
        tap, frame, start = step % 9, step // 9 % FRAMES, step // (9 * FRAMES) * DEPTH
        shift = ((tap // 3 - 1) * width + tap % 3 - 1) * INPUTS + start
        if FRAMES > 1:
            shift += tl.cast(frame * height * width, tl.int64) * INPUTS
        pixels = tl.load(x + shift + centres, (taps_inside >> tap & 1)[:, None] == 1, other=0.0)
        total = accumulate(total, pixels, tl.load(weight + ((9 * frame + tap) * INPUTS + start) + filters), FLUSH)
    _finish_run(total, bias, residual, out, moments, height * width, channels, TILE, BLOCK, FRAMES)


@triton.jit(do_not_specialize=["height", "width"])
def convolve_patches(
    x, weight, bias, residual, out, moments, height, width, inputs, channels, FRAMES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, FLUSH: tl.constexpr,
):  # fmt: skip
    """Convolve likewise through descriptors, which read zeros beyond an image's edges and write nothing there."""
    image, patch, first = own_position(channels, BLOCK, FRAMES)
    across = tl.cdiv(width, COLUMNS)
    top, left = patch // across * ROWS, patch % across * COLUMNS
    # Transposed: as the left factor, a reshaped patch would pass through registers on its way to the tensor cores.
    total = tl.zeros((BLOCK, ROWS * COLUMNS), tl.float32)
    steps = 9 * FRAMES * (inputs // DEPTH)
    tl.assume(steps > 0)  # in a loop that might not run, ptxas 12.8 makes Hopper wait for each product
    for step in range(steps):
        tap, frame, start = step % 9, step // 9 % FRAMES, step // (9 * FRAMES) * DEPTH
        pixels = x.load([image + frame, top + tap // 3 - 1, left + tap % 3 - 1, start]).reshape(ROWS * COLUMNS, DEPTH)
        total = accumulate(total, weight.load([first, (9 * frame + tap) * inputs + start]), pixels.T, FLUSH)

    values, channel = total.T, first + tl.arange(0, BLOCK)
    if bias is not None:
        values += tl.load(bias + channel, channel < channels, other=0.0)[None, :]
    if residual is not None:
        values += residual.load([image, top, left, first]).reshape(ROWS * COLUMNS, BLOCK).to(tl.float32)
    out.store([image, top, left, first], values.to(out.dtype).reshape(1, ROWS, COLUMNS, BLOCK))
    if moments is not None:
        rows, columns = tl.minimum(height - top, ROWS), tl.minimum(width - left, COLUMNS)
        pixel = tl.arange(0, ROWS * COLUMNS)
        inside = (pixel // COLUMNS < rows) & (pixel % COLUMNS < columns)
        slot = moments + (image.to(tl.int64) * tl.cdiv(height, ROWS) * across + patch) * (2 * channels)
        _record_moments(values, inside, rows * columns, slot, channel, channels)


@triton.jit
def _finish_run(
    values, bias, residual, out, moments, pixels, channels,
    TILE: tl.constexpr, BLOCK: tl.constexpr, FRAMES: tl.constexpr,
):  # fmt: skip
    """Add the bias and the residual to a tile, store it and record its moments. Any of the four may be None."""
    image, tile, pixel, channel = own_tile(channels, TILE, BLOCK, FRAMES)
    offsets, inside = own_offsets(pixels, channels, TILE, BLOCK, FRAMES)
    if bias is not None:
        values += tl.load(bias + channel, channel < channels, other=0.0)[None, :]
    if residual is not None:
        values += tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if out is not None:
        tl.store(out + offsets, values.to(out.dtype.element_ty), inside)
    if moments is not None:
        slot = moments + (image * tl.cdiv(pixels, TILE) + tile) * (2 * channels)
        _record_moments(values, pixel < pixels, tl.minimum(pixels - tile * TILE, TILE), slot, channel, channels)


@triton.jit
def _record_moments(values, inside, count, slot, channel, channels):
    """Store each channel's mean and squared deviations over the `count` pixels that are `inside` the image."""
    # Deviations from the tile's own mean: a sum of plain squares would cancel when the mean is large.
    mean = tl.sum(tl.where(inside[:, None], values, 0.0), 0) / count.to(tl.float32)
    deviations = tl.where(inside[:, None], values - mean[None, :], 0.0)
    tl.store(slot + channel, mean, channel < channels)
    tl.store(slot + channels + channel, tl.sum(deviations * deviations, 0), channel < channels)
