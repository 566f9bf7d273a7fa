"""3×3 convolutions on the CPU with a fifth of the multiplications: Winograd's F(6×6, 3×3), or F(4×4, 3×3).

An 8×8 tile of input and the filter are both evaluated at eight points along each axis. There the convolution is 64
independent matrix products over channels, and interpolating them gives a 6×6 tile of output. Where the filter
reads three frames, each frame is evaluated once, and three products are summed before one interpolation. At stride 2,
nine points give a 4×4 tile, with 56% of the multiplications.

Each transform is a matrix product along one axis, whose strides pick out the tiles. Nothing is gathered or scattered.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentcache.models.vae_encoder.arena import Arena
from latentcache.models.vae_encoder.layers import Conv

Prepare = Callable[[Tensor, Tensor, int], object]  # from some rows, into the second tensor; and which image they are of

# Tiles in a strip, for each thread: enough for fast matrix products, few enough to stay in the cache.
_STRIP_TILES = 80
# Making the filters takes as long as multiplying this many tiles by them.
_FILTER_TILES = 40


@dataclass(frozen=True, eq=False)
class Algorithm:
    """Along one axis, `outputs @ ((inputs @ x) * (filters @ w))` is a tile of the convolution of `x` by `w`."""

    inputs: Tensor
    filters: Tensor
    outputs: Tensor

    @property
    def tile(self) -> int:
        return len(self.outputs)

    @property
    def points(self) -> int:
        return len(self.inputs)


def _toom_cook(points: Sequence[float], taps: int = 3) -> Algorithm:
    """Evaluate at these points and at infinity."""

    def powers(count: int) -> Tensor:
        finite = torch.tensor(points, dtype=torch.float64)[:, None] ** torch.arange(count)
        return torch.cat([finite, torch.eye(count)[-1:]])

    size = len(points) + 1
    return Algorithm(torch.linalg.inv(powers(size)).T, powers(taps), powers(size - taps + 1).T)


def _polyphase(outer: Algorithm) -> Algorithm:
    """Return an algorithm for stride 2, where the outer two taps see the even inputs and the middle one the odd."""
    size, even = outer.points + outer.tile, slice(outer.points)
    inputs, filters = outer.inputs.new_zeros(size, size), outer.inputs.new_zeros(size, 3)
    inputs[even, ::2], filters[even, ::2] = outer.inputs, outer.filters
    inputs[outer.points :, 1::2], filters[outer.points :, 1] = torch.eye(outer.tile), 1
    return Algorithm(inputs, filters, torch.cat([outer.outputs, torch.eye(outer.tile)], dim=1))


# These points round least: to 1.4e-6 with tiles of 4, and 4e-6 with tiles of 6. Tiles of 8 would round to 2e-5.
# The first is 1, since a value there reaches every output of the tile unchanged, as the bias must.
SMALL = _toom_cook([1, -1, 0, 0.5, -2])
LARGE = _toom_cook([1, -1, 0, 0.5, -0.5, 2, -2])
STRIDED = _polyphase(_toom_cook([1, -1, 0, 0.5], taps=2))


def suits(weight: Tensor) -> bool:
    """Tell whether Winograd's method suits a layer. With few channels the transforms cost more than they save."""
    return weight.shape[-2] == 3 and min(len(weight), weight.shape[-1]) >= 64


def arrange(weight: Tensor) -> Tensor:
    """Put the output channels innermost in memory, as the filters have them."""
    return weight.movedim(0, -1).contiguous().movedim(-1, 0)


