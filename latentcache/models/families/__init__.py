"""The model families. Each has a file here with its VAE, its way of embedding text and its denoiser's arguments.

To add one, write its file and list it below. Importing this needs no torch, so the files import it in their functions.
"""

from dataclasses import replace
from difflib import get_close_matches

from latentcache.errors import UsageError
from latentcache.models.families import (
    anima,
    chroma,
    ernie_image,
    flux1,
    flux1_kontext,
    flux2,
    hunyuan_dit,
    hunyuan_video,
    ideogram4,
    krea2,
    ltx_video,
    pixart,
    qwen_image,
    qwen_image_edit,
    sana,
    sd,
    sd3,
    sdxl,
    wan,
    z_image,
)
from latentcache.models.families.family import CUSTOM_NAME, Family
from latentcache.models.vae.architectures import BUILTIN, Architecture

__all__ = ["CUSTOM", "FAMILIES", "Family", "custom_family", "get_family"]

_BUILTIN = Family(
    name="builtin",
    title="For trials; fits no pretrained denoiser",
    vae=BUILTIN,
    multiple=8,
    resolution=512,
    denoiser=sd.DENOISER,
    fps=16,
    takes_image_condition=True,
)

# A family comes after any other whose `marker` its checkpoints have too, as Sana's have PixArt's. An edit
# model's file looks like its base's, so it comes before that, and --model tells them apart.
_LISTED = (
    sd.SD15,
    sd.SD21,
    sdxl.SDXL,
    sd3.SD3,
    sd3.SD35,
    flux1_kontext.FLUX1_KONTEXT,
    flux1.FLUX1,
    flux2.FLUX2,
    hunyuan_dit.HUNYUAN_DIT,
    pixart.PIXART_SIGMA,
    sana.SANA,
    qwen_image_edit.QWEN_IMAGE_EDIT,
    qwen_image.QWEN_IMAGE,
    z_image.Z_IMAGE,
    krea2.KREA2,
    ideogram4.IDEOGRAM4,
    anima.ANIMA,
    chroma.CHROMA,
    ernie_image.ERNIE_IMAGE,
    wan.WAN21,
    wan.WAN22,
    ltx_video.LTX_VIDEO,
    hunyuan_video.HUNYUAN_VIDEO,
    _BUILTIN,
)
FAMILIES = {family.name: family for family in _LISTED}

# It takes any VAE, so it has no latent form until `custom_family` gives it one.
CUSTOM = Family(
    CUSTOM_NAME, "Any VAE, named by --vae", Architecture("AutoencoderKL", 0, 1), 1, 512, denoiser=None, fps=16
)


def get_family(name: str) -> Family:
    if name == CUSTOM.name:
        return CUSTOM
    if name not in FAMILIES:
        names = [*FAMILIES, CUSTOM.name]
        guess = "".join(f" Did you mean {near}?" for near in get_close_matches(str(name).lower(), names, n=1))
        raise UsageError(f"There is no model family {name!r}.{guess} The families are {', '.join(names)}.")
    return FAMILIES[name]


def custom_family(channels: int, factor: int, multiple: int, frame_factor: int | None = None) -> Family:
    """Return the custom family for a VAE with this latent form. Without a stride in time, it takes only stills."""
    vae = replace(CUSTOM.vae, channels=channels, factor=factor, frame_factor=frame_factor)
    return replace(CUSTOM, vae=vae, multiple=multiple, fps=CUSTOM.fps if frame_factor else None)
