"""Ideogram 4."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache.models.families import flux2
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_tokens, to_tokens
from latentcache.models.families.text_method import QWEN3_VL, Embeddings, TextMethod, Tower, unpadded

if TYPE_CHECKING:
    from torch import Size, Tensor

    from latentcache.models.denoisers import DenoiserCall

_LAYERS = (*range(1, 35, 3), 36)  # the last one's output too is taken before the final norm
_IMAGE, _TEXT = 2, 3  # the denoiser's marks for tokens
_IMAGE_POSITION = 65536  # where the image's coordinates begin


def _embed(captions: list[str], length: int, tower: Tower) -> Embeddings:
    import torch

    texts = [tower.chat(("user", [{"type": "text", "text": text}]), add_generation_prompt=True) for text in captions]
    reading = tower.read(texts, length, fill=False, layers=_LAYERS, special_tokens=False)
    return unpadded(torch.stack(reading.states, dim=-1).flatten(2), reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    """Lay out each sample as one sequence: its padding, its text, then its image."""
    import torch
    from torch.nn.functional import pad

    image, text = to_tokens(call.latents), call.text()
    (count, image_tokens, _), text_tokens = image.shape, text.shape[1]
    is_text, order = call.full_mask().sort(stable=True)
    text_positions = (is_text.cumsum(1) - 1).clamp(min=0)[..., None].expand(-1, -1, 3)
    image_positions = (call.ids(1, *call.latents.shape[2:]) + _IMAGE_POSITION).expand(count, -1, -1)
    return {
        "hidden_states": pad(image, (0, 0, text_tokens, 0)),
        "timestep": (1 - call.timesteps / 1000).to(image),
        "encoder_hidden_states": pad(text.take_along_dim(order[..., None], 1), (0, 0, 0, image_tokens)),
        "position_ids": torch.cat([text_positions, image_positions], dim=1),
        "segment_ids": pad(torch.where(is_text, 1, -1), (0, image_tokens), value=1),
        "indicator": pad(is_text * _TEXT, (0, image_tokens), value=_IMAGE),
    }


def _output(prediction: Tensor, shape: Size) -> Tensor:
    return -from_tokens(prediction[:, -shape[2:].numel() :], shape)  # its time runs backwards


IDEOGRAM4 = Family(
    name="ideogram4",
    title="Ideogram 4",
    vae=replace(flux2.FLUX2.vae, folds_channels_last=True),
    multiple=16,
    resolution=1024,
    denoiser=Convention("ideogram4", _inputs, _output),
    text=TextMethod("ideogram4", _embed, (QWEN3_VL,), 2048, dtype="bfloat16", layers=len(_LAYERS), padded=False),
    repo="ideogram-ai/ideogram-4-fp8",
    pipelines=("Ideogram4",),
    marker=Marker("embed_image_indicator.weight", unless="ref_latent_proj.weight"),  # which Ideogram 4.6 has
)
