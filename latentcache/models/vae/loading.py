"""Load a family's VAE, and nothing else, from a repository, a folder, a single file or a module.

The steps are to find the files, read their tensors under diffusers' names, build the module, and check that it fits.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import signature
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache.errors import LatentCacheError, UsageError, cause_of
from latentcache.models.families import CUSTOM, Family
from latentcache.models.files import Folder, locate, read_json
from latentcache.models.identity import fingerprint_files
from latentcache.models.single_file import SingleFile, is_single_file, refuse_pickle, safetensors_instead
from latentcache.models.vae.architectures import (
    ADAPTED_KIND,
    BUILTIN,
    KINDS,
    UNKNOWN_KIND,
    Architecture,
    VaeModule,
    frame_factor_of,
    kind_named,
    kind_of,
)
from latentcache.models.vae.identity import BUILTIN_IDENTITY, VaeIdentity, identify_module, why_foreign
from latentcache.models.weights import read_tensors

if TYPE_CHECKING:
    import torch

    Vae = str | os.PathLike[str] | torch.nn.Module | None
    Tensors = dict[str, torch.Tensor]

_GIVEN_MODULE = "The module given as vae"
_PREFIXES = ("first_stage_model.", "vae.")  # of the VAE within a whole checkpoint
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")
_LTX_STATISTICS = "per_channel_statistics."
_NAMES = (*_PARTS, _LTX_STATISTICS, *(start for kind in KINDS for start in kind.other_tensors))
_EDM_STATISTICS = ("edm_mean", "edm_std")
_EDM_DEVIATION = 0.5  # to which such a model's latents are scaled

_OLD_ATTENTION = (
    (r"(attentions\.\d+)\.(q)uery\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.(k)ey\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.(v)alue\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.proj_attn\.", r"\1.to_out.0."),
)
# diffusers converts the rest of Wan 2.2's original names as it does Wan 2.1's.
_WAN22_BLOCKS = (
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.", r".\1_blocks.\2.\1sampler.\3."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.(\d+)\.", r".\1_blocks.\2.resnets.\3."),
    (r"(resnets\.\d+)\.residual\.0\.", r"\1.norm1."),
    (r"(resnets\.\d+)\.residual\.2\.", r"\1.conv1."),
    (r"(resnets\.\d+)\.residual\.3\.", r"\1.norm2."),
    (r"(resnets\.\d+)\.residual\.6\.", r"\1.conv2."),
    (r"(resnets\.\d+)\.shortcut\.", r"\1.conv_shortcut."),
)


def load_vae(family: Family, vae: Vae) -> torch.nn.Module:
    """Return the VAE, checked against the family: from files in float32 on the CPU, and a module as it is.

    A custom module that is not exactly one of the known diffusers classes comes back in an adapter.
    """
    if _is_builtin(family, vae):
        from latentcache.models.vae.builtin import BuiltinVae

        return BuiltinVae() if vae is None else vae  # type: ignore[return-value]
    if vae is None or isinstance(vae, str | os.PathLike):
        return _load(family, _find_files(family, vae))
    module: VaeModule = getattr(vae, "_orig_mod", vae)  # torch.compile wraps it
    if family.is_custom and not _is_known(module):
        from latentcache.models.vae.modules import AdaptedVae

        module = AdaptedVae(module)
    _check_fit(family, _GIVEN_MODULE, module)
    _check_normalisation(family, _GIVEN_MODULE, module)
    return module


def identify_vae(family: Family, vae: Vae, strict: bool = False) -> VaeIdentity:
    """Return the identity of a VAE, which must have the family's shape.

    `strict` is for encoding, and also refuses another family's VAE of that shape. A cache made with one still decodes.
    """
    if _is_builtin(family, vae):
        return BUILTIN_IDENTITY
    module: VaeModule = load_vae(family, vae)
    identity = replace(identify_module(module), normalisation=family.vae.normalisation(module))
    if frame_factor_of(module) != family.vae.kind.frame_factor:
        identity = replace(identity, frame_factor=frame_factor_of(module))
    if family.is_custom:
        return replace(identity, form=kind_of(module).latent_form(module.config))
    if strict and vae is not None:
        files = _find_files(family, vae) if isinstance(vae, str | os.PathLike) else None
        if why := why_foreign(family, module, files.single if files else None):
            raise _misfit(family, files.location if files else _GIVEN_MODULE, why)
    return identity


def check_clips(vae: Vae, lengths: Iterable[int]) -> None:
    """Refuse a custom VAE that does not make of clips of these lengths what a cache can store."""
    from latentcache.models.vae.modules import try_lengths

    try_lengths(load_vae(CUSTOM, vae), lengths)


def vae_fingerprint(family: Family, vae: Vae) -> str | None:
    """Return a value that changes whenever the VAE's files do, or None for a module or files only just changed."""
    if vae is not None and not isinstance(vae, str | os.PathLike):
        return None
    if _is_builtin(family, vae):
        return BUILTIN_IDENTITY.weights
    files = _find_files(family, vae)
    return fingerprint_files(family.name, [*files.weights, *filter(None, [files.config])])


