"""The fused encoder's steps on our Triton kernels."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from latentcache.models.encoder import kernels
from latentcache.models.encoder.layers import Conv, Features, GroupNorm, Norm
from latentcache.models.encoder.operators import Operators

log = logging.getLogger(__name__)

TILE = 128  # pixels that share one record of moments
_ELEMENTS = 4096  # what one program of a streaming kernel holds: 32 values in each of 128 threads
_RACE_ELEMENTS = 2**26


class TritonOperators(Operators):
    """`own_convolutions` says whether our kernel or cuDNN runs the 3×3 convolutions. None times both on the device."""

    channel_multiple = 16  # the least depth of a tensor-core product

    def __init__(self, own_convolutions: bool | None = None) -> None:
        self._own_convolutions = own_convolutions
        self._winners: dict[tuple[object, ...], bool] = {}

    def normalise(self, x: Features, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
        count, height, width, channels = x.values.shape
        pixels, out = height * width, torch.empty_like(x.values, dtype=dtype)
        if isinstance(norm, GroupNorm):
            affine = out.new_empty((count, 2, channels), dtype=torch.float32)
            group = channels // norm.groups
            block = next_power_of_2(group)
            launch(
                kernels.group_affine, (norm.groups, count),
                x.moments, norm.weight, norm.bias, x.bias, affine, pixels, norm.eps,
                CHANNELS=channels, GROUP=group, TILE=TILE, BLOCK=block, STEP=max(1, _ELEMENTS // block), num_warps=8,
            )  # fmt: skip
            block = min(128, next_power_of_2(channels))
            _over(out, _ELEMENTS // block, block, kernels.affine_silu, x.values, affine, out, pixels, SILU=norm.silu)
        else:
            block = next_power_of_2(channels)
            tile = max(1, _ELEMENTS // block)
            _over(out, tile, block, kernels.rms_silu, x.values, x.bias, norm.weight, out, pixels, SILU=norm.silu)
        return out

    def convolve(self, x: Features, conv: Conv, norm: Norm | None = None, onto: Tensor | None = None) -> Features:
        convolve = _in_triton if self._prefers_own(conv, onto is not None) else _in_cudnn
        return convolve(x.values if norm is None else self.normalise(x, norm, conv.weight.dtype), conv, onto)

    def _prefers_own(self, conv: Conv, residual: bool) -> bool:
        weight = conv.weight
        if weight.shape[1] != 3 or conv.stride != 1 or weight.shape[3] % 16:
            return False
        if self._own_convolutions is not None:
            return self._own_convolutions
        kind = (weight.shape, residual, conv.measured, conv.wide)
        if kind not in self._winners:
            eligible = (
                weight.is_cuda and weight.itemsize == 2 and torch.cuda.get_device_capability(weight.device)[0] >= 8
            )
            self._winners[kind] = eligible and weight.shape[0] >= 64 and own_kernel_wins(conv, residual)
        return self._winners[kind]


def launch(kernel: Any, grid: tuple[int, int], *arguments: object, **constants: object) -> None:
    """Every kernel starts here, where it can also be counted or compiled for another device."""
    kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def _over(out: Tensor, tile: int, block: int, kernel: Any, *arguments: object, **constants: object) -> None:
    """Launch one program for each `tile` pixels and `block` channels of `out`."""
    count, height, width, channels = out.shape
    grid = cdiv(height * width, tile) * cdiv(channels, block), count
    launch(kernel, grid, *arguments, CHANNELS=channels, TILE=tile, BLOCK=block, **constants)


def _moments_for(y: Tensor, conv: Conv) -> Tensor | None:
    count, height, width, channels = y.shape
    return y.new_empty((count, cdiv(height * width, TILE), 2, channels), dtype=torch.float32) if conv.measured else None


def _in_cudnn(x: Tensor, conv: Conv, onto: Tensor | None) -> Features:
    """torch would add the bias in a pass of its own. Here it joins the residual's pass, or waits for the norm."""
    y = conv(x, with_bias=False)
    moments = _moments_for(y, conv)
    out = y if onto is not None or (conv.bias is not None and not conv.inner) else None
    if conv.wide:
        out = torch.empty_like(y, dtype=torch.float32)
    if out is not None or moments is not None:
        block = min(64, next_power_of_2(y.shape[3]))
        _over(y, TILE, block, kernels.finish, y, conv.bias, onto, out, moments, y.shape[1] * y.shape[2], num_warps=8)
    return Features(y, conv.bias, moments) if out is None else Features(out, None, moments)


def _in_triton(x: Tensor, conv: Conv, onto: Tensor | None) -> Features:
    """Bias, residual and moments are all dealt with while the tile is still in registers."""
    count, height, width, inputs = x.shape
    y = x.new_empty((count, height, width, len(conv.weight)), dtype=torch.float32 if conv.wide else None)
    moments = _moments_for(y, conv)
    depth = next(depth for depth in (64, 32, 16) if inputs % depth == 0)
    block = min(128, max(16, next_power_of_2(y.shape[3])))
    _over(
        y, TILE, block, kernels.convolve, x, conv.weight, conv.bias, onto, y, moments, height, width,
        INPUTS=inputs, DEPTH=depth, num_warps=8, num_stages=3,
    )  # fmt: skip
    return Features(y, None, moments)


def own_kernel_wins(conv: Conv, residual: bool) -> bool:
    """Whether our convolution agrees with cuDNN's and beats it, on activations too large for the device's cache."""
    outputs, _, _, inputs = conv.weight.shape
    shape = (1, max(1, _RACE_ELEMENTS // (512 * max(inputs, outputs))), 512)
    generator = torch.Generator(conv.weight.device).manual_seed(0)
    try:
        x = conv.weight.new_empty((*shape, inputs)).uniform_(-1, 1, generator=generator)
        onto = x.new_zeros((*shape, outputs)) if residual else None
        # The last rows alone are compared, to keep float32 copies small.
        ours, theirs = _in_triton(x, conv, onto).values[:, -8:].float(), conv(x)[:, -8:].float()
        if not (ours - theirs).norm() <= 0.02 * theirs.norm():
            return False
        return _milliseconds(lambda: _in_triton(x, conv, onto)) < 0.97 * _milliseconds(lambda: _in_cudnn(x, conv, onto))
    except Exception:  # too little shared memory, say: cuDNN will do
        log.debug("The Triton convolution does not run on this device.", exc_info=True)
        return False


def _milliseconds(run: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
    for mark in marks:
        run()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks))
