"""Tiny vision models with random weights, and what transformers itself makes of a picture with them."""

import json

import torch
import transformers
from PIL import Image

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]  # no architecture's usual ones
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_TEXT = _LAYERS | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}


def _patches(side):
    return _LAYERS | {"patch_size": side, "image_size": 2 * side}


CONFIGS = {
    "dinov2": _patches(14),
    "dinov2_with_registers": _patches(14),
    "dinov3_vit": _patches(16) | {"num_register_tokens": 4},
    "vit": _patches(16),
    "deit": _patches(16),
    "ijepa": _patches(14),
    "clip": {"vision_config": _patches(32), "text_config": _TEXT},
    "clip_vision_model": _patches(14),
    "siglip": {"vision_config": _patches(16), "text_config": _TEXT},
    "siglip_vision_model": _patches(14),
    "resnet": _STAGES | {"embedding_size": 8},
    "regnet": _STAGES | {"embedding_size": 8, "groups_width": 8},
    "convnext": _STAGES,
    "convnextv2": _STAGES,
}


def save_vision_model(folder, model_type="dinov2", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def image_parts(seed=0):
    """What Wan 2.1's image-to-video pipeline has beyond the other. Like its own, the processor squashes."""
    torch.manual_seed(seed)
    model = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**_patches(14) | {"num_hidden_layers": 2})
    )
    processor = transformers.CLIPImageProcessor(size={"height": 28, "width": 28}, do_center_crop=False)
    return {"image_encoder": model.eval(), "image_processor": processor}


class Reference:
    """The whole saved model and transformers' own processor, told to keep the whole picture."""

    def __init__(self, location):
        whole = transformers.AutoModel.from_pretrained(location).eval()
        self.model = getattr(whole, "vision_model", whole)
        with_pillow = getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor  # 5.0
        self.processor = with_pillow.from_pretrained(location, do_center_crop=False)

    def __call__(self, crop):
        image, config = Image.fromarray(crop), self.model.config
        patch = 16 if hasattr(config, "depths") else config.patch_size
        size = {"height": image.height * patch // 16, "width": image.width * patch // 16}
        inputs = self.processor(image, size=size, resample=Image.Resampling.BICUBIC, return_tensors="pt")
        fits_unasked = config.model_type.startswith("dino") or hasattr(config, "depths")
        with torch.no_grad():
            output = self.model(**inputs, **{} if fits_unasked else {"interpolate_pos_encoding": True})
        return output.last_hidden_state[0].numpy()
