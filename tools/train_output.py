"""A LoRA's file: tensor names that ComfyUI and diffusers both load, and the metadata that model managers show."""

import argparse
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import latentcache as lc

LORA = "pytorch_lora_weights.safetensors"
_MOST_CAPTIONS = 100_000
# sd-scripts' and the model specification's names for each family.
_ARCHITECTURES = {
    "sdxl": ("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
    "flux1": ("flux1", "flux-1-dev"),
    "flux1-kontext": ("flux1", "flux-1-dev"),
    "wan21": ("wan", "wan2.1"),
    "wan22": ("wan", "wan2.2"),
}


def kohya_names(unet: Any, lora: dict[str, Tensor]) -> dict[str, Tensor]:
    """kohya numbers a UNet's blocks as Stability does: in one row for each half, counting the samplers too."""
    stride = unet.config.layers_per_block + 1

    def block(match: re.Match[str]) -> str:
        number = int(match[2]) * stride + int(match[3])
        return f"input_blocks.{number + 1}.1" if match[1] == "down" else f"output_blocks.{number}.1"

    named = {}
    for name, weight in lora.items():
        layer, half, _ = name.rsplit(".", 2)
        layer = re.sub(r"(down|up)_blocks\.(\d+)\.attentions\.(\d+)", block, layer)
        layer = "lora_unet_" + layer.replace("mid_block.attentions.0", "middle_block.1").replace(".", "_")
        if half == "lora_A":
            named |= {f"{layer}.lora_down.weight": weight, f"{layer}.alpha": torch.tensor(float(len(weight)))}
        else:
            named[f"{layer}.lora_up.weight"] = weight
    return named


def diffusers_names(_: Any, lora: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"transformer.{name}": weight for name, weight in lora.items()}


def wan_names(_: Any, lora: dict[str, Tensor]) -> dict[str, Tensor]:
    for theirs, wans in {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": ""}.items():
        lora = {name.replace(theirs, wans): weight for name, weight in lora.items()}
    return {f"diffusion_model.{name}": weight for name, weight in lora.items()}


def describe(options: argparse.Namespace, cache: lc.Cache) -> dict[str, str]:
    """Return the metadata. A LoRA is made to be shared, so it names no path, and holds captions only on request."""
    version, architecture = _ARCHITECTURES[cache.snapshot.model]
    side, title = max(subset.resolution for subset in cache.snapshot.subsets), options.out.resolve().name
    facts = {
        "format": "pt",
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{side}x{side}",
        "ss_output_name": title,
        "ss_sd_model_name": Path(options.base).name,
        "ss_base_model_version": version,
        "ss_network_dim": options.rank,
        "ss_network_alpha": options.rank,
        "ss_learning_rate": options.learning_rate,
        "ss_batch_size_per_device": options.batch_size,
        "ss_gradient_accumulation_steps": options.accumulate,
        "ss_max_train_steps": options.steps,
        "ss_shuffle_caption": options.shuffle_tags,
        "ss_seed": options.seed,
    }
    if options.tag_frequency:
        if len(cache) > _MOST_CAPTIONS:
            raise lc.LatentCacheError(f"--tag-frequency takes up to {_MOST_CAPTIONS:,} samples. Leave it out.")
        facts["ss_tag_frequency"] = json.dumps(_tag_counts(cache))
    return {name: str(value) for name, value in facts.items()}


def _tag_counts(cache: lc.Cache) -> dict[str, Counter[str]]:
    """For each subset that is trained on. People look here for the trigger word."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    trained = {subset.name for subset in cache.snapshot.subsets if not subset.validation}
    for row in cache.table(["subset", "caption"]).to_pylist():
        if row["subset"] in trained:
            counts[row["subset"]].update(filter(None, map(str.strip, re.split("[,\n]", row["caption"] or ""))))
    return counts
