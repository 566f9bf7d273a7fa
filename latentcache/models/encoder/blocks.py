"""The built-in model as one matrix product on bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from latentcache.models.builtin import BLOCK, LOGVAR, whole_number_basis


class BlockTransform:
    """Gives the same bits for an image on any device and in any batch, because its sums are exact."""

    def __init__(self, device: torch.device, logvar: bool) -> None:
        patterns, gains = whole_number_basis()
        self.patterns = patterns.permute(0, 2, 3, 1).flatten(1).float().to(device)
        self.centres = (127.5 * patterns.sum((1, 2, 3))).float().view(-1, 1, 1, 1).to(device)
        self.gains = (gains / 127.5).float().view(-1, 1, 1, 1).to(device)
        self.logvar = logvar

    def __call__(self, images: Tensor) -> Tensor:
        count, rows, columns = len(images), images.shape[1] // BLOCK, images.shape[2] // BLOCK
        blocks = images.reshape(count, rows, BLOCK, columns, BLOCK * 3).transpose(2, 3)
        blocks = blocks.to(torch.float32, memory_format=torch.contiguous_format)
        sums = (self.patterns @ blocks.view(-1, BLOCK * BLOCK * 3).T).view(-1, count, rows, columns)
        mean = sums.sub_(self.centres).mul_(self.gains).transpose(0, 1)
        return torch.cat([mean, torch.full_like(mean, LOGVAR)], dim=1) if self.logvar else mean
