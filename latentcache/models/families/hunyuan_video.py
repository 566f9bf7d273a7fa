"""HunyuanVideo."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_clips
from latentcache.models.families.text_method import CLIP, Embeddings, TextMethod, Tower, unpadded
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, llama: Tower, clip: Tower) -> Embeddings:
    from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

    template, start = str(DEFAULT_PROMPT_TEMPLATE["template"]), int(DEFAULT_PROMPT_TEMPLATE["crop_start"])
    texts = [template.format(text) for text in captions]
    reading = llama.read(texts, start + length, fill=False, layers=(-3,), template=template.format(""))
    embeddings = unpadded(reading.states[0][:, start:], reading.mask[:, start:], reading.truncated)
    embeddings.rows["pooled_prompt_embeds"] = clip.read(captions, 77, masked=False).output.pooler_output
    return embeddings


def _inputs(call: DenoiserCall) -> Arguments:
    return call.common_arguments(call.clips) | {
        "encoder_attention_mask": call.full_mask(),
        "pooled_projections": call.text("pooled_prompt_embeds"),
        "guidance": None if call.guidance is None else call.guidance * 1000,
    }


HUNYUAN_VIDEO = Family(
    name="hunyuan-video",
    title="HunyuanVideo",
    vae=Architecture("AutoencoderKLHunyuanVideo", 16, 8),
    multiple=16,
    resolution=960,
    denoiser=Convention("hunyuan-video", _inputs, from_clips, takes_clips=True),
    text=TextMethod("hunyuan-video", _embed, ({"llama": "LlamaModel"}, CLIP), 256, padded=False, dtype="bfloat16"),
    repo="hunyuanvideo-community/HunyuanVideo",
    fps=24,
    pipelines=("HunyuanVideo",),
    marker=Marker("txt_in.individual_token_refiner.blocks.0.norm1.weight"),
)