def fastest(conv: Conv, count: int, height: int, width: int) -> Algorithm:
    """Choose for outputs of this size. Small ones do not repay the filters of large tiles."""

    def cost(algorithm: Algorithm) -> int:
        tiles = count * -(-height // algorithm.tile) * -(-width // algorithm.tile)
        return algorithm.points**2 * (tiles + _FILTER_TILES)

    return min(SMALL, LARGE, key=cost) if conv.stride == 1 else STRIDED


class Winograd:
    """One convolution of images or frames. Its filters, up to nine times the weights, are made for each use."""

    def __init__(self, conv: Conv, algorithm: Algorithm, arena: Arena) -> None:
        self.conv, self.algorithm, self.arena = conv, algorithm, arena
        points, both_axes = algorithm.points, torch.kron(algorithm.filters, algorithm.filters).float()
        filters = arena.empty(conv.frames, points**2, conv.inputs * conv.outputs)
        for taps, frame in zip(conv.weight.movedim(0, -1).reshape(conv.frames, 9, -1), filters, strict=True):
            torch.mm(both_axes, taps, out=frame)
        self.filters = [frame.view(points, points, conv.inputs, -1).unbind() for frame in filters]

    def strips(
        self, x: Tensor, prepare: Prepare, out: Tensor, add: bool, earlier: Sequence[Tensor] = ()
    ) -> Iterator[Tensor]:
        """Write or add the result to `out`, and yield each strip of it while that is still in the cache.

        `prepare` gives the input from `x`, so that input never exists whole. `earlier` has the input for the frames
        before `x`. Without them those are zeros.
        """
        (_, height, width, _), conv, tile = out.shape, self.conv, self.algorithm.tile
        across = -(-width // tile)
        count = -(-height * across // (tile * _STRIP_TILES * torch.get_num_threads()))
        down = -(-height // (tile * count))
        size = self.algorithm.points**2 * (down + 1) * (across + 1) * max(conv.inputs, conv.outputs)
        spaces = self.arena.empty(2 if conv.frames == 1 else 2 + conv.frames, size)
        inputs = [*((frame[0], copy_rows) for frame in earlier), *((frame, prepare) for frame in x)]
        strip = None
        for top in range(0, height, tile * down):
            targets = out[:, top : top + tile * down]
            if strip is None or strip.rows != targets.shape[1]:
                strip = _Strip(conv, self.algorithm, spaces, targets.shape[1], x.shape[1], x.shape[2])
            for index, (frame, write) in enumerate(inputs, start=-len(earlier)):
                strip.evaluate(frame, top, write, index)
                if index >= 0:
                    strip.multiply(self.filters[-(len(earlier) + index + 1) :], index)
                    strip.interpolate(targets[index], add)
            yield targets


class _Strip:
    """The three steps on some rows of output. Its views are made once: they would take a tenth of the time.

    Each step writes over what the step before it read, in two `spaces`. Several frames have one more each.
    """

    def __init__(self, conv: Conv, algorithm: Algorithm, spaces: Tensor, rows: int, height: int, width: int) -> None:
        self.conv, self.rows = conv, rows
        points, tile, step = algorithm.points, algorithm.tile, algorithm.tile * conv.stride
        down, across = -(-rows // tile), -(-(width // conv.stride) // tile)
        first, second, *kept = spaces
        self.above, left = conv.padding(height, width)

        # A spare tile at the end of each row lets one stride run through all the rows' windows.
        padded = _part(first, step * (down - 1) + points, step * (across + 1), conv.inputs)
        self.inside, self.margins = padded[:, left : left + width], (padded[:, :left], padded[:, left + width :])
        self.windows = padded.flatten(0, 1).unfold(0, points, step).mT
        self.evaluation = algorithm.inputs.float().contiguous()
        self.evaluations = self.evaluation.expand(len(self.windows), -1, -1)
        self.evaluated_across = _part(second, *self.windows.shape)
        lines = _part(second, len(padded), across + 1, points * conv.inputs)[:, :across].flatten(1)
        self.bands = lines.unfold(0, points, step).mT.unbind()
        evaluated = [_part(space, points, down, across, points, conv.inputs) for space in kept or [first]]
        self.evaluated = [frame.flatten(2).unbind(1) for frame in evaluated]

        self.factors = [frame.flatten(1, 2).transpose(1, 2).unbind() for frame in evaluated]
        products = _part(second, points, points, down * across, conv.outputs)
        self.products, self.by_tile = products.unbind(), products.transpose(1, 2).unbind()
        self.at_one = products[0, 0]

        outputs = algorithm.outputs.float().contiguous()
        self.interpolations = outputs.expand(down * across, -1, -1)
        lines = _part(first, points, down * across, tile, conv.outputs)
        self.interpolated_across = lines.unbind()
        self.lines = lines.view(points, down, -1)[..., : width // conv.stride * conv.outputs].unbind(1)
        self.interpolation = outputs.repeat(down, 1)[:rows].split(tile)

    def evaluate(self, frame: Tensor, top: int, prepare: Prepare, index: int) -> None:
        start, inside = top * self.conv.stride - self.above, self.inside
        first, last = max(start, 0), min(start + inside.shape[0], frame.shape[0])
        if last - first < inside.shape[0]:
            inside[: first - start].zero_()
            inside[last - start :].zero_()
            inside = inside[first - start : last - start]
        for margin in self.margins:
            margin.zero_()
        prepare(frame[first:last], inside, index)
        torch.bmm(self.evaluations, self.windows, out=self.evaluated_across)
        for band, tiles in zip(self.bands, self.evaluated[index % self.conv.frames], strict=True):
            torch.mm(self.evaluation, band, out=tiles)

    def multiply(self, filters: Sequence[Sequence[Tensor]], index: int) -> None:
        """Sum the products of frame `index` and of those before it with their filters."""
        for age, taps in enumerate(reversed(filters)):
            factors = self.factors[(index - age) % self.conv.frames]
            for products, tiles, weights in zip(self.products, factors, taps, strict=True):
                products.baddbmm_(tiles, weights, beta=min(age, 1))

    def interpolate(self, target: Tensor, add: bool) -> None:
        if self.conv.bias is not None:
            self.at_one.add_(self.conv.bias)
        for products, line in zip(self.by_tile, self.interpolated_across, strict=True):
            torch.bmm(self.interpolations, products, out=line)
        rows = target.flatten(1).split(self.interpolations.shape[1])
        for part, interpolation, lines in zip(rows, self.interpolation, self.lines, strict=True):
            part.addmm_(interpolation, lines, beta=int(add))


def copy_rows(rows: Tensor, out: Tensor, index: int) -> Tensor:
    return out.copy_(rows)


def _part(space: Tensor, *shape: int) -> Tensor:
    return space[: math.prod(shape)].view(shape)
