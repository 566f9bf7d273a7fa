"""3×3 convolutions on the CPU with a quarter of the multiplications: Winograd's F(4×4, 3×3).

A 6×6 tile of input and the filter are both evaluated at six points along each axis. There the convolution is 36
independent matrix products over channels, and interpolating them gives a 4×4 tile of output.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latentcache.models.vae_encoder.layers import Conv

# With infinity, the six points. These give half the rounding error of the usual 0, ±1, ±2.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
# Tiles in a strip, for each thread: enough for fast matrix products, few enough to stay in the cache.
_STRIP_TILES = 192


def _powers(count: int) -> Tensor:
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count)[-1:]])


_INPUT = torch.linalg.inv(_powers(6)).T.float().contiguous()
_FILTER = torch.kron(_powers(3), _powers(3)).float()
_OUTPUT = _powers(4).T.float().contiguous()


def suits(conv: Conv) -> bool:
    """With few channels the transforms cost more than they save."""
    weight = conv.weight
    wide = min(weight.shape[0], weight.shape[3]) >= 64
    return weight.is_cpu and weight.dtype == torch.float32 and weight.shape[1] == 3 and conv.stride == 1 and wide


class Winograd:
    def __init__(self, conv: Conv) -> None:
        outputs, _, _, inputs = conv.weight.shape
        self.filters = _empty(36, inputs, outputs)
        torch.mm(_FILTER, conv.weight.flatten(1).T.reshape(9, -1), out=self.filters.view(36, -1))
        self.bias = torch.zeros(outputs) if conv.bias is None else conv.bias

    def __call__(self, x: Tensor, prepare: Callable[[Tensor, Tensor], object], onto: Tensor | None) -> Tensor:
        """Convolve one (1, H, W, C) image strip by strip, adding the result to `onto` if that is given.

        `prepare(rows, out)` writes the convolution's input for some rows of `x`, so that input never exists whole.
        """
        _, height, width, inputs = x.shape
        outputs = self.filters.shape[2]
        across = -(-width // 4)
        strips = -(-height * across // (4 * _STRIP_TILES * torch.get_num_threads()))
        down = -(-height // (4 * strips))
        result = _empty(1, height, width, outputs) if onto is None else onto
        padded = torch.zeros(1, 4 * down + 2, 4 * across + 2, inputs)
        scratch = _empty(2, 36 * down * across * max(inputs, outputs))
        for top in range(0, height, 4 * down):
            rows = min(4 * down, height - top)
            first, last = max(top - 1, 0), min(top + rows + 1, height)
            prepare(x[:, first:last], padded[:, first - top + 1 : last - top + 1, 1 : width + 1])
            padded[:, last - top + 1 :] = 0
            strip = self._convolve(padded[0, : -(-rows // 4) * 4 + 2], scratch)[:rows, :width]
            target = result[0, top : top + rows]
            target.copy_(strip) if onto is None else target.add_(strip)
        return result

    def _convolve(self, padded: Tensor, scratch: Tensor) -> Tensor:
        """Each step reads one half of the scratch space and writes the other."""

        def half(which: int, *shape: int) -> Tensor:
            return scratch[which, : np.prod(shape)].view(shape)

        tiles = padded.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2)
        _, _, down, across, inputs = tiles.shape
        count, outputs = down * across, self.filters.shape[2]
        x = half(0, *tiles.shape).copy_(tiles)
        x = torch.mm(_INPUT, x.view(6, -1), out=half(1, 6, 6 * count * inputs))
        x = torch.bmm(_INPUT.expand(6, 6, 6), x.view(6, 6, -1), out=half(0, 6, 6, count * inputs))
        x = torch.bmm(x.view(36, count, inputs), self.filters, out=half(1, 36, count, outputs))
        x = torch.mm(_OUTPUT, x.view(6, -1), out=half(0, 4, 6 * count * outputs))
        x = torch.bmm(_OUTPUT.expand(4, 4, 6), x.view(4, 6, -1), out=half(1, 4, 4, count * outputs))
        x = x.view(4, 4, down, across, outputs).permute(2, 0, 3, 1, 4)
        return torch.add(x, self.bias, out=half(0, *x.shape)).view(4 * down, 4 * across, outputs)


def _empty(*shape: int) -> Tensor:
    """numpy asks Linux for huge pages and torch does not. Faulting in small ones is slow."""
    return torch.from_numpy(np.empty(shape, np.float32))
