"""Run any VAE module without changing it: a private copy, and an adapter for a module of the user's own."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache
from itertools import chain, product
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latentcache.errors import LatentCacheError, UsageError, named_cause
from latentcache.models.devices import is_cudnn_failure, is_out_of_memory
from latentcache.models.vae.architectures import VaeConfig, VaeModule, frame_factor_of, kind_of

log = logging.getLogger(__name__)

_TRIAL_SIDES = (256, 224, 240, 512)  # between them, multiples of every usual factor
_TRIAL_LENGTHS = (49, 33, 41, 57)  # likewise, less one, of every usual stride in time
_FRAME_LAW = (
    "A video VAE must turn kn+1 frames, as (B, 3, T, H, W), into n+1 latent frames, as (B, C, F, h, w), and so a still "
    "into one. If it takes kn frames, wrap it in a module that repeats the first frame k-1 times more."
)
_RESPONSE_VALUES = 32
_CONSTANTS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_LATENT_NAMES = ("latent_dist", "latent", "latents")
_SPREAD_POWERS = {"std": 2, "stddev": 2, "var": 1, "variance": 1}  # the variance is this power of each


class Gaussian(NamedTuple):
    mean: Tensor
    logvar: Tensor | None = None  # None for a plain latent


def private_copy(module: nn.Module, device: torch.device, dtype: torch.dtype, with_decoder: bool = False) -> nn.Module:
    """Return the module in evaluation mode, on a device and in a dtype. Tensors that fit already are shared."""

    def convert(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    def copy_of(name: str, child: nn.Module) -> nn.Module:
        is_needed = with_decoder or name != "decoder"
        return private_copy(child, device, dtype, with_decoder) if is_needed else nn.Identity()

    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if isinstance(module, torch.jit.ScriptModule):  # its tensors are not in Python's attributes
        return deepcopy(module).to(device, dtype).eval()
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module), training=False, _compiled_call_impl=None)
    if state.pop("_hf_hook", None):  # Accelerate's offloading, whose `forward` is bound to the original
        state.pop("forward", None)
    state.update({name: hooks.copy() for name, hooks in state.items() if name.startswith("_forward_hooks")})
    state["_parameters"] = {name: convert(tensor) for name, tensor in module._parameters.items()}
    state["_buffers"] = {name: convert(tensor) for name, tensor in module._buffers.items()}
    state["_modules"] = {
        name: None if child is None else copy_of(name, child) for name, child in module._modules.items()
    }
    return copy


class AdaptedVae(nn.Module):
    """Any module with an `encode`, behind the interface of a diffusers VAE. What it makes is learnt by trying it.

    `response` and `clip_response` hold some values of the latents of a fixed picture and a fixed clip. They are empty
    if `encode` draws at random. Stills go to the module without a time axis, unless it needs one.
    """

    def __init__(self, module: VaeModule) -> None:
        super().__init__()
        self.title = type(module).__name__
        if not (isinstance(module, nn.Module) and callable(getattr(module, "encode", None))):
            raise UsageError(f"vae must be a location, or a torch.nn.Module with an encode method, not a {self.title}.")
        self.inner: VaeModule = module
        # Only `config` is asked: a module with a `shift_factor` of its own, such as FLUX's, applies it in `encode`.
        self.config: VaeConfig = {name: _member(getattr(module, "config", None), name) for name in _CONSTANTS}
        self.clip_response: tuple[float, ...] = ()
        self.clip_fault = ""  # why it takes no clips
        with _on_trial(module) as (trial, device):
            pixels, (mean, logvar) = self._first_that_fits(trial, device)
            self.needs_time_axis, self.has_posterior = pixels.ndim == 5, logvar is not None
            self.config |= {"latent_channels": mean.shape[1], "factor": pixels.shape[-1] // mean.shape[-1]}
            self.response = self._response(trial, pixels, mean)
            self.config["frame_factor"] = self._find_frame_factor(trial, device, pixels.shape[-1])

    def encode(self, pixels: Tensor) -> SimpleNamespace:
        given, factor = self._as_taken(pixels), self.config["factor"]
        latent = _latent_of(self.title, self.inner, given)
        count, _, *length, height, width = given.shape
        frames = (1 + (each - 1) // (self.config["frame_factor"] or 1) for each in length)
        expected = count, self.config["latent_channels"], *frames, height // factor, width // factor
        for tensor in latent:
            if tensor is not None and tensor.shape != expected:
                what = f"clip of {length[0]} frames" if length and length[0] > 1 else "image"
                raise LatentCacheError(
                    f"{self.title}.encode gave a latent of shape {tuple(tensor.shape)} for a {width}x{height} {what}, "
                    f"not {expected}. Choose --buckets or a --step at which it shrinks each side by {factor}."
                )
        latent = Gaussian(*(_with_axes(tensor, pixels.ndim) for tensor in latent if tensor is not None))
        return SimpleNamespace(latent_dist=latent) if self.has_posterior else SimpleNamespace(latent=latent.mean)

    def decode(self, latents: Tensor) -> SimpleNamespace:
        if not callable(getattr(self.inner, "decode", None)):
            raise LatentCacheError(f"{self.title} has no decode method, so latents cannot be decoded. Give it one.")
        evaluating: VaeModule = private_copy(self.inner, latents.device, latents.dtype, with_decoder=True)
        given = self._as_taken(latents)
        output = evaluating.decode(given)
        pixels: object
        if isinstance(output, Tensor):
            pixels = output
        elif isinstance(output, tuple | list):
            pixels = output[0]
        else:
            pixels = _member(output, "sample")
        if not (isinstance(pixels, Tensor) and pixels.ndim == given.ndim and pixels.shape[:2] == (len(latents), 3)):
            shape = "(B, 3, T, H, W)" if given.ndim == 5 else "(B, 3, H, W)"
            raise LatentCacheError(f"{self.title}.decode must return pixels of shape {shape}, from -1 to 1.")
        return SimpleNamespace(sample=_with_axes(pixels, latents.ndim))

    def _as_taken(self, batch: Tensor) -> Tensor:
        is_clip = batch.ndim == 5 and batch.shape[2] > 1
        return _with_axes(batch, 5 if is_clip or self.needs_time_axis else 4)

    def _first_that_fits(self, module: VaeModule, device: torch.device) -> tuple[Tensor, Gaussian]:
        """Return the first trial picture whose sides the module divides by a whole number, and its latent."""
        refusals: dict[tuple[int, ...], LatentCacheError] = {}
        for time, side in product([(), (1,)], _TRIAL_SIDES):
            pixels = _noise(*time, side, side).to(device)
            try:
                latent = _latent_of(self.title, module, pixels)
            except LatentCacheError as error:
                refusals.setdefault(time, error)
                continue
            shape = tuple(latent.mean.shape)
            has_axes = len(shape) == pixels.ndim and all(shape) and shape[0] == 1 and shape[2:-2] == time
            if has_axes and shape[-2] == shape[-1] and side % shape[-1] == 0:
                return pixels, latent
            refusal = LatentCacheError(
                f"{self.title}.encode gave a latent of shape {shape} for pixels of shape {tuple(pixels.shape)}. It "
                f"must give (B, C, {'1, ' * len(time)}H / f, W / f) for a whole number f; "
                "wrap it in a module that does."
            )
            refusals.setdefault(time, refusal)
        as_image, as_video = refusals.values()
        if any(isinstance(layer, nn.Conv3d) for layer in module.modules()):
            raise LatentCacheError(f"{as_video} {_FRAME_LAW}") from as_video
        if as_image.__cause__:  # it has not run at all, so it may be for videos
            raise LatentCacheError(f"{as_image} With a time axis, {as_video} {_FRAME_LAW}") from as_image
        raise as_image

    def _find_frame_factor(self, module: VaeModule, device: torch.device, side: int) -> int | None:
        """Return the module's stride in time, or note why it has none. It has taken a picture with this side."""
        channels, factor = self.config["latent_channels"], self.config["factor"]
        small = _small_side(factor)
        # Long clips are tried at full size only if the module takes no other.
        for self.trial_side in (small, side):
            with suppress(LatentCacheError):
                _latent_of(self.title, module, self._as_taken(_noise(self.trial_side, self.trial_side).to(device)))
                break
        cells = self.trial_side // factor

        def latent_frames(frames: int) -> tuple[int, Tensor, Tensor]:
            pixels = _noise(frames, self.trial_side, self.trial_side).to(device)
            mean = _latent_of(self.title, module, pixels).mean
            if mean.ndim != 5 or mean.shape != (1, channels, mean.shape[2], cells, cells):
                raise LatentCacheError(
                    f"{self.title}.encode gave a latent of shape {tuple(mean.shape)} for {tuple(pixels.shape)}."
                )
            return mean.shape[2], pixels, mean

        for frames in _TRIAL_LENGTHS:
            try:
                count = latent_frames(frames)[0]
                fault = f"{self.title}.encode makes {count} latent frames of {frames}."
                if 1 < count <= frames and (frames - 1) % (count - 1) == 0:
                    stride = (frames - 1) // (count - 1)
                    count, pixels, mean = latent_frames(2 * stride + 1)
                    if count == 3:
                        self.clip_response = self._response(module, pixels, mean)
                        return stride
                    fault += f" Of {2 * stride + 1} it makes {count}."
            except LatentCacheError as error:
                fault = str(error)
            self.clip_fault = self.clip_fault or fault
        return None

    def _response(self, module: VaeModule, pixels: Tensor, mean: Tensor) -> tuple[float, ...]:
        if (mean - _latent_of(self.title, module, pixels).mean).norm() > 1e-3 * mean.norm():
            _warn_of_sampling(self.title)
            return ()
        return _sample_values(mean)


