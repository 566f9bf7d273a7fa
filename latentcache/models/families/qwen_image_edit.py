"""Qwen-Image-Edit, whose text encoder sees the references too.

The first release takes one reference. 2509 and 2511 take several, which they number and show to it smaller. The class
of the text encoder's pipeline tells the two forms apart.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import sqrt
from typing import TYPE_CHECKING, Any

from latentcache.errors import UsageError
from latentcache.models.families import qwen_image
from latentcache.models.families.family import Arguments, Convention, from_patches, to_patches
from latentcache.models.families.references import ReferenceRule, ReferenceSize, stretched
from latentcache.models.families.text_method import Embeddings, Prompt, TextMethod, Tower, padded, unpadded

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.models.denoisers import DenoiserCall

_TEMPLATE = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_PREFIX_TOKENS = 64
_IMAGE_TOKEN = "<|image_pad|>"
_IMAGE = f"<|vision_start|>{_IMAGE_TOKEN}<|vision_end|>"
_MULTIPLE = 32
_RESOLUTION, _NUMBERED_RESOLUTION = 1024, 384  # at which the text encoder sees a reference
_REFERENCE_TOKENS = 1400  # of one at 1024, or of seven at 384


def _fit(width: int, height: int, resolution: int) -> ReferenceSize:
    """Return the size that has the resolution's area, whether that shrinks the picture or enlarges it."""
    ratio = width / height
    across = sqrt(resolution**2 * ratio)
    return stretched(*(max(1, round(side / _MULTIPLE)) * _MULTIPLE for side in (across, across / ratio)))


def _settings(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    return {"numbered": "EditPlus" in pipeline.get("_class_name", "EditPlus")}


def _embed(prompts: list[Prompt], length: int, tower: Tower) -> Embeddings:
    from PIL.Image import Resampling

    resolution = _NUMBERED_RESOLUTION if tower.settings["numbered"] else _RESOLUTION
    images = [image for prompt in prompts for image in prompt.references]
    images = [image.resize(_fit(*image.size, resolution).size, Resampling.LANCZOS) for image in images]
    rows, truncated = zip(*(_tokenise(prompt, length, tower) for prompt in prompts), strict=True)
    inputs, image_id = {}, tower.model.config.image_token_id
    if images:
        seen = tower.image_processor(images=images, return_tensors="pt")
        counts = iter((seen.image_grid_thw.prod(1) // tower.image_processor.merge_size**2).tolist())
        rows = tuple(
            row.repeat_interleave(row.new_tensor([next(counts) if id == image_id else 1 for id in row.tolist()]))
            for row in rows
        )
        inputs = {name: seen[name].to(tower.device) for name in ("pixel_values", "image_grid_thw")}
    ids, mask = padded(rows)
    # Without these types, transformers 5 gives an image's tokens the positions of text. diffusers leaves them out.
    types = (ids == image_id).int().to(tower.device)
    output, _ = tower.run(ids, mask, mm_token_type_ids=types, use_cache=False, **inputs)
    return unpadded(output[0][:, _PREFIX_TOKENS:], mask[:, _PREFIX_TOKENS:].to(tower.device), list(truncated))


def _tokenise(prompt: Prompt, length: int, tower: Tower) -> tuple[Tensor, bool]:
    """Return a prompt's ids, with one for each reference, and whether it was cut. The references are not counted."""
    count = len(prompt.references)
    if tower.settings["numbered"]:
        pictures = "".join(f"Picture {number}: {_IMAGE}" for number in range(1, count + 1))
    elif count > 1:
        raise UsageError(
            f"A sample has {count} references, and the first Qwen-Image-Edit takes one. "
            f"Give --text-encoder the pipeline of 2509 or 2511, such as {QWEN_IMAGE_EDIT.repo}."
        )
    else:
        pictures = _IMAGE * count
    text = _TEMPLATE.format(pictures + prompt.text.replace(_IMAGE_TOKEN, " "))
    room = len(tower.tokenizer.encode(_TEMPLATE.format(pictures))) + length
    ids, _, truncated = tower.tokenise([text], room, fill=False)
    return ids[0], truncated[0]


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    call.refuse_pairs()
    images = [call.latents, *call.references]
    return qwen_image.DENOISER.inputs(call) | {
        "hidden_states": torch.cat(list(map(to_patches, images)), dim=1),
        "img_shapes": [[(1, image.shape[2] // 2, image.shape[3] // 2) for image in images]] * len(call.latents),
    }


QWEN_IMAGE_EDIT = replace(
    qwen_image.QWEN_IMAGE,
    name="qwen-image-edit",
    title="Qwen-Image-Edit, 2509 and 2511",
    resolution=_RESOLUTION,
    denoiser=Convention("qwen", _inputs, from_patches),
    text=TextMethod(
        "qwen-edit",
        _embed,
        (qwen_image.QWEN_VL,),
        1024,
        padded=False,
        width=3584,
        dtype="bfloat16",
        extra_tokens=_REFERENCE_TOKENS,
        sees_references=True,
        settings=_settings,
    ),
    repo="Qwen/Qwen-Image-Edit-2511",
    pipelines=("QwenImageEdit", "QwenImageEditPlus"),
    references=ReferenceRule(_fit),
)
