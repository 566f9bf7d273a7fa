"""The VAE's own code, and the self-check that holds every faster path to what that gives in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.vae.architectures import ADAPTED_KIND, UNKNOWN_KIND, frame_factor_of, kind_of
from latentcache.models.vae.modules import private_copy
from latentcache.sizes import Size

# Sizes whose latents end in a part of a kernel's tile.
_SMALLEST, _SMALL, _LARGER = Size(48, 32), Size(96, 64), Size(288, 160)
_CLIP_FRAMES = 9  # a frame alone, a step that follows it, and a step that follows a step
# Activations are held to a quarter of float16's range, as other images will go beyond the probes.
_FLOAT16_ROOM = 2.0**14


class Stock:
    """Calls `encode` on a private copy of the module, in evaluation mode, with no tiles but those that it must have."""

    def __init__(
        self, vae: nn.Module, device: torch.device, dtype: torch.dtype, logvar: bool, channels_last: bool = False
    ) -> None:
        self.vae = private_copy(vae, device, dtype, with_decoder=kind_of(vae) is ADAPTED_KIND)
        vars(self.vae).update(use_tiling=False, use_slicing=False, **kind_of(vae).tiling)
        self.dtype, self.logvar = dtype, logvar
        self.layouts = {4: torch.channels_last} if channels_last else {}
        # In the other layout, cuDNN 9.8 to 9.14 silently gets large 3-D convolutions wrong (pytorch issue 163539).
        if channels_last or (device.type == "cuda" and kind_of(vae).has_frames):
            self.layouts[5] = torch.channels_last_3d
        for layer in self.vae.modules():
            if (type(layer) is nn.Conv2d or isinstance(layer, nn.Conv3d)) and layer.weight.ndim in self.layouts:
                layer.weight = nn.Parameter(self._laid_out(layer.weight), False)

    def __call__(self, images: Tensor, grey: int = 0) -> Tensor:
        """Encode images, or clips that `grey` frames of mid-grey follow."""
        pixels = self._laid_out(images.movedim(-1, 1)).float().div_(127.5).sub_(1).to(self.dtype)
        factor = frame_factor_of(self.vae)
        if factor is None:
            return self._encode(pixels)
        if images.ndim == 4:
            return self._encode(pixels.unsqueeze(2)).squeeze(2)
        latents = self._encode(functional.pad(pixels, (0, 0, 0, 0, 0, grey)) if grey else pixels)
        frames = images.shape[1] + grey
        if latents.shape[2] != 1 + (frames - 1) // factor:
            raise LatentCacheError(
                f"This VAE makes {latents.shape[2]} latent frames of {frames}, and a stride of {factor} in time makes "
                f"{1 + (frames - 1) // factor}. Choose another --vae."
            )
        return latents

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=self.layouts.get(tensor.ndim, torch.contiguous_format))

    def _encode(self, pixels: Tensor) -> Tensor:
        output = self.vae.encode(pixels)  # type: ignore[operator]
        if posterior := getattr(output, "latent_dist", None):
            return torch.cat([posterior.mean, posterior.logvar], dim=1) if self.logvar else posterior.mean
        if self.logvar:
            raise UsageError(f"{type(self.vae).__name__} has no posterior, so no log-variance. Leave out --logvar.")
        return output.latent if hasattr(output, "latent") else output.latents


class SelfCheck:
    """Encodes a few small probes with the stock module, to measure how far a path is from it.

    The probes are clips if `image` is one. Judging 16-bit formats takes more pixels, and the range of the activations.
    """

    def __init__(self, vae: nn.Module, device: torch.device, logvar: bool, image: Tensor, for_16_bits: bool) -> None:
        is_clip = self.is_of_clips = image.ndim == 4
        size = _SMALLEST if is_clip else _SMALL
        if for_16_bits and device.type != "cpu":
            size = _LARGER
        kind = kind_of(vae)
        factor = 1 if kind is UNKNOWN_KIND else kind.latent_form(vae.config).factor
        size = Size(*(factor * math.ceil(side / factor) for side in size))  # a custom VAE may have any factor
        # A batch of two shows a kernel that mixes images up, and the texture tells even if the first image is blank.
        probes = torch.stack([_shrunk(image[0] if is_clip else image, size), texture(size.height, size.width)])
        extremes = _extremes(size)
        if is_clip:
            frames = _CLIP_FRAMES + (1 - _CLIP_FRAMES) % (frame_factor_of(vae) or 1)
            probes, extremes = panned(probes, frames), panned(extremes[:1], frames)
            extremes[:, 3:6], extremes[:, 6:] = 0, 255  # noise, then cuts to black and to white
        self.probes = probes.to(device)
        self.halves = 2 if logvar else 1
        stock = Stock(vae, device, torch.float32, logvar)
        with exact_float32():
            self.expected = stock(self.probes)
            self.peak = _largest_activation(stock, [*self.probes, *extremes.to(device)]) if for_16_bits else 0.0

    @property
    def float16_scale(self) -> float:
        """The largest power of two, up to 1, that makes room for these weights' activations in float16."""
        return 2.0 ** -math.ceil(math.log2(self.peak / _FLOAT16_ROOM)) if _FLOAT16_ROOM < self.peak < math.inf else 1.0

    def error(self, run: Callable[[Tensor], Tensor]) -> float:
        """Return the relative RMS error of the mean or the log-variance, whichever is worse; infinity if not finite."""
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
    """Return (H, W, 3) bytes with detail at every scale, as a photograph has."""
    generator = torch.Generator().manual_seed(seed)
    total = torch.zeros(1, 3, 1, 1)
    for level in reversed(range(max(height, width).bit_length() - 1)):
        size = max(1, height >> level), max(1, width >> level)
        noise = torch.randn(1, 1 if level < 2 else 3, *size, generator=generator)
        total = functional.interpolate(total, size, mode="bilinear") + noise * min(30, 4 * 1.6**level)
    return (total[0] + 127.5).clamp(0, 255).to(torch.uint8).permute(1, 2, 0).contiguous()


def panned(images: Tensor, frames: int) -> Tensor:
    """Return a clip of each image, in which it moves."""
    return torch.stack([images.roll((3 * frame, 5 * frame), (1, 2)) for frame in range(frames)], dim=1)


def _shrunk(image: Tensor, size: Size) -> Tensor:
    planes = image.cpu().permute(2, 0, 1)[None].float()
    small = functional.interpolate(planes, (size.height, size.width), mode="bilinear", antialias=True)
    return small[0].round().to(torch.uint8).permute(1, 2, 0)


def _extremes(size: Size) -> Tensor:
    """Return noise, black and white."""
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
