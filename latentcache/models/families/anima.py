"""Anima, whose denoiser reads what a conditioner makes of Qwen3's states and T5's tokens.

The conditioner may be trained, so a cache holds its inputs.
"""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from latentcache.errors import UsageError
from latentcache.models.families import qwen_image
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_clips
from latentcache.models.families.text_method import (
    MOST_CHARACTERS,
    QWEN3,
    Embeddings,
    Needed,
    TextMethod,
    Tower,
    kept_rows,
)

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, qwen: Tower) -> Embeddings:
    """Run diffusers' own block, and drop its padding. The empty caption has no token, and keeps one masked row."""
    from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep

    t5 = replace(qwen, tokenizer=qwen.second_tokenizer)
    cuts = [tower.tokenise(captions, length, fill=False)[2] for tower in (qwen, t5)]
    parts: Any = SimpleNamespace(text_encoder=qwen.model, tokenizer=qwen.tokenizer, t5_tokenizer=t5.tokenizer)
    found: dict[str, Any] = AnimaTextEncoderStep.encode_prompt(
        parts, [text[:MOST_CHARACTERS] for text in captions], None, False, length, qwen.device, qwen.dtype
    )
    mask, t5_mask = found["qwen_attention_mask"].bool(), found["t5_attention_mask"].bool()
    kept = mask.clone()
    kept[:, 0] |= ~mask.any(1)
    rows: dict[str, Any] = {
        "prompt_embeds": kept_rows(found["qwen_prompt_embeds"], kept),
        "prompt_mask": kept_rows(mask, kept),
        "t5_input_ids": kept_rows(found["t5_input_ids"], t5_mask),
        "t5_mask": kept_rows(t5_mask, t5_mask),
    }
    return Embeddings(rows, list(map(any, zip(*cuts, strict=True))))


def _inputs(call: DenoiserCall) -> Arguments:
    if call.text_conditioner is None:
        raise UsageError(
            "Anima's denoiser reads text through its conditioner. "
            "Pass text_conditioner=pipeline.text_conditioner to lc.denoiser_inputs."
        )
    text = call.text_conditioner(
        source_hidden_states=call.text().to(next(call.text_conditioner.parameters())),
        target_input_ids=call.text("t5_input_ids"),
        target_attention_mask=call.text("t5_mask"),
        source_attention_mask=call.mask(),
    )
    height, width = (side * ANIMA.factor for side in call.latents.shape[2:])
    return {
        "hidden_states": call.clips,
        "timestep": call.timesteps / 1000,
        "encoder_hidden_states": text.to(call.latents),
        "padding_mask": call.latents.new_zeros(1, 1, height, width),
    }


ANIMA = Family(
    name="anima",
    title="Anima",
    vae=qwen_image.QWEN_IMAGE.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("anima", _inputs, from_clips),
    text=TextMethod(
        "anima",
        _embed,
        (QWEN3,),
        512,
        padded=False,
        width=1024,
        dtype="bfloat16",
        second_tokenizer="t5_tokenizer",
        needs=Needed("AnimaAutoBlocks", "0.39"),
    ),
    repo="circlestone-labs/Anima-Base-v1.0-Diffusers",
    pipelines=("Anima",),
    marker=Marker("llm_adapter.blocks.0.cross_attn.q_proj.weight"),
)
