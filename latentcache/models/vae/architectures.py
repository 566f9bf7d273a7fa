"""The classes of VAE, and all that the rest of the package needs to know about each.

A `VaeKind` describes a class. An `Architecture` adds the sizes and constants of one published VAE.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any, Literal, NamedTuple, TypeAlias

from latentcache.normalisation import Normalisation

# diffusers makes their attributes at run time, so a type checker can know nothing of them.
VaeModule: TypeAlias = Any
VaeConfig: TypeAlias = Any


class LatentForm(NamedTuple):
    channels: int
    factor: int  # by which each side shrinks


def _usual_form(config: VaeConfig) -> LatentForm:
    """Return the latent's form for an encoder that halves each side between its blocks."""
    blocks = config.get("encoder_block_out_channels") or config["block_out_channels"]
    halvings = min(len(blocks) - 1, len(config.get("down_block_types") or blocks))
    return LatentForm(config["latent_channels"], 2**halvings)


def _wan_form(config: VaeConfig) -> LatentForm:
    return LatentForm(config["z_dim"], 2 ** (len(config["dim_mult"]) - 1) * (config.get("patch_size") or 1))


def _ltx_form(config: VaeConfig) -> LatentForm:
    halved = config["patch_size"] * 2 ** sum(config["spatio_temporal_scaling"])
    return LatentForm(config["latent_channels"], config.get("spatial_compression_ratio") or halved)


def _hunyuan_form(config: VaeConfig) -> LatentForm:
    return LatentForm(config["latent_channels"], config["spatial_compression_ratio"])


def _wan_frame_factor(config: VaeConfig) -> int:
    return 2 ** sum(config["temperal_downsample"][: len(config["dim_mult"]) - 1])


def _ltx_frame_factor(config: VaeConfig) -> int:
    halves = config["spatio_temporal_scaling"]
    ways = zip(halves, config.get("downsample_type") or ["conv"] * len(halves), strict=False)
    return config["patch_size_t"] * 2 ** sum(bool(halved) and way != "spatial" for halved, way in ways)


def _normalisation_in_config(vae: VaeModule) -> Normalisation:
    config = vae.config
    scale = float(config.get("scaling_factor") or 1)
    means, stds = _numbers(config.get("latents_mean")), _numbers(config.get("latents_std"))
    if means and stds:
        return Normalisation(means, tuple(scale / std for std in stds))
    return Normalisation((float(config.get("shift_factor") or 0),), (scale,))


def _normalisation_in_batch_norm(vae: VaeModule, epsilon: float | None = None) -> Normalisation:
    scales = (1 / sqrt(variance + (epsilon or vae.config.batch_norm_eps)) for variance in vae.bn.running_var.tolist())
    return Normalisation(tuple(vae.bn.running_mean.tolist()), tuple(scales), fold=2)


def _normalisation_in_buffers(vae: VaeModule) -> Normalisation:
    scales = (vae.config.scaling_factor / std for std in _numbers(vae.latents_std))
    return Normalisation(_numbers(vae.latents_mean), tuple(scales))


def _numbers(values: Any) -> tuple[float, ...]:
    """Return the floats in None, a number, a list, or an array or tensor of any shape."""
    values = values.flatten().tolist() if hasattr(values, "flatten") else values
    return tuple(map(float, [values] if isinstance(values, int | float) else values or ()))


@dataclass(frozen=True)
class VaeKind:
    """diffusers classes that compute the same function of their weights."""

    name: str  # part of every recipe, so it never changes
    classes: tuple[str, ...]
    # Widths and depths show in the tensors' names and shapes. These settings change the output without showing there.
    settings: tuple[str, ...] = ()
    latent_form: Callable[[VaeConfig], LatentForm] = _usual_form
    normalisation: Callable[[VaeModule], Normalisation] = _normalisation_in_config
    fold: int = 1  # that of its normalisation
    other_tensors: tuple[str, ...] = ()  # how their names begin, beside those of the usual parts
    has_posterior: bool = True
    frame_factor: int | None = None  # the frames to each latent frame after the first, if it has a time axis
    own_frame_factor: Callable[[VaeConfig], int | None] = lambda config: None  # a custom VAE's may be another
    folds_pixels: bool = False  # its `in_channels` counts the colours of a whole patch
    tiling: dict[str, object] = field(default_factory=dict, hash=False)  # the module's attributes, as they must be
    has_joint_qkv: bool = False  # its `to_qkv` is no mere copy, as one made by fuse_qkv_projections() is
    suits_float16: bool = True
    fastest_path: Literal["fused", "channels-last", "stock"] = "stock"
    stands_in_for: VaeKind | None = None
    marker: str | None = None  # a tensor by which a stand-in's single file is known

    @property
    def has_frames(self) -> bool:
        return self.frame_factor is not None

    @property
    def normalises_by_weights(self) -> bool:
        """Whether its normalisation is among its tensors, and not in its configuration."""
        return self.normalisation is not _normalisation_in_config