def _latent_of(title: str, module: VaeModule, pixels: Tensor) -> Gaussian:
    try:
        output = module.encode(pixels)
    except Exception as error:
        if is_out_of_memory(error) or is_cudnn_failure(error):  # the encoder answers these with smaller batches
            raise
        raise LatentCacheError(
            f"{title}.encode failed on {pixels.dtype} pixels of shape {tuple(pixels.shape)} "
            f"({named_cause(error)}). It must take RGB from -1 to 1, at the size of every bucket."
        ) from error
    latent = latent_in(output)
    if latent is None or not latent.mean.is_floating_point():
        found = f"a {type(output).__name__}" if latent is None else f"{latent.mean.dtype} values"
        raise LatentCacheError(
            f"{title}.encode returned {found}. It must return a floating-point latent: a tensor, "
            "a distribution with a mean, a tuple that begins with either, or one of diffusers' outputs."
        )
    return latent


def try_lengths(vae: VaeModule, lengths: Iterable[int]) -> None:
    """Refuse a VAE whose latent of a small clip of any of these lengths has another shape than its strides give."""
    kind, stride, is_adapted = kind_of(vae), frame_factor_of(vae), isinstance(vae, AdaptedVae)
    title = vae.title if is_adapted else type(vae).__name__
    if stride is None:
        why = f"{vae.clip_fault} {_FRAME_LAW}" if is_adapted else "It has no time axis."
        raise UsageError(f"{title} takes only stills. {why}", "Leave out --frames, or choose another --vae.")
    channels, factor = kind.latent_form(vae.config)
    side = vae.trial_side if is_adapted else _small_side(factor)
    with _on_trial(vae.inner if is_adapted else vae) as (trial, device):
        if not is_adapted:
            trial.__dict__.update(use_tiling=False, use_slicing=False, **kind.tiling)
        for frames in (each for each in lengths if each > 1):
            expected = channels, 1 + (frames - 1) // stride, side // factor, side // factor
            shape = tuple(_latent_of(title, trial, _noise(frames, side, side).to(device)).mean.shape[1:])
            if shape != expected:
                raise UsageError(
                    f"{title}.encode turns {frames} frames of {side}x{side} into a latent of shape {shape}. Its "
                    f"strides are {factor} in space and {stride} in time, so a cache can store only {expected}.",
                    "Choose other --frames, or another --vae.",
                )


