"""Arithmetic, memory and kernels, measured on any device."""

from __future__ import annotations

import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import DeviceType, profile
from torch.utils.flop_counter import FlopCounterMode

from latentcache.errors import UsageError
from latentcache.models.vae_encoder.paths import has_bfloat16
from latentcache.models.vae_encoder.stock import Stock


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= 3600:
        raise UsageError(f"--seconds {seconds:g} is out of range. Use more than 0, and at most 3600.")


def fastest_format(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bfloat16"
    return "float32" if device.type == "cpu" else "float16"


def seconds(run: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def matmul_peak(device: torch.device) -> float:
    """Return the operations a second in a large matrix product, in the device's fastest format."""
    side = {"cuda": 8192, "mps": 4096}.get(device.type, 2048 if torch.get_num_threads() > 4 else 1024)
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, fastest_format(device)))
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(8))


def operations(vae: nn.Module, width: int, height: int, frames: int = 1) -> int:
    """Count the floating-point operations that the stock module spends on one image or clip."""
    nowhere, length = torch.device("meta"), [frames] if frames > 1 else []
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        Stock(vae, nowhere, torch.float32, logvar=False)(torch.empty(1, *length, height, width, 3, device=nowhere))
    return counter.get_total_flops()


def peak_memory(device: torch.device) -> int | None:
    """Return the most bytes used: by tensors on CUDA, by the driver on MPS, and by this whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # getrusage would count the parent's peak as well
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def top_kernels(run: Callable[[], object], device: torch.device, count: int = 12) -> list[dict[str, Any]]:
    """List where one call's time goes: CUDA's kernels, or else torch's operators."""
    with profile() as profiler:
        run()
    events = profiler.key_averages()
    if device.type == "cuda":
        rows = [(e.self_device_time_total, e.key, e.count) for e in events if e.device_type == DeviceType.CUDA]
    else:
        rows = [(e.self_cpu_time_total, e.key, e.count) for e in events]
    total = sum(row[0] for row in rows) or 1
    return [
        {"name": name, "calls": calls, "milliseconds": time / 1000, "share": time / total}
        for time, name, calls in sorted(rows, reverse=True)[:count]
    ]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()
