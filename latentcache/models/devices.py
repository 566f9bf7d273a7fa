"""List this machine's devices, choose one, and keep within its memory."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from latentcache.errors import UsageError

if TYPE_CHECKING:
    import torch

_SPARE_BYTES = 256 << 20  # for what torch does not allocate, such as the code of kernels
_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "not enough memory",
    "_alloc_failed",  # cuBLAS and cuDNN
    "invalid buffer size",  # MPS
)


def visible_devices() -> list[str]:
    """List every CUDA device; without one, Apple's GPU; without that, the CPU."""
    import torch

    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else ["cpu"]


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or the fastest one for None and "auto". A CUDA device always carries its index."""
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


def configure_miopen(device: torch.device) -> None:
    """Give AMD's convolutions defaults that suit many shapes in channels-last. They are read at the first one."""
    import torch

    if device.type == "cuda" and torch.version.hip:
        os.environ.setdefault("MIOPEN_FIND_MODE", "FAST")  # or each new shape is searched, for up to minutes
        # Channels-last spares two transposes, but a Radeon's fast kernels are for the other layout.
        is_radeon = getattr(torch.cuda.get_device_properties(device), "gcnArchName", "").startswith("gfx1")
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "0" if is_radeon else "1")


class MemoryCap:
    """Keeps what torch reserves within a card.

    torch frees its cached blocks, or raises, only when the driver refuses more. On Windows and WSL the driver hands out
    system memory instead, so blocks pile up for each bucket, encoding crawls, and the batch never halves.
    """

    def __init__(self, device: torch.device) -> None:
        import torch

        self._device = device
        # An integrated GPU has no memory of its own, and counts the system's file cache as taken.
        self._applies = device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated
        # With no cap, the cudaMallocAsync allocator reports a share far above 1, which it would not take back.
        self._callers_share = min(1.0, torch.cuda.get_per_process_memory_fraction(device)) if self._applies else 1.0

    def renew(self) -> None:
        """Allow what torch holds and what is free now, since other processes come and go."""
        import torch

        if self._applies:
            free, total = torch.cuda.mem_get_info(self._device)
            room = torch.cuda.memory_reserved(self._device) + free - _SPARE_BYTES
            torch.cuda.set_per_process_memory_fraction(min(self._callers_share, max(0, room) / total), self._device)

    def lift(self) -> None:
        """Give back the share of the card that the caller had set."""
        import torch

        if self._applies:
            with suppress(RuntimeError):  # the device has crashed
                torch.cuda.set_per_process_memory_fraction(self._callers_share, self._device)


def free_memory(device: torch.device) -> int:
    """Return the bytes that torch could still take on a GPU."""
    import torch

    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a smaller batch might cure this error. Only CUDA's own allocator has a class for it."""
    import torch

    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    )


def is_cudnn_failure(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, RuntimeError) and ("cudnn" in text or "unable to find an engine" in text)
