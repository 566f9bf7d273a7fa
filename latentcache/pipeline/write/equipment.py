"""What a worker loads for the latents: the VAE's encoder, and perhaps a resizer on the same device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentcache.errors import LatentCacheError
from latentcache.executors.job import Job
from latentcache.images import resizing
from latentcache.models.devices import is_out_of_memory
from latentcache.models.vae.loading import identify_vae, load_vae
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.recipe import differences, latent_recipe

if TYPE_CHECKING:
    import torch

    from latentcache.images.device_resizing import DeviceResizer
    from latentcache.models.vae_encoder import Encoder

_FEW_CORES = 4
_PIXELS_WORTH_A_DEVICE = 1 << 19  # launching its kernels takes as long as resizing a smaller picture here


def load_encoder(job: Job, device: torch.device) -> Encoder:
    from latentcache.models.vae_encoder import Encoder

    options = job.options
    if job.vae == MODULE:
        raise object_needed("vae")
    module = load_vae(options.family, job.vae)
    # Files may have changed since the plan, or differ between machines. A module cannot.
    recipe = job.recipe if is_object(job.vae) else latent_recipe(options, identify_vae(options.family, module))
    if changed := differences(job.recipe, recipe):
        raise LatentCacheError(
            f"A worker's VAE is not the one that was planned for ({changed}). "
            "Give every machine the same files, then run again with --rehash."
        )
    return Encoder(
        module,
        device=device,
        precision=job.run.precision,
        logvar=options.logvar,
        dtype=options.dtype,
        batch_size=job.run.batch_size,
    )


def device_resizer(resize_on: str, device: torch.device, cores: int) -> DeviceResizer | None:
    """None where the worker's cores do all the resizing."""
    from latentcache.images.device_resizing import DeviceResizer

    if resize_on == "device" and device.type != "cpu":
        return DeviceResizer(device, is_out_of_memory, 0)
    cores_are_slow = cores <= _FEW_CORES or not resizing.HAS_SIMD
    if resize_on == "auto" and device.type == "cuda" and cores_are_slow:
        return DeviceResizer(device, is_out_of_memory, _PIXELS_WORTH_A_DEVICE)
    return None
