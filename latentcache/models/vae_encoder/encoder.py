"""Run a VAE's encoder on batches, and handle what every path has in common: running out of memory, and overflow."""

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
from latentcache.models.devices import choose_device, configure_miopen, is_cudnn_failure, is_out_of_memory
from latentcache.models.vae.architectures import frame_factor_of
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

_Part = Callable[[], np.ndarray]  # waits for the latents of one batch


@dataclass(frozen=True)
class Pending:
    """A batch on its way through the device. `result()` waits for its latents, on any thread."""

    result: Callable[[], np.ndarray]


class Encoder:
    """Turns images and clips into a VAE's raw latents. The module given is never changed."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device | str | None = None,
        precision: str = "auto",
        logvar: bool = False,
        dtype: str = "float16",
        batch_size: int | None = None,
        path: str = "auto",
        progress: bool = False,
    ) -> None:
        check_precision(precision)
        if dtype not in ("float16", "float32"):
            raise UsageError(f"Latents cannot be stored as {dtype!r}. Use float16 or float32.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size is {batch_size}. It must be at least 1.")
        self.device = choose_device(device)
        configure_miopen(self.device)
        self._paths = EncoderPaths(module, self.device, logvar, path, progress)
        self._precision, self._dtype = precision, getattr(torch, dtype)
        self._transfer = Transfer(self.device)
        self._most_images = batch_size or _LARGEST_BATCH
        self._most_pixels = float("inf") if batch_size else _pixel_budget(module, self.device, precision)
        self._chosen: dict[tuple[str, bool], EncoderPath] = {}  # by precision, and whether for clips
        self._lock = threading.Lock()

    def batch_size(self, width: int, height: int, frames: int = 1) -> int:
        """Return how many images or clips of this size to submit at once. It shrinks after memory has run out."""
        return max(1, int(min(self._most_images, self._most_pixels / (width * height * frames))))

    def describe(self) -> dict[str, str]:
        """Return the device, precision and path in use, for clips if there were any. At first, those to be tried."""
        path = self._chosen.get((self._precision, True)) or self._chosen.get((self._precision, False))
        name, precision = (path.name, path.precision) if path else self._paths.preferred(self._precision)
        return {"device": str(self.device), "precision": precision, "path": name}

    def races(self) -> dict[str, dict[str, Any]]:
        """Return what autotuning found for each kind of layer: the kernel in use, the times, and any errors."""
        return {layer: asdict(result) for layer, result in self._paths.chooser.results.items()}

    def note_crash(self) -> None:
        """Keep later runs off Triton if the device has crashed, which other code may have been the first to meet."""
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError as error:
                self._paths.note_crash(error)

    def submit(self, images: Sequence[Tensor]) -> Pending:
        """Start on equal-sized uint8 (H, W, 3) images or (T, H, W, 3) clips, which must not change until the result
        has been taken.

        The result is (B, C, h, w) or (B, C, F, h, w), with 2C channels if it has the log-variance.
        """
        return self._submit_clips(images, len(images[0])) if images[0].ndim == 4 else self._submit(images, 1)

    def submit_conditions(self, given: Sequence[Tensor], frames: int) -> Pending:
        """Start on Wan's image conditions: the means, (B, C, F, h, w), of clips that are grey but for what is given.

        That is each one's first frame, or its first and its last as (2, H, W, 3).
        """
        clips = [each if each.ndim == 4 else each[None] for each in given]
        latents, halves = self._submit_clips(clips, frames), 1 + self._paths.logvar
        return Pending(lambda: np.split(latents.result(), halves, axis=1)[0])

    def _submit_clips(self, clips: Sequence[Tensor], frames: int) -> Pending:
        if frames == 1:
            stills = self._submit([clip[0] for clip in clips], 1)
            return Pending(lambda: stills.result()[:, :, None])
        vae = self._paths.vae
        factor = 1 if isinstance(vae, BuiltinVae) else frame_factor_of(vae)
        if factor is None or (frames - 1) % factor:
            lengths = "only stills" if factor is None else f"{factor}k+1 frames"
            raise UsageError(f"A clip has {frames} frames, and {type(vae).__name__} takes {lengths}.")
        return self._submit(clips, frames)

    def _submit(self, images: Sequence[Tensor], frames: int) -> Pending:
        """Start on stills or clips. Clips that are shorter than `frames` get grey after their first frame."""
        parts, is_16_bit = self._start(images, frames, self._precision)
        finish = partial(self._redo_overflows, images, frames, parts) if is_16_bit else partial(_gather, parts)
        if self.device.type == "cuda":
            return Pending(self._explaining_crashes()(finish))
        latents = finish()  # in this thread: on Apple's GPU a second one can kill the process
        return Pending(lambda: latents)

    def _start(self, images: Sequence[Tensor], frames: int, precision: str) -> tuple[list[_Part], bool]:
        """Start the batches. Return a way to wait for each, and whether they are in a 16-bit format."""
        height, width, _ = images[0].shape[-3:]
        parts, done = [], 0
        with self._working():
            while done < len(images):
                batch = images[done : done + self.batch_size(width, height, frames)]
                if part := self._attempt(batch, frames, precision):
                    parts.append(part)
                    done += len(batch)
                else:
                    self._shrink(len(batch), width, height, frames, precision)
            return parts, self._chosen[precision, frames > 1].precision != "float32"

    def _attempt(self, images: Sequence[Tensor], frames: int, precision: str) -> _Part | None:
        """Start one batch, or return None if memory ran out. Returning frees the failed attempt's tensors."""
        use = precision, frames > 1
        grey = {"grey": frames - len(images[0])} if frames > len(images[0]) and frames > 1 else {}
        try:
            if use not in self._chosen:
                self._chosen[use] = self._paths.choose(precision, images[0])
            pixels = self._transfer.upload(images)
            if grey and len(images[0]) > 1:
                pixels, grey = _grey_between(pixels, frames), {}
            latents = self._chosen[use].run(pixels, **grey)
            return self._transfer.download(latents.to(self._dtype).contiguous())
        except Exception as error:
            path = self._chosen.get(use)
            # cuDNN says the same when no workspace fits as when it is broken. Only a small image tells which.
            if is_out_of_memory(error) or (is_cudnn_failure(error) and path and self._runs_when_small(path, frames)):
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
        del self._chosen[use]
        return self._attempt(images, frames, precision)

    def _runs_when_small(self, path: EncoderPath, frames: int) -> bool:
        try:
            length = (frames,) if frames > 1 else ()
            path.run(torch.zeros((1, *length, 64, 64, 3), dtype=torch.uint8, device=self.device))
        except RuntimeError as error:
            return is_out_of_memory(error)
        return True

    def _shrink(self, count: int, width: int, height: int, frames: int, precision: str) -> None:
        if count == 1 and (precision, frames > 1) not in self._chosen:
            raise LatentCacheError(
                f"{self.device} has too little free memory to start the VAE. "
                "End what else is using it, or choose another --device."
            )
        what = f"{width}x{height}x{frames} clip" if frames > 1 else f"{width}x{height} image"
        if count == 1:
            narrower = " --precision auto," if precision == self._precision == "float32" else ""
            shorter = " fewer --frames," if frames > 1 else ""
            raise LatentCacheError(
                f"One {what} does not fit in the memory of {self.device}. "
                f"Use a lower --resolution,{shorter}{narrower} or a --device with more free memory."
            )
        self._most_pixels = count // 2 * width * height * frames
        log.warning("%s ran out of memory: %ss now go %d at a time.", self.device, what, count // 2)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def _redo_overflows(self, images: Sequence[Tensor], frames: int, parts: list[_Part]) -> np.ndarray:
        latents = _gather(parts)
        overflowed = np.flatnonzero(~np.isfinite(latents).reshape(len(latents), -1).all(axis=1)).tolist()
        if overflowed:
            if ("float32", frames > 1) not in self._chosen:
                log.warning("An image overflowed %s. Such images are redone in float32.", self.describe()["precision"])
            latents[overflowed] = _gather(self._start([images[index] for index in overflowed], frames, "float32")[0])
        return latents

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Admit one thread, on our device (Triton launches on the current one), outside the caller's autocast."""
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        kind = self.device.type
        plain = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
        with self._lock, current, plain, torch.inference_mode(), self._explaining_crashes():
            yield

    @contextmanager
    def _explaining_crashes(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if crash := self._paths.note_crash(error):
                raise crash from error
            raise


def _grey_between(ends: Tensor, frames: int) -> Tensor:
    """Return clips that have these first and last frames. Mid-grey is no byte, so their values are floats."""
    clips = ends.new_full((len(ends), frames, *ends.shape[2:]), 127.5, dtype=torch.float16)
    clips[:, :: frames - 1] = ends
    return clips


def _gather(parts: list[_Part]) -> np.ndarray:
    return parts[0]() if len(parts) == 1 else np.concatenate([wait() for wait in parts])


def _pixel_budget(module: nn.Module, device: torch.device, precision: str) -> float:
    """Return the pixels in one batch. On a CPU, batches gain a network nothing and would change its rounding."""
    if device.type == "cpu":
        return 512**2 if isinstance(module, BuiltinVae) else 0
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:  # shared with the system, which swaps before it refuses
        free = torch.mps.recommended_max_memory() // 4
    return min(_GPU_PIXELS, free / _BYTES_PER_PIXEL / (2 if precision == "float32" else 1))
