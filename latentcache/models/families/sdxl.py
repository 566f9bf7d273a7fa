"""Stable Diffusion XL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families import sd
from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import CLIP, PROJECTED_CLIP, Embeddings, TextMethod, Tower
from latentcache.models.vae.architectures import autoencoder_kl

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, clip_l: Tower, clip_g: Tower) -> Embeddings:
    import torch

    first = sd.read_clip(clip_l, captions, length, layers=(-2,))
    second = sd.read_clip(clip_g, captions, length, layers=(-2,), whole=True)
    states = sd.join_runs(torch.cat([*first.states, *second.states], dim=-1), length)
    pooled = second.output.text_embeds.unflatten(0, (len(captions), -1))[:, 0]  # of each caption's first run
    return Embeddings({"prompt_embeds": states, "pooled_prompt_embeds": pooled}, second.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    added = {"text_embeds": call.text("pooled_prompt_embeds"), "time_ids": call.sizes("time_ids")}
    return sd.DENOISER.inputs(call) | {"added_cond_kwargs": added}


SDXL = Family(
    name="sdxl",
    title="Stable Diffusion XL",
    vae=autoencoder_kl(4, scaling_factor=0.13025),
    multiple=8,
    resolution=1024,
    denoiser=Convention("sdxl", _inputs),
    text=TextMethod(
        "sdxl", _embed, (CLIP, PROJECTED_CLIP), sd.CLIP_TOKENS, longer=sd.LONG_CAPTIONS, width=2048, side_by_side=True
    ),
    repo="stabilityai/stable-diffusion-xl-base-1.0",
    vae_repo="stabilityai/sdxl-vae",
    pipelines=("StableDiffusionXL", "StableDiffusionXLInstructPix2Pix", "AnimateDiffSDXL"),
    marker=Marker("label_emb.0.0.weight"),
)
