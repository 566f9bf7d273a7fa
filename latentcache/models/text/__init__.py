"""Each family's text encoders, and others on their own. Importing this needs no torch."""

from latentcache.models.text.encoder import Embedding, TextEncoder
from latentcache.models.text.identity import embedding_bytes, identify_loaded, identify_text, text_stamp
from latentcache.models.text.setup import ALONE, TextSetup

__all__ = [
    "ALONE",
    "Embedding",
    "TextEncoder",
    "TextSetup",
    "embedding_bytes",
    "identify_loaded",
    "identify_text",
    "text_stamp",
]
