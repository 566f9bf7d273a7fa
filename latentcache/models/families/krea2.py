"""Krea 2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentcache.models.families import qwen_image
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_patches, to_patches
from latentcache.models.families.text_method import QWEN3_VL, Embeddings, TextMethod, Tower, padded, unpadded

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall

_LAYERS = tuple(range(2, 36, 3))
_OPENING, _CLOSING = qwen_image.TEMPLATE.split("{}")
_CLOSING_TOKENS = 5


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    """Embed without the pipeline's padding, which lies before the closing tokens and takes no positions."""
    import torch

    start, texts = qwen_image.PREFIX_TOKENS, [_OPENING + text for text in captions]
    ids, mask, truncated = tower.tokenise(texts, start + length - _CLOSING_TOKENS, fill=False)
    closing = ids.new_tensor(tower.tokenizer.encode(_CLOSING))
    ids, mask = padded([torch.cat([row[kept.bool()], closing]) for row, kept in zip(ids, mask, strict=True)])
    _, states = tower.run(ids, mask, layers=tuple(tower.settings["layers"]), template=tower.tokenizer.encode(_OPENING))
    return unpadded(torch.stack(states, dim=2)[:, start:], mask[:, start:].to(tower.device), truncated)


def _settings(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    return {"layers": list(pipeline.get("text_encoder_select_layers") or _LAYERS)}


def _inputs(call: DenoiserCall) -> Arguments:
    from torch.nn.functional import pad

    text_tokens = call.text().shape[1]  # which are all at position 0
    return call.common_arguments(to_patches(call.latents), call.timesteps / 1000) | {
        "position_ids": pad(call.ids(1, *call.patches), (0, 0, text_tokens, 0)).float(),
        "encoder_attention_mask": call.mask(),
    }


KREA2 = Family(
    name="krea2",
    title="Krea 2",
    vae=qwen_image.QWEN_IMAGE.vae,
    multiple=16,
    resolution=1024,
    denoiser=Convention("krea2", _inputs, from_patches),
    text=TextMethod(
        "krea2",
        _embed,
        (QWEN3_VL,),
        512,
        padded=False,
        width=2560,
        dtype="bfloat16",
        layers=len(_LAYERS),
        settings=_settings,
    ),
    repo="krea/Krea-2-Raw",
    pipelines=("Krea2", "Krea2Turbo"),
    marker=Marker("txtfusion.projector.weight"),
)
