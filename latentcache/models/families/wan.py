"""Wan 2.1 and 2.2."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

from latentcache.errors import UsageError, require
from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_clips
from latentcache.models.families.text_method import MOST_CHARACTERS, T5, Embeddings, TextMethod, Tower, unpadded
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.models.denoisers import DenoiserCall

_TEXT_TOKENS = 512  # Wan takes no mask, and was trained on text padded with zeros to this length
_COPIES_21 = "Comfy-Org/Wan_2.1_ComfyUI_repackaged/split_files"
_COPIES_22 = "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/split_files"
_UMT5_COPY = f"{_COPIES_21}/text_encoders/umt5_xxl_fp16.safetensors"

_VAE_22 = Architecture("AutoencoderKLWan", 48, 16).but(
    z_dim=48,
    base_dim=160,
    decoder_base_dim=256,
    is_residual=True,
    patch_size=2,
    in_channels=12,
    out_channels=12,
    scale_factor_spatial=16,
    latents_mean=(
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    latents_std=(
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
)  # fmt: skip


def _embed(captions: list[str], length: int, t5: Tower) -> Embeddings:
    ftfy = require("ftfy", "text", "Cleaning captions for Wan")
    fixed = (ftfy.fix_text(text[:MOST_CHARACTERS]) for text in captions)
    texts = [" ".join(html.unescape(html.unescape(text)).split()) for text in fixed]
    reading = t5.read(texts, length, fill=False)
    return unpadded(reading.output[0], reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    import torch
    from torch.nn.functional import pad

    arguments, is_of_clips = call.common_arguments(call.clips), call.latents.ndim == 5
    if is_of_clips and call.config.in_channels > call.latents.shape[1]:
        arguments["hidden_states"] = torch.cat([call.latents, _image_condition(call).to(call.latents)], dim=1)
    if reads_image := is_of_clips and call.config.image_dim is not None:
        arguments["encoder_hidden_states_image"] = _image_embeds(call).to(call.latents)
    if call.mask() is not None or reads_image:  # the attention tells the image's tokens from the text's by counting
        text = arguments["encoder_hidden_states"]
        arguments["encoder_hidden_states"] = pad(text, (0, 0, 0, max(0, _TEXT_TOKENS - text.shape[1])))
    return arguments


def _image_condition(call: DenoiserCall) -> Tensor:
    extra, condition = call.config.in_channels - call.latents.shape[1], call.batch.get("image_condition")
    if condition is None or condition.shape[1] != extra:
        raise UsageError(
            f"This denoiser takes {call.config.in_channels} channels, {extra} more than the latents have. "
            "For image-to-video, encode with --model wan21 and --image-condition."
        )
    return condition


def _image_embeds(call: DenoiserCall) -> Tensor:
    """Return CLIP's states of each sample's first frame, followed by those of its last if the denoiser reads both."""
    import torch

    features = call.batch.get("features", {})
    if call.config.get("pos_embed_seq_len"):
        if not {"image_embeds", "last_image_embeds"} <= features.keys():
            raise UsageError(
                "This denoiser reads CLIP's states of the first frame and the last. "
                "Encode with --last-frame and --features image_embeds=PIPELINE, naming its folder or repository."
            )
        return torch.stack([features["image_embeds"], features["last_image_embeds"]], dim=1).flatten(0, 1)
    if "image_embeds" not in features:
        raise UsageError(
            "This denoiser reads CLIP's states of the first frame. Encode with --features image_embeds=PIPELINE, "
            "naming its folder or repository."
        )
    return features["image_embeds"]


_DENOISER = Convention("wan", _inputs, from_clips, takes_clips=True)
_TEXT = TextMethod("wan", _embed, (T5,), 512, padded=False, xxl_type="umt5")

WAN21 = Family(
    name="wan21",
    title="Wan 2.1 and 2.2 A14B",
    vae=Architecture("AutoencoderKLWan", 16, 8),
    multiple=16,
    resolution=640,
    denoiser=_DENOISER,
    text=_TEXT,
    repo="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    fps=16,
    pipelines=("Wan", "Wan22", "WanVACE"),
    marker=Marker("head.head.weight"),
    takes_image_condition=True,
    safetensors_copies={"--vae": f"{_COPIES_21}/vae/wan_2.1_vae.safetensors", "--text-encoder": _UMT5_COPY},
)
WAN22 = Family(
    name="wan22",
    title="Wan 2.2 5B",
    vae=_VAE_22,
    multiple=32,
    resolution=960,
    denoiser=_DENOISER,
    text=_TEXT,
    repo="Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    fps=24,
    pipelines=("Wan", "Wan22"),
    marker=Marker("head.head.weight", (192,)),
    first_frame_patch=2,
    safetensors_copies={"--vae": f"{_COPIES_22}/vae/wan2.2_vae.safetensors", "--text-encoder": _UMT5_COPY},
)
