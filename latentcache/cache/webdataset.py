"""A cache as a stock WebDataset pipeline, for code that already uses one."""

import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import fsspec
import torch
import webdataset
from safetensors.torch import load
from webdataset.cache import FileCache, StreamingOpen

from latentcache.cache.layout import require_not_removed
from latentcache.cache.sample import LATENT, REFERENCES
from latentcache.cache.snapshot import Snapshot
from latentcache.errors import LatentCacheError
from latentcache.normalisation import Normalisation
from latentcache.storage import Storage, is_remote

Handler = Callable[[Exception], bool]  # webdataset's: it raises, or says whether to carry on
StockSample = dict[str, Any]  # what passes from stage to stage


def stock_pipeline(
    storage: Storage, snapshot: Snapshot, urls: list[str], options: dict[str, Any]
) -> webdataset.WebDataset:
    handler = partial(_explain_removal, storage, snapshot.number, options.get("handler", webdataset.reraise_exception))
    options = {"shardshuffle": False, "empty_check": False, **options, "handler": handler}
    dataset = webdataset.WebDataset(urls, **options)
    for position, stage in enumerate(dataset.pipeline):
        if not isinstance(stage, StreamingOpen | FileCache):
            continue
        # Its openers parse every address as a URL, and so drop whatever follows a # or a ?.
        if not is_remote(urls[0]):
            dataset.pipeline[position] = partial(_open_files, handler)
            continue
        if isinstance(stage, FileCache):
            stage.url_to_name = posixpath.basename
        dataset.pipeline[position] = partial(_open_urls, urls[0].partition("://")[0], stage)
    return dataset.decode(_decode_tensors).map(partial(_add_latents, snapshot.normalisation, snapshot.frame_factor > 0))


def _explain_removal(storage: Storage, number: int, handler: Handler, error: Exception) -> bool:
    """Tell the user's handler if a shard failed because gc has removed its snapshot."""
    if isinstance(error, OSError | tarfile.ReadError):  # over HTTP, a missing tar may look like an empty one
        try:
            require_not_removed(storage, number)
        except LatentCacheError as cause:  # or the store is out of reach, which is as good a cause
            return handler(cause)
    return handler(error)


def _open_files(handler: Handler, shards: Iterable[StockSample]) -> Iterator[StockSample]:
    for shard in shards:
        try:
            with open(shard["url"], "rb") as stream:
                yield shard | {"stream": stream, "local_path": shard["url"]}
        except OSError as error:
            if not handler(error):
                return


def _open_urls(scheme: str, opener: StreamingOpen | FileCache, shards: Iterable[StockSample]) -> Iterator[StockSample]:
    """Open remote shards. As a stage it also runs in each DataLoader worker, which must learn the scheme too."""
    webdataset.gopen_schemes.setdefault(scheme, _open_with_fsspec)
    return opener(shards)


def _open_with_fsspec(url: str, mode: str = "rb", *_: object, **__: object) -> IO[bytes]:
    server = "/".join(url.split("/")[:3])  # given the path too, fsspec would take a :: in it for a chain of protocols
    filesystem, _path = fsspec.url_to_fs(server)
    return filesystem.open(url, mode)


def _decode_tensors(name: str, data: bytes) -> dict[str, torch.Tensor] | None:
    return load(data) if name.endswith("safetensors") else None


def _add_latents(normalisation: Normalisation, has_time: bool, sample: StockSample) -> StockSample:
    def normalised(name: str) -> torch.Tensor:
        latents = normalisation.apply(sample["safetensors"][name][None].float())[0]
        return latents[:, None] if has_time and latents.ndim == 3 else latents

    references = [normalised(name) for name in REFERENCES if name in sample["safetensors"]]
    return sample | {"latents": normalised(LATENT)} | ({"references": references} if references else {})
