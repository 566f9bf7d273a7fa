"""Sizing the work to the device, running each contender against the clock, and tabulating the results."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from latentcache.bench import measures
from latentcache.bench.contenders import CONTENDERS
from latentcache.bench.job import Job, build_vae, write_photos
from latentcache.errors import UsageError
from latentcache.models.devices import choose_device
from latentcache.models.encoder import check_precision
from latentcache.models.encoder.check import exact_float32
from latentcache.models.encoder.stock import Stock

Report = dict[str, Any]

_TIME_LIMIT = 450  # seconds for everything: the command promises eight minutes
_RESOLUTIONS = (1024, 512, 256, 128)
_MOST_PHOTOS = 2048


def race(
    model: str = "sdxl",
    vae: str | None = None,
    device: str | None = None,
    precision: str = "auto",
    resolution: int | None = None,
    seconds: float = 25,
    compiled: bool = True,
    profile: bool = False,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """Run the contenders for about `seconds` each, at the largest resolution that suits the device."""
    deadline = time.monotonic() + _TIME_LIMIT + 8 * max(0, seconds - 25)
    check_precision(precision)
    if model == "builtin":
        raise UsageError("bench measures a real VAE, which builtin is not. Name another --model, or none.")
    if resolution is not None and resolution < 64:
        raise UsageError(f"--resolution {resolution} is too small to measure. Use 64 or more.")
    if not 0 < seconds <= 3600:
        raise UsageError(f"--seconds {seconds:g} is out of range. Use more than 0, and at most 3600.")
    target, module = choose_device(device), build_vae(model, vae)
    with torch.cuda.device(target) if target.type == "cuda" else nullcontext():
        peak = measures.matmul_peak(target)
    resolution = resolution or next(
        (side for side in _RESOLUTIONS if measures.operations(module, *_bucket(side)) < 4 * peak), _RESOLUTIONS[-1]
    )
    width, height = _bucket(resolution)
    operations = measures.operations(module, width, height)
    names = [name for name in CONTENDERS if compiled or name != "compiled loop"]
    results = []
    with tempfile.TemporaryDirectory(prefix="latentcache-bench-") as folder:
        job = Job(folder, model, vae, str(target), precision, width, height, seconds, profile)
        count = int(np.clip(seconds * peak / operations, 2, _MOST_PHOTOS))
        say("Writing photographs")
        write_photos(job.path("photos"), count, (3 * resolution, 2 * resolution))
        _write_expected(job, module, target)
        for index, name in enumerate(names):
            say(f"Running {name}")
            left = deadline - time.monotonic()
            result = _run(name, job, left if index == len(names) - 1 else left / 2)
            if "failure" not in result:
                rate = result["images"] / result["seconds"]
                result |= {"images_per_second": rate, "share_of_peak": rate * operations / peak}
            results.append({"name": name} | result)
    return {
        "model": model,
        "weights": vae or "seeded",
        "device": str(target),
        "device_name": measures.device_name(target),
        "torch": torch.__version__,
        "photo_size": [3 * resolution, 2 * resolution],
        "bucket": [width, height],
        "operations_per_image": operations,
        "matmul_peak": peak,
        "matmul_precision": measures.fastest_format(target),
        "results": results,
    }


def _bucket(resolution: int) -> tuple[int, int]:
    """The 3:2 bucket: 1216×832 at 1024."""
    return round(resolution * 19 / 512) * 32, round(resolution * 13 / 512) * 32


@torch.inference_mode()
def _write_expected(job: Job, vae: nn.Module, device: torch.device) -> None:
    with exact_float32():
        latents = Stock(vae, device, torch.float32, logvar=False)(job.pixels(job.photos()[0])[None].to(device))
    np.save(job.path("expected.npy"), latents[0].cpu().numpy())
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _run(name: str, job: Job, limit: float) -> dict[str, Any]:
    """A process apiece gives each contender its own peak memory, and lets a slow compilation be stopped."""
    command = [sys.executable, "-m", "latentcache.bench.contenders", name, json.dumps(asdict(job))]
    with job.path("log.txt").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        process.wait(max(limit, 0))
    except subprocess.TimeoutExpired:
        return {"failure": f"not finished after {limit:.0f} s"}
    finally:
        with suppress(ProcessLookupError, PermissionError):  # its loader and compiler workers go with it
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        process.wait()
    if process.returncode == 0:
        return json.loads(job.path(f"{name}.json").read_text())
    errors = [line for line in job.path("log.txt").read_text(errors="replace").splitlines() if "Error" in line]
    return {"failure": errors[-1].strip()[:200] if errors else f"ended with status {process.returncode}"}


def table(report: Report) -> str:
    """The report as text."""
    lines = [
        "{model} ({weights} weights) on {device} ({device_name}), torch {torch}".format(**report),
        "{}x{} JPEG files to {}x{}: ".format(*report["photo_size"], *report["bucket"])
        + f"{report['operations_per_image'] / 1e12:.3g} TFLOP an image in the stock module",
        f"Matrix products peak at {report['matmul_peak'] / 1e12:.3g} TFLOP/s in {report['matmul_precision']}",
        "",
        f"{'':16}{'precision':>10}{'batch':>7}{'images/s':>10}{'peak memory':>13}{'error':>12}{'of peak':>9}",
        *map(_row, report["results"]),
    ]
    ours = report["results"][0]
    if "failure" not in ours:
        rate = ours["encoder_images_per_second"]
        lines += ["", f"The encoder alone ({ours['path']} path, ready tensors): {rate:.3g} images/s"]
    if "kernels" in ours:
        lines += ["", f"{'share':>6}{'ms':>10}{'calls':>7}  kernel"]
        lines += ["{share:6.1%}{milliseconds:10.2f}{calls:7}  {name:.90}".format(**row) for row in ours["kernels"]]
    return "\n".join(lines)


def _row(result: dict[str, Any]) -> str:
    if "failure" in result:
        return "{name:16} {failure}".format(**result)
    memory = "unknown" if result["peak_memory"] is None else f"{result['peak_memory'] / 1e9:.2f} GB"
    error = "not finite" if result["error"] is None else f"{result['error']:.2%}"
    return (
        f"{result['name']:16}{result['precision']:>10}{result['batch_size']:7}{result['images_per_second']:10.2f}"
        f"{memory:>13}{error:>12}{result['share_of_peak']:9.0%}"
    )
