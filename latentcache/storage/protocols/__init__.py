"""One attempt at each operation on each kind of remote store. Retries and messages belong to `RemoteStorage`."""

import fsspec

from latentcache.errors import LatentCacheError, UsageError
from latentcache.storage.protocols.base import Protocol
from latentcache.storage.protocols.gcs import Gcs
from latentcache.storage.protocols.generic import Generic
from latentcache.storage.protocols.http import Http, Hub
from latentcache.storage.protocols.s3 import S3

__all__ = ["OWN_PROTOCOLS", "Protocol", "protocol_of"]

OWN_PROTOCOLS: dict[str, type[Protocol]] = {
    "s3": S3,
    "s3a": S3,
    "gs": Gcs,
    "gcs": Gcs,
    "hf": Hub,
    "http": Http,
    "https": Http,
}


def protocol_of(url: str) -> type[Protocol]:
    """The class that serves an address. No connection is made."""
    scheme, _, path = url.partition("://")
    if not (scheme and path.strip("/")):
        raise UsageError(f"Cannot open {url}. Give a path, or a whole address such as s3://bucket/folder.")
    if scheme in OWN_PROTOCOLS:
        return OWN_PROTOCOLS[scheme]
    if "::" in url:
        raise UsageError(f"Cannot open {url}: it is a chain of addresses. Give the store's own address.")
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UsageError(
            f"Cannot open {url}: fsspec knows no protocol {scheme!r}. "
            "Give a path or an address such as s3://bucket/folder, or install the protocol's fsspec plug-in."
        ) from None
    except ImportError as error:  # fsspec's message names the package
        raise LatentCacheError(f"{scheme}:// needs an fsspec plug-in ({error.__cause__}). {error}.") from error
    return Generic
