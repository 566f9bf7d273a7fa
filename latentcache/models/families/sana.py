"""Sana."""

from __future__ import annotations

from inspect import signature
from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import Embeddings, TextMethod, Tower, unpadded
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall

_VAE = Architecture("AutoencoderDC", 32, 32).but(
    encoder_block_types=("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
    decoder_block_types=("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
    downsample_block_type="Conv",
    upsample_block_type="interpolate",
    scaling_factor=0.41407,
)


def _embed(captions: list[str], length: int, gemma: Tower) -> Embeddings:
    from diffusers import SanaPipeline

    instruction = "\n".join(signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default)
    # The first token is kept. So is the instruction's last, since it may have merged with the caption's first.
    dropped = len(gemma.tokenizer.encode(instruction)) - 2
    # The empty caption stands for the negative prompt, which the pipeline encodes without the instruction.
    texts = [instruction + text.lower().strip() if text else "" for text in captions]
    reading = gemma.read(texts, dropped + length, fill=False, template=instruction)
    kept = reading.mask.clone()
    kept[:, 1 : 1 + dropped] = False
    return unpadded(reading.output[0], kept, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    return call.common_arguments(timesteps=call.timesteps * call.config.timestep_scale) | {
        "encoder_attention_mask": call.mask()
    }


SANA = Family(
    name="sana",
    title="Sana",
    vae=_VAE,
    multiple=32,
    resolution=1024,
    denoiser=Convention("sana", _inputs),
    text=TextMethod("sana", _embed, ({"gemma2": "Gemma2Model"},), 300, padded=False, width=2304, dtype="bfloat16"),
    repo="Efficient-Large-Model/Sana_1600M_1024px_diffusers",
    pipelines=("Sana",),
    marker=Marker("blocks.0.mlp.inverted_conv.conv.weight"),
)
