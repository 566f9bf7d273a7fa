"""A LoRA training step fed from a cache, beside one that runs the VAE and the text encoder on the fly.

The UNet, the VAE and the text encoder are Stable Diffusion 1.5's at full size, with seeded weights (about 6 GB of
memory). The peer gets its pixels already decoded and cropped, as if loader workers hid all of that.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from types import SimpleNamespace

import numpy as np
import torch
from diffusers import UNet2DConditionModel
from diffusers.utils import logging
from peft import LoraConfig
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import latentcache as lc
from latentcache.models import get_family
from latentcache.models.devices import choose_device

CAPTION = "a photograph of a lighthouse at dusk"


def build_models(device, dtype):
    torch.manual_seed(0)
    with torch.device("meta"):
        unet = UNet2DConditionModel(cross_attention_dim=768)
    unet = unet.to(dtype).to_empty(device=device).requires_grad_(False)
    pool = torch.randn(max(weight.numel() for weight in unet.parameters())) * 0.02  # drawing them all takes long
    for name, weight in unet.named_parameters():
        weight.copy_(pool[: weight.numel()].view_as(weight) + ("norm" in name and name.endswith("weight")))
    unet.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    tokens = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in ascii_lowercase for end in ("", "</w>"))]
    text = SimpleNamespace(
        tokenizer=CLIPTokenizer({token: i for i, token in enumerate(tokens)}, [], model_max_length=77),
        text_encoder=CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)),
    )
    text.text_encoder.to(device, dtype).eval()
    vae = get_family("sd15").vae.build().eval().to(device, dtype, memory_format=torch.channels_last)
    return unet, vae, text


def cached_batches(root, images, vae, text, device):
    (root / "photos").mkdir()
    for i, image in enumerate(images):
        Image.fromarray(image).save(root / f"photos/{i}.png")
    options = {"model": "sd15", "vae": vae, "resolution": images.shape[1], "device": str(device), "progress": False}
    lc.encode(
        root / "photos", root / "cache", default_caption=CAPTION, text_embeddings=True, text_encoder=text, **options
    )
    return iter(lc.LatentStream(root / "cache", len(images), device=device, endless=True))


@torch.no_grad()
def fresh_batches(images, vae, text, device):
    while True:
        pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2).to(vae.dtype) / 127.5 - 1
        ids = text.tokenizer([CAPTION] * len(images), padding="max_length", return_tensors="pt").input_ids
        latents = vae.encode(pixels).latent_dist.mode().contiguous().float() * vae.config.scaling_factor
        yield {"model": "sd15", "latents": latents, "prompt_embeds": text.text_encoder(ids.to(device))[0]}


def timed_step(unet, optimiser, batches):
    start = time.perf_counter()
    batch = next(batches)
    noise = torch.randn_like(batch["latents"])
    prediction = lc.denoiser_output(batch, unet(**lc.denoiser_inputs(unet, batch, batch["latents"] + noise, 500)))
    loss = (prediction.float() - noise).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    if not loss.isfinite():  # which also waits for the device
        raise SystemExit("The loss is not finite, so the timings mean nothing.")
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device")
    options = parser.parse_args()
    logging.set_verbosity_error()
    device = choose_device(options.device)
    unet, vae, text = build_models(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    optimiser = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-5)
    images = np.random.default_rng(0).integers(0, 256, (options.batch_size, *[options.resolution] * 2, 3), np.uint8)
    with tempfile.TemporaryDirectory() as root:
        feeds = fresh_batches(images, vae, text, device), cached_batches(Path(root), images, vae, text, device)
        times = [[timed_step(unet, optimiser, feed) for feed in feeds] for _ in range(1 + options.rounds)][1:]
        feeds[1].close()
    fresh, cached = map(median, zip(*times, strict=True))
    ratios = sorted(slow / fast for slow, fast in times)
    spared = sum(weight.nbytes for model in (vae.encoder, text.text_encoder) for weight in model.parameters())
    print(f"SD 1.5 LoRA at {options.resolution}², batch {options.batch_size}, {unet.dtype} on {device}")
    print(f"encoding on the fly  {fresh:.3f} s a step")
    print(f"from the cache       {cached:.3f} s a step")
    print(f"{median(ratios):.2f}× as fast ({ratios[0]:.2f} to {ratios[-1]:.2f}), {spared / 1e6:.0f} MB less in weights")


if __name__ == "__main__":
    main()
