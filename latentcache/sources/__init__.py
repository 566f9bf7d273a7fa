"""Datasets in: listing, captions, and decoding to upright sRGB."""

from latentcache.sources.base import FROM_ITEMS, Item, Source, Unit
from latentcache.sources.decoding import Decoding, Picture, decode
from latentcache.sources.files import content
from latentcache.sources.headers import probe
from latentcache.sources.locations import open_sources
from latentcache.sources.options import SourceOptions, parse_colour
from latentcache.sources.resizing import Cutting, Window, cut, resize, resize_mask

__all__ = [
    "FROM_ITEMS",
    "PREPROCESSING_VERSION",
    "Cutting",
    "Decoding",
    "Item",
    "Picture",
    "Source",
    "SourceOptions",
    "Unit",
    "Window",
    "content",
    "cut",
    "decode",
    "open_sources",
    "parse_colour",
    "probe",
    "resize",
    "resize_mask",
]

PREPROCESSING_VERSION = 1  # part of every recipe: raise it when the same file would give other pixels
