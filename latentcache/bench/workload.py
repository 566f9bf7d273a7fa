"""What the contenders are given: a VAE, a folder of photographs and a time to fill."""

from __future__ import annotations

import io
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from latentcache.models.families import get_family
from latentcache.models.vae.loading import identify_vae, load_vae
from latentcache.models.vae_encoder.check import texture
from latentcache.sizes import Size

FEW, ALL = "few", "all"  # the folders of the short job, which is one batch, and of the long one

_DISTINCT_PICTURES = 4
_MOST_BYTES = 6 << 30


@dataclass(frozen=True)
class Workload:
    folder: str
    model: str
    vae: str | None
    device: str
    precision: str
    side: int
    batch_size: int
    seconds: float
    profile: bool

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def photos(self, folder: str) -> list[Path]:
        return sorted(self.path(folder).iterdir())

    def pixels(self, photo: Path) -> Tensor:
        """Decode and resize as trainers do."""
        with Image.open(photo) as image:
            fitted = ImageOps.fit(image.convert("RGB"), (self.side, self.side), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(fitted))


def build_vae(model: str, vae: str | None) -> nn.Module:
    """The given VAE, or the family's full-size architecture with seeded weights."""
    family = get_family(model)
    if vae is not None:
        identify_vae(family, vae)
        return load_vae(family, vae)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return family.vae.build().eval()


def write_photos(work: Workload, count: int, size: Size) -> None:
    """About `count` JPEG files in whole batches, on at most a quarter of the free disk."""
    pictures = []
    for seed in range(min(count, _DISTINCT_PICTURES)):
        file = io.BytesIO()
        Image.fromarray(texture(size.height, size.width, seed).numpy()).save(file, "JPEG", quality=90)
        pictures.append(file.getvalue())
    room = min(shutil.disk_usage(work.folder).free // 4, _MOST_BYTES) // len(pictures[0])
    for folder, batches in ((FEW, 1), (ALL, max(3, min(count, room) // work.batch_size))):
        work.path(folder).mkdir()
        for index in range(batches * work.batch_size):  # the serial number makes each one unique
            (work.path(folder) / f"{index:05}.jpg").write_bytes(pictures[index % len(pictures)] + str(index).encode())
