"""Train a LoRA for FLUX.1 by flow matching from a cache, with no VAE or text encoder loaded."""

import argparse
from math import log

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from diffusers.loaders import FluxLoraLoaderMixin
from torch import Tensor
from train_common import Method, noise_like, parse_options, train


def method(options: argparse.Namespace) -> Method:
    config = FlowMatchEulerDiscreteScheduler.from_pretrained(options.base, subfolder="scheduler").config

    def log_shift(tokens: int) -> float:
        """How far the sampler leans towards noise. For FLUX.1 dev that grows with the bucket's size."""
        if not config.use_dynamic_shifting:
            return log(config.shift)
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + share * (config.max_shift - config.base_shift)

    def corrupt(latents: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        count, _, height, width = latents.shape
        noise = noise_like(latents, generator)
        logits = torch.randn(count, device=latents.device, generator=generator)
        sigmas = torch.sigmoid(logits + log_shift(height * width // 4))
        return latents.lerp(noise, sigmas.view(-1, 1, 1, 1)), sigmas * 1000, noise - latents

    return Method(
        family="flux1",
        load=lambda dtype: FluxTransformer2DModel.from_pretrained(
            options.base, subfolder="transformer", torch_dtype=dtype, use_safetensors=True
        ),
        layers=["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"],
        corrupt=corrupt,
        save=lambda folder, lora: FluxLoraLoaderMixin.save_lora_weights(folder, transformer_lora_layers=lora),
    )


def main(argv: list[str] | None = None) -> None:
    options = parse_options(__doc__, "black-forest-labs/FLUX.1-dev", argv)
    train(method(options), options)


if __name__ == "__main__":
    main()
