"""The self-check: what the stock module gives in float32 on a few small images, and how far a path is from that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from latentcache.models.vae.architectures import UNKNOWN_KIND, kind_of
from latentcache.models.vae_encoder.stock import Stock
from latentcache.sizes import Size

# Sizes whose latents end in a part of a kernel's tile.
_SMALLEST, _SMALL, _LARGER = Size(48, 32), Size(96, 64), Size(288, 160)
_CLIP_FRAMES = 9  # a frame alone, a step that follows it, and a step that follows a step
# Activations are held to a quarter of float16's range, as other images will go beyond the probes.
_FLOAT16_ROOM = 2.0**14


class Check:
    """Probes that are clips if `image` is one. `narrow` prepares to judge 16-bit formats, which takes more pixels
    and the range of the activations.
    """

    def __init__(self, vae: nn.Module, device: torch.device, logvar: bool, image: Tensor, narrow: bool) -> None:
        is_clip = self.is_of_clips = image.ndim == 4
        size = _LARGER if narrow and device.type != "cpu" else _SMALLEST if is_clip else _SMALL
        kind = kind_of(vae)
        factor = 1 if kind is UNKNOWN_KIND else kind.latent_form(vae.config).factor
        size = Size(*(factor * math.ceil(side / factor) for side in size))  # a custom VAE may have any factor
        # A batch of two shows a kernel that mixes images up, and the texture tells even if the first image is blank.
        probes = torch.stack([_shrunk(image[0] if is_clip else image, size), texture(size.height, size.width)])
        extremes = _extremes(size)
        if is_clip:
            probes, extremes = panned(probes, _CLIP_FRAMES), panned(extremes[:1], _CLIP_FRAMES)
            extremes[:, 3:6], extremes[:, 6:] = 0, 255  # noise, then cuts to black and to white
        self.probes = probes.to(device)
        self.halves = 2 if logvar else 1
        stock = Stock(vae, device, torch.float32, logvar)
        with exact_float32():
            self.expected = stock(self.probes)
            self.peak = _largest_activation(stock, [*self.probes, *extremes.to(device)]) if narrow else 0.0

    @property
    def float16_scale(self) -> float:
        """The largest power of two, up to 1, that makes room for these weights' activations in float16."""
        return 2.0 ** -math.ceil(math.log2(self.peak / _FLOAT16_ROOM)) if _FLOAT16_ROOM < self.peak < math.inf else 1.0

    def error(self, run: Callable[[Tensor], Tensor]) -> float:
        """The relative RMS error of the mean, or of the log-variance if that is worse. Infinite if not finite."""
        with exact_float32():
            latents = run(self.probes).float()
        if latents.shape != self.expected.shape or not latents.isfinite().all():
            return math.inf
        pairs = zip(latents.chunk(self.halves, 1), self.expected.chunk(self.halves, 1), strict=True)
        return max(float((got - wanted).norm() / wanted.norm().clamp_min(1e-20)) for got, wanted in pairs)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, which torch uses for float32 convolutions on recent GPUs and which is no finer than float16."""
    cudnn = torch.backends.cudnn
    owner, name, exact = (
        (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    )
    before = getattr(owner, name)
    setattr(owner, name, exact)
    try:
        yield
    finally:
        setattr(owner, name, before)


def texture(height: int, width: int, seed: int = 0) -> Tensor:
    """(H, W, 3) bytes with detail at every scale, as a photograph has."""
    generator = torch.Generator().manual_seed(seed)
    total = torch.zeros(1, 3, 1, 1)
    for level in reversed(range(max(height, width).bit_length() - 1)):
        size = max(1, height >> level), max(1, width >> level)
        noise = torch.randn(1, 1 if level < 2 else 3, *size, generator=generator)
        total = functional.interpolate(total, size, mode="bilinear") + noise * min(30, 4 * 1.6**level)
    return (total[0] + 127.5).clamp(0, 255).to(torch.uint8).permute(1, 2, 0).contiguous()


def _shrunk(image: Tensor, size: Size) -> Tensor:
    planes = image.cpu().permute(2, 0, 1)[None].float()
    small = functional.interpolate(planes, (size.height, size.width), mode="bilinear", antialias=True)
    return small[0].round().to(torch.uint8).permute(1, 2, 0)


def panned(images: Tensor, frames: int) -> Tensor:
    """A clip of each image, in which it moves."""
    return torch.stack([images.roll((3 * frame, 5 * frame), (1, 2)) for frame in range(frames)], dim=1)


def _extremes(size: Size) -> Tensor:
    noise = torch.randint(
        256, (size.height, size.width, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    return torch.stack([noise, torch.zeros_like(noise), torch.full_like(noise, 255)])


def _largest_activation(stock: Stock, images: list[Tensor]) -> float:
    peaks = [torch.zeros((), device=images[0].device)]

    def record(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            peaks.append(output.abs().max().float())

    for layer in stock.vae.modules():
        if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
            layer.register_forward_hook(record)
    for image in images:
        stock(image[None])
    return float(torch.stack(peaks).max())
