"""The base model of a LoRA: a pipeline's folder or repository, or one checkpoint file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config

import latentcache as lc
from latentcache.cache.column import DEFAULT_TEXT, TEXT
from latentcache.hashing import digest_json
from latentcache.models import VaeIdentity, get_family, identify_vae
from latentcache.models.files import locate, read_json
from latentcache.models.single_file import DENOISER_PREFIX, SingleFile, is_single_file
from latentcache.models.text import TextSetup, identify_text
from latentcache.models.text.loading import holds_encoders
from latentcache.models.vae.loading import holds_vae
from latentcache.models.weights import is_quantised, read_tensors, variant_of
from latentcache.pipeline.text_encoders import Held, reproduces


class Base:
    def __init__(self, location: str | os.PathLike[str], family: str) -> None:
        self.place, self.family = locate(location, "--base"), get_family(family)
        self.location = self.place.location
        self.file = SingleFile(self.place) if is_single_file(self.place) else None
        self.marks = set(self.file.tensors if self.file else ())
        if self.file and self.file.family and get_family(self.file.family).marker != self.family.marker:
            raise lc.LatentCacheError(f"{location} is a checkpoint of {self.file.family}. Give --base one of {family}.")
        self.outline = self.place  # which has the configurations
        if self.file:
            has_sizes = self.file.family in ("flux1", "wan21")  # diffusers tells dev from schnell, and 1.3B from 14B
            repo = fetch_diffusers_config(self.file.tensors)["pretrained_model_name_or_path"] if has_sizes else None
            self.outline = self.file.pipeline or locate(repo or str(self.family.repo), "--base")

    def scheduler_config(self) -> dict[str, Any]:
        return read_json(self.outline.need("scheduler/scheduler_config.json"))

    def load(self, kind: Any, part: str, dtype: torch.dtype) -> Any:
        config = self.outline.need(f"{part}/config.json")
        if self.file:
            tensors = read_tensors([self.file], DENOISER_PREFIX if self.file.under(DENOISER_PREFIX) else "")
            if self.file.family:
                tensors = {DENOISER_PREFIX + name: tensor for name, tensor in tensors.items()}
        else:
            weights = self.place.weights(f"{part}/", "diffusion_pytorch_model")
            # diffusers applies the method that a configuration states, and otherwise ignores scales.
            if read_json(config).get("quantization_config") or not is_quantised(weights, "--base"):
                variant = variant_of(weights)
                return kind.from_pretrained(config.parent, variant=variant, torch_dtype=dtype, use_safetensors=True)
            tensors = read_tensors([SingleFile.at(path, "--base") for path in weights])
        try:
            denoiser = kind.from_single_file(tensors, config=str(config.parent), torch_dtype=dtype)
            if lacking := [name for name, weight in denoiser.named_parameters() if weight.is_meta]:
                raise KeyError(lacking[0])
            return denoiser
        except Exception as error:  # each converter fails in its own way
            raise lc.LatentCacheError(
                f"{self.location} does not hold the denoiser that {self.outline.location} describes ({error!r:.200}). "
                "Give --base a whole checkpoint, or a pipeline."
            ) from error

    def mismatches(self, cache: lc.Cache, device: str) -> Iterator[str]:
        """Describe each part of this model that did not make the cache. A 16-bit copy counts as the same."""
        for part, differs, flags in (
            ("VAE", self._other_vae, f"--vae {self.location} --allow recipe"),
            ("text encoders", self._other_text, f"--text-encoder {self.location} --allow text"),
        ):
            try:
                if differs(cache, device):
                    yield (
                        f"{cache.storage.root} was not made with the {part} of {self.location}, so the LoRA may not "
                        f"suit that model. Give another --base, or encode again with {flags}."
                    )
            except lc.LatentCacheError as error:
                yield f"The {part} of {self.location} could not be compared with the cache's. {error}"

    def _other_vae(self, cache: lc.Cache, _: str) -> bool:
        if self._is_repository(cache.snapshot.options.vae) or not holds_vae(self.place):
            return False
        ours, theirs = identify_vae(self.family, self.location), VaeIdentity.from_json(cache.snapshot.vae)
        trial = torch.ones(1, self.family.channels, 1, 1)
        normalised = (identity.normalisation.apply(trial) for identity in (ours, theirs))
        return not (ours.matches(theirs) and torch.allclose(*normalised, rtol=0.01, atol=0.01))

    def _other_text(self, cache: lc.Cache, device: str) -> bool:
        columns = sorted((c for c in cache.snapshot.columns if c.kind == TEXT), key=lambda c: c.name != DEFAULT_TEXT)
        setup = TextSetup.from_json(columns[0].options)
        if self._is_repository(setup.location) or not holds_encoders(self.family, self.location):
            return False
        if digest_json(identify_text(self.family, self.location, setup.max_tokens)).hex() == columns[0].identity.files:
            return False
        return not reproduces(
            replace(setup, family=self.family, location=self.location), Held(cache, columns[0]), device
        )

    def _is_repository(self, remembered: object) -> bool:
        """Whether the cache names this very repository, which spares a download. Local files may have changed."""
        return (remembered or self.family.repo) == self.location and not os.path.exists(self.location)
