"""Batches out of a cache: schedule, fetch, check, stack, normalise."""

from latentcache.stream.stream import LatentStream

__all__ = ["LatentStream"]