_KL = VaeKind("kl", ("AutoencoderKL",), ("act_fn", "norm_num_groups"), fastest_path="fused")
KINDS = (
    _KL,
    replace(
        _KL,
        name="flux2",
        classes=("AutoencoderKLFlux2",),
        normalisation=_normalisation_in_batch_norm,
        fold=2,
        other_tensors=("bn.",),
    ),
    VaeKind(
        name="wan",
        classes=("AutoencoderKLQwenImage", "AutoencoderKLWan"),
        settings=("patch_size",),
        latent_form=_wan_form,
        other_tensors=("conv1.", "conv2."),
        frame_factor=4,
        own_frame_factor=_wan_frame_factor,
        folds_pixels=True,
        has_joint_qkv=True,
        fastest_path="fused",
    ),
    VaeKind(
        name="ltx",
        classes=("AutoencoderKLLTXVideo",),
        settings=("patch_size", "patch_size_t", "resnet_norm_eps", "encoder_causal"),
        latent_form=_ltx_form,
        normalisation=_normalisation_in_buffers,
        other_tensors=("latents_mean", "latents_std"),
        frame_factor=8,
        own_frame_factor=_ltx_frame_factor,
        tiling={"use_framewise_decoding": False},  # which, despite its name, switches the encoder's tiles too
        fastest_path="channels-last",
    ),
    VaeKind(
        name="hunyuan-video",
        classes=("AutoencoderKLHunyuanVideo",),
        settings=("act_fn", "norm_num_groups", "temporal_compression_ratio"),
        latent_form=_hunyuan_form,
        frame_factor=4,
        own_frame_factor=lambda config: config["temporal_compression_ratio"],
        # Its norms gather over time, so its tiles of frames are part of the latent. diffusers uses these.
        tiling={"use_framewise_encoding": True, "tile_sample_min_num_frames": 16, "tile_sample_stride_num_frames": 12},
    ),
    VaeKind(
        name="dc",
        classes=("AutoencoderDC",),
        settings=("attention_head_dim", "encoder_out_shortcut"),
        has_posterior=False,
        # Sana's authors rule out float16, and its linear attention sums over more positions than a self-check has.
        suits_float16=False,
        fastest_path="channels-last",
    ),
    VaeKind(
        name="tiny",
        classes=("AutoencoderTiny",),
        settings=("act_fn",),
        has_posterior=False,
        fastest_path="channels-last",
        stands_in_for=_KL,
        marker="encoder.layers.0.weight",
    ),
)
# A user's own module, in the wrapper `modules.AdaptedVae`.
ADAPTED_KIND = VaeKind(
    "module",
    ("AdaptedVae",),
    latent_form=lambda config: LatentForm(config["latent_channels"], config["factor"]),
    own_frame_factor=lambda config: config["frame_factor"],
)
UNKNOWN_KIND = VaeKind("unknown", ())


def kind_named(*class_names: str) -> VaeKind:
    """Return the kind of the first of these classes that has one."""
    return next((kind for name in class_names for kind in KINDS if name in kind.classes), UNKNOWN_KIND)


def kind_of(vae: VaeModule) -> VaeKind:
    """Return a module's kind. Going by the names of its class and its bases spares the import of diffusers."""
    names = [cls.__name__ for cls in type(vae).__mro__]
    return ADAPTED_KIND if names[0] in ADAPTED_KIND.classes else kind_named(*names)


def frame_factor_of(vae: VaeModule) -> int | None:
    """Return a module's stride in time, or None if it takes only stills."""
    return kind_of(vae).own_frame_factor(getattr(vae, "config", None))


@dataclass(frozen=True)
class Architecture:
    """A diffusers class, and the arguments in which a VAE differs from that class's defaults."""

    class_name: str
    channels: int
    factor: int
    config: dict[str, object] = field(default_factory=dict, hash=False)
    # Other families' ways to use the batch norm of FLUX.2's class, which no configuration states.
    batch_norm_eps: float | None = None
    folds_channels_last: bool = False
    frame_factor: int | None = None  # if not that of its kind

    @property
    def kind(self) -> VaeKind:
        return kind_named(self.class_name)

    def normalisation(self, vae: VaeModule) -> Normalisation:
        """Return how the latents of a module that fits this architecture are normalised."""
        if self.batch_norm_eps:
            return _normalisation_in_batch_norm(vae, self.batch_norm_eps)
        return replace(kind_of(vae).normalisation(vae), channels_last=self.folds_channels_last)

    def but(self, **config: object) -> Architecture:
        """Return the same architecture with some arguments changed."""
        return replace(self, config=self.config | config)

    def build(self) -> VaeModule:
        """Return the module, with untrained weights."""
        import diffusers

        return getattr(diffusers, self.class_name)(**self.config)


def autoencoder_kl(channels: int, **constants: object) -> Architecture:
    """Return Stable Diffusion's VAE with this many latent channels."""
    return Architecture("AutoencoderKL", channels, 8).but(
        latent_channels=channels,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        sample_size=1024,
        **constants,
    )


BUILTIN = Architecture("BuiltinVae", 16, 8)