@contextmanager
def _on_trial(module: VaeModule) -> Iterator[tuple[VaeModule, torch.device]]:
    """Yield a copy of a module to try in float32, and its device."""
    device = next(chain(module.parameters(), module.buffers()), torch.empty(0)).device
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield private_copy(module, device, torch.float32, with_decoder=True), device


def _noise(*sizes: int) -> Tensor:
    return torch.rand(1, 3, *sizes, generator=torch.Generator().manual_seed(0)) * 2 - 1


def _small_side(factor: int) -> int:
    return factor * max(2, 32 // factor)


def _with_axes(batch: Tensor, count: int) -> Tensor:
    """Give stills a time axis, or take it away."""
    return batch if batch.ndim == count else batch.unsqueeze(2) if count == 5 else batch[:, :, 0]


def _sample_values(latent: Tensor) -> tuple[float, ...]:
    positions = torch.randint(latent.numel(), (_RESPONSE_VALUES,), generator=torch.Generator().manual_seed(0))
    return tuple(float(f"{value:.4g}") for value in latent.float().nan_to_num().cpu().flatten()[positions].tolist())


@cache  # once a process
def _warn_of_sampling(title: str) -> None:
    log.warning(
        f"{title}.encode gives another latent each time, so the cache holds one draw for each image. "
        "Return the distribution, or its mean and log-variance, to store the mean."
    )


def latent_in(output: object) -> Gaussian | None:
    """Find the latent in a tensor, a distribution, one of diffusers' outputs, a mapping or a tuple; or return None."""
    if isinstance(output, Tensor):
        return Gaussian(output)
    for name in _LATENT_NAMES:
        if (inner := _member(output, name)) is not None:
            return latent_in(inner)
    if isinstance(mean := _member(output, "mean"), Tensor):
        return Gaussian(mean, _logvar(output))
    if not (isinstance(output, tuple | list) and output):
        return None
    first, last = output[0], output[-1]
    is_pair = len(output) == 2 and isinstance(first, Tensor) and isinstance(last, Tensor) and first.shape == last.shape
    return Gaussian(first, last) if is_pair else latent_in(first)


def _logvar(distribution: object) -> Tensor | None:
    if isinstance(logvar := _member(distribution, "logvar"), Tensor):
        return logvar
    for name, power in _SPREAD_POWERS.items():
        if isinstance(spread := _member(distribution, name), Tensor):
            return power * spread.float().log()
    return None


def _member(output: object, name: str) -> object:
    """Return a mapping's item or an object's attribute, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
