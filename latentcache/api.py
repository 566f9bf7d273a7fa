"""The functions that join a cache to its VAE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from latentcache.cache import Cache
from latentcache.cache.stand_ins import revealed
from latentcache.errors import LatentCacheError, UsageError
from latentcache.models.families import get_family
from latentcache.models.vae.decoding import decode_clips, decode_latents
from latentcache.models.vae.loading import VaeIdentity, identify_vae, load_vae
from latentcache.options import MODULE, is_object, object_needed
from latentcache.storage import Location

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device
    from torch.nn import Module
else:
    Module = object  # so that the hints of `open` can be read without torch


def open(path: Location, snapshot: int | str | None = None, vae: Location | Module | None = None) -> Cache:
    """Open the newest snapshot of a cache, or the one with this number or tag.

    With `vae`, a module or a location, refuse a cache that was made with other weights.
    """
    cache = Cache(path, snapshot)
    if vae is not None:
        _require_vae(cache, vae)
    return cache


def decode(cache: Cache | Location, latents: Tensor, vae: Location | Module | None = None) -> list[Any]:
    """Return a PIL image for each of a batch of normalised latents, or for each clip a list of frames.

    Pass `vae` as a module to load it only once.
    """
    if not hasattr(latents, "detach"):
        raise UsageError(f"decode needs a tensor, not a {type(latents).__name__}. Give a pack's latents one at a time.")
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    snapshot = cache.snapshot
    axes = 5 if snapshot.frame_factor or (latents.ndim == 5 and get_family(snapshot.model).takes_clips) else 4
    batch = latents[None] if latents.ndim == axes - 1 else latents
    channels = snapshot.recipe["channels"] * snapshot.normalisation.fold**2
    if batch.ndim != axes or batch.shape[1] != channels:
        shape = f"(B, {channels}, F, h, w)" if axes == 5 else f"(B, {channels}, h, w)"
        raise UsageError(f"decode needs latents of shape {shape}, not {tuple(latents.shape)}.")
    module = cache_vae(cache, vae, device=batch.device)
    raw = snapshot.normalisation.invert(batch.detach().float())
    return decode_clips(module, raw) if axes == 5 else decode_latents(module, raw)


def cache_vae(cache: Cache, vae: Location | Module | None = None, device: str | Device = "cpu") -> Module:
    """Return the VAE that made a cache, checked. One that is loaded here is put on `device`."""
    location = revealed(cache, MODULE).snapshot.options.vae if vae is None else vae
    if location == MODULE:
        raise object_needed("vae")
    module = load_vae(get_family(cache.snapshot.model), location)
    _require_vae(cache, module)
    return module if is_object(location) else module.to(device)


def _require_vae(cache: Cache, vae: Location | Module) -> None:
    if not VaeIdentity.from_json(cache.snapshot.vae).matches(identify_vae(get_family(cache.snapshot.model), vae)):
        raise LatentCacheError(
            f"{cache.storage.root} was made with other VAE weights than these. "
            "Use the VAE that `latentcache info` names, or encode again with this one."
        )
