"""Load a family's VAE, and nothing else, from a repository, a folder, a single file or a module."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from functools import cache
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache.errors import LatentCacheError, UsageError, cause_of
from latentcache.models.families import FAMILIES, Family
from latentcache.models.files import locate, read_json, stamp
from latentcache.models.vae.architectures import BUILTIN, KINDS, UNKNOWN_KIND, Architecture, kind_named, kind_of
from latentcache.models.vae.checkpoints import read_vae_tensors
from latentcache.models.vae.identity import BUILTIN_IDENTITY, VaeIdentity, identify_module
from latentcache.models.vae.kinds import VaeModule

if TYPE_CHECKING:
    import torch
    from PIL import Image

    Vae = str | os.PathLike[str] | torch.nn.Module | None

log = logging.getLogger(__name__)

_PICKLES = (".bin", ".ckpt", ".pt", ".pth")


def vae_stamp(family: Family, vae: Vae) -> str | None:
    """A value that changes whenever the VAE's files do. None for a module, or for files that have only just changed."""
    if vae is not None and not isinstance(vae, str | os.PathLike):
        return None
    if _is_builtin(family, vae):
        return BUILTIN_IDENTITY.weights
    files = _find(family, vae)
    return stamp(family.name, [*files.weights, *filter(None, [files.config])])


def identify_vae(family: Family, vae: Vae) -> VaeIdentity:
    """The identity of a VAE, which must fit the family."""
    if _is_builtin(family, vae):
        return BUILTIN_IDENTITY
    identity = identify_module(load_vae(family, vae))
    _warn_of_foreign_scale(family, identity.normalisation.scale[0])
    return identity


def load_vae(family: Family, vae: Vae) -> torch.nn.Module:
    """The VAE, checked against the family: from files in float32 on the CPU, and a module as it is."""
    if _is_builtin(family, vae):
        from latentcache.models.vae.builtin import BuiltinVae

        return BuiltinVae() if vae is None else vae  # type: ignore[return-value]
    if vae is None or isinstance(vae, str | os.PathLike):
        return _load(family, _find(family, vae))
    module: VaeModule = getattr(vae, "_orig_mod", vae)  # torch.compile wraps it
    _check_fit(family, "The module given as vae", module)
    return module


def decode_latents(module: VaeModule, raw: torch.Tensor) -> list[Image.Image]:
    """The pictures for a batch of raw latents, decoded one at a time on the module's device."""
    import torch
    from PIL import Image

    like = next(chain(module.parameters(), module.buffers()), torch.empty(0))
    raw = raw.unsqueeze(2) if kind_of(module).has_frames else raw
    pictures = []
    with torch.no_grad():
        for latent in raw.split(1):
            pixels = module.decode(latent.to(like)).sample
            pixels = pixels.reshape(3, *pixels.shape[-2:]).float()
            if not pixels.isfinite().all():
                raise LatentCacheError(f"The VAE overflowed while decoding in {like.dtype}. Load it in float32.")
            levels = ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
            pictures.append(Image.fromarray(levels.permute(1, 2, 0).cpu().numpy()))
    return pictures


@dataclass(frozen=True)
class _Files:
    location: str
    weights: list[Path]
    config: Path | None  # a single file has none


def _is_builtin(family: Family, vae: Vae) -> bool:
    if family.vae is BUILTIN and vae is not None and type(vae).__name__ != BUILTIN.class_name:
        raise UsageError("The builtin model has a VAE of its own. Leave out --vae, or name its family with --model.")
    return family.vae is BUILTIN


def _find(family: Family, vae: str | os.PathLike[str] | None) -> _Files:
    place = locate(str(family.default_vae) if vae is None else vae, "--vae")
    if place.location.endswith(_PICKLES):
        raise LatentCacheError(f"{place.location} is a pickle, which can run code. Give --vae a .safetensors file.")
    if place.location.endswith(".safetensors") or os.path.isfile(place.location):
        return _Files(place.location, [place.need("")], None)
    for folder in ("vae/", ""):
        if config := place.find(f"{folder}config.json"):
            return _Files(place.location, place.weights(folder, "diffusion_pytorch_model"), config)
    raise place.lacks("config.json or vae/config.json (for a single file, name the file itself)")


