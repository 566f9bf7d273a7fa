"""3×3 convolutions on the CPU with a quarter of the multiplications: Winograd's F(4×4, 3×3).

A 6×6 tile of input and the filter are both evaluated at six points along each axis. There the convolution is 36
independent matrix products over channels, and interpolating them gives a 4×4 tile of output. Where the filter
reads three frames, each frame is evaluated once, and three products are summed before one interpolation.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle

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
    weight, wide = conv.weight, min(conv.outputs, conv.inputs) >= 64
    return weight.is_cpu and weight.dtype == torch.float32 and conv.side == 3 and conv.stride == 1 and wide


class Winograd:
    def __init__(self, conv: Conv) -> None:
        self.filters = _empty(36, conv.frames, conv.inputs, conv.outputs)
        taps = conv.weight.reshape(conv.outputs, conv.frames, 9, conv.inputs).permute(2, 1, 3, 0)
        torch.mm(_FILTER, taps.reshape(9, -1), out=self.filters.view(36, -1))
        self.bias = torch.zeros(conv.outputs) if conv.bias is None else conv.bias

    def __call__(
        self,
        x: Tensor,
        prepare: Callable[[Tensor, Tensor], object],
        onto: Tensor | None,
        earlier: Sequence[Tensor] = (),
    ) -> Tensor:
        """Convolve an image or a run of frames strip by strip, adding the result to `onto` if that is given.

        `prepare(rows, out)` writes the convolution's input for some rows of `x`, so that input never exists whole.
        `earlier` has that input for the frames before `x`. Without them those are zeros.
        """
        (count, height, width, _), (_, frames, inputs, outputs) = x.shape, self.filters.shape
        across = -(-width // 4)
        strips = -(-height * across // (4 * _STRIP_TILES * torch.get_num_threads()))
        down = -(-height // (4 * strips))
        result = _empty(count, height, width, outputs) if onto is None else onto
        padded = torch.zeros(1, 4 * down + 2, 4 * across + 2, inputs)
        # Room for each frame that the filter reads, and two to work in. A lone frame's is free once it is multiplied.
        *kept, scratch, spare = _empty(frames + 1 + (frames > 1), 36 * down * across * max(inputs, outputs))
        for top in range(0, height, 4 * down):
            rows = min(4 * down, height - top)
            first, last = max(top - 1, 0), min(top + rows + 1, height)
            padded[:, last - top + 1 :] = 0
            evaluated: deque[Tensor] = deque(maxlen=frames)
            inside = padded[:, first - top + 1 : last - top + 1, 1 : width + 1]
            tiled, places = padded[0, : -(-rows // 4) * 4 + 2], cycle(kept or [spare])
            for frame in earlier:
                inside.copy_(frame[:, first:last])
                evaluated.append(_evaluate(tiled, next(places), scratch))
            for frame, target in zip(x.split(1), result[:, top : top + rows], strict=True):
                prepare(frame[:, first:last], inside)
                evaluated.append(_evaluate(tiled, next(places), scratch))
                strip = self._interpolate(self._multiply(evaluated, scratch), across, spare)[:rows, :width]
                target.copy_(strip) if onto is None else target.add_(strip)
        return result

    def _multiply(self, evaluated: deque[Tensor], place: Tensor) -> Tensor:
        total = _part(place, 36, evaluated[0].shape[1], self.filters.shape[3])
        for tap, (tiles, filters) in enumerate(zip(evaluated, self.filters.unbind(1)[-len(evaluated) :], strict=True)):
            total.baddbmm_(tiles, filters, beta=min(tap, 1))
        return total

    def _interpolate(self, products: Tensor, across: int, spare: Tensor) -> Tensor:
        """Each step writes over what the step before it read."""
        _, count, outputs = products.shape
        x = torch.mm(_OUTPUT, products.view(6, -1), out=_part(spare, 4, 6 * count * outputs))
        x = torch.bmm(_OUTPUT.expand(4, 4, 6), x.view(4, 6, -1), out=_part(products, 4, 4, count * outputs))
        x = x.view(4, 4, -1, across, outputs).permute(2, 0, 3, 1, 4)
        return torch.add(x, self.bias, out=_part(spare, *x.shape)).view(-1, 4 * across, outputs)


def _evaluate(padded: Tensor, place: Tensor, scratch: Tensor) -> Tensor:
    """A strip's tiles at the 36 points, as (36, tiles, C) in `place`."""
    tiles = padded.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2)
    x = _part(place, *tiles.shape).copy_(tiles).view(6, -1)
    x = torch.mm(_INPUT, x, out=_part(scratch, *x.shape)).view(6, 6, -1)
    return torch.bmm(_INPUT.expand(6, 6, 6), x, out=_part(place, *x.shape)).view(36, -1, padded.shape[2])


def _part(space: Tensor, *shape: int) -> Tensor:
    return space.view(-1)[: math.prod(shape)].view(shape)


def _empty(*shape: int) -> Tensor:
    """numpy asks Linux for huge pages and torch does not. Faulting in small ones is slow."""
    return torch.from_numpy(np.empty(shape, np.float32))
