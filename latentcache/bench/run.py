"""Size the work to the device, and run each contender against the clock."""

from __future__ import annotations

import json
import os
import re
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

from latentcache.bench import measures, table
from latentcache.bench.contenders import CONTENDERS
from latentcache.bench.workload import FEW, Workload, build_vae, write_files
from latentcache.checks import whole_number
from latentcache.errors import UsageError
from latentcache.models.devices import choose_device
from latentcache.models.families import get_family
from latentcache.models.vae_encoder import Encoder, check_precision
from latentcache.models.vae_encoder.stock import Stock, exact_float32
from latentcache.sizes import Bucket, Size

BenchReport = dict[str, Any]

_TIME_LIMIT = 450  # seconds for everything: the command promises eight minutes
_RESOLUTIONS = (1024, 512, 256, 128)
_CLIP_RESOLUTIONS = (640, 320, 160, 96)  # the first is Wan's 832×480
_MOST_FILES = 50_000
_RESERVE = 60  # seconds kept for each contender that is still to run
_WARNING = re.compile(r"warning\b|^\[?W\d{4} ", re.IGNORECASE)  # Python's, ours and torch's


def run_bench(
    model: str = "sdxl",
    vae: str | None = None,
    device: str | None = None,
    precision: str = "auto",
    resolution: int | None = None,
    seconds: float = 25,
    compiled: bool = True,
    profile: bool = False,
    say: Callable[[str], None] = lambda line: None,
    frames: int = 1,
) -> BenchReport:
    """Run the contenders for about `seconds` each, at the largest resolution that suits the device.

    With more `frames` than 1 they encode clips. `say` is given each line of the table as soon as it is known.
    """
    deadline = time.monotonic() + _TIME_LIMIT + 8 * max(0, seconds - 25)
    check_precision(precision)
    if model == "builtin":
        raise UsageError("bench measures a real VAE, which builtin is not. Name another --model, or none.")
    if resolution is not None and resolution < 64:
        raise UsageError(f"--resolution {resolution} is too small to measure. Use 64 or more.")
    measures.check_seconds(seconds)
    if frames != 1:
        get_family(model).check_frames([whole_number("--frames", frames, 1, 1025)])
    target, module = choose_device(device), build_vae(model, vae)
    with torch.cuda.device(target) if target.type == "cuda" else nullcontext():
        peak = measures.matmul_peak(target)
    usual = _CLIP_RESOLUTIONS if frames > 1 else _RESOLUTIONS
    for side in [resolution] if resolution else usual:
        bucket, file_size = _sizes(side, frames)
        if (operations := measures.operations(module, *bucket.size, frames)) < 4 * peak:
            break
    report: BenchReport = {
        "model": model,
        "weights": vae or "seeded",
        "device": str(target),
        "device_name": measures.device_name(target),
        "torch": torch.__version__,
        "photo_size": list(file_size),
        "bucket": list(bucket.size),
        "frames": frames,
        "operations_per_image": operations,
        "matmul_peak": peak,
        "matmul_precision": measures.fastest_format(target),
        "results": [],
    }
    say(table.heading(report))
    names = [name for name in CONTENDERS if compiled or name != "compiled loop"]
    with tempfile.TemporaryDirectory(prefix="latentcache-bench-") as folder:
        batch_size = Encoder(module, target, precision).batch_size(*bucket.size, frames)
        work = Workload(folder, model, vae, str(target), precision, *bucket.size, frames, batch_size, seconds, profile)
        write_files(work, int(np.clip(seconds * peak / operations, 2, _MOST_FILES)), file_size)
        _write_expected(work, module, target)
        for index, name in enumerate(names, 1):
            left, others = deadline - time.monotonic(), len(names) - index
            limit = max(left - others * _RESERVE, left / (others + 1))
            result: dict[str, Any] = {"name": name} | _run(name, work, limit)
            if "failure" not in result:
                rate = result["images"] / result["seconds"]
                result |= {"images_per_second": rate, "share_of_peak": rate * operations / peak}
            report["results"].append(result)
            say(table.row(result))
    say(table.details(report))
    return report


def _sizes(resolution: int, frames: int) -> tuple[Bucket, Size]:
    """Return the bucket and the files' size. For clips, 640 gives 832×480 from 1920×1080."""
    if frames == 1:
        return Bucket(resolution, resolution), Size(3 * resolution, 2 * resolution)
    width, height = (side * resolution // 640 // 32 * 32 for side in (832, 480))
    return Bucket(width, height, frames), Size(2 * (3 * resolution // 2), 2 * (27 * resolution // 32))


@torch.inference_mode()
def _write_expected(work: Workload, vae: nn.Module, device: torch.device) -> None:
    with exact_float32():
        latents = Stock(vae, device, torch.float32, logvar=False)(work.pixels(work.files(FEW)[0])[None].to(device))
    np.save(work.path("expected.npy"), latents[0].cpu().numpy())
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _run(name: str, work: Workload, limit: float) -> dict[str, Any]:
    """Run a contender in its own process, which gives it its own peak memory and lets a slow compilation be stopped."""
    command = [sys.executable, "-m", "latentcache.bench.contenders", name, json.dumps(asdict(work))]
    with work.path("log.txt").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    late = False
    try:
        process.wait(max(limit, 0))
    except subprocess.TimeoutExpired:
        late = True
    finally:
        with suppress(ProcessLookupError, PermissionError):  # its loader and compiler workers go with it
            if os.name == "posix":
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
        process.wait()
    lines = [line.strip() for line in work.path("log.txt").read_text(errors="replace").splitlines()]
    result = {"warnings": list(dict.fromkeys(filter(_WARNING.search, lines)))}
    if late:
        return result | {"failure": f"not finished after {limit:.0f} s"}
    if process.returncode == 0:
        return result | json.loads(work.path(f"{name}.json").read_text())
    errors = [line for line in lines if "Error" in line]
    return result | {"failure": errors[-1][:400] if errors else f"ended with status {process.returncode}"}
