"""Lanczos resizing, by the fastest route that the device and the installed torch offer."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from latentcache.sources.decoding import Picture
from latentcache.sources.headers import Size, turned

if TYPE_CHECKING:
    import torch

_CPU = "cpu"
_LOBES = 3
_BAND = 256  # output pixels for each matrix product: enough to fill a GPU, and few of the weights are zero
# For each EXIF orientation, the axes to reverse. From 5 on, rows and columns then change places.
_FLIPS = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}


def resize(picture: Picture, size: Size, device: torch.device | None = None) -> torch.Tensor:
    """The upright picture at (width, height), as uint8 (H, W, 3) with any strides. The work is done on `device`."""
    import torch

    stored = turned(size, picture.orientation)
    if device is not None and device.type != _CPU:
        pixels = resize_by_products(picture, stored, device)
    elif stored == picture.extent:
        pixels = torch.from_numpy(picture.pixels)
    elif _torch_has_lanczos():
        pixels = resize_with_torch(picture, stored)
    else:
        pixels = resize_with_pillow(picture, stored)
    if flips := _FLIPS[picture.orientation]:
        pixels = pixels.flip(flips)
    if picture.orientation >= 5:
        pixels = pixels.transpose(0, 1)
    return pixels.expand(-1, -1, 3) if pixels.shape[2] == 1 else pixels[:, :, :3]


def resize_mask(picture: Picture, size: Size, from_alpha: bool) -> np.ndarray:
    """The picture's alpha or its grey level, upright at (width, height), as uint8 (H, W)."""
    if not from_alpha:
        plane = _as_pillow(picture.pixels).convert("L")
    elif picture.alpha is not None:
        plane = Image.fromarray(picture.alpha)
    else:
        return np.full(size[::-1], 255, np.uint8)
    # Lanczos would ring, and leak weight into what is masked out.
    plane = plane.resize(turned(size, picture.orientation), Image.Resampling.BILINEAR, (0, 0, *picture.extent))
    mask = np.flip(np.asarray(plane), _FLIPS[picture.orientation])
    return (mask.T if picture.orientation >= 5 else mask).copy()


def resize_with_torch(picture: Picture, size: Size) -> torch.Tensor:
    """torch's vectorised 8-bit kernel, which reads four interleaved channels where they lie."""
    import torch
    from torch.nn.functional import interpolate

    batch = torch.from_numpy(picture.pixels[None]).permute(0, 3, 1, 2)
    if picture.extent == picture.pixels.shape[1::-1]:
        batch = interpolate(batch, size[::-1], mode="lanczos", antialias=True)
    else:
        # Only a scale can say that the image ends within the last pixel. The nudge keeps the size from rounding down.
        scales = [size[axis] / picture.extent[axis] * (1 + 1e-9) for axis in (1, 0)]
        batch = interpolate(batch, scale_factor=scales, mode="lanczos", antialias=True)[:, :, : size[1], : size[0]]
    return batch[0].permute(1, 2, 0)


def resize_with_pillow(picture: Picture, size: Size) -> torch.Tensor:
    import torch

    resized = _as_pillow(picture.pixels).resize(size, Image.Resampling.LANCZOS, (0, 0, *picture.extent))
    return torch.from_numpy(np.array(resized).reshape(size[1], size[0], -1))


def resize_by_products(picture: Picture, size: Size, device: torch.device) -> torch.Tensor:
    """The same filter as matrix products, which every device has. Like Pillow, it rounds after each axis."""
    import torch

    planes = torch.from_numpy(picture.pixels).to(device)[:, :, :3].permute(2, 0, 1)
    for extent, length in zip(picture.extent, size, strict=True):
        if extent != length:
            bands = _bands(planes.shape[2], extent, length, device)
            parts = [planes[:, :, start : start + len(weights)].float() @ weights for start, weights in bands]
            planes = torch.cat(parts, dim=2).round_().clamp_(0, 255).to(torch.uint8)
        planes = planes.transpose(1, 2)
    return planes.permute(1, 2, 0)


@lru_cache(maxsize=32)
def _bands(pixels: int, extent: float, length: int, device: torch.device) -> list[tuple[int, torch.Tensor]]:
    """For each run of output pixels, the first input pixel that it reads and its (inputs, outputs) weights."""
    import torch

    scale = extent / length
    stretch = max(scale, 1.0)
    bands = []
    for first in range(0, length, _BAND):
        last = min(first + _BAND, length)
        start = max(0, int(first * scale - _LOBES * stretch))
        stop = min(pixels, int(last * scale + _LOBES * stretch) + 1)
        inputs = torch.arange(stop - start, device=device) + 0.5
        centres = (torch.arange(last - first, device=device) + 0.5) * scale + (first * scale - start)
        distance = (inputs[:, None] - centres) / stretch
        weights = torch.sinc(distance) * torch.sinc(distance / _LOBES) * (distance.abs() < _LOBES)
        bands.append((start, weights / weights.sum(dim=0)))
    return bands


@cache
def _torch_has_lanczos() -> bool:
    import torch

    try:
        blank = torch.zeros((1, 4, 8, 8), dtype=torch.uint8)
        torch.nn.functional.interpolate(blank, (4, 4), mode="lanczos", antialias=True)
    except (ValueError, RuntimeError):
        return False
    return True


def _as_pillow(pixels: np.ndarray) -> Image.Image:
    mode = "L" if pixels.shape[2] == 1 else "RGBX"
    return Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)
