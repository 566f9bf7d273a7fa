"""Lossless videos whose every frame tells its number, and a reading of them from builtin's latents."""

from fractions import Fraction

import av
import numpy as np
import torch

from latentcache.models.vae.builtin import BuiltinVae

SAME_BYTES = {"fflags": "+bitexact"}  # or Matroska gets a random id, and so another crop, order and validation side
_LEVELS_A_FRAME = 3


def numbered_frame(number, size=(64, 64)):
    """Red is the number. Green rises to the right, and blue downwards."""
    width, height = size
    across, down = np.linspace(0, 255, width)[None], np.linspace(0, 255, height)[:, None]
    return np.stack(np.broadcast_arrays(number * _LEVELS_A_FRAME % 256, across, down), axis=2).astype(np.uint8)


def write_frames(path, frames, fps=16):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = frames[0].shape
    with av.open(str(path), "w", container_options=SAME_BYTES) as file:
        stream = file.add_stream("ffv1", rate=Fraction(fps), width=width, height=height, pix_fmt="bgr0")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def write_video(path, count, fps=16, size=(64, 64), first=0, caption="a video"):
    write_frames(path, [numbered_frame(number, size) for number in range(first, first + count)], fps)
    if caption:
        path.with_suffix(".txt").write_text(caption)
    return path


def _frames_of(latent):
    """(T, H, W, 3) levels from a stored latent of builtin."""
    latent = torch.as_tensor(latent).float()
    by_frame = latent[None] if latent.ndim == 3 else latent.transpose(0, 1)
    return ((BuiltinVae().decode(by_frame).sample + 1) * 127.5).permute(0, 2, 3, 1).numpy()


def latent_of(frame):
    """That of one frame, by the module alone."""
    pixels = torch.tensor(np.ascontiguousarray(frame)).permute(2, 0, 1)[None] / 127.5 - 1
    return BuiltinVae().encode(pixels).latent_dist.mode()[0].numpy()


def numbers_of(latent):
    return np.round(_frames_of(latent)[..., 0].mean(axis=(1, 2)) / _LEVELS_A_FRAME).astype(int).tolist()
