"""Train a LoRA for SDXL from a cache, with no VAE or text encoder loaded."""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.loaders import StableDiffusionXLLoraLoaderMixin
from diffusers.utils import convert_state_dict_to_diffusers
from torch import Tensor
from train_common import Method, noise_like, parse_options, train


def method(options: argparse.Namespace) -> Method:
    scheduler = DDPMScheduler.from_pretrained(options.base, subfolder="scheduler")

    def corrupt(latents: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        noise = noise_like(latents, generator)
        timesteps = torch.randint(len(scheduler), (len(latents),), device=latents.device, generator=generator)
        velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if velocity else noise
        return scheduler.add_noise(latents, noise, timesteps), timesteps, target

    return Method(
        family="sdxl",
        load=lambda dtype: UNet2DConditionModel.from_pretrained(
            options.base, subfolder="unet", torch_dtype=dtype, use_safetensors=True
        ),
        layers=["to_q", "to_k", "to_v", "to_out.0"],
        corrupt=corrupt,
        save=lambda folder, lora: StableDiffusionXLLoraLoaderMixin.save_lora_weights(
            folder, unet_lora_layers=convert_state_dict_to_diffusers(lora)
        ),
    )


def main(argv: list[str] | None = None) -> None:
    options = parse_options(__doc__, "stabilityai/stable-diffusion-xl-base-1.0", argv)
    train(method(options), options)


if __name__ == "__main__":
    main()
