"""A cache as a stock WebDataset pipeline, for code that already uses one."""

from functools import partial
from typing import Any

import fsspec
import webdataset
from safetensors.torch import load

from latentcache.normalisation import Normalisation

# webdataset has no opener for S3. This is set on import so that DataLoader workers have it too.
webdataset.gopen_schemes.setdefault("s3", lambda url, mode="rb", *_, **__: fsspec.open(url, mode).open())


def stock_pipeline(urls: list[str], normalisation: Normalisation, options: dict[str, Any]) -> Any:
    dataset = webdataset.WebDataset(urls, **{"shardshuffle": False, "empty_check": False, **options})
    return dataset.decode(_decode_tensors).map(partial(_add_latents, normalisation))


def _decode_tensors(name: str, data: bytes) -> Any:
    return load(data) if name.endswith("safetensors") else None


def _add_latents(normalisation: Normalisation, sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"latents": normalisation.apply(sample["safetensors"]["latent"][None].float())[0]}
