"""Each family's text encoders. Importing this needs no torch."""

from latentcache.models.text.encoder import Embedding, TextEncoder
from latentcache.models.text.identity import embedding_bytes, identify_loaded, identify_text, text_stamp

__all__ = ["Embedding", "TextEncoder", "embedding_bytes", "identify_loaded", "identify_text", "text_stamp"]
