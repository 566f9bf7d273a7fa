"""Wan's image condition as its denoisers take it. A cache stores only the latents."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MASK_CHANNELS = 4


def with_mask(latents: "Tensor") -> "Tensor":
    """(B, C, F, h, w) behind the channels which say that only the first frame is given."""
    count, channels, *rest = latents.shape
    condition = latents.new_zeros(count, _MASK_CHANNELS + channels, *rest)
    condition[:, :_MASK_CHANNELS, 0] = 1
    condition[:, _MASK_CHANNELS:] = latents
    return condition
