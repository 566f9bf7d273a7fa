"""Lanczos resizing on a GPU, for workers with too few cores to do it themselves."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from latentcache.media.images.decoding import Picture
from latentcache.media.images.headers import turned
from latentcache.media.images.resizing import FLIPS, Cutting, Window, cut
from latentcache.sizes import Size

log = logging.getLogger(__name__)

_LOBES = 3
_BAND = 64  # output pixels for each matrix: more would mostly multiply by zeros
_MOST_PIXELS = 1 << 25  # each takes about 25 bytes on the device, and 4 of pinned memory that torch never gives back


class DeviceResizer:
    """Shared by the decoding threads. On CUDA it works on a stream of its own, and no call waits for the device."""

    def __init__(
        self, device: torch.device, is_out_of_memory: Callable[[Exception], bool], least_pixels: int = 0
    ) -> None:
        self._device, self._is_out_of_memory = device, is_out_of_memory
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._least_pixels, self._most_pixels = least_pixels, _MOST_PIXELS

    def cut(self, cuttings: Sequence[Cutting]) -> list[list[Tensor]]:
        """Do what `resizing.cut` does, leaving to it the pictures that are too small, or that there is no room for."""
        return [self._attempt(cutting) or cut([cutting])[0] for cutting in cuttings]

    def hand_over(self, crops: Iterable[Tensor]) -> None:
        """Let the calling thread's stream use these crops: it waits for them, and their memory is kept for it."""
        if self._stream:
            work = torch.cuda.current_stream(self._device)
            work.wait_stream(self._stream)
            for crop in crops:
                if crop.is_cuda:
                    crop.record_stream(work)

    def _attempt(self, cutting: Cutting) -> list[Tensor] | None:
        pixels = max(math.prod(cutting.picture.pixels.shape[:2]), math.prod(cutting.size))
        if self._least_pixels <= pixels <= self._most_pixels:
            try:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    return self._cut(*cutting)
            except Exception as error:
                if not self._is_out_of_memory(error):
                    raise
            self._back_off(pixels // 2)
        return None

    def _cut(self, picture: Picture, size: Size, windows: Sequence[Window]) -> list[Tensor]:
        pixels = self._upload(picture.pixels)[:, :, :3]
        for extent, length in zip(picture.extent, turned(size, picture.orientation), strict=True):
            pixels = pixels.transpose(0, 1)
            pixels = pixels if extent == length else _resample(pixels, extent, length)
        if FLIPS[picture.orientation]:
            pixels = pixels.flip(FLIPS[picture.orientation])
        pixels = (pixels.transpose(0, 1) if picture.orientation >= 5 else pixels).expand(-1, -1, 3)
        return [
            pixels[rows, columns].flip(1) if flipped else pixels[rows, columns] for rows, columns, flipped in windows
        ]

    def _upload(self, pixels: np.ndarray) -> Tensor:
        if not self._stream:
            return torch.from_numpy(pixels).to(self._device)
        # torch's allocator holds pinned memory back from reuse until the copy that reads it has ended.
        pinned = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        np.copyto(pinned.numpy(), pixels)  # torch's own copy would start threads
        return pinned.to(self._device, non_blocking=True)

    def _back_off(self, most_pixels: int) -> None:
        if most_pixels < self._most_pixels:
            self._most_pixels = most_pixels
            log.warning(
                f"{self._device} ran out of memory: pictures above {most_pixels:,} pixels are resized on the CPU."
            )


def _resample(pixels: Tensor, extent: float, length: int) -> Tensor:
    """Bring the first axis to `length` by one batched product, which every device has. Like Pillow, this rounds."""
    scale, device = extent / length, pixels.device
    stretch = max(scale, 1.0)
    band = max(1, min(length, int(_BAND / max(1, scale / 4))))
    span = min(len(pixels), math.ceil(band * scale + 2 * _LOBES * stretch) + 2)  # the inputs that one band reads
    padded_length = math.ceil(length / band) * band
    outputs = torch.arange(padded_length, device=device).clamp_(max=length - 1)
    centres = ((outputs.float() + 0.5) * scale - 0.5).view(-1, band, 1)
    starts = (centres[:, 0] - _LOBES * stretch).clamp_(0, len(pixels) - span).long()
    inputs = starts + torch.arange(span, device=device)
    # Not `torch.sinc`: CUDA compiles that at run time, which fails where NVRTC is missing or older than the card.
    angle = ((inputs[:, None] - centres) * (math.pi / stretch)).abs_().clamp_(min=1e-4)
    weights = angle.sin() * (angle / _LOBES).sin() / angle.square() * (angle < _LOBES * math.pi)
    sums = (weights / weights.sum(dim=2, keepdim=True)) @ pixels[inputs].flatten(2).float()
    return sums.view(-1, *pixels.shape[1:])[:length].round_().clamp_(0, 255).to(torch.uint8)
