"""All that the rest of the package needs to know about a class of VAE. `architectures.py` has the table of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import sqrt
from typing import Any, Literal, NamedTuple, TypeAlias

from latentcache.normalisation import Normalisation

# diffusers makes their attributes at run time, so a type checker can know nothing of them.
VaeModule: TypeAlias = Any
VaeConfig: TypeAlias = Any


class LatentForm(NamedTuple):
    channels: int
    factor: int  # by which each side shrinks


def halved_between_blocks(config: VaeConfig) -> LatentForm:
    blocks = config.get("encoder_block_out_channels") or config["block_out_channels"]
    halvings = min(len(blocks) - 1, len(config.get("down_block_types") or blocks))
    return LatentForm(config["latent_channels"], 2**halvings)


def stated_in_config(vae: VaeModule) -> Normalisation:
    config = vae.config
    scale = float(config.get("scaling_factor") or 1)
    means, stds = _numbers(config.get("latents_mean")), _numbers(config.get("latents_std"))
    if means and stds:
        return Normalisation(means, tuple(scale / std for std in stds))
    return Normalisation((float(config.get("shift_factor") or 0),), (scale,))


def _numbers(values: Any) -> tuple[float, ...]:
    """From None, a number, a list, or an array or tensor of any shape."""
    values = values.flatten().tolist() if hasattr(values, "flatten") else values
    return tuple(map(float, [values] if isinstance(values, int | float) else values or ()))


def kept_in_batch_norm(vae: VaeModule) -> Normalisation:
    scales = (1 / sqrt(variance + vae.config.batch_norm_eps) for variance in vae.bn.running_var.tolist())
    return Normalisation(tuple(vae.bn.running_mean.tolist()), tuple(scales), fold=2)


def kept_in_buffers(vae: VaeModule) -> Normalisation:
    scales = (vae.config.scaling_factor / std for std in _numbers(vae.latents_std))
    return Normalisation(_numbers(vae.latents_mean), tuple(scales))


@dataclass(frozen=True)
class VaeKind:
    """diffusers classes that compute the same function of their weights."""

    name: str  # part of every recipe, so it never changes
    classes: tuple[str, ...]
    # Widths and depths show in the tensors' names and shapes. These settings change the output without showing there.
    settings: tuple[str, ...] = ()
    latent_form: Callable[[VaeConfig], LatentForm] = halved_between_blocks
    normalisation: Callable[[VaeModule], Normalisation] = stated_in_config
    fold: int = 1  # that of its normalisation
    other_tensors: tuple[str, ...] = ()  # how their names begin, beside those of the usual parts
    has_posterior: bool = True
    frame_factor: int | None = None  # the frames to each latent frame after the first, if it has a time axis
    folds_pixels: bool = False  # its `in_channels` counts the colours of a whole patch
    tiling: dict[str, object] = field(default_factory=dict, hash=False)  # the module's attributes, as they must be
    has_joint_qkv: bool = False  # its `to_qkv` is no mere copy, as one made by fuse_qkv_projections() is
    suits_float16: bool = True
    fastest_path: Literal["fused", "channels-last", "stock"] = "stock"
    stands_in_for: VaeKind | None = None
    telltale: str | None = None  # a tensor by which a stand-in's single file is known

    @property
    def has_frames(self) -> bool:
        return self.frame_factor is not None
