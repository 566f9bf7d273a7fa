"""Sizes and positions in a picture. Only a sample's JSON and a batch put the height first, as SDXL does."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


class Bucket(NamedTuple):
    """What a sample is trained at, in pixels and frames. A `frame_factor` is a VAE's stride in time.

    Samples share a batch only if all their shapes agree, so the sizes of their references are part of it.
    """

    width: int
    height: int
    frames: int = 1
    references: tuple[Size, ...] = ()

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    @property
    def name(self) -> str:
        length = f"x{self.frames}" if self.frames != 1 else ""
        return f"{self.width}x{self.height}{length}{references_name(self.references)}"

    @property
    def parts(self) -> list["Bucket"]:
        """The shape of its target, and then that of each reference."""
        return [Bucket(self.width, self.height, self.frames), *(Bucket(*size) for size in self.references)]

    def latent_frames(self, frame_factor: int) -> int:
        """Count the frames of its latent, where the first frame has one to itself."""
        return 1 + (self.frames - 1) // max(frame_factor, 1)

    def latent_shape(self, channels: int, factor: int, frame_factor: int) -> tuple[int, ...]:
        """Return its latent's shape as stored: only a bucket of several frames has an axis of time."""
        time = (self.latent_frames(frame_factor),) if self.frames > 1 else ()
        return channels, *time, self.height // factor, self.width // factor


def references_name(sizes: tuple[Size, ...]) -> str:
    """Return what references add to their bucket's name, such as `+1024x1024+512x768`."""
    return "".join(f"+{width}x{height}" for width, height in sizes)


def parse_references(name: bytes) -> tuple[Size, ...]:
    """Undo `references_name`, whose result a table holds as bytes."""
    return tuple(Size(*map(int, size.split(b"x"))) for size in name.split(b"+")[1:])


class Corner(NamedTuple):
    """Where a crop begins."""

    left: int
    top: int
