"""Turn a batch into the arguments of its family's diffusers denoiser, and the prediction back into a latent.

Each family's own convention is in its file in `families/`, and is written with a `DenoiserCall`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentcache.errors import UsageError
from latentcache.models.families import FAMILIES, get_family
from latentcache.models.families.family import Arguments, Convention

BatchView = Mapping[str, Any]
Denoiser: TypeAlias = Any  # a diffusers model, perhaps in wrappers


def denoiser_inputs(
    denoiser: Denoiser,
    batch: BatchView,
    noisy: Tensor,
    timesteps: Tensor | float,
    *,
    guidance: float | Tensor = 1.0,
    keep_first_frame: bool = False,
    text_conditioner: torch.nn.Module | None = None,
) -> Arguments:
    """Return the keyword arguments with which to call `denoiser` on this batch.

    `denoiser` may be wrapped by DDP, FSDP, DeepSpeed, Accelerate, PEFT or torch.compile.
    `noisy` has the shape of `batch["latents"]`.
    `timesteps` run from 0 (clean) to 1000 (noise) for every family. `guidance` is for guidance-distilled models.
    Text comes from the batch; to use embeddings of your own, pass `batch | {"prompt_embeds": ...}`.
    An edit model is given `batch["references"]` too.
    `keep_first_frame` is image-to-video for `wan22` and `ltx-video`: latent frame 0 is given clean, at timestep 0.
    `text_conditioner` is Anima's, which is run here on the batch's text, and gets gradients if it is being trained.
    """
    denoiser = _unwrapped(denoiser)
    convention = _convention(batch)
    if noisy.shape != batch["latents"].shape:
        raise UsageError(f"noisy has shape {tuple(noisy.shape)}, not the latents' {tuple(batch['latents'].shape)}.")
    _check_references(batch)
    call = DenoiserCall(
        batch,
        denoiser.config,
        noisy.to(denoiser.dtype),
        _per_sample(timesteps, noisy, "timesteps"),
        _per_sample(guidance, noisy, "guidance") if denoiser.config.get("guidance_embeds") else None,
        text_conditioner,
    )
    if keep_first_frame:
        call = call.with_clean_first_frame()
    return convention.inputs(call)


def denoiser_output(batch: BatchView, prediction: Any) -> Tensor:
    """Return the denoiser's prediction in the shape of `batch["latents"]`.

    For every flow-matching family the result estimates noise minus latents. A learnt variance is dropped.
    """
    prediction = getattr(prediction, "sample", prediction)
    prediction = prediction[0] if isinstance(prediction, tuple) else prediction
    return _convention(batch).output(prediction, batch["latents"].shape)


@dataclass(frozen=True)
class DenoiserCall:
    """What a family's convention makes its arguments of. `latents` are the noisy ones, in the model's dtype."""

    batch: BatchView
    config: Any
    latents: Tensor
    timesteps: Tensor
    guidance: Tensor | None
    text_conditioner: torch.nn.Module | None = None

    def text(self, name: str = "prompt_embeds") -> Tensor:
        """Return one of the batch's text tensors on the latents' device, and in their dtype unless it is a mask."""
        if name not in self.batch:
            raise UsageError(
                f"The batch has no {name}. Encode with --text-embeddings, or pass batch | {{{name!r}: your_own}}."
            )
        tensor = self.batch[name]
        return tensor.to(self.latents) if tensor.is_floating_point() else tensor.to(self.latents.device)

    def mask(self) -> Tensor | None:
        return self.text("prompt_mask") if self.batch.get("prompt_mask") is not None else None

    def full_mask(self) -> Tensor:
        """Return the text's mask as booleans. Text without one has no padding."""
        mask = self.mask()
        return torch.ones_like(self.text()[..., 0], dtype=torch.bool) if mask is None else mask.bool()

    @property
    def references(self) -> list[Tensor]:
        """The batch's references, on the latents' device and in their dtype."""
        return [reference.to(self.latents) for reference in self.batch.get("references", ())]

    def refuse_pairs(self) -> None:
        """Stop an edit model from training without the control images that its batch has."""
        if "pair_latents" in self.batch and not self.batch.get("references"):
            raise UsageError(
                f"{self.batch['model']} reads references, and this batch has only pair_latents. "
                "Encode with --references in place of --pairs."
            )

    def sizes(self, *names: str) -> Tensor:
        """Join some of the batch's sizes in float32, whatever the model's dtype: bfloat16 turns 3000 into 3008."""
        return torch.cat([self.batch[name] for name in names], dim=1).to(self.latents.device, torch.float32)

    def ids(self, *extents: int, first: int = 0) -> Tensor:
        """Return a row of coordinates for each cell of a grid, in row-major order. The first axis begins at `first`."""
        outer, *inner = (torch.arange(extent, device=self.latents.device) for extent in extents)
        return torch.cartesian_prod(outer + first, *inner)

    @property
    def patches(self) -> tuple[int, int]:
        """The rows and columns of the latents' 2×2 patches."""
        return self.latents.shape[-2] // 2, self.latents.shape[-1] // 2

    @property
    def clips(self) -> Tensor:
        """The latents as (B, C, F, h, w)."""
        return self.latents if self.latents.ndim == 5 else self.latents.unsqueeze(2)

    def per_sample(self, values: list[float], name: str) -> Tensor:
        """Return one value, or one for each sample, as a tensor with one for each."""
        return _per_sample(values, self.latents, name)

    def with_clean_first_frame(self) -> DenoiserCall:
        """Return the call with latent frame 0 clean, and a timestep for each token that is 0 in that frame."""
        patch = get_family(self.batch["model"]).first_frame_patch
        if patch is None or self.latents.ndim != 5:
            names = " and ".join(name for name, family in FAMILIES.items() if family.first_frame_patch)
            raise UsageError(
                f"keep_first_frame is for clips of {names}. For wan21, leave it out and encode with --image-condition."
            )
        clean = self.batch["latents"][:, :, :1].to(self.latents)
        latents = torch.cat([clean, self.latents[:, :, 1:]], dim=2)
        frames, tokens = latents.shape[2], latents.shape[3:].numel() // patch**2
        later = self.timesteps[:, None].expand(-1, (frames - 1) * tokens)
        return replace(self, latents=latents, timesteps=pad(later, (tokens, 0)))

    def common_arguments(self, latents: Tensor | None = None, timesteps: Tensor | None = None) -> Arguments:
        """Return the three arguments that most of diffusers' transformers take."""
        return {
            "hidden_states": self.latents if latents is None else latents,
            "timestep": self.timesteps if timesteps is None else timesteps,
            "encoder_hidden_states": self.text(),
        }


