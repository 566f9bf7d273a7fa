"""Choosing the code and the number format that will run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from latentcache.models.builtin import BuiltinVae
from latentcache.models.encoder.blocks import BlockTransform
from latentcache.models.encoder.stock import Stock


@dataclass(frozen=True)
class Path:
    name: str
    precision: str
    run: Callable[[Tensor], Tensor]


class Paths:
    def __init__(self, vae: nn.Module, device: torch.device, logvar: bool) -> None:
        self.vae, self.device, self.logvar = vae, device, logvar
        self.fast = type(vae) is BuiltinVae

    def preferred(self, precision: str) -> tuple[str, str]:
        return "blocks" if self.fast else "stock", "float32"

    def abandon(self, reason: str) -> None:
        self.fast = False

    def choose(self, precision: str, image: Tensor) -> Path:
        if self.fast:
            return Path("blocks", "float32", BlockTransform(self.device, self.logvar))
        return Path("stock", "float32", Stock(self.vae, self.device, torch.float32, self.logvar))