def form_declared_by(vae: str | os.PathLike[str] | None) -> tuple[int, ...]:
    """Return `Options.latent_form` from a config.json alone: no weights are fetched, and torch is not imported."""
    root, _, path = _find_config(CUSTOM, vae)
    if path is None:
        raise _needs_config(root.location)
    config = read_json(path)
    kind = kind_named(_class_name(CUSTOM, root.location, config))
    try:
        (channels, factor), frame_factor = kind.latent_form(config), kind.own_frame_factor(config)
    except (LookupError, TypeError) as error:
        raise LatentCacheError(f"{path} does not give the latent's shape ({cause_of(error)}). Check --vae.") from error
    return channels, factor, factor * kind.fold, *filter(None, [frame_factor])


def holds_vae(root: Folder) -> bool:
    """Return whether a checkpoint or a pipeline has a VAE."""
    if not is_single_file(root):
        return bool(root.find("vae/config.json"))
    # A text encoder's names begin with "encoder." too, but its file has no decoder.
    return bool(SingleFile(root).under(tuple(f"{prefix}decoder." for prefix in (*_PREFIXES, ""))))


def _is_builtin(family: Family, vae: Vae) -> bool:
    if family.vae is BUILTIN and vae is not None and type(vae).__name__ != BUILTIN.class_name:
        raise UsageError("The builtin model has a VAE of its own. Leave out --vae, or name its family with --model.")
    return family.vae is BUILTIN


def _is_known(module: VaeModule) -> bool:
    """Return whether a module needs no adapter. A subclass may encode otherwise, and other libraries reuse names."""
    kind = kind_of(module)
    return kind is ADAPTED_KIND or (kind is not UNKNOWN_KIND and type(module).__module__.startswith("diffusers."))


@dataclass(frozen=True)
class _Files:
    location: str
    weights: list[Path]
    config: Path | None  # a single file has none, unless it is a checkpoint in its pipeline's folder
    single: SingleFile | None = None


def _find_files(family: Family, vae: str | os.PathLike[str] | None) -> _Files:
    root, folder, config = _find_config(family, vae)
    if config is None and family.is_custom:
        raise _needs_config(root.location)
    if config:
        return _Files(root.location, root.weights(folder, "diffusion_pytorch_model"), config)
    file = SingleFile(root)
    return _Files(root.location, [file.path], file.pipeline.find("vae/config.json") if file.pipeline else None, file)


def _find_config(family: Family, vae: str | os.PathLike[str] | None) -> tuple[Folder, str, Path | None]:
    """Return the location, the VAE's folder in it, and its config.json unless it is a single file."""
    if vae is None and family.is_custom:
        raise UsageError("--model custom needs --vae: a VAE's folder or repository, or in Python a module.")
    root = locate(str(family.default_vae) if vae is None else vae, "--vae")
    refuse_pickle(root, family.name)
    if is_single_file(root):
        return root, "", None
    for folder in ("vae/", ""):
        if config := root.find(f"{folder}config.json"):
            return root, folder, config
    raise root.lacks("config.json or vae/config.json (for a single file, name the file itself)")


