"""Each family's text encoders. Importing this needs no torch."""

from latentcache.models.text.encoder import Embedding, TextEncoder
from latentcache.models.text.loading import identify_text, text_stamp

__all__ = ["Embedding", "TextEncoder", "identify_text", "text_stamp"]
