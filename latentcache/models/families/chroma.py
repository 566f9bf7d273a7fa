"""Chroma."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families import flux1
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_patches, to_patches
from latentcache.models.families.text_method import T5, Embeddings, TextMethod, Tower, unpadded

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, t5: Tower) -> Embeddings:
    """Keep the first token of padding too, which the denoiser reads though T5 does not."""
    from torch.nn.functional import pad

    ids, mask, truncated = t5.tokenise(captions, length, fill=False)
    ids = pad(ids, (0, 1), value=t5.tokenizer.pad_token_id)[:, :length]
    output, _ = t5.run(ids, pad(mask, (0, 1))[:, :length])
    return unpadded(output[0], pad(mask, (1, 0), value=1)[:, :length].to(t5.device).bool(), truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    from torch.nn.functional import pad

    image, mask = to_patches(call.latents), call.full_mask()
    return call.common_arguments(image, call.timesteps / 1000) | {
        "img_ids": call.ids(1, *call.patches).float(),
        "txt_ids": call.timesteps.new_zeros(mask.shape[1], 3),
        # diffusers' pipeline gives floats, which attention adds to its scores, and so masks nothing.
        "attention_mask": pad(mask, (0, image.shape[1]), value=True),
    }


CHROMA = Family(
    name="chroma",
    title="Chroma",
    vae=flux1.FLUX1.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("chroma", _inputs, from_patches),
    text=TextMethod("chroma", _embed, (T5,), 512, padded=False),
    repo="lodestones/Chroma1-HD",
    pipelines=("Chroma",),
    marker=Marker("distilled_guidance_layer.in_proj.bias", unless="nerf_blocks.0.norm.scale"),  # which Radiance has
)
