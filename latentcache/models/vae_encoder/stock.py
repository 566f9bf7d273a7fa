"""The VAE's own code, run on a private copy so that the caller's module stays as it is."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from latentcache.errors import UsageError
from latentcache.models.vae.architectures import kind_of


class Stock:
    """Calls `encode`, untiled and in evaluation mode."""

    def __init__(
        self, vae: nn.Module, device: torch.device, dtype: torch.dtype, logvar: bool, channels_last: bool = False
    ) -> None:
        self.vae = private_copy(vae, device, dtype)
        vars(self.vae).update(use_tiling=False, use_slicing=False)
        self.dtype, self.logvar = dtype, logvar
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        for layer in self.vae.modules():
            if channels_last and type(layer) is nn.Conv2d:
                layer.weight = nn.Parameter(layer.weight.contiguous(memory_format=self.layout), False)

    def __call__(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        pixels = (pixels.float() / 127.5 - 1).to(self.dtype)
        video = kind_of(self.vae).has_frames
        output = self.vae.encode(pixels.unsqueeze(2) if video else pixels)  # type: ignore[operator]
        if posterior := getattr(output, "latent_dist", None):
            latents = torch.cat([posterior.mean, posterior.logvar], dim=1) if self.logvar else posterior.mean
        elif self.logvar:
            raise UsageError(f"{type(self.vae).__name__} has no posterior, so no log-variance. Leave out --logvar.")
        else:
            latents = output.latent if hasattr(output, "latent") else output.latents
        return latents.squeeze(2) if video else latents


def private_copy(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """The module without its decoder, in evaluation mode. Tensors that need no conversion are shared, not copied."""

    def convert(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    module = getattr(module, "_orig_mod", module)  # under torch.compile
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module), training=False, _compiled_call_impl=None)
    if state.pop("_hf_hook", None):  # Accelerate's offloading, whose `forward` is bound to the original
        state.pop("forward", None)
    state.update({name: hooks.copy() for name, hooks in state.items() if name.startswith("_forward_hooks")})
    state["_parameters"] = {name: convert(tensor) for name, tensor in module._parameters.items()}
    state["_buffers"] = {name: convert(tensor) for name, tensor in module._buffers.items()}
    state["_modules"] = {
        name: None if child is None else private_copy(nn.Identity() if name == "decoder" else child, device, dtype)
        for name, child in module._modules.items()
    }
    return copy
