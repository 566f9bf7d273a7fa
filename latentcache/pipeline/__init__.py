"""From a dataset to a snapshot: scan, plan, encode, pack, publish. What is named here needs no torch."""

from latentcache.pipeline.references import described, joined_ids
from latentcache.pipeline.resolve import resolve_options
from latentcache.pipeline.samples import ChosenSamples, plan_from_headers
from latentcache.pipeline.sizing import planned_sizes
from latentcache.pipeline.summary import Summary

__all__ = [
    "ChosenSamples",
    "Summary",
    "described",
    "joined_ids",
    "plan_from_headers",
    "planned_sizes",
    "resolve_options",
]