def _load(family: Family, files: _Files) -> torch.nn.Module:
    import torch

    declared = _declared(family, files.location, files.config) if files.config else None
    try:
        tensors = read_vae_tensors(files.weights)
        with torch.device("meta"):
            module = (declared or _implied(family, tensors)).build()
    except (TypeError, ValueError, LookupError) as error:
        raise LatentCacheError(
            f"{files.location} does not describe a VAE that diffusers can build ({cause_of(error)}). Check --vae."
        ) from error
    _check_fit(family, files.location, module)
    expected = module.state_dict()
    tensors |= {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")}
    if difference := _difference(expected, tensors):
        if files.config:
            raise LatentCacheError(f"{files.location} does not match its config.json: {difference}. Download it again.")
        raise _misfit(family, files.location, difference)
    module.load_state_dict(tensors, assign=True)
    return module.eval().requires_grad_(False)


def _declared(family: Family, location: str, path: Path) -> Architecture:
    """The architecture in a config.json. Only the classes known here are built, so the file can run no code."""
    import diffusers

    config = read_json(path)
    name = str(config.get("_class_name", family.vae.class_name))
    if kind_named(name) is UNKNOWN_KIND:
        raise _misfit(family, location, f"its class is {name}, not {family.vae.class_name}")
    accepted = signature(getattr(diffusers, name).__init__).parameters
    return Architecture(name, family.channels, family.factor, {key: config[key] for key in config if key in accepted})


def _implied(family: Family, tensors: dict[str, torch.Tensor]) -> Architecture:
    """The architecture of a single file: the family's, unless its tensors are those of a stand-in."""
    for kind in KINDS:
        if kind.stands_in_for is family.vae.kind and kind.telltale in tensors:
            return Architecture(kind.classes[0], family.channels, family.factor).but(latent_channels=family.channels)
    return family.vae


def _difference(expected: dict[str, torch.Tensor], found: dict[str, torch.Tensor]) -> str | None:
    if not any(name.startswith("encoder.") for name in found):
        return "it holds no VAE"
    for name, tensor in expected.items():
        if name not in found:
            return f"it has no tensor {name}"
        if found[name].shape != tensor.shape:
            return f"its {name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"it has an extra tensor {name}" for name in found if name not in expected), None)


def _check_fit(family: Family, what: str, module: VaeModule) -> None:
    kind = kind_of(module)
    if family.vae.kind not in (kind, kind.stands_in_for):
        raise _misfit(family, what, f"its class is {type(module).__name__}, not {family.vae.class_name}")
    channels, factor = kind.latent_form(module.config)
    if (channels, factor) != (family.channels, family.factor):
        raise _misfit(
            family, what, f"it makes {channels} channels at 1/{factor} size, not {family.channels} at 1/{family.factor}"
        )


def _misfit(family: Family, what: str, why: str) -> LatentCacheError:
    return LatentCacheError(
        f"{what} does not fit {family.name}: {why}. Choose another --vae, or the --model it is for."
    )


@cache  # once a process
def _warn_of_foreign_scale(family: Family, scale: float) -> None:
    """SD's and SDXL's VAEs have one shape, as do SD3's and FLUX.1's. Only this constant hints at a mix-up."""
    owners = [other.name for other in FAMILIES.values() if other.vae.config.get("scaling_factor") == scale]
    if owners and family.name not in owners:
        log.warning(
            f"This VAE's scaling factor, {scale}, is that of {', '.join(owners)} and not of {family.name}. "
            "A pretrained denoiser will not understand its latents: check --vae and --model."
        )
