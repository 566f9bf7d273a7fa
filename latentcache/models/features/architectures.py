"""The vision models that can be named as a feature, by their `model_type`.

Others are not guessed at: some shuffle their patches, or take pixels in another form.
"""

from typing import NamedTuple

Channels = tuple[float, float, float]


class Statistics(NamedTuple):
    """What is subtracted from values in [0, 1], and what they are then divided by."""

    mean: Channels
    std: Channels


class VisionArchitecture(NamedTuple):
    class_name: str  # in transformers
    usual: Statistics  # for a model that comes without its processor
    has_patches: bool = True
    asks_to_interpolate: bool = False  # otherwise it fits its positions to any size unasked


_IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_HALF = Statistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_CLIP = VisionArchitecture(
    "CLIPVisionModel",
    Statistics((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    asks_to_interpolate=True,
)
_SIGLIP = VisionArchitecture("SiglipVisionModel", _HALF, asks_to_interpolate=True)

ARCHITECTURES = {
    "dinov2": VisionArchitecture("Dinov2Model", _IMAGENET),
    "dinov2_with_registers": VisionArchitecture("Dinov2WithRegistersModel", _IMAGENET),
    "dinov3_vit": VisionArchitecture("DINOv3ViTModel", _IMAGENET),
    "vit": VisionArchitecture("ViTModel", _HALF, asks_to_interpolate=True),
    "deit": VisionArchitecture("DeiTModel", _IMAGENET, asks_to_interpolate=True),
    "ijepa": VisionArchitecture("IJepaModel", _HALF, asks_to_interpolate=True),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "resnet": VisionArchitecture("ResNetModel", _IMAGENET, has_patches=False),
    "regnet": VisionArchitecture("RegNetModel", _IMAGENET, has_patches=False),
    "convnext": VisionArchitecture("ConvNextModel", _IMAGENET, has_patches=False),
    "convnextv2": VisionArchitecture("ConvNextV2Model", _IMAGENET, has_patches=False),
}