def _convention(batch: BatchView) -> Convention:
    if "latents" not in batch and "tokens" in batch:
        raise UsageError("The denoisers of diffusers take no packs. Leave out pack=True.")
    convention = get_family(batch["model"]).denoiser
    if convention is None:
        raise UsageError(
            "A custom model has no known denoiser. Call yours on batch['latents'] itself, "
            "or name the family whose arguments it takes: batch | {'model': 'sdxl'}."
        )
    if batch["latents"].ndim == 5 and not convention.takes_clips:
        raise UsageError(f"The denoiser of {batch['model']} takes no clips. Call yours on batch['latents'] itself.")
    return convention


def _check_references(batch: BatchView) -> None:
    """Refuse references that the denoiser would not read."""
    count, rule = len(batch.get("references", ())), get_family(batch["model"]).references
    if count and rule is None:
        names = ", ".join(name for name, family in FAMILIES.items() if family.references)
        raise UsageError(
            f"The denoiser of {batch['model']} reads no references. Encode for one that does ({names}), "
            "or pass batch | {'references': []} if you give them to it yourself."
        )
    if rule and count > (rule.most or count):
        raise UsageError(f"The batch has {count} references, and {batch['model']} takes {rule.most}.")


def _unwrapped(denoiser: Denoiser) -> Denoiser:
    """Return the innermost module with a configuration. DDP hides the model's, and DeepSpeed shows its own."""
    layers = [denoiser]
    while isinstance(inner := getattr(layers[-1], "module", None), torch.nn.Module):
        layers.append(inner)
    configured = [layer for layer in layers if hasattr(layer, "config")]
    if not configured:
        raise UsageError(f"The first argument must be a diffusers denoiser, not a {type(layers[-1]).__name__}.")
    return configured[-1]


def _per_sample(values: Tensor | list[float] | float, latents: Tensor, name: str) -> Tensor:
    is_ours = latents.is_cuda and not isinstance(values, Tensor)  # so its copy need not wait for the last step
    flat = torch.as_tensor(values).to(latents.device, torch.float32, non_blocking=is_ours).flatten()
    if len(flat) not in (1, len(latents)):
        raise UsageError(f"{name} has {len(flat)} values for {len(latents)} samples. Give one, or one for each.")
    return flat.expand(len(latents))
