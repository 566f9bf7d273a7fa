"""FLUX.1."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families import sd3
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_patches, to_patches
from latentcache.models.families.text_method import CLIP, T5, Embeddings, TextMethod, Tower

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, clip: Tower, t5: Tower) -> Embeddings:
    pooled = clip.read(captions, masked=False).output.pooler_output
    long = t5.read(captions, length, masked=False)
    return Embeddings({"prompt_embeds": long.output[0], "pooled_prompt_embeds": pooled}, long.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    return call.common_arguments(to_patches(call.latents), call.timesteps / 1000) | {
        "pooled_projections": call.text("pooled_prompt_embeds"),
        "img_ids": call.ids(1, *call.patches).float(),
        "txt_ids": torch.zeros(call.batch["prompt_embeds"].shape[1], 3, device=call.latents.device),
        "guidance": call.guidance,
    }


DENOISER = Convention("flux1", _inputs, from_patches)

FLUX1 = Family(
    name="flux1",
    title="FLUX.1",
    vae=sd3.SD3.vae.but(scaling_factor=0.3611, shift_factor=0.1159),
    multiple=16,
    resolution=1024,
    denoiser=DENOISER,
    text=TextMethod("flux1", _embed, (CLIP, T5), 512),
    repo="black-forest-labs/FLUX.1-dev",
    pipelines=("Flux", "FluxControl", "FluxFill"),
    marker=Marker("double_blocks.0.img_mod.lin.weight"),
)
