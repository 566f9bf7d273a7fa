"""From an image file's bytes to upright sRGB crops."""

from latentcache.media.images.colour import parse_colour
from latentcache.media.images.decoding import Decoding, Picture, decode
from latentcache.media.images.headers import header_of, probe
from latentcache.media.images.resizing import Cutting, Window, cut, resize, resize_mask

__all__ = [
    "PREPROCESSING_VERSION",
    "Cutting",
    "Decoding",
    "Picture",
    "Window",
    "cut",
    "decode",
    "header_of",
    "parse_colour",
    "probe",
    "resize",
    "resize_mask",
]

PREPROCESSING_VERSION = 1  # in every recipe. A change to only some files raises their `Header.revision` instead
