"""Z-Image."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families import flux1
from latentcache.models.families.family import Arguments, Convention, Family, Marker
from latentcache.models.families.text_method import QWEN3, Embeddings, TextMethod, Tower, unpadded

if TYPE_CHECKING:
    from torch import Size, Tensor

    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    texts = [tower.chat(("user", text), add_generation_prompt=True, enable_thinking=True) for text in captions]
    reading = tower.read(texts, length, fill=False, layers=(-2,))
    return unpadded(reading.states[0], reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    text, mask = call.text(), call.mask()
    return {
        "x": list(call.latents.unsqueeze(2)),
        "t": (1000 - call.timesteps) / 1000,
        "cap_feats": list(text) if mask is None else [row[kept.bool()] for row, kept in zip(text, mask, strict=True)],
    }


def _output(predictions: list[Tensor], _: Size) -> Tensor:
    import torch

    return -torch.stack(predictions).squeeze(2)  # its time runs backwards


Z_IMAGE = Family(
    name="z-image",
    title="Z-Image",
    vae=flux1.FLUX1.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("z-image", _inputs, _output),
    text=TextMethod("z-image", _embed, (QWEN3,), 512, padded=False, width=2560, dtype="bfloat16"),
    repo="Tongyi-MAI/Z-Image",
    pipelines=("ZImage",),
    marker=Marker("cap_embedder.0.weight", (2560,)),
)
