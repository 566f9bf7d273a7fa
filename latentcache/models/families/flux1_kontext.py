"""FLUX.1 Kontext, which edits one reference."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from latentcache.models.families import flux1
from latentcache.models.families.family import Arguments, Convention, from_patches, to_patches
from latentcache.models.families.references import ReferenceRule, ReferenceSize, stretched

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall

_RESOLUTION = 1024
_UPRIGHT = (
    (672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184), (944, 1104), (1024, 1024)
)  # fmt: skip
_SIZES = sorted({*_UPRIGHT, *(size[::-1] for size in _UPRIGHT)})


def _fit(width: int, height: int, resolution: int) -> ReferenceSize:
    """Return the size of the nearest shape that the model was trained on."""
    width, height = stretched(width, height).size
    nearest = min(_SIZES, key=lambda size: abs(width / height - size[0] / size[1]))
    return stretched(*(side * resolution // _RESOLUTION for side in nearest))


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    call.refuse_pairs()
    images = [call.latents, *call.references]
    ids = [call.ids(1, image.shape[2] // 2, image.shape[3] // 2, first=n) for n, image in enumerate(images)]
    joined = {"hidden_states": torch.cat(list(map(to_patches, images)), dim=1), "img_ids": torch.cat(ids).float()}
    return flux1.DENOISER.inputs(call) | joined


FLUX1_KONTEXT = replace(
    flux1.FLUX1,
    name="flux1-kontext",
    title="FLUX.1 Kontext",
    denoiser=Convention("flux1", _inputs, from_patches),
    repo="black-forest-labs/FLUX.1-Kontext-dev",
    pipelines=("FluxKontext",),
    references=ReferenceRule(_fit, most=1),
)
