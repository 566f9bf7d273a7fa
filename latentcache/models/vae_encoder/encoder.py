"""Batches, out-of-memory errors and overflow: all that the paths have in common."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache.errors import LatentCacheError, UsageError, named_cause
from latentcache.models.devices import choose_device, is_cudnn_failure, is_out_of_memory
from latentcache.models.vae.builtin import BuiltinVae
from latentcache.models.vae_encoder import check_precision
from latentcache.models.vae_encoder.paths import EncoderPath, EncoderPaths
from latentcache.models.vae_encoder.transfer import Transfer

log = logging.getLogger(__name__)

_LARGEST_BATCH = 64
# A batch of this many pixels fills any GPU; a larger one only takes memory.
_GPU_PIXELS = 8 * 1024**2
# Eight live 16-bit activations of 128 channels: the stock SDXL encoder's need, and twice the fused one's.
_BYTES_PER_PIXEL = 8 * 2 * 128


@dataclass(frozen=True)
class Pending:
    """A batch on its way through the device. `result()` waits for its latents, on any thread."""

    result: Callable[[], np.ndarray]


class Encoder:
    """Turns images into a VAE's raw latents. The module given is never changed."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device | str | None = None,
        precision: str = "auto",
        logvar: bool = False,
        dtype: str = "float16",
        batch_size: int | None = None,
    ) -> None:
        check_precision(precision)
        if dtype not in ("float16", "float32"):
            raise UsageError(f"Latents cannot be stored as {dtype!r}. Use float16 or float32.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size is {batch_size}. It must be at least 1.")
        self.device = choose_device(device)
        self._paths = EncoderPaths(module, self.device, logvar)
        self._precision, self._dtype = precision, getattr(torch, dtype)
        self._transfer = Transfer(self.device)
        self._most_images = batch_size or _LARGEST_BATCH
        self._most_pixels = float("inf") if batch_size else _pixel_budget(module, self.device, precision)
        self._chosen: dict[str, EncoderPath] = {}
        self._lock = threading.Lock()

    def batch_size(self, width: int, height: int) -> int:
        """How many images of this size to submit at once. It shrinks after the device runs out of memory."""
        return max(1, int(min(self._most_images, self._most_pixels / (width * height))))

    def describe(self) -> dict[str, str]:
        """The device, precision and path in use; before the first batch, the ones that will be tried first."""
        path = self._chosen.get(self._precision)
        name, precision = (path.name, path.precision) if path else self._paths.preferred(self._precision)
        return {"device": str(self.device), "precision": precision, "path": name}

    def races(self) -> dict[str, dict[str, Any]]:
        """For each kind of layer that has several kernels: the one in use, the times, and why any was left out."""
        return {layer: asdict(result) for layer, result in self._paths.referee.results.items()}

    def submit(self, images: Sequence[Tensor]) -> Pending:
        """Start on equal-sized uint8 (H, W, 3) images, which must not change until the result has been taken.

        The result is (B, C, h, w), or (B, 2C, h, w) with the log-variance.
        """
        parts = self._start(images, self._precision)
        narrow = self._chosen[self._precision].precision != "float32"
        return Pending(partial(self._redo_overflows, images, parts) if narrow else partial(_gather, parts))

    def _start(self, images: Sequence[Tensor], precision: str) -> list[Callable[[], np.ndarray]]:
        height, width, _ = images[0].shape
        parts, done = [], 0
        with self._working():
            while done < len(images):
                batch = images[done : done + self.batch_size(width, height)]
                if part := self._attempt(batch, precision):
                    parts.append(part)
                    done += len(batch)
                else:
                    self._shrink(len(batch), width, height, precision)
        return parts

    def _attempt(self, images: Sequence[Tensor], precision: str) -> Callable[[], np.ndarray] | None:
        """None if memory ran out. Returning drops the traceback, and with it the tensors of the failed attempt."""
        try:
            if precision not in self._chosen:
                self._chosen[precision] = self._paths.choose(precision, images[0])
            latents = self._chosen[precision].run(self._transfer.upload(images))
            return self._transfer.download(latents.to(self._dtype).contiguous())
        except Exception as error:
            path = self._chosen.get(precision)
            # cuDNN says the same when no workspace fits as when it is broken. Only a small image tells which.
            if is_out_of_memory(error) or (is_cudnn_failure(error) and path and self._runs_when_small(path)):
                return None
            if path is None or path.name == "stock":
                if is_cudnn_failure(error):
                    raise LatentCacheError(
                        f"cuDNN does not work on {self.device}, even on a small image ({named_cause(error)}). "
                        "Check that the device has free memory and that LD_LIBRARY_PATH holds no other cuDNN, "
                        "or reinstall torch."
                    ) from error
                raise
            if path.name == self._paths.name:  # another format may have given it up already
                self._paths.abandon(error)
        del self._chosen[precision]
        return self._attempt(images, precision)

    def _runs_when_small(self, path: EncoderPath) -> bool:
        try:
            path.run(torch.zeros((1, 64, 64, 3), dtype=torch.uint8, device=self.device))
        except RuntimeError as error:
            return is_out_of_memory(error)
        return True

    def _shrink(self, count: int, width: int, height: int, precision: str) -> None:
        if count == 1 and precision not in self._chosen:
            raise LatentCacheError(
                f"{self.device} has too little free memory to start the VAE. "
                "End what else is using it, or choose another --device."
            )
        if count == 1:
            narrower = " --precision auto," if precision == self._precision == "float32" else ""
            raise LatentCacheError(
                f"One {width}x{height} image does not fit in the memory of {self.device}. "
                f"Use a lower --resolution,{narrower} or a --device with more free memory."
            )
        self._most_pixels = count // 2 * width * height
        log.warning("%s ran out of memory: %dx%d images now go %d at a time.", self.device, width, height, count // 2)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def _redo_overflows(self, images: Sequence[Tensor], parts: list[Callable[[], np.ndarray]]) -> np.ndarray:
        latents = _gather(parts)
        overflowed = np.flatnonzero(~np.isfinite(latents).all(axis=(1, 2, 3))).tolist()
        if overflowed:
            if "float32" not in self._chosen:
                log.warning("An image overflowed %s. Such images are redone in float32.", self.describe()["precision"])
            latents[overflowed] = _gather(self._start([images[index] for index in overflowed], "float32"))
        return latents

    @contextmanager
    def _working(self) -> Iterator[None]:
        """One thread at a time, on our device (Triton launches on the current one), outside the caller's autocast."""
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        kind = self.device.type
        plain = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
        with self._lock, current, plain, torch.inference_mode():
            yield


def _gather(parts: list[Callable[[], np.ndarray]]) -> np.ndarray:
    return parts[0]() if len(parts) == 1 else np.concatenate([wait() for wait in parts])


def _pixel_budget(module: nn.Module, device: torch.device, precision: str) -> float:
    """The pixels in one batch. On a CPU a network gains nothing from batches, and its rounding would depend on them."""
    if device.type == "cpu":
        return 512**2 if isinstance(module, BuiltinVae) else 0
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:  # shared with the system, which swaps before it refuses
        free = torch.mps.recommended_max_memory() // 4
    return min(_GPU_PIXELS, free / _BYTES_PER_PIXEL / (2 if precision == "float32" else 1))
