"""A cache as a stock WebDataset pipeline, for code that already uses one."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import fsspec
import webdataset
from safetensors.torch import load
from webdataset.cache import FileCache, StreamingOpen

from latentcache.normalisation import Normalisation
from latentcache.storage import is_remote

# webdataset has no opener for S3. This is set on import so that DataLoader workers have it too.
webdataset.gopen_schemes.setdefault("s3", lambda url, mode="rb", *_, **__: fsspec.filesystem("s3").open(url, mode))


def stock_pipeline(urls: list[str], normalisation: Normalisation, options: dict[str, Any]) -> Any:
    dataset = webdataset.WebDataset(urls, **{"shardshuffle": False, "empty_check": False, **options})
    # Its openers parse every address as a URL, and so drop whatever follows a # or a ?.
    for position, stage in enumerate(dataset.pipeline):
        if isinstance(stage, StreamingOpen | FileCache) and not is_remote(urls[0]):
            dataset.pipeline[position] = partial(_open_files, stage.handler)
        elif isinstance(stage, FileCache):
            stage.url_to_name = posixpath.basename
    return dataset.decode(_decode_tensors).map(partial(_add_latents, normalisation))


def _open_files(handler: Callable[[Exception], bool], shards: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for shard in shards:
        try:
            with open(shard["url"], "rb") as stream:
                yield shard | {"stream": stream, "local_path": shard["url"]}
        except OSError as error:
            if not handler(error):
                return


def _decode_tensors(name: str, data: bytes) -> Any:
    return load(data) if name.endswith("safetensors") else None


def _add_latents(normalisation: Normalisation, sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"latents": normalisation.apply(sample["safetensors"]["latent"][None].float())[0]}
