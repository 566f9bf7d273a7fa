"""Sizes and positions in a picture. Only a sample's JSON and a batch put the height first, as SDXL does."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


class Bucket(NamedTuple):
    """What a sample is trained at, in pixels and frames. A `frame_factor` is a VAE's stride in time."""

    width: int
    height: int
    frames: int = 1

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    @property
    def name(self) -> str:
        return f"{self.width}x{self.height}" + (f"x{self.frames}" if self.frames != 1 else "")

    def latent_frames(self, frame_factor: int) -> int:
        """Count the frames of its latent, where the first frame has one to itself."""
        return 1 + (self.frames - 1) // max(frame_factor, 1)

    def latent_shape(self, channels: int, factor: int, frame_factor: int) -> tuple[int, ...]:
        """Return its latent's shape as stored: only a bucket of several frames has an axis of time."""
        time = (self.latent_frames(frame_factor),) if self.frames > 1 else ()
        return channels, *time, self.height // factor, self.width // factor


class Corner(NamedTuple):
    """Where a crop begins."""

    left: int
    top: int
