"""The latent in whatever a user's `encode` returns."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

_LATENT_NAMES = ("latent_dist", "latent", "latents")
_SPREAD_POWERS = {"std": 2, "stddev": 2, "var": 1, "variance": 1}  # the variance is this power of each


class Gaussian(NamedTuple):
    mean: Tensor
    logvar: Tensor | None = None  # None for a plain latent


def latent_in(output: object) -> Gaussian | None:
    """From a tensor, a distribution, one of diffusers' outputs, a mapping or a tuple. None if it holds no latent."""
    if isinstance(output, Tensor):
        return Gaussian(output)
    for name in _LATENT_NAMES:
        if (inner := part(output, name)) is not None:
            return latent_in(inner)
    if isinstance(mean := part(output, "mean"), Tensor):
        return Gaussian(mean, _logvar(output))
    if not (isinstance(output, tuple | list) and output):
        return None
    first, last = output[0], output[-1]
    is_pair = len(output) == 2 and isinstance(first, Tensor) and isinstance(last, Tensor) and first.shape == last.shape
    return Gaussian(first, last) if is_pair else latent_in(first)


def part(output: object, name: str) -> object:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _logvar(distribution: object) -> Tensor | None:
    if isinstance(logvar := part(distribution, "logvar"), Tensor):
        return logvar
    for name, power in _SPREAD_POWERS.items():
        if isinstance(spread := part(distribution, name), Tensor):
            return power * spread.float().log()
    return None
