"""FLUX.2: dev, which reads text with Mistral, and klein, which does with Qwen3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_tokens, to_tokens
from latentcache.models.families.references import SHRINKING
from latentcache.models.families.text_method import QWEN3, Embeddings, TextMethod, Tower
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall

_REFERENCE_STEP = 10  # between references, on the first axis of positions


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    import torch
    from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

    if tower.model.config.model_type == "qwen3":  # klein
        texts = [tower.chat(("user", text), add_generation_prompt=True, enable_thinking=False) for text in captions]
        reading = tower.read(texts, length, layers=(9, 18, 27))
    else:
        system = ("system", [{"type": "text", "text": SYSTEM_MESSAGE}])
        users = [("user", [{"type": "text", "text": text.replace("[IMG]", "")}]) for text in ("", *captions)]
        template, *texts = (tower.chat(system, user) for user in users)
        reading = tower.read(texts, length, layers=(10, 20, 30), template=template, special_tokens=False)
    return Embeddings({"prompt_embeds": torch.cat(reading.states, dim=-1)}, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    count, images = len(call.latents), [call.latents, *call.references]  # normalising has already folded the patches
    ids = [call.ids(1, *image.shape[2:], 1, first=_REFERENCE_STEP * n) for n, image in enumerate(images)]
    return call.common_arguments(torch.cat(list(map(to_tokens, images)), dim=1), call.timesteps / 1000) | {
        "img_ids": torch.cat(ids).expand(count, -1, -1),
        "txt_ids": call.ids(1, 1, 1, call.batch["prompt_embeds"].shape[1]).expand(count, -1, -1),
        "guidance": call.guidance,
    }


_LANGUAGE_MODELS = {"mistral3": "Mistral3ForConditionalGeneration"} | QWEN3

FLUX2 = Family(
    name="flux2",
    title="FLUX.2 dev and klein",
    vae=Architecture("AutoencoderKLFlux2", 32, 8),
    multiple=16,
    resolution=1024,
    denoiser=Convention("flux2", _inputs, from_tokens),
    text=TextMethod("flux2", _embed, (_LANGUAGE_MODELS,), 512, dtype="bfloat16", width=5120, layers=3),
    repo="black-forest-labs/FLUX.2-dev",
    pipelines=("Flux2", "Flux2Klein", "Flux2KleinBase"),
    references=SHRINKING,
    marker=Marker("single_stream_modulation.lin.weight"),
)
