"""Embed captions with a family's text encoders, or with any other on its own. Importing this needs no torch."""

from latentcache.models.text.encoder import Embedding, TextEncoder
from latentcache.models.text.recipe import identify_loaded, identify_text, text_fingerprint
from latentcache.models.text.setup import ALONE, TextSetup
from latentcache.models.text.sizes import TextSize

__all__ = [
    "ALONE",
    "Embedding",
    "TextEncoder",
    "TextSetup",
    "TextSize",
    "identify_loaded",
    "identify_text",
    "text_fingerprint",
]
