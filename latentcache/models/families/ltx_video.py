"""LTX-Video."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.models.families.family import Arguments, Convention, Family, Marker, from_tokens, to_tokens
from latentcache.models.families.text_method import T5, Embeddings, TextMethod, Tower, unpadded
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from latentcache.models.denoisers import DenoiserCall


def _embed(captions: list[str], length: int, t5: Tower) -> Embeddings:
    """Embed as Lightricks' own pipeline does, and diffusers' LTXConditionPipeline."""
    reading = t5.read([text.strip() for text in captions], length, fill=False)
    return unpadded(reading.output[0], reading.mask, reading.truncated)


def _embed_unmasked(captions: list[str], length: int, t5: Tower) -> Embeddings:
    """Embed as diffusers' LTXPipeline does. Only columns that were begun this way use it."""
    reading = t5.read(captions, length, masked=False)  # T5 reads the padding, though the denoiser does not
    return unpadded(reading.output[0], reading.mask, reading.truncated)


def _inputs(call: DenoiserCall) -> Arguments:
    import torch

    frames, height, width = call.clips.shape[2:]
    fps = call.batch["fps"] if frames > 1 else LTX_VIDEO.fps  # a still has none
    rates = torch.as_tensor(fps, dtype=torch.float64, device="cpu").flatten().tolist()
    seconds = [LTX_VIDEO.frame_factor / rate for rate in rates]  # between latent frames
    step = seconds[0] if len(set(seconds)) == 1 else call.per_sample(seconds, "fps").view(-1, 1, 1, 1, 1)
    return call.common_arguments(to_tokens(call.latents)) | {
        "encoder_attention_mask": call.mask(),
        "num_frames": frames,
        "height": height,
        "width": width,
        "rope_interpolation_scale": (step, LTX_VIDEO.factor, LTX_VIDEO.factor),
    }


LTX_VIDEO = Family(
    name="ltx-video",
    title="LTX-Video",
    vae=Architecture("AutoencoderKLLTXVideo", 128, 32),
    multiple=32,
    resolution=608,
    denoiser=Convention("ltx", _inputs, from_tokens, takes_clips=True),
    text=TextMethod("ltx-masked", _embed, (T5,), 256, padded=False),
    former_text=TextMethod("ltx", _embed_unmasked, (T5,), 128),
    repo="Lightricks/LTX-Video",
    fps=25,
    pipelines=("LTX", "LTXCondition"),
    marker=Marker("patchify_proj.weight"),
    first_frame_patch=1,
)
