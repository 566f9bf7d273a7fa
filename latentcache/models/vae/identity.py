"""Tell which VAE a module is.

Two VAEs are the same one if their encoders' tensors and settings are, however they were loaded. VAEs of one shape can
also belong to different families, such as SD and SDXL, or SD3 and FLUX.1, whose latents mean different things.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from math import dist, hypot, isclose
from typing import TYPE_CHECKING, Any

import msgspec

from latentcache.hashing import digest, digest_json
from latentcache.models.families import FAMILIES, Family
from latentcache.models.identity import hash_tensors
from latentcache.models.single_file import SingleFile
from latentcache.models.vae.architectures import ADAPTED_KIND, KINDS, LatentForm, VaeModule, kind_of
from latentcache.normalisation import Normalisation

if TYPE_CHECKING:
    from torch import Tensor

_RESPONSE_TOLERANCE = 0.05  # room for another device, and for weights that were cast to 16 bits
_NORMALISED_BY_WEIGHTS = [kind.name for kind in KINDS if kind.normalises_by_weights]

# `fingerprint` of stabilityai/sd-vae-ft-mse and stabilityai/sdxl-vae, rounded. The cosine between the two is 0.09.
PUBLISHED = {
    "sd15": (
        -3, 5, 3, 7, -3, 5, 2, 8, 3, 4, 0, 5, 2, 3, 0, 5,
        -7, -4, 4, 6, -7, -7, 2, 4, 1, -4, -5, 0, 0, -5, -5, 1,
        3, -4, 5, 0, 3, -5, 4, 0, 5, -2, 3, 1, 6, -3, 2, 0,
        4, 3, 6, 4, -4, -5, -2, -3, 3, 1, 3, -1, -1, -4, -2, 2,
    ),
    "sdxl": (
        -10, -10, -1, 3, 2, 0, 9, 13, 1, -5, -6, 5, 4, -2, -1, -1,
        1, -11, 6, -2, 10, -6, 9, 0, 6, -4, 0, 1, 10, -3, 8, -2,
        -11, -1, 8, 11, -19, -11, -5, -2, -4, 1, -7, -3, -5, -6, -10, 3,
        5, -8, 5, -2, 5, -8, 3, -3, 0, -2, 3, -4, 0, -6, 0, -4,
    ),
}  # fmt: skip
_LEAST_COSINE = 0.7  # noise of 30% on every weight leaves more, and random weights give less
_FOLD_CONTRAST = 4  # random statistics give about 1, and those that Ideogram publishes 26
_STATED_FAMILIES = {"flux.1-ae": "flux1", "flux.1/vae": "flux1"}  # by a file's `modelspec.architecture`


@dataclass(frozen=True)
class VaeIdentity:
    """`weights` and `config` decide the raw latents. `rounded` is `weights` after a cast to float16 and bfloat16."""

    weights: str
    config: dict[str, Any] = field(hash=False)
    rounded: tuple[str, ...]
    normalisation: Normalisation
    has_posterior: bool
    form: LatentForm | None = None  # only under the custom family, which does not say
    response: tuple[float, ...] = ()  # of a user's own module to a fixed picture: its code is in no hash
    clip_response: tuple[float, ...] = ()  # likewise, to a fixed clip
    frame_factor: int | None = None  # its stride in time, unless its family says the same

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> VaeIdentity:
        return msgspec.convert(value, cls)

    def to_json(self) -> dict[str, Any]:
        values = asdict(self) | {"rounded": list(self.rounded), "normalisation": self.normalisation.to_json()}
        optional = {name: values.pop(name) for name in ("form", "response", "clip_response", "frame_factor")}
        return values | {
            name: list(value) if isinstance(value, tuple) else value for name, value in optional.items() if value
        }

    def matches(self, other: VaeIdentity) -> bool:
        """Return whether both are one checkpoint, either of them perhaps cast to 16 bits."""
        has_same_weights = self.weights in (other.weights, *other.rounded) or other.weights in self.rounded
        if not (has_same_weights and self._computes_like(other)):
            return False
        return self.config.get("kind") not in _NORMALISED_BY_WEIGHTS or _are_close(
            self.normalisation, other.normalisation
        )

    def in_cache_of(self, earlier: VaeIdentity) -> VaeIdentity:
        """Return the identity of a user's own module in a cache that `earlier` made. Other code makes another VAE."""
        if self.config.get("kind") != ADAPTED_KIND.name or self.weights != earlier.weights:
            return self
        if self._computes_like(earlier):
            clip_response = earlier.clip_response or self.clip_response
            return replace(self, config=earlier.config, response=earlier.response, clip_response=clip_response)
        return replace(self, config=self.config | {"response": digest_json(self.response + self.clip_response).hex()})

    def _computes_like(self, other: VaeIdentity) -> bool:
        if not self.config.get("kind") == other.config.get("kind") == ADAPTED_KIND.name:
            return self.config == other.config
        both_take_clips = self.frame_factor and other.frame_factor  # an earlier release tried only stills
        if both_take_clips and not (
            self.frame_factor == other.frame_factor and _responds_alike(self.clip_response, other.clip_response)
        ):
            return False
        return self.form == other.form and _responds_alike(self.response, other.response)


