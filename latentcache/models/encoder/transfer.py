"""Moving batches to and from a device. On CUDA neither direction makes the host wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, images: Sequence[Tensor]) -> Tensor:
        """Stack (H, W, 3) bytes on the device."""
        padded = [with_padding(image) for image in images]
        return self._stack(padded if len({image.shape for image in padded}) == 1 else images)[..., :3]

    def _stack(self, images: Sequence[Tensor]) -> Tensor:
        if self._copies is None or any(image.is_cuda for image in images):
            images = [image.to(self.device) for image in images]
            return images[0][None] if len(images) == 1 else torch.stack(images)
        # torch's allocator holds pinned memory back from reuse until the copy that reads it has ended.
        pinned = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=True)
        for slot, image in zip(pinned, images, strict=True):
            slot.copy_(image)
        with torch.cuda.stream(self._copies):
            batch = pinned.to(self.device, non_blocking=True)
        work = torch.cuda.current_stream(self.device)
        work.wait_stream(self._copies)
        batch.record_stream(work)
        return batch

    def download(self, latents: Tensor) -> Callable[[], np.ndarray]:
        """Start copying to the host. The function returned waits for the array, on any thread."""
        if self._copies is None:
            return latents.cpu().numpy
        pinned = torch.empty(latents.shape, dtype=latents.dtype, pin_memory=True)
        pinned.copy_(latents, non_blocking=True)
        arrived = torch.cuda.Event(blocking=True)  # sleep rather than spin: the decoders need the core
        arrived.record(torch.cuda.current_stream(self.device))

        def wait() -> np.ndarray:
            arrived.synchronize()
            return pinned.numpy().copy()

        return wait


def with_padding(pixels: Tensor) -> Tensor:
    """RGB that is a view of RGBX, as decoders give it, with its fourth byte back: whole rows copy many times faster."""
    if pixels.stride()[-2:] != (4, 1):
        return pixels
    last = pixels.storage_offset() + sum(
        (size - 1) * step for size, step in zip(pixels.shape, pixels.stride(), strict=True)
    )
    if last + 1 >= pixels.untyped_storage().nbytes():
        return pixels
    return pixels.as_strided((*pixels.shape[:-1], 4), pixels.stride())
