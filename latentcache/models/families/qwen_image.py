"""Qwen-Image."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_patches, to_patches
from latentcache.models.families.text_method import Embeddings, TextMethod, Tower, unpadded
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall

TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREFIX_TOKENS = 34
QWEN_VL = {"qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration"}


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    start, texts = PREFIX_TOKENS, [TEMPLATE.format(text) for text in captions]
    reading = tower.read(texts, start + length, fill=False, template=TEMPLATE.format(""))
    return unpadded(reading.output[0][:, start:], reading.mask[:, start:], reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    return call.common_arguments(to_patches(call.latents), call.timesteps / 1000) | {
        "encoder_hidden_states_mask": call.mask(),
        "img_shapes": [[(1, *call.patches)]] * len(call.latents),
        "guidance": call.guidance,
    }


DENOISER = Convention("qwen", _inputs, from_patches)

QWEN_IMAGE = Family(
    name="qwen-image",
    title="Qwen-Image",
    vae=Architecture("AutoencoderKLQwenImage", 16, 8),
    multiple=16,
    resolution=1328,
    denoiser=DENOISER,
    text=TextMethod("qwen", _embed, (QWEN_VL,), 512, padded=False, width=3584, dtype="bfloat16"),
    repo="Qwen/Qwen-Image",
    pipelines=("QwenImage",),
    marker=Marker("transformer_blocks.0.img_mod.1.weight"),
)
