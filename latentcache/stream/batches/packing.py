"""A pack: the latents of several shapes as one sequence of tokens, and the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from latentcache.errors import UsageError
from latentcache.stream.order.schedule import divide_up

_FRAMES_AXIS = 2


def to_tokens(latents: Tensor, patch: int) -> Tensor:
    """(B, C, h, w) or (B, C, F, h, w) as (N, C * patch * patch). A side that `patch` does not divide gets zeros."""
    clips = latents if latents.ndim == 5 else latents.unsqueeze(_FRAMES_AXIS)
    count, channels, frames, height, width = clips.shape
    if height % patch or width % patch:
        clips = pad(clips, (0, -width % patch, 0, -height % patch))
    patches = clips.reshape(count, channels, frames, divide_up(height, patch), patch, divide_up(width, patch), patch)
    return patches.permute(0, 2, 3, 5, 1, 4, 6).reshape(-1, channels * patch * patch)


def describe_tokens(shapes: Sequence[Sequence[int]], counts: Sequence[int], patch: int) -> dict[str, np.ndarray]:
    """Where each token lies, given each (F, h, w) in a pack and the samples that have it."""
    grids = [(frames, divide_up(height, patch), divide_up(width, patch)) for frames, height, width in shapes]
    places = [np.indices(grid).reshape(3, -1).T for grid in grids]
    lengths = np.repeat([len(each) for each in places], counts)
    return {
        "cu_seqlens": np.append(0, np.cumsum(lengths)).astype(np.int32),
        "positions": np.concatenate([np.tile(each, (count, 1)) for each, count in zip(places, counts, strict=True)]),
        "sample_index": np.repeat(np.arange(len(lengths)), lengths),
    }


def unpack(batch: Mapping[str, Any], tokens: Tensor | None = None) -> list[Tensor]:
    """Each sample's latent from a pack: (C, h, w), or (C, F, h, w) from a cache of clips.

    `tokens` is any (N, C * patch * patch) in the pack's order, such as a denoiser's output; by default the pack's own.
    """
    if "cu_seqlens" not in batch:
        raise UsageError("unpack takes a batch of a stream with pack=True. This one has its latents already.")
    values, patch, latents = batch["tokens"] if tokens is None else tokens, batch["patch"], []
    if values.ndim != 2 or len(values) != len(batch["positions"]) or values.shape[1] % patch**2:
        raise UsageError(
            f"unpack needs tokens of shape ({len(batch['positions'])}, C * {patch**2}), not {tuple(values.shape)}."
        )
    shapes = batch["shapes"].tolist()
    grids = [
        torch.Size((frames, divide_up(height, patch), divide_up(width, patch))) for frames, height, width in shapes
    ]
    for own, grid, (_, height, width) in zip(
        values.split([each.numel() for each in grids]), grids, shapes, strict=True
    ):
        frames, rows, columns = grid
        patches = own.reshape(frames, rows, columns, -1, patch, patch).permute(3, 0, 1, 4, 2, 5)
        latent = patches.reshape(-1, frames, rows * patch, columns * patch)[..., :height, :width]
        latents.append(latent if "fps" in batch else latent[:, 0])
    return latents
