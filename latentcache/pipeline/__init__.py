"""From a dataset to a snapshot: scan, plan, encode, pack, publish."""

from latentcache.pipeline.scan.catalogue import Catalogue
from latentcache.pipeline.scan.scanning import survey
from latentcache.pipeline.summary import Summary

__all__ = ["Catalogue", "Summary", "survey"]
