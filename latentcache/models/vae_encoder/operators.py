"""The fused encoder's steps on torch's own operators, for any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from latentcache.models.vae_encoder import winograd
from latentcache.models.vae_encoder.attention import in_products, in_sdpa
from latentcache.models.vae_encoder.layers import Conv, Features, GroupNorm, Norm, RmsNorm
from latentcache.models.vae_encoder.race import Kernel, Referee, Trial

_TRIAL_TOKENS = 104 * 152  # a megapixel's, ending within a tile


class Operators:
    channel_multiple = 1  # what the image's channels are padded to
    uses_winograd = True

    def __init__(self, referee: Referee | None = None) -> None:
        self.referee = referee or Referee()
        self._winograds: dict[Conv, winograd.Winograd] = {}

    def normalise(self, x: Features, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
        return self.normalise_into(torch.empty_like(x.values, dtype=dtype), x, norm)

    def normalise_into(self, out: Tensor, x: Features, norm: Norm) -> Tensor:
        return _normaliser(x.values, norm)(x.values, out)

    def convolve(self, x: Features, conv: Conv, norm: Norm | None = None, onto: Tensor | None = None) -> Features:
        """`onto + conv(norm(x))`, which may overwrite `onto`."""
        if norm is None or not winograd.suits(conv):
            y = conv(x.values if norm is None else self.normalise(x, norm, conv.weight.dtype))
            return Features(y if onto is None else (y.float() if conv.wide else y).add_(onto))
        if conv not in self._winograds:
            self._winograds[conv] = winograd.Winograd(conv)
        results = [
            self._winograds[conv](image, _normaliser(image, norm), None if onto is None else onto[index : index + 1])
            for index, image in enumerate(x.values.split(1))
        ]
        return Features(results[0] if len(results) == 1 else torch.cat(results))

    def convolve_frames(
        self, x: Features, conv: Conv, norm: Norm, earlier: Sequence[Tensor], onto: Tensor | None = None
    ) -> Features:
        """The same with a causal filter of three frames. `earlier` has the two before `x`, normalised, or none."""
        if not (self.uses_winograd and winograd.suits(conv)):
            return self.convolve(Features(self.window(x, norm, earlier)), conv, onto=onto)
        # Its filters are not kept: they are four times the weights, and quick to make beside the work on a step.
        return Features(winograd.Winograd(conv)(x.values, _normaliser(x.values, norm), onto, earlier))

    def window(self, x: Features, norm: Norm, earlier: Sequence[Tensor]) -> Tensor:
        """The two earlier frames, or zeros, and behind them the norm's output, written in place."""
        window = x.values.new_empty((2 + len(x.values), *x.values.shape[1:]))
        torch.cat(list(earlier), out=window[:2]) if earlier else window[:2].zero_()
        self.normalise_into(window[2:], x, norm)
        return window

    def attend(self, projected: Tensor) -> Tensor:
        """See `attention.py`."""
        layer = f"attention {projected.shape[2] // 3} in {format_of(projected.dtype)}"
        return self.referee.choose(layer, self._attentions(projected), partial(_attention_trial, projected))(projected)

    def _attentions(self, projected: Tensor) -> dict[str, Kernel]:
        if projected.is_mps:  # where torch's own holds all the logits at once
            return {"products": in_products}
        return {"sdpa": in_sdpa, "products": in_products} if projected.is_cuda else {"sdpa": in_sdpa}


def format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def trial_values(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).normal_(generator=torch.Generator(like.device).manual_seed(sum(shape)))


def _attention_trial(like: Tensor) -> Trial:
    channels = like.shape[2] // 3
    projected = trial_values(like, 1, _TRIAL_TOKENS, 3 * channels)
    projected[:, :, :channels] *= 3 / channels**0.5  # logits wide enough for a few keys to stand out
    return Trial((projected,), lambda mixed: [mixed])


def _normaliser(whole: Tensor, norm: Norm) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that normalises any rows of `whole` into `out`."""
    affine = _affine(whole, norm) if isinstance(norm, GroupNorm) else ()

    def normalise(rows: Tensor, out: Tensor) -> Tensor:
        if isinstance(norm, RmsNorm):
            length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
            torch.div(rows, length.clamp_min_(1e-12), out=out).mul_(norm.weight)
        else:
            scale, shift = affine
            torch.addcmul(shift, rows, scale, out=out)
        return functional.silu(out, inplace=True) if norm.silu else out

    return normalise


def _affine(x: Tensor, norm: GroupNorm) -> tuple[Tensor, ...]:
    """The scale and shift of each image and channel, from float32 statistics.

    torch's GroupNorm is no substitute: in channels-last it subtracts large sums on the CPU, and transposes on CUDA.
    """
    count, height, width, channels = x.shape
    size = 2**19 if x.is_cpu else 2**25  # what stays in the cache; what keeps a float32 copy small
    parts = x.flatten(1, 2).split(max(1, size // (count * channels)), dim=1)
    means, variances = (torch.stack(values, 1) for values in zip(*map(_moments, parts), strict=True))
    shares = torch.full((len(parts), 1), parts[0].shape[1] / (height * width), device=x.device)
    shares[-1].fill_(parts[-1].shape[1] / (height * width))

    def over_groups(values: Tensor) -> Tensor:
        groups = (values * shares).sum(1).view(count, norm.groups, -1)
        return groups.mean(2, keepdim=True).expand_as(groups).reshape(count, 1, channels)

    mean = over_groups(means)
    scale = norm.weight * torch.rsqrt(over_groups(variances + (means - mean).square()) + norm.eps)
    return scale[:, None], (norm.bias - mean * scale)[:, None]


def _moments(part: Tensor) -> tuple[Tensor, Tensor]:
    part = part.float()
    if not part.is_cpu:
        variance, mean = torch.var_mean(part, dim=1, correction=0)
        return mean, variance
    mean = part.mean(1)  # var_mean is not vectorised on the CPU
    return mean, (part - mean[:, None]).square_().mean(1)
