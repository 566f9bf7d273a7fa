"""The map between a VAE's raw latents and the ones that its denoiser takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Normalisation:
    """Fold each `fold`×`fold` block into channels, subtract `shift`, multiply by `scale`.

    `shift` and `scale` hold one number for all channels, or one for each channel after folding. The folded
    channels go by (channel, row, column), or with `channels_last` by (row, column, channel).
    """

    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    fold: int = 1
    channels_last: bool = False

    def to_json(self) -> dict[str, Any]:
        order = {"channels_last": True} if self.channels_last else {}
        return {"shift": list(self.shift), "scale": list(self.scale), "fold": self.fold} | order

    def folded(self, raw: Tensor) -> Tensor:
        """Fold a batch of raw latents."""
        from torch.nn.functional import pixel_unshuffle

        folded = pixel_unshuffle(raw, self.fold) if self.fold > 1 else raw
        return _interleaved(folded, raw.shape[1]) if self.channels_last else folded

    def apply(self, raw: Tensor) -> Tensor:
        """Normalise a batch of raw latents."""
        folded = self.folded(raw)
        return (folded - _by_channel(self.shift, folded)) * _by_channel(self.scale, folded)

    def invert(self, latents: Tensor) -> Tensor:
        """Give back the raw latents of a normalised batch."""
        from torch.nn.functional import pixel_shuffle

        folded = latents / _by_channel(self.scale, latents) + _by_channel(self.shift, latents)
        folded = _interleaved(folded, self.fold**2) if self.channels_last else folded
        return pixel_shuffle(folded, self.fold) if self.fold > 1 else folded


def _interleaved(batch: Tensor, groups: int) -> Tensor:
    """Cut the channels into groups, and take one from each in turn."""
    return batch.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _by_channel(values: tuple[float, ...], batch: Tensor) -> Tensor | float:
    return values[0] if len(values) == 1 else batch.new_tensor(values).view(-1, *[1] * (batch.ndim - 2))
