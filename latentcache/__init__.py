"""Encode images to VAE latents once, and stream shape-uniform batches to a UNet or DiT."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Each name is imported on first use, so that `import latentcache` does not wait for torch.
_HOMES = {
    "Buckets": "buckets",
    "Cache": "cache",
    "Feature": "models.features",
    "Item": "sources",
    "LatentCacheError": "errors",
    "LatentStream": "stream",
    "MergeSummary": "ops.merge",
    "Normalised": "ops.normalise",
    "PublishSummary": "ops.publish",
    "RemoveSummary": "ops.remove",
    "Source": "sources",
    "Summary": "pipeline",
    "TableSummary": "ops.table.add_table",
    "Unit": "sources",
    "add_table": "ops.table.add_table",
    "add_text": "ops.add_text",
    "decode": "api",
    "denoiser_inputs": "models.denoisers",
    "denoiser_output": "models.denoisers",
    "drop": "ops.drop",
    "encode": "pipeline.encode",
    "merge": "ops.merge",
    "normalise": "ops.normalise",
    "open": "api",
    "publish": "ops.publish",
    "remove": "ops.remove",
    "unpack": "stream.batches.collate",
}
# Written out, since a type checker takes only these as exported.
__all__ = [
    "Buckets",
    "Cache",
    "Feature",
    "Item",
    "LatentCacheError",
    "LatentStream",
    "MergeSummary",
    "Normalised",
    "PublishSummary",
    "RemoveSummary",
    "Source",
    "Summary",
    "TableSummary",
    "Unit",
    "add_table",
    "add_text",
    "decode",
    "denoiser_inputs",
    "denoiser_output",
    "drop",
    "encode",
    "merge",
    "normalise",
    "open",
    "publish",
    "remove",
    "unpack",
]

if TYPE_CHECKING:
    from latentcache.api import decode, open
    from latentcache.buckets import Buckets
    from latentcache.cache import Cache
    from latentcache.errors import LatentCacheError
    from latentcache.models.denoisers import denoiser_inputs, denoiser_output
    from latentcache.models.features import Feature
    from latentcache.ops.add_text import add_text
    from latentcache.ops.drop import drop
    from latentcache.ops.merge import MergeSummary, merge
    from latentcache.ops.normalise import Normalised, normalise
    from latentcache.ops.publish import PublishSummary, publish
    from latentcache.ops.remove import RemoveSummary, remove
    from latentcache.ops.table.add_table import TableSummary, add_table
    from latentcache.pipeline import Summary
    from latentcache.pipeline.encode import encode
    from latentcache.sources import Item, Source, Unit
    from latentcache.stream import LatentStream
    from latentcache.stream.batches.collate import unpack
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'latentcache' has no attribute {name!r}")
        return getattr(import_module(f"latentcache.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
