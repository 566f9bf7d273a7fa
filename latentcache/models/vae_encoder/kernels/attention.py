"""Attention as two kernels, each one matrix product. Logits exist only in float32 registers.

`score` stores the exponentials of each tile of logits, less that tile's own maximum, so that they fit 16 bits.
`mix` brings the tiles to their query's maximum as it reads them.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentcache.models.vae_encoder.kernels import tiles
from latentcache.models.vae_encoder.kernels.tiles import accumulate, own_tile
from latentcache.models.vae_encoder.operators import chunks

_QUERIES = 128  # in a tile
_MOST_SCORES = 2**28  # those of one 1024² image: 0.5 GB


def in_tiles(projected: Tensor, block: int, flush: bool = False) -> Tensor:
    """Compute attention. `block` is the width of both products' tiles: keys in the first, channels in the second."""
    count, tokens, channels = len(projected), projected.shape[1], projected.shape[2] // 3
    out, key_tiles = projected.new_empty((count, tokens, channels)), triton.cdiv(tokens, block)
    sizes = {"CHANNELS": channels, "QUERIES": _QUERIES, "BLOCK": block, "num_warps": 8, "num_stages": 3}

    def attend(images: Tensor, out: Tensor, first: int, queries: int) -> None:
        query_tiles = triton.cdiv(queries, _QUERIES)
        powers = images.new_empty((len(images), query_tiles * _QUERIES, key_tiles * block))
        maxima, sums = images.new_empty((2, len(images), key_tiles, query_tiles * _QUERIES), dtype=torch.float32)
        tiles.launch(
            score, (query_tiles * key_tiles, len(images)),
            images, powers, maxima, sums, tokens, first, query_tiles, DEPTH=tiles.depth_of(channels), **sizes,
        )  # fmt: skip
        shares = maxima.sub_(maxima.amax(1, keepdim=True)).exp_().to(images.dtype)
        tiles.launch(
            mix, (query_tiles * triton.cdiv(channels, block), len(images)),
            images, powers, shares, sums.mul_(shares).sum(1), out, tokens, first, query_tiles,
            DEPTH=64, FLUSH=flush, **sizes,
        )  # fmt: skip

    for images, queries in chunks(count, tokens, _MOST_SCORES, _QUERIES):
        attend(projected[images], out[images], queries.start, queries.stop - queries.start)
    return out


@triton.jit(do_not_specialize=["tokens", "first", "query_tiles"])
def score(
    projected, powers, maxima, sums, tokens, first, query_tiles,
    CHANNELS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    image, key_tiles = tl.program_id(1).to(tl.int64), tl.cdiv(tokens, BLOCK)
    # Eight rows of tiles advance together, so that the keys are read from the cache.
    down, across = tl.swizzle2d(tl.program_id(0) // key_tiles, tl.program_id(0) % key_tiles, query_tiles, key_tiles, 8)
    row, key, depth = down * QUERIES + tl.arange(0, QUERIES), across * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    # Beyond the last token it is read again, which spares the loop its masks.
    queries = projected + (image * tokens + tl.minimum(first + row, tokens - 1))[:, None] * (3 * CHANNELS)
    keys = projected + (image * tokens + tl.minimum(key, tokens - 1))[None, :] * (3 * CHANNELS) + CHANNELS
    logits = tl.zeros((QUERIES, BLOCK), tl.float32)
    for start in range(0, CHANNELS, DEPTH):
        logits = tl.dot(tl.load(queries + start + depth[None, :]), tl.load(keys + start + depth[:, None]), logits)
    maximum = tl.max(logits, 1)
    power = tl.where((key < tokens)[None, :], tl.exp(logits - maximum[:, None]), 0.0)
    rows = query_tiles * QUERIES
    offsets = (image * rows + row)[:, None] * (key_tiles * BLOCK) + key[None, :]
    tl.store(powers + offsets, power.to(powers.dtype.element_ty))
    slot = (image * key_tiles + across) * rows + row
    tl.store(maxima + slot, maximum)
    tl.store(sums + slot, tl.sum(power, 1))


@triton.jit(do_not_specialize=["tokens", "first", "query_tiles"])
def mix(
    projected, powers, shares, totals, out, tokens, first, query_tiles,
    CHANNELS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, FLUSH: tl.constexpr,
):  # fmt: skip
    image, _, row, channel = own_tile(CHANNELS, QUERIES, BLOCK)
    rows, key_tiles, depth = query_tiles * QUERIES, tl.cdiv(tokens, BLOCK), tl.arange(0, DEPTH)
    powers += (image * rows + row)[:, None] * (key_tiles * BLOCK) + depth[None, :]
    shares += image * key_tiles * rows + row
    values = projected + (image * tokens + depth)[:, None] * (3 * CHANNELS) + 2 * CHANNELS + channel[None, :] % CHANNELS
    total, share = tl.zeros((QUERIES, BLOCK), tl.float32), tl.load(shares)
    tl.assume(tokens > 0)
    for start in range(0, tokens, DEPTH):
        weights = tl.load(powers) * share[:, None]
        share = tl.load(shares + tl.minimum((start + DEPTH) // BLOCK, key_tiles - 1) * rows)  # a step ahead of its use
        total = accumulate(total, weights, tl.load(values, (depth < tokens - start)[:, None], other=0.0), FLUSH)
        powers += DEPTH
        values += DEPTH * 3 * CHANNELS
    total *= (1 / tl.load(totals + image * rows + row))[:, None]
    offsets = (image * tokens + first + row)[:, None] * CHANNELS + channel[None, :]
    inside = (first + row < tokens)[:, None] & (channel < CHANNELS)[None, :]
    tl.store(out + offsets, total.to(out.dtype.element_ty), inside)
