"""Hunyuan-DiT."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from latentcache.models.families import sdxl
from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import T5, Embeddings, TextMethod, Tower

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

    from latentcache.models.denoisers import DenoiserCall

_GRID = 32  # the side, in patches, of the square into which Hunyuan-DiT fits every grid


def _embed(captions: list[str], length: int, bert: Tower, t5: Tower) -> Embeddings:
    short, long = bert.read(captions, 77), t5.read(captions, length)
    first = {"prompt_embeds": short.output[0], "prompt_mask": short.mask}
    return Embeddings(first | {"prompt_embeds_2": long.output[0], "prompt_mask_2": long.mask}, long.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    return call.common_arguments(timesteps=call.timesteps.to(call.latents.dtype)) | {
        "text_embedding_mask": call.text("prompt_mask"),
        "encoder_hidden_states_t5": call.text("prompt_embeds_2"),
        "text_embedding_mask_t5": call.text("prompt_mask_2"),
        "image_meta_size": call.sizes("original_size", "target_size", "crop_top_left"),
        "style": torch.zeros(len(call.latents), dtype=torch.long, device=call.latents.device),
        "image_rotary_emb": _rotary_embedding(call.config.attention_head_dim, *call.patches, call.latents.device),
    }


@lru_cache(maxsize=64)
def _rotary_embedding(head_width: int, rows: int, columns: int, device: Device) -> tuple[Tensor, Tensor]:
    import torch
    from diffusers.models.embeddings import get_2d_rotary_pos_embed

    height, width = (round(_GRID / max(rows, columns) * side) for side in (rows, columns))
    top, left = round((_GRID - height) / 2), round((_GRID - width) / 2)
    region = (top, left), (top + height, left + width)
    with torch.inference_mode(False):  # kept for later steps, which may need gradients
        return get_2d_rotary_pos_embed(head_width, region, (rows, columns), device=device, output_type="pt")


HUNYUAN_DIT = Family(
    name="hunyuan-dit",
    title="Hunyuan-DiT",
    vae=sdxl.SDXL.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("hunyuan", _inputs),
    text=TextMethod("hunyuan", _embed, ({"bert": "BertModel"}, T5), 256, adjustable=False, width=2048),
    repo="Tencent-Hunyuan/HunyuanDiT-v1.2-Diffusers",
    pipelines=("HunyuanDiT",),
    marker=Marker("mlp_t5.0.weight"),
)
