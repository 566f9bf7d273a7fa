"""PixArt-Sigma."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families import sdxl
from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import T5, Embeddings, TextMethod, Tower, unpadded

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, t5: Tower) -> Embeddings:
    reading = t5.read([text.lower().strip() for text in captions], length, fill=False)
    return unpadded(reading.output[0], reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    added = {"resolution": None, "aspect_ratio": None}
    return call.common_arguments() | {"encoder_attention_mask": call.mask(), "added_cond_kwargs": added}


PIXART_SIGMA = Family(
    name="pixart-sigma",
    title="PixArt-Sigma",
    vae=sdxl.SDXL.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("pixart", _inputs),
    text=TextMethod("pixart", _embed, (T5,), 300, padded=False),
    repo="PixArt-alpha/PixArt-Sigma-XL-2-1024-MS",
    pipelines=("PixArtSigma",),
    marker=Marker("t_block.1.weight"),
)
