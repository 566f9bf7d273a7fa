"""What makes two VAEs the same one: their encoders' tensors and settings, however they were loaded."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from math import dist, hypot, isclose
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from latentcache.errors import LatentCacheError
from latentcache.hashing import digest_json
from latentcache.models.vae.architectures import ADAPTED_KIND, KINDS, kind_of
from latentcache.models.vae.kinds import LatentForm, VaeModule, stated_in_config
from latentcache.normalisation import Normalisation

if TYPE_CHECKING:
    import torch

_RESPONSE_TOLERANCE = 0.05  # room for another device, and for weights that were cast to 16 bits
_WEIGHTS_NORMALISE = [kind.name for kind in KINDS if kind.normalisation is not stated_in_config]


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

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> VaeIdentity:
        return cls(
            str(value["weights"]),
            dict(value["config"]),
            tuple(map(str, value["rounded"])),
            Normalisation.from_json(value["normalisation"]),
            bool(value["has_posterior"]),
            LatentForm(*value["form"]) if "form" in value else None,
            tuple(map(float, value.get("response", ()))),
        )

    def to_json(self) -> dict[str, Any]:
        values = vars(self) | {"rounded": list(self.rounded), "normalisation": self.normalisation.to_json()}
        optional = {name: values.pop(name) for name in ("form", "response")}
        return values | {name: list(value) for name, value in optional.items() if value}

    def matches(self, other: VaeIdentity) -> bool:
        """Whether both are one checkpoint, either of them perhaps cast to 16 bits."""
        return (
            self._computes_like(other)
            and (self.weights in (other.weights, *other.rounded) or other.weights in self.rounded)
            and (self.config.get("kind") not in _WEIGHTS_NORMALISE or _close(self.normalisation, other.normalisation))
        )

    def following(self, earlier: VaeIdentity) -> VaeIdentity:
        """The identity of a user's own module in a cache that `earlier` made. Other code makes it another VAE."""
        if self.config.get("kind") != ADAPTED_KIND.name or self.weights != earlier.weights:
            return self
        if self._computes_like(earlier):
            return replace(self, config=earlier.config, response=earlier.response)
        return replace(self, config=self.config | {"response": digest_json(self.response).hex()})

    def _computes_like(self, other: VaeIdentity) -> bool:
        if not self.config.get("kind") == other.config.get("kind") == ADAPTED_KIND.name:
            return self.config == other.config
        ours, theirs = self.response, other.response
        is_comparable = self.form == other.form and len(ours) == len(theirs)
        return is_comparable and dist(ours, theirs) <= _RESPONSE_TOLERANCE * hypot(*ours)


BUILTIN_IDENTITY = VaeIdentity(xxh3_128(b"builtin 1").hexdigest(), {"kind": "builtin"}, (), Normalisation(), True)


def identify_module(module: VaeModule) -> VaeIdentity:
    import torch

    kind = kind_of(module)
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in _deciding_tensors(module)}
    tensors = [(name, state[name]) for name in sorted(state)]
    weights, *rounded = (hash_tensors(tensors, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    config = {"kind": kind.name} | {name: module.config.get(name) for name in kind.settings}
    identity = VaeIdentity(weights, config, tuple(rounded), kind.normalisation(module), kind.has_posterior)
    if kind is ADAPTED_KIND:
        return replace(identity, has_posterior=module.has_posterior, response=module.response)
    return identity


def _deciding_tensors(module: VaeModule) -> Iterable[tuple[str, torch.Tensor]]:
    kind = kind_of(module)
    if kind is ADAPTED_KIND:  # there is no telling which of them its `encode` uses
        return chain(module.inner.named_parameters(), module.inner.named_buffers())
    return (
        (name, tensor)
        for name, tensor in module.state_dict().items()
        if name.replace("_orig_mod.", "").startswith(("encoder.", "quant_conv."))
        and (kind.has_joint_qkv or ".to_qkv." not in name)
    )


def hash_tensors(tensors: Iterable[tuple[str, torch.Tensor]], rounding: torch.dtype) -> str:
    """Hash names, shapes and values, whatever the tensors' dtype, device and memory layout."""
    return hash_under_names((([name], tensor) for name, tensor in tensors), rounding)[0]


def hash_under_names(tensors: Iterable[tuple[list[str], torch.Tensor]], rounding: torch.dtype) -> list[str]:
    """One such hash for each way of naming the tensors, in one pass over them."""
    hashers: defaultdict[int, xxh3_128] = defaultdict(xxh3_128, {0: xxh3_128()})
    for names, tensor in tensors:
        if tensor.is_meta:
            raise LatentCacheError(f"The model's {names[0]} is not in memory. Load the model without offloading.")
        values = tensor.detach().cpu().to(rounding).float().contiguous().numpy().data
        for way, name in enumerate(names):
            hashers[way].update(json.dumps([name, list(tensor.shape)]).encode())
            hashers[way].update(values)
    return [hasher.hexdigest() for hasher in hashers.values()]


def _close(a: Normalisation, b: Normalisation) -> bool:
    pairs = zip(a.shift + a.scale, b.shift + b.scale, strict=False)
    return all(isclose(x, y, rel_tol=2**-7, abs_tol=1e-6) for x, y in pairs)
