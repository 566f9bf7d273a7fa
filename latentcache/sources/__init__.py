"""Datasets in: what they hold, and where each image and caption is."""

from latentcache.sources.base import FROM_ITEMS, Item, Source, Unit
from latentcache.sources.complete import CompletedSource
from latentcache.sources.open import open_sources
from latentcache.sources.options import SourceOptions

__all__ = ["FROM_ITEMS", "CompletedSource", "Item", "Source", "SourceOptions", "Unit", "open_sources"]
