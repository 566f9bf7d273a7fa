"""Four ways to turn the photographs into latents on disk. Each runs in a process of its own, which is this module."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from latentcache.bench import measures
from latentcache.bench.job import Job, build_vae
from latentcache.models.devices import choose_device
from latentcache.models.encoder import Encoder
from latentcache.models.encoder.stock import Stock

Result = dict[str, Any]


def per_image(job: Job, vae: nn.Module, device: torch.device) -> Result:
    """A trainer's caching loop: Pillow, one image at a time, float32."""
    stock = Stock(vae, device, torch.float32, logvar=False)
    return _loop(job, stock, device, (job.pixels(photo)[None] for photo in job.photos()), 1)


def batched(job: Job, vae: nn.Module, device: torch.device, compiled: bool = False) -> Result:
    """A tuned diffusers loop: a worker on every core, pinned bytes, 16 bits on a GPU, and cuDNN's autotuner."""
    torch.backends.cudnn.benchmark = True
    dtype = getattr(torch, measures.fastest_format(device))
    stock = Stock(vae, device, dtype, logvar=False, channels_last=compiled)
    if compiled:
        stock.vae.get_submodule("encoder").compile()
    size = Encoder(vae, device).batch_size(job.width, job.height)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loader: DataLoader = DataLoader(
        job.photos(),  # type: ignore[arg-type]
        size,
        collate_fn=partial(_read_batch, job),
        num_workers=1 if device.type == "cpu" else min(cores, 32),
        pin_memory=device.type == "cuda",
        drop_last=len(job.photos()) >= size,  # a short batch would be compiled afresh
    )
    return _loop(job, stock, device, loader, size)


def ours(job: Job, vae: nn.Module, device: torch.device) -> Result:
    """One whole `encode` call, with its scan, its self-check and its snapshot."""
    from latentcache.pipeline import encode

    result = _encoder_alone(job, vae, device)
    start = time.perf_counter()
    summary = encode(
        job.path("photos"),
        job.path("output"),
        model=job.model,
        vae=vae,
        buckets=f"{job.width}x{job.height}",
        device=job.device,
        precision=job.precision,
        progress=False,
    )
    return result | {"images": summary.encoded, "seconds": time.perf_counter() - start}


CONTENDERS: dict[str, Callable[[Job, nn.Module, torch.device], Result]] = {
    "latentcache": ours,
    "per-image loop": per_image,
    "batched loop": batched,
    "compiled loop": partial(batched, compiled=True),
}


def _encoder_alone(job: Job, vae: nn.Module, device: torch.device) -> Result:
    """Warm the kernels up, then time ready tensors: the gap to the whole call is what feeding and writing cost."""
    encoder = Encoder(vae, device, job.precision)
    images = [job.pixels(job.photos()[0])] * encoder.batch_size(job.width, job.height)
    latents = encoder.submit(images).result()
    count = 8 if device.type == "cuda" else 1
    seconds = measures.seconds(lambda: [p.result() for p in [encoder.submit(images) for _ in range(count)]], device)
    result: Result = encoder.describe() | {"batch_size": len(images), "error": _error(job, latents[0])}
    result["encoder_images_per_second"] = count * len(images) / seconds
    if job.profile:
        result["kernels"] = measures.top_kernels(lambda: encoder.submit(images).result(), device)
    return result


def _read_batch(job: Job, photos: list[Path]) -> Tensor:
    return torch.stack([job.pixels(photo) for photo in photos])


@torch.inference_mode()
def _loop(job: Job, stock: Stock, device: torch.device, batches: Iterable[Tensor], size: int) -> Result:
    """Warm up, then write an .npz for each image until the time is spent. Starting the workers is not counted."""

    def encode(images: Tensor) -> np.ndarray:
        return stock(images.to(device, non_blocking=True)).half().cpu().numpy()

    error = _error(job, encode(torch.stack([job.pixels(job.photos()[0])] * size))[0])
    job.path("output").mkdir()
    done, start = 0, None
    for images in batches:
        start = start or time.perf_counter()
        for latent in encode(images):
            np.savez(job.path("output") / f"{done}.npz", latents=latent)
            done += 1
        if (seconds := time.perf_counter() - start) > job.seconds:
            break
    precision = str(stock.dtype).removeprefix("torch.")
    return {"precision": precision, "batch_size": size, "error": error, "images": done, "seconds": seconds}


def _error(job: Job, latent: np.ndarray) -> float | None:
    """Relative RMS distance from the float32 latent of the same pixels. None if the latent is not finite."""
    expected = np.load(job.path("expected.npy"))
    return float(np.linalg.norm(latent - expected) / np.linalg.norm(expected)) if np.isfinite(latent).all() else None


def main(name: str, job: Job) -> None:
    device = choose_device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    shutil.rmtree(job.path("output"), ignore_errors=True)
    result = CONTENDERS[name](job, build_vae(job.model, job.vae), device)
    job.path(f"{name}.json").write_text(json.dumps(result | {"peak_memory": measures.peak_memory(device)}))


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])))
