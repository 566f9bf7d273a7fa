"""Stable Diffusion 3 and 3.5."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import PROJECTED_CLIP, T5, Embeddings, TextMethod, Tower
from latentcache.models.vae.architectures import autoencoder_kl

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, clip_l: Tower, clip_g: Tower, t5: Tower) -> Embeddings:
    import torch

    short = [clip.read(captions, masked=False, layers=(-2,), whole=True) for clip in (clip_l, clip_g)]
    states = torch.cat([reading.states[0] for reading in short], dim=-1)
    long = t5.read(captions, length, masked=False)
    widened = torch.nn.functional.pad(states, (0, long.output[0].shape[-1] - states.shape[-1]))
    pooled = torch.cat([reading.output.text_embeds for reading in short], dim=-1)
    embeds = torch.cat([widened, long.output[0]], dim=1)
    return Embeddings({"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}, long.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    return call.common_arguments() | {"pooled_projections": call.text("pooled_prompt_embeds")}


SD3 = Family(
    name="sd3",
    title="Stable Diffusion 3",
    vae=autoencoder_kl(16, scaling_factor=1.5305, shift_factor=0.0609, use_quant_conv=False, use_post_quant_conv=False),
    multiple=16,
    resolution=1024,
    denoiser=Convention("sd3", _inputs),
    text=TextMethod("sd3", _embed, (PROJECTED_CLIP, PROJECTED_CLIP, T5), 256, extra_tokens=77),
    repo="stabilityai/stable-diffusion-3-medium-diffusers",
    pipelines=("StableDiffusion3",),
    marker=Marker("joint_blocks.0.x_block.attn.qkv.weight"),
)
SD35 = replace(
    SD3,
    name="sd35",
    title="Stable Diffusion 3.5",
    repo="stabilityai/stable-diffusion-3.5-medium",
    marker=Marker("joint_blocks.0.x_block.attn.ln_k.weight"),
)
