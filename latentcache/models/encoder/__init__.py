"""Bytes in, raw latents out, by the fastest path that agrees with the stock module on this device."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latentcache.models.encoder.encoder import Encoder, Pending

__all__ = ["PRECISIONS", "Encoder", "Pending"]

PRECISIONS = ("auto", "float32", "float16", "bfloat16")


def __getattr__(name: str) -> object:
    """Import torch only when the encoder itself is wanted."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from latentcache.models.encoder import encoder

    return getattr(encoder, name)
