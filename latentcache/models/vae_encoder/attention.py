"""Attention with one wide head, on torch's operators.

Each function maps (B, tokens, 3C), which holds the scaled queries, the keys and the values, to (B, tokens, C).
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

_MOST_LOGITS = 2**26  # 0.25 GB
# Spread over many tokens, weights that sum to 1 would be subnormal in float16.
_GAIN = 2.0**14


def in_sdpa(projected: Tensor) -> Tensor:
    """torch's own. The head is too wide for its flash and cuDNN kernels, so on CUDA it takes a slower one."""
    query, key, value = projected[:, None].chunk(3, dim=-1)
    return functional.scaled_dot_product_attention(query, key, value, scale=1.0)[:, 0].contiguous()


def in_products(projected: Tensor) -> Tensor:
    """Two matrix products with float32 logits, for a few queries at a time."""
    query, key, value = projected.chunk(3, dim=-1)
    out = query.new_empty(query.shape)
    for images, queries in chunks(len(query), query.shape[1], _MOST_LOGITS):
        weights = _product(query[images, queries], key[images].mT).softmax(2)
        if out.dtype == torch.float32:
            out[images, queries] = _product(weights, value[images])
        else:
            weights = torch.mul(weights, _GAIN, out=torch.empty_like(weights, dtype=out.dtype))
            out[images, queries] = _product(weights, value[images]).div_(_GAIN)
        del weights  # before the next logits are made
    return out


def chunks(count: int, tokens: int, most: int, multiple: int = 1) -> Iterator[tuple[slice, slice]]:
    """Runs of images, or of one image's queries, with about `most` logits each. Queries go in `multiple`s."""
    images, runs = max(1, most // tokens**2), -(-(tokens**2) // most)
    queries = -(-tokens // (runs * multiple)) * multiple
    for image in range(0, count, images):
        for query in range(0, tokens, queries):
            yield slice(image, image + images), slice(query, min(query + queries, tokens))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float32. Only on CUDA, from torch 2.8 on, can 16-bit factors give that without being widened first."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
