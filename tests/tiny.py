"""Real diffusers modules with seeded weights, narrow enough to run in milliseconds."""

import diffusers
import pytest
import torch

from latentcache.models import get_family
from latentcache.models.vae.architectures import Architecture

TEXT_WIDTH = 24
POOLED_WIDTH = 12

_KL = {"block_out_channels": (8, 16, 16, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CAUSAL = {"base_dim": 8, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
_NARROW = {
    "AutoencoderKL": _KL,
    "AutoencoderKLFlux2": _KL,
    "AutoencoderKLQwenImage": _CAUSAL,
    "AutoencoderKLWan": _CAUSAL | {"decoder_base_dim": 8},
    "AutoencoderDC": {"attention_head_dim": 8}
    | {f"{half}_block_out_channels": (8, 8, 16, 16, 32, 32) for half in ("encoder", "decoder")}
    | {f"{half}_layers_per_block": (1,) * 6 for half in ("encoder", "decoder")},
    "AutoencoderKLLTXVideo": {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
    | {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5},
    "AutoencoderKLHunyuanVideo": _KL | {"block_out_channels": (8,) * 4},
    "AutoencoderTiny": {f"{half}_block_out_channels": (8,) * 4 for half in ("encoder", "decoder")},
}


def tiny_vae(family_name, seed=0):
    """A narrow VAE with the family's channels, factor and constants. "taesd" gives an AutoencoderTiny."""
    architecture = _architecture(family_name)
    return seeded(architecture.but(**_NARROW[architecture.class_name]).build, seed)


def full_vae(family_name, seed=0):
    """The family's VAE at its real size."""
    return seeded(_architecture(family_name).build, seed)


def tiny_denoiser(family_name, seed=0, **changes):
    """A narrow denoiser that takes text TEXT_WIDTH wide, and pooled text POOLED_WIDTH wide."""
    family = get_family(family_name)
    class_name, config = _DENOISERS[family.denoiser.name](family.channels)
    return seeded(lambda: diffusers_class(class_name)(**config | changes), seed)


def tiny_conditioner(seed=0):
    """Anima's, for a T5 tokenizer of up to 300 tokens."""
    widths = dict.fromkeys(("source_dim", "target_dim", "model_dim"), TEXT_WIDTH)
    sizes = {"num_layers": 1, "num_attention_heads": 2, "target_vocab_size": 300, "min_sequence_length": 32}
    return seeded(lambda: diffusers_class("AnimaTextConditioner")(**widths, **sizes), seed)


def diffusers_class(name):
    """Skips the test under a diffusers from before the class."""
    return getattr(diffusers, name, None) or pytest.skip(f"diffusers {diffusers.__version__} has no {name}")


def _architecture(name):
    return Architecture("AutoencoderTiny", 4, 8) if name == "taesd" else get_family(name).vae


def seeded(build, seed):
    """What `build` returns, ready for inference and the same for each seed."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        module = build().eval()
        # Fresh norms and statistics are the identity, which would hide a step that skipped them.
        for name, tensor in module.state_dict().items():
            if "norm" in name or "running_" in name or name.startswith("latents_"):
                tensor.add_(torch.rand_like(tensor) * 0.4 - 0.2)
            elif name.endswith("pad_token"):  # Z-Image may leave these uninitialised
                tensor.normal_()
            elif name.startswith(("adaLN_modulation.", "final_linear.")):  # ERNIE's are zeros, and so is its output
                tensor.normal_(std=0.1)
    return module


def _unet(channels, **extra):
    return "UNet2DConditionModel", extra | {
        "sample_size": 8,
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 4,
        "cross_attention_dim": TEXT_WIDTH,
    }


def _dit(class_name, in_channels, **config):
    sizes = {"in_channels": in_channels, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
    return class_name, sizes | config


_JOINT = {"joint_attention_dim": TEXT_WIDTH}
_POOLED = {"pooled_projection_dim": POOLED_WIDTH}
_CAPTIONED = {"caption_channels": TEXT_WIDTH, "cross_attention_dim": 32}
_DENOISERS = {
    "unet": _unet,
    "sdxl": lambda c: _unet(
        c, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + POOLED_WIDTH,
    ),
    "sd3": lambda c: _dit("SD3Transformer2DModel", c, out_channels=c, caption_projection_dim=32, **_JOINT, **_POOLED),
    "flux1": lambda c: _dit(
        "FluxTransformer2DModel", 4 * c, num_single_layers=1, guidance_embeds=True, axes_dims_rope=(4, 6, 6),
        **_JOINT, **_POOLED,
    ),
    "flux2": lambda c: _dit("Flux2Transformer2DModel", 4 * c, num_single_layers=1, axes_dims_rope=(4,) * 4, **_JOINT),
    "hunyuan": lambda c: _dit(
        "HunyuanDiT2DModel", c, patch_size=2, hidden_size=32, cross_attention_dim=POOLED_WIDTH,
        cross_attention_dim_t5=TEXT_WIDTH, **_POOLED,
    ),
    "pixart": lambda c: _dit(
        "PixArtTransformer2DModel", c, out_channels=2 * c, use_additional_conditions=False, **_CAPTIONED
    ),
    "sana": lambda c: _dit(
        "SanaTransformer2DModel", c, out_channels=c, num_cross_attention_heads=2, cross_attention_head_dim=16,
        **_CAPTIONED,
    ),
    "qwen": lambda c: _dit("QwenImageTransformer2DModel", 4 * c, out_channels=c, axes_dims_rope=(4, 6, 6), **_JOINT),
    "wan": lambda c: _dit("WanTransformer3DModel", c, out_channels=c, text_dim=TEXT_WIDTH, ffn_dim=48),
    "ltx": lambda c: _dit("LTXVideoTransformer3DModel", c, out_channels=c, **_CAPTIONED),
    "hunyuan-video": lambda c: _dit(
        "HunyuanVideoTransformer3DModel", c, out_channels=c, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=TEXT_WIDTH, rope_axes_dim=(4, 6, 6), **_POOLED,
    ),
    "chroma": lambda c: _dit(
        "ChromaTransformer2DModel", 4 * c, num_single_layers=1, axes_dims_rope=(4, 6, 6), approximator_hidden_dim=16,
        approximator_layers=1, **_JOINT,
    ),
    "krea2": lambda c: _dit(
        "Krea2Transformer2DModel", 4 * c, num_key_value_heads=1, intermediate_size=32, text_hidden_dim=TEXT_WIDTH,
        text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=16, axes_dims_rope=(4, 6, 6),
        num_layerwise_text_blocks=1, num_refiner_text_blocks=1,
    ),
    "ideogram4": lambda c: _dit(
        "Ideogram4Transformer2DModel", 4 * c, intermediate_size=32, adaln_dim=8, llm_features_dim=13 * TEXT_WIDTH,
        mrope_section=(4, 2, 2),
    ),
    # Its mask of padding is resized by torchvision.
    "anima": lambda c: _dit(
        "CosmosTransformer3DModel", c, out_channels=c, text_embed_dim=TEXT_WIDTH, adaln_lora_dim=8,
        extra_pos_embed_type=None, concat_padding_mask=diffusers.utils.is_torchvision_available(),
    ),
    "ernie": lambda c: (
        "ErnieImageTransformer2DModel",
        {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 32, "in_channels": 4 * c,
         "out_channels": 4 * c, "text_in_dim": TEXT_WIDTH, "rope_axes_dim": (4, 6, 6)},
    ),
    "z-image": lambda c: (
        "ZImageTransformer2DModel",
        {"in_channels": c, "dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
         "cap_feat_dim": TEXT_WIDTH, "axes_dims": [4, 6, 6]},
    ),
}  # fmt: skip
