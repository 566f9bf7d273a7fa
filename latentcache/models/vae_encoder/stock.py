"""The VAE's own code, run on a private copy so that the caller's module stays as it is."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from latentcache.errors import UsageError
from latentcache.models.vae.architectures import ADAPTED_KIND, kind_of
from latentcache.models.vae.copies import private_copy


class Stock:
    """Calls `encode`, untiled and in evaluation mode."""

    def __init__(
        self, vae: nn.Module, device: torch.device, dtype: torch.dtype, logvar: bool, channels_last: bool = False
    ) -> None:
        self.vae = private_copy(vae, device, dtype, with_decoder=kind_of(vae) is ADAPTED_KIND)
        vars(self.vae).update(use_tiling=False, use_slicing=False)
        self.dtype, self.logvar = dtype, logvar
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        for layer in self.vae.modules():
            if channels_last and type(layer) is nn.Conv2d:
                layer.weight = nn.Parameter(layer.weight.contiguous(memory_format=self.layout), False)

    def __call__(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        pixels = (pixels.float() / 127.5 - 1).to(self.dtype)
        video = kind_of(self.vae).has_frames
        output = self.vae.encode(pixels.unsqueeze(2) if video else pixels)  # type: ignore[operator]
        if posterior := getattr(output, "latent_dist", None):
            latents = torch.cat([posterior.mean, posterior.logvar], dim=1) if self.logvar else posterior.mean
        elif self.logvar:
            raise UsageError(f"{type(self.vae).__name__} has no posterior, so no log-variance. Leave out --logvar.")
        else:
            latents = output.latent if hasattr(output, "latent") else output.latents
        return latents.squeeze(2) if video else latents
