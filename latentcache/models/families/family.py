"""What describes a model family, and the calling convention of its denoiser."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from latentcache.errors import UsageError
from latentcache.models.families.references import ReferenceRule
from latentcache.models.families.text_method import TextMethod
from latentcache.models.vae.architectures import Architecture

if TYPE_CHECKING:
    from torch import Size, Tensor

    from latentcache.models.denoisers import DenoiserCall

CUSTOM_NAME = "custom"

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """Models that take the same latents, text embeddings and arguments."""

    name: str
    title: str
    vae: Architecture
    multiple: int  # of which the denoiser needs each side to be, in pixels
    resolution: int
    denoiser: Convention | None
    text: TextMethod | None = None
    former_text: TextMethod | None = None  # an earlier release's, which a column that was begun with it keeps
    repo: str | None = None  # the pipeline on the Hugging Face Hub
    vae_repo: str | None = None  # where the VAE is published alone
    fps: int | None = None  # the rate of the clips that it was trained on; None if it takes only stills
    pipelines: tuple[str, ...] = ()  # diffusers' classes for it, less the words that `pipelines.py` passes over
    marker: Marker | None = None
    references: ReferenceRule | None = None  # if its denoiser reads reference images
    takes_image_condition: bool = False  # its image-to-video denoiser reads a stored condition
    first_frame_patch: int | None = None  # the side of a token, if image-to-video keeps the first frame clean instead
    # For each option whose weights are published only as a pickle, the same weights as safetensors.
    safetensors_copies: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def channels(self) -> int:
        return self.vae.channels

    @property
    def factor(self) -> int:
        return self.vae.factor

    @property
    def takes_clips(self) -> bool:
        return self.fps is not None

    @property
    def frame_factor(self) -> int:
        """The frames to each latent frame. A clip has one frame more than a multiple of this."""
        return (self.vae.frame_factor or self.vae.kind.frame_factor or 1) if self.takes_clips else 1

    @property
    def has_text(self) -> bool:
        return self.text is not None

    @property
    def default_vae(self) -> str | None:
        return self.vae_repo or self.repo

    @property
    def is_custom(self) -> bool:
        return self.name == CUSTOM_NAME

    def check_frames(self, lengths: Iterable[int]) -> None:
        """Refuse lengths that do not fit. The VAEs take any without a word, and leave out the frames that are over."""
        if not self.takes_clips:
            from latentcache.models.families import FAMILIES  # which is made of this class

            others = ", ".join(name for name, family in FAMILIES.items() if family.takes_clips)
            what = "This VAE" if self.is_custom else f"The model {self.name}"
            raise UsageError(f"{what} takes only stills.", f"Leave out --frames, or use one of {others}.")
        for frames in lengths:
            if over := (frames - 1) % self.frame_factor:
                raise UsageError(
                    f"--frames has {frames}, and {self.name} takes clips of {self.frame_factor}k+1 frames. "
                    f"Use {frames - over} or {frames - over + self.frame_factor}."
                )

    def check_image_condition(self, has_last_frame: bool = False) -> None:
        """Refuse --image-condition for a family whose denoiser reads none."""
        if has_last_frame and not self.takes_image_condition:
            raise UsageError(f"--last-frame is for Wan's image-to-video models (wan21), not for {self.name}.")
        if self.first_frame_patch:
            raise UsageError(
                f"{self.name} needs nothing stored for image-to-video. Leave out --image-condition, "
                "and pass keep_first_frame=True to lc.denoiser_inputs."
            )
        if not self.takes_image_condition:
            raise UsageError(f"--image-condition is for Wan's image-to-video models (wan21), not for {self.name}.")


class Marker(NamedTuple):
    """A tensor of a denoiser, under its publisher's name for it, by which a single file shows its family."""

    name: str
    first_sizes: tuple[int, ...] = ()  # how its shape begins
    unless: str = ""  # a tensor of a related model that is not of this family


def to_tokens(image: Tensor) -> Tensor:
    """Return a token for each cell of (B, C, ...)."""
    return image.flatten(2).transpose(1, 2)


def to_patches(image: Tensor) -> Tensor:
    """Return a token for each 2×2 cells of (B, C, h, w)."""
    from torch.nn.functional import pixel_unshuffle

    return to_tokens(pixel_unshuffle(image, 2))


def from_image(prediction: Tensor, shape: Size) -> Tensor:
    """Drop a learnt variance from a prediction."""
    return prediction[:, : shape[1]]


def from_clips(prediction: Tensor, shape: Size) -> Tensor:
    """Drop the time axis that a still was given."""
    return prediction if len(shape) == 5 else prediction.squeeze(2)


def from_tokens(prediction: Tensor, shape: Size) -> Tensor:
    """Undo `to_tokens`, and drop the references' tokens, which follow."""
    return prediction[:, : shape[2:].numel()].transpose(1, 2).unflatten(2, shape[2:])


def from_patches(prediction: Tensor, shape: Size) -> Tensor:
    """Undo `to_patches`, and drop the references' tokens, which follow."""
    from torch.nn.functional import pixel_shuffle

    rows, columns = shape[2] // 2, shape[3] // 2
    return pixel_shuffle(prediction[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), 2)


@dataclass(frozen=True)
class Convention:
    """How a diffusers denoiser is called: its arguments from a batch, and the latent from its prediction."""

    name: str
    inputs: Callable[[DenoiserCall], Arguments]
    output: Callable[[Any, Size], Tensor] = from_image  # which is also given the latents' shape
    takes_clips: bool = False
