"""The built-in model as one convolution on bytes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from latentcache.models.vae.builtin import BLOCK, LOGVAR, whole_number_basis
from latentcache.models.vae_encoder.transfer import with_padding


class BlockTransform:
    """Its sums are of whole numbers, and so exact: an image's latent does not depend on its batch or its layout."""

    def __init__(self, device: torch.device, logvar: bool) -> None:
        patterns, gains = whole_number_basis()
        padded = functional.pad(patterns, (0, 0, 0, 0, 0, 1)).float().to(device)
        self.filters = {count: padded[:, :count].contiguous(memory_format=torch.channels_last) for count in (3, 4)}
        self.centres = (-127.5 * patterns.sum((1, 2, 3))).float().to(device)
        self.gains = (gains / 127.5).float().view(-1, 1, 1).to(device)
        self.logvar = logvar

    def __call__(self, images: Tensor, grey: int = 0) -> Tensor:
        if images.ndim == 5:  # frame by frame, so that a clip's pixels are never all in float32
            means = [self._mean(frame) for frame in images.unbind(1)]
            mean = torch.stack(means + [torch.zeros_like(means[0])] * grey, dim=2)
        else:
            mean = self._mean(images)
        return torch.cat([mean, torch.full_like(mean, LOGVAR)], dim=1) if self.logvar else mean

    def _mean(self, images: Tensor) -> Tensor:
        pixels = with_padding(images).permute(0, 3, 1, 2).float()
        return functional.conv2d(pixels, self.filters[pixels.shape[1]], self.centres, BLOCK).mul_(self.gains)
