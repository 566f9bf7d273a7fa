"""The whole pipeline, from a folder of photographs to a published snapshot.

With --model builtin: against a per-image loop that writes .npz files (target: 4 times).
With a real VAE: against our encoder alone on ready tensors (target: 95%), and a plain diffusers loop.
Imports and loading the VAE are left out on every side. So is the start-up, in which the VAE is identified and the
encoder is built and checked: it is timed as a whole run on one tiny image, and shown apart.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

import latentcache as lc
from latentcache.models.devices import choose_device
from latentcache.models.families import get_family
from latentcache.models.vae.loading import load_vae
from latentcache.models.vae_encoder import Encoder


def cropped(path: Path, buckets: Any) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    placement = buckets.place(*image.size)
    (left, top), (width, height) = placement.crop, placement.bucket
    image = image.resize(placement.resized, Image.Resampling.LANCZOS)
    return np.array(image.crop((left, top, left + width, top + height)))


@torch.inference_mode()
def per_image_loop(paths: list[Path], buckets: Any, vae: Any, device: torch.device, out: Path) -> None:
    out.mkdir()
    for path in paths:
        pixels = torch.from_numpy(cropped(path, buckets)).to(device).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
        np.savez(out / f"{path.name}.npz", latents=vae.encode(pixels).latent_dist.mode()[0].cpu().numpy())


def encoder_alone(encoder: Encoder, images: list[torch.Tensor]) -> None:
    by_shape: dict[torch.Size, list[torch.Tensor]] = {}
    for image in images:
        by_shape.setdefault(image.shape, []).append(image)
    for pending in [encoder.submit(batch) for batch in by_shape.values()]:
        pending.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs, such as ../shared/corpus/photos")
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--count", type=int, default=200, help="use at most this many, evenly spread")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-loop", action="store_true", help="leave out the per-image loop")
    arguments = parser.parse_args()
    buckets, device = lc.Buckets.generate(arguments.resolution), choose_device(None)
    found = [p for p in sorted(arguments.folder.iterdir()) if p.suffix.lower() in (".jpg", ".jpeg", ".png")]
    found = [path for path in found if buckets.place(*Image.open(path).size)]
    paths = found[:: -(-len(found) // arguments.count)]
    vae = load_vae(get_family(arguments.model), None).to(device)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "photos"), Path(scratch, "out")
        source.mkdir()
        for path in paths:
            shutil.copy(path, source)
        Image.open(paths[0]).convert("RGB").resize((64, 64)).save(tiny := Path(scratch, "tiny.png"))
        options = {"model": arguments.model, "vae": vae, "progress": False}
        methods: dict[str, Callable[[], object]] = {
            "start-up": lambda: lc.encode(tiny, out, resolution=64, **options),
            "latentcache": lambda: lc.encode(source, out, resolution=arguments.resolution, **options),
            "per-image loop": lambda: per_image_loop(paths, buckets, vae, device, out),
        }
        if arguments.model != "builtin":
            encoder, ready = Encoder(vae, device=device), [torch.from_numpy(cropped(p, buckets)) for p in paths]
            encoder.submit([ready[0][:64, :64]]).result()  # its self-check
            methods["encoder alone"] = lambda: encoder_alone(encoder, ready)
        if arguments.no_loop:
            del methods["per-image loop"]
        lc.encode(tiny, Path(scratch, "imports"), resolution=64, **options)
        times: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(arguments.rounds):
            for name, method in methods.items():
                started = time.perf_counter()
                method()
                times[name].append(time.perf_counter() - started)
                shutil.rmtree(out, ignore_errors=True)
            print("  ".join(f"{name} {seconds[-1]:.2f} s" for name, seconds in times.items()), flush=True)
    start_up = statistics.median(times.pop("start-up"))
    times["latentcache"] = [seconds - start_up for seconds in times["latentcache"]]
    print(
        f"{len(paths)} photographs, {arguments.model} at {arguments.resolution} on {device}; start-up {start_up:.1f} s"
    )
    for name, seconds in times.items():
        ratio = statistics.median(np.divide(seconds, times["latentcache"]))
        print(
            f"{name:<16}{len(paths) / statistics.median(seconds):9.3f} images/s   latentcache is {ratio:.3f}× as fast"
        )


if __name__ == "__main__":
    main()
