"""Triton kernels on contiguous (B, pixels, C) tensors. All arithmetic is float32, and all offsets are 64-bit.

A GroupNorm takes three steps. Whichever kernel last touches an activation (`convolve` or `finish`) records the moments
of each tile, `group_affine` merges them, and `affine_silu` applies the result. Sizes are never compile-time constants,
so a new bucket compiles nothing.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl


@triton.jit
def _tile(CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """This program's image, tile, pixels and channels. Neighbouring programs share pixels, and so the cache."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) // blocks
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(1).to(tl.int64), tile, tile * TILE + tl.arange(0, TILE), channel


@triton.jit
def _epilogue(
    values, bias, residual, out, moments, pixels, CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr
):
    """Add the bias and the residual to a tile, store it and record its moments. Any of the four may be None."""
    image, tile, pixel, channel = _tile(CHANNELS, TILE, BLOCK)
    offsets = (image * pixels + pixel)[:, None] * CHANNELS + channel[None, :]
    inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    if bias is not None:
        values += tl.load(bias + channel, channel < CHANNELS, other=0.0)[None, :]
    if residual is not None:
        values += tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if out is not None:
        tl.store(out + offsets, values.to(out.dtype.element_ty), inside)
    if moments is not None:
        # Deviations from the tile's own mean: a sum of plain squares would cancel when the mean is large.
        mean = tl.sum(tl.where(inside, values, 0.0), 0) / tl.minimum(pixels - tile * TILE, TILE).to(tl.float32)
        deviations = tl.where(inside, values - mean[None, :], 0.0)
        slot = moments + (image * tl.cdiv(pixels, TILE) + tile) * (2 * CHANNELS) + channel
        tl.store(slot, mean, channel < CHANNELS)
        tl.store(slot + CHANNELS, tl.sum(deviations * deviations, 0), channel < CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def finish(x, bias, residual, out, moments, pixels, CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """The epilogue alone, after a convolution that cuDNN ran."""
    image, _, pixel, channel = _tile(CHANNELS, TILE, BLOCK)
    offsets = (image * pixels + pixel)[:, None] * CHANNELS + channel[None, :]
    inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    _epilogue(values, bias, residual, out, moments, pixels, CHANNELS, TILE, BLOCK)


@triton.jit(do_not_specialize=["height", "width"])
def convolve(
    x, weight, bias, residual, out, moments, height, width,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A 3×3 convolution at stride 1 as an implicit matrix product, DEPTH inputs a step, with the epilogue."""
    image, _, pixel, channel = _tile(CHANNELS, TILE, BLOCK)
    row, column = pixel // width, pixel % width
    depth = tl.arange(0, DEPTH)
    centres = x + (image * height * width + pixel)[:, None] * INPUTS + depth[None, :]
    filters = weight + (channel % CHANNELS)[None, :] * (9 * INPUTS) + depth[:, None]
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for step in range(9 * INPUTS // DEPTH):
        tap = step * DEPTH // INPUTS
        down, across = tap // 3 - 1, tap % 3 - 1
        inside = (row + down >= 0) & (row + down < height) & (column + across >= 0) & (column + across < width)
        offset = (down * width + across) * INPUTS + step % (INPUTS // DEPTH) * DEPTH
        total = tl.dot(tl.load(centres + offset, inside[:, None], other=0.0), tl.load(filters + step * DEPTH), total)
    _epilogue(total, bias, residual, out, moments, height * width, CHANNELS, TILE, BLOCK)


@triton.jit(do_not_specialize=["pixels"])
def group_affine(
    moments, weight, bias, pending, affine, pixels, eps,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Merge one group's tiles into each channel's scale and shift. `pending` is a bias that the values still lack."""
    image = tl.program_id(1).to(tl.int64)
    member = tl.arange(0, BLOCK) < GROUP
    channel = tl.program_id(0) * GROUP + tl.arange(0, BLOCK)
    tiles = tl.cdiv(pixels, TILE)
    count, mean, squares = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    start = tl.zeros((), tl.int32)
    while start < tiles:  # Triton 3.6's interpreter cannot run a `for` whose bound is an argument
        tile = start + tl.arange(0, STEP)
        inside = (tile < tiles)[:, None] & member[None, :]
        slots = moments + (image * tiles + tile)[:, None] * (2 * CHANNELS) + channel[None, :]
        counts = tl.where(inside, tl.minimum(pixels - tile * TILE, TILE).to(tl.float32)[:, None], 0.0)
        means = tl.load(slots, inside, other=0.0)
        new_count = count + tl.sum(counts)
        new_mean = mean + tl.sum(counts * (means - mean)) / new_count
        spread = tl.load(slots + CHANNELS, inside, other=0.0) + counts * (means - new_mean) * (means - new_mean)
        squares += tl.sum(spread) + count * (mean - new_mean) * (mean - new_mean)
        count, mean = new_count, new_mean
        start += STEP
    scale = tl.load(weight + channel, member, other=0.0) / tl.sqrt(squares / count + eps)
    shift = tl.load(bias + channel, member, other=0.0) - mean * scale
    if pending is not None:
        shift += tl.load(pending + channel, member, other=0.0) * scale
    tl.store(affine + image * (2 * CHANNELS) + channel, scale, member)
    tl.store(affine + image * (2 * CHANNELS) + CHANNELS + channel, shift, member)


@triton.jit(do_not_specialize=["pixels"])
def affine_silu(
    x, affine, out, pixels, SILU: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr
):
    image, _, pixel, channel = _tile(CHANNELS, TILE, BLOCK)
    offsets = (image * pixels + pixel)[:, None] * CHANNELS + channel[None, :]
    inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    scale = tl.load(affine + image * (2 * CHANNELS) + channel, channel < CHANNELS, other=0.0)
    shift = tl.load(affine + image * (2 * CHANNELS) + CHANNELS + channel, channel < CHANNELS, other=0.0)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32) * scale[None, :] + shift[None, :]
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels"])
def rms_silu(
    x, pending, weight, out, pixels, SILU: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr
):
    """Qwen-Image's and Wan's norm in one pass. BLOCK covers all channels."""
    image, _, pixel, channel = _tile(CHANNELS, TILE, BLOCK)
    offsets = (image * pixels + pixel)[:, None] * CHANNELS + channel[None, :]
    inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    if pending is not None:
        values += tl.load(pending + channel, channel < CHANNELS, other=0.0)[None, :]
    inverse = 1.0 / tl.maximum(tl.sqrt(tl.sum(values * values, 1)), 1e-12)
    values *= inverse[:, None] * tl.load(weight + channel, channel < CHANNELS, other=0.0)[None, :]
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)
