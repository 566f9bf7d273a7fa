"""Which devices this machine has, and which of them to use."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from latentcache.errors import UsageError

if TYPE_CHECKING:
    import torch

_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "not enough memory",
    "_alloc_failed",  # cuBLAS and cuDNN
    "invalid buffer size",  # MPS
)


def visible_devices() -> list[str]:
    """Every CUDA device; without one, Apple's GPU; without that, the CPU."""
    import torch

    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else ["cpu"]


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the fastest one for None and "auto". A CUDA device always carries its index."""
    import torch

    visible = visible_devices()
    wanted = visible[0].partition(":")[0] if name in (None, "auto") else str(name)
    if not re.fullmatch(r"(cpu|mps)(:0)?|cuda(:\d+)?", wanted):
        raise UsageError(f"{wanted!r} is not a device. Use auto, cpu, mps, cuda or cuda:N.")
    if wanted == "cuda" and torch.cuda.is_available():
        wanted = f"cuda:{torch.cuda.current_device()}"
    elif not wanted.startswith("cuda"):
        wanted = wanted.removesuffix(":0")
    choices = list(dict.fromkeys([*visible, "cpu"]))
    if wanted not in choices:
        remedy = f"Use {' or '.join(choices)}"
        if wanted.startswith("cuda") and not torch.backends.cuda.is_built():
            remedy += ", or install a build of torch with CUDA"
        raise UsageError(f"The device {wanted} is not available to torch {torch.__version__}. {remedy}.")
    return torch.device(wanted)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might cure this error. Only CUDA's own allocator has a class for it."""
    import torch

    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    )


def is_cudnn_failure(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, RuntimeError) and ("cudnn" in text or "unable to find an engine" in text)