def _needs_config(location: str) -> LatentCacheError:
    return UsageError(
        f"{location} is a single file, which does not say how its VAE is built. "
        "For --model custom, give --vae a folder or a repository with a config.json."
    )


def _load(family: Family, files: _Files) -> torch.nn.Module:
    import torch

    declared = _declared_architecture(family, files.location, files.config) if files.config else None
    try:
        tensors = _read_vae_tensors(files.weights)
        stated = _stated_normalisation(files.single) if files.single else {}
        architecture = declared or _implied_architecture(family, tensors)
        with torch.device("meta"):
            module = architecture.but(**stated).build()
    except (TypeError, ValueError, LookupError) as error:
        raise LatentCacheError(
            f"{files.location} does not describe a VAE that diffusers can build ({cause_of(error)}). Check --vae."
        ) from error
    _check_fit(family, files.location, module)
    expected = module.state_dict()
    tensors |= {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")}
    if difference := _first_difference(expected, tensors):
        if files.config:
            raise LatentCacheError(f"{files.location} does not match its config.json: {difference}. Download it again.")
        raise _misfit(family, files.location, difference)
    module.load_state_dict(tensors, assign=True)
    _check_normalisation(family, files.location, module)
    return module.eval().requires_grad_(False)


def _declared_architecture(family: Family, location: str, path: Path) -> Architecture:
    """Return the architecture in a config.json. Only the classes known here are built, so it can run no code."""
    import diffusers

    config = read_json(path)
    name = _class_name(family, location, config)
    accepted = signature(getattr(diffusers, name).__init__).parameters
    return Architecture(name, family.channels, family.factor, {key: config[key] for key in config if key in accepted})


def _class_name(family: Family, location: str, config: dict[str, object]) -> str:
    name = str(config.get("_class_name", family.vae.class_name))
    if kind_named(name) is not UNKNOWN_KIND:
        return name
    if name == "WanModel":
        remedy = safetensors_instead(Folder(location, "--vae"), family.name)
        raise LatentCacheError(f"{location} is Wan's own release, whose VAE is a pickle and can run code. {remedy}")
    if not family.is_custom:
        raise _misfit(family, location, f"its class is {name}, not {family.vae.class_name}")
    known = ", ".join(known for kind in KINDS for known in kind.classes)
    raise LatentCacheError(
        f"{location} is of the class {name}, and --vae loads only {known}. Load it in Python, and pass it as vae=."
    )


def _implied_architecture(family: Family, tensors: Tensors) -> Architecture:
    """Return the architecture of a single file: the family's, unless its tensors are those of a stand-in."""
    for kind in KINDS:
        if kind.stands_in_for is family.vae.kind and kind.marker in tensors:
            return Architecture(kind.classes[0], family.channels, family.factor).but(latent_channels=family.channels)
    return family.vae


def _read_vae_tensors(paths: list[Path]) -> Tensors:
    """Read the VAE's tensors in float32, and not the denoiser and text encoders of a whole checkpoint."""
    import torch

    files = [SingleFile.at(path, "--vae") for path in paths]
    prefix = next((prefix for prefix in _PREFIXES if files[0].under(prefix)), "")
    tensors = read_tensors(files, prefix, _NAMES)
    # A copy, since a mapped tensor would change if the file were overwritten during the run.
    return _with_diffusers_names({name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()})


def _with_diffusers_names(tensors: Tensors) -> Tensors:
    if "encoder.down.0.block.0.conv1.weight" in tensors:
        from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

        tensors = _renamed(tensors, ((r"^(?:en|de)coder\.((?:post_)?quant_conv)", r"\1"),))  # FLUX.2 nests them
        blocks = {"down_block_types": range(4), "up_block_types": range(4)}
        statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
        return convert_ldm_vae_checkpoint(tensors, blocks) | statistics
    if "encoder.head.0.gamma" in tensors:
        from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

        return convert_wan_vae_to_diffusers(_renamed(tensors, _WAN22_BLOCKS))
    if any(name.startswith("encoder.project_in.") for name in tensors):
        from diffusers.loaders.single_file_utils import convert_autoencoder_dc_checkpoint_to_diffusers

        return convert_autoencoder_dc_checkpoint_to_diffusers(tensors)
    if any(name.startswith(_LTX_STATISTICS) for name in tensors):
        from diffusers.loaders.single_file_utils import convert_ltx_vae_checkpoint_to_diffusers

        return convert_ltx_vae_checkpoint_to_diffusers({f"vae.{name}": tensor for name, tensor in tensors.items()})
    return _renamed(tensors, _OLD_ATTENTION)


def _renamed(tensors: Tensors, rules: tuple[tuple[str, str], ...]) -> Tensors:
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _stated_normalisation(file: SingleFile) -> dict[str, object]:
    """Return the settings for Playground v2.5, whose checkpoint holds its latents' statistics."""
    if not all(name in file.tensors for name in _EDM_STATISTICS):
        return {}
    from safetensors import safe_open

    with safe_open(file.path, "pt") as opened:
        mean, std = (opened.get_tensor(name).flatten().tolist() for name in _EDM_STATISTICS)
    return {"latents_mean": mean, "latents_std": std, "scaling_factor": _EDM_DEVIATION}


def _first_difference(expected: Tensors, found: Tensors) -> str | None:
    """Say how the tensors that were read differ from a module's, if they do."""
    if not any(name.startswith("encoder.") for name in found):
        return "it holds no VAE"
    for name, tensor in expected.items():
        if name not in found:
            return f"it has no tensor {name}"
        if found[name].shape != tensor.shape:
            return f"its {name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"it has an extra tensor {name}" for name in found if name not in expected), None)


def _check_fit(family: Family, what: str, module: VaeModule) -> None:
    """Refuse a module of another class or latent shape than the family's. `what` names it in the message."""
    kind = kind_of(module)
    if family.is_custom:
        patch = (module.config.get("patch_size") or 1) if kind.folds_pixels else 1  # Wan 2.2 folds its pixels first
        colours = module.config.get("in_channels", 3) / patch**2
        if colours != 3:
            raise LatentCacheError(f"{what} takes {colours:g} channels, and images have 3. Choose a VAE for RGB.")
        return
    if family.vae.kind not in (kind, kind.stands_in_for):
        raise _misfit(family, what, f"its class is {type(module).__name__}, not {family.vae.class_name}")
    channels, factor = kind.latent_form(module.config)
    if (channels, factor) != (family.channels, family.factor):
        raise _misfit(
            family, what, f"it makes {channels} channels at 1/{factor} size, not {family.channels} at 1/{family.factor}"
        )


def _check_normalisation(family: Family, what: str, module: VaeModule) -> None:
    """Refuse a custom VAE whose constants do not fit its channels, as when it has kept its class's defaults."""
    if not family.is_custom:
        return
    kind = kind_of(module)
    channels = kind.latent_form(module.config).channels * kind.fold**2
    with suppress(TypeError, ValueError, ArithmeticError, RuntimeError):
        normalisation = kind.normalisation(module)
        shift, scale = normalisation.shift, normalisation.scale
        if {len(shift), len(scale)} <= {1, channels} and all(map(isfinite, shift + scale)) and all(scale):
            return
    raise LatentCacheError(
        f"{what} cannot normalise its {channels} channels. Its config's scaling_factor and shift_factor must be "
        "numbers, and its latents_mean and latents_std must have one for each channel, with no deviation of 0."
    )


def _misfit(family: Family, what: str, why: str) -> LatentCacheError:
    return LatentCacheError(
        f"{what} does not fit {family.name}: {why}. "
        "Choose another --vae, or the --model it is for; --model custom takes any."
    )
