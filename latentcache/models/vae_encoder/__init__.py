"""Bytes in, raw latents out, by the fastest path that agrees with the stock module on this device."""

from typing import TYPE_CHECKING

from latentcache.errors import UsageError

if TYPE_CHECKING:
    from latentcache.models.vae_encoder.encoder import Encoder, Pending

__all__ = ["PRECISIONS", "Encoder", "Pending", "check_precision"]

PRECISIONS = ("auto", "float32", "float16", "bfloat16")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise UsageError(f"{precision!r} is not a precision. Use one of: {', '.join(PRECISIONS)}.")


def __getattr__(name: str) -> object:
    """Import torch only when the encoder itself is wanted."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from latentcache.models.vae_encoder import encoder

    return getattr(encoder, name)
