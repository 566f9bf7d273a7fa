"""ERNIE-Image."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache.models.families import flux2
from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import Embeddings, TextMethod, Tower, unpadded

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    tokenizer = tower.tokenizer
    # A tokenizer that adds no token of its own would leave the empty caption without any.
    texts = [text if tokenizer(text[:64]).input_ids else text + tokenizer.bos_token for text in captions]
    reading = tower.read(texts, min(length, tokenizer.model_max_length), fill=False, layers=(-2,))
    return unpadded(reading.states[0], reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    return {
        "hidden_states": call.latents,
        "timestep": call.timesteps,
        "text_bth": call.text(),
        "text_lens": call.full_mask().sum(1),
    }


ERNIE_IMAGE = Family(
    name="ernie-image",
    title="ERNIE-Image",
    vae=replace(flux2.FLUX2.vae, batch_norm_eps=1e-5),
    multiple=16,
    resolution=1024,
    denoiser=Convention("ernie", _inputs),
    text=TextMethod(
        "ernie", _embed, ({"mistral3": "Mistral3Model"},), 2048, dtype="bfloat16", padded=False, width=2560
    ),
    repo="baidu/ERNIE-Image",
    pipelines=("ErnieImage",),
    marker=Marker("layers.0.mlp.linear_fc2.weight"),
)
