"""Moved. This goes once its users import from latentcache.cache."""

from latentcache.cache.buffers import Buffers, aligned, gather
from latentcache.cache.ranges import Map
from latentcache.cache.reader import Spans, fetch

__all__ = ["Buffers", "Map", "Spans", "aligned", "fetch", "gather"]
