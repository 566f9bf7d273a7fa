"""From a dataset to a snapshot: scan, plan, encode, pack, publish."""

from latentcache.pipeline.catalogue import Catalogue
from latentcache.pipeline.entry import encode
from latentcache.pipeline.scan import survey
from latentcache.pipeline.summary import Summary

__all__ = ["Catalogue", "Summary", "encode", "survey"]
