"""Train a LoRA for SDXL from a cache, with no VAE or text encoder loaded."""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from torch import Tensor
from train_base import Base
from train_common import Method, noise_like, parse_options, train
from train_output import kohya_names


def method(options: argparse.Namespace) -> Method:
    base = Base(options.base, "sdxl")
    config = base.scheduler_config()
    if "v_pred" in base.marks:
        config |= {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in base.marks}
    is_edm = "edm_mean" in base.marks or config["_class_name"].startswith("EDM")
    scheduler = DDPMScheduler.from_config(config)
    velocity = scheduler.config.prediction_type == "v_prediction"

    def corrupt(latents: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        noise = noise_like(latents, generator)
        timesteps = torch.randint(len(scheduler), (len(latents),), device=latents.device, generator=generator)
        target = scheduler.get_velocity(latents, noise, timesteps) if velocity else noise
        return scheduler.add_noise(latents, noise, timesteps), timesteps, target

    return Method(
        load=lambda dtype: base.load(UNet2DConditionModel, "unet", dtype),
        layers=["to_q", "to_k", "to_v", "to_out.0"],
        corrupt=corrupt_by_edm if is_edm else corrupt,
        rename=kohya_names,
        metadata={"ss_network_module": "networks.lora", "modelspec.prediction_type": "v" if velocity else "epsilon"},
    )


def corrupt_by_edm(latents: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Playground v2.5: Karras's noise levels and preconditioning, for latents of deviation 0.5."""
    noise = noise_like(latents, generator)
    logs = torch.randn(len(latents), device=latents.device, generator=generator) * 1.2 - 1.2
    sigmas = logs.exp().view(-1, 1, 1, 1)
    spread = (sigmas**2 + 0.25).sqrt()
    return (latents + sigmas * noise) / spread, logs / 4, (2 * sigmas * latents - noise / 2) / spread


def main(argv: list[str] | None = None) -> None:
    train(["sdxl"], method, parse_options(__doc__, argv))


if __name__ == "__main__":
    main()