def _responds_alike(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
    return len(ours) == len(theirs) and dist(ours, theirs) <= _RESPONSE_TOLERANCE * hypot(*ours)


BUILTIN_IDENTITY = VaeIdentity(digest(b"builtin 1").hex(), {"kind": "builtin"}, (), Normalisation(), True)


def identify_module(module: VaeModule) -> VaeIdentity:
    import torch

    kind, tensors = kind_of(module), _encoder_tensors(module)
    weights = hash_tensors(tensors, torch.float32)
    rounded = hash_tensors(tensors, torch.float16), hash_tensors(tensors, torch.bfloat16)
    config = {"kind": kind.name} | {name: module.config.get(name) for name in kind.settings}
    identity = VaeIdentity(weights, config, rounded, kind.normalisation(module), kind.has_posterior)
    if kind is ADAPTED_KIND:
        if module.needs_time_axis:  # pooling has no weights. A module that takes pictures too keeps its released id
            identity = replace(identity, config=config | {"frame_factor": module.config["frame_factor"]})
        responses = {"response": module.response, "clip_response": module.clip_response}
        return replace(identity, has_posterior=module.has_posterior, **responses)
    return identity


def _encoder_tensors(module: VaeModule) -> dict[str, Tensor]:
    """Return the tensors that decide a latent, under the names that they have without torch.compile."""
    kind = kind_of(module)
    if kind is ADAPTED_KIND:  # there is no telling which of them its `encode` uses
        everything = chain(module.inner.named_parameters(), module.inner.named_buffers())
        return {name.replace("_orig_mod.", ""): tensor for name, tensor in everything}
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in module.state_dict().items()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.startswith(("encoder.", "quant_conv.")) and (kind.has_joint_qkv or ".to_qkv." not in name)
    }


def _are_close(a: Normalisation, b: Normalisation) -> bool:
    pairs = zip(a.shift + a.scale, b.shift + b.scale, strict=False)
    return all(isclose(x, y, rel_tol=2**-7, abs_tol=1e-6) for x, y in pairs)


def why_foreign(family: Family, module: VaeModule, file: SingleFile | None) -> str | None:
    """Say what shows that a VAE of this family's shape is another family's. `file` is its single file, if any."""
    if _folds_otherwise(family, module):
        return f"its statistics are folded in another order. Those of {family.name} are in {family.default_vae}"
    ours = _scale_of(family.name)
    if owner := _family_by_fingerprint(
        family, module
    ):  # which outweighs a checkpoint, since any VAE can be baked into one
        if _scale_of(owner) != ours:
            return f"it makes the latents of {owner}"
    elif file:
        owner = file.family or _STATED_FAMILIES.get(file.metadata.get("modelspec.architecture", "").lower())
        if owner and _scale_of(owner) != ours:
            return f"it is a file of {owner}"
    scale = module.config.get("scaling_factor")
    owners = [name for name in FAMILIES if scale and _scale_of(name) == scale]
    if owners and scale != ours:
        return f"its scaling_factor is {scale}, as for {', '.join(owners)}, and not {ours}"
    return None


def _folds_otherwise(family: Family, module: VaeModule) -> bool:
    """Tell FLUX.2's VAE from Ideogram's. A channel has nearly one mean at all four places of a folded block."""
    if family.vae.kind.fold == 1:
        return False
    means = module.bn.running_mean.float()
    first, last = means.view(family.channels, -1).std(1).mean(), means.view(-1, family.channels).std(0).mean()
    ours, other = (last, first) if family.vae.folds_channels_last else (first, last)
    return bool(ours > _FOLD_CONTRAST * other)


def _family_by_fingerprint(family: Family, module: VaeModule) -> str | None:
    """Return the family whose published encoder gives such latents, at any scale."""
    import torch

    known = {name: values for name, values in PUBLISHED.items() if FAMILIES[name].channels == family.channels}
    if not known:
        return None
    found = fingerprint(module)
    cosines = {name: float(torch.cosine_similarity(found, found.new_tensor(known[name]), 0)) for name in known}
    return next((name for name, cosine in cosines.items() if cosine > _LEAST_COSINE), None)


def fingerprint(module: VaeModule) -> Tensor:
    """Return the latent of a chart of sixteen colours, averaged over each. Fine-tuning barely turns this vector."""
    import torch

    from latentcache.models.vae.modules import latent_in, private_copy

    corners = torch.tensor([[(n >> bit & 1) * 2 - 1 for n in range(8)] for bit in range(3)])
    colours = torch.cat([corners * 0.8, corners.flip(1).roll(3, 1) * 0.4], dim=1).view(1, 3, 4, 4)
    chart = colours.repeat_interleave(16, 2).repeat_interleave(16, 3).to("cpu", torch.float32)
    with torch.no_grad():
        copy: VaeModule = private_copy(module, chart.device, chart.dtype)
        latent = latent_in(copy.encode(chart))
    assert latent is not None
    return torch.nn.functional.adaptive_avg_pool2d(latent.mean.float(), 4).flatten()


def _scale_of(name: str) -> object:
    return FAMILIES[name].vae.config.get("scaling_factor")
