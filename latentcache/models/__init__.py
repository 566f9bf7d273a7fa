"""The table of families, their VAEs and text encoders, and what their denoisers take. Importing this needs no torch."""

from latentcache.models.families import CUSTOM, FAMILIES, Family, get_family
from latentcache.models.vae.decoding import decode_clips, decode_latents
from latentcache.models.vae.identity import VaeIdentity
from latentcache.models.vae.loading import form_declared_by, identify_vae, load_vae, vae_fingerprint

__all__ = [
    "CUSTOM",
    "FAMILIES",
    "Family",
    "VaeIdentity",
    "decode_clips",
    "decode_latents",
    "form_declared_by",
    "get_family",
    "identify_vae",
    "load_vae",
    "vae_fingerprint",
]
