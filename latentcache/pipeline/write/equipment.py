"""What a worker loads for a pass over images: the encoders of the VAE and the features, and perhaps a resizer."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from latentcache.errors import LatentCacheError
from latentcache.executors.tasks import Job
from latentcache.media.images import resizing
from latentcache.models.devices import is_out_of_memory
from latentcache.models.vae.loading import identify_vae, load_vae
from latentcache.options import MODULE, is_object, object_needed
from latentcache.pipeline.recipe import differences, latent_recipe

if TYPE_CHECKING:
    import torch

    from latentcache.media.images.device_resizing import DeviceResizer
    from latentcache.models.features.encoder import FeatureEncoder
    from latentcache.models.vae_encoder import Encoder

log = logging.getLogger(__name__)

_FEW_CORES = 4
_PIXELS_WORTH_A_DEVICE = 1 << 19  # launching its kernels takes as long as resizing a smaller picture here


class Needs(NamedTuple):
    """The models that one pass has work for. No other is loaded."""

    vae: bool
    features: tuple[str, ...]


class Encoders:
    def __init__(self, job: Job, needs: Needs, device: torch.device) -> None:
        # The VAE comes last, since it fits its batches to the memory that is left.
        self.features = _load_features(job, needs.features, device)
        self.vae = _load_vae(job, device) if needs.vae else None

    def batch_size(self, width: int, height: int) -> int:
        """The VAE's, if there is one. A feature's encoder cuts a larger batch to its own size."""
        if self.vae:
            return self.vae.batch_size(width, height)
        return max(encoder.batch_size(width, height) for encoder in self.features.values())


def _load_features(job: Job, names: tuple[str, ...], device: torch.device) -> dict[str, FeatureEncoder]:
    from latentcache.models.features.encoder import FeatureEncoder

    needed = (feature for feature in job.features if feature.name in names)
    return {feature.name: FeatureEncoder(feature, device, job.run.precision, job.run.batch_size) for feature in needed}


def _load_vae(job: Job, device: torch.device) -> Encoder:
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
        path=job.run.encoder,
        progress=job.run.progress,
    )


def device_resizer(resize_on: str, device: torch.device, cores: int) -> DeviceResizer | None:
    """None where the worker's cores do all the resizing."""
    from latentcache.media.images.device_resizing import DeviceResizer

    if device.type != "cuda":  # the decoding threads resize, and on Apple's GPU a second thread can kill the process
        if resize_on == "device" and device.type != "cpu":
            log.warning("--resize-on device needs CUDA. Resizing on the CPU.")
        return None
    if resize_on == "device":
        return DeviceResizer(device, is_out_of_memory, 0)
    cores_are_slow = cores <= _FEW_CORES or not resizing.HAS_SIMD
    if resize_on == "auto" and cores_are_slow:
        return DeviceResizer(device, is_out_of_memory, _PIXELS_WORTH_A_DEVICE)
    return None
