"""The two kinds of feature as one kind of call: uint8 (B, H, W, 3) on the device in, a row for each image out."""

from __future__ import annotations

import copy
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from latentcache.errors import LatentCacheError, require
from latentcache.models.features.feature import Feature
from latentcache.models.features.identity import OPTION, PATCH_PIXELS, VisionFiles
from latentcache.models.transformers_files import load_model, loading


class Network(Protocol):
    if_not_finite: str  # the remedy

    def __call__(self, pixels: Tensor) -> object: ...


class VisionModel:
    """A model of transformers, on the whole crop; or a pipeline's, on what its processor makes of the crop."""

    def __init__(self, name: str, location: str, recipe: dict[str, Any], device: torch.device, precision: str) -> None:
        transformers = require("transformers", "text", f"The feature {name!r}")
        files = VisionFiles.find(location)
        if not files.identify().items() <= recipe.items():
            raise LatentCacheError(
                f"The files of {location} are not those that the feature {name!r} is made with. Give every machine "
                f"the same files. If they are meant to have changed, give {OPTION} {name}={location} and --rehash."
            )
        architecture = files.architecture
        self._model = load_model(architecture.class_name, files.config, files.weights, OPTION).to(device, torch.float32)
        self._patch = self._model.config.patch_size if architecture.has_patches else None
        self._keywords = {"interpolate_pos_encoding": True} if architecture.asks_to_interpolate else {}
        self._processor: Any = None
        if files.is_of_pipeline:
            with loading(files.processor[0].parent, OPTION):
                self._processor = transformers.CLIPImageProcessor.from_pretrained(files.processor[0].parent)
        else:
            self._rescale = recipe["rescale"]
            self._mean, self._std = (
                torch.tensor(recipe[part], device=device).view(3, 1, 1) for part in ("mean", "std")
            )
        self._is_narrow = device.type == "cuda" and precision != "float32"
        self._narrow = torch.bfloat16 if precision == "bfloat16" else torch.float16
        self.if_not_finite = (
            "Run again with --precision float32."
            if self._is_narrow
            else "Check the model's weights. If its values are too large for float16, call it from an lc.Feature."
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        images = self._processed(pixels) if self._processor else self._whole(pixels)
        with torch.autocast(pixels.device.type, self._narrow, enabled=self._is_narrow):
            if self._processor:
                return self._model(pixel_values=images, output_hidden_states=True).hidden_states[-2].half()
            return self._model(pixel_values=images, **self._keywords).last_hidden_state.half()

    def _whole(self, pixels: Tensor) -> Tensor:
        images = _channels_first(pixels)
        if self._patch:
            images = _fit_to_patches(images, self._patch)
        return (images * self._rescale - self._mean) / self._std

    def _processed(self, pixels: Tensor) -> Tensor:
        pictures = [Image.fromarray(image) for image in pixels.cpu().numpy()]
        return self._processor(images=pictures, return_tensors="pt").pixel_values.to(pixels.device)


class OwnFunction:
    if_not_finite = "Correct its function."

    def __init__(self, feature: Feature, device: torch.device) -> None:
        function = feature.function
        self._function = copy.deepcopy(function).to(device).eval() if isinstance(function, nn.Module) else function

    def __call__(self, pixels: Tensor) -> object:
        result = self._function(_channels_first(pixels).div_(255))
        # A copy, since the function may fill the same memory on its next call.
        if isinstance(result, np.ndarray):
            return torch.from_numpy(result.copy()).to(pixels.device)
        if isinstance(result, Tensor):
            dtype = torch.float32 if result.dtype == torch.bfloat16 else result.dtype  # numpy has no bfloat16
            return result.detach().to(pixels.device, dtype, copy=True)
        return result


def _channels_first(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _fit_to_patches(images: Tensor, patch: int | list[int]) -> Tensor:
    """Scale so that each patch covers PATCH_PIXELS of the crop, or as nearly as its sides allow."""
    patches = (patch, patch) if isinstance(patch, int) else patch
    # Rows first, and whole bytes after each pass, as in Pillow and so in transformers' processors.
    for axis in (1, 0):
        size = list(images.shape[2:])
        size[axis] = max(1, (size[axis] + PATCH_PIXELS // 2) // PATCH_PIXELS) * patches[axis]
        if size[axis] != images.shape[2 + axis]:
            images = interpolate(images, size, mode="bicubic", antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return images
