"""Train a LoRA for FLUX.1 or Kontext by flow matching from a cache, with no VAE or text encoder loaded."""

import argparse
from math import log

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from torch import Tensor
from train_base import Base
from train_common import Method, flow, parse_options, train
from train_output import diffusers_names


def method(options: argparse.Namespace) -> Method:
    base = Base(options.base, "flux1")
    config = FlowMatchEulerDiscreteScheduler.from_config(base.scheduler_config()).config

    def log_shift(tokens: int) -> float:
        """How far the sampler leans towards noise. For FLUX.1 dev that grows with the bucket's size."""
        if not config.use_dynamic_shifting:
            return log(config.shift)
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + share * (config.max_shift - config.base_shift)

    def corrupt(latents: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        return flow(latents, generator, log_shift(latents.shape[2] * latents.shape[3] // 4))

    return Method(
        load=lambda dtype: base.load(FluxTransformer2DModel, "transformer", dtype),
        layers=["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"],
        corrupt=corrupt,
        rename=diffusers_names,
    )


def main(argv: list[str] | None = None) -> None:
    train(["flux1", "flux1-kontext"], method, parse_options(__doc__, argv))


if __name__ == "__main__":
    main()
