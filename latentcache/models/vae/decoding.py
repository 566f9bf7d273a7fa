"""Decode raw latents to pictures, one sample at a time on the module's device."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

from latentcache.errors import LatentCacheError
from latentcache.models.vae.architectures import VaeModule, frame_factor_of, kind_of

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


def decode_latents(module: VaeModule, raw: Tensor) -> list[Image]:
    """Return a picture for each sample of (B, C, h, w)."""
    return [frames[0] for frames in decode_clips(module, raw.unsqueeze(2))]


def decode_clips(module: VaeModule, raw: Tensor) -> list[list[Image]]:
    """Return the frames of each sample of (B, C, F, h, w). A VAE without a time axis decodes each alone."""
    if frame_factor_of(module):
        return [_pictures(_decode(module, clip)[0].transpose(0, 1)) for clip in raw.split(1)]
    return [[_pictures(_decode(module, frame[None]))[0] for frame in clip.unbind(1)] for clip in raw]


def _decode(module: VaeModule, latent: Tensor) -> Tensor:
    import torch

    parameter = next(chain(module.parameters(), module.buffers()), torch.empty(0))
    # Later LTX decoders also denoise, and are told that there is no noise.
    takes_timestep = kind_of(module).has_frames and module.config.get("timestep_conditioning")
    timestep = [parameter.new_zeros(1)] if takes_timestep else []
    with torch.no_grad():
        pixels = module.decode(latent.to(parameter), *timestep).sample
    if not pixels.isfinite().all():
        raise LatentCacheError(f"The VAE overflowed while decoding in {parameter.dtype}. Load it in float32.")
    return pixels


def _pictures(frames: Tensor) -> list[Image]:
    from PIL.Image import fromarray

    levels = (((frame.float() + 1) * 127.5).round().clamp(0, 255).byte() for frame in frames)
    return [fromarray(frame.permute(1, 2, 0).cpu().numpy()) for frame in levels]
