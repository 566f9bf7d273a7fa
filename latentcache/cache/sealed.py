"""Small JSON files that carry their format version and a checksum of every byte."""

import json
from typing import Any

from latentcache.cache.layout import damage
from latentcache.errors import LatentCacheError
from latentcache.hashing import digest
from latentcache.storage import Storage

FORMAT = 3
MAX_BYTES = 16 << 20
_END = b'"\n}\n'
_SEAL_BYTES = 32 + len(_END)


class NewerFormatError(LatentCacheError):
    """The cache was written by a later release."""


def seal(value: dict[str, Any], version: int = FORMAT) -> bytes:
    """Return a value as JSON that begins with its format version and ends with its checksum."""
    text = json.dumps({"format": version, **value, "checksum": "0" * 32}, indent=1) + "\n"
    return _with_checksum(text.encode())


def read_sealed(storage: Storage, name: str) -> dict[str, Any]:
    return unseal(storage, name, storage.read(name, 0, MAX_BYTES))


def unseal(storage: Storage, name: str, data: bytes) -> dict[str, Any]:
    """Parse the bytes of the file `name`. Raise if they are damaged, or of a newer format."""
    try:
        value = json.loads(data)
        version = int(value["format"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise damage(storage, name, "it is not a latentcache header") from None
    if version > FORMAT:
        raise NewerFormatError(
            f"{storage.url(name)} has format version {version}, which is newer than this release reads ({FORMAT}). "
            "Upgrade latentcache."
        )
    if data != _with_checksum(data):
        raise damage(storage, name, "its checksum differs")
    return value


def _with_checksum(data: bytes) -> bytes:
    """Replace the checksum at the end of a file by that of the bytes before it."""
    body = data[:-_SEAL_BYTES]
    return body + digest(body).hex().encode() + _END
