"""Our encoder beside stock diffusers on the CPU: a full-size architecture in float32, on ready tensors (Linux).

encoder_cpu.py                      SDXL at 1216x832. Target: 1.3× stock, and lower peak memory.
encoder_cpu.py --model qwen-image --size 384x256          Target: 2× stock.
encoder_cpu.py --model wan21 --size 320x192x9             A clip. Target: 2× stock, and lower peak memory.
"""

import argparse
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import torch

from latentcache.bench.measures import device_name, peak_memory
from latentcache.bench.workload import build_vae
from latentcache.models.vae_encoder import Encoder, attention, operators
from latentcache.models.vae_encoder.check import panned, texture
from latentcache.models.vae_encoder.stock import Stock

CPU = torch.device("cpu")


def stock(vae, channels_last):
    module = Stock(vae, CPU, torch.float32, logvar=False, channels_last=channels_last)
    return lambda image: module(image[None])


def ours(vae):
    encoder = Encoder(vae, CPU, "float32", dtype="float32")
    return lambda image: torch.from_numpy(encoder.submit([image]).result())


def ours_with_products(vae):
    """With the attention that a GPU is offered, in place of torch's."""
    return patch.object(operators, "in_sdpa", attention.in_products)(ours(vae))


def measure(build, image, clock):
    """Seconds, the process's peak memory and the latent. Each contender's own weights exist only while it runs."""
    encode = build()
    encode(image[:64, :64] if image.ndim == 3 else image[:5, :32, :32])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = clock()
    latent = encode(image)
    return clock() - start, peak_memory(CPU), latent


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sdxl")
    parser.add_argument("--vae", help="real weights, instead of seeded ones")
    parser.add_argument("--size", default="1216x832", help="WxH, or WxHxFRAMES for a clip")
    parser.add_argument("--without", action="append", default=[], help="a contender to leave out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count this process's time, for a shared machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    width, height, *frames = map(int, arguments.size.split("x"))
    vae, image = build_vae(arguments.model, arguments.vae), texture(height, width)
    image = panned(image[None], *frames)[0] if frames else image
    contenders = {
        "stock": lambda: stock(vae, False),
        "channels-last": lambda: stock(vae, True),
        "ours": lambda: ours(vae),
        "with products": lambda: ours_with_products(vae),
    }
    contenders = {name: build for name, build in contenders.items() if name not in arguments.without}
    rounds = []
    for _ in range(arguments.rounds):
        rounds.append({name: measure(build, image, clock) for name, build in contenders.items()})
        print(
            ", ".join(f"{name} {s:.2f} s {peak / 1e9:.2f} GB" for name, (s, peak, _) in rounds[-1].items()), flush=True
        )
    medians = {name: statistics.median_low(results[name] for results in rounds) for name in contenders}

    print(f"{arguments.model} at {arguments.size}, {torch.get_num_threads()} threads of {device_name(CPU)}")
    stock_seconds, _, expected = medians["stock"]
    for name, (seconds, memory, latent) in medians.items():
        error = (latent - expected).norm() / expected.norm()
        print(f"{name:14}{seconds:7.2f} s{stock_seconds / seconds:7.2f}×{memory / 1e9:7.2f} GB   error {error:.1e}")


if __name__ == "__main__":
    main()
