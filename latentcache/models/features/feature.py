"""What a feature is: a function of the user's own, or a vision model's files. Nothing here loads a model."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import digest_json
from latentcache.models.files import Folder, locate, read_json
from latentcache.models.identity import ModelFiles, fingerprint_files, hash_config

log = logging.getLogger(__name__)

OPTION = "--features"
PATCH_PIXELS = 16  # of the crop under one patch: a denoiser's token, which is 2 x 2 cells of 8 pixels
_VERSION = 1  # raise it when the same files and pixels would give other values
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")  # in transformers' order of preference
_IMAGE_ENCODER = "image_encoder/"


@dataclass(frozen=True)
class Feature:
    """A function of your own, whose result `encode(features={name: ...})` stores for each crop and flip.

    `function` takes float32 RGB images in [0, 1], as a (B, 3, H, W) tensor on the worker's device. It returns a tensor
    or an array with a row for each. A `torch.nn.Module` is copied to that device, and runs in eval mode.

    A function cannot be hashed, so its values are known by the feature's name and `version`. Change the version
    whenever the function would give other values, and they are made again.
    """

    function: Callable[[Any], Any]
    version: str | int

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"A Feature needs a function, not {self.function!r}. Give a model's location by itself.")
        if isinstance(self.version, bool) or not isinstance(self.version, str | int) or self.version == "":
            raise UsageError(f"A Feature's version is a string or a whole number, not {self.version!r}.")


@dataclass(frozen=True)
class FeatureJob:
    """One of a run's feature columns."""

    name: str
    recipe: dict[str, Any]
    model: str | Feature | None  # None if it is unavailable, so that values can only be reused
    options: dict[str, Any] = field(default_factory=dict)  # what a later run needs to keep the column in step
    reason: str = ""  # why there is no model
    remedy: str = ""

    @property
    def recipe_id(self) -> bytes:
        return digest_json(self.recipe)


Channels = tuple[float, float, float]


class Statistics(NamedTuple):
    """What is subtracted from values in [0, 1], and what they are then divided by."""

    mean: Channels
    std: Channels


class VisionArchitecture(NamedTuple):
    class_name: str  # in transformers
    usual: Statistics  # for a model that comes without its processor
    has_patches: bool = True
    needs_interpolate_flag: bool = False  # otherwise it fits its positions to any size unasked


_IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_HALF = Statistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_CLIP = VisionArchitecture(
    "CLIPVisionModel",
    Statistics((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    needs_interpolate_flag=True,
)
_SIGLIP = VisionArchitecture("SiglipVisionModel", _HALF, needs_interpolate_flag=True)

# By `model_type`. Others are not guessed at: some shuffle their patches, or take pixels in another form.
ARCHITECTURES = {
    "dinov2": VisionArchitecture("Dinov2Model", _IMAGENET),
    "dinov2_with_registers": VisionArchitecture("Dinov2WithRegistersModel", _IMAGENET),
    "dinov3_vit": VisionArchitecture("DINOv3ViTModel", _IMAGENET),
    "vit": VisionArchitecture("ViTModel", _HALF, needs_interpolate_flag=True),
    "deit": VisionArchitecture("DeiTModel", _IMAGENET, needs_interpolate_flag=True),
    "ijepa": VisionArchitecture("IJepaModel", _HALF, needs_interpolate_flag=True),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "resnet": VisionArchitecture("ResNetModel", _IMAGENET, has_patches=False),
    "regnet": VisionArchitecture("RegNetModel", _IMAGENET, has_patches=False),
    "convnext": VisionArchitecture("ConvNextModel", _IMAGENET, has_patches=False),
    "convnextv2": VisionArchitecture("ConvNextV2Model", _IMAGENET, has_patches=False),
}


@dataclass(frozen=True, kw_only=True)
class VisionFiles(ModelFiles):
    """A vision model of transformers, or the image encoder of a pipeline."""

    option = OPTION

    architecture: VisionArchitecture
    is_of_pipeline: bool = False  # it is then run as the pipeline runs it

    @classmethod
    def find(cls, location: str) -> VisionFiles:
        root = locate(location, OPTION)
        if not root.find("config.json") and (config := root.find(f"{_IMAGE_ENCODER}config.json")):
            return cls._of_pipeline(root, config)
        config = root.need("config.json")
        model_type = str(read_json(config).get("model_type"))
        if model_type not in ARCHITECTURES:
            raise LatentCacheError(
                f"{location} is a {model_type} model. {OPTION} takes {', '.join(ARCHITECTURES)}. "
                "For any other, call it from an lc.Feature."
            )
        processor = [path for name in _PROCESSOR_FILES if (path := root.find(name))]
        return cls(
            architecture=ARCHITECTURES[model_type],
            config=config,
            weights=root.weights("", "model"),
            preprocessor=processor,
        )

    @classmethod
    def _of_pipeline(cls, root: Folder, config: Path) -> VisionFiles:
        if (model_type := read_json(config).get("model_type")) != "clip_vision_model":
            raise LatentCacheError(
                f"The image encoder of {root.location} is a {model_type} model. "
                f"Of pipelines, {OPTION} takes only those of Wan 2.1 for image-to-video."
            )
        processor = root.need("image_processor/preprocessor_config.json")
        return cls(
            architecture=ARCHITECTURES[model_type],
            config=config,
            weights=root.weights(_IMAGE_ENCODER, "model"),
            preprocessor=[processor],
            is_of_pipeline=True,
        )

    def fingerprint(self) -> str | None:
        return fingerprint_files(f"feature {_VERSION}", self.paths)

    def identify(self) -> dict[str, Any]:
        """Return all that decides a feature besides the pixels, as JSON. It holds no paths."""
        method: dict[str, Any]
        if self.is_of_pipeline:
            method = {"processor_file": hash_config(self._processor_settings()), "output": "hidden_states[-2]"}
        else:
            method = self._scaling() | {"patch_pixels": PATCH_PIXELS, "output": "last_hidden_state"}
        return {"version": _VERSION, **self.identity(**method), "dtype": "float16"}

    def warn_if_statistics_are_assumed(self) -> None:
        settings = self._processor_settings()
        if settings.get("do_normalize", True) and not (settings.get("image_mean") and settings.get("image_std")):
            log.warning(
                "%s has no image processor with a mean and a std, so the usual ones are taken: %s and %s.",
                self.config.parent,
                *self.architecture.usual,
            )

    def _scaling(self) -> dict[str, Any]:
        """Return the processor's arithmetic: a byte times `rescale`, less `mean`, over `std`."""
        settings, usual = self._processor_settings(), self.architecture.usual
        try:
            rescale = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0
            mean, std = [0.0] * 3, [1.0] * 3
            if settings.get("do_normalize", True):
                mean = _by_channel(settings.get("image_mean", usual.mean))
                std = _by_channel(settings.get("image_std", usual.std))
            if not all(map(math.isfinite, [rescale, *mean, *std])) or min(rescale, *std) <= 0:
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            raise LatentCacheError(
                f"The image processor in {self.config.parent} has no usable image_mean, image_std and rescale_factor "
                "for RGB. Correct them, or download the model again."
            ) from None
        return {"rescale": rescale, "mean": mean, "std": std}

    def _processor_settings(self) -> dict[str, Any]:
        for path in self.preprocessor:
            settings = read_json(path)
            if path.name == "processor_config.json":
                settings = settings.get("image_processor", {})
            if settings and isinstance(settings, dict):
                return {name: value for name, value in settings.items() if value is not None}
        return {}


def feature_bytes(location: str, width: np.ndarray, height: np.ndarray) -> np.ndarray:
    """Return the bytes of a vision model's output for crops of these sizes, from its configuration alone."""
    root = locate(location, OPTION)
    of_pipeline = None if root.find("config.json") else root.find(f"{_IMAGE_ENCODER}config.json")
    config = read_json(of_pipeline or root.need("config.json"))
    config = config.get("vision_config") or config
    if "hidden_sizes" in config:  # a convolutional one, whose stride is 32
        return 2 * config["hidden_sizes"][-1] * (width // 32) * (height // 32)
    if of_pipeline:
        patches = np.full(len(width), (config.get("image_size", 224) // config.get("patch_size", 32)) ** 2)
    else:
        patches = ((width + PATCH_PIXELS // 2) // PATCH_PIXELS) * ((height + PATCH_PIXELS // 2) // PATCH_PIXELS)
    return 2 * config.get("hidden_size", 768) * (patches + 1 + config.get("num_register_tokens", 0))


def has_image_encoder(location: str) -> bool:
    """Return whether this is a pipeline with an image encoder, as Wan 2.1's for image-to-video are."""
    return bool(locate(location, OPTION).find(f"{_IMAGE_ENCODER}config.json"))


def _by_channel(values: Any) -> list[float]:
    red, green, blue = values if isinstance(values, list | tuple) else [values] * 3
    return [float(red), float(green), float(blue)]
